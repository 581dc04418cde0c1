//! The messages that a worker takes, and the scheduling groups that send them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use crossbeam_channel::Sender;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::feeds::Feed;
use super::job::{Job, JobPermit, Progress};
use super::signals::updates::Pending;
use super::signals::waits::Waiter;
use crate::busy::BusyByChip;
use crate::device::chip::{OpenChip, PooledStream, Slot};
use crate::device::command::{Command, Output};
use crate::device::memory::Buffer;
use crate::device::turns::WorkOwner;
use crate::error::{Error, Result};
use crate::limits;

/// No lane has this id, so a message for it only wakes the worker.
pub const NO_LANE: u64 = 0;

/// Returns a new id for a lane.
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
    Update(Pending),
    /// The waiters are for the owner with this id.
    Wait(u64, Vec<Waiter>),
    /// Asks which buffers the jobs of other owners than the buffers' own hold.
    Borrowed(oneshot::Sender<Vec<Borrowed>>),
    /// Ends the waits for the words at these addresses.
    EndWaits(Range<u64>, Error),
    Watch(Arc<dyn Feed>),
    Ping(oneshot::Sender<()>),
    /// The chip is closing, and a busy worker would not leave its context by itself.
    LeaveContext,
}

/// A buffer, and an owner whose unfinished job holds it.
pub type Borrowed = (Arc<Buffer>, Arc<WorkOwner>);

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
    /// Says whether to continue after a kernel's fault. The reply is the fault that was last passed.
    SetFaultMode(Option<bool>, oneshot::Sender<Result<Option<Error>>>),
    Wake,
    Close(Error),
}

/// The inbox of each chip's worker, with the chip's id. Sending never blocks, because credits and
/// call limits bound what is sent.
#[derive(Clone, Default)]
pub struct Workers(pub(super) Arc<[(u32, Sender<Message>)]>);

impl Workers {
    pub fn devices(&self) -> Vec<u32> {
        self.0.iter().map(|(id, _)| *id).collect()
    }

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

    /// Asks the chip's worker to poll `feed` until the feed is quiet.
    pub fn watch(&self, device: u32, feed: Arc<dyn Feed>) {
        self.send(device, Message::Watch(feed));
    }

    /// The receiver is answered when the chip's worker next reads its inbox.
    pub fn ping(&self, device: u32) -> oneshot::Receiver<()> {
        let (reply, answer) = oneshot::channel();
        self.send(device, Message::Ping(reply));
        answer
    }

    /// Lists buffers that are held by the jobs of an owner that did not allocate them.
    pub fn borrowed(&self, device: u32) -> oneshot::Receiver<Vec<Borrowed>> {
        let (reply, answer) = oneshot::channel();
        self.send(device, Message::Borrowed(reply));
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
    pub owner: Arc<WorkOwner>,
    /// The conditions that the group's waits may still add.
    pub(super) conditions: Arc<Semaphore>,
    /// The key is the chip. A stream that is being aborted keeps its slot, even if its lane is gone.
    pooled_slots: Mutex<BTreeMap<u32, PooledSlots>>,
    pub workers: Workers,
    pub queued_commands: AtomicU64,
    pub completed_commands: AtomicU64,
    /// The busy time of the lease's user. A team and the daemon have none.
    pub user_busy: OnceLock<BusyByChip>,
}

/// The pooled CANN streams that a group may still borrow on one chip.
#[derive(Clone)]
pub(super) struct PooledSlots {
    pub launches: Arc<Semaphore>,
    pub copies: Arc<Semaphore>,
    /// The turns of its named streams at large copies.
    pub copying_streams: Arc<Semaphore>,
}

impl SchedulingGroup {
    pub fn new(workers: &Workers) -> Arc<Self> {
        Arc::new(Self {
            owner: WorkOwner::new(),
            conditions: Arc::new(Semaphore::new(limits::LEASE_CONDITIONS.most)),
            pooled_slots: Mutex::default(),
            workers: workers.clone(),
            queued_commands: AtomicU64::new(0),
            completed_commands: AtomicU64::new(0),
            user_busy: OnceLock::new(),
        })
    }

    pub(super) fn pooled_slots(&self, device: u32) -> PooledSlots {
        let new = || PooledSlots {
            launches: Arc::new(Semaphore::new(limits::LEASE_POOLED_LAUNCHES.most)),
            copies: Arc::new(Semaphore::new(limits::LEASE_POOLED_COPIES.most)),
            copying_streams: Arc::new(Semaphore::new(limits::LEASE_COPYING_STREAMS.most)),
        };
        self.pooled_slots.lock().entry(device).or_insert_with(new).clone()
    }

    /// Cancels all the group's work, and refuses the work that has not reached a worker yet.
    pub fn end(&self, cause: &Error) {
        let _ = self.owner.ended.set(cause.clone());
        self.workers.0.iter().for_each(|(device, _)| self.end_work_on(*device, cause));
    }

    /// Cancels the group's work on one chip, and ends its streams there.
    pub fn end_work_on(&self, device: u32, cause: &Error) {
        self.workers.send(device, Message::EndGroup(self.owner.id, cause.clone()));
    }

    /// Fails the waits, of any group, that are now pending on the words in `range`.
    pub fn end_waits(&self, buffer: &Buffer, range: Range<u64>, cause: Error) {
        let addresses = buffer.position() + range.start..buffer.position() + range.end;
        self.workers.send(buffer.chip().id, Message::EndWaits(addresses, cause));
    }

    /// Runs a command that the daemon itself has made.
    pub fn run(self: &Arc<Self>, command: Command) -> impl Future<Output = Result<Output>> + use<> {
        self.run_alone(command, JobPermit::default())
    }

    /// Runs a command outside any stream. Dropping the future ends it, unless a copy or a kernel has started.
    pub fn run_alone(
        self: &Arc<Self>,
        command: Command,
        permit: JobPermit,
    ) -> impl Future<Output = Result<Output>> + use<> {
        let (group, owner) = (self.clone(), &self.owner);
        let chip = command.default_open_chip().map(|open| {
            open.cloned().or_else(|chip| chip.use_as(owner).ok_or_else(|| chip.clone()))
        });
        let start = move |chip: Arc<OpenChip>| {
            let (job, outcome) = Job::call(&chip, command, permit);
            if let Some(job) = job {
                group.workers.send(chip.id, Message::RunAlone { chip, group: group.clone(), job });
            }
            outcome
        };
        let closed = match chip {
            Some(Ok(open)) => return start(open).left_future(),
            closed => closed.and_then(std::result::Result::err),
        };
        let owner = owner.clone();
        let outcome = async move {
            let chip = closed.ok_or_else(|| Error::missing("stream"))?;
            start(chip.open_for_kept(&owner).await?).await
        };
        outcome.boxed().right_future()
    }
}
