//! A launch, and the packing of its arguments.

use npud_proto::v1::{self as pb, argument::Value};

use super::check_same_chip;
use crate::broker::Call;
use crate::broker::fields::{duration, required};
use crate::broker::handles::Object;
use crate::device::{Launch, OpenChip, Place};
use crate::error::{Error, Result};
use crate::limits;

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
