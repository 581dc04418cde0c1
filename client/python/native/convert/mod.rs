//! Conversions between Python values and the client crate's types.

pub mod command;
pub mod names;
pub mod output;
#[allow(unsafe_code)]
pub mod span;
