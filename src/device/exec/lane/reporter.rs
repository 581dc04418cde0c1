//! Tells callers how a lane's jobs ended. Each call gets its own reply, and numbered jobs are batched.

use tokio::sync::mpsc::UnboundedSender;

use crate::device::command::{Command, Output};
use crate::device::exec::job::{Failure, Job, Progress, Reply};
use crate::error::Error;

/// While a stream is still issuing, at most this many launches complete without a report.
const UNREPORTED_LAUNCHES: u64 = 1024;

#[derive(Default)]
pub struct Reporter {
    /// This leads to the bound `Submit` call, whose credits limit the length of the channel.
    reports: Option<UnboundedSender<Progress>>,
    completed_through: u64,
    reported_through: u64,
    outputs: Vec<(u64, Output)>,
    /// A job other than a launch has completed and is not reported yet.
    may_be_awaited: bool,
    /// The number of completed jobs that the lane's meter has not counted yet.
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

    pub fn complete(&mut self, Job { mut run, reply, activity }: Job, output: Output) {
        if let Some(recording) = run.cursor.recording.take()
            && let Some(time) = run.cursor.timestamps.pop()
        {
            recording.complete(time);
        }
        self.may_be_awaited |= !matches!(*run.command, Command::Launch(_));
        self.uncounted += 1;
        // The buffers are released first, so that a `Free` after the reply really frees the memory.
        drop(run);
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

    /// `started` is the last numbered job that may have had an effect. `command` is the one that failed.
    pub fn fail(&mut self, error: Error, started: Option<u64>, command: Option<u64>) {
        self.flush();
        let completed_through = self.completed_through;
        let submitted_through = started.unwrap_or(completed_through);
        self.send(Progress::Failed(Failure {
            error,
            completed_through,
            submitted_through,
            command,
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
            // If the call has ended, its `Unbind` message is about to arrive.
            let _ = reports.send(progress);
        }
    }
}
