//! Gives freed memory back to the system, on a thread of its own. By itself mimalloc does that on
//! whichever thread allocates next, which can stall a worker for 100 ms, and never in an idle daemon.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};
use std::time::Duration;
use std::{io, thread};

use mimalloc as _;

const INTERVAL: Duration = Duration::from_secs(1);
/// `mi_option_purge_delay` in mimalloc.h, and a delay that only a forced collection ends.
const PURGE_DELAY: c_int = 15;
const HOUR_IN_MILLISECONDS: c_long = 3_600_000;

// SAFETY: These are the signatures in mimalloc.h, and any thread may call the functions at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
    safe fn mi_thread_init();
    safe fn mi_option_set(option: c_int, value: c_long);
}

pub fn return_freed_memory() -> io::Result<()> {
    mi_option_set(PURGE_DELAY, HOUR_IN_MILLISECONDS);
    let collect = || {
        mi_thread_init();
        loop {
            thread::sleep(INTERVAL);
            mi_collect(true);
        }
    };
    thread::Builder::new().name("npud-memory".to_owned()).spawn(collect).map(drop)
}
