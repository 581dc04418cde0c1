//! A refusal says what to do next.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn whoami_answers_a_caller_who_gets_no_lease() {
    let server = TlsServer::start(
        "rights = [{certificates = 'alice', allow = []}]\n\
         quotas = [{certificates = 'bob', leases = 0}, {certificates = 'carol', connections = 0}]",
    )
    .await;
    let daemon = &server.daemon;
    for (user, phrase, chips) in [
        ("alice", "no rights on any chip. Ask the operator", 0),
        ("bob", "`leases` quota of 0", 2),
        ("carol", "`connections` quota of 0", 2),
    ] {
        server.tls(user);
        let file =
            |flag, name: &str| format!("--tls-{flag}={}", server.authority.path(name).display());
        let words = [
            "whoami".to_owned(),
            format!("--address={}", daemon.address("listen")),
            file("ca", "ca.pem"),
            file("cert", &format!("{user}.pem")),
            file("key", &format!("{user}.key")),
        ];
        let words = words.each_ref().map(String::as_str);
        says(&daemon.output(&words).await, &[&format!("user cert:{user}."), phrase, "2100-01-01"]);
        let report = listing(daemon, &words).await;
        assert_eq!(report["devices"].as_array().unwrap().len(), chips);
        assert_eq!(
            (&report["user"], report["refusal"].is_string()),
            (&json!(format!("cert:{user}")), true)
        );
    }
    let refused =
        npud_client::Client::connect_tls(daemon.address("listen"), &server.tls("alice")).await;
    let refused = refused.err().unwrap();
    says(&refused.to_string(), &["user cert:alice has no rights on any chip. Ask the operator"]);
    let caller = refused.caller().cloned().unwrap();
    assert!(caller.daemon_version.is_empty() && caller.simulator_dir.is_empty());
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_command_on_a_set_of_another_owner_or_namespace_names_the_flags() {
    let server = TlsServer::start("").await;
    let daemon = &server.daemon;
    commit_set(&server.client("alice").await, "model", 1).await;
    for command in ["evict", "inspect", "verify", "park", "restore"] {
        says(&daemon.error_output(&[command, "model"]).await, &["give `--owner cert:alice`"]);
    }
    let elsewhere = daemon.error_output(&["evict", "model", "--namespace=other"]).await;
    says(&elsewhere, &["`--owner cert:alice --namespace default`"]);
    says(&daemon.error_output(&["evict", "absent"]).await, &["`npud ls`"]);
    daemon.output(&["evict", "model", "--owner", "cert:alice"]).await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn kill_says_that_it_takes_a_lease_and_names_the_leases_of_a_pid() {
    let daemon = Daemon::start().await;
    let mut actor = Actor::start(&daemon).await;
    let refusal = daemon.error_output(&["kill", &actor.bare_tgid.to_string()]).await;
    says(&refusal, &["takes a lease", "not a pid", &format!("`npud kill {}`", actor.lease)]);
    actor.must("allocate 1").await;
    says(&daemon.error_output(&["kill", "1"]).await, &["takes a lease", "no lease of a process 1"]);
    says(&daemon.error_output(&["kill", "model"]).await, &["takes a lease", "npud evict"]);
    let absent = daemon.error_output(&["ps", "--socket", "absent.sock"]).await;
    says(&absent, &["Start the daemon", "NPUD_SOCKET"]);
    daemon.stop().await;
}
