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
mod limits;
mod logging;
mod metrics;
mod procfs;
mod quota;
mod rpc;
mod systemd;
mod trace;

pub use cli::run;
use npud_text as text;

/// What `tools/fuzz` calls.
#[doc(hidden)]
pub mod for_fuzzing {
    pub use crate::broker::manifest::Manifest;
    pub use crate::broker::{
        Allowed, Broker, Call, Chips, Credentials, Policy, Right, Rule, Settings, Whom,
    };
    pub use crate::cli::kernels::npy;
    pub use crate::cli::sets::checkpoint::Checkpoint;
    pub use crate::config::{Config, Flags};
    pub use crate::device::{Command, Host, Launch, OpenChip, Place};
    pub use crate::error::{Code, Error};
}
