//! The table of CANN's C functions, and the structures that they take.

use std::ffi::{c_char, c_void};

/// An opaque handle or a device address. The host never dereferences either.
pub(crate) type Handle = *mut c_void;

/// A [`Handle`] that may cross threads, as CANN allows for all of its objects.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Raw(pub Handle);

// SAFETY: the pointer is only ever passed back to CANN, whose calls are thread-safe.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

/// `rtDevBinary_t`
#[repr(C)]
pub(crate) struct DevBinary {
    pub magic: u32,
    pub version: u32,
    pub data: *const c_void,
    pub length: u64,
}

/// `aclrtBinaryLoadOption` and `aclrtLaunchKernelAttr`, which have one layout
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Setting {
    pub kind: u32,
    pub value: [u32; 4],
}

/// `aclrtBinaryLoadOptions` and `aclrtLaunchKernelCfg`
#[repr(C)]
pub(crate) struct Settings {
    pub options: *mut Setting,
    pub count: usize,
}

/// `aclrtServerPid`
#[repr(C)]
pub(crate) struct ServerPid {
    pub sdid: u32,
    pub tgids: *mut i32,
    pub count: usize,
}

/// `aclrtMemcpyBatchAttr`. Each location is an id and a kind.
#[repr(C)]
pub(crate) struct BatchAttribute {
    pub dst: [u32; 2],
    pub src: [u32; 2],
    pub reserved: [u8; 16],
}

/// A function of the table, or the error that it is absent.
macro_rules! function {
    ($acl:expr, $name:ident) => {
        $acl.functions.$name.ok_or($crate::Error::Missing { function: stringify!($name) })
    };
}

/// Calls a function of the table, and turns its absence or its return code into an error.
macro_rules! call {
    ($acl:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match $acl.functions.$name {
            Some(function) => $acl.check(stringify!($name), function($($argument),*)),
            None => Err($crate::Error::Missing { function: stringify!($name) }),
        }
    };
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $returns:ty;)*) => {
        /// CANN's functions. Each may be absent, which fails only the calls that need it.
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub(crate) $name: Option<unsafe extern "C" fn($($argument: $type),*) -> $returns>,)*
        }

        impl Functions {
            /// Fills the table from `lookup`, which finds a symbol by name as `dlsym` does.
            ///
            /// # Safety
            ///
            /// Each address must be that of a function with CANN's signature and behaviour for
            /// that name, and stay valid for the rest of the process.
            pub unsafe fn resolve(lookup: impl Fn(&str) -> Option<*const c_void>) -> Self {
                Self {
                    $($name: lookup(stringify!($name)).filter(|found| !found.is_null()).map(|found| {
                        // SAFETY: the caller vouches for the signature.
                        unsafe {
                            std::mem::transmute::<
                                *const c_void,
                                unsafe extern "C" fn($($type),*) -> $returns,
                            >(found)
                        }
                    }),)*
                }
            }

            pub fn presence(&self) -> impl Iterator<Item = (&'static str, bool)> {
                [$((stringify!($name), self.$name.is_some())),*].into_iter()
            }
        }

        #[cfg(test)]
        const SIGNATURES: &[(&str, &str, &[&str])] =
            &[$((stringify!($name), stringify!($returns), &[$(stringify!($type)),*])),*];
    };
}

functions! {
    fn aclInit(config: *const c_char) -> i32;
    fn aclFinalize() -> i32;
    fn aclGetRecentErrMsg() -> *const c_char;
    fn aclrtGetSocName() -> *const c_char;
    fn aclrtGetDeviceCount(count: *mut u32) -> i32;
    fn aclrtSetDevice(device: i32) -> i32;
    fn aclrtResetDevice(device: i32) -> i32;
    fn aclrtResetDeviceForce(device: i32) -> i32;
    fn aclrtDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) -> i32;
    fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> i32;
    fn aclrtDeviceDisablePeerAccess(peer: i32) -> i32;
    fn aclrtDeviceGetBareTgid(tgid: *mut i32) -> i32;
    fn rtDeviceGetBareTgid(tgid: *mut u32) -> i32;
    fn aclrtGetLogicDevIdByUserDevId(user: i32, logical: *mut i32) -> i32;
    fn rtGetLogicDevIdByUserDevId(user: i32, logical: *mut i32) -> i32;
    fn aclrtGetPhyDevIdByUserDevId(user: i32, physical: *mut i32) -> i32;
    fn aclrtGetPhyDevIdByLogicDevId(user: i32, physical: *mut i32) -> i32;
    fn rtGetDevicePhyIdByIndex(user: u32, physical: *mut u32) -> i32;
    fn rtGetDeviceInfo(device: u32, module: i32, info: i32, value: *mut i64) -> i32;

    fn aclrtGetVersion(major: *mut i32, minor: *mut i32, patch: *mut i32) -> i32;
    fn aclsysGetVersionNum(package: *const c_char, number: *mut i32) -> i32;
    fn aclsysGetVersionStr(package: *const c_char, text: *mut c_char) -> i32;
    fn aclGetCannAttributeList(list: *mut *const i32, count: *mut usize) -> i32;
    fn aclGetCannAttribute(attribute: i32, value: *mut i32) -> i32;
    fn aclrtCheckArchCompatibility(product: *const c_char, is_compatible: *mut i32) -> i32;
    fn aclrtGetDeviceInfo(device: u32, attribute: u32, value: *mut i64) -> i32;
    fn aclrtGetDeviceCapability(device: i32, feature: u32, value: *mut i32) -> i32;
    fn aclGetDeviceCapability(device: u32, kind: u32, value: *mut i64) -> i32;
    fn aclrtGetErrorVerbose(device: i32, info: *mut c_void) -> i32;
    fn aclrtGetDeviceUtilizationRate(device: i32, utilization: *mut c_void) -> i32;

    fn aclrtCreateContext(context: *mut Handle, device: i32) -> i32;
    fn aclrtDestroyContext(context: Handle) -> i32;
    fn aclrtGetCurrentContext(context: *mut Handle) -> i32;
    fn aclrtSetCurrentContext(context: Handle) -> i32;

    fn aclrtCreateStream(stream: *mut Handle) -> i32;
    fn aclrtCreateStreamWithConfig(stream: *mut Handle, priority: u32, flags: u32) -> i32;
    fn aclrtStreamGetId(stream: Handle, id: *mut i32) -> i32;
    fn aclrtDestroyStream(stream: Handle) -> i32;
    fn aclrtDestroyStreamForce(stream: Handle) -> i32;
    fn aclrtSynchronizeStream(stream: Handle) -> i32;
    fn aclrtStreamQuery(stream: Handle, status: *mut u32) -> i32;
    fn aclrtStreamAbort(stream: Handle) -> i32;
    fn aclrtSetStreamFailureMode(stream: Handle, mode: u64) -> i32;
    fn aclrtGetThreadLastTaskId(task: *mut u32) -> i32;
    fn aclrtSetExceptionInfoCallback(callback: *const c_void) -> i32;
    fn aclrtGetDeviceIdFromExceptionInfo(info: *const c_void) -> u32;
    fn aclrtGetStreamIdFromExceptionInfo(info: *const c_void) -> u32;
    fn aclrtGetTaskIdFromExceptionInfo(info: *const c_void) -> u32;

    fn aclrtMalloc(address: *mut Handle, size: usize, policy: u32) -> i32;
    fn aclrtMallocAlign32(address: *mut Handle, size: usize, policy: u32) -> i32;
    fn aclrtFree(address: Handle) -> i32;
    fn aclrtMallocHost(address: *mut Handle, size: usize) -> i32;
    fn aclrtFreeHost(address: Handle) -> i32;
    fn aclrtHostRegister(address: Handle, size: u64, kind: u32, on_device: *mut Handle) -> i32;
    fn aclrtHostUnregister(address: Handle) -> i32;
    fn aclrtGetMemInfo(attribute: u32, free: *mut usize, total: *mut usize) -> i32;
    fn aclrtMemGetAddressRange(address: Handle, base: *mut Handle, size: *mut usize) -> i32;
    fn aclrtMemcpy(dst: Handle, dst_max: usize, src: *const c_void, count: usize, kind: u32) -> i32;
    fn aclrtMemcpyAsync(
        dst: Handle, dst_max: usize, src: *const c_void, count: usize,
        kind: u32, stream: Handle,
    ) -> i32;
    fn aclrtMemcpyBatchAsync(
        dsts: *mut Handle, dst_maxs: *mut usize, srcs: *mut Handle, sizes: *mut usize,
        count: usize, attributes: *mut BatchAttribute, firsts: *mut usize, attribute_count: usize,
        failed: *mut usize, stream: Handle,
    ) -> i32;
    fn aclrtMemset(dst: Handle, dst_max: usize, value: i32, count: usize) -> i32;
    fn aclrtMemsetAsync(
        dst: Handle, dst_max: usize, value: i32, count: usize,
        stream: Handle,
    ) -> i32;

    fn aclrtReduceAsync(
        dst: Handle, src: *const c_void, count: u64, kind: u32,
        data_type: i32, stream: Handle, reserved: Handle,
    ) -> i32;
    fn rtReduceAsync(
        dst: Handle, dst_max: u64, src: *const c_void, count: u64,
        kind: u32, data_type: u32, stream: Handle,
    ) -> i32;

    fn aclrtCreateEventExWithFlag(event: *mut Handle, flag: u32) -> i32;
    fn aclrtDestroyEvent(event: Handle) -> i32;
    fn aclrtRecordEvent(event: Handle, stream: Handle) -> i32;
    fn aclrtQueryEventStatus(event: Handle, status: *mut u32) -> i32;
    fn aclrtEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) -> i32;

    fn aclrtBinaryLoadFromData(
        data: *const c_void, length: usize, options: *const Settings, binary: *mut Handle,
    ) -> i32;
    fn aclrtBinaryGetFunction(binary: Handle, name: *const c_char, function: *mut Handle) -> i32;
    fn aclrtBinaryUnLoad(binary: Handle) -> i32;
    fn aclrtLaunchKernelWithHostArgs(
        function: Handle, blocks: u32, stream: Handle, config: Handle,
        args: Handle, args_size: usize, placeholders: Handle, placeholder_count: usize,
    ) -> i32;
    fn rtDevBinaryRegister(descriptor: *const DevBinary, binary: *mut Handle) -> i32;
    fn rtDevBinaryUnRegister(binary: Handle) -> i32;
    fn rtFunctionRegister(
        binary: Handle, stub: *const c_void, stub_name: *const c_char, symbol: *const c_void,
        mode: u32,
    ) -> i32;
    fn rtKernelLaunch(
        stub: *const c_void, blocks: u32, args: Handle, args_size: u32,
        sm_desc: Handle, stream: Handle,
    ) -> i32;
    fn aclrtLaunchKernel(
        function: Handle, blocks: u32, args: *const c_void, args_size: usize,
        stream: Handle,
    ) -> i32;
    fn aclrtLaunchKernelV2(
        function: Handle, blocks: u32, args: *const c_void, args_size: usize,
        config: Handle, stream: Handle,
    ) -> i32;
    fn aclrtLaunchKernelWithConfig(
        function: Handle, blocks: u32, stream: Handle, config: Handle,
        args: Handle, reserved: Handle,
    ) -> i32;
    fn aclrtKernelArgsInit(function: Handle, args: *mut Handle) -> i32;
    fn aclrtKernelArgsAppend(
        args: Handle, value: Handle, size: usize, parameter: *mut Handle,
    ) -> i32;
    fn aclrtKernelArgsAppendPlaceHolder(args: Handle, parameter: *mut Handle) -> i32;
    fn aclrtKernelArgsGetPlaceHolderBuffer(
        args: Handle, parameter: Handle, size: usize, buffer: *mut Handle,
    ) -> i32;
    fn aclrtKernelArgsFinalize(args: Handle) -> i32;
    fn rtConfigureCall(blocks: u32, sm_desc: Handle, stream: Handle) -> i32;
    fn rtSetupArgument(value: *const c_void, size: u32, offset: u32) -> i32;
    fn rtLaunch(stub: *const c_void) -> i32;
    fn aclrtGetHardwareSyncAddr(address: *mut Handle) -> i32;
    fn rtGetC2cCtrlAddr(address: *mut u64, size: *mut u32) -> i32;

    fn aclrtSetGroup(group: i32) -> i32;
    fn aclrtGetGroupCount(count: *mut u32) -> i32;
    fn aclrtCreateGroupInfo() -> Handle;
    fn aclrtDestroyGroupInfo(info: Handle) -> i32;
    fn aclrtGetAllGroupInfo(info: Handle) -> i32;
    fn aclrtGetGroupInfoDetail(
        info: Handle, index: i32, attribute: u32, value: Handle,
        size: usize, written: *mut usize,
    ) -> i32;

    fn aclrtProfTrace(data: Handle, size: i32, stream: Handle) -> i32;
    fn aclprofInit(folder: *const c_char, length: usize) -> i32;
    fn aclprofFinalize() -> i32;
    fn aclprofStart(config: Handle) -> i32;
    fn aclprofStop(config: Handle) -> i32;
    fn aclprofCreateConfig(
        devices: *mut u32, count: u32, metrics: u32, events: Handle,
        data: u64,
    ) -> Handle;
    fn aclprofDestroyConfig(config: Handle) -> i32;

    fn aclrtIpcMemGetExportKey(
        address: Handle, size: usize, key: *mut c_char, key_size: usize,
        flags: u64,
    ) -> i32;
    fn aclrtIpcMemSetImportPid(key: *const c_char, tgids: *mut i32, count: usize) -> i32;
    fn aclrtIpcMemImportPidInterServer(
        key: *const c_char, servers: *mut ServerPid, count: usize,
    ) -> i32;
    fn aclrtIpcMemImportByKey(address: *mut Handle, key: *const c_char, flags: u64) -> i32;
    fn aclrtIpcMemClose(key: *const c_char) -> i32;
    fn rtIpcSetMemoryName(
        address: *const c_void, size: u64, name: *mut c_char, name_size: u32,
    ) -> i32;
    fn rtIpcDestroyMemoryName(name: *const c_char) -> i32;
    fn rtSetIpcMemPid(name: *const c_char, tgids: *mut i32, count: i32) -> i32;
    fn rtSetIpcMemorySuperPodPid(
        name: *const c_char, sdid: u32, tgids: *mut i32, count: i32,
    ) -> i32;
    fn rtIpcOpenMemory(address: *mut Handle, name: *const c_char) -> i32;
    fn rtIpcCloseMemory(address: *const c_void) -> i32;

    // Not CANN's: only the simulator has them.
    fn npudSimulated() -> i32;
    fn npudHostView(address: Handle, size: usize, view: *mut *mut c_void) -> i32;
}

impl Functions {
    /// The CANN functions that the loaded libraries lack.
    pub fn missing(&self) -> Vec<&'static str> {
        self.presence()
            .filter(|&(name, present)| !present && !name.starts_with("npud"))
            .map(|(name, _)| name)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    fn abi_type(rust_type: &str) -> &str {
        if rust_type == "Handle" || rust_type.starts_with('*') { "ptr" } else { rust_type }
    }

    #[test]
    fn signatures_match_the_vendors_headers() {
        let expected: Vec<_> =
            include_str!("../abi.tsv").lines().filter(|line| !line.starts_with('#')).collect();
        let mut declared: Vec<_> = SIGNATURES
            .iter()
            .filter(|(name, ..)| !name.starts_with("npud"))
            .map(|(name, returns, arguments)| {
                let arguments: Vec<_> = arguments.iter().map(|each| abi_type(each)).collect();
                format!("{name}\t{}\t{}", abi_type(returns), arguments.join(",")).trim().to_owned()
            })
            .collect();
        declared.sort();
        assert_eq!(declared, expected);
    }

    #[test]
    fn layouts_match_the_vendors_headers() {
        assert_eq!(size_of::<DevBinary>(), 24);
        assert_eq!((offset_of!(DevBinary, data), offset_of!(DevBinary, length)), (8, 16));
        assert_eq!((size_of::<Setting>(), offset_of!(Setting, value)), (20, 4));
        assert_eq!((size_of::<Settings>(), offset_of!(Settings, count)), (16, 8));
        assert_eq!((size_of::<BatchAttribute>(), offset_of!(BatchAttribute, src)), (32, 8));
        assert_eq!(size_of::<ServerPid>(), 24);
        assert_eq!((offset_of!(ServerPid, tgids), offset_of!(ServerPid, count)), (8, 16));
    }
}
