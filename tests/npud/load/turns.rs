//! A neighbour waits for one piece of a lease's work, and not for its backlog.
//!
//! These tests count how much of the backlog ran before the neighbour's call. They measure no time.

use futures_util::FutureExt;
use npud_client::{Buffer, Client, Transfer};
use tokio::task::JoinSet;

use crate::support::*;

const BACKLOG: usize = 200;

/// Starts the backlog, and returns after the first of its calls has ended.
async fn backlog<F>(call: impl Fn() -> F) -> JoinSet<bool>
where
    F: Future<Output = npud_client::Result<()>> + Send + 'static,
{
    let mut calls: JoinSet<_> = (0..BACKLOG).map(|_| call().map(|it| it.is_ok())).collect();
    assert!(calls.join_next().await.unwrap().unwrap());
    tokio::time::sleep(millis(200)).await;
    calls
}

#[track_caller]
fn assert_mostly_unfinished(calls: &mut JoinSet<bool>) {
    while calls.try_join_next().is_some() {}
    assert!(calls.len() > BACKLOG / 2, "only {} calls were left", calls.len());
}

async fn slow_fills(daemon: &Daemon, client: &Client) -> JoinSet<bool> {
    let buffer = client.physical_device(0).allocate(4 * MIB).await.unwrap();
    daemon.inject("aclrtMemset:1+:delay=20ms");
    let fill = async |buffer: Buffer| buffer.fill(0, 4 * MIB, 1).await;
    backlog(|| fill(buffer.clone())).await
}

#[tokio::test]
async fn an_allocation_does_not_wait_for_a_neighbours_fills() {
    let daemon = Daemon::start().await;
    let mut fills = slow_fills(&daemon, &daemon.client().await).await;
    daemon.client().await.physical_device(0).allocate(64).await.unwrap();
    assert_mostly_unfinished(&mut fills);
    daemon.disarm();
    assert!(fills.join_all().await.into_iter().all(|succeeded| succeeded));
    daemon.stop().await;
}

#[tokio::test]
async fn the_fills_of_a_killed_lease_do_not_run() {
    let daemon = Daemon::start().await;
    let (rude, admin) = (daemon.client().await, daemon.client().await);
    let fills = slow_fills(&daemon, &rude).await;
    admin.end_lease(rude.identity().lease).await.unwrap();
    fills.join_all().await;
    let device = admin.physical_device(0);
    within(TIMEOUT, "the memory's return", async || allocated(&device).await == 0).await;
    assert!(daemon.disarm()["aclrtMemset"] < BACKLOG as u64 / 2);
    daemon.stop().await;
}

#[tokio::test]
async fn a_read_does_not_wait_for_a_neighbours_copies_with_no_stream() {
    let daemon = Setup::default().env("NPUD_SIM_LATENCY", "100ms").start().await;
    let (rude, polite) = (daemon.client().await, daemon.client().await);
    let small = polite.physical_device(0).allocate(MIB).await.unwrap();
    let buffer = rude.physical_device(0).allocate(2 * MIB).await.unwrap();
    let copy = async |client: Client, buffer: Buffer| {
        client.copy(&[Transfer::new(&buffer, buffer.at(MIB), MIB)]).await
    };
    let mut copies = backlog(|| copy(rude.clone(), buffer.clone())).await;
    small.read(0, 64 << 10).await.unwrap();
    assert_mostly_unfinished(&mut copies);
    copies.shutdown().await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_allocation_does_not_wait_for_the_modules_of_a_dead_client() {
    let daemon = Daemon::start().await;
    let (dead, polite) = (daemon.client().await, daemon.client().await);
    let mut modules = Vec::new();
    for _ in 0..BACKLOG {
        modules.push(Kernels::load(&dead.physical_device(0)).await);
    }
    assert_eq!(daemon.live("module"), BACKLOG as u64);
    daemon.inject("aclrtBinaryUnLoad:1+:delay=20ms");
    polite.end_lease(dead.identity().lease).await.unwrap();
    within(TIMEOUT, "the first unload", async || daemon.live("module") < BACKLOG as u64).await;
    polite.physical_device(0).allocate(64).await.unwrap();
    assert!(daemon.live("module") > BACKLOG as u64 / 2);
    daemon.disarm();
    within(TIMEOUT, "the last unload", async || daemon.live("module") == 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn kernels_that_cannot_be_aborted_keep_their_leases_share_of_the_pooled_streams() {
    let mut daemon = Setup::default().env("NPUD_SIM_SOC", "310P").start().await;
    let client = daemon.client().await;
    let (kernels, idle) = (Kernels::load(&client.physical_device(0)).await, daemon.live("stream"));
    let hang = || client.launch(kernels.plain("hang").timeout(millis(10)));
    let first = futures_util::future::join_all((0..16).map(|_| hang())).await;
    assert!(first.iter().all(|it| it.as_ref().is_err_and(|it| it.reason() == "KERNEL_TIMEOUT")));
    assert!(tokio::time::timeout(millis(1000), hang()).await.is_err());
    assert_eq!(daemon.live("stream"), idle + 16);
    daemon.kill().await;
}

#[tokio::test]
async fn streams_that_copy_in_turns_share_their_pinned_memory() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (buffer, data) = (device.allocate(2 * MIB).await.unwrap(), pattern(1, 2 << 20));
    buffer.write(0, data.clone()).await.unwrap();
    let (mut reads, mut streams) = (JoinSet::new(), Vec::new());
    for _ in 0..24 {
        streams.push(device.create_stream().await.unwrap());
    }
    for stream in streams {
        let buffer = buffer.clone();
        reads.spawn(
            async move { (stream.read(&buffer, MIB).await.unwrap().await.unwrap(), stream) },
        );
    }
    let results = reads.join_all().await;
    assert!(results.iter().all(|(read, _)| read[..] == data[..1 << 20]));
    // Each stream with a copy turn needs one block, and the write has left one.
    assert!(daemon.live("pinned_memory") <= 6, "{}", daemon.live("pinned_memory"));
    daemon.stop().await;
}

#[tokio::test]
async fn a_lease_has_large_copies_on_the_chip_from_only_four_of_its_streams() {
    let daemon = Setup::default().env("NPUD_SIM_LATENCY", "300ms").start().await;
    let device = daemon.client().await.physical_device(0);
    let buffer = device.allocate(2 * MIB).await.unwrap();
    let mut streams = Vec::new();
    for _ in 0..12 {
        streams.push(device.create_stream().await.unwrap());
    }
    daemon.inject("aclrtMemcpyAsync:1+:delay=1ms");
    let mut copies = JoinSet::new();
    for stream in streams {
        stream.copy(&[Transfer::new(&buffer, buffer.at(MIB), MIB)]).await.unwrap();
        copies.spawn(async move { stream.synchronize().await });
    }
    copies.join_next().await.unwrap().unwrap().unwrap();
    // The first four copies end together, and four more start in their places.
    assert!(daemon.disarm()["aclrtMemcpyAsync"] <= 8);
    copies.join_all().await.into_iter().for_each(Result::unwrap);
    daemon.stop().await;
}
