//! Fuzz targets for the inputs that npud parses. `tools/fuzz/run` runs them with libFuzzer, and a
//! test runs them on their seeds.

mod draw;
mod requests;
pub mod targets;
mod world;

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use npud::for_fuzzing::{Code, Error};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// A static is never dropped, so the code that runs the targets removes this folder.
static SCRATCH: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

fn scratch_file(name: &str, contents: &[u8]) -> PathBuf {
    let path = SCRATCH.path().join(name);
    fs::write(&path, contents).unwrap();
    path
}

/// A refusal must not be an internal error, and must be short enough for a gRPC status.
fn check_refusal(error: &Error) {
    assert_ne!(error.code(), Code::Internal, "{error}");
    assert!(error.to_string().len() < 4096, "{error}");
}
