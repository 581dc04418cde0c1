//! Streams, and the work that is queued on them.

use std::ptr;
use std::sync::Arc;

use crate::error::{OrIfMissing, report_release};
use crate::failed_tasks;
use crate::functions::{BatchAttribute, Handle, Raw};
use crate::kernel::launch::launch;
use crate::memory::device::{DEVICE_TO_DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE, OUT_OF_BOUNDS};
use crate::memory::host::PinnedMemory;
use crate::{
    Context, DeviceMemory, DeviceRange, Error, Event, HostBytes, Inline, Kernel, KernelCall, Pages,
    Patches, Result, SharedMemory,
};

const ON_HOST: u32 = 0;
const ON_DEVICE: u32 = 1;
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
    /// The owner leaves the stream in CANN's default mode, in which later tasks run after a fault.
    pub continues_after_faults: bool,
}

/// MSPTI's flags for a marker on a stream.
#[derive(Clone, Copy)]
pub enum Marker {
    Instant = 8,
    Start = 16,
    End = 32,
}

/// A device queue. Queuing blocks when about 2,000 tasks are unfinished, and dropping the stream
/// waits for them, so call [`abort`](Self::abort) first.
pub struct Stream {
    context: Arc<Context>,
    handle: Raw,
    /// The stream owns this, so that it cannot be freed under a queued copy.
    staging: Option<PinnedMemory>,
    /// Device memory for argument blocks, which have the same offsets here as in `staging`.
    arguments: Option<DeviceMemory>,
    /// The argument block of the launch that is being queued.
    block: Vec<u8>,
    /// This becomes false when the chip, the driver or CANN has refused a batch as unsupported.
    takes_batches: bool,
}

impl Stream {
    /// Queuing this many tasks never blocks. The hardware has 2,013 entries, and a task may take several.
    pub const MOST_TASKS: usize = 512;

    pub fn new(context: &Arc<Context>, config: StreamConfig) -> Result<Self> {
        let acl = context.enter()?;
        let mut handle = ptr::null_mut();
        let flags = u32::from(config.fast_launch) | u32::from(config.fast_sync) << 1;
        // SAFETY: the output is a live local.
        unsafe {
            if (config.priority, flags) == (0, 0) {
                call!(acl, aclrtCreateStream(&mut handle))
            } else {
                call!(acl, aclrtCreateStreamWithConfig(&mut handle, config.priority.into(), flags))
            }
        }?;
        let (context, handle) = (context.clone(), Raw(handle));
        Ok(Self {
            context,
            handle,
            staging: None,
            arguments: None,
            block: Vec::new(),
            takes_batches: true,
        })
    }

    /// The id by which CANN's logs and profiles name it.
    pub fn id(&self) -> Result<u32> {
        let (acl, mut id) = (self.context.enter()?, 0);
        // SAFETY: the handle lives as long as `self`, and the output is a live local.
        unsafe { call!(acl, aclrtStreamGetId(self.handle.0, &mut id)) }?;
        Ok(id.cast_unsigned())
    }

    /// The id of the task that this thread has queued last, on any stream. Older releases of CANN
    /// do not report it.
    #[inline]
    pub fn newest_task(&self) -> Option<u32> {
        let (acl, mut id) = (self.context.acl(), 0);
        // SAFETY: the output is a live local.
        unsafe { call!(acl, aclrtGetThreadLastTaskId(&mut id)) }.ok().map(|()| id)
    }

    /// The id of the stream's task that has failed, if CANN has reported one since
    /// [`watch_failed_tasks`](crate::Acl::watch_failed_tasks).
    pub fn failed_task(&self) -> Option<u32> {
        failed_tasks::take(self.context.device().id.index(), self.id().ok()?)
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Halts the stream at its first fault, which then poisons its whole context. By default,
    /// later tasks continue to run.
    pub fn stop_on_failure(&mut self) -> Result<()> {
        let acl = self.context.enter()?;
        // SAFETY: the handle lives as long as `self`.
        unsafe { call!(acl, aclrtSetStreamFailureMode(self.handle.0, STOP_ON_FAILURE)) }
    }

    /// Gives the stream the pinned memory that its host copies go through, if it has none yet.
    pub fn allocate_staging(&mut self, size: usize) -> Result<()> {
        if self.staging.is_none() {
            self.staging = Some(PinnedMemory::allocate(&self.context, size)?);
        }
        Ok(())
    }

    /// The same, with memory from `provide`. It may come from any context of the stream's chip.
    pub fn provide_staging(&mut self, provide: impl FnOnce() -> Option<PinnedMemory>) {
        self.staging = self.staging.take().or_else(provide);
    }

    /// # Safety
    ///
    /// No unfinished task of the stream may use the staging memory.
    pub unsafe fn take_staging(&mut self) -> Option<PinnedMemory> {
        self.staging.take()
    }

    /// Gives the stream the device memory that some launch paths need, if it has none yet.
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

    /// # Safety
    ///
    /// Use the result on one thread, and only for bytes that no unfinished task of the stream uses.
    /// The memory starts uninitialised, so read only bytes that a write or a download has set.
    pub unsafe fn staging(&mut self) -> Result<&HostBytes> {
        self.staging_bytes()
    }

    fn staging_bytes(&self) -> Result<&HostBytes> {
        let staging = self.staging.as_ref().map(|memory| &memory.bytes);
        staging.ok_or(Error::Unusable("the stream has no staging memory"))
    }

    /// Queues a copy from the staging memory at `offset`.
    pub fn upload(&mut self, dst: DeviceRange<'_>, offset: usize) -> Result<()> {
        let src = self.staging_bytes()?.at(offset, dst.size)?;
        // SAFETY: both ranges were checked, and the staging memory outlives the stream's work.
        unsafe { self.copy_raw(dst.address, src.cast(), dst.size, HOST_TO_DEVICE) }
    }

    /// Queues a copy into the staging memory at `offset`.
    pub fn download(&mut self, offset: usize, src: DeviceRange<'_>) -> Result<()> {
        let dst = self.staging_bytes()?.at(offset, src.size)?;
        // SAFETY: as in `upload`.
        unsafe { self.copy_raw(dst.cast(), src.address, src.size, DEVICE_TO_HOST) }
    }

    /// Queues a copy from `offset` in memory that is registered with this stream's device.
    ///
    /// # Safety
    ///
    /// `src` must live until the copy has ended. A write of the range during the copy, by this
    /// process or another, leaves the copied bytes unspecified.
    pub unsafe fn upload_shared(
        &mut self,
        dst: DeviceRange<'_>,
        src: &SharedMemory,
        offset: usize,
    ) -> Result<()> {
        let src = src.bytes.at(offset, dst.size)?;
        // SAFETY: both ranges were checked. The caller keeps the host's range mapped.
        unsafe { self.copy_raw(dst.address, src.cast(), dst.size, HOST_TO_DEVICE) }
    }

    /// Queues a copy to `offset` in memory that is registered with this stream's device.
    ///
    /// # Safety
    ///
    /// `dst` must live until the copy has ended. Until then, the bytes of the range are unspecified.
    pub unsafe fn download_shared(
        &mut self,
        dst: &SharedMemory,
        offset: usize,
        src: DeviceRange<'_>,
    ) -> Result<()> {
        let dst = dst.bytes.at(offset, src.size)?;
        // SAFETY: as in `upload_shared`.
        unsafe { self.copy_raw(dst.cast(), src.address, src.size, DEVICE_TO_HOST) }
    }

    /// Queues a copy between each device range and its offset in registered memory, in any order.
    /// They go as one batch where CANN accepts that, and otherwise one by one.
    ///
    /// # Safety
    ///
    /// As for [`download_shared`](Self::download_shared) or [`upload_shared`](Self::upload_shared).
    pub unsafe fn copy_shared_blocks(
        &mut self,
        host: &SharedMemory,
        blocks: &[(DeviceRange<'_>, usize)],
        to_host: bool,
    ) -> Result<()> {
        let on_host =
            |(range, offset): &(DeviceRange<'_>, _)| Ok(host.bytes.at(*offset, range.size)?.cast());
        let mut dsts = blocks.iter().map(on_host).collect::<Result<Vec<Handle>>>()?;
        let (mut srcs, mut sizes): (Vec<_>, Vec<_>) =
            blocks.iter().map(|(it, _)| (it.address, it.size)).unzip();
        let (mut dst, mut src) = ([0, ON_HOST], [self.context.device().id.index(), ON_DEVICE]);
        if !to_host {
            (dsts, srcs, dst, src) = (srcs, dsts, src, dst);
        }
        if self.takes_batches && blocks.len() > 1 {
            let (acl, mut attribute) =
                (self.context.enter()?, BatchAttribute { dst, src, reserved: [0; 16] });
            let (dsts, srcs, sizes) = (dsts.as_mut_ptr(), srcs.as_mut_ptr(), sizes.as_mut_ptr());
            let (count, stream) = (blocks.len(), self.handle.0);
            // SAFETY: each list has `count` checked entries, and is read only during the call.
            match unsafe {
                call!(
                    acl,
                    aclrtMemcpyBatchAsync(
                        dsts,
                        sizes,
                        srcs,
                        sizes,
                        count,
                        &mut attribute,
                        &mut 0,
                        1,
                        &mut 0,
                        stream
                    )
                )
            } {
                // A part of the batch may have been queued, and copying that part twice does no harm.
                Err(error) if error.is_unsupported() => self.takes_batches = false,
                outcome => return outcome,
            }
        }
        let kind = if to_host { DEVICE_TO_HOST } else { HOST_TO_DEVICE };
        // SAFETY: both ranges of each block were checked. The caller keeps the host's ranges mapped.
        (0..blocks.len())
            .try_for_each(|it| unsafe { self.copy_raw(dsts[it], srcs[it], sizes[it], kind) })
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

    /// Queues a fill. On a 910B the calling thread first fills host memory of the same size.
    pub fn fill(&mut self, dst: DeviceRange<'_>, value: u8) -> Result<()> {
        let (acl, stream) = (self.context.enter()?, self.handle.0);
        // SAFETY: the range is device memory.
        unsafe {
            call!(acl, aclrtMemsetAsync(dst.address, dst.size, value.into(), dst.size, stream))
        }
    }

    /// Queues `dst += src` over int32s, both on this stream's chip. Not every chip supports it.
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

    /// Queues a kernel. `workspace` is the device address of the call's workspace, if it has one.
    /// A call that needs a device copy uses the staging and the argument memory at `offset`.
    ///
    /// # Safety
    ///
    /// - A kernel can reach all that this process has mapped on the chip, including registered
    ///   host memory. It must be trusted, and must get the arguments that it expects.
    /// - `call` must come from a builder for the kernel's path. Only its arguments' values may change.
    /// - `kernel`, and the memory that its arguments point at, must live until it has ended.
    /// - No unfinished task may use the bytes at `offset`.
    pub unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        call: &KernelCall,
        workspace: u64,
        offset: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_patched(kernel, call, workspace, offset, &Patches::default()) }
    }

    /// Also applies `patches` to the copy of the block that the kernel gets.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_patched(
        &mut self,
        kernel: &Kernel,
        call: &KernelCall,
        workspace: u64,
        offset: usize,
        patches: &Patches<'_>,
    ) -> Result<()> {
        self.block.clone_from(&call.block);
        for &(at, value) in &patches.values {
            self.block[at..at + value.len()].copy_from_slice(value);
        }
        for &(at, base) in &patches.bases {
            self.relocate(at, base);
        }
        for &at in &call.workspace_pointers {
            self.relocate(at, workspace);
        }
        let on_device =
            if call.needs_device_copy { self.upload_block(call, offset)? } else { ptr::null_mut() };
        let (acl, stream) = (self.context.enter()?, self.handle.0);
        // SAFETY: the handle lives as long as `self`, and the rest is the caller's promise.
        let outcome = unsafe { launch(acl, stream, kernel, call, &mut self.block, on_device) };
        // The selftest relies on this to detect a library that has not copied the block.
        self.block.fill(0);
        outcome.map_err(|error| call.explain(error))
    }

    /// Adds `base` to the 64-bit word at position `at` of the block.
    fn relocate(&mut self, at: usize, base: u64) {
        if let Some(word) = self.block[at..].first_chunk_mut() {
            *word = u64::from_le_bytes(*word).wrapping_add(base).to_le_bytes();
        }
    }

    /// Queues a copy of the block to the argument memory, and returns its address there.
    fn upload_block(&mut self, call: &KernelCall, offset: usize) -> Result<Handle> {
        let memory =
            self.arguments.as_ref().ok_or(Error::Unusable("there is no argument memory"))?;
        let DeviceRange { address, size, .. } =
            memory.range(offset as u64, call.block.len() as u64)?;
        for Inline { pointer_at, data } in &call.inline {
            self.relocate(*pointer_at, address as u64 + data.start as u64);
        }
        self.staging_bytes()?.write(offset, &self.block)?;
        let src = self.staging_bytes()?.at(offset, size)?;
        // SAFETY: both ranges were checked, and the stream owns both.
        unsafe { self.copy_raw(address, src.cast(), size, HOST_TO_DEVICE) }.map(|()| address)
    }

    /// Queues a marker for CANN's profiler, in MSPTI's format.
    pub fn mark(&mut self, id: u64, marker: Marker) -> Result<()> {
        const MARKER_TAG: u16 = 11;
        let mut data =
            [&id.to_le_bytes()[..], &(marker as u64).to_le_bytes(), &MARKER_TAG.to_le_bytes()]
                .concat();
        let acl = self.context.enter()?;
        // SAFETY: the data has the stated 18 bytes, and is copied during the call.
        unsafe { call!(acl, aclrtProfTrace(data.as_mut_ptr().cast(), 18, self.handle.0)) }
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        let acl = self.context.enter()?;
        // SAFETY: both handles live as long as their owners.
        unsafe { call!(acl, aclrtRecordEvent(event.handle.0, self.handle.0)) }
    }

    /// Returns whether all queued work has completed, or the fault that stopped it. It never blocks.
    pub fn poll(&mut self) -> Result<bool> {
        let acl = self.context.enter()?;
        let mut status = STREAM_COMPLETE;
        // SAFETY: the handle lives as long as `self`, and the output is a live local.
        unsafe { call!(acl, aclrtStreamQuery(self.handle.0, &mut status)) }?;
        if status != STREAM_COMPLETE {
            return Ok(false);
        }
        // The query only compares queue positions. Only a synchronize reports a fault, and here it
        // returns at once.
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
        // A later stream gets the same id, and must not find this one's failure.
        if failed_tasks::has_any() {
            self.failed_task();
        }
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
        if outcome.is_err() && !matches!(finished, Ok(true)) {
            // A copy may still be running, so its host memory must stay.
            std::mem::forget((self.staging.take(), self.arguments.take()));
        }
        report_release(outcome);
    }
}
