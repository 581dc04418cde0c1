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
pub use chip::{Chip, OpenChip, unmaps_importers};
pub use command::{
    Command, Comparison, HostCopy, Launch, LaunchExtras, Marker, Once, Output, Place, Put, Quorum,
    Ticket, Transfer, Update, UpdateOp, Wait,
};
pub use controls::Profiler;
pub use event::Event;
pub use feeds::{Feed, Watcher};
pub use health::means_a_lost_chip;
pub use host::Host;
pub use host_buffer::{HostBuffer, KERNEL_CAN_REGISTER};
pub use module::{Function, Symbol};
pub use monitor::probe;
pub use queue::MOST_TASKS;
pub use staging::STAGING_BYTES;
pub use stream::{Admission, Failure, Job, Progress, Reply, Stream, Tenant};

/// No lane has this id. A message for it wakes the worker and is dropped, which answers any call in it.
const NO_LANE: u64 = 0;
