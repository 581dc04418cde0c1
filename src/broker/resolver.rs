//! The one resolver: checks a command's handles, owners, kinds and bounds, for every transport.

use std::sync::Arc;

use npud_proto::v1::{self as pb, argument::Value, command::Kind};

use super::Call;
use super::fields::{duration, required};
use super::handles::Object;
use crate::device::{
    BufferKind, Command, Comparison, Launch, OpenChip, Output, Place, Transfer, Update, UpdateOp,
    Wait,
};
use crate::error::{Code, Error, Result};
use crate::limits;

const WORD_BYTES: u64 = 4;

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
        Kind::RecordEvent(request) => request.stream,
        Kind::WaitEvent(request) => request.stream,
        Kind::Synchronize(request) => request.stream,
    }
}

impl Call {
    /// Runs one command to its end: on the stream that it names, or by itself.
    pub async fn execute(&self, kind: Kind) -> Result<Output> {
        let permit = self
            .lease
            .commands
            .clone()
            .try_acquire_owned()
            .map_err(|_| limits::LEASE_CALLS.reached())?;
        let handle = stream_of(&kind);
        if handle == 0 {
            return self.resolve(kind, None)?.run(&self.lease.tenant, Some(permit)).await;
        }
        let outcome = {
            let named = self.stream(handle)?;
            named.stream.run(self.resolve(kind, Some(named.stream.chip()))?, permit)
        };
        outcome.await
    }

    /// `stream_chip` is the chip of the stream that the command is for, if any.
    pub(super) fn resolve(&self, kind: Kind, stream_chip: Option<&OpenChip>) -> Result<Command> {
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
            Kind::Copy(request) if request.transfers.is_empty() => {
                return Err(Error::missing("transfers"));
            }
            Kind::Copy(request) => self.copy(request.transfers, None)?,
            Kind::PutSignal(request) => {
                self.copy(request.transfers, Some(self.update(request.update)?))?
            }
            Kind::Signal(request) => Command::Signal(self.update(request.update)?),
            Kind::Wait(request) => Command::Wait(self.wait(request)?),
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
                Command::WaitEvent {
                    event,
                    recording,
                    timeout: duration(request.timeout, "timeout")?,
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
        let pb::address::Base::Buffer(handle) =
            base.ok_or_else(|| Error::missing(&format!("{field}.buffer")))?;
        let buffer = self.reachable_buffer(handle, |held, _| held.buffer.clone())?;
        buffer.check_usable()?;
        if offset.checked_add(size).is_none_or(|end| end > buffer.size) {
            let limit = buffer.size;
            let message = format!(
                "`{field}`: {size} bytes at offset {offset} pass the end of a {limit}-byte buffer"
            );
            let error = Code::OutOfRange.because("OUT_OF_BOUNDS", message);
            return Err(error
                .with("buffer", handle)
                .with("offset", offset)
                .with("size", size)
                .with("limit", limit));
        }
        Ok(Place { buffer, offset })
    }

    fn copy(&self, transfers: Vec<pb::Transfer>, signal: Option<Update>) -> Result<Command> {
        limits::TRANSFERS.check(transfers.len())?;
        let resolve = |pb::Transfer { dst, src, size_bytes: size }| {
            Ok(Transfer {
                dst: self.place(dst, size, "dst")?,
                src: self.place(src, size, "src")?,
                size,
            })
        };
        let transfers = transfers
            .into_iter()
            .enumerate()
            .map(|(index, transfer)| {
                resolve(transfer)
                    .map_err(|error: Error| error.during(format_args!("transfer {index}")))
            })
            .collect::<Result<Vec<_>>>()?;
        check_no_overlap(&transfers, signal.as_ref())?;
        Ok(Command::Copy { transfers, signal })
    }

    fn word(&self, address: Option<pb::Address>) -> Result<Place> {
        let word = self.place(address, WORD_BYTES, "word")?;
        if !word.offset.is_multiple_of(WORD_BYTES) {
            let message =
                format!("a signal word must be 4-byte aligned, and offset {} is not", word.offset);
            return Err(Code::InvalidArgument
                .because("MISALIGNED_WORD", message)
                .with("offset", word.offset));
        }
        Ok(word)
    }

    fn update(&self, update: Option<pb::SignalUpdate>) -> Result<Update> {
        let pb::SignalUpdate { word, op, value } = required(update, "update")?;
        let op = match pb::SignalOp::try_from(op) {
            Ok(pb::SignalOp::Set) => UpdateOp::Set,
            Ok(pb::SignalOp::Add) => UpdateOp::Add,
            _ => {
                return Err(Error::invalid(
                    "op",
                    format_args!("is {op}, not SIGNAL_OP_SET or SIGNAL_OP_ADD"),
                ));
            }
        };
        let word = self.word(word)?;
        if op == UpdateOp::Add {
            check_local(&word, "an ADD")?;
        }
        Ok(Update { word, op, value })
    }

    fn wait(&self, request: pb::WaitRequest) -> Result<Wait> {
        let comparison: Comparison = match pb::Comparison::try_from(request.comparison) {
            Ok(pb::Comparison::Eq) => i32::eq,
            Ok(pb::Comparison::Ne) => i32::ne,
            Ok(pb::Comparison::Gt) => i32::gt,
            Ok(pb::Comparison::Ge) => i32::ge,
            Ok(pb::Comparison::Lt) => i32::lt,
            Ok(pb::Comparison::Le) => i32::le,
            _ => {
                let problem = format_args!(
                    "is {}, not one of COMPARISON_EQ, NE, GT, GE, LT and LE",
                    request.comparison
                );
                return Err(Error::invalid("comparison", problem));
            }
        };
        let word = self.word(request.word)?;
        check_local(&word, "a wait")?;
        Ok(Wait {
            word,
            comparison,
            value: request.value,
            timeout: duration(request.timeout, "timeout")?,
        })
    }

    fn launch(&self, request: pb::LaunchRequest, stream_chip: Option<&OpenChip>) -> Result<Launch> {
        self.peer.check_may_launch()?;
        let function = self.owned("function", request.function, |object| match object {
            Object::Function(function) => Some(function.clone()),
            _ => None,
        })?;
        if let Some(chip) = stream_chip {
            check_same_chip("the function", function.chip(), "the stream", chip)?;
        }
        let blocks = u16::try_from(request.block_dim)
            .ok()
            .filter(|&blocks| blocks > 0)
            .ok_or_else(|| {
                Error::invalid(
                    "block_dim",
                    format_args!("is {}, not 1 to 65535", request.block_dim),
                )
                .with("value", request.block_dim)
                .with("limit", u16::MAX)
            })?;
        let timeout = duration(request.timeout, "timeout")?;
        if timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(Error::invalid(
                "timeout",
                "is zero, which no kernel can meet; leave it out for the default",
            ));
        }
        let mut launch = Launch {
            function,
            blocks,
            arguments: Vec::with_capacity(
                request.arguments.len().min(limits::ARGUMENT_BYTES.most) * 8,
            ),
            buffers: Vec::new(),
            timeout: timeout.unwrap_or(self.broker.settings.launch_timeout),
            timed_alone: timeout.is_some(),
        };
        for (index, argument) in request.arguments.into_iter().enumerate() {
            self.append_argument(&mut launch, argument)
                .map_err(|error| error.during(format_args!("argument {index}")))?;
        }
        // The runtime refuses an empty block, even for a kernel that takes nothing.
        if launch.arguments.is_empty() {
            launch.arguments.resize(8, 0);
        }
        Ok(launch)
    }

    fn append_argument(&self, launch: &mut Launch, argument: pb::Argument) -> Result<()> {
        let packed = &mut launch.arguments;
        match required(argument.value, "value")? {
            Value::U64(value) => pack(packed, value.to_le_bytes()),
            Value::I32(value) => pack(packed, value.to_le_bytes()),
            Value::F32(value) => pack(packed, value.to_le_bytes()),
            Value::Address(address) => {
                let Place { buffer, offset } = self.place(Some(address), 0, "address")?;
                check_same_chip(
                    "the buffer",
                    buffer.chip(),
                    "the function",
                    launch.function.chip(),
                )?;
                pack(packed, (buffer.address() + offset).to_le_bytes());
                launch.buffers.push(buffer);
            }
        }
        limits::ARGUMENT_BYTES.check(packed.len()).map(drop)
    }
}

fn pack<const SIZE: usize>(packed: &mut Vec<u8>, value: [u8; SIZE]) {
    packed.resize(packed.len().next_multiple_of(SIZE), 0);
    packed.extend(value);
}

fn check_same_chip(one: &str, its: &OpenChip, other: &str, others: &OpenChip) -> Result<()> {
    if its.id == others.id {
        return Ok(());
    }
    let message = format!("{one} is on device {}, but {other} is on device {}", its.id, others.id);
    Err(Code::InvalidArgument.because("WRONG_DEVICE", message))
}

/// Only a word's own daemon can apply its ADDs one at a time, or poll it cheaply.
fn check_local(word: &Place, act: &str) -> Result<()> {
    if word.buffer.kind != BufferKind::Remote {
        return Ok(());
    }
    let message =
        format!("the word is on another server; send {act} to the daemon that owns its buffer");
    Err(Code::FailedPrecondition.because("REMOTE_WORD", message))
}

/// Sources may overlap each other. Nothing may overlap what is written.
fn check_no_overlap(transfers: &[Transfer], signal: Option<&Update>) -> Result<()> {
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    enum Role {
        Source(usize),
        Destination(usize),
        Word,
    }
    let describe = |role| match role {
        Role::Source(index) => format!("the source of transfer {index}"),
        Role::Destination(index) => format!("the destination of transfer {index}"),
        Role::Word => "the signal word".to_owned(),
    };
    let span = |place: &Place, size, role| {
        let buffer = Arc::as_ptr(&place.buffer);
        ((buffer, place.offset), (buffer, place.offset + size), role)
    };
    let mut spans = Vec::with_capacity(2 * transfers.len() + 1);
    for (index, Transfer { dst, src, size }) in
        transfers.iter().enumerate().filter(|(_, each)| each.size > 0)
    {
        spans.extend([
            span(dst, *size, Role::Destination(index)),
            span(src, *size, Role::Source(index)),
        ]);
    }
    spans.extend(signal.map(|update| span(&update.word, WORD_BYTES, Role::Word)));
    spans.sort_unstable();
    // The furthest end so far: of any span, and of one that is written.
    let (mut furthest, mut furthest_written) = (None, None);
    for (start, end, role) in spans {
        let written = !matches!(role, Role::Source(_));
        if let Some((earlier_end, earlier)) = if written { furthest } else { furthest_written }
            && start < earlier_end
        {
            let message = format!("{} overlaps {}", describe(role), describe(earlier));
            return Err(Code::InvalidArgument.because("OVERLAP", message));
        }
        furthest = furthest.max(Some((end, role)));
        if written {
            furthest_written = Some((end, role));
        }
    }
    Ok(())
}
