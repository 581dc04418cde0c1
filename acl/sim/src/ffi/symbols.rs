//! The exported functions, by name.

use std::ffi::c_void;

use super::{args, device, group, ipc, kernel, launch, memory, profiler, stream};
use crate::Cann;
use crate::sim::Sim;

const ABSENT_FROM_8_1: [&str; 15] = [
    "aclrtGetPhyDevIdByUserDevId",
    "aclrtGetPhyDevIdByLogicDevId",
    "aclrtGetLogicDevIdByUserDevId",
    "aclrtMemGetAddressRange",
    "aclrtReduceAsync",
    "aclrtBinaryLoadFromData",
    "aclrtLaunchKernelV2",
    "aclrtLaunchKernelWithHostArgs",
    "aclrtGetHardwareSyncAddr",
    "aclrtProfTrace",
    "aclrtIpcMemGetExportKey",
    "aclrtIpcMemSetImportPid",
    "aclrtIpcMemImportByKey",
    "aclrtIpcMemClose",
    "aclrtIpcMemImportPidInterServer",
];

fn find(name: &str) -> Option<*const c_void> {
    let modules = [
        args::find,
        device::find,
        group::find,
        ipc::find,
        kernel::find,
        launch::find,
        memory::find,
        profiler::find,
        stream::find,
    ];
    // The functions that return something other than a CANN code are not in an `exports!` block.
    match name {
        "aclGetRecentErrMsg" => Some(super::aclGetRecentErrMsg as _),
        "npudSimulated" => Some(super::npudSimulated as _),
        "aclrtGetSocName" => Some(device::aclrtGetSocName as _),
        "aclrtCreateGroupInfo" => Some(group::aclrtCreateGroupInfo as _),
        "aclprofCreateConfig" => Some(profiler::aclprofCreateConfig as _),
        _ => modules.iter().find_map(|find| find(name)),
    }
}

/// Like `dlsym` on the linked-in simulator. Under CANN 8.1 it hides what that release lacks.
pub fn symbol(name: &str) -> Option<*const c_void> {
    find(name).filter(|_| !ABSENT_FROM_8_1.contains(&name) || Sim::cann() != Cann::V8_1)
}

/// The function table of the linked-in simulator. Call [`install`](crate::install) first.
pub fn functions() -> npud_acl::Functions {
    // SAFETY: these are this crate's own functions, written to CANN's signatures.
    unsafe { npud_acl::Functions::resolve(symbol) }
}

pub(crate) fn takes_faults(name: &str) -> bool {
    find(name).is_some() && !matches!(name, "aclGetRecentErrMsg" | "npudSimulated")
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_function_that_8_1_lacks_exists_in_later_releases() {
        for name in super::ABSENT_FROM_8_1 {
            assert!(super::find(name).is_some(), "{name}");
        }
    }
}
