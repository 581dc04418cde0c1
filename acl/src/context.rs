//! Open devices and their contexts.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::error::{OrIfMissing, report_release};
use crate::functions::Raw;
use crate::{Acl, DeviceMemory, MemoryInfo, Pages, Result, Stream, VisibleDeviceId};

const HBM: u32 = 1;
const DDR: u32 = 0;

/// How long a chip that is closing waits for other threads to leave its contexts.
const LEAVING_TIME: Duration = Duration::from_secs(2);

thread_local! {
    /// The serial of this thread's current context, or 0. CANN reuses handles, so a handle cannot identify a context.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
    /// The default context that this thread enters in order to leave its current one.
    static EXIT: Cell<Option<Arc<DefaultContext>>> = const { Cell::new(None) };
}

/// The context that CANN makes with a device. It is the only context that can be current on a
/// thread without keeping the chip open.
struct DefaultContext {
    acl: Arc<Acl>,
    /// One of the vendor's guides says that CANN does not have to return this handle.
    handle: Option<Raw>,
}

/// Leaves the calling thread's context. Call this before a thread sleeps or ends.
///
/// CANN keeps even a destroyed context, and with it the chip, for as long as any thread has it as
/// its current one. CANN accepts no null context, and does not clean up when a thread ends.
pub fn leave_context() {
    CURRENT.set(0);
    let Ok(Some(exit)) = EXIT.try_with(Cell::take) else { return };
    let Some(handle) = exit.handle.as_ref().map(|handle| handle.0) else { return };
    // SAFETY: the device waits for this before it closes, and CANN checks the handle after that.
    let leave = || unsafe { call!(exit.acl, aclrtSetCurrentContext(handle)) };
    // Try twice, because nothing may wake this thread for another attempt.
    if let Err(error) = leave().or_else(|_| leave()) {
        tracing::debug!(%error, "could not leave a context");
        EXIT.set(Some(exit));
    }
}

/// An open chip. Opening the first chip of a process takes seconds.
pub struct Device {
    acl: Arc<Acl>,
    pub(crate) id: VisibleDeviceId,
    /// Each thread that is in one of the chip's contexts also holds a reference to this.
    default_context: Arc<DefaultContext>,
    resets_by_force: AtomicBool,
}

impl Device {
    pub fn open(acl: &Arc<Acl>, id: VisibleDeviceId) -> Result<Arc<Self>> {
        leave_context();
        // SAFETY: no pointers.
        unsafe { call!(acl, aclrtSetDevice(id.0)) }?;
        let current = || -> Result<Raw> {
            let mut handle = ptr::null_mut();
            // SAFETY: the output is a live local.
            unsafe { call!(acl, aclrtGetCurrentContext(&mut handle)) }?;
            Ok(Raw(handle))
        };
        // Try twice, because the handle cannot be asked for later.
        let handle = current().or_else(|_| current()).inspect_err(|error| {
            tracing::info!(%error, "no default context, so the chip may stay open until exit");
        });
        let default_context = Arc::new(DefaultContext { acl: acl.clone(), handle: handle.ok() });
        let resets_by_force = AtomicBool::new(false);
        Ok(Arc::new(Self { acl: acl.clone(), id, default_context, resets_by_force }))
    }

    /// Makes the drop call `aclrtResetDeviceForce`, which clears a failure of the whole chip in
    /// this process. Other processes are not affected.
    ///
    /// That call ignores how often the chip was opened, so this must be the process's only
    /// `Device` for the chip.
    pub fn reset_by_force_on_close(&self) {
        self.resets_by_force.store(true, Ordering::Relaxed);
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let start = Instant::now();
        while Arc::strong_count(&self.default_context) > 1 {
            if start.elapsed() > LEAVING_TIME {
                tracing::warn!("could not close a chip fully: a thread is still in its context");
                break;
            }
            leave_context();
            std::thread::sleep(Duration::from_micros(100));
        }
        CURRENT.set(0);
        // SAFETY: no pointers; this balances `open`.
        let reset = || unsafe { call!(self.acl, aclrtResetDevice(self.id.0)) };
        report_release(if self.resets_by_force.load(Ordering::Relaxed) {
            // SAFETY: as above.
            unsafe { call!(self.acl, aclrtResetDeviceForce(self.id.0)) }.or_if_missing(reset)
        } else {
            reset()
        });
    }
}

/// A context of a device. Any thread may use it, and several at once, but see [`leave_context`].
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
        let context = Self { device: device.clone(), handle: Raw(handle), serial };
        context.note_entered();
        Ok(Arc::new(context))
    }

    fn note_entered(&self) {
        CURRENT.set(self.serial);
        // The slot is gone if the call comes from a thread-local's destructor.
        let _ = EXIT.try_with(|exit| exit.set(Some(self.device.default_context.clone())));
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
            self.note_entered();
        }
        Ok(self.acl())
    }

    /// Runs a destructor's call, even when the context can no longer be entered.
    pub(crate) fn release(&self, call: impl FnOnce(&Acl) -> Result<()>) {
        report_release(self.enter().map(drop));
        report_release(call(self.acl()));
    }

    /// Runs a little work in this context. The driver may still answer a query for memory after the
    /// runtime has marked the chip as failed, so only real work shows that the chip is usable.
    pub fn probe(self: &Arc<Self>) -> Result<()> {
        const BYTES: u64 = 64;
        Stream::new(self, Default::default())?.synchronize()?;
        DeviceMemory::allocate(self, BYTES, Pages::Any)?.fill(0, BYTES, 0)
    }

    /// The chip's main memory.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        // Inference chips have only DDR memory.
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

    /// Lets this device reach `peer`'s memory. The other direction needs a second call.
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
        leave_context();
        // SAFETY: everything made in this context holds it, so nothing uses the handle any more.
        report_release(unsafe { call!(self.acl(), aclrtDestroyContext(self.handle.0)) });
    }
}
