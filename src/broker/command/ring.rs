//! One ring. It passes a client's entries to its submission, and writes the reports back.
//!
//! The chip's worker reads a busy ring itself, so that a command passes through no other thread. An
//! async task waits for the doorbell, resolves large entries and backlogs, and ends the ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use npud_proto::v1 as pb;
use npud_ring::{Channel, ClientMessage, Corrupt, Doorbell, Wakeup};
use parking_lot::Mutex;
use rustix::thread::sched_getcpu;
use tokio::sync::Notify;

use super::streams::StreamEntry;
use super::submission::{Received, Submission};
use crate::bounds::{Held, Priority, Turns, wire};
use crate::broker::lease::Call;
use crate::device::{Feed, Placement, Workers};
use crate::error::{Because, Error, Reason, Result};

/// Resolving a longer entry on the worker could delay other leases.
const WORKER_ENTRY_BYTES: usize = wire::UNCOUNTED_BYTES;
const BYTES_PER_PUMP: usize = 16 << 10;
/// An entry counts as at least this many bytes, so that one pump takes at most 64 entries.
const ENTRY_COST: usize = BYTES_PER_PUMP / 64;
/// A busy worker leaves a backlog of this size to the task, and continues to issue commands.
const BACKLOG_BYTES: usize = 512;
/// A stuck worker does not enable the doorbell, so the task must poll for new entries.
const STUCK_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Reader {
    IdleWorker,
    BusyWorker,
    Task,
    /// The task, while another thread does the runtime's work.
    LongTask,
}

/// What is left after the task has taken some entries.
#[derive(PartialEq)]
enum Step {
    Done,
    More,
    /// The next entry will take milliseconds.
    Long,
    Ended,
}

struct Ring {
    /// This is `None` after the ring has ended.
    state: Mutex<Option<State>>,
    workers: Workers,
    device: u32,
    /// Whether the worker is polling the ring, or has been asked to.
    watched: AtomicBool,
    needs_task: Notify,
    /// The core on which the worker last left entries to the task.
    worker_core: AtomicUsize,
}

struct State {
    submission: Submission,
    channel: Channel,
    /// These pay for a large entry that is arriving, and for a report that is not completely written.
    arriving: Held,
    unwritten: Option<Held>,
    /// This wakes the ring itself.
    waker: Waker,
    asked_for_doorbell: bool,
    has_large_entry: bool,
    /// The task has been notified, and has not yet read all the waiting entries.
    is_left_to_task: bool,
    /// The task has held the lock since the last pump, so that pump may have missed a report or an entry.
    needs_pump: bool,
    outcome: Option<Result<()>>,
}

/// Fails unless the stream is the caller's.
pub fn check_ring(call: &Call, stream: u64) -> Result<()> {
    call.get::<StreamEntry>(stream).map(drop)
}

/// Binds the stream to the ring, and serves the ring to its end, or until `cut` ends.
pub async fn serve_ring(
    call: Call,
    stream: u64,
    channel: Channel,
    cut: impl Future<Output = Error>,
) {
    let (call, doorbell) = (Arc::new(call), channel.doorbell());
    let submission = match Submission::bind(call.clone(), stream) {
        Ok(submission) => submission,
        Err(error) => return channel.close(Some((&error).into())).await,
    };
    let ring = Arc::new(Ring {
        state: Mutex::default(),
        workers: call.lease.group.workers.clone(),
        device: submission.device(),
        watched: AtomicBool::new(false),
        needs_task: Notify::new(),
        worker_core: AtomicUsize::new(usize::MAX),
    });
    *ring.state.lock() = Some(State {
        submission,
        channel,
        arriving: call.lease.budget.nothing(),
        unwritten: None,
        waker: ring.clone().into(),
        asked_for_doorbell: false,
        has_large_entry: false,
        is_left_to_task: false,
        needs_pump: false,
        outcome: None,
    });
    let outcome = tokio::select! {
        outcome = call.while_leased(ring.run_task(&doorbell, &call.lease.turns)) => outcome,
        error = ring.wait_stuck() => Err(error),
        error = cut => Err(error),
    };
    let state = ring.state.lock().take();
    let Some(State { submission, channel, arriving: _arriving, unwritten: _unwritten, .. }) = state
    else {
        return;
    };
    outcome.as_ref().err().inspect(|error| submission.abort(error));
    drop((submission, call));
    channel.close(outcome.as_ref().err().map(Into::into)).await;
}

impl Ring {
    /// Returns when the ring has work for a stuck chip. An idle ring survives a stuck chip.
    async fn wait_stuck(&self) -> Error {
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

    async fn run_task(self: &Arc<Self>, doorbell: &Doorbell, turns: &Turns) -> Result<()> {
        let mut placement = Placement::default();
        loop {
            self.wake_by_ref();
            tokio::select! {
                rung = doorbell.wait() => if let Wakeup::Closed(_) = rung {
                    return Err(Error::caller_left());
                },
                () = self.needs_task.notified() => {
                    turns.wait().await;
                    let mut step = turns.timed(|| self.take_entries(Reader::Task))?;
                    if step == Step::Long {
                        step = turns.long(|| self.take_entries(Reader::LongTask)).await?;
                    }
                    match step {
                        Step::Ended => return Ok(()),
                        Step::Done => {}
                        Step::More | Step::Long => {
                            let worker_core = self.worker_core.load(Ordering::Relaxed);
                            placement.leave_if(Instant::now(), |core| core == worker_core);
                            self.needs_task.notify_one();
                            tokio::task::yield_now().await;
                        }
                    }
                }
            }
        }
    }

    fn take_entries(&self, reader: Reader) -> Result<Step> {
        let mut state = self.state.lock();
        let Some(state) = state.as_mut() else { return Ok(Step::Ended) };
        if let Some(outcome) = state.outcome.clone() {
            return outcome.map(|()| Step::Ended);
        }
        (state.has_large_entry, state.needs_pump) = (false, true);
        let moved = state.take_entries(reader)?;
        if state.has_large_entry {
            return Ok(Step::Long);
        }
        state.is_left_to_task = moved && state.has_backlog();
        Ok(if state.is_left_to_task { Step::More } else { Step::Done })
    }
}

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.watched.swap(true, Ordering::SeqCst) {
            self.workers.watch(self.device, self.clone());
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
        let moved = state.pump(if is_busy { Reader::BusyWorker } else { Reader::IdleWorker });
        state.outcome = match &moved {
            Ok(_) => state.submission.outcome().filter(|_| state.channel.is_flushed()),
            Err(error) => Some(Err(error.clone())),
        };
        if state.outcome.is_some() || (state.is_left_to_task && !was_left_to_task) {
            self.worker_core.store(sched_getcpu(), Ordering::Relaxed);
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
        state.asked_for_doorbell = true;
        // The task wakes the ring when it has finished.
        let is_quiet = state.is_left_to_task || state.channel.may_sleep();
        is_quiet || self.watched.swap(true, Ordering::SeqCst)
    }

    fn client_core(&self) -> Option<usize> {
        self.state.try_lock()?.as_ref()?.channel.other_ends_core()
    }
}

impl State {
    /// Leaves the waker with the submission, so that the worker's next report wakes the ring.
    fn pump(&mut self, reader: Reader) -> Result<bool> {
        self.needs_pump = false;
        if std::mem::take(&mut self.asked_for_doorbell) {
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
        while self.channel.is_flushed() && self.submission.has_report() {
            let (report, memory) = self.submission.report();
            self.channel.send(&report)?;
            (self.unwritten, moved) = (memory, true);
        }
        if self.channel.is_flushed() {
            self.unwritten = None;
        }
        ended?;
        Ok((!self.has_large_entry && self.take_entries(reader)?) || moved)
    }

    fn has_backlog(&self) -> bool {
        self.channel.unparsed_bytes() >= BACKLOG_BYTES
    }

    /// Returns whether any bytes arrived.
    fn take_entries(&mut self, reader: Reader) -> Result<bool> {
        let (start, mut spent) = (self.channel.position(), 0);
        while spent < BYTES_PER_PUMP
            && let Some(length) = self.channel.next_length()?
        {
            self.has_large_entry = length > WORKER_ENTRY_BYTES && !self.suits(reader);
            if self.has_large_entry || (reader == Reader::BusyWorker && self.has_backlog()) {
                self.is_left_to_task = true;
                break;
            }
            spent += length.max(ENTRY_COST);
            let entry = self.receive(length)?;
            self.arriving.shrink_to(0);
            match entry {
                _ if self.submission.is_half_closed() => {
                    return Err(corrupt("an entry follows its last"));
                }
                Ok(Some(ClientMessage::Command(command))) => self.submit(Ok(command), length)?,
                Err(refusal) => self.submit(Err(refusal), length)?,
                Ok(Some(ClientMessage::Acknowledge)) => self.submission.flush().acknowledge(),
                Ok(Some(ClientMessage::Cancel)) => self.submission.flush().cancel(),
                Ok(Some(ClientMessage::Close)) => self.submission.flush().half_close(),
                Ok(None) => break,
            }
            spent += self.submission.take_extra_work();
        }
        self.submission.flush();
        self.arriving.resize(self.channel.large_entry_bytes(), Priority::Ordinary)?;
        // Do not sleep while entries that were already copied out are waiting to be submitted.
        Ok(spent > 0 || self.channel.position() != start)
    }

    /// Whether `reader` may take the next entry, which is large.
    fn suits(&self, reader: Reader) -> bool {
        let is_long = |entry| wire::is_long(wire::COMMAND, entry);
        reader == Reader::LongTask
            || (reader == Reader::Task && !self.channel.peek().is_some_and(is_long))
    }

    /// The inner error refuses a command, which then fails the stream in its turn.
    #[inline]
    fn receive(&mut self, length: usize) -> Result<Result<Option<ClientMessage>>> {
        if length > WORKER_ENTRY_BYTES
            && let Some(Err(error)) = self.channel.peek().map(|it| wire::check(wire::COMMAND, it))
        {
            if error.reason() != Reason::OverLimit {
                return Err(corrupt(error));
            }
            self.channel.skip();
            return Ok(Err(error));
        }
        Ok(Ok(self.channel.receive()?))
    }

    #[inline]
    fn submit(&mut self, command: Result<pb::Command>, encoded_bytes: usize) -> Result<()> {
        match self.submission.receive(Received { command, encoded_bytes }) {
            true => Ok(()),
            false => Err(corrupt("it holds more commands than its credits allow")),
        }
    }
}

pub fn corrupt(problem: impl std::fmt::Display) -> Error {
    Reason::RingCorrupt.because(format!("the client broke its ring: {problem}"))
}

impl From<Corrupt> for Error {
    fn from(problem: Corrupt) -> Self {
        corrupt(problem)
    }
}
