//! What the daemon takes from its host, and the checks that this does not grow.

use npud_client::Client;

use super::{CHIPS, SEATS};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The simulator's device and pinned memory are shared mappings, and so not in this.
    heap_kib: u64,
    pinned_blocks: u64,
    threads: u64,
    descriptors: u64,
    mappings: u64,
}

impl Footprint {
    pub fn of(daemon: &Daemon) -> Self {
        Self {
            heap_kib: daemon.anonymous_kib(),
            pinned_blocks: daemon.live("pinned_memory"),
            threads: daemon.threads(),
            descriptors: daemon.descriptors(),
            mappings: daemon.proc_file("maps").lines().count() as u64,
        }
    }

    fn median(samples: &[Self]) -> Self {
        let median = |field: fn(&Self) -> u64| {
            let mut values: Vec<_> = samples.iter().map(field).collect();
            *values.select_nth_unstable(samples.len() / 2).1
        };
        Self {
            heap_kib: median(|it| it.heap_kib),
            pinned_blocks: median(|it| it.pinned_blocks),
            threads: median(|it| it.threads),
            descriptors: median(|it| it.descriptors),
            mappings: median(|it| it.mappings),
        }
    }
}

/// Compares the last part's medians with the second's.
pub fn assert_flat(samples: &[Footprint], parts: usize) {
    let medians: Vec<_> =
        samples.chunks_exact(samples.len() / parts).map(Footprint::median).collect();
    medians.iter().for_each(|median| println!("under load: {median:?}"));
    let (early, late) = (medians[1], medians[parts - 1]);
    // What is in use at a moment depends on the machine's speed, by up to a little for each client.
    let is_flat =
        |early: u64, late: u64, noise: u64| early > 0 && late <= early + early / 10 + noise;
    let each = u64::from(SEATS);
    assert!(is_flat(early.heap_kib, late.heap_kib, 256 * each), "the memory has grown");
    assert!(is_flat(early.pinned_blocks, late.pinned_blocks, each), "the pinned memory has grown");
    assert!(is_flat(early.threads, late.threads, 4), "the threads have grown");
    assert!(is_flat(early.descriptors, late.descriptors, each), "the descriptors have grown");
    assert!(is_flat(early.mappings, late.mappings, each), "the mappings have grown");
}

/// Once the clients have gone, all that they had must go too.
pub async fn assert_returns_to(before: Footprint, daemon: &Daemon, admin: &Client) {
    for chip in 0..CHIPS {
        admin.physical_device(chip).drain(Some(TIMEOUT)).await.unwrap();
    }
    assert_eq!(daemon.live_objects(), [].into());
    within(TIMEOUT, "the leases' end", async || admin.holders().await.unwrap().is_empty()).await;
    // Threads for blocking work linger for 10 s.
    within(TIMEOUT, "the return of the threads and descriptors", async || {
        daemon.threads() <= before.threads && daemon.descriptors() <= before.descriptors
    })
    .await;
    println!("at rest before: {before:?}\nat rest after: {:?}", Footprint::of(daemon));
}
