//! A charge lasts exactly as long as the thing that it pays for.

use npud_client::{Comparison, Quorum, Signal, Wait};

use crate::support::*;

#[tokio::test]
async fn cancelled_allocations_never_take_more_than_the_quota() {
    let quota = format!("[[quotas]]\nusers = [{}]\ndevice-memory = '16 MiB'", own_uid());
    let daemon = configured(Setup::default().env("NPUD_SIM_MEMORY", "64MiB"), &quota).await;
    let device = daemon.client().await.physical_device(0);
    let _keeps_it_open = device.allocate(64).await.unwrap();
    daemon.inject("aclrtMemset:1+:delay=100ms");
    for _ in 0..14 {
        let _ = tokio::time::timeout(millis(20), device.allocate(6 * MIB)).await;
        tokio::time::sleep(millis(10)).await;
    }
    // The chip has room for this four times over, so only the quota may ever refuse it.
    within(TIMEOUT, "an allocation", async || match device.allocate(6 * MIB).await {
        Ok(_) => true,
        outcome => (over_quota(outcome, "device-memory"), false).1,
    })
    .await;
    assert!(daemon.disarm()["aclrtMalloc"] < 10, "the cancelled calls still ran");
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
