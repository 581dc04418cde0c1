//! Each stated limit, at its value and one past it, on a daemon whose memory is capped.
//! The slow ones are ignored. `--nocapture` shows each refusal's time, and the daemon's peak.

mod commands;
mod connections;
mod files;
mod modules;
mod objects;
mod recordings;
mod sets;

use std::time::Instant;

use futures_util::{StreamExt, stream};
use npud_client::ErrorKind;
use npud_proto::v1 as pb;
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tonic::transport::Channel;

use crate::support::{Daemon, MIB, Setup, refusal, says};

/// What the daemon may have resident, its simulated chips included.
const PEAK_BYTES: u64 = 1024 * MIB;
/// Past this its allocations fail. It counts what is only reserved too, as mimalloc's first GiB is.
const DATA_BYTES: u64 = 3 * PEAK_BYTES;

fn cap(daemon: &Daemon) {
    let cap = Rlimit { current: Some(DATA_BYTES), maximum: Some(DATA_BYTES) };
    prlimit(Pid::from_raw(daemon.pid().cast_signed()), Resource::Data, cap).unwrap();
}

/// With a connection under the default lease.
async fn start(setup: Setup) -> (Daemon, Channel) {
    let daemon = setup.start().await;
    cap(&daemon);
    let channel = daemon.channel().await;
    (daemon, channel)
}

fn check_peak(daemon: &Daemon) {
    let status = daemon.proc_file("status");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak = 1024 * peak.unwrap().trim().parse::<u64>().unwrap();
    println!("the daemon's peak was {} MiB", peak / MIB);
    assert!(peak < PEAK_BYTES);
}

async fn stop(daemon: Daemon) {
    check_peak(&daemon);
    daemon.stop().await;
}

/// For one that holds more than a debug build on a busy machine frees in the time that a stop has.
async fn kill(mut daemon: Daemon) {
    check_peak(&daemon);
    daemon.kill().await;
}

/// The refusal names the value and the limit, for a person and for a program.
async fn over<T, E: Into<npud_client::Error>>(
    limit: usize,
    value: usize,
    attempt: impl Future<Output = Result<T, E>>,
) {
    let start = Instant::now();
    let outcome = attempt.await.map_err(Into::into);
    let error = refusal(outcome, ErrorKind::ResourceExhausted, "OVER_LIMIT");
    println!("{error}, after {:.1?}", start.elapsed());
    says(&error.to_string(), &[&format!("{value} is over the limit of {limit} ")]);
    let named = ["value", "limit"].map(|key| error.metadata()[key].parse());
    assert_eq!(named, [Ok(value), Ok(limit)]);
}

/// For a size: one more than `limit` is refused, and then `limit` itself works.
async fn edge<T, E: Into<npud_client::Error>>(
    limit: usize,
    mut attempt: impl AsyncFnMut(usize) -> Result<T, E>,
) -> T {
    over(limit, limit + 1, attempt(limit + 1)).await;
    attempt(limit).await.map_err(Into::into).unwrap()
}

/// For a count: `limit` can be made, and no more.
async fn fill<T, E: Into<npud_client::Error>>(
    limit: usize,
    make: impl AsyncFn(usize) -> Result<T, E>,
) -> Vec<T> {
    let made = stream::iter(0..limit).map(|index| make(index)).buffer_unordered(32);
    let made = made.map(|outcome| outcome.map_err(Into::into).unwrap()).collect().await;
    over(limit, limit + 1, make(limit)).await;
    made
}

/// On chip 0, and shareable.
async fn allocate(channel: &Channel, size_bytes: u64) -> u64 {
    let request = pb::AllocateRequest { device: Some(0), size_bytes, shareable: true };
    MemoryServiceClient::new(channel.clone()).allocate(request).await.unwrap().into_inner().buffer
}

fn at(buffer: u64, offset: usize) -> Option<pb::Address> {
    Some(pb::Address::new(buffer, offset as u64))
}

fn text(length: usize) -> String {
    "x".repeat(length)
}

fn narrow(count: usize) -> u32 {
    count.try_into().unwrap()
}
