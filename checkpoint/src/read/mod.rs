//! Reads what describes a checkpoint: its headers, its index and its configuration.

pub mod header;
pub mod index;
pub mod metadata;
pub mod series;
