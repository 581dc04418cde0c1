//! The objects of CANN's runtime, and the tables that hold their handles.

pub(crate) mod context;
pub(crate) mod device;
pub(crate) mod event;
pub(crate) mod exception;
pub(crate) mod group;
pub(crate) mod options;
pub(crate) mod profiler;
pub(crate) mod properties;
pub(crate) mod signal;
pub(crate) mod stream;
