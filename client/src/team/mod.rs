//! A PE of a team: SHMEM's host API, with a status for every call.

pub(crate) mod symmetric;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join;
use npud_proto::v1::{self as pb, command::Kind};

use crate::command::{Command, encode_duration};
use crate::connection::calls::rpc;
use crate::connection::handle::{self, Handle};
use crate::connection::room::Class;
use crate::{
    Address, Buffer, Client, Comparison, Device, Element, Error, Name, Reason, Result, Signal,
    Stream, Symmetric, Wait,
};

/// The settings that all PEs of a team must agree on.
#[derive(Clone, Copy, Debug)]
pub struct TeamShape {
    pub pe_count: u32,
    pub heap_bytes: u64,
}

/// One PE. Its operations run in order on its default stream, or on the stream that
/// [`on_stream`](Self::on_stream) names. Methods that end in `_nbi` return once they are queued,
/// and the others once they have completed. [Acknowledge](Stream::acknowledge) a failure on
/// [`stream`](Self::stream).
///
/// Dropping the last clone leaves the team, which fails the other PEs' waits. For a clean exit,
/// call [`finalize`](Self::finalize).
#[derive(Clone)]
pub struct Team {
    handle: Arc<Handle>,
    pe: u32,
    shape: TeamShape,
    heap: Buffer,
    stream: Stream,
    /// Collective calls wait for this stream, so every clone keeps it alive.
    default_stream: Stream,
    timeout: Option<Duration>,
}

impl Device {
    /// Joins a team as `pe`, with its heap on this chip, and waits up to `timeout` for the others.
    pub async fn join_team(
        &self,
        name: impl Into<Name>,
        pe: u32,
        shape: TeamShape,
        timeout: Duration,
    ) -> Result<Team> {
        let (client, device, TeamShape { pe_count, heap_bytes }) = (&self.client, self.id(), shape);
        let request = pb::JoinTeamRequest {
            name: Some(name.into()),
            pe: Some(pe),
            pe_count,
            heap_bytes,
            device: Some(device),
            timeout: encode_duration(Some(timeout)),
        };
        client.0.leftovers.finished().await;
        // Dropping this future cancels the join.
        let joined =
            client.call(Class::Wait, rpc!(client.team_service(), join_team(request))).await?;
        let handle = Handle::new(client.clone(), handle::Kind::Team, joined.team);
        let heap =
            pb::BufferInfo { buffer: joined.heap, device, size_bytes: heap_bytes, shareable: true };
        // The daemon releases the heap and the stream together with the team.
        let stream = Handle::new(client.clone(), handle::Kind::Stream, joined.stream);
        stream.disown();
        let (stream, heap) =
            (Stream::bind(stream, device).await?, Buffer::borrowed(client.clone(), heap));
        Ok(Team { handle, pe, shape, heap, default_stream: stream.clone(), stream, timeout: None })
    }
}

impl Team {
    /// This PE's number.
    pub fn pe(&self) -> u32 {
        self.pe
    }

    pub fn pe_count(&self) -> u32 {
        self.shape.pe_count
    }

    /// This PE's heap, to attach or to grant.
    pub fn heap(&self) -> &Buffer {
        &self.heap
    }

    /// The PE's stream, for other commands: puts of many pieces, waits and kernels.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The same PE, with its operations on another stream.
    pub fn on_stream(&self, stream: &Stream) -> Self {
        Self { stream: stream.clone(), ..self.clone() }
    }

    /// The same PE, with a deadline for each of its waits and collective calls.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// The address of `array` on `pe`, for a [`Signal`], a [`Transfer`](crate::Transfer) or a kernel.
    pub fn at<T: Element>(&self, pe: u32, array: Symmetric<T>) -> Address<'_> {
        self.address(pe, array.offset())
    }

    pub fn address(&self, pe: u32, offset: u64) -> Address<'_> {
        Address {
            handle: &self.handle,
            pe: Some(pe),
            offset,
            limit: self.shape.heap_bytes,
            parameter: None,
        }
    }

    fn client(&self) -> &Client {
        &self.handle.client
    }

    /// Collective: allocates `len` zeroed elements on every PE.
    pub async fn allocate<T: Element>(&self, len: u64) -> Result<Symmetric<T>> {
        self.allocate_aligned(len, 0).await
    }

    pub async fn allocate_aligned<T: Element>(
        &self,
        len: u64,
        alignment_bytes: u64,
    ) -> Result<Symmetric<T>> {
        // An overflow is sent as too much, so that it fails on every PE.
        let size_bytes = len.saturating_mul(Symmetric::<T>::ELEMENT_BYTES);
        let timeout = self.begin_collective().await?;
        let request = pb::AllocateSymmetricRequest {
            team: self.handle.id,
            size_bytes,
            alignment_bytes,
            timeout,
        };
        let allocated = self
            .client()
            .call(Class::Wait, rpc!(self.client().team_service(), allocate_symmetric(request)))
            .await?;
        Ok(Symmetric::new(allocated.offset_bytes, len))
    }

    /// Collective: frees a block on every PE.
    pub async fn free<T: Element>(&self, block: Symmetric<T>) -> Result<()> {
        let timeout = self.begin_collective().await?;
        let request = pb::FreeSymmetricRequest {
            team: self.handle.id,
            offset_bytes: block.offset(),
            timeout,
        };
        self.client()
            .call(Class::Wait, rpc!(self.client().team_service(), free_symmetric(request)))
            .await?;
        Ok(())
    }

    /// Collective: returns when every PE has reached the barrier and completed its earlier work.
    pub async fn barrier(&self) -> Result<()> {
        let timeout = self.begin_collective().await?;
        self.barrier_command(timeout).call(self.client()).await.map(drop)
    }

    /// Queues a barrier, which blocks the stream's later commands.
    pub async fn barrier_nbi(&self) -> Result<()> {
        self.stream.queue(self.barrier_command(encode_duration(self.timeout))).await
    }

    fn barrier_command(&self, timeout: Option<prost_types::Duration>) -> Command {
        let request = pb::BarrierRequest { team: self.handle.id, timeout, stream: 0 };
        Command { kind: Kind::Barrier(request), uses: vec![self.handle.clone()] }
    }

    /// Waits for the streams, since a call could overtake their batches. Returns the time left.
    async fn begin_collective(&self) -> Result<Option<prost_types::Duration>> {
        let started = std::time::Instant::now();
        let quiet = async {
            tokio::select! {
                biased;
                quiet = try_join(self.stream.synchronize(), self.default_stream.synchronize()) => quiet.map(drop),
                cause = self.broken() => Err(cause),
            }
        };
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let message = "this PE's stream did not finish its commands in time";
        let late = |_| Error::new(Reason::WaitTimeout, message);
        tokio::time::timeout(limit, quiet).await.map_err(late)??;
        Ok(encode_duration(self.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()))))
    }

    /// Returns when the team has lost a PE. It asks the daemon only after a short delay.
    async fn broken(&self) -> Error {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let never = Wait::until(self.address(self.pe, 0), Comparison::Gt, i32::MAX);
        match self.client().wait(never).await {
            Err(cause) if cause.is(Reason::PeGone) => cause,
            _ => std::future::pending().await,
        }
    }

    /// Collective: passes a barrier, and leaves the team if this is the last clone.
    pub async fn finalize(self) -> Result<()> {
        self.barrier().await?;
        self.handle.release().await
    }

    /// Returns when this PE's earlier operations have completed.
    pub async fn quiet(&self) -> Result<()> {
        self.stream.synchronize().await
    }

    /// Orders earlier operations before later ones, which a stream does anyway.
    pub async fn fence(&self) -> Result<()> {
        let request = pb::FenceRequest { team: self.handle.id, stream: 0 };
        self.stream
            .queue(Command { kind: Kind::Fence(request), uses: vec![self.handle.clone()] })
            .await
    }

    /// Queues a signal, which is raised when this PE's earlier operations have completed.
    pub async fn signal_nbi(&self, signal: Signal<'_>) -> Result<()> {
        self.stream.signal(signal).await
    }

    /// A condition on one of this PE's own words, with this PE's deadline. It is for
    /// [`Client::wait_many`] and [`Client::test`], and for the same on a [`Stream`].
    pub fn until(&self, word: Symmetric<i32>, comparison: Comparison, value: i32) -> Wait<'_> {
        let mut wait = Wait::until(self.at(self.pe, word), comparison, value);
        wait.timeout = self.timeout;
        wait
    }

    /// Waits on the host, and blocks no stream. Returns the value that satisfied the wait.
    pub async fn wait_until(
        &self,
        word: Symmetric<i32>,
        comparison: Comparison,
        value: i32,
    ) -> Result<i32> {
        self.client().wait(self.until(word, comparison, value)).await
    }

    /// Queues a wait, which blocks the stream's later operations.
    pub async fn wait_until_nbi(
        &self,
        word: Symmetric<i32>,
        comparison: Comparison,
        value: i32,
    ) -> Result<()> {
        self.stream.wait(self.until(word, comparison, value)).await.map(drop)
    }

    /// Whether one of this PE's words satisfies the comparison now.
    pub async fn test(
        &self,
        word: Symmetric<i32>,
        comparison: Comparison,
        value: i32,
    ) -> Result<bool> {
        Ok(!self.client().test(&[self.until(word, comparison, value)]).await?.is_empty())
    }

    /// Reads a word of any PE now, without waiting for queued operations.
    pub async fn fetch(&self, pe: u32, word: Symmetric<i32>) -> Result<i32> {
        self.client().fetch(self.at(pe, word)).await
    }
}
