//! What a thread does between two polls, when a sleep and a wake-up would cost more than the wait.
//!
//! A yield takes as long as a small command, even if no other thread runs. So a wait starts by
//! busy-polling, as long as recent replies arrived within that time. They cannot if the replying
//! thread needs this core.

use std::time::{Duration, Instant};

const BUSY_POLL: Duration = Duration::from_micros(8);
/// The most waits in a row that yield at once, before busy-polling is tried again.
const LONGEST_PENALTY: u32 = 256;
/// A yield that takes this long has lost a time slice. A sleeping thread would have woken sooner.
const LOST_SLICE: Duration = Duration::from_micros(1500);
/// After two lost slices within this time, the thread does not spin for the same length of time.
const CONTENDED: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Spinner {
    wait: Wait,
    penalty: u32,
    penalty_left: u32,
    lost_a_slice: Option<Instant>,
    contended_until: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
enum Wait {
    #[default]
    Over,
    BusyUntil(Instant),
    Yielding,
}

impl Spinner {
    /// Whether other threads need the core so much that this thread should sleep instead.
    pub fn is_contended(&self, now: Instant) -> bool {
        self.contended_until.is_some_and(|end| now < end)
    }

    /// Whether this wait has stopped busy-polling.
    pub fn is_yielding(&self) -> bool {
        matches!(self.wait, Wait::Yielding)
    }

    /// Call this when a poll has found nothing.
    pub fn pause(&mut self, now: Instant) {
        if self.must_yield(now) {
            std::thread::yield_now();
            self.note_yield(now, Instant::now());
        } else {
            std::hint::spin_loop();
        }
    }

    /// Call this when a poll has found something, or when the thread stops polling.
    #[inline]
    pub fn end_wait(&mut self) {
        if let Wait::BusyUntil(_) = std::mem::take(&mut self.wait) {
            self.penalty /= 2;
        }
    }

    fn must_yield(&mut self, now: Instant) -> bool {
        self.wait = match self.wait {
            Wait::Over if self.penalty_left == 0 => Wait::BusyUntil(now + BUSY_POLL),
            Wait::Over => {
                self.penalty_left -= 1;
                Wait::Yielding
            }
            Wait::BusyUntil(end) if end <= now => {
                self.penalty = (4 * self.penalty).clamp(1, LONGEST_PENALTY);
                self.penalty_left = self.penalty;
                Wait::Yielding
            }
            unchanged => unchanged,
        };
        self.is_yielding()
    }

    fn note_yield(&mut self, start: Instant, end: Instant) {
        if end - start >= LOST_SLICE
            && self.lost_a_slice.replace(end).is_some_and(|earlier| end - earlier < CONTENDED)
        {
            self.contended_until = Some(end + CONTENDED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `count` waits of that length began with a yield.
    fn early_yields(spinner: &mut Spinner, count: usize, length: Duration) -> usize {
        let now = Instant::now();
        let wait = |_: &usize| {
            let yields_at_once = spinner.must_yield(now);
            spinner.must_yield(now + length);
            spinner.end_wait();
            yields_at_once
        };
        (0..count).filter(wait).count()
    }

    #[test]
    fn it_holds_the_core_only_while_answers_come_quickly() {
        let mut spinner = Spinner::default();
        assert_eq!(early_yields(&mut spinner, 1000, BUSY_POLL / 2), 0);
        assert_eq!(early_yields(&mut spinner, 1000, BUSY_POLL), 992);
        assert!(early_yields(&mut spinner, 1000, BUSY_POLL / 2) <= LONGEST_PENALTY as usize);
        assert_eq!(early_yields(&mut spinner, 1000, BUSY_POLL / 2), 0);
    }

    #[test]
    fn two_lost_slices_close_together_stop_it_for_a_while() {
        let (mut spinner, mut now) = (Spinner::default(), Instant::now());
        for (gap, is_contended) in [(CONTENDED, false), (CONTENDED, false), (Duration::ZERO, true)]
        {
            now += gap + LOST_SLICE;
            spinner.note_yield(now - LOST_SLICE, now);
            assert_eq!(spinner.is_contended(now), is_contended);
        }
        assert!(!spinner.is_contended(now + CONTENDED));
    }
}
