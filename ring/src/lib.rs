//! The shared-memory path between npud and its client library. Its layout is negotiated by
//! [`VERSION`](handshake::VERSION), and is no public API.
//!
//! A ring is two byte pipes in one sealed memfd: [`Order`]s go one way, and `SubmitResponse`s the
//! other. The socket that carried the memfd stays open as a doorbell, and tells each end when the
//! other has gone.
//!
//! Either end may be buggy. So each keeps its own position to itself, bounds the other's, and
//! copies every byte out before it looks at it.

mod channel;
mod frame;
pub mod handshake;
mod pipe;
pub mod segment;
mod spinner;

pub use channel::{Bell, Channel, Rung};
pub use frame::{Frame, Order};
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
