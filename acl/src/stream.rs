//! Streams, and the work that is queued on them.

use std::ptr;
use std::sync::Arc;

use crate::error::{OrIfMissing, report_release};
use crate::functions::{Handle, Raw};
use crate::launch::launch;
use crate::memory::{DEVICE_TO_DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE, OUT_OF_BOUNDS};
use crate::{
    Context, DeviceMemory, DeviceRange, Error, Event, Kernel, KernelCall, Pages, PinnedMemory,
    Result, SharedMemory,
};

const STOP_ON_FAILURE: u64 = 1;
const STREAM_COMPLETE: u32 = 0;
const REDUCE_SUM: u32 = 10;
/// The two layers number their types differently.
const ACL_INT32: i32 = 3;
const RT_INT32: u32 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamConfig {
    /// 0, the highest, to 7.
    pub priority: u8,
    pub fast_launch: bool,
    pub fast_sync: bool,
}

/// A device queue. Queuing blocks when about 2,000 tasks are unfinished, and dropping it waits
/// for them: [`abort`](Self::abort) first.
pub struct Stream {
    context: Arc<Context>,
    handle: Raw,
    /// Owned here so that it cannot be freed under a queued copy.
    staging: Option<PinnedMemory>,
    /// The staging memory's twin on the device, for argument blocks.
    arguments: Option<DeviceMemory>,
}

impl Stream {
    pub fn new(context: &Arc<Context>, config: StreamConfig) -> Result<Self> {
        let acl = context.enter()?;
        let mut handle = ptr::null_mut();
        let flags = u32::from(config.fast_launch) | u32::from(config.fast_sync) << 1;
        // SAFETY: the output is a live local.
        unsafe {
            if config == StreamConfig::default() {
                call!(acl, aclrtCreateStream(&mut handle))
            } else {
                call!(acl, aclrtCreateStreamWithConfig(&mut handle, config.priority.into(), flags))
            }
        }?;
        Ok(Self { context: context.clone(), handle: Raw(handle), staging: None, arguments: None })
    }

    /// The id by which CANN's logs and profiles name it.
    pub fn id(&self) -> Result<u32> {
        let (acl, mut id) = (self.context.enter()?, 0);
        // SAFETY: the handle lives as long as `self`, and the output is a live local.
        unsafe { call!(acl, aclrtStreamGetId(self.handle.0, &mut id)) }?;
        Ok(id.cast_unsigned())
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Halts the stream at its first fault, which then poisons its whole context. By default
    /// later tasks run on.
    pub fn stop_on_failure(&mut self) -> Result<()> {
        let acl = self.context.enter()?;
        // SAFETY: the handle lives as long as `self`.
        unsafe { call!(acl, aclrtSetStreamFailureMode(self.handle.0, STOP_ON_FAILURE)) }
    }

    /// Gives the stream the pinned memory that its host copies go through, unless it has it.
    pub fn allocate_staging(&mut self, size: usize) -> Result<()> {
        if self.staging.is_none() {
            self.staging = Some(PinnedMemory::allocate(&self.context, size)?);
        }
        Ok(())
    }

    /// Gives the stream the device memory that some launch paths need, unless it has it.
    pub fn allocate_argument_memory(&mut self, size: usize) -> Result<()> {
        if self.arguments.is_none() {
            self.arguments = Some(DeviceMemory::allocate(&self.context, size as u64, Pages::Any)?);
        }
        Ok(())
    }

    pub fn has_argument_memory(&self) -> bool {
        self.arguments.is_some()
    }

    pub fn has_staging(&self) -> bool {
        self.staging.is_some()
    }

    pub fn staging(&mut self) -> Result<&mut PinnedMemory> {
        self.staging.as_mut().ok_or(Error::Unusable("the stream has no staging memory"))
    }

    /// Queues a copy from the staging memory at `offset`.
    pub fn upload(&mut self, dst: DeviceRange<'_>, offset: usize) -> Result<()> {
        let src = self.staging()?.bytes.at(offset, dst.size)?;
        // SAFETY: both ranges were checked, and the staging memory outlives the stream's work.
        unsafe { self.copy_raw(dst.address, src.cast(), dst.size, HOST_TO_DEVICE) }
    }

    /// Queues a copy into the staging memory at `offset`.
    pub fn download(&mut self, offset: usize, src: DeviceRange<'_>) -> Result<()> {
        let dst = self.staging()?.bytes.at(offset, src.size)?;
        // SAFETY: as in `upload`.
        unsafe { self.copy_raw(dst.cast(), src.address, src.size, DEVICE_TO_HOST) }
    }

    /// Queues a copy from `offset` in memory that is registered with this stream's device.
    pub fn upload_shared(
        &mut self,
        dst: DeviceRange<'_>,
        src: &SharedMemory,
        offset: usize,
    ) -> Result<()> {
        let src = src.bytes.at(offset, dst.size)?;
        // SAFETY: both ranges were checked. The device reaches the host's through its registration.
        unsafe { self.copy_raw(dst.address, src.cast(), dst.size, HOST_TO_DEVICE) }
    }

    /// Queues a copy to `offset` in memory that is registered with this stream's device.
    pub fn download_shared(
        &mut self,
        dst: &SharedMemory,
        offset: usize,
        src: DeviceRange<'_>,
    ) -> Result<()> {
        let dst = dst.bytes.at(offset, src.size)?;
        // SAFETY: as in `upload_shared`.
        unsafe { self.copy_raw(dst.cast(), src.address, src.size, DEVICE_TO_HOST) }
    }

    /// # Safety
    ///
    /// Both ranges have `size` bytes, and are what `kind` says.
    unsafe fn copy_raw(&mut self, dst: Handle, src: Handle, size: usize, kind: u32) -> Result<()> {
        let acl = self.context.enter()?;
        // SAFETY: the caller's promise; the handle lives as long as `self`.
        unsafe { call!(acl, aclrtMemcpyAsync(dst, size, src, size, kind, self.handle.0)) }
    }

    /// Queues a device copy. Within one chip both addresses must be 64-byte aligned; between
    /// chips, peer access must be on.
    pub fn copy(&mut self, dst: DeviceRange<'_>, src: DeviceRange<'_>) -> Result<()> {
        if src.size > dst.size {
            return Err(OUT_OF_BOUNDS);
        }
        // SAFETY: both ranges are device memory of at least that size.
        unsafe { self.copy_raw(dst.address, src.address, src.size, DEVICE_TO_DEVICE) }
    }

    /// Queues a fill. On a 910B the calling thread first fills as much host memory.
    pub fn fill(&mut self, dst: DeviceRange<'_>, value: u8) -> Result<()> {
        let (acl, stream) = (self.context.enter()?, self.handle.0);
        // SAFETY: the range is device memory.
        unsafe {
            call!(acl, aclrtMemsetAsync(dst.address, dst.size, value.into(), dst.size, stream))
        }
    }

    /// Queues `dst += src` over int32s, both on this stream's chip. Not every chip can.
    pub fn add_i32(&mut self, dst: DeviceRange<'_>, src: DeviceRange<'_>) -> Result<()> {
        let (acl, stream, size) =
            (self.context.enter()?, self.handle.0, dst.size.min(src.size) as u64);
        let (dst, src) = (dst.address, src.address);
        // SAFETY: both ranges are device memory of at least `size` bytes.
        unsafe {
            call!(
                acl,
                aclrtReduceAsync(dst, src, size, REDUCE_SUM, ACL_INT32, stream, ptr::null_mut())
            )
            .or_if_missing(|| {
                call!(acl, rtReduceAsync(dst, size, src, size, REDUCE_SUM, RT_INT32, stream))
            })
        }
    }

    /// Queues a kernel. It can reach all of this process's memory on the chip.
    pub fn launch(&mut self, kernel: &Kernel, call: &mut KernelCall) -> Result<()> {
        launch(self.context.enter()?, self.handle.0, kernel, call, ptr::null_mut())
    }

    /// For a call that [needs a device copy](crate::LaunchPath::needs_device_copy). Its block takes
    /// the staging and the argument memory at `offset`, until the kernel has ended.
    pub fn launch_staged(
        &mut self,
        kernel: &Kernel,
        call: &mut KernelCall,
        offset: usize,
    ) -> Result<()> {
        let memory =
            self.arguments.take().ok_or(Error::Unusable("the stream has no argument memory"))?;
        let launched = memory.range(offset as u64, call.block.len() as u64).and_then(|copy| {
            call.relocate(copy.address as u64)?;
            self.staging()?.write(offset, &call.block)?;
            self.upload(copy, offset)?;
            launch(self.context.enter()?, self.handle.0, kernel, call, copy.address)
        });
        self.arguments = Some(memory);
        launched
    }

    /// Queues a marker for CANN's profiler, in MSPTI's format.
    pub fn mark(&mut self, id: u64, flag: u64) -> Result<()> {
        const MARKER_TAG: u16 = 11;
        let mut data =
            [&id.to_le_bytes()[..], &flag.to_le_bytes(), &MARKER_TAG.to_le_bytes()].concat();
        let acl = self.context.enter()?;
        // SAFETY: the data has the stated 18 bytes, and is copied during the call.
        unsafe { call!(acl, aclrtProfTrace(data.as_mut_ptr().cast(), 18, self.handle.0)) }
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        let acl = self.context.enter()?;
        // SAFETY: both handles live as long as their owners.
        unsafe { call!(acl, aclrtRecordEvent(event.handle.0, self.handle.0)) }
    }

    /// Whether all queued work has completed, or the fault that stopped it. Never waits.
    pub fn poll(&mut self) -> Result<bool> {
        let acl = self.context.enter()?;
        let mut status = STREAM_COMPLETE;
        // SAFETY: the handle lives as long as `self`, and the output is a live local.
        unsafe { call!(acl, aclrtStreamQuery(self.handle.0, &mut status)) }?;
        if status != STREAM_COMPLETE {
            return Ok(false);
        }
        // The query only compares queue positions. The outcome takes a synchronize, which has
        // nothing left to wait for.
        self.synchronize().map(|()| true)
    }

    /// Blocks until all queued work has completed.
    pub fn synchronize(&mut self) -> Result<()> {
        let acl = self.context.enter()?;
        // SAFETY: the handle lives as long as `self`.
        unsafe { call!(acl, aclrtSynchronizeStream(self.handle.0)) }
    }

    /// Stops the running task and drops the rest, in 10 ms to 60 s. The stream then looks complete.
    pub fn abort(&mut self) -> Result<()> {
        let acl = self.context.enter()?;
        // SAFETY: the handle lives as long as `self`.
        unsafe { call!(acl, aclrtStreamAbort(self.handle.0)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let handle = self.handle.0;
        // A stream halted by a fault never finishes, so it must not be waited for.
        let finished = self.poll();
        let halted = finished.is_err();
        report_release(self.context.enter().map(drop));
        let acl = self.context.acl();
        // SAFETY: the handle is destroyed once.
        let outcome = unsafe {
            if halted {
                call!(acl, aclrtDestroyStreamForce(handle))
                    .or_if_missing(|| call!(acl, aclrtDestroyStream(handle)))
            } else {
                call!(acl, aclrtDestroyStream(handle))
            }
        };
        if outcome.is_err() && matches!(finished, Ok(false)) {
            // A copy may still be running, so its host memory must stay.
            std::mem::forget((self.staging.take(), self.arguments.take()));
        }
        report_release(outcome);
    }
}
