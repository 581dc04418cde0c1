//! Ascend CANN's runtime, loaded at run time, under safe wrappers.
//!
//! [`load`] fills a [`Functions`] table from CANN's libraries, and [`Acl::init`] starts it. Every
//! object keeps alive what it was made from, so dropping them in any order releases them in the
//! order that CANN demands. Each wrapper makes its own context current on the calling thread,
//! and remembers that: do not mix them with raw CANN calls on one thread. A thread that
//! has used them must call [`leave_context`] before it sleeps or ends, or its chip cannot close.
//!
//! The wrappers protect host memory. Keeping *device* memory, registrations and modules alive under
//! queued work is the caller's job, because CANN frees without waiting for any stream.

#![allow(unsafe_code)]

#[macro_use]
mod functions;

mod context;
mod error;
mod event;
mod groups;
mod host_memory;
mod ipc;
mod kernel;
mod launch;
mod loader;
mod memory;
mod profiler;
mod runtime;
mod stream;

pub use context::{Context, Device, leave_context};
pub use error::{Error, Result, code};
pub use event::{Event, EventKind};
pub use functions::Functions;
pub use groups::ComputeGroup;
pub use host_memory::{PinnedMemory, SharedMemory};
pub use ipc::{Export, IpcName};
pub use kernel::{Kernel, Magic, Module};
pub use launch::{Inline, KernelCall, LaunchPath};
pub use loader::{LoadError, load};
pub use memory::{DeviceMemory, DeviceRange, Pages};
pub use profiler::Profiler;
pub use runtime::{Acl, DeviceAttribute, MemoryInfo, UserId};
pub use stream::{Stream, StreamConfig};
