//! Functions that programs must find when they load, but that the simulator does not model.
//!
//! Each one fails, and leaves its name for `aclGetRecentErrMsg`. None reads its arguments, which
//! the C ABI allows, and none starts the simulator, because some run while a library loads.

use std::ffi::{c_char, c_void};

use npud_shim::{code, failure};

use super::{c_bytes, report};

const HCCL_NOT_SUPPORTED: i32 = 5;

fn refuse(function: &str, what: &str) -> i32 {
    report(function, failure!(API_NOT_SUPPORT, "npud's simulator does not model {what}"))
}

macro_rules! unmodelled {
    ($($type:ty = $value:expr => { $($name:ident)* })*) => {
        $($(
            #[unsafe(no_mangle)]
            extern "C" fn $name() -> $type {
                refuse(stringify!($name), "this function");
                $value
            }
        )*)*

        pub(super) fn find(name: &str) -> Option<*const c_void> {
            match name {
                $($(stringify!($name) => Some($name as _),)*)*
                "aclopCompileAndExecute" => Some(aclopCompileAndExecute as _),
                _ => None,
            }
        }
    };
}

// The code is not 207000, which torch_npu often turns into a warning.
unmodelled! {
    i32 = code::API_NOT_SUPPORT => {
        aclDestroyDataBuffer aclGetTensorDescDimV2 aclSetTensorFormat aclSetTensorPlaceMent
        aclSetTensorShape aclmdlFinalizeDump aclmdlInitDump aclmdlSetDump aclopSetAttrBool
        aclopSetAttrDataType aclopSetAttrFloat aclopSetAttrInt aclopSetAttrListBool
        aclopSetAttrListFloat aclopSetAttrListInt aclopSetAttrListListInt aclopSetAttrString
        aclrtGetFunctionAddr aclrtNotifyGetExportKey aclrtNotifyImportByKey
        aclrtNotifySetImportPid aclrtProcessReport aclrtStreamStop
        aclSetCompileopt
    }
    i32 = HCCL_NOT_SUPPORTED => {
        HcclAllGather HcclAllReduce HcclBroadcast HcclCommDestroy HcclCommInitAll
        HcclCommInitRootInfo HcclGetRootInfo HcclRecv HcclReduceScatter HcclSend
    }
    // An error of the profiler, or an undefined format or data type.
    i32 = -1 => {
        MsprofRegisterCallback MsprofReportAdditionalInfo MsprofReportApi MsprofReportCompactInfo
        aclGetTensorDescFormat aclGetTensorDescType
    }
    // A null pointer, or no count.
    usize = 0 => {
        MsprofGetHashId MsprofSysCycleTime aclCreateDataBuffer aclCreateTensorDesc
        aclGetTensorDescNumDims aclopCreateAttr
    }
    () = () => { aclDestroyTensorDesc aclSetTensorDescName aclopDestroyAttr }
}

/// This is where a framework ends up for each operator, so the message names the operator too.
#[unsafe(no_mangle)]
unsafe extern "C" fn aclopCompileAndExecute(operator: *const c_char) -> i32 {
    // SAFETY: `operator` is null or a C string.
    let operator = String::from_utf8_lossy(unsafe { c_bytes(operator) }.unwrap_or_default());
    refuse("aclopCompileAndExecute", &format!("the operator {operator}"))
}
