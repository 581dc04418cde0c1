//! What every function needs between C and the Rust client.

pub mod arguments;
pub mod error;
pub mod handles;
pub mod process;
pub mod structs;
pub mod time;
