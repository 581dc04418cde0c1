"""Element types, by the names that safetensors and resident sets give them."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from torch import dtype as TorchDType

DType: TypeAlias = "DTypeLike | TorchDType"
"""A dtype of NumPy or of PyTorch."""

F4 = "F4"
# PyTorch's fp4 element is a byte with two numbers. NumPy's has one number in a byte.
TORCH_F4, NUMPY_F4 = "float4_e2m1fn_x2", "float4_e2m1fn"

# Each entry has NumPy's type and DLPack's type code. PyTorch uses the same type names as NumPy.
_TYPES: dict[str, tuple[Any, int]] = {
    "BOOL": (np.bool_, 6),
    "U8": (np.uint8, 1),
    "U16": (np.uint16, 1),
    "U32": (np.uint32, 1),
    "U64": (np.uint64, 1),
    "I8": (np.int8, 0),
    "I16": (np.int16, 0),
    "I32": (np.int32, 0),
    "I64": (np.int64, 0),
    "F16": (np.float16, 2),
    "F32": (np.float32, 2),
    "F64": (np.float64, 2),
    "C64": (np.complex64, 5),
    "BF16": (ml_dtypes.bfloat16, 4),
    "F8_E4M3": (ml_dtypes.float8_e4m3fn, 10),
    "F8_E4M3FNUZ": (ml_dtypes.float8_e4m3fnuz, 11),
    "F8_E5M2": (ml_dtypes.float8_e5m2, 12),
    "F8_E5M2FNUZ": (ml_dtypes.float8_e5m2fnuz, 13),
    "F8_E8M0": (ml_dtypes.float8_e8m0fnu, 14),
}

NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for name, (kind, _) in _TYPES.items()}
DLPACK_CODES = {name: code for name, (_, code) in _TYPES.items()}
_BY_COMMON_NAME = {dtype.name: name for name, dtype in NUMPY.items()} | {TORCH_F4: F4}


def name_of(dtype: DType) -> str:
    """`F32` for the `float32` of NumPy or of PyTorch."""
    common_name = _torch_name(dtype) or np.dtype(dtype).name
    if common_name not in _BY_COMMON_NAME:
        raise TypeError(f"its dtype {common_name} is not one of {', '.join(_BY_COMMON_NAME)}")
    return _BY_COMMON_NAME[common_name]


def to_numpy(dtype: DType) -> np.dtype[Any]:
    """PyTorch's fp4 becomes `uint8`, because NumPy has no type for a pair of numbers."""
    name = _torch_name(dtype)
    try:
        result: np.dtype[Any] = np.dtype("uint8" if name == TORCH_F4 else name or dtype)
    except TypeError:
        if name is None:
            raise
        raise TypeError(f"NumPy has no type for {dtype}") from None
    return result


def to_torch(dtype: DType) -> "TorchDType":
    import torch

    name = _torch_name(dtype) or np.dtype(dtype).name
    if not isinstance(result := vars(torch).get(name), torch.dtype):
        raise TypeError(f"PyTorch has no type for {name}")
    return result


def carrier(dtype: np.dtype[Any]) -> str:
    """Name a type of the same width that can pass between NumPy and PyTorch, as bf16 cannot."""
    return "complex128" if dtype.itemsize == 16 else f"int{8 * dtype.itemsize}"


def is_torch_f4(dtype: DType) -> bool:
    return _torch_name(dtype) == TORCH_F4


def _torch_name(dtype: object) -> str | None:
    torch = sys.modules.get("torch")
    return str(dtype).removeprefix("torch.") if torch and isinstance(dtype, torch.dtype) else None
