"""Conversions to and from PyTorch's tensors. PyTorch is imported only when it is needed.

The code for torch_npu is based on torch_npu's source, and has not yet been run on an NPU.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from .. import _dtypes
from ..errors import UnimplementedError

if TYPE_CHECKING:
    import torch

    from ._tensor import Tensor

# CANN's NCHW, ND and NCDHW, whose bytes are just what the shape and the strides say.
PLAIN_FORMATS = (None, 0, 2, 30)


def is_tensor(value: object) -> bool:
    return (module := sys.modules.get("torch")) is not None and isinstance(value, module.Tensor)


def dtype_name(tensor: torch.Tensor) -> str:
    """Return the dtype's name. Refuse a tensor that a plain copy to the host would damage."""
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no data")
    if str(tensor.layout) != "torch.strided":
        raise TypeError(f"its layout is {tensor.layout}; make it dense first")
    if tensor.device.type == "npu":
        import torch_npu

        if (npu_format := int(torch_npu.get_npu_format(tensor))) not in PLAIN_FORMATS:
            raise UnimplementedError(
                f"a copy through the host would lose npu_format {npu_format}; "
                "cast the tensor to ND, or pass its storage as a RawTensor",
                "FORMAT_LOST",
            )
    return _dtypes.name_of(str(tensor.dtype).removeprefix("torch."))


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    import torch

    dtype = _dtypes.NUMPY[dtype_name(tensor)]
    # PyTorch cannot export bf16 or fp8 to NumPy, so every type is exported as same-width integers.
    bits = getattr(torch, f"int{8 * dtype.itemsize}")
    integers: NDArray[Any] = tensor.detach().cpu().resolve_conj().resolve_neg().view(bits).numpy()
    return integers.view(dtype)


def from_tensor(tensor: Tensor, dtype_name: str) -> torch.Tensor:
    import torch

    if not hasattr(torch, dtype_name):
        raise UnimplementedError(f"this PyTorch has no {dtype_name}", "UNSUPPORTED")
    if not tensor.on_host:
        import torch_npu

        torch_npu.npu.init()
        if tensor.npu_format not in PLAIN_FORMATS:
            return _with_format(tensor, getattr(torch, dtype_name))
    # torch_npu's DLPack has no fp8.
    carrier = tensor._retyped("U8") if tensor.dtype.startswith("F8") else tensor
    return torch.from_dlpack(carrier).view(getattr(torch, dtype_name))


def _with_format(tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    import torch
    import torch_npu

    device = torch.device("npu", tensor._span.device()[1])
    storage = torch_npu._C._construct_storage_from_data_pointer(
        tensor.address, device, tensor.nbytes
    )
    # The storage has no deleter, but PyTorch keeps its attributes while any tensor uses it.
    storage.npud_tensor = tensor
    layout = {"size": tensor.shape, "stride": tensor.strides, "storage_offset": 0}
    result = torch_npu._C._construct_NPU_Tensor_From_Storage_And_Metadata(
        {**layout, "dtype": dtype, "npu_format": tensor.npu_format}, storage
    )
    if (kept := int(torch_npu.get_npu_format(result))) != tensor.npu_format:
        raise UnimplementedError(
            f"this torch_npu made format {kept} of npu_format {tensor.npu_format}; it needs "
            "release 7.3.0 or later, and torch.npu.config.allow_internal_format",
            "FORMAT_LOST",
        )
    return result
