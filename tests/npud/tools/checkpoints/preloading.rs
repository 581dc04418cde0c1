//! The configuration's `[[preload]]` tables.

use npud_client::{Finding, Verdict};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use super::samples::*;
use crate::support::*;

/// A configuration file, with the checkpoint `tiny` beside it.
struct Files(TempDir);

impl Files {
    fn new(config: &str) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        files.write_model(1);
        files.write("npud.toml", config);
        files
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        put(self.0.path().join(name), contents);
    }

    fn write_model(&self, value: u8) {
        self.write("tiny/model.safetensors", file_of(&["a"], value, json!({})));
    }

    fn flag(&self) -> String {
        format!("--config={}", self.0.path().join("npud.toml").display())
    }

    fn setup(&self) -> Setup {
        Setup::default().args(&[&self.flag()])
    }
}

fn table(name: &str, more: &str) -> String {
    format!("[[preload]]\npath = 'tiny'\nname = '{name}'\ndevice = 1\n{more}\n")
}

async fn findings(daemon: &Daemon) -> Vec<Finding> {
    let all = daemon.client().await.diagnose().await.unwrap();
    all.into_iter().filter(|it| it.check == "preload").collect()
}

/// Waits until there is a finding with each phrase, and no other finding.
async fn reports(daemon: &Daemon, phrases: &[&str]) -> Vec<Finding> {
    within(TIMEOUT, &format!("{phrases:?}"), async || {
        let found = findings(daemon).await;
        found.len() == phrases.len()
            && found.iter().zip(phrases).all(|(it, phrase)| it.detail.contains(phrase))
    })
    .await;
    findings(daemon).await
}

async fn versions(daemon: &Daemon) -> Vec<u64> {
    daemon.client().await.sets(None).await.unwrap().iter().map(|set| set.version).collect()
}

#[tokio::test]
async fn tables_are_loaded_at_the_start_and_again_only_after_a_change() {
    let files = Files::new(&table("m", ""));
    let daemon = files.setup().start().await;
    assert_eq!(
        reports(&daemon, &["default/m was loaded: 1 tensor"]).await[0].verdict(),
        Verdict::Ok
    );
    files.write("npud.toml", table("m", "grant-users = ['root', 60001]\ngrant-groups = 60002"));
    daemon.signal(Signal::HUP);
    reports(&daemon, &["already up to date"]).await;
    says(&daemon.audited("grant").concat(), &["60001", "60002"]);
    assert_eq!(versions(&daemon).await, [1]);

    files.write_model(2);
    daemon.signal(Signal::HUP);
    reports(&daemon, &["was loaded"]).await;
    let set = daemon.client().await.lookup_set("m", None).await.unwrap();
    assert_eq!((set.summary.version, set.buffers[0].device()), (2, 1));
    assert_eq!(set.buffers[0].read(0, 1).await.unwrap()[..], [2]);

    files.write("npud.toml", "");
    daemon.signal(Signal::HUP);
    reports(&daemon, &[]).await;
    assert_eq!(versions(&daemon).await, [2]);

    files.write("npud.toml", table("m", ""));
    daemon.signal(Signal::HUP);
    reports(&daemon, &["already up to date"]).await;
    daemon.output(&["evict", "m"]).await;
    assert_ne!(reports(&daemon, &["no longer resident"]).await[0].verdict(), Verdict::Ok);
    daemon.stop().await;
}

#[tokio::test]
async fn the_owners_rights_and_quotas_apply_and_a_failure_stops_no_other_table() {
    let files = Files::new(&[
        "[[rights]]\nusers = 60002\nallow = 'use'\ndevices = 0\n[[quotas]]\nusers = 60003\nsets = 0\n",
        "[[preload]]\npath = 'org/absent'\nname = 'absent'\ndevice = 0\n",
        &table("m", "owner = 60002"),
        &table("m", "owner = 60003"),
        &table("m", "owner = 60001\nnamespace = 'team'"),
        "[[preload]]\npath = 'org/cached'\nvariant = 'fp16'\nname = 'm'\ndevice = 0\nowner = 'container-root'\n",
    ].concat());
    // This is large enough to go through shared host buffers.
    let large = super::safetensors(&[("large", "U8", &[17 << 20], 17 << 20)]);
    files.write("hub/models--org--cached/snapshots/1234567/model.fp16.safetensors", large);
    let setup = files.setup().env("HF_HUB_CACHE", files.0.path().join("hub").display());
    let daemon = setup.expecting_warnings().start().await;
    let phrases =
        ["hf download org/absent", "device 1", "`sets` quota", "team/m was loaded", "was loaded"];
    let verdicts: Vec<_> = reports(&daemon, &phrases).await.iter().map(Finding::verdict).collect();
    assert_eq!(verdicts, [[Verdict::Failure; 3].as_slice(), &[Verdict::Ok; 2]].concat());
    says(&daemon.error_output(&["doctor"]).await, &["fail  preload", "default/absent"]);
    assert_eq!(daemon.log().matches("preload failed").count(), 3);
    daemon.output(&["verify", "m", "--owner", "60001", "--namespace", "team"]).await;
    daemon.output(&["verify", "m", "--owner", "container-root"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_restart_loads_nothing_again_even_if_the_keeper_answers_late() {
    let files = Files::new(&table("m", ""));
    let mut daemon = files.setup().with_keepers().expecting_warnings().start().await;
    reports(&daemon, &["was loaded"]).await;
    daemon.restart(Signal::KILL).await;
    reports(&daemon, &["already up to date"]).await;

    daemon.end(Signal::TERM).await;
    daemon.signal_keeper(1, Signal::STOP);
    // The other chip would take the set at once.
    files.write("npud.toml", table("m", "").replace("device = 1", "device = 0"));
    daemon.start_again().await;
    reports(&daemon, &["waits for the keeper of device 1"]).await;
    daemon.signal_keeper(1, Signal::CONT);
    reports(&daemon, &["already up to date, but it is not on device 0"]).await;
    assert_eq!(versions(&daemon).await, [1]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_reload_or_a_stop_ends_a_load_and_leaves_nothing() {
    let files = Files::new("");
    files.write(
        "tiny/model.safetensors",
        super::safetensors(&[("large", "U8", &[40 << 20], 40 << 20)]),
    );
    let daemon = files.setup().start().await;
    let device = daemon.client().await.physical_device(1);
    daemon.inject("aclrtMemcpyAsync:1+:delay=200ms");
    let begin = async || {
        files.write("npud.toml", table("m", ""));
        daemon.signal(Signal::HUP);
        within(TIMEOUT, "the load's start", async || allocated(&device).await > 0).await;
    };
    begin().await;
    files.write("npud.toml", "");
    daemon.signal(Signal::HUP);
    wait_until_memory_is_freed(&device).await;
    assert_eq!(versions(&daemon).await, [0; 0]);
    begin().await;
    assert!(!daemon.log().contains("preload failed"));
    daemon.stop().await;
}

#[tokio::test]
async fn the_check_refuses_a_wrong_table_and_warns_of_a_wrong_checkpoint() {
    let check = async |config: &str| {
        let files = Files::new(config);
        let output = npud().args(["serve", "--check", &files.flag()]).output().await.unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    for (config, is_valid, phrase) in [
        (
            table("m", "owner = 'root'"),
            true,
            "Preload: default/m of user 0 (root), on device 1: model.safetensors",
        ),
        (table("m", "variant = 'fp16'"), true, "Warning: default/m cannot be preloaded"),
        (
            table("m", "") + &table("m", "namespace = 'default'"),
            false,
            "line 6: `preload`: an earlier table",
        ),
        (table("", ""), false, "line 3: `name`: the value is empty"),
        (table("m", "").replace("device = 1", ""), false, "`device` is missing"),
        (table("m", "").replace("= 1", "= 'npu:0'"), false, "not a physical id"),
        (table("m", "owner = 'no such'"), false, "no user \"no such\""),
        (table("m", "grant-groups = ['no such']"), false, "no group \"no such\""),
        (table("m", "grant-users = 'plain-tcp'"), false, "cannot get a grant"),
        (table("m", "users = 1"), false, "did you mean `grant-users`?"),
        (table("m", "sim = true"), false, "above the first [[table]] line"),
    ] {
        let (succeeded, said) = check(&config).await;
        assert!(succeeded == is_valid && said.contains(phrase), "{config}: {said}");
    }
}
