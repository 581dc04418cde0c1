//! Waits for signal words, held by the words' own worker.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::{Buffer, Comparison, Place, Wait};
use crate::error::{Code, Error, Result};
use crate::quota::Charge;

/// Kernels and other processes write words too, so waits are polled: soon at first, then less often.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(10);
/// Polling takes at most one part in this many of the worker's time...
const POLLING_SHARE: u32 = 30;
/// ...unless a dead peer or a deadline would then be noticed too late.
const LONGEST_DELAY: Duration = Duration::from_millis(250);
/// A gap this small is cheaper to read than to skip with another call.
const GAP_BYTES: u64 = 64 << 10;
const WINDOW_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Waits {
    /// By the buffer's address.
    watched: HashMap<u64, Watched>,
    next_poll: Option<Instant>,
    newest_wait: Option<Instant>,
    scratch: Vec<[u8; 4]>,
}

struct Watched {
    /// The one reference for all the buffer's waits.
    buffer: Arc<Buffer>,
    by_offset: BTreeMap<u64, Vec<Waiter>>,
}

struct Waiter {
    charge: Option<Charge>,
    comparison: Comparison,
    value: i32,
    deadline: Option<Instant>,
    reply: oneshot::Sender<Result<i32>>,
}

/// What a look at a word found.
struct Sighting<'a> {
    word: Result<i32>,
    /// Why a wait that it does not satisfy never will be.
    hopeless: Option<&'a Error>,
    now: Instant,
}

impl Waits {
    pub fn add(
        &mut self,
        Wait { word, comparison, value, timeout, charge }: Wait,
        reply: oneshot::Sender<Result<i32>>,
    ) {
        let now = Instant::now();
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        let waiter = Waiter { comparison, value, deadline, reply, charge };
        let hopeless = word.buffer.waits_ended.get();
        if let Some(outcome) = waiter.outcome(&Sighting { word: word.read_word(), hopeless, now }) {
            drop(word);
            waiter.answer(outcome);
            return;
        }
        self.watched
            .entry(word.buffer.address())
            .or_insert_with(|| Watched { buffer: word.buffer, by_offset: BTreeMap::new() })
            .by_offset
            .entry(word.offset)
            .or_default()
            .push(waiter);
        self.newest_wait = Some(now);
        self.next_poll.get_or_insert(now + SHORTEST_INTERVAL);
    }

    /// Wakes the waits on a word that the daemon has just updated. `value` is asked for only if
    /// there are any.
    pub fn notify(&mut self, word: &Place, value: impl FnOnce() -> Result<i32>) {
        let key = word.buffer.address();
        let Some(watched) = self.watched.get_mut(&key) else { return };
        let Some(waiters) = watched.by_offset.get_mut(&word.offset) else { return };
        settle(waiters, &Sighting { word: value(), hopeless: None, now: Instant::now() });
        if waiters.is_empty() {
            watched.by_offset.remove(&word.offset);
        }
        if watched.by_offset.is_empty() {
            self.watched.remove(&key);
        }
    }

    /// Gives each wait in `range` of the buffer at that address a last look.
    pub fn end(&mut self, buffer: u64, range: std::ops::Range<u64>, cause: &Error) {
        let Some(watched) = self.watched.get_mut(&buffer) else { return };
        for (&offset, waiters) in watched.by_offset.range_mut(range) {
            let word = Place { buffer: watched.buffer.clone(), offset }.read_word();
            settle(waiters, &Sighting { word, hopeless: Some(cause), now: Instant::now() });
        }
    }

    pub fn next_poll(&self) -> Option<Instant> {
        self.next_poll
    }

    pub fn poll_if_due(&mut self, now: Instant) {
        if self.next_poll.is_none_or(|due| now < due) {
            return;
        }
        self.watched.retain(|_, watched| watched.poll(now, &mut self.scratch));
        let age = self.newest_wait.map_or(Duration::ZERO, |newest| now - newest);
        let affordable = (now.elapsed() * POLLING_SHARE).min(LONGEST_DELAY);
        let interval = (age / 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL).max(affordable);
        self.next_poll = (!self.watched.is_empty()).then(|| Instant::now() + interval);
    }
}

impl Watched {
    /// Returns whether any wait is left.
    fn poll(&mut self, now: Instant, words: &mut Vec<[u8; 4]>) -> bool {
        // With no handle, attachment or queued command left, nothing can write the buffer again.
        // This is checked before the last read, so that the last write is seen.
        let freed = (Arc::strong_count(&self.buffer) == 1).then(freed);
        let hopeless = self.buffer.waits_ended.get().or(freed.as_ref());
        let offsets: Vec<u64> = self.by_offset.keys().copied().collect();
        let mut waiters = self.by_offset.values_mut();
        for window in windows(&offsets) {
            let start = window[0];
            let index = |offset: u64| usize::try_from((offset - start) / 4).unwrap_or_default();
            let length = index(window[window.len() - 1]) + 1;
            words.resize(length.max(words.len()), [0; 4]);
            let read = Place { buffer: self.buffer.clone(), offset: start }
                .read_now(words[..length].as_flattened_mut());
            for (&offset, waiters) in window.iter().zip(&mut waiters) {
                let word = read.clone().map(|()| i32::from_le_bytes(words[index(offset)]));
                settle(waiters, &Sighting { word, hopeless, now });
            }
        }
        self.by_offset.retain(|_, waiters| !waiters.is_empty());
        !self.by_offset.is_empty()
    }
}

/// Groups ascending offsets into runs that are each read with one copy.
fn windows(offsets: &[u64]) -> impl Iterator<Item = &[u64]> {
    offsets.chunk_by(|earlier, later| {
        later - earlier <= GAP_BYTES && earlier / WINDOW_BYTES == later / WINDOW_BYTES
    })
}

impl Waiter {
    /// Its quota is free again by the time that the caller hears.
    fn answer(self, outcome: Result<i32>) {
        drop(self.charge);
        let _ = self.reply.send(outcome);
    }

    fn outcome(&self, sighting: &Sighting<'_>) -> Option<Result<i32>> {
        match &sighting.word {
            Ok(word) if !(self.comparison)(word, &self.value) => {
                let late = || {
                    self.deadline
                        .filter(|&deadline| deadline <= sighting.now)
                        .map(|_| timed_out(*word))
                };
                sighting.hopeless.cloned().or_else(late).map(Err)
            }
            outcome => Some(outcome.clone()),
        }
    }
}

/// Answers the waiters that `sighting` ends, and forgets those who have left.
fn settle(waiters: &mut Vec<Waiter>, sighting: &Sighting<'_>) {
    let ends = |waiter: &mut Waiter| waiter.reply.is_closed() || waiter.outcome(sighting).is_some();
    for waiter in waiters.extract_if(.., ends) {
        if let Some(outcome) = waiter.outcome(sighting) {
            waiter.answer(outcome);
        }
    }
}

fn timed_out(word: i32) -> Error {
    Code::DeadlineExceeded
        .because("WAIT_TIMEOUT", format!("the wait timed out with the word at {word}"))
        .with("value", word)
}

fn freed() -> Error {
    Code::Aborted.because("BUFFER_FREED", "the word's buffer was freed, so nothing can signal it")
}
