//! Moving sets to host memory and back.

use npud_client::{Client, ErrorKind, Eviction, Result};
use npud_proto::v1::Comparison;
use rustix::process::Signal;

use super::*;

const LARGE: u64 = 6 << 20;

async fn commit_large(client: &Client, name: &str, size: u64) -> Result<()> {
    let draft = begin_version(client, name, size).await?.unwrap();
    fill_draft(client, draft, &[0], size, size).await?.commit(Default::default(), vec![]).await
}

async fn parked_names(client: &Client) -> Vec<String> {
    let sets = client.sets(None).await.unwrap().into_iter();
    sets.filter(|it| it.parked).map(|it| it.name.unwrap().name).collect()
}

#[tokio::test]
async fn a_parked_set_frees_its_chips_and_returns_on_any_chip() {
    with_and_without_keepers(Setup::default(), async |daemon| {
        let client = daemon.client().await;
        commit_version(&client, "model", &[1, 0], 1).await.unwrap();
        let mut reader = reader_of(daemon, "model").await;
        says(&daemon.error_output(&["park", "model"]).await, &["attached (1)"]);
        refusal(
            client.restore_set("model", &[1]).await,
            ErrorKind::FailedPrecondition,
            "NOT_PARKED",
        );
        for _ in 0..2 {
            reader.must("detach").await;
        }
        reader.kill().await;
        for _ in 0..2 {
            says(&daemon.output(&["park", "model"]).await, &["Parked model"]);
        }
        for chip in [0, 1] {
            wait_until_memory_is_freed(&client.physical_device(chip)).await;
        }
        assert_eq!(used(&client, "parked-memory").await, 2 * WEIGHTS_BYTES);
        let series = format!("npud_parked_bytes{{user=\"{}\"}}", own_uid());
        assert_eq!(sample(&daemon.output(&["metrics"]).await, &series), 2.0 * WEIGHTS_BYTES as f64);
        says(&daemon.output(&["inspect", "model"]).await, &["(parked)", "part 1"]);
        assert_eq!(listing(daemon, &["ls"]).await[0]["parked"], true);
        refusal(client.restore_set("model", &[7]).await, ErrorKind::NotFound, "UNKNOWN_DEVICE");
        refusal(
            client.restore_set("model", &[0; 3]).await,
            ErrorKind::InvalidArgument,
            "INVALID_FIELD",
        );

        for (devices, expected) in [("1,0", [0, 1]), ("1", [1, 1])] {
            daemon.output(&["restore", "model", "--device", devices]).await;
            let set = client.lookup_set("model", None).await.unwrap();
            assert_eq!(Vec::from_iter(set.buffers.iter().map(|it| it.device())), expected);
            assert_eq!(whole_version(&client, "model").await, 1);
            assert_eq!(used(&client, "parked-memory").await, 0);
            client.park_set("model").await.unwrap();
        }
        // A reader that knows nothing of parking brings the set back.
        reader_of(daemon, "model").await.kill().await;
        within(TIMEOUT, "the parking", async || client.park_set("model").await.is_ok()).await;
        daemon.output(&["evict", "model"]).await;
        wait_until_quotas_are_unused(&client).await;
    })
    .await;
}

#[tokio::test]
async fn a_parked_set_survives_restarts_and_a_reset_of_its_chip() {
    let mut daemon = Daemon::with_keepers().await;
    commit_large(&daemon.client().await, "model", LARGE + 1).await.unwrap();
    daemon.output(&["park", "model"]).await;
    for signal in [Signal::KILL, Signal::TERM] {
        daemon.restart(signal).await;
        daemon.output(&["reset", "0", "--force"]).await;
        assert_eq!(daemon.kept_objects(0).get("context"), None);
        assert_eq!(used(&daemon.client().await, "parked-memory").await, LARGE + 1);
    }
    daemon.output(&["drain", "0", "--wait", "20s"]).await;
    says(&daemon.error_output(&["restore", "model"]).await, &["drained"]);
    daemon.output(&["restore", "model", "--device", "1"]).await;
    daemon.restart(Signal::KILL).await;
    let client = daemon.client().await;
    assert_eq!(client.sets(None).await.unwrap().len(), 1);
    assert_eq!(summary_of(&client, "model").await.devices, [1]);
    assert_eq!(whole_version(&client, "model").await, LARGE + 1);
    within(TIMEOUT, "the keeper's exit", async || daemon.running_keeper(0).is_none()).await;
    daemon.stop().await;
}

#[tokio::test]
async fn the_end_of_its_keeper_does_not_take_a_parked_set_from_the_daemon() {
    let daemon = Setup::default().with_keepers().expecting_warnings().start().await;
    let client = daemon.client().await;
    commit_version(&client, "model", &[0], 1).await.unwrap();
    client.park_set("model").await.unwrap();
    daemon.wait_for_blocks(0, 0).await;
    daemon.kill_keeper(0);
    within(TIMEOUT, "the warning", async || daemon.log().contains("restore its parked sets")).await;
    assert_eq!(whole_version(&client, "model").await, 1);
    daemon.stop().await;
}

#[tokio::test]
async fn a_set_stays_where_it_is_if_a_quota_the_cap_or_the_driver_refuses() {
    let text = "parking-limit = '100 KB'\n[[quotas]]\nothers = true\nparked-memory = '150 KB'\n\
                device-memory = '300 KiB'";
    let daemon = configured(Setup::default().expecting_warnings(), text).await;
    let client = daemon.client().await;
    commit_version(&client, "small", &[0], 1).await.unwrap();
    commit_version(&client, "large", &[0, 1], 2).await.unwrap();
    let error = refusal(client.park_set("large").await, ErrorKind::ResourceExhausted, "OVER_LIMIT");
    says(&error.to_string(), &["parking-limit"]);
    let buffer = client.lookup_set("small", None).await.unwrap().buffers.remove(0);
    daemon.inject("aclrtMemcpy:1:fail=507899");
    says(&client.park_set("small").await.unwrap_err().to_string(), &["aclrtMemcpy"]);
    assert_eq!(buffer.read(0, 8).await.unwrap(), pattern(1, 8));
    client.park_set("small").await.unwrap();
    over_quota(client.park_set("large").await, "parked-memory");

    let filler = client.physical_device(1).allocate(100_000).await.unwrap();
    over_quota(client.lookup_set("small", None).await, "device-memory");
    filler.free().await.unwrap();
    daemon.inject("aclrtMemcpy:1:fail=507899");
    says(&client.restore_set("small", &[]).await.unwrap_err().to_string(), &["aclrtMemcpy"]);
    assert_eq!(parked_names(&client).await, ["small"]);
    assert_eq!(
        (whole_version(&client, "small").await, whole_version(&client, "large").await),
        (1, 2)
    );
    daemon.stop().await;
}

#[tokio::test]
async fn parking_waits_for_a_queued_write_and_can_be_cancelled() {
    with_and_without_keepers(Setup::default(), async |daemon| {
        let client = daemon.client().await;
        commit_version(&client, "model", &[0], 1).await.unwrap();
        let (device, set) =
            (client.physical_device(0), client.lookup_set("model", None).await.unwrap());
        let (gate, stream) =
            (device.allocate(4).await.unwrap(), device.create_stream().await.unwrap());
        let opened = stream.wait(npud_client::Wait::until(&gate, Comparison::Eq, 1)).await.unwrap();
        stream.write(&set.buffers[0], vec![7; 3]).await.unwrap();
        within(TIMEOUT, "the queue", async || {
            client.devices().await.unwrap()[0].queued_commands == 2
        })
        .await;
        stays_pending(client.park_set("model")).await;
        within(TIMEOUT, "the buffer", async || set.buffers[0].read(0, 1).await.is_ok()).await;
        let mut parking = Box::pin(client.park_set("model"));
        within(TIMEOUT, "the refusal", async || {
            stays_pending(&mut parking).await;
            set.buffers[0].read(0, 1).await.is_err_and(|it| it.to_string().contains("being parked"))
        })
        .await;
        gate.write(0, 1_i32.to_le_bytes().to_vec()).await.unwrap();
        opened.await.unwrap();
        assert!(parking.await.unwrap().parked);
        let restored = client.lookup_set("model", None).await.unwrap();
        assert_eq!(restored.buffers[0].read(0, 3).await.unwrap(), vec![7; 3]);
    })
    .await;
}

#[tokio::test]
async fn the_least_recently_used_sets_make_room_if_the_operator_allows_it() {
    let small_chip = Setup::default().env("NPUD_SIM_MEMORY", 22 << 20).with_keepers();
    let mut daemon = small_chip.start().await;
    let client = daemon.client().await;
    for name in ["a", "b", "c"] {
        commit_large(&client, name, LARGE).await.unwrap();
    }
    refusal(commit_large(&client, "d", LARGE).await, ErrorKind::ResourceExhausted, "OUT_OF_MEMORY");
    client.lookup_set("a", None).await.unwrap();
    drop(client);
    daemon.change_setup(|it| it.args(&["--auto-park", "--parking-limit", "13MiB"]));
    daemon.restart(Signal::TERM).await;
    let client = daemon.client().await;
    // Only a set displaces other sets, and only if that can help.
    assert!(client.physical_device(0).allocate_shareable(LARGE).await.is_err());
    says(&commit_large(&client, "d", 4 * LARGE).await.unwrap_err().to_string(), &["too little"]);
    assert_eq!(parked_names(&client).await, [""; 0]);
    commit_large(&client, "d", LARGE).await.unwrap();
    assert_eq!(parked_names(&client).await, ["b"]);
    // An attached set is in use, however long ago it was looked up.
    let mut reader = Actor::start(&daemon).await;
    reader.must(format!("map-set c {}", own_uid())).await;
    for name in ["a", "d", "b"] {
        client.lookup_set(name, None).await.unwrap();
    }
    assert_eq!(parked_names(&client).await, ["a"]);
    commit_large(&client, "e", LARGE).await.unwrap();
    let full = refusal(
        commit_large(&client, "f", LARGE).await,
        ErrorKind::ResourceExhausted,
        "OUT_OF_MEMORY",
    );
    says(&full.to_string(), &["parking cannot make room", "parking-limit", "could not allocate"]);
    reader.kill().await;
    for name in ["e", "c", "b", "d", "a"] {
        assert_eq!(client.verify_set(name).await.unwrap().changed_count, 0);
        client.evict_set(name, Eviction::Wait(None)).await.unwrap();
    }
    wait_until_quotas_are_unused(&client).await;
    daemon.stop().await;
}

async fn with_auto_park(more: &[&str]) -> Daemon {
    Setup::default()
        .env("NPUD_SIM_MEMORY", 22 << 20)
        .args(&["--auto-park"])
        .args(more)
        .start()
        .await
}

#[tokio::test]
async fn a_command_counts_as_a_use() {
    let daemon = with_auto_park(&[]).await;
    let client = daemon.client().await;
    commit_large(&client, "a", LARGE).await.unwrap();
    let oldest = client.lookup_set("a", None).await.unwrap();
    for name in ["b", "c"] {
        commit_large(&client, name, LARGE).await.unwrap();
    }
    oldest.buffers[0].read(0, 1).await.unwrap();
    commit_large(&client, "d", LARGE).await.unwrap();
    assert_eq!(parked_names(&client).await, ["b"]);
    says(&daemon.output(&["ps"]).await, &["default/b (parked)"]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_set_that_is_being_verified_or_parked_still_makes_room() {
    let daemon = with_auto_park(&[]).await;
    let (first, second) = (daemon.client().await, daemon.client().await);
    for round in 0..4 {
        commit_large(&first, "old", 3 * LARGE).await.unwrap();
        let (verified, one, other) = tokio::join!(
            second.verify_set("old"),
            commit_large(&first, "one", LARGE),
            commit_large(&second, "other", LARGE)
        );
        assert_eq!(verified.unwrap().changed_count, 0, "round {round}");
        one.and(other).unwrap();
        assert_eq!(parked_names(&first).await, ["old"]);
        for name in ["old", "one", "other"] {
            first.evict_set(name, Eviction::Wait(None)).await.unwrap();
        }
        wait_until_memory_is_freed(&first.physical_device(0)).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn nothing_is_parked_for_a_set_that_cannot_return_as_a_whole() {
    for (limit, is_attached, cause) in
        [("1GiB", true, "too little"), ("25MiB", false, "parking-limit")]
    {
        let daemon = with_auto_park(&["--parking-limit", limit]).await;
        let client = daemon.client().await;
        let draft = client.create_set("large", None).await.unwrap();
        let draft = fill_draft(&client, draft, &[0, 1], 1, 9 << 20).await.unwrap();
        draft.commit(Default::default(), vec![]).await.unwrap();
        client.park_set("large").await.unwrap();
        for name in ["a", "b", "c"] {
            commit_large(&client, name, LARGE).await.unwrap();
        }
        let mut reader = Actor::start(&daemon).await;
        if is_attached {
            reader.must(format!("map-set c {}", own_uid())).await;
        }
        says(&client.restore_set("large", &[0]).await.unwrap_err().to_string(), &[cause]);
        assert_eq!(parked_names(&client).await, ["large"]);
        reader.kill().await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_silent_keeper_of_the_former_place_delays_an_eviction_but_not_the_move() {
    let mut daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    commit_version(&client, "model", &[0], 1).await.unwrap();
    client.park_set("model").await.unwrap();
    daemon.signal_keeper(0, Signal::STOP);
    client.restore_set("model", &[1]).await.unwrap();
    assert_eq!(whole_version(&client, "model").await, 1);
    let mut eviction = Box::pin(client.evict_set("model", Eviction::Wait(None)));
    stays_pending(&mut eviction).await;
    daemon.signal_keeper(0, Signal::CONT);
    eviction.await.unwrap();
    daemon.restart(Signal::KILL).await;
    assert_eq!(daemon.client().await.sets(None).await.unwrap(), []);
    daemon.stop().await;
}

#[tokio::test]
async fn a_set_does_not_return_while_its_eviction_waits() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    commit_version(&client, "model", &[0], 1).await.unwrap();
    let mut old = reader_of(&daemon, "model").await;
    commit_version(&client, "model", &[0], 2).await.unwrap();
    client.park_set("model").await.unwrap();
    let mut eviction = Box::pin(client.evict_set("model", Eviction::Wait(None)));
    while !summary_of(&client, "model").await.evicting {
        stays_pending(&mut eviction).await;
    }
    refusal(client.lookup_set("model", None).await, ErrorKind::FailedPrecondition, "EVICTING");
    refusal(client.restore_set("model", &[]).await, ErrorKind::FailedPrecondition, "EVICTING");
    old.must("detach").await;
    eviction.await.unwrap();
    daemon.stop().await;
}
