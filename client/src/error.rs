//! What can go wrong, by kind and by the daemon's stable reason.

use std::collections::BTreeMap;
use std::fmt;

use npud_proto::v1 as pb;
use tonic::{Code, Status};
use tonic_types::StatusExt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An unknown, freed or foreign handle, name or device.
    NotFound,
    AlreadyExists,
    /// Past the end of a buffer.
    OutOfRange,
    InvalidArgument,
    PermissionDenied,
    /// The object is in the wrong state.
    FailedPrecondition,
    /// Device memory, or a stated limit.
    ResourceExhausted,
    /// A wait or a kernel ran past its timeout.
    DeadlineExceeded,
    /// A device fault, a command dropped behind one, or a dead peer.
    Aborted,
    Cancelled,
    /// The daemon or the chip cannot be reached.
    Unavailable,
    /// This chip or this CANN cannot do it.
    Unimplemented,
    /// This process's own CANN failed.
    LocalRuntime,
    Internal,
}

/// Which of a stream's commands a failure concerns. They are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedCommands {
    pub completed_through: u64,
    /// Later ones never started. Those in between may or may not have run.
    pub submitted_through: u64,
    /// The one that failed, where that is known.
    pub command: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    error: pb::Error,
    commands: Option<FailedCommands>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, reason: &str, message: impl Into<String>) -> Self {
        let error =
            pb::Error { reason: reason.to_owned(), message: message.into(), ..Default::default() };
        Self(Box::new(Details { kind, error, commands: None }))
    }

    pub(crate) fn disconnected(detail: impl fmt::Display) -> Self {
        Self::new(
            ErrorKind::Unavailable,
            "DISCONNECTED",
            format!("the connection to the daemon was lost: {detail}"),
        )
    }

    pub(crate) fn is_break(&self) -> bool {
        self.reason() == "DISCONNECTED"
    }

    pub(crate) fn unexpected(what: &str) -> Self {
        Self::new(ErrorKind::Internal, "UNEXPECTED_RESPONSE", format!("the daemon sent {what}"))
    }

    pub(crate) fn check_bounds(offset: u64, size: u64, limit: u64) -> Result<()> {
        if offset.checked_add(size).is_some_and(|end| end <= limit) {
            return Ok(());
        }
        let message =
            format!("{size} bytes at offset {offset} pass the end of {limit} bytes of memory");
        Err(Self::new(ErrorKind::OutOfRange, "OUT_OF_BOUNDS", message))
    }

    /// For a stream that the caller knows nothing of.
    pub(crate) fn without_commands(mut self) -> Self {
        self.0.commands = None;
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// A stable name for the cause, such as `OUT_OF_BOUNDS`.
    pub fn reason(&self) -> &str {
        &self.0.error.reason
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
        let kind = match Code::from(error.code) {
            Code::NotFound => ErrorKind::NotFound,
            Code::AlreadyExists => ErrorKind::AlreadyExists,
            Code::OutOfRange => ErrorKind::OutOfRange,
            Code::InvalidArgument => ErrorKind::InvalidArgument,
            Code::PermissionDenied | Code::Unauthenticated => ErrorKind::PermissionDenied,
            Code::FailedPrecondition => ErrorKind::FailedPrecondition,
            Code::ResourceExhausted => ErrorKind::ResourceExhausted,
            Code::DeadlineExceeded => ErrorKind::DeadlineExceeded,
            Code::Aborted => ErrorKind::Aborted,
            Code::Cancelled => ErrorKind::Cancelled,
            Code::Unavailable => ErrorKind::Unavailable,
            Code::Unimplemented => ErrorKind::Unimplemented,
            Code::Ok | Code::Unknown | Code::Internal | Code::DataLoss => ErrorKind::Internal,
        };
        Self(Box::new(Details { kind, error, commands: None }))
    }
}

impl From<npud_ring::Corrupt> for Error {
    fn from(problem: npud_ring::Corrupt) -> Self {
        Self::new(ErrorKind::Internal, "RING_CORRUPT", format!("the ring is broken: {problem}"))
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
        pb::Error {
            code: status.code().into(),
            reason,
            message: status.message().to_owned(),
            metadata,
        }
        .into()
    }
}

pub(crate) fn root_cause<'a>(
    mut error: &'a (dyn std::error::Error + 'static),
) -> &'a dyn std::error::Error {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}
