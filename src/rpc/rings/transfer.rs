//! Serves one upload or download on a connection of its own. It is checked and counted as its RPC.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use npud_proto::framing::CHUNK_BYTES;
use npud_proto::v1 as pb;
use npud_ring::handshake::{Request, Resource};
use npud_ring::{Connected, transfer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{REMOTE_RING_BYTES, charge_user, resource_of};
use crate::bounds::{Held, Priority, Turns};
use crate::broker::{Call, Peer, command};
use crate::error::{Because, Error, Reason, Result};
use crate::metrics::Method;
use crate::rpc::caller::Api;

/// After a transfer, its client has this long to read the outcome and to close the connection.
const CLOSING_TIME: Duration = Duration::from_secs(10);

pub struct Transfer {
    /// This call only watches the lease. The transfer itself is a call of its own.
    watch: Call,
    direction: Direction,
    _memory: Held,
}

enum Direction {
    Upload(pb::UploadRequest),
    Download(pb::DownloadRequest),
}

impl Transfer {
    /// Returns `None` if the request is for something else.
    pub fn offer(api: &Api, peer: &Arc<Peer>, request: &Request) -> Result<Option<Self>> {
        let direction = match resource_of(request)? {
            Resource::Upload(pb::UploadRequest { dst, size_bytes, .. }) => {
                let (dst, size_bytes) = (*dst, *size_bytes);
                Direction::Upload(pb::UploadRequest { dst, size_bytes, data: Bytes::new() })
            }
            Resource::Download(download) => Direction::Download(*download),
            _ => return Ok(None),
        };
        api.0.memory.check_shared_memory()?;
        if peer.is_over_quota() {
            return Err(Reason::NoSharedMemory.because("the user has no connection to spare"));
        }
        let watch = api.caller(peer.clone(), Some(request.lease), 0).call()?;
        Ok(Some(Self { _memory: charge_user(&watch, REMOTE_RING_BYTES)?, watch, direction }))
    }

    pub async fn serve(
        self,
        api: &Api,
        connection: impl Connected,
        cut: impl Future<Output = Error>,
    ) {
        let Self { watch, direction, _memory } = self;
        let (turns, (mut input, mut output)) = (&watch.lease.turns, tokio::io::split(connection));
        let is_download = matches!(direction, Direction::Download(_));
        let method = Method::named(if is_download { "download" } else { "upload" });
        let caller = api.caller(watch.peer.clone(), Some(watch.lease.id), 0);
        let (began, exit) = (method.begin(), caller.enter(method.name));
        // An outcome in the middle of a chunk would be taken for data.
        let mut is_in_chunk = false;
        let work = async {
            caller.peer.check_accepted(method.name)?;
            let call = caller.call()?;
            match direction {
                Direction::Upload(header) => upload(&call, header, &mut input).await,
                Direction::Download(request) => {
                    let send = download(call, request, turns, &mut output, &mut is_in_chunk);
                    tokio::select! {
                        outcome = send => outcome,
                        _ = input.read_u8() => Err(Error::caller_left()),
                        cause = after_grace(&watch) => Err(cause),
                    }
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            cause = cut => Err(cause),
            cause = watch.lease.outdates(&watch.peer) => Err(cause),
            outcome = work => outcome,
        };
        method.end(began, outcome.as_ref().err());
        exit.end(outcome.as_ref().err());
        let close = async {
            if is_download && !is_in_chunk {
                transfer::write_chunk(&mut output, &[]).await?;
            }
            if !is_in_chunk {
                transfer::write_outcome(&mut output, outcome.map_err(|it| (&it).into())).await?;
            }
            output.shutdown().await?;
            // Closing with unread bytes would reset the connection, and could discard the outcome.
            in_turn(turns, tokio::io::copy(&mut input, &mut tokio::io::sink())).await
        };
        let _ = tokio::time::timeout(CLOSING_TIME, close).await;
    }
}

/// A reader that has stalled must not keep its connection for long after its lease has ended.
async fn after_grace(call: &Call) -> Error {
    let Err(cause) = call.while_leased(pending::<Result<std::convert::Infallible>>()).await;
    tokio::time::sleep(CLOSING_TIME).await;
    cause
}

async fn upload(
    call: &Call,
    header: pb::UploadRequest,
    input: &mut (impl AsyncRead + Unpin + Send),
) -> Result<()> {
    let chunks = stream::try_unfold((input, header.size_bytes), |(input, left)| async move {
        let size = usize::try_from(left).unwrap_or(usize::MAX).min(CHUNK_BYTES);
        if size == 0 {
            return Ok(None);
        }
        let held = call.lease.budget.charge(size, Priority::Ordinary)?;
        let (mut data, mut part) = (Vec::with_capacity(size), (&mut *input).take(size as u64));
        while data.len() < size {
            let Ok(1..) = in_turn(&call.lease.turns, part.read_buf(&mut data)).await else {
                return Err(Error::caller_left());
            };
        }
        let chunk = pb::UploadRequest { data: Held::attach(held, data), ..Default::default() };
        Ok(Some((chunk, (input, left - size as u64))))
    });
    command::upload(call, stream::iter([Ok(header)]).chain(chunks)).await
}

async fn download(
    call: Call,
    request: pb::DownloadRequest,
    turns: &Turns,
    output: &mut (impl AsyncWrite + Unpin),
    is_in_chunk: &mut bool,
) -> Result<()> {
    let mut chunks = command::download(call, request).await?;
    while let Some(chunk) = chunks.recv().await.transpose()? {
        *is_in_chunk = true;
        let written = in_turn(turns, transfer::write_chunk(output, &chunk)).await;
        written.map_err(|_| Error::caller_left())?;
        *is_in_chunk = false;
    }
    Ok(())
}

/// Counts the time of `work` against its lease's slice of the runtime.
async fn in_turn<T>(turns: &Turns, work: impl Future<Output = T>) -> T {
    turns.wait().await;
    let mut work = pin!(work);
    poll_fn(|context| turns.timed(|| work.as_mut().poll(context))).await
}
