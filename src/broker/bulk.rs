//! Transfers that are too large for one message.

use std::pin::pin;

use bytes::Bytes;
use futures_util::stream::{self, FuturesOrdered, Stream, StreamExt};
use npud_proto::framing::CHUNK_BYTES;
use npud_proto::v1::{self as pb, address::Base};
use tokio::sync::mpsc;

use super::Call;
use super::handles::Owner;
use crate::device::{BufferKind, Command, Place};
use crate::error::{Error, Result};
use crate::limits;

/// Enough to keep the network and the device busy at once.
const CHUNKS_IN_FLIGHT: usize = 4;
/// Of an upload whose client sends larger ones.
const LARGE_CHUNKS_IN_FLIGHT: usize = 2;
/// About what one transfer holds in the daemon while its client stalls.
const HELD_BYTES: usize = 4 << 20;

/// The memory of one transfer, which lasts as long as its client likes.
enum Extent {
    /// A buffer of the caller's own, which outlasts a `Free`.
    Held(Place),
    /// Access to this can be taken away, so it is resolved for each chunk and held for none longer.
    Revocable(pb::Address),
}

impl Call {
    fn extent(&self, address: Option<pb::Address>, size: u64, field: &str) -> Result<Extent> {
        let (place, address) = (self.place(address, size, field)?, address.unwrap_or_default());
        let is_own = match address.base {
            Some(Base::Buffer(handle)) => {
                self.reachable_buffer(handle, |_, owner| owner == Owner::Lease(self.lease.id))?
            }
            _ => false,
        };
        Ok(if is_own && place.buffer.kind != BufferKind::Published {
            Extent::Held(place)
        } else {
            Extent::Revocable(address)
        })
    }

    /// The chunk lies within the range that was checked at the start.
    fn chunk(&self, extent: &Extent, offset: u64) -> Result<Place> {
        match extent {
            Extent::Held(start) => Ok(start.advanced(offset)),
            Extent::Revocable(start) => {
                Ok(self.place(Some(*start), 0, "the transfer")?.advanced(offset))
            }
        }
    }

    pub async fn upload(
        &self,
        requests: impl Stream<Item = Result<pb::UploadRequest>>,
    ) -> Result<()> {
        let _permit = self.permit(HELD_BYTES, false).await?;
        let mut writes = FuturesOrdered::new();
        let mut outcome = self
            .while_leased(async {
                let mut requests = pin!(requests);
                let first = requests.next().await.unwrap_or_else(|| Err(Error::missing("dst")))?;
                let (extent, size) =
                    (self.extent(first.dst, first.size_bytes, "dst")?, first.size_bytes);
                let mut chunks =
                    pin!(stream::iter([Ok(first.data)]).chain(requests.map(later_chunk)));
                let mut sent = 0;
                while let Some(data) = chunks.next().await.transpose()? {
                    let offset = sent;
                    sent += limits::INLINE_BYTES.check(data.len())? as u64;
                    if sent > size {
                        break;
                    }
                    let is_large = data.len() > CHUNK_BYTES;
                    let most = if is_large { LARGE_CHUNKS_IN_FLIGHT } else { CHUNKS_IN_FLIGHT };
                    while writes.len() >= most {
                        writes.next().await.transpose()?;
                    }
                    writes.push_back(self.run_alone(
                        Command::Write { dst: self.chunk(&extent, offset)?, data },
                        None,
                    ));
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

    pub async fn download(
        self,
        request: pb::DownloadRequest,
    ) -> Result<mpsc::Receiver<Result<Bytes>>> {
        let permit = self.permit(HELD_BYTES, false).await?;
        let extent = self.extent(request.src, request.size_bytes, "src")?;
        let (responses, receiver) = mpsc::channel(1);
        // A task of its own, so that a reader who stalls does not keep the buffer past the lease.
        tokio::spawn(async move {
            let outcome =
                self.while_leased(self.send_chunks(extent, request.size_bytes, &responses)).await;
            drop(permit);
            if let Err(error) = outcome {
                let _ = responses.send(Err(error)).await;
            }
        });
        Ok(receiver)
    }

    async fn send_chunks(
        &self,
        extent: Extent,
        total: u64,
        responses: &mpsc::Sender<Result<Bytes>>,
    ) -> Result<()> {
        let (mut offsets, mut reads) = ((0..total).step_by(CHUNK_BYTES), FuturesOrdered::new());
        loop {
            for offset in offsets.by_ref().take(CHUNKS_IN_FLIGHT - reads.len()) {
                let size = usize::try_from(total - offset).unwrap_or(usize::MAX).min(CHUNK_BYTES);
                reads.push_back(
                    self.run_alone(Command::Read { src: self.chunk(&extent, offset)?, size }, None),
                );
            }
            let Some(read) = reads.next().await else { return Ok(()) };
            if responses.send(Ok(read?.into_data())).await.is_err() {
                return Ok(());
            }
        }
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
