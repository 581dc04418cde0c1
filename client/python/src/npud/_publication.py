"""This process's own memory, offered to others."""

from . import _native
from ._buffer import Buffer
from ._calls import Mode, Releases, Resource, Session, operation
from ._names import Grant


class Publication(Resource[Mode]):
    """Memory of this process that grantees can use and attach.

    Closing withdraws it in the background: the memory is kept until the last importer has left.
    """

    buffer: Buffer[Mode]
    """The memory as the daemon's buffer, for commands. Change its grants here, not there."""

    def __init__(
        self, session: Session[Mode], native: _native.Publication, buffer: _native.Buffer
    ) -> None:
        self._session, self._native, self.buffer = session, native, Buffer(session, buffer)

    def _release(self) -> Releases:
        return [self._native.close(), *self.buffer._begin_close()]

    @operation
    async def grant(self, grant: Grant) -> None:
        """Let someone else reach it, in place of any earlier grant to them."""
        await self._finish(self._native.grant(grant))

    @operation
    async def revoke(self, grant: Grant) -> None:
        """Take a grant back. If it ever admitted a process, the publication ends for everyone."""
        await self._finish(self._native.revoke(grant))

    @operation
    async def destroy_name(self) -> None:
        """End the publication for everyone, whatever its grants."""
        await self._finish(self._native.revoke(None))

    @operation
    async def withdraw(self, timeout: float | None = None) -> None:
        """Admit nobody else, wait until the last importer has left, and close it.

        After a timeout it can be called again.
        """
        await self._finish(self._native.withdraw(timeout))
        await self._close()
