"""A `torch.npu.MemPool` whose segments are parts of a draft's buffers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .._tensors import _queue
from .._tensors._tensor import Tensor
from ..errors import UnimplementedError

# torch_npu gives an allocator no context, and a pool serves only the thread that entered it.
_current = threading.local()
# A segment stays mapped until torch_npu gives it back.
_segments: dict[int, Tensor] = {}


def _allocate(size: int, _device: int, _stream: int) -> int | None:
    try:
        segment: Tensor = _current.take(size)
    except BaseException as error:
        # An exception cannot pass through C. torch_npu reports that it is out of memory.
        _current.failure = error
        return None
    _queue.lend(segment._span)
    _segments[segment.address] = segment
    return segment.address


def _free(address: int, _size: int, _stream: int) -> None:
    _segments.pop(address, None)


_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_CALLBACKS = (
    ctypes.CFUNCTYPE(_POINTER, _SIZE, ctypes.c_int, _POINTER)(_allocate),
    ctypes.CFUNCTYPE(None, _POINTER, _SIZE, _POINTER)(_free),
)


@functools.cache
def _allocator() -> Any:
    import torch_npu

    functions = (ctypes.cast(it, ctypes.c_void_p).value for it in _CALLBACKS)
    return torch_npu._C._npu_customAllocator(*functions)


def create() -> Any:
    import torch_npu

    torch_npu.npu.init()
    return torch_npu.npu.MemPool(_allocator())


@contextlib.contextmanager
def using(pool: Any, device_index: int, take: Callable[[int], Tensor]) -> Iterator[None]:
    """Send this thread's allocations on the device to the pool."""
    import torch_npu

    if getattr(_current, "take", None):
        raise RuntimeError("this thread is already inside the memory pool of a draft")
    _current.take, _current.failure = take, None
    try:
        with torch_npu.npu.device(device_index), torch_npu.npu.use_mem_pool(pool, device_index):
            _check_pool_is_used()
            yield
    except RuntimeError as error:
        if _current.failure is None:
            raise
        raise _current.failure from error
    finally:
        _current.take = _current.failure = None


def _check_pool_is_used() -> None:
    import torch

    address = torch.empty(1, dtype=torch.uint8, device="npu").data_ptr()
    if not any(0 <= address - start < it.nbytes for start, it in list(_segments.items())):
        raise UnimplementedError(
            "torch_npu ignores a memory pool's allocator while it uses expandable_segments; "
            "turn that off in PYTORCH_NPU_ALLOC_CONF, or use Draft.empty",
            "UNSUPPORTED",
        )
