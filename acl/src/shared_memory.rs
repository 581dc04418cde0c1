//! Host memory that another process maps too.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::memory::OUT_OF_BOUNDS;
use crate::{Context, PinnedMemory, Result};

const MAPPED: u32 = 0;

/// The other process and the device may write it at any time, so it is only ever copied.
pub struct SharedMemory {
    /// Absent only during the drop.
    mapping: Option<MmapRaw>,
    registered_in: Option<Arc<Context>>,
}

impl SharedMemory {
    pub fn new(mapping: MmapRaw) -> Self {
        Self { mapping: Some(mapping), registered_in: None }
    }

    /// Pins it, so that the context's device can copy it with no staging. Slow. On Linux 5.10 and
    /// older, CANN's manual forbids this.
    pub fn register(&mut self, context: &Arc<Context>) -> Result<()> {
        let (acl, size) = (context.enter()?, self.size());
        let (start, mut device_address) = (self.start_of(&(0..size))?.cast(), ptr::null_mut());
        // SAFETY: the range is mapped until it has been unregistered, and the output is a live local.
        unsafe { call!(acl, aclrtHostRegister(start, size as u64, MAPPED, &mut device_address)) }?;
        self.registered_in = Some(context.clone());
        Ok(())
    }

    pub fn is_registered(&self) -> bool {
        self.registered_in.is_some()
    }

    pub fn size(&self) -> usize {
        self.mapping.as_ref().map_or(0, MmapRaw::len)
    }

    pub(crate) fn start_of(&self, range: &Range<usize>) -> Result<*mut u8> {
        match &self.mapping {
            Some(mapping) if range.start <= range.end && range.end <= mapping.len() => {
                Ok(mapping.as_mut_ptr().wrapping_add(range.start))
            }
            _ => Err(OUT_OF_BOUNDS),
        }
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (src, mut data) = (self.start_of(&range)?, vec![0; range.len()]);
        // SAFETY: the range was checked, and `data` is as long.
        unsafe { src.copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
        Ok(data)
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let dst = self.start_of(&(offset..offset.saturating_add(data.len())))?;
        // SAFETY: the range was checked, and no reference into the mapping exists.
        unsafe { dst.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }

    /// Copies `range` to `offset` in the staging memory.
    pub fn stage(
        &self,
        range: Range<usize>,
        staging: &mut PinnedMemory,
        offset: usize,
    ) -> Result<()> {
        let dst = staging.start_of(&(offset..offset.saturating_add(range.len())))?;
        // SAFETY: both ranges were checked, and no reference into either exists.
        unsafe { dst.copy_from_nonoverlapping(self.start_of(&range)?, range.len()) };
        Ok(())
    }

    /// Copies `range` of the staging memory to `offset`.
    pub fn unstage(
        &self,
        offset: usize,
        staging: &PinnedMemory,
        range: Range<usize>,
    ) -> Result<()> {
        let dst = self.start_of(&(offset..offset.saturating_add(range.len())))?;
        // SAFETY: as in `stage`.
        unsafe { dst.copy_from_nonoverlapping(staging.start_of(&range)?, range.len()) };
        Ok(())
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        let (Some(context), Some(mapping)) = (&self.registered_in, self.mapping.take()) else {
            return;
        };
        context.release(|acl| {
            // SAFETY: this is the address that was registered.
            let outcome = unsafe { call!(acl, aclrtHostUnregister(mapping.as_mut_ptr().cast())) };
            // CANN would take whatever is mapped there next for pinned memory.
            outcome.inspect_err(|_| std::mem::forget(mapping))
        });
    }
}
