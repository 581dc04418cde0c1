//! Busy time, quotas, memory outside npud, certificates, and the files that show them in Grafana.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use npud_client::Client;
use serde_json::{Value, json};

use crate::support::*;

const DASHBOARD: &str = include_str!("../../../deploy/monitoring/npud-dashboard.json");
const ALERTS: &str = include_str!("../../../deploy/monitoring/npud-alerts.yml");

#[tokio::test]
async fn busy_time_counts_for_the_chip_and_the_user_while_work_is_on_the_device() {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let (daemon, alice) = (&server.daemon, server.client("alice").await);
    let (admin, device) = (daemon.client().await, alice.physical_device(1));
    let busy = async || {
        let page = admin.metrics().await.unwrap();
        [
            "npud_device_busy_seconds_total{device=\"0\"}",
            "npud_device_busy_seconds_total{device=\"1\"}",
            "npud_user_busy_seconds_total{device=\"1\",user=\"cert:alice\"}",
        ]
        .map(|series| sample(&page, series))
    };
    let start = Instant::now();
    let kernels = Kernels::load(&device).await;
    let sleep = || alice.launch(kernels.sleep_ms(300));
    tokio::try_join!(sleep(), sleep(), sleep()).unwrap();
    let [other_chip, chip, user] = busy().await;
    assert!((0.29..start.elapsed().as_secs_f64()).contains(&chip), "{chip}");
    assert_eq!((other_chip, user), (0.0, chip));
    tokio::time::sleep(millis(50)).await;
    assert_eq!(busy().await, [0.0, chip, user]);

    let stream = device.create_stream().await.unwrap();
    stream.launch(kernels.plain("hang")).await.unwrap();
    within(TIMEOUT, "the running kernel's time", async || busy().await[2] > user).await;
    let top = daemon.output(&["top", "-n2", "--interval=1s"]).await;
    let share = |start: &str| -> u32 {
        let row = top.lines().rfind(|line| line.starts_with(start)).unwrap();
        row.split(' ').find_map(|cell| cell.strip_suffix('%')).unwrap().parse().unwrap()
    };
    assert!(share("0 ") == 0 && share("1 ") > 50 && share("cert:alice") > 50, "{top}");

    // The time stops with the aborted work, and outlasts the user's last lease.
    stream.cancel().await;
    let stopped = busy().await;
    alice.release_remote().await.unwrap();
    tokio::time::sleep(millis(50)).await;
    assert_eq!(busy().await, stopped);
    server.daemon.stop().await;
}

#[tokio::test]
async fn quotas_stand_beside_their_use_and_a_tenant_sees_only_its_own() {
    let server =
        TlsServer::start("[[quotas]]\ncertificates = 'alice'\ndevice-memory = '1 GiB'").await;
    let (daemon, alice) = (&server.daemon, server.client("alice").await);
    commit_set(&alice, "model", 4 * MIB).await;
    let users = server.client("bob").await.users().await.unwrap();
    assert_eq!(users.iter().map(|it| &*it.user).collect::<Vec<_>>(), ["cert:bob"]);

    // The set counts even when its owner has left.
    drop(alice);
    let of_alice = async |resource: &str| {
        let users = listing(daemon, &["quotas"]).await;
        let alice = users.as_array().unwrap().iter().find(|it| it["user"] == "cert:alice").unwrap();
        let mut quotas = alice["quotas"].as_array().unwrap().iter();
        quotas
            .find(|it| it["resource"] == resource)
            .map(|it| json!([it["used"], it["limit"]]))
            .unwrap()
    };
    within(TIMEOUT, "her leaving", async || of_alice("leases").await[0] == 0).await;
    assert_eq!(of_alice("device-memory").await, json!([4 * MIB, 1 << 30]));
    says(&daemon.output(&["quotas"]).await, &["cert:alice  device-memory  4.0 MiB  1.0 GiB"]);
    says(&daemon.output(&["top", "-n1"]).await, &["4.0 MiB of 1.0 GiB"]);
    let page = daemon.output(&["metrics"]).await;
    let series =
        |name| sample(&page, &format!("{name}{{resource=\"device-memory\",user=\"cert:alice\"}}"));
    assert_eq!(
        ["npud_quota_used", "npud_quota_limit"].map(series),
        [4 * MIB, 1 << 30].map(|it| it as f64)
    );
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_drain_does_not_call_a_chip_free_while_another_process_holds_memory_there() {
    let daemon = Daemon::start().await;
    let mut other = npud();
    other.args(["serve", "--sim", "--log=off", "--socket"]).arg(daemon.path("other.sock"));
    let mut other = other.env("NPUD_SIM_DIR", daemon.path("sim")).spawn().unwrap();
    let connect = async || Client::connect_unix(daemon.path("other.sock")).await;
    within(TIMEOUT, "the other process", async || connect().await.is_ok()).await;
    let (client, outsider) = (daemon.client().await, connect().await.unwrap());

    // A daemon that has opened no chip must not take what it finds for the driver's own.
    let found = outsider.physical_device(1).allocate(300 * MIB).await.unwrap();
    says(&daemon.error_output(&["drain", "1", "--wait=1s"]).await, &["outside npud", "at most 32"]);
    found.free().await.unwrap();

    // The daemon has seen chip 0 empty, and has never used chip 1.
    let own = client.physical_device(0).allocate(8 * MIB).await.unwrap();
    let _small = outsider.physical_device(0).allocate(64 * MIB).await.unwrap();
    let _large = outsider.physical_device(1).allocate(1024 * MIB).await.unwrap();
    // Each allocation may take one more page.
    let is_outside = |bytes: u64| (64 * MIB..=68 * MIB).contains(&bytes);
    let listed =
        async || listing(&daemon, &["devices"]).await[0]["outside_bytes"].as_u64().unwrap();
    within(TIMEOUT, "the figure", async || is_outside(listed().await)).await;
    let metrics = client.metrics().await.unwrap();
    assert_eq!(sample(&metrics, "npud_device_outside_bytes{device=\"0\"}"), listed().await as f64);
    own.free().await.unwrap();
    for (chip, size) in [("0", " MiB of its memory"), ("1", "1.0 GiB of its memory")] {
        let refusal = daemon.error_output(&["drain", chip, "--wait=1s"]).await;
        says(&refusal, &[size, "outside npud", "npu-smi", "--allow-outside"]);
    }
    let allowed = daemon.output(&["drain", "1", "--wait=1s", "--allow-outside=2GiB"]).await;
    says(&allowed, &["closed. 1.0 GiB of its memory is in use outside npud"]);
    // A released client asks only about npud's own use.
    client.physical_device(1).drain(Some(TIMEOUT)).await.unwrap();

    let (freed, _) = tokio::join!(daemon.output(&["drain", "1", "--wait=20s"]), async {
        tokio::time::sleep(millis(300)).await;
        other.kill().await
    });
    assert_eq!(freed, "Device 1 is drained, and closed.\n");
    assert_eq!(daemon.live("context"), 0);
    daemon.inject("aclrtSetDevice:1:fail=507033");
    says(&daemon.output(&["drain", "1", "--wait=1s"]).await, &["is not known"]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_drain_ends_although_its_chip_hangs_while_it_opens() {
    let daemon = Setup::default().expecting_warnings().start().await;
    daemon.inject("aclrtSetDevice:1+:hang");
    says(&daemon.output(&["drain", "0", "--wait=1s"]).await, &["is not known"]);
    daemon.discard().await;
}

#[tokio::test]
async fn a_certificates_expiry_is_in_the_metrics_the_doctor_and_the_log() {
    let server =
        TlsServer::start_with(Setup::default().expecting_warnings(), Authority::new(), "").await;
    let daemon = &server.daemon;
    let expiry = async |name: &str| {
        let series = format!("npud_certificate_expiry_time_seconds{{certificate=\"{name}\"}}");
        sample(&daemon.output(&["metrics"]).await, &series)
    };
    let _alice = server.client("alice").await;
    for name in ["server-cert", "client-crl", "cert:alice"] {
        assert_eq!(expiry(name).await, 4_102_444_800.0, "{name}");
    }
    let verdicts = async || -> Vec<Value> {
        let report: Value =
            serde_json::from_slice(&daemon.cli(&["doctor", "--json"]).await.stdout).unwrap();
        let findings = report["findings"].as_array().unwrap().iter();
        findings
            .filter(|it| it["check"] == "certificates")
            .map(|it| it["verdict"].clone())
            .collect()
    };
    assert_eq!(verdicts().await, ["ok"; 3]);
    assert!(!daemon.log().contains("WARN"));

    server.authority.issue_briefly("server", Duration::from_secs(3 * 24 * 3600));
    assert!(server.reload("").await);
    within(TIMEOUT, "the warning", async || daemon.log().contains("`server-cert` expires at"))
        .await;
    let brief = server.authority.tls("server", &server.authority);
    let _brief = Client::connect_tls(daemon.address("listen"), &brief).await.unwrap();
    assert_eq!(verdicts().await, ["warn", "ok", "ok", "warn"]);
    assert_eq!(expiry("server-cert").await, expiry("cert:server").await);

    server.authority.issue("server", "server", 2020);
    assert!(server.reload("").await);
    assert_eq!(verdicts().await[0], "fail");
    server.daemon.stop().await;
}

#[tokio::test]
async fn each_metric_that_the_dashboard_or_an_alert_names_exists() {
    let server = TlsServer::start("[[quotas]]\nothers = true\nsets = 8").await;
    let client = server.daemon.client().await;
    let device = client.physical_device(0);
    commit_set(&client, "model", 1).await;
    let kernels = Kernels::load(&device).await;
    client.launch(kernels.sleep_ms(5)).await.unwrap();
    client.launch(kernels.plain("fault")).await.unwrap_err();

    let page = client.metrics().await.unwrap();
    let served: BTreeSet<_> =
        page.lines().filter_map(|line| line.split([' ', '{']).next()).collect();
    serde_json::from_str::<Value>(DASHBOARD).unwrap();
    for file in [DASHBOARD, ALERTS] {
        let words = file.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let named: BTreeSet<_> = words.filter(|word| word.starts_with("npud_")).collect();
        assert!(named.len() > 10, "{named:?}");
        assert_eq!(named.difference(&served).collect::<Vec<_>>(), [&""; 0]);
    }
    server.daemon.stop().await;
}
