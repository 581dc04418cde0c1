//! What a service manager relies on: readiness, the watchdog, and a stop that is bounded.

use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use npud_client::{Client, Comparison, ErrorKind, Grant, TraceFilter, Wait};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use tokio::net::{UnixDatagram, UnixStream};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::support::*;

const PROMISED_STOP: Duration = Duration::from_secs(5);

/// systemd's end of `sd_notify`.
struct Manager {
    socket: UnixDatagram,
    _folder: tempfile::TempDir,
}

impl Manager {
    async fn start(setup: Setup) -> (Self, Daemon) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("notify");
        let manager = Self { socket: UnixDatagram::bind(&path).unwrap(), _folder: folder };
        let setup = setup.env("NOTIFY_SOCKET", path.display()).env("WATCHDOG_USEC", 600_000);
        (manager, setup.start().await)
    }

    async fn next(&self) -> String {
        let mut message = Vec::with_capacity(1024);
        tokio::time::timeout(TIMEOUT, self.socket.recv_buf(&mut message)).await.unwrap().unwrap();
        String::from_utf8(message).unwrap()
    }

    async fn hears(&self, phrase: &str) {
        within(TIMEOUT, phrase, async || self.next().await.contains(phrase)).await;
    }
}

#[tokio::test]
async fn the_manager_hears_of_readiness_status_and_stopping_and_the_watchdog_is_fed() {
    let (manager, daemon) = Manager::start(Setup::default()).await;
    assert_eq!(manager.next().await, "READY=1\nSTATUS=Serving 2 of 2 chips\n");
    assert_eq!([manager.next().await, manager.next().await], ["WATCHDOG=1\n"; 2]);
    daemon.output(&["drain", "1"]).await;
    manager.hears("STATUS=Serving 1 of 2 chips; 1: drained").await;
    tokio::join!(daemon.stop(), manager.hears("STOPPING=1"));
}

#[tokio::test]
async fn a_stop_is_bounded_and_everyone_is_told() {
    let daemon = Daemon::start().await;
    let (client, mut importer) = (daemon.client().await, Actor::start(&daemon).await);
    let device = client.physical_device(0);
    let (word, kernels) =
        (device.allocate_shareable(4).await.unwrap(), Kernels::load(&device).await);
    word.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
    importer.must(format!("attach {}", word.handle())).await;
    let stream = device.create_stream().await.unwrap();
    stream.launch(kernels.plain("hang").arg(&word)).await.unwrap();
    let records = client.subscribe(TraceFilter::default()).await.unwrap();
    let mut health = HealthClient::new(daemon.channel().await);
    let mut health = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    let _silent = UnixStream::connect(daemon.socket()).await.unwrap();

    let (wait, launch, mut records, ()) = tokio::join!(
        client.wait(Wait::until(&word, Comparison::Eq, 1)),
        client.launch(kernels.plain("hang").arg(&word)),
        records.collect::<Vec<_>>(),
        async {
            within(TIMEOUT, "the work", async || device.info().await.unwrap().queued_commands == 3)
                .await;
            let start = Instant::now();
            daemon.stop().await;
            assert!(start.elapsed() < PROMISED_STOP);
        }
    );
    refusal(wait, ErrorKind::Unavailable, "STOPPING");
    refusal(launch, ErrorKind::Unavailable, "STOPPING");
    refusal(stream.synchronize().await, ErrorKind::Unavailable, "STOPPING");
    refusal(records.pop().unwrap(), ErrorKind::Unavailable, "STOPPING");
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert_eq!(importer.ask("lost").await, "STOPPING");
    let notices: Vec<_> = client.notices().collect().await;
    assert!(
        matches!(&notices[..], [npud_client::Notice::Disconnected { cause }] if cause.reason() == "STOPPING"),
        "{notices:?}"
    );
}

#[tokio::test]
async fn a_driver_call_that_never_returns_does_not_hold_up_a_stop() {
    let mut daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let buffer = device.allocate(4).await.unwrap();
    daemon.inject("aclrtMemcpy:1:hang");
    stays_pending(buffer.read(0, 4)).await;
    daemon.signal(Signal::TERM);
    let status = tokio::time::timeout(PROMISED_STOP, daemon.exit()).await.unwrap();
    assert!(status.success() && daemon.log().contains("still busy"), "{status}");
}

#[tokio::test]
async fn clients_learn_of_a_restart_and_old_handles_match_nothing() {
    let mut first = Daemon::start().await;
    let buffer = first.client().await.physical_device(0).allocate(4).await.unwrap();
    first.kill().await;
    let mut second = npud();
    second.args(["serve", "--sim", "--log=off", "--socket"]).arg(first.socket());
    let _second = second.spawn().unwrap();
    within(TIMEOUT, "the restart", async || Client::connect_unix(first.socket()).await.is_ok())
        .await;
    let fresh = first.client().await;
    let _new = fresh.physical_device(0).allocate(4).await.unwrap();
    refusal(buffer.read(0, 4).await, ErrorKind::NotFound, "DAEMON_RESTARTED");
    let error = refusal(fresh.buffer(buffer.handle()).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    says(&error.to_string(), &["older than the daemon"]);
}

#[tokio::test]
async fn running_out_of_descriptors_neither_spins_nor_ends_the_daemon() {
    let (manager, daemon) = Manager::start(Setup::default().expecting_warnings()).await;
    let client = daemon.client().await;
    let buffer = client.physical_device(0).allocate(4).await.unwrap();
    let limit_to = |current| {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Pid::from_raw(daemon.pid().cast_signed()), Resource::Nofile, limit).unwrap();
    };
    limit_to(Some(8));
    let mut waiting = std::pin::pin!(Client::connect_unix(daemon.socket()));
    let start = Instant::now();
    stays_pending(&mut waiting).await;
    for _ in 0..5 {
        manager.hears("WATCHDOG=1").await;
    }
    buffer.read(0, 4).await.unwrap();
    let metrics = client.metrics().await.unwrap();
    let attempts = sample(&metrics, "npud_accept_errors_total");
    assert!((1.0..=2.0 + 10.0 * start.elapsed().as_secs_f64()).contains(&attempts), "{attempts}");

    // With room for its socket alone, the daemon cannot tell who a caller is, and must not guess.
    let is_free = |fd: &u64| !Path::new(&format!("/proc/{}/fd/{fd}", daemon.pid())).is_symlink();
    // The simulator's blocked `accept` has reserved the first.
    limit_to((0..).filter(is_free).nth(1).map(|fd| fd + 1));
    let connected = tokio::time::timeout(TIMEOUT, waiting).await.unwrap();
    assert_eq!(connected.err().map(|error| error.kind()), Some(ErrorKind::Unavailable));
    limit_to(getrlimit(Resource::Nofile).maximum);
    assert!(daemon.client().await.identity().admin);
    let warnings = daemon.log().matches("could not accept").count() as u64;
    assert!((1..=1 + start.elapsed().as_secs() / 10).contains(&warnings));
    daemon.stop().await;
}

#[test]
fn a_failed_start_leaves_no_connection_that_would_start_the_unit_again() {
    use std::os::unix::net::{UnixListener, UnixStream};

    for subcommand in ["serve", "keeper"] {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("npud.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let _callers = [(); 3].map(|()| UnixStream::connect(&socket).unwrap());
        let activate = r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null"#;
        let output = std::process::Command::new("sh")
            .args(["-c", activate, "sh", env!("CARGO_BIN_EXE_npud"), subcommand, "--config"])
            .arg(folder.path().join("absent.toml"))
            .stdin(std::os::fd::OwnedFd::from(listener.try_clone().unwrap()))
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("absent.toml"), "{output:?}");
        listener.set_nonblocking(true).unwrap();
        assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    }
}
