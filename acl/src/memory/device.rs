//! Device memory, and the copies that need no stream.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use crate::error::OrIfMissing;
use crate::functions::{Handle, Raw};
use crate::{Context, Error, IpcName, Result, VisibleDeviceId};

pub(crate) const HOST_TO_DEVICE: u32 = 1;
pub(crate) const DEVICE_TO_HOST: u32 = 2;
pub(crate) const DEVICE_TO_DEVICE: u32 = 3;

pub const NORMAL_PAGE: u64 = 4 << 10;
/// CANN uses whole pages of this size for an allocation of more than half a page.
pub const HUGE_PAGE: u64 = 2 << 20;

const HUGE_FIRST: u32 = 0;
const HUGE_ONLY: u32 = 1;
const NORMAL_ONLY: u32 = 2;
/// On a 310P, adding this to a policy gives memory that peer chips can reach.
const P2P: u32 = 3;

pub(crate) const OUT_OF_BOUNDS: Error = Error::Unusable("the range lies outside its memory");

/// How an allocation sits in the device's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    /// The allocation may share a page with others.
    Any,
    /// The allocation has its own pages. Sharing needs this, because an importer maps whole pages.
    Whole,
}

/// Device memory that this process allocated or imported. New memory is not zeroed.
pub struct DeviceMemory {
    pub(crate) context: Arc<Context>,
    pub(crate) address: Raw,
    pub(crate) size: u64,
    pub(crate) origin: Origin,
}

pub(crate) enum Origin {
    Allocated { base: Raw },
    Imported(IpcName),
    Borrowed,
    Derived { _source: Arc<DeviceMemory> },
}

impl DeviceMemory {
    /// Allocates at least `size` bytes.
    pub fn allocate(context: &Arc<Context>, size: u64, pages: Pages) -> Result<Self> {
        if pages == Pages::Any {
            return Self::malloc(context, size, HUGE_FIRST);
        }
        // HUGE_FIRST falls back silently, and then the page size would be unknown.
        if size > HUGE_PAGE / 2 {
            match Self::whole_pages(context, size, HUGE_PAGE, HUGE_ONLY) {
                Err(error) if error.code() == Some(crate::code::RT_MEMORY_ALLOCATION) => {}
                outcome => return outcome,
            }
        }
        Self::whole_pages(context, size, NORMAL_PAGE, NORMAL_ONLY)
    }

    fn whole_pages(context: &Arc<Context>, size: u64, page: u64, policy: u32) -> Result<Self> {
        let size = size.checked_next_multiple_of(page).ok_or(OUT_OF_BOUNDS)?;
        let memory = Self::malloc(context, size, policy)?;
        if memory.address().is_multiple_of(page) {
            return Ok(memory);
        }
        // Only 64-byte alignment is promised: take a page more, and use the aligned part.
        drop(memory);
        let mut memory = Self::malloc(context, size.saturating_add(page), policy)?;
        let skipped = memory.address().next_multiple_of(page) - memory.address();
        memory.address = Raw(memory.range(skipped, size)?.address);
        memory.size = size;
        Ok(memory)
    }

    fn malloc(context: &Arc<Context>, size: u64, mut policy: u32) -> Result<Self> {
        let acl = context.enter()?;
        if acl.soc_name().is_some_and(|soc| soc.starts_with("Ascend310P")) {
            policy += P2P;
        }
        let bytes = usize::try_from(size).map_err(|_| OUT_OF_BOUNDS)?;
        let mut base = ptr::null_mut();
        let output = &raw mut base;
        // SAFETY: the output is a live local.
        unsafe {
            // Kernels may rely on aclrtMalloc's 32 spare bytes; for whole pages, they would cost a page.
            if policy % P2P == HUGE_FIRST {
                call!(acl, aclrtMalloc(output, bytes, policy))
            } else {
                call!(acl, aclrtMallocAlign32(output, bytes, policy))
                    .or_if_missing(|| call!(acl, aclrtMalloc(output, bytes, policy)))
            }
        }?;
        let base = Raw(base);
        Ok(Self {
            context: context.clone(),
            address: base,
            size,
            origin: Origin::Allocated { base },
        })
    }

    /// Wraps memory that other code of this process allocated, and will free.
    ///
    /// # Safety
    ///
    /// The range must be device memory of the context's device, for as long as the result lives.
    pub unsafe fn borrow(context: &Arc<Context>, address: *mut c_void, size: u64) -> Self {
        Self { context: context.clone(), address: Raw(address), size, origin: Origin::Borrowed }
    }

    /// Returns the bytes from `offset` on. They keep all of `whole` allocated or mapped.
    pub fn after(whole: Arc<Self>, offset: u64) -> Result<Arc<Self>> {
        if offset == 0 {
            return Ok(whole);
        }
        let size = whole.size.checked_sub(offset).ok_or(OUT_OF_BOUNDS)?;
        let (context, address) = (whole.context.clone(), Raw(whole.range(offset, size)?.address));
        Ok(Arc::new(Self { context, address, size, origin: Origin::Derived { _source: whole } }))
    }

    /// Returns this memory together with the bytes before it, back to a multiple of `page`.
    ///
    /// # Safety
    ///
    /// The added bytes may belong to other code, so the result may only be exported.
    pub unsafe fn back_to_page(part: Arc<Self>, page: u64) -> Result<Arc<Self>> {
        let added = part.address() % page;
        let size = part.size.checked_add(added).ok_or(OUT_OF_BOUNDS)?;
        let added = usize::try_from(added).map_err(|_| OUT_OF_BOUNDS)?;
        let (context, address) =
            (part.context.clone(), Raw(part.address.0.wrapping_byte_sub(added)));
        Ok(Arc::new(Self { context, address, size, origin: Origin::Derived { _source: part } }))
    }

    /// The device address, which means nothing to another process.
    pub fn address(&self) -> u64 {
        self.address.0 as u64
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn visible_id(&self) -> VisibleDeviceId {
        self.context.device().id
    }

    /// On the simulator, returns a host address of these bytes, which is valid while `self` lives.
    pub fn host_view(&self) -> Result<Option<usize>> {
        let (acl, mut view) = (self.context.enter()?, ptr::null_mut());
        if !acl.is_simulated() {
            return Ok(None);
        }
        let size = usize::try_from(self.size).map_err(|_| OUT_OF_BOUNDS)?;
        // SAFETY: the output is a live local.
        unsafe { call!(acl, npudHostView(self.address.0, size, &mut view)) }?;
        Ok(Some(view.expose_provenance()))
    }

    #[inline]
    pub fn range(&self, offset: u64, size: u64) -> Result<DeviceRange<'_>> {
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            return Err(OUT_OF_BOUNDS);
        }
        let (Ok(offset), Ok(size)) = (usize::try_from(offset), usize::try_from(size)) else {
            return Err(OUT_OF_BOUNDS);
        };
        let address = self.address.0.wrapping_byte_add(offset);
        Ok(DeviceRange { address, size, memory: PhantomData })
    }

    /// Copies to the device at once, ahead of anything queued on any stream.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let dst = self.range(offset, data.len() as u64)?;
        let (acl, src) = (self.context.enter()?, data.as_ptr().cast());
        // SAFETY: both ranges have `dst.size` bytes, and the copy ends with the call.
        unsafe { call!(acl, aclrtMemcpy(dst.address, dst.size, src, dst.size, HOST_TO_DEVICE)) }
    }

    /// Copies from the device at once, ahead of anything queued on any stream.
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        let src = self.range(offset, data.len() as u64)?;
        let (acl, dst) = (self.context.enter()?, data.as_mut_ptr().cast());
        // SAFETY: both ranges have `src.size` bytes, and the copy ends with the call.
        unsafe { call!(acl, aclrtMemcpy(dst, src.size, src.address, src.size, DEVICE_TO_HOST)) }
    }

    /// Sets each byte of a range at once, ahead of anything queued on any stream.
    pub fn fill(&self, offset: u64, size: u64, value: u8) -> Result<()> {
        let (dst, acl) = (self.range(offset, size)?, self.context.enter()?);
        // SAFETY: the range is device memory.
        unsafe { call!(acl, aclrtMemset(dst.address, dst.size, value.into(), dst.size)) }
    }

    /// How many bytes CANN says are mapped from this memory's address on. This needs CANN 9.0.
    pub fn mapped_size(&self) -> Result<u64> {
        let acl = self.context.enter()?;
        let (mut base, mut size) = (ptr::null_mut(), 0);
        // SAFETY: the outputs are live locals.
        unsafe { call!(acl, aclrtMemGetAddressRange(self.address.0, &mut base, &mut size)) }?;
        Ok((base as u64).saturating_add(size as u64).saturating_sub(self.address()))
    }

    /// Whether the first byte can be read, and the last cannot. This finds most overstated sizes
    /// where CANN has no [`mapped_size`](Self::mapped_size), but the last byte may be other memory.
    pub fn has_unmapped_end(&self) -> bool {
        let is_mapped = |offset| self.read(offset, &mut [0]).is_ok();
        is_mapped(0) && !is_mapped(self.size().saturating_sub(1))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        match &self.origin {
            Origin::Allocated { base } => {
                // SAFETY: `base` came from aclrtMalloc, and is freed once.
                self.context.release(|acl| unsafe { call!(acl, aclrtFree(base.0)) })
            }
            Origin::Imported(name) => self.context.release(|acl| name.close(acl, self.address)),
            Origin::Borrowed | Origin::Derived { .. } => {}
        }
    }
}

/// A checked range of a [`DeviceMemory`].
#[derive(Clone, Copy)]
pub struct DeviceRange<'a> {
    pub(crate) address: Handle,
    pub(crate) size: usize,
    memory: PhantomData<&'a DeviceMemory>,
}
