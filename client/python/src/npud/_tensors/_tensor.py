"""Views of device memory that this process has mapped."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _dtypes, _native
from . import _torch

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

_DLPACK_CPU = 1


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
        """Whether its chip is simulated, so that NumPy and CPU PyTorch can view it."""
        return self._span.device()[0] == _DLPACK_CPU

    def storage(self) -> Tensor:
        """The raw bytes as a flat tensor of `U8`, regardless of the type and format."""
        return dataclasses.replace(
            self, dtype="U8", shape=(self.nbytes,), strides=(1,), npu_format=None
        )

    def numpy(self) -> NDArray[Any]:
        """A NumPy view, on the simulator only. bf16 and fp8 use the types of `ml_dtypes`."""
        self._check_plain()
        dtype = self._numpy_dtype()
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, np.asarray(self._span), strides=strides)

    def torch(self) -> TorchTensor:
        """A PyTorch view: on the CPU for the simulator, and else a torch_npu tensor.

        Unlike `torch.from_dlpack`, this keeps fp8 and `npu_format` on torch_npu. That path has not
        yet been run on an NPU.
        """
        return _torch.from_tensor(self, self._numpy_dtype().name)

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
        bits = 8 * self._numpy_dtype().itemsize
        layout = _dtypes.DLPACK_CODES[self.dtype], bits, self.shape, self.strides
        return self._span.dlpack(layout, max_version, dl_device, copy)

    def _retyped(self, dtype: str) -> Tensor:
        return dataclasses.replace(self, dtype=dtype)

    def _numpy_dtype(self) -> np.dtype[Any]:
        if self.dtype not in _dtypes.NUMPY:
            raise BufferError(f"{self.dtype} is packed below a byte; view its storage() instead")
        return _dtypes.NUMPY[self.dtype]

    def _check_plain(self) -> None:
        if self.npu_format not in _torch.PLAIN_FORMATS:
            raise BufferError(
                f"this view would lose npu_format {self.npu_format}; "
                "use torch() on an NPU, or view its storage()"
            )
