//! What goes wrong during a soak.

use std::collections::BTreeMap;

use fastrand::Rng;
use npud_client::Client;

use super::crowd::Crowd;
use super::{KEEPALIVE, RESET_CHIP, SEATS};
use crate::support::*;

/// None is a release: what the driver refuses to release stays, which the sweep covers.
const FAULTS: [(&str, &str); 14] = [
    ("aclrtMemcpyAsync", "fault"),
    ("aclrtMemcpyAsync", "fail=507000"),
    ("aclrtMemcpyAsync", "delay=50ms"),
    ("aclrtMemcpy", "fail=507013"),
    ("aclrtMemsetAsync", "fault"),
    ("aclrtMemset", "fail=507013"),
    ("aclrtLaunchKernelWithHostArgs", "fault"),
    ("aclrtReduceAsync", "fault"),
    ("aclrtRecordEvent", "fault"),
    ("aclrtMalloc", "fail=207001"),
    ("aclrtMallocHost", "fail=207001"),
    ("aclrtCreateStream", "fail=207008"),
    ("aclrtStreamAbort", "delay=400ms"),
    ("aclrtIpcMemSetImportPid", "fail=507899"),
];

pub struct Trouble<'a> {
    daemon: &'a Daemon,
    admin: &'a Client,
    random: Rng,
    /// Each function, and which of its calls.
    armed: Vec<(&'static str, u64)>,
    ticks: u64,
    counts: BTreeMap<&'static str, u64>,
}

impl<'a> Trouble<'a> {
    pub fn new(daemon: &'a Daemon, admin: &'a Client, seed: u64) -> Self {
        let (random, counts) = (Rng::with_seed(seed), BTreeMap::new());
        Self { daemon, admin, random, armed: Vec::new(), ticks: 0, counts }
    }

    fn count(&mut self, what: &'static str, times: impl Into<u64>) {
        *self.counts.entry(what).or_default() += times.into();
    }

    /// Every kind comes within a short run; the seed decides whom it meets.
    pub async fn cause(&mut self, crowd: &mut Crowd<'_>) {
        self.ticks += 1;
        let seat = self.random.u32(..SEATS);
        match self.ticks % 4 {
            0 => self.count("kills", crowd.kill(seat).await),
            2 => {
                let long = self.random.u32(..20) == 0;
                let time = if long { 3 * KEEPALIVE } else { millis(self.random.u64(50..3000)) };
                self.count("stops", crowd.stop(seat, time));
            }
            1 => self.arm(),
            _ if self.ticks % 100 == 11 => {
                let reset = self.admin.physical_device(RESET_CHIP).reset(true).await;
                // A fault may meet the probe that follows it.
                assert!(
                    reset.as_ref().err().is_none_or(|it| it.to_string().contains("injected")),
                    "{reset:?}"
                );
                self.count("resets", true);
            }
            _ => {}
        }
    }

    fn arm(&mut self) {
        self.disarm();
        for _ in 0..2 {
            let ((function, action), nth) =
                (self.random.choice(FAULTS).unwrap(), self.random.u64(1..4));
            self.daemon.inject(&format!("{function}:{nth}:{action}"));
            self.armed.push((function, nth));
        }
    }

    fn disarm(&mut self) {
        let calls = self.daemon.disarm();
        for (function, nth) in std::mem::take(&mut self.armed) {
            self.count("faults hit", calls.get(function).is_some_and(|&count| count >= nth));
        }
    }

    /// Gives how often each kind was caused.
    pub fn end(mut self) -> BTreeMap<&'static str, u64> {
        self.disarm();
        assert!(self.counts["kills"] > 0 && self.counts["stops"] > 0, "{:?}", self.counts);
        self.counts
    }
}
