//! The one error type of every layer. `rpc` turns it into a gRPC status.

use std::fmt::{self, Display};
use std::sync::Arc;

use npud_acl::code as acl_code;
use npud_proto::v1 as pb;

pub type Result<T> = std::result::Result<T, Error>;

/// The gRPC status codes that npud gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Cancelled = 1,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    OutOfRange = 11,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
}

impl Code {
    /// An error with this code. `reason` is part of the API, and never changes.
    pub fn because(self, reason: &'static str, message: impl Into<String>) -> Error {
        Error(Arc::new(Details { code: self, reason, message: message.into(), metadata: vec![] }))
    }
}

#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    code: Code,
    reason: &'static str,
    message: String,
    metadata: Vec<(&'static str, String)>,
}

impl Error {
    pub fn code(&self) -> Code {
        self.0.code
    }

    pub fn reason(&self) -> &'static str {
        self.0.reason
    }

    pub fn with(mut self, key: &'static str, value: impl Display) -> Self {
        Arc::make_mut(&mut self.0).metadata.push((key, value.to_string()));
        self
    }

    /// Puts what was being done in front of the message.
    pub fn during(mut self, activity: impl Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{activity}: {}", details.message);
        self
    }

    /// Gives a more exact cause to an error that CANN's code alone could not explain.
    pub fn or_explained(mut self, code: Code, reason: &'static str) -> Self {
        if self.0.code == Code::Internal {
            let details = Arc::make_mut(&mut self.0);
            (details.code, details.reason) = (code, reason);
        }
        self
    }

    pub fn missing(field: &str) -> Self {
        Code::InvalidArgument
            .because("MISSING_FIELD", format!("`{field}` is missing"))
            .with("field", field)
    }

    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Code::InvalidArgument
            .because("INVALID_FIELD", format!("`{field}` {problem}"))
            .with("field", field)
    }

    pub fn not_one_of(field: &str, value: impl Display, allowed: &str) -> Self {
        Self::invalid(field, format_args!("is {value}, not {allowed}"))
    }

    pub fn stopping() -> Self {
        Code::Unavailable.because("STOPPING", "the daemon is stopping")
    }

    /// An error that the device reported for work that was already queued.
    pub fn fault(error: npud_acl::Error) -> Self {
        let mut error = Self::from(error);
        // Callers take these to mean that nothing was done, and do it again.
        if matches!(error.code(), Code::ResourceExhausted | Code::Unimplemented) {
            Arc::make_mut(&mut error.0).code = Code::Internal;
        }
        error.or_explained(Code::Aborted, "DEVICE_FAULT")
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<npud_acl::Error> for Error {
    fn from(error: npud_acl::Error) -> Self {
        use acl_code::*;
        if let npud_acl::Error::CannotCarry { function, sizes, .. } = &error {
            let message = format!("this daemon launches with {error}");
            let error =
                Code::Unimplemented.because("LAUNCH_PATH", message).with("cann_function", function);
            return sizes
                .iter()
                .fold(error, |error, (size, most)| error.with("value", size).with("limit", most));
        }
        let (code, reason) = match error.code() {
            _ if error.is_unsupported() => (Code::Unimplemented, "UNSUPPORTED"),
            Some(RT_MEMORY_ALLOCATION | RT_DEVICE_OOM | BAD_ALLOC) => {
                (Code::ResourceExhausted, "OUT_OF_MEMORY")
            }
            Some(RT_RESOURCE_ALLOC_FAIL | RT_NO_EVENT_RESOURCE | RT_NO_STREAM_RESOURCE) => {
                (Code::ResourceExhausted, "OUT_OF_DEVICE_RESOURCES")
            }
            Some(
                RT_LOST_HEARTBEAT
                | RT_DEV_SETUP_ERROR
                | RT_NO_DEVICE
                | RT_DEVICE_MEM_ERROR
                | RT_HBM_MULTI_BIT_ECC_ERROR
                | RT_DEVICE_TASK_ABORT,
            ) => (Code::Unavailable, "DEVICE_UNAVAILABLE"),
            Some(RT_AICORE_TIMEOUT | RT_VECTOR_CORE_TIMEOUT) => {
                (Code::DeadlineExceeded, "KERNEL_TIMEOUT")
            }
            Some(RT_SYS_DMA | RT_AICORE_EXCEPTION | RT_VECTOR_CORE_EXCEPTION) => {
                (Code::Aborted, "DEVICE_FAULT")
            }
            _ => (Code::Internal, "CANN_ERROR"),
        };
        let converted = code.because(reason, error.to_string());
        match error {
            npud_acl::Error::Call { function, code, message } => converted
                .with("cann_function", function)
                .with("cann_code", code)
                .with("cann_code_name", acl_code::name(code))
                .with("cann_message", message),
            npud_acl::Error::Missing { function } => converted.with("cann_function", function),
            _ => converted,
        }
    }
}

impl From<npud_object::Error> for Error {
    fn from(error: npud_object::Error) -> Self {
        use npud_object::Error::*;
        let message = error.to_string();
        match error {
            Empty => Self::missing("binary"),
            BadObject(_) => Code::InvalidArgument.because("BAD_KERNEL_OBJECT", message),
            BadSidecar(_) => Code::InvalidArgument.because("BAD_SIDECAR", message),
            OverLimit { value, most, .. } => Code::ResourceExhausted
                .because("OVER_LIMIT", message)
                .with("value", value)
                .with("limit", most),
        }
    }
}

impl From<&Error> for pb::Error {
    fn from(Error(details): &Error) -> Self {
        Self {
            code: details.code as i32,
            reason: details.reason.to_owned(),
            message: details.message.clone(),
            metadata: details
                .metadata
                .iter()
                .map(|(key, value)| ((*key).to_owned(), value.clone()))
                .collect(),
        }
    }
}
