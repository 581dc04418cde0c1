//! The daemon's errors as CANN's codes.

use npud_client::{Error, ErrorKind, Reason};
use npud_shim::code::*;
use npud_shim::{Failure, Result};

pub fn from_daemon(error: Error) -> Failure {
    let detail = |key| error.metadata().get(key).map(String::as_str);
    let by_kind = match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::OutOfRange | ErrorKind::NotFound => {
            RT_PARAM_INVALID
        }
        ErrorKind::PermissionDenied => RT_NO_PERMISSION,
        ErrorKind::ResourceExhausted => RT_RESOURCE_ALLOC_FAIL,
        ErrorKind::Unimplemented => RT_FEATURE_NOT_SUPPORT,
        ErrorKind::Unavailable => RT_SOCKET_CLOSE,
        ErrorKind::Cancelled => RT_STREAM_ABORT,
        _ => RT_INTERNAL_ERROR,
    };
    let by_reason = match error.known_reason() {
        Some(Reason::LeaseEnded | Reason::UnknownLease | Reason::DaemonRestarted) => {
            RT_SOCKET_CLOSE
        }
        Some(Reason::DeviceUnavailable | Reason::DeviceStuck | Reason::DeviceReset) => {
            RT_LOST_HEARTBEAT
        }
        Some(Reason::DeviceDrained) => RT_DEV_SETUP_ERROR,
        Some(Reason::KernelTimeout) => RT_AICORE_TIMEOUT,
        Some(Reason::UnknownGroup) => RT_GROUP_NOT_CREATE,
        Some(Reason::OutOfMemory) => RT_MEMORY_ALLOCATION,
        Some(Reason::OverLimit) => RT_PARAM_INVALID,
        _ => by_kind,
    };
    Failure::new(
        detail("cann_code").and_then(|code| code.parse().ok()).unwrap_or(by_reason),
        &error,
    )
}

/// Whether nothing that the program does can end this failure.
pub fn is_lasting(failure: &Failure) -> bool {
    matches!(failure.code, RT_SOCKET_CLOSE | RT_LOST_HEARTBEAT)
}

pub trait OrCode<T> {
    fn or_code(self) -> Result<T>;

    /// For a call that creates something. `exhausted` is CANN's code for having no room for it.
    fn or_exhausted(self, exhausted: i32) -> Result<T>;
}

impl<T> OrCode<T> for npud_client::Result<T> {
    fn or_code(self) -> Result<T> {
        self.map_err(from_daemon)
    }

    fn or_exhausted(self, exhausted: i32) -> Result<T> {
        self.map_err(|error| match error.kind() {
            ErrorKind::ResourceExhausted => Failure::new(exhausted, error),
            _ => from_daemon(error),
        })
    }
}
