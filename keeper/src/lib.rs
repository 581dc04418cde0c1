//! A keeper holds one chip's shareable memory, so that the memory outlives the daemon.
//!
//! The driver lets no process take over another's memory, so the exporter must be a process that has
//! no reason to end. A keeper allocates, zeroes, names, whitelists and frees. It also stores the
//! daemon's records, which it does not interpret. It has one thread, no kernels and no policy.

mod files;
mod frame;
pub mod protocol;
mod server;
mod store;

pub use files::{Files, check_own_user};
pub use frame::{receive, send};
pub use server::serve;
pub use store::Store;
