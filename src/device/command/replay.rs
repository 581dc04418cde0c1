//! A recording's steps, and what one replay fills in.

use std::sync::Arc;

use bytes::Bytes;

use super::{Command, Launch, Place, Use};
use crate::bounds::Held;
use crate::device::chip::OpenChip;
use crate::device::memory::{Buffer, Era};
use crate::error::Error;

/// All the replays of a recording share this.
pub struct Steps {
    /// The recording's handle, for errors.
    pub handle: u64,
    pub list: Vec<RecordedStep>,
    pub has_launches: bool,
    pub chip: Arc<OpenChip>,
    pub _memory: Held,
}

pub enum RecordedStep {
    /// The launch holds no buffer. Its patches fill in all its addresses.
    Launch(Launch, Vec<Patch>),
    Resolved(Command),
    /// Each replay resolves this step again. This is its index in [`Replay::late`].
    Late(usize),
}

pub struct Patch {
    /// The position in the argument block.
    pub at: usize,
    pub source: Source,
}

pub enum Source {
    /// An offset in one of [`Replay::buffers`].
    Buffer {
        index: usize,
        offset: u64,
    },
    Parameter(usize),
}

pub struct Replay {
    pub steps: Arc<Steps>,
    /// The buffers of the launches and the resolved steps, and whether a step writes each.
    pub buffers: Vec<(Arc<Buffer>, bool)>,
    pub values: Vec<ReplayValue>,
    pub late: Vec<Command>,
    pub memory: Held,
    /// The buffers that the kernels may reach by their addresses.
    pub _era: Option<Arc<Era>>,
}

pub enum ReplayValue {
    Bytes(Bytes),
    Address(Place),
    /// An address that no launch takes.
    ForLateSteps,
}

impl Replay {
    /// Returns the command of a step, unless the step is a launch.
    pub(in crate::device) fn command_at(&self, step: usize) -> Option<&Command> {
        match self.steps.list.get(step)? {
            RecordedStep::Launch(..) => None,
            RecordedStep::Resolved(command) => Some(command),
            RecordedStep::Late(index) => self.late.get(*index),
        }
    }

    pub(in crate::device) fn is_launch_at(&self, step: usize) -> bool {
        matches!(self.steps.list.get(step), Some(RecordedStep::Launch(..)))
    }

    pub(super) fn for_each_buffer(&self, visit: &mut dyn FnMut(&Arc<Buffer>, Use)) {
        for (buffer, is_written) in &self.buffers {
            visit(buffer, if *is_written { Use::Write } else { Use::Read });
        }
        for value in &self.values {
            if let ReplayValue::Address(place) = value {
                visit(&place.buffer, Use::Write);
            }
        }
        self.late.iter().for_each(|command| command.for_each_buffer(&mut *visit));
    }
}

/// Says which step of a recording an error is about.
pub fn in_step(error: Error, step: usize) -> Error {
    error.during(format_args!("step {step}")).with("step", step)
}
