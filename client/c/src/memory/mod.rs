//! Buffers, their mappings and their signal words, and the program's own published memory.

pub mod buffer;
pub mod mapping;
mod publication;
mod signal;
pub mod transfer;
