//! Users and groups are shown and taken by name.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use npud_client::Client;
use serde_json::json;

use super::service::nobody;
use crate::support::*;
use crate::users::as_user;

fn nobodys_group() -> String {
    let group = uzers::get_group_by_gid(nobody().primary_group_id()).unwrap();
    group.name().to_str().unwrap().to_owned()
}

pub async fn text_has_names_and_json_has_both_numbers_and_names() {
    let (mut daemon, uid) = (Daemon::with_keepers().await, nobody().uid());
    let client = as_user(uid, Client::connect_unix(daemon.socket())).await.unwrap();
    commit_set(&client, "model", 1).await;
    let label = format!("user {uid} (nobody)");
    says(&client.metrics().await.unwrap_err().to_string(), &[&label]);
    says(&daemon.audited("grant")[0], &[&format!("user={uid} user_name=nobody")]);
    says(&daemon.log(), &[&format!("set committed owner={uid} owner_name=nobody")]);
    let nameless = as_user(ALICE, Client::connect_unix(daemon.socket())).await.unwrap();
    commit_set(&nameless, "other", 1).await;

    // The next daemon has never seen these users.
    daemon.restart(rustix::process::Signal::TERM).await;
    for command in [&["ls"][..], &["ps"], &["quotas"], &["top", "-n1"]] {
        says(&daemon.output(command).await, &["nobody ", "60001 "]);
    }
    for (command, key) in [("ls", "owner"), ("ps", "user"), ("quotas", "user")] {
        let rows = listing(&daemon, &[command]).await;
        let row = |uid: u32| rows.as_array().unwrap().iter().find(|it| it[key] == *uid.to_string());
        let names = [uid, ALICE].map(|uid| row(uid).unwrap()[format!("{key}_name")].clone());
        assert_eq!(names, [json!("nobody"), json!(null)], "{command}");
    }
    let series = format!("npud_user_info{{name=\"nobody\",user=\"{uid}\"}}");
    assert_eq!(sample(&daemon.output(&["metrics"]).await, &series), 1.0);
    says(&daemon.output(&["whoami"]).await, &["You are user 0 (root)."]);
    says(&daemon.output(&["doctor"]).await, &["as uid 0 (root)"]);
    says(&daemon.error_output(&["evict", "model"]).await, &["`--owner nobody`"]);
    daemon.output(&["evict", "model", "--owner", "nobody"]).await;

    let header = br#"{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    let file = [&(header.len() as u64).to_le_bytes()[..], header, &[7]].concat();
    fs::write(daemon.path("a.safetensors"), file).unwrap();
    let load = ["load", "a.safetensors", "--name=a", "--device=0", "--grant-user"];
    says(&daemon.error_output(&[&load[..], &["no such"]].concat()).await, &["no such user"]);
    daemon.output(&[&load[..], &["nobody", "--grant-group", &nobodys_group()]].concat()).await;
    let gid = nobody().primary_group_id();
    let group = format!("gid {gid} ({}) may attach", nobodys_group());
    says(&daemon.log(), &[&format!("uid {uid} (nobody) may attach"), &group]);
    daemon.stop().await;
}

pub async fn permission_denied_names_the_group_of_the_socket_or_of_its_folder() {
    let (daemon, group) = (Daemon::start().await, nobodys_group());
    let refusal = async |uid| {
        as_user(uid, Client::connect_unix(daemon.socket())).await.err().unwrap().to_string()
    };
    let set = |path, gid, mode| {
        chown(&path, None, Some(gid)).unwrap();
        fs::set_permissions::<std::path::PathBuf>(path, Permissions::from_mode(mode)).unwrap();
    };
    let gid = nobody().primary_group_id();
    set(daemon.socket(), gid, 0o660);
    let (denied, advice) =
        (format!("socket has the group {group} and mode 660"), format!("gid {gid}"));
    says(&refusal(ALICE).await, &["Permission denied", &denied, &advice]);
    set(daemon.socket(), 70_000, 0o660);
    says(&refusal(nobody().uid()).await, &["`usermod -aG 70000 nobody`"]);
    set(daemon.socket(), 0, 0o660);
    says(&refusal(nobody().uid()).await, &["the group root", "give it a group"]);
    set(daemon.socket(), gid, 0o600);
    says(&refusal(ALICE).await, &["mode 600", "Only its owner"]);
    set(daemon.path(""), gid, 0o750);
    says(&refusal(ALICE).await, &["The folder", &format!("the group {group} and mode 750")]);
    daemon.stop().await;
}
