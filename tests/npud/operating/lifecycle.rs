//! Chips that fail, and an operator who takes them out of service.

use npud_client::{Device, DeviceInfo, DeviceState, ErrorKind};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::support::*;

async fn reaches(device: &Device, state: DeviceState) -> DeviceInfo {
    within(TIMEOUT, state.word(), async || device.info().await.unwrap().state() == state).await;
    device.info().await.unwrap()
}

#[tokio::test]
async fn a_chip_that_will_not_open_keeps_its_first_error_and_is_retried() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (healthy, sick) = (client.physical_device(0), client.physical_device(1));
    assert_serves(&healthy).await;
    daemon.inject(&failed_opens(&[507_033, 507_010, 507_010, 507_010, 507_010]));
    for _ in 0..3 {
        refusal(sick.allocate(1).await, ErrorKind::Unavailable, "DEVICE_UNAVAILABLE");
    }
    let info = sick.info().await.unwrap();
    assert_eq!(info.state(), DeviceState::Failed);
    assert_eq!(info.error.unwrap().metadata["cann_code"], "507033");
    assert_serves(&healthy).await;
    assert_eq!(reaches(&sick, DeviceState::Open).await.error, None);
    assert_serves(&sick).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_lost_chip_fails_fast_and_tells_its_importers_while_the_others_serve() {
    let daemon = Daemon::start().await;
    let (client, mut importer) = (daemon.client().await, Actor::start(&daemon).await);
    let (sick, healthy) = (client.physical_device(0), client.physical_device(1));
    let buffer = sick.allocate_shareable(MIB).await.unwrap();
    buffer.grant(npud_client::Grant::attach_by_lease(importer.lease)).await.unwrap();
    importer.must(format!("attach {}", buffer.handle())).await;

    daemon.inject("lose=0");
    reaches(&sick, DeviceState::Lost).await;
    assert_eq!(importer.ask("lost").await, "DEVICE_UNAVAILABLE");
    let error = refusal(buffer.read(0, 1).await, ErrorKind::Unavailable, "DEVICE_UNAVAILABLE");
    says(&error.to_string(), &["device 0 is lost", "507010"]);
    assert_serves(&healthy).await;
    says(&daemon.output(&["devices"]).await, &["lost", "507010"]);
    says(&daemon.error_output(&["doctor"]).await, &["device 0", "npud reset 0 --force"]);
    let mut health = HealthClient::new(daemon.channel().await);
    let mut status = async |service: &str| {
        let request = HealthCheckRequest { service: service.to_owned() };
        health.check(request).await.unwrap().get_ref().status()
    };
    within(TIMEOUT, "its health", async || status("device/0").await == ServingStatus::NotServing)
        .await;
    assert_eq!([status("device/1").await, status("").await], [ServingStatus::Serving; 2]);

    importer.kill().await;
    drop(buffer);
    within(TIMEOUT, "its closing", async || !sick.info().await.unwrap().open).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_stuck_chip_fails_the_work_that_waits_for_it_and_recovers() {
    for flags in [&["--chip-stuck-time=1s"][..], &["--chip-stuck-time=1s", "--no-shared-memory"]] {
        let daemon = Setup::default().args(flags).start().await;
        let client = daemon.client().await;
        let (sick, healthy) = (client.physical_device(0), client.physical_device(1));
        let buffer = sick.allocate(4).await.unwrap();
        let mut streams = Vec::new();
        for _ in 0..3 {
            streams.push(sick.create_stream().await.unwrap());
        }
        let [busy, late, idle] = &streams[..] else { unreachable!() };
        let nop = Kernels::load(&sick).await.plain("nop");

        daemon.inject("aclrtLaunchKernelWithHostArgs:1:delay=4s");
        busy.launch(nop).await.unwrap();
        refusal(busy.synchronize().await, ErrorKind::Unavailable, "DEVICE_STUCK");
        refusal(late.synchronize().await, ErrorKind::Unavailable, "DEVICE_STUCK");
        refusal(buffer.read(0, 1).await, ErrorKind::Unavailable, "DEVICE_STUCK");
        refusal(sick.allocate(1).await, ErrorKind::Unavailable, "DEVICE_STUCK");
        refusal(sick.reset(true).await, ErrorKind::Unavailable, "DEVICE_STUCK");
        assert_eq!(sick.info().await.unwrap().state(), DeviceState::Stuck);
        assert_serves(&healthy).await;

        reaches(&sick, DeviceState::Open).await;
        assert_eq!(idle.read(&buffer, 4).await.unwrap().await.unwrap(), vec![0; 4]);
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_chip_that_hangs_as_it_opens_is_stuck_and_does_not_hold_up_the_others_or_a_stop() {
    let daemon =
        Setup::default().args(&["--chip-stuck-time=1s"]).expecting_warnings().start().await;
    let client = daemon.client().await;
    daemon.inject("aclrtSetDevice:1:hang");
    let allocated = client.physical_device(0).allocate(1).await;
    says(&refusal(allocated, ErrorKind::Unavailable, "DEVICE_STUCK").to_string(), &["side thread"]);
    assert_serves(&client.physical_device(1)).await;
    says(&daemon.error_output(&["doctor"]).await, &["device 0 is stuck", "restart the daemon"]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_drained_chip_takes_nothing_new_and_closes_once_it_is_empty() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (buffer, host) =
        (device.allocate(4).await.unwrap(), device.allocate_host(4).await.unwrap());
    says(&daemon.output(&["drain", "0"]).await, &["is draining"]);
    refusal(device.allocate(1).await, ErrorKind::Unavailable, "DEVICE_DRAINED");
    buffer.write_from(0, &host).await.unwrap();
    drop(buffer);
    says(&daemon.error_output(&["drain", "0", "--wait", "50ms"]).await, &["still has 1 client"]);
    drop(host);
    says(&daemon.output(&["drain", "0", "--wait", "20s"]).await, &["closed"]);
    assert_eq!(daemon.live("open_device"), 0);
    daemon.output(&["undrain", "0"]).await;
    assert_serves(&device).await;
    says(&daemon.audited("admin").join("\n"), &["act=drain", "act=undrain", "device 0"]);
    daemon.stop().await;
}

#[tokio::test]
async fn only_a_forced_reset_destroys_what_is_on_a_chip() {
    let daemon = Daemon::start().await;
    let (client, mut engine) = (daemon.client().await, Actor::start(&daemon).await);
    let (device, other) = (client.physical_device(0), client.physical_device(1));
    engine.must("create-set weights").await;
    engine.must(format!("attach-set weights {}", client.identity().uid.unwrap())).await;
    let (buffer, kept) = (device.allocate(4).await.unwrap(), other.allocate(4).await.unwrap());
    let (stream, _host) = (device.create_stream().await.unwrap(), device.allocate_host(4).await);
    stream.launch(Kernels::load(&device).await.plain("hang")).await.unwrap();

    says(&daemon.error_output(&["reset", "0"]).await, &["1 resident set", "--force"]);
    assert_eq!(client.sets(None).await.unwrap().len(), 1);
    buffer.read(0, 4).await.unwrap();

    daemon.output(&["reset", "0", "--force"]).await;
    assert_eq!(engine.ask("lost").await, "DEVICE_RESET");
    refusal(buffer.read(0, 4).await, ErrorKind::Aborted, "DEVICE_RESET");
    refusal(stream.synchronize().await, ErrorKind::Aborted, "DEVICE_RESET");
    assert!(client.sets(None).await.unwrap().is_empty());
    assert_eq!(allocated(&device).await, 0);
    kept.read(0, 4).await.unwrap();
    assert_serves(&device).await;
    engine.kill().await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_slow_close_is_not_blamed_on_users() {
    let daemon = Setup::default().env("NPUD_SIM_FAULTS", "aclrtResetDevice:1+:delay=600ms");
    let daemon = daemon.start().await;
    let device = daemon.client().await.physical_device(0);
    device.allocate(4).await.unwrap().free().await.unwrap();
    daemon.output(&["reset", "0"]).await;
    says(&daemon.output(&["drain", "0", "--wait", "200ms"]).await, &["closed"]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_lost_chip_that_opens_stays_lost_until_a_probe_passes() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let buffer = device.allocate(4).await.unwrap();
    // A client's call, the probe that finds it lost, and those of two retries.
    daemon.inject(&[1, 2, 3, 4].map(|call| format!("aclrtMalloc:{call}:fail=507010")).join(","));
    refusal(device.allocate(4).await, ErrorKind::Unavailable, "DEVICE_UNAVAILABLE");
    reaches(&device, DeviceState::Lost).await;
    drop(buffer);
    reaches(&device, DeviceState::Open).await;
    assert_serves(&device).await;
    assert_eq!(daemon.log().matches("recovered").count(), 1);
    daemon.stop().await;
}

#[tokio::test]
async fn no_call_waits_for_the_retry_of_a_failed_chip() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    daemon.inject(&(failed_opens(&[507_033; 4]) + ",aclrtSetDevice:5:delay=4s"));
    for pause in [0, 0, 1200] {
        tokio::time::sleep(millis(pause)).await;
        refusal(device.allocate(1).await, ErrorKind::Unavailable, "DEVICE_UNAVAILABLE");
    }
    reaches(&device, DeviceState::Open).await;
    daemon.stop().await;
}
