//! What a ring of calls carries: allocations, frees, and small commands that name no stream.

use npud_proto::v1::{self as pb, command::Kind};
use prost::Message;

/// A client has at most this many calls without a reply.
pub const MOST_CALLS: usize = 32;
/// A command is at most this large, and reads at most this much.
pub const MOST_BYTES: usize = 8 << 10;

#[derive(Message)]
pub struct Request {
    /// The reply repeats this.
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(oneof = "Action", tags = "2, 3, 4, 5")]
    pub action: Option<Action>,
}

#[derive(Clone, prost::Oneof)]
#[allow(clippy::large_enum_variant)]
pub enum Action {
    #[prost(message, tag = 2)]
    Allocate(pb::AllocateRequest),
    #[prost(uint64, tag = 3)]
    Free(u64),
    #[prost(message, tag = 4)]
    Run(pb::Command),
    /// Cancels the call with the same id, which still gets one reply.
    #[prost(message, tag = 5)]
    Cancel(()),
}

#[derive(Message)]
pub struct Reply {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(message, optional, tag = 2)]
    pub error: Option<pb::Error>,
    #[prost(uint64, tag = 3)]
    pub buffer: u64,
    #[prost(message, optional, tag = 4)]
    pub result: Option<pb::CommandResult>,
}

/// Returns the name of the command's RPC, if the command suits a ring of calls. A wait does not,
/// because it could keep its place for ever.
pub fn method_of(kind: &Kind) -> Option<&'static str> {
    let method = match kind {
        Kind::Read(read) if read.size_bytes <= MOST_BYTES as u64 => "read",
        Kind::Write(_) => "write",
        Kind::Fill(_) => "fill",
        Kind::Copy(_) => "copy",
        Kind::Launch(launch) if !launch.timed => "launch",
        Kind::Replay(_) => "replay",
        Kind::Signal(_) => "signal",
        Kind::PutSignal(_) => "put_signal",
        Kind::Fetch(_) => "fetch",
        _ => return None,
    };
    (kind.encoded_len() <= MOST_BYTES).then_some(method)
}
