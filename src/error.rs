//! The one error type of every layer. `rpc` turns it into a gRPC status.

use std::fmt::{self, Display};
use std::sync::Arc;

use npud_acl::code as acl_code;
use npud_proto::v1 as pb;
pub use npud_proto::{Code, Reason};
use tokio::sync::oneshot::error::RecvError;
use tokio::task::JoinError;

pub type Result<T> = std::result::Result<T, Error>;

pub trait Because {
    /// Makes an error with this reason, and with the reason's usual code.
    fn because(self, message: impl Into<String>) -> Error;
}

impl Because for Reason {
    fn because(self, message: impl Into<String>) -> Error {
        let (code, message) = (self.code(), message.into());
        Error(Arc::new(Details { code, reason: self, message, metadata: vec![] }))
    }
}

#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    code: Code,
    reason: Reason,
    message: String,
    metadata: Vec<(&'static str, String)>,
}

impl Error {
    pub fn code(&self) -> Code {
        self.0.code
    }

    pub fn reason(&self) -> Reason {
        self.0.reason
    }

    /// Whether a call to CANN returned this error.
    pub fn is_from_cann(&self) -> bool {
        self.0.metadata.iter().any(|(key, _)| *key == "cann_code")
    }

    /// Returns the value that [`with`](Self::with) has added under `key`.
    pub fn detail(&self, key: &str) -> Option<&str> {
        self.0.metadata.iter().find(|(it, _)| *it == key).map(|(_, value)| &**value)
    }

    /// This is for the few reasons that occur with a second code.
    pub fn with_code(mut self, code: Code) -> Self {
        Arc::make_mut(&mut self.0).code = code;
        self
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

    /// Gives a more exact reason to an error that CANN's code alone does not explain.
    pub fn or_explained(self, reason: Reason) -> Self {
        if self.reason() == Reason::CannError { self.explained(reason) } else { self }
    }

    pub fn explained(mut self, reason: Reason) -> Self {
        Arc::make_mut(&mut self.0).reason = reason;
        self.with_code(reason.code())
    }

    pub fn missing(field: &str) -> Self {
        Reason::MissingField.because(format!("`{field}` is missing")).with("field", field)
    }

    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Reason::InvalidField.because(format!("`{field}` {problem}")).with("field", field)
    }

    pub fn not_one_of(field: &str, value: impl Display, allowed: &str) -> Self {
        Self::invalid(field, format_args!("is {value}, not {allowed}"))
    }

    pub fn stopping() -> Self {
        Reason::Stopping.because("the daemon is stopping")
    }

    pub fn caller_left() -> Self {
        Reason::Cancelled.because("the caller has left")
    }

    pub fn no_shared_memory(error: std::io::Error) -> Self {
        let message = format!("could not make shared memory: {error}");
        Reason::NoSharedMemory.because(message).with_code(Code::ResourceExhausted)
    }

    /// Reports, and logs, something that only a bug in the daemon can cause.
    pub fn internal(problem: impl Display) -> Self {
        tracing::error!(%problem, "internal error");
        Reason::InternalError.because(format!("internal error in the daemon: {problem}"))
    }

    /// Converts an error that the device reported for work that was already queued.
    pub fn fault(error: npud_acl::Error) -> Self {
        // Callers take the usual codes of these to mean that nothing was done, and would repeat it.
        match error.is_out_of_resources() || error.is_unsupported() {
            true => Self::from(error).explained(Reason::DeviceFault),
            false => Self::from(error).or_explained(Reason::DeviceFault),
        }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        // Only the runtime's shutdown cancels a task that is still awaited.
        if error.is_cancelled() { Self::stopping() } else { Self::internal(error) }
    }
}

impl From<RecvError> for Error {
    fn from(_: RecvError) -> Self {
        Self::internal("a task ended without a reply")
    }
}

impl From<npud_acl::Error> for Error {
    fn from(error: npud_acl::Error) -> Self {
        use acl_code::{RT_AICORE_EXCEPTION, RT_SYS_DMA, RT_VECTOR_CORE_EXCEPTION};
        let reason = match error.code() {
            _ if error.is_unsupported() => Reason::Unsupported,
            _ if error.is_out_of_memory() => Reason::OutOfMemory,
            _ if error.is_out_of_resources() => Reason::OutOfDeviceResources,
            _ if error.is_lost_device() => Reason::DeviceUnavailable,
            _ if error.is_kernel_timeout() => Reason::KernelTimeout,
            Some(RT_SYS_DMA | RT_AICORE_EXCEPTION | RT_VECTOR_CORE_EXCEPTION) => {
                Reason::DeviceFault
            }
            _ => Reason::CannError,
        };
        let converted = reason.because(error.to_string());
        match &error {
            npud_acl::Error::Call { function, code, message } => converted
                .with("cann_function", function)
                .with("cann_code", code)
                .with("cann_code_name", acl_code::name(*code))
                .with("cann_message", message),
            npud_acl::Error::Missing { function } => converted.with("cann_function", function),
            npud_acl::Error::CannotCarry { function, sizes, .. } => {
                let error =
                    Reason::LaunchPath.because(format!("this daemon launches with {error}"));
                let error = error.with("cann_function", function);
                sizes
                    .iter()
                    .fold(error, |it, (size, most)| it.with("value", size).with("limit", most))
            }
            npud_acl::Error::Unusable(_) => converted,
        }
    }
}

impl From<npud_object::Error> for Error {
    fn from(error: npud_object::Error) -> Self {
        use npud_object::Error::*;
        let message = error.to_string();
        match error {
            Empty => Self::missing("binary"),
            BadObject(_) => Reason::BadKernelObject.because(message),
            BadSidecar(_) => Reason::BadSidecar.because(message),
            OverLimit { value, most, .. } => {
                Reason::OverLimit.because(message).with("value", value).with("limit", most)
            }
        }
    }
}

impl From<&Error> for pb::Error {
    fn from(Error(details): &Error) -> Self {
        let metadata =
            details.metadata.iter().map(|(key, value)| ((*key).to_owned(), value.clone()));
        Self {
            code: details.code as i32,
            reason: details.reason.as_str().to_owned(),
            message: details.message.clone(),
            metadata: metadata.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_panics_is_an_internal_error_and_not_a_stop() {
        let error = Error::from(tokio::task::spawn_blocking(|| panic!("a bug")).await.unwrap_err());
        assert_eq!((error.code(), error.reason().as_str()), (Code::Internal, "INTERNAL_ERROR"));
        assert!(error.to_string().starts_with("internal error in the daemon"), "{error}");
        assert!(error.to_string().contains("a bug"), "{error}");
    }

    #[tokio::test]
    async fn a_reply_that_is_dropped_is_an_internal_error() {
        let (_, reply) = tokio::sync::oneshot::channel::<()>();
        assert_eq!(Error::from(reply.await.unwrap_err()).reason(), Reason::InternalError);
    }
}
