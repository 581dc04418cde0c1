//! Fingerprints, and `npud load --replace`.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::sync::Arc;

use futures_util::future::join_all;
use npud_checkpoint::{Checkpoint, LoadOptions, Source};
use serde_json::json;

use super::samples::*;
use crate::support::*;

/// Returns the version of `m`, and the value of its first tensor.
async fn state(daemon: &Daemon) -> (u64, u8) {
    let set = daemon.client().await.lookup_set("m", None).await.unwrap();
    (set.summary.version, set.buffers[0].read(0, 1).await.unwrap()[0])
}

fn write_model(daemon: &Daemon, value: u8) {
    put(daemon.path("d/model.safetensors"), file_of(&["a", "b"], value, json!({})));
}

#[tokio::test]
async fn a_set_is_replaced_only_when_its_source_has_changed() {
    let daemon = Daemon::start().await;
    let file = daemon.path("d/model.safetensors");
    write_model(&daemon, 1);
    put(daemon.path("d/config.json"), "{}");
    says(
        &load(&daemon, "d --replace").await,
        &["Loaded m:", &format!("Fingerprint: {} ", file.canonicalize().unwrap().display())],
    );
    symlink("d", daemon.path("link")).unwrap();
    symlink(&file, daemon.path("latest.safetensors")).unwrap();
    for path in
        ["./d/", "d/../d/model.safetensors", "link", "latest.safetensors", file.to_str().unwrap()]
    {
        says(
            &load(&daemon, &format!("{path} --replace")).await,
            &["Nothing to do", "same fingerprint"],
        );
    }
    fs::remove_file(&file).unwrap();
    write_model(&daemon, 1);
    says(&load(&daemon, "d --replace").await, &["Nothing to do", "same contents"]);
    assert_eq!(state(&daemon).await, (1, 1));

    for value in [2, 3] {
        let modified = file.metadata().unwrap().modified().unwrap();
        write_model(&daemon, value);
        File::options().write(true).open(&file).unwrap().set_modified(modified).unwrap();
        says(&load(&daemon, "d --replace").await, &["Loaded m:"]);
        assert_eq!(state(&daemon).await, (value.into(), value));
    }
    put(daemon.path("d/config.json"), r#"{"layers": 2}"#);
    load(&daemon, "d --replace").await;
    assert_eq!(state(&daemon).await, (4, 3));
    refuses(&daemon, "d", &["is taken"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_stated_fingerprint_decides_alone_and_a_marked_set_is_loaded_again() {
    let daemon = Setup::default().expecting_warnings().start().await;
    write_model(&daemon, 1);
    load(&daemon, "d --fingerprint v1").await;
    write_model(&daemon, 2);
    says(
        &load(&daemon, "d --replace --fingerprint v1").await,
        &["Nothing to do", "Fingerprint: v1\n"],
    );
    assert_eq!(state(&daemon).await, (1, 1));
    load(&daemon, "d --replace").await;
    assert_eq!(state(&daemon).await, (2, 2));

    let client = daemon.client().await;
    client.lookup_set("m", None).await.unwrap().buffers[0].write(0, vec![9]).await.unwrap();
    assert_eq!(client.verify_set("m").await.unwrap().changed_count, 1);
    load(&daemon, "d --replace").await;
    assert_eq!(state(&daemon).await, (3, 2));
    daemon.stop().await;
}

#[tokio::test]
async fn a_set_that_stays_gets_the_grants_and_stays_parked() {
    let daemon = Daemon::start().await;
    write_model(&daemon, 1);
    load(&daemon, "d").await;
    daemon.output(&["park", "m"]).await;
    says(&load(&daemon, "d --replace --grant-user 60001 --grant-group 60002").await, &["parked"]);
    says(&daemon.audited("grant").concat(), &["60001", "60002"]);
    assert!(daemon.client().await.sets(None).await.unwrap()[0].parked);
    let elsewhere = daemon.cli(&["load", "d", "--name", "m", "--device", "1", "--replace"]).await;
    says(&String::from_utf8_lossy(&elsewhere.stderr), &["m is not on device 1"]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_version_that_does_not_fit_leaves_the_old_one() {
    let quota = "[[quotas]]\nothers = true\ndevice-memory = '3 MiB'";
    let daemon = configured(Setup::default().expecting_warnings(), quota).await;
    write_model(&daemon, 1);
    load(&daemon, "d").await;
    put(daemon.path("d/model.safetensors"), super::safetensors(&super::FIRST));
    refuses(&daemon, "d --replace", &["beside the old one, which stays", "device-memory"]).await;
    assert_eq!(state(&daemon).await, (1, 1));
    daemon.stop().await;
}

#[tokio::test]
async fn of_racing_loaders_one_loads_and_the_others_wait() {
    let daemon = Daemon::start().await;
    write_model(&daemon, 1);
    let client = daemon.client().await;
    let draft = client.create_set("m", None).await.unwrap();
    refuses(&daemon, "d --replace --wait 1ms", &["draft"]).await;
    let mut loaders = Box::pin(join_all((0..4).map(|_| load(&daemon, "d --replace"))));
    stays_pending(&mut loaders).await;
    draft.discard().await.unwrap();
    let said = loaders.await.concat();
    assert_eq!([said.matches("Loaded m:").count(), said.matches("Nothing to do").count()], [1, 3]);
    assert_eq!(state(&daemon).await, (1, 1));
    daemon.stop().await;
}

#[tokio::test]
async fn a_file_that_changes_during_the_load_leaves_the_old_version() {
    let daemon = Daemon::start().await;
    write_model(&daemon, 1);
    load(&daemon, "d").await;
    write_model(&daemon, 2);
    let checkpoint = Arc::new(Checkpoint::open(&Source::new(daemon.path("d"))).unwrap());
    let (client, options) =
        (daemon.client().await, LoadOptions { replace: true, ..LoadOptions::new("m", 0) });
    let outcome =
        npud_checkpoint::load(&client, &checkpoint, &options, |_| write_model(&daemon, 3)).await;
    says(&outcome.unwrap_err().to_string(), &["changed while it was read"]);
    assert_eq!(state(&daemon).await, (1, 1));
    load(&daemon, "d --replace").await;
    assert_eq!(state(&daemon).await, (2, 3));
    daemon.stop().await;
}

#[tokio::test]
async fn a_link_that_is_switched_to_files_with_the_same_times_fails_the_load() {
    let daemon = Daemon::start().await;
    for version in [1, 2] {
        let path = daemon.path(&format!("v{version}/model.safetensors"));
        put(&path, file_of(&["a"], version, json!({})));
        std::fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    let link = daemon.path("current");
    std::os::unix::fs::symlink("v1", &link).unwrap();
    let checkpoint = Arc::new(Checkpoint::open(&Source::new(&link)).unwrap());
    std::fs::remove_file(&link).unwrap();
    std::os::unix::fs::symlink("v2", &link).unwrap();
    let (client, options) = (daemon.client().await, LoadOptions::new("m", 0));
    let outcome = npud_checkpoint::load(&client, &checkpoint, &options, drop).await;
    says(&format!("{:#}", outcome.unwrap_err()), &["changed while it was read"]);
    load(&daemon, "current").await;
    refuses(&daemon, "current", &["taken", "--replace"]).await;
    let path = link.to_str().unwrap();
    let absent =
        daemon.error_output(&["load", path, "--name", "m", "--device", "9", "--replace"]).await;
    says(&absent, &["device 9"]);
    daemon.stop().await;
}
