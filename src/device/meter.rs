//! How much work each chip and each tenant has. A lane reports once a turn, not once a command.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use prometheus::{Histogram, IntCounter};

use super::{Chip, Tenant};
use crate::error::Error;
use crate::metrics;

/// A lane times one command at a time, and at most one in this period.
const SAMPLE_PERIOD: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct TenantMeter {
    pub queued: AtomicU64,
    pub completed: AtomicU64,
}

pub struct ChipMeter {
    pub queued: AtomicU64,
    pub completed: IntCounter,
    dropped: IntCounter,
    duration: Histogram,
}

impl ChipMeter {
    pub fn new(device: u32) -> Self {
        let labels = [device.to_string()];
        Self {
            queued: AtomicU64::new(0),
            completed: metrics::COMMANDS_COMPLETED.with_label_values(&labels),
            dropped: metrics::COMMANDS_DROPPED.with_label_values(&labels),
            duration: metrics::COMMAND_DURATION.with_label_values(&labels),
        }
    }
}

#[derive(Default)]
pub struct LaneMeter {
    /// As last reported.
    queued: u64,
    /// How many more commands must complete for the timed one to have.
    timed_ahead: Option<u64>,
    timed_since: Option<Instant>,
}

#[derive(Clone, Copy)]
pub struct Counts {
    pub queued: u64,
    /// Since the last report.
    pub completed: u64,
}

impl LaneMeter {
    /// `now` is the start of the turn, so a duration is exact to within a turn.
    #[inline]
    pub fn note(&mut self, chip: &Chip, tenant: &Tenant, counts: Counts, now: Instant) {
        if counts.queued == self.queued && counts.completed == 0 {
            return;
        }
        let taken = counts.queued + counts.completed;
        if self.timed_ahead.is_none()
            && taken > self.queued
            && self.timed_since.is_none_or(|since| now - since >= SAMPLE_PERIOD)
        {
            (self.timed_ahead, self.timed_since) = (Some(taken), Some(now));
        }
        self.timed_ahead = self.timed_ahead.map(|ahead| ahead.saturating_sub(counts.completed));
        if self.timed_ahead.take_if(|ahead| *ahead == 0).is_some()
            && let Some(since) = self.timed_since
        {
            chip.meter.duration.observe((now - since).as_secs_f64());
        }
        self.report(chip, tenant, counts);
    }

    /// Everything that is queued is about to be dropped.
    pub fn note_failure(&mut self, chip: &Chip, tenant: &Tenant, counts: Counts, error: &Error) {
        self.timed_ahead = None;
        self.report(chip, tenant, Counts { queued: 0, ..counts });
        chip.health.suspect(error);
        if counts.queued > 0 {
            chip.meter.dropped.inc_by(counts.queued);
            let labels = [&chip.id.to_string(), error.reason()];
            metrics::STREAM_FAILURES.with_label_values(&labels).inc();
        }
    }

    fn report(&mut self, chip: &Chip, tenant: &Tenant, Counts { queued, completed }: Counts) {
        let change = queued.wrapping_sub(std::mem::replace(&mut self.queued, queued));
        if change != 0 {
            chip.meter.queued.fetch_add(change, Ordering::Relaxed);
            tenant.meter.queued.fetch_add(change, Ordering::Relaxed);
        }
        if completed != 0 {
            chip.meter.completed.inc_by(completed);
            tenant.meter.completed.fetch_add(completed, Ordering::Relaxed);
        }
    }
}
