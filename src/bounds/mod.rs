//! What keeps one client from taking the daemon's memory, or the time of its async runtime.

pub mod allocator;
mod budget;
mod turns;
pub mod wire;

pub use budget::{Budget, Held, Permit, Priority};
pub use turns::Turns;
