//! Signal words and waits.

use std::time::Duration;

use futures_util::future::join_all;
use npud_client::{
    Access, Comparison::*, ErrorKind, Grant, Grantee, Importer, Quorum, Signal, Transfer, Wait,
};

use crate::support::*;

#[tokio::test]
async fn the_six_comparisons_are_signed_and_a_zero_timeout_tests_once() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let word = client.physical_device(0).allocate(4).await.unwrap();
    client.signal(Signal::set(&word, -1)).await.unwrap();
    let cases = [
        (Eq, [false, true, false]),
        (Ne, [true, false, true]),
        (Gt, [true, false, false]),
        (Ge, [true, true, false]),
        (Lt, [false, false, true]),
        (Le, [false, true, true]),
    ];
    for (comparison, outcomes) in cases {
        for (value, satisfied) in [-2, -1, 1].into_iter().zip(outcomes) {
            let outcome =
                client.wait(Wait::until(&word, comparison, value).timeout(Duration::ZERO)).await;
            if satisfied {
                assert_eq!(outcome.unwrap(), -1);
            } else {
                assert_eq!(
                    refusal(outcome, ErrorKind::DeadlineExceeded, "WAIT_TIMEOUT").metadata()["value"],
                    "-1"
                );
            }
        }
    }
    daemon.stop().await;
}

/// Each profile, and a chip that takes no int32 reduce.
fn ways_to_add() -> [Setup; 5] {
    [
        ("NPUD_SIM_SOC", "910B"),
        ("NPUD_SIM_FAULTS", "aclrtReduceAsync:1+:fail=207000"),
        ("NPUD_SIM_SOC", "910_93"),
        ("NPUD_SIM_SOC", "950"),
        ("NPUD_SIM_CANN", "8.1"),
    ]
    .map(|(name, value)| Setup::default().env(name, value))
}

#[tokio::test]
async fn add_wraps_and_leaves_the_neighbours_alone() {
    for setup in ways_to_add() {
        let daemon = setup.start().await;
        let client = daemon.client().await;
        let words = client.physical_device(0).allocate(12).await.unwrap();
        words.fill(0, 12, 7).await.unwrap();
        client.signal(Signal::set(words.at(4), i32::MAX)).await.unwrap();
        client.signal(Signal::add(words.at(4), 1)).await.unwrap();
        assert_eq!(
            words.read(0, 12).await.unwrap(),
            [[7; 4], i32::MIN.to_le_bytes(), [7; 4]].concat()
        );
        daemon.stop().await;
    }
}

#[tokio::test]
async fn eight_clients_on_four_chips_add_exactly() {
    for setup in ways_to_add().into_iter().take(2) {
        let daemon = setup.args(&["--sim-devices", "4"]).start().await;
        let owner = daemon.client().await;
        let words = owner.physical_device(0).allocate(12).await.unwrap();
        words
            .grant(Grant::new(Grantee::Uid(owner.identity().uid.unwrap()), Access::Use))
            .await
            .unwrap();
        let add = async |chip| {
            let client = daemon.client().await;
            let words = client.buffer(words.handle()).await.unwrap();
            let stream = client.physical_device(chip).create_stream().await.unwrap();
            for _ in 0..10_000 {
                stream.signal(Signal::add(words.at(4), 1)).await.unwrap();
            }
            stream.synchronize().await.unwrap();
        };
        join_all((0..8).map(|client| add(client % 4))).await;
        assert_eq!(words.read(0, 12).await.unwrap(), [0, 80_000, 0].map(i32::to_le_bytes).concat());
        daemon.stop().await;
    }
}

#[tokio::test]
async fn an_add_is_made_on_the_device_so_it_loses_none_of_another_processs() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (word, stream, mut rival) = (
        device.allocate_shareable(4).await.unwrap(),
        device.create_stream().await.unwrap(),
        Actor::start(&daemon).await,
    );
    let attachment =
        word.whitelist(Importer::Process { bare_tgid: rival.bare_tgid }).await.unwrap();
    rival.tell(format!("reduce {} 100000", name_as_word(&attachment.ipc_name()))).await;
    drop(stream.wait(Wait::until(&word, Gt, 0)).await.unwrap());
    for _ in 0..2000 {
        stream.signal(Signal::add(&word, 1)).await.unwrap();
    }
    assert_eq!(rival.answer().await, "ok");
    assert_eq!(stream.fetch(&word).await.unwrap().await.unwrap(), 102_000);
    daemon.stop().await;
}

#[tokio::test]
async fn a_retry_with_a_request_id_counts_once() {
    let daemon = Setup::default().env("NPUD_SIM_LATENCY", "2ms").start().await;
    let client = daemon.client().await;
    let (source, target) = (
        client.physical_device(0).allocate(64).await.unwrap(),
        client.physical_device(1).allocate(68).await.unwrap(),
    );
    let add = |id| Signal::add(target.at(64), 1).request_id(id);
    let put = async |id| client.put_signal(&[Transfer::new(&target, &source, 64)], add(id)).await;
    let count = async || client.fetch(target.at(64)).await.unwrap();

    // Retries that race the first attempt.
    join_all((0..5).map(|_| client.signal(add("a")))).await.into_iter().for_each(Result::unwrap);
    join_all((0..5).map(|_| put("b"))).await.into_iter().for_each(Result::unwrap);
    assert_eq!(count().await, 2);

    // A late retry does not copy again, on a stream either.
    target.fill(0, 64, 9).await.unwrap();
    let stream = client.physical_device(0).create_stream().await.unwrap();
    stream.put_signal(&[Transfer::new(&target, &source, 64)], add("b")).await.unwrap();
    assert_eq!(stream.read(&target, 1).await.unwrap().await.unwrap(), [9].as_slice());
    refusal(client.signal(add("b")).await, ErrorKind::InvalidArgument, "REQUEST_ID_REUSED");

    // An attempt that never reached its word does not count; one that may have is never repeated.
    daemon.inject("aclrtMemcpyAsync:1:fault,aclrtReduceAsync:2:fault");
    refusal(put("c").await, ErrorKind::Aborted, "DEVICE_FAULT");
    put("c").await.unwrap();
    for _ in 0..2 {
        refusal(client.signal(add("d")).await, ErrorKind::Aborted, "DEVICE_FAULT");
    }
    client.signal(add("e")).await.unwrap();
    assert_eq!(count().await, 4);

    // A retry is answered even when what it used has gone.
    let scratch = client.physical_device(0).allocate(4).await.unwrap();
    let borrowed = client.buffer(scratch.handle()).await.unwrap();
    client.signal(Signal::add(&borrowed, 1).request_id("f")).await.unwrap();
    scratch.free().await.unwrap();
    client.signal(Signal::add(&borrowed, 1).request_id("f")).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn several_words_on_several_chips_are_waited_for_and_tested() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (near, far) = (
        client.physical_device(0).allocate(8).await.unwrap(),
        client.physical_device(1).allocate(4).await.unwrap(),
    );
    let words = [near.at(0), far.at(0), near.at(4)];
    let conditions = words.map(|word| Wait::until(word, Gt, 0));
    let pairs = |satisfied: Vec<npud_client::Satisfied>| {
        satisfied.iter().map(|it| (it.index, it.value)).collect::<Vec<_>>()
    };
    assert_eq!(pairs(client.test(&conditions).await.unwrap()), []);
    let impatient = conditions.map(|condition| condition.timeout(millis(10)));
    refusal(
        client.wait_many(Quorum::Any, &impatient).await,
        ErrorKind::DeadlineExceeded,
        "WAIT_TIMEOUT",
    );

    let stream = client.physical_device(0).create_stream().await.unwrap();
    let mut all = stream.wait_many(Quorum::All, &conditions).await.unwrap();
    let mut any = Box::pin(client.wait_many(Quorum::Any, &conditions));
    stays_pending(&mut any).await;
    client.signal(Signal::set(words[1], 5)).await.unwrap();
    assert_eq!(pairs(any.await.unwrap()), [(1, 5)]);
    assert_eq!(pairs(client.test(&conditions).await.unwrap()), [(1, 5)]);
    client.signal(Signal::add(words[2], 6)).await.unwrap();
    stays_pending(&mut all).await;
    client.signal(Signal::set(words[0], 4)).await.unwrap();
    assert_eq!(pairs(all.await.unwrap()), [(0, 4), (1, 5), (2, 6)]);
    daemon.stop().await;
}

#[tokio::test]
async fn the_daemons_own_update_wakes_a_wait_with_no_poll() {
    for setup in ways_to_add().into_iter().take(2) {
        let daemon = setup.start().await;
        let client = daemon.client().await;
        let word = client.physical_device(0).allocate(4).await.unwrap();
        let mut waits = [1, 2, 3].map(|value| Box::pin(client.wait(Wait::until(&word, Eq, value))));
        stays_pending(join_all(&mut waits)).await;
        // Each value is gone again long before the next poll.
        let stream = client.physical_device(0).create_stream().await.unwrap();
        for signal in [
            Signal::set(&word, 1),
            Signal::add(&word, 1),
            Signal::add(&word, 1),
            Signal::set(&word, 0),
        ] {
            stream.signal(signal).await.unwrap();
        }
        let woken = tokio::time::timeout(TIMEOUT, join_all(waits)).await.unwrap();
        assert_eq!(woken.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [1, 2, 3]);
        daemon.stop().await;
    }
}

#[tokio::test]
async fn with_64_waits_pending_the_chip_still_allocates_and_copies() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let words = device.allocate(4).await.unwrap();
    let streams = join_all((0..32).map(|_| device.create_stream())).await;
    let wait = Wait::until(&words, Eq, 1);
    let on_streams = join_all(
        streams.iter().map(async |stream| stream.as_ref().unwrap().wait(wait).await?.await),
    );
    let mut waits =
        Box::pin(async { tokio::join!(on_streams, join_all((0..32).map(|_| client.wait(wait)))) });
    stays_pending(&mut waits).await;

    let (src, dst) = (device.allocate(MIB).await.unwrap(), device.allocate(MIB).await.unwrap());
    src.write(0, pattern(1, MIB)).await.unwrap();
    client.put_signal(&[Transfer::new(&dst, &src, MIB)], Signal::set(&words, 1)).await.unwrap();
    assert_same(&dst.read(0, MIB).await.unwrap(), &pattern(1, MIB), "the copy");
    let (on_streams, on_host) = waits.await;
    assert_eq!(on_streams.into_iter().chain(on_host).map(Result::unwrap).sum::<i32>(), 64);
    daemon.stop().await;
}

#[tokio::test]
async fn whoever_sees_a_signal_sees_its_data() {
    let daemon = Setup::default().env("NPUD_SIM_LATENCY", "0us..2ms").start().await;
    let client = daemon.client().await;
    let (first, second) = (client.physical_device(0), client.physical_device(1));
    let (source, target) =
        (first.allocate(MIB).await.unwrap(), second.allocate(MIB + 4).await.unwrap());
    let (producer, consumer) =
        (first.create_stream().await.unwrap(), second.create_stream().await.unwrap());
    for round in 1..=20 {
        let seen = consumer.wait(Wait::until(target.at(MIB), Ge, round.into())).await.unwrap();
        let last_byte = consumer.read(target.at(MIB - 1), 1).await.unwrap();
        producer.fill(&source, MIB, round).await.unwrap();
        producer
            .put_signal(&[Transfer::new(&target, &source, MIB)], Signal::add(target.at(MIB), 1))
            .await
            .unwrap();
        assert_eq!((seen.await.unwrap(), last_byte.await.unwrap()[0]), (round.into(), round));
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_wait_sees_a_word_written_through_another_mapping() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let words = client.physical_device(0).allocate_shareable(MIB).await.unwrap();
    let mut writer = Actor::start(&daemon).await;
    words.grant(Grant::attach_by_lease(writer.lease)).await.unwrap();
    writer.must(format!("attach {}", words.handle())).await;
    let offsets = [0, 8, MIB - 4];
    let mut waits =
        offsets.map(|offset| Box::pin(client.wait(Wait::until(words.at(offset), Ne, 0))));
    for wait in &mut waits {
        stays_pending(wait).await;
    }
    for ((value, offset), wait) in
        (1..).zip(offsets).zip(waits).collect::<Vec<_>>().into_iter().rev()
    {
        writer.must(format!("put-word {offset} {value}")).await;
        assert_eq!(wait.await.unwrap(), value);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_wait_ends_when_nothing_can_signal_it_and_a_cancelled_one_leaves_nothing() {
    let daemon = Daemon::start().await;
    let (owner, waiter) = (daemon.client().await, daemon.client().await);
    let device = owner.physical_device(0);
    let word = device.allocate_shareable(4).await.unwrap();
    word.grant(Grant::attach_by_lease(waiter.identity().lease)).await.unwrap();
    let granted = waiter.buffer(word.handle()).await.unwrap();
    stays_pending(waiter.wait(Wait::until(&granted, Eq, 1))).await;
    let mut wait = Box::pin(waiter.wait(Wait::until(&granted, Eq, 1)));
    stays_pending(&mut wait).await;
    word.free().await.unwrap();
    refusal(wait.await, ErrorKind::Aborted, "BUFFER_FREED");
    wait_until_memory_is_freed(&device).await;
    daemon.stop().await;
}
