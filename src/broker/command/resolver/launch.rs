//! Checks a launch, and resolves each of its arguments.

use std::sync::Arc;

use npud_acl::{CallBuilder, LaunchAttributes};
use npud_proto::v1::{self as pb, argument::Value};

use super::place::{check_same_chip, place};
use crate::broker::fields::{duration, required};
use crate::broker::lease::Call;
use crate::device::{Buffer, Function, Launch, OpenChip, Place};
use crate::error::{Error, Result};
use crate::limits;

/// `note_end` gets the position at which each argument ends in the block.
pub fn launch(
    call: &Call,
    request: pb::LaunchRequest,
    stream_chip: Option<&OpenChip>,
    mut note_end: impl FnMut(usize),
) -> Result<Launch> {
    call.peer.check_may_launch()?;
    let function = call.get::<Function>(request.function)?;
    call.peer.check_may_launch_on(function.chip().id)?;
    if let Some(chip) = stream_chip {
        check_same_chip("the function", function.chip(), "the stream", chip)?;
    }
    let block_dim = request.block_dim;
    let blocks = u16::try_from(block_dim).ok().filter(|&blocks| blocks > 0).ok_or_else(|| {
        let error = Error::invalid("block_dim", format_args!("is {block_dim}, not 1 to 65535"));
        error.with("value", block_dim).with("limit", u16::MAX)
    })?;
    let timeout = duration(request.timeout, "timeout")?;
    if timeout.is_some_and(|timeout| timeout.is_zero()) {
        let problem = "is zero, which no kernel can meet; leave it out for the default";
        return Err(Error::invalid("timeout", problem));
    }
    if request.timed { limits::TIMED_REPEATS } else { limits::REPEATS }.check(request.repeat)?;
    let count = request.arguments.len().min(limits::ARGUMENT_BYTES.most);
    let mut builder = CallBuilder::new(function.kernel().path(), blocks, count);
    if let Some(attributes) = request.attributes {
        builder.set_attributes(&check_attributes(*attributes)?)?;
    }
    let mut arguments = Arguments {
        function: &function,
        builder,
        buffers: Vec::new(),
        kept_pointers: Vec::new(),
        tilings: (0, 0),
    };
    for (index, argument) in request.arguments.into_iter().enumerate() {
        let appended = arguments.append(call, argument);
        appended.map_err(|error| error.during(format_args!("argument {index}")))?;
        note_end(arguments.builder.argument_bytes());
    }
    let Arguments { builder, buffers, kept_pointers, .. } = arguments;
    let kernel_call = builder.finish(function.symbol.takes_sync_address)?;
    let workspace_payer = (kernel_call.workspace_bytes > 0).then(|| call.peer.clone() as _);
    Ok(Launch {
        timeout: timeout.unwrap_or(function.default_timeout),
        has_exact_timeout: timeout.is_some(),
        repeat: request.repeat.max(1),
        timed: request.timed,
        call: kernel_call,
        function,
        buffers,
        kept_pointers,
        era: call.lease.hold_revealed()?,
        workspace_payer,
    })
}

struct Arguments<'a> {
    function: &'a Function,
    builder: CallBuilder,
    /// The buffers that the arguments point into.
    buffers: Vec<Arc<Buffer>>,
    kept_pointers: Vec<(usize, usize)>,
    /// The number of tiling arguments so far, and their total size.
    tilings: (usize, usize),
}

impl Arguments<'_> {
    fn append(&mut self, call: &Call, argument: pb::Argument) -> Result<()> {
        let builder = &mut self.builder;
        match required(argument.value, "value")? {
            Value::Raw(pb::RawBytes { data, alignment_bytes }) => {
                let alignment = if alignment_bytes == 0 { 8 } else { alignment_bytes };
                if alignment > 64 || !alignment.is_power_of_two() {
                    let problem = format_args!("is {alignment}, not a power of two up to 64");
                    return Err(Error::invalid("alignment_bytes", problem));
                }
                builder.push(&data, alignment as usize);
            }
            Value::Address(address) => {
                let Place { buffer, offset } = place(call, Some(address), 0, "address")?;
                check_same_chip("the buffer", buffer.chip(), "the function", self.function.chip())?;
                if buffer.kept().is_some() {
                    self.kept_pointers
                        .push((builder.push(&offset.to_le_bytes(), 8), self.buffers.len()));
                } else {
                    builder.push_scalar((buffer.position() + offset).to_le_bytes());
                }
                self.buffers.push(buffer);
            }
            Value::Special(special) => match pb::SpecialAddress::try_from(special) {
                Ok(pb::SpecialAddress::Null) => builder.push_scalar([0; 8]),
                Ok(pb::SpecialAddress::Sync) => {
                    builder.push_sync_address(self.function.sync_address.clone()?);
                }
                _ => {
                    let allowed = "SPECIAL_ADDRESS_NULL or SPECIAL_ADDRESS_SYNC";
                    return Err(Error::not_one_of("special", special, allowed));
                }
            },
            Value::Tiling(data) if data.is_empty() => {
                return Err(Error::invalid("tiling", "is empty; pass a null address instead"));
            }
            Value::Tiling(data) => {
                let (count, bytes) = &mut self.tilings;
                *count = limits::TILING_ARGUMENTS.check(*count + 1)?;
                *bytes = limits::TILING_BYTES.check(*bytes + data.len())?;
                builder.push_inline(&data);
            }
            Value::WorkspaceBytes(0) => builder.push_scalar([0; 8]),
            Value::WorkspaceBytes(size) => builder.push_workspace(size),
            scalar => _ = with_scalar(&scalar, |bytes| builder.push(bytes, bytes.len()))?,
        }
        limits::ARGUMENT_BYTES.check(builder.argument_bytes()).map(drop)
    }
}

/// Calls `take` with the bytes of a scalar. Returns `None` for any other value.
#[inline]
pub fn with_scalar<T>(value: &Value, take: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
    Ok(Some(match *value {
        Value::U64(value) => take(&value.to_le_bytes()),
        Value::I64(value) => take(&value.to_le_bytes()),
        Value::F64(value) => take(&value.to_le_bytes()),
        Value::U32(value) => take(&value.to_le_bytes()),
        Value::I32(value) => take(&value.to_le_bytes()),
        Value::F32(value) => take(&value.to_le_bytes()),
        Value::U16(value) => take(&narrow::<u16>("u16", value)?.to_le_bytes()),
        Value::I16(value) => take(&narrow::<i16>("i16", value)?.to_le_bytes()),
        Value::U8(value) => take(&narrow::<u8>("u8", value)?.to_le_bytes()),
        Value::I8(value) => take(&narrow::<i8>("i8", value)?.to_le_bytes()),
        Value::Address(_)
        | Value::Raw(_)
        | Value::Tiling(_)
        | Value::WorkspaceBytes(_)
        | Value::Special(_) => return Ok(None),
    }))
}

fn narrow<T: TryFrom<i64>>(field: &str, value: impl Into<i64>) -> Result<T> {
    let value = value.into();
    T::try_from(value)
        .map_err(|_| Error::invalid(field, format_args!("is {value}, which is out of its range")))
}

fn check_attributes(stated: pb::LaunchAttributes) -> Result<LaunchAttributes> {
    let at_most = |field, value: Option<u32>, most: u32| match value {
        Some(value) if value > most => {
            Err(Error::not_one_of(field, value, &format!("0 to {most}")))
        }
        value => Ok(value),
    };
    Ok(LaunchAttributes {
        schedule_mode: at_most("schedule_mode", stated.schedule_mode, 1)?,
        dynamic_ubuf_bytes: stated.dynamic_ubuf_bytes,
        engine_type: at_most("engine_type", stated.engine_type, 1)?,
        block_dim_offset: stated.block_dim_offset,
        block_task_prefetch: stated.block_task_prefetch,
        data_dump: stated.data_dump,
        timeout_seconds: at_most("timeout_seconds", stated.timeout_seconds, u16::MAX.into())?,
        timeout_microseconds: stated.timeout_microseconds,
        profiling: stated.profiling,
    })
}
