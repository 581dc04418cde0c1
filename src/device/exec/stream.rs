//! A stream as the broker sees it. Each method sends a message to the stream's lane.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::StreamConfig;
use tokio::sync::{mpsc, oneshot};

use super::inbox::{LaneMessage, Message, SchedulingGroup, Workers, next_id};
use super::job::{Job, JobPermit, Progress, stream_destroyed};
use crate::device::chip::{OpenChip, PooledStream, Slot};
use crate::device::command::{Command, Output};
use crate::error::{Error, Result};
use crate::quota::Charge;

/// An ordered queue of commands on one chip.
pub struct Stream {
    pub chip: Arc<OpenChip>,
    workers: Workers,
    lane: u64,
}

impl Stream {
    /// `charges` last until the stream's work has stopped.
    pub async fn create(
        chip: Arc<OpenChip>,
        group: Arc<SchedulingGroup>,
        config: StreamConfig,
        charges: Vec<Arc<Charge>>,
    ) -> Result<Self> {
        let slot: Slot = Arc::new((chip.streams.take_named().await?, charges));
        let stream = PooledStream::take(chip.clone(), config, vec![slot.clone()]).await?.into();
        let (lane, workers) = (next_id(), group.workers.clone());
        workers.send(chip.id, Message::OpenLane { lane, group, stream, slot });
        Ok(Self { chip, workers, lane })
    }

    fn send(&self, message: LaneMessage) {
        self.workers.send(self.chip.id, Message::Lane(self.lane, message));
    }

    /// Sends the message now, and not when the future is polled.
    fn ask<T>(
        &self,
        message: impl FnOnce(oneshot::Sender<T>) -> LaneMessage,
    ) -> BoxFuture<'static, Result<T>>
    where
        T: Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.send(message(reply));
        Box::pin(
            self.chip.health.unless_stuck(async { answer.await.map_err(|_| stream_destroyed()) }),
        )
    }

    /// Queues a command. It stays queued even if the future is dropped, since later commands rely on it.
    pub fn run(
        &self,
        command: Command,
        permit: JobPermit,
    ) -> impl Future<Output = Result<Output>> + use<> {
        let (job, outcome) = Job::call(&self.chip, command, permit);
        job.into_iter().for_each(|job| self.enqueue(vec![job]));
        outcome
    }

    pub fn enqueue(&self, jobs: Vec<Job>) {
        self.send(LaneMessage::Enqueue(jobs));
    }

    /// Starts to report numbered jobs, whose numbers start again from 1.
    pub fn bind(&self) -> mpsc::UnboundedReceiver<Progress> {
        let (reports, progress) = mpsc::unbounded_channel();
        self.send(LaneMessage::Bind(reports));
        progress
    }

    pub fn unbind(&self) {
        self.send(LaneMessage::Unbind);
    }

    pub fn cann_id(&self) -> BoxFuture<'static, Result<Option<u32>>> {
        self.ask(LaneMessage::Identify)
    }

    /// Returns and clears the fault that the stream has last continued after.
    pub async fn set_fault_mode(&self, continues: Option<bool>) -> Result<Option<Error>> {
        self.ask(|reply| LaneMessage::SetFaultMode(continues, reply)).await?
    }

    /// Fails the stream now, unless it has failed. The future ends when its callers have been told.
    pub fn cancel(&self, cause: Error) -> impl Future<Output = ()> + use<> {
        self.ask(|stopped| LaneMessage::Cancel(cause, stopped)).map(drop)
    }

    /// Fails if the stream has a failure to acknowledge, at this point in its queue.
    pub fn check(&self) -> impl Future<Output = Result<()>> + use<> {
        let (failure, usable) = (self.ask(LaneMessage::Check), self.chip.health.check());
        async move {
            usable?;
            failure.await?.map_or(Ok(()), Err)
        }
    }

    /// Clears the stream's failure now. The future returns that failure.
    pub fn acknowledge(&self) -> BoxFuture<'static, Result<Option<Error>>> {
        self.ask(LaneMessage::Acknowledge)
    }

    /// Ends the stream at once, even while calls still hold it.
    pub fn destroy(&self) {
        self.send(LaneMessage::Close(stream_destroyed()));
    }
}

/// A call that is cancelled may drop a stream that never got a handle.
impl Drop for Stream {
    fn drop(&mut self) {
        self.destroy();
    }
}
