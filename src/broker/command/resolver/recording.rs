//! Checks a recording's steps, and finds what each replay must fill in.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use npud_proto::v1::{self as pb, Operand, address::Base, argument::Value, command::Kind};

use super::launch::{launch, with_scalar};
use super::place::{HeldBuffers, place};
use super::resolve;
use crate::bounds::wire::{self, Split};
use crate::bounds::{Held, Priority};
use crate::broker::command::unary::{ENTRY_BYTES, job_bytes, stream_of, team_of};
use crate::broker::fields::required;
use crate::broker::lease::{Call, Owner};
use crate::broker::memory::BufferEntry;
use crate::device::{BufferKind, OpenChip, Patch, RecordedStep, Source, Steps, Writer, in_step};
use crate::error::{Error, Result};
use crate::limits;

pub struct Recording {
    pub steps: Arc<Steps>,
    pub held: HeldBuffers,
    /// The buffers that the launches and the resolved steps name.
    pub(super) buffers: Vec<NamedBuffer>,
    pub(super) parameters: Vec<Parameter>,
    pub(super) late: Vec<LateStep>,
    /// The memory that one replay takes, apart from its values.
    pub(super) replay_bytes: usize,
    /// Whether a step would run on a team's default stream, if it were a call with no stream.
    pub(super) uses_team: bool,
}

pub(super) struct NamedBuffer {
    pub base: Base,
    pub first_step: usize,
    pub is_written: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Parameter {
    /// This is `None` for an address.
    pub size: Option<usize>,
    pub first_step: usize,
    /// Whether a launch takes the parameter.
    pub is_argument: bool,
}

/// A wait, or another step but a launch that has a marked operand or a buffer that is not held.
pub(super) struct LateStep {
    pub step: usize,
    pub kind: Kind,
    pub slots: Vec<pb::Slot>,
}

pub(super) enum OperandMut<'a> {
    Address(&'a mut Option<pb::Address>),
    Value(&'a mut i32),
}

/// Visits each operand of a step that is not a launch, with its kind and its index.
pub(super) fn for_each_operand(
    kind: &mut Kind,
    mut visit: impl FnMut(Operand, usize, OperandMut<'_>) -> Result<()>,
) -> Result<()> {
    use OperandMut::{Address, Value};
    let (transfers, word) = match kind {
        Kind::Write(pb::WriteRequest { dst, .. }) | Kind::Fill(pb::FillRequest { dst, .. }) => {
            return visit(Operand::Destination, 0, Address(dst));
        }
        Kind::Copy(copy) => (&mut copy.transfers[..], None),
        Kind::Wait(wait) => (&mut [][..], Some((&mut wait.word, &mut wait.value))),
        Kind::Signal(it) => {
            (&mut [][..], it.update.as_mut().map(|it| (&mut it.word, &mut it.value)))
        }
        Kind::PutSignal(it) => {
            (&mut it.transfers[..], it.update.as_mut().map(|it| (&mut it.word, &mut it.value)))
        }
        _ => return Ok(()),
    };
    for (index, pb::Transfer { dst, src, .. }) in transfers.iter_mut().enumerate() {
        visit(Operand::Destination, index, Address(dst))?;
        if src.is_some() {
            visit(Operand::Source, index, Address(src))?;
        }
    }
    let Some((word, value)) = word else { return Ok(()) };
    visit(Operand::Word, 0, Address(word))?;
    visit(Operand::Value, 0, Value(value))
}

/// Finds the slot of an operand among a step's sorted slots.
pub(super) fn slot_of(slots: &[pb::Slot], operand: Operand, index: usize) -> Option<&pb::Slot> {
    let found =
        slots.binary_search_by_key(&(operand.into(), index), |it| (it.operand, it.index as usize));
    found.ok().map(|position| &slots[position])
}

struct Recorder<'a> {
    call: &'a Call,
    chip: &'a OpenChip,
    /// The index of the step that is being recorded.
    step: usize,
    held: HeldBuffers,
    buffers: Vec<NamedBuffer>,
    buffer_indices: HashMap<Base, usize>,
    parameters: Vec<Option<Parameter>>,
    late: Vec<LateStep>,
    late_operands: usize,
    late_bytes: usize,
    uses_team: bool,
    memory: Held,
}

impl Recording {
    pub fn record(
        call: &Call,
        chip: Arc<OpenChip>,
        handle: u64,
        Split { head, entries }: Split<pb::CreateRecordingRequest>,
    ) -> Result<Self> {
        let (count, mut slots) = (limits::RECORDING_STEPS.check(entries.len())?, head.slots);
        if count == 0 {
            return Err(Error::missing("commands"));
        }
        limits::RECORDING_SLOTS.check(slots.len())?;
        slots.sort_unstable_by_key(|slot| (slot.step, slot.operand, slot.index));
        if let Some(slot) = slots.last().filter(|slot| slot.step as usize >= count) {
            return Err(Error::not_one_of("step", slot.step, &format!("0 to {}", count - 1)));
        }
        let parameters = slots.iter().map(|slot| u64::from(slot.parameter) + 1).max().unwrap_or(0);
        // The steps' data are slices of the request, whose own charge lasts as long as they do.
        let mut recorder = Recorder {
            call,
            chip: &chip,
            step: 0,
            held: HeldBuffers::default(),
            buffers: Vec::new(),
            buffer_indices: HashMap::new(),
            parameters: vec![None; limits::RECORDING_PARAMETERS.check(parameters)?],
            late: Vec::new(),
            late_operands: 0,
            late_bytes: 0,
            uses_team: false,
            memory: call.lease.budget.charge(ENTRY_BYTES * slots.len(), Priority::Ordinary)?,
        };
        let (mut list, mut rest) = (Vec::with_capacity(count), &slots[..]);
        for (step, entry) in entries.enumerate() {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|slot| slot.step as usize == step));
            recorder.step = step;
            list.push(recorder.add(entry, own).map_err(|error| in_step(error, step))?);
        }
        let Recorder { held, buffers, parameters, late, late_bytes, uses_team, memory, .. } =
            recorder;
        if let Some(unused) = parameters.iter().position(Option::is_none) {
            let problem = format!("has none for parameter {unused}; parameters have no gaps");
            return Err(Error::invalid("slots", problem));
        }
        let has_launches = list.iter().any(|step| matches!(step, RecordedStep::Launch(..)));
        Ok(Self {
            uses_team,
            replay_bytes: late_bytes + size_of::<[usize; 2]>() * buffers.len(),
            steps: Arc::new(Steps { handle, list, has_launches, chip, _memory: memory }),
            parameters: parameters.into_iter().flatten().collect(),
            held,
            buffers,
            late,
        })
    }
}

impl Recorder<'_> {
    fn add(&mut self, entry: Bytes, slots: &[pb::Slot]) -> Result<RecordedStep> {
        let kind = required(wire::decode::<pb::Command>(wire::COMMAND, entry)?.kind, "kind")?;
        check_recordable(&kind)?;
        self.uses_team |= team_of(&kind).is_some();
        // A late step keeps its request, and a launch has a patch for each address.
        self.memory.grow(2 * job_bytes(&kind), Priority::Ordinary)?;
        let mut marked = 0;
        let step = match kind {
            Kind::Launch(request) => self.add_launch(request, slots, &mut marked)?,
            other => self.add_other(other, slots, &mut marked)?,
        };
        if marked != slots.len() {
            let problem = "names an operand twice, or names one that the step does not have";
            return Err(Error::invalid("slots", problem));
        }
        Ok(step)
    }

    fn add_launch(
        &mut self,
        request: pb::LaunchRequest,
        slots: &[pb::Slot],
        marked: &mut usize,
    ) -> Result<RecordedStep> {
        let (arguments, mut ends) = (request.arguments.clone(), Vec::new());
        let mut launch = launch(self.call, request, Some(self.chip), |end| ends.push(end))?;
        // Each replay brings the buffers, and fills in their addresses.
        (launch.buffers, launch.kept_pointers, launch.era) = Default::default();
        let (mut patches, mut tilings) = (Vec::new(), launch.call.inline.iter());
        for (index, (argument, end)) in arguments.into_iter().zip(ends).enumerate() {
            let (value, slot) =
                (required(argument.value, "value")?, slot_of(slots, Operand::Argument, index));
            let (at, size) = match &value {
                Value::Address(_) => (end - size_of::<u64>(), None),
                Value::Raw(raw) => (end - raw.data.len(), Some(raw.data.len())),
                Value::Tiling(data) => {
                    (tilings.next().map_or(0, |it| it.data.start), Some(data.len()))
                }
                other => match (with_scalar(other, <[u8]>::len)?, slot) {
                    (Some(size), _) => (end - size, Some(size)),
                    (None, None) => continue,
                    (None, Some(_)) => {
                        let problem = format!("marks argument {index}, which cannot change");
                        return Err(Error::invalid("slots", problem));
                    }
                },
            };
            let source = match (slot, value) {
                (Some(slot), _) => {
                    *marked += 1;
                    self.mark(slot, size)?.is_argument = true;
                    Source::Parameter(slot.parameter as usize)
                }
                (None, Value::Address(address)) => {
                    let base = required(address.base, "buffer")?;
                    Source::Buffer { index: self.name(base, true)?, offset: address.offset_bytes }
                }
                (None, _) => continue,
            };
            if size.is_none() {
                launch.call.block[at..end].fill(0);
            }
            patches.push(Patch { at, source });
        }
        Ok(RecordedStep::Launch(launch, patches))
    }

    fn add_other(
        &mut self,
        mut kind: Kind,
        slots: &[pb::Slot],
        marked: &mut usize,
    ) -> Result<RecordedStep> {
        let command = resolve(self.call, kind.clone(), Some(self.chip))?;
        let (is_wait, mut named, mut addresses) = (matches!(kind, Kind::Wait(_)), Vec::new(), 0);
        for_each_operand(&mut kind, |operand, index, place| {
            let address = if let OperandMut::Address(it) = place { Some(*it) } else { None };
            addresses += usize::from(address.is_some());
            if let Some(slot) = slot_of(slots, operand, index) {
                *marked += 1;
                self.mark(slot, address.is_none().then_some(size_of::<i32>()))?;
            } else if let Some(base) = address.flatten().and_then(|address| address.base) {
                named.push((base, self.hold(base)?, operand != Operand::Source));
            }
            Ok(())
        })?;
        // Each replay's wait must count against the quota.
        if !is_wait && slots.is_empty() && named.iter().all(|&(_, is_held, _)| is_held) {
            named
                .into_iter()
                .try_for_each(|(base, _, writes)| self.name(base, writes).map(drop))?;
            return Ok(RecordedStep::Resolved(command));
        }
        self.late_operands = limits::LATE_OPERANDS.check(self.late_operands + addresses)?;
        self.late_bytes += job_bytes(&kind);
        self.late.push(LateStep { step: self.step, kind, slots: slots.to_vec() });
        Ok(RecordedStep::Late(self.late.len() - 1))
    }

    fn mark(&mut self, slot: &pb::Slot, size: Option<usize>) -> Result<&mut Parameter> {
        let new = Parameter { size, first_step: self.step, is_argument: false };
        let parameter = self.parameters[slot.parameter as usize].get_or_insert(new);
        if parameter.size == size {
            return Ok(parameter);
        }
        let [earlier, here] = [parameter.size, size].map(describe_size);
        let (number, step) = (slot.parameter, parameter.first_step);
        let problem =
            format!("makes parameter {number} {here}, but in step {step} it is {earlier}");
        Err(Error::invalid("slots", problem))
    }

    /// Returns the buffer's index among those that each replay looks up.
    fn name(&mut self, base: Base, is_written: bool) -> Result<usize> {
        self.hold(base)?;
        let index = *self.buffer_indices.entry(base).or_insert(self.buffers.len());
        if index == self.buffers.len() {
            limits::RECORDING_BUFFERS.check(index + 1)?;
            self.buffers.push(NamedBuffer { base, first_step: self.step, is_written });
        }
        self.buffers[index].is_written |= is_written;
        Ok(index)
    }

    /// Returns whether the recording holds the buffer. Another owner can revoke a buffer, and a
    /// shareable one can join a set that is parked or evicted, so the recording must not hold those.
    fn hold(&mut self, base: Base) -> Result<bool> {
        let Base::Buffer(handle) = base else { return Ok(false) };
        let own = Owner::Lease(self.call.lease.id);
        let is_private =
            |entry: &BufferEntry, owner| owner == own && entry.buffer.kind == BufferKind::Private;
        if !self.held.contains_key(&handle) && BufferEntry::reach(self.call, handle, is_private)? {
            limits::RECORDING_BUFFERS.check(self.held.len() + 1)?;
            let address = Some(pb::Address::new(handle, 0));
            self.held.insert(handle, Writer::new(place(self.call, address, 0, "address")?.buffer));
        }
        Ok(self.held.contains_key(&handle))
    }
}

pub(super) fn describe_size(size: Option<usize>) -> String {
    size.map_or_else(|| "an address".to_owned(), |size| format!("a value of {size} bytes"))
}

fn check_recordable(kind: &Kind) -> Result<()> {
    let refuse = |field, problem| Err(Error::invalid(field, problem));
    match kind {
        _ if stream_of(kind) != 0 => refuse("stream", "is set; each replay chooses the stream"),
        Kind::Launch(launch) if launch.timed => refuse("timed", "is set; a step has no result"),
        Kind::Signal(pb::SignalRequest { request_id, .. })
        | Kind::PutSignal(pb::PutSignalRequest { request_id, .. })
            if !request_id.is_empty() =>
        {
            refuse("request_id", "is set, so only the first replay would apply the signal")
        }
        Kind::Write(_)
        | Kind::Copy(_)
        | Kind::Fill(_)
        | Kind::Launch(_)
        | Kind::Signal(_)
        | Kind::PutSignal(_)
        | Kind::Wait(_) => Ok(()),
        _ => refuse("kind", "is not a write, a copy, a fill, a launch, a signal, a put or a wait"),
    }
}
