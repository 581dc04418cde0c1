//! How a lane fails: what is stopped, who is blamed, and when they hear.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::{Lane, Reporter};
use crate::device::{BufferKind, Command, Job, Place, Reply};
use crate::error::{Code, Error};
use crate::trace::Activity;

/// Callers hear of a failure once its work has stopped, so that they can reuse its memory, but
/// they are not kept waiting for longer than this.
const STOPPING_TIME: Duration = Duration::from_millis(250);

/// Which jobs get a failure's own error. The others were dropped behind it.
pub enum Blame {
    /// The first waiting job; nothing is on the device.
    Head,
    /// This many of the oldest issued jobs.
    Oldest(usize),
    /// Whatever has started.
    Started,
    All,
}

/// A failure that its callers have not heard of yet.
pub struct Verdict {
    error: Error,
    last_started: Option<u64>,
    culprit: Option<u64>,
    replies: Vec<(Reply, Option<Activity>)>,
    /// How many of `replies` get the error itself.
    blamed: usize,
    /// Dropping these answers them.
    pub cancellers: Vec<oneshot::Sender<()>>,
    pub due: Instant,
}

impl Lane {
    /// Marks the stream failed, drops every job, and only then aborts: an aborted stream looks
    /// complete, so it is never polled again.
    pub(super) fn fail(&mut self, error: Error, blame: Blame) {
        if self.failure.is_some() {
            return;
        }
        let error = self.dead_owner_behind(&error).unwrap_or(error);
        let counts = self.take_counts();
        self.meter.note_failure(&self.chip, &self.tenant, counts, &error);
        let head_started = self.head_started || matches!(blame, Blame::Head);
        let mut started = std::mem::take(&mut self.issued);
        let mut dropped = VecDeque::new();
        match self.pop_head() {
            Some(head) if head_started => started.push_back(head),
            head => dropped.extend(head),
        }
        dropped.append(&mut self.waiting);
        let blamed = match blame {
            Blame::Head | Blame::Started => started.len(),
            Blame::Oldest(jobs) => jobs,
            Blame::All => usize::MAX,
        };
        let mut suspects =
            started.iter().take(blamed).filter(|job| !matches!(job.command, Command::Synchronize));
        let culprit = match blame {
            Blame::Head => started.front(),
            Blame::All => None,
            Blame::Oldest(_) | Blame::Started => {
                suspects.next().filter(|_| suspects.next().is_none())
            }
        };
        let (culprit, last_started) =
            (culprit.and_then(number_of), started.iter().rev().find_map(number_of));

        let (mut commands, mut replies): (Vec<_>, Vec<_>) =
            started.into_iter().map(|job| (job.command, (job.reply, job.activity))).unzip();
        replies.extend(dropped.into_iter().map(|job| (job.reply, job.activity)));
        for command in &commands {
            if let Command::RecordEvent(recording) = command {
                recording.fail();
            }
        }
        if let Some(detour) = self.detour.take().filter(|detour| !detour.only_waits) {
            let commands = std::mem::take(&mut commands);
            self.leftovers.push(detour.future.map(|_| drop(commands)).boxed());
        }
        if let Some(queue) = self.queue.take_if(|queue| !queue.is_idle()) {
            self.leftovers.push(queue.scrap(std::mem::take(&mut commands)).boxed());
        }
        drop(commands);
        let due = Instant::now() + STOPPING_TIME;
        self.verdict = Some(Verdict {
            error: error.clone(),
            last_started,
            culprit,
            replies,
            blamed,
            cancellers: Vec::new(),
            due,
        });
        self.failure = Some(error);
    }

    /// A task on a publication whose owner has died fails like any other, so each is tried.
    fn dead_owner_behind(&self, error: &Error) -> Option<Error> {
        if !["DEVICE_FAULT", "CANN_ERROR"].contains(&error.reason()) {
            return None;
        }
        let (jobs, mut tried) = (self.issued.iter().chain(self.waiting.front()), HashSet::new());
        jobs.flat_map(|job| job.command.buffers())
            .filter(|buffer| buffer.kind == BufferKind::Published && tried.insert(buffer.address()))
            .filter_map(|buffer| {
                Place { buffer: buffer.clone(), offset: 0 }.read_now(&mut [0]).err()
            })
            .find(|cause| cause.reason() == "OWNER_GONE")
    }

    /// Tells the callers of a failure, if they have not been told.
    pub(super) fn announce(&mut self) {
        let Some(Verdict {
            mut error,
            last_started,
            culprit,
            replies,
            blamed,
            cancellers: _answered,
            ..
        }) = self.verdict.take()
        else {
            return;
        };
        if !self.leftovers_have_ended() {
            error = error.with("still_running", true);
        }
        self.reporter.fail(error.clone(), last_started, culprit);
        let behind = dropped_behind(&error);
        for (index, (reply, activity)) in replies.into_iter().enumerate() {
            Reporter::refuse(
                reply,
                activity,
                if index < blamed { &error } else { &behind }.clone(),
            );
        }
    }
}

fn number_of(job: &Job) -> Option<u64> {
    match job.reply {
        Reply::Numbered(number) => Some(number),
        Reply::Call(..) => None,
    }
}

fn dropped_behind(failure: &Error) -> Error {
    Code::Aborted.because("DROPPED", format!("an earlier command on the stream failed: {failure}"))
}

pub fn unacknowledged(failure: &Error) -> Error {
    Code::FailedPrecondition
        .because("STREAM_FAILED", format!("the stream has a failure to acknowledge: {failure}"))
}
