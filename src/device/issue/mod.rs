//! Turns the command at the head of a stream into device tasks, one short step at a time.

mod host_copy;
mod launch;

use std::sync::Arc;

use bytes::Bytes;

use super::buffer::FILL_PIECE;
use super::detour::{self, Detour};
use super::event::new_stamp;
use super::queue::{DeviceQueue, Equipment, Readback};
use super::{Buffer, Command, Once, OpenChip, Output, Place, Put, Tenant, Transfer, Update};
use crate::error::{Error, Result};

/// Up to this size, a host copy on an idle stream is quicker done than queued.
const SYNCHRONOUS_BYTES: usize = 16 << 10;
/// On a 910B the thread that queues a fill first fills as much host memory.
const QUEUED_FILL_BYTES: u64 = 256 << 10;
const COPY_PIECE: u64 = 16 << 20;
const STAGED_PIECE: usize = 1 << 20;
/// Of both addresses in a queued copy within one chip.
const ON_CHIP_ALIGNMENT: u64 = 64;

/// How much of the command has been issued.
#[derive(Default)]
pub struct Cursor {
    runs: u32,
    write: usize,
    transfer: usize,
    bytes: u64,
}

pub enum Step {
    /// A piece was issued, and more may follow.
    Advanced,
    /// The command is complete when the queue's newest task is.
    Issued,
    /// The command is complete.
    Finished(Output),
    /// The device has to get further first.
    Blocked,
    NeedsQueue(Equipment),
    Detour(Detour),
}

pub struct Issuer<'a> {
    pub chip: &'a Arc<OpenChip>,
    pub tenant: &'a Arc<Tenant>,
    pub queue: Option<&'a mut DeviceQueue>,
    pub cursor: &'a mut Cursor,
    /// The stream's launches run one after another, so they share it.
    pub workspace: &'a mut Option<Arc<Buffer>>,
}

impl Issuer<'_> {
    /// Each step first waits for what it needs, and has no effect until it has that.
    pub fn step(&mut self, command: &mut Command) -> Result<Step> {
        match command {
            Command::Launch(launch) => self.launch(launch),
            Command::Mark(marker) => {
                // MSPTI's flags for a marker on a stream.
                use npud_acl::Marker::*;
                let flag = [Instant, Start, End][marker.kind as usize - 1];
                self.on_queue(|queue| queue.mark(marker.id, flag).map(|()| Step::Issued))
            }
            Command::Write { dst, data } => self.write(dst, data),
            Command::Read { src, size } => self.read(src, *size),
            Command::Fill { dst, size, value } => self.fill(dst, *size, *value),
            Command::Put(put) => self.put(put),
            Command::HostCopy(copy) => self.copy_host(copy),
            Command::Synchronize => Ok(self.all_issued()),
            Command::Reduce(word) => {
                let addend = self.chip.addend.get().ok_or_else(Error::stopping)?.range(0, 4)?;
                self.on_queue(|queue| {
                    queue.add_i32(word.range(0, 4)?, addend).map(|()| Step::Issued)
                })
            }
            // The waits take the command's references, to tell when they hold the last one.
            Command::Wait { waits, quorum } => {
                self.when_idle(|_| Ok(Step::Detour(detour::wait(std::mem::take(waits), *quorum))))
            }
            Command::Hold(until) => self.when_idle(|_| {
                let until = std::mem::replace(until, Box::pin(std::future::pending()));
                Ok(Step::Detour(detour::hold(until, None)))
            }),
            Command::RecordEvent(recording) => {
                let chip = self.chip;
                self.on_queue(|queue| {
                    queue.record(recording.stamp.insert(new_stamp(chip)?)).map(|()| Step::Issued)
                })
            }
            Command::WaitEvent { event, recording, timeout, .. } => self.when_idle(|_| {
                Ok(Step::Detour(detour::hold(event.clone().wait(*recording), *timeout)))
            }),
            Command::Refused(error) => Err(error.clone()),
        }
    }

    fn is_idle(&self) -> bool {
        self.queue.as_ref().is_none_or(|queue| queue.is_idle())
    }

    fn all_issued(&self) -> Step {
        if self.is_idle() { Step::Finished(Output::Nothing) } else { Step::Issued }
    }

    /// Whether this chip's queue can copy between `place` and the host.
    fn reaches_from_host(&self, place: &Place) -> bool {
        place.chip().id == self.chip.id && !place.is_remote()
    }

    fn when_idle(&mut self, step: impl FnOnce(&mut Self) -> Result<Step>) -> Result<Step> {
        if self.is_idle() { step(self) } else { Ok(Step::Blocked) }
    }

    fn on_queue(&mut self, step: impl FnOnce(&mut DeviceQueue) -> Result<Step>) -> Result<Step> {
        match &mut self.queue {
            None => Ok(Step::NeedsQueue(Equipment::Bare)),
            Some(queue) if queue.has_room() => step(queue),
            Some(_) => Ok(Step::Blocked),
        }
    }

    /// An asynchronous copy from pageable memory would block, so host data goes through pinned
    /// memory. `step` gets its offset there.
    fn staged(
        &mut self,
        size: usize,
        step: impl FnOnce(&mut DeviceQueue, usize) -> Result<Step>,
    ) -> Result<Step> {
        self.on_equipped_queue(Equipment::Staging, |queue| {
            queue.stage(size)?.map_or(Ok(Step::Blocked), |offset| step(queue, offset))
        })
    }

    fn on_equipped_queue(
        &mut self,
        equipment: Equipment,
        step: impl FnOnce(&mut DeviceQueue) -> Result<Step>,
    ) -> Result<Step> {
        if self.queue.as_ref().is_some_and(|queue| queue.has(equipment)) {
            return self.on_queue(step);
        }
        self.when_idle(|_| Ok(Step::NeedsQueue(equipment)))
    }

    fn put(&mut self, Put { writes, transfers, signal }: &mut Put) -> Result<Step> {
        if let Some(Update { once: Some(Once::Unclaimed(ticket)), .. }) = signal {
            return self.when_idle(|_| Ok(Step::Detour(detour::claim(ticket.clone()))));
        }
        if self.cursor.write < writes.len() {
            return self.write_piece(writes);
        }
        if self.cursor.transfer < transfers.len() {
            return self.copy(transfers);
        }
        Ok(match signal.take_if(|_| self.is_idle()) {
            Some(update) => Step::Detour(detour::signal(update, self.tenant)),
            None if signal.is_some() => Step::Blocked,
            None => self.all_issued(),
        })
    }

    fn write_piece(&mut self, writes: &mut [(Place, Bytes)]) -> Result<Step> {
        let rest = &mut writes[self.cursor.write..];
        let (dst, data) = &mut rest[0];
        if self.reaches_from_host(dst) {
            return Ok(match self.write(dst, data)? {
                Step::Issued | Step::Finished(_) => {
                    self.cursor.write += 1;
                    Step::Advanced
                }
                unfinished => unfinished,
            });
        }
        // Those for one other chip go there together.
        let chip = dst.chip().id;
        let together =
            rest.iter().take_while(|(dst, _)| dst.chip().id == chip && !dst.is_remote()).count();
        self.when_idle(|this| {
            let pieces = rest[..together.max(1)].to_vec();
            this.cursor.write += pieces.len();
            Ok(Step::Detour(detour::write_elsewhere(pieces, this.tenant)))
        })
    }

    fn write(&mut self, dst: &Place, data: &mut Bytes) -> Result<Step> {
        if data.is_empty() {
            return Ok(self.all_issued());
        }
        if !self.reaches_from_host(dst) {
            return self.when_idle(|this| {
                Ok(Step::Detour(detour::write(dst.clone(), data.clone(), this.tenant)))
            });
        }
        if data.len() <= SYNCHRONOUS_BYTES && self.is_idle() {
            return dst.write_now(data).map(|()| Step::Finished(Output::Nothing));
        }
        let range = dst.range(0, data.len() as u64)?;
        self.staged(data.len(), |queue, offset| {
            unsafe { queue.stream.staging() }?.write(offset, &std::mem::take(data))?;
            queue.stream.upload(range, offset)?;
            Ok(Step::Issued)
        })
    }

    fn read(&mut self, src: &Place, size: usize) -> Result<Step> {
        if size == 0 {
            return self.when_idle(|_| Ok(Step::Finished(Output::Data(Bytes::new()))));
        }
        if !self.reaches_from_host(src) {
            return self
                .when_idle(|this| Ok(Step::Detour(detour::read(src.clone(), size, this.tenant))));
        }
        if size <= SYNCHRONOUS_BYTES && self.is_idle() {
            let mut data = vec![0; size];
            src.read_now(&mut data)?;
            return Ok(Step::Finished(Output::Data(data.into())));
        }
        let range = src.range(0, size as u64)?;
        self.staged(size, |queue, offset| {
            queue.stream.download(offset, range)?;
            queue.read_back(offset..offset + size, Readback::Output);
            Ok(Step::Issued)
        })
    }

    fn fill(&mut self, dst: &Place, size: u64, value: u8) -> Result<Step> {
        let done = self.cursor.bytes;
        if done == size {
            return Ok(self.all_issued());
        }
        if size <= QUEUED_FILL_BYTES && self.reaches_from_host(dst) {
            return self
                .on_queue(|queue| queue.fill(dst.range(0, size)?, value).map(|()| Step::Issued));
        }
        self.when_idle(|this| {
            dst.buffer.check_usable()?;
            let piece = (size - done).min(if dst.is_remote() { COPY_PIECE } else { FILL_PIECE });
            this.cursor.bytes += piece;
            Ok(Step::Detour(detour::fill_piece(dst.advanced(done), piece, value, this.tenant)))
        })
    }

    fn copy(&mut self, transfers: &[Transfer]) -> Result<Step> {
        let transfer @ Transfer { dst, src, size } = &transfers[self.cursor.transfer];
        let (done, left) = (self.cursor.bytes, size - self.cursor.bytes);
        if left == 0 {
            self.cursor.advance(0, transfer);
            return Ok(Step::Advanced);
        }
        if self.is_foreign(transfer) {
            return self.when_idle(|this| Ok(this.copy_elsewhere(transfers)));
        }
        let involves_remote = dst.is_remote() || src.is_remote();
        let direct = if dst.chip().id == src.chip().id {
            let misalignment =
                |place: &Place| (place.buffer.address() + place.offset + done) % ON_CHIP_ALIGNMENT;
            match (misalignment(dst), misalignment(src)) {
                _ if involves_remote => true,
                (0, 0) => true,
                // Only the bytes up to the next boundary need the detour through the host.
                (dst, src) if dst == src => {
                    return self.copy_staged(transfer, left.min(ON_CHIP_ALIGNMENT - dst));
                }
                _ => return self.copy_staged(transfer, left),
            }
        } else {
            match self.chip.surroundings.links.is_direct(dst.chip(), src.chip()) {
                _ if involves_remote => false,
                Some(direct) => direct,
                None => {
                    return self
                        .when_idle(|_| Ok(Step::Detour(detour::link(dst.chip(), src.chip()))));
                }
            }
        };
        if !direct {
            return self.when_idle(|this| {
                let piece = staged_piece(left);
                this.cursor.advance(piece as u64, transfer);
                Ok(Step::Detour(detour::copy_through_host(
                    dst.advanced(done),
                    src.advanced(done),
                    piece,
                    this.tenant,
                )))
            });
        }
        let piece = left.min(COPY_PIECE);
        let step = self.on_queue(|queue| {
            queue.copy(dst.range(done, piece)?, src.range(done, piece)?).map(|()| Step::Advanced)
        })?;
        Ok(self.advance_after(step, piece, transfer))
    }

    fn copy_staged(&mut self, transfer: &Transfer, most: u64) -> Result<Step> {
        let (done, piece) = (self.cursor.bytes, staged_piece(most));
        let (dst, src) =
            (transfer.dst.range(done, piece as u64)?, transfer.src.range(done, piece as u64)?);
        let step = self.staged(piece, |queue, offset| {
            queue.stream.download(offset, src)?;
            queue.stream.upload(dst, offset)?;
            Ok(Step::Advanced)
        })?;
        Ok(self.advance_after(step, piece as u64, transfer))
    }

    fn advance_after(&mut self, step: Step, piece: u64, transfer: &Transfer) -> Step {
        if matches!(step, Step::Advanced) {
            self.cursor.advance(piece, transfer);
        }
        step
    }

    fn is_foreign(&self, Transfer { dst, src, .. }: &Transfer) -> bool {
        dst.chip().id != self.chip.id && src.chip().id != self.chip.id
    }

    /// Hands over one piece's worth of the transfers that have the same other chip as their source.
    fn copy_elsewhere(&mut self, transfers: &[Transfer]) -> Step {
        let source_chip = transfers[self.cursor.transfer].src.chip().id;
        let (mut pieces, mut room) = (Vec::new(), COPY_PIECE);
        while let Some(next) = transfers.get(self.cursor.transfer)
            && room > 0
            && next.src.chip().id == source_chip
            && self.is_foreign(next)
        {
            let done = self.cursor.bytes;
            let size = (next.size - done).min(room);
            pieces.push(Transfer {
                dst: next.dst.advanced(done),
                src: next.src.advanced(done),
                size,
            });
            room -= size;
            self.cursor.advance(size, next);
        }
        Step::Detour(detour::copy_elsewhere(pieces, self.tenant))
    }
}

fn staged_piece(left: u64) -> usize {
    usize::try_from(left).unwrap_or(usize::MAX).min(STAGED_PIECE)
}

impl Cursor {
    fn advance(&mut self, bytes: u64, within: &Transfer) {
        self.bytes += bytes;
        if self.bytes == within.size {
            (self.transfer, self.bytes) = (self.transfer + 1, 0);
        }
    }
}
