//! The messages that a worker takes, and the scheduling groups that send them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use crossbeam_channel::Sender;
use tokio::sync::{mpsc, oneshot};

use super::feeds::Feed;
use super::job::{DedupGuard, Job, JobPermit, Progress};
use crate::device::chip::{OpenChip, PooledStream, Slot};
use crate::device::command::{Command, Condition, Output, Update};
use crate::device::memory::Buffer;
use crate::error::{Error, Result};

/// No lane has this id, so a message for it only wakes the worker.
pub const NO_LANE: u64 = 0;

/// Returns a new id for a lane or a scheduling group.
pub fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(NO_LANE + 1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub enum Message {
    RunAlone {
        chip: Arc<OpenChip>,
        group: Arc<SchedulingGroup>,
        job: Job,
    },
    OpenLane {
        lane: u64,
        group: Arc<SchedulingGroup>,
        stream: Box<PooledStream>,
        slot: Slot,
    },
    Lane(u64, LaneMessage),
    EndGroup(u64, Error),
    Update(Update, Option<DedupGuard>, oneshot::Sender<Result<()>>),
    Wait(Condition, oneshot::Sender<Result<i32>>),
    EndWaits {
        buffer: u64,
        range: Range<u64>,
        cause: Error,
    },
    Watch(Arc<dyn Feed>),
    Ping(oneshot::Sender<()>),
    /// The chip is closing, and a busy worker would not leave its context by itself.
    LeaveContext,
}

pub enum LaneMessage {
    Enqueue(Vec<Job>),
    Bind(mpsc::UnboundedSender<Progress>),
    Unbind,
    /// The sender is dropped when the work has stopped.
    Cancel(Error, oneshot::Sender<()>),
    Acknowledge(oneshot::Sender<Option<Error>>),
    /// Asks whether the lane has failed.
    Check(oneshot::Sender<Option<Error>>),
    /// Asks for CANN's id of the lane's stream.
    Identify(oneshot::Sender<Option<u32>>),
    Wake,
    Close(Error),
}

/// The inbox of each chip's worker, with the chip's id. Sending never blocks, because credits and
/// call limits bound what is sent.
#[derive(Clone, Default)]
pub struct Workers(pub(super) Arc<[(u32, Sender<Message>)]>);

impl Workers {
    pub(super) fn send(&self, device: u32, message: Message) {
        if let Some((_, inbox)) = self.0.iter().find(|(id, _)| *id == device) {
            // Sending cannot fail, because a worker runs for as long as the process.
            let _ = inbox.send(message);
        }
    }

    /// The waker gives `lane` a turn, if there is such a lane.
    pub(super) fn waker(&self, device: u32, lane: u64) -> Waker {
        Waker::from(Arc::new(LaneWaker { workers: self.clone(), device, lane }))
    }

    /// Has the chip's worker poll `feed` until the feed is quiet.
    pub fn watch(&self, device: u32, feed: Arc<dyn Feed>) {
        self.send(device, Message::Watch(feed));
    }

    /// The receiver is answered when the chip's worker next reads its inbox.
    pub fn ping(&self, device: u32) -> oneshot::Receiver<()> {
        let (reply, answer) = oneshot::channel();
        self.send(device, Message::Ping(reply));
        answer
    }

    pub(in crate::device) fn on_close(&self) -> impl Fn(u32) + use<> {
        let workers = self.clone();
        move |device| workers.send(device, Message::LeaveContext)
    }
}

struct LaneWaker {
    workers: Workers,
    device: u32,
    lane: u64,
}

impl Wake for LaneWaker {
    fn wake(self: Arc<Self>) {
        self.workers.send(self.device, Message::Lane(self.lane, LaneMessage::Wake));
    }
}

/// The work of one lease or one team. A worker takes turns between scheduling groups.
pub struct SchedulingGroup {
    pub(super) id: u64,
    pub(super) ended: OnceLock<Error>,
    pub workers: Workers,
    pub queued_commands: AtomicU64,
    pub completed_commands: AtomicU64,
}

impl SchedulingGroup {
    pub fn new(workers: &Workers) -> Arc<Self> {
        let (ended, queued_commands, completed_commands) = Default::default();
        Arc::new(Self {
            id: next_id(),
            ended,
            workers: workers.clone(),
            queued_commands,
            completed_commands,
        })
    }

    /// Cancels all the group's work, and refuses the work that has not reached a worker yet.
    pub fn end(&self, cause: &Error) {
        let _ = self.ended.set(cause.clone());
        self.workers.0.iter().for_each(|(device, _)| self.end_work_on(*device, cause));
    }

    /// Cancels the group's work on one chip, and ends its streams there.
    pub fn end_work_on(&self, device: u32, cause: &Error) {
        self.workers.send(device, Message::EndGroup(self.id, cause.clone()));
    }

    /// Fails the waits, of any group, that are now pending on the words in `range`.
    pub fn end_waits(&self, buffer: &Buffer, range: Range<u64>, cause: Error) {
        self.workers
            .send(buffer.chip().id, Message::EndWaits { buffer: buffer.address(), range, cause });
    }

    /// Runs a command that the daemon itself has made.
    pub fn run(self: &Arc<Self>, command: Command) -> impl Future<Output = Result<Output>> + use<> {
        self.run_alone(command, JobPermit::default())
    }

    /// Runs a command outside any stream. Dropping the future ends a wait, but other work continues.
    pub fn run_alone(
        self: &Arc<Self>,
        command: Command,
        permit: JobPermit,
    ) -> impl Future<Output = Result<Output>> + use<> {
        let outcome = command.home().cloned().map(|chip| {
            let (job, outcome) = Job::call(&chip, command, permit);
            if let Some(job) = job {
                self.workers.send(chip.id, Message::RunAlone { chip, group: self.clone(), job });
            }
            outcome
        });
        async move { outcome.ok_or_else(|| Error::missing("stream"))?.await }
    }
}
