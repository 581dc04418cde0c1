//! Buffers' handles, and transfers that are too large for one message.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, FuturesOrdered, Stream, StreamExt};
use npud_proto::v1 as pb;
use tokio::sync::mpsc;

use super::Call;
use super::grants::in_a_set;
use super::handles::{HeldBuffer, Object, Owner};
use super::share::Share;
use crate::device::{Buffer, BufferKind, Command};
use crate::error::{Code, Error, Result};
use crate::limits;

const DOWNLOAD_CHUNK: usize = 1 << 20;
/// Enough to keep the network and the device busy at once.
const CHUNKS_IN_FLIGHT: usize = 2;

impl HeldBuffer {
    pub fn info(&self, handle: u64) -> pb::BufferInfo {
        let Self { buffer, share, .. } = self;
        pb::BufferInfo {
            buffer: handle,
            device: buffer.chip().id,
            size_bytes: buffer.size,
            shareable: share.is_some(),
        }
    }
}

pub fn check_not_empty(size_bytes: u64) -> Result<()> {
    if size_bytes == 0 {
        Err(Error::invalid("size_bytes", "is 0; a buffer has at least one byte"))
    } else {
        Ok(())
    }
}

impl Call {
    pub async fn allocate(&self, request: pb::AllocateRequest) -> Result<u64> {
        let chip = self.broker.host.chip(request.device)?;
        check_not_empty(request.size_bytes)?;
        let buffer =
            Buffer::allocate(chip.open().await?, request.size_bytes, request.shareable).await?;
        let handle = self.broker.handles.mint();
        let share = request.shareable.then(|| Share::new(handle, &buffer, None));
        self.add_buffer(handle, HeldBuffer { buffer, grants: Arc::default(), share })
    }

    pub(super) fn add_buffer(&self, handle: u64, held: HeldBuffer) -> Result<u64> {
        self.broker.handles.insert(&self.lease, std::iter::once((handle, Object::Buffer(held))))?;
        Ok(handle)
    }

    pub fn free(&self, handle: u64) -> Result<()> {
        self.reachable_buffer(handle, |held, owner| match owner {
            _ if !self.owns(owner) => Err(super::grants::not_the_owner("free a buffer")),
            Owner::User(_) => Err(in_a_set("evict the set")),
            Owner::Lease(_) if held.buffer.kind == BufferKind::Published => Err(Code::FailedPrecondition
                .because("PUBLISHED", "the buffer is a publication; withdraw it, to learn when its importers have left")),
            Owner::Lease(_) => Ok(()),
        })??;
        self.take("buffer", handle, |_| Some(()))
    }

    pub fn describe_buffer(&self, handle: u64) -> Result<pb::BufferInfo> {
        self.reachable_buffer(handle, |held, _| held.info(handle))
    }

    pub async fn upload(
        &self,
        requests: impl Stream<Item = Result<pb::UploadRequest>>,
    ) -> Result<()> {
        let mut writes = FuturesOrdered::new();
        let mut outcome = self
            .while_leased(async {
                let mut requests = pin!(requests);
                let first = requests.next().await.unwrap_or_else(|| Err(Error::missing("dst")))?;
                let size = first.size_bytes;
                let dst = self.place(first.dst, size, "dst")?;
                let mut chunks =
                    pin!(stream::iter([Ok(first.data)]).chain(requests.map(later_chunk)));
                let mut sent = 0;
                while let Some(data) = chunks.next().await.transpose()? {
                    let offset = sent;
                    sent += limits::INLINE_BYTES.check(data.len())? as u64;
                    if sent > size {
                        break;
                    }
                    if writes.len() == CHUNKS_IN_FLIGHT {
                        writes.next().await.transpose()?;
                    }
                    writes.push_back(
                        Command::Write { dst: dst.advanced(offset), data }
                            .run(&self.lease.tenant, None),
                    );
                }
                if sent != size {
                    return Err(Error::invalid(
                        "size_bytes",
                        format_args!("is {size}, but the chunks held {sent} bytes"),
                    ));
                }
                Ok(())
            })
            .await;
        // Even after an error: nothing may still be landing when the caller hears of it.
        while let Some(write) = writes.next().await {
            outcome = outcome.and(write.map(drop));
        }
        outcome
    }

    pub fn download(
        self,
        request: pb::DownloadRequest,
    ) -> Result<mpsc::Receiver<Result<pb::DownloadResponse>>> {
        let src = self.place(request.src, request.size_bytes, "src")?;
        let (responses, receiver) = mpsc::channel(1);
        // A task of its own, so that a reader who stalls does not keep the buffer past the lease.
        tokio::spawn(async move {
            let (size, tenant, sender) = (request.size_bytes, &self.lease.tenant, &responses);
            let reads = (0..size).step_by(DOWNLOAD_CHUNK).map(move |offset| {
                let size = usize::try_from(size - offset).unwrap_or(usize::MAX).min(DOWNLOAD_CHUNK);
                Command::Read { src: src.advanced(offset), size }.run(tenant, None)
            });
            let outcome = self.while_leased(async move {
                let mut reads = stream::iter(reads).buffered(CHUNKS_IN_FLIGHT);
                while let Some(read) = reads.next().await {
                    if sender
                        .send(Ok(pb::DownloadResponse { data: read?.into_data() }))
                        .await
                        .is_err()
                    {
                        break;
                    }
                }
                Ok(())
            });
            if let Err(error) = outcome.await {
                let _ = responses.send(Err(error)).await;
            }
        });
        Ok(receiver)
    }
}

fn later_chunk(request: Result<pb::UploadRequest>) -> Result<Bytes> {
    match request? {
        pb::UploadRequest { dst: None, size_bytes: 0, data } => Ok(data),
        _ => {
            Err(Error::invalid("dst", "and `size_bytes` belong in an upload's first message alone"))
        }
    }
}
