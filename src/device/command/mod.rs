//! What a worker is asked to do, whichever transport the request came through.
//!
//! A command is immutable, so it can run more than once. The progress of one run is in its job's cursor.

mod activity;
mod place;
mod replay;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use npud_acl::KernelCall;
use npud_proto::v1::command_result::Value;
use npud_proto::v1::{LaunchResponse, MarkKind, Satisfied, TestResponse};
use tokio::sync::Mutex;

pub use place::Place;
pub use replay::{Patch, RecordedStep, Replay, ReplayValue, Source, Steps, in_step};

use super::chip::{Chip, OpenChip};
use super::memory::{Buffer, Era, Event, Function, HostBuffer, Pin};
use crate::error::{Error, Result};
use crate::quota::{Charge, Payer};

pub enum Command {
    Write {
        dst: Place,
        data: Bytes,
    },
    Read {
        src: Place,
        size: usize,
    },
    Fill {
        dst: Place,
        size: u64,
        value: u8,
    },
    Put(Put),
    HostCopy(HostCopy),
    BlockCopy(BlockCopy),
    Launch(Launch),
    Replay(Replay),
    /// Adds the chip's addend to a word. Only a worker makes this command.
    Reduce(Place, Pin),
    Wait {
        conditions: Vec<Arc<Condition>>,
        quorum: Quorum,
    },
    /// Once the earlier commands have completed, this calls the function and blocks the stream until
    /// its future ends. The future may be dropped at any moment.
    Barrier(Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>),
    RecordEvent(Arc<Event>),
    WaitEvent(WaitEvent),
    Mark {
        kind: MarkKind,
        id: u64,
        text: Arc<str>,
    },
    Synchronize,
    /// Takes the place of a command that the resolver refused, and fails the stream at that point.
    Refused(Error),
}

/// What a completed command returns.
#[derive(Debug)]
pub enum Output {
    Nothing,
    Data(Bytes),
    Word(i32),
    /// The conditions that were satisfied.
    Words(Vec<Satisfied>),
    /// The duration of each run of a timed launch.
    Timings(LaunchResponse),
}

pub struct Transfer {
    pub dst: Place,
    pub src: Place,
    pub size: u64,
}

pub struct HostCopy {
    pub device: Place,
    pub host: Arc<HostBuffer>,
    /// The range within `host`.
    pub range: Range<usize>,
    pub to_host: bool,
}

pub struct BlockCopy {
    pub device: Place,
    pub host: Arc<HostBuffer>,
    pub block_bytes: usize,
    /// Each block's offset from `device`, and its offset within `host`.
    pub blocks: Vec<(u64, usize)>,
    pub to_host: bool,
}

pub struct Launch {
    pub function: Arc<Function>,
    pub call: KernelCall,
    /// The buffers that the arguments point into.
    pub buffers: Vec<Arc<Buffer>>,
    /// Where the arguments point into a keeper's buffer, and that buffer's index in `buffers`. The
    /// argument holds an offset until the launch is issued.
    pub kept_pointers: Vec<(usize, usize)>,
    /// The buffers that the kernel may reach by their addresses. A replay holds this for its launches.
    pub era: Option<Arc<Era>>,
    /// This is present if the call needs a workspace.
    pub workspace_payer: Option<Arc<dyn Payer>>,
    pub timeout: Duration,
    /// The client chose the timeout, so markers before and after the launch measure it exactly.
    pub has_exact_timeout: bool,
    pub repeat: u32,
    /// Whether the output is the duration of each run.
    pub timed: bool,
}

/// Copies, a signal, or both. The signal is applied after all the copies have completed.
#[derive(Default)]
pub struct Put {
    /// The copies from the host.
    pub writes: Vec<(Place, Bytes)>,
    pub transfers: Vec<Transfer>,
    pub signal: Option<Update>,
    pub dedup: Option<DedupSlot>,
}

/// A request and its retries share this. It holds the outcome of the attempt that reached the word.
/// Each attempt locks it before the first copy, so no two attempts run at the same time.
pub type DedupSlot = Arc<Mutex<Option<Result<()>>>>;

#[derive(Clone)]
pub struct Update {
    pub word: Place,
    pub op: UpdateOp,
    pub value: i32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UpdateOp {
    Set,
    Add,
}

pub struct Condition {
    pub word: Place,
    pub comparison: fn(&i32, &i32) -> bool,
    pub value: i32,
    pub timeout: Option<Duration>,
    /// Only a condition that can stay pending has a charge.
    pub charge: Option<Charge>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    /// There is one condition, and the output is the value of its word.
    Only,
    Any,
    All,
    /// The output lists the conditions that are satisfied before their timeouts, perhaps none.
    Test,
}

pub struct WaitEvent {
    pub event: Arc<Event>,
    /// `None` means the latest recording at the time when the command is submitted.
    pub recording: Option<u64>,
    pub timeout: Option<Duration>,
    pub _charge: Option<Charge>,
}

/// How a command uses a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::device) enum Use {
    Read,
    Write,
    /// The buffer's own worker updates a word, after the command's tasks on the device.
    Signal,
    Wait,
}

impl Command {
    /// The chip that runs the command if the call names no stream.
    pub fn default_chip(&self) -> Option<&Arc<Chip>> {
        self.default_open_chip().map(|open| open.map_or_else(|chip| chip, |open| open.chip()))
    }

    /// The error is a chip that the command does not hold open, because its buffer is in a keeper.
    pub(in crate::device) fn default_open_chip(
        &self,
    ) -> Option<std::result::Result<&Arc<OpenChip>, &Arc<Chip>>> {
        let place = match self {
            Self::Write { dst: place, .. }
            | Self::Read { src: place, .. }
            | Self::Fill { dst: place, .. }
            | Self::HostCopy(HostCopy { device: place, .. })
            | Self::BlockCopy(BlockCopy { device: place, .. })
            | Self::Reduce(place, _) => place,
            Self::Wait { conditions, .. } => &conditions.first()?.word,
            Self::Put(Put { writes, transfers, signal, .. }) => {
                let source = transfers.first().map(|transfer| &transfer.src);
                let written = writes.first().map(|(dst, _)| dst);
                source.or(written).or(signal.as_ref().map(|it| &it.word))?
            }
            Self::Launch(launch) => return Some(Ok(launch.function.chip())),
            Self::Replay(replay) => return Some(Ok(&replay.steps.chip)),
            Self::RecordEvent(event) | Self::WaitEvent(WaitEvent { event, .. }) => {
                return Some(Ok(&event.chip));
            }
            Self::Barrier(_) | Self::Mark { .. } | Self::Synchronize | Self::Refused(_) => {
                return None;
            }
        };
        Some(place.buffer.own_chip().ok_or(place.chip()))
    }

    #[inline]
    pub(in crate::device) fn for_each_buffer(&self, mut visit: impl FnMut(&Arc<Buffer>, Use)) {
        match self {
            Self::Read { src, .. }
            | Self::HostCopy(HostCopy { device: src, to_host: true, .. })
            | Self::BlockCopy(BlockCopy { device: src, to_host: true, .. }) => {
                visit(&src.buffer, Use::Read);
            }
            Self::Write { dst, .. }
            | Self::Fill { dst, .. }
            | Self::HostCopy(HostCopy { device: dst, .. })
            | Self::BlockCopy(BlockCopy { device: dst, .. })
            | Self::Reduce(dst, _) => visit(&dst.buffer, Use::Write),
            Self::Put(Put { writes, transfers, signal, .. }) => {
                for Transfer { dst, src, .. } in transfers {
                    visit(&dst.buffer, Use::Write);
                    visit(&src.buffer, Use::Read);
                }
                writes.iter().for_each(|(dst, _)| visit(&dst.buffer, Use::Write));
                signal.iter().for_each(|update| visit(&update.word.buffer, Use::Signal));
            }
            Self::Launch(launch) => launch.buffers.iter().for_each(|it| visit(it, Use::Write)),
            Self::Replay(replay) => replay.for_each_buffer(&mut visit),
            Self::Wait { conditions, .. } => {
                conditions.iter().for_each(|it| visit(&it.word.buffer, Use::Wait))
            }
            Self::RecordEvent(_) | Self::WaitEvent(_) | Self::Barrier(_) | Self::Mark { .. } => {}
            Self::Synchronize | Self::Refused(_) => {}
        }
    }
}

impl Output {
    pub fn into_value(self) -> Option<Value> {
        Some(match self {
            Self::Nothing => return None,
            Self::Data(data) => Value::Data(data),
            Self::Word(word) => Value::Word(word),
            Self::Words(satisfied) => Value::Words(TestResponse { satisfied }),
            Self::Timings(timings) => Value::Timings(timings),
        })
    }

    pub fn into_data(self) -> Bytes {
        if let Self::Data(data) = self { data } else { Bytes::new() }
    }

    pub fn into_word(self) -> i32 {
        if let Self::Word(word) = self { word } else { 0 }
    }

    pub fn into_timings(self) -> LaunchResponse {
        if let Self::Timings(timings) = self { timings } else { LaunchResponse::default() }
    }

    pub fn into_words(self) -> Vec<Satisfied> {
        if let Self::Words(words) = self { words } else { Vec::new() }
    }
}
