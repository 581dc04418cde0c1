//! The operator's listings, metrics and logs.

use std::collections::BTreeMap;

use npud_client::{Client, ErrorKind, Grant, MarkKind};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn get(daemon: &Daemon, path: &str) -> String {
    let mut socket = tokio::net::TcpStream::connect(daemon.address("metrics")).await.unwrap();
    socket
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: npud\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn ps_shows_who_really_holds_the_memory_and_kill_takes_it_back() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (mut hog, mut importer) = (Actor::start(&daemon).await, Actor::start(&daemon).await);
    hog.must(format!("allocate {}", 8 * MIB)).await;
    let buffer = client.physical_device(0).allocate_shareable(4 * MIB).await.unwrap();
    buffer.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
    importer.must(format!("attach {}", buffer.handle())).await;
    buffer.free().await.unwrap();
    hog.must("create-set weights").await;

    let rows = listing(&daemon, &["ps", "--device", "0"]).await;
    let brief = |row: &Value| json!([row["kind"], row["pid"], row["held_bytes"]]);
    assert_eq!(
        rows.as_array().unwrap().iter().map(brief).collect::<Vec<_>>(),
        [
            json!(["lease", hog.bare_tgid, 8 * MIB]),
            json!(["lease", importer.bare_tgid, 4 * MIB]),
            json!(["set", null, 420_864]),
        ]
    );
    let lease = hog.lease.to_string();
    says(
        &daemon.output(&["ps"]).await,
        &[&lease, "8.0 MiB", "actor_process::act", "default/weights"],
    );
    says(&daemon.output(&["top", "-n1"]).await, &[&lease, "8.0 MiB", "CMD/S"]);

    daemon.output(&["kill", &lease]).await;
    assert_eq!(hog.ask("allocate 1").await, "UNKNOWN_LEASE");
    let device = client.physical_device(0);
    within(TIMEOUT, "its return", async || allocated(&device).await == 4 * MIB + 420_864).await;
    says(&daemon.error_output(&["kill", &lease]).await, &["has ended"]);
    says(&daemon.audited("admin")[0], &["act=kill", &lease]);
    importer.kill().await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_tenant_sees_and_kills_only_its_own_leases() {
    let server =
        TlsServer::start("[[rights]]\ncertificates = 'ops'\nallow = 'admin'\ndevices = 1").await;
    let (alice, bob) = (server.client("alice").await, server.client("bob").await);
    let _held =
        [alice.physical_device(0).allocate(1).await, bob.physical_device(1).allocate(1).await];
    let users = async |client: &Client| -> Vec<_> {
        client.holders().await.unwrap().into_iter().map(|holder| holder.user).collect()
    };
    assert_eq!(users(&alice).await, ["cert:alice"]);
    says(&server.daemon.output(&["ps"]).await, &["cert:bob", "remote, from 127.0.0.1"]);
    refusal(alice.end_lease(bob.identity().lease).await, ErrorKind::NotFound, "UNKNOWN_LEASE");

    let ops = server.client("ops").await;
    assert_eq!(users(&ops).await, ["cert:bob"]);
    ops.physical_device(1).undrain().await.unwrap();
    refusal(ops.physical_device(0).drain(None).await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    server.daemon.stop().await;
}

#[tokio::test]
async fn metrics_count_memory_queues_latency_errors_and_drops() {
    let daemon = Setup::default().args(&["--metrics", "127.0.0.1:0"]).start().await;
    let client = daemon.client().await;
    let device = client.physical_device(1);
    let (buffer, stream) =
        (device.allocate(MIB).await.unwrap(), device.create_stream().await.unwrap());
    buffer.fill(0, MIB, 1).await.unwrap();
    device.allocate(0).await.err().unwrap();
    let kernels = Kernels::load(&device).await;
    for name in ["hang", "nop", "nop"] {
        stream.launch(kernels.plain(name)).await.unwrap();
    }
    within(TIMEOUT, "the queue", async || device.info().await.unwrap().queued_commands == 3).await;

    let (page, uid) = (get(&daemon, "/metrics").await, client.identity().uid.unwrap());
    for (series, value) in [
        (&*format!("npud_held_bytes{{device=\"1\",kind=\"lease\",user=\"{uid}\"}}"), MIB as f64),
        ("npud_queued_commands{device=\"1\"}", 3.0),
        ("npud_device_state{device=\"0\",state=\"closed\"}", 1.0),
        ("npud_call_duration_seconds_count{method=\"allocate\"}", 2.0),
        ("npud_command_duration_seconds_count{device=\"1\"}", 1.0),
        ("npud_call_errors_total{method=\"allocate\",reason=\"INVALID_FIELD\"}", 1.0),
    ] {
        assert_eq!(sample(&page, series), value, "{series}");
    }
    stream.cancel().await;
    let page = daemon.output(&["metrics"]).await;
    assert_eq!(sample(&page, "npud_commands_dropped_total{device=\"1\"}"), 3.0);
    assert_eq!(sample(&page, "npud_queued_commands{device=\"1\"}"), 0.0);
    let manual = include_str!("../../../docs/operations.md");
    for line in page.lines().filter_map(|line| line.strip_prefix("# TYPE npud_")) {
        says(manual, &[&format!("`{}`", line.split(' ').next().unwrap())]);
    }
    says(&get(&daemon, "/healthz").await, &["200 OK", "Serving 2 of 2 chips"]);
    says(&get(&daemon, "/").await, &["404"]);
    daemon.stop().await;
}

#[tokio::test]
async fn users_names_stay_text_wherever_they_are_written() {
    const ACTIVE: [char; 6] = ['\x1b', '\r', '\x07', '\u{9b}', '\u{202e}', '\u{2028}'];
    const WILD: &str = "a\x1b[2J\r\x07\u{9b}\nFORGED\u{202e}";
    // A name may hold no control character, which leaves these.
    const NAME: &str = "b\" event=admin \\ \u{202e}\u{2028}FORGED";
    for format in ["text", "json"] {
        let server = TlsServer::start(&format!("log-format = '{format}'")).await;
        let daemon = &server.daemon;
        let mut tracer = npud();
        tracer.args(["trace", "-o", "trace.json", "--socket", "npud.sock"]);
        let mut tracer = tracer.current_dir(daemon.path("")).spawn().unwrap();
        within(TIMEOUT, "the tracer", async || daemon.log().contains("trace all users")).await;

        server.authority.issue("wild", NAME, 2100);
        let tls = server.authority.tls("wild", &server.authority);
        let client = Client::connect_tls(daemon.address("listen"), &tls).await.unwrap();
        let device = client.physical_device(0);
        let (buffer, stream) = (device.allocate_shareable(1).await, device.create_stream().await);
        let (stream, mut draft) = (stream.unwrap(), client.create_set(NAME, None).await.unwrap());
        draft.add_buffer(&buffer.unwrap()).await.unwrap();
        draft.commit(BTreeMap::from([(WILD.into(), WILD.into())]), vec![]).await.unwrap();
        stream.mark(MarkKind::Instant, WILD, 0).await.unwrap();
        stream.synchronize().await.unwrap();
        let mut named = npud();
        named.arg0(WILD).args(["top", "--socket"]).arg(daemon.socket());
        let _named = named.stdout(std::process::Stdio::null()).spawn().unwrap();
        within(TIMEOUT, "its row", async || daemon.output(&["ps"]).await.contains("a\\u{1b}"))
            .await;

        let owner = format!("cert:{NAME}");
        let mut written = vec![daemon.output(&["metrics"]).await];
        for args in [&["ps"][..], &["top", "-n1"], &["ls"], &["inspect", NAME, "--owner", &owner]] {
            written.push(daemon.output(args).await);
            written.push(daemon.output(&[args, &["--json"]].concat()).await);
        }
        let pid = rustix::process::Pid::from_raw(tracer.id().unwrap().cast_signed()).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
        assert!(tracer.wait().await.unwrap().success());
        written.extend([daemon.log(), std::fs::read_to_string(daemon.path("trace.json")).unwrap()]);
        for text in written {
            assert!(text.contains("FORGED") && !text.contains(ACTIVE), "{text:?}");
            assert!(!text.contains("\nFORGED"), "{text}");
        }
        if format == "json" {
            let log = daemon.log();
            let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            assert_eq!(lines.filter(|line| line["user"] == *owner).count(), 1);
        }
        server.daemon.stop().await;
    }
}

#[tokio::test]
async fn doctor_asks_the_daemon_or_else_checks_here_and_says_how_to_mend() {
    on_both_back_ends(async |daemon| {
        let report = listing(daemon, &["doctor"]).await;
        assert_eq!(report["checked"], "the daemon");
        for check in ["libraries", "symbols", "chips", "pid namespace"] {
            let mut findings = report["findings"].as_array().unwrap().iter();
            assert_eq!(findings.find(|it| it["check"] == check).unwrap()["verdict"], "ok");
        }
    })
    .await;
    let args = ["doctor", "--json", "--socket", "/nowhere/npud.sock", "--cann-dir", "/nowhere"];
    let output = npud().args(args).output().await.unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(!output.status.success() && report["checked"] == "this process");
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.iter().all(|it| (it["verdict"] == "ok") == it["remedy"].is_null()));
    says(&report.to_string(), &["/nowhere/lib64", "--cann-dir", "device files", "memlock"]);
}

#[tokio::test]
async fn every_command_has_help_a_man_page_and_completions() {
    let folder = tempfile::tempdir().unwrap();
    let run = async |args: &[&str]| {
        let output =
            npud().args(args).env("COLUMNS", "1000").current_dir(&folder).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    run(&["man", "-o", "."]).await;
    let (help, completions) = (run(&["--help"]).await, run(&["completions", "fish"]).await);
    let commands = help.split("\n\n").find_map(|it| it.strip_prefix("Commands:\n")).unwrap();
    for command in commands.lines().filter_map(|line| line.split_whitespace().next()) {
        assert!(command == "help" || folder.path().join(format!("npud-{command}.1")).exists());
        says(&completions, &[&format!("-a \"{command}\"")]);
        // An option that is declared behind these would get their heading.
        if let Some((_, shared)) = run(&["help", command]).await.split_once("Finding the daemon:") {
            assert_eq!(shared.matches("\n      --").count(), 7, "{command}: {shared}");
        }
    }
}
