//! Many client processes on all transports, killed and stopped at random, under device faults.
//! A second part runs rude clients beside polite ones.
//!
//! `NPUD_TEST_SOAK` is the length of each long form, such as `15m`.

mod activities;
mod client;
mod crashes;
mod crowd;
mod footprint;
mod rudeness;
mod trouble;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use self::activities::ACTIVITIES;
use self::crowd::Crowd;
use self::footprint::Footprint;
use self::rudeness::Phase;
use self::trouble::Trouble;
use crate::support::*;

const SEATS: u32 = 32;
const CHIPS: u32 = 3;
/// The chip that is reset now and then. The board is on chip 0.
const RESET_CHIP: u32 = 2;
/// A remote client that is stopped for a few times this loses its lease.
const KEEPALIVE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(200);
/// Enough for each kind of trouble, however slow the machine.
const LEAST_TICKS: usize = 16;
/// A run is judged in this many parts. In the first, pools fill.
const PARTS: usize = 5;

#[tokio::test]
async fn a_few_seconds_of_kills_stops_and_faults_harm_nothing() {
    soak(Setup::default(), Duration::from_secs(4)).await;
}

#[tokio::test]
async fn with_keepers_a_kill_of_the_daemon_harms_no_set_either() {
    soak(Setup::default().with_keepers(), Duration::from_secs(4)).await;
}

#[tokio::test]
#[ignore = "it takes 15 minutes"]
async fn a_long_soak_stays_right_and_flat() {
    long_soak(Setup::default()).await;
}

#[tokio::test]
#[ignore = "it takes 20 minutes"]
async fn a_long_soak_with_keepers_stays_right_and_flat() {
    long_soak(Setup::default().with_keepers()).await;
}

async fn long_soak(setup: Setup) {
    let (counts, samples) = soak(setup, long_length()).await;
    // Some errors are tolerated, so what always fails must be found here.
    let activities = ACTIVITIES.iter().map(|activity| format!("did {}", activity.name));
    for what in activities.chain(["faults hit".to_owned(), "resets".to_owned()]) {
        assert!(counts.get(&what).is_some_and(|&count| count > 0), "none of: {what}");
    }
    footprint::assert_flat(&samples, PARTS);
}

#[tokio::test]
async fn rude_clients_harm_no_polite_one() {
    // In this phase, the clients that send the most do not use TLS, which is slow in a debug build.
    rudeness::soak(&[Phase::one_of_each(2)], Duration::ZERO).await;
}

#[tokio::test]
#[ignore = "it takes 15 minutes"]
async fn a_long_soak_with_rude_clients_harms_no_polite_one() {
    let [first, second, third] = [0, 1, 2].map(Phase::one_of_each);
    rudeness::soak(&[Phase::all_at_once(), first, second, third], long_length()).await;
}

fn long_length() -> Duration {
    setting::<humantime::Duration>("NPUD_TEST_SOAK")
        .map_or(Duration::from_secs(15 * 60), Into::into)
}

/// Gives how often each thing happened, and the daemon's footprint at each tick.
async fn soak(setup: Setup, length: Duration) -> (BTreeMap<String, u64>, Vec<Footprint>) {
    let has_keepers = setup.has_keepers();
    let setup = setup
        .env("NPUD_SIM_DEVICES", CHIPS)
        .env("NPUD_KEEPALIVE_TIME", humantime::format_duration(KEEPALIVE))
        .env("NPUD_LEASE_GRACE_TIME", "1s")
        .env("NPUD_LOG", "info,audit=off");
    let mut server = TlsServer::on_all_transports(setup.expecting_warnings()).await;
    if has_keepers {
        crashes::kill_the_daemon_under_load(&mut server, length / 3).await;
    }
    let (daemon, admin) = (&server.daemon, server.daemon.client().await);
    let before = Footprint::of(daemon);

    let mut crowd = Crowd::gather(&server, &admin).await;
    let (mut trouble, mut samples) = (Trouble::new(daemon, &admin, first_seed()), Vec::new());
    let start = Instant::now();
    while start.elapsed() < length || samples.len() < LEAST_TICKS {
        tokio::time::sleep(TICK).await;
        crowd.tend().await;
        trouble.cause(&mut crowd).await;
        samples.push(Footprint::of(daemon));
    }
    let troubles = trouble.end();
    let work = crowd.dismiss().await;
    println!("{SEATS} clients for {length:?}, seed {}\n{troubles:?}\n{work:#?}", first_seed());
    assert!(work.contains_key("streams on rings") && work.contains_key("streams on Submit"));

    footprint::assert_returns_to(before, daemon, &admin).await;
    server.daemon.stop().await;
    let troubles = troubles.into_iter().map(|(what, count)| (what.to_owned(), count));
    (troubles.chain(work).collect(), samples)
}
