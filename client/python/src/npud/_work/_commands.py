"""Commands that can be sent both ways: as a call of a client, or on a stream."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from numpy.typing import ArrayLike

from .. import _native
from .._calls import Mode, Releases, Resource, operation
from .._memory import _host
from .._memory._buffer import Address, Buffer, Place
from .._tensors._arrays import Form, HostData, as_bytes
from ._kernels import ArgumentLike, Launch, encode_argument

if TYPE_CHECKING:
    from ._recording import Recording

Comparison: TypeAlias = Literal["==", "!=", ">", ">=", "<", "<="]
Condition: TypeAlias = tuple[Place, Comparison, int]
"""A signal word, and what it is compared with: `(buffer.at(4), ">=", 1)`."""


class Signal(NamedTuple):
    """An update of a signal word: a 4-byte-aligned int32 in device memory."""

    word: Place
    op: Literal["set", "add"]
    value: int
    request_id: str = ""
    """Makes a retry safe: only one of a client's requests with the same id is applied."""

    @staticmethod
    def set(word: Place, value: int, *, request_id: str = "") -> Signal:
        """Store `value` in the word."""
        return Signal(word, "set", value, request_id)

    @staticmethod
    def add(word: Place, value: int, *, request_id: str = "") -> Signal:
        """Add `value` to the word, wrapping on overflow."""
        return Signal(word, "add", value, request_id)


class Transfer(NamedTuple):
    """One piece of a copy. Its source is device memory, or up to 2 MiB of host memory."""

    dst: Place
    src: Place | HostData
    size: int | None = None
    """In bytes. None means the whole source."""


def encode_transfer(
    dst: Place, src: Place | HostData, size: int | None = None
) -> tuple[Place, Any]:
    if isinstance(src, Buffer | Address):
        return dst, (src, src._room if size is None else size)
    data = as_bytes(src)
    return dst, data[: Form.within(data.size, data.dtype, size).size]


class Commands(Resource[Mode]):
    """These methods return on completion for a client, and once queued for a stream."""

    _native: _native.Client | _native.Stream

    def _release(self) -> Releases:
        return [self._native.close()]

    @operation
    async def copy(self, dst: Place, src: Place | HostData, size: int | None = None) -> None:
        """Copy `size` bytes, or else all of `src`, within or between chips."""
        await self._finish(self._native.copy([encode_transfer(dst, src, size)], None))

    @operation
    async def put_signal(
        self, dst: Place, src: Place | HostData, signal: Signal, size: int | None = None
    ) -> None:
        """Copy, and then raise `signal`. A reader that sees the signal also sees the data."""
        await self._finish(self._native.copy([encode_transfer(dst, src, size)], signal))

    @operation
    async def copy_many(self, transfers: Iterable[Transfer], signal: Signal | None = None) -> None:
        """Copy many pieces in any order, and then raise `signal` if there is one."""
        await self._finish(
            self._native.copy([encode_transfer(*piece) for piece in transfers], signal)
        )

    @operation
    async def gather(
        self,
        dst: HostData,
        src: Place,
        offsets: ArrayLike,
        block_bytes: int,
        *,
        host_offsets: ArrayLike | None = None,
        signal: Signal | None = None,
    ) -> None:
        """Copy the blocks at `offsets` in `src` to host memory, and then raise `signal`.

        There may be any number of blocks, and offsets are in bytes. With no `host_offsets`, the
        blocks lie one after the other in `dst`. The chip copies straight into a `HostBuffer` or a
        view of one. Any other array is filled through messages, and a stream then waits for them.
        """
        blocks = src, dst, (offsets, host_offsets), block_bytes
        await self._finish(
            _host.copy_blocks(self._session, self._native, *blocks, to_host=True, signal=signal)
        )

    @operation
    async def scatter(
        self,
        dst: Place,
        src: HostData,
        offsets: ArrayLike,
        block_bytes: int,
        *,
        host_offsets: ArrayLike | None = None,
        signal: Signal | None = None,
    ) -> None:
        """The reverse of `gather`: copy blocks of host memory to `offsets` in `dst`.

        A stream reads a `HostBuffer` when the copy runs, so leave the blocks unchanged until then.
        """
        blocks = dst, src, (offsets, host_offsets), block_bytes
        await self._finish(
            _host.copy_blocks(self._session, self._native, *blocks, to_host=False, signal=signal)
        )

    @operation
    async def signal(self, signal: Signal) -> None:
        """Raise a signal. A stream raises it once all earlier commands have completed."""
        await self._finish(self._native.signal(signal))

    @operation
    async def launch(self, launch: Launch) -> None:
        """Run a kernel."""
        await self._finish(self._native.launch(launch._encode()))

    @operation
    async def replay(self, recording: Recording[Mode], *values: ArgumentLike) -> None:
        """Run all the steps of a recording as one command, with one value for each parameter.

        A value is an address, or a NumPy scalar or an `Argument` of the recorded size. That of a
        signal or a wait is a `numpy.int32`.
        """
        encoded = [encode_argument(*numbered, "value") for numbered in enumerate(values)]
        await self._finish(self._native.replay(recording._native, encoded))
