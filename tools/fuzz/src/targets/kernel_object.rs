//! Kernel objects and their sidecars, in the daemon's check and in the simulator's loader.

use std::collections::HashSet;
use std::ffi::CString;
use std::sync::{Arc, LazyLock};

use npud_acl::{Context, Device, LaunchPath, Magic, Module};
use npud_object::KernelObject;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::check_refusal;
use crate::world::WORLD;

type Summary = (Magic, Vec<(Arc<str>, u64, bool)>);

fn summary(object: &[u8], sidecar: &str) -> Option<Summary> {
    let checked =
        KernelObject::check(object, sidecar).map_err(Into::into).inspect_err(check_refusal).ok()?;
    let symbols = checked.symbols.into_iter().map(|it| (it.name, it.entry, it.takes_sync_address));
    Some((checked.magic, symbols.collect()))
}

pub fn check(object: &[u8]) -> bool {
    let verdict = summary(object, "");
    // A request's bytes come at any alignment.
    assert_eq!(summary(&[&[0], object].concat()[1..], ""), verdict);
    let Some((_, functions)) = verdict else { return false };
    assert!(object.starts_with(b"\x7fELF\x02\x01") && object[18..20] == [0x29, 0x10]);
    let names: HashSet<_> = functions.iter().map(|(name, ..)| name.as_bytes()).collect();
    assert!(!names.is_empty() && names.len() == functions.len(), "{functions:?}");
    for name in names {
        assert!((1..=512).contains(&name.len()) && !name.contains(&0), "{functions:?}");
    }
    true
}

/// The simulator must survive any bytes, and must find each function that the daemon finds.
#[allow(unsafe_code)]
pub fn check_loading(object: &[u8]) -> bool {
    static CONTEXT: LazyLock<Arc<Context>> = LazyLock::new(|| {
        let acl = &WORLD.acl;
        Context::new(&Device::open(acl, acl.devices().unwrap()[0]).unwrap()).unwrap()
    });
    let path = LaunchPath::best(&npud_sim::functions());
    // SAFETY: the library is the simulator, which parses any bytes with safe code.
    let Ok(module) = (unsafe { Module::load(&CONTEXT, object, Magic::AiCore, path) }) else {
        return false;
    };
    for (name, ..) in summary(object, "").into_iter().flat_map(|(_, functions)| functions) {
        assert!(module.kernel(&CString::new(&*name).unwrap()).is_ok(), "{name:?}");
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let names: [&[&str]; 4] =
        [&[], &["a", "_mix_aiv"], &["a_1_mix_aic", "a_1_mix_aiv"], &["g_sysFftsAddr"]];
    names.map(npud_sim::kernel_object_naming).into_iter().chain([b"\x7fELF".to_vec()]).collect()
}

static OBJECT: LazyLock<Vec<u8>> = LazyLock::new(|| npud_sim::kernel_object_naming(&["a"]));

fn hash() -> String {
    hex::encode(Sha256::digest(&*OBJECT))
}

pub fn check_sidecar(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let verdict = summary(&OBJECT, &text);
    let from_windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    assert_eq!(summary(&OBJECT, &from_windows), verdict);
    let text = text.trim_start_matches('\u{feff}').trim();
    if verdict.is_some() && !text.is_empty() {
        // The daemon parses only the fields that it needs, so some accepted JSON is not a `Value`.
        serde_json::from_str::<serde::de::IgnoredAny>(text).unwrap();
        let Ok(sidecar) = serde_json::from_str::<Value>(text) else { return true };
        assert!(sidecar.is_object(), "{sidecar}");
        let stated = sidecar["sha256"].as_str().unwrap_or_default().trim().to_lowercase();
        assert!(stated.is_empty() || stated == hash(), "{sidecar}");
    }
    verdict.is_some()
}

pub fn sidecar_seeds() -> Vec<Vec<u8>> {
    let sidecars = [
        json!({"magic": "RT_DEV_BINARY_MAGIC_ELF_AIVEC", "sha256": hash(), "blockDim": -1}),
        json!({"magic": null, "kernelList": [{"kernelName": "a"}], "parameters": [null, null]}),
        json!({"magic": "RT_DEV_BINARY_MAGIC_ELF_AICPU"}),
        json!([null, null]),
    ];
    sidecars.map(|sidecar| format!("{sidecar:#}").into_bytes()).into()
}
