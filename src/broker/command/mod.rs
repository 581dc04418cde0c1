//! Streams and events, and each way in which a command arrives: a unary call, `Submit`, a ring or a
//! bulk transfer. All of them use the one resolver.

mod bulk;
mod collectives;
mod events;
mod recording;
mod resolver;
mod ring;
mod streams;
mod submission;
mod submit;
mod unary;

use std::sync::Arc;

pub use bulk::{download, upload};
pub use collectives::{allocate_symmetric, barrier, free_symmetric};
pub use events::{destroy_event, elapsed_time};
pub use recording::destroy_recording;
pub use resolver::resolve;
pub use ring::{check_ring, corrupt, serve_ring};
pub use streams::{acknowledge, cancel_stream, describe_stream, destroy_stream, set_fault_mode};
pub use submit::submit;
pub use unary::{execute, execute_without_spinning};

use super::memory::Memory;
use super::teams::Lobby;
use crate::device::Host;

/// What is needed to make streams, events, recordings and teams. Using them needs only the `Call`.
pub struct Commands {
    pub(super) host: Arc<Host>,
    pub(super) memory: Arc<Memory>,
    pub(super) lobby: Lobby,
}
