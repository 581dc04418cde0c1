//! A failure: one of CANN's return codes, and its message.

pub(crate) use npud_acl::code;

/// A call's return code, and the message that `aclGetRecentErrMsg` then returns.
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
