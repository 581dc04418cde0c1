//! Attachments, with the importer or the daemon in a container.

use npud_client::{Client, ErrorKind, Grant, Importer};

use crate::support::*;

pub async fn two_processes_that_are_each_pid_1_are_told_apart() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        let (mut first, mut second) =
            (Actor::in_container(daemon).await, Actor::in_container(daemon).await);
        assert_eq!([first.ask("getpid").await, second.ask("getpid").await], ["1", "1"]);
        assert!(first.bare_tgid != second.bare_tgid && first.bare_tgid > 1 && second.bare_tgid > 1);
        for (importer, size) in [(&mut first, 100), (&mut second, 7)] {
            let buffer = shared(&client, size).await;
            buffer.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
            attach(importer, &buffer).await;
            buffer.free().await.unwrap();
        }
        first.kill().await;
        within(TIMEOUT, "the first one's memory", async || {
            allocated(&client.physical_device(0)).await == 7
        })
        .await;
        second.must("holds 1").await;
    })
    .await;
}

pub async fn a_daemon_in_a_container_refuses_to_guess_a_tgid() {
    let host = Daemon::start().await;
    let mut unshare = tokio::process::Command::new("unshare");
    unshare.args([
        "-pf",
        "--mount-proc",
        "--kill-child",
        env!("CARGO_BIN_EXE_npud"),
        "serve",
        "--sim",
        "--socket",
    ]);
    unshare
        .arg(host.path("inner.sock"))
        .env("NPUD_SIM_DIR", host.path("sim"))
        .env("NPUD_LOG", "off");
    let _inner = unshare.kill_on_drop(true).spawn().unwrap();
    within(TIMEOUT, "the inner daemon", async || {
        Client::connect_unix(host.path("inner.sock")).await.is_ok()
    })
    .await;
    let client = Client::connect_unix(host.path("inner.sock")).await.unwrap();
    assert_eq!(client.identity().bare_tgid, None);
    let buffer = client.physical_device(0).allocate_shareable(1).await.unwrap();
    for importer in [Importer::ThisProcess, Importer::Process { bare_tgid: std::process::id() }] {
        let error = refusal(
            buffer.whitelist(importer).await,
            ErrorKind::FailedPrecondition,
            "NOT_IN_HOST_PID_NAMESPACE",
        );
        assert!(error.to_string().contains("its pid is 1, but its bare TGID is"), "{error}");
    }
    host.stop().await;
}
