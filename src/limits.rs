//! The limit on each count and size that a client controls. docs/limits.md lists them.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

use crate::error::{Because, Error, Reason, Result};

#[derive(Clone, Copy)]
pub struct Limit {
    pub most: usize,
    pub what: &'static str,
}

const fn limit(most: usize, what: &'static str) -> Limit {
    Limit { most, what }
}

pub const MESSAGE_BYTES: Limit = limit(npud_proto::MAX_MESSAGE_BYTES, "bytes in one request");
pub const INLINE_BYTES: Limit = limit(
    npud_proto::MAX_INLINE_BYTES,
    "bytes in one write, read or chunk (Upload and Download take any size)",
);
pub const STANDARD_MESSAGE_BYTES: Limit =
    limit(16 << 10, "bytes in one request for health or reflection");
pub const HEADER_BYTES: Limit = limit(16 << 10, "bytes of headers in one request");
pub const TRANSFERS: Limit = limit(65_536, "transfers in one command");
pub const ARGUMENT_BYTES: Limit = limit(4096, "bytes of kernel arguments");
pub const TILING_BYTES: Limit = limit(32 << 10, "bytes of tiling data in one launch");
pub const TILING_ARGUMENTS: Limit = limit(32, "tiling arguments in one launch");
pub const REPEATS: Limit = limit(1 << 20, "repeats of one launch");
pub const TIMED_REPEATS: Limit = limit(1000, "timed repeats of one launch");
pub const MODULE_BYTES: Limit = limit(npud_object::MAX_OBJECT_BYTES, "bytes in a kernel object");
pub const MARKER_BYTES: Limit = limit(254, "bytes in a marker's text");
pub const SUBSCRIBERS: Limit = limit(64, "trace subscribers");
pub const FILTER_ENTRIES: Limit = limit(64, "entries in one filter of a subscription");

pub const CONNECTIONS: Limit = limit(4096, "connections");
pub const HANDSHAKES: Limit = limit(256, "TLS handshakes under way");
pub const CONNECTION_CALLS: Limit = limit(8192, "open calls on one connection");
pub const SPARE_CALLS: Limit = limit(256, "further short calls on one connection");
pub const UNANSWERED_FRAMES: Limit =
    limit(65_536, "frames from a client that does not read its socket");
pub const LEASES: Limit = limit(8192, "leases");
pub const LEASE_HANDLES: Limit = limit(1 << 20, "handles in one lease");
pub const LEASE_CALLS: Limit = limit(
    4096,
    "unfinished unary commands in one lease, where each 64 KiB that one carries counts as another",
);
pub const SPARE_SIGNALS: Limit = limit(64, "further signals and small writes in one lease");
pub const SUBMIT_COMMANDS: Limit = limit(8192, "unfinished commands in one Submit call");
pub const BATCH_COMMANDS: Limit = limit(8192, "commands in one batch");
pub const SUBMIT_BYTES: Limit = limit(16 << 20, "bytes of unfinished commands in one Submit call");

// A lease's budget has room for the 256 MiB of both its blocking and its non-blocking commands.
pub const LEASE_MEMORY: Limit = limit(528 << 20, "bytes of the daemon's memory for one lease");
pub const USER_MEMORY: Limit = limit(1536 << 20, "bytes of the daemon's memory for one user");
pub const DAEMON_MEMORY: Limit = limit(3072 << 20, "bytes of the daemon's memory for all users");

// Each buffer is a mapping, and Linux allows a process 65,530 of those.
pub const HOST_BUFFERS: Limit = limit(16_384, "shared host buffers");

pub fn host_memory_bytes() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

pub fn host_buffer_bytes() -> Limit {
    let half = host_memory_bytes() / 2;
    limit(usize::try_from(half).unwrap_or(usize::MAX), "bytes in all shared host buffers")
}

// A stream with its context takes two of a chip's 1,984 hardware streams.
pub const CHIP_STREAMS: Limit = limit(512, "streams on one chip");
pub const CHIP_POOLED_LAUNCHES: Limit = limit(256, "launches with no stream on one chip");
pub const LEASE_POOLED_LAUNCHES: Limit =
    limit(16, "launches with no stream of one lease on one chip");
pub const LEASE_POOLED_COPIES: Limit = limit(4, "copies with no stream of one lease on one chip");
pub const LEASE_COPYING_STREAMS: Limit =
    limit(4, "streams of one lease that run large copies at once on one chip");
pub const CHIP_POOLED_COPIES: Limit = limit(16, "copies with no stream on one chip");

pub const SPARE_BLOCK_BYTES: Limit =
    limit(4 << 20, "bytes in a freed block that is kept for reuse");
pub const LEASE_SPARE_BLOCKS: Limit = limit(64, "freed blocks of one lease on one chip");
pub const LEASE_SPARE_BYTES: Limit =
    limit(32 << 20, "bytes in freed blocks of one lease on one chip");
pub const CHIP_SPARE_BYTES: Limit = limit(128 << 20, "bytes in freed blocks on one chip");

pub const RECORDING_STEPS: Limit = limit(16_384, "steps in one recording");
pub const RECORDING_SLOTS: Limit = limit(65_536, "slots in one recording");
pub const RECORDING_PARAMETERS: Limit = limit(1024, "parameters of one recording");
pub const RECORDING_BUFFERS: Limit = limit(4096, "buffers in one recording");
pub const LATE_OPERANDS: Limit =
    limit(1024, "addresses in the steps of one recording that each replay resolves again");

pub const CONDITIONS: Limit = limit(4096, "conditions in one wait or test");
pub const LEASE_CONDITIONS: Limit = limit(262_144, "conditions that one lease is waiting for");
pub const REQUEST_ID_BYTES: Limit = limit(128, "bytes in a request id");
pub const TEAM_PES: Limit = limit(1024, "PEs in one team");
pub const HEAP_BLOCKS: Limit = limit(65_536, "blocks in one symmetric heap");

pub const GRANTS: Limit = limit(1024, "grants on one buffer or set");
pub const ATTACHMENTS: Limit = limit(32_768, "attachments of one buffer");
pub const USER_ATTACHMENTS: Limit = limit(131_072, "attachments of one user");
pub const USER_IMPORTERS: Limit = limit(4096, "processes with attachments of one user");
pub const NAME_BYTES: Limit = limit(255, "bytes in a name or a namespace");
pub const SETS: Limit = limit(4096, "resident sets and drafts");
// Each parked set is an open file of a keeper.
pub const PARKED_SETS: Limit = limit(512, "parked sets");
pub const FINGERPRINT_BYTES: Limit = limit(16 << 10, "bytes in a set's fingerprint");
pub const SET_BUFFERS: Limit = limit(1024, "buffers in one set");
pub const SET_TENSORS: Limit = limit(1 << 20, "tensors in one set");
pub const MANIFEST_BYTES: Limit = limit(128 << 20, "bytes in one manifest");
pub const TENSOR_NAME_BYTES: Limit = limit(1024, "bytes in a tensor's name");
pub const TENSOR_RANK: Limit = limit(32, "dimensions of a tensor");
pub const METADATA_BYTES: Limit =
    limit(npud_proto::MAX_METADATA_BYTES, "bytes of a set's metadata");

pub const LOG_BYTES: Limit = limit(2 << 20, "bytes of unwritten log lines of one class");

/// The Unix socket has this many connections, and TCP has the same number again.
pub static CONNECTION_SLOTS: LazyLock<usize> =
    LazyLock::new(|| connections_within(getrlimit(Resource::Nofile).current));

/// Returns how many connections fit in a limit on open files. Their sockets take at most half of
/// the files that clients may use. `descriptors` shares out the rest.
pub fn connections_within(open_files: Option<u64>) -> usize {
    (unreserved_files(open_files) / 2).clamp(1, CONNECTIONS.most)
}

/// Returns how many files clients may use. The others are reserved for CANN and for reading `/proc`.
pub fn unreserved_files(open_files: Option<u64>) -> usize {
    let files = open_files.and_then(|files| usize::try_from(files).ok()).unwrap_or(usize::MAX);
    files - (files / 2).min(1024)
}

impl Limit {
    /// Returns `value`, if it is within the limit.
    pub fn check(self, value: impl TryInto<usize> + std::fmt::Display + Copy) -> Result<usize> {
        match value.try_into() {
            Ok(value) if value <= self.most => Ok(value),
            _ => Err(self.passed_by(value)),
        }
    }

    /// The error for one more than the limit allows.
    pub fn reached(self) -> Error {
        self.passed_by(self.most + 1)
    }

    pub fn passed_by(self, value: impl std::fmt::Display) -> Error {
        let Self { most, what } = self;
        Reason::OverLimit
            .because(format!("{value} is over the limit of {most} {what}"))
            .with("value", value)
            .with("limit", most)
    }
}
