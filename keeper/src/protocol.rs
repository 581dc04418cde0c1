//! The messages between a daemon and a keeper. docs/keepers.md describes the conversation.
//!
//! This is a stored format, because an upgrade leaves old keepers running. Never change a tag or its
//! meaning. A keeper ignores a field that it does not know, and refuses an action that it does not know.
//! A later keeper must also serve version 1, because an upgraded program may start beside an old daemon.

use prost::bytes::Bytes;
use prost::{Message, Oneof};

pub const VERSION: u32 = 1;

/// The daemon's first message.
#[derive(Message)]
pub struct Hello {
    #[prost(uint32, tag = 1)]
    pub version: u32,
}

#[derive(Clone, Message)]
pub struct Welcome {
    #[prost(uint32, tag = 1)]
    pub version: u32,
    /// If this is not empty, it says why the keeper closes the connection.
    #[prost(string, tag = 2)]
    pub refusal: String,
    /// The release of npud that the keeper runs.
    #[prost(string, tag = 3)]
    pub release: String,
    /// The chip's physical id.
    #[prost(uint32, tag = 4)]
    pub device: u32,
    #[prost(uint32, tag = 5)]
    pub bare_tgid: u32,
    #[prost(bool, tag = 6)]
    pub simulated: bool,
}

/// The keeper applies all the changes, and then does the action. The changes stay if the action fails.
#[derive(Message)]
pub struct Request {
    #[prost(message, repeated, tag = 1)]
    pub changes: Vec<Record>,
    #[prost(oneof = "Action", tags = "2, 3, 4, 5, 6, 7, 8, 9, 10, 11")]
    pub action: Option<Action>,
}

/// A number in an action is a block's id.
#[derive(Oneof)]
pub enum Action {
    /// Only applies the changes.
    #[prost(message, tag = 2)]
    Write(()),
    /// Sends a reply for each block and each record, and then an empty reply.
    #[prost(message, tag = 3)]
    List(()),
    /// Takes a block's `size` and `label`, and returns the new block.
    #[prost(message, tag = 4)]
    Allocate(Block),
    /// Zeroes more of a new block, for about a millisecond. Returns the block.
    #[prost(uint64, tag = 5)]
    Zero(u64),
    /// Takes a block's `id` and `name_generation`. Names the block if it has no name, and returns it.
    #[prost(message, tag = 6)]
    Name(Block),
    #[prost(message, tag = 7)]
    Whitelist(Whitelist),
    #[prost(uint64, tag = 8)]
    DestroyName(u64),
    /// Destroys the block's name, frees its memory, and removes its records.
    #[prost(uint64, tag = 9)]
    Free(u64),
    /// Runs a little work on the chip, if the keeper has it open.
    #[prost(message, tag = 10)]
    Probe(()),
    /// Closes the chip if there is no block. The keeper stays, for its records.
    #[prost(message, tag = 11)]
    Close(()),
}

/// One allocation.
#[derive(Clone, Message)]
pub struct Block {
    /// Ids start from a random number, so a later keeper does not repeat them.
    #[prost(uint64, tag = 1)]
    pub id: u64,
    /// The size that was asked for.
    #[prost(uint64, tag = 2)]
    pub size: u64,
    /// The size in whole pages.
    #[prost(uint64, tag = 3)]
    pub mapped_size: u64,
    /// A block gets no name until this is 0.
    #[prost(uint64, tag = 4)]
    pub unzeroed_bytes: u64,
    /// The daemon's description of the block.
    #[prost(bytes = "bytes", tag = 5)]
    pub label: Bytes,
    /// This is empty while the block has no IPC name.
    #[prost(bytes = "vec", tag = 6)]
    pub name: Vec<u8>,
    /// The daemon's number for the present name.
    #[prost(uint64, tag = 7)]
    pub name_generation: u64,
}

/// Lets a process open a block's present name.
#[derive(Message)]
pub struct Whitelist {
    #[prost(uint64, tag = 1)]
    pub block: u64,
    #[prost(uint32, tag = 2)]
    pub bare_tgid: u32,
    /// This is set for a process on another server of the super pod.
    #[prost(uint32, optional, tag = 3)]
    pub sdid: Option<u32>,
}

#[derive(Clone, Message)]
pub struct Record {
    /// The record ends with this block, and is not stored if the block has ended. With 0, the record
    /// belongs to no block.
    #[prost(uint64, tag = 1)]
    pub block: u64,
    #[prost(string, tag = 2)]
    pub key: String,
    /// A change with no value removes the record.
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub value: Option<Bytes>,
    /// The record also holds the file that was sent with this message, such as a memfd. If no file
    /// has arrived, the whole request fails and changes nothing.
    #[prost(bool, tag = 4)]
    pub has_file: bool,
}

#[derive(Message)]
pub struct Reply {
    #[prost(message, optional, tag = 1)]
    pub failure: Option<Failure>,
    #[prost(message, optional, tag = 2)]
    pub block: Option<Block>,
    #[prost(message, optional, tag = 3)]
    pub record: Option<Record>,
}

#[derive(Message)]
pub struct Failure {
    #[prost(string, tag = 1)]
    pub message: String,
    /// This is empty unless a call to CANN failed.
    #[prost(string, tag = 2)]
    pub cann_function: String,
    #[prost(int32, tag = 3)]
    pub cann_code: i32,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { message, ..Self::default() }
    }
}

impl From<npud_acl::Error> for Failure {
    fn from(error: npud_acl::Error) -> Self {
        match error {
            npud_acl::Error::Call { function, code, message } => {
                Self { message, cann_function: function.to_owned(), cann_code: code }
            }
            other => other.to_string().into(),
        }
    }
}
