//! Drives the simulator through its C ABI. It is one per process, so each test gets a process.

#![allow(unsafe_code)]

mod abi;
mod codes;
mod config;
mod faults;
mod harness;
mod ipc;
mod kernels;
mod memory;
mod peer;
mod streams;
mod violations;
