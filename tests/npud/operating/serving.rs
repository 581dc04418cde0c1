//! Starting, listening and stopping.

use std::process::{Output, Stdio};

use futures_util::stream;
use npud_client::{Client, ErrorKind, Importer};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncReadExt;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::support::*;

#[track_caller]
fn failed_saying(output: &Output, phrases: &[&str]) {
    assert!(!output.status.success(), "{output:?}");
    says(&String::from_utf8_lossy(&output.stderr), phrases);
}

#[tokio::test]
async fn the_demo_passes_from_any_folder() {
    let output = npud().arg("demo").current_dir("/").output().await.unwrap();
    assert!(output.status.success() && output.stdout.ends_with(b"ok\n"), "{output:?}");
}

#[tokio::test]
async fn the_demo_fails_when_a_step_does() {
    let demo =
        npud().arg("demo").env("NPUD_SIM_FAULTS", "aclrtLaunchKernelWithHostArgs:1:fault").output();
    failed_saying(&demo.await.unwrap(), &["507015"]);
}

#[tokio::test]
async fn a_demo_that_is_told_to_stop_takes_its_daemon_and_its_folder_along() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = npud();
    demo.arg("demo").env("TMPDIR", folder.path()).env("NPUD_SIM_FAULTS", "aclrtMalloc:1:hang");
    let mut demo = demo.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    demo.stdout.as_mut().unwrap().read_u8().await.unwrap();
    let pid = Pid::from_raw(demo.id().unwrap().cast_signed()).unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    // The daemon shares those pipes, so they close only when it has ended too.
    let output = tokio::time::timeout(TIMEOUT, demo.wait_with_output()).await.unwrap().unwrap();
    failed_saying(&output, &["interrupted"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn with_no_cann_it_says_where_it_looked_and_that_the_simulator_exists() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("npud.sock");
    let serve = npud()
        .args(["serve", "--socket"])
        .arg(&socket)
        .arg("--cann-dir")
        .arg(folder.path())
        .output();
    failed_saying(&serve.await.unwrap(), &[&format!("{}/lib64", folder.path().display()), "--sim"]);
    if !std::path::Path::new("/usr/local/Ascend").exists() {
        let serve = npud().args(["serve", "--socket"]).arg(&socket).output();
        failed_saying(&serve.await.unwrap(), &["/usr/local/Ascend/cann/lib64", "--sim"]);
    }
    assert!(!socket.exists());
}

#[tokio::test]
async fn a_live_socket_is_left_alone_and_a_stale_one_replaced() {
    let mut first = Daemon::start().await;
    failed_saying(&first.cli(&["serve", "--sim"]).await, &["already serving"]);
    let old = first.client().await.physical_device(0).allocate(1).await.unwrap().handle();

    first.kill().await;
    assert!(first.socket().exists());
    let _second = npud()
        .args(["serve", "--sim", "--socket"])
        .arg(first.socket())
        .env("NPUD_LOG", "off")
        .spawn()
        .unwrap();
    within(TIMEOUT, "the second daemon", async || {
        Client::connect_unix(first.socket()).await.is_ok()
    })
    .await;
    let new = first.client().await.physical_device(0).allocate(1).await.unwrap().handle();
    assert!(new > old, "a handle could be used again");

    std::fs::write(first.path("notes"), "precious").unwrap();
    failed_saying(&first.cli(&["serve", "--sim", "--socket", "notes"]).await, &["not a socket"]);
    assert_eq!(std::fs::read(first.path("notes")).unwrap(), b"precious");
}

#[tokio::test]
async fn plain_tcp_is_for_loopback_and_has_no_admin_right_or_tgid() {
    let daemon = Setup::default().args(&["--plain-tcp", "127.0.0.1:0"]).start().await;
    let elsewhere =
        daemon.cli(&["serve", "--sim", "--socket", "other.sock", "--plain-tcp", "0.0.0.0:0"]).await;
    failed_saying(&elsewhere, &["loopback"]);

    let client = Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap();
    assert_eq!((client.identity().admin, client.identity().uid), (false, None));
    let device = client.physical_device(1);
    let buffer = device.allocate_shareable(8).await.unwrap();
    buffer.write(0, floats(&[1.5, 2.0])).await.unwrap();
    client
        .launch(
            Kernels::load(&device).await.add().arg(&buffer).arg(&buffer).arg(&buffer).arg(2_u64),
        )
        .await
        .unwrap();
    assert_eq!(buffer.read(0, 8).await.unwrap(), floats(&[3.0, 4.0]));
    refusal(
        buffer.whitelist(Importer::ThisProcess).await,
        ErrorKind::FailedPrecondition,
        "NO_TGID",
    );
    daemon.stop().await;
}

macro_rules! reflected_services {
    ($version:ident, $channel:expr) => {{
        use tonic_reflection::pb::$version::*;
        let question = server_reflection_request::MessageRequest::ListServices(String::new());
        let request =
            ServerReflectionRequest { message_request: Some(question), ..Default::default() };
        let mut client = server_reflection_client::ServerReflectionClient::new($channel);
        let mut answers =
            client.server_reflection_info(stream::iter([request])).await.unwrap().into_inner();
        match answers.message().await.unwrap().unwrap().message_response {
            Some(server_reflection_response::MessageResponse::ListServicesResponse(list)) => list
                .service
                .into_iter()
                .map(|service| service.name)
                .filter(|name| name.starts_with("npud."))
                .collect::<Vec<_>>(),
            other => panic!("{other:?}"),
        }
    }};
}

#[tokio::test]
async fn both_reflections_list_the_services_and_each_is_healthy() {
    let daemon = Daemon::start().await;
    let services = reflected_services!(v1, daemon.channel().await);
    assert_eq!(services, reflected_services!(v1alpha, daemon.channel().await));
    assert!(services.contains(&"npud.v1.MemoryService".to_owned()));
    let mut health = HealthClient::new(daemon.channel().await);
    for service in services.into_iter().chain([String::new()]) {
        let answer = health.check(HealthCheckRequest { service }).await.unwrap();
        assert_eq!(answer.get_ref().status(), ServingStatus::Serving);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_chip_opens_at_first_use_and_closes_when_idle() {
    let daemon = Setup::default().args(&["--chip-idle-time", "50ms"]).start().await;
    let client = daemon.client().await;
    assert!(
        client
            .devices()
            .await
            .unwrap()
            .iter()
            .all(|device| !device.open && device.memory.is_none())
    );
    assert_eq!(daemon.live("open_device"), 0);
    let kept = client.physical_device(0).allocate(MIB).await.unwrap();
    kept.write(0, pattern(1, MIB)).await.unwrap();
    // The link between the chips must be made anew each time.
    for _ in 0..2 {
        let passing = client.physical_device(1).allocate(MIB).await.unwrap();
        client.copy(&[npud_client::Transfer::new(&passing, &kept, MIB)]).await.unwrap();
        assert_same(&passing.read(0, MIB).await.unwrap(), &pattern(1, MIB), "the copy");
        drop(passing);
        within(TIMEOUT, "chip 1 closing", async || daemon.live("open_device") == 1).await;
    }
    drop(kept);
    within(TIMEOUT, "chip 0 closing", async || daemon.live("open_device") == 0).await;
    daemon.stop().await;
}
