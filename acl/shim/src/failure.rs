//! A failure: one of CANN's return codes, and its message.

/// CANN's return codes, with those that the daemon never sees.
pub mod code {
    pub use npud_acl::code::*;

    pub const PARSE_FILE: i32 = 100006;
    pub const RT_WAIT_TIMEOUT: i32 = 107019;
    pub const RT_SYSPARAMOPT_NOT_SET: i32 = 107021;
    pub const NN_PARAM_NULLPTR: i32 = 161001;
    pub const NN_PARAM_INVALID: i32 = 161002;
    pub const RT_NO_NOTIFY_RESOURCE: i32 = 207009;
    pub const FAILURE: i32 = 500001;
}

/// A call's return code, and the message that `aclGetRecentErrMsg` then returns.
#[derive(Clone, Debug)]
pub struct Failure {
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

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// A [`Failure`] with the named code and a formatted message.
#[macro_export]
macro_rules! failure {
    ($code:ident, $($message:tt)+) => {
        $crate::Failure::new($crate::code::$code, format_args!($($message)+))
    };
}

/// Returns a [`Failure`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($failure:tt)+) => {
        if !$condition {
            return Err($crate::failure!($($failure)+));
        }
    };
}
