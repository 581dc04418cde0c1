//! Runs a flow under one fault, and checks what the daemon is left with.

use std::cell::Cell;
use std::collections::BTreeMap;

use npud_client::Client;

use super::Flow;
use super::trial::Trial;
use crate::support::*;

/// Between runs its chips are closed, so that each run makes the same calls.
pub struct Rig {
    pub daemon: Daemon,
    admin: Client,
    descriptors: u64,
    /// How many earlier runs' violations have been explained.
    known_leaks: Cell<usize>,
}

pub struct Outcome {
    pub calls: BTreeMap<String, u64>,
    pub was_hit: bool,
    pub errors: u64,
    pub refused_releases: u64,
    /// The daemon has lost a chip, or cannot close one.
    pub is_spent: bool,
}

/// Whether it keeps threads from leaving their contexts, so that no chip can close fully.
fn traps_threads(fault: &str) -> bool {
    // A thread leaves by entering the default context, so it needs both calls.
    let functions = ["aclrtSetCurrentContext:", "aclrtGetCurrentContext:"];
    functions.iter().any(|function| fault.starts_with(function)) && fault.contains('+')
}

struct NameOnPanic<'a>(&'a str);

impl Drop for NameOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("under the fault {:?}; NPUD_TEST_SWEEP with that value repeats it", self.0);
        }
    }
}

impl Rig {
    pub async fn start(setup: Setup) -> Self {
        let daemon = setup.env("NPUD_LOG", "info,audit=off").expecting_warnings().start().await;
        let admin = daemon.client().await;
        Self { descriptors: daemon.descriptors(), daemon, admin, known_leaks: Cell::new(0) }
    }

    pub async fn finish(self) {
        if self.known_leaks.get() > 0 {
            self.daemon.discard().await
        } else {
            self.daemon.stop().await
        }
    }

    pub async fn run(&self, flow: Flow, fault: &str) -> Outcome {
        let _named = NameOnPanic(fault);
        let run = self.run_and_check(flow, fault);
        tokio::time::timeout(3 * TIMEOUT, run).await.expect("the flow hung")
    }

    async fn run_and_check(&self, flow: Flow, fault: &str) -> Outcome {
        let (daemon, log_start) = (&self.daemon, self.daemon.log().len());
        let (client, errors, calls) = (daemon.client().await, 0.into(), None.into());
        let trial = Trial { daemon, client, fault, errors, calls };
        daemon.inject(fault);
        if let Err(error) = flow(&trial).await {
            trial.accept(&error);
        }
        self.admin.end_lease(trial.client.identity().lease).await.unwrap();
        // The fault may be in the clean-up, or in the closing. One that lasts may hold that up.
        let has_closed = self.close_chips().await;
        trial.disarm();
        let (loses_a_chip, Trial { client, errors, calls, .. }) = (trial.loses_a_chip(), trial);
        drop(client);
        let was_reset =
            !loses_a_chip && daemon.log()[log_start..].contains("the runtime has failed");
        // The daemon opens such a chip again by itself.
        within(TIMEOUT, "the chips' recovery", async || {
            !was_reset
                || self.admin.devices().await.unwrap().iter().all(|chip| chip.error.is_none())
        })
        .await;
        if !has_closed || was_reset {
            within(TIMEOUT, "the chips' closing", async || self.close_chips().await).await;
        }

        let refused_releases = self.check_leaks(fault, &daemon.log()[log_start..]);
        let is_spent = loses_a_chip || traps_threads(fault) || daemon.live("open_device") > 0;
        // Otherwise the next run shows that.
        if is_spent {
            assert_serves(&daemon.client().await.physical_device(1)).await;
        } else {
            wait_until_quotas_are_unused(&self.admin).await;
            let are_back = async || daemon.descriptors() <= self.descriptors;
            within(TIMEOUT, "the descriptors' return", are_back).await;
        }
        let calls = calls.into_inner().unwrap();
        let was_hit = fault.split_once(':').is_some_and(|(function, rest)| {
            let nth = rest.split([':', '+']).next().unwrap().parse().unwrap();
            calls.get(function).is_some_and(|&count| count >= nth)
        });
        Outcome { calls, was_hit, errors: errors.get(), refused_releases, is_spent }
    }

    /// Returns whether both had emptied.
    async fn close_chips(&self) -> bool {
        let mut have_closed = true;
        for chip in [0, 1].map(|chip| self.admin.physical_device(chip)) {
            // The reset of a drained chip only closes it.
            chip.drain(None).await.unwrap();
            if let Err(error) = chip.reset(false).await {
                assert_eq!(error.reason(), "DEVICE_IN_USE", "{error}");
                have_closed = false;
            }
            chip.undrain().await.unwrap();
        }
        have_closed
    }

    /// Nothing may be left but what the driver refused to release, which the daemon must log.
    /// Gives how many such refusals there were.
    fn check_leaks(&self, fault: &str, log: &str) -> u64 {
        assert!(!log.contains("panicked"));
        let function = fault.split(':').next().unwrap();
        let is_refusal =
            |line: &&str| line.contains("could not release") && line.contains(function);
        let refusals = log.lines().filter(is_refusal).count() as u64;
        let (violations, mut live) = (self.daemon.violations(), self.daemon.live_objects());
        let violations = &violations[self.known_leaks.replace(violations.len())..];
        // That one counts markers that have run.
        live.remove("prof_trace");
        let count =
            |line: &String| line.strip_prefix("leak: ")?.split(' ').next()?.parse::<u64>().ok();
        let is_explained = |line: &str| traps_threads(fault) && line.starts_with("context-held");
        let leaked: Option<u64> =
            violations.iter().filter(|line| !is_explained(line)).map(count).sum();
        assert!(
            leaked.is_some_and(|leaked| leaked + live.values().sum::<u64>() <= refusals),
            "{refusals} releases were refused, which does not explain {violations:?} and {live:?}"
        );
        refusals
    }
}
