//! A client that asks for large replies and never reads them. Each act has a lease of its own.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use npud_proto::{MAX_INLINE_BYTES, http2, v1 as pb};
use tokio::time::{sleep, timeout};

use crate::connection::{Call, encode, unless_over_limit};
use crate::lease::{Lease, READ, at};
use crate::script::Script;

/// With 2 MiB in each reply, this is several times what a lease may hold.
const READS: usize = 1000;
/// Each `Submit` call has a stream, and reads as much as its credits allow.
const SUBMIT_CALLS: usize = 96;
const READS_IN_A_BATCH: usize = 7;
const DOWNLOAD_BYTES: usize = 64 << 20;
/// An act ends after this many refusals.
const REFUSALS: usize = 8;
/// An act ends if a reply does not begin within this time.
const PATIENCE: Duration = Duration::from_secs(3);
const STALL_TIME: Duration = Duration::from_millis(100);

pub async fn run(script: &Script) -> Result<()> {
    let round = async || {
        leave_replies(script).await?;
        leave_reports(script).await?;
        leave_the_socket(script).await
    };
    script.repeat(round).await
}

async fn large_read(lease: &Lease) -> Result<pb::ReadRequest> {
    let size_bytes = MAX_INLINE_BYTES as u64;
    Ok(pb::ReadRequest { src: at(lease.allocate(size_bytes).await?, 0), size_bytes, stream: 0 })
}

/// Reads and downloads whose replies wait for HTTP/2's window.
async fn leave_replies(script: &Script) -> Result<()> {
    let (lease, size_bytes) = (Lease::open(&script.target).await?, script.size(DOWNLOAD_BYTES));
    let src = at(lease.allocate(size_bytes).await?, 0);
    let download = encode(&pb::DownloadRequest { src, size_bytes });
    let read = encode(&large_read(&lease).await?);
    let calls = (0..script.count(READS)).map(|index| match index % 16 {
        15 => ("unread downloads", lease.send("MemoryService/Download", &download)),
        _ => ("unread reads", lease.send(READ, &read)),
    });
    pile_up(script, calls).await?;
    lease.check_survival().await
}

/// The same for the reports of `Submit` calls.
async fn leave_reports(script: &Script) -> Result<()> {
    let lease = Lease::open(&script.target).await?;
    let kind = Some(pb::command::Kind::Read(large_read(&lease).await?));
    let commands = vec![pb::Command { kind, external_id: 0 }; READS_IN_A_BATCH];
    let mut batches: Vec<Bytes> = Vec::new();
    for _ in 0..script.count(SUBMIT_CALLS) {
        let (stream, commands) = (lease.create_stream().await?, commands.clone());
        batches.push(encode(&pb::SubmitRequest { stream, commands, ..Default::default() }));
    }
    let submit = |batch| ("unread batches", lease.send("StreamService/Submit", batch));
    pile_up(script, batches.iter().map(submit)).await?;
    lease.check_survival().await
}

/// Starts the calls one by one, takes only the headers of their replies, and then cancels them all.
async fn pile_up(
    script: &Script,
    calls: impl Iterator<Item = (&'static str, Result<Call>)>,
) -> Result<()> {
    let (mut unread, mut refusals) = (Vec::new(), 0);
    for (what, call) in calls {
        let Ok(headers) = timeout(PATIENCE, call?.headers()).await else {
            script.note("calls held back", 1);
            break;
        };
        let reply = unless_over_limit(headers).context(what)?;
        script.note(if reply.is_some() { what } else { "calls refused" }, 1);
        refusals += usize::from(reply.is_none());
        unread.push(reply);
        if refusals == REFUSALS {
            break;
        }
    }
    sleep(script.period(STALL_TIME)).await;
    Ok(())
}

/// The windows are open, but the client does not read its socket. It dies at the end.
async fn leave_the_socket(script: &Script) -> Result<()> {
    let lease = Lease::with_window(&script.target, http2::STREAM_WINDOW).await?;
    let (read, mut calls) = (encode(&large_read(&lease).await?), Vec::new());
    lease.connection.stop_reading();
    for index in 0..script.count(READS) {
        calls.push(lease.send(READ, &read)?);
        // Without pauses, the limit on unfinished commands would refuse most of the reads.
        if index % 4 == 0 {
            sleep(Duration::from_millis(2)).await;
        }
    }
    sleep(script.period(STALL_TIME)).await;
    drop(lease);
    script.note("reads on an unread socket", calls.len());
    Ok(())
}
