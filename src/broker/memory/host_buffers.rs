//! Shared host buffers in the handle table, and how much of the host's memory they may take.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::broker::lease::{Ending, Holding, Object};
use crate::device::HostBuffer;
use crate::error::Result;
use crate::limits;

/// The number of all host buffers, and their total size.
#[derive(Default)]
pub struct HostUsage(Mutex<(usize, usize)>);

pub struct Reservation {
    usage: Arc<HostUsage>,
    pub size: usize,
}

impl HostUsage {
    pub fn reserve(self: &Arc<Self>, size: u64) -> Result<Reservation> {
        let limit = limits::host_buffer_bytes();
        let (size, mut usage) = (limit.check(size)?, self.0.lock());
        *usage = (limits::HOST_BUFFERS.check(usage.0 + 1)?, limit.check(usage.1 + size)?);
        Ok(Reservation { usage: self.clone(), size })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut usage = self.usage.0.lock();
        *usage = (usage.0 - 1, usage.1 - self.size);
    }
}

impl Object for HostBuffer {
    fn kind() -> &'static str {
        "host_buffer"
    }

    fn is_on(&self, device: u32) -> bool {
        self.chip().id == device
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Chip(self.chip().id)
    }

    fn end(&self, _: Ending<'_>) {}
}
