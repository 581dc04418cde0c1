//! A position in a buffer.

use std::sync::Arc;

use npud_acl::DeviceRange;

use crate::device::chip::OpenChip;
use crate::device::memory::{Buffer, BufferKind};
use crate::error::Result;

#[derive(Clone)]
pub struct Place {
    pub buffer: Arc<Buffer>,
    pub offset: u64,
}

impl Place {
    pub fn chip(&self) -> &Arc<OpenChip> {
        self.buffer.chip()
    }

    pub fn address(&self) -> u64 {
        self.buffer.address() + self.offset
    }

    pub fn advanced(&self, bytes: u64) -> Self {
        Self { buffer: self.buffer.clone(), offset: self.offset + bytes }
    }

    pub fn is_remote(&self) -> bool {
        self.buffer.kind == BufferKind::Remote
    }

    pub(in crate::device) fn range(&self, skipped: u64, size: u64) -> Result<DeviceRange<'_>> {
        self.buffer.check_usable()?;
        Ok(self.buffer.memory().range(self.offset + skipped, size)?)
    }

    /// Makes a synchronous copy. Use it only for a few bytes that no queued task is about to write.
    pub(in crate::device) fn read_now(&self, data: &mut [u8]) -> Result<()> {
        self.buffer.check_usable()?;
        self.buffer.memory().read(self.offset, data).map_err(|it| self.buffer.access_failure(it))
    }

    pub(in crate::device) fn read_word(&self) -> Result<i32> {
        let mut bytes = [0; 4];
        self.read_now(&mut bytes).map(|()| i32::from_le_bytes(bytes))
    }

    pub(in crate::device) fn write_now(&self, data: &[u8]) -> Result<()> {
        self.buffer.check_usable()?;
        self.buffer.memory().write(self.offset, data).map_err(|it| self.buffer.access_failure(it))
    }
}
