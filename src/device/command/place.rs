//! A position in a buffer.

use std::sync::Arc;

use npud_acl::DeviceRange;

use crate::device::chip::Chip;
use crate::device::memory::{Buffer, BufferKind, Pin};
use crate::error::Result;

#[derive(Clone)]
pub struct Place {
    pub buffer: Arc<Buffer>,
    pub offset: u64,
}

impl Place {
    pub fn chip(&self) -> &Arc<Chip> {
        self.buffer.chip()
    }

    /// See [`Buffer::position`]. It has the same alignment as the device address.
    pub fn position(&self) -> u64 {
        self.buffer.position() + self.offset
    }

    pub fn advanced(&self, bytes: u64) -> Self {
        Self { buffer: self.buffer.clone(), offset: self.offset + bytes }
    }

    pub fn is_remote(&self) -> bool {
        self.buffer.kind == BufferKind::Remote
    }

    pub(in crate::device) fn range<'a>(
        &'a self,
        pin: &'a Pin,
        skipped: u64,
        size: u64,
    ) -> Result<DeviceRange<'a>> {
        Ok(self.buffer.memory(pin)?.range(self.offset + skipped, size)?)
    }

    /// Makes a synchronous copy. Use it only for a few bytes that no queued task is about to write.
    pub(in crate::device) fn read_now(&self, pin: &Pin, data: &mut [u8]) -> Result<()> {
        self.buffer
            .memory(pin)?
            .read(self.offset, data)
            .map_err(|it| self.buffer.access_failure(it))
    }

    pub(in crate::device) fn read_word(&self, pin: &Pin) -> Result<i32> {
        let mut bytes = [0; 4];
        self.read_now(pin, &mut bytes).map(|()| i32::from_le_bytes(bytes))
    }

    pub(in crate::device) fn write_now(&self, pin: &Pin, data: &[u8]) -> Result<()> {
        self.buffer
            .memory(pin)?
            .write(self.offset, data)
            .map_err(|it| self.buffer.access_failure(it))
    }
}
