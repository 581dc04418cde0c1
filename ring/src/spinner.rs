//! What a thread does between two polls, when a sleep and a wake-up would cost more than the wait.
//!
//! Even a yield that finds no other thread takes as long as a small command. So a wait begins
//! without yielding, for as long as that pays: it cannot if the awaited thread needs this core.

use std::time::{Duration, Instant};

const UNYIELDING: Duration = Duration::from_micros(8);
/// The most waits that yield at once, before the other way is tried again.
const LONGEST_PENALTY: u32 = 256;
/// A yield that takes this long gave a time slice away, which a sleeper would not have waited for.
const LOST_SLICE: Duration = Duration::from_micros(1500);
/// After two of those within this time, the thread should not spin for as long.
const CROWDED: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Spinner {
    wait: Wait,
    penalty: u32,
    penalty_left: u32,
    lost_a_slice: Option<Instant>,
    crowded_until: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
enum Wait {
    #[default]
    Over,
    UnyieldingUntil(Instant),
    Yielding,
}

impl Spinner {
    /// Whether others want the core so much that the thread should sleep instead.
    pub fn is_crowded(&self, now: Instant) -> bool {
        self.crowded_until.is_some_and(|end| now < end)
    }

    /// For when a poll has found nothing.
    pub fn pause(&mut self, now: Instant) {
        if self.must_yield(now) {
            std::thread::yield_now();
            self.note_yield(now, Instant::now());
        } else {
            std::hint::spin_loop();
        }
    }

    /// For when a poll has found something, or the thread gives up.
    #[inline]
    pub fn end_wait(&mut self) {
        if let Wait::UnyieldingUntil(_) = std::mem::take(&mut self.wait) {
            self.penalty /= 2;
        }
    }

    fn must_yield(&mut self, now: Instant) -> bool {
        self.wait = match self.wait {
            Wait::Over if self.penalty_left == 0 => Wait::UnyieldingUntil(now + UNYIELDING),
            Wait::Over => {
                self.penalty_left -= 1;
                Wait::Yielding
            }
            Wait::UnyieldingUntil(end) if end <= now => {
                self.penalty = (4 * self.penalty).clamp(1, LONGEST_PENALTY);
                self.penalty_left = self.penalty;
                Wait::Yielding
            }
            unchanged => unchanged,
        };
        matches!(self.wait, Wait::Yielding)
    }

    fn note_yield(&mut self, start: Instant, end: Instant) {
        if end - start >= LOST_SLICE
            && self.lost_a_slice.replace(end).is_some_and(|earlier| end - earlier < CROWDED)
        {
            self.crowded_until = Some(end + CROWDED);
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
        assert_eq!(early_yields(&mut spinner, 1000, UNYIELDING / 2), 0);
        assert_eq!(early_yields(&mut spinner, 1000, UNYIELDING), 992);
        assert!(early_yields(&mut spinner, 1000, UNYIELDING / 2) <= LONGEST_PENALTY as usize);
        assert_eq!(early_yields(&mut spinner, 1000, UNYIELDING / 2), 0);
    }

    #[test]
    fn two_lost_slices_close_together_stop_it_for_a_while() {
        let (mut spinner, mut now) = (Spinner::default(), Instant::now());
        for (gap, is_crowded) in [(CROWDED, false), (CROWDED, false), (Duration::ZERO, true)] {
            now += gap + LOST_SLICE;
            spinner.note_yield(now - LOST_SLICE, now);
            assert_eq!(spinner.is_crowded(now), is_crowded);
        }
        assert!(!spinner.is_crowded(now + CROWDED));
    }
}
