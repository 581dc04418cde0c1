//! Device memory that this process can address.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use npud_acl::{DeviceMemory, Export, HUGE_PAGE, NORMAL_PAGE, Pages, code};

use super::runtime::{self, AwaitedDrop, OnCannThread};
use crate::{Client, Device, Error, Reason, Result};

/// Device memory in this process's own CANN: allocated here, borrowed, or mapped.
pub struct LocalMemory {
    pub(super) memory: OnCannThread<Arc<DeviceMemory>>,
    device: u32,
    _drop: AwaitedDrop,
}

impl Device {
    /// Allocates zeroed memory with this process's own CANN. The size is rounded up to whole pages,
    /// so that the memory can be [published](Device::publish).
    pub async fn allocate_local(&self, size: u64) -> Result<LocalMemory> {
        let device = self.clone();
        self.client.0.leftovers.finished().await;
        self.client.0.dropped.finished().await;
        runtime::run(move |runtime| {
            let context = runtime.context(&device.client, device.id())?;
            let memory = DeviceMemory::allocate(&context, size, Pages::Whole)?;
            memory.fill(0, memory.size(), 0)?;
            Ok(LocalMemory::new(&device.client, Arc::new(memory), device.id()))
        })
        .await
    }

    /// Wraps memory that other code of this process allocated. [`publish`](Device::publish) needs
    /// memory that starts on a page, and [`publish_exposing_pages`](Device::publish_exposing_pages)
    /// does not.
    ///
    /// # Safety
    ///
    /// The range must be device memory on this chip, and stay allocated until the result has been
    /// dropped and any publication of it withdrawn.
    pub async unsafe fn borrow_local(&self, address: u64, size: u64) -> Result<LocalMemory> {
        // SAFETY: the caller's promise.
        unsafe { self.borrow(address, size, false) }.await
    }

    /// Like [`borrow_local`](Self::borrow_local), but the range may continue over several adjacent
    /// mappings, as a tensor does in torch_npu's expandable segments.
    ///
    /// # Safety
    ///
    /// As for `borrow_local`.
    pub async unsafe fn borrow_local_mappings(
        &self,
        address: u64,
        size: u64,
    ) -> Result<LocalMemory> {
        // SAFETY: the caller's promise.
        unsafe { self.borrow(address, size, true) }.await
    }

    async unsafe fn borrow(
        &self,
        address: u64,
        size: u64,
        may_continue: bool,
    ) -> Result<LocalMemory> {
        let device = self.clone();
        runtime::run(move |runtime| {
            let context = runtime.context(&device.client, device.id())?;
            // SAFETY: the caller guarantees that the range is device memory that stays allocated.
            let memory = unsafe { DeviceMemory::borrow(&context, address as *mut c_void, size) };
            let memory = Arc::new(memory);
            check_size(&memory, may_continue)?;
            Ok(LocalMemory::new(&device.client, memory, device.id()))
        })
        .await
    }
}

/// Refuses a stated size that passes the end of the memory, as far as this CANN can tell.
fn check_size(memory: &Arc<DeviceMemory>, may_continue: bool) -> Result<()> {
    let (address, size) = (memory.address(), memory.size());
    let Ok(mut mapped) = memory.mapped_size() else {
        if address.checked_add(size).is_none() || memory.has_unmapped_end() {
            let message = format!("{size} bytes at {address:#x} pass the end of the memory");
            return Err(Error::new(Reason::OutOfBounds, message));
        }
        return Ok(());
    };
    while may_continue
        && mapped < size
        && let Ok(more @ 1..) = DeviceMemory::after(memory.clone(), mapped)?.mapped_size()
    {
        mapped = mapped.saturating_add(more);
    }
    Error::check_bounds(0, size, mapped)
}

/// Names `memory`, and returns its offset in the name's memory. Call this on CANN's thread.
/// `is_named` tells whether an address and a size have a name already.
pub(super) fn export(
    memory: &Arc<DeviceMemory>,
    may_expose_pages: bool,
    is_named: impl Fn((u64, u64)) -> bool,
) -> Result<(Export, u64)> {
    let address = memory.address();
    let name_from = |page| -> Result<npud_acl::Result<(Export, u64)>> {
        // SAFETY: the result is only exported.
        let pages = unsafe { DeviceMemory::back_to_page(memory.clone(), page) }?;
        // Without the consent, only the caller decides the range, and so can avoid a second name.
        if may_expose_pages && is_named((pages.address(), pages.size())) {
            let message = format!(
                "the memory at {address:#x} starts in the same page and ends at the same byte as \
                 another publication, and the driver gives a range only one name; withdraw that \
                 publication first, or grant it to more users"
            );
            return Err(Error::new(Reason::IpcNameInUse, message));
        }
        Ok(Export::new(&pages).map(|export| (export, address % page)))
    };
    // CANN cannot tell the size of a page. It refuses a start that is not on one with this code.
    let may_be_off_a_page = |error: &npud_acl::Error| {
        error.code() == Some(code::RT_DRV_INTERNAL_ERROR) && !address.is_multiple_of(HUGE_PAGE)
    };
    if may_expose_pages {
        return Ok(match name_from(NORMAL_PAGE)? {
            Err(error) if may_be_off_a_page(&error) => name_from(HUGE_PAGE)?,
            outcome => outcome,
        }?);
    }
    name_from(1)?.map_err(|error| {
        if !may_be_off_a_page(&error) {
            return error.into();
        }
        let message = format!(
            "the memory at {address:#x} does not seem to start on a page. To publish it together \
             with the rest of its pages, which importers can then read and write, use \
             `publish_exposing_pages`, `expose_pages=True` in Python, or `NPUD_EXPOSE_PAGES` in C. \
             In this process: {error}"
        );
        Error::new(Reason::LocalCann, message)
    })
}

impl LocalMemory {
    pub(super) fn new(client: &Client, memory: Arc<DeviceMemory>, device: u32) -> Self {
        Self { memory: OnCannThread::new(memory), device, _drop: AwaitedDrop::by(client) }
    }

    /// The device address, for this process's own CANN calls.
    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    pub fn size(&self) -> u64 {
        self.memory.size()
    }

    /// The physical id of the memory's chip.
    pub fn device(&self) -> u32 {
        self.device
    }

    /// The chip's visible device id, which this process's CANN and torch_npu use.
    pub fn device_index(&self) -> u32 {
        self.memory.visible_id().index()
    }

    /// On the simulator, a host address of the same bytes, valid while `self` lives. An NPU has none.
    pub async fn host_view(&self) -> Result<Option<usize>> {
        let memory = self.memory.clone();
        runtime::run(move |_| Ok(memory.host_view()?)).await
    }

    /// Reads with `aclrtMemcpy`, without the daemon.
    pub async fn read(&self, offset: u64, size: u64) -> Result<Vec<u8>> {
        Error::check_bounds(offset, size, self.size())?;
        let (memory, size) = (self.memory.clone(), usize::try_from(size).unwrap_or(usize::MAX));
        runtime::run(move |_| {
            let mut data = vec![0; size];
            memory.read(offset, &mut data)?;
            Ok(data)
        })
        .await
    }

    /// Writes with `aclrtMemcpy`, without the daemon.
    pub async fn write(&self, offset: u64, data: impl Into<bytes::Bytes>) -> Result<()> {
        let data = data.into();
        Error::check_bounds(offset, data.len() as u64, self.size())?;
        let memory = self.memory.clone();
        runtime::run(move |_| Ok(memory.write(offset, &data)?)).await
    }
}
