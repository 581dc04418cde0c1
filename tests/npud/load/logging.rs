//! A daemon whose stderr is blocked, or slow.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::time::Duration;

use npud_client::{Client, Grant};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::Child;

use crate::support::*;

const PROMISED_STOP: Duration = Duration::from_secs(5);

/// Returns a pipe that is full of empty lines.
fn full_pipe(flags: OFlags) -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&writer, flags).unwrap();
    (reader, writer)
}

async fn start(stderr: PipeWriter) -> (Child, Client, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("npud.sock");
    let config = folder.path().join("npud.toml");
    std::fs::write(&config, "").unwrap();
    let mut command = npud();
    command.args(["serve", "--sim", "--socket"]).arg(&socket).env("NPUD_CONFIG", config);
    let daemon = command.stderr(stderr).spawn();
    let connect = async || Client::connect_unix(&socket).await;
    within(TIMEOUT, "the start", async || connect().await.is_ok()).await;
    (daemon.unwrap(), connect().await.unwrap(), folder)
}

fn send(daemon: &Child, signal: Signal) {
    kill_process(Pid::from_raw(daemon.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
}

async fn stop(mut daemon: Child) {
    send(&daemon, Signal::TERM);
    assert!(tokio::time::timeout(PROMISED_STOP, daemon.wait()).await.unwrap().unwrap().success());
}

/// Makes the daemon log one audit line for each of 1,000 grants, `rounds` times.
async fn flood(client: &Client, rounds: usize) {
    let grants: Vec<_> = (1..=1000).map(Grant::attach_by_user).collect();
    for round in 0..rounds {
        let buffer = client.physical_device(0).allocate_shareable(1).await.unwrap();
        let mut draft = client.create_set(format!("set{round}").as_str(), None).await.unwrap();
        draft.add_buffer(&buffer).await.unwrap();
        draft.commit(Default::default(), grants.clone()).await.unwrap();
    }
}

fn read_in_background(mut reader: PipeReader) -> tokio::task::JoinHandle<String> {
    tokio::task::spawn_blocking(move || {
        let mut log = String::new();
        reader.read_to_string(&mut log).map(|_| log).unwrap()
    })
}

async fn dropped(client: &Client) -> f64 {
    sample(&client.metrics().await.unwrap(), "npud_log_lines_dropped_total")
}

#[tokio::test]
async fn a_full_stderr_delays_no_call_and_no_stop() {
    let (_reader, writer) = full_pipe(OFlags::empty());
    let (daemon, client, _folder) = start(writer).await;
    tokio::time::timeout(TIMEOUT, flood(&client, 1)).await.unwrap();
    assert_serves(&client.physical_device(0)).await;
    stop(daemon).await;
}

#[tokio::test]
async fn dropped_lines_are_counted_and_a_flood_displaces_no_error() {
    const ROUNDS: usize = 25;
    let (reader, writer) = full_pipe(OFlags::NONBLOCK);
    let (daemon, client, folder) = start(writer).await;
    flood(&client, ROUNDS).await;
    assert!(dropped(&client).await > 0.0);
    // The reload fails, because the file has become invalid.
    std::fs::write(folder.path().join("npud.toml"), "invalid").unwrap();
    send(&daemon, Signal::HUP);
    // Nothing but the log shows when the daemon has handled the signal.
    tokio::time::sleep(millis(200)).await;
    let counted = dropped(&client).await;

    let (mut reader, path) = (reader, folder.path().join("log"));
    let mut file = std::fs::File::create(&path).unwrap();
    std::thread::spawn(move || std::io::copy(&mut reader, &mut file));
    let log = || std::fs::read_to_string(&path).unwrap();
    within(TIMEOUT, "the error", async || log().contains("configuration was not reloaded")).await;
    stop(daemon).await;
    let log = log();
    let reports = log.lines().filter_map(|line| line.split_once("were dropped dropped="));
    assert!(reports.map(|(_, count)| count.parse::<f64>().unwrap()).sum::<f64>() >= counted);
}

#[tokio::test]
async fn no_line_is_lost_if_stderr_keeps_up() {
    let (reader, writer) = std::io::pipe().unwrap();
    let log = read_in_background(reader);
    let (daemon, client, _folder) = start(writer).await;
    flood(&client, 3).await;
    assert_eq!(dropped(&client).await, 0.0);
    stop(daemon).await;
    let log = log.await.unwrap();
    assert_eq!(log.matches("may attach").count(), 3000);
    says(&log, &["stopping"]);
}

#[tokio::test]
async fn a_fatal_error_ends_the_daemon_though_stderr_is_full() {
    let folder = tempfile::tempdir().unwrap();
    // The first error comes before the log has started, and the second after it.
    for flag in ["--config", "--profile-dir"] {
        let (_reader, writer) = full_pipe(OFlags::empty());
        let mut command = npud();
        command.args(["serve", "--sim", flag, "/dev/null/none", "--socket"]);
        let mut daemon = command.arg(folder.path().join("s")).stderr(writer).spawn().unwrap();
        let status = tokio::time::timeout(TIMEOUT, daemon.wait()).await.unwrap().unwrap();
        assert_eq!(status.code(), Some(1));
    }
}
