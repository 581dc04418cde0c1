//! A command that comes as a call of its own: which stream it runs on, and when the call replies.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use npud_proto::v1::{self as pb, address::Base, argument::Value, command::Kind};
use tokio::sync::OwnedSemaphorePermit;

use super::Call;
use super::streams::already_bound;
use crate::device::{Admission, Command, Output};
use crate::error::{Error, Result};
use crate::limits;

/// A request counts once against its lease's limit for each this many bytes.
const BYTES_PER_PERMIT: usize = 64 << 10;
const LINGER: Duration = Duration::from_micros(30);

/// The stream that a command names, or 0.
pub fn stream_of(kind: &Kind) -> u64 {
    match kind {
        Kind::Write(request) => request.stream,
        Kind::Read(request) => request.stream,
        Kind::Copy(request) => request.stream,
        Kind::Fill(request) => request.stream,
        Kind::Launch(request) => request.stream,
        Kind::Signal(request) => request.stream,
        Kind::PutSignal(request) => request.stream,
        Kind::Wait(request) => request.stream,
        Kind::WaitMany(request) => request.stream,
        Kind::Test(request) => request.stream,
        Kind::Fetch(request) => request.stream,
        Kind::RecordEvent(request) => request.stream,
        Kind::WaitEvent(request) => request.stream,
        Kind::Synchronize(request) => request.stream,
        Kind::Fence(request) => request.stream,
        Kind::Quiet(request) => request.stream,
        Kind::Barrier(request) => request.stream,
        Kind::Mark(request) => request.stream,
        Kind::CopyHost(request) => request.stream,
    }
}

/// The team whose default stream a command runs on, if it names no other. Waits are left out, so
/// that they hold nothing back.
fn team_of(kind: &Kind) -> Option<u64> {
    let in_address = |address: Option<pb::Address>| match address?.base? {
        Base::Heap(heap) => Some(heap.team),
        Base::Buffer(_) => None,
    };
    let in_transfers = |transfers: &[pb::Transfer]| {
        transfers.iter().find_map(|it| in_address(it.dst).or(in_address(it.src)))
    };
    match kind {
        Kind::Write(request) => in_address(request.dst),
        Kind::Read(request) => in_address(request.src),
        Kind::Fill(request) => in_address(request.dst),
        Kind::CopyHost(request) => in_address(request.device),
        Kind::Copy(request) => in_transfers(&request.transfers),
        Kind::Signal(request) => in_address(request.update?.word),
        Kind::PutSignal(request) => {
            in_address(request.update?.word).or_else(|| in_transfers(&request.transfers))
        }
        Kind::Launch(request) => {
            request.arguments.iter().find_map(|argument| match argument.value.as_ref()? {
                Value::Address(address) => in_address(Some(*address)),
                _ => None,
            })
        }
        Kind::Fence(pb::FenceRequest { team, .. }) | Kind::Quiet(pb::QuietRequest { team, .. }) => {
            Some(*team)
        }
        _ => None,
    }
}

fn is_non_blocking(kind: &Kind) -> bool {
    match kind {
        Kind::Copy(request) => request.non_blocking,
        Kind::Signal(request) => request.non_blocking,
        Kind::PutSignal(request) => request.non_blocking,
        Kind::Fence(_) => true,
        _ => false,
    }
}

/// Keeps this runtime thread awake for a moment, serving other calls. If it slept, the worker's
/// waking it from another core would take longer than a small copy does.
async fn linger() -> Infallible {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        tokio::task::yield_now().await;
    }
    std::future::pending().await
}

impl Call {
    /// Runs one command: on the stream that it names, on its team's default one, or by itself.
    pub async fn execute(&self, kind: Kind) -> Result<Output> {
        let may_be_quick = matches!(kind, Kind::Read(_) | Kind::Write(_) | Kind::Fetch(_));
        tokio::select! {
            biased;
            outcome = self.dispatch(kind) => outcome,
            never = linger(), if may_be_quick => match never {},
        }
    }

    async fn dispatch(&self, kind: Kind) -> Result<Output> {
        let handle = match stream_of(&kind) {
            0 => team_of(&kind).map(|team| self.default_stream(team)).transpose()?,
            named => Some(named),
        };
        let non_blocking = is_non_blocking(&kind);
        let bytes = match &kind {
            Kind::Read(read) => limits::INLINE_BYTES.check(read.size_bytes).unwrap_or(0),
            other => other.encoded_len(),
        };
        let Some(handle) = handle else {
            if non_blocking {
                return Err(Error::invalid(
                    "non_blocking",
                    "needs a stream, or an address in a team's heap",
                ));
            }
            let permit = self.permit(bytes, false).await?;
            let is_signal = matches!(kind, Kind::Signal(_) | Kind::PutSignal(_));
            return match self.resolve(kind, None)? {
                // A retry that has nothing left to do.
                Command::Synchronize if is_signal => Ok(Output::Nothing),
                command => self.run_alone(command, Some(permit)).await,
            };
        };
        let permit = self.permit(bytes, non_blocking).await?;
        let named = self.stream(handle)?;
        // Resolving it changes the event, which a refused call must not.
        if matches!(kind, Kind::RecordEvent(_)) {
            named.stream.check().await?;
        }
        let command = self.resolve(kind, Some(named.stream.chip()))?;
        let activity = command.activity(&self.origin, Some(named.stream.chip().id), handle);
        let admission = Admission { permit: Some(permit), activity };
        if non_blocking {
            named.stream.post(command, admission).await.map(|()| Output::Nothing)
        } else {
            named.stream.run(command, admission).await
        }
    }

    fn default_stream(&self, team: u64) -> Result<u64> {
        let handle = self.member(team)?.stream;
        // A call could overtake that one's batches, and a signal arrive before its put.
        if *self.stream(handle)?.bound.lock() {
            return Err(already_bound("it is this PE's default stream, so send the command there"));
        }
        Ok(handle)
    }

    pub(super) fn run_alone(
        &self,
        command: Command,
        permit: Option<OwnedSemaphorePermit>,
    ) -> impl Future<Output = Result<Output>> + Send + use<> {
        // One with no chip of its own needs a stream, and is about to be refused.
        let activity = command.home().and_then(|_| command.activity(&self.origin, None, 0));
        command.run_admitted(&self.lease.tenant, Admission { permit, activity })
    }

    /// A caller that does not block cannot know how much is unfinished, so it waits for room.
    /// It has an allowance of its own, or the `Quiet` behind it would be refused.
    pub(super) async fn permit(
        &self,
        bytes: usize,
        waits_for_room: bool,
    ) -> Result<OwnedSemaphorePermit> {
        let count = u32::try_from(1 + bytes / BYTES_PER_PERMIT).unwrap_or(u32::MAX);
        let permits =
            if waits_for_room { &self.lease.posted_commands } else { &self.lease.commands }.clone();
        if waits_for_room {
            self.while_leased(async {
                permits.acquire_many_owned(count).await.map_err(|_| Error::stopping())
            })
            .await
        } else {
            permits.try_acquire_many_owned(count).map_err(|_| {
                let room = self.lease.commands.available_permits().min(count as usize - 1);
                limits::LEASE_CALLS.passed_by(limits::LEASE_CALLS.most - room + count as usize)
            })
        }
    }
}
