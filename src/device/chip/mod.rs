//! One NPU: opening and closing it, its health, its peers and its side thread.

mod cann_stream;
mod controls;
mod facts;
mod health;
mod import_guard;
mod monitor;
mod peers;
mod pool;
mod state;
mod threads;
mod undestroyed;

pub use controls::Profiler;
pub use import_guard::{Loss, overstated};
pub use pool::{PooledStream, Slot};
pub use state::{Chip, DropOnSideThread, OpenChip, SharedChipState};
pub use threads::spawn;
