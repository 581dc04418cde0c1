//! As `abi`, for the C functions that frameworks and other programs call, but the daemon does not.

use std::ffi::c_char;

pub use super::abi::*;

/// `aclrtPhysicalMemProp`
#[repr(C, align(8))]
pub struct Properties(pub [u32; 8]);

unsafe extern "C" {
    pub safe fn aclrtSynchronizeDevice() -> i32;
    pub safe fn aclrtSynchronizeDeviceWithTimeout(millis: i32) -> i32;
    pub safe fn aclrtSynchronizeStreamWithTimeout(stream: Ptr, millis: i32) -> i32;
    pub safe fn aclrtCtxGetCurrentDefaultStream(stream: *mut Ptr) -> i32;
    pub safe fn aclrtStreamGetFlags(stream: Ptr, flags: *mut u32) -> i32;
    pub safe fn aclrtStreamGetPriority(stream: Ptr, priority: *mut u32) -> i32;
    pub safe fn aclrtRegStreamStateCallback(
        name: *const c_char,
        callback: Option<extern "C" fn(Ptr, u32, usize)>,
        argument: usize,
    ) -> i32;
    pub safe fn aclrtCreateEvent(event: *mut Ptr) -> i32;
    pub safe fn aclrtCreateEventWithFlag(event: *mut Ptr, flags: u32) -> i32;
    pub safe fn aclrtSynchronizeEvent(event: Ptr) -> i32;
    pub safe fn aclrtSynchronizeEventWithTimeout(event: Ptr, millis: i32) -> i32;
    pub safe fn aclrtEventGetTimestamp(event: Ptr, micros: *mut u64) -> i32;
    pub safe fn aclrtStreamWaitEvent(stream: Ptr, event: Ptr) -> i32;
    pub safe fn aclrtResetEvent(event: Ptr, stream: Ptr) -> i32;
    pub safe fn aclrtCreateNotify(notify: *mut Ptr, flags: u64) -> i32;
    pub safe fn aclrtDestroyNotify(notify: Ptr) -> i32;
    pub safe fn aclrtRecordNotify(notify: Ptr, stream: Ptr) -> i32;
    pub safe fn aclrtWaitAndResetNotify(notify: Ptr, stream: Ptr, seconds: u32) -> i32;
    pub safe fn aclrtValueWrite(at: Ptr, value: u64, flags: u32, stream: Ptr) -> i32;
    pub safe fn aclrtValueWait(at: Ptr, value: u64, kind: u32, stream: Ptr) -> i32;
    pub safe fn aclrtGetLastError(level: u32) -> i32;
    pub safe fn aclrtPeekAtLastError(level: u32) -> i32;
    pub safe fn aclrtGetRunMode(mode: *mut u32) -> i32;
    pub safe fn aclrtGetVersion(major: *mut i32, minor: *mut i32, patch: *mut i32) -> i32;
    pub safe fn aclsysGetCANNVersion(package: u32, version: *mut [u8; 512]) -> i32;
    pub safe fn aclsysGetVersionStr(package: *const c_char, version: *mut [u8; 128]) -> i32;
    pub safe fn aclsysGetVersionNum(package: *const c_char, number: *mut i32) -> i32;
    pub safe fn aclrtGetDeviceInfo(device: u32, attribute: u32, value: *mut i64) -> i32;
    pub safe fn aclrtCheckArchCompatibility(name: *const c_char, is_compatible: *mut i32) -> i32;
    pub safe fn aclrtGetPrimaryCtxState(device: i32, flags: Ptr, is_active: *mut i32) -> i32;
    pub safe fn aclrtPointerGetAttributes(at: Ptr, attributes: *mut [u32; 7]) -> i32;
    pub safe fn aclrtSetSysParamOpt(option: u32, value: i64) -> i32;
    pub safe fn aclrtGetSysParamOpt(option: u32, value: *mut i64) -> i32;
    pub safe fn aclrtCtxSetSysParamOpt(option: u32, value: i64) -> i32;
    pub safe fn aclrtCtxGetSysParamOpt(option: u32, value: *mut i64) -> i32;
    pub safe fn aclrtSetDeviceSatMode(mode: u32) -> i32;
    pub safe fn aclrtGetDeviceSatMode(mode: *mut u32) -> i32;
    pub safe fn aclrtSetOpExecuteTimeOutWithMs(millis: u32) -> i32;
    pub safe fn aclrtSetDeviceResLimit(device: i32, kind: u32, limit: u32) -> i32;
    pub safe fn aclrtResetDeviceResLimit(device: i32) -> i32;
    pub safe fn aclrtGetResInCurrentThread(kind: u32, limit: *mut u32) -> i32;
    pub safe fn aclFloatToFloat16(value: f32) -> u16;
    pub safe fn aclFloat16ToFloat(half: u16) -> f32;
    pub safe fn aclrtBinaryLoadFromFile(path: *const c_char, options: Ptr, out: *mut Ptr) -> i32;
    pub safe fn aclrtBinaryGetFunctionByEntry(binary: Ptr, key: u64, out: *mut Ptr) -> i32;
    pub safe fn aclrtMemcpy2d(
        to: Ptr,
        to_pitch: usize,
        from: Ptr,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
    ) -> i32;
    pub safe fn aclrtMemcpy2dAsync(
        to: Ptr,
        to_pitch: usize,
        from: Ptr,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
        stream: Ptr,
    ) -> i32;
    pub safe fn aclrtMemcpyBatch(
        to: Ptr,
        rooms: Ptr,
        from: Ptr,
        lens: Ptr,
        count: usize,
        attributes: Ptr,
        firsts: Ptr,
        attribute_count: usize,
        failed: *mut usize,
    ) -> i32;
    pub safe fn aclrtMemcpyBatchAsync(
        to: Ptr,
        rooms: Ptr,
        from: Ptr,
        lens: Ptr,
        count: usize,
        attributes: Ptr,
        firsts: Ptr,
        attribute_count: usize,
        failed: *mut usize,
        stream: Ptr,
    ) -> i32;
    pub safe fn aclrtMemGetAllocationGranularity(
        properties: &Properties,
        option: u32,
        out: *mut usize,
    ) -> i32;
    pub safe fn aclrtMallocPhysical(
        out: *mut Ptr,
        size: usize,
        properties: &Properties,
        flags: u64,
    ) -> i32;
    pub safe fn aclrtFreePhysical(handle: Ptr) -> i32;
    pub safe fn aclrtMemRetainAllocationHandle(at: Ptr, out: *mut Ptr) -> i32;
    pub safe fn aclrtReserveMemAddress(
        out: *mut Ptr,
        size: usize,
        alignment: usize,
        wanted: Ptr,
        flags: u64,
    ) -> i32;
    pub safe fn aclrtReleaseMemAddress(at: Ptr) -> i32;
    pub safe fn aclrtMapMem(at: Ptr, size: usize, offset: usize, handle: Ptr, flags: u64) -> i32;
    pub safe fn aclrtUnmapMem(at: Ptr) -> i32;
    pub safe fn aclrtMemSetAccess(at: Ptr, size: usize, list: &[u32; 6], count: usize) -> i32;
    pub safe fn aclrtMemExportToShareableHandle(
        handle: Ptr,
        kind: u32,
        flags: u64,
        out: *mut usize,
    ) -> i32;
    pub safe fn aclrtMemSetPidToShareableHandle(
        shareable: usize,
        pids: *const u32,
        count: usize,
    ) -> i32;
    pub safe fn aclrtMemImportFromShareableHandle(
        shareable: usize,
        device: i32,
        out: *mut Ptr,
    ) -> i32;
    pub safe fn aclrtMemExportToShareableHandleV2(
        handle: Ptr,
        flags: u64,
        kind: u32,
        out: *mut [usize; 16],
    ) -> i32;
    pub safe fn aclrtMemImportFromShareableHandleV2(
        shareable: *const usize,
        kind: u32,
        flags: u64,
        out: *mut Ptr,
    ) -> i32;
    pub safe fn aclCreateTensor(
        shape: *const i64,
        rank: usize,
        data_type: i32,
        strides: *const i64,
        offset: i64,
        format: i32,
        storage_shape: *const i64,
        storage_rank: usize,
        storage: Ptr,
    ) -> Ptr;
    pub safe fn aclDestroyTensor(tensor: Ptr) -> i32;
    pub safe fn aclnnInplaceCopyGetWorkspaceSize(
        to: Ptr,
        from: Ptr,
        size: *mut u64,
        executor: *mut Ptr,
    ) -> i32;
    pub safe fn aclnnInplaceCopy(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr) -> i32;
    pub safe fn aclopCompileAndExecute(operator: *const c_char) -> i32;
    pub safe fn aclopCreateAttr() -> Ptr;
    pub safe fn aclrtProcessReport(millis: i32) -> i32;
    pub safe fn HcclGetRootInfo(info: Ptr) -> i32;
}

/// The size of the smallest physical handle.
pub const GRAIN: usize = 2 * MIB;
pub const ON_DEVICE_0: Properties = Properties([0, 0, 4, 0, 1, 0, 0, 0]);

pub fn physical() -> Ptr {
    get(|out| aclrtMallocPhysical(out, GRAIN, &ON_DEVICE_0, 0))
}

pub fn reserve(size: usize) -> Ptr {
    get(|out| aclrtReserveMemAddress(out, size, 0, 0, 0))
}

/// Maps the handle in a reservation of its own.
pub fn map(handle: Ptr) -> Result<Ptr, i32> {
    let at = reserve(GRAIN);
    attempt(|_: *mut ()| aclrtMapMem(at, GRAIN, 0, handle, 0)).map(|()| at)
}

pub fn import_handle(shareable: usize) -> Result<Ptr, i32> {
    attempt(|out| aclrtMemImportFromShareableHandle(shareable, 0, out))
}

pub fn view(at: Ptr, len: usize) -> Ptr {
    get(|out| npudHostView(at, len, out))
}

/// The byte at a host address, or `None` if reading it faults. The kernel does the reading.
pub fn peek(at: Ptr) -> Option<u8> {
    use std::io::Read;
    use std::os::fd::AsRawFd;
    let ((mut reader, writer), mut byte) = (std::io::pipe().unwrap(), [0]);
    // SAFETY: the kernel checks the address, and fails with EFAULT if it is not readable.
    let written = unsafe { libc::write(writer.as_raw_fd(), at as *const _, 1) };
    (written == 1).then(|| reader.read_exact(&mut byte).map(|()| byte[0]).unwrap())
}
