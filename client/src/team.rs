//! A PE of a team: SHMEM's host API, with a status for every call.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join;
use npud_proto::MAX_INLINE_BYTES;
use npud_proto::v1::{self as pb, command::Kind};

use crate::command::{Command, encode_duration};
use crate::handle::{self, Handle};
use crate::{
    Address, Buffer, Client, Comparison, Device, Element, Error, ErrorKind, Name, Result, Signal,
    Source, Stream, Symmetric, Transfer, Wait,
};

/// What all of a team's PEs must agree on.
#[derive(Clone, Copy, Debug)]
pub struct TeamShape {
    pub pe_count: u32,
    pub heap_bytes: u64,
}

/// One PE. Its operations run in order on its default stream, or on the one that
/// [`on_stream`](Self::on_stream) names. Those ending in `_nbi` return once they are queued, and the
/// others once they have completed. After a failure, [acknowledge](Stream::acknowledge) it on
/// [`stream`](Self::stream).
///
/// Dropping the last clone leaves the team, which fails the others' waits. To end in order,
/// [`finalize`](Self::finalize).
#[derive(Clone)]
pub struct Team {
    handle: Arc<Handle>,
    pe: u32,
    shape: TeamShape,
    heap: Buffer,
    stream: Stream,
    /// Collectives wait for it, so it must live whichever stream this clone uses.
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
        // Dropping this future gives the seat up.
        let joined = client.team_service().join_team(request).await?.into_inner();
        let handle = Handle::new(client.clone(), handle::Kind::Team, joined.team);
        let heap =
            pb::BufferInfo { buffer: joined.heap, device, size_bytes: heap_bytes, shareable: true };
        // The heap and the stream go with the team.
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

    /// For the rest: puts of many pieces, waits on the stream, kernels.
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

    /// Where `array` is on `pe`, for a [`Signal`], a [`Transfer`] or a kernel's argument.
    pub fn at<T: Element>(&self, pe: u32, array: Symmetric<T>) -> Address<'_> {
        self.address(pe, array.offset())
    }

    pub fn address(&self, pe: u32, offset: u64) -> Address<'_> {
        Address { handle: &self.handle, pe: Some(pe), offset, limit: self.shape.heap_bytes }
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
        let allocated = self.client().team_service().allocate_symmetric(request).await?;
        Ok(Symmetric::new(allocated.into_inner().offset_bytes, len))
    }

    /// Collective: frees a block on every PE.
    pub async fn free<T: Element>(&self, block: Symmetric<T>) -> Result<()> {
        let timeout = self.begin_collective().await?;
        let request = pb::FreeSymmetricRequest {
            team: self.handle.id,
            offset_bytes: block.offset(),
            timeout,
        };
        self.client().team_service().free_symmetric(request).await?;
        Ok(())
    }

    /// Collective: returns when every PE has got here, with its earlier operations complete.
    pub async fn barrier(&self) -> Result<()> {
        let timeout = self.begin_collective().await?;
        self.barrier_command(timeout).call(self.client()).await.map(drop)
    }

    /// A barrier as a command of the stream, which it holds back.
    pub async fn barrier_nbi(&self) -> Result<()> {
        self.stream.queue(self.barrier_command(encode_duration(self.timeout))).await
    }

    fn barrier_command(&self, timeout: Option<prost_types::Duration>) -> Command {
        let request = pb::BarrierRequest { team: self.handle.id, timeout, stream: 0 };
        Command { kind: Kind::Barrier(request), uses: vec![self.handle.clone()] }
    }

    /// A call could overtake the streams' batches, so they finish first. Gives the time that is left.
    async fn begin_collective(&self) -> Result<Option<prost_types::Duration>> {
        let started = std::time::Instant::now();
        let quiet = async {
            tokio::select! {
                biased;
                quiet = try_join(self.stream.synchronize(), self.default_stream.synchronize()) => quiet.map(drop),
                cause = self.broken() => Err(cause),
            }
        };
        tokio::time::timeout(self.timeout.unwrap_or(Duration::MAX), quiet).await.map_err(
            |_| {
                Error::new(
                    ErrorKind::DeadlineExceeded,
                    "WAIT_TIMEOUT",
                    "this PE's stream did not finish its commands in time",
                )
            },
        )??;
        Ok(encode_duration(self.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()))))
    }

    /// Ends when the team has lost a PE. It asks only if it is kept waiting.
    async fn broken(&self) -> Error {
        tokio::time::sleep(Duration::from_millis(50)).await;
        match self
            .client()
            .wait(Wait::until(self.address(self.pe, 0), Comparison::Gt, i32::MAX))
            .await
        {
            Err(cause) if cause.reason() == "PE_GONE" => cause,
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

    /// Copies `src` to the start of `dst` on `pe`.
    pub async fn put<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
    ) -> Result<()> {
        self.put_nbi(pe, dst, src).await?;
        self.quiet().await
    }

    /// A host source is copied before this returns; a device source must stay as it is until a quiet.
    pub async fn put_nbi<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
    ) -> Result<()> {
        match self.transfer(pe, dst, src.into())? {
            large if large.data.len() > MAX_INLINE_BYTES => {
                self.stream.write(large.dst, large.data).await
            }
            transfer => self.stream.copy(&[transfer]).await,
        }
    }

    /// Puts, and then raises `signal`: whoever sees the signal sees the data.
    pub async fn put_signal<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
        signal: Signal<'_>,
    ) -> Result<()> {
        self.put_signal_nbi(pe, dst, src, signal).await?;
        self.quiet().await
    }

    pub async fn put_signal_nbi<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
        signal: Signal<'_>,
    ) -> Result<()> {
        let transfer = self.transfer(pe, dst, src.into())?;
        if transfer.data.len() <= MAX_INLINE_BYTES {
            return self.stream.put_signal(&[transfer], signal).await;
        }
        // It goes as several commands, so the signal's faults must be found before the first.
        self.check_apart(&transfer, signal)?;
        drop(self.stream.read(signal.word, 4).await?);
        self.stream.write(transfer.dst, transfer.data).await?;
        self.stream.signal(signal).await
    }

    fn check_apart(
        &self,
        Transfer { dst, size, .. }: &Transfer<'_>,
        signal: Signal<'_>,
    ) -> Result<()> {
        let word = signal.word;
        let word_pe = if word.handle.id == self.heap.handle() {
            Some(self.pe)
        } else {
            word.pe.filter(|_| word.handle.id == self.handle.id)
        };
        if word_pe == dst.pe
            && word.offset < dst.offset + size
            && dst.offset < word.offset.saturating_add(4)
        {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "OVERLAP",
                "the signal word overlaps the put's destination",
            ));
        }
        if !word.offset.is_multiple_of(4) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "MISALIGNED_WORD",
                "a signal word must be 4-byte aligned",
            ));
        }
        if !signal.request_id.is_empty() {
            let message = format!(
                "a request id covers one command, and so at most {MAX_INLINE_BYTES} bytes from the host"
            );
            return Err(Error::new(ErrorKind::ResourceExhausted, "OVER_LIMIT", message));
        }
        Ok(())
    }

    fn transfer<'a, T: Element>(
        &'a self,
        pe: u32,
        dst: Symmetric<T>,
        src: Source<'a, T>,
    ) -> Result<Transfer<'a>> {
        let to = self.at(pe, dst);
        let transfer = match src {
            Source::Host(elements) => {
                Transfer::from_host(to, Bytes::copy_from_slice(bytemuck::cast_slice(elements)))
            }
            Source::Heap(array) => Transfer::new(to, self.at(self.pe, array), array.size_bytes()),
            Source::Device(from, len) => {
                Transfer::new(to, from, len.saturating_mul(Symmetric::<T>::ELEMENT_BYTES))
            }
        };
        Error::check_bounds(0, transfer.size, dst.size_bytes())?;
        Ok(transfer)
    }

    /// Reads `src` on `pe` into host memory.
    pub async fn get<T: Element>(&self, pe: u32, src: Symmetric<T>) -> Result<Vec<T>> {
        let mut elements = Vec::with_capacity(usize::try_from(src.len()).unwrap_or_default());
        let (mut offsets, mut reads) =
            ((0..src.size_bytes()).step_by(MAX_INLINE_BYTES), VecDeque::new());
        loop {
            for offset in offsets.by_ref().take(2 - reads.len()) {
                let size = (src.size_bytes() - offset).min(MAX_INLINE_BYTES as u64);
                reads.push_back(self.stream.read(self.at(pe, src).advanced(offset), size).await?);
            }
            let Some(read) = reads.pop_front() else { return Ok(elements) };
            elements.extend(bytemuck::pod_collect_to_vec::<u8, T>(&read.await?));
        }
    }

    /// Copies `src` on `pe` to the start of `dst` in this PE's own heap.
    pub async fn get_into<T: Element>(
        &self,
        dst: Symmetric<T>,
        pe: u32,
        src: Symmetric<T>,
    ) -> Result<()> {
        self.get_into_nbi(dst, pe, src).await?;
        self.quiet().await
    }

    pub async fn get_into_nbi<T: Element>(
        &self,
        dst: Symmetric<T>,
        pe: u32,
        src: Symmetric<T>,
    ) -> Result<()> {
        self.put_nbi(self.pe, dst, Source::Device(self.at(pe, src), src.len())).await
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

    /// Waits on the host, and holds back no stream. Gives the value that satisfied it.
    pub async fn wait_until(
        &self,
        word: Symmetric<i32>,
        comparison: Comparison,
        value: i32,
    ) -> Result<i32> {
        self.client().wait(self.until(word, comparison, value)).await
    }

    /// Queues a wait, which holds back the stream's later operations.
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

    /// Reads a word of any PE now, whatever is queued.
    pub async fn fetch(&self, pe: u32, word: Symmetric<i32>) -> Result<i32> {
        self.client().fetch(self.at(pe, word)).await
    }
}
