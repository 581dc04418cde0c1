//! What the daemon holds on a chip: buffers and their IPC names, host buffers, modules and events.

mod buffer;
mod event;
mod host_buffer;
mod module;

pub use buffer::{Buffer, BufferKind, FILL_PIECE, Importer, Writer};
pub use event::{Event, Recording, Timestamp, new_timestamp};
pub use host_buffer::HostBuffer;
pub use module::Function;
