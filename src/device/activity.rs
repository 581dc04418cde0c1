//! How each command appears in a trace.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use super::{Command, Place, Quorum, UpdateOp};
use crate::trace::{self, Activity, Kind, Name, Origin};

const WORDS_NAMED: usize = 16;

impl Command {
    /// Gives nothing unless a subscriber wants it. `device` is its stream's chip, if it has a stream.
    #[inline]
    pub fn activity(&self, origin: &Origin, device: Option<u32>, stream: u64) -> Option<Activity> {
        if trace::is_watched() { self.describe(origin, device, stream) } else { None }
    }

    fn describe(&self, origin: &Origin, device: Option<u32>, stream: u64) -> Option<Activity> {
        let fixed = Name::Fixed;
        let (kind, name, size_bytes) = match self {
            Self::Launch(launch) => {
                (Kind::Kernel, Name::Shared(launch.function.symbol.name.clone()), 0)
            }
            Self::Write { data, .. } => (Kind::Copy, fixed("write"), data.len() as u64),
            Self::Read { size, .. } => (Kind::Copy, fixed("read"), *size as u64),
            Self::HostCopy(copy) => (
                Kind::Copy,
                fixed(if copy.to_host { "read" } else { "write" }),
                copy.range.len() as u64,
            ),
            Self::Fill { size, .. } => (Kind::Fill, fixed("fill"), *size),
            Self::Put(put) => {
                let sizes = put
                    .transfers
                    .iter()
                    .map(|it| it.size)
                    .chain(put.writes.iter().map(|it| it.1.len() as u64));
                match (put.signal.as_ref().map(|signal| signal.op), sizes.sum()) {
                    (None, size) => (Kind::Copy, fixed("copy"), size),
                    (Some(UpdateOp::Set), 0) => (Kind::Signal, fixed("set"), 0),
                    (Some(UpdateOp::Add), 0) => (Kind::Signal, fixed("add"), 0),
                    (Some(UpdateOp::Set), size) => (Kind::Signal, fixed("put and set"), size),
                    (Some(UpdateOp::Add), size) => (Kind::Signal, fixed("put and add"), size),
                }
            }
            Self::Wait { quorum: Quorum::Whichever, .. } => (Kind::Wait, fixed("test"), 0),
            Self::Wait { .. } => (Kind::Wait, fixed("wait"), 0),
            Self::WaitEvent { .. } => (Kind::Wait, fixed("wait for event"), 0),
            Self::Hold(_) => (Kind::Wait, fixed("barrier"), 0),
            Self::Mark(marker) => (Kind::Marker, Name::Shared(marker.text.clone()), 0),
            Self::RecordEvent(_) | Self::Reduce(_) | Self::Synchronize | Self::Refused(_) => {
                return None;
            }
        };
        let mut activity =
            Activity::begin(kind, device.or_else(|| Some(self.home()?.id)), origin, || name)?;
        let record = activity.record();
        (record.stream, record.size_bytes) = (stream, size_bytes);
        match self {
            Self::Put(put) => {
                record.words.extend(put.signal.iter().map(|signal| word_id(&signal.word)))
            }
            Self::Wait { waits, .. } => {
                record.words.extend(waits.iter().take(WORDS_NAMED).map(|wait| word_id(&wait.word)))
            }
            Self::Mark(marker) => {
                (record.mark, record.wants_exact_end) = (Some((marker.kind, marker.id)), true)
            }
            _ => {}
        }
        Some(activity)
    }
}

/// The same for all who reach the word, and no clue to its address.
fn word_id(word: &Place) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(word.buffer.address() + word.offset)
}
