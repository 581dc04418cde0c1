//! A copy between device memory and a shared host buffer, a piece at a time.

use super::{Issuer, STAGED_PIECE, Step};
use crate::device::queue::Readback;
use crate::device::{HostCopy, detour};
use crate::error::Result;

const DIRECT_PIECE: usize = 16 << 20;

impl Issuer<'_> {
    /// Takes each piece off the front of `copy` as it is issued.
    pub(super) fn copy_host(&mut self, copy: &mut HostCopy) -> Result<Step> {
        if copy.range.is_empty() {
            return Ok(self.all_issued());
        }
        if !self.reaches_from_host(&copy.device) {
            let most = if copy.device.is_remote() { STAGED_PIECE } else { DIRECT_PIECE };
            return self.when_idle(|this| {
                Ok(Step::Detour(detour::copy_host(copy.split_off_front(most), this.tenant)))
            });
        }
        if copy.host.is_registered_with(self.chip) {
            return self.on_queue(|queue| {
                queue.copy_host(&copy.split_off_front(DIRECT_PIECE)).map(|()| Step::Advanced)
            });
        }
        // An earlier command's bytes may not have reached the host buffer yet.
        if !copy.to_host && self.queue.as_ref().is_some_and(|queue| queue.owes_host_buffer()) {
            return Ok(Step::Blocked);
        }
        self.staged(copy.range.len().min(STAGED_PIECE), |queue, offset| {
            let HostCopy { device, host, range, to_host } = copy.split_off_front(STAGED_PIECE);
            let on_device = device.range(0, range.len() as u64)?;
            if to_host {
                queue.stream.download(offset, on_device)?;
                let staged = offset..offset + range.len();
                queue.read_back(staged, Readback::Into(host, range.start));
            } else {
                host.stage(range, unsafe { queue.stream.staging() }?, offset)?;
                queue.stream.upload(on_device, offset)?;
            }
            Ok(Step::Advanced)
        })
    }
}
