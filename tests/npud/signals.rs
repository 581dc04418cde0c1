//! Signal words and waits.

use std::time::Duration;

use npud_client::{Comparison::*, ErrorKind, Grant, Signal, Transfer, Wait};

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

#[tokio::test]
async fn add_wraps_and_leaves_the_neighbours_alone() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let words = client.physical_device(0).allocate(12).await.unwrap();
    words.fill(0, 12, 7).await.unwrap();
    client.signal(Signal::set(words.at(4), i32::MAX)).await.unwrap();
    client.signal(Signal::add(words.at(4), 1)).await.unwrap();
    assert_eq!(words.read(0, 12).await.unwrap(), [[7; 4], i32::MIN.to_le_bytes(), [7; 4]].concat());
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
    memory_returns(&device).await;
    daemon.stop().await;
}
