//! Random calls from several clients over every transport, each checked against a model.
//!
//! `NPUD_TEST_SEQUENCES` sets how many sequences run, and `NPUD_TEST_SEED` the first one's seed.

mod choose;
mod oracle;
mod player;
mod seat;
mod step;
mod wire;

use std::collections::BTreeMap;

use self::choose::Chooser;
use self::player::Player;
use self::step::Step;
use crate::support::*;

const STEPS: usize = 250;
/// A run that meets none of one of these has stopped testing it.
const OUTCOMES: [&str; 14] = [
    "ok",
    "BUFFER_FREED",
    "DEVICE_FAULT",
    "IN_A_SET",
    "LEASE_ENDED",
    "MISALIGNED_WORD",
    "NOT_SHAREABLE",
    "NOT_THE_OWNER",
    "OUT_OF_BOUNDS",
    "OVERLAP",
    "UNKNOWN_HANDLE",
    "UNKNOWN_LEASE",
    "WAIT_TIMEOUT",
    "WRONG_DEVICE",
];

/// Prints a sequence that has failed.
struct History {
    seed: u64,
    steps: Vec<Step>,
}

impl Drop for History {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.steps.iter().enumerate().for_each(|(index, step)| eprintln!("{index}: {step:?}"));
            eprintln!("repeat it with NPUD_TEST_SEED={} NPUD_TEST_SEQUENCES=1", self.seed);
        }
    }
}

async fn play(setup: Setup, seed: u64, outcomes: &mut BTreeMap<String, u64>) {
    // Declared first, so that it is printed below the daemon's log.
    let mut history = History { seed, steps: Vec::new() };
    let (variable, value) = PROFILES[(seed % 4) as usize];
    // Tasks that take a while overlap with what is issued behind them.
    let latency = if (seed + seed / 4).is_multiple_of(2) { "0us" } else { "0us..300us" };
    let setup = setup.env(variable, value).env("NPUD_SIM_LATENCY", latency);
    let server =
        TlsServer::on_all_transports(setup.env("NPUD_SIM_SEED", seed).env("NPUD_LOG", LOG)).await;
    let (mut player, mut random) = (Player::connect(&server).await, fastrand::Rng::with_seed(seed));
    for _ in 0..STEPS {
        let step = Chooser { random: &mut random, model: &player.model }.step();
        history.steps.push(step.clone());
        tokio::time::timeout(2 * TIMEOUT, player.take(step)).await.expect("the step hung");
    }
    for (outcome, count) in player.finish().await {
        *outcomes.entry(outcome).or_default() += count;
    }
    server.daemon.stop().await;
}

/// Each refusal would be an audit line.
const LOG: &str = "info,audit=off";

#[tokio::test]
async fn random_calls_do_what_the_model_says() {
    play_sequences(Setup::default()).await;
}

#[tokio::test]
async fn random_calls_do_the_same_with_keepers() {
    play_sequences(Setup::default().with_keepers()).await;
}

async fn play_sequences(setup: Setup) {
    let (sequences, mut outcomes) = (setting("NPUD_TEST_SEQUENCES").unwrap_or(4), BTreeMap::new());
    for seed in first_seed()..first_seed() + sequences {
        play(setup.clone(), seed, &mut outcomes).await;
    }
    let calls: u64 = outcomes.values().sum();
    println!("{sequences} sequences of {STEPS} steps, {calls} checked outcomes: {outcomes:?}");
    for outcome in OUTCOMES {
        assert!(sequences < 4 || outcomes.contains_key(outcome), "no call ended as {outcome}");
    }
}
