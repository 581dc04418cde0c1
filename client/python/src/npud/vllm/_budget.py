"""Makes vllm-ascend count resident weights once.

Its worker measures the chip before it loads the model, and refuses to start if less is free than
its budget. Later it charges the budget for all growth since that measurement. So if the first
measurement counts the engine's sets as free, the check passes, and the sets are charged as growth.
That also holds if a stale set is then replaced, or cannot be used.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .._connect import connect
from ..errors import Error
from ._options import NAMESPACE, Options


def resident_bytes(options: Options, model: str, device_index: int) -> int:
    """The size of the model's sets on a device, with those of its draft models."""
    try:
        with connect(options.socket) as client:
            chip, sets = client.device(device_index).id, client.sets(NAMESPACE)
    except Error:
        # The loader reports this.
        return 0
    name = f"{options.set_name(model, chip)}."
    own = (it for it in sets if f"{it.name.name}.".startswith(name))
    return sum(it.size_bytes for it in own if it.devices == [chip] and not it.parked)


@contextlib.contextmanager
def counting_sets_as_free(snapshot_class: Any, options: Options, model: str) -> Iterator[None]:
    """`snapshot_class` is vLLM's `MemorySnapshot`."""
    measure = snapshot_class.measure

    def measure_without_sets(snapshot: Any) -> None:
        size = resident_bytes(options, model, snapshot.device_.index)
        measure(snapshot)
        snapshot.free_memory += size
        snapshot.cuda_memory -= size
        snapshot.non_torch_memory -= size

    snapshot_class.measure = measure_without_sets
    try:
        yield
    finally:
        snapshot_class.measure = measure
