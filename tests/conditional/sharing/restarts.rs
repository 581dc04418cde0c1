//! Restarts of the daemon, for a reader that is another user or runs in a container.

use npud_client::{Eviction, Grant, Grantee, ResidentSet};
use rustix::process::Signal;

use crate::support::*;

async fn model(daemon: &Daemon) -> ResidentSet {
    daemon.client().await.lookup_set("model", None).await.unwrap()
}

/// Returns a process of `ALICE` that has attached root's set `model`.
async fn granted_reader(daemon: &Daemon) -> Actor {
    resident_and_reader(daemon).await.kill().await;
    model(daemon).await.grant(Grant::attach_by_user(ALICE)).await.unwrap();
    let mut reader = Actor::as_user(daemon, ALICE, &ALICE.to_string()).await;
    reader.must("attach-set model 0").await;
    reader
}

pub async fn a_reader_hears_of_a_revoke_even_if_it_missed_the_daemon_that_revoked() {
    for misses_it in [false, true] {
        let mut daemon = Daemon::with_keepers().await;
        let mut reader = granted_reader(&daemon).await;
        daemon.restart(Signal::TERM).await;
        reader.must("lost-within 200").await;
        if misses_it {
            reader.signal(Signal::STOP);
            daemon.restart(Signal::KILL).await;
        }
        model(&daemon).await.revoke(Grantee::Uid(ALICE)).await.unwrap();
        if misses_it {
            daemon.restart(Signal::KILL).await;
            reader.signal(Signal::CONT);
        }
        assert_eq!(reader.ask("lost").await, "REVOKED");
        daemon.stop().await;
    }
}

pub async fn a_reader_that_gets_no_lease_still_hears_and_detaches() {
    let mut daemon = Setup::default().env("NPUD_SIM_SOC", "950").with_keepers().start().await;
    let mut reader = granted_reader(&daemon).await;
    let config = daemon.path("npud.toml");
    std::fs::write(&config, "[[quotas]]\nothers = true\nleases = 0").unwrap();
    daemon.change_setup(|setup| setup.env("NPUD_CONFIG", config.display()).expecting_warnings());
    daemon.restart(Signal::KILL).await;
    assert_eq!(reader.ask("reconnect").await, "OVER_QUOTA");
    reader.must("lost-within 200").await;

    // The quota does not apply to an admin.
    let admin = daemon.client().await;
    admin.evict_set("model", Eviction::Force).await.unwrap();
    assert_eq!(reader.ask("lost").await, "EVICTED");
    // A 950 keeps the memory until the reader has detached.
    assert_ne!(allocated(&admin.physical_device(1)).await, 0);
    reader.must("detach").await;
    wait_until_memory_is_freed(&admin.physical_device(1)).await;
    daemon.stop().await;
}

pub async fn a_reader_in_a_container_notices_the_end_of_its_keeper_with_no_daemon() {
    let mut daemon = Daemon::with_keepers().await;
    let mut reader = Actor::in_container(&daemon).await;
    let buffer = shared(&daemon.client().await, 64).await;
    buffer.grant(Grant::attach_by_lease(reader.lease)).await.unwrap();
    attach(&mut reader, &buffer).await;
    daemon.end(Signal::KILL).await;
    // The keeper's pid names no process in the container, and that is no loss.
    reader.must("lost-within 1600").await;
    daemon.kill_keeper(0);
    assert_eq!(reader.ask("lost").await, "KEEPER_GONE");
    reader.must("detach").await;

    daemon.start_again().await;
    daemon.stop().await;
}
