//! The commands of one `Submit` call or ring. This module numbers them, limits them by credits, and
//! reports their progress. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use npud_proto::v1::{self as pb, command::Kind};
use tokio::sync::mpsc;

use super::resolver::resolve;
use super::streams::{StreamEntry, already_bound, cancelled};
use super::unary::{JOB_BYTES, job_bytes, stream_of};
use crate::bounds::wire::{self, Entries, Split};
use crate::bounds::{Held, Priority};
use crate::broker::fields::required;
use crate::broker::lease::{Call, unknown_handle};
use crate::device::{Command, Failure, Job, Output, Progress, Reply};
use crate::error::{Error, Reason, Result};
use crate::limits::{BATCH_COMMANDS, SUBMIT_BYTES, SUBMIT_COMMANDS};
use crate::trace::Origin;

/// This keeps a response under the 4 MiB that gRPC clients accept by default.
const RESPONSE_DATA_BYTES: usize = 3 << 20;
/// The worker starts on the first commands of a batch while the rest are resolved.
const JOBS_PER_MESSAGE: usize = 64;
/// One piece of a batch ends after this many bytes, even if it has fewer commands.
const PIECE_BYTES: usize = 64 << 10;
const RECORDING_BYTES: usize = 64;
/// The charge changes in steps of this size, so that most commands do not touch the shared budgets.
const CHARGE_STEP: usize = 16 << 10;

/// What a command takes until its end has been reported.
#[derive(Default)]
struct Cost {
    credit: u64,
    memory: usize,
}

/// A decoded command, or the reason why it was refused before it was decoded.
pub struct Received {
    pub command: Result<pb::Command>,
    pub encoded_bytes: usize,
}

impl Received {
    fn credit(&self) -> u64 {
        self.command.as_ref().map_or(self.encoded_bytes as u64, pb::Command::credit_bytes)
    }
}

pub struct Submission {
    call: Arc<Call>,
    handle: u64,
    entry: Arc<StreamEntry>,
    progress: mpsc::UnboundedReceiver<Progress>,
    /// The commands that are waiting for credit. They stay encoded until they have it.
    batch: Entries,
    /// The first of those commands, and the credit that it needs, if that is known.
    next: Option<(Bytes, u64)>,
    /// The commands that have been resolved, and have not been given to the worker yet.
    jobs: Vec<Job>,
    cancels_after_batch: bool,
    half_closed: bool,
    next_number: u64,
    /// The cost of each command whose end has not been reported, up to `next_number`.
    costs: VecDeque<Cost>,
    /// The sum of those costs, and the charge that covers its memory.
    out: Cost,
    memory: Held,
    /// A command was over the budget and will fail the stream, so the later ones are dropped.
    is_over_budget: bool,
    sent_credits: bool,
    completed_through: u64,
    reported_through: u64,
    outputs: VecDeque<(u64, Output)>,
    failure: Option<Failure>,
    failure_reported: bool,
    /// A cancel has been sent to the worker, so the call must not end with success.
    awaits_failure: bool,
    extra_work: usize,
}

impl Submission {
    pub fn bind(call: Arc<Call>, handle: u64) -> Result<Self> {
        let entry = call.get::<StreamEntry>(handle)?;
        if std::mem::replace(&mut *entry.bound.lock(), true) {
            return Err(already_bound("it takes one at a time"));
        }
        Ok(Self {
            memory: call.lease.budget.nothing(),
            call,
            handle,
            progress: entry.stream.bind(),
            entry,
            batch: Entries::default(),
            next: None,
            jobs: Vec::new(),
            cancels_after_batch: false,
            half_closed: false,
            next_number: 1,
            costs: VecDeque::new(),
            out: Cost::default(),
            is_over_budget: false,
            sent_credits: false,
            completed_through: 0,
            reported_through: 0,
            outputs: VecDeque::new(),
            failure: None,
            failure_reported: false,
            awaits_failure: false,
            extra_work: 0,
        })
    }

    /// More commands may be received only after all the earlier ones have had credit.
    pub fn has_enqueued_all(&self) -> bool {
        self.next.is_none() && !self.cancels_after_batch
    }

    pub fn device(&self) -> u32 {
        self.entry.stream.chip.id
    }

    /// Returns the work that the latest commands took beyond their size, as a number of bytes.
    pub fn take_extra_work(&mut self) -> usize {
        std::mem::take(&mut self.extra_work)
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

    pub fn receive_batch(&mut self, batch: Split<pb::SubmitRequest>) -> Result<()> {
        let Split { head: request, entries } = batch;
        self.check_stream(request.stream)?;
        BATCH_COMMANDS.check(entries.len())?;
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
        (self.batch, self.cancels_after_batch) = (entries, request.cancel);
        self.take_next();
        Ok(())
    }

    fn take_next(&mut self) -> Option<(Bytes, u64)> {
        std::mem::replace(&mut self.next, self.batch.next().map(|entry| (entry, 0)))
    }

    /// Takes one entry of a ring, which nothing else pays for. Returns false if it has no credit.
    #[inline]
    pub fn receive(&mut self, received: Received) -> bool {
        let (credit, bytes) = (received.credit(), received.encoded_bytes);
        self.has_credit(credit).then(|| self.add(received, credit, bytes)).is_some()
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

    /// Whether `enqueue` has anything to do.
    pub fn can_enqueue(&self) -> bool {
        self.next.as_ref().map_or(self.cancels_after_batch, |(_, credit)| self.has_credit(*credit))
    }

    /// Whether the next `enqueue` will take milliseconds.
    pub fn is_next_long(&self) -> bool {
        self.next.as_ref().is_some_and(|(entry, _)| wire::is_long(wire::COMMAND, entry))
    }

    /// Gives the worker the next piece of the batch, as far as the credits allow.
    pub fn enqueue(&mut self) -> Result<()> {
        let mut bytes = 0;
        for _ in 0..JOBS_PER_MESSAGE {
            let Some((entry, credit)) = &self.next else { break };
            let encoded_bytes = entry.len();
            let is_last = bytes > 0 && bytes + encoded_bytes > PIECE_BYTES;
            if is_last || !self.has_credit(*credit) {
                break;
            }
            bytes += encoded_bytes.max(1);
            let received = match wire::decode(wire::COMMAND, entry.clone()) {
                Err(error) if error.reason() == Reason::MalformedMessage => return Err(error),
                command => Received { command, encoded_bytes },
            };
            let credit = received.credit();
            if !self.has_credit(credit) {
                self.next.iter_mut().for_each(|(_, needed)| *needed = credit);
                break;
            }
            self.take_next();
            self.add(received, credit, 0);
            bytes += self.take_extra_work();
        }
        self.flush();
        if self.next.is_none() && std::mem::take(&mut self.cancels_after_batch) {
            self.cancel();
        }
        Ok(())
    }

    /// Gives the worker the commands that have been resolved.
    pub fn flush(&mut self) -> &mut Self {
        if !self.jobs.is_empty() {
            self.entry.stream.enqueue(std::mem::take(&mut self.jobs));
        }
        self
    }

    /// A failed stream drops its commands, so they need no credit.
    fn has_credit(&self, credit: u64) -> bool {
        self.failure.is_some()
            || (self.costs.len() < SUBMIT_COMMANDS.most
                && self.out.credit + credit <= SUBMIT_BYTES.most as u64)
    }

    /// Numbers a command that has credit, and makes its job.
    #[inline]
    fn add(&mut self, Received { command, .. }: Received, credit: u64, unpaid_bytes: usize) {
        let number = self.next_number;
        self.next_number += 1;
        if self.failure.is_some() {
            return self.drop_command(command);
        }
        self.out.credit += credit;
        if self.is_over_budget {
            self.costs.push_back(Cost { credit, memory: 0 });
            return self.drop_command(command);
        }
        let stated = command.as_ref().ok();
        let origin = match stated.map_or(0, |command| command.external_id) {
            0 => self.call.origin,
            external_id => Origin { external_id, ..self.call.origin },
        };
        let kind = stated.and_then(|command| command.kind.as_ref());
        let is_replay = matches!(kind, Some(pb::command::Kind::Replay(_)));
        let memory = unpaid_bytes + kind.map_or(JOB_BYTES, job_bytes);
        let (command, memory) = match self.charge(memory) {
            Ok(()) => (command.and_then(|command| self.resolve(command)), memory),
            Err(error) => {
                self.is_over_budget = true;
                self.drop_command(command);
                (Err(error), 0)
            }
        };
        self.costs.push_back(Cost { credit, memory });
        let command = command.unwrap_or_else(Command::Refused);
        // A replay is small, but it looks up each buffer of its recording, even if it is then refused.
        match &command {
            Command::Replay(replay) => self.extra_work += replay.memory.bytes(),
            _ if is_replay => self.extra_work += npud_proto::MAX_MESSAGE_BYTES,
            _ => {}
        }
        let mut activity = command.activity(&origin, Some(self.entry.stream.chip.id), self.handle);
        activity.iter_mut().for_each(|activity| activity.record().command_number = number);
        if self.jobs.len() == 1 {
            self.jobs.reserve(JOBS_PER_MESSAGE - 1);
        } else if self.jobs.is_empty() {
            self.jobs.reserve_exact(1);
        }
        self.jobs.push(Job::new(command, Reply::Numbered(number), activity));
    }

    #[inline]
    fn charge(&mut self, bytes: usize) -> Result<()> {
        let needed = self.out.memory + bytes;
        if needed > self.memory.bytes() {
            let priority = if needed <= CHARGE_STEP { Priority::Small } else { Priority::Ordinary };
            self.memory.resize(needed.next_multiple_of(CHARGE_STEP), priority)?;
        }
        self.out.memory = needed;
        Ok(())
    }

    fn resolve(&self, command: pb::Command) -> Result<Command> {
        let kind = required(command.kind, "kind")?;
        self.check_stream(stream_of(&kind))?;
        resolve(&self.call, kind, Some(&self.entry.stream.chip))
    }

    /// A dropped recording still gets its number, so that the waits for it fail.
    fn drop_command(&self, command: Result<pb::Command>) {
        if let Ok(command @ pb::Command { kind: Some(Kind::RecordEvent(_)), .. }) = command {
            drop(self.resolve(command).map(|it| Job::new(it, Reply::Numbered(0), None)));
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
                (self.costs, self.out, self.is_over_budget) = Default::default();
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
    /// The charge that is returned with the report pays for its results.
    pub fn report(&mut self) -> (pb::SubmitResponse, Option<Held>) {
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
            response.results.push(pb::CommandResult { number, value: output.into_value() });
        }
        self.reported_through =
            self.outputs.front().map_or(self.completed_through, |(unsent, _)| unsent - 1);
        response.completed_through = self.reported_through;
        while self.next_number - (self.costs.len() as u64) <= self.reported_through
            && let Some(cost) = self.costs.pop_front()
        {
            self.out.credit -= cost.credit;
            self.out.memory -= cost.memory;
        }
        // After a failure, `out` no longer counts the results that are still to be reported.
        let kept = match self.failure.is_some() && !self.outputs.is_empty() {
            true => self.memory.bytes(),
            false => self.out.memory.next_multiple_of(CHARGE_STEP).max(CHARGE_STEP),
        };
        let released = self.memory.bytes().saturating_sub(kept);
        let released = (released > 0).then(|| self.memory.split(released));
        if self.costs.is_empty() {
            self.costs.shrink_to(JOBS_PER_MESSAGE);
            self.outputs.shrink_to(JOBS_PER_MESSAGE);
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
        (response, released)
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.jobs.clear();
        while let Some((entry, _)) = self.take_next() {
            // A recording is small, and decoding the large commands could take long.
            if entry.len() <= RECORDING_BYTES {
                self.drop_command(wire::decode(wire::COMMAND, entry));
            }
        }
        self.entry.stream.unbind();
        *self.entry.bound.lock() = false;
    }
}
