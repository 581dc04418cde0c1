//! What all the rude clients have: a target, the scale of their acts, and their counts.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::Counts;
use crate::connection::Address;

/// Only a round that hangs takes this long.
pub const ROUND_TIMEOUT: Duration = Duration::from_secs(300);
const ROUNDS: &str = "rounds";

#[derive(Clone)]
pub struct Target {
    pub address: Address,
    /// The chip's physical id.
    pub chip: u32,
    /// Without a module, the flood loads none.
    pub module: Option<Module>,
    /// Counts, sizes and times are divided by this.
    pub shrink: u16,
}

#[derive(Clone)]
pub struct Module {
    pub object: Bytes,
    pub sidecar: Option<String>,
    /// A function that takes one u64 and never ends. Without it, a wait blocks the stalled stream.
    pub hanging_function: Option<&'static str>,
}

pub struct Script {
    pub target: Target,
    counts: Mutex<Counts>,
}

impl Script {
    pub fn new(target: Target) -> Self {
        Self { target, counts: Mutex::default() }
    }

    pub fn count(&self, full: usize) -> usize {
        full.div_ceil(self.target.shrink.into())
    }

    /// Shrinks a size, and rounds it up to whole pages.
    pub fn size(&self, full: usize) -> u64 {
        self.count(full).next_multiple_of(4096) as u64
    }

    pub fn period(&self, full: Duration) -> Duration {
        full / u32::from(self.target.shrink)
    }

    pub fn note(&self, what: &'static str, times: usize) {
        *self.counts.lock().entry(what).or_default() += times;
    }

    pub fn counts(&self) -> Counts {
        self.counts.lock().clone()
    }

    pub fn has_done_a_round(&self) -> bool {
        self.counts.lock().contains_key(ROUNDS)
    }

    /// Repeats `round` until it fails.
    pub async fn repeat(&self, round: impl AsyncFn() -> Result<()>) -> Result<()> {
        loop {
            tokio::time::timeout(ROUND_TIMEOUT, round()).await.context("a round hangs")??;
            self.note(ROUNDS, 1);
        }
    }
}
