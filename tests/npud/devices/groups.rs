//! Compute groups, memory kinds and stream options.

use npud_client::{Client, ComputeGroup, ErrorKind, MemoryKind, Signal, StreamOptions};

use crate::support::*;

#[tokio::test]
async fn an_admin_selects_one_of_a_310ps_groups() {
    let setup = Setup::default().env("NPUD_SIM_SOC", "310P").env("NPUD_SIM_GROUPS", 2);
    let daemon = setup.args(&["--plain-tcp", "127.0.0.1:0"]).start().await;
    let device = daemon.client().await.physical_device(0);
    let guest = Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap().physical_device(0);
    refusal(guest.select_compute_group(1).await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    refusal(device.select_compute_group(2).await, ErrorKind::NotFound, "UNKNOWN_GROUP");
    // A stream stays in its first group, so neither of these may be used again.
    let (older, pooled) = (device.create_stream().await.unwrap(), device.create_stream().await);
    drop(pooled);
    device.select_compute_group(1).await.unwrap();
    assert_eq!(daemon.live("selected_group"), 2);
    drop(older);
    within(TIMEOUT, "the older streams' end", async || daemon.live("stream") == 0).await;
    let second = ComputeGroup {
        id: 1,
        ai_cores: 2,
        vector_cores: 3,
        ai_cpus: 2,
        sdma_engines: 1,
        active_streams: 16,
        selected: true,
    };
    let groups = guest.compute_groups().await.unwrap();
    assert!(
        matches!(&groups[..], [first, last] if !first.selected && *last == second),
        "{groups:?}"
    );
    daemon.stop().await;
}

#[tokio::test]
async fn a_chip_with_no_groups_says_so() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let errors = [device.compute_groups().await.err(), device.select_compute_group(0).await.err()];
    for error in errors.map(Option::unwrap) {
        assert!(error.reason() == "NO_GROUPS" && error.to_string().contains("910B"), "{error}");
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_310p_adds_to_a_word_although_it_cannot_reduce() {
    let daemon = Setup::default().env("NPUD_SIM_SOC", "310P").start().await;
    let client = daemon.client().await;
    let word = client.physical_device(0).allocate(4).await.unwrap();
    let adds = (1..=20).map(|value| client.signal(Signal::add(&word, value)));
    futures_util::future::try_join_all(adds).await.unwrap();
    assert_eq!(client.fetch(&word).await.unwrap(), 210);
    daemon.stop().await;
}

#[tokio::test]
async fn memory_is_reported_by_kind() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let before = device.memory(MemoryKind::Hbm).await.unwrap();
    let _buffer = device.allocate(64 * MIB).await.unwrap();
    let after = device.memory(MemoryKind::Hbm).await.unwrap();
    assert!(after.free_bytes <= before.free_bytes - 64 * MIB && after.total_bytes == 64 << 30);
    assert_eq!(device.memory(MemoryKind::Ddr).await.unwrap().total_bytes, 0);
    let unspecified = device.memory(MemoryKind::Unspecified).await.unwrap_err();
    assert_eq!(unspecified.kind(), ErrorKind::InvalidArgument);
    daemon.stop().await;
}

#[tokio::test]
async fn streams_have_priorities_flags_and_ids() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let options = |priority| StreamOptions { priority, fast_launch: true, fast_sync: false };
    let plain = device.create_stream().await.unwrap();
    let configured = device.create_stream_with(options(7)).await.unwrap();
    assert_ne!(
        plain.cann_id().await.unwrap().unwrap(),
        configured.cann_id().await.unwrap().unwrap()
    );
    assert_eq!(daemon.live("configured_stream"), 1);
    let error = device.create_stream_with(options(8)).await.err().unwrap();
    assert!(error.to_string().contains("priority"), "{error}");
    daemon.stop().await;
}
