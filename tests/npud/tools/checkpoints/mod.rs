//! `npud load`, `ls`, `inspect` and `evict`.

mod choosing;
mod hub;
mod metadata;
mod preloading;
mod replacing;
mod samples;
mod wrong_files;

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

type Stored = (&'static str, &'static str, &'static [u64], u64);

const FIRST: [Stored; 3] = [
    ("embed", "BF16", &[1100, 1000], 2_200_000),
    ("step", "I64", &[], 8),
    ("none", "F32", &[0, 3], 0),
];
const SECOND: [Stored; 2] = [("mask\u{1b}[2J", "BOOL", &[3], 3), ("scale", "F8_E4M3", &[5, 7], 35)];

/// Each tensor holds the pattern whose seed is its size.
fn safetensors(tensors: &[Stored]) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for &(name, dtype, shape, size) in tensors {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() as u64 + size]});
        data.extend(pattern(size, size));
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn index(second_shard: &str) -> String {
    let homes = FIRST
        .iter()
        .map(|it| (it.0, "a.safetensors"))
        .chain(SECOND.iter().map(|it| (it.0, second_shard)));
    let weight_map: serde_json::Map<_, _> =
        homes.map(|(name, shard)| (name.to_owned(), shard.into())).collect();
    serde_json::to_string_pretty(&json!({"metadata": {"total_size": 1}, "weight_map": weight_map}))
        .unwrap()
}

async fn assert_holds(daemon: &Daemon, name: &str, expected: &[Stored]) {
    let set = daemon.client().await.lookup_set(name, None).await.unwrap();
    let manifest = set.manifest().await.unwrap();
    assert_eq!(manifest.len(), expected.len());
    for &(name, dtype, shape, size) in expected {
        let tensor = manifest.iter().find(|tensor| tensor.name == name).unwrap();
        assert_eq!(
            (tensor.dtype.as_str(), tensor.shape.as_slice(), tensor.offset_bytes % 512),
            (dtype, shape, 0)
        );
        let bytes = set.buffers[tensor.buffer_index as usize]
            .read(tensor.offset_bytes, tensor.size_bytes)
            .await
            .unwrap();
        assert_same(&bytes, &pattern(size, size), name);
    }
}

#[tokio::test]
async fn a_file_is_loaded_listed_inspected_and_evicted() {
    let daemon = Daemon::start().await;
    let all = [&FIRST[..], &SECOND].concat();
    fs::write(daemon.path("model.safetensors"), safetensors(&all)).unwrap();
    let load = ["load", "model.safetensors", "--name", "tiny", "--device", "1"];
    assert!(daemon.output(&load).await.contains("5 tensors"));
    assert_holds(&daemon, "tiny", &all).await;
    assert!(String::from_utf8_lossy(&daemon.cli(&load).await.stderr).contains("is taken"));

    let listed: Value = serde_json::from_str(&daemon.output(&["ls", "--json"]).await).unwrap();
    assert_eq!(
        [&listed[0]["name"], &listed[0]["devices"], &listed[0]["tensor_count"]],
        [&json!("tiny"), &json!([1]), &json!(5)]
    );
    let inspected: Value =
        serde_json::from_str(&daemon.output(&["inspect", "tiny", "--json"]).await).unwrap();
    assert_eq!(
        [&inspected["metadata"], &inspected["tensors"][0]["stride"]],
        [&json!({"format": "pt"}), &json!([1000, 1])]
    );
    assert!(daemon.output(&["ls"]).await.contains("2.1 MiB"));
    let table = daemon.output(&["inspect", "tiny"]).await;
    assert!(table.contains(r"mask\u{1b}[2J") && !table.contains('\u{1b}'), "{table}");

    daemon.output(&["evict", "tiny"]).await;
    assert_eq!(daemon.output(&["ls", "--json"]).await, "[]\n");
    assert_eq!(allocated(&daemon.client().await.physical_device(1)).await, 0);
    daemon.stop().await;
}

#[tokio::test]
async fn a_sharded_checkpoint_is_loaded_by_its_index_or_its_folder() {
    let daemon = Daemon::start().await;
    fs::create_dir(daemon.path("model")).unwrap();
    fs::write(daemon.path("model/a.safetensors"), safetensors(&FIRST)).unwrap();
    fs::write(daemon.path("model/b.safetensors"), safetensors(&SECOND)).unwrap();
    let from_windows = format!("\u{feff}{}", index("b.safetensors").replace('\n', "\r\n"));
    fs::write(daemon.path("model/model.safetensors.index.json"), from_windows).unwrap();
    for (path, name) in [("model/model.safetensors.index.json", "indexed"), ("model", "found")] {
        daemon.output(&["load", path, "--name", name, "--device", "0"]).await;
        assert_holds(&daemon, name, &[&FIRST[..], &SECOND].concat()).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_damaged_checkpoint_is_refused_and_leaves_nothing() {
    let daemon = Daemon::start().await;
    let whole = safetensors(&FIRST);
    fs::write(daemon.path("a.safetensors"), &whole).unwrap();
    let refused = async |file: &str, cause: &str| {
        let output = daemon.cli(&["load", file, "--name", "bad", "--device", "0"]).await;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(cause), "{cause}: {message}");
    };
    for (file, contents, cause) in [
        ("x.safetensors", vec![], "only 0 bytes"),
        ("x.safetensors", whole[..20].to_vec(), "its header needs"),
        ("x.safetensors", whole[..whole.len() - 1].to_vec(), "its header describes"),
        ("x.safetensors", [&whole, &b"\n"[..]].concat(), "its header describes"),
        ("x.safetensors", vec![0xFF; 64], "a header's length"),
        ("x.safetensors", b"version https://git-lfs.github.com/spec/v1".to_vec(), "Git LFS"),
        ("x.safetensors", safetensors(&[("short", "F32", &[2], 4)]), "header is damaged"),
        ("x.safetensors", safetensors(&[("huge", "F32", &[1 << 62, 4], 0)]), "header is damaged"),
        ("x.json", index("missing.safetensors").into(), "could not open"),
        ("x.json", index("a.safetensors").into(), "does not hold it"),
        ("x.json", index("../a.safetensors").into(), "outside its folder"),
        ("x.json", b"{}".to_vec(), "weight_map"),
    ] {
        fs::write(daemon.path(file), contents).unwrap();
        refused(file, cause).await;
    }
    fs::create_dir(daemon.path("partial")).unwrap();
    fs::write(daemon.path("partial/model-00001-of-00004.safetensors"), &whole).unwrap();
    refused("partial", "one shard of several").await;
    daemon.inject("aclrtMemcpyAsync:2:fault");
    refused("a.safetensors", "507013").await;

    let client = daemon.client().await;
    wait_until_memory_is_freed(&client.physical_device(0)).await;
    assert!(client.sets(None).await.unwrap().is_empty());
    daemon.stop().await;
}

#[tokio::test]
async fn a_large_checkpoint_has_its_hashes_and_zero_padding_however_it_travels() {
    const LARGE: [Stored; 5] = [
        ("first", "U8", &[9_000_001], 9_000_001),
        ("empty", "U8", &[0], 0),
        ("odd", "U8", &[77], 77),
        ("second", "U8", &[9_000_003], 9_000_003),
        ("last", "U8", &[0], 0),
    ];
    let one_host_buffer = "[[quotas]]\nothers = true\npinned-memory = '3 MiB'";
    for (config, over_tcp) in
        [("", false), ("plain-tcp = '127.0.0.1:0'", true), (one_host_buffer, false)]
    {
        let daemon = configured(Setup::default().expecting_warnings(), config).await;
        fs::write(daemon.path("m.safetensors"), safetensors(&LARGE)).unwrap();
        let mut load = vec!["load", "m.safetensors", "--name", "m", "--device", "0"];
        let address = over_tcp.then(|| daemon.tcp_address());
        let flag = address.map(|it| format!("--plain-tcp={it}"));
        load.extend(flag.as_deref());
        daemon.output(&load).await;
        let client = match address {
            Some(address) => npud_client::Client::connect_plain_tcp(address).await.unwrap(),
            None => daemon.client().await,
        };
        let set = client.lookup_set("m", None).await.unwrap();
        let (manifest, hashes) = set.manifest_and_hashes().await.unwrap();
        let mut expected = vec![0; usize::try_from(set.buffers[0].size()).unwrap()];
        assert_eq!((manifest.len(), hashes.len()), (5, 5));
        for (tensor, hash) in manifest.iter().zip(hashes) {
            let bytes = pattern(tensor.size_bytes, tensor.size_bytes);
            assert_eq!(hash, crc32fast::hash(&bytes), "{}", tensor.name);
            let start = usize::try_from(tensor.offset_bytes).unwrap();
            expected[start..][..bytes.len()].copy_from_slice(&bytes);
        }
        assert_same(
            &set.buffers[0].read(0, set.buffers[0].size()).await.unwrap(),
            &expected,
            config,
        );
        daemon.stop().await;
    }
}
