//! The classes that wrap the client crate's objects.

pub mod buffer;
pub mod client;
pub mod launch;
pub mod local;
pub mod set;
pub mod stream;
pub mod team;
