//! npud: a per-node daemon for Huawei Ascend NPUs, and its command-line tools.
//!
//! A request goes one way: `rpc`, `broker`, `device`, and then CANN.
//!
//! This is a library only so that the fuzzer can link it. It has no public API.

mod bounds;
mod broker;
mod busy;
mod checkup;
mod cli;
mod config;
mod descriptors;
mod device;
mod error;
mod expiry;
mod limits;
mod logging;
mod metrics;
mod names;
mod procfs;
mod quota;
mod records;
mod rpc;
mod systemd;
#[cfg(test)]
mod test_support;
mod trace;

pub use cli::run;
use npud_text as text;

/// What `tools/fuzz` calls.
#[doc(hidden)]
pub mod for_fuzzing {
    pub use crate::bounds::wire::Split;
    pub use crate::broker::command::{
        acknowledge, cancel_stream, destroy_recording, execute, resolve,
    };
    pub use crate::broker::{
        Allowed, Broker, Call, Chips, Credentials, Manifest, Policy, Right, Rule, Selector,
        Settings,
    };
    pub use crate::cli::kernels::npy;
    pub use crate::config::{Config, Flags};
    pub use crate::device::{Command, Host, Launch, OpenChip, Place};
    pub use crate::error::{Code, Error};
}
