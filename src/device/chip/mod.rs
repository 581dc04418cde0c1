//! One NPU: opening and closing it, its health, its peers and its side thread.

mod controls;
mod facts;
mod health;
mod import_guard;
mod open;
mod peers;
mod state;
mod streams;
mod threads;
mod undestroyed;

pub use controls::Profiler;
pub use import_guard::{Loss, overstated};
pub use open::{DropOnSideThread, OpenChip};
pub use state::{Chip, SharedChipState};
pub use streams::{PooledStream, Slot};
pub use threads::spawn;
