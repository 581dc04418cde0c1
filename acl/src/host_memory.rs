//! Host memory that the device or another process may write at any time. It is only ever copied in
//! and out, never borrowed.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::functions::Raw;
use crate::memory::OUT_OF_BOUNDS;
use crate::{Context, Result};

const MAPPED: u32 = 0;

/// Initialised bytes, which their owner keeps mapped.
pub(crate) struct HostBytes {
    start: Raw,
    size: usize,
}

impl HostBytes {
    /// The address of `size` bytes from `offset` on.
    pub fn at(&self, offset: usize, size: usize) -> Result<*mut u8> {
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            return Err(OUT_OF_BOUNDS);
        }
        Ok(self.start.0.cast::<u8>().wrapping_add(offset))
    }

    fn start_of(&self, range: &Range<usize>) -> Result<*mut u8> {
        self.at(range.start, range.end.checked_sub(range.start).ok_or(OUT_OF_BOUNDS)?)
    }

    fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (src, mut data) = (self.start_of(&range)?, Vec::with_capacity(range.len()));
        // SAFETY: the range was checked and is initialised, and `data` has room for it.
        unsafe {
            src.copy_to_nonoverlapping(data.as_mut_ptr(), range.len());
            data.set_len(range.len());
        }
        Ok(data)
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let dst = self.at(offset, data.len())?;
        // SAFETY: the range was checked, and no reference into it exists.
        unsafe { dst.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }

    fn copy_from(&self, offset: usize, other: &Self, range: Range<usize>) -> Result<()> {
        let (dst, src) = (self.at(offset, range.len())?, other.start_of(&range)?);
        // SAFETY: both ranges were checked, lie in different blocks, and no reference into either exists.
        unsafe { dst.copy_from_nonoverlapping(src, range.len()) };
        Ok(())
    }
}

/// Page-locked memory, the only kind that a stream copies without blocking.
pub struct PinnedMemory {
    context: Arc<Context>,
    pub(crate) bytes: HostBytes,
}

impl PinnedMemory {
    pub(crate) fn allocate(context: &Arc<Context>, size: usize) -> Result<Self> {
        let acl = context.enter()?;
        let mut address = ptr::null_mut();
        // SAFETY: the output is a live local.
        unsafe { call!(acl, aclrtMallocHost(&mut address, size)) }?;
        // SAFETY: the block has `size` bytes, and nothing else knows it yet.
        unsafe { address.cast::<u8>().write_bytes(0, size) };
        Ok(Self { context: context.clone(), bytes: HostBytes { start: Raw(address), size } })
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.bytes.read(range)
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.bytes.write(offset, data)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: its stream owns it, and drops it only when no copy can still be running.
        self.context.release(|acl| unsafe { call!(acl, aclrtFreeHost(self.bytes.start.0)) });
    }
}

/// A mapping that another process has too.
pub struct SharedMemory {
    pub(crate) bytes: HostBytes,
    /// Absent only during the drop.
    mapping: Option<MmapRaw>,
    registered_in: Option<Arc<Context>>,
}

impl SharedMemory {
    pub fn new(mapping: MmapRaw) -> Self {
        let bytes = HostBytes { start: Raw(mapping.as_mut_ptr().cast()), size: mapping.len() };
        Self { bytes, mapping: Some(mapping), registered_in: None }
    }

    /// Pins it, so that the context's device can copy it with no staging. Slow. On Linux 5.10 and
    /// older, CANN's manual forbids this.
    pub fn register(&mut self, context: &Arc<Context>) -> Result<()> {
        let (acl, mut device_address) = (context.enter()?, ptr::null_mut());
        let (start, size) = (self.bytes.start.0, self.size() as u64);
        // SAFETY: the range is mapped until it has been unregistered, and the output is a live local.
        unsafe { call!(acl, aclrtHostRegister(start, size, MAPPED, &mut device_address)) }?;
        self.registered_in = Some(context.clone());
        Ok(())
    }

    pub fn is_registered(&self) -> bool {
        self.registered_in.is_some()
    }

    pub fn size(&self) -> usize {
        self.bytes.size
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.bytes.read(range)
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.bytes.write(offset, data)
    }

    /// Copies `range` to `offset` in the staging memory.
    pub fn stage(
        &self,
        range: Range<usize>,
        staging: &mut PinnedMemory,
        offset: usize,
    ) -> Result<()> {
        staging.bytes.copy_from(offset, &self.bytes, range)
    }

    /// Copies `range` of the staging memory to `offset`.
    pub fn unstage(
        &self,
        offset: usize,
        staging: &PinnedMemory,
        range: Range<usize>,
    ) -> Result<()> {
        self.bytes.copy_from(offset, &staging.bytes, range)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        let (Some(context), mapping) = (&self.registered_in, self.mapping.take()) else { return };
        context.release(|acl| {
            // SAFETY: this is the address that was registered.
            let outcome = unsafe { call!(acl, aclrtHostUnregister(self.bytes.start.0)) };
            // CANN would take whatever is mapped there next for pinned memory.
            outcome.inspect_err(|_| std::mem::forget(mapping))
        });
    }
}
