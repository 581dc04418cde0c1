"""Each method is written once, as a coroutine, and has a blocking and an asyncio form."""

from __future__ import annotations

import asyncio
import functools
import itertools
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, cast, overload

from typing_extensions import Self, TypeVar

from . import _native


class Blocking:
    """For annotations: `npud.Buffer` is `npud.Buffer[npud.Blocking]`, whose methods block."""


class Asyncio:
    """For annotations: the methods of an `npud.Buffer[npud.Asyncio]` are coroutines."""


Mode = TypeVar("Mode", default=Blocking)
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
P = ParamSpec("P")
Releases: TypeAlias = list[_native.Call[None]]


class _Waiters:
    """The calls that wait on one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = _native.Doorbell()
        self.tokens = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.doorbell.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.doorbell.take():
            if (future := self.futures.get(token)) and not future.done():
                future.set_result(None)


_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters]
_waiters = weakref.WeakKeyDictionary()


async def finish_on_loop(call: _native.Call[T]) -> T:
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))
    token = next(waiters.tokens)
    try:
        while (done := call.poll(waiters.doorbell, token)) is None:
            waiters.futures[token] = loop.create_future()
            await waiters.futures[token]
        return done[0]
    finally:
        waiters.futures.pop(token, None)
        call.cancel()


class Session(Generic[Mode]):
    """A connection, and the way its calls are finished."""

    def __init__(self, native: _native.Client, *, blocking: bool) -> None:
        self.native, self.blocking = native, blocking


class Connected(Generic[Mode]):
    """The base of every object that belongs to a client."""

    _session: Session[Mode]

    async def _finish(self, call: _native.Call[T]) -> T:
        return call.wait() if self._session.blocking else await finish_on_loop(call)

    def __reduce__(self) -> Any:
        raise TypeError(
            f"a {type(self).__name__} belongs to one connection, and cannot be pickled or copied; "
            "connect in the other process, and pass it a name or a handle"
        )


class Operation(Protocol[P, R_co]):
    """Tells a type checker that a method blocks or is a coroutine, by its object's mode."""

    @overload
    def __get__(self, instance: Connected[Blocking], owner: object) -> Callable[P, R_co]: ...
    @overload
    def __get__(
        self, instance: Connected[Asyncio], owner: object
    ) -> Callable[P, Coroutine[Any, Any, R_co]]: ...


def operation(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Operation[P, T]:
    @functools.wraps(method)
    def in_either_form(self: Connected[Any], /, *args: P.args, **kwargs: P.kwargs) -> object:
        coroutine = method(self, *args, **kwargs)
        return _run(coroutine) if self._session.blocking else coroutine

    return cast("Operation[P, T]", in_either_form)


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast("T", finished.value)
    raise AssertionError("a blocking call never suspends")


def unless_interrupted(releases: Releases, cause: BaseException | None) -> Releases:
    """Return the calls to wait for. Ctrl-C and cancellation must work even if the daemon hangs."""
    if cause is None or isinstance(cause, Exception):
        return releases
    return [_native.Call.in_background(releases)]


class Resource(Connected[Mode]):
    """An object that is released by `close`, by the end of a `with` block, or by collection."""

    _closed = False

    @property
    def closed(self) -> bool:
        """Whether this object or its client is closed. Always true in a forked child."""
        return self._closed or not self._session.native.is_open()

    @operation
    async def close(self) -> None:
        """Release the object. A second call, or a call in a forked child, does nothing."""
        await self._close()

    async def _close(self, cause: BaseException | None = None) -> None:
        for call in unless_interrupted(self._begin_close(), cause):
            await self._finish(call)

    def _begin_close(self) -> Releases:
        self._closed = True
        return self._release()

    def _release(self) -> Releases:
        raise NotImplementedError

    async def _before_close(self) -> None:
        """Runs before the close, when a `with` block ends without an exception."""

    async def _exit(self, cause: BaseException | None) -> None:
        try:
            if cause is None and not self.closed:
                await self._before_close()
        except BaseException as error:
            await self._close(error)
            raise
        await self._close(cause)

    def __enter__(self) -> Self:
        if not self._session.blocking:
            raise TypeError("this comes from npud.connect_async(), and needs `async with`")
        return self

    def __exit__(self, _type: object, cause: BaseException | None, *_: object) -> None:
        _run(self._exit(cause))

    async def __aenter__(self) -> Self:
        if self._session.blocking:
            raise TypeError("this comes from npud.connect(), and needs a plain `with`")
        return self

    async def __aexit__(self, _type: object, cause: BaseException | None, *_: object) -> None:
        await self._exit(cause)
