//! Transfers that are too large for one message.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, FuturesOrdered, Stream, StreamExt};
use npud_proto::framing::CHUNK_BYTES;
use npud_proto::v1::{self as pb, address::Base};
use tokio::sync::mpsc;

use super::resolver::place;
use super::unary::run_alone;
use crate::bounds::{Held, Priority};
use crate::broker::lease::{Call, Owner};
use crate::broker::memory::BufferEntry;
use crate::device::{BufferKind, Command, Place, Writer};
use crate::error::{Error, Result};
use crate::limits;

/// This is enough to keep the network and the device busy at once.
const CHUNKS_IN_FLIGHT: usize = 4;
/// This applies to an upload whose client sends larger chunks.
const LARGE_CHUNKS_IN_FLIGHT: usize = 2;
/// One transfer holds about this much in the daemon while its client stalls.
const HELD_BYTES: usize = 4 << 20;

/// The memory of one transfer. A client can make a transfer last for any length of time.
enum Extent {
    /// The caller's own buffer, and an offset. The transfer continues even after a `Free`.
    Held(Writer, u64),
    /// Access to this memory can be revoked, so it is resolved again for each chunk.
    Revocable(pb::Address),
}

/// The future ends if a forced reset clears the memory's chip.
fn extent(
    call: &Call,
    address: Option<pb::Address>,
    size: u64,
    field: &str,
) -> Result<(Extent, impl Future<Output = Error> + use<>)> {
    let (place, address) = (place(call, address, size, field)?, address.unwrap_or_default());
    let cleared = place.chip().cleared();
    let is_own = match address.base {
        Some(Base::Buffer(handle)) => {
            BufferEntry::reach(call, handle, |_, owner| owner == Owner::Lease(call.lease.id))?
        }
        _ => false,
    };
    let extent = if is_own && place.buffer.kind != BufferKind::Published {
        Extent::Held(Writer::new(place.buffer), place.offset)
    } else {
        Extent::Revocable(address)
    };
    Ok((extent, cleared))
}

/// The chunk lies within the range that was checked at the start.
fn chunk(call: &Call, extent: &Extent, offset: u64) -> Result<Place> {
    call.lease.ended.get().cloned().map_or(Ok(()), Err)?;
    match extent {
        Extent::Held(buffer, start) => {
            Ok(Place { buffer: (*buffer).clone(), offset: start + offset })
        }
        Extent::Revocable(start) => {
            Ok(place(call, Some(*start), 0, "the transfer")?.advanced(offset))
        }
    }
}

pub async fn upload(
    call: &Call,
    requests: impl Stream<Item = Result<pb::UploadRequest>>,
) -> Result<()> {
    let _permit = call.lease.try_permit(HELD_BYTES)?;
    let mut writes = FuturesOrdered::new();
    let mut outcome = call
        .while_leased(async {
            let mut requests = pin!(requests);
            let first = requests.next().await.unwrap_or_else(|| Err(Error::missing("dst")))?;
            let (extent, cleared) = extent(call, first.dst, first.size_bytes, "dst")?;
            let size = first.size_bytes;
            let mut chunks = pin!(stream::iter([Ok(first.data)]).chain(requests.map(later_chunk)));
            let write_all = async {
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
                    let write = Command::Write { dst: chunk(call, &extent, offset)?, data };
                    writes.push_back(run_alone(call, write, None));
                }
                if sent != size {
                    let problem = format_args!("is {size}, but the chunks held {sent} bytes");
                    return Err(Error::invalid("size_bytes", problem));
                }
                Ok(())
            };
            tokio::select! { biased; cause = cleared => Err(cause), outcome = write_all => outcome }
        })
        .await;
    // Even after an error, no write may still be running when the caller gets the reply.
    while let Some(write) = writes.next().await {
        outcome = outcome.and(write.map(drop));
    }
    outcome
}

pub async fn download(
    call: Call,
    request: pb::DownloadRequest,
) -> Result<mpsc::Receiver<Result<Bytes>>> {
    let permit = call.lease.try_permit(HELD_BYTES)?;
    let (extent, cleared) = extent(&call, request.src, request.size_bytes, "src")?;
    let bytes = usize::try_from(request.size_bytes).unwrap_or(usize::MAX).min(HELD_BYTES);
    let memory = Arc::new(call.lease.budget.charge(bytes, Priority::Small.for_size(bytes))?);
    let (responses, receiver) = mpsc::channel(1);
    // This is a separate task, so that a stalled reader does not keep the buffer after the lease ends.
    tokio::spawn(async move {
        let outcome = tokio::select! {
            biased;
            cause = call.lease.ended.wait() => Err(cause.clone()),
            cause = cleared => Err(cause),
            () = responses.closed() => Ok(()),
            outcome = send_chunks(&call, extent, request.size_bytes, memory, &responses) => outcome,
        };
        drop(permit);
        if let Err(error) = outcome {
            let _ = responses.send(Err(error)).await;
        }
    });
    Ok(receiver)
}

async fn send_chunks(
    call: &Call,
    extent: Extent,
    total: u64,
    memory: Arc<Held>,
    responses: &mpsc::Sender<Result<Bytes>>,
) -> Result<()> {
    let (mut offsets, mut reads) = ((0..total).step_by(CHUNK_BYTES), FuturesOrdered::new());
    loop {
        for offset in offsets.by_ref().take(CHUNKS_IN_FLIGHT - reads.len()) {
            let size = usize::try_from(total - offset).unwrap_or(usize::MAX).min(CHUNK_BYTES);
            reads.push_back(run_alone(
                call,
                Command::Read { src: chunk(call, &extent, offset)?, size },
                None,
            ));
        }
        let Some(read) = reads.next().await else { return Ok(()) };
        if responses.send(Ok(Held::attach(memory.clone(), read?.into_data()))).await.is_err() {
            return Ok(());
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
