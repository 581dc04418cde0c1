"""Orders this package's use of device memory after the work that torch_npu has queued.

Only torch_npu can wait for its own queue. Memory that it has used is therefore released by one
Python thread, which first synchronizes the device. `native/runtime/region.rs` is the other half.
"""

import atexit
import contextlib
import os
import sys
import threading
import warnings

from .. import _native

_RETRY_SECONDS, _IDLE_SECONDS = 1, 3600

# The visible ids of the devices on which torch_npu and this package have memory in common.
_shared_devices: set[int] = set()
_first_loan = threading.Lock()


def note_shared(device_index: int) -> None:
    _shared_devices.add(device_index)


def may_have_work(device_index: int) -> bool:
    # Another thread may be in the middle of the import.
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    return device_index in _shared_devices and getattr(npu, "is_initialized", bool)()


def synchronize(device_index: int) -> None:
    """Wait for the work that torch_npu has queued on all of the device's streams, if any."""
    if may_have_work(device_index):
        sys.modules["torch_npu"].npu.synchronize(device_index)


def lend(span: _native.Span) -> None:
    """Keep the span's NPU memory, after its last view, until torch_npu's work has ended."""
    span.note_lent()
    note_shared(span.device()[1])
    if _first_loan.acquire(blocking=False):
        thread = threading.Thread(target=_release_returned, name="npud-release", daemon=True)
        # No thread can start while the interpreter exits. The memory then stays until the end.
        with contextlib.suppress(RuntimeError):
            thread.start()
            # This runs before the exit handler of torch_npu, which may finalize CANN.
            atexit.register(_stop, thread, os.getpid())


def _release_returned() -> None:
    waiting: list[_native.Returned] = []
    failing: set[int] = set()
    while (more := _native.Returned.wait(_RETRY_SECONDS if waiting else _IDLE_SECONDS)) is not None:
        waiting += more
        for device_index in {it.device_index for it in waiting}:
            try:
                synchronize(device_index)
            except Exception as error:
                if device_index not in failing:
                    _warn(device_index, error)
                failing.add(device_index)
                continue
            failing.discard(device_index)
            for returned in waiting:
                if returned.device_index == device_index:
                    returned.release()
        waiting = [it for it in waiting if it.device_index in failing]


def _warn(device_index: int, error: Exception) -> None:
    message = f"npud keeps memory until torch_npu can synchronize device {device_index}: {error}"
    # A filter may turn the warning into an exception, which must not end the thread.
    with contextlib.suppress(RuntimeWarning):
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _stop(thread: threading.Thread, pid: int) -> None:
    if os.getpid() == pid:
        _native.Returned.stop()
        thread.join()
        _native.local_releases_finished().wait()
