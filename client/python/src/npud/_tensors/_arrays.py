"""Conversions of host memory: from a caller's data to bytes, and from bytes to arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

from .. import _dtypes, _native
from .._dtypes import DType
from ..errors import InvalidArgumentError, OutOfRangeError
from . import _torch
from ._tensor import Tensor


class SupportsArray(Protocol):
    def __array__(self) -> NDArray[Any]: ...


HostData: TypeAlias = Buffer | SupportsArray
"""A NumPy array or scalar, a PyTorch tensor, `bytes`, or anything that NumPy can view."""
Shape: TypeAlias = SupportsIndex | Sequence[int]


def as_array(data: Any) -> NDArray[Any]:
    """Lists and Python numbers are refused, because they have no fixed width."""
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    if isinstance(data, Tensor):
        return data._to_host()
    if _torch.is_tensor(data):
        return _torch.to_numpy(data)
    if hasattr(data, "__array__"):
        return np.asarray(data)
    if hasattr(data, "__dlpack__"):
        return np.from_dlpack(data)
    try:
        return np.asarray(memoryview(data))
    except TypeError:
        raise TypeError(f"expected an array or bytes, not {type(data).__name__}") from None


def as_bytes(data: Any) -> NDArray[np.uint8]:
    """Return row-major bytes in the device's byte order. Copy only if necessary."""
    array = as_array(data)
    return np.ascontiguousarray(array, plain_dtype(array.dtype)).reshape(-1).view(np.uint8)


def plain_dtype(dtype: DType) -> np.dtype[Any]:
    plain = _dtypes.to_numpy(dtype)
    if plain.hasobject or plain.itemsize == 0:
        raise TypeError(f"device memory cannot hold the dtype {plain}")
    return plain if plain.isnative else plain.newbyteorder("=")


def check_room(size: int, room: int) -> None:
    if size > room:
        message = f"{size} bytes pass the end of the memory, which has {room} left there"
        raise OutOfRangeError(message, "OUT_OF_BOUNDS", {"value": str(size), "limit": str(room)})


def room_after(offset: int, size: int) -> int:
    offset = operator.index(offset)
    if not 0 <= offset <= size:
        raise OutOfRangeError(f"offset {offset} is outside {size} bytes of memory", "OUT_OF_BOUNDS")
    return size - offset


class Form(NamedTuple):
    """How to read some bytes as an array."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @staticmethod
    def within(room: int, dtype: DType, shape: Shape | None) -> Form:
        """With no shape, the array is flat and has as many elements as fit."""
        dtype = plain_dtype(dtype)
        if shape is None:
            return Form(dtype, (room // dtype.itemsize,))
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        if any(length < 0 for length in lengths):
            raise InvalidArgumentError(f"the shape {lengths} is negative", "INVALID_FIELD")
        check_room(Form(dtype, lengths).size, room)
        return Form(dtype, lengths)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, span: _native.Span) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, np.asarray(span))
