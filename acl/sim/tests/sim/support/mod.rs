//! What the tests share.

pub mod abi;
pub mod harness;
pub mod peer;
