//! Drives the simulator through its C ABI. It is one per process, so each test gets a process.

#![allow(unsafe_code)]

mod abi;
mod ascend310p;
mod codes;
mod config;
mod faults;
mod harness;
mod ipc;
mod kernels;
mod launches;
mod memory;
mod peer;
mod profiler;
mod streams;
mod user_twins;
mod violations;
