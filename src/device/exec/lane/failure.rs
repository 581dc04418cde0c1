//! How a lane fails: which work is stopped, which jobs get the error, and when their callers are told.

use std::collections::HashMap;
use std::mem::take;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Lane;
use crate::device::command::{Command, Place, Use, in_step};
use crate::device::exec::job::{Job, Reply};
use crate::device::exec::queue::Suspects;
use crate::device::memory::{BufferKind, Pin};
use crate::error::{Because, Error, Reason, Result};
use crate::trace::Activity;

/// Callers are told of a failure after its work has stopped, so that they can reuse its memory. But
/// they do not wait longer than this.
pub const STOPPING_TIME: Duration = Duration::from_millis(250);

/// Which jobs get a failure's own error. The later jobs get `DROPPED`.
pub enum Blame {
    /// Only the head gets it. Nothing is on the device.
    Head,
    /// This many of the oldest started jobs get it.
    Oldest(usize),
    Started,
    All,
}

pub struct UnreportedFailure {
    error: Error,
    last_started: Option<u64>,
    /// The number of the job that failed, if only one job can be the cause.
    cause: Option<u64>,
    replies: Vec<(Reply, Option<Activity>)>,
    /// This many of `replies` get the error itself.
    blamed: usize,
    /// Dropping these senders answers the calls that cancelled the stream.
    pub cancellers: Vec<oneshot::Sender<()>>,
    pub due: Instant,
}

impl Lane {
    /// Marks the lane as failed and removes its jobs, and only then aborts the stream. An aborted
    /// stream looks complete, so it must never be polled again.
    pub(super) fn fail(&mut self, error: Error, blame: Blame) {
        if self.failure.is_some() {
            return;
        }
        let error = self.find_dead_publisher(&error).unwrap_or(error);
        let (error, failed_job) = self.name_step(error, &blame);
        self.meter_failure(&error);
        let mut started = take(&mut self.issued);
        if self.head_started || matches!(blame, Blame::Head) {
            started.extend(self.waiting.pop_front());
        }
        (self.head_started, self.head_error, self.deadlock_check) = (false, None, None);
        let blamed = match blame {
            Blame::Head | Blame::Started => started.len(),
            Blame::Oldest(jobs) => jobs,
            Blame::All => usize::MAX,
        };
        let is_suspect = |job: &&Job| !matches!(*job.run.command, Command::Synchronize);
        let mut suspects = started.iter().take(blamed).filter(is_suspect);
        let cause = match blame {
            Blame::Head => started.front(),
            Blame::All => None,
            _ if failed_job.is_some() => failed_job.and_then(|index| started.get(index)),
            Blame::Oldest(_) | Blame::Started => {
                suspects.next().filter(|_| suspects.next().is_none())
            }
        };
        let (cause, last_started) =
            (cause.and_then(number_of), started.iter().rev().find_map(number_of));

        let (mut runs, mut replies): (Vec<_>, Vec<_>) =
            started.into_iter().map(|job| (job.run, (job.reply, job.activity))).unzip();
        replies.extend(take(&mut self.waiting).into_iter().map(|job| (job.reply, job.activity)));
        // Whoever waits for these recordings is told now, and not after the abort.
        runs.iter_mut().for_each(|run| run.cursor.recording = None);
        if let Some(step) = self.host_step.take().filter(|step| !step.only_waits) {
            let runs = take(&mut runs);
            drop(step.stop);
            self.stopping.push(step.future.map(|_| drop(runs)).boxed());
        }
        if let Some(queue) = self.queue.take_if(|queue| !queue.is_idle()) {
            self.stopping.push(queue.discard(runs).boxed());
        }
        self.failure = Some(error.clone());
        let (cancellers, due) = (Vec::new(), Instant::now() + STOPPING_TIME);
        self.unreported = Some(UnreportedFailure {
            error,
            last_started,
            cause,
            replies,
            blamed,
            cancellers,
            due,
        });
    }

    /// Returns the fault that the stream has passed. A CANN stream cannot leave its mode, so after a
    /// change the next job takes a new one.
    pub(super) fn set_fault_mode(&mut self, continues: Option<bool>) -> Result<Option<Error>> {
        let super::LaneKind::Named(_, config) = &mut self.kind else { return Ok(None) };
        let changes = continues.is_some_and(|wanted| wanted != config.continues_after_faults);
        if changes && !(self.waiting.is_empty() && self.issued.is_empty()) {
            return Err(Reason::StreamBusy.because("the stream has unfinished commands"));
        }
        let fault = self.queue.as_mut().and_then(|queue| queue.cann.passed_fault.take());
        if changes {
            config.continues_after_faults ^= true;
            self.queue = None;
        }
        Ok(fault.map(Error::fault))
    }

    /// Adds to the error which step of a replay has failed. Also returns that replay's index among
    /// the started jobs, if it is certain to be the cause.
    fn name_step(&self, error: Error, blame: &Blame) -> (Error, Option<usize>) {
        let suspects = match blame {
            Blame::All => None,
            Blame::Head => self.waiting.front().map(|head| {
                let step = head.run.cursor.step;
                Suspects { job: self.issued.len(), steps: step..=step, is_certain: true }
            }),
            Blame::Oldest(_) | Blame::Started => {
                let has_timed_out = matches!(blame, Blame::Oldest(_));
                self.queue.as_ref().and_then(|queue| queue.suspect_steps(has_timed_out))
            }
        };
        let Some(Suspects { job, steps, is_certain }) = suspects else { return (error, None) };
        let mut started = self.issued.iter().chain(self.waiting.front());
        let Some(Command::Replay(replay)) = started.nth(job).map(|job| &*job.run.command) else {
            return (error, None);
        };
        let ((first, last), error) =
            (steps.into_inner(), error.with("recording", replay.steps.handle));
        if is_certain || (job == 0 && first == last) {
            return (in_step(error, first), is_certain.then_some(job));
        }
        let error = error.during(format_args!("while steps {first} to {last} were unfinished"));
        (error.with("first_step", first).with("last_step", last), None)
    }

    /// A task on a publication whose owner has died gives an ordinary fault. To find the real
    /// cause, this reads one byte of each publication that the tasks use.
    fn find_dead_publisher(&self, error: &Error) -> Option<Error> {
        if !matches!(error.reason(), Reason::DeviceFault | Reason::CannError) {
            return None;
        }
        let mut publications = HashMap::new();
        for job in self.issued.iter().chain(self.waiting.front()) {
            job.run.command.for_each_buffer(|buffer, usage| {
                if buffer.kind == BufferKind::Published && matches!(usage, Use::Read | Use::Write) {
                    publications
                        .insert(buffer.position(), Place { buffer: buffer.clone(), offset: 0 });
                }
            });
        }
        let mut errors = publications
            .values()
            .filter_map(|start| start.read_now(&Pin::default(), &mut [0]).err());
        errors.find(|cause| cause.reason() == Reason::OwnerGone)
    }

    /// Tells the callers of the failure, if they have not been told yet.
    pub(super) fn report_failure(&mut self) {
        let Some(mut failure) = self.unreported.take() else { return };
        if !self.has_stopped() {
            failure.error = failure.error.with("still_running", true);
        }
        let error = &failure.error;
        self.reporter.fail(error.clone(), failure.last_started, failure.cause);
        let dropped =
            Reason::Dropped.because(format!("an earlier command on the stream failed: {error}"));
        for (index, (reply, activity)) in failure.replies.into_iter().enumerate() {
            reply.refuse(activity, if index < failure.blamed { error } else { &dropped }.clone());
        }
    }
}

fn number_of(job: &Job) -> Option<u64> {
    if let Reply::Numbered(number) = job.reply { Some(number) } else { None }
}

pub fn unacknowledged(failure: &Error) -> Error {
    Reason::StreamFailed.because(format!("the stream has a failure to acknowledge: {failure}"))
}
