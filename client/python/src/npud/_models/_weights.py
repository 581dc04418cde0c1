"""Moves a model's storages into a draft, so that the chip never holds the model twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _dtypes
from .._drafts._draft import Draft
from .._packing import TensorInfo, entry_of
from .._tensors import _layouts, _npu, _storages
from . import Declined
from ._graph import layout_of
from ._record import Storage

# Each batch gets one buffer. It has this share of the model, or the size of the largest storage.
_BATCHES = 256


def plan(storages: Sequence[Storage]) -> list[tuple[Storage, TensorInfo]]:
    """Neighbours move together, because PyTorch frees only whole segments."""
    in_order = sorted(storages, key=lambda it: _storages.key(it.tensors[0]))
    return [(storage, _entry_for(storage)) for storage in in_order]


def move(planned: list[tuple[Storage, TensorInfo]], draft: Draft, device: torch.device) -> None:
    """Copy each storage, and make the tensors of a shared one view the copy."""
    _storages.synchronize(device)
    release_cached_memory(device)
    for batch in _batches(planned):
        entries = draft._allocate([info for _, info in batch])
        for (storage, _), entry in zip(batch, entries, strict=True):
            copy_bytes(entry.storage().torch(), storage.tensors[0])
        _storages.synchronize(device)
        for (storage, _), entry in zip(batch, entries, strict=True):
            if storage.is_shared:
                whole = entry.torch()
                for tensor in storage.tensors:
                    tensor.data = view_of(whole, layout_of(tensor))
        release_cached_memory(device)


def view_of(whole: torch.Tensor, layout: Sequence[Any]) -> torch.Tensor:
    """Return the view of a storage that `layout_of` has described."""
    name, shape, strides, offset = layout
    if (dtype := dtype_named(name)) != whole.dtype:
        is_flat = whole.dtype == torch.uint8 and whole.dim() == 1
        whole = (whole[: len(whole) - len(whole) % dtype.itemsize] if is_flat else whole).view(
            dtype
        )
    return whole.as_strided(shape, strides, offset).detach()


def copy_bytes(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy one tensor's whole storage to another's. This needs no operator of CANN's."""
    _storages.raw(target).copy_(_storages.raw(source))


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise TypeError(f"{name!r} is not a dtype")
    return dtype


def release_cached_memory(device: torch.device) -> None:
    if device.type == "npu":
        torch.npu.empty_cache()


def _batches(
    planned: list[tuple[Storage, TensorInfo]],
) -> Iterator[list[tuple[Storage, TensorInfo]]]:
    sizes = [info.nbytes for _, info in planned]
    limit = max(*sizes, sum(sizes) // _BATCHES, 0) if sizes else 0
    start = total = 0
    for position, size in enumerate(sizes):
        if total + size > limit:
            yield planned[start:position]
            start, total = position, 0
        total += size
    if total:
        yield planned[start:]


def _entry_for(storage: Storage) -> TensorInfo:
    """The entry covers the whole storage. If one of its tensors does too, it has that layout."""
    first = storage.tensors[0]
    size = first.untyped_storage().nbytes()
    if _storages.format_of(first) is not None:
        whole = _npu._whole_storage(first)
        if not whole.is_contiguous() or _storages.format_of(whole) not in _layouts.KNOWN_FORMATS:
            raise Declined(f"{storage.name} has an npu_format that npud cannot describe")
        return entry_of(storage.name, whole)[0]
    is_typed = str(first.dtype).removeprefix("torch.") in {it.name for it in _dtypes.NUMPY.values()}
    if is_typed and all(tensor.dtype == first.dtype for tensor in storage.tensors):
        for tensor in storage.tensors:
            if tensor.nbytes == size and _layouts.base_shape(tensor.shape, tensor.stride()):
                return entry_of(storage.name, tensor)[0]
    return TensorInfo(storage.name, "U8", (size,), (1,), None, 0, 0, size)
