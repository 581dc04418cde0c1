//! Queued work, run one short step at a time.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_shim::{Failure, Result, code, failure};

use crate::kernel::Launch;
use crate::memory::StridedCopy;
use crate::runtime::event::Record;
use crate::runtime::exception::TaskId;
use crate::runtime::signal::Signal;
use crate::sim::Sim;

/// The most bytes that one step moves, so that other streams get their turn.
pub(crate) const STEP_BYTES: usize = 1 << 20;
/// A waiting task looks again after each pause. The pauses double, up to 64 times this long.
const FIRST_PAUSE: Duration = Duration::from_micros(16);

/// Work holds addresses, not memory: as on hardware, nothing keeps its operands alive.
#[derive(Clone)]
pub(crate) enum Work {
    Copy {
        to: usize,
        from: usize,
        len: usize,
    },
    /// An int32 sum.
    Reduce {
        to: usize,
        from: usize,
        len: usize,
    },
    Fill {
        to: usize,
        value: u8,
        len: usize,
    },
    Strided(Arc<StridedCopy>),
    Launch(Launch),
    Signal(Arc<Signal>),
    Record(Arc<Record>),
    /// A marker for the profiler.
    Trace,
}

impl Work {
    pub fn uses(&self, memory: &Range<usize>) -> bool {
        let overlaps = |start: usize, len: usize| start < memory.end && memory.start < start + len;
        match self {
            &Self::Copy { to, from, len } | &Self::Reduce { to, from, len } => {
                overlaps(to, len) || overlaps(from, len)
            }
            &Self::Fill { to, len, .. } => overlaps(to, len),
            Self::Strided(copy) => copy.extents().iter().any(|&(start, len)| overlaps(start, len)),
            Self::Signal(signal) => signal.word().is_some_and(|address| overlaps(address, 8)),
            Self::Launch(launch) => launch.args.uses(memory),
            Self::Record(_) | Self::Trace => false,
        }
    }

    fn fault_code(&self) -> i32 {
        match self {
            Self::Copy { .. } | Self::Reduce { .. } | Self::Fill { .. } => code::RT_SYS_DMA,
            Self::Strided(copy) if copy.is_operator => code::RT_VECTOR_CORE_EXCEPTION,
            Self::Strided(_) => code::RT_SYS_DMA,
            Self::Signal(signal) => signal.fault_code(),
            Self::Launch(..) => code::RT_AICORE_EXCEPTION,
            Self::Record(_) | Self::Trace => code::RT_INTERNAL_ERROR,
        }
    }
}

/// The work that remains after a step.
pub(crate) enum Step {
    Done,
    /// Another step, which starts from this position.
    Resume(usize),
    /// No more work, but the stream stays busy for this long.
    Occupy(Duration),
    /// The task waits for something that has not happened yet.
    Retry,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    At(usize),
    Faulting,
    Ending,
    TimingOut,
}

#[derive(Clone)]
pub(crate) struct Task {
    pub(super) id: TaskId,
    pub(super) work: Work,
    pub(super) stage: Stage,
}

impl Task {
    pub fn new(id: TaskId, work: Work, must_fault: bool) -> Self {
        let stage = if must_fault { Stage::Faulting } else { Stage::At(0) };
        Self { id, work, stage }
    }

    /// Runs one step. Returns the next stage and the pause before it, or `None` at the end.
    pub(super) fn step(&self, sim: &Sim, chip: u32) -> Result<Option<(Stage, Duration)>> {
        let position = match self.stage {
            Stage::At(position) => position,
            Stage::Faulting => return Err(Failure::new(self.work.fault_code(), "injected fault")),
            Stage::Ending => return Ok(None),
            Stage::TimingOut => return Err(failure!(RT_AICORE_TIMEOUT, "a kernel timed out")),
        };
        let step = self.run(sim, chip, position);
        let step = step.map_err(|fault| fault.with_code(self.work.fault_code()))?;
        Ok(match step {
            Step::Done => None,
            Step::Resume(position) => Some((Stage::At(position), Duration::ZERO)),
            Step::Occupy(time) if time < sim.kernel_timeout() => Some((Stage::Ending, time)),
            Step::Occupy(_) => Some((Stage::TimingOut, sim.kernel_timeout())),
            Step::Retry => Some((Stage::At(position + 1), FIRST_PAUSE * (1 << position.min(6)))),
        })
    }

    fn run(&self, sim: &Sim, chip: u32, done: usize) -> Result<Step> {
        // Pieces end on multiples of their size, so that whole pages stay whole.
        let piece = |to: usize, len: usize, size: usize| {
            let piece = (len - done).min(size - (to + done) % size);
            let more = done + piece < len;
            let next = if more { Step::Resume(done + piece) } else { Step::Done };
            (piece, next)
        };
        match &self.work {
            &Work::Copy { to, from, len } => {
                let (piece, next) = piece(to, len, STEP_BYTES);
                let source = sim.reach(chip, from + done, piece)?;
                sim.reach(chip, to + done, piece)?.copy_from(&source);
                Ok(next)
            }
            &Work::Reduce { to, from, len } => {
                let (piece, next) = piece(to, len, STEP_BYTES / 256);
                for at in (done..done + piece).step_by(4) {
                    sim.reach(chip, to + at, 4)?.add_from(&sim.reach(chip, from + at, 4)?);
                }
                Ok(next)
            }
            &Work::Fill { to, value, len } => {
                // Zeroing only releases pages, which is much quicker than writing them.
                let (piece, next) = piece(to, len, STEP_BYTES * if value == 0 { 16 } else { 1 });
                sim.reach(chip, to + done, piece)?.fill(value);
                Ok(next)
            }
            Work::Strided(copy) => copy.run(sim, chip, done),
            Work::Signal(signal) => signal.run(sim, chip),
            Work::Launch(launch) => launch.run(sim, chip, done),
            Work::Trace => {
                sim.profiler.count_trace();
                Ok(Step::Done)
            }
            Work::Record(record) => {
                record.finish(Some(Instant::now()));
                Ok(Step::Done)
            }
        }
    }

    /// Ends a task that will not run. Its event still looks complete.
    pub(super) fn discard(self) {
        if let Work::Record(record) = self.work {
            record.finish(None);
        }
    }
}
