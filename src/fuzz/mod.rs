//! Fuzz targets for what the project parses. `fuzz/run` drives them with libFuzzer, and the test
//! below with their seeds alone.
//!
//! A target panics if its input breaks a promise, and otherwise says whether it was accepted.

mod checkpoint;
mod command;
mod config;
mod draw;
mod execution;
mod framing;
mod kernel_object;
mod manifest;
mod npy;
mod requests;
mod ring;
mod world;

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use crate::error::{Code, Error};

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 13] = [
    Target { name: "ring", check: ring::check_entries, seeds: ring::entry_seeds },
    Target { name: "handshake", check: ring::check_handshake, seeds: ring::handshake_seeds },
    Target { name: "framing", check: framing::check, seeds: framing::seeds },
    Target { name: "command", check: command::check, seeds: draw::noise },
    Target { name: "execution", check: execution::check, seeds: draw::noise },
    Target { name: "object", check: kernel_object::check, seeds: kernel_object::seeds },
    Target { name: "loader", check: kernel_object::check_loading, seeds: kernel_object::seeds },
    Target {
        name: "sidecar",
        check: kernel_object::check_sidecar,
        seeds: kernel_object::sidecar_seeds,
    },
    Target { name: "manifest", check: manifest::check, seeds: draw::noise },
    Target { name: "checkpoint", check: checkpoint::check_file, seeds: checkpoint::file_seeds },
    Target { name: "index", check: checkpoint::check_index, seeds: checkpoint::index_seeds },
    Target { name: "npy", check: npy::check, seeds: npy::seeds },
    Target { name: "config", check: config::check, seeds: config::seeds },
];

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// A static is never dropped, so whoever runs the targets removes it.
static SCRATCH: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

fn scratch_file(name: &str, contents: &[u8]) -> PathBuf {
    let path = SCRATCH.path().join(name);
    fs::write(&path, contents).unwrap();
    path
}

/// A refusal blames the input, and is short enough for a gRPC status.
fn check_refusal(error: &Error) {
    assert_ne!(error.code(), Code::Internal, "{error}");
    assert!(error.to_string().len() < 4096, "{error}");
}

#[test]
fn each_target_accepts_some_of_its_seeds_and_refuses_some() {
    for Target { name, check, seeds } in TARGETS {
        let verdicts: Vec<_> = seeds().iter().map(|seed| check(seed)).collect();
        assert!(verdicts.contains(&true) && verdicts.contains(&false), "{name}: {verdicts:?}");
    }
    fs::remove_dir_all(SCRATCH.path()).unwrap();
}
