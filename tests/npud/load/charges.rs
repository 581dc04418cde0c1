//! A charge lasts exactly as long as the thing that it pays for.

use npud_client::{Comparison, Quorum, Signal, Wait};
use npud_proto::v1 as pb;
use npud_proto::v1::memory_service_client::MemoryServiceClient;

use crate::support::*;

#[tokio::test]
async fn cancelled_allocations_never_take_more_than_the_quota() {
    let quota = format!("[[quotas]]\nusers = [{}]\ndevice-memory = '16 MiB'", own_uid());
    let daemon = configured(Setup::default().env("NPUD_SIM_MEMORY", "64MiB"), &quota).await;
    // The client library never cancels an allocation, so this uses the bare API.
    let memory = MemoryServiceClient::new(daemon.channel().await);
    let allocate = async |size_bytes| {
        let request = pb::AllocateRequest { device: Some(0), size_bytes, shareable: false };
        memory.clone().allocate(request).await.map_err(npud_client::Error::from)
    };
    allocate(64).await.unwrap();
    daemon.inject("aclrtMemset:1+:delay=200ms");
    for _ in 0..14 {
        assert!(
            tokio::time::timeout(millis(20), allocate(6 * MIB))
                .await
                .ok()
                .is_none_or(|it| it.is_err())
        );
        tokio::time::sleep(millis(10)).await;
    }
    // The chip has room for the quota four times over, so only the quota may ever refuse this.
    within(TIMEOUT, "an allocation", async || match allocate(6 * MIB).await {
        Ok(_) => true,
        outcome => (over_quota(outcome, "device-memory"), false).1,
    })
    .await;
    daemon.stop().await;
}

#[tokio::test]
async fn freed_memory_is_available_to_the_next_call_although_the_driver_is_slow() {
    let quota = format!("[[quotas]]\nusers = [{}]\ndevice-memory = '40 MiB'", own_uid());
    let daemon = configured(Setup::default().env("NPUD_SIM_MEMORY", "64MiB"), &quota).await;
    daemon.inject("aclrtFree:1+:delay=50ms");
    let clients = [daemon.client().await, daemon.client().await];
    for client in clients.iter().cycle().take(6) {
        client.physical_device(0).allocate(40 * MIB).await.unwrap().free().await.unwrap();
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_satisfied_condition_gives_back_its_buffer_and_its_charge() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (first, second) = (device.allocate(MIB).await.unwrap(), device.allocate(4).await.unwrap());
    let stream = device.create_stream().await.unwrap();
    let waits = [&first, &second].map(|word| Wait::until(word, Comparison::Eq, 1));
    let all = stream.wait_many(Quorum::All, &waits).await.unwrap();
    within(TIMEOUT, "the waits", async || used(&client, "waits").await == 2).await;
    client.signal(Signal::set(&first, 1)).await.unwrap();
    bare::free(&daemon, &client, &first).await;
    within(TIMEOUT, "the first buffer's release", async || allocated(&device).await == 4).await;
    assert_eq!(used(&client, "waits").await, 1);
    client.signal(Signal::set(&second, 1)).await.unwrap();
    assert_eq!(all.await.unwrap().len(), 2);
    daemon.stop().await;
}
