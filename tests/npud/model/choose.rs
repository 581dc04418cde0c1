//! Chooses the next step: mostly one that should succeed, and otherwise one that just misses.

use fastrand::Rng;
use npud_proto::v1::{Access, Comparison, SignalOp};

use super::oracle::{Model, Owner, PendingWait, overlap};
use super::step::*;
use crate::support::MIB;

/// Few, so that clients meet on them.
const MOST_BUFFERS: usize = 14;
/// A batch has to fit in one request.
const MOST_IN_A_BATCH: u64 = 300 << 10;

pub struct Chooser<'a> {
    pub random: &'a mut Rng,
    pub model: &'a Model,
}

impl Chooser<'_> {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn among<T>(&mut self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        self.random.choice(choices.into_iter().collect::<Vec<_>>())
    }

    fn one_of<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.among(choices).unwrap()
    }

    fn buffers(&self, wanted: impl Fn(Handle) -> bool) -> Vec<usize> {
        (0..self.model.buffers.len()).filter(|&index| wanted(Handle::Buffer(index))).collect()
    }

    pub fn step(&mut self) -> Step {
        loop {
            if let Some(step) = self.try_step() {
                return step;
            }
        }
    }

    fn try_step(&mut self) -> Option<Step> {
        let (model, client) = (self.model, self.random.usize(..CLIENTS.len()));
        let (own, chip) = (model.caller(client), self.random.u32(..CHIPS));
        let by = match self.one_in(25) {
            true => Caller { client, lease: self.random.usize(..model.leases.len()) },
            false => own,
        };
        let live = self.buffers(|handle| model.buffer(handle).is_some());
        let has_none = self.buffers(|handle| model.reach(own, handle).is_ok()).is_empty();
        Some(match if has_none && !self.one_in(4) { 0 } else { self.random.u32(..100) } {
            0..10 if live.len() < MOST_BUFFERS => Step::Allocate {
                by,
                chip: if self.one_in(30) { CHIPS } else { chip },
                size: self.buffer_size(),
                shareable: self.random.bool(),
            },
            0..14 => Step::Free(by, self.handle(by)),
            14..24 => {
                let access = self.one_of([Access::Use, Access::Use, Access::Attach]);
                Step::Grant(by, self.handle(by), self.grantee(), access)
            }
            24..28 => {
                let handle = self.handle(by);
                let granted = model.buffer(handle).and_then(|buffer| self.among(&buffer.grants));
                Step::Revoke(by, handle, granted.map_or_else(|| self.grantee(), |grant| grant.0))
            }
            28..33 => {
                (CLIENTS[client] == User::Local).then(|| Step::Attach(by, self.handle(by)))?
            }
            33..35 => {
                let index = self.among(live)?;
                match &model.buffers[index] {
                    buffer if matches!(buffer.owner, Owner::Set(_)) => Step::Evict(index),
                    buffer => buffer.shareable.then_some(Step::Commit(index))?,
                }
            }
            35..55 => Step::Call(by, self.command(by, chip, 2 * MIB)),
            55..59 => Step::Call(by, self.retriable_signal(by)),
            59..62 => {
                let (dst, size) = self.range(by, u64::MAX);
                Step::Upload { by, dst, size, seed: self.seed() }
            }
            62..65 => {
                let (src, size) = self.range(by, u64::MAX);
                Step::Download { by, src, size }
            }
            65..88 => Step::OnStream {
                client,
                chip,
                way: match CLIENTS[client] {
                    User::Local => self.one_of([Way::Calls, Way::Submit, Way::Ring, Way::Ring]),
                    _ => self.one_of([Way::Calls, Way::Submit, Way::Submit]),
                },
                commands: self.batch(own, chip),
            },
            88..90 => {
                let word = self.word(own);
                let adders = (0..2 * CLIENTS.len()).map(|index| model.caller(index / 2));
                Step::AddTogether(word, adders.map(|adder| (adder, self.value())).collect())
            }
            90..95 => {
                // No word has this value by chance, not even for a moment.
                let (word, value) = (self.word(own), self.random.i32(1 << 20..1 << 30));
                model.check(own, None, &Command::Fetch(word)).ok()?;
                Step::BeginWait(own, word, value)
            }
            95..98 => {
                let &PendingWait { word, value, .. } = self.among(&model.waits)?;
                let update = match self.random.bool() {
                    true => Update(word, SignalOp::Set, value),
                    false => Update(word, SignalOp::Add, value.wrapping_sub(model.word(word))),
                };
                model.reach(own, word.0).ok()?;
                Step::Call(own, Command::Signal { transfers: vec![], update, request_id: None })
            }
            _ => {
                let endings = [Ending::Release, Ending::HoldBreaks, Ending::ByAnAdmin];
                Step::EndLease(client, self.one_of(endings))
            }
        })
    }

    /// Either side of the sizes at which the daemon changes its method.
    fn buffer_size(&mut self) -> u64 {
        let most = self.one_of([8, 300, 300, 5000, 5000, 5000, 70_000, 70_000, 600_000]);
        match self.random.u32(..30) {
            0 => 0,
            1 | 2 => self.random.u64(MIB - 1..3 * MIB),
            _ => self.random.u64(most / 8..=most),
        }
    }

    fn seed(&mut self) -> u64 {
        self.random.u64(..1 << 20)
    }

    fn value(&mut self) -> i32 {
        let any = self.random.i32(..);
        self.one_of([0, 1, -1, 7, i32::MAX, i32::MIN, any])
    }

    fn grantee(&mut self) -> Grantee {
        match self.random.usize(..=CLIENTS.len()) {
            client if client < CLIENTS.len() => Grantee::Lease(self.model.caller(client).lease),
            _ => Grantee::LocalUser,
        }
    }

    fn handle(&mut self, by: Caller) -> Handle {
        let model = self.model;
        let indexes = match self.random.u32(..40) {
            0 => return self.one_of([Handle::Function, Handle::NeverIssued]),
            1 => self.buffers(|handle| model.buffer(handle).is_none()),
            2..5 => self.buffers(|handle| model.buffer(handle).is_some()),
            _ => self.buffers(|handle| model.reach(model.caller(by.client), handle).is_ok()),
        };
        self.among(indexes).map_or(Handle::NeverIssued, Handle::Buffer)
    }

    fn size_of(&self, handle: Handle) -> u64 {
        self.model.buffer(handle).map_or(64, |buffer| buffer.bytes.len() as u64)
    }

    /// Where `size` bytes fit in the buffer, or rarely just do not.
    fn place(&mut self, handle: Handle, size: u64) -> Place {
        let room = self.size_of(handle).saturating_sub(size);
        let any = self.random.u64(..=room);
        let offset = match self.one_in(30) {
            true => self.one_of([room + 1, room + 4, u64::MAX - size / 2]),
            false => self.one_of([0, room, any, any, any / 64 * 64, any / 64 * 64]),
        };
        Place(handle, offset)
    }

    fn size_within(&mut self, most: u64) -> u64 {
        let any = self.random.u64(..=most);
        self.one_of([most, any, any, any / 4, any % 130])
    }

    fn range(&mut self, by: Caller, most: u64) -> (Place, u64) {
        let handle = self.handle(by);
        let size = self.size_within(self.size_of(handle).min(most));
        (self.place(handle, size), size)
    }

    /// Mostly one of a buffer's first few, so that commands meet on them.
    fn word(&mut self, by: Caller) -> Place {
        let handle = self.handle(by);
        let Place(_, offset) = self.place(handle, 4);
        let offset = if self.one_in(3) { offset } else { offset % 16 };
        Place(handle, if self.one_in(20) { offset } else { offset / 4 * 4 })
    }

    fn condition(&mut self, by: Caller) -> Condition {
        use Comparison::*;
        let word = self.word(by);
        let is_readable = self.model.check(by, None, &Command::Fetch(word)).is_ok();
        let now = if is_readable { self.model.word(word) } else { 0 };
        let value = self.one_of([now, now, now.wrapping_add(1), now.wrapping_sub(1), !now]);
        Condition(word, self.one_of([Eq, Ne, Gt, Ge, Lt, Le]), value)
    }

    fn transfer(&mut self, by: Caller, most: u64) -> Transfer {
        let (to, from) = (self.handle(by), self.handle(by));
        let room = self.size_of(to).min(self.size_of(from)) / if to == from { 3 } else { 1 };
        let size = self.size_within(room.min(most));
        // On the wire, no data means that there is a device source.
        let src = match size > 0 && self.one_in(4) {
            true => Source::Host(self.seed()),
            false => Source::Device(self.place(from, size)),
        };
        Transfer { dst: self.place(to, size), src, size }
    }

    fn transfers(&mut self, by: Caller, most: u64) -> Vec<Transfer> {
        let count = self.one_of([1, 1, 1, 2, 3]);
        (0..count).map(|_| self.transfer(by, most / count)).collect()
    }

    fn signal(&mut self, by: Caller, most: u64, request_id: Option<u8>) -> Command {
        let transfers = if self.random.bool() { self.transfers(by, most) } else { Vec::new() };
        let op = self.one_of([SignalOp::Set, SignalOp::Add]);
        Command::Signal { transfers, update: Update(self.word(by), op, self.value()), request_id }
    }

    fn retriable_signal(&mut self, by: Caller) -> Command {
        let id = self.random.u8(..2);
        match self.model.leases[by.lease].applied.get(&id) {
            Some(earlier) if !self.one_in(4) => earlier.clone(),
            _ => self.signal(by, MIB, Some(id)),
        }
    }

    /// Its outcome would be undefined if it overran a buffer, or copied onto its source.
    fn copy_kernel(&mut self, by: Caller, chip: u32) -> Option<Command> {
        let Transfer { dst, src: Source::Device(src), size } = self.transfer(by, 70_000) else {
            return None;
        };
        let overruns = |Place(handle, offset)| {
            offset <= self.size_of(handle) && offset + size > self.size_of(handle)
        };
        let is_defined = !overruns(dst) && !overruns(src) && !overlap((dst, size), (src, size));
        (is_defined && size > 0).then_some(Command::CopyKernel { chip, dst, src, size })
    }

    fn command(&mut self, by: Caller, chip: u32, most: u64) -> Command {
        let (place, size) = self.range(by, most);
        match self.random.u32(..50) {
            0..8 => Command::Write { dst: place, size, seed: self.seed() },
            8..17 => Command::Read { src: place, size },
            17..21 => Command::Fill { dst: place, size, value: self.random.u8(..) },
            21..28 => Command::Copy(self.transfers(by, most)),
            28..35 => self.signal(by, most, None),
            35..38 => Command::Wait(self.condition(by)),
            38..40 => Command::Test((0..3).map(|_| self.condition(by)).collect()),
            40..43 => Command::Fetch(self.word(by)),
            43..49 => self.copy_kernel(by, chip).unwrap_or(Command::Read { src: place, size }),
            _ => Command::FaultingKernel { chip },
        }
    }

    /// Most refusals are chosen again, or few batches would get far.
    fn batch(&mut self, by: Caller, chip: u32) -> Vec<Command> {
        let length = self.random.usize(1..12);
        let command = |_| loop {
            let command = self.command(by, chip, MOST_IN_A_BATCH);
            if self.model.check(by, Some(chip), &command).is_ok() || self.one_in(8) {
                return command;
            }
        };
        (0..length).map(command).collect()
    }
}
