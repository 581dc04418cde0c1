//! npud: a per-node daemon for Huawei Ascend NPUs, and its command-line tools.
//!
//! A request goes one way: `rpc`, `broker`, `device`, and then CANN.
//!
//! This is a library only so that the fuzzer can link it. It has no public API.

#![allow(
    unsafe_code,
    clippy::undocumented_unsafe_blocks,
    reason = "until the callers are regrouped"
)]

mod broker;
mod checkup;
mod cli;
mod config;
mod device;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod limits;
mod logging;
mod metrics;
mod procfs;
mod quota;
mod rpc;
mod systemd;
mod text;
mod trace;

pub use cli::run;
