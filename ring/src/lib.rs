//! The fast path between npud and its client library. It is not a public API. The two ends agree on
//! the layout through [`VERSION`](handshake::VERSION).
//!
//! A ring carries one stream's commands and their reports, or a lease's small [`calls`]. A local ring
//! is two byte pipes in a sealed memfd. The socket that carried the memfd stays open as a doorbell.
//! Its closing tells each end that the other end has exited. A remote ring carries the same bytes on
//! a TCP connection of its own.
//!
//! Either end may have bugs. So each end keeps a private copy of its own position, checks the other
//! end's position, and copies every byte out before it reads the byte.

pub mod calls;
mod channel;
mod doorbell;
mod frame;
pub mod handshake;
mod pipe;
pub mod segment;
mod socket;
mod spinner;
pub mod transfer;
mod wire;

pub use channel::Channel;
pub use doorbell::{Doorbell, Wakeup};
pub use frame::{ClientMessage, Frame};
pub use socket::Connected;
pub use spinner::Spinner;

/// The other end has broken the protocol.
#[derive(Debug, thiserror::Error, PartialEq)]
pub enum Corrupt {
    #[error("its position is {0} bytes from ours, which is more than the ring holds")]
    Position(u32),
    #[error("an entry claims {0} bytes, which is more than a message may have")]
    Length(usize),
    #[error("an entry has the unknown tag {0}")]
    Tag(u8),
    #[error("an entry is malformed: {0}")]
    Entry(#[from] prost::DecodeError),
}
