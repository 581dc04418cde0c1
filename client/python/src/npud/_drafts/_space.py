"""A draft's buffers, and the room that is left in them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Awaitable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from .. import _native, _packing
from .._tensors._tensor import DLPACK_CPU, Tensor
from ..errors import InvalidArgumentError

T = TypeVar("T")

# A shareable buffer over 1 MiB takes whole pages of this size.
_PAGE_BYTES = 2 << 20
# The same alignment and slack as `lay_out_set` gives.
_ALIGNMENT, _SLACK = 512, 32
# A buffer for tensors of an unknown total has at least this share of the draft's size. That keeps
# the number of buffers far below the limit of 1,024.
_GROWTH_DIVISOR = 64
# A tensor of this size could leave much of such a buffer unused. So it gets a buffer of its own,
# while the draft has fewer than this many.
_LARGE_BYTES, _OWN_BUFFERS = 16 << 20, 512


class Finish(Protocol):
    def __call__(self, call: _native.Call[T], /) -> Awaitable[T]: ...


class Place(NamedTuple):
    buffer_index: int
    offset: int


def room_for(size: int) -> int:
    """The distance from the start of a tensor of this size to the start of the next tensor."""
    return _round_up(_round_up(size, _SLACK) + _SLACK, _ALIGNMENT)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


class Space:
    """Each method takes the function that finishes its calls, because a memory pool must block."""

    def __init__(self, client: _native.Client, draft: _native.Draft, chip: int) -> None:
        self._client, self._draft, self.chip = client, draft, chip
        self.buffers: dict[int, _native.Buffer] = {}
        self.mappings: dict[int, _native.Memory] = {}
        self._unused: list[tuple[int, Place]] = []
        self._addresses: list[tuple[int, int]] = []

    async def pack(self, finish: Finish, sizes: Sequence[int]) -> list[Place]:
        """Use the room that is left, and allocate exactly what the other tensors need."""
        found = [self._take_unused(room_for(size)) for size in sizes]
        others = [size for size, place in zip(sizes, found, strict=True) if place is None]
        layout, buffer_sizes = _native.lay_out_set(others, _packing.BUFFER_BYTES)
        indexes = [await self.add_buffer(finish, size) for size in buffer_sizes if others]
        new = (Place(indexes[position], offset) for position, offset in layout)
        return [place or next(new) for place in found]

    async def reserve(self, finish: Finish, sizes: Sequence[int]) -> None:
        """Allocate the room that `take` or `pack` will need for tensors of these sizes."""
        total = 0
        for room in map(room_for, sizes):
            if total and total + room > _packing.BUFFER_BYTES:
                await self._add_room(finish, total)
                total = 0
            total += room
        if total:
            await self._add_room(finish, total)

    async def take(self, finish: Finish, room: int) -> Place:
        """Use the oldest buffer that has this much room left, or else allocate another."""
        while (place := self._take_unused(room)) is None:
            size = max(room, 1)
            if room < _LARGE_BYTES or len(self.buffers) >= _OWN_BUFFERS:
                total = sum(buffer.size for buffer in self.buffers.values())
                # Each buffer may lose a page, and the last may stay empty. The root balances these.
                share = max(total // _GROWTH_DIVISOR, math.isqrt(total * _PAGE_BYTES))
                # More tensors of this size are likely to follow, and would then fill the buffer.
                size = max(size, _round_up(share, size))
            await self._add_room(finish, size)
        return place

    def _take_unused(self, room: int) -> Place | None:
        for position, (left, place) in enumerate(self._unused):
            if left >= room:
                rest = left - room, place._replace(offset=place.offset + room)
                self._unused[position : position + 1] = [rest] if left > room else []
                return place
        return None

    async def view(self, finish: Finish, info: _packing.TensorInfo) -> Tensor:
        """Map the entry's buffer if necessary."""
        index = info.buffer_index
        mapping = self.mappings.get(index) or await self._map(finish, index)
        span = (await finish(mapping.span())).slice(info.offset, info.nbytes)
        layout = info.dtype, info.shape, info.strides, info.npu_format
        return Tensor(*layout, self.chip, mapping.address + info.offset, span)

    def locate(self, address: int, size: int) -> Place:
        """Find the place of memory that this process has mapped from the draft."""
        if position := bisect.bisect(self._addresses, address, key=lambda it: it[0]):
            start, index = self._addresses[position - 1]
            if address + size <= start + self.buffers[index].size:
                return Place(index, address - start)
        message = "its memory is not the draft's; allocate it in the draft, or copy it with put()"
        raise InvalidArgumentError(message, "INVALID_FIELD")

    async def _map(self, finish: Finish, index: int) -> _native.Memory:
        mapping = await finish(self.buffers[index].attach())
        span = await finish(mapping.span())
        bisect.insort(self._addresses, (mapping.address, index))
        if span.device()[0] == DLPACK_CPU:
            # CPU tensors view a simulated chip's memory at another address.
            bisect.insort(self._addresses, (np.asarray(span).ctypes.data, index))
        return self.mappings.setdefault(index, mapping)

    async def _add_room(self, finish: Finish, size: int) -> None:
        size = _round_up(size, _PAGE_BYTES)
        index = await self.add_buffer(finish, size)
        self._unused.append((size, Place(index, 0)))

    async def add_buffer(self, finish: Finish, size: int) -> int:
        buffer = await finish(self._client.allocate(self.chip, size, True))
        index = await finish(self._draft.add_buffer(buffer))
        self.buffers[index] = buffer
        return index
