//! An ordered queue of commands, sent through a ring or in batches through `Submit`.

mod binding;
pub(crate) mod event;
mod link;
mod submission;

use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use npud_proto::MAX_INLINE_BYTES;
use npud_proto::v1::{self as pb, command::Kind};
use tokio::sync::oneshot;

use crate::command::{Command, Output, into_data, into_durations, into_word, into_words};
use crate::connection::calls::Owner;
use crate::connection::calls::rpc;
use crate::connection::handle::{self, Handle};
use crate::connection::room::Class;
use crate::memory::buffer::chunks;
use crate::stream::binding::Binding;
use crate::stream::submission::{Reply, Submission};
use crate::{
    Address, Client, Device, Error, Event, Launch, MarkKind, Quorum, Reason, Result, Satisfied,
    Signal, Transfer, Wait,
};

/// A stream. Its methods return once the command is queued, and wait only for credit.
///
/// A failure drops every later command. Each method returns that failure until it is
/// [acknowledged](Self::acknowledge). Dropping the last clone cancels the unfinished commands, so
/// call [`synchronize`](Self::synchronize) first.
#[derive(Clone)]
pub struct Stream {
    pub(crate) handle: Arc<Handle>,
    device: u32,
    pub(crate) submission: Arc<Submission>,
    _binding: Arc<Binding>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct StreamOptions {
    /// From 0 (the highest) to 7.
    pub priority: u32,
    pub fast_launch: bool,
    pub fast_sync: bool,
}

/// The result of a queued command. Dropping it does not cancel the command.
#[must_use = "await it for the result"]
pub struct Pending<T> {
    outcome: oneshot::Receiver<Result<Output>>,
    convert: fn(Output) -> Result<T>,
    /// Taken by the first poll.
    submission: Weak<Submission>,
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if self.outcome.is_empty()
            && let Some(submission) = std::mem::take(&mut self.submission).upgrade()
        {
            submission.spin_until(|| !self.outcome.is_empty());
        }
        self.outcome
            .poll_unpin(context)
            .map(|outcome| (self.convert)(outcome.unwrap_or_else(|_| Err(dropped()))?))
    }
}

fn dropped() -> Error {
    Error::new(Reason::Cancelled, "the stream was dropped")
}

impl Device {
    pub async fn create_stream(&self) -> Result<Stream> {
        self.create_stream_with(StreamOptions::default()).await
    }

    pub async fn create_stream_with(&self, options: StreamOptions) -> Result<Stream> {
        self.create_stream_for(Owner::Caller, options).await
    }

    pub(crate) async fn create_stream_for(
        &self,
        owner: Owner,
        options: StreamOptions,
    ) -> Result<Stream> {
        let (device, StreamOptions { priority, fast_launch, fast_sync }) = (self.id(), options);
        let create = async move |client: Client| {
            let request =
                pb::CreateStreamRequest { device: Some(device), priority, fast_launch, fast_sync };
            let stream = client.stream_service().create_stream(request).await?.into_inner().stream;
            Stream::bind(Handle::of(owner, client, handle::Kind::Stream, stream), device).await
        };
        self.client.create_for(owner, Class::Control, create).await
    }
}

impl Stream {
    pub(crate) async fn bind(handle: Arc<Handle>, device: u32) -> Result<Self> {
        let binding = Arc::new(Binding::open(handle.clone()).await?);
        Ok(Self { handle, device, submission: binding.submission.clone(), _binding: binding })
    }

    /// Whether its commands travel through shared memory.
    pub fn uses_ring(&self) -> bool {
        self.submission.has_local_ring()
    }

    /// Whether its commands travel on a TCP connection of their own, rather than through `Submit`.
    pub fn uses_remote_ring(&self) -> bool {
        self.submission.has_ring() && !self.uses_ring()
    }

    pub fn handle(&self) -> u64 {
        self.handle.id
    }

    /// The stream's id in CANN's logs and profiles. The id changes after a failure.
    pub async fn cann_id(&self) -> Result<Option<u32>> {
        let request = pb::DescribeStreamRequest { stream: self.handle.id };
        let described = self
            .handle
            .client
            .call(
                Class::Control,
                rpc!(self.handle.client.stream_service(), describe_stream(request)),
            )
            .await?;
        Ok(described.cann_stream_id)
    }

    /// Sets the id that later commands have in traces. 0 means no id.
    pub fn set_external_id(&self, id: u64) {
        self.submission.external_id.store(id, Ordering::Relaxed);
    }

    /// Queues a marker, for traces and CANN's profiler. `id` pairs a range's start with its end.
    pub async fn mark(&self, kind: MarkKind, text: &str, id: u64) -> Result<()> {
        let request = pb::MarkRequest { stream: 0, kind: kind.into(), text: text.to_owned(), id };
        self.queue(Command { kind: Kind::Mark(request), uses: Vec::new() }).await
    }

    pub(crate) async fn queue(&self, command: Command) -> Result<()> {
        self.push(command, None, || ()).await
    }

    async fn push(
        &self,
        command: Command,
        reply: Option<Reply>,
        on_queued: impl FnOnce(),
    ) -> Result<()> {
        self.handle.client.0.dropped.finished().await;
        self.submission.push(&self.handle.client.0.room, command, reply, on_queued).await
    }

    pub(crate) async fn queue_for<T>(
        &self,
        command: Command,
        convert: fn(Output) -> Result<T>,
    ) -> Result<Pending<T>> {
        let (reply, outcome) = oneshot::channel();
        self.push(command, Some(reply), || ()).await?;
        Ok(Pending { outcome, convert, submission: Arc::downgrade(&self.submission) })
    }

    /// Writes data of any size, as one command for each 2 MiB.
    pub async fn write(&self, dst: impl Into<Address<'_>>, data: impl Into<Bytes>) -> Result<()> {
        let (mut dst, data) = (dst.into(), data.into());
        if data.len() > MAX_INLINE_BYTES {
            dst.check_room(data.len() as u64)?;
        }
        for piece in chunks(data, MAX_INLINE_BYTES) {
            let next = dst.advanced(piece.len() as u64);
            self.queue(Command::write(dst, piece)).await?;
            dst = next;
        }
        Ok(())
    }

    /// Reads up to 2 MiB.
    pub async fn read(&self, src: impl Into<Address<'_>>, size: u64) -> Result<Pending<Bytes>> {
        self.queue_for(Command::read(src.into(), size), into_data).await
    }

    pub async fn fill(&self, dst: impl Into<Address<'_>>, size: u64, value: u8) -> Result<()> {
        self.queue(Command::fill(dst.into(), size, value)).await
    }

    pub async fn copy(&self, transfers: &[Transfer<'_>]) -> Result<()> {
        self.queue(Command::copy(transfers)).await
    }

    pub async fn launch(&self, launch: Launch) -> Result<()> {
        self.queue(launch.into()).await
    }

    /// Queues a launch. Its result is the device's time for each run.
    pub async fn time(&self, launch: Launch) -> Result<Pending<Vec<Duration>>> {
        self.queue_for(launch.timed().into(), into_durations).await
    }

    /// Raises the signal once everything before it has completed.
    pub async fn signal(&self, signal: Signal<'_>) -> Result<()> {
        self.queue(signal.into()).await
    }

    pub async fn put_signal(&self, transfers: &[Transfer<'_>], signal: Signal<'_>) -> Result<()> {
        self.queue(Command::put_signal(transfers, signal)).await
    }

    /// Blocks the stream's later commands until the wait is satisfied.
    pub async fn wait(&self, wait: Wait<'_>) -> Result<Pending<i32>> {
        self.queue_for(wait.into(), into_word).await
    }

    /// Blocks the stream's later commands until any, or all, of the conditions are satisfied.
    pub async fn wait_many(
        &self,
        quorum: Quorum,
        waits: &[Wait<'_>],
    ) -> Result<Pending<Vec<Satisfied>>> {
        self.queue_for(Command::wait_many(waits, quorum), into_words).await
    }

    /// Returns the conditions that are true once all earlier commands have completed.
    pub async fn test(&self, conditions: &[Wait<'_>]) -> Result<Pending<Vec<Satisfied>>> {
        self.queue_for(Command::test(conditions), into_words).await
    }

    /// Reads a signal word once everything before it has completed.
    pub async fn fetch(&self, word: impl Into<Address<'_>>) -> Result<Pending<i32>> {
        self.queue_for(Command::fetch(word.into()), into_word).await
    }

    pub async fn record(&self, event: &Event) -> Result<()> {
        self.push_record(event, None).await
    }

    /// As [`record`](Self::record). The result comes when the stream has reached the recording, and
    /// polling it never busy-waits.
    pub async fn record_and_watch(&self, event: &Event) -> Result<Pending<()>> {
        let (reply, outcome) = oneshot::channel();
        self.push_record(event, Some(reply)).await?;
        Ok(Pending { outcome, convert: |_| Ok(()), submission: Weak::new() })
    }

    async fn push_record(&self, event: &Event, reply: Option<Reply>) -> Result<()> {
        // The daemon would not count a recording that it refuses, and later waits would hang.
        if event.device != self.device || !event.belongs_to(&self.handle.client) {
            let message =
                format!("the event is not this client's, on the stream's device {}", self.device);
            return Err(Error::new(Reason::WrongDevice, message));
        }
        let count = || _ = event.recordings.fetch_add(1, Ordering::Relaxed);
        self.push(event.record_command(), reply, count).await
    }

    /// Blocks the stream's later commands until the event's latest recording completes. If there is
    /// no recording yet, this waits for the first recording.
    pub async fn wait_event(&self, event: &Event, timeout: Option<Duration>) -> Result<()> {
        self.queue(event.wait_command(timeout)).await
    }

    /// Waits until everything queued so far has completed.
    pub async fn synchronize(&self) -> Result<()> {
        self.checkpoint().await?.await
    }

    /// Whether the daemon has reported the end of every queued command.
    pub fn is_idle(&self) -> bool {
        self.submission.is_idle()
    }

    pub(crate) async fn checkpoint(&self) -> Result<Pending<()>> {
        let kind = Kind::Synchronize(pb::SynchronizeRequest::default());
        self.queue_for(Command { kind, uses: Vec::new() }, |_| Ok(())).await
    }

    /// Stops the running command and drops the rest. This is a failure, so acknowledge it.
    pub async fn cancel(&self) {
        self.submission.cancel();
        self.failure().await;
    }

    /// Waits until the stream has a failure to acknowledge, and returns that failure.
    pub async fn failure(&self) -> Error {
        self.submission.failure().await
    }

    /// Clears and returns the failure that a method has reported. The buffers are not affected.
    pub fn acknowledge(&self) -> Option<Error> {
        self.submission.acknowledge()
    }
}
