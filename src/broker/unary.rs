//! A command that comes as a call of its own: which stream it runs on, and when the call replies.

use npud_proto::v1::{self as pb, address::Base, argument::Value, command::Kind};
use tokio::sync::OwnedSemaphorePermit;

use super::Call;
use crate::device::Output;
use crate::error::{Error, Result};
use crate::limits;

/// A request counts once against its lease's limit for each this many bytes.
const BYTES_PER_PERMIT: usize = 64 << 10;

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
        Kind::Copy(request) => in_transfers(&request.transfers),
        Kind::Signal(request) => in_address(request.update?.word),
        Kind::PutSignal(request) => {
            in_address(request.update?.word).or_else(|| in_transfers(&request.transfers))
        }
        Kind::Launch(request) => {
            request.arguments.iter().find_map(|argument| match argument.value? {
                Value::Address(address) => in_address(Some(address)),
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

impl Call {
    /// Runs one command: on the stream that it names, on its team's default one, or by itself.
    pub async fn execute(&self, kind: Kind) -> Result<Output> {
        let handle = match stream_of(&kind) {
            0 => team_of(&kind)
                .map(|team| self.member(team))
                .transpose()?
                .map(|member| member.stream),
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
            return self.resolve(kind, None)?.run(&self.lease.tenant, Some(permit)).await;
        };
        let permit = self.permit(bytes, non_blocking).await?;
        let named = self.stream(handle)?;
        // Resolving it changes the event, which a refused call must not.
        if matches!(kind, Kind::RecordEvent(_)) {
            named.stream.check().await?;
        }
        let command = self.resolve(kind, Some(named.stream.chip()))?;
        if non_blocking {
            named.stream.post(command, permit).await.map(|()| Output::Nothing)
        } else {
            named.stream.run(command, permit).await
        }
    }

    /// A caller that does not block cannot know how much is unfinished, so it waits for room.
    pub(super) async fn permit(
        &self,
        bytes: usize,
        waits_for_room: bool,
    ) -> Result<OwnedSemaphorePermit> {
        let count = u32::try_from(1 + bytes / BYTES_PER_PERMIT).unwrap_or(u32::MAX);
        let permits = self.lease.commands.clone();
        if waits_for_room {
            self.while_leased(async {
                permits.acquire_many_owned(count).await.map_err(|_| Error::stopping())
            })
            .await
        } else {
            permits.try_acquire_many_owned(count).map_err(|_| limits::LEASE_CALLS.reached())
        }
    }
}
