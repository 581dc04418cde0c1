"""Conversions from PyTorch's tensors and dtypes. PyTorch is imported only when it is needed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _dtypes
from ..errors import UnimplementedError
from . import _layouts, _npu

if TYPE_CHECKING:
    import torch


def is_tensor(value: object) -> bool:
    return (module := sys.modules.get("torch")) is not None and isinstance(value, module.Tensor)


def is_on_npu(value: Any) -> bool:
    return is_tensor(value) and value.device.type == "npu"


def npu_storage_of(value: Any) -> object | None:
    """Return the storage of an NPU tensor, an NPU storage itself, or else None."""
    if is_on_npu(value):
        storage: object = value.untyped_storage()
        return storage
    is_storage = (torch := sys.modules.get("torch")) is not None and torch.is_storage(value)
    return value if is_storage and value.device.type == "npu" else None


def dtype_name(tensor: torch.Tensor) -> str:
    """Return the dtype's name. Refuse a tensor that has no plain bytes."""
    _check_dense(tensor)
    return _dtypes.name_of(tensor.dtype)


def _check_dense(tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no data")
    if str(tensor.layout) != "torch.strided":
        raise TypeError(f"its layout is {tensor.layout}; make it dense first")


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Return the tensor's elements. Those of fp4 are bytes, each with two numbers."""
    _check_dense(tensor)
    _dtypes.to_numpy(tensor.dtype)
    if not is_on_npu(tensor):
        return _host_view(tensor.detach().cpu().resolve_conj().resolve_neg())
    if (npu_format := _npu.format_of(tensor)) is not None:
        raise UnimplementedError(
            f"plain bytes would lose npu_format {npu_format}; put the tensor in a set, which keeps "
            "its format, or first call torch_npu.npu_format_cast(tensor, 2)",
            "FORMAT_LOST",
        )
    return _strided(_read_extent(tensor), tensor)


def npu_storage(tensor: torch.Tensor) -> NDArray[Any]:
    """Return an NPU tensor's memory. Gaps may hold other data, so they are zeroed."""
    extent = _read_extent(tensor)
    if _npu.format_of(tensor) is not None or _layouts.base_shape(tensor.shape, tensor.stride()):
        return extent
    storage = np.zeros_like(extent)
    _strided(storage, tensor)[...] = _strided(extent, tensor)
    return storage


def _read_extent(tensor: torch.Tensor) -> NDArray[Any]:
    flat = _npu.read_extent(tensor).view(tensor.dtype)
    flat = flat.conj().resolve_conj() if tensor.is_conj() else flat
    return _host_view(flat.neg() if tensor.is_neg() else flat)


def _strided(flat: NDArray[Any], like: torch.Tensor) -> NDArray[Any]:
    strides = [stride * flat.itemsize for stride in like.stride()]
    return np.lib.stride_tricks.as_strided(flat, like.shape, strides)


def _host_view(tensor: torch.Tensor) -> NDArray[Any]:
    import torch

    dtype = _dtypes.to_numpy(tensor.dtype)
    carried: NDArray[Any] = tensor.view(getattr(torch, _dtypes.carrier(dtype))).numpy()
    return carried.view(dtype)
