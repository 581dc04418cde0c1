//! Copies between the host and a chip. An asynchronous copy from pageable memory would block, so
//! the data goes through the stream's pinned staging memory, unless it is in a registered buffer.

use bytes::Bytes;

use super::{COPY_PIECE, Issuer, STAGED_PIECE, Step, piece};
use crate::device::command::{BlockCopy, HostCopy, Output, Place};
use crate::device::exec::host_step::{self, HostStep};
use crate::device::exec::queue::{Needs, Readback};
use crate::device::memory::Pin;
use crate::error::Result;

/// Up to this size, a synchronous copy on an idle stream is faster than a queued one.
const SYNCHRONOUS_BYTES: usize = 16 << 10;

/// A batch may become one task for each block, so it must be small beside a stream's queue.
const BATCH_BLOCKS: usize = 64;
const BATCH_BYTES: usize = 2 << 20;

impl Issuer<'_> {
    pub(super) fn write(&mut self, dst: &Place, data: &Bytes) -> Result<Step> {
        if data.is_empty() {
            return Ok(self.all_issued());
        }
        if !self.reaches_from_host(dst) {
            let write = host_step::write(dst.clone(), data.clone(), self.group.clone());
            return self.host_step(|_| HostStep::finishing(write));
        }
        let Some(pin) = self.pin(&dst.buffer) else { return self.map(&dst.buffer) };
        if data.len() <= SYNCHRONOUS_BYTES && self.is_idle() {
            return dst.write_now(&pin, data).map(|()| Step::Finished(Output::Nothing));
        }
        let range = dst.range(&pin, 0, data.len() as u64)?;
        self.on_queue(Needs::Staging, Step::Issued, |queue, _| {
            queue.upload(range, data.len(), |staging, offset| staging.write(offset, data))
        })
    }

    pub(super) fn read(&mut self, src: &Place, size: usize) -> Result<Step> {
        if size == 0 {
            return Ok(if self.is_idle() {
                Step::Finished(Output::Data(Bytes::new()))
            } else {
                Step::Blocked
            });
        }
        if !self.reaches_from_host(src) {
            let read = host_step::read(src.clone(), size, self.group.clone());
            return self.host_step(|_| HostStep::finishing(read));
        }
        let Some(pin) = self.pin(&src.buffer) else { return self.map(&src.buffer) };
        if size <= SYNCHRONOUS_BYTES && self.is_idle() {
            let mut data = vec![0; size];
            return src
                .read_now(&pin, &mut data)
                .map(|()| Step::Finished(Output::Data(data.into())));
        }
        let range = src.range(&pin, 0, size as u64)?;
        self.on_queue(Needs::Staging, Step::Issued, |queue, _| {
            queue.download(range, size, Readback::Output)
        })
    }

    /// Issues the next batch of blocks. Where no batch is possible, each block is a copy of its own.
    pub(super) fn copy_blocks(&mut self, copy: &BlockCopy) -> Result<Step> {
        let BlockCopy { device, host, block_bytes, blocks, to_host } = copy;
        let rest @ [(device_offset, start), ..] = &blocks[self.cursor.parts..] else {
            return Ok(self.all_issued());
        };
        let is_direct = self.reaches_from_host(device) && host.is_registered_with(self.chip);
        if is_direct && *block_bytes <= BATCH_BYTES {
            let batch = &rest[..rest.len().min(BATCH_BLOCKS).min(BATCH_BYTES / block_bytes)];
            let Some(pin) = self.pin(&device.buffer) else { return self.map(&device.buffer) };
            return self.on_queue(Needs::Nothing, Step::Advanced, |queue, cursor| {
                // A stream that cannot stop at a fault holds one task at a time.
                let batch = if queue.cann.pipelined { batch } else { &batch[..1] };
                cursor.parts += batch.len();
                queue.copy_blocks(copy, batch, &pin).map(|()| true)
            });
        }
        let (device, range) = (device.advanced(*device_offset), *start..start + block_bytes);
        let step =
            self.copy_host(&HostCopy { device, host: host.clone(), range, to_host: *to_host })?;
        if self.cursor.bytes == *block_bytes as u64 {
            (self.cursor.parts, self.cursor.bytes) = (self.cursor.parts + 1, 0);
        }
        Ok(step)
    }

    /// Issues the next piece of a copy to or from a shared host buffer.
    pub(super) fn copy_host(&mut self, whole: &HostCopy) -> Result<Step> {
        let (done, is_reachable) = (self.cursor.bytes, self.reaches_from_host(&whole.device));
        let is_staged =
            whole.device.is_remote() || (is_reachable && !whole.host.is_registered_with(self.chip));
        let size = piece(
            whole.range.len() as u64 - done,
            if is_staged { STAGED_PIECE } else { COPY_PIECE },
        );
        let start = whole.range.start + piece(done, usize::MAX);
        let (device, host) = (whole.device.advanced(done), whole.host.clone());
        let copy = HostCopy { device, host, range: start..start + size, to_host: whole.to_host };
        if size == 0 {
            return Ok(self.all_issued());
        }
        let pin = if is_reachable { self.pin(&copy.device.buffer) } else { Some(Pin::default()) };
        let Some(pin) = pin else { return self.map(&copy.device.buffer) };
        let step = match (is_reachable, is_staged) {
            (false, _) => self.host_step(|this| host_step::copy_host(copy, this.group)),
            (true, false) => self.on_queue(Needs::Nothing, Step::Advanced, |queue, _| {
                queue.copy_host(&copy, &pin).map(|()| true)
            }),
            (true, true) => self.on_queue(Needs::Staging, Step::Advanced, |queue, _| {
                let (range, host) = (copy.device.range(&pin, 0, size as u64)?, &copy.host);
                match copy.to_host {
                    true => queue.download(range, size, Readback::Into(host.clone(), start)),
                    // An earlier command's bytes may not have reached the host buffer yet.
                    false if queue.has_pending_readback() => Ok(false),
                    false => queue.upload(range, size, |staging, at| {
                        host.stage(start..start + size, staging, at)
                    }),
                }
            }),
        }?;
        if matches!(step, Step::Advanced | Step::Host(_)) {
            self.cursor.bytes += size as u64;
        }
        Ok(step)
    }
}
