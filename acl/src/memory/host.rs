//! Host memory that the device or another process may write at any time. It is only ever copied in
//! and out, never borrowed.

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex};

use memmap2::MmapRaw;

use crate::functions::Raw;
use crate::memory::device::OUT_OF_BOUNDS;
use crate::{Context, Result};

const MAPPED: u32 = 0;

/// CANN's manual forbids `aclrtHostRegister` on Linux 5.10 and older.
pub static KERNEL_CAN_REGISTER: LazyLock<bool> =
    LazyLock::new(|| is_after_5_10(&rustix::system::uname().release().to_string_lossy()));

fn is_after_5_10(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten()) > (Some(5_u32), Some(10))
}

/// Bytes that their owner keeps mapped. The owner also prevents concurrent access, and reads of
/// uninitialised bytes: see [`Stream::staging`](crate::Stream::staging) and [`SharedMemory`].
pub struct HostBytes {
    start: Raw,
    size: usize,
}

impl HostBytes {
    /// The address of `size` bytes from `offset` on.
    pub(crate) fn at(&self, offset: usize, size: usize) -> Result<*mut u8> {
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            return Err(OUT_OF_BOUNDS);
        }
        Ok(self.start.0.cast::<u8>().wrapping_add(offset))
    }

    fn start_of(&self, range: &Range<usize>) -> Result<*mut u8> {
        self.at(range.start, range.end.checked_sub(range.start).ok_or(OUT_OF_BOUNDS)?)
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (src, mut data) = (self.start_of(&range)?, Vec::with_capacity(range.len()));
        // SAFETY: the range was checked and is initialised, and `data` has room for it.
        unsafe {
            src.copy_to_nonoverlapping(data.as_mut_ptr(), range.len());
            data.set_len(range.len());
        }
        Ok(data)
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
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
    pub fn allocate(context: &Arc<Context>, size: usize) -> Result<Self> {
        let acl = context.enter()?;
        let mut address = ptr::null_mut();
        // SAFETY: the output is a live local.
        unsafe { call!(acl, aclrtMallocHost(&mut address, size)) }?;
        Ok(Self { context: context.clone(), bytes: HostBytes { start: Raw(address), size } })
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: only a stream that owns it copies with it, and gives it up only after the copies.
        self.context.release(|acl| unsafe { call!(acl, aclrtFreeHost(self.bytes.start.0)) });
    }
}

/// A mapping that is shared with another process.
pub struct SharedMemory {
    pub(crate) bytes: HostBytes,
    /// Held for each copy, so that two threads of this process never race on the bytes.
    copying: Mutex<()>,
    /// This is `None` only during the drop.
    mapping: Option<MmapRaw>,
    registered_in: Option<Arc<Context>>,
}

impl SharedMemory {
    /// # Safety
    ///
    /// The mapping must be readable and writable, and nothing may shrink its file.
    pub unsafe fn new(mapping: MmapRaw) -> Self {
        let bytes = HostBytes { start: Raw(mapping.as_mut_ptr().cast()), size: mapping.len() };
        Self { bytes, copying: Mutex::new(()), mapping: Some(mapping), registered_in: None }
    }

    /// Pins the memory, so that the context's device can copy it with no staging. This is slow.
    /// Check [`KERNEL_CAN_REGISTER`] first.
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

    fn exclusively<T>(&self, copy: impl FnOnce(&HostBytes) -> T) -> T {
        let _guard = self.copying.lock();
        copy(&self.bytes)
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.exclusively(|bytes| bytes.read(range))
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.exclusively(|bytes| bytes.write(offset, data))
    }

    /// Copies `range` to `offset` in the staging memory.
    pub fn stage(&self, range: Range<usize>, staging: &HostBytes, offset: usize) -> Result<()> {
        self.exclusively(|bytes| staging.copy_from(offset, bytes, range))
    }

    /// Copies `range` of the staging memory to `offset`.
    pub fn unstage(&self, offset: usize, staging: &HostBytes, range: Range<usize>) -> Result<()> {
        self.exclusively(|bytes| bytes.copy_from(offset, staging, range))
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

#[test]
fn kernel_releases_compare_by_number() {
    for release in ["5.11.0", "5.15.0-91-generic", "6.1", "10.0-rc1"] {
        assert!(is_after_5_10(release), "{release}");
    }
    for release in ["5.10.0-136.oe2203.aarch64", "5.4.0", "4.19.90", ""] {
        assert!(!is_after_5_10(release), "{release}");
    }
}
