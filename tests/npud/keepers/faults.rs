//! Faults of the daemon's runtime, of a chip, and of a keeper.

use npud_client::{DeviceState, ErrorKind, Eviction, Grant};
use npud_proto::v1 as pb;
use npud_proto::v1::share_service_client::ShareServiceClient;
use npud_sim::inspect;
use rustix::process::Signal;

use crate::support::*;

async fn start() -> Daemon {
    Setup::default().with_keepers().expecting_warnings().start().await
}

#[tokio::test]
async fn a_chip_that_fails_for_the_daemon_alone_is_reset_and_keeps_its_sets() {
    let daemon = start().await;
    let admin = daemon.client().await;
    commit_weights(&admin, "model", &[0, 1]).await.unwrap();
    let (mut reader, handle) =
        (reader_of(&daemon, "model").await, admin.sets(None).await.unwrap()[0].set);
    reader.must("watch 1").await;
    let faults =
        [507_901, 507_914, 507_015, 507_010, 123_456].map(|code| format!("fail-work=1/{code}"));
    for fault in faults
        .into_iter()
        .chain([507_899, 207_001].map(|code| format!("fail-allocations=1/{code}")))
    {
        let client = daemon.client().await;
        let [healthy, failing] = [0, 1].map(|chip| client.physical_device(chip));
        let (unharmed, private) =
            (healthy.allocate(64).await.unwrap(), failing.allocate(64).await.unwrap());
        let (shareable, stream) =
            (failing.allocate_shareable(64).await.unwrap(), failing.create_stream().await.unwrap());
        assert_weights(&client, "model", &[0, 1]).await;
        daemon.inject(&fault);
        assert!(failing.allocate(8 * MIB).await.is_err(), "{fault}");
        within(TIMEOUT, &fault, async || {
            private.read(0, 1).await.is_err_and(|it| it.reason() == "DEVICE_RESET")
                && failing.info().await.unwrap().state() == DeviceState::Open
        })
        .await;
        let error = refusal(shareable.read(0, 1).await, ErrorKind::Aborted, "DEVICE_RESET");
        says(
            &error.to_string(),
            &["runtime has failed device 1", fault.split('/').nth(1).unwrap()],
        );
        assert_eq!(stream.failure().await.reason(), "DEVICE_RESET");
        assert_eq!(daemon.disarm()["aclrtResetDeviceForce"], 1, "{fault}");
        unharmed.read(0, 1).await.unwrap();
        assert_serves(&failing).await;
        assert_weights(&client, "model", &[0, 1]).await;
        daemon.wait_for_blocks(1, 1).await;
    }
    assert_eq!(admin.sets(None).await.unwrap()[0].set, handle);
    assert!(reader.get::<u64>("end-watch").await > 0);
    daemon.stop().await;
}

#[tokio::test]
async fn a_faulting_kernel_and_a_full_chip_are_no_failure_of_the_chip() {
    let daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    let (device, buffer) = (client.physical_device(0), shared(&client, 64).await);
    let fault = Kernels::load(&device).await.plain("fault");
    daemon.inject("aclInit:1:delay=0s");
    refusal(client.launch(fault).await, ErrorKind::Aborted, "DEVICE_FAULT");
    refusal(
        device.allocate_shareable(1 << 45).await,
        ErrorKind::ResourceExhausted,
        "OUT_OF_MEMORY",
    );
    device.drain(Some(millis(100))).await.unwrap_err();
    assert_eq!(buffer.read(0, 64).await.unwrap(), pattern(1, 64));
    assert!(!daemon.disarm().contains_key("aclrtResetDeviceForce"));
    daemon.stop().await;
}

#[tokio::test]
async fn when_a_keeper_dies_its_importers_are_told_and_the_other_chips_serve() {
    let daemon = start().await;
    let client = daemon.client().await;
    for (name, chips) in [("left", &[0][..]), ("both", &[0, 1]), ("right", &[1])] {
        commit_weights(&client, name, chips).await.unwrap();
    }
    let device = client.physical_device(1);
    let (private, shareable) =
        (device.allocate(64).await.unwrap(), device.allocate_shareable(64).await.unwrap());
    let (mut of_left, mut of_both) =
        (reader_of(&daemon, "left").await, reader_of(&daemon, "both").await);
    daemon.kill_keeper(1);
    assert_eq!(of_both.ask("lost").await, "KEEPER_GONE");
    within(TIMEOUT, "the sets' end", async || client.sets(None).await.unwrap().len() == 1).await;
    refusal(shareable.read(0, 1).await, ErrorKind::Aborted, "KEEPER_GONE");
    within(TIMEOUT, "the log", async || daemon.log().matches("set lost").count() == 2).await;
    says(&daemon.log().replace('"', ""), &["name=both", "name=right", "keeper of device 1"]);

    daemon.wait_for_blocks(0, 1).await;
    assert!(!daemon.log().contains("set evicted"));
    of_left.must("holds 1").await;
    private.read(0, 1).await.unwrap();
    commit_weights(&client, "both", &[0, 1]).await.unwrap();
    assert_weights(&client, "both", &[0, 1]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_set_whose_other_keeper_died_between_two_daemons_is_reported_and_freed() {
    for dead in [0, 1] {
        let mut daemon = start().await;
        commit_weights(&daemon.client().await, "model", &[0, 1]).await.unwrap();
        daemon.end(Signal::TERM).await;
        daemon.kill_keeper(dead);
        daemon.start_again().await;
        assert!(daemon.client().await.sets(None).await.unwrap().is_empty());
        daemon.wait_for_blocks(1 - dead, 0).await;
        // The set's name is in the records of its first chip.
        assert_eq!(daemon.log().contains("set lost"), dead == 1);
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_silent_keeper_delays_only_its_own_sets_and_nothing_of_them_is_freed() {
    let mut daemon = start().await;
    let client = daemon.client().await;
    let sets =
        [("left", &[0][..]), ("left first", &[0, 1]), ("right first", &[1, 0]), ("taken", &[1])];
    for (name, chips) in sets {
        commit_weights(&client, name, chips).await.unwrap();
    }
    daemon.end(Signal::KILL).await;
    daemon.signal_keeper(1, Signal::STOP);
    daemon.start_again().await;
    let client = daemon.client().await;
    assert_eq!(client.sets(None).await.unwrap().len(), 1);
    let allocated = client.physical_device(1).allocate_shareable(64).await;
    says(
        &refusal(allocated, ErrorKind::Unavailable, "KEEPER_UNAVAILABLE").to_string(),
        &["has not answered"],
    );
    says(&daemon.error_output(&["doctor"]).await, &["keeper of device 1"]);
    commit_weights(&client, "taken", &[0]).await.unwrap();

    daemon.signal_keeper(1, Signal::CONT);
    within(TIMEOUT, "the sets", async || client.sets(None).await.unwrap().len() == 5).await;
    for (name, chips) in sets[..3].iter().chain(&[("taken", &[0][..]), ("taken.recovered-1", &[1])])
    {
        assert_weights(&client, name, chips).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_chip_that_is_lost_for_its_keeper_too_is_reported_to_the_importers() {
    let daemon = start().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let mut reader = reader_of(&daemon, "model").await;
    inspect::inject(&daemon.path("sim"), daemon.keeper_pid(0), "lose=0").unwrap();
    daemon.inject("lose=0");
    assert_eq!(reader.ask("lost").await, "DEVICE_UNAVAILABLE");
    assert_eq!(client.physical_device(0).info().await.unwrap().state(), DeviceState::Lost);
    client.evict_set("model", Eviction::Force).await.unwrap();
    within(TIMEOUT, "the keeper's exit", async || daemon.running_keeper(0).is_none()).await;
    daemon.stop().await;
}

#[tokio::test]
async fn each_failed_call_of_a_keeper_is_named_and_can_be_tried_again() {
    let daemon = start().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let (sim, keeper) = (daemon.path("sim"), daemon.keeper_pid(0));
    let flow = async || {
        let buffer = client.physical_device(0).allocate_shareable(40 * MIB).await?;
        assert_eq!(buffer.read(40 * MIB - 4, 4).await?, vec![0; 4]);
        buffer.destroy_name().await?;
        buffer.write(40 * MIB - 4, vec![1; 4]).await?;
        buffer.free().await
    };
    let run = async |fault: &str| {
        inspect::inject(&sim, keeper, fault).unwrap();
        let outcome = flow().await;
        daemon.wait_for_blocks(0, 1).await;
        (outcome, inspect::disarm(&sim, keeper).unwrap())
    };
    let (mut failures, calls) = (0, run("aclInit:1:delay=0s").await.1);
    // What the driver refuses to free stays until the keeper exits.
    for (function, &count) in calls.iter().filter(|(function, _)| *function != "aclrtFree") {
        for nth in 1..=count.min(3) {
            if let Err(error) = run(&format!("{function}:{nth}:fail=507000")).await.0 {
                says(&error.to_string(), &[function, "507000"]);
                failures += 1;
            }
        }
    }
    assert!(failures >= 6, "{calls:?}");
    assert_weights(&client, "model", &[0]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_stop_during_a_late_takeover_loses_no_set() {
    let mut daemon = start().await;
    let client = daemon.client().await;
    for index in 0..60 {
        commit_weights(&client, &index.to_string(), &[0, 1]).await.unwrap();
    }
    daemon.end(Signal::TERM).await;
    daemon.signal_keeper(1, Signal::STOP);
    daemon.start_again().await;
    daemon.signal_keeper(1, Signal::CONT);
    while !daemon.log().contains("set recovered") {
        tokio::task::yield_now().await;
    }
    daemon.restart(Signal::TERM).await;
    assert_eq!(daemon.client().await.sets(None).await.unwrap().len(), 60);
    daemon.stop().await;
}

#[tokio::test]
async fn a_keeper_that_stops_answering_is_named_and_can_be_ended() {
    let setup = Setup::default().env("NPUD_CHIP_STUCK_TIME", "500ms").expecting_warnings();
    let daemon = setup.with_keepers().start().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let (device, cause) =
        (client.physical_device(0), format!("process {} has not answered", daemon.keeper_pid(0)));
    daemon.signal_keeper(0, Signal::STOP);
    let error =
        refusal(device.allocate_shareable(64).await, ErrorKind::Unavailable, "DEVICE_STUCK");
    says(&error.to_string(), &[&cause, "npud keeper --stop --device 0"]);
    says(&daemon.error_output(&["reset", "0", "--force"]).await, &[&cause]);
    says(&daemon.error_output(&["doctor"]).await, &[&cause, "when its keeper answers"]);
    assert!(
        daemon.keeper_command().args(["--stop", "--device", "0"]).status().await.unwrap().success()
    );
    within(TIMEOUT, "the chip's return", async || {
        commit_weights(&client, "model", &[0]).await.is_ok()
    })
    .await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_revoke_that_the_next_daemon_has_finished_is_not_repeated() {
    let mut daemon = start().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let (mut revoked, set) =
        (reader_of(&daemon, "model").await, client.lookup_set("model", None).await.unwrap());
    inspect::inject(&daemon.path("sim"), daemon.keeper_pid(0), "aclrtIpcMemClose:1:fail=507000")
        .unwrap();
    let target = Some(pb::revoke_request::Target::Set(set.summary.set));
    let revoke = pb::RevokeRequest { target, grantee: None, destroy_name: true };
    ShareServiceClient::new(daemon.channel().await).revoke(revoke).await.unwrap_err();
    revoked.must("holds 1").await;
    daemon.restart(Signal::KILL).await;
    let mut reader = reader_of(&daemon, "model").await;
    assert_eq!(revoked.ask("holds 1").await, "LOCAL_CANN");
    let set = daemon.client().await.lookup_set("model", None).await.unwrap();
    set.grant(Grant::attach_by_user(ALICE)).await.unwrap();
    reader.must("holds 1").await;
    daemon.stop().await;
}
