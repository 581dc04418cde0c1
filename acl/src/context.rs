//! Open devices and their contexts.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{OrIfMissing, report_release};
use crate::functions::Raw;
use crate::{Acl, MemoryInfo, Result, UserId};

const HBM: u32 = 1;
const DDR: u32 = 0;

thread_local! {
    /// The serial of this thread's current context, or 0. Handles are no use here: CANN reuses them.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
}

/// An open chip. Opening the first takes seconds.
pub struct Device {
    acl: Arc<Acl>,
    pub(crate) id: UserId,
}

impl Device {
    pub fn open(acl: &Arc<Acl>, id: UserId) -> Result<Arc<Self>> {
        CURRENT.set(0);
        // SAFETY: no pointers.
        unsafe { call!(acl, aclrtSetDevice(id.0)) }?;
        Ok(Arc::new(Self { acl: acl.clone(), id }))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        CURRENT.set(0);
        // SAFETY: no pointers; this balances `open`.
        report_release(unsafe { call!(self.acl, aclrtResetDevice(self.id.0)) });
    }
}

/// A context of a device. Any thread may use it, and several at once.
pub struct Context {
    device: Arc<Device>,
    handle: Raw,
    serial: u64,
}

impl Context {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        CURRENT.set(0);
        let mut handle = ptr::null_mut();
        // SAFETY: the output is a live local.
        unsafe { call!(device.acl, aclrtCreateContext(&mut handle, device.id.0)) }?;
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Self { device: device.clone(), handle: Raw(handle), serial }))
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn acl(&self) -> &Acl {
        &self.device.acl
    }

    /// Makes this the calling thread's context.
    #[inline]
    pub(crate) fn enter(&self) -> Result<&Acl> {
        if CURRENT.get() != self.serial {
            // SAFETY: the handle lives as long as `self`.
            unsafe { call!(self.acl(), aclrtSetCurrentContext(self.handle.0)) }?;
            CURRENT.set(self.serial);
        }
        Ok(self.acl())
    }

    /// Runs a destructor's call, even when the context can no longer be entered.
    pub(crate) fn release(&self, call: impl FnOnce(&Acl) -> Result<()>) {
        report_release(self.enter().map(drop));
        report_release(call(self.acl()));
    }

    /// The chip's main memory.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        // Inference chips have DDR alone.
        self.memory_info_of(HBM)
            .and_then(|hbm| if hbm.total_bytes == 0 { self.memory_info_of(DDR) } else { Ok(hbm) })
    }

    /// `kind` is an `aclrtMemAttr`.
    pub fn memory_info_of(&self, kind: u32) -> Result<MemoryInfo> {
        let (acl, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: the outputs are live locals.
        unsafe { call!(acl, aclrtGetMemInfo(kind, &mut free, &mut total)) }?;
        Ok(MemoryInfo { free_bytes: free as u64, total_bytes: total as u64 })
    }

    /// The address through which a mixed kernel's cube and vector cores synchronize.
    pub fn sync_address(&self) -> Result<u64> {
        let (acl, mut address, mut size) = (self.enter()?, 0_u64, 0);
        let output = &raw mut address;
        // SAFETY: the outputs are live locals, and a pointer has 64 bits.
        unsafe {
            call!(acl, aclrtGetHardwareSyncAddr(output.cast()))
                .or_if_missing(|| call!(acl, rtGetC2cCtrlAddr(output, &mut size)))
        }?;
        Ok(address)
    }

    /// Lets this device reach `peer`'s memory. The other direction takes its own call.
    pub fn enable_peer_access(&self, peer: &Context) -> Result<()> {
        let acl = self.enter()?;
        // SAFETY: no pointers.
        unsafe { call!(acl, aclrtDeviceEnablePeerAccess(peer.device.id.0, 0)) }
    }

    pub fn disable_peer_access(&self, peer: &Context) -> Result<()> {
        let acl = self.enter()?;
        // SAFETY: no pointers.
        unsafe { call!(acl, aclrtDeviceDisablePeerAccess(peer.device.id.0)) }
    }

    pub fn can_access_peer(&self, peer: &Context) -> Result<bool> {
        self.enter()?.can_access_peer(self.device.id, peer.device.id)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        CURRENT.set(0);
        // SAFETY: everything made in this context holds it, so nothing uses the handle any more.
        report_release(unsafe { call!(self.acl(), aclrtDestroyContext(self.handle.0)) });
    }
}
