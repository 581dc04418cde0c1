//! Device buffers, host buffers, and the copies between them.

pub(crate) mod blocks;
pub(crate) mod buffer;
pub(crate) mod host_buffer;
mod host_copy;
mod staging;
