//! A lease and a user hold no more of the daemon's memory than their budgets.

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use super::raw_http2::RawHttp2;
use super::*;
use crate::support::bare::BoundStream;

const GAUGE: &str = "npud_request_memory_bytes";
/// A lease's budget with its reserve, and the allocator's overhead.
const LEASE_MIB: u64 = 640;

async fn wait_until_memory_is_returned(daemon: &Daemon, observer: &Channel, before_kib: u64) {
    within(TIMEOUT, "the charges' end", async || metric(observer, GAUGE).await < MIB).await;
    let is_returned = async || daemon.anonymous_kib() < before_kib + 64 * 1024;
    within(TIMEOUT, "the memory's return", is_returned).await;
}

#[tokio::test]
async fn unread_replies_stop_at_the_budget_and_their_memory_is_returned() {
    let daemon = Daemon::start().await;
    let (tenant, observer) =
        (Tenant::new(daemon.channel().await, 2 * MIB).await, daemon.channel().await);
    let before = daemon.anonymous_kib();
    let mut client = RawHttp2::connect(&daemon, "MemoryService/Read", tenant.lease).await;
    for round in 1..=4 {
        (0..100).for_each(|_| _ = client.call(&tenant.read(2 * MIB)));
        client.send().await;
        let answered = "npud_call_duration_seconds_count{method=\"read\"}";
        within(TIMEOUT, "the reads", async || metric(&observer, answered).await == 100 * round)
            .await;
    }
    assert!(daemon.anonymous_kib() < before + LEASE_MIB * 1024);
    assert!(metric(&observer, GAUGE).await > 520 * MIB);
    let error = over_limit(tenant.call(0, Kind::Read(tenant.read(2 * MIB))).await);
    says(&error, &["memory for one lease"]);
    tenant.call(0, Kind::Read(tenant.read(64))).await.unwrap();
    drop(client);
    wait_until_memory_is_returned(&daemon, &observer, before).await;
    tenant.call(0, Kind::Read(tenant.read(2 * MIB))).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn non_blocking_copies_behind_a_wait_stop_at_the_budget_and_can_be_cancelled() {
    let daemon = Daemon::start().await;
    let (tenant, observer) =
        (Tenant::new(daemon.channel().await, 2 * MIB).await, daemon.channel().await);
    let (stream, before) = (tenant.stream().await, daemon.anonymous_kib());
    let wait = tokio::spawn(tenant.call(stream, tenant.wait()));
    wait_for_calls(&observer, "wait", 1).await;
    let data = Bytes::from(vec![0; 2 << 20]);
    let transfers = vec![pb::Transfer { dst: tenant.at(0), data, ..Default::default() }];
    let copy = Kind::Copy(pb::CopyRequest { transfers, stream, non_blocking: true });
    let mut copies = FuturesUnordered::new();
    for round in 1..=17 {
        copies.extend((0..20).map(|_| tokio::spawn(tenant.call(stream, copy.clone()))));
        wait_for_calls(&observer, "copy", 20 * round).await;
    }
    assert!(daemon.anonymous_kib() < before + LEASE_MIB * 1024);
    tenant.cancel(stream).await;
    wait.await.unwrap().unwrap_err();
    let mut refused = 0;
    while let Some(outcome) = copies.next().await {
        refused += usize::from(outcome.unwrap().is_err_and(|it| it.reason() == "OVER_LIMIT"));
    }
    assert!((70..90).contains(&refused), "{refused}");
    wait_until_memory_is_returned(&daemon, &observer, before).await;
    daemon.stop().await;
}

/// Each call announces the largest message, and sends none of it.
async fn stall_messages(daemon: &Daemon, lease: u64) -> RawHttp2 {
    let mut client = RawHttp2::connect(daemon, "MemoryService/Write", lease).await;
    let lengths = [(4 << 20, 140), (64 << 10, 100), (4 << 10, 2000_usize)];
    for (length, count) in lengths {
        for _ in 0..count {
            let stream = client.open();
            client.data(stream, &[&[0], &u32::to_be_bytes(length)[..]].concat());
        }
    }
    client.ping().await;
    client
}

#[tokio::test]
async fn a_user_who_fills_every_budget_can_still_release_and_fails_no_light_lease() {
    let daemon = Daemon::start().await;
    let (mut rude, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        rude.push(Tenant::new(daemon.channel().await, 2 * MIB).await);
        clients.push(stall_messages(&daemon, rude.last().unwrap().lease).await);
    }
    let polite = Tenant::new(daemon.channel().await, 2 * MIB).await;
    let error = over_limit(rude[3].call(0, Kind::Read(rude[3].read(2 * MIB))).await);
    says(&error, &["memory for one user"]);
    polite.call(0, Kind::Read(polite.read(2 * MIB))).await.unwrap();
    for tenant in &rude {
        let free = under(tenant.lease, pb::FreeRequest { buffer: tenant.buffer });
        MemoryServiceClient::new(tenant.channel.clone()).free(free).await.unwrap();
    }
    daemon.stop().await;
}

#[tokio::test]
async fn the_streams_of_a_lease_share_its_budget() {
    let daemon = Daemon::start().await;
    let tenant = Tenant::new(daemon.channel().await, 2 * MIB).await;
    let mut streams = Vec::new();
    for index in 0..44 {
        let stream = tenant.stream().await;
        let mut bound = match index % 2 {
            0 => BoundStream::by_submit(&tenant.channel, tenant.lease, stream).await,
            _ => BoundStream::by_ring(&daemon, tenant.lease, stream).await,
        };
        bound.send([vec![tenant.wait()], vec![Kind::Read(tenant.read(2 * MIB)); 7]].concat());
        streams.push(bound);
    }
    let is_full = async || metric(&tenant.channel, GAUGE).await > 520 * MIB;
    within(TIMEOUT, "the reads", is_full).await;
    tenant.call(0, tenant.signal()).await.unwrap();
    let ends = join_all(streams.iter_mut().map(async |bound| bound.finish().await.1));
    let ends = tokio::time::timeout(3 * TIMEOUT, ends).await.unwrap();
    let failures: Vec<_> = ends.into_iter().filter_map(|end| Some(end?.error?.reason)).collect();
    assert!((1..12).contains(&failures.len()), "{failures:?}");
    assert!(failures.iter().all(|reason| reason == "OVER_LIMIT"), "{failures:?}");
    daemon.stop().await;
}

#[tokio::test]
async fn stalled_submit_calls_do_not_use_up_their_connections_window() {
    let daemon = Daemon::start().await;
    let (tenant, observer) =
        (Tenant::new(daemon.channel().await, 2 * MIB).await, daemon.channel().await);
    let write = pb::WriteRequest { dst: tenant.at(4), data: vec![0; 1 << 20].into(), stream: 0 };
    let mut streams = Vec::new();
    for _ in 0..20 {
        let stream = tenant.stream().await;
        let mut bound = BoundStream::by_submit(&tenant.channel, tenant.lease, stream).await;
        bound.send(vec![tenant.wait()]);
        (0..22).for_each(|_| bound.send(vec![Kind::Write(write.clone())]));
        streams.push(bound);
    }
    // Each call then holds its credit of 16 MiB, and most of its window of 4 MiB.
    within(TIMEOUT, "the writes", async || metric(&observer, GAUGE).await > 20 * 19 * MIB).await;
    tenant.call(0, tenant.signal()).await.unwrap();
    for mut bound in streams {
        assert_eq!(bound.finish().await.1, None);
    }
    daemon.stop().await;
}
