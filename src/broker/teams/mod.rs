//! Teams of processing elements (PEs), and each PE's handle for its team.

mod heap;
mod lobby;
mod team;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_proto::v1::{self as pb, command::Kind};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub use lobby::Lobby;
use lobby::Shape;
use team::{Collective, Presence, Team};

use super::Call;
use super::fields::{duration, required, within};
use super::handles::{HeldBuffer, Object};
use super::share::Share;
use super::streams::NamedStream;
use crate::device::{Buffer, Stream};
use crate::error::{Code, Error, Result};
use crate::limits;

/// As in SHMEM.
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);

/// One PE. The team learns that it has gone when this is dropped.
pub struct Member {
    pub team: Arc<Team>,
    /// The handles of its default stream and of its heap.
    pub stream: u64,
    heap: u64,
    pub device: u32,
    presence: Presence,
}

fn as_member(object: &Object) -> Option<Arc<Member>> {
    match object {
        Object::Member(member) => Some(member.clone()),
        _ => None,
    }
}

impl Call {
    pub(super) fn member(&self, handle: u64) -> Result<Arc<Member>> {
        self.owned("team", handle, as_member)
    }

    pub async fn join_team(&self, request: pb::JoinTeamRequest) -> Result<pb::JoinTeamResponse> {
        let pb::JoinTeamRequest { name, pe, pe_count, heap_bytes, device, timeout } = request;
        let (name, pe, chip) = (self.own_name(name)?, required(pe, "pe")?, self.chip(device)?);
        limits::TEAM_PES.check(pe_count)?;
        if pe >= pe_count {
            return Err(Error::invalid(
                "pe",
                format_args!("is {pe}, which is not below the `pe_count` of {pe_count}"),
            ));
        }
        if heap_bytes == 0 {
            return Err(Error::missing("heap_bytes"));
        }
        let timeout = duration(timeout, "timeout")?.unwrap_or(JOIN_TIMEOUT);

        let chip = chip.open().await?;
        let charges = self.charge_for_stream()?;
        let buffer = Buffer::allocate_for(&*self.peer, chip.clone(), heap_bytes, true).await?;
        let stream = Stream::create(chip, self.lease.tenant.clone(), Default::default()).await?;
        buffer.trace_as(&self.origin);
        let seat = self.broker.forming_teams.join(
            name,
            Shape { pe_count, heap_bytes },
            pe,
            buffer.clone(),
            timeout,
        );
        let presence = self.while_leased(seat).await?;

        let handles = &self.broker.handles;
        let joined = pb::JoinTeamResponse {
            team: handles.mint(),
            heap: handles.mint(),
            stream: handles.mint(),
        };
        let member = Member {
            team: presence.team.clone(),
            stream: joined.stream,
            heap: joined.heap,
            device: buffer.chip().id,
            presence,
        };
        let share = Some(Share::new(joined.heap, &buffer, None));
        let objects = [
            (joined.team, Object::Member(Arc::new(member))),
            (joined.heap, Object::Buffer(HeldBuffer { buffer, grants: Arc::default(), share })),
            (joined.stream, NamedStream::object(stream, joined.stream, self.origin, charges)),
        ];
        handles.insert(self, objects.into_iter())?;
        Ok(joined)
    }

    pub fn leave_team(&self, handle: u64) -> Result<()> {
        let member = self.take("team", handle, as_member)?;
        member.team.lose(member.presence.pe, "has left");
        // The caller may have released these itself.
        let _ = (self.destroy_stream(member.stream), self.free(member.heap));
        Ok(())
    }

    pub async fn allocate_symmetric(&self, request: pb::AllocateSymmetricRequest) -> Result<u64> {
        let allocation =
            Collective::Allocate { size: request.size_bytes, alignment: request.alignment_bytes };
        self.collective(request.team, allocation, request.timeout).await
    }

    pub async fn free_symmetric(&self, request: pb::FreeSymmetricRequest) -> Result<u64> {
        self.collective(
            request.team,
            Collective::Free { offset: request.offset_bytes },
            request.timeout,
        )
        .await
    }

    pub async fn barrier(&self, request: pb::BarrierRequest) -> Result<()> {
        match request.stream {
            0 => {
                self.collective(request.team, Collective::Barrier, request.timeout).await.map(drop)
            }
            _ => self.execute(Kind::Barrier(request)).await.map(drop),
        }
    }

    /// It runs beside the default stream, not on it, so that its failure leaves that usable.
    async fn collective(
        &self,
        handle: u64,
        call: Collective,
        timeout: Option<prost_types::Duration>,
    ) -> Result<u64> {
        let (started, timeout) = (Instant::now(), duration(timeout, "timeout")?);
        let (team, pe, stream) = self
            .member(handle)
            .map(|member| (member.team.clone(), member.presence.pe, member.stream))?;
        let quiet = self.execute(Kind::Quiet(pb::QuietRequest { team: handle, stream }));
        let quieted = tokio::select! {
            biased;
            cause = team.broken() => return Err(cause),
            quieted = within(timeout, quiet) => quieted,
        };
        quieted.ok_or_else(|| {
            Code::DeadlineExceeded.because(
                "WAIT_TIMEOUT",
                "this PE's default stream did not finish its commands in time",
            )
        })??;
        team.meet(pe, call, timeout.map(|timeout| timeout.saturating_sub(started.elapsed()))).await
    }

    /// The PE arrives when a worker first polls the future.
    pub(super) fn barrier_on_stream(
        &self,
        request: &pb::BarrierRequest,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        let timeout = duration(request.timeout, "timeout")?;
        let (team, pe) =
            self.member(request.team).map(|member| (member.team.clone(), member.presence.pe))?;
        // A worker has no timers of tokio's.
        let runtime = self.broker.runtime.clone();
        let barrier = async move {
            let meeting =
                runtime.spawn(async move { team.meet(pe, Collective::Barrier, timeout).await });
            AbortOnDropHandle::new(meeting).await.map_err(|_| Error::stopping())?.map(drop)
        };
        Ok(barrier.boxed())
    }
}

/// Names a few of the `absent` PEs for a message. Those that came and `gave_up` are blamed last.
fn list_pes(absent: impl Iterator<Item = u32>, gave_up: &BTreeSet<u32>) -> String {
    let (left, never_came): (Vec<_>, Vec<_>) = absent.partition(|pe| gave_up.contains(pe));
    let pes = if never_came.is_empty() { left } else { never_came };
    let named: Vec<_> = pes.iter().take(16).map(u32::to_string).collect();
    let more = if pes.len() > named.len() {
        format!(" and {} more", pes.len() - named.len())
    } else {
        String::new()
    };
    format!("PE {}{more}", named.join(", "))
}
