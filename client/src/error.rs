//! Errors, by kind and by stable reason.

use std::collections::BTreeMap;
use std::fmt;

use npud_proto::{Reason, v1 as pb};
use tonic::{Code, Status};
use tonic_types::StatusExt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A handle, name or device is unknown, was freed, or belongs to someone else.
    NotFound,
    AlreadyExists,
    /// A range passes the end of a buffer.
    OutOfRange,
    InvalidArgument,
    PermissionDenied,
    /// The object is in the wrong state.
    FailedPrecondition,
    /// Device memory has run out, or a limit was reached.
    ResourceExhausted,
    /// A wait or a kernel ran past its timeout.
    DeadlineExceeded,
    /// The device faulted, a command was dropped after a fault, or a peer has died.
    Aborted,
    Cancelled,
    /// The daemon or the chip cannot be reached.
    Unavailable,
    /// This chip or this CANN version does not support the request.
    Unimplemented,
    /// This process's own CANN failed.
    LocalRuntime,
    Internal,
}

impl ErrorKind {
    fn of(code: Code) -> Self {
        match code {
            Code::NotFound => Self::NotFound,
            Code::AlreadyExists => Self::AlreadyExists,
            Code::OutOfRange => Self::OutOfRange,
            Code::InvalidArgument => Self::InvalidArgument,
            Code::PermissionDenied | Code::Unauthenticated => Self::PermissionDenied,
            Code::FailedPrecondition => Self::FailedPrecondition,
            Code::ResourceExhausted => Self::ResourceExhausted,
            Code::DeadlineExceeded => Self::DeadlineExceeded,
            Code::Aborted => Self::Aborted,
            Code::Cancelled => Self::Cancelled,
            Code::Unavailable => Self::Unavailable,
            Code::Unimplemented => Self::Unimplemented,
            Code::Ok | Code::Unknown | Code::Internal | Code::DataLoss => Self::Internal,
        }
    }
}

/// Which of a stream's commands a failure concerns. They are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedCommands {
    pub completed_through: u64,
    /// Later commands never started. Commands between the two numbers may or may not have run.
    pub submitted_through: u64,
    /// The command that failed, if that is known.
    pub command: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    error: pb::Error,
    commands: Option<FailedCommands>,
    caller: Option<Box<pb::WhoAmIResponse>>,
}

impl Error {
    /// An error that the client itself detects.
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        let kind = match reason {
            Reason::LocalCann | Reason::Forked => ErrorKind::LocalRuntime,
            // The daemon corrupted the ring, so the caller's arguments are not the cause.
            Reason::RingCorrupt => ErrorKind::Internal,
            _ => ErrorKind::of(reason.code()),
        };
        let (reason, message) = (reason.as_str().to_owned(), message.into());
        let error = pb::Error { reason, message, ..Default::default() };
        Self(Box::new(Details { kind, error, commands: None, caller: None }))
    }

    pub(crate) fn disconnected(detail: impl fmt::Display) -> Self {
        Self::new(Reason::Disconnected, format!("the connection to the daemon was lost: {detail}"))
    }

    pub(crate) fn is(&self, reason: Reason) -> bool {
        self.known_reason() == Some(reason)
    }

    pub(crate) fn unexpected(what: &str) -> Self {
        Self::new(Reason::UnexpectedResponse, format!("the daemon sent {what}"))
    }

    pub(crate) fn check_bounds(offset: u64, size: u64, limit: u64) -> Result<()> {
        if offset.checked_add(size).is_some_and(|end| end <= limit) {
            return Ok(());
        }
        let message =
            format!("{size} bytes at offset {offset} pass the end of {limit} bytes of memory");
        Err(Self::new(Reason::OutOfBounds, message))
    }

    /// Removes the command numbers of an internal stream, which mean nothing to the caller.
    pub(crate) fn without_commands(mut self) -> Self {
        self.0.commands = None;
        self
    }

    pub(crate) fn with_caller(mut self, caller: Option<pb::WhoAmIResponse>) -> Self {
        self.0.caller = caller.map(Box::new);
        self
    }

    pub(crate) fn with_advice(mut self, advice: Option<String>) -> Self {
        self.0.error.message.extend(advice.map(|advice| format!(". {advice}")));
        self
    }

    /// How the daemon sees the caller, if it refused to connect for lack of a right or of a quota.
    pub fn caller(&self) -> Option<&crate::Identity> {
        self.0.caller.as_deref()
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// A stable name for the cause, such as `OUT_OF_BOUNDS`.
    pub fn reason(&self) -> &str {
        &self.0.error.reason
    }

    /// The [`reason`](Self::reason) as an enum. It is `None` if the error has no reason, or if a
    /// newer daemon sent a reason that this release does not know.
    pub fn known_reason(&self) -> Option<Reason> {
        Reason::from_name(self.reason())
    }

    /// The offending value, the limit, and CANN's function and code, where there are any.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.0.error.metadata
    }

    /// Present for the failure of a [`Stream`](crate::Stream).
    pub fn commands(&self) -> Option<FailedCommands> {
        self.0.commands
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(FailedCommands { command: Some(number), .. }) = self.0.commands {
            write!(formatter, "command {number}: ")?;
        }
        formatter.write_str(&self.0.error.message)
    }
}

impl std::error::Error for Error {}

impl From<pb::Error> for Error {
    fn from(error: pb::Error) -> Self {
        let kind = ErrorKind::of(error.code.into());
        Self(Box::new(Details { kind, error, commands: None, caller: None }))
    }
}

impl From<npud_ring::Corrupt> for Error {
    fn from(problem: npud_ring::Corrupt) -> Self {
        Self::new(Reason::RingCorrupt, format!("the ring is broken: {problem}"))
    }
}

impl From<pb::StreamFailure> for Error {
    fn from(failure: pb::StreamFailure) -> Self {
        let pb::StreamFailure { error, completed_through, submitted_through, command } = failure;
        let mut error = Self::from(error.unwrap_or_default());
        error.0.commands = Some(FailedCommands {
            completed_through,
            submitted_through,
            command: (command != 0).then_some(command),
        });
        error
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let info = status.get_details_error_info();
        // Only the transport gives a status a source.
        if info.is_none() && std::error::Error::source(&status).is_some() {
            return Self::disconnected(root_cause(&status));
        }
        let (reason, metadata) =
            info.map(|info| (info.reason, info.metadata.into_iter().collect())).unwrap_or_default();
        let message = match (status.code(), status.message()) {
            (Code::Unimplemented, "") => {
                "the daemon is an older version, which lacks this call; restart it after an upgrade"
            }
            (_, message) => message,
        };
        pb::Error { code: status.code().into(), reason, message: message.to_owned(), metadata }
            .into()
    }
}

pub(crate) fn root_cause<'a>(
    mut error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clients_own_errors_have_their_kinds() {
        for (reason, name, kind) in [
            (Reason::OutOfBounds, "OUT_OF_BOUNDS", ErrorKind::OutOfRange),
            (Reason::Disconnected, "DISCONNECTED", ErrorKind::Unavailable),
            (Reason::RingCorrupt, "RING_CORRUPT", ErrorKind::Internal),
            (Reason::LocalCann, "LOCAL_CANN", ErrorKind::LocalRuntime),
            (Reason::Forked, "FORKED", ErrorKind::LocalRuntime),
        ] {
            let error = Error::new(reason, "");
            assert_eq!((error.known_reason(), error.reason()), (Some(reason), name));
            assert_eq!(error.kind(), kind);
        }
    }

    #[test]
    fn a_call_that_an_older_daemon_lacks_has_a_message() {
        let error = Error::from(Status::unimplemented(""));
        assert!(error.kind() == ErrorKind::Unimplemented && error.to_string().contains("older"));
    }

    #[test]
    fn a_newer_daemons_reason_is_kept_as_text() {
        let error = Error::from(pb::Error { reason: "NEW".into(), ..Default::default() });
        assert_eq!((error.known_reason(), error.reason()), (None, "NEW"));
    }
}
