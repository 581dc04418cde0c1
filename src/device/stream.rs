//! How the layers above hand commands to a worker, and hear of their outcome.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use npud_acl::StreamConfig;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::meter::TenantMeter;
use super::pool::BorrowedQueue;
use super::worker::{LaneMessage, Message};
use super::{Chip, Command, OpenChip, Output, Watcher};
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::trace::Activity;

/// Whose work it is. A worker takes turns between tenants.
pub struct Tenant {
    pub(super) id: u64,
    pub(super) ended: OnceLock<Error>,
    pub meter: TenantMeter,
}

impl Tenant {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { id: next_id(), ended: OnceLock::new(), meter: TenantMeter::default() })
    }

    /// Cancels all its work, and refuses what is still on the way.
    pub fn end(&self, host: &super::Host, cause: Error) {
        let _ = self.ended.set(cause.clone());
        host.chips().iter().for_each(|chip| self.end_work_on(chip, cause.clone()));
    }

    /// Cancels its work on one chip, and ends its streams there.
    pub fn end_work_on(&self, chip: &Chip, cause: Error) {
        chip.worker.send(Message::EndTenant(self.id, cause));
    }
}

pub(super) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A command, with the slot that its outcome travels back through.
pub struct Job {
    pub command: Command,
    pub reply: Reply,
    pub activity: Option<Activity>,
}

/// What a client's command brings with it. The daemon's own bring nothing.
#[derive(Default)]
pub struct Admission {
    pub permit: Option<OwnedSemaphorePermit>,
    pub activity: Option<Activity>,
}

pub enum Reply {
    /// A call of its own. The permit counts it for as long as it is queued.
    Call(oneshot::Sender<Result<Output>>, Option<OwnedSemaphorePermit>),
    /// Reported as [`Progress`], by this number.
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

/// Gives no job if the chip cannot be used.
fn call(
    chip: &Chip,
    command: Command,
    Admission { permit, activity }: Admission,
) -> (Option<Job>, impl Future<Output = Result<Output>> + Send + use<>) {
    let (reply, outcome) = oneshot::channel();
    let job = match chip.health.check() {
        Ok(()) => Some(Job { command, reply: Reply::Call(reply, permit), activity }),
        Err(error) => {
            activity.into_iter().for_each(|activity| activity.end(Some(&error)));
            let _ = reply.send(Err(error));
            None
        }
    };
    (job, chip.health.unless_stuck(async { outcome.await.unwrap_or_else(|_| Err(destroyed())) }))
}

fn destroyed() -> Error {
    Code::Aborted.because("STREAM_DESTROYED", "the stream was destroyed")
}

impl Command {
    /// For the daemon's own work.
    pub fn run(self, tenant: &Arc<Tenant>) -> impl Future<Output = Result<Output>> + Send + use<> {
        self.run_admitted(tenant, Admission::default())
    }

    /// Runs by itself, in no stream's order. Dropping the future ends a wait; other work runs on.
    pub fn run_admitted(
        self,
        tenant: &Arc<Tenant>,
        admission: Admission,
    ) -> impl Future<Output = Result<Output>> + Send + use<> {
        let outcome = self.home().cloned().map(|chip| {
            let (job, outcome) = call(&chip, self, admission);
            if let Some(job) = job {
                chip.worker.clone().send(Message::RunAlone { chip, tenant: tenant.clone(), job });
            }
            outcome
        });
        async move { outcome.ok_or_else(|| Error::missing("stream"))?.await }
    }
}

/// An ordered queue of commands on one chip.
pub struct Stream {
    chip: Arc<OpenChip>,
    lane: u64,
}

impl Stream {
    pub async fn create(
        chip: Arc<OpenChip>,
        tenant: Arc<Tenant>,
        config: StreamConfig,
    ) -> Result<Self> {
        let slot = chip
            .stream_slots
            .clone()
            .try_acquire_owned()
            .map_err(|_| limits::CHIP_STREAMS.reached())?;
        let slot = Arc::new(slot);
        let queue = BorrowedQueue::take(chip.clone(), config, vec![slot.clone()]).await?;
        let lane = next_id();
        chip.worker.send(Message::OpenLane { lane, tenant, queue, slot });
        Ok(Self { chip, lane })
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        &self.chip
    }

    /// Of the worker that runs it.
    pub fn watcher(&self) -> Watcher {
        Watcher(self.chip.worker.clone())
    }

    fn send(&self, message: LaneMessage) {
        self.chip.worker.send(Message::Lane(self.lane, message));
    }

    fn answer<T>(&self, answer: oneshot::Receiver<T>) -> impl Future<Output = Result<T>> + use<T> {
        self.chip.health.unless_stuck(async { answer.await.map_err(|_| destroyed()) })
    }

    /// Queues a command. It keeps its place even if the future is dropped: later commands rely on it.
    pub fn run(
        &self,
        command: Command,
        admission: Admission,
    ) -> impl Future<Output = Result<Output>> + Send + use<> {
        let (job, outcome) = call(&self.chip, command, admission);
        job.into_iter().for_each(|job| self.enqueue(vec![job]));
        outcome
    }

    /// Queues a command whose outcome nobody waits for. The future tells whether the stream took it.
    pub fn post(
        &self,
        command: Command,
        admission: Admission,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let taken = self.check();
        drop(self.run(command, admission));
        taken
    }

    pub fn enqueue(&self, jobs: Vec<Job>) {
        self.send(LaneMessage::Enqueue(jobs));
    }

    /// Starts reporting numbered jobs, counted afresh.
    pub fn bind(&self) -> mpsc::UnboundedReceiver<Progress> {
        let (reports, progress) = mpsc::unbounded_channel();
        self.send(LaneMessage::Bind(reports));
        progress
    }

    pub fn cann_id(&self) -> impl Future<Output = Result<Option<u32>>> + Send + use<> {
        let (reply, id) = oneshot::channel();
        self.send(LaneMessage::Identify(reply));
        self.answer(id)
    }

    pub fn unbind(&self) {
        self.send(LaneMessage::Unbind);
    }

    /// Fails the stream now, unless it has failed. The future ends when its callers have been told.
    pub fn cancel(&self, cause: Error) -> impl Future<Output = ()> + Send + use<> {
        let (stopped, outcome) = oneshot::channel();
        self.send(LaneMessage::Cancel(cause, stopped));
        let stopped = self.answer(outcome);
        async move { stopped.await.unwrap_or_default() }
    }

    /// Fails if the stream has a failure to acknowledge.
    pub fn check(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (reply, failure) = oneshot::channel();
        self.send(LaneMessage::Check(reply));
        let (usable, failure) = (self.chip.health.check(), self.answer(failure));
        async move {
            usable?;
            failure.await?.map_or(Ok(()), Err)
        }
    }

    /// Clears the stream's failure now. The future gives what it was.
    pub fn acknowledge(&self) -> impl Future<Output = Result<Option<Error>>> + Send + use<> {
        let (reply, failure) = oneshot::channel();
        self.send(LaneMessage::Acknowledge(reply));
        self.answer(failure)
    }

    /// Ends the stream at once, even while calls still hold it.
    pub fn destroy(&self) {
        self.send(LaneMessage::Close(destroyed()));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.destroy();
    }
}
