//! `npud reload`, and what the doctor and the metrics say about the configuration.

use npud_client::ErrorKind;
use tempfile::NamedTempFile;

use crate::support::*;

async fn start(text: &str) -> (Daemon, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let setup = Setup::default().expecting_warnings().env("NPUD_CONFIG", file.path().display());
    (setup.start().await, file)
}

#[tokio::test]
async fn a_reload_reports_its_outcome_and_the_doctor_remembers_it() {
    let (daemon, file) = start("").await;
    let client = daemon.client().await;
    says(&daemon.output(&["doctor"]).await, &["no setting of"]);

    let rules = "[[quotas]]\nothers = true\nstreams = 3\n[[rights]]\nothers = true\nallow = []";
    std::fs::write(&file, format!("launch-timeout = '5s'\ndevices = [1]\n{rules}")).unwrap();
    let waiting = "wait for a restart: devices, launch-timeout";
    says(&daemon.output(&["doctor"]).await, &[waiting]);
    says(&daemon.output(&["reload"]).await, &["Reloaded", waiting]);

    std::fs::write(&file, "\nlaunch-timeout = 'soon'").unwrap();
    says(&daemon.error_output(&["reload"]).await, &["keeps its old", "line 2", "\"soon\""]);
    refusal(client.reload().await, ErrorKind::FailedPrecondition, "BAD_CONFIGURATION");
    says(&daemon.error_output(&["doctor"]).await, &["was refused", "line 2", waiting]);
    let metrics = client.metrics().await.unwrap();
    let gauges = ["npud_reload_refused", "npud_settings_needing_restart"];
    assert_eq!(gauges.map(|name| sample(&metrics, name)), [1.0, 2.0]);
    let quotas = client.who_am_i().await.unwrap().quotas;
    assert_eq!(quotas.iter().find(|it| it.resource == "streams").unwrap().limit, Some(3));

    std::fs::write(&file, "").unwrap();
    assert_eq!(daemon.output(&["reload"]).await, "Reloaded the configuration.\n");
    says(&daemon.output(&["doctor"]).await, &["no setting of"]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_deleted_account_is_a_warning_wherever_the_file_names_it() {
    let text = "[[rights]]\nusers = ['gone-1']\ngroups = ['gone-2']\nallow = ['admin']\n\
                [[quotas]]\nusers = ['gone-3']\nsets = 1\n\
                [[preload]]\npath = 'a'\nname = 'a'\ndevice = 0\nowner = 'gone-4'\n\
                grant-users = ['gone-5']\ngrant-groups = ['gone-6']";
    let names = ["\"gone-1", "\"gone-2", "\"gone-3", "\"gone-4", "\"gone-5", "\"gone-6"];
    let (daemon, file) = start(text).await;
    assert_serves(&daemon.client().await.physical_device(0)).await;
    says(&daemon.log(), &names);
    says(&daemon.output(&["reload"]).await, &names);
    // The doctor would fail if the daemon had tried the table, whose path does not exist.
    says(&daemon.output(&["doctor"]).await, &names);
    let check = ["serve", "--check", "--config", file.path().to_str().unwrap()];
    says(&daemon.error_output(&check).await, &names);
    daemon.stop().await;
}

#[tokio::test]
async fn a_reload_refuses_chips_that_the_next_start_would_refuse() {
    let (daemon, file) = start("devices = [0]").await;
    std::fs::write(&file, "devices = [9]").unwrap();
    says(&daemon.error_output(&["reload"]).await, &["names chip 9"]);
    std::fs::write(
        &file,
        "sim = true\ndevices = [0]\nrights = [{others = true, allow = 'use', devices = [1]}]",
    )
    .unwrap();
    let check = ["serve", "--check", "--config", file.path().to_str().unwrap()];
    says(&daemon.output(&check).await, &["only on the devices [1], which `devices` leaves out"]);
    daemon.stop().await;
}

#[tokio::test]
async fn the_check_finds_a_revocation_list_of_an_earlier_ca_with_the_same_name() {
    let (authority, earlier) = (Authority::new(), Authority::new());
    for (list, is_flawed) in [(authority.path("crl.pem"), false), (earlier.path("crl.pem"), true)] {
        let words = "serve --check --listen 127.0.0.1:0 --server-cert server.pem \
                     --server-key server.key --client-ca ca.pem --client-crl";
        let mut command = npud();
        let output = command
            .args(words.split_whitespace())
            .arg(list)
            .current_dir(authority.path(""))
            .output()
            .await;
        let said = String::from_utf8(output.unwrap().stdout).unwrap();
        assert_eq!(said.contains("did not sign"), is_flawed, "{said}");
    }
}
