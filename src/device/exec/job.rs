//! One run of a command, and the way in which its outcome is reported.

use std::sync::{Arc, Weak};

use tokio::sync::{OwnedMutexGuard, oneshot};

use crate::bounds::Permit;
use crate::device::chip::Chip;
use crate::device::command::{Command, Condition, Output, Use, WaitEvent};
use crate::device::memory::{Buffer, Recording, Timestamp};
use crate::error::{Because, Error, Reason, Result};
use crate::trace::Activity;

pub struct Job {
    pub(super) run: Run,
    pub(super) reply: Reply,
    pub(super) activity: Option<Activity>,
}

/// A run holds all that its tasks use, and counts as a writer of each buffer that it writes.
pub struct Run {
    pub command: Arc<Command>,
    pub cursor: Cursor,
}

/// How much of the command has been issued, and what the run has acquired so far.
#[derive(Default)]
pub struct Cursor {
    /// The step that a replay has reached. The other fields are then about that step.
    pub step: usize,
    /// The number of parts that are issued: a launch's runs, blocks, or a put's writes and transfers.
    pub parts: usize,
    /// The number of bytes of the next part that are issued.
    pub bytes: u64,
    pub workspace: Option<Arc<Buffer>>,
    /// An event's time, or the start and the end of each run of a timed launch.
    pub timestamps: Vec<Arc<Timestamp>>,
    pub recording: Option<Recording>,
    pub awaited_recording: u64,
    pub dedup: Option<DedupGuard>,
    /// The conditions of a wait that has started. Each is dropped when it ends.
    pub conditions: Vec<Weak<Condition>>,
}

pub type DedupGuard = OwnedMutexGuard<Option<Result<()>>>;

/// What a client's call brings with its command. The daemon's own commands use the default.
#[derive(Default)]
pub struct JobPermit {
    pub permit: Option<Permit>,
    pub activity: Option<Activity>,
}

pub enum Reply {
    /// The job is a call of its own. The permit counts it for as long as it is queued.
    Call(oneshot::Sender<Result<Output>>, Option<Permit>),
    /// The job is reported as [`Progress`], under this number.
    Numbered(u64),
}

/// What a stream tells the `Submit` call that is bound to it.
pub enum Progress {
    Completed {
        through: u64,
        outputs: Vec<(u64, Output)>,
    },
    Failed(Failure),
    /// The stream no longer exists.
    Ended(Error),
}

#[derive(Clone)]
pub struct Failure {
    pub error: Error,
    pub completed_through: u64,
    pub submitted_through: u64,
    pub command: Option<u64>,
}

impl Job {
    /// Make jobs in the order of submission, because this numbers an event's recordings.
    pub fn new(command: impl Into<Arc<Command>>, reply: Reply, activity: Option<Activity>) -> Self {
        let mut run = Run { command: command.into(), cursor: Cursor::default() };
        run.for_each_written(Buffer::add_writer);
        match &*run.command {
            Command::RecordEvent(event) => run.cursor.recording = Some(event.next_recording()),
            Command::WaitEvent(WaitEvent { event, recording, .. }) => {
                run.cursor.awaited_recording =
                    recording.unwrap_or_else(|| event.latest_recording());
            }
            _ => {}
        }
        Self { run, reply, activity }
    }

    /// Makes the job of a single call, and the future of its outcome. There is no job if the chip
    /// cannot be used.
    pub(super) fn call(
        chip: &Chip,
        command: Command,
        JobPermit { permit, activity }: JobPermit,
    ) -> (Option<Self>, impl Future<Output = Result<Output>> + use<>) {
        let (reply, outcome) = oneshot::channel();
        let mut job = Some(Self::new(command, Reply::Call(reply, permit), activity));
        if let Err(error) = chip.health.check()
            && let Some(job) = job.take()
        {
            job.reply.refuse(job.activity, error);
        }
        (job, chip.health.unless_stuck(async { outcome.await.map_err(|_| stream_destroyed())? }))
    }
}

impl Cursor {
    /// The workspace stays, because the earlier steps may still be using it.
    pub fn next_step(&mut self) {
        (self.step, self.parts, self.bytes) = (self.step + 1, 0, 0);
        self.conditions.clear();
    }
}

impl Run {
    /// The command, or the step that a replay has reached, unless that is a launch.
    #[inline]
    pub fn next_command(&self) -> Option<&Command> {
        match &*self.command {
            Command::Replay(replay) => replay.command_at(self.cursor.step),
            Command::Launch(_) => None,
            command => Some(command),
        }
    }

    #[inline]
    pub fn is_at_launch(&self) -> bool {
        match &*self.command {
            Command::Replay(replay) => replay.is_launch_at(self.cursor.step),
            command => matches!(command, Command::Launch(_)),
        }
    }

    /// The number of a replay's steps that are not issued yet.
    pub fn steps_left(&self) -> usize {
        match &*self.command {
            Command::Replay(replay) => replay.steps.list.len() - self.cursor.step,
            _ => 0,
        }
    }

    /// Leaves each condition of a started wait to its waiter, so that its buffer and its charge end
    /// with it. A command that can run again keeps them.
    pub fn release_conditions(&mut self) {
        if let Some(Command::Wait { conditions, .. }) = Arc::get_mut(&mut self.command) {
            conditions.clear();
        }
    }

    #[inline]
    fn for_each_written(&self, visit: impl Fn(&Buffer)) {
        self.command.for_each_buffer(|buffer, usage| {
            if matches!(usage, Use::Write | Use::Signal) {
                visit(buffer);
            }
        });
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.for_each_written(Buffer::remove_writer);
    }
}

impl Reply {
    /// A numbered job gets no answer here: its stream reports the failure as [`Progress`].
    pub(super) fn refuse(self, activity: Option<Activity>, error: Error) {
        activity.into_iter().for_each(|activity| activity.end(Some(&error)));
        if let Self::Call(reply, _permit) = self {
            let _ = reply.send(Err(error));
        }
    }
}

pub fn stream_destroyed() -> Error {
    Reason::StreamDestroyed.because("the stream was destroyed")
}
