"""Ordered queues of commands, their results, and events."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from .. import _native
from .._calls import Connected, Mode, Releases, Resource, Session, operation
from .._dtypes import DType
from .._memory import _host
from .._memory._buffer import Place, room_at
from .._native import Stream as NativeStream
from .._tensors._arrays import Form, HostData, Shape, as_bytes
from ..errors import Error
from ._commands import Commands, Comparison, Condition
from ._kernels import Launch

T = TypeVar("T")


class Pending(Connected[Mode], Generic[T, Mode]):
    """The result of a queued command. Dropping it does not cancel the command."""

    def __init__(
        self,
        stream: Stream[Mode],
        native: _native.Pending[Any],
        convert: Callable[[Any], T] = lambda value: value,
    ) -> None:
        self._session, self._native, self._convert = stream._session, native, convert
        # Collecting the stream would cancel the command.
        self._stream = stream

    @operation
    async def result(self) -> T:
        """Wait for the command. After an interruption, this can be called again."""
        return self._convert(await self._finish(self._native.result()))


class Event(Resource[Mode]):
    """A point in a stream that can be waited for and timed."""

    def __init__(self, session: Session[Mode], native: _native.Event) -> None:
        self._session, self._native = session, native

    def _release(self) -> Releases:
        return [self._native.close()]

    @operation
    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the latest recording, or for the first recording if there is none yet."""
        await self._finish(self._native.wait(timeout))

    @operation
    async def since(self, start: Event[Mode]) -> float:
        """Wait for both events, and return the device's seconds from `start` to this event."""
        return await self._finish(self._native.since(start._native))


class Stream(Commands[Mode]):
    """An ordered queue of commands. Its methods return once the command is queued.

    A failure drops every later command, and each method raises the failure until it is
    acknowledged. Closing cancels the unfinished commands. A `with` block that ends normally
    synchronizes first.
    """

    _native: NativeStream

    def __init__(self, session: Session[Mode], native: NativeStream) -> None:
        self._session, self._native = session, native

    async def _before_close(self) -> None:
        await self._finish(self._native.synchronize())

    @operation
    async def write(self, dst: Place, data: HostData) -> None:
        """Write an array of any size. It has been copied when this returns.

        If this is interrupted or cancelled, a prefix of the array may have been queued.
        """
        await self._finish(self._native.write(dst, as_bytes(data)))

    @operation
    async def read(
        self, src: Place, dtype: DType = np.uint8, shape: Shape | None = None
    ) -> Pending[NDArray[Any], Mode]:
        """Read into a new array. With no shape, it is flat and reaches the end of `src`."""
        form = Form.within(room_at(src), dtype, shape)
        pending = await self._finish(self._native.read(src, form.size))
        return Pending(self, pending, form.view)

    @operation
    async def read_into(self, src: Place, out: HostData) -> None:
        """Fill an existing array. This is `gather` with one block."""
        data = _host.output_bytes(out)
        block = src, data, ([0], None), data.size
        await self._finish(_host.copy_blocks(self._session, self._native, *block, to_host=True))

    @operation
    async def fill(self, dst: Place, byte: int, size: int | None = None) -> None:
        """Set `size` bytes, or by default all bytes up to the end of `dst`."""
        await self._finish(self._native.fill(dst, room_at(dst) if size is None else size, byte))

    if not TYPE_CHECKING:

        @functools.wraps(Commands.launch)
        def launch(self, launch: Launch) -> object:
            # A launch that is sent again takes one native call, and no coroutine.
            if self._session.blocking:
                if is_queued := self._native.launch_now(launch):
                    return None
                if is_queued is None:
                    launch._note_sending()
            return Commands.launch(self, launch)

    @operation
    async def time(self, launch: Launch) -> Pending[list[float], Mode]:
        """Run a kernel, and return the device's time in seconds for each repeat."""
        return Pending(self, await self._finish(self._native.time(launch._encode())))

    @operation
    async def wait(
        self, word: Place, comparison: Comparison, value: int, timeout: float | None = None
    ) -> Pending[int, Mode]:
        """Block later commands until the word satisfies the comparison, and return its value."""
        call = self._native.wait((word, comparison, value), timeout)
        return Pending(self, await self._finish(call))

    @operation
    async def wait_any(
        self, conditions: Sequence[Condition], timeout: float | None = None
    ) -> Pending[dict[int, int], Mode]:
        """Block later commands until a condition is true. The result is as for `Client.test`."""
        call = self._native.wait_many(conditions, False, timeout)
        return Pending(self, await self._finish(call))

    @operation
    async def wait_all(
        self, conditions: Sequence[Condition], timeout: float | None = None
    ) -> Pending[dict[int, int], Mode]:
        """Like `wait_any`, but wait until each condition has been true at some moment."""
        call = self._native.wait_many(conditions, True, timeout)
        return Pending(self, await self._finish(call))

    @operation
    async def test(self, conditions: Sequence[Condition]) -> Pending[dict[int, int], Mode]:
        """Return the conditions that are true once all earlier commands have completed."""
        return Pending(self, await self._finish(self._native.test(conditions)))

    @operation
    async def fetch(self, word: Place) -> Pending[int, Mode]:
        """Read a signal word once everything before this has completed."""
        return Pending(self, await self._finish(self._native.fetch(word)))

    @operation
    async def record(self, event: Event[Mode]) -> None:
        """Record an event of this stream's chip."""
        await self._finish(self._native.record(event._native))

    @operation
    async def wait_event(self, event: Event[Mode], timeout: float | None = None) -> None:
        """Block later commands until the event's latest recording completes."""
        await self._finish(self._native.wait_event(event._native, timeout))

    @operation
    async def mark(
        self,
        text: str,
        kind: Literal["instant", "range-start", "range-end"] = "instant",
        id: int = 0,
    ) -> None:
        """Put a marker in traces. `id` pairs a range's start with its end."""
        await self._finish(self._native.mark(kind, text, id))

    def set_external_id(self, id: int) -> None:
        """Set the `external_id` that later commands have in traces. 0 means no id."""
        self._native.set_external_id(id)

    @operation
    async def cann_id(self) -> int | None:
        """The stream's id in CANN's logs and profiles. The id changes after a failure."""
        return await self._finish(self._native.cann_id())

    @operation
    async def synchronize(self) -> None:
        """Wait until everything queued so far has completed."""
        await self._finish(self._native.synchronize())

    @operation
    async def cancel(self) -> None:
        """Stop the running command and drop the rest. This is a failure, so acknowledge it."""
        await self._finish(self._native.cancel())

    def acknowledge(self) -> Error | None:
        """Clear and return the failure that a method has raised. The buffers are not affected."""
        return self._native.acknowledge()
