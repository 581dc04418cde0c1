//! The commands of one `Submit` call or ring. This module numbers them, limits them by credits, and
//! reports their progress. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use npud_proto::v1::{self as pb, command::Kind, command_result::Value};
use tokio::sync::mpsc;

use super::resolver::resolve;
use super::streams::{StreamEntry, already_bound, cancelled};
use super::unary::stream_of;
use crate::broker::fields::required;
use crate::broker::lease::{Call, unknown_handle};
use crate::device::{Command, Failure, Job, Output, Progress, Reply};
use crate::error::{Error, Result};
use crate::limits::{BATCH_COMMANDS, SUBMIT_BYTES, SUBMIT_COMMANDS};
use crate::trace::Origin;

/// This keeps a response under the 4 MiB that gRPC clients accept by default.
const RESPONSE_DATA_BYTES: usize = 3 << 20;
/// The worker starts on the first commands of a batch while the rest are resolved.
const JOBS_PER_MESSAGE: usize = 64;

pub struct Submission {
    call: Arc<Call>,
    handle: u64,
    entry: Arc<StreamEntry>,
    progress: mpsc::UnboundedReceiver<Progress>,
    /// The commands that have been received and are waiting for credit.
    batch: VecDeque<pb::Command>,
    cancels_after_batch: bool,
    half_closed: bool,
    next_number: u64,
    /// The byte cost of each command whose end has not been reported, up to `next_number`.
    costs: VecDeque<u64>,
    bytes_out: u64,
    sent_credits: bool,
    completed_through: u64,
    reported_through: u64,
    outputs: VecDeque<(u64, Output)>,
    failure: Option<Failure>,
    failure_reported: bool,
    /// A cancel has been sent to the worker, so the call must not end with success.
    awaits_failure: bool,
}

impl Submission {
    pub fn bind(call: Arc<Call>, handle: u64) -> Result<Self> {
        let entry = call.get::<StreamEntry>(handle)?;
        if std::mem::replace(&mut *entry.bound.lock(), true) {
            return Err(already_bound("it takes one at a time"));
        }
        Ok(Self {
            call,
            handle,
            progress: entry.stream.bind(),
            entry,
            batch: VecDeque::new(),
            cancels_after_batch: false,
            half_closed: false,
            next_number: 1,
            costs: VecDeque::new(),
            bytes_out: 0,
            sent_credits: false,
            completed_through: 0,
            reported_through: 0,
            outputs: VecDeque::new(),
            failure: None,
            failure_reported: false,
            awaits_failure: false,
        })
    }

    /// More commands may be received only after all the earlier ones have had credit.
    pub fn has_enqueued_all(&self) -> bool {
        self.batch.is_empty()
    }

    pub fn has_unfinished(&self) -> bool {
        !self.costs.is_empty() || self.awaits_failure
    }

    /// The future ends when the stream's chip is stuck, because the worker may then never report.
    pub fn stuck(&self) -> impl Future<Output = Error> + use<> {
        let health = self.entry.stream.chip.health.clone();
        async move { health.stuck().await }
    }

    pub fn is_half_closed(&self) -> bool {
        self.half_closed
    }

    pub fn half_close(&mut self) {
        self.half_closed = true;
    }

    /// There is an outcome after the client has half-closed the call and has been sent every report.
    pub fn outcome(&self) -> Option<Result<()>> {
        (self.half_closed && !self.has_report() && self.costs.is_empty() && !self.awaits_failure)
            .then(|| self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.error.clone())))
    }

    /// Commands may have been lost, so nothing may run as if they had completed.
    pub fn abort(&self, cause: &Error) {
        drop(self.entry.stream.cancel(cause.clone().during("its Submit call broke")));
    }

    pub fn receive_batch(&mut self, request: pb::SubmitRequest) -> Result<()> {
        self.check_stream(request.stream)?;
        BATCH_COMMANDS.check(request.commands.len())?;
        if request.first_number != 0 && request.first_number != self.next_number {
            let problem = format_args!(
                "is {}, but the next number is {}",
                request.first_number, self.next_number
            );
            return Err(Error::invalid("first_number", problem));
        }
        if request.acknowledge {
            self.acknowledge();
        }
        (self.batch, self.cancels_after_batch) = (request.commands.into(), request.cancel);
        Ok(())
    }

    pub fn receive(&mut self, command: pb::Command) {
        self.batch.push_back(command);
    }

    /// Only a failure that the client has been told of can be acknowledged.
    pub fn acknowledge(&mut self) {
        if self.failure_reported {
            drop(self.entry.stream.acknowledge());
            (self.failure, self.failure_reported) = (None, false);
        }
    }

    pub fn cancel(&mut self) {
        if self.failure.is_none() && !std::mem::replace(&mut self.awaits_failure, true) {
            drop(self.entry.stream.cancel(cancelled()));
        }
    }

    fn check_stream(&self, stream: u64) -> Result<()> {
        if stream == 0 || stream == self.handle {
            return Ok(());
        }
        Err(Error::invalid(
            "stream",
            format_args!("is {stream}, but this call is bound to stream {}", self.handle),
        ))
    }

    /// Gives the worker as many received commands as the credits allow.
    pub fn enqueue(&mut self) {
        if self.failure.is_some() {
            self.drop_batch();
        }
        while !self.batch.is_empty() {
            let mut jobs = Vec::with_capacity(self.batch.len().min(JOBS_PER_MESSAGE));
            while jobs.len() < JOBS_PER_MESSAGE
                && let Some(command) = self.next_with_credit()
            {
                let origin = match command.external_id {
                    0 => self.call.origin,
                    external_id => Origin { external_id, ..self.call.origin },
                };
                let command = self.resolve(command).unwrap_or_else(Command::Refused);
                let mut activity =
                    command.activity(&origin, Some(self.entry.stream.chip.id), self.handle);
                activity
                    .iter_mut()
                    .for_each(|activity| activity.record().command_number = self.next_number);
                jobs.push(Job::new(command, Reply::Numbered(self.next_number), activity));
                self.next_number += 1;
            }
            if jobs.is_empty() {
                return;
            }
            self.entry.stream.enqueue(jobs);
        }
        if std::mem::take(&mut self.cancels_after_batch) {
            self.cancel();
        }
    }

    fn next_with_credit(&mut self) -> Option<pb::Command> {
        let cost = self.batch.front()?.credit_bytes();
        if self.costs.len() == SUBMIT_COMMANDS.most
            || self.bytes_out + cost > SUBMIT_BYTES.most as u64
        {
            return None;
        }
        self.costs.push_back(cost);
        self.bytes_out += cost;
        self.batch.pop_front()
    }

    fn resolve(&self, command: pb::Command) -> Result<Command> {
        let kind = required(command.kind, "kind")?;
        self.check_stream(stream_of(&kind))?;
        resolve(&self.call, kind, Some(&self.entry.stream.chip))
    }

    fn drop_batch(&mut self) {
        for command in std::mem::take(&mut self.batch) {
            self.next_number += 1;
            // A dropped recording still gets its number, so that the waits for it fail.
            if matches!(command.kind, Some(Kind::RecordEvent(_))) {
                drop(self.resolve(command).map(|it| Job::new(it, Reply::Numbered(0), None)));
            }
        }
    }

    /// Receives the worker's next report. An error means that the stream has ended.
    pub fn poll_progress(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let progress = ready!(self.progress.poll_recv(context));
        let gone = || Progress::Ended(unknown_handle("stream", self.handle));
        Poll::Ready(self.apply(progress.unwrap_or_else(gone)))
    }

    fn apply(&mut self, progress: Progress) -> Result<()> {
        match progress {
            Progress::Completed { through, outputs } => {
                self.completed_through = through;
                self.outputs.extend(outputs);
            }
            Progress::Failed(failure) => {
                (self.failure, self.awaits_failure) = (Some(failure), false);
                (self.costs, self.bytes_out) = Default::default();
            }
            Progress::Ended(cause) => return Err(cause),
        }
        Ok(())
    }

    pub fn has_report(&self) -> bool {
        !self.sent_credits
            || self.completed_through != self.reported_through
            || (self.failure.is_some() && !self.failure_reported)
    }

    /// Credit is returned only here, so results cannot accumulate for a client that does not read them.
    pub fn report(&mut self) -> pb::SubmitResponse {
        let mut response = pb::SubmitResponse::default();
        if !std::mem::replace(&mut self.sent_credits, true) {
            response.credits = Some(pb::Credits {
                commands: SUBMIT_COMMANDS.most as u64,
                bytes: SUBMIT_BYTES.most as u64,
            });
        }
        let mut data_bytes = 0;
        let mut fits = |(_, output): &mut (u64, Output)| {
            data_bytes += match output {
                Output::Data(data) => data.len(),
                // One entry encodes to at most 20 bytes.
                Output::Words(words) => 20 * words.len(),
                Output::Timings(timings) => 20 * timings.durations.len(),
                Output::Word(_) | Output::Nothing => 0,
            };
            data_bytes <= RESPONSE_DATA_BYTES
        };
        while let Some((number, output)) = self.outputs.pop_front_if(&mut fits) {
            let value = match output {
                Output::Word(word) => Value::Word(word),
                Output::Words(satisfied) => Value::Words(pb::TestResponse { satisfied }),
                Output::Timings(timings) => Value::Timings(timings),
                data => Value::Data(data.into_data()),
            };
            response.results.push(pb::CommandResult { number, value: Some(value) });
        }
        self.reported_through =
            self.outputs.front().map_or(self.completed_through, |(unsent, _)| unsent - 1);
        response.completed_through = self.reported_through;
        while self.next_number - (self.costs.len() as u64) <= self.reported_through
            && let Some(cost) = self.costs.pop_front()
        {
            self.bytes_out -= cost;
        }
        if let Some(failure) =
            self.failure.as_ref().filter(|_| self.outputs.is_empty() && !self.failure_reported)
        {
            self.failure_reported = true;
            response.failure = Some(pb::StreamFailure {
                error: Some((&failure.error).into()),
                completed_through: failure.completed_through,
                submitted_through: failure.submitted_through,
                command: failure.command.unwrap_or(0),
            });
        }
        response
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.drop_batch();
        self.entry.stream.unbind();
        *self.entry.bound.lock() = false;
    }
}
