//! What the daemon holds on a chip: buffers and their IPC names, host buffers, modules and events.

mod buffer;
mod event;
mod host_buffer;
mod ipc_name;
mod kept;
mod module;
mod parked;
mod pieces;
mod pin;
mod reuse;
mod revealed;
mod writers;

pub use buffer::{Buffer, BufferKind};
pub use event::{Event, Recording, Timestamp};
pub use host_buffer::HostBuffer;
pub use ipc_name::Importer;
pub use kept::{Home, Kept};
pub use module::Function;
pub use parked::ParkedMemory;
pub use pieces::{PIECE_BYTES, Scan};
pub use pin::Pin;
pub use reuse::Reused;
pub use revealed::{Era, Revealed};
pub use writers::{BlockedWriters, Writer};
