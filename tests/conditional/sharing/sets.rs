//! Which users can see and use a resident set.

use npud_client::{ErrorKind, Eviction, Grant, Grantee};

use crate::support::*;

pub async fn a_set_is_its_users_own_until_it_is_granted() {
    let daemon = Daemon::start().await;
    let _reader = resident_and_reader(&daemon).await;
    let (root, mut other) = (daemon.client().await, Actor::as_user(&daemon, 4001, "4001").await);
    assert_eq!(other.ask("count-sets").await, "0");
    assert_eq!(
        [other.ask("attach-set model 0").await, other.ask("evict model 0").await],
        ["UNKNOWN_NAME"; 2]
    );

    let set = root.lookup_set("model", None).await.unwrap();
    set.grant(Grant::attach_by_user(4001)).await.unwrap();
    other.must("attach-set model 0").await;
    assert_eq!(other.ask("evict model 0").await, "NOT_THE_OWNER");
    set.revoke(Grantee::Uid(4001)).await.unwrap();
    assert_eq!(other.ask("lost").await, "REVOKED");

    // The same name is free in another user's namespaces. An admin may evict it, but not read it.
    other.must("create-set model").await;
    let theirs = npud_client::Name::from("model").of_user(4001);
    let buffers = root.lookup_set(theirs.clone(), None).await.unwrap().buffers;
    refusal(buffers[0].read(0, 1).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    root.evict_set(theirs, Eviction::Wait(None)).await.unwrap();
    daemon.stop().await;
}

pub async fn root_in_a_container_is_not_the_hosts_root_but_keeps_its_sets_across_containers() {
    let daemon = Daemon::start().await;
    let _reader = resident_and_reader(&daemon).await;
    let mut pod = Actor::in_container(&daemon).await;
    assert_eq!(
        [pod.ask("attach-set model 0").await, pod.ask("evict model 0").await],
        ["UNKNOWN_NAME"; 2]
    );
    pod.must("create-set model").await;
    pod.kill().await;
    let mut restarted = Actor::in_container(&daemon).await;
    assert_eq!(
        [restarted.ask("count-sets").await, restarted.ask("create-set model").await],
        ["1", "NAME_TAKEN"]
    );
    assert!(daemon.cli(&["evict", "model", "--owner", "container-root"]).await.status.success());
    assert_eq!(restarted.ask("count-sets").await, "0");
    daemon.stop().await;
}
