//! One NPU: opening and closing it, its health, its peers, its keeper and its side thread.

mod controls;
mod facts;
mod health;
mod import_guard;
mod keeper;
mod open;
mod outside;
mod peers;
mod questions;
mod spare_blocks;
mod state;
mod streams;
mod threads;
mod undestroyed;

pub use controls::Profiler;
pub use import_guard::{Loss, overstated};
pub use keeper::{KeeperEvent, KeeperSettings, Saved, Session, Starter};
pub use open::{DropOnSideThread, OpenChip};
pub use outside::DRIVER_MARGIN_BYTES;
pub use state::{Chip, SharedChipState};
pub use streams::{PooledStream, Slot};
pub use threads::{Failure, spawn};
