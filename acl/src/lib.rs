//! Ascend CANN's runtime, loaded at run time, under safe wrappers.
//!
//! [`load`] fills a [`Functions`] table from CANN's libraries, and [`Acl::init`] starts the runtime.
//! Every object keeps alive the objects that it was made from, so they can be dropped in any order.
//! Each wrapper makes its own context current on the calling thread, and caches that fact, so do
//! not mix wrappers and raw CANN calls on one thread. A thread that has used a wrapper must call
//! [`leave_context`] before it sleeps or ends. Otherwise its chip cannot close.
//!
//! Whatever can corrupt this process's host memory is `unsafe`. The safe functions do not protect
//! *device* memory: CANN frees it without waiting for any stream, so the caller must keep it
//! allocated under queued work, or that work faults.

#![allow(unsafe_code)]

#[macro_use]
mod functions;

mod context;
mod error;
mod event;
mod failed_tasks;
mod groups;
mod loader;
mod profiler;
mod questions;
mod runtime;
mod stream;
mod kernel {
    pub mod call;
    pub mod launch;
    pub mod module;
}
mod memory {
    pub mod device;
    pub mod host;
    pub mod ipc;
}

pub use context::{Context, Device, leave_context};
pub use error::{Error, Result, code};
pub use event::{Event, EventKind};
pub use functions::Functions;
pub use groups::ComputeGroup;
pub use kernel::call::{CallBuilder, Inline, KernelCall, LaunchAttributes, Patches};
pub use kernel::launch::LaunchPath;
pub use kernel::module::{Kernel, Magic, Module};
pub use loader::{LoadError, load, load_with_packages, toolkit_of};
pub use memory::device::{DeviceMemory, DeviceRange, HUGE_PAGE, NORMAL_PAGE, Pages};
pub use memory::host::{HostBytes, KERNEL_CAN_REGISTER, PinnedMemory, SharedMemory};
pub use memory::ipc::{Export, IpcName, unmaps_importers};
pub use profiler::{Profiler, ProfilerConfig};
pub use runtime::{Acl, Capacity, DeviceAttribute, MemoryInfo, VisibleDeviceId};
pub use stream::{Marker, Stream, StreamConfig};
