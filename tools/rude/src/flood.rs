//! A client that keeps hundreds of calls open, of one kind after another. It also opens a second
//! lease in each round, which makes many objects and then dies with a backlog.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use npud_proto::v1 as pb;
use tokio::time::Instant;

use crate::connection::{code_of, encode, prefixed, unless_over_limit};
use crate::lease::{ALLOCATE, COPY, FILL, LAUNCH, Lease, at};
use crate::script::Script;

const WAVE_TIME: Duration = Duration::from_millis(200);
const FILL_BYTES: usize = 256 << 20;
/// The buffer of the lease that dies.
const BACKLOG_BYTES: usize = 16 << 20;
/// How many calls of a wave are open at once.
const LARGE_CALLS: usize = 200;
const SMALL_CALLS: usize = 1000;
const OVERSIZED_CALLS: usize = 8;
/// Each empty entry takes 2 bytes, so these nearly fill a request.
const OVERSIZED_ENTRIES: usize = 2_000_000;
/// This is still more than any list may have.
const FEWEST_OVERSIZED_ENTRIES: usize = 70_000;

pub async fn run(script: &Script) -> Result<()> {
    let lease = Lease::open(&script.target).await?;
    let [fill, copy] = fill_and_copy(&lease, script.size(FILL_BYTES)).await?;
    let entries = script.count(OVERSIZED_ENTRIES).max(FEWEST_OVERSIZED_ENTRIES);
    // The first byte of an entry is the key of its list: field 1 or field 3.
    let lists = [(COPY, 0x0a), ("SignalService/WaitMany", 0x0a), (LAUNCH, 0x1a)]
        .map(|(method, key)| (method, prefixed(&[key, 0].repeat(entries))));
    let call = async |method, request| lease.send(method, request)?.reply::<()>().await;
    let oversized = async |index: usize| {
        let (method, request) = &lists[index % lists.len()];
        match call(method, request).await {
            Ok(()) => bail!("{method} accepted an oversized list"),
            Err(error) => code_of(&error).map(drop).ok_or(error),
        }
    };
    let round = async || {
        wave(script, "fills", LARGE_CALLS, async |_| call(FILL, &fill).await).await?;
        wave(script, "copies", 2 * LARGE_CALLS, async |_| call(COPY, &copy).await).await?;
        wave(script, "small reads", SMALL_CALLS, async |_| lease.read_known_bytes().await).await?;
        wave(script, "oversized lists", OVERSIZED_CALLS, &oversized).await?;
        make_objects_and_die(script).await?;
        lease.check_survival().await
    };
    script.repeat(round).await
}

/// Allocates a buffer. Returns a fill of all of it, and a copy of a quarter of it, with no stream.
async fn fill_and_copy(lease: &Lease, size: u64) -> Result<[Bytes; 2]> {
    let (buffer, quarter) = (lease.allocate(size).await?, size / 4);
    let fill = pb::FillRequest { dst: at(buffer, 0), size_bytes: size, value: 1, stream: 0 };
    let (dst, src) = (at(buffer, quarter), at(buffer, 0));
    let transfers = vec![pb::Transfer { dst, src, size_bytes: quarter, ..Default::default() }];
    Ok([encode(&fill), encode(&pb::CopyRequest { transfers, ..Default::default() })])
}

/// Keeps `depth` calls open for a time, and until some have succeeded. Then it cancels the rest.
async fn wave(
    script: &Script,
    what: &'static str,
    depth: usize,
    call: impl AsyncFn(usize) -> Result<()>,
) -> Result<()> {
    let mut calls =
        stream::iter(0..).map(|index| call(index)).buffer_unordered(script.count(depth));
    let end = Instant::now() + script.period(WAVE_TIME);
    let mut missing = (script.count(depth) / 25).max(3);
    while (missing > 0 || Instant::now() < end)
        && let Some(outcome) = calls.next().await
    {
        let succeeded = unless_over_limit(outcome).context(what)?.is_some();
        script.note(if succeeded { what } else { "calls refused" }, 1);
        missing = missing.saturating_sub(succeeded.into());
    }
    Ok(())
}

async fn make_objects_and_die(script: &Script) -> Result<()> {
    let lease = Lease::open(&script.target).await?;
    let [fill, copy] = fill_and_copy(&lease, script.size(BACKLOG_BYTES)).await?;
    let stream = lease.create_stream().await?;
    wave(script, "allocations", LARGE_CALLS, async |_| lease.allocate(4096).await.map(drop))
        .await?;
    if let Some(module) = &script.target.module {
        let load = async |_| lease.load(module).await.map(drop);
        wave(script, "module loads", LARGE_CALLS, load).await?;
    }
    let record = async |_| {
        let request = pb::RecordEventRequest { event: lease.create_event().await?, stream };
        lease.call("EventService/RecordEvent", &request).await
    };
    wave(script, "recorded events", LARGE_CALLS, record).await?;

    let requests = [(FILL, fill), (COPY, copy), (ALLOCATE, encode(&lease.allocation(4096)))];
    let requests = requests.iter().cycle().take(script.count(3 * LARGE_CALLS));
    let backlog = requests.map(|(method, request)| lease.send(method, request));
    let backlog = backlog.collect::<Result<Vec<_>>>()?;
    lease.round_trip().await?;
    // The connection closes first, so the calls are never cancelled.
    drop(lease);
    script.note("calls sent just before dying", backlog.len());
    Ok(())
}
