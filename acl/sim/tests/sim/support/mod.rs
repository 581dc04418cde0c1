//! Helpers that all the tests use.

pub mod abi;
pub mod harness;
pub mod peer;
