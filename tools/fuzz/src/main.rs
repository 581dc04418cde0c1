//! The program that `tools/fuzz/run` builds. It runs libFuzzer on the target that
//! `NPUD_FUZZ_TARGET` names, after it has written the target's seeds to the folder
//! `NPUD_FUZZ_CORPUS`.

#![no_main]
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, panic, process, slice};

use npud_fuzz::targets::{TARGETS, Target};

/// If no target is named, this lists all targets and exits.
static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("NPUD_FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0)
    };
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("{name:?} is not one of {}", TARGETS.map(|target| target.name).join(", "));
        process::exit(2)
    })
});

#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize() -> i32 {
    // A panic on any thread is a bug, but libFuzzer only notices signals.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort()
    }));
    let seeds = (TARGET.seeds)();
    if let Some(corpus) = env::var_os("NPUD_FUZZ_CORPUS").map(PathBuf::from) {
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed).expect("could not write a seed");
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(input: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer passes an allocation of that size, even for an empty input.
    (TARGET.check)(unsafe { slice::from_raw_parts(input, size) });
    0
}
