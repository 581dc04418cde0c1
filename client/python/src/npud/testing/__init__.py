"""A simulated daemon, so that programs that use npud can be tested with no NPU.

Once npud is installed, pytest finds the fixtures `npud_daemon` and `npud_client` by itself.
Without pytest, use `SimulatedDaemon` in a `with` block.

Under `python -m npud.testing pytest`, torch_npu runs on the same simulated chips, and views are
`npu` tensors. `simulated_cann` gives the same environment for a subprocess.
"""

from ._cann import simulated_cann
from ._daemon import DaemonError, SimulatedDaemon, executable

__all__ = ["DaemonError", "SimulatedDaemon", "executable", "simulated_cann"]
