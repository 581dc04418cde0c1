"""Kernel objects, and launches of their functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from .. import _native
from .._calls import Mode, Releases, Resource, Session
from .._memory._buffer import Address, Buffer, Place
from .._tensors._arrays import HostData, as_bytes


@dataclasses.dataclass(frozen=True)
class Function:
    """A kernel of a loaded module."""

    key: str | int
    """Its name or its tiling key."""
    takes_sync_address: bool
    """Whether its first argument must be `Argument.sync_address()`."""
    _native: _native.Function = dataclasses.field(repr=False)


class Module(Resource[Mode]):
    """A loaded kernel object. Closing unloads it once no queued launch uses it."""

    def __init__(self, session: Session[Mode], native: _native.Module) -> None:
        self._session, self._native = session, native
        self._functions: dict[str | int, Function] = {}

    def _release(self) -> Releases:
        for function in self._functions.values():
            function._native.close()
        return [self._native.close()]

    @property
    def function_names(self) -> list[str]:
        """The names of all its kernels."""
        return self._native.function_names()

    def function(self, key: str | int) -> Function:
        """Find a kernel by its name or its tiling key. An error lists similar names."""
        found = self._native.function(key)
        return self._functions.setdefault(key, Function(key, found.takes_sync_address, found))


@dataclasses.dataclass(frozen=True)
class Argument:
    """A kernel's argument that is neither an address nor a scalar."""

    _encoded: tuple[str, object]

    @staticmethod
    def sync_address() -> Argument:
        """The hardware (FFTS) address through which cube and vector cores synchronize."""
        return Argument(("sync", None))

    @staticmethod
    def raw(data: HostData, alignment: int) -> Argument:
        """A structure by value, at a power-of-two alignment of up to 64."""
        return Argument(("raw", (as_bytes(data).tobytes(), alignment)))

    @staticmethod
    def tiling(data: HostData) -> Argument:
        """A pointer to a copy of `data` on the device."""
        return Argument(("tiling", as_bytes(data).tobytes()))

    @staticmethod
    def workspace(size: int) -> Argument:
        """A pointer to scratch memory, whose contents are undefined."""
        return Argument(("workspace", size))

    @staticmethod
    def marked(value: ArgumentLike, parameter: int) -> Argument:
        """In a `Recorder`, a parameter. Each replay gives an address or a value of this size."""
        return Argument(("marked", (encode_argument(parameter, value, "parameter"), parameter)))

    @staticmethod
    def akg_tensor(data: Place, sizes: Sequence[int], strides: Sequence[int]) -> list[ArgumentLike]:
        """The several arguments that stand for a tensor in AKG's dynamic-shape kernels."""
        return [data, data, *map(np.int64, [0, *sizes, *strides])]


ArgumentLike: TypeAlias = Buffer[Any] | Address | np.generic | Argument | None


def encode_argument(
    position: int, argument: ArgumentLike, what: str = "argument"
) -> tuple[str, object]:
    if isinstance(argument, Buffer | Address):
        return "address", argument
    if isinstance(argument, np.generic) and not isinstance(argument, np.flexible):
        return "raw", (argument.tobytes(), argument.dtype.alignment)
    if isinstance(argument, Argument):
        return argument._encoded
    if argument is None:
        return "null", None
    raise TypeError(
        f"{what} {position} is of type {type(argument).__name__}; a kernel takes a Buffer, an "
        "Address, an Argument, None, or a scalar with a width, such as numpy.int32(1)"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchAttributes:
    """CANN's attributes of a launch, for the launch paths that carry them."""

    schedule_mode: int | None = None
    dynamic_ubuf_bytes: int | None = None
    engine_type: int | None = None
    block_dim_offset: int | None = None
    block_task_prefetch: bool | None = None
    data_dump: bool | None = None
    timeout_seconds: int | None = None
    timeout_microseconds: int | None = None
    profiling: bool | None = None


@dataclasses.dataclass(frozen=True)
class TritonGrid:
    """The grid of a triton-ascend kernel, and what its compiler reports about it."""

    x: int
    y: int = 1
    z: int = 1
    _: dataclasses.KW_ONLY
    sync_address: bool = True
    """False on chips that have no sync address, and under `TRITON_DISABLE_FFTS`."""
    locks: Place | None = None
    """`lock_num` cells of int64, which the caller has initialized."""
    workspace_bytes: int = 0
    """`workspace_size`, which is for one program of the grid."""
    simt_only: bool = False


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel launch. It can be sent many times, and a stream then converts it only once."""

    function: Function
    blocks: int | TritonGrid
    """A `TritonGrid` also selects triton-ascend's layout of the arguments."""
    arguments: Sequence[ArgumentLike] = ()
    """Buffers and addresses, NumPy scalars, `Argument`s, and None for a null pointer."""
    _: dataclasses.KW_ONLY
    layout: Literal["packed", "akg"] = "packed"
    """Each argument at its natural alignment, or in an 8-byte slot as for AKG's static shapes."""
    timeout: float | None = None
    """In seconds, from when the launch is first in its stream. None means the daemon's default."""
    repeat: int = 1
    attributes: LaunchAttributes | None = None

    _was_sent: ClassVar[bool] = False
    _prepared: ClassVar[_native.Prepared | None] = None

    def _encode(self) -> tuple[object, ...]:
        layout: str = self.layout
        blocks: object = self.blocks
        if isinstance(grid := self.blocks, TritonGrid):
            extras = grid.sync_address, grid.locks, grid.workspace_bytes, grid.simt_only
            layout, blocks = "triton", ((grid.x, grid.y, grid.z), *extras)
        arguments = [encode_argument(*numbered) for numbered in enumerate(self.arguments)]
        options = self.timeout, self.repeat, self.attributes
        return self.function._native, layout, blocks, arguments, *options

    def _note_sending(self) -> None:
        """Keep the converted launch from its second use on. Many launches are used only once."""
        if not self._was_sent:
            vars(self)["_was_sent"] = True
        elif isinstance(self.arguments, list | tuple):
            arguments = tuple(self.arguments)
            locks = self.blocks.locks if isinstance(self.blocks, TritonGrid) else None
            bases = [base for it in (*arguments, locks) if (base := _base_of(it)) is not None]
            native = _native.Prepared(self._encode(), arguments, self.function._native, bases)
            vars(self)["_prepared"] = native


def _base_of(argument: object) -> object:
    """The native buffer or team that an argument points into, if there is one."""
    match argument:
        case Buffer() | Address():
            return argument._place[0]
        case Argument(("marked", (("address", place), _))):
            return _base_of(place)
        case Argument(("address", place)):
            return _base_of(place)
    return None
