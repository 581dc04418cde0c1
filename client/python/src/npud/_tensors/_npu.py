"""torch_npu's tensors, through its storage constructors.

DLPack is no substitute: torch_npu's import of it has no formats and no fp8, and records a wrong
description of the storage. The constructors also copy to the host with no operator of CANN's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from ..errors import InvalidArgumentError, UnimplementedError
from . import _layouts, _queue

if TYPE_CHECKING:
    import torch


def view(
    span: _native.Span,
    address: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    npu_format: int | None,
) -> torch.Tensor:
    """Return a tensor over `span`, which starts at `address`."""
    import torch
    import torch_npu

    base = _layouts.base_shape(shape, strides)
    is_plain = npu_format in _layouts.PLAIN_FORMATS
    if is_plain:
        base = (_layouts.elements_spanned(shape, strides),) if base is None else base
        npu_format = {4: _layouts.NCHW, 5: _layouts.NCDHW}.get(len(base), _layouts.ND)
    elif npu_format not in _layouts.KNOWN_FORMATS:
        raise _format_lost(f"npu_format {npu_format} is unknown; view the tensor's storage()")
    elif base is None:
        raise _format_lost(f"npu_format {npu_format} cannot have the strides {tuple(strides)}")
    _layouts.check_storage(npu_format, shape, strides, dtype.itemsize, span.size)

    torch_npu.npu.init()
    _queue.lend(span)
    device = torch.device("npu", span.device()[1])
    try:
        whole = _construct(address, span.size, device, span, dtype, base, npu_format)
    except RuntimeError as error:
        if is_plain:
            raise
        raise _format_lost(f"this torch_npu refuses npu_format {npu_format}: {error}") from error
    if not is_plain and (kept := format_of(whole)) != npu_format:
        raise _format_lost(
            f"this torch_npu made format {kept} of npu_format {npu_format}; it needs "
            "release 7.3.0 or later"
        )
    if (whole.shape, whole.stride()) == (tuple(shape), tuple(strides)):
        return whole
    return whole.as_strided(shape, strides)


def format_of(tensor: torch.Tensor) -> int | None:
    """Return None for a plain format."""
    import torch_npu

    # PyTorch would run an operator to apply a pending conjugation or negation.
    tensor = tensor.conj() if tensor.is_conj() else tensor
    tensor = tensor._neg_view() if tensor.is_neg() else tensor
    npu_format = int(torch_npu.get_npu_format(tensor))
    return None if npu_format in _layouts.PLAIN_FORMATS else npu_format


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address and the size of the memory that holds a tensor's elements."""
    if format_of(tensor) is not None:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    elements = _layouts.elements_spanned(tensor.shape, tensor.stride())
    return tensor.data_ptr(), elements * tensor.element_size()


def extent_to_publish(tensor: torch.Tensor) -> tuple[int, int]:
    """An importer gets only bytes, so they must be the tensor's own, and in their usual order."""
    if tensor.numel() == 0:
        raise InvalidArgumentError("an empty tensor has no memory to publish", "INVALID_FIELD")
    is_part = format_of(tensor) is not None and _whole_storage(tensor).nbytes != tensor.nbytes
    if is_part or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        message = "the tensor is a view with another layout than its memory; publish a dense copy"
        raise InvalidArgumentError(message, "INVALID_FIELD")
    return extent(tensor)


def read_extent(tensor: torch.Tensor) -> torch.Tensor:
    """Copy the bytes of `extent` to the host, after all of the device's queued work."""
    import torch
    import torch_npu

    address, size = extent(tensor)
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    torch_npu.npu.synchronize(tensor.device)
    return _construct(address, size, tensor.device, tensor, torch.uint8, [size], _layouts.ND).cpu()


def covers_its_storage(tensor: torch.Tensor) -> bool:
    """Whether the tensor is the one that its storage was made for, with its axes in any order."""
    whole, base = _whole_storage(tensor), _layouts.base_shape(tensor.shape, tensor.stride())
    has_same_shape = base == tuple(whole.shape) and whole.element_size() == tensor.element_size()
    return bool(has_same_shape and whole.is_contiguous() and tensor.storage_offset() == 0)


def with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or a copy if it is only a part of a storage that has a format."""
    import torch_npu

    if (npu_format := format_of(tensor)) is None:
        return tensor
    whole = _whole_storage(tensor)
    if whole.element_size() != tensor.element_size():
        raise _format_lost(
            f"it views a {whole.dtype} storage in npu_format {npu_format} as {tensor.dtype}; "
            f"pass it as {whole.dtype}"
        )
    if covers_its_storage(tensor):
        return tensor
    problem = f"it is a part of a storage in npu_format {npu_format}, and torch_npu could not copy"
    try:
        plain = torch_npu.npu_format_cast(tensor.detach(), _layouts.ND).contiguous()
        copy = torch_npu.npu_format_cast(plain, npu_format)
        torch_npu.npu.synchronize(tensor.device)
    except RuntimeError as error:
        raise _format_lost(f"{problem} it; pass the whole tensor: {error}") from error
    if format_of(copy) != npu_format:
        raise _format_lost(f"{problem} it in that format; see allow_internal_format")
    return copy


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that the storage was made for."""
    import torch_npu

    return torch_npu._C._tensor_construct_from_storage(tensor.untyped_storage())


def _construct(
    address: int,
    size: int,
    device: torch.device,
    owner: object,
    dtype: torch.dtype,
    shape: Sequence[int],
    npu_format: int | None,
) -> torch.Tensor:
    import torch_npu

    storage = torch_npu._C._construct_storage_from_data_pointer(address, device, size)
    # The storage has no deleter, but PyTorch keeps its attributes while any tensor uses it.
    storage.npud_owner = owner
    layout: dict[str, Any] = {"size": shape, "stride": _layouts.row_major_strides(shape)}
    layout |= {"storage_offset": 0, "dtype": dtype, "npu_format": npu_format}
    return torch_npu._C._construct_NPU_Tensor_From_Storage_And_Metadata(layout, storage)


def _format_lost(message: str) -> UnimplementedError:
    return UnimplementedError(message, "FORMAT_LOST")
