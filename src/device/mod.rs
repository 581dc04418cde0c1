//! The NPUs: one worker thread each, which runs commands and never waits on the device.
//!
//! Commands arrive here resolved: they hold their buffers, and their ranges are in bounds.

mod activity;
mod buffer;
mod chip;
mod command;
mod controls;
mod detour;
mod event;
mod facts;
mod feeds;
mod health;
mod host;
mod host_buffer;
mod import_guard;
mod issue;
mod lane;
mod meter;
mod module;
mod monitor;
mod peers;
mod pool;
mod queue;
mod side;
mod staging;
mod stream;
mod undestroyed;
mod updates;
mod waits;
mod worker;

pub use buffer::{Buffer, BufferKind, Importer};
pub use chip::{Chip, OpenChip};
pub use command::{
    Command, Comparison, HostCopy, Launch, LaunchExtras, Marker, Once, Output, Place, Put, Quorum,
    Ticket, Transfer, Update, UpdateOp, Wait,
};
pub use controls::Profiler;
pub use event::Event;
pub use feeds::{Feed, Watcher};
pub use host::Host;
pub use host_buffer::HostBuffer;
pub use module::Function;
pub use staging::STAGING_BYTES;
pub use stream::{Admission, Failure, Job, Progress, Reply, Stream, Tenant};

/// No lane has this id. A message for it wakes the worker and is dropped, which answers any call in it.
const NO_LANE: u64 = 0;
