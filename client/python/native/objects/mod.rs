//! The classes that wrap the client crate's objects.

pub mod admin;
pub mod buffer;
pub mod client;
#[allow(unsafe_code)]
pub mod host;
pub mod launch;
pub mod local;
pub mod prepared;
pub mod recording;
pub mod set;
pub mod stream;
pub mod team;
