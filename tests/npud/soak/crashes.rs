//! Kills a daemon with keepers while a crowd is at work, and checks what the next daemon has.

use std::time::{Duration, Instant};

use npud_client::Eviction;
use rustix::process::Signal;

use super::activities::contents_for;
use super::crowd::Crowd;
use super::trouble::Trouble;
use super::{CHIPS, LEAST_TICKS, TICK};
use crate::support::*;

/// Each daemon gets a crowd of its own. The crowd's sets stay, and the later crowds check them too.
pub async fn kill_the_daemon_under_load(server: &mut TlsServer, length: Duration) {
    commit_weights(&server.daemon.client().await, "witness", &[1, 0]).await.unwrap();
    let mut witness = reader_of(&server.daemon, "witness").await;
    let (start, mut kills, mut sets) = (Instant::now(), 0, 0);
    while kills == 0 || start.elapsed() < length {
        let admin = server.daemon.client().await;
        let mut crowd = Crowd::gather(server, &admin).await;
        let mut trouble = Trouble::new(&server.daemon, &admin, first_seed() + kills);
        for _ in 0..LEAST_TICKS {
            tokio::time::sleep(TICK).await;
            crowd.tend().await;
            trouble.cause(&mut crowd).await;
        }
        server.daemon.signal(Signal::KILL);
        drop(crowd);
        server.daemon.restart(Signal::KILL).await;
        kills += 1;
        witness.must("holds 1").await;
        sets += check_what_is_left(&server.daemon).await;
    }
    println!(
        "the daemon was killed {kills} times, and {sets} sets of the crowd were read after that"
    );
    witness.kill().await;
    server.daemon.client().await.evict_set("witness", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
}

/// Returns how many of the crowd's sets it could read. Those of remote users are only counted.
async fn check_what_is_left(daemon: &Daemon) -> usize {
    let admin = daemon.client().await;
    assert_weights(&admin, "witness", &[1, 0]).await;
    let sets = admin.sets(None).await.unwrap();
    let names = sets.iter().filter_map(|set| set.name.clone());
    let own: Vec<_> = names.filter(|it| it.namespace == "soak" && it.owner_uid.is_some()).collect();
    for name in &own {
        let buffer = &admin.lookup_set(name.clone(), None).await.unwrap().buffers[0];
        assert_same(
            &buffer.read(0, buffer.size()).await.unwrap(),
            &contents_for(buffer.size()),
            name,
        );
    }
    for chip in 0..CHIPS {
        let blocks = sets.iter().filter(|set| set.devices.contains(&chip)).count();
        daemon.wait_for_blocks(chip, blocks as u64).await;
    }
    own.len()
}
