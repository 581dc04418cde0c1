//! The calls of a team that involve a PE's default stream: joining, leaving, and the collectives.

use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1::{self as pb, command::Kind};
use tokio::time::Instant;

use super::Commands;
use super::streams::{StreamEntry, destroy_stream};
use super::unary::execute;
use crate::broker::fields::{duration, required, within};
use crate::broker::lease::Call;
use crate::broker::memory::BufferEntry;
use crate::broker::share::Name;
use crate::broker::teams::{Collective, Member, Shape};
use crate::device::{Buffer, Stream};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;

/// This is SHMEM's default.
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);

impl Commands {
    pub async fn join_team(
        &self,
        call: &Call,
        request: pb::JoinTeamRequest,
    ) -> Result<pb::JoinTeamResponse> {
        let pb::JoinTeamRequest { name, pe, pe_count, heap_bytes, device, timeout } = request;
        let (name, pe) = (Name::owned_by(call, name)?, required(pe, "pe")?);
        let chip = call.peer.chip(&self.host, device)?;
        if pe as usize >= limits::TEAM_PES.check(pe_count)? {
            let problem = format!("is {pe}, which is not below the `pe_count` of {pe_count}");
            return Err(Error::invalid("pe", problem));
        }
        if heap_bytes == 0 {
            return Err(Error::missing("heap_bytes"));
        }
        let timeout = duration(timeout, "timeout")?.unwrap_or(JOIN_TIMEOUT);

        let (open, charges) = (chip.open(call.owner()).await?, StreamEntry::charge(call).await?);
        let buffer =
            Buffer::allocate(open.clone(), Some(call.peer.clone()), heap_bytes, true).await?;
        let default = Stream::create(
            open.clone(),
            call.lease.group.clone(),
            Default::default(),
            charges.clone(),
        )
        .await?;
        buffer.trace_as(&call.origin);
        let shape = Shape { pe_count, heap_bytes };
        let joining = self.lobby.join(name, shape, pe, buffer.clone(), timeout, &self.host.workers);
        let membership = call.while_leased(open.unless_cleared(joining)).await?;

        let [team, heap, stream] = [(); 3].map(|()| call.lease.handles.next_handle());
        call.add_all(&[
            (team, Arc::new(Member { membership, stream, heap, device: chip.id })),
            (heap, Arc::new(BufferEntry::new(heap, buffer, Arc::default()))),
            (stream, Arc::new(StreamEntry::new(default, stream, call.origin, charges))),
        ])?;
        Ok(pb::JoinTeamResponse { team, heap, stream })
    }

    pub fn leave_team(&self, call: &Call, handle: u64) -> Result<()> {
        let member = call.release::<Member>(handle)?;
        // The caller may have released these itself.
        let _ = (destroy_stream(call, member.stream), self.memory.free(call, member.heap));
        Ok(())
    }
}

pub async fn allocate_symmetric(call: &Call, request: pb::AllocateSymmetricRequest) -> Result<u64> {
    let allocation =
        Collective::Allocate { size: request.size_bytes, alignment: request.alignment_bytes };
    run_collective(call, request.team, allocation, request.timeout).await
}

pub async fn free_symmetric(call: &Call, request: pb::FreeSymmetricRequest) -> Result<u64> {
    let free = Collective::Free { offset: request.offset_bytes };
    run_collective(call, request.team, free, request.timeout).await
}

pub async fn barrier(call: &Call, request: pb::BarrierRequest) -> Result<()> {
    match request.stream {
        0 => {
            run_collective(call, request.team, Collective::Barrier, request.timeout).await.map(drop)
        }
        _ => execute(call, Kind::Barrier(request)).await.map(drop),
    }
}

/// A collective waits for the default stream but does not run on it, so that a failure of the
/// collective leaves the stream usable.
async fn run_collective(
    call: &Call,
    handle: u64,
    collective: Collective,
    timeout: Option<prost_types::Duration>,
) -> Result<u64> {
    let (started, timeout) = (Instant::now(), duration(timeout, "timeout")?);
    let member = call.get::<Member>(handle)?;
    let quiet =
        execute(call, Kind::Quiet(pb::QuietRequest { team: handle, stream: member.stream }));
    let quieted = tokio::select! {
        biased;
        cause = member.team().broken.wait() => return Err(cause.clone()),
        quieted = within(timeout, quiet) => quieted,
    };
    let message = "this PE's default stream did not finish its commands in time";
    quieted.ok_or_else(|| Reason::WaitTimeout.because(message))??;
    let timeout = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
    member.team().meet(member.membership.pe, collective, timeout).await
}
