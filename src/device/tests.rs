//! A panic on each kind of a chip's threads. The test runs itself again as a child, which panics.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, setrlimit};

use super::chip::PooledStream;
use super::*;
use crate::test_support as support;

const THREAD: &str = "NPUD_TEST_PANICKING_THREAD";

/// This stands for the memory that unwinding would free.
struct Memory;

impl Drop for Memory {
    fn drop(&mut self) {
        eprintln!("the memory was freed");
    }
}

struct Bug;

fn panic_with_memory() -> bool {
    let _memory = Memory;
    panic!("a deliberate bug");
}

impl Feed for Bug {
    fn pump(&self, _: bool) -> bool {
        panic_with_memory()
    }

    fn release(&self) -> bool {
        true
    }

    fn client_core(&self) -> Option<usize> {
        None
    }
}

async fn panic_on(thread: &str) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    crate::logging::start("error".into(), crate::logging::Format::Text).unwrap();
    let host = support::host();
    let chip = support::open(&host).await;
    match thread {
        "worker" => host.workers.watch(chip.id, Arc::new(Bug)),
        "side" => chip.side.post(&chip.owner, || _ = panic_with_memory()),
        _ => {
            let stream = PooledStream::take(chip, Default::default(), vec![]).await.unwrap();
            stream.discard(scopeguard::guard((), |()| _ = panic_with_memory())).await;
        }
    }
    tokio::time::sleep(std::time::Duration::from_secs(20)).await;
}

#[tokio::test]
async fn a_panic_on_a_chips_thread_aborts_the_process_before_anything_is_freed() {
    if let Ok(thread) = std::env::var(THREAD) {
        return panic_on(&thread).await;
    }
    for thread in ["worker", "side", "abort"] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child
            .args(["a_panic_on_a_chips_thread", "--nocapture"])
            .env(THREAD, thread)
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{thread}: {log}");
        assert!(
            log.contains(&format!("npu0-{thread}")) && log.contains("a deliberate bug"),
            "{log}"
        );
        assert!(log.contains("internal error on a chip's thread; aborting"), "{log}");
        assert!(!log.contains("the memory was freed"), "{log}");
    }
}
