"""Sequences of commands that the daemon checks once, and that one command then runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _native
from .._calls import Mode, Releases, Resource, Session
from .._memory._buffer import Place, room_at
from .._tensors._arrays import HostData
from ._commands import Comparison, Signal, Transfer, encode_transfer
from ._kernels import Launch


class Recorder:
    """Collects the steps for `Device.record`. Its methods are a stream's, and send nothing.

    `Argument.marked`, `Address.marked` and `value_parameter` make a parameter, for which each
    replay gives a new value. Parameters count from 0. Host data is part of the recording.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[str, object]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def launch(self, launch: Launch) -> None:
        """Run a kernel."""
        self._steps.append(("launch", launch._encode()))

    def fill(self, dst: Place, byte: int, size: int | None = None) -> None:
        """Set `size` bytes, or by default all bytes up to the end of `dst`."""
        self._steps.append(("fill", (dst, room_at(dst) if size is None else size, byte)))

    def write(self, dst: Place, data: HostData) -> None:
        """Write up to 2 MiB."""
        self.copy(dst, data)

    def copy(self, dst: Place, src: Place | HostData, size: int | None = None) -> None:
        """Copy `size` bytes, or else all of `src`."""
        self.copy_many([Transfer(dst, src, size)])

    def put_signal(
        self,
        dst: Place,
        src: Place | HostData,
        signal: Signal,
        size: int | None = None,
        *,
        value_parameter: int | None = None,
    ) -> None:
        """Copy, and then raise `signal`."""
        self.copy_many([Transfer(dst, src, size)], signal, value_parameter=value_parameter)

    def signal(self, signal: Signal, *, value_parameter: int | None = None) -> None:
        """Raise a signal once all earlier steps have completed."""
        self.copy_many([], signal, value_parameter=value_parameter)

    def copy_many(
        self,
        transfers: Iterable[Transfer],
        signal: Signal | None = None,
        *,
        value_parameter: int | None = None,
    ) -> None:
        """Copy many pieces in any order, and then raise `signal` if there is one."""
        pieces = [_with_own_data(*encode_transfer(*piece)) for piece in transfers]
        self._steps.append(("put", (pieces, signal, value_parameter)))

    def wait(
        self,
        word: Place,
        comparison: Comparison,
        value: int,
        timeout: float | None = None,
        *,
        value_parameter: int | None = None,
    ) -> None:
        """Block the later steps until the word satisfies the comparison."""
        self._steps.append(("wait", ((word, comparison, value), timeout, value_parameter)))


def _with_own_data(dst: Place, src: Any) -> tuple[Place, Any]:
    return dst, src.copy() if isinstance(src, np.ndarray) else src


class Recording(Resource[Mode]):
    """Steps that the daemon has checked. Until it is closed, it keeps their buffers and kernels."""

    def __init__(self, session: Session[Mode], native: _native.Recording) -> None:
        self._session, self._native = session, native

    def _release(self) -> Releases:
        return [self._native.close()]
