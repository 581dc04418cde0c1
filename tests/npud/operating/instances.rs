//! Which chips a daemon serves, and how it fails at its start.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;

use tokio::process::Command;

use crate::support::*;

const VISIBLE: &str = "ASCEND_RT_VISIBLE_DEVICES";

/// Runs a command that must fail, and returns its exit status and its stderr. `as_service` gives it
/// the variables of a service whose stderr is the journal.
async fn failure(command: &mut Command, as_service: bool) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    let log = File::create(folder.path().join("log")).unwrap();
    if as_service {
        let stream = log.metadata().unwrap();
        command.env("JOURNAL_STREAM", format!("{}:{}", stream.dev(), stream.ino()));
        command.env("NOTIFY_SOCKET", folder.path().join("notify"));
    }
    let status = command.current_dir(&folder).stderr(log).status();
    let status = tokio::time::timeout(TIMEOUT, status).await.expect("it did not fail").unwrap();
    (status.code().unwrap(), std::fs::read_to_string(folder.path().join("log")).unwrap())
}

fn serve(words: &str) -> Command {
    let mut command = npud();
    command.args(["serve", "--socket", "other.sock", "--sim"]).args(words.split_whitespace());
    command
}

async fn served(daemon: &Daemon) -> Vec<u32> {
    daemon.client().await.devices().await.unwrap().iter().map(|it| it.id).collect()
}

#[tokio::test]
async fn the_file_the_flag_or_a_variable_names_the_chips() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "devices = [6, 4, 5]").unwrap();
    let setup = || Setup::default().args(&["--sim-devices=8", "--require-devices"]);
    for setup in [
        setup().env("NPUD_CONFIG", file.path().display()),
        setup().env("NPUD_CONFIG", file.path().display()).args(&["--devices=4,5,6"]),
        setup().env("NPUD_DEVICES", "4, 5, 6").env(VISIBLE, "2,4,5,6,7"),
        setup().env(VISIBLE, "4,5,6"),
    ] {
        let daemon = setup.with_keepers().start().await;
        assert_eq!(served(&daemon).await, [4, 5, 6]);
        let client = daemon.client().await;
        drop(client.physical_device(5).allocate_shareable(MIB).await.unwrap());
        assert!(client.physical_device(7).allocate(1).await.is_err());
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_bad_list_of_chips_is_refused_at_the_start_and_by_the_check() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (line, visible, cause) in [
        ("devices = []", None, "line 1: `devices` is empty"),
        ("devices = [4, 5, 4]", None, "chip 4 twice"),
        ("devices = [4, 9]", None, "chip 9, but CANN sees only the physical ids 0,1,2,3,4,5,6,7"),
        ("devices = '0-3'", None, "[4, 5, 6]"),
        ("devices = [4]", Some("0,1"), "ids 0,1, because ASCEND_RT_VISIBLE_DEVICES"),
        ("require-devices = true", None, "no chips are named"),
        ("", Some("4, 5, 6"), "stops reading at \" 5\""),
        ("", Some("4,,6"), "stops reading at \"\""),
        ("", Some("4,9"), "sees no chip 9"),
        ("", Some("9"), "sees no chip 9"),
        ("", Some("4,4"), "chip 4 twice"),
        ("", Some(""), "must name a chip"),
    ] {
        std::fs::write(&file, line).unwrap();
        let runs = [("", true, 78), ("--check", false, 1), ("--check", true, 1)];
        for (words, as_service, expected) in runs {
            let mut command = serve(words);
            command.env("NPUD_SIM_DEVICES", "8").env("NPUD_CONFIG", file.path());
            let (status, log) =
                failure(command.envs(visible.map(|ids| (VISIBLE, ids))), as_service).await;
            says(&log, &[cause]);
            assert_eq!(status, expected, "{log}");
        }
    }
}

#[tokio::test]
async fn a_chip_that_another_instance_serves_is_refused() {
    let locks = tempfile::tempdir().unwrap();
    let setup = || Setup::default().env("NPUD_LOCK_DIR", locks.path().display());
    let mut first = setup().args(&["--devices=0"]).with_keepers().start().await;
    commit_set(&first.client().await, "model", 1).await;
    let beside = |words| {
        let mut command = serve(words);
        command.env("NPUD_LOCK_DIR", locks.path()).env("NPUD_SIM_DIR", first.path("sim"));
        command
    };
    let (status, log) = failure(&mut beside(""), true).await;
    let (pid, socket) = (format!("process {}", first.pid()), first.socket());
    says(&log, &["chip 0 is served by another instance", &pid, socket.to_str().unwrap()]);
    assert_eq!(status, 78);

    let mut second = beside("--devices=1 --log=off").current_dir(&locks).spawn().unwrap();
    let connect = async || npud_client::Client::connect_unix(locks.path().join("other.sock")).await;
    within(TIMEOUT, "the instance of the other chip", async || connect().await.is_ok()).await;
    second.kill().await.unwrap();
    // Another simulated host has other chips.
    setup().start().await.stop().await;
    // The keeper lives on, and must not hold the daemon's lock.
    first.restart(rustix::process::Signal::KILL).await;
    assert_eq!(served(&first).await, [0]);
    first.stop().await;
}

#[tokio::test]
async fn a_chip_stays_reserved_while_its_instance_restarts() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    // As systemd does, the test holds each socket, and passes it to each daemon of its instance.
    let (blue, green) = (UnixListener::bind(path("blue")), UnixListener::bind(path("green")));
    let sockets = RefCell::new(HashMap::from([("blue", blue.unwrap()), ("green", green.unwrap())]));
    let instance = |name, devices| {
        let mut command = Command::new("sh");
        command.args(["-c", r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null"#]);
        command.stdin(OwnedFd::from(sockets.borrow()[name].try_clone().unwrap()));
        command.args(["sh", env!("CARGO_BIN_EXE_npud"), "serve", "--sim", "--log=off"]);
        command.args(["--sim-devices=3", "--devices", devices, "--socket"]).arg(path(name));
        command.env("NPUD_LOCK_DIR", path("locks")).env("NPUD_SIM_DIR", path("sim"));
        command.kill_on_drop(true);
        command
    };
    let serve_and_die = async |name, devices| {
        let mut daemon = instance(name, devices).spawn().unwrap();
        let is_serving = async || npud_client::Client::connect_unix(path(name)).await.is_ok();
        within(TIMEOUT, name, is_serving).await;
        daemon.kill().await.unwrap();
    };
    serve_and_die("blue", "1,2").await;
    // A start that fails late neither reserves chip 0 nor frees chip 1.
    let mut unusable = instance("blue", "0,2");
    failure(unusable.arg("--keeper-dir=/dev/null/keepers"), true).await;
    serve_and_die("green", "0").await;
    // Nor does a start that is refused a chip.
    says(&failure(&mut instance("blue", "0,2"), true).await.1, &["chip 0 is reserved"]);

    let (status, log) = failure(&mut instance("green", "0,1"), true).await;
    says(&log, &["chip 1 is reserved", path("blue").to_str().unwrap(), "socket unit"]);
    assert_eq!(status, 78);
    // The refused instance has made no connection, which would start the other daemon.
    sockets.borrow()["blue"].set_nonblocking(true).unwrap();
    assert_eq!(sockets.borrow()["blue"].accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    // A chip is free once its instance has started without it, or has lost its socket.
    serve_and_die("blue", "2").await;
    serve_and_die("green", "0,1").await;
    sockets.borrow_mut().remove("green");
    serve_and_die("blue", "0,1,2").await;
}

#[tokio::test]
async fn the_simulated_hosts_folder_is_opened_to_others_but_not_through_a_link() {
    for (is_link, mode) in [(false, 0o755), (true, 0o700)] {
        let folder = tempfile::tempdir().unwrap();
        let host = folder.path().join("other.sock.sim");
        let real = if is_link { folder.path().join("private") } else { host.clone() };
        std::fs::create_dir(&real).unwrap();
        std::fs::set_permissions(&real, Permissions::from_mode(0o700)).unwrap();
        if is_link {
            std::os::unix::fs::symlink(&real, &host).unwrap();
        }
        let mut daemon = serve("--log=off").current_dir(&folder).spawn().unwrap();
        let socket = folder.path().join("other.sock");
        let is_serving = async || npud_client::Client::connect_unix(&socket).await.is_ok();
        within(TIMEOUT, "the daemon", is_serving).await;
        daemon.kill().await.unwrap();
        assert_eq!(real.metadata().unwrap().mode() & 0o777, mode);
    }
}

#[tokio::test]
async fn a_supervisor_listens_only_for_the_named_chips() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = npud();
    command.args(["keeper", "--sim", "--keeper-dir"]).arg(folder.path()).env("NPUD_LOG", "off");
    let _supervisor = command.env("NPUD_DEVICES", "1").spawn().unwrap();
    within(TIMEOUT, "its socket", async || folder.path().join("npu1.sock").exists()).await;
    assert!(!folder.path().join("npu0.sock").exists());
}

#[tokio::test]
async fn the_doctor_checks_the_named_chips() {
    let daemon = Setup::default().through_loader().start().await;
    for (devices, finding) in [("1", "chips to serve: 1"), ("5", "names chip 5"), ("1,1", "twice")]
    {
        let mut doctor = npud();
        doctor.args(["doctor", "--local", "--cann-dir"]).arg(daemon.path("cann"));
        let output = doctor.env("NPUD_DEVICES", devices).output().await.unwrap();
        says(&String::from_utf8_lossy(&output.stdout), &[finding]);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_failed_start_is_an_error_in_the_journal_and_only_a_service_exits_with_78() {
    for (words, variable, elsewhere, as_service) in [
        ("serve --config absent.toml", None, 1, 78),
        ("serve --no-such-flag", None, 2, 78),
        ("serve --sim", Some(("NPUD_LAUNCH_TIMEOUT", "soon")), 1, 78),
        ("serve --sim --socket s", Some(("NPUD_SIM_SOC", "Z80")), 1, 78),
        ("keeper --config absent.toml", None, 1, 78),
        ("keeper --device x", None, 2, 78),
        // The toolkit's disk may be mounted later, so systemd must try again.
        ("serve --cann-dir absent", None, 1, 1),
        ("keeper --cann-dir absent --keeper-dir k --device 0", None, 1, 1),
    ] {
        let run = async |as_service| {
            failure(npud().args(words.split(' ')).envs(variable), as_service).await
        };
        let ((status, log), (service_status, journal)) = (run(false).await, run(true).await);
        assert_eq!((status, service_status), (elsewhere, as_service), "{words}");
        assert!(!log.is_empty() && !log.contains("<3>"), "{log}");
        assert!(
            !journal.is_empty() && journal.lines().all(|it| it.starts_with("<3>")),
            "{journal}"
        );
    }
}
