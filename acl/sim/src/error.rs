//! CANN's return codes, and the failure that carries one with its message.

pub(crate) mod code {
    pub const INVALID_PARAM: i32 = 100_000;
    pub const REPEAT_INITIALIZE: i32 = 100_002;
    pub const INVALID_FILE: i32 = 100_003;
    pub const INVALID_PROFILING_CONFIG: i32 = 100_010;
    pub const REPEAT_FINALIZE: i32 = 100_037;
    pub const PROF_ALREADY_RUN: i32 = 100_042;
    pub const PROF_NOT_RUN: i32 = 100_043;
    pub const PARAM_INVALID: i32 = 107_000;
    pub const INVALID_DEVICE_ID: i32 = 107_001;
    pub const CONTEXT_NULL: i32 = 107_002;
    pub const STREAM_CONTEXT: i32 = 107_003;
    pub const EVENT_TIMESTAMP_INVALID: i32 = 107_006;
    pub const ADDR_UNALIGNED: i32 = 107_008;
    pub const GROUP_NOT_CREATE: i32 = 107_014;
    pub const INVALID_MEMORY_TYPE: i32 = 107_016;
    pub const INVALID_HANDLE: i32 = 107_017;
    pub const STREAM_ABORT: i32 = 107_023;
    pub const FEATURE_UNSUPPORTED: i32 = 200_006;
    pub const FEATURE_NOT_SUPPORT: i32 = 207_000;
    pub const MEMORY_ALLOCATION: i32 = 207_001;
    pub const NO_PERMISSION: i32 = 207_006;
    pub const NO_EVENT_RESOURCE: i32 = 207_007;
    pub const NO_STREAM_RESOURCE: i32 = 207_008;
    pub const INTERNAL_ERROR: i32 = 507_000;
    pub const CONTEXT_RELEASE_ERROR: i32 = 507_007;
    pub const LOST_HEARTBEAT: i32 = 507_010;
    pub const SYS_DMA: i32 = 507_013;
    pub const AICORE_TIMEOUT: i32 = 507_014;
    pub const AICORE_EXCEPTION: i32 = 507_015;
    pub const KERNEL_DUPLICATE: i32 = 507_028;
    pub const DEV_SETUP_ERROR: i32 = 507_033;
    pub const DRV_INTERNAL_ERROR: i32 = 507_899;
    pub const HOST_MEMORY_ALREADY_REGISTERED: i32 = 507_910;
    pub const HOST_MEMORY_NOT_REGISTERED: i32 = 507_911;
}

/// What a call returns, and what `aclGetRecentErrMsg` then says.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub code: i32,
    pub message: String,
}

impl Failure {
    pub fn new(code: i32, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { code, message }
    }

    /// The same cause, as another layer reports it.
    pub fn with_code(self, code: i32) -> Self {
        Self { code, ..self }
    }
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// A [`Failure`] with the named code and a formatted message.
macro_rules! failure {
    ($code:ident, $($message:tt)+) => {
        $crate::error::Failure::new($crate::error::code::$code, format_args!($($message)+))
    };
}

/// Returns a [`Failure`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($failure:tt)+) => {
        if !$condition {
            return Err($crate::error::failure!($($failure)+));
        }
    };
}

pub(crate) use {ensure, failure};
