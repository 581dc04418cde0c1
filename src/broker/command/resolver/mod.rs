//! The one resolver. It checks a command's handles, owners, kinds and bounds, for every transport.

mod blocks;
mod launch;
mod place;
mod put;
mod recording;
mod replay;
mod words;

use std::time::Duration;

use npud_proto::v1::{self as pb, command::Kind};

pub use place::place;
pub use recording::Recording;

use self::place::{Scope, check_same_chip};
use super::events::usable_event;
use crate::broker::fields::{check_bounds, duration, required};
use crate::broker::lease::Call;
use crate::broker::teams::Member;
use crate::device::{Command, HostBuffer, HostCopy, OpenChip, Quorum, WaitEvent};
use crate::error::{Error, Result};
use crate::limits;

/// `stream_chip` is the chip of the command's stream, if it has a stream.
pub fn resolve(call: &Call, kind: Kind, stream_chip: Option<&OpenChip>) -> Result<Command> {
    stream_chip.map_or(Ok(()), |chip| call.peer.check_use(chip.id))?;
    resolve_in(call.into(), kind, stream_chip)
}

#[inline]
fn resolve_in(call: Scope<'_>, kind: Kind, stream_chip: Option<&OpenChip>) -> Result<Command> {
    Ok(match kind {
        Kind::Write(pb::WriteRequest { dst, data, .. }) => {
            limits::INLINE_BYTES.check(data.len())?;
            Command::Write { dst: place(call, dst, data.len() as u64, "dst")?, data }
        }
        Kind::Read(pb::ReadRequest { src, size_bytes, .. }) => {
            let src = place(call, src, size_bytes, "src")?;
            Command::Read { src, size: limits::INLINE_BYTES.check(size_bytes)? }
        }
        Kind::Fill(pb::FillRequest { dst, size_bytes: size, value, .. }) => {
            let value =
                u8::try_from(value).map_err(|_| Error::not_one_of("value", value, "0 to 255"))?;
            Command::Fill { dst: place(call, dst, size, "dst")?, size, value }
        }
        Kind::CopyHost(request) => {
            let (offset, size) = (request.host_offset_bytes, request.size_bytes);
            let device = place(call, request.device, size, "device")?;
            let host = call.get::<HostBuffer>(request.host_buffer)?;
            check_bounds("host_buffer", offset, size, host.size() as u64)?;
            let [start, end] =
                [offset, offset + size].map(|it| it.try_into().unwrap_or(usize::MAX));
            Command::HostCopy(HostCopy {
                device,
                host,
                range: start..end,
                to_host: request.to_host,
            })
        }
        Kind::CopyBlocks(request) => Command::BlockCopy(blocks::blocks(&call, request)?),
        Kind::Copy(request) if request.transfers.is_empty() => {
            return Err(Error::missing("transfers"));
        }
        Kind::Copy(request) => Command::Put(put::put(call, request.transfers, None)?),
        Kind::Signal(it) => put::with_signal(call, Vec::new(), it.update, it.request_id)?,
        Kind::PutSignal(it) => put::with_signal(call, it.transfers, it.update, it.request_id)?,
        Kind::Wait(request) => words::wait(call, request)?,
        Kind::WaitMany(request) => words::wait_many(call, request)?,
        Kind::Test(it) => {
            words::wait_on_list(call, it.conditions, Quorum::Test, Some(Duration::ZERO))?
        }
        Kind::Fetch(request) => words::fetch(call, request.word)?,
        Kind::Fence(pb::FenceRequest { team, .. }) | Kind::Quiet(pb::QuietRequest { team, .. }) => {
            call.get::<Member>(team).map(|_| Command::Synchronize)?
        }
        Kind::Barrier(request) => {
            let (timeout, member) =
                (duration(request.timeout, "timeout")?, call.get::<Member>(request.team)?);
            member.team().barrier_command(member.membership.pe, timeout)
        }
        Kind::Launch(request) => {
            Command::Launch(launch::launch(&call, request, stream_chip, drop)?)
        }
        Kind::Replay(request) => Command::Replay(replay::replay(&call, request, stream_chip)?),
        Kind::RecordEvent(request) => {
            let event = usable_event(&call, request.event)?;
            check_same_chip(
                "the event",
                &event.chip,
                "the stream",
                required(stream_chip, "stream")?,
            )?;
            Command::RecordEvent(event)
        }
        Kind::WaitEvent(request) => {
            let (event, timeout) =
                (usable_event(&call, request.event)?, duration(request.timeout, "timeout")?);
            let recording = Some(request.recording).filter(|&number| number != 0);
            let _charge = call.peer.charge_wait(timeout)?;
            Command::WaitEvent(WaitEvent { event, recording, timeout, _charge })
        }
        Kind::Mark(request) => {
            limits::MARKER_BYTES.check(request.text.len())?;
            if request.kind() == pb::MarkKind::Unspecified {
                let problem = format!("is {}, which is no MarkKind", request.kind);
                return Err(Error::invalid("kind", problem));
            }
            Command::Mark { kind: request.kind(), id: request.id, text: request.text.into() }
        }
        Kind::Synchronize(_) => Command::Synchronize,
    })
}
