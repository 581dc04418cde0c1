//! Shared host buffers' handles, and how much of the host's memory they may take.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use npud_proto::v1 as pb;
use npud_ring::segment;
use parking_lot::Mutex;

use super::Call;
use super::handles::Object;
use super::memory::check_not_empty;
use super::ring::no_shared_memory;
use crate::device::HostBuffer;
use crate::error::{Error, Result};
use crate::limits;
use crate::quota::{Payer, Resource};

/// What all host buffers take together.
#[derive(Default)]
pub struct HostUsage {
    buffers: usize,
    bytes: usize,
}

struct Reservation(Arc<Mutex<HostUsage>>, usize);

impl Reservation {
    fn take(shared: &Arc<Mutex<HostUsage>>, size: u64) -> Result<Self> {
        let limit = limits::host_buffer_bytes();
        let (size, mut usage) = (limit.check(size)?, shared.lock());
        limits::HOST_BUFFERS.check(usage.buffers + 1)?;
        *usage = HostUsage { buffers: usage.buffers + 1, bytes: limit.check(usage.bytes + size)? };
        Ok(Self(shared.clone(), size))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut usage = self.0.lock();
        *usage = HostUsage { buffers: usage.buffers - 1, bytes: usage.bytes - self.1 };
    }
}

fn as_host_buffer(object: &Object) -> Option<Arc<HostBuffer>> {
    match object {
        Object::HostBuffer(buffer) => Some(buffer.clone()),
        _ => None,
    }
}

impl Call {
    /// Gives its handle, and the file that its client maps.
    pub async fn allocate_host(&self, request: pb::AllocateRequest) -> Result<(u64, OwnedFd)> {
        self.check_shared_memory()?;
        let chip = self.chip(request.device)?;
        check_not_empty(request.size_bytes)?;
        // It takes whole pages.
        let pages = request.size_bytes.checked_next_multiple_of(rustix::param::page_size() as u64);
        let charge = self.peer.charge(Resource::PinnedMemory, pages.unwrap_or(u64::MAX))?;
        let reservation = Reservation::take(&self.broker.host_usage, request.size_bytes)?;
        let size = reservation.1;
        let commit = tokio::task::spawn_blocking(move || {
            let file = segment::create("npud-host-buffer", size)?;
            Ok((segment::map_committed(&file)?, file))
        });
        let (mapping, file) =
            commit.await.map_err(|_| Error::stopping())?.map_err(no_shared_memory)?;
        let buffer =
            HostBuffer::new(chip.open().await?, mapping, Box::new((reservation, charge))).await?;
        Ok((self.add(Object::HostBuffer(buffer))?, file))
    }

    pub(super) fn host_buffer(&self, handle: u64) -> Result<Arc<HostBuffer>> {
        self.owned("host_buffer", handle, as_host_buffer)
    }
}
