//! Gives freed memory back to the system. mimalloc does that only during later calls, so an idle
//! daemon would keep the memory of its last burst.

#![allow(unsafe_code)]

use std::time::Duration;
use std::{io, thread};

use mimalloc as _;

/// mimalloc keeps freed memory for a second, so memory that is in steady use is not returned.
const INTERVAL: Duration = Duration::from_millis(500);

// SAFETY: This is the signature in mimalloc.h, and any thread may call the function at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
    safe fn mi_thread_init();
}

/// Returning a gigabyte takes tens of milliseconds, so the work has a thread of its own.
pub fn return_freed_memory() -> io::Result<()> {
    let collect = || {
        mi_thread_init();
        loop {
            thread::sleep(INTERVAL);
            mi_collect(false);
        }
    };
    thread::Builder::new().name("npud-memory".to_owned()).spawn(collect).map(drop)
}
