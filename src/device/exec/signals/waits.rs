//! Waits for signal words. The worker of a word's chip holds them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::device::command::{Condition, Place};
use crate::device::memory::Buffer;
use crate::device::turns::FairQueue;
use crate::error::{Because, Error, Reason, Result};

/// Kernels and other processes write words too, so waits are polled, less often as they get older.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(10);
/// Polling takes at most 1/30 of the worker's time.
const POLLING_SHARE: u32 = 30;
/// But the interval is never longer than this, or a dead peer or a deadline would be noticed late.
const LONGEST_DELAY: Duration = Duration::from_millis(250);
/// The worker reads words for about this long, and then gives the lanes their turns.
const TURN: Duration = Duration::from_micros(200);
/// Reading a gap of this size costs less than a second call that skips it.
const GAP_BYTES: u64 = 64 << 10;
const WINDOW_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Waits {
    /// The waits whose words have not been read yet.
    new: FairQueue<Waiter>,
    /// The key is the word's position.
    pending: BTreeMap<u64, Vec<Waiter>>,
    /// A poll in progress continues at this position, and has taken this much time so far.
    poll: Option<(u64, Duration)>,
    next_poll: Option<Instant>,
    newest_wait: Option<Instant>,
    scratch: Vec<[u8; 4]>,
}

pub struct Waiter {
    /// The wait's condition holds the buffer. A waiter that is no longer needed must not hold it too.
    buffer: Weak<Buffer>,
    position: u64,
    comparison: fn(&i32, &i32) -> bool,
    value: i32,
    deadline: Option<Instant>,
    /// If this is set, the wait fails with it unless its first read satisfies it.
    ended: Option<Error>,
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
    pub fn add(&mut self, owner: u64, waiters: Vec<Waiter>) {
        waiters.into_iter().for_each(|waiter| _ = self.new.push(owner, waiter));
    }

    /// Wakes the waits on a word that the daemon has just updated. `value` is called only if
    /// there are such waits.
    pub fn notify(&mut self, word: &Place, value: impl FnOnce() -> Result<i32>) {
        if self.pending.contains_key(&word.position()) {
            self.settle(
                word.position(),
                &Reading { word: value(), ended: None, now: Instant::now() },
            );
        }
    }

    /// Fails each wait for a word at one of these positions, unless one last read satisfies it.
    pub fn end(&mut self, positions: Range<u64>, cause: &Error) {
        let pending = self.pending.range_mut(positions.clone()).flat_map(|(_, waiters)| waiters);
        for waiter in
            pending.chain(self.new.iter_mut().filter(|it| positions.contains(&it.position)))
        {
            waiter.ended.get_or_insert_with(|| cause.clone());
        }
        self.next_poll = Some(Instant::now());
    }

    pub fn next_poll(&self) -> Option<Instant> {
        self.next_poll
    }

    /// Reads words for one turn. Returns whether more of them should be read without a pause.
    pub fn advance(&mut self, now: Instant) -> bool {
        self.read_new(now);
        if self.poll.is_none() && self.next_poll.take_if(|due| *due <= now).is_some() {
            self.poll = Some((0, Duration::ZERO));
        }
        if let Some((position, spent)) = self.poll.take() {
            self.continue_poll(position, spent);
        }
        self.poll.is_some() || !self.new.is_empty()
    }

    /// A signal should find the waits that were sent before it, so this also runs before each update.
    pub fn read_new(&mut self, now: Instant) {
        while let Some(waiter) = self.new.pop() {
            if let Some(word) = waiter.place() {
                // A test of a freed buffer still gets its answer. Only a later poll looks at the writers.
                let ended = word.buffer.waits_ended.get().cloned();
                // If the buffer is not mapped yet, a poll makes the first read.
                let value = word.buffer.pin_soon().transpose().map(|pin| word.read_word(&pin?));
                let reading = value.map(|word| Reading { word, ended: ended.as_ref(), now });
                // The buffer is released first, so that a `Free` after the reply really frees it.
                drop(word);
                match reading.and_then(|reading| waiter.outcome(&reading)) {
                    Some(outcome) => drop(waiter.reply.send(outcome)),
                    None => {
                        self.pending.entry(waiter.position).or_default().push(waiter);
                        self.newest_wait = Some(now);
                        self.next_poll.get_or_insert(now + SHORTEST_INTERVAL);
                    }
                }
            }
            if !self.new.is_empty() && now.elapsed() > TURN {
                break;
            }
        }
    }

    fn continue_poll(&mut self, mut position: u64, spent: Duration) {
        let start = Instant::now();
        while let Some(next) = self.read_window(position, start) {
            position = next;
            if start.elapsed() > TURN {
                self.poll = Some((position, spent + start.elapsed()));
                return;
            }
        }
        let age = self.newest_wait.map_or(Duration::ZERO, |newest| start - newest);
        let affordable = ((spent + start.elapsed()) * POLLING_SHARE).min(LONGEST_DELAY);
        let interval = (age / 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL).max(affordable);
        self.next_poll = (!self.pending.is_empty()).then(|| Instant::now() + interval);
    }

    /// Reads the next awaited words from `from` on, with one copy. Returns where to continue.
    fn read_window(&mut self, from: u64, now: Instant) -> Option<u64> {
        let (&first, waiters) = self.pending.range(from..).next()?;
        let Some(start) = waiters.iter().find_map(Waiter::place) else {
            self.pending.remove(&first);
            return Some(first);
        };
        let end = (start.buffer.position() + start.buffer.size).min(first + WINDOW_BYTES);
        let mut positions = vec![first];
        for (&position, waiters) in self.pending.range(first + 1..end) {
            let is_same_buffer =
                waiters.iter().all(|it| it.buffer.as_ptr() == Arc::as_ptr(&start.buffer));
            if !is_same_buffer || position - positions[positions.len() - 1] > GAP_BYTES {
                break;
            }
            positions.push(position);
        }
        let (index, last) = (
            |it: u64| usize::try_from((it - first) / 4).unwrap_or_default(),
            positions[positions.len() - 1],
        );
        self.scratch.resize(self.scratch.len().max(index(last) + 1), [0; 4]);
        let ended = start.buffer.end_of_waits();
        let Some(pin) = start.buffer.pin_soon().transpose() else { return Some(last + 1) };
        let read = pin
            .and_then(|pin| start.read_now(&pin, self.scratch[..=index(last)].as_flattened_mut()));
        drop(start);
        for position in positions {
            let word = read.clone().map(|()| i32::from_le_bytes(self.scratch[index(position)]));
            self.settle(position, &Reading { word, ended: ended.as_ref(), now });
        }
        Some(last + 1)
    }

    /// Answers the waiters that `reading` ends, and removes those whose callers have left.
    fn settle(&mut self, position: u64, reading: &Reading<'_>) {
        let Some(waiters) = self.pending.get_mut(&position) else { return };
        for waiter in
            waiters.extract_if(.., |it| it.reply.is_closed() || it.outcome(reading).is_some())
        {
            waiter.outcome(reading).map(|outcome| waiter.reply.send(outcome));
        }
        if waiters.is_empty() {
            self.pending.remove(&position);
        }
    }
}

impl Waiter {
    pub fn new(condition: &Condition, now: Instant, reply: oneshot::Sender<Result<i32>>) -> Self {
        let Condition { ref word, comparison, value, timeout, .. } = *condition;
        let (buffer, deadline) =
            (Arc::downgrade(&word.buffer), timeout.and_then(|it| now.checked_add(it)));
        Self { buffer, position: word.position(), comparison, value, deadline, ended: None, reply }
    }

    /// Returns `None` if nobody needs the answer any more.
    fn place(&self) -> Option<Place> {
        let buffer = Some(&self.buffer).filter(|_| !self.reply.is_closed())?.upgrade()?;
        Some(Place { offset: self.position - buffer.position(), buffer })
    }

    fn outcome(&self, reading: &Reading<'_>) -> Option<Result<i32>> {
        match &reading.word {
            Ok(word) if !(self.comparison)(word, &self.value) => {
                let late =
                    || self.deadline.filter(|&it| it <= reading.now).map(|_| timed_out(*word));
                self.ended.as_ref().or(reading.ended).cloned().or_else(late).map(Err)
            }
            outcome => Some(outcome.clone()),
        }
    }
}

fn timed_out(word: i32) -> Error {
    let message = format!("the wait timed out with the word at {word}");
    Reason::WaitTimeout.because(message).with("value", word)
}
