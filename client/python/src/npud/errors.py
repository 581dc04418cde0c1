"""An exception for each kind of error. All are also attributes of `npud`."""

from collections.abc import Mapping
from typing import NamedTuple


class FailedCommands(NamedTuple):
    """Which of a stream's commands a failure concerns. They are numbered from 1."""

    completed_through: int
    submitted_through: int
    """Later commands never started. Commands between the two numbers may or may not have run."""
    command: int | None
    """The command that failed, if that is known."""


class Error(Exception):
    """The base of npud's exceptions."""

    reason: str
    """A stable name for the cause, such as `OUT_OF_BOUNDS`."""
    metadata: dict[str, str]
    """The offending value, the limit, and CANN's function and code, where there are any."""
    commands: FailedCommands | None
    """Present for the failure of a stream."""

    def __init__(
        self,
        message: str,
        reason: str = "",
        metadata: Mapping[str, str] | None = None,
        commands: FailedCommands | None = None,
    ) -> None:
        super().__init__(message)
        self.reason, self.metadata, self.commands = reason, dict(metadata or {}), commands


class NotFoundError(Error, LookupError):
    """A handle, name, function or device is unknown, was freed, or belongs to someone else."""


class AlreadyExistsError(Error):
    """A name is in use."""


class OutOfRangeError(Error, ValueError):
    """A range passes the end of a buffer."""


class InvalidArgumentError(Error, ValueError):
    """A malformed request."""


class PermissionDeniedError(Error):
    """A missing right or grant."""


class FailedPreconditionError(Error):
    """The object is in the wrong state."""


class ResourceExhaustedError(Error):
    """Device memory has run out, or a quota or a limit was reached."""


class DeadlineExceededError(Error, TimeoutError):
    """A wait or a kernel ran past its timeout."""


class AbortedError(Error):
    """The device faulted, a command was dropped after a fault, or a peer has died."""


class CancelledError(Error):
    """The stream was cancelled. This is not `asyncio.CancelledError`."""


class UnavailableError(Error, ConnectionError):
    """The daemon or the chip cannot be reached."""


class UnimplementedError(Error):
    """This chip or this CANN version does not support the request."""


class LocalRuntimeError(Error):
    """This process's own CANN failed."""


class InternalError(Error):
    """Any other failure of the daemon or its CANN."""


class ClosedError(Error):
    """The object, or its client, has been closed."""


class ForkedError(Error):
    """The object belongs to the process that this one was forked from."""


def _from_native(
    kind: str,
    message: str,
    reason: str,
    metadata: Mapping[str, str],
    commands: tuple[int, int, int | None] | None,
) -> Error:
    if kind == "Unimplemented" and not message:
        message = "the daemon does not have this call; it is older than this package"
    default: type[Error] = InternalError
    exception = ForkedError if reason == "FORKED" else globals().get(f"{kind}Error", default)
    return exception(message, reason, metadata, commands and FailedCommands(*commands))
