"""This process's own memory, offered to others."""

from .. import _native
from .._calls import Mode, Releases, Resource, Session, operation
from .._names import Grant
from ._buffer import Buffer


class Publication(Resource[Mode]):
    """Memory of this process that grantees can use and attach.

    Closing withdraws the publication in the background. The memory stays while it has importers.
    """

    buffer: Buffer[Mode]
    """The memory as a buffer of the daemon, for commands. Change grants on the publication."""

    def __init__(
        self, session: Session[Mode], native: _native.Publication, buffer: _native.Buffer
    ) -> None:
        self._session, self._native, self.buffer = session, native, Buffer(session, buffer)

    def _release(self) -> Releases:
        return [self._native.close(), *self.buffer._begin_close()]

    @operation
    async def grant(self, grant: Grant) -> None:
        """Give a grantee access. This replaces any earlier grant to that grantee."""
        await self._finish(self._native.grant(grant))

    @operation
    async def revoke(self, grant: Grant) -> None:
        """Revoke a grant. If it ever whitelisted a process, the publication ends for everyone."""
        await self._finish(self._native.revoke(grant))

    @operation
    async def destroy_name(self) -> None:
        """End the publication for everyone, regardless of its grants."""
        await self._finish(self._native.revoke(None))

    @operation
    async def withdraw(self, timeout: float | None = None) -> None:
        """Refuse new importers, wait until the last importer detaches, and close the publication.

        After a timeout, this can be called again.
        """
        await self._finish(self._native.withdraw(timeout))
        await self._close()
