"""`python -m npud.testing COMMAND...` runs a command in which torch_npu uses simulated chips."""

import argparse
import signal
import subprocess
import sys

from ._cann import simulated_cann
from ._daemon import DaemonError


def main() -> int:
    """Return the command's exit status."""
    parser = argparse.ArgumentParser("python -m npud.testing", description=__doc__)
    parser.add_argument("--devices", type=int, default=8, help="the number of chips")
    parser.add_argument("--soc", default="910B", help="910B, 910_93, 950 or 310P")
    parser.add_argument("--memory", default="64GiB", help="the memory of each chip")
    parser.add_argument("program", help="for example, pytest")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    try:
        with (
            simulated_cann(devices=args.devices, soc=args.soc, memory=args.memory) as env,
            subprocess.Popen([args.program, *args.arguments], env=env) as process,
        ):
            # The terminal sends Ctrl-C to the command too, which needs the folder until it ends.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: process.terminate())
            status = process.wait()
    except (DaemonError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
