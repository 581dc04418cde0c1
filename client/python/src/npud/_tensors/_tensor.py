"""Views of device memory that this process has mapped."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _dtypes, _native
from ..errors import UnimplementedError
from . import _layouts, _npu, _queue

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

DLPACK_CPU = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A typed view of mapped device memory. It has `__dlpack__`, and its methods do not copy.

    The mapping stays while this view, or any array or tensor made from it, is alive, even after a
    close. Writes change the memory for every process that maps it.
    """

    dtype: str
    """As safetensors spells it: `F32`, `BF16`, `F8_E4M3`..."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    npu_format: int | None
    """CANN's `aclFormat`, if one was stated: 2 is ND, and 29 is FRACTAL_NZ."""
    device: int
    """The physical id of the tensor's chip."""
    address: int = dataclasses.field(repr=False)
    """Its device address, for this process's own CANN calls."""
    _span: _native.Span = dataclasses.field(repr=False)

    @property
    def nbytes(self) -> int:
        """The size of the storage. With a padded format, this is more than the elements need."""
        return self._span.size

    @property
    def on_host(self) -> bool:
        """Whether NumPy and CPU PyTorch can view it: its chip is simulated, with no torch_npu."""
        return self._span.device()[0] == DLPACK_CPU

    def storage(self) -> Tensor:
        """The raw bytes as a flat tensor of `U8`, regardless of the type and format."""
        return dataclasses.replace(
            self, dtype="U8", shape=(self.nbytes,), strides=(1,), npu_format=None
        )

    def numpy(self) -> NDArray[Any]:
        """A NumPy view, if it is `on_host`. bf16 and fp8 use the types of `ml_dtypes`."""
        self._check_plain()
        dtype = self._numpy_dtype()
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, np.asarray(self._span), strides=strides)

    def torch(self) -> TorchTensor:
        """A PyTorch view: a CPU tensor if it is `on_host`, and else a torch_npu tensor.

        Unlike `torch.from_dlpack`, this keeps fp4, fp8 and `npu_format`. An element of PyTorch's
        fp4 is a pair of numbers, so its last dimension is half as long.
        """
        import torch

        name = _dtypes.TORCH_F4 if self.dtype == _dtypes.F4 else self._numpy_dtype().name
        if (dtype := getattr(torch, name, None)) is None:
            raise UnimplementedError(f"this PyTorch has no {name}", "UNSUPPORTED")
        it = self._in_whole_bytes()
        if self.on_host:
            carrier = dataclasses.replace(it, dtype="U8") if dtype.itemsize == 1 else it
            return torch.from_dlpack(carrier).view(dtype)
        it._check_span(dtype.itemsize)
        return _npu.view(it._span, it.address, dtype, it.shape, it.strides, it.npu_format)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        view = self.numpy()
        if copy is False and dtype is not None and view.dtype != dtype:
            raise ValueError(f"{view.dtype} cannot become {dtype} without a copy")
        return view.astype(view.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._span.device()

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the view. `stream` is ignored, so order your work after npud's with a signal."""
        self._check_plain()
        if not self.on_host:
            if self.dtype.startswith("F8"):
                raise BufferError("torch_npu would make a malformed tensor of fp8; use torch()")
            _queue.lend(self._span)
        bits = 8 * self._numpy_dtype().itemsize
        layout = _dtypes.DLPACK_CODES[self.dtype], bits, self.shape, self.strides
        return self._span.dlpack(layout, max_version, dl_device, copy)

    def _to_host(self) -> NDArray[Any]:
        """Return the elements, as a copy if the host cannot view them."""
        it = self._in_whole_bytes()
        it._check_plain()
        if not self.on_host:
            _queue.synchronize(self._span.device()[1])
            it = dataclasses.replace(it, _span=self._span.read().wait())
        return it.numpy()

    def _in_whole_bytes(self) -> Tensor:
        """Return fp4 as bytes with two numbers each, and any other type as it is."""
        if self.dtype != _dtypes.F4:
            return self
        if (pairs := _layouts.in_pairs(self.shape, self.strides)) is None:
            raise BufferError(
                f"F4 of shape {self.shape} and strides {self.strides} has rows that are not whole "
                "bytes; view its storage() instead"
            )
        return dataclasses.replace(self, dtype="U8", shape=pairs[0], strides=pairs[1])

    def _check_span(self, width: int) -> None:
        """torch_npu's constructors check nothing."""
        size = width * _layouts.elements_spanned(self.shape, self.strides)
        if size > self.nbytes or min((0, *self.shape, *self.strides)) < 0:
            raise BufferError("the tensor's layout passes the end of its memory")

    def _numpy_dtype(self) -> np.dtype[Any]:
        if self.dtype not in _dtypes.NUMPY:
            views = "torch() or storage()" if self.dtype == _dtypes.F4 else "storage()"
            raise BufferError(f"{self.dtype} is packed below a byte; view its {views} instead")
        return _dtypes.NUMPY[self.dtype]

    def _check_plain(self) -> None:
        if self.npu_format not in _layouts.PLAIN_FORMATS:
            raise BufferError(
                f"this view would lose npu_format {self.npu_format}; "
                "use torch() with torch_npu, or view its storage()"
            )
