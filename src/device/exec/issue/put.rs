//! The steps of a put: its writes, then its transfers, and then its signal.

use bytes::Bytes;

use super::{COPY_PIECE, Issuer, STAGED_PIECE, Step, piece};
use crate::device::command::{Place, Put, Transfer};
use crate::device::exec::host_step::{self, HostStep};
use crate::device::exec::job::Cursor;
use crate::device::exec::queue::Needs;
use crate::error::Result;

/// A queued copy within one chip needs this alignment of both addresses.
const ON_CHIP_ALIGNMENT: u64 = 64;

impl Issuer<'_> {
    pub(super) fn put(&mut self, Put { writes, transfers, signal, dedup }: &Put) -> Result<Step> {
        if let (Some(slot), None) = (dedup, &self.cursor.dedup) {
            return self.host_step(|_| host_step::lock_dedup_slot(slot.clone()));
        }
        match (self.cursor.parts.checked_sub(writes.len()), signal) {
            (None, _) => self.next_write(&writes[self.cursor.parts..]),
            (Some(done), _) if done < transfers.len() => self.next_transfer(&transfers[done..]),
            (_, Some(update)) => {
                let Some(pin) = update.word.buffer.pin() else {
                    return self.map(&update.word.buffer);
                };
                self.host_step(|this| {
                    host_step::signal(update, pin, this.cursor.dedup.take(), this.group)
                })
            }
            (_, None) => Ok(self.all_issued()),
        }
    }

    fn next_write(&mut self, rest: &[(Place, Bytes)]) -> Result<Step> {
        let (dst, data) = &rest[0];
        if self.reaches_from_host(dst) {
            return Ok(match self.write(dst, data)? {
                Step::Issued | Step::Finished(_) => {
                    self.cursor.parts += 1;
                    Step::Advanced
                }
                unfinished => unfinished,
            });
        }
        // The writes for one other chip are sent there together.
        let is_beside =
            |(other, _): &&(Place, _)| other.chip().id == dst.chip().id && !other.is_remote();
        self.host_step(|this| {
            let together = rest.iter().take_while(is_beside).count().max(1);
            this.cursor.parts += together;
            host_step::write_elsewhere(&rest[..together], this.group)
        })
    }

    fn next_transfer(&mut self, rest: &[Transfer]) -> Result<Step> {
        let transfer @ Transfer { dst, src, size } = &rest[0];
        let (done, left) = (self.cursor.bytes, size - self.cursor.bytes);
        if left == 0 {
            self.cursor.advance(0, transfer);
            return Ok(Step::Advanced);
        }
        if self.is_foreign(transfer) {
            return self.host_step(|this| this.copy_elsewhere(rest));
        }
        let involves_remote = dst.is_remote() || src.is_remote();
        let is_direct = if dst.chip().id == src.chip().id {
            match [dst, src].map(|place| (place.position() + done) % ON_CHIP_ALIGNMENT) {
                _ if involves_remote => true,
                [0, 0] => true,
                // Only the bytes up to the next boundary must go through the host.
                [dst, src] if dst == src => {
                    return self.copy_staged(transfer, left.min(ON_CHIP_ALIGNMENT - dst));
                }
                _ => return self.copy_staged(transfer, left),
            }
        } else {
            // No source shows that a chip can reach what the daemon has imported on another chip.
            let owned =
                dst.buffer.own_chip().zip(src.buffer.own_chip()).filter(|_| !involves_remote);
            match (owned, self.chip.shared.links.is_direct(dst.chip().id, src.chip().id)) {
                (None, _) => false,
                (_, Some(is_direct)) => is_direct,
                (Some((one, other)), None) => {
                    return self.host_step(|this| {
                        host_step::enable_peer_access(one, other.clone(), this.group)
                    });
                }
            }
        };
        if !is_direct {
            return self.host_step(|this| {
                let (size, group) = (piece(left, STAGED_PIECE), this.group.clone());
                this.cursor.advance(size as u64, transfer);
                host_step::copy_through_host(dst.advanced(done), src.advanced(done), size, group)
            });
        }
        let Some(dst_pin) = self.pin(&dst.buffer) else { return self.map(&dst.buffer) };
        let Some(src_pin) = self.pin(&src.buffer) else { return self.map(&src.buffer) };
        self.on_queue(Needs::Nothing, Step::Advanced, |queue, cursor| {
            let size = left.min(COPY_PIECE as u64);
            let (dst, src) = (dst.range(&dst_pin, done, size)?, src.range(&src_pin, done, size)?);
            cursor.advance(size, transfer);
            queue.push_copy(piece(size, COPY_PIECE), |stream| stream.copy(dst, src)).map(|()| true)
        })
    }

    fn copy_staged(
        &mut self,
        transfer @ Transfer { dst, src, .. }: &Transfer,
        most: u64,
    ) -> Result<Step> {
        let (done, size) = (self.cursor.bytes, piece(most, STAGED_PIECE));
        let Some(dst_pin) = self.pin(&dst.buffer) else { return self.map(&dst.buffer) };
        let Some(src_pin) = self.pin(&src.buffer) else { return self.map(&src.buffer) };
        let dst = dst.range(&dst_pin, done, size as u64)?;
        let src = src.range(&src_pin, done, size as u64)?;
        self.on_queue(Needs::Staging, Step::Advanced, |queue, cursor| {
            let Some(offset) = queue.stage(size)? else { return Ok(false) };
            queue.cann.stream.download(offset, src)?;
            queue.cann.stream.upload(dst, offset)?;
            cursor.advance(size as u64, transfer);
            Ok(true)
        })
    }

    /// Whether neither end of the transfer is on this lane's chip.
    fn is_foreign(&self, Transfer { dst, src, .. }: &Transfer) -> bool {
        dst.chip().id != self.chip.id && src.chip().id != self.chip.id
    }

    /// Sends the next foreign transfers to their source's chip, up to the size of one piece.
    fn copy_elsewhere(&mut self, rest: &[Transfer]) -> HostStep {
        let (mut pieces, mut room) = (Vec::new(), COPY_PIECE as u64);
        for next @ Transfer { dst, src, size } in rest {
            if room == 0 || src.chip().id != rest[0].src.chip().id || !self.is_foreign(next) {
                break;
            }
            let done = self.cursor.bytes;
            let size = (size - done).min(room);
            pieces.push(Transfer { dst: dst.advanced(done), src: src.advanced(done), size });
            room -= size;
            self.cursor.advance(size, next);
        }
        HostStep::continuing(host_step::copy(pieces, self.group))
    }
}

impl Cursor {
    fn advance(&mut self, bytes: u64, within: &Transfer) {
        self.bytes += bytes;
        if self.bytes == within.size {
            (self.parts, self.bytes) = (self.parts + 1, 0);
        }
    }
}
