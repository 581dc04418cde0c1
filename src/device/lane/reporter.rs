//! Tells callers how a lane's jobs ended: each call by itself, and numbered jobs together.

use tokio::sync::mpsc::UnboundedSender;

use crate::device::{Command, Failure, Job, Output, Progress, Reply};
use crate::error::Error;
use crate::trace::Activity;

/// The most launches that complete unreported, while their stream issues more.
const UNREPORTED_LAUNCHES: u64 = 1024;

#[derive(Default)]
pub struct Reporter {
    /// The bound `Submit` call. Its credits bound what can pile up here.
    reports: Option<UnboundedSender<Progress>>,
    completed_through: u64,
    reported_through: u64,
    outputs: Vec<(u64, Output)>,
    /// Something other than a launch is unreported.
    may_be_awaited: bool,
    /// Completions that the lane's meter has not had yet.
    pub uncounted: u64,
}

impl Reporter {
    /// A failure that the stream already has is reported at once.
    pub fn bound_to(reports: UnboundedSender<Progress>, failure: Option<&Error>) -> Self {
        let mut reporter = Self { reports: Some(reports), ..Self::default() };
        if let Some(error) = failure {
            reporter.fail(error.clone(), None, None);
        }
        reporter
    }

    pub fn complete(&mut self, Job { mut command, reply, activity }: Job, output: Output) {
        if let Command::RecordEvent(recording) = &mut command {
            recording.complete();
        }
        self.may_be_awaited |= !matches!(command, Command::Launch(_));
        self.uncounted += 1;
        // The references go first, so that a `Free` after the reply really frees.
        drop(command);
        if let Some(activity) = activity {
            activity.end(None);
        }
        match reply {
            Reply::Call(reply, _permit) => drop(reply.send(Ok(output))),
            Reply::Numbered(number) => {
                self.completed_through = number;
                if !matches!(output, Output::Nothing) {
                    self.outputs.push((number, output));
                }
            }
        }
    }

    /// Numbered jobs hear of it through [`fail`](Self::fail).
    pub fn refuse(reply: Reply, activity: Option<Activity>, error: Error) {
        if let Some(activity) = activity {
            activity.end(Some(&error));
        }
        if let Reply::Call(reply, _permit) = reply {
            let _ = reply.send(Err(error));
        }
    }

    /// `started` is the last numbered job that may have had an effect; `culprit` the one that failed.
    pub fn fail(&mut self, error: Error, started: Option<u64>, culprit: Option<u64>) {
        self.flush();
        let completed_through = self.completed_through;
        let submitted_through = started.unwrap_or(completed_through);
        self.send(Progress::Failed(Failure {
            error,
            completed_through,
            submitted_through,
            command: culprit,
        }));
    }

    pub fn end(&mut self, cause: Error) {
        self.flush();
        self.send(Progress::Ended(cause));
        self.reports = None;
    }

    pub fn is_due(&self) -> bool {
        self.may_be_awaited
            || !self.outputs.is_empty()
            || self.completed_through - self.reported_through >= UNREPORTED_LAUNCHES
    }

    pub fn flush(&mut self) {
        self.may_be_awaited = false;
        if self.reported_through != self.completed_through {
            self.reported_through = self.completed_through;
            let outputs = std::mem::take(&mut self.outputs);
            self.send(Progress::Completed { through: self.completed_through, outputs });
        }
    }

    fn send(&self, progress: Progress) {
        if let Some(reports) = &self.reports {
            // A call that has gone is about to unbind.
            let _ = reports.send(progress);
        }
    }
}
