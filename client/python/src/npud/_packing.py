"""From a caller's tensors to the entries and the bytes of a resident set."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _dtypes, _native
from ._dtypes import DType
from ._tensors import _layouts, _npu, _pieces, _storages, _torch
from ._tensors._arrays import HostData, as_array, as_bytes
from ._tensors._tensor import Tensor
from .errors import Error, InvalidArgumentError, UnimplementedError

BUFFER_BYTES = _native.SET_BUFFER_BYTES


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


class Source(NamedTuple):
    """A caller's tensor. The bytes of a tensor on a device are fetched only when they are read."""

    info: TensorInfo
    """Its offset counts from the start of the bytes."""
    nbytes: int
    read: Callable[[], _pieces.Pieces]
    identity: Hashable
    """Tensors that are alive together and have the same identity have the same bytes."""
    owner: weakref.ref[Any]
    """While this is alive, no other memory can get the same identity."""


def describe(name: object, value: Any, keep_storage: bool) -> Source:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {name!r}")
    with naming(name):
        if isinstance(value, RawTensor):
            return _describe_raw(name, value)
        if isinstance(value, Tensor):
            return _describe_attached(name, value)
        if not _torch.is_tensor(value):
            return _describe_array(name, as_array(value))
        return _describe_view(name, value) if keep_storage else _describe_torch(name, value)


def entry_of(name: str, tensor: Any) -> tuple[TensorInfo, int]:
    """Return the entry and the address of a tensor, with the layout that it has in memory."""
    if isinstance(tensor, Tensor):
        layout = tensor.dtype, tensor.shape, tensor.strides, tensor.npu_format
        return TensorInfo(name, *layout, 0, 0, tensor.nbytes), tensor.address
    dtype, shape, strides = _torch.dtype_name(tensor), tuple(tensor.shape), tensor.stride()
    if tensor.is_conj() or tensor.is_neg():
        message = "it has a pending conjugation or negation; resolve that first"
        raise InvalidArgumentError(message, "INVALID_FIELD")
    if (npu_format := _storages.format_of(tensor)) is None:
        address = tensor.data_ptr()
        nbytes = _layouts.elements_spanned(shape, strides) * tensor.element_size()
    elif _npu.covers_its_storage(tensor):
        address, nbytes = _npu.extent(tensor)
    else:
        message = f"a set cannot describe a part of a storage in npu_format {npu_format}"
        raise UnimplementedError(message, "FORMAT_LOST")
    if dtype == _dtypes.F4:
        if strides[-1:] not in [(), (1,)]:
            raise InvalidArgumentError("fp4 needs a last stride of 1", "INVALID_FIELD")
        shape, strides = _layouts.from_pairs(shape, strides)
    return TensorInfo(name, dtype, shape, strides, npu_format, 0, 0, nbytes), address


def _of_array(info: TensorInfo, array: NDArray[Any]) -> Source:
    identity = array.__array_interface__["data"][0], array.strides, array.shape, array.dtype
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return Source(info, info.nbytes, lambda: _pieces.of_array(array), identity, weakref.ref(owner))


def _describe_array(name: str, array: NDArray[Any]) -> Source:
    if array.dtype.name == _dtypes.NUMPY_F4:
        info = TensorInfo(name, _dtypes.F4, array.shape, (), None, 0, 0, (array.size + 1) // 2)
        source = _of_array(info, array)
        identity = source.identity, _dtypes.F4
        return source._replace(read=lambda: iter([_pack_f4(array)]), identity=identity)
    info = TensorInfo(name, _dtypes.name_of(array.dtype), array.shape, (), None, 0, 0, array.nbytes)
    return _of_array(info, array)


def _describe_attached(name: str, tensor: Tensor) -> Source:
    info, address = entry_of(name, tensor)
    identity, owner = (tensor.device, address, info.nbytes), weakref.ref(tensor)
    return Source(info, info.nbytes, lambda: _pieces.of_attached(tensor), identity, owner)


def _describe_view(name: str, tensor: Any) -> Source:
    """The bytes are the tensor's whole storage."""
    info, address = entry_of(name, tensor)
    storage = tensor.untyped_storage()
    info = info._replace(offset=address - storage.data_ptr() if info.nbytes else 0)
    identity, owner = _storages.key(tensor), weakref.ref(storage)
    return Source(info, storage.nbytes(), lambda: _pieces.of_storage(tensor), identity, owner)


def _describe_raw(name: str, raw: RawTensor) -> Source:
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
    return _of_array(info, array)


def _describe_torch(name: str, tensor: Any) -> Source:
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

    def read() -> _pieces.Pieces:
        if keeps_layout:
            return _pieces.of_npu_extent(tensor)
        return _pieces.of_array(_torch.to_numpy(tensor))

    owner = weakref.ref(tensor.untyped_storage())
    return Source(info, info.nbytes, read, (*memory, shape, dtype), owner)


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
