//! How each command appears in a trace.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use super::{BlockCopy, Command, HostCopy, Place, Put, Quorum, UpdateOp};
use crate::trace::{self, Activity, Kind, Name, Origin};

const MOST_WORDS_IN_A_RECORD: usize = 16;

impl Command {
    /// Returns `None` unless a subscriber wants the record. `device` is the stream's chip, if any.
    #[inline]
    pub fn activity(&self, origin: &Origin, device: Option<u32>, stream: u64) -> Option<Activity> {
        if trace::is_watched() { self.describe(origin, device, stream) } else { None }
    }

    fn describe(&self, origin: &Origin, device: Option<u32>, stream: u64) -> Option<Activity> {
        use Name::{Fixed, Shared};
        let (kind, name, size_bytes) = match self {
            Self::Launch(launch) => (Kind::Kernel, Shared(launch.function.symbol.name.clone()), 0),
            Self::Replay(_) => (Kind::Kernel, Fixed("replay"), 0),
            Self::Write { data, .. } => (Kind::Copy, Fixed("write"), data.len() as u64),
            Self::Read { size, .. } => (Kind::Copy, Fixed("read"), *size as u64),
            Self::HostCopy(HostCopy { to_host, range, .. }) => {
                (Kind::Copy, Fixed(if *to_host { "read" } else { "write" }), range.len() as u64)
            }
            Self::BlockCopy(BlockCopy { to_host, block_bytes, blocks, .. }) => {
                let size = (blocks.len() * block_bytes) as u64;
                (Kind::Copy, Fixed(if *to_host { "gather" } else { "scatter" }), size)
            }
            Self::Fill { size, .. } => (Kind::Fill, Fixed("fill"), *size),
            Self::Put(Put { writes, transfers, signal, .. }) => {
                let written = writes.iter().map(|(_, data)| data.len() as u64);
                let size = transfers.iter().map(|it| it.size).chain(written).sum();
                match (signal.as_ref().map(|signal| signal.op), size) {
                    (None, size) => (Kind::Copy, Fixed("copy"), size),
                    (Some(UpdateOp::Set), 0) => (Kind::Signal, Fixed("set"), 0),
                    (Some(UpdateOp::Add), 0) => (Kind::Signal, Fixed("add"), 0),
                    (Some(UpdateOp::Set), size) => (Kind::Signal, Fixed("put and set"), size),
                    (Some(UpdateOp::Add), size) => (Kind::Signal, Fixed("put and add"), size),
                }
            }
            Self::Wait { quorum: Quorum::Test, .. } => (Kind::Wait, Fixed("test"), 0),
            Self::Wait { .. } => (Kind::Wait, Fixed("wait"), 0),
            Self::WaitEvent(_) => (Kind::Wait, Fixed("wait for event"), 0),
            Self::Barrier(_) => (Kind::Wait, Fixed("barrier"), 0),
            Self::Mark { text, .. } => (Kind::Marker, Shared(text.clone()), 0),
            Self::RecordEvent(_) | Self::Reduce(..) | Self::Synchronize | Self::Refused(_) => {
                return None;
            }
        };
        let device = device.or_else(|| Some(self.default_chip()?.id));
        let mut activity = Activity::begin(kind, device, origin, || name)?;
        let record = activity.record();
        (record.stream, record.size_bytes) = (stream, size_bytes);
        match self {
            Self::Put(put) => record.words.extend(put.signal.iter().map(|it| word_id(&it.word))),
            Self::Wait { conditions, .. } => {
                let named = conditions.iter().take(MOST_WORDS_IN_A_RECORD);
                record.words.extend(named.map(|it| word_id(&it.word)));
            }
            Self::Mark { kind, id, .. } => {
                (record.mark, record.wants_exact_end) = (Some((*kind, *id)), true)
            }
            _ => {}
        }
        Some(activity)
    }
}

/// The id is the same for every caller who uses the word, and does not reveal the word's address.
fn word_id(word: &Place) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(word.position())
}
