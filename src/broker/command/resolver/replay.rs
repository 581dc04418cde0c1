//! Checks a replay's values, and looks up the buffers that its recording does not hold.

use bytes::Bytes;
use npud_proto::v1::{self as pb, address::Base, argument::Value};

use super::launch::with_scalar;
use super::place::{Scope, check_same_chip, place};
use super::recording::{
    LateStep, NamedBuffer, OperandMut, Parameter, Recording, describe_size, for_each_operand,
    slot_of,
};
use super::resolve_in;
use crate::bounds::Priority;
use crate::broker::fields::required;
use crate::broker::lease::Call;
use crate::device::{Command, OpenChip, Replay, ReplayValue, in_step};
use crate::error::{Error, Result};

pub fn replay(
    call: &Call,
    request: pb::ReplayRequest,
    stream_chip: Option<&OpenChip>,
) -> Result<Replay> {
    let recording = call.get::<Recording>(request.recording)?;
    let Recording { steps, held, parameters, .. } = &*recording;
    if let Some(chip) = stream_chip {
        check_same_chip("the recording", &steps.chip, "the stream", chip)?;
    } else if recording.uses_team || request.values.iter().any(is_in_heap) {
        let problem = "is missing; a replay that uses a team's heap must name its stream";
        return Err(Error::invalid("stream", problem));
    }
    call.peer.check_use(steps.chip.id)?;
    if steps.has_launches {
        call.peer.check_may_launch_on(steps.chip.id)?;
    }
    let (given, needed) = (request.values.len(), parameters.len());
    if given != needed {
        let problem = format!("has {given} entries, but the recording has {needed} parameters");
        return Err(Error::invalid("values", problem));
    }
    let bytes = recording.replay_bytes;
    let memory = call.lease.budget.charge(bytes, Priority::Small.for_size(bytes))?;
    let scope = Scope { call, held: Some(held) };
    let look_up = |&NamedBuffer { base, first_step, is_written }: &NamedBuffer| {
        let address = Some(pb::Address { base: Some(base), offset_bytes: 0 });
        let found = place(scope, address, 0, "address").map_err(|it| in_step(it, first_step))?;
        Ok((found.buffer, is_written))
    };
    let check = |(index, (argument, parameter)): (usize, (&pb::Argument, &Parameter))| {
        check_value(call, &steps.chip, argument, parameter)
            .map_err(|it| in_step(it.during(format_args!("value {index}")), parameter.first_step))
    };
    let buffers = recording.buffers.iter().map(look_up).collect::<Result<_>>()?;
    let values = request.values.iter().zip(parameters).enumerate().map(check);
    let values: Vec<_> = values.collect::<Result<_>>()?;
    let resolve = |late: &LateStep| {
        resolve_late(scope, &steps.chip, late, &request.values, &values)
            .map_err(|error| in_step(error, late.step))
    };
    let late = recording.late.iter().map(resolve).collect::<Result<_>>()?;
    Ok(Replay {
        steps: steps.clone(),
        buffers,
        values,
        late,
        memory,
        _era: call.lease.hold_revealed()?,
    })
}

fn is_in_heap(argument: &pb::Argument) -> bool {
    matches!(argument.value, Some(Value::Address(pb::Address { base: Some(Base::Heap(_)), .. })))
}

fn check_value(
    call: &Call,
    chip: &OpenChip,
    argument: &pb::Argument,
    parameter: &Parameter,
) -> Result<ReplayValue> {
    let (size, value) = match required(argument.value.as_ref(), "value")? {
        Value::Address(address) => {
            let found = place(call, Some(*address), 0, "address")?;
            if parameter.is_argument {
                check_same_chip("the buffer", found.chip(), "the recording", chip)?;
                (None, ReplayValue::Address(found))
            } else {
                (None, ReplayValue::ForLateSteps)
            }
        }
        Value::Raw(pb::RawBytes { data, .. }) | Value::Tiling(data) => {
            (Some(data.len()), ReplayValue::Bytes(Bytes::copy_from_slice(data)))
        }
        other => {
            let problem = "is neither an address, a scalar, raw bytes nor tiling data";
            let data = with_scalar(other, Bytes::copy_from_slice)?;
            let data = data.ok_or_else(|| Error::invalid("value", problem))?;
            (Some(data.len()), ReplayValue::Bytes(data))
        }
    };
    if size != parameter.size {
        let [given, recorded] = [size, parameter.size].map(describe_size);
        return Err(Error::invalid("value", format_args!("is {given}, not {recorded}")));
    }
    Ok(value)
}

fn resolve_late(
    scope: Scope<'_>,
    chip: &OpenChip,
    LateStep { kind, slots, .. }: &LateStep,
    stated: &[pb::Argument],
    checked: &[ReplayValue],
) -> Result<Command> {
    let mut kind = kind.clone();
    for_each_operand(&mut kind, |operand, index, target| {
        let Some(slot) = slot_of(slots, operand, index) else { return Ok(()) };
        let parameter = slot.parameter as usize;
        match (target, &stated[parameter].value, &checked[parameter]) {
            (OperandMut::Address(target), Some(Value::Address(new)), _) => *target = Some(*new),
            (OperandMut::Value(target), _, ReplayValue::Bytes(new)) => {
                *target = i32::from_le_bytes(new[..].try_into().map_err(Error::internal)?);
            }
            _ => return Err(Error::internal("a value does not fit its operand")),
        }
        Ok(())
    })?;
    resolve_in(scope, kind, Some(chip))
}
