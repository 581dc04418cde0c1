//! The NPUs. Each has one worker thread, which runs commands and never waits on the device.
//!
//! Commands arrive here resolved: they hold their buffers, and their ranges are in bounds. Each
//! group imports only those listed after it: `host`, `exec`, `command`, `memory`, `chip`, `turns`.

mod chip;
mod command;
mod exec;
mod host;
mod memory;
#[cfg(test)]
mod tests;
mod turns;

pub use chip::{
    Chip, DRIVER_MARGIN_BYTES, Failure as ChipFailure, KeeperEvent, KeeperSettings, OpenChip,
    Profiler, Session, Starter,
};
pub use command::*;
pub use exec::*;
pub use host::Host;
pub use memory::{
    Buffer, BufferKind, Era, Event, Function, Home, HostBuffer, Importer, Kept, PIECE_BYTES,
    ParkedMemory, Reused, Revealed, Scan, Writer,
};
pub use turns::WorkOwner;
