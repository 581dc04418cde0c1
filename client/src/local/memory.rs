//! Device memory that this process can address.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use npud_acl::{DeviceMemory, Pages};

use super::runtime::{self, Confined};
use crate::{Device, Error, ErrorKind, Result};

/// Device memory in this process's own CANN: allocated here, borrowed, or mapped.
pub struct LocalMemory {
    pub(super) memory: Confined<Arc<DeviceMemory>>,
    device: u32,
}

impl Device {
    /// Allocates zeroed memory with this process's own CANN, in whole pages, fit to be
    /// [published](Device::publish). Its size is rounded up to those.
    pub async fn allocate_local(&self, size: u64) -> Result<LocalMemory> {
        let device = self.clone();
        runtime::run(move |runtime| {
            let memory = DeviceMemory::allocate(
                &runtime.context(&device.client, device.id())?,
                size,
                Pages::Whole,
            )?;
            memory.fill(0, memory.size(), 0)?;
            Ok(LocalMemory::new(Arc::new(memory), device.id()))
        })
        .await
    }

    /// Wraps memory that other code of this process allocated. To be published it must start on a
    /// page; importers see all of its last page.
    ///
    /// # Safety
    ///
    /// The range must be device memory on this chip, and stay allocated until the result has been
    /// dropped and any publication of it withdrawn.
    pub async unsafe fn borrow_local(&self, address: u64, size: u64) -> Result<LocalMemory> {
        let device = self.clone();
        runtime::run(move |runtime| {
            let context = runtime.context(&device.client, device.id())?;
            // SAFETY: the caller's promise.
            let memory = unsafe { DeviceMemory::borrow(&context, address as *mut c_void, size) };
            match memory.mapped_size() {
                Ok(mapped) if mapped < size => Err(out_of_bounds(0, size, mapped)),
                _ => Ok(LocalMemory::new(Arc::new(memory), device.id())),
            }
        })
        .await
    }
}

fn out_of_bounds(offset: u64, size: u64, limit: u64) -> Error {
    let message =
        format!("{size} bytes at offset {offset} pass the end of {limit} bytes of memory");
    Error::new(ErrorKind::OutOfRange, "OUT_OF_BOUNDS", message)
}

impl LocalMemory {
    pub(super) fn new(memory: Arc<DeviceMemory>, device: u32) -> Self {
        Self { memory: Confined::new(memory), device }
    }

    /// The device address, for this process's own CANN calls.
    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    pub fn size(&self) -> u64 {
        self.memory.size()
    }

    /// Its chip's physical id.
    pub fn device(&self) -> u32 {
        self.device
    }

    /// Reads with `aclrtMemcpy`, without the daemon.
    pub async fn read(&self, offset: u64, size: u64) -> Result<Vec<u8>> {
        let (memory, size) = (self.memory.clone(), self.check(offset, size)?);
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
        self.check(offset, data.len() as u64)?;
        let memory = self.memory.clone();
        runtime::run(move |_| Ok(memory.write(offset, &data)?)).await
    }

    fn check(&self, offset: u64, size: u64) -> Result<usize> {
        let fits = offset.checked_add(size).is_some_and(|end| end <= self.size());
        usize::try_from(size)
            .ok()
            .filter(|_| fits)
            .ok_or_else(|| out_of_bounds(offset, size, self.size()))
    }
}
