//! A stream as its worker sees it. Jobs go from `waiting` to `issued`, and complete in order.
//! docs/architecture.md describes a lane's states.
//!
//! A call that names no stream gets a lane of its own, which borrows a CANN stream only if needed.

mod copy_turns;
mod deadlock;
mod failure;
mod meter;
mod prefetch;
mod reporter;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::StreamConfig;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use self::copy_turns::CopyTurn;
use self::deadlock::DeadlockCheck;
use self::failure::{Blame, UnreportedFailure, unacknowledged};
use self::meter::LaneMeter;
use self::prefetch::prefetch_behind_head;
use self::reporter::Reporter;
use super::host_step::{HostStep, Resumed};
use super::inbox::{Borrowed, LaneMessage, SchedulingGroup};
use super::issue::{Issuer, Step};
use super::job::{Job, Reply};
use super::queue::{DeviceQueue, Needs, Polled};
use crate::device::chip::{OpenChip, PooledStream, Slot};
use crate::device::command::{Command, Output};
use crate::device::memory::Buffer;
use crate::error::{Because, Error, Reason, Result};
use crate::trace::Activity;

/// A turn ends after about this long, so that other scheduling groups get their turns.
const TURN: Duration = Duration::from_micros(200);
/// Launches are too quick to read the clock after each.
const LAUNCHES_PER_CLOCK_READ: usize = 32;
/// When more jobs than this are waiting, throughput matters more than the exact end of each.
const BURST_JOBS: usize = 32;

/// A lane queues this much before it gives its pooled stream, or its copy turn, to a waiting lane.
const POOLED_TURN_BYTES: usize = 8 << 20;
/// It never has more than this in unfinished copies, so that it can give up the stream soon.
const POOLED_COPYING_BYTES: usize = 48 << 20;

pub enum LaneKind {
    Named(Slot, StreamConfig),
    /// The lane takes a permit of each semaphore when it borrows a CANN stream.
    Alone(Vec<Arc<Semaphore>>),
}

/// What a lane needs after its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// It needs another turn soon, because it has work on the device or more to issue.
    Turn,
    /// It needs nothing until it is woken, or until this time.
    Wake(Option<Instant>),
    Removal,
}

pub struct Lane {
    chip: Arc<OpenChip>,
    group: Arc<SchedulingGroup>,
    kind: LaneKind,
    waker: Waker,
    /// Only the first of these jobs, the head, may be partly issued.
    waiting: VecDeque<Job>,
    /// Whether the head may have had an effect.
    head_started: bool,
    /// Why the head cannot continue. The lane fails after the earlier jobs have completed.
    head_error: Option<Error>,
    host_step: Option<HostStep>,
    deadlock_check: Option<DeadlockCheck>,
    issued: VecDeque<Job>,
    queue: Option<Box<DeviceQueue>>,
    copy_turn: Option<CopyTurn>,
    workspace: Option<Arc<Buffer>>,
    failure: Option<Error>,
    unreported: Option<UnreportedFailure>,
    /// The work that a failure left running. Later jobs wait for it, or it could overwrite their results.
    stopping: Vec<BoxFuture<'static, ()>>,
    reporter: Reporter,
    last_advanced: Option<Instant>,
    meter: LaneMeter,
}

impl Lane {
    pub fn new(
        id: u64,
        chip: Arc<OpenChip>,
        group: Arc<SchedulingGroup>,
        kind: LaneKind,
        stream: Option<PooledStream>,
    ) -> Self {
        Self {
            waker: group.workers.waker(chip.id, id),
            chip,
            group,
            kind,
            waiting: VecDeque::new(),
            head_started: false,
            head_error: None,
            host_step: None,
            deadlock_check: None,
            issued: VecDeque::new(),
            queue: stream.map(DeviceQueue::new),
            copy_turn: None,
            workspace: None,
            failure: None,
            unreported: None,
            stopping: Vec::new(),
            reporter: Reporter::default(),
            last_advanced: None,
            meter: LaneMeter::default(),
        }
    }

    pub fn receive(&mut self, message: LaneMessage) -> Next {
        match message {
            LaneMessage::Enqueue(jobs) => match &self.failure {
                None => self.waiting.extend(jobs),
                Some(failure) => jobs
                    .into_iter()
                    .for_each(|it| it.reply.refuse(it.activity, unacknowledged(failure))),
            },
            LaneMessage::Bind(reports) => {
                self.report_failure();
                self.reporter = Reporter::bound_to(reports, self.failure.as_ref());
            }
            LaneMessage::Unbind => self.reporter = Reporter::default(),
            LaneMessage::Cancel(cause, stopped) => {
                self.fail(cause, Blame::All);
                if let Some(unreported) = &mut self.unreported {
                    unreported.cancellers.push(stopped);
                }
            }
            LaneMessage::Acknowledge(reply) => {
                self.report_failure();
                let _ = reply.send(self.failure.take());
            }
            LaneMessage::Check(reply) => {
                drop(reply.send(self.failure.as_ref().map(unacknowledged)))
            }
            LaneMessage::Identify(reply) => {
                let _ = reply.send(self.queue.as_ref().and_then(|it| it.cann.stream.id().ok()));
            }
            LaneMessage::SetFaultMode(continues, reply) => {
                drop(reply.send(self.set_fault_mode(continues)))
            }
            LaneMessage::Wake => {}
            LaneMessage::Close(cause) => {
                self.reporter.end(cause.clone());
                self.fail(cause, Blame::All);
                self.report_failure();
                return Next::Removal;
            }
        }
        Next::Turn
    }

    /// Returns whether the lane made progress, and what it needs next.
    pub fn turn(&mut self, now: Instant) -> (bool, Next) {
        let retired = self.retire(now);
        self.copy_turn = self.copy_turn.take().filter(|_| !(retired && self.is_idle()));
        let advanced = self.has_stopped() && self.advance(now);
        self.end_unused_copy_turn();
        // A lane that has used up its time may be about to use the memory.
        if !advanced || self.waiting.is_empty() || self.host_step.is_some() {
            self.queue.iter_mut().for_each(|queue| queue.share_staging());
        }
        if let Some(due) = self.unreported.as_ref().map(|failure| failure.due)
            && (self.has_stopped() || due <= now)
        {
            self.report_failure();
        }
        self.update_meter(now);
        self.check_for_deadlock(now);
        let is_blocked = self.host_step.is_some() || !self.stopping.is_empty();
        let next = match (&self.kind, &self.unreported) {
            (_, Some(failure)) => Next::Wake(Some(failure.due)),
            (LaneKind::Alone(_), _) if self.waiting.is_empty() && self.issued.is_empty() => {
                Next::Removal
            }
            _ if !self.is_idle() || (!is_blocked && !self.waiting.is_empty()) => Next::Turn,
            _ => {
                let deadline = self.host_step.as_ref().and_then(|step| step.deadline);
                Next::Wake(
                    deadline
                        .into_iter()
                        .chain(self.deadlock_check.as_ref().map(|check| check.due))
                        .min(),
                )
            }
        };
        if advanced {
            self.last_advanced = Some(now);
        }
        // A report that contains only launches is delayed, because it would slow the next commands.
        let more_follows =
            next == Next::Turn && self.last_advanced.is_some_and(|then| now < then + TURN);
        if !more_follows || self.reporter.is_due() {
            self.reporter.flush();
        }
        (retired || advanced, next)
    }

    /// Visits the buffers that the oldest jobs hold, and that another owner has allocated. Returns
    /// how many buffers it looked at.
    pub fn borrowed(&self, mut visit: impl FnMut(Borrowed)) -> usize {
        let mut seen = 0;
        for job in self.issued.iter().chain(&self.waiting).take(64) {
            job.run.command.for_each_buffer(|buffer, _| {
                seen += 1;
                if seen <= 1024 && buffer.owner().id != self.group.owner.id {
                    visit((buffer.clone(), self.group.owner.clone()));
                }
            });
            if seen > 1024 {
                break;
            }
        }
        seen
    }

    /// Whether the lane has nothing on the device.
    fn is_idle(&self) -> bool {
        self.queue.as_ref().is_none_or(|queue| queue.is_idle())
    }

    /// Completes the jobs that the device has finished.
    fn retire(&mut self, now: Instant) -> bool {
        let mut moved = false;
        while let Some(queue) = &mut self.queue {
            match queue.poll(now) {
                Ok(Polled::Running) => break,
                Ok(Polled::Completed { jobs, mut data }) => {
                    let has_copied = data.is_some();
                    for job in self.issued.drain(..jobs) {
                        let data =
                            data.take_if(|_| matches!(*job.run.command, Command::Read { .. }));
                        self.reporter.complete(job, data.map_or(Output::Nothing, Output::Data));
                    }
                    if has_copied && now.elapsed() > TURN {
                        return true;
                    }
                }
                // A repeated launch can time out in a segment in which no job ends.
                Ok(Polled::TimedOut { jobs, error }) => {
                    self.fail(error, Blame::Oldest(jobs.max(1)))
                }
                Err(error) => self.fail(error, Blame::Started),
            }
            moved = true;
        }
        moved
    }

    /// Whether all the work that a failure left running has ended.
    fn has_stopped(&mut self) -> bool {
        let mut context = Context::from_waker(&self.waker);
        self.stopping.retain_mut(|work| work.poll_unpin(&mut context).is_pending());
        self.stopping.is_empty()
    }

    /// Issues as much as the device and the turn allow.
    fn advance(&mut self, now: Instant) -> bool {
        let mut steps = 0;
        while let Some(head) = self.waiting.front() {
            let is_launch = matches!(*head.run.command, Command::Launch(_));
            let is_refused = matches!(*head.run.command, Command::Refused(_));
            if self.head_error.is_some() {
                // A fault in an earlier job is reported first, because it may be the real cause.
                if self.is_idle()
                    && let Some(error) = self.head_error.take()
                {
                    self.fail(error, Blame::Head);
                    steps += 1;
                }
                break;
            }
            if is_launch {
                prefetch_behind_head(&self.waiting);
            }
            match if self.host_step.is_some() { self.resume(now) } else { self.step() } {
                Ok(true) => steps += 1,
                Ok(false) => break,
                Err(error) => {
                    // The runtime may have queued a part of the command before it failed.
                    self.head_started |= !is_refused;
                    self.head_error = Some(error);
                }
            }
            let reads_clock = !is_launch || steps % LAUNCHES_PER_CLOCK_READ == 0;
            if reads_clock && now.elapsed() > TURN && self.host_step.is_none() {
                break;
            }
        }
        steps > 0
    }

    /// A call with no stream lets other calls use its pooled stream between the pieces of a long
    /// copy. Returns false if the lane must first wait for the device.
    fn share_pooled_stream(&mut self) -> bool {
        let (LaneKind::Alone(limits), Some(queue)) = (&self.kind, &self.queue) else { return true };
        let is_launch = self.waiting.front().is_some_and(|it| it.run.is_at_launch());
        if is_launch
            || queue.work_done < POOLED_TURN_BYTES
            || limits.iter().all(|it| it.available_permits() > 0)
        {
            return queue.copying_bytes < POOLED_COPYING_BYTES;
        }
        self.queue.take_if(|queue| queue.is_idle()).is_some()
    }

    /// Whether the head is a call with no stream, whose caller no longer waits for it.
    fn has_caller_left(&self) -> bool {
        let reply = self.waiting.front().map(|job| &job.reply);
        matches!((&self.kind, reply), (LaneKind::Alone(_), Some(Reply::Call(it, _))) if it.is_closed())
    }

    fn step(&mut self) -> Result<bool> {
        if !self.head_started && self.has_caller_left() {
            return Err(Error::caller_left());
        }
        if !self.share_pooled_stream() {
            return Ok(false);
        }
        if !self.has_copy_turn() {
            return Ok(self.host_step.is_some());
        }
        if let Some(queue) = &mut self.queue {
            let steps = self.waiting.front().map_or(0, |head| head.run.steps_left());
            queue.is_in_burst = self.waiting.len() + steps > BURST_JOBS;
        }
        let Some(Job { run, reply, activity }) = self.waiting.front_mut() else { return Ok(false) };
        let mut issuer = Issuer {
            chip: &self.chip,
            group: &self.group,
            queue: self.queue.as_deref_mut(),
            cursor: &mut run.cursor,
            workspace: &mut self.workspace,
            pins: Vec::new(),
        };
        // One step may do the whole job, so the start is traced first, and undone if nothing happened.
        let starts = activity.as_mut().is_some_and(Activity::submit);
        let step = issuer.step(&run.command)?;
        if starts && matches!(step, Step::Blocked | Step::NeedsQueue(_)) {
            activity.iter_mut().for_each(Activity::unsubmit);
        }
        match step {
            Step::Blocked => return Ok(false),
            Step::Advanced => self.head_started = true,
            Step::Finished(output) => self.finish_head(output),
            Step::Issued => {
                let awaited = matches!(reply, Reply::Call(..))
                    || matches!(*run.command, Command::Synchronize | Command::RecordEvent(_))
                    || activity.as_mut().is_some_and(|it| it.record().wants_exact_end);
                self.queue.iter_mut().for_each(|queue| queue.end_job(awaited));
                let job = self.pop_head();
                self.issued.extend(job);
            }
            Step::NeedsQueue(needs) => {
                // A copy that has started runs to its end.
                let ends_with_caller = !self.head_started;
                self.host_step = Some(HostStep { ends_with_caller, ..self.fetch_queue(needs) });
            }
            Step::Host(step) => {
                run.release_conditions();
                // The step itself may need one of the pooled streams.
                self.queue.take_if(|_| matches!(self.kind, LaneKind::Alone(_)));
                (self.head_started, self.host_step) = (true, Some(step));
            }
        }
        Ok(true)
    }

    fn fetch_queue(&mut self, needs: Needs) -> HostStep {
        let (chip, queue) = (self.chip.on_behalf_of(&self.group.owner), self.queue.take());
        let (mut slots, limits, config) = match &self.kind {
            LaneKind::Named(slot, config) => (vec![slot.clone()], vec![], *config),
            LaneKind::Alone(limits) => (vec![], limits.clone(), StreamConfig::default()),
        };
        HostStep::waiting(async move {
            if let Some(queue) = queue {
                return queue.with(needs).await.map(Resumed::WithQueue);
            }
            for limit in limits {
                slots.push(Arc::new(limit.acquire_owned().await.map_err(Error::internal)?));
            }
            let stream = PooledStream::take(chip, config, slots).await?;
            DeviceQueue::new(stream).with(needs).await.map(Resumed::WithQueue)
        })
    }

    /// Polls the head's host step. Returns whether it has ended.
    fn resume(&mut self, now: Instant) -> Result<bool> {
        let (Some(mut step), Some(head)) = (self.host_step.take(), self.waiting.front_mut()) else {
            return Ok(true);
        };
        let mut context = Context::from_waker(&self.waker);
        match step.future.poll_unpin(&mut context)? {
            Poll::Ready(Resumed::Finish(_)) if head.run.steps_left() > 0 => {
                head.run.cursor.next_step();
                self.deadlock_check = None;
            }
            Poll::Ready(Resumed::Finish(output)) => self.finish_head(output),
            Poll::Ready(Resumed::Continue) => {}
            Poll::Ready(Resumed::WithQueue(queue)) => self.queue = Some(queue),
            Poll::Ready(Resumed::WithCopyTurn(permit)) => self.begin_copy_turn(permit),
            Poll::Ready(Resumed::WithWorkspace(workspace)) => self.workspace = Some(workspace),
            Poll::Ready(Resumed::WithDedupGuard(guard)) => head.run.cursor.dedup = Some(guard),
            Poll::Pending if step.deadline.is_some_and(|deadline| deadline <= now) => {
                return Err(Reason::WaitTimeout.because("the wait timed out"));
            }
            Poll::Pending => {
                if let (LaneKind::Alone(_), Reply::Call(reply, _)) = (&self.kind, &mut head.reply)
                    && step.ends_with_caller
                    && reply.poll_closed(&mut context).is_ready()
                {
                    // A piece may be running, so the failure must wait for the step.
                    self.host_step = Some(step);
                    return Err(Error::caller_left());
                }
                self.host_step = Some(step);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn pop_head(&mut self) -> Option<Job> {
        (self.head_started, self.head_error, self.deadlock_check) = (false, None, None);
        self.waiting.pop_front()
    }

    fn finish_head(&mut self, output: Output) {
        if let Some(job) = self.pop_head() {
            self.reporter.complete(job, output);
        }
    }
}
