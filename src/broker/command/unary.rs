//! A command that comes as a call of its own: which stream it runs on, and when the call replies.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_proto::v1::{self as pb, address::Base, argument::Value, command::Kind};

use super::resolver::resolve;
use super::streams::{StreamEntry, already_bound};
use crate::bounds::{Held, Permit, Priority};
use crate::broker::fields::within;
use crate::broker::lease::Call;
use crate::broker::teams::Member;
use crate::device::{Command, JobPermit, Output};
use crate::error::{Error, Result};
use crate::limits;

const BUSY_POLL_TIME: Duration = Duration::from_micros(30);
/// A non-blocking call waits this long for room, if it has a spare place of its connection.
const SPARE_WAIT_TIME: Duration = Duration::from_secs(1);
/// The memory of a queued command, and of each of its transfers or arguments.
pub const JOB_BYTES: usize = 512;
pub const ENTRY_BYTES: usize = 96;
/// A condition that has started also has a waiter, a channel and a future.
const CONDITION_BYTES: usize = 768;

/// Returns the stream that a command names, or 0.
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
        Kind::CopyBlocks(request) => request.stream,
        Kind::Replay(request) => request.stream,
    }
}

/// Returns the team whose default stream runs a command that names no stream. A wait never runs
/// there, because it would block the PE's other commands.
pub(super) fn team_of(kind: &Kind) -> Option<u64> {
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
        Kind::CopyBlocks(request) => in_address(request.device),
        Kind::Copy(request) => in_transfers(&request.transfers),
        Kind::Signal(request) => in_address(request.update?.word),
        Kind::PutSignal(request) => {
            in_address(request.update?.word).or_else(|| in_transfers(&request.transfers))
        }
        Kind::Launch(pb::LaunchRequest { arguments, .. }) => {
            arguments.iter().find_map(|argument| match argument.value.as_ref()? {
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

/// Returns the memory that a command's job will take. The data that it writes has its own charge.
pub fn job_bytes(kind: &Kind) -> usize {
    let bytes_of = |argument: &pb::Argument| match &argument.value {
        Some(Value::Tiling(data) | Value::Raw(pb::RawBytes { data, .. })) => data.len(),
        _ => 0,
    };
    JOB_BYTES
        + match kind {
            Kind::Read(read) => limits::INLINE_BYTES.check(read.size_bytes).unwrap_or(0),
            Kind::Copy(pb::CopyRequest { transfers, .. })
            | Kind::PutSignal(pb::PutSignalRequest { transfers, .. }) => {
                ENTRY_BYTES * transfers.len()
            }
            Kind::WaitMany(pb::WaitManyRequest { conditions, .. })
            | Kind::Test(pb::TestRequest { conditions, .. }) => CONDITION_BYTES * conditions.len(),
            Kind::CopyBlocks(it) => 8 * (it.device_offsets.len() + it.host_offsets.len()),
            Kind::Launch(launch) => {
                let timings = (launch.repeat as usize).min(limits::TIMED_REPEATS.most);
                let entries = launch.arguments.len() + if launch.timed { timings } else { 0 };
                ENTRY_BYTES * entries + launch.arguments.iter().map(bytes_of).sum::<usize>()
            }
            Kind::Replay(pb::ReplayRequest { values, .. }) => {
                ENTRY_BYTES * values.len() + values.iter().map(bytes_of).sum::<usize>()
            }
            _ => 0,
        }
}

/// Counts a command against its lease. `memory` pays for the command's job and for its result.
async fn admit(call: &Call, kind: &Kind, has_stream: bool, memory: Arc<Held>) -> Result<Permit> {
    let bytes = match kind {
        Kind::Read(read) => limits::INLINE_BYTES.check(read.size_bytes).unwrap_or(0),
        other => other.encoded_len(),
    };
    let calls = match kind {
        _ if is_non_blocking(kind) => {
            let patience = call.is_spare.then_some(SPARE_WAIT_TIME);
            let room = within(patience, call.while_leased(call.lease.wait_for_permit(bytes)));
            room.await.unwrap_or_else(|| Err(limits::CONNECTION_CALLS.reached()))
        }
        // A replay may contain a wait.
        Kind::Wait(_) | Kind::WaitMany(_) | Kind::WaitEvent(_) | Kind::Replay(_) => {
            match call.is_spare {
                true => Err(limits::CONNECTION_CALLS.reached()),
                false => call.lease.try_wait_permit(bytes),
            }
        }
        Kind::Signal(_) | Kind::PutSignal(_) | Kind::Write(_) if !has_stream => {
            call.lease.try_signal_permit(bytes)
        }
        _ => call.lease.try_permit(bytes),
    };
    Ok(Permit { _calls: calls?, _memory: memory })
}

/// Keeps this runtime thread awake briefly, while it serves other calls. If the thread slept, waking
/// it from the worker's core would take longer than a small copy does.
async fn busy_poll() -> Infallible {
    let start = Instant::now();
    while start.elapsed() < BUSY_POLL_TIME {
        tokio::task::yield_now().await;
    }
    std::future::pending().await
}

/// Runs one command: on the stream that it names, on its team's default one, or by itself.
pub async fn execute(call: &Call, kind: Kind) -> Result<Output> {
    let may_be_quick = matches!(kind, Kind::Read(_) | Kind::Write(_) | Kind::Fetch(_));
    tokio::select! {
        biased;
        outcome = execute_without_spinning(call, kind) => outcome,
        never = busy_poll(), if may_be_quick => match never {},
    }
}

/// This is [`execute`] for a caller on a worker, which needs no wake-up from another thread.
pub async fn execute_without_spinning(call: &Call, kind: Kind) -> Result<Output> {
    let bytes = job_bytes(&kind);
    let memory = Arc::new(call.lease.budget.charge(bytes, Priority::Small.for_size(bytes))?);
    let output = dispatch(call, kind, memory.clone()).await?;
    Ok(match output {
        Output::Data(data) => Output::Data(Held::attach(memory, data)),
        other => other,
    })
}

async fn dispatch(call: &Call, kind: Kind, memory: Arc<Held>) -> Result<Output> {
    let handle = match stream_of(&kind) {
        0 => team_of(&kind).map(|team| default_stream(call, team)).transpose()?,
        named => Some(named),
    };
    let non_blocking = is_non_blocking(&kind);
    let Some(handle) = handle else {
        if non_blocking {
            return Err(Error::invalid(
                "non_blocking",
                "needs a stream, or an address in a team's heap",
            ));
        }
        let permit = admit(call, &kind, false, memory).await?;
        let is_signal = matches!(kind, Kind::Signal(_) | Kind::PutSignal(_));
        return match resolve(call, kind, None)? {
            // This is a retry of a request that has already been applied.
            Command::Synchronize if is_signal => Ok(Output::Nothing),
            command => run_alone(call, command, Some(permit)).await,
        };
    };
    let permit = admit(call, &kind, true, memory).await?;
    let entry = call.get::<StreamEntry>(handle)?;
    // Making the job starts a new recording of the event, and a refused call must not do that.
    if matches!(kind, Kind::RecordEvent(_)) {
        entry.stream.check().await?;
    }
    let command = resolve(call, kind, Some(&entry.stream.chip))?;
    let activity = command.activity(&call.origin, Some(entry.stream.chip.id), handle);
    let permit = JobPermit { permit: Some(permit), activity };
    if !non_blocking {
        return entry.stream.run(command, permit).await;
    }
    // The reply says only whether the stream has accepted the command.
    let accepted = entry.stream.check();
    drop(entry.stream.run(command, permit));
    accepted.await.map(|()| Output::Nothing)
}

fn default_stream(call: &Call, team: u64) -> Result<u64> {
    let handle = call.get::<Member>(team)?.stream;
    // A unary call could overtake the batches of the `Submit` call, so a signal could arrive before its put.
    if *call.get::<StreamEntry>(handle)?.bound.lock() {
        return Err(already_bound("it is this PE's default stream, so send the command there"));
    }
    Ok(handle)
}

pub fn run_alone(
    call: &Call,
    command: Command,
    permit: Option<Permit>,
) -> impl Future<Output = Result<Output>> + Send + use<> {
    // A command with no chip of its own needs a stream, so it will be refused and is not traced.
    let activity = command.default_chip().and_then(|_| command.activity(&call.origin, None, 0));
    call.lease.group.run_alone(command, JobPermit { permit, activity })
}
