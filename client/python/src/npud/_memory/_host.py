"""Host memory that a chip copies to and from directly, and arrays as the ends of such copies."""

from __future__ import annotations

import operator
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _dtypes, _native
from .._calls import Mode, Releases, Resource, Session
from .._dtypes import DType
from .._tensors import _torch
from .._tensors._arrays import Form, HostData, Shape, as_array, as_bytes, room_after
from .._tensors._tensor import Tensor
from ..errors import ClosedError, InvalidArgumentError

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

    from .._work._commands import Signal

_shared: weakref.WeakKeyDictionary[Session[Any], list[weakref.ref[HostBuffer[Any]]]]
_shared = weakref.WeakKeyDictionary()


class HostBuffer(Resource[Mode]):
    """Zeroed host memory, from `Device.allocate_host`.

    On the Unix socket the daemon shares the memory, so the chip copies to and from the buffer, or
    any contiguous view of it, directly. Over TCP it is ordinary memory, and the same calls work.
    A view stays valid after a close, as ordinary memory.
    """

    size: int
    """In bytes."""
    shared: bool
    """Whether the daemon shares the memory."""

    def __init__(
        self, session: Session[Mode], native: _native.HostBuffer | None, size: int
    ) -> None:
        self._session, self._native = session, native
        self.size, self.shared = size, native is not None
        self._private = np.zeros(0 if native else size, np.uint8)
        if native:
            others = [it for it in _shared.get(session, []) if it() is not None]
            _shared[session] = [*others, weakref.ref(self)]

    def __repr__(self) -> str:
        return f"<npud.HostBuffer: {self.size} bytes>"

    def _release(self) -> Releases:
        return [self._native.close()] if self._native else []

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._closed:
            raise ClosedError("the host buffer has been closed", "CLOSED")
        address = self._native.address if self._native else _address_of(self._private)
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (address, False)}

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        # NumPy prefers `__array_interface__`, whose array keeps this object alive.
        return np.asarray(self, dtype).copy() if copy else np.asarray(self, dtype)

    def numpy(
        self, dtype: DType = np.uint8, shape: Shape | None = None, *, offset: int = 0
    ) -> NDArray[Any]:
        """A NumPy view. With no shape, it is flat and reaches the buffer's end."""
        form = Form.within(room_after(offset, self.size), dtype, shape)
        return np.ndarray(form.shape, form.dtype, np.asarray(self), offset)

    def torch(
        self, dtype: DType = np.uint8, shape: Shape | None = None, *, offset: int = 0
    ) -> TorchTensor:
        """Like `numpy`, but a PyTorch tensor on the CPU. `offset` must suit the element's size."""
        import torch

        array, torch_dtype = self.numpy(dtype, shape, offset=offset), _dtypes.to_torch(dtype)
        if offset % array.itemsize:
            message = f"offset {offset} is no multiple of {array.itemsize}, as {torch_dtype} needs"
            raise InvalidArgumentError(message, "INVALID_FIELD")
        return torch.from_numpy(array.view(_dtypes.carrier(array.dtype))).view(torch_dtype)


def _address_of(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def output_bytes(out: Any) -> NDArray[np.uint8]:
    """Return the bytes of an array that is to be filled. A copy of them would be of no use."""
    if _torch.is_tensor(out) and (out.device.type != "cpu" or out.is_conj() or out.is_neg()):
        raise TypeError(f"expected a plain tensor on the CPU, not one on {out.device}")
    if isinstance(out, Tensor) and not out.on_host:
        raise TypeError("expected host memory, not a tensor on an NPU")
    array = as_array(out)
    for is_wrong, problem in [
        (isinstance(out, np.generic) or not array.flags.writeable, "is read-only"),
        (not array.flags.c_contiguous, "is not contiguous in row-major order"),
        (not array.dtype.isnative, "has another byte order than the device"),
    ]:
        if is_wrong:
            raise InvalidArgumentError(f"the array to fill {problem}", "INVALID_FIELD")
    return as_bytes(array)


def in_shared_buffer(
    session: Session[Any], data: NDArray[np.uint8]
) -> tuple[_native.HostBuffer, int, int] | None:
    """Return the host buffer that holds `data`, with the offset and the size of `data`."""
    for reference in _shared.get(session, []):
        if (buffer := reference()) and buffer._native and not buffer._closed:
            offset = _address_of(data) - buffer._native.address
            if 0 <= offset <= buffer.size - data.size:
                return buffer._native, offset, data.size
    return None


def _offsets(what: str, offsets: ArrayLike) -> NDArray[np.uint64]:
    array = np.asarray(as_array(offsets) if _torch.is_tensor(offsets) else offsets)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {array.dtype}")
    if array.size and array.min() < 0:
        raise InvalidArgumentError(f"{what} has the negative offset {array.min()}", "INVALID_FIELD")
    return np.ascontiguousarray(array, np.uint64).reshape(-1)


def copy_blocks(
    session: Session[Any],
    commands: _native.Client | _native.Stream,
    device: object,
    host: HostData,
    offsets: tuple[ArrayLike, ArrayLike | None],
    block_bytes: int,
    *,
    to_host: bool,
    signal: Signal | None = None,
) -> _native.Call[None]:
    """`offsets` are those on the device, and those on the host. With no host offsets, pack."""
    if (block_bytes := operator.index(block_bytes)) < 0:
        raise InvalidArgumentError(f"block_bytes is {block_bytes}", "INVALID_FIELD")
    data, on_device = (
        output_bytes(host) if to_host else as_bytes(host),
        _offsets("offsets", offsets[0]),
    )
    if offsets[1] is None:
        on_host = np.arange(on_device.size, dtype=np.uint64) * np.uint64(block_bytes)
    else:
        on_host = _offsets("host_offsets", offsets[1])
    layout = device, block_bytes, as_bytes(on_device), as_bytes(on_host)
    memory = in_shared_buffer(session, data) or data
    return _native.copy_blocks(session.native, commands, layout, memory, to_host, signal)
