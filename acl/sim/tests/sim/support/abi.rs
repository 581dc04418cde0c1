//! The C functions, declared anew from CANN's headers, and short ways to call them.
//!
//! They are declared safe to keep the tests readable. Every host pointer that a test passes is
//! null or points to a live value of the stated size.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{null, null_mut};

pub type Ptr = usize;

#[repr(C)]
pub struct DevBinary(pub u32, pub u32, pub *const u8, pub u64);
#[repr(C)]
pub struct LoadOptions(pub *const [u32; 5], pub usize);
#[repr(C)]
pub struct LaunchConfig(pub *const [u32; 5], pub usize);
#[repr(C)]
pub struct ServerPid(pub u32, pub *const i32, pub usize);

unsafe extern "C" {
    pub safe fn npudSimulated() -> i32;
    pub safe fn npudHostView(address: usize, size: usize, view: *mut usize) -> i32;
    pub safe fn aclInit(config: *const c_char) -> i32;
    pub safe fn aclFinalize() -> i32;
    safe fn aclGetRecentErrMsg() -> *const c_char;
    safe fn aclrtGetSocName() -> *const c_char;
    pub safe fn aclrtGetDeviceCount(count: *mut u32) -> i32;
    pub safe fn aclrtSetDevice(device: i32) -> i32;
    pub safe fn aclrtResetDevice(device: i32) -> i32;
    pub safe fn aclrtResetDeviceForce(device: i32) -> i32;
    pub safe fn aclrtGetDevice(device: *mut i32) -> i32;
    pub safe fn aclrtDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) -> i32;
    pub safe fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> i32;
    pub safe fn aclrtDeviceDisablePeerAccess(peer: i32) -> i32;
    pub safe fn aclrtDeviceGetBareTgid(tgid: *mut i32) -> i32;
    pub safe fn rtDeviceGetBareTgid(tgid: *mut u32) -> i32;
    pub safe fn aclrtGetPhyDevIdByUserDevId(user: i32, id: *mut i32) -> i32;
    pub safe fn aclrtGetPhyDevIdByLogicDevId(user: i32, id: *mut i32) -> i32;
    pub safe fn aclrtGetLogicDevIdByUserDevId(user: i32, id: *mut i32) -> i32;
    pub safe fn rtGetLogicDevIdByUserDevId(user: i32, id: *mut i32) -> i32;
    pub safe fn rtGetDevicePhyIdByIndex(user: u32, id: *mut u32) -> i32;
    pub safe fn rtGetDeviceInfo(device: u32, module: i32, info: i32, value: *mut i64) -> i32;
    pub safe fn aclrtCreateContext(context: *mut Ptr, device: i32) -> i32;
    pub safe fn aclrtDestroyContext(context: Ptr) -> i32;
    pub safe fn aclrtSetCurrentContext(context: Ptr) -> i32;
    pub safe fn aclrtGetCurrentContext(context: *mut Ptr) -> i32;
    pub safe fn aclrtCreateStream(stream: *mut Ptr) -> i32;
    pub safe fn aclrtDestroyStream(stream: Ptr) -> i32;
    pub safe fn aclrtDestroyStreamForce(stream: Ptr) -> i32;
    pub safe fn aclrtSynchronizeStream(stream: Ptr) -> i32;
    pub safe fn aclrtStreamQuery(stream: Ptr, status: *mut u32) -> i32;
    pub safe fn aclrtStreamAbort(stream: Ptr) -> i32;
    pub safe fn aclrtSetStreamFailureMode(stream: Ptr, mode: u64) -> i32;
    pub safe fn aclrtMalloc(out: *mut Ptr, size: usize, policy: u32) -> i32;
    pub safe fn aclrtMallocAlign32(out: *mut Ptr, size: usize, policy: u32) -> i32;
    pub safe fn aclrtFree(memory: Ptr) -> i32;
    pub safe fn aclrtMallocHost(out: *mut Ptr, size: usize) -> i32;
    pub safe fn aclrtFreeHost(memory: Ptr) -> i32;
    pub safe fn aclrtHostRegister(memory: Ptr, size: usize, kind: u32, out: *mut Ptr) -> i32;
    pub safe fn aclrtHostUnregister(memory: Ptr) -> i32;
    pub safe fn aclrtGetMemInfo(attr: u32, free: *mut usize, total: *mut usize) -> i32;
    pub safe fn aclrtMemGetAddressRange(at: Ptr, base: *mut Ptr, size: *mut usize) -> i32;
    pub safe fn aclrtMemcpy(to: Ptr, max: usize, from: Ptr, len: usize, kind: u32) -> i32;
    pub safe fn aclrtMemcpyAsync(
        to: Ptr,
        max: usize,
        from: Ptr,
        len: usize,
        kind: u32,
        stream: Ptr,
    ) -> i32;
    pub safe fn aclrtMemset(to: Ptr, max: usize, value: i32, len: usize) -> i32;
    pub safe fn aclrtMemsetAsync(to: Ptr, max: usize, value: i32, len: usize, stream: Ptr) -> i32;
    pub safe fn aclrtReduceAsync(
        to: Ptr,
        from: Ptr,
        len: u64,
        kind: u32,
        data_type: i32,
        stream: Ptr,
        reserved: Ptr,
    ) -> i32;
    pub safe fn rtReduceAsync(
        to: Ptr,
        max: u64,
        from: Ptr,
        len: u64,
        kind: u32,
        data_type: u32,
        stream: Ptr,
    ) -> i32;
    pub safe fn aclrtCreateEventExWithFlag(event: *mut Ptr, flags: u32) -> i32;
    pub safe fn aclrtDestroyEvent(event: Ptr) -> i32;
    pub safe fn aclrtRecordEvent(event: Ptr, stream: Ptr) -> i32;
    pub safe fn aclrtQueryEventStatus(event: Ptr, status: *mut u32) -> i32;
    pub safe fn aclrtEventElapsedTime(millis: *mut f32, start: Ptr, end: Ptr) -> i32;
    pub safe fn aclrtBinaryLoadFromData(
        data: *const u8,
        len: usize,
        options: *const LoadOptions,
        out: *mut Ptr,
    ) -> i32;
    pub safe fn aclrtBinaryGetFunction(binary: Ptr, name: *const c_char, out: *mut Ptr) -> i32;
    pub safe fn aclrtBinaryUnLoad(binary: Ptr) -> i32;
    pub safe fn aclrtLaunchKernelWithHostArgs(
        function: Ptr,
        blocks: u32,
        stream: Ptr,
        config: Ptr,
        args: Ptr,
        len: usize,
        placeholders: Ptr,
        count: usize,
    ) -> i32;
    pub safe fn rtDevBinaryRegister(binary: *const DevBinary, out: *mut Ptr) -> i32;
    pub safe fn rtDevBinaryUnRegister(binary: Ptr) -> i32;
    pub safe fn rtFunctionRegister(
        binary: Ptr,
        stub: Ptr,
        name: *const c_char,
        symbol: *const c_char,
        mode: u32,
    ) -> i32;
    pub safe fn rtGetFunctionByName(name: *const c_char, stub: *mut Ptr) -> i32;
    pub safe fn rtKernelLaunch(
        stub: Ptr,
        blocks: u32,
        args: Ptr,
        len: u32,
        sm: Ptr,
        stream: Ptr,
    ) -> i32;
    pub safe fn aclrtLaunchKernel(
        function: Ptr,
        blocks: u32,
        args: Ptr,
        len: usize,
        stream: Ptr,
    ) -> i32;
    pub safe fn aclrtLaunchKernelV2(
        function: Ptr,
        blocks: u32,
        args: Ptr,
        len: usize,
        config: Ptr,
        stream: Ptr,
    ) -> i32;
    pub safe fn aclrtLaunchKernelWithConfig(
        function: Ptr,
        blocks: u32,
        stream: Ptr,
        config: Ptr,
        args: Ptr,
        reserved: Ptr,
    ) -> i32;
    pub safe fn aclrtKernelArgsInit(function: Ptr, args: *mut Ptr) -> i32;
    pub safe fn aclrtKernelArgsAppend(args: Ptr, value: Ptr, len: usize, param: *mut Ptr) -> i32;
    pub safe fn aclrtKernelArgsAppendPlaceHolder(args: Ptr, param: *mut Ptr) -> i32;
    pub safe fn aclrtKernelArgsGetPlaceHolderBuffer(
        args: Ptr,
        param: Ptr,
        len: usize,
        buffer: *mut Ptr,
    ) -> i32;
    pub safe fn aclrtKernelArgsFinalize(args: Ptr) -> i32;
    pub safe fn rtConfigureCall(blocks: u32, sm: Ptr, stream: Ptr) -> i32;
    pub safe fn rtSetupArgument(value: Ptr, len: u32, offset: u32) -> i32;
    pub safe fn rtLaunch(stub: Ptr) -> i32;
    pub safe fn rtGetC2cCtrlAddr(address: *mut Ptr, len: *mut u32) -> i32;
    pub safe fn aclrtGetHardwareSyncAddr(address: *mut Ptr) -> i32;
    pub safe fn aclrtSetGroup(id: i32) -> i32;
    pub safe fn aclrtGetGroupCount(count: *mut u32) -> i32;
    pub safe fn aclrtCreateGroupInfo() -> Ptr;
    pub safe fn aclrtDestroyGroupInfo(info: Ptr) -> i32;
    pub safe fn aclrtGetAllGroupInfo(info: Ptr) -> i32;
    pub safe fn aclrtGetGroupInfoDetail(
        info: Ptr,
        index: i32,
        attr: u32,
        value: *mut u32,
        room: usize,
        len: *mut usize,
    ) -> i32;
    pub safe fn aclrtCreateStreamWithConfig(stream: *mut Ptr, priority: u32, flags: u32) -> i32;
    pub safe fn aclrtStreamGetId(stream: Ptr, id: *mut i32) -> i32;
    pub safe fn aclrtProfTrace(data: Ptr, len: i32, stream: Ptr) -> i32;
    pub safe fn aclprofInit(path: *const u8, len: usize) -> i32;
    pub safe fn aclprofCreateConfig(
        devices: *const u32,
        count: u32,
        metrics: u32,
        events: Ptr,
        data_types: u64,
    ) -> Ptr;
    pub safe fn aclprofStart(config: Ptr) -> i32;
    pub safe fn aclprofStop(config: Ptr) -> i32;
    pub safe fn aclprofDestroyConfig(config: Ptr) -> i32;
    pub safe fn aclprofFinalize() -> i32;
    pub safe fn rtIpcSetMemoryName(memory: Ptr, len: u64, name: *mut c_char, room: u32) -> i32;
    pub safe fn rtIpcDestroyMemoryName(name: *const c_char) -> i32;
    pub safe fn rtIpcOpenMemory(out: *mut Ptr, name: *const c_char) -> i32;
    pub safe fn rtIpcCloseMemory(memory: Ptr) -> i32;
    pub safe fn rtSetIpcMemPid(name: *const c_char, pids: *const i32, count: i32) -> i32;
    pub safe fn rtSetIpcMemorySuperPodPid(
        name: *const c_char,
        sdid: u32,
        pids: *const i32,
        count: i32,
    ) -> i32;
    pub safe fn aclrtIpcMemGetExportKey(
        memory: Ptr,
        len: usize,
        key: *mut c_char,
        room: usize,
        flags: u64,
    ) -> i32;
    pub safe fn aclrtIpcMemSetImportPid(key: *const c_char, pids: *const i32, count: usize) -> i32;
    pub safe fn aclrtIpcMemImportByKey(out: *mut Ptr, key: *const c_char, flags: u64) -> i32;
    pub safe fn aclrtIpcMemClose(key: *const c_char) -> i32;
    pub safe fn aclrtIpcMemImportPidInterServer(
        key: *const c_char,
        servers: *const ServerPid,
        count: usize,
    ) -> i32;
}

pub const MIB: usize = 1 << 20;
pub const HUGE_ONLY: u32 = 1;
pub const NORMAL_ONLY: u32 = 2;
pub const BY_POINTERS: u32 = 4;

#[track_caller]
pub fn ok(code: i32) {
    assert_eq!(code, 0, "{:?}", message());
}

/// The output of a call, or its code.
pub fn attempt<T: Default>(call: impl FnOnce(*mut T) -> i32) -> Result<T, i32> {
    let mut value = T::default();
    match call(&raw mut value) {
        0 => Ok(value),
        code => Err(code),
    }
}

#[track_caller]
pub fn get<T: Default>(call: impl FnOnce(*mut T) -> i32) -> T {
    let mut value = T::default();
    ok(call(&raw mut value));
    value
}

fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the simulator returns null or a C string.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.map(|text| text.to_string_lossy().into_owned())
}

pub fn message() -> Option<String> {
    text(aclGetRecentErrMsg())
}

pub fn soc_name() -> Option<String> {
    text(aclrtGetSocName())
}

pub fn address<T>(values: &[T]) -> Ptr {
    values.as_ptr().expose_provenance()
}

pub fn malloc(size: usize) -> Ptr {
    get(|out| aclrtMalloc(out, size, 0))
}

/// Whole pages that can be exported.
pub fn pages(size: usize) -> Ptr {
    get(|out| aclrtMallocAlign32(out, size, NORMAL_ONLY))
}

pub fn pinned(size: usize) -> Ptr {
    get(|out| aclrtMallocHost(out, size))
}

pub fn free_memory() -> usize {
    get(|free| aclrtGetMemInfo(1, free, &mut 0))
}

pub fn write(to: Ptr, bytes: &[u8]) -> i32 {
    aclrtMemcpy(to, bytes.len(), address(bytes), bytes.len(), 1)
}

pub fn read(from: Ptr, len: usize) -> Result<Vec<u8>, i32> {
    let mut bytes = vec![0; len];
    match aclrtMemcpy(bytes.as_mut_ptr().expose_provenance(), len, from, len, 2) {
        0 => Ok(bytes),
        code => Err(code),
    }
}

pub fn copy_async(to: Ptr, from: Ptr, len: usize, stream: Ptr) -> i32 {
    aclrtMemcpyAsync(to, len, from, len, BY_POINTERS, stream)
}

pub fn new_context(device: i32) -> Ptr {
    get(|out| aclrtCreateContext(out, device))
}

pub fn new_stream() -> Ptr {
    get(|out| aclrtCreateStream(out))
}

pub fn new_event() -> Ptr {
    get(|out| aclrtCreateEventExWithFlag(out, 8))
}

pub fn is_idle(stream: Ptr) -> Result<bool, i32> {
    attempt(|out| aclrtStreamQuery(stream, out)).map(|status| status == 0)
}

pub fn is_reached(event: Ptr) -> Result<bool, i32> {
    attempt(|out| aclrtQueryEventStatus(event, out)).map(|status| status == 1)
}

pub fn device_info(device: u32, module: i32, info: i32) -> u32 {
    get(|out| rtGetDeviceInfo(device, module, info, out)).try_into().unwrap()
}

pub fn load(object: &[u8]) -> Result<Ptr, i32> {
    attempt(|out| aclrtBinaryLoadFromData(object.as_ptr(), object.len(), null(), out))
}

/// A loaded module.
#[derive(Clone, Copy)]
pub struct Kernels(pub Ptr);

impl Kernels {
    /// Sets device 0, and loads the built-in twins on it.
    pub fn on_device_0() -> Self {
        ok(aclrtSetDevice(0));
        Self(load(&npud_sim::kernel_object()).unwrap())
    }

    pub fn function(self, name: &CStr) -> Ptr {
        get(|out| aclrtBinaryGetFunction(self.0, name.as_ptr(), out))
    }

    pub fn launch(self, name: &CStr, args: &[usize], stream: Ptr) -> i32 {
        let (function, len) = (self.function(name), size_of_val(args));
        aclrtLaunchKernelWithHostArgs(function, 1, stream, 0, address(args), len, 0, 0)
    }

    /// A new stream on which nothing will ever complete.
    pub fn hung_stream(self) -> Ptr {
        let stream = new_stream();
        ok(self.launch(c"hang", &[0], stream));
        stream
    }
}

pub fn export_with(flags: u64, memory: Ptr, len: usize) -> Result<CString, i32> {
    let mut name = [0xFF_u8; 65];
    match aclrtIpcMemGetExportKey(memory, len, name.as_mut_ptr().cast(), name.len(), flags) {
        0 => Ok(CStr::from_bytes_until_nul(&name).unwrap().to_owned()),
        code => Err(code),
    }
}

pub fn export(memory: Ptr, len: usize) -> Result<CString, i32> {
    export_with(0, memory, len)
}

pub fn allow(name: &CStr, tgid: u32) -> i32 {
    rtSetIpcMemPid(name.as_ptr(), &tgid.cast_signed(), 1)
}

pub fn open(name: &CStr) -> Result<Ptr, i32> {
    attempt(|out| rtIpcOpenMemory(out, name.as_ptr()))
}

pub fn range_of(at: Ptr) -> (Ptr, usize) {
    let base = get(|out| aclrtMemGetAddressRange(at, out, null_mut()));
    (base, get(|out| aclrtMemGetAddressRange(at, null_mut(), out)))
}

/// The code with which CANN refuses to open an IPC name.
pub const REFUSED: i32 = 507899;

/// Sets device 0, and exports the first `len` bytes of a page full of sevens.
pub fn named_page(len: usize) -> (Ptr, CString) {
    ok(aclrtSetDevice(0));
    let page = pages(4096);
    ok(aclrtMemset(page, 4096, 7, 4096));
    (page, export(page, len).unwrap())
}
