//! How much each user may hold.

use npud_client::{Client, Comparison, Eviction, Name, Signal, TraceFilter, Wait};

use crate::support::*;

#[tokio::test]
async fn a_quota_counts_all_of_a_users_leases_and_sets_and_fails_that_user_alone() {
    let server = TlsServer::start(
        "[[quotas]]\nothers = true\ndevice-memory = '8 MiB'\nstreams = 1\nwaits = 1\nhandles = 8\n\
         connections = 2\nsets = 1\nsubscriptions = 0",
    )
    .await;
    let (first, bob) = (server.client("alice").await, server.client("bob").await);
    commit_set(&first, "weights", 4 * MIB).await;
    let alice = server.client("alice").await;
    let third = Client::connect_tls(server.daemon.address("listen"), &server.tls("alice")).await;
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
    within(TIMEOUT, "the wait", async || used(&alice, "waits").await == 1).await;
    over_quota(first.wait(Wait::until(&word, Comparison::Eq, 1)).await, "waits");
    over_quota(alice.lookup_set("weights", Some(TIMEOUT)).await, "waits");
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
    wait_until_quotas_are_unused(&alice).await;
    server.daemon.stop().await;
}
