//! A client that sends large requests which cannot finish. Each act has a lease of its own, and
//! goes on until the daemon refuses the requests or stops reading them.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use npud_proto::{MAX_INLINE_BYTES, v1 as pb};
use tokio::time::{sleep, timeout};

use crate::connection::{Call, encode, unless_over_limit};
use crate::lease::{COPY, LAUNCH, Lease, WAIT, WRITE, at};
use crate::script::{ROUND_TIMEOUT, Script};

/// With 2 MiB in each request, this is several times what a lease may hold.
const REQUESTS: usize = 1000;
/// An act ends after this many refusals.
const REFUSALS: usize = 8;
/// An act ends if the daemon does not read a request within this time.
const PATIENCE: Duration = Duration::from_secs(3);
const STALL_TIME: Duration = Duration::from_millis(100);

pub async fn run(script: &Script) -> Result<()> {
    let round = async || {
        stall_uploads(script).await?;
        stall_messages(script).await?;
        copy_behind_endless_work(script).await
    };
    script.repeat(round).await
}

/// Returns a new lease, the start of a buffer of that size, and the data of one request.
async fn prepare(script: &Script, size: u64) -> Result<(Lease, Option<pb::Address>, Bytes)> {
    let lease = Lease::open(&script.target).await?;
    let dst = at(lease.allocate(size).await?, 0);
    Ok((lease, dst, vec![1; MAX_INLINE_BYTES].into()))
}

/// Each upload stops in the middle of its second chunk.
async fn stall_uploads(script: &Script) -> Result<()> {
    let size_bytes = 2 * MAX_INLINE_BYTES as u64;
    let (lease, dst, data) = prepare(script, size_bytes).await?;
    let first = encode(&pb::UploadRequest { dst, size_bytes, data: data.slice(..4096) });
    let second = encode(&pb::UploadRequest { data, ..Default::default() });
    let request = [first, second].concat().into();
    pile_up(script, "stalled uploads", &lease, "MemoryService/Upload", request, false).await?;
    lease.check_survival().await
}

async fn stall_messages(script: &Script) -> Result<()> {
    let (lease, dst, data) = prepare(script, MAX_INLINE_BYTES as u64).await?;
    let request = encode(&pb::WriteRequest { dst, data, stream: 0 });
    pile_up(script, "partial messages", &lease, WRITE, request, false).await?;
    lease.check_survival().await
}

async fn copy_behind_endless_work(script: &Script) -> Result<()> {
    let (lease, dst, data) = prepare(script, MAX_INLINE_BYTES as u64).await?;
    let stream = lease.create_stream().await?;
    let _blocker = block(script, &lease, stream).await?;
    lease.round_trip().await?;
    let transfers = vec![pb::Transfer { dst, data, ..Default::default() }];
    let request = encode(&pb::CopyRequest { transfers, stream, non_blocking: true });
    let _calls = pile_up(script, "blocked copies", &lease, COPY, request, true).await?;
    // The connection closes first, so the calls are never cancelled.
    drop(lease);
    Ok(())
}

/// Starts work on the stream that never ends.
async fn block(script: &Script, lease: &Lease, stream: u64) -> Result<Call> {
    let module = script.target.module.as_ref();
    let Some((module, name)) = module.and_then(|it| Some((it, it.hanging_function?))) else {
        return lease.send(WAIT, &lease.endless_wait(stream));
    };
    let mut functions = lease.load(module).await?.functions.into_iter();
    let function = functions.find(|it| it.name == name).context("no hanging function")?.function;
    let arguments = vec![pb::Argument { value: Some(pb::argument::Value::U64(0)) }];
    // On a busy machine, the daemon's default timeout could end the kernel during the act.
    let timeout = Some(ROUND_TIMEOUT.try_into()?);
    let launch = pb::LaunchRequest {
        function,
        block_dim: 1,
        arguments,
        timeout,
        stream,
        ..Default::default()
    };
    lease.send(LAUNCH, &encode(&launch))
}

/// Sends `request` again and again. Each request lacks its last byte, unless `is_whole` is set.
/// Dropping the result cancels the calls that are still open.
async fn pile_up(
    script: &Script,
    what: &'static str,
    lease: &Lease,
    method: &str,
    mut request: Bytes,
    is_whole: bool,
) -> Result<impl Sized + use<>> {
    let last_byte = request.split_off(request.len() - 1);
    let (mut open, mut sent, mut refusals) = (FuturesUnordered::new(), 0, 0);
    let mut is_done = false;
    while !is_done {
        let mut call = lease.start(method)?;
        call.send(request.clone());
        let is_held_back = timeout(PATIENCE, call.until_sent()).await.is_err();
        let mut call = if is_whole { call.finish(last_byte.clone()) } else { call };
        open.push(async move { call.headers().await });
        sent += 1;
        is_done = is_held_back || sent == script.count(REQUESTS) || refusals >= REFUSALS;
        if is_done {
            sleep(script.period(STALL_TIME)).await;
        }
        // A whole request fits in its window, so a refusal may come after it has been sent.
        while let Some(Some(reply)) = open.next().now_or_never() {
            refusals += usize::from(unless_over_limit(reply).context(what)?.is_none());
        }
    }
    script.note(what, sent - refusals);
    script.note("calls refused", refusals);
    Ok(open)
}
