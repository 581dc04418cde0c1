//! Signal words. A word's own worker applies its updates one at a time, and holds its waits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::{Buffer, Comparison, Place, Update, UpdateOp, Wait};
use crate::error::{Code, Error, Result};

/// Kernels and other processes write words too, so waits are polled: soon at first, then less often.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(10);
/// Polling takes at most one part in this many of the worker's time.
const POLLING_SHARE: u32 = 25;
/// Words this close together are read in one copy.
const WINDOW_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Words {
    /// By the buffer's address.
    watched: HashMap<u64, Watched>,
    next_poll: Option<Instant>,
    newest_wait: Option<Instant>,
}

struct Watched {
    /// The one reference for all the buffer's waits.
    buffer: Arc<Buffer>,
    by_offset: BTreeMap<u64, Vec<Waiter>>,
}

struct Waiter {
    comparison: Comparison,
    value: i32,
    deadline: Option<Instant>,
    reply: oneshot::Sender<Result<i32>>,
}

impl Words {
    pub fn update(&mut self, Update { word, op, value }: &Update) -> Result<()> {
        let value = match op {
            UpdateOp::Set => *value,
            UpdateOp::Add => read_word(word)?.wrapping_add(*value),
        };
        word.write_now(&value.to_le_bytes())?;
        let key = word.buffer.address();
        if let Some(watched) = self.watched.get_mut(&key)
            && let Some(waiters) = watched.by_offset.get_mut(&word.offset)
        {
            settle(waiters, &Ok(value), Instant::now());
            if waiters.is_empty() {
                watched.by_offset.remove(&word.offset);
            }
            if watched.by_offset.is_empty() {
                self.watched.remove(&key);
            }
        }
        Ok(())
    }

    pub fn wait(
        &mut self,
        Wait { word, comparison, value, timeout }: Wait,
        reply: oneshot::Sender<Result<i32>>,
    ) {
        let now = Instant::now();
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        let waiter = Waiter { comparison, value, deadline, reply };
        let seen = read_word(&word);
        if let Some(outcome) = waiter.outcome(&seen, now) {
            drop(word);
            let _ = waiter.reply.send(outcome);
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

    pub fn next_poll(&self) -> Option<Instant> {
        self.next_poll
    }

    pub fn poll_if_due(&mut self, now: Instant) {
        if self.next_poll.is_none_or(|due| now < due) {
            return;
        }
        self.watched.retain(|_, watched| watched.poll(now));
        let age = self.newest_wait.map_or(Duration::ZERO, |newest| now - newest);
        let interval =
            (age / 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL).max(now.elapsed() * POLLING_SHARE);
        self.next_poll = (!self.watched.is_empty()).then(|| now + interval);
    }
}

impl Watched {
    /// Returns whether any wait is left.
    fn poll(&mut self, now: Instant) -> bool {
        // With no handle, attachment or queued command left, nothing can write the buffer again.
        // This is checked before the last read, so that the last write is seen.
        let abandoned = Arc::strong_count(&self.buffer) == 1;
        let offsets: Vec<u64> = self.by_offset.keys().copied().collect();
        let mut waiters = self.by_offset.values_mut();
        let mut rest = offsets.as_slice();
        while let Some(&start) = rest.first() {
            let (window, later) =
                rest.split_at(rest.partition_point(|offset| offset - start < WINDOW_BYTES));
            let index = |offset: u64| usize::try_from((offset - start) / 4).unwrap_or_default();
            let mut words = vec![[0; 4]; index(window[window.len() - 1]) + 1];
            let read = Place { buffer: self.buffer.clone(), offset: start }
                .read_now(words.as_flattened_mut());
            for (&offset, waiters) in window.iter().zip(&mut waiters) {
                settle(
                    waiters,
                    &read.clone().map(|()| i32::from_le_bytes(words[index(offset)])),
                    now,
                );
                if abandoned {
                    settle(waiters, &Err(freed()), now);
                }
            }
            rest = later;
        }
        self.by_offset.retain(|_, waiters| !waiters.is_empty());
        !self.by_offset.is_empty()
    }
}

impl Waiter {
    fn outcome(&self, seen: &Result<i32>, now: Instant) -> Option<Result<i32>> {
        match seen {
            Ok(word) if !(self.comparison)(word, &self.value) => {
                self.deadline.filter(|&deadline| deadline <= now).map(|_| Err(timed_out(*word)))
            }
            outcome => Some(outcome.clone()),
        }
    }
}

/// Answers the waiters that `seen` ends, and forgets those who have left.
fn settle(waiters: &mut Vec<Waiter>, seen: &Result<i32>, now: Instant) {
    let ends =
        |waiter: &mut Waiter| waiter.reply.is_closed() || waiter.outcome(seen, now).is_some();
    for waiter in waiters.extract_if(.., ends) {
        if let Some(outcome) = waiter.outcome(seen, now) {
            let _ = waiter.reply.send(outcome);
        }
    }
}

fn read_word(word: &Place) -> Result<i32> {
    let mut bytes = [0; 4];
    word.read_now(&mut bytes)?;
    Ok(i32::from_le_bytes(bytes))
}

fn timed_out(word: i32) -> Error {
    Code::DeadlineExceeded
        .because("WAIT_TIMEOUT", format!("the wait timed out with the word at {word}"))
        .with("value", word)
}

fn freed() -> Error {
    Code::Aborted.because("BUFFER_FREED", "the word's buffer was freed, so nothing can signal it")
}
