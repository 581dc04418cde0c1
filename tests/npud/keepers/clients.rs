//! What the client library does for its attachments when the daemon restarts.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use npud_client::{Attachment, Client, ErrorKind, Eviction, Importer, Notice};
use npud_sim::inspect;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::support::*;

const SIGNALS: [Signal; 2] = [Signal::KILL, Signal::TERM];
/// A client reports a dead keeper or an unreadable mapping in less time than this.
const QUIET_MILLIS: u64 = 1600;

/// Commits the set `name` of one buffer, which holds the pattern 1. Returns the buffer's handle.
async fn put_set(daemon: &Daemon, name: &str) -> u64 {
    let client = daemon.client().await;
    let buffer = commit_set(&client, name, 4096).await;
    client.buffer(buffer).await.unwrap().write(0, pattern(1, 4096)).await.unwrap();
    buffer
}

/// Returns another process that has mapped the new set `model`.
async fn reader_of_a_set(daemon: &Daemon) -> Actor {
    let (buffer, mut reader) = (put_set(daemon, "model").await, Actor::start(daemon).await);
    reader.must(format!("attach {buffer}")).await;
    reader
}

/// Attaches this process to a set's first buffer, without mapping it.
async fn attach_here(client: &Client, name: &str) -> Attachment {
    let set = client.lookup_set(name, None).await.unwrap();
    set.buffers[0].whitelist(Importer::ThisProcess).await.unwrap()
}

async fn assert_valid(reader: &mut Actor) {
    reader.must(format!("lost-within {QUIET_MILLIS}")).await;
    reader.must("holds 1").await;
}

async fn evict(daemon: &Daemon, name: &str, eviction: Eviction) -> npud_client::Result<()> {
    daemon.client().await.evict_set(name, eviction).await
}

/// Waits until the user has this many connections and leases, besides those of `client`.
async fn wait_for_followers(client: &Client, count: u64) {
    within(TIMEOUT, "the background connections", async || {
        let identity = client.who_am_i().await.unwrap();
        ["connections", "leases"].map(|quota| used_by(&identity, quota)) == [1 + count; 2]
    })
    .await;
}

fn inject(daemon: &Daemon, reader: &Actor, faults: &str) {
    inspect::inject(&daemon.path("sim"), reader.bare_tgid, faults).unwrap();
}

/// Removes the reader's faults, and returns how often it has copied since `inject`.
fn reads_of(daemon: &Daemon, reader: &Actor) -> u64 {
    let calls = inspect::disarm(&daemon.path("sim"), reader.bare_tgid).unwrap();
    calls.get("aclrtMemcpy").copied().unwrap_or(0)
}

#[tokio::test]
async fn a_mapping_stays_valid_through_restarts_and_hears_of_an_eviction() {
    let on_a_950 = Setup::default().env("NPUD_SIM_SOC", "950");
    for setup in [Setup::default(), Setup::default().through_loader(), on_a_950] {
        let mut daemon = setup.with_keepers().start().await;
        let mut reader = reader_of_a_set(&daemon).await;
        for signal in SIGNALS.repeat(3) {
            daemon.restart(signal).await;
            wait_for_followers(&daemon.client().await, 1).await;
            reader.must("lost-within 0").await;
            reader.must("holds 1").await;
        }
        evict(&daemon, "model", Eviction::Force).await.unwrap();
        assert_eq!(reader.ask("lost").await, "EVICTED");
        reader.must("detach").await;
        wait_until_memory_is_freed(&daemon.client().await.physical_device(0)).await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_reader_hears_of_an_eviction_by_a_daemon_that_it_never_reached() {
    let mut daemon = Daemon::with_keepers().await;
    let mut reader = reader_of_a_set(&daemon).await;
    // A second set keeps the keeper running.
    put_set(&daemon, "other").await;
    reader.signal(Signal::STOP);
    daemon.restart(Signal::KILL).await;
    evict(&daemon, "model", Eviction::Force).await.unwrap();
    daemon.restart(Signal::KILL).await;
    reader.signal(Signal::CONT);
    // A 910 frees the memory at once, and its records with it. Only the failed read is left then.
    let cause = reader.ask("lost").await;
    assert!(["EVICTED", "LOCAL_CANN"].contains(&cause.as_str()), "{cause}");
    reader.must("detach").await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_reader_hears_of_an_eviction_that_happened_before_it_reconnected() {
    let mut daemon = Daemon::with_keepers().await;
    let mut reader = reader_of_a_set(&daemon).await;
    reader.signal(Signal::STOP);
    daemon.restart(Signal::KILL).await;
    evict(&daemon, "model", Eviction::Force).await.unwrap();
    reader.signal(Signal::CONT);
    assert_eq!(reader.ask("lost").await, "EVICTED");
    reader.must("detach").await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_reader_notices_the_end_of_its_keeper_with_any_daemon_or_none() {
    for moment in ["the first daemon", "no daemon", "a later daemon", "before a later daemon"] {
        let mut daemon = Setup::default().with_keepers().expecting_warnings().start().await;
        let mut reader = reader_of_a_set(&daemon).await;
        if moment != "the first daemon" {
            daemon.end(Signal::KILL).await;
        }
        if moment == "a later daemon" {
            daemon.start_again().await;
            wait_for_followers(&daemon.client().await, 1).await;
        }
        if moment == "before a later daemon" {
            reader.signal(Signal::STOP);
        }
        daemon.kill_keeper(0);
        if moment == "before a later daemon" {
            daemon.start_again().await;
            reader.signal(Signal::CONT);
        }
        assert_eq!(reader.ask("lost").await, "KEEPER_GONE", "{moment}");
        reader.must("detach").await;
        if moment == "no daemon" {
            daemon.start_again().await;
        }
        reader.must("reconnect").await;
        // The reader's new client is left, and nothing runs in its background.
        wait_for_followers(&daemon.client().await, 1).await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_reader_reads_its_mapping_only_while_no_daemon_has_confirmed_it() {
    let mut daemon = Daemon::with_keepers().await;
    let mut reader = reader_of_a_set(&daemon).await;
    let mut reads_while_idle = async |daemon: &Daemon| {
        inject(daemon, &reader, "");
        let start = Instant::now();
        reader.must(format!("lost-within {QUIET_MILLIS}")).await;
        let reads = reads_of(daemon, &reader);
        assert!(u128::from(reads) <= 1 + start.elapsed().as_millis() / 500, "{reads}");
        reads
    };
    assert_eq!(reads_while_idle(&daemon).await, 0);
    daemon.end(Signal::TERM).await;
    assert_ne!(reads_while_idle(&daemon).await, 0);
    daemon.start_again().await;
    wait_for_followers(&daemon.client().await, 1).await;
    sleep(millis(200)).await;
    assert_eq!(reads_while_idle(&daemon).await, 0);
    daemon.stop().await;
}

#[tokio::test]
async fn only_reads_that_keep_failing_outside_a_graph_capture_are_a_loss() {
    let mut daemon = Daemon::with_keepers().await;
    let mut reader = reader_of_a_set(&daemon).await;
    daemon.end(Signal::KILL).await;
    for harmless in ["aclrtMemcpy:1:fail=507899", "aclrtMemcpy:1+:fail=107030"] {
        inject(&daemon, &reader, harmless);
        reader.must(format!("lost-within {}", 2 * QUIET_MILLIS)).await;
        assert!(reads_of(&daemon, &reader) >= 2);
    }
    inject(&daemon, &reader, "aclrtMemcpy:1+:fail=507899");
    assert_eq!(reader.ask("lost").await, "LOCAL_CANN");
    daemon.start_again().await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_eviction_waits_for_a_reader_until_it_detaches_from_a_later_daemon() {
    for order in ["detach", "drop-on-a-thread"] {
        let mut daemon = Daemon::with_keepers().await;
        let mut reader = reader_of_a_set(&daemon).await;
        daemon.restart(Signal::KILL).await;
        let early = evict(&daemon, "model", Eviction::Wait(Some(millis(100)))).await;
        assert_eq!(early.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
        reader.must(order).await;
        if order == "detach" {
            assert_eq!(daemon.client().await.sets(None).await.unwrap()[0].importers, 0);
        }
        evict(&daemon, "model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_detach_that_finds_no_daemon_reaches_the_next() {
    for (order, signal) in ["detach", "drop-on-a-thread"].into_iter().zip(SIGNALS) {
        let mut daemon = Daemon::with_keepers().await;
        let mut reader = reader_of_a_set(&daemon).await;
        daemon.end(signal).await;
        reader.must(order).await;
        within(TIMEOUT, "the mapping's close", async || {
            let objects = inspect::live_objects(&daemon.path("sim"), reader.bare_tgid).unwrap();
            !objects.contains_key("ipc_import")
        })
        .await;
        daemon.start_again().await;
        evict(&daemon, "model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_detach_that_a_silent_daemon_never_takes_outlives_its_client() {
    let mut daemon = Daemon::with_keepers().await;
    put_set(&daemon, "model").await;
    let attachment = attach_here(&daemon.client().await, "model").await;
    daemon.signal(Signal::STOP);
    timeout(TIMEOUT, attachment.detach()).await.unwrap().unwrap();
    daemon.restart(Signal::KILL).await;
    evict(&daemon, "model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn an_attach_whose_reply_is_lost_does_not_block_an_eviction() {
    let mut daemon = Setup::default().with_keepers().expecting_warnings().start().await;
    let (client, mut reader) = (daemon.client().await, reader_of_a_set(&daemon).await);
    let buffer = client.lookup_set("model", None).await.unwrap().buffers[0].clone();
    let importers = async |client: &Client| client.sets(None).await.unwrap()[0].importers;
    // The keeper takes the record only after the daemon has ended.
    daemon.signal_keeper(0, Signal::STOP);
    let attaching = tokio::spawn(async move { buffer.whitelist(Importer::ThisProcess).await });
    within(TIMEOUT, "the second attachment", async || importers(&client).await == 2).await;
    sleep(Duration::from_millis(200)).await;
    daemon.end(Signal::KILL).await;
    refusal(attaching.await.unwrap(), ErrorKind::Unavailable, "DISCONNECTED");
    daemon.signal_keeper(0, Signal::CONT);
    daemon.start_again().await;

    let observer = daemon.client().await;
    within(TIMEOUT, "the lost attachment's end", async || importers(&observer).await == 1).await;
    assert_valid(&mut reader).await;
    reader.must("detach").await;
    observer.evict_set("model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
    wait_for_followers(&observer, 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_daemon_that_does_not_know_an_attachment_neither_ends_it_nor_takes_its_detach() {
    let mut daemon = Setup::default().with_keepers().expecting_warnings().start().await;
    let mut reader = reader_of_a_set(&daemon).await;
    daemon.end(Signal::KILL).await;
    // With another folder in this place, the next daemon finds no keeper.
    let (usual, hidden) = (daemon.path("keepers"), daemon.path("hidden"));
    std::fs::rename(&usual, &hidden).unwrap();
    daemon.start_again().await;
    wait_for_followers(&daemon.client().await, 1).await;
    assert_valid(&mut reader).await;
    reader.must("detach").await;
    // A client stops repeating a `Detach` that it takes to be unnecessary in less time than this.
    sleep(Duration::from_secs(4)).await;
    daemon.end(Signal::KILL).await;
    std::fs::remove_dir_all(&usual).unwrap();
    std::fs::rename(&hidden, &usual).unwrap();

    daemon.start_again().await;
    evict(&daemon, "model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_detach_waits_for_a_keeper_that_answers_late() {
    let mut daemon = Setup::default().with_keepers().expecting_warnings().start().await;
    let mut reader = reader_of_a_set(&daemon).await;
    daemon.end(Signal::KILL).await;
    daemon.signal_keeper(0, Signal::STOP);
    daemon.start_again().await;
    assert_valid(&mut reader).await;
    reader.must("detach").await;
    daemon.signal_keeper(0, Signal::CONT);
    let client = daemon.client().await;
    client.lookup_set("model", Some(TIMEOUT)).await.unwrap();
    client.evict_set("model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_client_stops_repeating_the_detach_of_an_attachment_that_has_ended() {
    let mut daemon = Daemon::with_keepers().await;
    let (client, importer) = (daemon.client().await, Actor::start(&daemon).await);
    let buffer = client.buffer(put_set(&daemon, "model").await).await.unwrap();
    let for_importer = Importer::Process { bare_tgid: importer.bare_tgid };
    let (first, second) = (buffer.whitelist(for_importer), buffer.whitelist(for_importer));
    let (first, second) = (first.await.unwrap(), second.await.unwrap());
    importer.kill().await;
    within(TIMEOUT, "the importer's end", async || {
        client.sets(None).await.unwrap()[0].importers == 0
    })
    .await;
    refusal(first.detach().await, ErrorKind::NotFound, "UNKNOWN_HANDLE");

    daemon.restart(Signal::KILL).await;
    let observer = daemon.client().await;
    wait_for_followers(&observer, 1).await;
    second.detach().await.unwrap();
    wait_for_followers(&observer, 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn one_connection_follows_all_attachments_for_as_long_as_one_is_left() {
    let mut daemon = Daemon::with_keepers().await;
    let (client, idle) = (daemon.client().await, daemon.client().await);
    let mut attachments = Vec::new();
    for name in ["first", "second"] {
        put_set(&daemon, name).await;
        for _ in 0..50 {
            attachments.push(attach_here(&client, name).await);
        }
    }
    assert_eq!(attachments[0].keeper_bare_tgid(), Some(daemon.keeper_pid(0)));
    daemon.restart(Signal::KILL).await;
    let notices: Vec<_> = client.notices().collect().await;
    assert!(matches!(notices[..], [Notice::Disconnected { .. }]), "{notices:?}");
    let observer = idle.reconnect(TIMEOUT).await.unwrap();
    wait_for_followers(&observer, 1).await;

    observer.evict_set("second", Eviction::Force).await.unwrap();
    for attachment in attachments.split_off(50) {
        assert_eq!(timeout(TIMEOUT, attachment.lost()).await.unwrap().reason(), "EVICTED");
    }
    stays_pending(attachments[0].lost()).await;
    wait_for_followers(&observer, 1).await;
    attachments.clear();
    wait_for_followers(&observer, 0).await;
    assert_eq!(observer.sets(None).await.unwrap()[0].importers, 0);
    daemon.stop().await;
}

#[tokio::test]
async fn an_attachment_outlives_a_lease_that_an_admin_ends() {
    let daemon = Daemon::with_keepers().await;
    let (mut reader, admin) = (reader_of_a_set(&daemon).await, daemon.client().await);
    admin.end_lease(reader.lease).await.unwrap();
    assert_valid(&mut reader).await;
    admin.evict_set("model", Eviction::Force).await.unwrap();
    assert_eq!(reader.ask("lost").await, "EVICTED");
    reader.must("detach").await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_new_client_maps_the_same_memory_and_leaves_the_old_mapping_valid() {
    let mut daemon = Daemon::with_keepers().await;
    let mut reader = resident_and_reader(&daemon).await;
    let address = reader.ask("address").await;
    daemon.end(Signal::TERM).await;
    reader.tell("reconnect").await;
    daemon.start_again().await;
    assert_eq!(reader.answer().await, "ok");
    assert_ne!(reader.get::<u64>("lease").await, reader.lease);
    reader.must(format!("attach-set model {}", own_uid())).await;
    assert_eq!(reader.ask("address").await, address);
    for _ in 0..2 {
        reader.must("detach").await;
    }
    reader.must("put 2").await;
    reader.must("holds 2").await;
    evict(&daemon, "model", Eviction::Force).await.unwrap();
    assert_eq!(reader.ask("lost").await, "EVICTED");
    daemon.stop().await;
}

#[tokio::test]
async fn reconnect_gives_up_after_its_time() {
    let mut daemon = Daemon::start().await;
    let client = daemon.client().await;
    let assert_gives_up = async |wait| {
        let start = Instant::now();
        refusal(client.reconnect(wait).await, ErrorKind::Unavailable, "UNREACHABLE");
        assert!((wait..Duration::from_secs(10)).contains(&start.elapsed()));
    };
    daemon.signal(Signal::STOP);
    assert_gives_up(millis(100)).await;
    daemon.end(Signal::KILL).await;
    assert_gives_up(Duration::ZERO).await;
    assert_gives_up(millis(300)).await;
    daemon.start_again().await;
    for wait in [Duration::ZERO, Duration::MAX] {
        assert_serves(&client.reconnect(wait).await.unwrap().physical_device(0)).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_remote_owner_renews_and_detaches_after_a_restart() {
    let (authority, setup) = (Authority::new(), Setup::default().with_keepers());
    let mut server = TlsServer::start_with(setup, authority, "").await;
    // The next daemon must listen on the port that the first one was given.
    let address = server.daemon.address("listen").to_string();
    server.daemon.change_setup(|setup| setup.args(&["--listen", &address]));
    let (client, importer) = (server.client("alice").await, Actor::start(&server.daemon).await);
    let buffer = client.buffer(commit_set(&client, "model", 64).await).await.unwrap();
    let for_importer = Importer::Process { bare_tgid: importer.bare_tgid };
    let attachment = buffer.whitelist(for_importer).await.unwrap();

    server.daemon.restart(Signal::KILL).await;
    let again = client.reconnect(TIMEOUT).await.unwrap();
    assert_eq!(again.identity().user, "cert:alice");
    stays_pending(attachment.lost()).await;
    // Only a daemon that knows the attachment can give this reason.
    refusal(attachment.renew(TIMEOUT).await, ErrorKind::FailedPrecondition, "NO_TIME_LIMIT");
    attachment.detach().await.unwrap();
    again.evict_set("model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
    server.daemon.stop().await;
}
