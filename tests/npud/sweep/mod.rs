//! Fails CANN's calls one at a time, under each of the main flows. A run with no fault tells which
//! calls a flow makes.
//!
//! `NPUD_TEST_SWEEP` sets the [`Depth`], and `NPUD_TEST_SEED` what is left to chance.

mod flows;
mod plan;
mod rig;
mod trial;

use fastrand::Rng;
use futures_util::future::LocalBoxFuture;

use self::plan::Depth;
use self::rig::Rig;
use self::trial::Trial;
use crate::support::*;

type Flow = for<'a> fn(&'a Trial<'a>) -> LocalBoxFuture<'a, npud_client::Result<()>>;

fn profiles() -> Vec<Setup> {
    PROFILES.iter().map(|(variable, value)| Setup::default().env(variable, value)).collect()
}

fn keepers() -> Vec<Setup> {
    profiles().into_iter().map(Setup::with_keepers).collect()
}

fn launch_paths() -> Vec<Setup> {
    let paths = npud_acl::LaunchPath::ALL.iter();
    let on_paths = paths.map(|path| Setup::default().env("NPUD_LAUNCH_PATH", path.function()));
    on_paths.chain(profiles().into_iter().skip(1)).collect()
}

async fn sweep(name: &str, flow: Flow, mut setups: Vec<Setup>) {
    let depth = Depth::from_setting();
    let mut random = Rng::with_seed(name.bytes().map(u64::from).sum::<u64>() + first_seed());
    if matches!(depth, Depth::Functions | Depth::Calls) {
        setups = Vec::from_iter(random.choice(setups));
    }
    let (mut armed, mut hit, mut errors, mut refused_releases) = (0, 0, 0, 0);
    for setup in setups {
        let mut rig = Rig::start(setup.clone()).await;
        let mut calls = rig.run(flow, "").await.calls;
        // A quick sweep leaves most of the calls that all flows make to one of them.
        if depth == Depth::Functions && name != "memory" {
            let common = rig.run(|trial| Box::pin(flows::least(trial)), "").await.calls;
            calls.retain(|function, _| !common.contains_key(function) || random.u32(..6) == 0);
        }
        for fault in depth.faults(&rig.daemon, &calls, &mut random) {
            let outcome = rig.run(flow, &fault).await;
            armed += 1;
            hit += u64::from(outcome.was_hit);
            errors += outcome.errors;
            refused_releases += outcome.refused_releases;
            if outcome.is_spent {
                std::mem::replace(&mut rig, Rig::start(setup.clone()).await).daemon.discard().await;
            }
        }
        rig.finish().await;
    }
    println!(
        "{name}: {armed} faults armed, {hit} hit, {errors} errors reported, \
         {refused_releases} releases refused"
    );
    // How often a flow polls, or switches contexts, differs from run to run.
    let is_one_case = matches!(&depth, Depth::Containing(text) if !text.is_empty());
    assert!(armed > 0, "NPUD_TEST_SWEEP matches no fault of this flow");
    assert!(is_one_case || 2 * hit > armed);
}

macro_rules! sweeps {
    ($($flow:ident on $setups:ident,)*) => {
        $(#[tokio::test]
        async fn $flow() {
            sweep(stringify!($flow), |trial| Box::pin(flows::$flow(trial)), $setups()).await;
        })*
    };
}

mod with_keepers {
    use super::*;

    sweeps! {
        memory on keepers,
        copies on keepers,
        launches on keepers,
        signals on keepers,
        sharing on keepers,
        sets on keepers,
    }
}

sweeps! {
    memory on profiles,
    copies on profiles,
    launches on launch_paths,
    stopped_kernels on profiles,
    streams_and_events on profiles,
    signals on profiles,
    sharing on profiles,
    publications on profiles,
    sets on profiles,
    teams on profiles,
    host_buffers on profiles,
    large_transfers on profiles,
    opening_and_closing on profiles,
}

#[tokio::test]
async fn a_daemon_that_starts_under_a_fault_serves_or_says_why_not() {
    let under = |fault: &str| Setup::default().env("NPUD_SIM_FAULTS", fault).expecting_warnings();
    // Any rule makes the simulator count.
    let daemon = under("aclInit:1:delay=0s").start().await;
    let calls = daemon.disarm();
    daemon.stop().await;
    let (mut served, mut refused) = (0, 0);
    for (function, count) in calls {
        let every_call = Depth::from_setting() != Depth::Functions;
        for nth in 1..=if every_call { count } else { 1 } {
            match under(&format!("{function}:{nth}:fail=507000")).try_start().await {
                Ok(daemon) => {
                    daemon.disarm();
                    for chip in [0, 1] {
                        assert_serves(&daemon.client().await.physical_device(chip)).await;
                    }
                    daemon.stop().await;
                    served += 1;
                }
                Err(log) => {
                    says(&log, &[&function, "507000"]);
                    refused += 1;
                }
            }
        }
    }
    println!("starting: {served} faults were served through, and {refused} refused");
    assert!(served > 0 && refused > 0);
}
