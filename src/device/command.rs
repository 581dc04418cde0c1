//! The one form in which work reaches a worker, whichever way it came in.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use npud_acl::{DeviceRange, KernelCall};
use npud_proto::v1::{LaunchResponse, MarkKind, Satisfied};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::event::{Recording, Stamp};
use super::{Buffer, BufferKind, Event, Function, HostBuffer, OpenChip};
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
    Put(Box<Put>),
    HostCopy(HostCopy),
    Launch(Launch),
    /// Adds the chip's addend to a word. Only a worker makes these.
    Reduce(Place),
    Wait {
        waits: Vec<Wait>,
        quorum: Quorum,
    },
    /// Holds the stream, once all before it has completed, until the future ends. It may be
    /// dropped at any moment.
    Hold(BoxFuture<'static, Result<()>>),
    RecordEvent(Recording),
    WaitEvent {
        event: Arc<Event>,
        recording: u64,
        timeout: Option<Duration>,
        _charge: Option<Charge>,
    },
    Mark(Marker),
    Synchronize,
    /// Stands where a refused command would have, and fails the stream in its turn.
    Refused(Error),
}

/// What a completed command returns.
#[derive(Debug)]
pub enum Output {
    Nothing,
    Data(Bytes),
    Word(i32),
    /// The conditions that held.
    Words(Vec<Satisfied>),
    /// Of each run of a timed launch.
    Timings(LaunchResponse),
}

#[derive(Clone)]
pub struct Place {
    pub buffer: Arc<Buffer>,
    pub offset: u64,
}

#[derive(Clone)]
pub struct Transfer {
    pub dst: Place,
    pub src: Place,
    pub size: u64,
}

pub struct HostCopy {
    pub device: Place,
    pub host: Arc<HostBuffer>,
    /// Within `host`.
    pub range: std::ops::Range<usize>,
    pub to_host: bool,
}

pub struct Launch {
    pub function: Arc<Function>,
    pub call: KernelCall,
    /// Those that the arguments point into.
    pub buffers: Vec<Arc<Buffer>>,
    pub timeout: Duration,
    /// The client chose the timeout, so it is worth a marker on each side to time it exactly.
    pub timed_alone: bool,
    pub repeat: u32,
    pub extras: Option<Box<LaunchExtras>>,
}

/// What few launches have.
#[derive(Default)]
pub struct LaunchExtras {
    pub workspace_address: u64,
    pub workspace_payer: Option<Arc<dyn Payer>>,
    pub timed: bool,
    /// A start and an end for each run so far.
    pub stamps: Vec<Arc<Stamp>>,
}

pub struct Marker {
    pub kind: MarkKind,
    pub id: u64,
    pub text: Arc<str>,
}

/// Copies, a signal, or both. The signal is raised once all the copies are confirmed complete.
#[derive(Default)]
pub struct Put {
    /// From the host.
    pub writes: Vec<(Place, Bytes)>,
    pub transfers: Vec<Transfer>,
    pub signal: Option<Update>,
}

pub struct Update {
    pub word: Place,
    pub op: UpdateOp,
    pub value: i32,
    pub once: Option<Once>,
}

/// Shared by a request and its retries: the outcome of the one that reached its word.
pub type Ticket = Arc<Mutex<Option<Result<()>>>>;

/// Each attempt holds the ticket from before its first copy, so no two run at once.
pub enum Once {
    Unclaimed(Ticket),
    Claimed(OwnedMutexGuard<Option<Result<()>>>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    /// There is one wait, and its word is the output.
    Only,
    Any,
    All,
    /// Whichever hold before their timeouts, perhaps none.
    Whichever,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UpdateOp {
    Set,
    Add,
}

pub struct Wait {
    pub word: Place,
    pub comparison: Comparison,
    pub value: i32,
    pub timeout: Option<Duration>,
    /// Absent for one that cannot block.
    pub charge: Option<Charge>,
}

pub type Comparison = fn(&i32, &i32) -> bool;

impl Command {
    /// The chip that runs it when no stream is named.
    pub fn home(&self) -> Option<&Arc<OpenChip>> {
        match self {
            Self::Write { dst: place, .. }
            | Self::Read { src: place, .. }
            | Self::Fill { dst: place, .. }
            | Self::HostCopy(HostCopy { device: place, .. })
            | Self::Reduce(place) => Some(place.chip()),
            Self::Wait { waits, .. } => waits.first().map(|wait| wait.word.chip()),
            Self::Put(put) => {
                let source = put.transfers.first().map(|transfer| &transfer.src);
                let written = put.writes.first().map(|(dst, _)| dst);
                source
                    .or(written)
                    .or(put.signal.as_ref().map(|signal| &signal.word))
                    .map(Place::chip)
            }
            Self::Launch(launch) => Some(launch.function.chip()),
            Self::RecordEvent(recording) => Some(recording.chip()),
            Self::WaitEvent { event, .. } => Some(event.chip()),
            Self::Hold(_) | Self::Mark(_) | Self::Synchronize | Self::Refused(_) => None,
        }
    }

    /// The buffers that its tasks on the device reach.
    pub(super) fn buffers(&self) -> Vec<&Arc<Buffer>> {
        match self {
            Self::Write { dst: place, .. }
            | Self::Read { src: place, .. }
            | Self::Fill { dst: place, .. }
            | Self::HostCopy(HostCopy { device: place, .. })
            | Self::Reduce(place) => vec![&place.buffer],
            Self::Put(put) => {
                let copied = put.transfers.iter().flat_map(|it| [&it.dst, &it.src]);
                copied.chain(put.writes.iter().map(|(dst, _)| dst)).map(|it| &it.buffer).collect()
            }
            Self::Launch(launch) => launch.buffers.iter().collect(),
            _ => Vec::new(),
        }
    }
}

impl Output {
    pub fn into_data(self) -> Bytes {
        match self {
            Self::Data(data) => data,
            _ => Bytes::new(),
        }
    }

    pub fn into_word(self) -> i32 {
        match self {
            Self::Word(word) => word,
            _ => 0,
        }
    }

    pub fn into_timings(self) -> LaunchResponse {
        match self {
            Self::Timings(timings) => timings,
            _ => LaunchResponse::default(),
        }
    }

    pub fn into_words(self) -> Vec<Satisfied> {
        match self {
            Self::Words(words) => words,
            _ => Vec::new(),
        }
    }
}

impl From<Put> for Command {
    fn from(put: Put) -> Self {
        Self::Put(Box::new(put))
    }
}

impl HostCopy {
    /// Takes up to `most` bytes off its front.
    pub(super) fn split_off_front(&mut self, most: usize) -> Self {
        let range = self.range.start..self.range.start + self.range.len().min(most);
        let device = self.device.clone();
        (self.range.start, self.device.offset) = (range.end, device.offset + range.len() as u64);
        Self { device, host: self.host.clone(), range, to_host: self.to_host }
    }
}

impl Update {
    /// Notes that it reached its word, whatever came of that, so that no retry does.
    pub(super) fn conclude(self, outcome: &Result<()>) {
        if let Some(Once::Claimed(mut ticket)) = self.once {
            *ticket = Some(outcome.clone());
        }
    }
}

impl Place {
    pub fn chip(&self) -> &Arc<OpenChip> {
        self.buffer.chip()
    }

    pub fn advanced(&self, bytes: u64) -> Self {
        Self { buffer: self.buffer.clone(), offset: self.offset + bytes }
    }

    pub(super) fn is_remote(&self) -> bool {
        self.buffer.kind == BufferKind::Remote
    }

    pub(super) fn range(&self, skipped: u64, size: u64) -> Result<DeviceRange<'_>> {
        self.buffer.check_usable()?;
        Ok(self.buffer.memory().range(self.offset + skipped, size)?)
    }

    /// A synchronous copy, for a few bytes that nothing queued is about to touch.
    pub(super) fn read_now(&self, data: &mut [u8]) -> Result<()> {
        self.buffer.check_usable()?;
        self.buffer
            .memory()
            .read(self.offset, data)
            .map_err(|error| self.buffer.access_failure(error))
    }

    pub(super) fn read_word(&self) -> Result<i32> {
        let mut bytes = [0; 4];
        self.read_now(&mut bytes)?;
        Ok(i32::from_le_bytes(bytes))
    }

    pub(super) fn write_now(&self, data: &[u8]) -> Result<()> {
        self.buffer.check_usable()?;
        self.buffer
            .memory()
            .write(self.offset, data)
            .map_err(|error| self.buffer.access_failure(error))
    }
}
