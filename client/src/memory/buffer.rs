//! Device memory.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use npud_proto::MAX_INLINE_BYTES;
use npud_proto::framing::{self, Messages};
use npud_proto::v1 as pb;

use crate::command::{Command, into_data};
use crate::connection::calls::rpc;
use crate::connection::handle::{Handle, Kind};
use crate::connection::room::Class;
use crate::connection::transfer_room::TransferRoom;
use crate::{Client, Error, Reason, Result};

/// A buffer. If this client allocated or imported it, dropping the last clone frees it.
#[derive(Clone)]
pub struct Buffer {
    pub(crate) handle: Arc<Handle>,
    info: pb::BufferInfo,
}

/// A place in a buffer, or in a PE's heap. `&buffer` converts to its start.
#[derive(Clone, Copy)]
pub struct Address<'a> {
    /// The handle of the buffer or of the team.
    pub(crate) handle: &'a Arc<Handle>,
    pub(crate) pe: Option<u32>,
    pub(crate) offset: u64,
    /// The size of the buffer or the heap.
    pub(crate) limit: u64,
    pub(crate) parameter: Option<u32>,
}

impl<'a> From<&'a Buffer> for Address<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        buffer.at(0)
    }
}

impl Address<'_> {
    /// In a [`Recorder`](crate::Recorder), makes this a parameter. Each replay then gives an address
    /// in its place.
    pub fn marked(self, parameter: u32) -> Self {
        Self { parameter: Some(parameter), ..self }
    }

    pub(crate) fn encode(self) -> Option<pb::Address> {
        Some(match self.pe {
            Some(pe) => pb::Address::in_heap(self.handle.id, pe, self.offset),
            None => pb::Address::new(self.handle.id, self.offset),
        })
    }

    /// Checks a range that is sent in pieces, so that no piece is written if the last is refused.
    pub(crate) fn check_room(self, size: u64) -> Result<()> {
        Error::check_bounds(self.offset, size, self.limit)
    }

    pub(crate) fn advanced(self, bytes: u64) -> Self {
        Self { offset: self.offset.saturating_add(bytes), ..self }
    }
}

impl Client {
    /// Opens a buffer that was granted to this client, by the handle that its owner passed on.
    pub async fn buffer(&self, handle: u64) -> Result<Buffer> {
        let request = pb::DescribeBufferRequest { buffer: handle };
        let described = self
            .call(Class::Control, rpc!(self.memory_service(), describe_buffer(request)))
            .await?;
        Ok(Buffer::borrowed(self.clone(), described.info.unwrap_or_default()))
    }
}

impl Buffer {
    pub(crate) fn owned(client: Client, info: pb::BufferInfo) -> Self {
        Self { handle: Handle::on_chip(client, Kind::Buffer, info.buffer, info.device), info }
    }

    pub(crate) fn borrowed(client: Client, info: pb::BufferInfo) -> Self {
        let buffer = Self::owned(client, info);
        buffer.handle.disown();
        buffer
    }

    pub(crate) fn client(&self) -> &Client {
        &self.handle.client
    }

    /// The number to give to a grantee.
    pub fn handle(&self) -> u64 {
        self.info.buffer
    }

    /// The physical id of the buffer's chip.
    pub fn device(&self) -> u32 {
        self.info.device
    }

    pub fn size(&self) -> u64 {
        self.info.size_bytes
    }

    pub fn at(&self, offset: u64) -> Address<'_> {
        Address { handle: &self.handle, pe: None, offset, limit: self.size(), parameter: None }
    }

    /// Writes data of any size.
    pub async fn write(&self, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        let data = data.into();
        if data.len() <= MAX_INLINE_BYTES {
            return Command::write(self.at(offset), data).call(self.client()).await.map(drop);
        }
        let room = TransferRoom::take(self.client(), Class::Upload).await;
        let progress = room.progress.clone();
        let upload = async {
            if let Some(outcome) = Box::pin(self.upload_directly(offset, &data)).await {
                return outcome;
            }
            self.upload_in(room, offset, data.len() as u64, stream::iter([data])).await
        };
        progress.watch(Box::pin(upload)).await
    }

    /// Reads data of any size.
    pub async fn read(&self, offset: u64, size: u64) -> Result<Bytes> {
        if size <= MAX_INLINE_BYTES as u64 {
            return into_data(Command::read(self.at(offset), size).call(self.client()).await?);
        }
        self.at(offset).check_room(size)?;
        let mut data = zeroed(size)?;
        self.read_to_slice(offset, &mut data).await?;
        Ok(data.into())
    }

    pub async fn fill(&self, offset: u64, size: u64, value: u8) -> Result<()> {
        Command::fill(self.at(offset), size, value).call(self.client()).await.map(drop)
    }

    /// Writes `size` bytes from `pieces`, without holding all of them in memory.
    pub async fn upload(
        &self,
        offset: u64,
        size: u64,
        pieces: impl Stream<Item = Bytes> + Send + 'static,
    ) -> Result<()> {
        let room = TransferRoom::take(self.client(), Class::Upload).await;
        room.progress.clone().watch(self.upload_in(room, offset, size, pieces)).await
    }

    async fn upload_in(
        &self,
        room: TransferRoom,
        offset: u64,
        size: u64,
        pieces: impl Stream<Item = Bytes> + Send + 'static,
    ) -> Result<()> {
        let pieces = room.progress.watch_source(pieces);
        if let Some(staging) = self.staging(offset, size).await {
            return staging.upload(size, pieces).await;
        }
        let header = pb::UploadRequest {
            dst: self.at(offset).encode(),
            size_bytes: size,
            data: Bytes::new(),
        };
        let pieces = pieces.flat_map(|piece| stream::iter(chunks(piece, framing::CHUNK_BYTES)));
        let frames =
            framing::joined(pieces).flat_map(|data| framing::chunk(framing::UPLOAD_DATA, data));
        let requests = framing::body(stream::iter([framing::message(&header)]).chain(frames));
        let call = async {
            let responses = self.client().bulk_call(framing::UPLOAD_PATH, size, requests).await?;
            responses.try_for_each(async |pb::UploadResponse {}| Ok(())).await
        };
        let mut sent = self.client().sent(room);
        sent.is_transfer = true;
        let outcome = call.await;
        sent.end();
        Ok(outcome?)
    }

    /// Reads `size` bytes in order, without holding all of them in memory.
    pub async fn download(
        &self,
        offset: u64,
        size: u64,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Send + Unpin + use<>> {
        let room = TransferRoom::take(self.client(), Class::Download).await;
        let progress = room.progress.clone();
        let mut chunks = progress.watch(self.download_in(room, offset, size)).await?;
        progress.chunks.begin(true);
        Ok(stream::poll_fn(move |context| {
            let polled = progress.poll(context, |context| chunks.poll_next_unpin(context));
            progress.chunks.begin(polled.is_ready());
            polled
        }))
    }

    pub(crate) async fn download_in(
        &self,
        room: TransferRoom,
        offset: u64,
        size: u64,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Send + Unpin + use<>> {
        let mut sent = self.client().sent(room);
        sent.is_transfer = true;
        let request = pb::DownloadRequest { src: self.at(offset).encode(), size_bytes: size };
        let request = framing::body(stream::iter([framing::message(&request)]));
        let started = self.client().bulk_call(framing::DOWNLOAD_PATH, size, request).await;
        let mut responses: Messages<pb::DownloadResponse> = started.inspect_err(|_| sent.end())?;
        Ok(stream::poll_fn(move |context| {
            let polled = responses.poll_next_unpin(context);
            if matches!(polled, Poll::Ready(None | Some(Err(_)))) {
                sent.end();
            }
            polled.map(|response| response.map(|response| Ok(response?.data)))
        }))
    }

    /// Like dropping the buffer, but waits for the daemon if this is the last clone.
    pub async fn free(self) -> Result<()> {
        self.handle.release().await
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.fmt(formatter)
    }
}

pub(crate) fn zeroed(size: u64) -> Result<Vec<u8>> {
    let zeros = usize::try_from(size).ok().and_then(|size| bytemuck::try_zeroed_vec(size).ok());
    zeros.ok_or_else(|| {
        let message = format!("could not allocate {size} bytes of host memory");
        Error::new(Reason::OutOfMemory, message)
    })
}

pub(crate) fn chunks(mut data: Bytes, most: usize) -> impl Iterator<Item = Bytes> + Send {
    std::iter::from_fn(move || (!data.is_empty()).then(|| data.split_to(data.len().min(most))))
}
