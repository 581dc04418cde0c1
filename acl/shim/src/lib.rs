//! What the simulator and the library of `npud exec` have in common, because both stand in for CANN.
//!
//! These are the parts of CANN's C interface that need no device: codes and messages, handles, the
//! checks of arguments, and the objects in which a thread assembles a kernel's arguments.

mod args_handle;
mod call_buffer;
mod failure;
mod handles;
mod launch;
pub mod numbers;
#[allow(unsafe_code)]
mod parameters;
mod report;
mod rules;
mod startup;

pub use args_handle::ArgsHandle;
pub use call_buffer::CallBuffer;
pub use failure::{Failure, Result, code};
pub use handles::{Handle, Handles};
pub use launch::{Attribute, MAX_BLOCKS, Placeholder, attribute, check_attributes};
pub use parameters::{
    ACL, DevBinary, LaunchConfig, LoadOptions, Out, RT, c_bytes, c_path, c_slice, host_arguments,
    nonzero, output, required,
};
pub use report::{last_error, recent_message, report};
pub use rules::{
    Comparison, EventKind, LEAST_PRIORITY, check_room, check_stream_flags, comparison, deadline,
    direction_of, event_flag,
};
pub use startup::Startup;

/// The value of every byte of new memory that a program must not rely on.
pub const JUNK: u8 = 0xA5;
