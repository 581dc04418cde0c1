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

pub async fn grants_cover_each_version_and_let_a_user_restore_under_the_owners_quota() {
    let daemon = Setup::default().with_keepers().start().await;
    let (owner, mut alice) = (daemon.client().await, Actor::as_user(&daemon, ALICE, "60001").await);
    commit_version(&owner, "model", &[0], 1).await.unwrap();
    owner.park_set("model").await.unwrap();
    assert_eq!(alice.ask("verify model 0").await, "UNKNOWN_NAME");
    let options = npud_client::FindOptions { leave_parked: true, ..Default::default() };
    let set = owner.find_set("model", options).await.unwrap();
    set.grant(npud_client::Grant::attach_by_user(ALICE)).await.unwrap();
    for verb in ["park", "move", "accept"] {
        assert_eq!(alice.ask(format!("{verb} model 0")).await, "NOT_THE_OWNER");
    }
    alice.must("verify model 0").await;
    alice.must("map-set model 0").await;
    assert!(used(&owner, "device-memory").await >= WEIGHTS_BYTES);
    commit_version(&owner, "model", &[0], 2).await.unwrap();
    for order in ["holds 1", "map-set model 0", "holds 2"] {
        alice.must(order).await;
    }
    let set = owner.lookup_set("model", None).await.unwrap();
    set.revoke(npud_client::Grantee::Uid(ALICE)).await.unwrap();
    assert_eq!(alice.ask("readable").await, "0");
    alice.kill().await;
    daemon.stop().await;
}
