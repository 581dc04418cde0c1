"""From a caller's tensors to a resident set's buffers and manifest."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _dtypes, _native
from ._tensors import _torch
from ._tensors._arrays import HostData, as_array, as_bytes
from ._tensors._tensor import Tensor
from .errors import InvalidArgumentError, UnimplementedError

BUFFER_BYTES = _native.SET_BUFFER_BYTES
# Adjacent tensors are joined into writes of up to this size, because each write is a round trip.
GATHER_BYTES = 1 << 20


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
    dtype: str
    """As safetensors spells it: `F16`, `F4`..."""
    shape: Sequence[int]
    strides: Sequence[int] = ()
    """In elements. With none it is row-major."""
    npu_format: int | None = None
    """CANN's `aclFormat`: 29 is FRACTAL_NZ."""


class Plan:
    """The place of each tensor. Tensors that share memory, such as tied weights, share a place."""

    def __init__(self, tensors: Mapping[str, HostData | RawTensor]) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"expected a mapping of names to tensors, not {type(tensors).__name__}")
        if not tensors:
            raise InvalidArgumentError("a set needs at least one tensor", "MISSING_FIELD")
        entries: list[tuple[TensorInfo, Hashable]] = []
        unique: dict[Hashable, tuple[int, object]] = {}
        for name, value in tensors.items():
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name must be a str, not {name!r}")
            try:
                info, data, identity = _describe(name, value)
            except (TypeError, BufferError, UnimplementedError) as error:
                error.args = (f"tensor {name!r}: {error}",)
                raise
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
                yield index, offset, as_bytes(data)
            else:
                gathered += bytes(offset - start - len(gathered))
                gathered += as_bytes(data).data
        if gathered:
            yield index, start, as_bytes(gathered)


def _describe(name: str, value: Any) -> tuple[TensorInfo, object, Hashable]:
    """Return the manifest entry, the source of the bytes, and a key that identifies the memory."""
    if isinstance(value, Tensor):
        data = value.storage().numpy()
        value = RawTensor(data, value.dtype, value.shape, value.strides, value.npu_format)
    if isinstance(value, RawTensor):
        data = as_array(value.data)
        layout = value.dtype, tuple(value.shape), tuple(value.strides), value.npu_format
    elif _torch.is_tensor(value):
        info = TensorInfo(name, _torch.dtype_name(value), tuple(value.shape), (), None, 0, 0, 0)
        memory = value.device, value.data_ptr(), value.stride(), value.is_conj(), value.is_neg()
        return info._replace(nbytes=value.nbytes), value, (*memory, info.shape, info.dtype)
    else:
        data = as_array(value)
        layout = _dtypes.name_of(data.dtype.name), data.shape, (), None
    identity = data.__array_interface__["data"][0], data.strides, data.shape, data.dtype
    return TensorInfo(name, *layout, 0, 0, data.nbytes), data, identity
