//! What a CANN call can report.

use code::*;

/// The result of a CANN call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a CANN call failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The function returned an error code.
    #[error("{function} failed with {code} ({}){}{message}", code::name(*.code),
        if .message.is_empty() { "" } else { ": " })]
    Call {
        function: &'static str,
        code: i32,
        /// CANN's own message, which may be empty.
        message: String,
    },
    /// The loaded libraries lack the function.
    #[error("this CANN has no {function}")]
    Missing { function: &'static str },
    /// The launch path cannot deliver this call. `sizes` are the call's size and the path's limit.
    #[error("{function}, which cannot carry {what}")]
    CannotCarry { function: &'static str, what: String, sizes: Option<(usize, usize)> },
    /// The wrapper refused its arguments, or what CANN returned.
    #[error("{0}")]
    Unusable(&'static str),
}

impl Error {
    /// CANN's return code, if the call was made.
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }

    fn is_one_of(&self, codes: &[i32]) -> bool {
        self.code().is_some_and(|code| codes.contains(&code))
    }

    /// Whether this chip or this CANN does not support the call at all.
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Missing { .. })
            || self.is_one_of(&[RT_FEATURE_NOT_SUPPORT, API_NOT_SUPPORT, FEATURE_UNSUPPORTED])
    }

    /// Whether the wrapper could not enter its context, and so never made the call itself.
    pub fn was_not_tried(&self) -> bool {
        matches!(self, Self::Call { function: "aclrtSetCurrentContext", .. })
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.is_one_of(&[RT_MEMORY_ALLOCATION, RT_DEVICE_OOM, BAD_ALLOC])
    }

    /// Whether memory, streams, events or a similar resource has run out.
    pub fn is_out_of_resources(&self) -> bool {
        self.is_out_of_memory()
            || self.is_one_of(&[
                RT_RESOURCE_ALLOC_FAIL,
                RT_NO_EVENT_RESOURCE,
                RT_NO_STREAM_RESOURCE,
            ])
    }

    /// Whether a kernel has ended with an exception or a trap.
    pub fn is_kernel_fault(&self) -> bool {
        self.is_one_of(&[RT_AICORE_EXCEPTION, RT_AICORE_TRAP_EXCEPTION])
            || self.is_one_of(&[RT_VECTOR_CORE_EXCEPTION, RT_VECTOR_CORE_TRAP_EXCEPTION])
    }

    pub fn is_kernel_timeout(&self) -> bool {
        self.is_one_of(&[RT_AICORE_TIMEOUT, RT_VECTOR_CORE_TIMEOUT])
    }

    /// Whether the code is one that a lost chip gives.
    pub fn is_lost_device(&self) -> bool {
        self.is_one_of(&[RT_LOST_HEARTBEAT, RT_DEV_SETUP_ERROR, RT_NO_DEVICE, RT_DEVICE_TASK_ABORT])
            || self.is_one_of(&[RT_DEVICE_MEM_ERROR, RT_HBM_MULTI_BIT_ECC_ERROR])
    }
}

/// Falls back to an older function if the current one is absent.
pub(crate) trait OrIfMissing<T> {
    fn or_if_missing(self, older: impl FnOnce() -> Result<T>) -> Result<T>;
}

impl<T> OrIfMissing<T> for Result<T> {
    fn or_if_missing(self, older: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Err(Error::Missing { .. }) => older(),
            outcome => outcome,
        }
    }
}

/// Logs the error of a destructor, which cannot return it.
pub(crate) fn report_release(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "could not release a CANN object");
    }
}

/// CANN's return codes, without their `ACL_ERROR_` prefix.
pub mod code {
    macro_rules! codes {
        ($($name:ident = $value:literal,)*) => {
            $(pub const $name: i32 = $value;)*

            /// The name that CANN's headers give to `code`.
            pub fn name(code: i32) -> &'static str {
                match code {
                    $($value => concat!("ACL_ERROR_", stringify!($name)),)*
                    _ => "unlisted code",
                }
            }
        };
    }

    codes! {
        INVALID_PARAM = 100000,
        UNINITIALIZE = 100001,
        REPEAT_INITIALIZE = 100002,
        INVALID_FILE = 100003,
        INVALID_PROFILING_CONFIG = 100010,
        REPEAT_FINALIZE = 100037,
        PROF_ALREADY_RUN = 100042,
        PROF_NOT_RUN = 100043,
        RT_PARAM_INVALID = 107000,
        RT_INVALID_DEVICEID = 107001,
        RT_CONTEXT_NULL = 107002,
        RT_STREAM_CONTEXT = 107003,
        RT_EVENT_TIMESTAMP_INVALID = 107006,
        RT_ADDR_UNALIGNED = 107008,
        RT_GROUP_NOT_CREATE = 107014,
        RT_INVALID_MEMORY_TYPE = 107016,
        RT_INVALID_HANDLE = 107017,
        RT_DEVICE_TASK_ABORT = 107022,
        RT_STREAM_ABORT = 107023,
        BAD_ALLOC = 200000,
        API_NOT_SUPPORT = 200001,
        FEATURE_UNSUPPORTED = 200006,
        RT_FEATURE_NOT_SUPPORT = 207000,
        RT_MEMORY_ALLOCATION = 207001,
        RT_NO_DEVICE = 207004,
        RT_RESOURCE_ALLOC_FAIL = 207005,
        RT_NO_PERMISSION = 207006,
        RT_NO_EVENT_RESOURCE = 207007,
        RT_NO_STREAM_RESOURCE = 207008,
        RT_DEVICE_OOM = 207018,
        INTERNAL_ERROR = 500000,
        DRV_FAILURE = 500004,
        RT_INTERNAL_ERROR = 507000,
        RT_STREAM_TASK_FULL = 507002,
        RT_CONTEXT_RELEASE_ERROR = 507007,
        RT_SOC_VERSION = 507008,
        RT_LOST_HEARTBEAT = 507010,
        RT_SYS_DMA = 507013,
        RT_AICORE_TIMEOUT = 507014,
        RT_AICORE_EXCEPTION = 507015,
        RT_AICORE_TRAP_EXCEPTION = 507016,
        RT_KERNEL_LOOKUP = 507027,
        RT_KERNEL_DUPLICATE = 507028,
        RT_DEV_SETUP_ERROR = 507033,
        RT_VECTOR_CORE_TIMEOUT = 507034,
        RT_VECTOR_CORE_EXCEPTION = 507035,
        RT_VECTOR_CORE_TRAP_EXCEPTION = 507036,
        RT_STREAM_SYNC_TIMEOUT = 507046,
        RT_EVENT_SYNC_TIMEOUT = 507047,
        RT_DEVICE_MEM_ERROR = 507053,
        RT_HBM_MULTI_BIT_ECC_ERROR = 507054,
        RT_LINK_ERROR = 507056,
        RT_DRV_INTERNAL_ERROR = 507899,
        RT_SOCKET_CLOSE = 507901,
        HOST_MEMORY_ALREADY_REGISTERED = 507910,
        HOST_MEMORY_NOT_REGISTERED = 507911,
        RT_L3_PORT_ERROR = 507914,
    }
}
