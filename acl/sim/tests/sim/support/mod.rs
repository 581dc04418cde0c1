//! Helpers that all the tests use.

pub mod abi;
pub mod framework_abi;
pub mod harness;
pub mod peer;
