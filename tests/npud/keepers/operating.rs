//! How keepers start and end, and what an operator sees of them.

use std::process::Stdio;

use npud_client::{ErrorKind, Eviction};
use rustix::process::Signal;

use crate::support::*;

async fn wait_for_exit(daemon: &Daemon, device: u32) {
    within(TIMEOUT, "the keeper's exit", async || daemon.running_keeper(device).is_none()).await;
}

#[tokio::test]
async fn a_keeper_starts_when_needed_and_exits_when_it_has_held_nothing_for_the_idle_time() {
    let daemon = Setup::default().env("NPUD_CHIP_IDLE_TIME", "200ms").with_keepers().start().await;
    let client = daemon.client().await;
    let private = client.physical_device(0).allocate(64).await.unwrap();
    assert_eq!(daemon.running_keeper(0), None);
    for _ in 0..2 {
        commit_weights(&client, "model", &[0]).await.unwrap();
        // The keeper leads a session of its own.
        let keeper = rustix::process::Pid::from_raw(daemon.keeper_pid(0).cast_signed());
        assert_eq!(rustix::process::getsid(keeper).ok(), keeper);
        tokio::time::sleep(millis(400)).await;
        assert_weights(&client, "model", &[0]).await;
        client.evict_set("model", Eviction::Wait(None)).await.unwrap();
        wait_for_exit(&daemon, 0).await;
    }
    private.read(0, 1).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_folder_that_cannot_hold_the_sockets_is_refused_at_the_start() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("file"), "").unwrap();
    for (name, cause) in [("long".repeat(30), "too long for a socket"), ("file".into(), "os error")]
    {
        let setup = Setup::default().env("NPUD_KEEPER_DIR", folder.path().join(name).display());
        says(&setup.try_start().await.err().unwrap(), &["--keeper-dir", cause]);
    }
}

#[tokio::test]
async fn an_empty_keeper_exits_with_its_daemon() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut daemon = Daemon::with_keepers().await;
        shared(&daemon.client().await, 64).await.free().await.unwrap();
        daemon.wait_for_blocks(0, 0).await;
        daemon.end(signal).await;
        wait_for_exit(&daemon, 0).await;
        daemon.exit().await;
    }
}

#[tokio::test]
async fn devices_ps_and_doctor_show_the_keepers() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0]).await.unwrap();
    let reader = reader_of(&daemon, "model").await;
    daemon.restart(Signal::KILL).await;
    let (pid, devices) = (daemon.keeper_pid(0), listing(&daemon, &["devices"]).await);
    let version = env!("CARGO_PKG_VERSION");
    let expected = serde_json::json!({"pid": pid, "version": version, "held_bytes": WEIGHTS_BYTES, "error": null});
    assert_eq!((&devices[0]["keeper"], &devices[0]["state"]), (&expected, &"open".into()));
    assert!(devices[1]["keeper"]["pid"].is_null());
    says(&daemon.output(&["devices"]).await, &["KEEPER", &format!("pid {pid}")]);
    says(
        &daemon.output(&["ps"]).await,
        &["default/model", &format!("keeper {pid}"), &reader.bare_tgid.to_string()],
    );
    says(&daemon.output(&["doctor"]).await, &["keepers", "1 running"]);
    let metrics = daemon.output(&["metrics"]).await;
    assert_eq!(sample(&metrics, "npud_keeper_held_bytes{device=\"0\"}"), WEIGHTS_BYTES as f64);
    daemon.stop().await;
}

#[tokio::test]
async fn a_drain_waits_for_the_keeper_and_a_forced_reset_ends_it() {
    let mut daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    commit_weights(&client, "left", &[0]).await.unwrap();
    commit_weights(&client, "right", &[1]).await.unwrap();
    let mut reader = reader_of(&daemon, "right").await;
    daemon.restart(Signal::TERM).await;
    let client = daemon.client().await;
    let [left, right] = [0, 1].map(|chip| client.physical_device(chip));

    let error =
        refusal(left.drain(Some(millis(50))).await, ErrorKind::DeadlineExceeded, "STILL_IN_USE");
    says(&error.to_string(), &["1 resident set"]);
    assert_weights(&client, "left", &[0]).await;
    client.evict_set("left", Eviction::Wait(None)).await.unwrap();
    left.drain(Some(TIMEOUT)).await.unwrap();
    assert_eq!(daemon.running_keeper(0), None);

    refusal(right.reset(false).await, ErrorKind::FailedPrecondition, "DEVICE_IN_USE");
    reader.must("holds 1").await;
    right.reset(true).await.unwrap();
    assert_eq!((daemon.running_keeper(1), &*reader.ask("holds 1").await), (None, "LOCAL_CANN"));
    daemon.restart(Signal::KILL).await;
    assert!(daemon.client().await.sets(None).await.unwrap().is_empty());
    daemon.stop().await;
}

#[tokio::test]
async fn in_a_unit_or_a_pod_the_daemon_starts_no_keeper_and_uses_those_that_listen() {
    let notifications = tempfile::tempdir().unwrap();
    let socket = notifications.path().join("notify");
    let _manager = std::os::unix::net::UnixDatagram::bind(&socket).unwrap();
    for (name, value) in
        [("KUBERNETES_SERVICE_HOST", "10.0.0.1"), ("NOTIFY_SOCKET", socket.to_str().unwrap())]
    {
        let mut daemon = Setup::default().env(name, value).with_keepers().start().await;
        let client = daemon.client().await;
        let error = refusal(
            commit_weights(&client, "model", &[0]).await,
            ErrorKind::Unavailable,
            "KEEPER_UNAVAILABLE",
        );
        says(&error.to_string(), &["npu0.sock", "npud-keeper.target"]);
        assert_serves(&client.physical_device(0)).await;

        let mut supervisor = daemon.keeper_command().stderr(Stdio::null()).spawn().unwrap();
        within(TIMEOUT, "the sockets", async || daemon.keeper_files(1).socket().exists()).await;
        commit_weights(&client, "first", &[0]).await.unwrap();
        client.evict_set("first", Eviction::Wait(None)).await.unwrap();
        client.physical_device(0).reset(false).await.unwrap();
        assert_eq!(daemon.running_keeper(0), None);
        commit_weights(&client, "model", &[0, 1]).await.unwrap();
        daemon.restart(Signal::KILL).await;
        assert_weights(&daemon.client().await, "model", &[0, 1]).await;
        daemon.end(Signal::TERM).await;
        supervisor.kill().await.unwrap();
        wait_for_exit(&daemon, 0).await;
        daemon.exit().await;
    }
}

#[tokio::test]
async fn one_command_stops_all_keepers_and_a_second_keeper_of_a_chip_is_refused() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0, 1]).await.unwrap();
    let refusal = async |args: &[&str]| {
        let output = daemon.keeper_command().args(args).output().await.unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    says(
        &refusal(&["--device", "0"]).await,
        &[&format!("another keeper, process {}", daemon.keeper_pid(0))],
    );
    says(&refusal(&["--device", "9"]).await, &["no device 9"]);
    daemon.restart(Signal::TERM).await;
    assert_weights(&daemon.client().await, "model", &[0, 1]).await;
    daemon.end(Signal::TERM).await;
    let stopped = daemon.keeper_command().arg("--stop").output().await.unwrap();
    assert_eq!(String::from_utf8(stopped.stdout).unwrap(), "Stopped 2 keepers.\n");
    assert_eq!([daemon.running_keeper(0), daemon.running_keeper(1)], [None; 2]);
    daemon.start_again().await;
    assert!(daemon.client().await.sets(None).await.unwrap().is_empty());
    daemon.stop().await;
}
