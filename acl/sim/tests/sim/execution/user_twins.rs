//! Twins from a shared library.

use std::ffi::CString;
use std::fs;
use std::path::Path;
use std::process::Command;

use npud_sim::kernel_object_naming;

use crate::support::abi::*;
use crate::support::harness::alone;

const LIBRARY: [(&str, &str); 1] = [("NPUD_SIM_TWINS", "twins.so")];

fn compile(source: &Path) {
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "twins.so", "-I"]);
    cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("include")).arg(source);
    assert!(cc.status().unwrap().success());
    ok(aclrtSetDevice(0));
}

#[test]
fn the_example_scales() {
    alone(&LIBRARY, || {
        compile(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/twins/scale.c"));
        let kernels = Kernels(load(&kernel_object_naming(&["scale_f32"])).unwrap());
        let scaled = |by: f32| -> Vec<u8> {
            (0..3000_u16).flat_map(|i| (f32::from(i) * by).to_le_bytes()).collect()
        };
        let [out, input] = [12_000; 2].map(malloc);
        ok(write(input, &scaled(1.0)));
        let run = |count: usize| {
            let scalars = 2.5_f32.to_bits() as usize | (count << 32);
            ok(kernels.launch(c"scale_f32", &[out, input, scalars], 0));
            aclrtSynchronizeStream(0)
        };
        ok(run(3000));
        assert!(read(out, 12_000).unwrap() == scaled(2.5));
        assert_eq!(run(3001), 507015);
    });
}

#[test]
fn the_most_specific_twin_runs_and_its_failures_are_faults() {
    const HASH: &str = "e4cfe36760686aeee461818d05f0546b";
    const SOURCE: &str = r#"#include "npud_twin.h"
        NPUD_TWIN(Op_e4cfe36760686aeee461818d05f0546b_1) { return 10 + launch->blocks; }
        NPUD_TWIN(Op_1) { return 20; }
        NPUD_TWIN(Op_2) { return 30; }
        NPUD_TWIN(Op) { return launch->name[0]; }
        NPUD_TWIN(nop) { launch->write(launch, 64, "x", 1); return 0; }"#;
    alone(&LIBRARY, || {
        fs::write("twins.c", SOURCE).unwrap();
        compile(Path::new("twins.c"));
        let fault_of = |name: &str| {
            let object = kernel_object_naming(&[&format!("{name}_mix_aiv")]);
            ok(Kernels(load(&object).unwrap()).launch(&CString::new(name).unwrap(), &[0], 0));
            assert_eq!(aclrtSynchronizeStream(0), 507015);
            message().unwrap()
        };
        for (key, status) in [(1, 11), (2, 30), (3, b'O')] {
            assert!(fault_of(&format!("Op_{HASH}_{key}")).ends_with(&format!("returned {status}")));
        }
        assert!(fault_of("nop").ends_with("0x40 is not allocated"));
    });
}
