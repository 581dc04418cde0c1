//! The model: what the API's documents say that each call does, with no device and no I/O.

use std::collections::BTreeMap;
use std::ops::Range;

use npud_proto::v1::{self as pb, Access, Comparison, SignalOp, command_result::Value};

use super::step::*;
use crate::support::{MIB, pattern};

/// An error is every reason that applies, since the order of the daemon's checks is not promised.
pub type Expected<T = ()> = Result<T, Vec<&'static str>>;

/// These fail a command that has started. Any other reason refuses it before that.
pub const FAILURES: [&str; 2] = ["WAIT_TIMEOUT", "DEVICE_FAULT"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Lease(usize),
    Set(User),
    Freed,
}

pub struct Buffer {
    pub owner: Owner,
    pub chip: u32,
    pub shareable: bool,
    pub bytes: Vec<u8>,
    pub grants: Vec<(Grantee, Access)>,
}

pub struct Lease {
    pub client: usize,
    pub has_ended: bool,
    pub applied: BTreeMap<u8, Command>,
}

#[derive(Clone, Copy)]
pub struct PendingWait {
    pub lease: usize,
    pub word: Place,
    pub value: i32,
}

#[derive(Default)]
pub struct Model {
    pub buffers: Vec<Buffer>,
    pub leases: Vec<Lease>,
    pub waits: Vec<PendingWait>,
}

fn refuse_for(reasons: impl IntoIterator<Item = &'static str>) -> Expected {
    let reasons: Vec<_> = reasons.into_iter().collect();
    if reasons.is_empty() { Ok(()) } else { Err(reasons) }
}

fn span(Place(_, offset): Place, size: u64) -> Range<usize> {
    let start = usize::try_from(offset).unwrap();
    start..start + usize::try_from(size).unwrap()
}

pub fn overlap((one, its): (Place, u64), (other, others): (Place, u64)) -> bool {
    let end = one.1.saturating_add(its).min(other.1.saturating_add(others));
    one.0 == other.0 && one.1.max(other.1) < end
}

impl Model {
    /// The client, under its present lease.
    pub fn caller(&self, client: usize) -> Caller {
        Caller { client, lease: self.leases.iter().rposition(|it| it.client == client).unwrap() }
    }

    pub fn user_of(&self, lease: usize) -> User {
        CLIENTS[self.leases[lease].client]
    }

    /// A caller that owns the buffer, unless that has been freed.
    pub fn owner_of(&self, buffer: usize) -> Option<Caller> {
        let mut callers = (0..CLIENTS.len()).map(|client| self.caller(client));
        callers.find(|&caller| self.owns(caller, &self.buffers[buffer]))
    }

    pub fn buffer(&self, handle: Handle) -> Option<&Buffer> {
        let Handle::Buffer(index) = handle else { return None };
        Some(&self.buffers[index]).filter(|buffer| buffer.owner != Owner::Freed)
    }

    fn buffer_mut(&mut self, handle: Handle) -> &mut Buffer {
        let Handle::Buffer(index) = handle else { unreachable!("it has been checked") };
        &mut self.buffers[index]
    }

    /// What the chip's `allocated_bytes` says.
    pub fn allocated(&self, chip: u32) -> u64 {
        let held = self.buffers.iter().filter(|it| it.chip == chip && it.owner != Owner::Freed);
        let in_pages = |size: u64| if size > MIB { size.next_multiple_of(2 * MIB) } else { size };
        held.map(|buffer| in_pages(buffer.bytes.len() as u64)).sum()
    }

    fn check_lease(&self, Caller { client, lease }: Caller) -> Expected {
        let is_usable = !self.leases[lease].has_ended && self.user_of(lease) == CLIENTS[client];
        refuse_for((!is_usable).then_some("UNKNOWN_LEASE"))
    }

    fn owns(&self, by: Caller, buffer: &Buffer) -> bool {
        [Owner::Lease(by.lease), Owner::Set(CLIENTS[by.client])].contains(&buffer.owner)
    }

    fn may(&self, by: Caller, buffer: &Buffer, needed: Access) -> bool {
        let is_meant = |grantee| match grantee {
            Grantee::Lease(lease) => lease == by.lease,
            Grantee::LocalUser => CLIENTS[by.client] == User::Local,
        };
        self.owns(by, buffer)
            || buffer.grants.iter().any(|&(grantee, access)| is_meant(grantee) && access >= needed)
    }

    pub fn reach(&self, by: Caller, handle: Handle) -> Expected<&Buffer> {
        self.check_lease(by)?;
        let buffer = self.buffer(handle).filter(|buffer| self.may(by, buffer, Access::Use));
        buffer.ok_or(vec!["UNKNOWN_HANDLE"])
    }

    /// For what only a lease that owns the buffer may do.
    fn manage(&mut self, by: Caller, handle: Handle) -> Expected<&mut Buffer> {
        let buffer = self.reach(by, handle)?;
        refuse_for((!self.owns(by, buffer)).then_some("NOT_THE_OWNER"))?;
        refuse_for(matches!(buffer.owner, Owner::Set(_)).then_some("IN_A_SET"))?;
        Ok(self.buffer_mut(handle))
    }

    pub fn begin_lease(&mut self, client: usize) {
        self.leases.push(Lease { client, has_ended: false, applied: BTreeMap::new() });
    }

    pub fn end_lease(&mut self, lease: usize) {
        self.leases[lease].has_ended = true;
        for buffer in self.buffers.iter_mut().filter(|it| it.owner == Owner::Lease(lease)) {
            buffer.owner = Owner::Freed;
        }
    }

    pub fn allocate(&mut self, by: Caller, chip: u32, size: u64, shareable: bool) -> Expected {
        self.check_lease(by)?;
        let reasons = [(chip >= CHIPS, "UNKNOWN_DEVICE"), (size == 0, "INVALID_FIELD")];
        refuse_for(reasons.into_iter().filter_map(|(applies, reason)| applies.then_some(reason)))?;
        let (owner, bytes) = (Owner::Lease(by.lease), vec![0; size.try_into().unwrap()]);
        self.buffers.push(Buffer { owner, chip, shareable, bytes, grants: Vec::new() });
        Ok(())
    }

    pub fn free(&mut self, by: Caller, handle: Handle) -> Expected {
        self.manage(by, handle).map(|buffer| buffer.owner = Owner::Freed)
    }

    pub fn grant(&mut self, by: Caller, handle: Handle, to: Grantee, access: Access) -> Expected {
        let buffer = self.manage(by, handle)?;
        refuse_for((access == Access::Attach && !buffer.shareable).then_some("NOT_SHAREABLE"))?;
        buffer.grants.retain(|&(grantee, _)| grantee != to);
        buffer.grants.push((to, access));
        Ok(())
    }

    pub fn revoke(&mut self, by: Caller, handle: Handle, from: Grantee) -> Expected {
        self.manage(by, handle).map(|buffer| buffer.grants.retain(|&(grantee, _)| grantee != from))
    }

    pub fn attach(&self, by: Caller, handle: Handle) -> Expected {
        let buffer = self.reach(by, handle)?;
        refuse_for((!buffer.shareable).then_some("NOT_SHAREABLE"))?;
        refuse_for((!self.may(by, buffer, Access::Attach)).then_some("NOT_GRANTED"))
    }

    /// The set's grants, which are none, replace the buffer's.
    pub fn commit(&mut self, by: Caller, buffer: usize) {
        self.buffers[buffer].owner = Owner::Set(CLIENTS[by.client]);
        self.buffers[buffer].grants.clear();
    }

    /// The waits that must end now, each by its former index.
    pub fn take_ended_waits(&mut self) -> Vec<(usize, Expected<Option<Value>>)> {
        let ending = |&PendingWait { lease, word, value }: &PendingWait| {
            let reasons = [
                self.leases[lease].has_ended.then_some("LEASE_ENDED"),
                self.buffer(word.0).is_none().then_some("BUFFER_FREED"),
            ];
            match refuse_for(reasons.into_iter().flatten()) {
                Ok(()) => (self.word(word) == value).then_some(Ok(Some(Value::Word(value)))),
                Err(reasons) => Some(Err(reasons)),
            }
        };
        let waits = self.waits.iter().enumerate().rev();
        let ended: Vec<_> =
            waits.filter_map(|(index, wait)| Some((index, ending(wait)?))).collect();
        for &(index, _) in &ended {
            self.waits.remove(index);
        }
        ended
    }

    fn bytes(&self, place: Place, size: u64) -> &[u8] {
        &self.buffer(place.0).unwrap().bytes[span(place, size)]
    }

    fn store(&mut self, place: Place, data: &[u8]) {
        self.buffer_mut(place.0).bytes[span(place, data.len() as u64)].copy_from_slice(data);
    }

    pub fn word(&self, place: Place) -> i32 {
        i32::from_le_bytes(self.bytes(place, 4).try_into().unwrap())
    }

    /// The word's value, if the condition holds.
    fn satisfies(&self, Condition(word, comparison, value): Condition) -> Option<i32> {
        Some(self.word(word)).filter(|&word| match comparison {
            Comparison::Eq => word == value,
            Comparison::Ne => word != value,
            Comparison::Gt => word > value,
            Comparison::Ge => word >= value,
            Comparison::Lt => word < value,
            Comparison::Le => word <= value,
            Comparison::Unspecified => unreachable!("no step has it"),
        })
    }

    /// Why the command is refused, and so changes nothing.
    pub fn check(&self, by: Caller, stream_chip: Option<u32>, command: &Command) -> Expected {
        let (mut read, mut written, mut words, mut kernel_chip) = (vec![], vec![], vec![], None);
        let mut note = |transfers: &[Transfer]| {
            for &Transfer { dst, src, size } in transfers {
                written.push((dst, size));
                if let Source::Device(src) = src {
                    read.push((src, size));
                }
            }
        };
        match *command {
            Command::Copy(ref transfers) => note(transfers),
            Command::Signal { ref transfers, update: Update(word, ..), .. } => {
                note(transfers);
                written.push((word, 4));
                words.push(word);
            }
            Command::Write { dst, size, .. } | Command::Fill { dst, size, .. } => {
                written.push((dst, size))
            }
            Command::Read { src, size } => read.push((src, size)),
            Command::Wait(Condition(word, ..)) | Command::Fetch(word) => words.push(word),
            Command::Test(ref conditions) => words.extend(conditions.iter().map(|it| it.0)),
            // The daemon cannot know how much a kernel touches.
            Command::CopyKernel { chip, dst, src, .. } => {
                (kernel_chip, read) = (Some(chip), vec![(dst, 0), (src, 0)])
            }
            Command::FaultingKernel { chip } => kernel_chip = Some(chip),
        }

        let (mut reasons, mut chips) = (Vec::new(), Vec::from_iter(stream_chip));
        let touched: Vec<_> = written.iter().chain(&read).copied().collect();
        for (place, size) in touched.iter().copied().chain(words.iter().map(|&word| (word, 4))) {
            match self.reach(by, place.0) {
                Err(why) => reasons.extend(why),
                Ok(buffer) => {
                    chips.push(buffer.chip);
                    if place.1.checked_add(size).is_none_or(|end| end > buffer.bytes.len() as u64) {
                        reasons.push("OUT_OF_BOUNDS");
                    }
                }
            }
        }
        if kernel_chip.is_some_and(|kernel| chips.iter().any(|&chip| chip != kernel)) {
            reasons.push("WRONG_DEVICE");
        }
        if words.iter().any(|word| word.1 % 4 != 0) {
            reasons.push("MISALIGNED_WORD");
        }
        let mut written = written.into_iter().enumerate();
        if written.any(|(index, one)| touched[index + 1..].iter().any(|&it| overlap(one, it))) {
            reasons.push("OVERLAP");
        }
        refuse_for(reasons)
    }

    pub fn run(
        &mut self,
        by: Caller,
        stream_chip: Option<u32>,
        command: &Command,
    ) -> Expected<Option<Value>> {
        self.check_lease(by)?;
        let request_id = match *command {
            Command::Signal { request_id, .. } => request_id,
            _ => None,
        };
        let earlier = request_id.and_then(|id| self.leases[by.lease].applied.get(&id));
        if earlier == Some(command) {
            return Ok(None);
        }
        let refusals = self.check(by, stream_chip, command).err().into_iter().flatten();
        refuse_for(refusals.chain(earlier.map(|_| "REQUEST_ID_REUSED")))?;
        self.leases[by.lease].applied.extend(request_id.map(|id| (id, command.clone())));
        self.apply(command)
    }

    fn apply(&mut self, command: &Command) -> Expected<Option<Value>> {
        match *command {
            Command::Write { dst, size, seed } => self.store(dst, &pattern(seed, size)),
            Command::Fill { dst, size, value } => {
                self.store(dst, &vec![value; size.try_into().unwrap()])
            }
            Command::Copy(ref transfers) => self.copy(transfers),
            Command::CopyKernel { dst, src, size, .. } => {
                self.copy(&[Transfer { dst, src: Source::Device(src), size }])
            }
            Command::Signal { ref transfers, update: Update(word, op, value), .. } => {
                self.copy(transfers);
                let base = if op == SignalOp::Add { self.word(word) } else { 0 };
                self.store(word, &base.wrapping_add(value).to_le_bytes());
            }
            Command::FaultingKernel { .. } => return Err(vec!["DEVICE_FAULT"]),
            Command::Read { src, size } => {
                return Ok(Some(Value::Data(self.bytes(src, size).to_vec().into())));
            }
            Command::Fetch(word) => return Ok(Some(Value::Word(self.word(word)))),
            Command::Wait(condition) => {
                let word = self.satisfies(condition).ok_or(vec!["WAIT_TIMEOUT"])?;
                return Ok(Some(Value::Word(word)));
            }
            Command::Test(ref conditions) => {
                let test = |(index, &it)| Some(pb::Satisfied { index, value: self.satisfies(it)? });
                let satisfied = (0..).zip(conditions).filter_map(test).collect();
                return Ok(Some(Value::Words(pb::TestResponse { satisfied })));
            }
        }
        Ok(None)
    }

    fn copy(&mut self, transfers: &[Transfer]) {
        for &Transfer { dst, src, size } in transfers {
            let data = match src {
                Source::Device(src) => self.bytes(src, size).to_vec(),
                Source::Host(seed) => pattern(seed, size),
            };
            self.store(dst, &data);
        }
    }
}
