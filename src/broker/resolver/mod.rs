//! The one resolver: checks a command's handles, owners, kinds and bounds, for every transport.

mod launch;
mod put;
mod words;

use std::time::Duration;

use npud_proto::v1::{self as pb, address::Base, command::Kind};

use super::Call;
use super::fields::{check_bounds, duration, required};
use crate::device::{Command, HostCopy, Marker, OpenChip, Place, Quorum};
use crate::error::{Code, Error, Result};
use crate::limits;

impl Call {
    /// `stream_chip` is the chip of the stream that the command is for, if any.
    pub fn resolve(&self, kind: Kind, stream_chip: Option<&OpenChip>) -> Result<Command> {
        stream_chip.map_or(Ok(()), |chip| self.peer.check_use(chip.id))?;
        Ok(match kind {
            Kind::Write(pb::WriteRequest { dst, data, .. }) => {
                limits::INLINE_BYTES.check(data.len())?;
                Command::Write { dst: self.place(dst, data.len() as u64, "dst")?, data }
            }
            Kind::Read(pb::ReadRequest { src, size_bytes, .. }) => {
                let src = self.place(src, size_bytes, "src")?;
                Command::Read { src, size: limits::INLINE_BYTES.check(size_bytes)? }
            }
            Kind::Fill(pb::FillRequest { dst, size_bytes, value, .. }) => {
                let value = u8::try_from(value).map_err(|_| {
                    Error::invalid("value", format_args!("is {value}, not 0 to 255"))
                })?;
                Command::Fill { dst: self.place(dst, size_bytes, "dst")?, size: size_bytes, value }
            }
            Kind::CopyHost(request) => {
                let (offset, size) = (request.host_offset_bytes, request.size_bytes);
                let device = self.place(request.device, size, "device")?;
                let host = self.host_buffer(request.host_buffer)?;
                check_bounds("host_buffer", offset, size, host.size() as u64)?;
                let within_host = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
                let range = within_host(offset)..within_host(offset + size);
                Command::HostCopy(HostCopy { device, host, range, to_host: request.to_host })
            }
            Kind::Copy(request) if request.transfers.is_empty() => {
                return Err(Error::missing("transfers"));
            }
            Kind::Copy(request) => self.put(request.transfers, None)?.into(),
            Kind::Signal(pb::SignalRequest { update, request_id, .. }) => {
                self.put_signal(Vec::new(), update, request_id)?
            }
            Kind::PutSignal(pb::PutSignalRequest { transfers, update, request_id, .. }) => {
                self.put_signal(transfers, update, request_id)?
            }
            Kind::Wait(pb::WaitRequest { word, comparison, value, timeout, .. }) => {
                let wait = self.wait(
                    pb::Condition { word, comparison, value },
                    duration(timeout, "timeout")?,
                )?;
                Command::Wait { waits: vec![wait], quorum: Quorum::Only }
            }
            Kind::WaitMany(request) => self.wait_many(request)?,
            Kind::Test(request) => {
                self.waits(request.conditions, Quorum::Whichever, Some(Duration::ZERO))?
            }
            Kind::Fetch(request) => self.fetch(request.word)?,
            Kind::Fence(pb::FenceRequest { team, .. })
            | Kind::Quiet(pb::QuietRequest { team, .. }) => {
                self.member(team).map(|_| Command::Synchronize)?
            }
            Kind::Barrier(request) => Command::Hold(self.barrier_on_stream(&request)?),
            Kind::Launch(request) => Command::Launch(self.launch(request, stream_chip)?),
            Kind::RecordEvent(request) => {
                let event = self.event(request.event)?;
                check_same_chip(
                    "the event",
                    event.chip(),
                    "the stream",
                    required(stream_chip, "stream")?,
                )?;
                Command::RecordEvent(event.next_recording())
            }
            Kind::WaitEvent(request) => {
                let event = self.event(request.event)?;
                let recording = if request.recording == 0 {
                    event.latest_recording()
                } else {
                    request.recording
                };
                let timeout = duration(request.timeout, "timeout")?;
                Command::WaitEvent {
                    event,
                    recording,
                    timeout,
                    _charge: self.charge_wait(timeout)?,
                }
            }
            Kind::Mark(request) => {
                limits::MARKER_BYTES.check(request.text.len())?;
                match request.kind() {
                    pb::MarkKind::Unspecified => {
                        return Err(Error::invalid(
                            "kind",
                            format_args!("is {}, which is no MarkKind", request.kind),
                        ));
                    }
                    kind => {
                        Command::Mark(Marker { kind, id: request.id, text: request.text.into() })
                    }
                }
            }
            Kind::Synchronize(_) => Command::Synchronize,
        })
    }

    /// `size` bytes at `address`, which is the request's `field`.
    pub(super) fn place(
        &self,
        address: Option<pb::Address>,
        size: u64,
        field: &str,
    ) -> Result<Place> {
        let pb::Address { base, offset_bytes: offset } = required(address, field)?;
        let buffer = match base.ok_or_else(|| Error::missing(&format!("{field}.buffer")))? {
            Base::Buffer(handle) => self.reachable_buffer(handle, |held, _| held.buffer.clone())?,
            Base::Heap(heap) => self.member(heap.team)?.team.heap(heap.pe)?,
        };
        self.peer.check_use(buffer.chip().id)?;
        buffer.check_usable()?;
        check_bounds(field, offset, size, buffer.size)?;
        Ok(Place { buffer, offset })
    }
}

fn check_same_chip(one: &str, its: &OpenChip, other: &str, others: &OpenChip) -> Result<()> {
    if its.id == others.id {
        return Ok(());
    }
    let message = format!("{one} is on device {}, but {other} is on device {}", its.id, others.id);
    Err(Code::InvalidArgument.because("WRONG_DEVICE", message))
}
