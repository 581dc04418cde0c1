"""The storage behind a PyTorch tensor, on the host or on an NPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from . import _layouts, _npu

if TYPE_CHECKING:
    import torch

Key: TypeAlias = tuple[str, int, int]


def key(tensor: torch.Tensor) -> Key:
    """Tensors that view the same storage have the same key, for as long as the storage exists."""
    storage = tensor.untyped_storage()
    return str(tensor.device), storage.data_ptr(), storage.nbytes()


def format_of(tensor: torch.Tensor) -> int | None:
    """Return None for a plain format, and for any tensor that is not on an NPU."""
    return _npu.format_of(tensor) if tensor.device.type == "npu" else None


def raw(tensor: torch.Tensor, offset: int = 0, size: int | None = None) -> torch.Tensor:
    """View bytes of the tensor's storage, regardless of its type and format."""
    import torch

    storage = tensor.untyped_storage()
    size = storage.nbytes() - offset if size is None else size
    if tensor.device.type == "npu":
        address = storage.data_ptr() + offset
        return _npu._construct(
            address, size, tensor.device, storage, torch.uint8, [size], _layouts.ND
        )
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, offset, [size])


def synchronize(device: torch.device) -> None:
    """Wait for the work that torch_npu has queued on all of the device's streams."""
    if device.type == "npu":
        import torch_npu

        torch_npu.npu.synchronize(device)
