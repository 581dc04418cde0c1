//! The files of `npud run`: their formats, and their comparison with golden files.

use std::fs;
use std::process::Output;

use serde_json::{Value, json};

use super::kernels::npy;
use crate::support::*;

async fn start(files: &[(&str, Vec<u8>)]) -> Daemon {
    let daemon = Daemon::start().await;
    fs::write(daemon.path("k.o"), npud_sim::kernel_object()).unwrap();
    files.iter().for_each(|(name, data)| fs::write(daemon.path(name), data).unwrap());
    daemon
}

fn array(dtype: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    npy(&format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': {shape}, }}"), data)
}

/// `words` are the target, the source, and any flags.
async fn copy(daemon: &Daemon, words: &str) -> Output {
    let words: Vec<_> = words.split(' ').collect();
    daemon
        .cli(&[&["run", "k.o", "copy_bytes"], &words[..2], &["u64:16"], &words[2..]].concat())
        .await
}

fn refusal_of(output: &Output) -> String {
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[tokio::test]
async fn a_kernel_gets_the_same_array_from_each_kind_of_file() {
    let data = floats(&[1.0, 2.0, 3.0, 4.0]);
    let swapped: Vec<_> = [1_f32, 3.0, 2.0, 4.0].iter().flat_map(|it| it.to_be_bytes()).collect();
    let files = [
        ("x.bin", data.clone()),
        ("X.NPY", array("<f4", false, "(4,)", &data)),
        ("npy.bin", array("<f4", false, "(4,)", &data)),
        ("transposed.npy", array("<f4", true, "(2, 2)", &floats(&[1.0, 3.0, 2.0, 4.0]))),
        ("both.npy", array(">f4", true, "(2, 2)", &swapped)),
        ("named.npy", array("bfloat16", false, "(8,)", &data)),
    ];
    let daemon = start(&files).await;
    for (name, _) in files {
        for form in ["", "in:", "tiling:"] {
            let ran = copy(&daemon, &format!("out:z.bin:f32:4 {form}{name}")).await;
            assert!(ran.status.success(), "{form}{name}: {ran:?}");
            assert_eq!(fs::read(daemon.path("z.bin")).unwrap(), data, "{form}{name}");
        }
    }
    copy(&daemon, "out:Z.NPY:bf16:8 x.bin").await;
    let saved = fs::read(daemon.path("Z.NPY")).unwrap();
    assert!(saved.ends_with(&data) && String::from_utf8_lossy(&saved).contains("'<V2'"));
    // Each file keeps its format.
    fs::write(daemon.path("y.bin"), [7; 16]).unwrap();
    for (name, header_bytes) in [("x.bin", 0), ("npy.bin", 128)] {
        copy(&daemon, &format!("inout:{name} y.bin")).await;
        assert_eq!(fs::read(daemon.path(name)).unwrap()[header_bytes..], [7; 16]);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_refusal_says_what_the_file_holds() {
    let zip = b"PK\x03\x04 and twelve more".to_vec();
    let cases = [
        (("a.npy", zip.clone()), "zip archive"),
        (("a.npz", zip), "zip archive"),
        (("b.npy", b"1.0,2.0\n".to_vec()), "it is text"),
        (("b.csv", b"1.0,2.0\n".to_vec()), "it is text"),
        (("c.npy", vec![0; 16]), "raw bytes"),
        (("d.npy", vec![]), "empty"),
        (("d.bin", vec![]), "empty"),
        (("e.bin", b"version https://git-lfs.github.com/spec/v1".to_vec()), "Git LFS"),
        (("f.bin", b"\x10\0\0\0\0\0\0\0{\"a\":".to_vec()), "safetensors"),
    ];
    let daemon = start(&cases.clone().map(|(file, _)| file)).await;
    for ((name, _), cause) in cases {
        says(
            &refusal_of(&copy(&daemon, &format!("out:z.bin:u8:16 in:{name}")).await),
            &[name, cause],
        );
    }
    assert!(copy(&daemon, "out:z.bin:u8:16 bytes:a.npz").await.status.success());
    says(&daemon.error_output(&["run", "k.o", "nop", "f16:70000"]).await, &["too large"]);
    daemon.stop().await;
}

#[tokio::test]
async fn sixteen_bit_floats_are_scalars() {
    let daemon = start(&[("x.bin", vec![1; 2])]).await;
    // The kernel takes the count as 64 bits. The nearest f16 and bf16 have the bits 2 and 1.
    for (scalar, expected) in [("f16:1.2e-7", [1, 1]), ("bf16:9.2e-41", [1, 0])] {
        let words =
            ["run", "k.o", "copy_bytes", "out:z.bin:u8:2", "x.bin", scalar, "u16:0", "u32:0"];
        assert!(daemon.cli(&words).await.status.success());
        assert_eq!(fs::read(daemon.path("z.bin")).unwrap(), expected, "{scalar}");
    }
    daemon.stop().await;
}

#[tokio::test]
async fn an_output_is_compared_with_its_golden_file() {
    let wide: Vec<_> =
        [1.0, 2.0, f64::NAN, 1000.0].iter().flat_map(|it| it.to_le_bytes()).collect();
    let daemon = start(&[
        ("x.bin", floats(&[1.0, 2.0, f32::NAN, 1000.0])),
        ("wide.npy", array("<f8", false, "(4,)", &wide)),
        ("off=1.bin", floats(&[1.0, 2.5, f32::NAN, 1001.0])),
        ("short.bin", floats(&[1.0])),
    ])
    .await;
    let compare =
        async |flags: &str| copy(&daemon, &format!("out:z.bin:f32:2x2 x.bin {flags}")).await;
    for flags in ["--expect x.bin", "--expect ./z.bin=wide.npy", "--expect off=1.bin --atol 1"] {
        let ran = compare(flags).await;
        assert!(ran.status.success(), "{flags}: {ran:?}");
        says(&String::from_utf8_lossy(&ran.stdout), &["z.bin: all 4 elements match"]);
    }
    let ran = compare("--expect off=1.bin").await;
    says(&refusal_of(&ran), &["z.bin", "differs"]);
    says(&String::from_utf8_lossy(&ran.stdout), &["2 of 4", "[1, 1]: 1000.0, not 1001.0"]);

    // The largest difference is within the tolerance, so it is not the worst.
    let ran = compare("--expect z.bin=off=1.bin --rtol 0.01 --json").await;
    let report: Value = serde_json::from_slice(&ran.stdout).unwrap();
    let comparison = &report["outputs"][0]["comparison"];
    let worst = json!({"index": [0, 1], "value": 2.0, "expected": 2.5, "difference": 0.5});
    assert_eq!((&comparison["mismatches"], &comparison["worst"]), (&json!(1), &worst));
    assert!(!ran.status.success() && report["seconds"][0].is_f64());

    says(&refusal_of(&compare("--expect short.bin").await), &["4 bytes of f32", "16 bytes"]);
    says(&refusal_of(&compare("--expect z.bin").await), &["overwrite"]);
    let untyped = copy(&daemon, "inout:z.bin x.bin --expect off=1.bin --rtol 0.9").await;
    says(&refusal_of(&untyped), &["need a type", "both raw"]);
    daemon.stop().await;
}

#[tokio::test]
async fn the_listing_shows_a_sidecars_operands_and_the_soc() {
    let operand = json!({"name": "x", "dtype": "bfloat16", "format": "ND", "shape": [-2]});
    let sidecar = json!({"supportInfo": {"inputs": [operand]}}).to_string();
    let daemon = start(&[("k.json", sidecar.into_bytes())]).await;
    let listing = daemon.cli(&["kernels", "k.o"]).await.stdout;
    says(
        &String::from_utf8_lossy(&listing),
        &["input 0", "bfloat16", "any", "SoC: 910B or 910_93"],
    );
    let listing = daemon.cli(&["kernels", "k.o", "--json"]).await.stdout;
    assert_eq!(serde_json::from_slice::<Value>(&listing).unwrap()["inputs"], json!([operand]));
    daemon.stop().await;
}
