//! A stream as its worker sees it: jobs go from `waiting` to `issued`, and complete in order.
//!
//! A call that names no stream gets a lane to itself, which borrows a device queue only if it
//! needs one.

mod failure;
mod reporter;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::StreamConfig;
use tokio::sync::Semaphore;

use self::failure::{Blame, Verdict, unacknowledged};
use self::reporter::Reporter;
use super::detour::{Detour, Resumed};
use super::issue::{Cursor, Issuer, Step};
use super::meter::{Counts, LaneMeter};
use super::pool::{BorrowedQueue, Slot};
use super::queue::{Equipment, Polled};
use super::worker::LaneMessage;
use super::{Buffer, Command, Job, OpenChip, Output, Reply, Tenant};
use crate::error::{Code, Error, Result};
use crate::trace::Activity;

/// A turn ends after about this long, so that other tenants get theirs.
const TURN: Duration = Duration::from_micros(200);
/// Launches are too quick to read the clock after each.
const LAUNCHES_PER_CLOCK_READ: usize = 32;
/// With more jobs than this waiting, throughput matters more than each one's exact end.
const BURST_JOBS: usize = 32;

pub enum LaneKind {
    Named(Slot, StreamConfig),
    /// A pooled queue takes a permit of each of these.
    Alone(Vec<Arc<Semaphore>>),
}

/// What a lane needs after its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Another turn soon: it has work on the device, or more to issue.
    Turn,
    /// Nothing until it is woken, or until this time.
    Wake(Option<Instant>),
    Removal,
}

pub struct Lane {
    chip: Arc<OpenChip>,
    tenant: Arc<Tenant>,
    kind: LaneKind,
    waker: Waker,
    /// Only the first may be partly issued, as far as `cursor`.
    waiting: VecDeque<Job>,
    cursor: Cursor,
    /// Whether the first waiting job may have had an effect.
    head_started: bool,
    /// Why the first waiting job cannot go on. It fails once those before it have completed.
    head_error: Option<Error>,
    detour: Option<Detour>,
    issued: VecDeque<Job>,
    queue: Option<BorrowedQueue>,
    workspace: Option<Arc<Buffer>>,
    failure: Option<Error>,
    verdict: Option<Verdict>,
    /// What a failure left running. Later jobs wait for it, so that it cannot overwrite them.
    leftovers: Vec<BoxFuture<'static, ()>>,
    reporter: Reporter,
    last_advanced: Option<Instant>,
    meter: LaneMeter,
}

impl Lane {
    pub fn new(
        chip: Arc<OpenChip>,
        tenant: Arc<Tenant>,
        kind: LaneKind,
        queue: Option<BorrowedQueue>,
        waker: Waker,
    ) -> Self {
        Self {
            chip,
            tenant,
            kind,
            waker,
            waiting: VecDeque::new(),
            cursor: Cursor::default(),
            head_started: false,
            head_error: None,
            detour: None,
            issued: VecDeque::new(),
            queue,
            workspace: None,
            failure: None,
            verdict: None,
            leftovers: Vec::new(),
            reporter: Reporter::default(),
            last_advanced: None,
            meter: LaneMeter::default(),
        }
    }

    /// Returns whether the lane lives on.
    pub fn receive(&mut self, message: LaneMessage) -> bool {
        match message {
            LaneMessage::Enqueue(jobs) => match &self.failure {
                None => self.waiting.extend(jobs),
                Some(failure) => jobs.into_iter().for_each(|job| {
                    Reporter::refuse(job.reply, job.activity, unacknowledged(failure))
                }),
            },
            LaneMessage::Bind(reports) => {
                self.announce();
                self.reporter = Reporter::bound_to(reports, self.failure.as_ref());
            }
            LaneMessage::Unbind => self.reporter = Reporter::default(),
            LaneMessage::Cancel(cause, stopped) => {
                self.fail(cause, Blame::All);
                if let Some(verdict) = &mut self.verdict {
                    verdict.cancellers.push(stopped);
                }
            }
            LaneMessage::Acknowledge(reply) => {
                self.announce();
                let _ = reply.send(self.failure.take());
            }
            LaneMessage::Check(reply) => {
                drop(reply.send(self.failure.as_ref().map(unacknowledged)))
            }
            LaneMessage::Identify(reply) => {
                let _ = reply.send(self.queue.as_ref().and_then(|queue| queue.stream.id().ok()));
            }
            LaneMessage::Wake => {}
            LaneMessage::Close(cause) => {
                self.reporter.end(cause.clone());
                self.fail(cause, Blame::All);
                self.announce();
                return false;
            }
        }
        true
    }

    /// Returns whether anything moved, and what the lane needs next.
    pub fn turn(&mut self, now: Instant) -> (bool, Need) {
        let retired = self.retire(now);
        let advanced = self.leftovers_have_ended() && self.advance(now);
        if let Some(due) = self.verdict.as_ref().map(|verdict| verdict.due)
            && (self.leftovers_have_ended() || due <= now)
        {
            self.announce();
        }
        let counts = self.take_counts();
        self.meter.note(&self.chip, &self.tenant, counts, now);
        let on_device = self.queue.as_ref().is_some_and(|queue| !queue.is_idle());
        let held = self.detour.is_some() || !self.leftovers.is_empty();
        let need = match (&self.kind, &self.verdict) {
            (_, Some(verdict)) => Need::Wake(Some(verdict.due)),
            (LaneKind::Alone(_), _) if self.waiting.is_empty() && self.issued.is_empty() => {
                Need::Removal
            }
            _ if on_device || (!held && !self.waiting.is_empty()) => Need::Turn,
            _ => Need::Wake(self.detour.as_ref().and_then(|detour| detour.deadline)),
        };
        if advanced {
            self.last_advanced = Some(now);
        }
        // A report of launches alone takes time from the commands behind them, so it waits a little.
        let more_follows =
            need == Need::Turn && self.last_advanced.is_some_and(|then| now < then + TURN);
        if !more_follows || self.reporter.is_due() {
            self.reporter.flush();
        }
        (retired || advanced, need)
    }

    fn take_counts(&mut self) -> Counts {
        let queued = (self.waiting.len() + self.issued.len()) as u64;
        Counts { queued, completed: std::mem::take(&mut self.reporter.uncounted) }
    }

    /// Completes the jobs that the device has finished.
    fn retire(&mut self, now: Instant) -> bool {
        let mut moved = false;
        while let Some(queue) = &mut self.queue {
            match queue.poll(now) {
                Ok(Polled::Running) => break,
                Ok(Polled::Completed { jobs, mut data }) => {
                    for job in self.issued.drain(..jobs) {
                        let data = if matches!(job.command, Command::Read { .. }) {
                            data.take()
                        } else {
                            None
                        };
                        self.reporter.complete(job, data.map_or(Output::Nothing, Output::Data));
                    }
                }
                // A repeated launch can time out in a part that ends no job.
                Ok(Polled::TimedOut { jobs, error }) => {
                    self.fail(error, Blame::Oldest(jobs.max(1)))
                }
                Err(error) => self.fail(error, Blame::Started),
            }
            moved = true;
        }
        moved
    }

    fn leftovers_have_ended(&mut self) -> bool {
        let mut context = Context::from_waker(&self.waker);
        self.leftovers.retain_mut(|leftover| leftover.poll_unpin(&mut context).is_pending());
        self.leftovers.is_empty()
    }

    /// Issues as much as the device and the turn allow.
    fn advance(&mut self, now: Instant) -> bool {
        let mut steps = 0;
        while let Some(head) = self.waiting.front() {
            let is_launch = matches!(head.command, Command::Launch(_));
            let is_refused = matches!(head.command, Command::Refused(_));
            if self.head_error.is_some() {
                // A fault among the earlier jobs comes first, and may be the real cause.
                if self.queue.as_ref().is_none_or(|queue| queue.is_idle())
                    && let Some(error) = self.head_error.take()
                {
                    self.fail(error, Blame::Head);
                    steps += 1;
                }
                break;
            }
            let moved = if self.detour.is_some() { self.resume(now) } else { self.step() };
            match moved {
                Ok(true) => steps += 1,
                Ok(false) => break,
                Err(error) => {
                    // The runtime may have refused it after queuing a part.
                    self.head_started |= !is_refused;
                    self.head_error = Some(error);
                }
            }
            if (!is_launch || steps % LAUNCHES_PER_CLOCK_READ == 0)
                && now.elapsed() > TURN
                && self.detour.is_none()
            {
                break;
            }
        }
        steps > 0
    }

    fn step(&mut self) -> Result<bool> {
        if let Some(queue) = &mut self.queue {
            queue.is_in_burst = self.waiting.len() > BURST_JOBS;
        }
        let Some(job) = self.waiting.front_mut() else { return Ok(false) };
        let queue = self.queue.as_deref_mut();
        let mut issuer = Issuer {
            chip: &self.chip,
            tenant: &self.tenant,
            queue,
            cursor: &mut self.cursor,
            workspace: &mut self.workspace,
        };
        // A step may do the whole job, so its start is noted first, and taken back if it did nothing.
        let starts = job.activity.as_mut().is_some_and(Activity::submit);
        let step = issuer.step(&mut job.command);
        if let (true, Some(activity), Ok(Step::Blocked | Step::NeedsQueue(_))) =
            (starts, &mut job.activity, &step)
        {
            activity.unsubmit();
        }
        match step? {
            Step::Blocked => return Ok(false),
            Step::Advanced => self.head_started = true,
            Step::Finished(output) => self.finish_head(output),
            Step::Issued => {
                let awaited = matches!(job.reply, Reply::Call(..))
                    || matches!(job.command, Command::Synchronize | Command::RecordEvent(_))
                    || job
                        .activity
                        .as_mut()
                        .is_some_and(|activity| activity.record().wants_exact_end);
                self.queue.iter_mut().for_each(|queue| queue.end_job(awaited));
                let job = self.pop_head();
                self.issued.extend(job);
            }
            Step::NeedsQueue(equipment) => self.detour = Some(self.fetch_queue(equipment)),
            Step::Detour(detour) => {
                // The detour may need a pooled queue itself.
                if matches!(self.kind, LaneKind::Alone(_)) {
                    self.queue = None;
                }
                self.head_started = true;
                self.detour = Some(detour);
            }
        }
        Ok(true)
    }

    fn fetch_queue(&mut self, equipment: Equipment) -> Detour {
        let (chip, queue) = (self.chip.clone(), self.queue.take());
        let (mut slots, shares, config) = match &self.kind {
            LaneKind::Named(slot, config) => (vec![slot.clone()], vec![], *config),
            LaneKind::Alone(shares) => (vec![], shares.clone(), StreamConfig::default()),
        };
        Detour::waiting(async move {
            let queue = match queue {
                Some(queue) => queue,
                None => {
                    for share in shares {
                        slots.push(Arc::new(
                            share.acquire_owned().await.map_err(|_| Error::stopping())?,
                        ));
                    }
                    BorrowedQueue::take(chip, config, slots).await?
                }
            };
            Ok(Resumed::ContinueOn(queue.equipped(equipment).await?))
        })
    }

    fn resume(&mut self, now: Instant) -> Result<bool> {
        let Some(mut detour) = self.detour.take() else { return Ok(true) };
        let mut context = Context::from_waker(&self.waker);
        match detour.future.poll_unpin(&mut context) {
            Poll::Ready(resumed) => match resumed? {
                Resumed::Finish(output) => self.finish_head(output),
                Resumed::Continue => {}
                Resumed::ContinueOn(queue) => self.queue = Some(queue),
                Resumed::ContinueIn(workspace) => self.workspace = Some(workspace),
                Resumed::ContinueWith(once) => {
                    if let Some(Job { command: Command::Put(put), .. }) = self.waiting.front_mut()
                        && let Some(update) = &mut put.signal
                    {
                        update.once = Some(once);
                    }
                }
            },
            Poll::Pending if detour.deadline.is_some_and(|deadline| deadline <= now) => {
                return Err(Code::DeadlineExceeded.because("WAIT_TIMEOUT", "the wait timed out"));
            }
            Poll::Pending => {
                if let (LaneKind::Alone(_), true) = (&self.kind, detour.only_waits)
                    && let Some(Job { reply: Reply::Call(reply, _), .. }) = self.waiting.front_mut()
                    && reply.poll_closed(&mut context).is_ready()
                {
                    return Err(Code::Cancelled.because("CANCELLED", "the caller has left"));
                }
                self.detour = Some(detour);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn pop_head(&mut self) -> Option<Job> {
        (self.cursor, self.head_started, self.head_error) = Default::default();
        self.waiting.pop_front()
    }

    fn finish_head(&mut self, output: Output) {
        if let Some(job) = self.pop_head() {
            self.reporter.complete(job, output);
        }
    }
}
