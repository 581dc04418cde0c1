//! One ring: carries entries from shared memory to its submission, and reports back.
//!
//! The chip's worker drains it while it is busy, so that a command passes through no other thread.
//! A task listens for its bell, takes large entries and backlogs off the worker, and ends it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use npud_ring::{Channel, ClientMessage, Corrupt, Doorbell, Wakeup, segment};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Call;
use super::submission::{Submission, caller_left};
use crate::device::{Feed, Watcher};
use crate::error::{Code, Error, Result};

/// Resolving a longer entry could keep the worker from other tenants.
const WORKER_ENTRY_BYTES: usize = 16 << 10;
const BYTES_PER_PUMP: usize = 16 << 10;
/// What an entry costs beside its bytes, so that a pump takes at most 64.
const ENTRY_COST: usize = BYTES_PER_PUMP / 64;
/// A busy worker leaves this much to the task, and goes on issuing what it has.
const BACKLOG_BYTES: usize = 512;
/// A stuck worker does not ask for the bell.
const STUCK_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Taker {
    IdleWorker,
    BusyWorker,
    Task,
}

/// A ring that its client has not mapped yet.
pub struct RingOffer {
    call: Arc<Call>,
    stream: u64,
    channel: Channel,
    bell: Doorbell,
}

struct Ring {
    /// Absent once the ring has ended.
    state: Mutex<Option<State>>,
    watcher: Watcher,
    /// Whether the worker has it, or is about to.
    watched: AtomicBool,
    needs_task: Notify,
}

struct State {
    submission: Submission,
    channel: Channel,
    /// Of the ring itself.
    waker: Waker,
    asked_for_bell: bool,
    has_large_entry: bool,
    /// The task has been called, and has not yet taken all that waits.
    is_left_to_task: bool,
    /// The task has held the lock since the last pump, which may have missed a report or an entry.
    needs_pump: bool,
    outcome: Option<Result<()>>,
}

impl Call {
    pub fn offer_ring(self, stream: u64, bell: Doorbell) -> Result<(RingOffer, OwnedFd)> {
        self.check_shared_memory()?;
        self.stream(stream)?;
        let file = segment::create("npud-ring", segment::RING_BYTES).map_err(no_shared_memory)?;
        let channel = Channel::for_daemon(&file, bell.clone()).map_err(no_shared_memory)?;
        Ok((RingOffer { call: Arc::new(self), stream, channel, bell }, file))
    }

    pub(super) fn check_shared_memory(&self) -> Result<()> {
        self.broker.settings.shared_memory.then_some(()).ok_or_else(|| {
            Code::Unimplemented.because("NO_SHARED_MEMORY", "this daemon shares no host memory")
        })
    }
}

impl RingOffer {
    /// Waits for the client's first bell, drops `until_bound`, and serves the ring to its end.
    pub async fn serve(self, until_bound: impl Send) -> Result<()> {
        let Self { call, stream, channel, bell } = self;
        if let Wakeup::Closed(_) = call.while_leased(async { Ok(bell.wait().await) }).await? {
            return Ok(());
        }
        let watcher = call.stream(stream)?.stream.watcher();
        let submission = Submission::bind(call.clone(), stream)?;
        drop(until_bound);
        let ring = Arc::new(Ring {
            state: Mutex::default(),
            watcher,
            watched: AtomicBool::new(false),
            needs_task: Notify::new(),
        });
        *ring.state.lock() = Some(State {
            submission,
            channel,
            waker: ring.clone().into(),
            asked_for_bell: false,
            has_large_entry: false,
            is_left_to_task: false,
            needs_pump: false,
            outcome: None,
        });
        let outcome = tokio::select! {
            outcome = call.while_leased(ring.attend(&bell)) => outcome,
            error = ring.stranded() => Err(error),
        };
        let state = ring.state.lock().take();
        if let (Some(state), Err(error)) = (state, &outcome) {
            state.submission.break_off(error);
        }
        outcome
    }
}

impl Ring {
    /// Ends when it has work for a chip that is stuck. An idle ring outlasts that.
    async fn stranded(&self) -> Error {
        loop {
            let stuck = self.state.try_lock().and_then(|mut state| {
                let state = state.as_mut()?;
                state.needs_pump = true;
                Some(state.submission.stuck())
            });
            if let Some(stuck) = stuck {
                let error = stuck.await;
                let has_work = |state: &mut State| {
                    state.needs_pump = true;
                    state.submission.has_unfinished()
                        || !matches!(state.channel.next_length(), Ok(None))
                };
                if self.state.try_lock().is_some_and(|mut it| it.as_mut().is_some_and(has_work)) {
                    return error;
                }
            }
            tokio::time::sleep(STUCK_POLL).await;
        }
    }

    async fn attend(self: &Arc<Self>, bell: &Doorbell) -> Result<()> {
        loop {
            self.wake_by_ref();
            tokio::select! {
                rung = bell.wait() => if let Wakeup::Closed(_) = rung {
                    return Err(caller_left());
                },
                () = self.needs_task.notified() => {
                    let has_more = {
                        let mut state = self.state.lock();
                        let Some(state) = state.as_mut() else { return Ok(()) };
                        if let Some(outcome) = state.outcome.clone() {
                            return outcome;
                        }
                        (state.has_large_entry, state.needs_pump) = (false, true);
                        let moved = state.take_orders(Taker::Task)?;
                        state.is_left_to_task = moved && state.has_backlog();
                        state.is_left_to_task
                    };
                    if has_more {
                        self.needs_task.notify_one();
                        tokio::task::yield_now().await;
                    }
                }
            }
        }
    }
}

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.watched.swap(true, Ordering::SeqCst) {
            self.watcher.watch(self.clone());
        }
    }
}

impl Feed for Ring {
    fn pump(&self, is_busy: bool) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let Some(state) = state.as_mut().filter(|state| state.outcome.is_none()) else {
            return false;
        };
        let was_left_to_task = state.is_left_to_task;
        let moved = state.pump(if is_busy { Taker::BusyWorker } else { Taker::IdleWorker });
        state.outcome = match &moved {
            Ok(_) => state.submission.outcome().filter(|_| state.channel.is_flushed()),
            Err(error) => Some(Err(error.clone())),
        };
        if state.outcome.is_some() || (state.is_left_to_task && !was_left_to_task) {
            self.needs_task.notify_one();
        }
        moved.unwrap_or(false)
    }

    fn release(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let Some(state) = state.as_mut().filter(|state| state.outcome.is_none()) else {
            return true;
        };
        if state.needs_pump {
            return false;
        }
        self.watched.store(false, Ordering::SeqCst);
        state.asked_for_bell = true;
        // The task wakes it when it is done.
        let is_quiet = state.is_left_to_task || state.channel.may_sleep();
        is_quiet || self.watched.swap(true, Ordering::SeqCst)
    }
}

impl State {
    /// Leaves the waker with the submission, so that the worker's next report wakes the ring.
    fn pump(&mut self, taker: Taker) -> Result<bool> {
        self.needs_pump = false;
        if std::mem::take(&mut self.asked_for_bell) {
            self.channel.stay_awake();
        }
        let mut context = Context::from_waker(&self.waker);
        let mut ended = Ok(());
        while ended.is_ok()
            && let Poll::Ready(progress) = self.submission.poll_progress(&mut context)
        {
            ended = progress;
        }
        let mut moved = !self.channel.is_flushed() && self.channel.flush()?;
        while self.channel.is_flushed() && self.submission.has_news() {
            self.channel.send(&self.submission.report())?;
            moved = true;
        }
        ended?;
        Ok((!self.has_large_entry && self.take_orders(taker)?) || moved)
    }

    fn has_backlog(&self) -> bool {
        self.channel.unparsed_bytes() >= BACKLOG_BYTES
    }

    /// Returns whether any bytes came.
    fn take_orders(&mut self, taker: Taker) -> Result<bool> {
        let (start, mut spent) = (self.channel.position(), 0);
        while spent < BYTES_PER_PUMP
            && let Some(length) = self.channel.next_length()?
        {
            self.has_large_entry = taker != Taker::Task && length > WORKER_ENTRY_BYTES;
            if self.has_large_entry || (taker == Taker::BusyWorker && self.has_backlog()) {
                self.is_left_to_task = true;
                break;
            }
            spent += length.max(ENTRY_COST);
            match self.channel.receive()? {
                _ if self.submission.is_half_closed() => {
                    return Err(corrupt("an entry follows its last"));
                }
                Some(ClientMessage::Command(command)) => self.submission.receive(command),
                Some(ClientMessage::Acknowledge) => self.admit()?.acknowledge(),
                Some(ClientMessage::Cancel) => self.admit()?.cancel(),
                Some(ClientMessage::Close) => self.admit()?.half_close(),
                None => break,
            }
        }
        self.admit()?;
        // Entries that were copied out already must not be slept on.
        Ok(spent > 0 || self.channel.position() != start)
    }

    fn admit(&mut self) -> Result<&mut Submission> {
        self.submission.admit();
        if self.submission.has_admitted_all() {
            Ok(&mut self.submission)
        } else {
            Err(corrupt("it holds more commands than its credits allow"))
        }
    }
}

fn corrupt(problem: impl std::fmt::Display) -> Error {
    Code::InvalidArgument.because("RING_CORRUPT", format!("the client broke its ring: {problem}"))
}

impl From<Corrupt> for Error {
    fn from(problem: Corrupt) -> Self {
        corrupt(problem)
    }
}

pub(super) fn no_shared_memory(error: std::io::Error) -> Error {
    Code::ResourceExhausted
        .because("NO_SHARED_MEMORY", format!("could not make shared memory: {error}"))
}
