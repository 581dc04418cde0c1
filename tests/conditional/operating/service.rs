//! The daemon as a service, among the host's users.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use npud_client::{Client, Grant};
use tokio::process::Command;

use crate::support::*;
use crate::users::as_user;

/// An account that every host has, and that is not root.
pub fn nobody() -> uzers::User {
    uzers::get_user_by_name("nobody").unwrap()
}

/// The rights on chip 0, and the quota of streams, of a user whose gid is its uid.
async fn granted(daemon: &Daemon, uid: u32) -> Option<(bool, Option<u64>)> {
    let client = as_user(uid, Client::connect_unix(daemon.socket())).await.ok()?;
    let streams = client.identity().quotas.iter().find(|it| it.resource == "streams")?;
    Some((client.identity().may_launch, streams.limit))
}

pub async fn a_deleted_account_gains_nothing_and_the_others_are_served() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "rights = [{users = 'nobody', allow = 'use'}]").unwrap();
    let setup = Setup::default().expecting_warnings().env("NPUD_CONFIG", file.path().display());
    let mut daemon = setup.start().await;
    let known = daemon.path("npud.sock.accounts");
    assert_eq!(
        fs::read_to_string(&known).unwrap(),
        format!(r#"{{"user nobody":{}}}"#, nobody().uid())
    );
    for (key, kind) in [("users", "user"), ("groups", "group")] {
        let rules = |name, allow, streams| {
            let text = format!(
                "rights = [{{{key} = '{name}', allow = {allow}}}, {{others = true, allow = 'launch'}}]\n\
                 quotas = [{{{key} = '{name}', streams = {streams}}}, {{others = true, streams = 8}}]"
            );
            fs::write(&file, &text).map(|()| text).unwrap()
        };
        // The last daemon knew `gone` by ALICE's id.
        fs::write(&known, format!(r#"{{"{kind} gone":{ALICE}}}"#)).unwrap();
        rules("gone", "[]", 1);
        daemon.restart(rustix::process::Signal::TERM).await;
        for (allow, streams, former) in [
            ("['launch', 'admin']", 99, Some((true, Some(8)))),
            ("['use']", 1, Some((false, Some(1)))),
            ("[]", 1, None),
        ] {
            let text = rules("gone", allow, streams);
            daemon.output(&["reload"]).await;
            assert_eq!(granted(&daemon, ALICE).await, former, "{text}");
            let client = as_user(ALICE, Client::connect_unix(daemon.socket())).await;
            assert!(!client.is_ok_and(|client| client.identity().admin), "{text}");
            // A container's id has no name either.
            for other in [nobody().uid(), ALICE + 1] {
                assert_eq!(granted(&daemon, other).await, Some((true, Some(8))), "{text}");
            }
        }
        rules("gnoe", "[]", 1);
        says(&daemon.error_output(&["reload"]).await, &["keeps its old", "\"gnoe\""]);
        assert_eq!(granted(&daemon, ALICE).await, None);
    }
    daemon.stop().await;
}

pub async fn the_check_reads_the_files_as_the_services_user() {
    let authority = Authority::new();
    let key = authority.path("server.key");
    for (file, mode) in
        [("", 0o755), ("ca.pem", 0o644), ("server.pem", 0o644), ("server.key", 0o640)]
    {
        fs::set_permissions(authority.path(file), Permissions::from_mode(mode)).unwrap();
    }
    let check = async |user: &str| {
        let words = "serve --check --listen 127.0.0.1:0 --server-cert server.pem \
                     --server-key server.key --client-ca ca.pem --user";
        let mut command = npud();
        command.args(words.split_whitespace()).arg(user).current_dir(authority.path(""));
        let output = command.output().await.unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    assert!(check("root").await.0);
    says(&check("nobody").await.1, &["server.key cannot be read", "mode 640", "chgrp"]);
    says(&check("no such").await.1, &["no user \"no such\""]);
    chown(&key, None, Some(nobody().primary_group_id())).unwrap();
    assert_eq!(check("nobody").await, (true, String::new()));

    let mut command = npud();
    let output =
        command.args(["serve", "--check", "--user=nobody", "--lock-dir=/etc/locks"]).output().await;
    says(
        &String::from_utf8_lossy(&output.unwrap().stdout),
        &["`lock-dir`", "cannot write to /etc"],
    );
}

pub async fn another_user_attaches_simulated_memory_whatever_the_umask() {
    for setup in [Setup::default(), Setup::default().with_keepers()] {
        let daemon = setup.with_umask(0o077).start().await;
        let buffer = daemon.client().await.physical_device(0).allocate_shareable(64).await.unwrap();
        buffer.write(0, pattern(1, 64)).await.unwrap();
        buffer.grant(Grant::attach_by_user(ALICE)).await.unwrap();
        attach(&mut Actor::as_user(&daemon, ALICE, "60001").await, &buffer).await;
        daemon.stop().await;
    }
}

pub async fn instances_of_two_users_share_the_locks_and_each_can_reload_itself() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
    // The build's folder may be closed to other users.
    let (program, file) = (folder.path().join("npud"), folder.path().join("npud.toml"));
    fs::hard_link(env!("CARGO_BIN_EXE_npud"), &program)
        .or_else(|_| fs::copy(env!("CARGO_BIN_EXE_npud"), &program).map(drop))
        .unwrap();
    let text = "sim = true\nlock-dir = '.'\nlog = 'off'\nrights = [{others = true, allow = []}]\n\
                quotas = [{others = true, connections = 0, leases = 0}]";
    fs::write(&file, text).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    let run = |uid: u32, subcommand: &str, instance: u32| {
        let mut command = Command::new(&program);
        command.env_clear().env("NPUD_CONFIG", &file).env("NPUD_SIM_DIR", "sim");
        command.args([subcommand, "--socket", &format!("{instance}.sock")]).current_dir(&folder);
        command.uid(uid).gid(uid).kill_on_drop(true);
        command
    };
    for (uid, other) in [(ALICE, ALICE + 1), (ALICE + 1, ALICE)] {
        let mut daemon = run(uid, "serve", uid).spawn().unwrap();
        let reloads = async |by| run(by, "reload", uid).output().await.unwrap().status.success();
        within(TIMEOUT, "the start", async || reloads(uid).await).await;
        assert!(reloads(0).await);
        let refused = run(other, "serve", other).output().await.unwrap();
        says(&String::from_utf8_lossy(&refused.stderr), &[&format!("{uid}.sock, with the file")]);
        daemon.kill().await.unwrap();
    }
}
