//! Resident sets.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use npud_client::{Client, ErrorKind, Eviction, Tensor};

use crate::support::*;

async fn all_memory_returns(client: &Client) {
    for chip in [0, 1] {
        wait_until_memory_is_freed(&client.physical_device(chip)).await;
    }
}

fn scalar(name: impl ToString) -> Tensor {
    Tensor { name: name.to_string(), dtype: "F32".to_owned(), size_bytes: 4, ..Default::default() }
}

#[tokio::test]
async fn a_set_outlives_its_creator_and_reads_back_exactly() {
    on_each_profile(async |daemon| {
        let _reader = resident_and_reader(daemon).await;
        let set = daemon.client().await.lookup_set("model", None).await.unwrap();
        assert_eq!(set.metadata, BTreeMap::from([("step".to_owned(), "7".to_owned())]));
        assert_eq!(
            (set.summary.tensor_count, set.summary.importers, set.summary.devices),
            (5, 1, vec![0, 1])
        );
        assert_eq!(set.buffers[1].read(0, 15).await.unwrap(), pattern(3, 15));
    })
    .await;
}

#[tokio::test]
async fn a_creator_killed_before_its_commit_leaves_nothing() {
    let daemon = Daemon::start().await;
    let (client, mut creator) = (daemon.client().await, Actor::start(&daemon).await);
    creator.must("draft model").await;
    assert!(client.sets(None).await.unwrap().is_empty());
    refusal(client.lookup_set("model", None).await, ErrorKind::NotFound, "UNKNOWN_NAME");
    refusal(
        client.lookup_set("model", Some(millis(20))).await,
        ErrorKind::DeadlineExceeded,
        "WAIT_TIMEOUT",
    );
    refusal(client.create_set("model", None).await, ErrorKind::AlreadyExists, "NAME_TAKEN");
    let mut successor = Box::pin(client.create_set("model", Some(TIMEOUT)));
    stays_pending(&mut successor).await;
    creator.kill().await;
    successor.await.unwrap();
    all_memory_returns(&client).await;
    assert!(client.sets(None).await.unwrap().is_empty());
    daemon.stop().await;
}

#[tokio::test]
async fn of_racing_creators_one_wins_and_a_look_up_waits_for_it() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let mut creators = join_all((0..6).map(|_| Actor::start(&daemon))).await;
    let mut lookup = Box::pin(client.lookup_set("model", Some(TIMEOUT)));
    stays_pending(&mut lookup).await;
    let mut outcomes =
        join_all(creators.iter_mut().map(|creator| creator.ask("create-set model"))).await;
    outcomes.sort();
    assert_eq!(
        outcomes,
        ["NAME_TAKEN", "NAME_TAKEN", "NAME_TAKEN", "NAME_TAKEN", "NAME_TAKEN", "ok"]
    );
    assert_eq!(lookup.await.unwrap().summary.tensor_count, 5);
    refusal(
        client.create_set("model", Some(TIMEOUT)).await,
        ErrorKind::AlreadyExists,
        "NAME_TAKEN",
    );
    daemon.stop().await;
}

#[tokio::test]
async fn a_manifest_is_checked_and_a_long_one_pages() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (device, mut draft) =
        (client.physical_device(0), client.create_set("many", None).await.unwrap());
    refusal(
        draft.add_buffer(&device.allocate(64).await.unwrap()).await,
        ErrorKind::FailedPrecondition,
        "NOT_SHAREABLE",
    );
    draft.add_buffer(&device.allocate_shareable(64).await.unwrap()).await.unwrap();
    for (bad, kind, reason) in [
        (scalar("good"), ErrorKind::InvalidArgument, "INVALID_FIELD"),
        (scalar(""), ErrorKind::InvalidArgument, "MISSING_FIELD"),
        (Tensor { offset_bytes: 61, ..scalar("x") }, ErrorKind::OutOfRange, "OUT_OF_BOUNDS"),
        (Tensor { offset_bytes: u64::MAX, ..scalar("x") }, ErrorKind::OutOfRange, "OUT_OF_BOUNDS"),
        (Tensor { buffer_index: 1, ..scalar("x") }, ErrorKind::InvalidArgument, "INVALID_FIELD"),
        (
            Tensor { dtype: "float".to_owned(), ..scalar("x") },
            ErrorKind::InvalidArgument,
            "INVALID_FIELD",
        ),
        (Tensor { shape: vec![2], ..scalar("x") }, ErrorKind::InvalidArgument, "INVALID_FIELD"),
        (
            Tensor { shape: vec![2], stride: vec![2], size_bytes: 8, ..scalar("x") },
            ErrorKind::InvalidArgument,
            "INVALID_FIELD",
        ),
    ] {
        refusal(draft.add_tensors([scalar("good"), bad]).await, kind, reason);
    }
    let tensors: Vec<_> = (0..37_000).map(|index| scalar(format!("{index:0>150}"))).collect();
    draft.add_tensors(tensors.clone()).await.unwrap();
    draft.commit(BTreeMap::new(), vec![]).await.unwrap();
    assert!(client.lookup_set("many", None).await.unwrap().manifest().await.unwrap() == tensors);
    daemon.stop().await;
}

#[tokio::test]
async fn eviction_waits_for_importers_and_admits_no_new_ones() {
    let daemon = Daemon::start().await;
    let (client, mut reader) = (daemon.client().await, resident_and_reader(&daemon).await);
    let attach = format!("attach-set model {}", own_uid());
    refusal(
        client.evict_set("model", Eviction::Wait(Some(millis(20)))).await,
        ErrorKind::DeadlineExceeded,
        "STILL_IN_USE",
    );
    reader.must(&attach).await;

    let mut eviction = Box::pin(client.evict_set("model", Eviction::Wait(None)));
    stays_pending(&mut eviction).await;
    assert_eq!(reader.ask(&attach).await, "EVICTING");
    reader.kill().await;
    eviction.await.unwrap();
    all_memory_returns(&client).await;
    refusal(client.evict_set("model", Eviction::Force).await, ErrorKind::NotFound, "UNKNOWN_NAME");
    daemon.stop().await;
}

#[tokio::test]
async fn a_forced_eviction_tells_the_importers() {
    on_each_profile(async |daemon| {
        let (client, mut reader) = (daemon.client().await, resident_and_reader(daemon).await);
        client.evict_set("model", Eviction::Force).await.unwrap();
        assert_eq!(reader.ask("lost").await, "EVICTED");
        assert!(client.sets(None).await.unwrap().is_empty());
        if daemon.has("950") {
            assert_ne!(
                allocated(&client.physical_device(0)).await,
                0,
                "a 950 keeps the importer's mapping"
            );
            reader.kill().await;
        }
        all_memory_returns(&client).await;
    })
    .await;
}

#[tokio::test]
async fn attached_clients_are_told_when_the_daemon_is_lost() {
    let mut daemon = Daemon::start().await;
    let mut reader = resident_and_reader(&daemon).await;
    daemon.kill().await;
    assert_eq!(reader.ask("lost").await, "DISCONNECTED");
}
