"""Device memory that this process can address, through its own CANN or the simulator."""

from __future__ import annotations

import asyncio
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _dtypes, _native
from .._calls import Mode, Releases, Resource, Session, operation
from .._dtypes import DType
from .._tensors import _layouts, _queue
from .._tensors._arrays import Form, HostData, Shape, as_bytes, room_after
from .._tensors._tensor import Tensor
from ..errors import Error


async def wait_for_torch(session: Session[Any], memory: _native.Memory) -> None:
    """CANN's copies do not wait for the work that torch_npu has queued on the same memory."""
    if session.blocking:
        _queue.synchronize(memory.device_index)
    elif _queue.may_have_work(memory.device_index):
        await asyncio.to_thread(_queue.synchronize, memory.device_index)


class LocalMemory(Resource[Mode]):
    """Device memory in this process. After a close, it stays until its last view is released."""

    address: int
    """Its device address, for this process's own CANN calls."""
    device: int
    """The physical id of the memory's chip."""
    size: int
    """In bytes."""

    def __init__(self, session: Session[Mode], native: _native.Memory) -> None:
        self._session, self._native = session, native
        self.address, self.device, self.size = native.address, native.device, native.size

    def __repr__(self) -> str:
        return f"<npud.{type(self).__name__}: {self.size} bytes on device {self.device}>"

    def _release(self) -> Releases:
        return [self._native.close()]

    @operation
    async def tensor(
        self, dtype: DType = np.uint8, shape: Shape | None = None, *, offset: int = 0
    ) -> Tensor:
        """A view with no copy. With no shape, it is flat and reaches the memory's end."""
        form = Form.within(room_after(offset, self.size), dtype, shape)
        name, shape = _dtypes.name_of(dtype), form.shape
        if name == _dtypes.F4:
            shape, _ = _layouts.from_pairs(shape, ())
        strides = _layouts.row_major_strides(shape)
        span = (await self._finish(self._native.span())).slice(offset, form.size)
        return Tensor(name, shape, strides, None, self.device, self.address + offset, span)

    @operation
    async def read(
        self, dtype: DType = np.uint8, shape: Shape | None = None, *, offset: int = 0
    ) -> NDArray[Any]:
        """Copy into a new array, without the daemon, after the work that torch_npu has queued."""
        form = Form.within(room_after(offset, self.size), dtype, shape)
        await wait_for_torch(self._session, self._native)
        return form.view(await self._finish(self._native.read(offset, form.size)))

    @operation
    async def write(self, data: HostData, *, offset: int = 0) -> None:
        """Copy an array in, without the daemon, after the work that torch_npu has queued."""
        room_after(offset, self.size)
        await wait_for_torch(self._session, self._native)
        await self._finish(self._native.write(offset, as_bytes(data)))


class Mapping(LocalMemory[Mode]):
    """A buffer in this process's address space. The memory stays even if its owner frees it."""

    @property
    def outlives_daemon(self) -> bool:
        """Whether a keeper holds the memory, so that it stays valid when the daemon restarts."""
        return self._native.keeper_bare_tgid is not None

    @operation
    async def lost(self, timeout: float | None = None) -> Error | None:
        """Wait until the memory is no longer valid, and return the cause.

        The causes are: the owner exited or revoked access, the set was evicted, the chip was lost
        or reset, or the keeper ended. With no keeper, the daemon's exit is a cause too. After
        `timeout` seconds this returns None. Closing the mapping ends the wait with `ClosedError`.
        """
        return await self._finish(_native.Memory.lost([self._native], timeout))
