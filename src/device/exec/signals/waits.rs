//! Waits for signal words. The worker of a word's chip holds them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::device::command::{Condition, Place};
use crate::device::memory::Buffer;
use crate::error::{Because, Error, Reason, Result};

/// Kernels and other processes write words too, so waits are polled, less often as they get older.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(10);
/// Polling takes at most 1/30 of the worker's time.
const POLLING_SHARE: u32 = 30;
/// But the interval is never longer than this, or a dead peer or a deadline would be noticed late.
const LONGEST_DELAY: Duration = Duration::from_millis(250);
/// Reading a gap of this size costs less than a second call that skips it.
const GAP_BYTES: u64 = 64 << 10;
const WINDOW_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Waits {
    /// The key is the buffer's address.
    watched: HashMap<u64, Watched>,
    next_poll: Option<Instant>,
    newest_wait: Option<Instant>,
    scratch: Vec<[u8; 4]>,
}

struct Watched {
    buffer: Arc<Buffer>,
    by_offset: BTreeMap<u64, Vec<Waiter>>,
}

struct Waiter {
    comparison: fn(&i32, &i32) -> bool,
    value: i32,
    deadline: Option<Instant>,
    reply: oneshot::Sender<Result<i32>>,
}

/// The result of reading a word.
struct Reading<'a> {
    word: Result<i32>,
    /// If this is set, a wait that the word does not satisfy now fails with it.
    ended: Option<&'a Error>,
    now: Instant,
}

impl Waits {
    pub fn add(
        &mut self,
        Condition { word, comparison, value, timeout }: Condition,
        reply: oneshot::Sender<Result<i32>>,
    ) {
        let now = Instant::now();
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        let waiter = Waiter { comparison, value, deadline, reply };
        let ended = word.buffer.waits_ended.get();
        if let Some(outcome) = waiter.outcome(&Reading { word: word.read_word(), ended, now }) {
            // The buffer is released first, so that a `Free` after the reply really frees it.
            drop(word);
            return drop(waiter.reply.send(outcome));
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

    /// Wakes the waits on a word that the daemon has just updated. `value` is called only if
    /// there are such waits.
    pub fn notify(&mut self, word: &Place, value: impl FnOnce() -> Result<i32>) {
        let key = word.buffer.address();
        let Some(watched) = self.watched.get_mut(&key) else { return };
        let Some(waiters) = watched.by_offset.get_mut(&word.offset) else { return };
        settle(waiters, &Reading { word: value(), ended: None, now: Instant::now() });
        if waiters.is_empty() {
            watched.by_offset.remove(&word.offset);
        }
        if watched.by_offset.is_empty() {
            self.watched.remove(&key);
        }
    }

    /// Checks each wait in `range` a last time, and fails it if it is not satisfied.
    pub fn end(&mut self, buffer: u64, range: std::ops::Range<u64>, cause: &Error) {
        let Some(watched) = self.watched.get_mut(&buffer) else { return };
        for (&offset, waiters) in watched.by_offset.range_mut(range) {
            let word = Place { buffer: watched.buffer.clone(), offset }.read_word();
            settle(waiters, &Reading { word, ended: Some(cause), now: Instant::now() });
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
        // This is loaded before the words are read, so that the last write is seen.
        let ended = self.buffer.waits_ended.get();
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
                settle(waiters, &Reading { word, ended, now });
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
    fn outcome(&self, reading: &Reading<'_>) -> Option<Result<i32>> {
        match &reading.word {
            Ok(word) if !(self.comparison)(word, &self.value) => {
                let late = || {
                    self.deadline
                        .filter(|&deadline| deadline <= reading.now)
                        .map(|_| timed_out(*word))
                };
                reading.ended.cloned().or_else(late).map(Err)
            }
            outcome => Some(outcome.clone()),
        }
    }
}

/// Answers the waiters that `reading` ends, and removes those whose callers have left.
fn settle(waiters: &mut Vec<Waiter>, reading: &Reading<'_>) {
    let ends = |waiter: &mut Waiter| waiter.reply.is_closed() || waiter.outcome(reading).is_some();
    for waiter in waiters.extract_if(.., ends) {
        if let Some(outcome) = waiter.outcome(reading) {
            let _ = waiter.reply.send(outcome);
        }
    }
}

fn timed_out(word: i32) -> Error {
    let message = format!("the wait timed out with the word at {word}");
    Reason::WaitTimeout.because(message).with("value", word)
}
