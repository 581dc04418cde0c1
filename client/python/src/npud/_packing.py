"""From a caller's tensors to a resident set's buffers and manifest."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _dtypes, _native
from ._dtypes import DType
from ._tensors import _layouts, _npu, _torch
from ._tensors._arrays import HostData, as_array, as_bytes
from ._tensors._tensor import Tensor
from .errors import Error, InvalidArgumentError, UnimplementedError

BUFFER_BYTES = _native.SET_BUFFER_BYTES
# Adjacent tensors are joined into writes of up to this size, because each write is a round trip.
GATHER_BYTES = 1 << 20

# The bytes of a tensor on a device are fetched only when they are written.
_Source: TypeAlias = Callable[[], object]


class TensorInfo(NamedTuple):
    """An entry of a resident set's manifest."""

    name: str
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    npu_format: int | None
    buffer_index: int
    offset: int
    nbytes: int


@dataclasses.dataclass(frozen=True)
class RawTensor:
    """A tensor for `put_set` whose bytes are already laid out, as for FRACTAL_NZ or fp4."""

    data: HostData
    """Its whole storage, padding included."""
    dtype: str | DType
    """As safetensors spells it (`F16`, `F4`...), or a dtype of NumPy or PyTorch.

    With PyTorch's fp4, the shape and the strides count pairs of numbers, as they do in PyTorch.
    """
    shape: Sequence[int]
    strides: Sequence[int] = ()
    """In elements. With none it is row-major."""
    npu_format: int | None = None
    """CANN's `aclFormat`: 29 is FRACTAL_NZ."""


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Add a tensor's name to the errors about it."""
    try:
        yield
    except (TypeError, BufferError, Error) as error:
        error.args = (f"tensor {name!r}: {error}",)
        raise


class Plan:
    """The place of each tensor. Tensors that share memory, such as tied weights, share a place."""

    def __init__(self, tensors: Mapping[str, HostData | RawTensor]) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"expected a mapping of names to tensors, not {type(tensors).__name__}")
        if not tensors:
            raise InvalidArgumentError("a set needs at least one tensor", "MISSING_FIELD")
        entries: list[tuple[TensorInfo, Hashable]] = []
        unique: dict[Hashable, tuple[int, _Source]] = {}
        for name, value in tensors.items():
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name must be a str, not {name!r}")
            with naming(name):
                info, data, identity = _describe(name, value)
            entries.append((info, identity))
            unique.setdefault(identity, (info.nbytes, data))
        sizes = [size for size, _ in unique.values()]
        layout, self.buffer_sizes = _native.lay_out_set(sizes, BUFFER_BYTES)
        places = dict(zip(unique, layout, strict=True))
        self._contents = [(*places[key], size, data) for key, (size, data) in unique.items()]
        self.manifest = [
            info._replace(buffer_index=places[key][0], offset=places[key][1])
            for info, key in entries
        ]

    def writes(self) -> Iterator[tuple[int, int, NDArray[np.uint8]]]:
        """Yield each write's buffer index, offset and bytes. Copy only one tensor at a time."""
        index, start, gathered = 0, 0, bytearray()
        for its_index, offset, size, data in self._contents:
            if its_index != index or offset + size - start > GATHER_BYTES:
                if gathered:
                    yield index, start, as_bytes(gathered)
                index, start, gathered = its_index, offset, bytearray()
            if size > GATHER_BYTES:
                yield index, offset, as_bytes(data())
            else:
                gathered += bytes(offset - start - len(gathered))
                gathered += as_bytes(data()).data
        if gathered:
            yield index, start, as_bytes(gathered)


def _describe(name: str, value: Any) -> tuple[TensorInfo, _Source, Hashable]:
    """Return the manifest entry, the source of the bytes, and a key that identifies the memory."""
    if isinstance(value, RawTensor):
        return _describe_raw(name, value)
    if isinstance(value, Tensor):
        layout = value.dtype, value.shape, value.strides, value.npu_format
        info = TensorInfo(name, *layout, 0, 0, value.nbytes)
        return info, value.storage, (value.device, value.address, value.nbytes)
    if _torch.is_tensor(value):
        return _describe_torch(name, value)
    array = as_array(value)
    identity = array.__array_interface__["data"][0], array.strides, array.shape, array.dtype
    if array.dtype.name == _dtypes.NUMPY_F4:
        info = TensorInfo(name, _dtypes.F4, array.shape, (), None, 0, 0, (array.size + 1) // 2)
        return info, lambda: _pack_f4(array), (*identity, _dtypes.F4)
    info = TensorInfo(name, _dtypes.name_of(array.dtype), array.shape, (), None, 0, 0, array.nbytes)
    return info, lambda: array, identity


def _describe_raw(name: str, raw: RawTensor) -> tuple[TensorInfo, _Source, Hashable]:
    array, shape, strides = as_array(raw.data), tuple(raw.shape), tuple(raw.strides)
    if isinstance(raw.dtype, str):
        dtype = raw.dtype
    elif _dtypes.is_torch_f4(raw.dtype):
        if strides and strides[-1] != 1:
            raise InvalidArgumentError("fp4 needs a last stride of 1", "INVALID_FIELD")
        dtype, (shape, strides) = _dtypes.F4, _layouts.from_pairs(shape, strides)
    else:
        is_f4 = _dtypes.to_numpy(raw.dtype).name == _dtypes.NUMPY_F4
        dtype = _dtypes.F4 if is_f4 else _dtypes.name_of(raw.dtype)
    info = TensorInfo(name, dtype, shape, strides, raw.npu_format, 0, 0, array.nbytes)
    _check_storage(info)
    identity = array.__array_interface__["data"][0], array.strides, array.shape, array.dtype
    return info, lambda: array, identity


def _describe_torch(name: str, tensor: Any) -> tuple[TensorInfo, _Source, Hashable]:
    dtype, shape = _torch.dtype_name(tensor), tuple(tensor.shape)
    info = TensorInfo(name, dtype, shape, (), None, 0, 0, tensor.nbytes)
    # A manifest counts fp4 in numbers, so it cannot describe pairs that lie along another axis.
    has_strides = dtype != _dtypes.F4 or tensor.stride()[-1:] in [(), (1,)]
    keeps_layout = _torch.is_on_npu(tensor) and has_strides
    if not has_strides and _torch.is_on_npu(tensor) and _npu.format_of(tensor) is not None:
        message = "fp4 in an npu_format needs a last stride of 1; put it before it is transposed"
        raise UnimplementedError(message, "FORMAT_LOST")
    if keeps_layout:
        tensor = _npu.with_own_storage(tensor)
        npu_format, (_, nbytes) = _npu.format_of(tensor), _npu.extent(tensor)
        info = info._replace(strides=tensor.stride(), npu_format=npu_format, nbytes=nbytes)
    if dtype == _dtypes.F4:
        numbers, strides = _layouts.from_pairs(shape, info.strides)
        info = info._replace(shape=numbers, strides=strides)
    _check_storage(info)
    memory = tensor.device, tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
    read = _torch.npu_storage if keeps_layout else _torch.to_numpy
    return info, lambda: read(tensor), (*memory, shape, dtype)


def _check_storage(info: TensorInfo) -> None:
    """The daemon checks the rest of an entry, but it knows no formats."""
    if info.npu_format in _layouts.PLAIN_FORMATS or len(info.strides) not in (0, len(info.shape)):
        return
    layout = info.shape, info.strides or _layouts.row_major_strides(info.shape)
    if info.dtype in _dtypes.NUMPY:
        width = _dtypes.NUMPY[info.dtype].itemsize
        _layouts.check_storage(info.npu_format, *layout, width, info.nbytes)
    elif info.dtype == _dtypes.F4 and (pairs := _layouts.in_pairs(*layout)):
        _layouts.check_storage(info.npu_format, *pairs, 1, info.nbytes)


def _pack_f4(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The first number of each pair is in the low four bits."""
    numbers = as_bytes(array) & 0xF
    packed = numbers[::2].copy()
    packed[: numbers.size // 2] |= numbers[1::2] << 4
    return packed.astype(np.uint8, copy=False)
