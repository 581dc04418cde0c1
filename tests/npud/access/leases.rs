//! What belongs to whom, and when it goes.

use npud_client::ErrorKind;
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use npud_proto::v1::{self as pb};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

async fn a_killed_client_loses_everything(daemon: &Daemon) {
    let device = daemon.client().await.physical_device(0);
    let mut victim = Actor::start(daemon).await;
    victim.must(format!("allocate {MIB}")).await;
    // Hung kernels and a download that nobody reads all hold this one.
    victim.must(format!("hang {}", 64 * MIB)).await;
    let child = Pid::from_raw(victim.get("fork").await).unwrap();
    assert_eq!(allocated(&device).await, 65 * MIB);

    victim.kill().await;
    wait_until_memory_is_freed(&device).await;
    within(TIMEOUT, "the frees", async || daemon.live("memory") + daemon.live("module") == 0).await;
    kill_process(child, Signal::KILL).expect("the child held the socket throughout");
}

#[tokio::test]
async fn a_killed_client_has_its_memory_back_though_its_child_holds_the_socket() {
    on_both_back_ends(a_killed_client_loses_everything).await;
}

#[tokio::test]
async fn the_same_holds_on_a_kernel_with_no_pidfd() {
    let daemon = Setup::default().without_pidfds().start().await;
    a_killed_client_loses_everything(&daemon).await;
    daemon.stop().await;
}

#[tokio::test]
async fn handles_release_on_drop_and_the_rest_goes_with_the_client() {
    let daemon = Daemon::start().await;
    let watcher = daemon.client().await.physical_device(0);
    let device = daemon.client().await.physical_device(0);
    let kept = device.allocate(1).await.unwrap();
    drop((device.allocate(100).await.unwrap(), Kernels::load(&device).await));
    within(TIMEOUT, "the releases", async || {
        allocated(&watcher).await == 1 && daemon.live("module") == 0
    })
    .await;
    drop((device, kept));
    wait_until_memory_is_freed(&watcher).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_foreign_handle_looks_like_a_freed_one() {
    let daemon = Daemon::start().await;
    let (owner, stranger) = (daemon.client().await, daemon.client().await);
    let buffer = owner.physical_device(0).allocate(1).await.unwrap();
    let handle = buffer.handle();
    let foreign = refusal(stranger.buffer(handle).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    buffer.free().await.unwrap();
    let freed = refusal(stranger.buffer(handle).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    assert_eq!(foreign.to_string(), freed.to_string());
    daemon.stop().await;
}

#[tokio::test]
async fn the_default_lease_spans_connections_and_ends_when_idle() {
    let daemon = Setup::default().args(&["--lease-idle-time", "1s"]).start().await;
    let memory = async || MemoryServiceClient::new(daemon.channel().await);
    let request = pb::AllocateRequest { device: Some(0), size_bytes: 4, shareable: false };
    let buffer = memory().await.allocate(request).await.unwrap().into_inner().buffer;
    // A call that is still open keeps it from being idle.
    let wait = pb::WaitRequest {
        word: Some(pb::Address::new(buffer, 0)),
        comparison: pb::Comparison::Eq.into(),
        value: 1,
        timeout: millis(1500).try_into().ok(),
        stream: 0,
    };
    let waited = pb::signal_service_client::SignalServiceClient::new(daemon.channel().await)
        .wait(wait)
        .await;
    refusal(waited.map_err(Into::into), ErrorKind::DeadlineExceeded, "WAIT_TIMEOUT");

    let watcher = daemon.client().await.physical_device(0);
    assert_eq!(allocated(&watcher).await, 4);
    within(TIMEOUT, "the lease's end", async || allocated(&watcher).await == 0).await;
    let freed = memory().await.free(pb::FreeRequest { buffer }).await;
    refusal(freed.map_err(Into::into), ErrorKind::NotFound, "UNKNOWN_HANDLE");
    daemon.stop().await;
}

#[tokio::test]
async fn a_cancelled_allocation_leaves_no_buffer_without_an_owner() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let kept = device.allocate(1).await.unwrap();
    daemon.inject("aclrtMalloc:1:delay=300ms,aclrtMalloc:2:delay=300ms");
    let request = pb::AllocateRequest { device: Some(0), size_bytes: MIB, shareable: false };
    stays_pending(MemoryServiceClient::new(daemon.channel().await).allocate(request)).await;
    stays_pending(device.allocate(MIB)).await;
    // This one is served after both.
    device.allocate(1).await.unwrap().free().await.unwrap();
    within(TIMEOUT, "the frees", async || daemon.live("memory") == 1).await;
    assert_eq!(allocated(&device).await, kept.size());
    daemon.stop().await;
}
