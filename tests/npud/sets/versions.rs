//! Fingerprints, and replacing a set under its readers.

use npud_client::{Client, DraftOptions, ErrorKind, Eviction, FindOptions, ResidentSet, Result};
use rustix::process::Signal;

use super::*;

async fn demand(client: &Client, fingerprint: &str, waits: bool) -> Result<ResidentSet> {
    let (fingerprint, wait) = (Some(fingerprint.to_owned()), waits.then_some(TIMEOUT));
    client.find_set("model", FindOptions { fingerprint, wait, leave_parked: false }).await
}

#[tokio::test]
async fn a_mismatch_shows_both_fingerprints_and_long_ones_where_they_differ() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let long = |end| format!("{}{end}{}", "\u{fc}".repeat(4000), "\n".repeat(4000));
    for (stored, wanted) in [("one".to_owned(), "two".to_owned()), (long("one"), long("two"))] {
        let options = DraftOptions { fingerprint: stored.clone(), replace: true, wait: None };
        let draft = client.begin_set("model", options).await.unwrap().unwrap();
        let draft = fill_draft(&client, draft, &[0], 1, 8).await.unwrap();
        draft.commit(Default::default(), vec![]).await.unwrap();
        assert_eq!(demand(&client, &stored, false).await.unwrap().summary.fingerprint, stored);
        for waits in [false, true] {
            let found = demand(&client, &wanted, waits).await;
            let error = refusal(found, ErrorKind::FailedPrecondition, "FINGERPRINT_MISMATCH");
            says(&error.to_string(), &["one", "two"]);
        }
    }
    let options = DraftOptions { fingerprint: "x".repeat((16 << 10) + 1), ..Default::default() };
    refusal(client.begin_set("other", options).await, ErrorKind::ResourceExhausted, "OVER_LIMIT");
    daemon.stop().await;
}

#[tokio::test]
async fn a_reader_keeps_the_old_version_beside_a_reader_of_the_new_one() {
    with_and_without_keepers(Setup::default(), async |daemon| {
        let client = daemon.client().await;
        assert!(commit_version(&client, "model", &[0], 1).await.unwrap());
        let mut old = reader_of(daemon, "model").await;
        assert!(!commit_version(&client, "model", &[0], 1).await.unwrap());
        assert!(commit_version(&client, "model", &[0], 2).await.unwrap());
        let mut new = Actor::start(daemon).await;
        for order in [&format!("map-set model {}", own_uid()), "holds 2"] {
            new.must(order).await;
        }
        for order in ["superseded", "holds 1", "lost-within 20"] {
            old.must(order).await;
        }
        assert_eq!(old.ask("count-notices").await, "0");
        let sets = client.sets(None).await.unwrap();
        let counts = sets.iter().map(|it| (it.version, it.importers, it.superseded_importers));
        assert_eq!(Vec::from_iter(counts), [(2, 1, 1)]);
        says(&daemon.output(&["ps"]).await, &["default/model (superseded)"]);
        says(&daemon.output(&["ls"]).await, &["1 (1 of older versions)"]);
        let device = client.physical_device(0);
        assert_eq!(allocated(&device).await, 2 * WEIGHTS_BYTES);
        old.must("detach").await;
        within(TIMEOUT, "the release", async || allocated(&device).await == WEIGHTS_BYTES).await;
        new.must("holds 2").await;
        assert_eq!(used(&client, "sets").await, 1);
        new.must("detach").await;
    })
    .await;
}

#[tokio::test]
async fn the_old_version_stays_if_both_do_not_fit() {
    let quotas = "[[quotas]]\nothers = true\nsets = 1\ndevice-memory = '200 KiB'";
    let daemon = configured(Setup::default(), quotas).await;
    let client = daemon.client().await;
    commit_version(&client, "model", &[0, 1], 1).await.unwrap();
    over_quota(commit_version(&client, "model", &[0, 1], 2).await, "device-memory");
    assert_eq!(whole_version(&client, "model").await, 1);
    // A replacement is no second set.
    let draft = begin_version(&client, "model", 3).await.unwrap().unwrap();
    let draft = fill_draft(&client, draft, &[1], 3, 100).await.unwrap();
    draft.commit(Default::default(), vec![]).await.unwrap();
    assert_eq!(whole_version(&client, "model").await, 3);
    daemon.stop().await;
}

#[tokio::test]
async fn of_racing_replacements_one_loads_and_a_demand_waits_for_it() {
    let daemon = Daemon::start().await;
    let (first, second) = (daemon.client().await, daemon.client().await);
    commit_version(&first, "model", &[0], 1).await.unwrap();
    let draft = begin_version(&first, "model", 2).await.unwrap().unwrap();
    refusal(
        second.create_set("model", Some(TIMEOUT)).await,
        ErrorKind::AlreadyExists,
        "NAME_TAKEN",
    );
    let mut waiting = Box::pin(async {
        tokio::join!(commit_version(&second, "model", &[0], 2), demand(&second, "2", true))
    });
    stays_pending(&mut waiting).await;
    assert_eq!(whole_version(&second, "model").await, 1);
    let draft = fill_draft(&first, draft, &[0], 2, 100).await.unwrap();
    draft.commit(Default::default(), vec![]).await.unwrap();
    let (loaded, found) = waiting.await;
    assert_eq!((loaded.unwrap(), found.unwrap().summary.version), (false, 2));
    daemon.stop().await;
}

#[tokio::test]
async fn an_attach_gets_one_whole_version_while_the_set_is_replaced_and_parked() {
    with_and_without_keepers(Setup::default(), async |daemon| {
        let client = daemon.client().await;
        commit_version(&client, "model", &[0, 1], 1).await.unwrap();
        let mut reader = Actor::start(daemon).await;
        let changes = async {
            for seed in 2..8 {
                commit_version(&client, "model", &[0, 1], seed).await.unwrap();
                if let Err(error) = client.park_set("model").await {
                    assert_eq!(error.reason(), "SET_ATTACHED");
                }
            }
        };
        tokio::join!(changes, reader.must("attach-whole-versions model 20"));
        reader.kill().await;
        assert_eq!(whole_version(&client, "model").await, 7);
        client.evict_set("model", Eviction::Wait(None)).await.unwrap();
        wait_until_quotas_are_unused(&client).await;
    })
    .await;
}

#[tokio::test]
async fn a_look_up_that_waits_waits_through_an_eviction() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    commit_version(&client, "model", &[0], 1).await.unwrap();
    let mut reader = reader_of(&daemon, "model").await;
    for is_cancelled in [true, false] {
        let mut eviction = Box::pin(client.evict_set("model", Eviction::Wait(None)));
        while !summary_of(&client, "model").await.evicting {
            stays_pending(&mut eviction).await;
        }
        assert!(client.lookup_set("model", Some(millis(1))).await.unwrap().summary.evicting);
        let mut lookup = Box::pin(client.lookup_set("model", Some(TIMEOUT)));
        stays_pending(&mut lookup).await;
        if is_cancelled {
            drop(eviction);
        } else {
            reader.must("detach").await;
            eviction.await.unwrap();
            commit_version(&client, "model", &[0], 2).await.unwrap();
        }
        let found = lookup.await.unwrap().summary;
        assert_eq!(
            (found.evicting, &*found.fingerprint),
            (false, if is_cancelled { "1" } else { "2" })
        );
    }
    daemon.stop().await;
}

#[tokio::test]
async fn versions_survive_a_restart_and_an_eviction_reaches_all_of_them() {
    let mut daemon = Daemon::with_keepers().await;
    commit_version(&daemon.client().await, "model", &[0], 1).await.unwrap();
    let mut old = reader_of(&daemon, "model").await;
    // The reader hears from a daemon that did not attach it, and that did not replace the set.
    daemon.restart(Signal::TERM).await;
    old.signal(Signal::STOP);
    commit_version(&daemon.client().await, "model", &[1], 2).await.unwrap();
    daemon.restart(Signal::KILL).await;
    old.signal(Signal::CONT);
    old.must("superseded").await;
    old.must("holds 1").await;
    let client = daemon.client().await;
    assert!(!commit_version(&client, "model", &[1], 2).await.unwrap());
    let sets = client.sets(None).await.unwrap();
    assert_eq!(
        Vec::from_iter(sets.iter().map(|it| (it.version, it.superseded_importers))),
        [(2, 1)]
    );
    let evicted = client.evict_set("model", Eviction::Wait(Some(millis(20)))).await;
    refusal(evicted, ErrorKind::DeadlineExceeded, "STILL_IN_USE");
    client.evict_set("model", Eviction::Force).await.unwrap();
    assert_eq!(old.ask("lost").await, "EVICTED");
    for chip in [0, 1] {
        daemon.wait_for_blocks(chip, 0).await;
    }
    old.kill().await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_earlier_version_is_still_reached_after_the_newest_is_lost() {
    let daemon = configured(Setup::default(), "[[quotas]]\nothers = true\nsets = 1").await;
    let client = daemon.client().await;
    commit_version(&client, "model", &[0], 1).await.unwrap();
    let mut old = reader_of(&daemon, "model").await;
    for seed in [2, 3] {
        commit_version(&client, "model", &[1], seed).await.unwrap();
        assert_eq!(summary_of(&client, "model").await.superseded_importers, 1);
        daemon.output(&["reset", "1", "--force"]).await;
        assert_eq!(client.sets(None).await.unwrap(), []);
    }
    old.must("holds 1").await;
    client.evict_set("model", Eviction::Force).await.unwrap();
    assert_eq!(old.ask("lost").await, "EVICTED");
    old.kill().await;
    wait_until_quotas_are_unused(&client).await;
    daemon.stop().await;
}
