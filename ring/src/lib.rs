//! The shared-memory path between npud and its client library. It is not a public API. The two ends
//! agree on the layout through [`VERSION`](handshake::VERSION).
//!
//! A ring is two byte pipes in a sealed memfd, for [`ClientMessage`]s and `SubmitResponse`s. The
//! socket that carried the memfd stays open as a doorbell. Its closing tells each end that the
//! other end has exited.
//!
//! Either end may have bugs. So each end keeps a private copy of its own position, checks the other
//! end's position, and copies every byte out before it reads the byte.

mod channel;
mod frame;
pub mod handshake;
mod pipe;
pub mod segment;
mod spinner;

pub use channel::{Channel, Doorbell, Wakeup};
pub use frame::{ClientMessage, Frame};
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
