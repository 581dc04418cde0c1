//! A launch, and the packing of its arguments.

use bytes::Bytes;
use npud_acl::{Inline, KernelCall, LaunchPath};
use npud_proto::v1::{self as pb, argument::Value};

use super::check_same_chip;
use crate::broker::Call;
use crate::broker::fields::{duration, required};
use crate::broker::handles::Object;
use crate::device::{Launch, LaunchExtras, OpenChip, Place};
use crate::error::{Code, Error, Result};
use crate::limits;

const WORKSPACE_ALIGNMENT: u64 = 512;

impl Call {
    pub(super) fn launch(
        &self,
        request: pb::LaunchRequest,
        stream_chip: Option<&OpenChip>,
    ) -> Result<Launch> {
        self.peer.check_may_launch()?;
        let function = self.owned("function", request.function, |object| match object {
            Object::Function(function) => Some(function.clone()),
            _ => None,
        })?;
        self.peer.check_may_launch_on(function.chip().id)?;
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
        let limit = if request.timed { limits::TIMED_REPEATS } else { limits::REPEATS };
        limit.check(request.repeat)?;
        let block =
            Vec::with_capacity(8 * request.arguments.len().min(limits::ARGUMENT_BYTES.most));
        let attributes = request
            .attributes
            .map_or(Ok(Vec::new()), |attributes| list_attributes(*attributes, function.path()))?;
        let mut packer = Packer {
            launch: Launch {
                function,
                call: KernelCall { blocks, block, attributes, ..KernelCall::default() },
                buffers: Vec::new(),
                timeout: timeout.unwrap_or(self.broker.settings.launch_timeout),
                timed_alone: timeout.is_some(),
                repeat: request.repeat.max(1),
                extras: request
                    .timed
                    .then(|| Box::new(LaunchExtras { timed: true, ..LaunchExtras::default() })),
            },
            tilings: Vec::new(),
            starts_with_sync_address: false,
        };
        for (index, argument) in request.arguments.into_iter().enumerate() {
            packer
                .append(self, argument)
                .map_err(|error| error.during(format_args!("argument {index}")))?;
        }
        packer.finish()
    }
}

/// Lays the arguments out as the kernel reads them.
struct Packer {
    launch: Launch,
    /// Each with the place of its pointer.
    tilings: Vec<(usize, Bytes)>,
    starts_with_sync_address: bool,
}

impl Packer {
    fn append(&mut self, call: &Call, argument: pb::Argument) -> Result<()> {
        match required(argument.value, "value")? {
            Value::U64(value) => self.scalar(value.to_le_bytes()),
            Value::I64(value) => self.scalar(value.to_le_bytes()),
            Value::F64(value) => self.scalar(value.to_le_bytes()),
            Value::U32(value) => self.scalar(value.to_le_bytes()),
            Value::I32(value) => self.scalar(value.to_le_bytes()),
            Value::F32(value) => self.scalar(value.to_le_bytes()),
            Value::U16(value) => self.scalar(narrowed::<u16>("u16", value.into())?.to_le_bytes()),
            Value::I16(value) => self.scalar(narrowed::<i16>("i16", value.into())?.to_le_bytes()),
            Value::U8(value) => self.scalar(narrowed::<u8>("u8", value.into())?.to_le_bytes()),
            Value::I8(value) => self.scalar(narrowed::<i8>("i8", value.into())?.to_le_bytes()),
            Value::Raw(pb::RawBytes { data, alignment_bytes }) => match alignment_bytes {
                0 => self.push(&data, 8),
                ..=64 if alignment_bytes.is_power_of_two() => {
                    self.push(&data, alignment_bytes as usize)
                }
                _ => Err(Error::invalid(
                    "alignment_bytes",
                    format_args!("is {alignment_bytes}, not a power of two up to 64"),
                )),
            },
            Value::Address(address) => {
                let Place { buffer, offset } = call.place(Some(address), 0, "address")?;
                check_same_chip(
                    "the buffer",
                    buffer.chip(),
                    "the function",
                    self.launch.function.chip(),
                )?;
                let address = buffer.address() + offset;
                self.launch.buffers.push(buffer);
                self.scalar(address.to_le_bytes())
            }
            Value::Special(special) => match pb::SpecialAddress::try_from(special) {
                Ok(pb::SpecialAddress::Null) => self.scalar([0; 8]),
                Ok(pb::SpecialAddress::Sync) => {
                    self.starts_with_sync_address |= self.launch.call.block.is_empty();
                    self.scalar(self.launch.function.sync_address.clone()?.to_le_bytes())
                }
                _ => Err(Error::invalid(
                    "special",
                    format_args!("is {special}, not SPECIAL_ADDRESS_NULL or SPECIAL_ADDRESS_SYNC"),
                )),
            },
            Value::Tiling(data) if data.is_empty() => {
                Err(Error::invalid("tiling", "is empty; pass a null address instead"))
            }
            Value::Tiling(data) => {
                self.scalar([0; 8])?;
                self.tilings.push((self.launch.call.block.len() - 8, data));
                limits::TILING_ARGUMENTS.check(self.tilings.len())?;
                limits::TILING_BYTES
                    .check(self.tilings.iter().map(|(_, data)| data.len()).sum::<usize>())
                    .map(drop)
            }
            Value::WorkspaceBytes(0) => self.scalar([0; 8]),
            Value::WorkspaceBytes(size) => {
                let extras = self.launch.extras.get_or_insert_default();
                extras.workspace_payer = Some(call.peer.clone());
                let offset = extras.workspace_bytes;
                // Too much is refused when it is allocated.
                extras.workspace_bytes = offset
                    .saturating_add(size)
                    .checked_next_multiple_of(WORKSPACE_ALIGNMENT)
                    .unwrap_or(u64::MAX);
                extras.workspace_pointers.push(self.launch.call.block.len().next_multiple_of(8));
                self.scalar(offset.to_le_bytes())
            }
        }
    }

    fn scalar<const SIZE: usize>(&mut self, value: [u8; SIZE]) -> Result<()> {
        self.push(&value, SIZE)
    }

    fn push(&mut self, bytes: &[u8], alignment: usize) -> Result<()> {
        let block = &mut self.launch.call.block;
        let start = block.len().next_multiple_of(alignment);
        limits::ARGUMENT_BYTES.check(start + bytes.len())?;
        block.resize(start, 0);
        block.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(self) -> Result<Launch> {
        let Self { mut launch, tilings, starts_with_sync_address } = self;
        let (path, call) = (launch.function.path(), &mut launch.call);
        // The runtime refuses an empty block, even for a kernel that takes nothing.
        call.block.resize(call.block.len().next_multiple_of(8).max(8), 0);
        if let Some(most) = path.most_argument_bytes().filter(|&most| call.block.len() > most) {
            let size = call.block.len();
            let error = cannot_carry(path, format_args!("{size} bytes of arguments, only {most}"));
            return Err(error.with("value", size).with("limit", most));
        }
        call.runtime_writes_first_word =
            path == LaunchPath::Config && launch.function.symbol.takes_sync_address;
        if call.runtime_writes_first_word && !starts_with_sync_address {
            return Err(cannot_carry(
                path,
                "this kernel without SPECIAL_ADDRESS_SYNC as its first argument, which it would insert",
            ));
        }
        for (pointer_at, data) in tilings {
            let start = call.block.len();
            call.block.extend_from_slice(&data);
            call.inline.push(Inline { pointer_at, data: start..call.block.len() });
            call.block.resize(call.block.len().next_multiple_of(8), 0);
        }
        Ok(launch)
    }
}

fn narrowed<T: TryFrom<i64>>(field: &str, value: i64) -> Result<T> {
    T::try_from(value)
        .map_err(|_| Error::invalid(field, format_args!("is {value}, which is out of its range")))
}

/// With CANN's ids, which are the fields' numbers.
fn list_attributes(attributes: pb::LaunchAttributes, path: LaunchPath) -> Result<Vec<(u32, u64)>> {
    let at_most = |field, value: Option<u32>, most: u32| match value {
        Some(value) if value > most => {
            Err(Error::invalid(field, format_args!("is {value}, not 0 to {most}")))
        }
        value => Ok(value.map(u64::from)),
    };
    let values = [
        at_most("schedule_mode", attributes.schedule_mode, 1)?,
        attributes.dynamic_ubuf_bytes.map(u64::from),
        at_most("engine_type", attributes.engine_type, 1)?,
        attributes.block_dim_offset.map(u64::from),
        attributes.block_task_prefetch.map(u64::from),
        attributes.data_dump.map(u64::from),
        at_most("timeout_seconds", attributes.timeout_seconds, u16::MAX.into())?,
        attributes.timeout_microseconds,
        attributes.profiling.map(u64::from),
    ];
    let listed: Vec<_> = (1..).zip(values).filter_map(|(id, value)| Some((id, value?))).collect();
    if listed.is_empty() || path.carries_attributes() {
        Ok(listed)
    } else {
        Err(cannot_carry(path, "launch attributes"))
    }
}

fn cannot_carry(path: LaunchPath, what: impl std::fmt::Display) -> Error {
    let function = path.function();
    Code::Unimplemented
        .because(
            "LAUNCH_PATH",
            format!("this daemon launches with {function}, which cannot carry {what}"),
        )
        .with("cann_function", function)
}
