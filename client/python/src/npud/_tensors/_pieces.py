"""A tensor's bytes in bounded pieces, so that a copy needs little of the host's memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _layouts, _npu, _storages, _torch
from ._arrays import as_bytes
from ._tensor import Tensor

if TYPE_CHECKING:
    import torch

PIECE_BYTES = 16 << 20

Pieces: TypeAlias = Iterator[NDArray[np.uint8]]


def of_array(array: NDArray[Any]) -> Pieces:
    """The elements in row-major order."""
    if array.nbytes <= PIECE_BYTES or (array.flags.c_contiguous and array.dtype.isnative):
        yield as_bytes(array)
    elif rows := PIECE_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield as_bytes(array[start : start + rows])
    else:
        for row in array:
            yield from of_array(row)


def of_attached(tensor: Tensor) -> Pieces:
    """The bytes of its storage."""
    storage = tensor.storage()
    for start in range(0, storage.nbytes, PIECE_BYTES):
        size = min(PIECE_BYTES, storage.nbytes - start)
        span, address = storage._span.slice(start, size), storage.address + start
        yield as_bytes(dataclasses.replace(storage, shape=(size,), address=address, _span=span))


def of_storage(tensor: torch.Tensor) -> Pieces:
    """The bytes of the whole storage that the tensor views."""
    return _of_bytes(tensor, 0, tensor.untyped_storage().nbytes())


def of_npu_extent(tensor: torch.Tensor) -> Pieces:
    """The same bytes as `_torch.npu_storage` returns."""
    has_gaps = _layouts.base_shape(tensor.shape, tensor.stride()) is None
    if tensor.is_conj() or tensor.is_neg() or (has_gaps and _npu.format_of(tensor) is None):
        return of_array(_torch.npu_storage(tensor))
    address, size = _npu.extent(tensor)
    return _of_bytes(tensor, address - tensor.untyped_storage().data_ptr(), size)


def _of_bytes(tensor: torch.Tensor, offset: int, size: int) -> Pieces:
    import torch

    _storages.synchronize(tensor.device)
    for start in range(0, size, PIECE_BYTES):
        source = _storages.raw(tensor, offset + start, min(PIECE_BYTES, size - start))
        if source.device.type == "cpu":
            yield source.numpy()
            continue
        # The aligned memory that `cpu()` allocates would fragment the heap, and make it grow.
        piece = np.empty(len(source), np.uint8)
        torch.from_numpy(piece).copy_(source)
        yield piece
