//! Each wait ends with its reason, and `npud ps` names whose work holds memory.

use futures_util::future::try_join_all;
use npud_client::{
    Access, Buffer, Client, Comparison, ErrorKind, Grant, HolderKind, Quorum, Signal, TeamShape,
    Wait,
};

use npud_proto::v1::grantee::Who;

use crate::support::*;

/// Returns an owner's buffer, and the same buffer as `user` sees it.
async fn lent(owner: &Client, user: &Client) -> (Buffer, Buffer) {
    let buffer = owner.physical_device(0).allocate(2 * MIB).await.unwrap();
    buffer.grant(Grant::new(Who::Lease(user.identity().lease), Access::Use)).await.unwrap();
    let lent = user.buffer(buffer.handle()).await.unwrap();
    (buffer, lent)
}

#[tokio::test]
async fn a_wait_ends_with_its_producer_whatever_is_queued_behind_it() {
    let daemon = Daemon::start().await;
    let (owner, user) = (daemon.client().await, daemon.client().await);
    for behind in ["read", "write", "wait"] {
        let (owned, word) = lent(&owner, &user).await;
        let mut waits = Vec::new();
        for _ in 0..2 {
            let stream = user.physical_device(0).create_stream().await.unwrap();
            let wait = stream.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap();
            match behind {
                "read" => drop(stream.read(word.at(64), 64).await.unwrap()),
                "write" => stream.write(word.at(64), vec![1; 64]).await.unwrap(),
                _ => drop(stream.wait(Wait::until(&word, Comparison::Eq, 2)).await.unwrap()),
            }
            waits.push((stream, wait));
        }
        tokio::time::sleep(millis(100)).await;
        owned.free().await.unwrap();
        for (_stream, wait) in waits {
            let outcome = tokio::time::timeout(TIMEOUT / 4, wait).await.expect(behind);
            assert_eq!(outcome.unwrap_err().reason(), "BUFFER_FREED");
        }
    }
    wait_until_memory_is_freed(&user.physical_device(0)).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_queued_signal_that_can_still_run_satisfies_a_wait_on_a_freed_buffer() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (kernels, word) = (Kernels::load(&device).await, device.allocate(8).await.unwrap());
    let streams = try_join_all([(); 3].map(|()| device.create_stream())).await.unwrap();
    let (slow, waiting, testing) = (&streams[0], &streams[1], &streams[2]);
    slow.launch(kernels.sleep_ms(600)).await.unwrap();
    slow.signal(Signal::set(&word, 1)).await.unwrap();
    let wait = waiting.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap();
    waiting.write(word.at(4), vec![1; 4]).await.unwrap();
    testing.launch(kernels.sleep_ms(900)).await.unwrap();
    let test = testing.test(&[Wait::until(&word, Comparison::Eq, 2)]).await.unwrap();
    tokio::time::sleep(millis(100)).await;
    bare::free(&daemon, &client, &word).await;
    assert_eq!(wait.await.unwrap(), 1);
    assert_eq!(test.await.unwrap(), []);
    daemon.stop().await;
}

#[tokio::test]
async fn a_wait_for_any_word_holds_no_buffer_after_it_has_ended() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (set, unset) = (device.allocate(4).await.unwrap(), device.allocate(MIB).await.unwrap());
    let waits = [Wait::until(&unset, Comparison::Eq, 1), Wait::until(&set, Comparison::Eq, 0)];
    assert_eq!(client.wait_many(Quorum::Any, &waits).await.unwrap()[0].index, 1);
    unset.free().await.unwrap();
    within(TIMEOUT, "the release", async || allocated(&device).await == 4).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_forced_reset_ends_a_join_that_waits_for_its_team() {
    let daemon = Setup::default().expecting_warnings().start().await;
    let (joiner, device) =
        (daemon.client().await.physical_device(0), daemon.client().await.physical_device(0));
    let shape = TeamShape { pe_count: 2, heap_bytes: 2 * MIB };
    let join =
        tokio::spawn(async move { joiner.join_team("t", 0, shape, 3 * TIMEOUT).await.map(drop) });
    within(TIMEOUT, "the heap", async || allocated(&device).await > 0).await;
    device.reset(true).await.unwrap();
    refusal(join.await.unwrap(), ErrorKind::Aborted, "DEVICE_RESET");
    assert_serves(&device).await;
    daemon.stop().await;
}

#[tokio::test]
async fn ps_names_the_lease_whose_work_holds_freed_memory() {
    let daemon = Daemon::start().await;
    let (owner, user) = (daemon.client().await, daemon.client().await);
    let (owned, borrowed) = lent(&owner, &user).await;
    let device = user.physical_device(0);
    let (own, gate) = (device.allocate(4 * MIB).await.unwrap(), device.allocate(4).await.unwrap());
    let stream = device.create_stream().await.unwrap();
    let _blocked = stream.wait(Wait::until(&gate, Comparison::Eq, 1)).await.unwrap();
    stream.fill(&borrowed, MIB, 1).await.unwrap();
    stream.fill(&own, MIB, 1).await.unwrap();
    tokio::time::sleep(millis(100)).await;
    owned.free().await.unwrap();
    bare::free(&daemon, &user, &own).await;

    let mut work = owner.holders().await.unwrap();
    work.retain(|holder| holder.kind() == HolderKind::Work);
    let named = work.iter().map(|it| (it.lease, it.user.clone(), it.usage[0].held_bytes));
    let lease = user.identity().lease;
    assert_eq!(named.collect::<Vec<_>>(), [(lease, own_uid().to_string(), 6 * MIB)]);
    says(&daemon.output(&["ps"]).await, &[&format!("(work of {lease})")]);
    daemon.stop().await;
}
