//! The exported functions, by name.

use std::ffi::c_void;

use super::{args, device, group, ipc, kernel, launch, memory, profiler, stream};
use crate::Cann;
use crate::sim::Sim;

macro_rules! find {
    ($name:expr, [$($module:ident::$function:ident,)*]) => {
        match $name {
            $(stringify!($function) => Some($module::$function as *const c_void),)*
            _ => None,
        }
    };
}

fn in_every_cann(name: &str) -> Option<*const c_void> {
    find!(
        name,
        [
            super::aclGetRecentErrMsg,
            super::npudSimulated,
            device::aclInit,
            device::aclFinalize,
            device::aclrtGetSocName,
            device::aclrtGetDeviceCount,
            device::aclrtSetDevice,
            device::aclrtResetDevice,
            device::aclrtGetDevice,
            device::aclrtDeviceCanAccessPeer,
            device::aclrtDeviceEnablePeerAccess,
            device::aclrtDeviceDisablePeerAccess,
            device::aclrtDeviceGetBareTgid,
            device::rtDeviceGetBareTgid,
            device::rtGetLogicDevIdByUserDevId,
            device::rtGetDevicePhyIdByIndex,
            device::rtGetDeviceInfo,
            device::aclrtCreateContext,
            device::aclrtDestroyContext,
            device::aclrtSetCurrentContext,
            device::aclrtGetCurrentContext,
            stream::aclrtCreateStream,
            stream::aclrtCreateStreamWithConfig,
            stream::aclrtStreamGetId,
            stream::aclrtDestroyStream,
            stream::aclrtDestroyStreamForce,
            stream::aclrtSynchronizeStream,
            stream::aclrtStreamQuery,
            stream::aclrtStreamAbort,
            stream::aclrtSetStreamFailureMode,
            stream::aclrtCreateEventExWithFlag,
            stream::aclrtDestroyEvent,
            stream::aclrtRecordEvent,
            stream::aclrtQueryEventStatus,
            stream::aclrtEventElapsedTime,
            memory::npudHostView,
            memory::aclrtMalloc,
            memory::aclrtMallocAlign32,
            memory::aclrtFree,
            memory::aclrtMallocHost,
            memory::aclrtFreeHost,
            memory::aclrtHostRegister,
            memory::aclrtHostUnregister,
            memory::aclrtGetMemInfo,
            memory::aclrtMemcpy,
            memory::aclrtMemcpyAsync,
            memory::aclrtMemset,
            memory::aclrtMemsetAsync,
            memory::rtReduceAsync,
            kernel::aclrtBinaryGetFunction,
            kernel::aclrtBinaryUnLoad,
            kernel::rtDevBinaryRegister,
            kernel::rtDevBinaryUnRegister,
            kernel::rtFunctionRegister,
            launch::aclrtLaunchKernel,
            launch::aclrtLaunchKernelWithConfig,
            launch::rtKernelLaunch,
            launch::rtConfigureCall,
            launch::rtSetupArgument,
            launch::rtLaunch,
            launch::rtGetC2cCtrlAddr,
            args::aclrtKernelArgsInit,
            args::aclrtKernelArgsAppend,
            args::aclrtKernelArgsAppendPlaceHolder,
            args::aclrtKernelArgsGetPlaceHolderBuffer,
            args::aclrtKernelArgsFinalize,
            group::aclrtSetGroup,
            group::aclrtGetGroupCount,
            group::aclrtCreateGroupInfo,
            group::aclrtDestroyGroupInfo,
            group::aclrtGetAllGroupInfo,
            group::aclrtGetGroupInfoDetail,
            profiler::aclprofInit,
            profiler::aclprofCreateConfig,
            profiler::aclprofStart,
            profiler::aclprofStop,
            profiler::aclprofDestroyConfig,
            profiler::aclprofFinalize,
            ipc::rtIpcSetMemoryName,
            ipc::rtIpcDestroyMemoryName,
            ipc::rtIpcOpenMemory,
            ipc::rtIpcCloseMemory,
            ipc::rtSetIpcMemPid,
            ipc::rtSetIpcMemorySuperPodPid,
        ]
    )
}

fn absent_from_8_1(name: &str) -> Option<*const c_void> {
    find!(
        name,
        [
            device::aclrtGetPhyDevIdByUserDevId,
            device::aclrtGetPhyDevIdByLogicDevId,
            device::aclrtGetLogicDevIdByUserDevId,
            memory::aclrtMemGetAddressRange,
            memory::aclrtReduceAsync,
            kernel::aclrtBinaryLoadFromData,
            launch::aclrtLaunchKernelV2,
            launch::aclrtLaunchKernelWithHostArgs,
            launch::aclrtGetHardwareSyncAddr,
            profiler::aclrtProfTrace,
            ipc::aclrtIpcMemGetExportKey,
            ipc::aclrtIpcMemSetImportPid,
            ipc::aclrtIpcMemImportByKey,
            ipc::aclrtIpcMemClose,
            ipc::aclrtIpcMemImportPidInterServer,
        ]
    )
}

/// Like `dlsym` on the linked-in simulator. Under CANN 8.1 it hides what that release lacks.
pub fn symbol(name: &str) -> Option<*const c_void> {
    in_every_cann(name).or_else(|| absent_from_8_1(name).filter(|_| Sim::cann() != Cann::V8_1))
}

/// The function table of the linked-in simulator. Call [`install`](crate::install) first.
pub fn functions() -> npud_acl::Functions {
    // SAFETY: these are this crate's own functions, written to CANN's signatures.
    unsafe { npud_acl::Functions::resolve(symbol) }
}

pub(crate) fn takes_faults(name: &str) -> bool {
    let exists = in_every_cann(name).or(absent_from_8_1(name)).is_some();
    exists && !matches!(name, "aclGetRecentErrMsg" | "npudSimulated")
}
