//! Counts the commands and the busy time of each chip and scheduling group.
//! A lane reports once a turn, not once a command.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::Lane;
use crate::error::Error;
use crate::metrics;

/// A lane times one command at a time, and at most one in this period.
const SAMPLE_PERIOD: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct LaneMeter {
    /// The number of unfinished jobs at the last report.
    queued: u64,
    /// The number of commands that must still complete, up to the timed one.
    timed_ahead: Option<u64>,
    timed_since: Option<Instant>,
    /// Whether the lane had work on the device at the last report.
    is_busy: bool,
}

impl Lane {
    fn unfinished(&self) -> u64 {
        (self.waiting.len() + self.issued.len()) as u64
    }

    /// `now` is the start of the turn, so a duration is exact to within one turn.
    #[inline]
    pub(super) fn update_meter(&mut self, now: Instant) {
        self.set_busy(!self.is_idle() && self.unfinished() > 0, now);
        let (queued, completed, meter) =
            (self.unfinished(), self.reporter.uncounted, &mut self.meter);
        if queued == meter.queued && completed == 0 {
            return;
        }
        if meter.timed_ahead.is_none()
            && queued + completed > meter.queued
            && meter.timed_since.is_none_or(|since| now - since >= SAMPLE_PERIOD)
        {
            (meter.timed_ahead, meter.timed_since) = (Some(queued + completed), Some(now));
        }
        meter.timed_ahead = meter.timed_ahead.map(|ahead| ahead.saturating_sub(completed));
        if let (Some(_), Some(since)) =
            (meter.timed_ahead.take_if(|it| *it == 0), meter.timed_since)
        {
            self.chip.meter.duration.observe((now - since).as_secs_f64());
        }
        self.report_counts(queued);
    }

    /// Call this before the unfinished jobs are dropped.
    pub(super) fn meter_failure(&mut self, error: &Error) {
        self.meter.timed_ahead = None;
        self.set_busy(false, Instant::now());
        self.report_counts(0);
        self.chip.health.suspect(error);
        if self.unfinished() > 0 {
            self.chip.meter.dropped.inc_by(self.unfinished());
            let labels = [&self.chip.id.to_string(), error.reason().as_str()];
            metrics::STREAM_FAILURES.with_label_values(&labels).inc();
        }
    }

    #[inline]
    fn set_busy(&mut self, is_busy: bool, now: Instant) {
        if std::mem::replace(&mut self.meter.is_busy, is_busy) == is_busy {
            return;
        }
        self.chip.meter.busy.change(is_busy, now.into_std());
        let mut of_user = self.group.user_busy.get().into_iter().flat_map(|times| times.iter());
        if let Some((_, time)) = of_user.find(|(chip, _)| *chip == self.chip.id) {
            time.change(is_busy, now.into_std());
        }
    }

    fn report_counts(&mut self, queued: u64) {
        let change = queued.wrapping_sub(std::mem::replace(&mut self.meter.queued, queued));
        if change != 0 {
            self.chip.meter.queued.fetch_add(change, Ordering::Relaxed);
            self.group.queued_commands.fetch_add(change, Ordering::Relaxed);
        }
        if let completed @ 1.. = std::mem::take(&mut self.reporter.uncounted) {
            self.chip.meter.completed.inc_by(completed);
            self.group.completed_commands.fetch_add(completed, Ordering::Relaxed);
        }
    }
}
