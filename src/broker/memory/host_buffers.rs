//! Shared host buffers in the handle table, and how much of the host's memory they may take.

use std::sync::Arc;

use crate::broker::lease::{Ending, Holding, Object};
use crate::device::HostBuffer;
use crate::error::Result;
use crate::limits::{self, Limit};
use crate::quota::{Account, Charge, Resource};

/// Returns the buffer's size, and its charges against the limits on all host buffers.
pub fn reserve(usage: &Arc<Account>, size: u64) -> Result<(usize, [Charge; 2])> {
    let charge = |resource, amount: u64, limit: Limit| {
        usage
            .charge(resource, amount, limit.most as u64)
            .map_err(|used| limit.passed_by(used + amount))
    };
    let bytes = limits::host_buffer_bytes();
    let checked = bytes.check(size)?;
    Ok((
        checked,
        [
            charge(Resource::Handles, 1, limits::HOST_BUFFERS)?,
            charge(Resource::PinnedMemory, size, bytes)?,
        ],
    ))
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
