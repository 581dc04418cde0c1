//! Tests the simulator through its C ABI. A process has one simulator, so each test gets a process.

#![allow(unsafe_code)]

mod ascend310p;
mod codes;
mod config;
mod faults;
mod ipc;
mod memory;
mod profiler;
mod recovery;
mod support;
mod violations;

/// Kernels, and the streams that they run on.
mod execution {
    mod kernels;
    mod launches;
    mod streams;
    mod user_twins;
}
