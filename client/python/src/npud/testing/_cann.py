"""A CANN folder whose libraries are the simulator, for torch_npu."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ._daemon import DaemonError, executable, hardware_variables


@contextlib.contextmanager
def simulated_cann(
    *, devices: int = 8, soc: str = "910B", memory: str = "64GiB"
) -> Iterator[dict[str, str]]:
    """Give the environment for a new process, in which torch_npu runs on simulated chips.

    A `SimulatedDaemon` in that process serves the same chips, and its views are `npu` tensors. The
    process must be new, because the dynamic linker reads its search path only at the start.
    """
    with tempfile.TemporaryDirectory(prefix="npud-cann-") as temporary:
        cann, host = Path(temporary, "cann"), Path(temporary, "host")
        command = [str(executable()), "sim", "cann", "-o", str(cann)]
        if (written := subprocess.run(command, capture_output=True, text=True)).returncode != 0:
            raise DaemonError(written.stderr.strip())
        library_path = [str(cann / "lib64"), os.getenv("LD_LIBRARY_PATH")]
        yield {
            # These would lead to an installed CANN, or to other chips.
            **{name: value for name, value in os.environ.items() if not name.startswith("ASCEND_")},
            **hardware_variables(devices, soc, memory),
            "LD_LIBRARY_PATH": ":".join(filter(None, library_path)),
            "ASCEND_HOME_PATH": str(cann),
            "ASCEND_OPP_PATH": str(cann / "opp"),
            "NPUD_CANN_DIR": str(cann),
            "NPUD_SIM_DIR": str(host),
        }
