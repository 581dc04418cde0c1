import os

import pytest

publishes_a_tensor = pytest.mark.xfail(
    "expandable_segments:True" in os.getenv("PYTORCH_NPU_ALLOC_CONF", ""),
    reason="the simulator gives no IPC name to virtual memory, although the 910B's driver does",
    strict=True,
)
