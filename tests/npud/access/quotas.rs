//! How much each user may hold.

use npud_client::{
    Client, Comparison, ErrorKind, Eviction, Importer, Name, Signal, TraceFilter, Wait,
};

use crate::support::*;

#[track_caller]
fn over_quota<T>(outcome: npud_client::Result<T>, quota: &str) {
    let error = refusal(outcome, ErrorKind::ResourceExhausted, "OVER_QUOTA");
    assert_eq!(error.metadata()["quota"], quota, "{error}");
}

#[tokio::test]
async fn a_quota_counts_all_of_a_users_leases_and_sets_and_fails_that_user_alone() {
    let site = Site::start(
        "[[quotas]]\nothers = true\ndevice-memory = '8 MiB'\nstreams = 1\nwaits = 1\nhandles = 8\n\
         connections = 2\nsets = 1\nsubscriptions = 0",
    )
    .await;
    let (first, bob) = (site.client("alice").await, site.client("bob").await);
    commit_set(&first, "weights", 4 * MIB).await;
    let alice = site.client("alice").await;
    let third = Client::connect_tls(site.daemon.address("listen"), &site.tls("alice")).await;
    over_quota(third, "connections");
    let (device, bobs) = (alice.physical_device(1), bob.physical_device(1));
    let word = first.physical_device(0).allocate(MIB + 1).await.unwrap();
    assert_eq!(used(&alice, "device-memory").await, 6 * MIB);
    assert_eq!(allocated(&first.physical_device(0)).await, 6 * MIB);
    let filler = device.allocate(MIB).await.unwrap();
    over_quota(device.allocate(2 * MIB).await, "device-memory");
    over_quota(device.allocate(u64::MAX).await, "device-memory");
    // With its whole pages it would not fit.
    let odd = device.allocate(1).await.unwrap();
    over_quota(device.allocate_shareable(MIB - 1).await, "device-memory");
    bobs.allocate(8 * MIB).await.unwrap();
    over_quota(alice.create_set("more", None).await, "sets");
    over_quota(alice.subscribe(TraceFilter::default()).await, "subscriptions");

    let stream = first.physical_device(0).create_stream().await.unwrap();
    over_quota(device.create_stream().await, "streams");
    bobs.create_stream().await.unwrap();
    let waiting = stream.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap();
    within(PATIENCE, "the wait", async || used(&alice, "waits").await == 1).await;
    over_quota(first.wait(Wait::until(&word, Comparison::Eq, 1)).await, "waits");
    over_quota(alice.lookup_set("weights", Some(PATIENCE)).await, "waits");
    let mut events = vec![device.create_event().await.unwrap()];
    over_quota(events[0].wait(None).await, "waits");
    first.signal(Signal::set(&word, 1)).await.unwrap();
    waiting.await.unwrap();
    first.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap();

    for _ in used(&alice, "handles").await..8 {
        events.push(device.create_event().await.unwrap());
    }
    over_quota(device.create_event().await, "handles");

    drop((events, stream, word, first, odd, filler));
    alice.evict_set(Name::from("weights"), Eviction::Force).await.unwrap();
    quotas_return(&alice).await;
    site.daemon.stop().await;
}

#[tokio::test]
async fn rings_and_host_buffers_count_as_pinned_memory_and_not_as_connections() {
    if !is_root() {
        return;
    }
    let quotas = "[[quotas]]\nothers = true\npinned-memory = '9300 KiB'\nconnections = 1";
    let site = Site::start(quotas).await;
    let alice = async {
        let client = site.daemon.client().await;
        over_quota(Client::connect_unix(site.daemon.socket()).await, "connections");
        let device = client.physical_device(0);
        let (ringed, host) =
            (device.create_stream().await, device.allocate_host(MIB / 2 - 1).await);
        assert!(ringed.as_ref().unwrap().uses_ring() && host.as_ref().unwrap().is_shared());
        let ring = npud_ring::segment::RING_BYTES as u64;
        assert_eq!(used(&client, "pinned-memory").await, 4 * MIB + ring + MIB / 2);

        // There is room for its staging memory, and none for a ring.
        let plain = device.create_stream().await.unwrap();
        assert!(!plain.uses_ring());
        plain.synchronize().await.unwrap();
        over_quota(device.allocate_host(MIB / 2).await, "pinned-memory");
        let buffer = device.allocate_shareable(17 * MIB).await.unwrap();
        buffer.write(0, pattern(1, 17 * MIB)).await.unwrap();
        buffer.whitelist(Importer::ThisProcess).await.unwrap();

        // The ring outlasts the second that a connection over quota is given.
        tokio::time::sleep(millis(1100)).await;
        ringed.as_ref().unwrap().synchronize().await.unwrap();
        drop((ringed, host, plain));
        within(PATIENCE, "its return", async || used(&client, "pinned-memory").await == 0).await;
    };
    as_user(ALICE, alice).await;
    let bob = async { site.daemon.client().await.physical_device(0).allocate_host(9 * MIB).await };
    assert!(as_user(BOB, bob).await.unwrap().is_shared());
    site.daemon.stop().await;
}

#[tokio::test]
async fn by_default_a_user_who_leaks_connections_leaves_room_for_an_admin() {
    if !is_root() {
        return;
    }
    // That leaves 32 slots.
    let daemon = Setup::default().with_open_files(128).expecting_warnings().start().await;
    let alice = async {
        let mut leaked = Vec::new();
        for _ in 0..16 {
            leaked.push(daemon.client().await);
        }
        over_quota(Client::connect_unix(daemon.socket()).await, "connections");
        leaked
    };
    let leaked = as_user(ALICE, alice).await;
    let quotas = leaked[0].who_am_i().await.unwrap().quotas;
    assert_eq!(quotas.iter().find(|it| it.resource == "leases").unwrap().limit, Some(4096));
    daemon.output(&["ps"]).await;

    let connect = |_| std::os::unix::net::UnixStream::connect(daemon.socket()).unwrap();
    let rest: Vec<_> = (0..16).map(connect).collect();
    within(PATIENCE, "the warning", async || daemon.log().contains("limit on connections")).await;
    drop((leaked, rest));
    daemon.stop().await;
}
