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

pub async fn a_replacement_that_fails_gives_no_grant_for_the_old_version() {
    let daemon = Setup::default().with_keepers().expecting_warnings().start().await;
    let (owner, mut alice) = (daemon.client().await, Actor::as_user(&daemon, ALICE, "60001").await);
    commit_version(&owner, "model", &[0], 1).await.unwrap();
    for (succeeds, visible_sets) in [(false, "0"), (true, "1")] {
        let draft = begin_version(&owner, "model", 2).await.unwrap().unwrap();
        let draft = fill_draft(&owner, draft, &[(!succeeds).into()], 2, 100).await.unwrap();
        let mut commit =
            Box::pin(draft.commit(Default::default(), vec![Grant::attach_by_user(ALICE)]));
        if !succeeds {
            daemon.signal_keeper(1, rustix::process::Signal::STOP);
            stays_pending(&mut commit).await;
            assert_eq!(alice.ask("count-sets").await, "0");
            daemon.kill_keeper(1);
        }
        assert_eq!(commit.await.is_ok(), succeeds);
        assert_eq!(alice.ask("count-sets").await, visible_sets);
    }
    daemon.stop().await;
}

pub async fn a_restore_hides_the_owners_usage_from_a_grantee_and_is_audited_for_an_admin() {
    let text = format!("[[quotas]]\nothers = true\ndevice-memory = {}", 3 << 20);
    let daemon = configured(Setup::default(), &text).await;
    let (root, mut alice) = (daemon.client().await, Actor::as_user(&daemon, ALICE, "60001").await);
    commit_version(&root, "model", &[0], 1).await.unwrap();
    root.lookup_set("model", None)
        .await
        .unwrap()
        .grant(Grant::attach_by_user(ALICE))
        .await
        .unwrap();
    root.park_set("model").await.unwrap();
    let mut fillers = Vec::new();
    while let Ok(filler) = root.physical_device(0).allocate(WEIGHTS_BYTES).await {
        fillers.push(filler);
    }
    assert_eq!(alice.ask("map-set model 0").await, "OVER_QUOTA");
    let why = alice.ask("why").await;
    assert!(why.contains("its owner's `device-memory` quota") && !why.contains("holds"), "{why}");

    alice.must("create-set theirs").await;
    let theirs = npud_client::Name::from("theirs").of_user(ALICE);
    root.park_set(theirs.clone()).await.unwrap();
    root.restore_set(theirs, &[]).await.unwrap();
    within(TIMEOUT, "the audit line", async || daemon.log().contains("restore a set")).await;
    daemon.stop().await;
}
