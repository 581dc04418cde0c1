"""Teams: SHMEM's symmetric heaps, puts, signals and barriers."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Generic, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._calls import Mode, Releases, Resource, Session, operation
from .._dtypes import DType
from .._memory._buffer import Address, Buffer, Place
from .._tensors._arrays import Form, HostData, as_array, as_bytes, plain_dtype
from ..errors import InvalidArgumentError
from ._commands import Comparison, Signal
from ._stream import Stream


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Symmetric:
    """A flat array at the same offset in every PE's heap. Index or slice it for a part of it."""

    dtype: np.dtype[Any]
    _block: _native.Block

    @property
    def offset(self) -> int:
        """The offset of the array's first byte in the heap, and so in a mapping of the heap."""
        return self._block.offset

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return self._block.size

    def view(self, dtype: DType) -> Symmetric:
        """The same bytes as elements of another type. A partial last element is left out."""
        form = Form.within(self.nbytes, dtype, None)
        return Symmetric(form.dtype, self._block.slice(0, form.size))

    def __len__(self) -> int:
        return self.nbytes // self.dtype.itemsize

    def __getitem__(self, key: int | slice) -> Symmetric:
        chosen = range(len(self))[key]
        if isinstance(chosen, int):
            chosen = range(chosen, chosen + 1)
        if chosen.step != 1:
            raise InvalidArgumentError("a symmetric array's slice has no step", "INVALID_FIELD")
        start, width = chosen.start, self.dtype.itemsize
        return Symmetric(
            self.dtype, self._block.slice(start * width, (start + len(chosen)) * width)
        )

    def __repr__(self) -> str:
        return f"<npud.Symmetric: {len(self)} of {self.dtype} at offset {self.offset}>"


Source: TypeAlias = Symmetric | Place | HostData | Sequence[float] | float
"""Part of this PE's own heap, other device memory, an array, or Python's numbers."""


class Team(Resource[Mode]):
    """One PE of a team. Its operations run in order on `stream`.

    Methods that end in `_nbi` return once they are queued, and the others once they have completed.
    Closing leaves the team, which fails the other PEs' waits. A `with` block that ends normally
    passes a barrier first.
    """

    pe: int
    """This PE's number."""
    pe_count: int
    heap: Buffer[Mode]
    """This PE's heap, to attach or to grant."""
    stream: Stream[Mode]
    """For kernels, puts of many pieces, and acknowledging a failure."""

    def __init__(
        self,
        member: Membership[Mode],
        stream: Stream[Mode] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._member, self._session, self._timeout = member, member.session, timeout
        self._native = member.native.view(stream._native if stream else None, timeout)
        self.pe, self.pe_count, self.heap = member.pe, member.pe_count, member.heap
        self.stream = stream or member.stream

    def __repr__(self) -> str:
        return f"<npud.Team: PE {self.pe} of {self.pe_count}>"

    @property
    def closed(self) -> bool:
        """Whether any view of this PE, or its client, has been closed."""
        return self._member.left or super().closed

    async def _before_close(self) -> None:
        await self._finish(self._native.barrier())

    def _release(self) -> Releases:
        self._member.left, stream = True, self._member.stream
        return [self._native.close(), *stream._begin_close(), *self.heap._begin_close()]

    def on_stream(self, stream: Stream[Mode]) -> Team[Mode]:
        """The same PE, with its operations on another stream."""
        return Team(self._member, stream, self._timeout)

    def with_timeout(self, timeout: float | None) -> Team[Mode]:
        """The same PE, with a deadline in seconds for each of its waits and collective calls."""
        return Team(self._member, self.stream, timeout)

    def at(self, pe: int, array: Symmetric) -> Address:
        """Where `array` is on `pe`, for a signal, a transfer or a kernel's argument."""
        return Address(self._native, pe, array.offset, array.nbytes)

    @operation
    async def allocate(self, length: int, dtype: DType, *, alignment: int = 0) -> Symmetric:
        """Collective: allocate `length` zeroed elements on every PE."""
        dtype = plain_dtype(dtype)
        call = self._native.allocate(operator.index(length) * dtype.itemsize, alignment)
        return Symmetric(dtype, await self._finish(call))

    @operation
    async def free(self, array: Symmetric) -> None:
        """Collective: free an array that `allocate` returned."""
        await self._finish(self._native.free(array._block))

    @operation
    async def barrier(self) -> None:
        """Collective: wait until every PE has reached the barrier and completed earlier work."""
        await self._finish(self._native.barrier())

    @operation
    async def barrier_nbi(self) -> None:
        """Queue a barrier, which blocks the stream's later commands."""
        await self._finish(self._native.barrier_nbi())

    @operation
    async def finalize(self) -> None:
        """Collective: pass a barrier, and leave the team."""
        await self._before_close()
        await self._close()

    @operation
    async def quiet(self) -> None:
        """Wait until this PE's earlier operations have completed."""
        await self._quiet()

    @operation
    async def fence(self) -> None:
        """Order earlier operations before later ones, which a stream does anyway."""
        await self._finish(self._native.fence())

    @operation
    async def put(self, pe: int, dst: Symmetric, src: Source) -> None:
        """Copy `src` to the start of `dst` on `pe`. An array must have the dtype of `dst`."""
        await self._put(pe, dst, src, None)
        await self._quiet()

    @operation
    async def put_nbi(self, pe: int, dst: Symmetric, src: Source) -> None:
        """Queue a put. A host source is copied now. Do not change a device source until `quiet`."""
        await self._put(pe, dst, src, None)

    @operation
    async def put_signal(self, pe: int, dst: Symmetric, src: Source, signal: Signal) -> None:
        """Put, and then raise `signal`. A PE that sees the signal also sees the data."""
        await self._put(pe, dst, src, signal)
        await self._quiet()

    @operation
    async def put_signal_nbi(self, pe: int, dst: Symmetric, src: Source, signal: Signal) -> None:
        """Like `put_signal`, but return once the put is queued."""
        await self._put(pe, dst, src, signal)

    @operation
    async def get(self, pe: int, src: Symmetric) -> NDArray[Any]:
        """Read `src` on `pe` into a new array."""
        span = await self._finish(self._native.get(pe, src._block))
        return Form(src.dtype, (len(src),)).view(span)

    @operation
    async def get_into(self, dst: Symmetric, pe: int, src: Symmetric) -> None:
        """Copy `src` on `pe` to the start of `dst` in this PE's own heap."""
        await self._put(self.pe, dst, src, None, pe)
        await self._quiet()

    @operation
    async def get_into_nbi(self, dst: Symmetric, pe: int, src: Symmetric) -> None:
        """Like `get_into`, but return once the copy is queued."""
        await self._put(self.pe, dst, src, None, pe)

    @operation
    async def signal_nbi(self, signal: Signal) -> None:
        """Queue a signal, which is raised when this PE's earlier operations have completed."""
        await self._finish(self.stream._native.signal(signal))

    @operation
    async def wait_until(self, word: Symmetric, comparison: Comparison, value: int) -> int:
        """Wait for one of this PE's own words without blocking a stream. Return its value."""
        condition = self._word(self.pe, word), comparison, value
        return await self._finish(self._session.native.wait(condition, self._timeout))

    @operation
    async def wait_until_nbi(self, word: Symmetric, comparison: Comparison, value: int) -> None:
        """Queue a wait, which blocks the stream's later operations."""
        condition = self._word(self.pe, word), comparison, value
        await self._finish(self.stream._native.wait(condition, self._timeout))

    @operation
    async def test(self, word: Symmetric, comparison: Comparison, value: int) -> bool:
        """Whether one of this PE's own words satisfies the comparison now."""
        condition = self._word(self.pe, word), comparison, value
        return bool(await self._finish(self._session.native.test([condition])))

    @operation
    async def fetch(self, pe: int, word: Symmetric) -> int:
        """Read a word of any PE now, without waiting for queued operations."""
        return await self._finish(self._session.native.fetch(self._word(pe, word)))

    async def _quiet(self) -> None:
        await self._finish(self.stream._native.synchronize())

    def _word(self, pe: int, word: Symmetric) -> Address:
        if word.dtype != np.int32 or len(word) != 1:
            message = f"a signal word is one int32, not {len(word)} of {word.dtype}"
            raise InvalidArgumentError(message, "INVALID_FIELD")
        return self.at(pe, word)

    async def _put(
        self, pe: int, dst: Symmetric, src: Source, signal: Signal | None, src_pe: int | None = None
    ) -> None:
        source: object
        if isinstance(src, Buffer | Address):
            source = src, min(src._room, dst.nbytes)
        elif isinstance(src, Symmetric):
            _check_same_dtype(src.dtype, dst.dtype)
            source = self.at(self.pe if src_pe is None else src_pe, src), src.nbytes
        else:
            array = _from_numbers(src, dst.dtype) if type(src) in _PLAIN else as_array(src)
            _check_same_dtype(plain_dtype(array.dtype), dst.dtype)
            source = as_bytes(array)
        await self._finish(self._native.put_nbi(pe, dst._block, source, signal))


class Membership(Generic[Mode]):
    """The state that all views of one PE share."""

    left = False

    def __init__(self, session: Session[Mode], native: _native.Team, pe: int, count: int) -> None:
        self.session, self.native, self.pe, self.pe_count = session, native, pe, count
        self.heap, self.stream = Buffer(session, native.heap()), Stream(session, native.stream())


_PLAIN = (bool, int, float, complex, list, tuple, range)


def _from_numbers(numbers: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "biu" and np.size(numbers) and np.asarray(numbers).dtype.kind not in "biu":
        raise TypeError(f"the destination holds {dtype}, and the source is not all integers")
    return np.asarray(numbers, dtype)


def _check_same_dtype(src: np.dtype[Any], dst: np.dtype[Any]) -> None:
    if src != dst:
        raise TypeError(
            f"the source holds {src}, but the destination {dst}; a put does not convert"
        )
