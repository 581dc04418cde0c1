"""The daemon's buffers, and places in them."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._calls import Mode, Releases, Resource, Session, operation
from .._dtypes import DType
from .._names import Grant
from .._tensors._arrays import Form, HostData, Shape, as_bytes, room_after
from . import _host
from ._local import Mapping


@dataclasses.dataclass(frozen=True)
class Address:
    """A place in a buffer or in a PE's heap, from `Buffer.at` or `Team.at`."""

    _base: _native.Buffer | _native.Team = dataclasses.field(repr=False)
    pe: int | None
    offset: int
    _room: int = dataclasses.field(repr=False)
    _parameter: int | None = dataclasses.field(default=None, repr=False)

    @property
    def _place(self) -> tuple[object, int | None, int, int | None]:
        return self._base, self.pe, self.offset, self._parameter

    def marked(self, parameter: int) -> Address:
        """In a `Recorder`, make this a parameter. Each replay gives an address in its place."""
        return dataclasses.replace(self, _parameter=parameter)


class Buffer(Resource[Mode]):
    """Device memory in the daemon. As an address, a buffer means its first byte.

    If this client allocated the buffer, closing frees it once no command or mapping uses it.
    """

    handle: int
    """The number to give to a grantee, for `Client.buffer`."""
    device: int
    """The physical id of the buffer's chip."""
    size: int
    """In bytes."""

    def __init__(self, session: Session[Mode], native: _native.Buffer) -> None:
        self._session, self._native = session, native
        self.handle, self.device, self.size = native.handle, native.device, native.size
        self._place, self._room = (native, None, 0, None), native.size

    def __repr__(self) -> str:
        return f"<npud.Buffer {self.handle}: {self.size} bytes on device {self.device}>"

    def _release(self) -> Releases:
        return [self._native.close()]

    def at(self, offset: int) -> Address:
        """The address `offset` bytes after the buffer's start."""
        return Address(self._native, None, offset, room_after(offset, self.size))

    @operation
    async def write(self, data: HostData, *, offset: int = 0) -> None:
        """Write an array of any size, in row-major order."""
        room_after(offset, self.size)
        content = as_bytes(data)
        if not await self._copy_directly(content, offset, to_host=False):
            await self._finish(self._native.write(offset, content))

    @operation
    async def read_into(self, out: HostData, *, offset: int = 0) -> None:
        """Fill a contiguous array, a PyTorch tensor on the CPU, or a `HostBuffer`."""
        room_after(offset, self.size)
        content = _host.output_bytes(out)
        if not await self._copy_directly(content, offset, to_host=True):
            await self._finish(self._native.read_into(offset, content))

    async def _copy_directly(self, data: NDArray[np.uint8], offset: int, *, to_host: bool) -> bool:
        """Return False unless `data` lies in a shared host buffer."""
        if not data.size or not _host.in_shared_buffer(session := self._session, data):
            return False
        block = ([offset], None), data.size
        await self._finish(
            _host.copy_blocks(session, session.native, self, data, *block, to_host=to_host)
        )
        return True

    @operation
    async def read(
        self, dtype: DType = np.uint8, shape: Shape | None = None, *, offset: int = 0
    ) -> NDArray[Any]:
        """Read into a new array. With no shape, it is flat and reaches the buffer's end."""
        form = Form.within(room_after(offset, self.size), dtype, shape)
        return form.view(await self._finish(self._native.read(offset, form.size)))

    @operation
    async def fill(self, byte: int, size: int | None = None, *, offset: int = 0) -> None:
        """Set `size` bytes, or by default all bytes up to the buffer's end."""
        size = Form.within(room_after(offset, self.size), np.uint8, size).size
        await self._finish(self._native.fill(offset, size, byte))

    @operation
    async def grant(self, grant: Grant) -> None:
        """Give a grantee access. This replaces any earlier grant to that grantee."""
        await self._finish(self._native.grant(grant))

    @operation
    async def revoke(self, grant: Grant) -> None:
        """Revoke a grant. If it ever whitelisted a process, all importers lose their mappings."""
        await self._finish(self._native.revoke(grant))

    @operation
    async def destroy_name(self) -> None:
        """Remove the access of all current importers, including those whitelisted by TGID."""
        await self._finish(self._native.revoke(None))

    @operation
    async def attach(self) -> Mapping[Mode]:
        """Map a shareable buffer into this process, through its own CANN or the simulator."""
        return Mapping(self._session, await self._finish(self._native.attach()))

    @operation
    async def whitelist(
        self, bare_tgid: int, *, sdid: int | None = None, time_limit: float = 60
    ) -> Attachment[Mode]:
        """Let another process open the buffer's name.

        With `sdid`, that process is on another server of the super pod. Its attachment then ends
        after `time_limit` seconds unless it is renewed.
        """
        call = self._native.whitelist(bare_tgid, sdid, time_limit)
        return Attachment(self._session, await self._finish(call))


Place: TypeAlias = Buffer[Any] | Address


def room_at(place: Place) -> int:
    if not isinstance(place, Buffer | Address):
        raise TypeError(f"expected a Buffer or an Address, not {type(place).__name__}")
    return place._room


class Attachment(Resource[Mode]):
    """Another process's reference to a buffer. Close it only after that process closes the name."""

    ipc_name: bytes
    """The name that the other process opens, or passes to `Device.import_buffer`."""
    size: int

    def __init__(self, session: Session[Mode], native: _native.Attachment) -> None:
        self._session, self._native = session, native
        self.ipc_name, self.size = native.ipc_name, native.size

    def _release(self) -> Releases:
        return [self._native.close()]

    @operation
    async def renew(self, time_limit: float = 60) -> None:
        """Restart the time limit of an attachment for another server."""
        await self._finish(self._native.renew(time_limit))
