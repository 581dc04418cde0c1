//! The one form in which work reaches a worker, whichever way it came in.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_acl::DeviceRange;

use super::event::Recording;
use super::{Buffer, BufferKind, Event, Function, OpenChip};
use crate::error::{Error, Result};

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
    /// The signal is raised once all transfers are confirmed complete.
    Copy {
        transfers: Vec<Transfer>,
        signal: Option<Update>,
    },
    Launch(Launch),
    Signal(Update),
    Wait(Wait),
    RecordEvent(Recording),
    WaitEvent {
        event: Arc<Event>,
        recording: u64,
        timeout: Option<Duration>,
    },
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

pub struct Launch {
    pub function: Arc<Function>,
    pub blocks: u16,
    /// Packed as the kernel reads them.
    pub arguments: Vec<u8>,
    /// Those that the arguments point into.
    pub buffers: Vec<Arc<Buffer>>,
    pub timeout: Duration,
    /// The client chose the timeout, so it is worth a marker on each side to time it exactly.
    pub timed_alone: bool,
}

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

pub struct Wait {
    pub word: Place,
    pub comparison: Comparison,
    pub value: i32,
    pub timeout: Option<Duration>,
}

pub type Comparison = fn(&i32, &i32) -> bool;

impl Command {
    /// The chip that runs it when no stream is named.
    pub fn home(&self) -> Option<&Arc<OpenChip>> {
        match self {
            Self::Write { dst: place, .. }
            | Self::Read { src: place, .. }
            | Self::Fill { dst: place, .. }
            | Self::Signal(Update { word: place, .. })
            | Self::Wait(Wait { word: place, .. }) => Some(place.chip()),
            Self::Copy { transfers, signal } => {
                let first = transfers.first().map(|transfer| &transfer.src);
                first.or(signal.as_ref().map(|signal| &signal.word)).map(Place::chip)
            }
            Self::Launch(launch) => Some(launch.function.chip()),
            Self::RecordEvent(recording) => Some(recording.chip()),
            Self::WaitEvent { event, .. } => Some(event.chip()),
            Self::Synchronize | Self::Refused(_) => None,
        }
    }
}

impl Output {
    pub fn into_data(self) -> Bytes {
        match self {
            Self::Data(data) => data,
            Self::Nothing | Self::Word(_) => Bytes::new(),
        }
    }

    pub fn into_word(self) -> i32 {
        match self {
            Self::Word(word) => word,
            Self::Nothing | Self::Data(_) => 0,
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

    pub(super) fn write_now(&self, data: &[u8]) -> Result<()> {
        self.buffer.check_usable()?;
        self.buffer
            .memory()
            .write(self.offset, data)
            .map_err(|error| self.buffer.access_failure(error))
    }
}
