//! Keepers and other users.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use npud_client::{Grant, Name};
use npud_keeper::protocol::{Hello, VERSION};
use rustix::process::Signal;

use crate::support::*;
use crate::users::{BOB, as_user};

pub async fn another_user_cannot_use_a_keepers_socket() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0]).await.unwrap();
    daemon.end(Signal::TERM).await;
    let socket = daemon.keeper_files(0).socket();
    let connect = async || as_user(ALICE, async { UnixStream::connect(&socket) }).await;
    assert_eq!(connect().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    // The keeper checks the user too, in case the socket's mode is wrong.
    fs::set_permissions(&socket, Permissions::from_mode(0o666)).unwrap();
    let mut connection = connect().await.unwrap();
    let _ = npud_keeper::send(&connection, &Hello { version: VERSION }, None);
    assert_eq!(connection.read(&mut [0]).unwrap_or(0), 0);
    daemon.start_again().await;
    assert_weights(&daemon.client().await, "model", &[0]).await;
    daemon.stop().await;
}

pub async fn owners_and_grants_are_the_same_after_a_restart() {
    let mut daemon = Daemon::with_keepers().await;
    Actor::as_user(&daemon, ALICE, "60001").await.must("create-set model").await;
    Actor::in_container(&daemon).await.must("create-set model").await;
    let root = daemon.client().await;
    commit_weights(&root, "granted", &[0]).await.unwrap();
    root.lookup_set("granted", None)
        .await
        .unwrap()
        .grant(Grant::attach_by_group(7000))
        .await
        .unwrap();
    let mut member = Actor::as_user(&daemon, BOB, "60002,7000").await;
    member.must("map-set granted 0").await;
    daemon.restart(Signal::KILL).await;

    member.must("holds 1").await;
    let (mut alice, mut bob) = (
        Actor::as_user(&daemon, ALICE, "60001").await,
        Actor::as_user(&daemon, BOB, "60002,7000").await,
    );
    alice.must(format!("attach-set model {ALICE}")).await;
    bob.must("map-set granted 0").await;
    assert_eq!(bob.ask(format!("attach-set model {ALICE}")).await, "UNKNOWN_NAME");
    assert_eq!(alice.ask("map-set granted 0").await, "UNKNOWN_NAME");
    assert_eq!(Actor::in_container(&daemon).await.ask("create-set model").await, "NAME_TAKEN");
    let theirs =
        daemon.client().await.lookup_set(Name::from("model").of_user(ALICE), None).await.unwrap();
    assert_eq!(theirs.buffers[0].read(0, 1).await.unwrap_err().reason(), "UNKNOWN_HANDLE");
    daemon.stop().await;
}
