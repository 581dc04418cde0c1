//! The exported functions, by name.

use std::ffi::c_void;

use npud_shim::{Result, ensure};

use super::kernel::{args, binary, launch};
use super::memory::{basic, bulk, ipc, shareable, virtual_memory};
use super::runtime::{
    device, event, exception, group, numbers, options, properties, signal, stream,
};
use super::{operator, profiler, unmodelled};
use crate::Cann;
use crate::sim::Sim;

const ADDED_AFTER_8_5: &[&str] = &[
    "aclrtGetPhyDevIdByUserDevId",
    "aclrtMemGetAddressRange",
    "aclrtMemcpyBatchAsyncV2",
    "aclrtMemcpyBatchV2",
];

const ADDED_AFTER_8_1: &[&str] = &[
    "aclrtGetPhyDevIdByLogicDevId",
    "aclrtGetLogicDevIdByUserDevId",
    "aclrtReduceAsync",
    "aclrtBinaryLoadFromData",
    "aclrtLaunchKernelV2",
    "aclrtLaunchKernelWithHostArgs",
    "aclrtGetHardwareSyncAddr",
    "aclrtProfTrace",
    "aclrtGetThreadLastTaskId",
    "aclrtIpcMemGetExportKey",
    "aclrtIpcMemSetImportPid",
    "aclrtIpcMemImportByKey",
    "aclrtIpcMemClose",
    "aclrtIpcMemImportPidInterServer",
    "aclrtCreateNotify",
    "aclrtDestroyNotify",
    "aclrtRecordNotify",
    "aclrtWaitAndResetNotify",
    "aclrtNotifyGetExportKey",
    "aclrtNotifySetImportPid",
    "aclrtNotifyImportByKey",
    "aclrtValueWait",
    "aclrtValueWrite",
    "aclrtGetDeviceInfo",
    "aclsysGetVersionNum",
    "aclsysGetVersionStr",
    "aclrtMemcpyBatch",
    "aclrtMemcpyBatchAsync",
    "aclrtMemExportToShareableHandleV2",
    "aclrtMemSetPidToShareableHandleV2",
    "aclrtMemImportFromShareableHandleV2",
    "aclrtMemSetAccess",
    "aclrtMemGetAccess",
    "aclrtMemRetainAllocationHandle",
    "aclrtMemGetAllocationPropertiesFromHandle",
];

/// The functions that run through `call`, and so take injected faults.
fn find_modelled(name: &str) -> Option<*const c_void> {
    let modules = [
        args::find,
        basic::find,
        binary::find,
        bulk::find,
        shareable::find,
        device::find,
        event::find,
        exception::find,
        group::find,
        ipc::find,
        launch::find,
        operator::find,
        options::find,
        profiler::find,
        properties::find,
        signal::find,
        stream::find,
        virtual_memory::find,
    ];
    // The functions that return something other than a CANN code are not in an `exports!` block.
    match name {
        "aclrtGetSocName" => Some(device::aclrtGetSocName as _),
        "aclrtCreateGroupInfo" => Some(group::aclrtCreateGroupInfo as _),
        "aclprofCreateConfig" => Some(profiler::aclprofCreateConfig as _),
        "aclCreateTensor" => Some(operator::aclCreateTensor as _),
        _ => modules.iter().find_map(|find| find(name)),
    }
}

fn find(name: &str) -> Option<*const c_void> {
    match name {
        "aclAppLog" => Some(super::aclAppLog as _),
        "aclGetRecentErrMsg" => Some(super::aclGetRecentErrMsg as _),
        "aclrtGetLastError" => Some(super::aclrtGetLastError as _),
        "aclrtPeekAtLastError" => Some(super::aclrtPeekAtLastError as _),
        "aclrtGetDeviceIdFromExceptionInfo" => {
            Some(exception::aclrtGetDeviceIdFromExceptionInfo as _)
        }
        "aclrtGetStreamIdFromExceptionInfo" => {
            Some(exception::aclrtGetStreamIdFromExceptionInfo as _)
        }
        "aclrtGetTaskIdFromExceptionInfo" => Some(exception::aclrtGetTaskIdFromExceptionInfo as _),
        "aclrtGetErrorCodeFromExceptionInfo" => {
            Some(exception::aclrtGetErrorCodeFromExceptionInfo as _)
        }
        "npudSimulated" => Some(super::npudSimulated as _),
        "aclDataTypeSize" => Some(numbers::aclDataTypeSize as _),
        "aclFloat16ToFloat" => Some(numbers::aclFloat16ToFloat as _),
        "aclFloatToFloat16" => Some(numbers::aclFloatToFloat16 as _),
        _ => find_modelled(name).or_else(|| unmodelled::find(name)),
    }
}

/// Like `dlsym` on the linked-in simulator. It hides what the simulated release of CANN lacks.
pub fn symbol(name: &str) -> Option<*const c_void> {
    let is_hidden = (ADDED_AFTER_8_5.contains(&name) && Sim::cann() != Cann::V9_1)
        || (ADDED_AFTER_8_1.contains(&name) && Sim::cann() == Cann::V8_1);
    find(name).filter(|_| !is_hidden)
}

/// The shared library cannot hide a symbol, so as CANN 8.5 it refuses the call.
pub(super) fn check_released(function: &str, cann: Cann) -> Result {
    let exists = cann != Cann::V8_5 || !ADDED_AFTER_8_5.contains(&function);
    ensure!(exists, RT_FEATURE_NOT_SUPPORT, "CANN 8.5 does not have this function");
    Ok(())
}

/// The function table of the linked-in simulator. Call [`install`](crate::install) first.
pub fn functions() -> npud_acl::Functions {
    // SAFETY: these are this crate's own functions, written to CANN's signatures.
    unsafe { npud_acl::Functions::resolve(symbol) }
}

pub(crate) fn takes_faults(name: &str) -> bool {
    find_modelled(name).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_function_that_an_old_release_lacks_exists_in_later_releases() {
        for name in [super::ADDED_AFTER_8_1, super::ADDED_AFTER_8_5].concat() {
            assert!(super::find(name).is_some(), "{name}");
        }
    }
}
