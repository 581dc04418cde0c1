"""A simulated daemon, so that programs that use npud can be tested with no NPU.

Once npud is installed, pytest finds the fixtures `npud_daemon` and `npud_client` by itself.
Without pytest, use `SimulatedDaemon` in a `with` block.
"""

from ._daemon import DaemonError, SimulatedDaemon, executable

__all__ = ["DaemonError", "SimulatedDaemon", "executable"]
