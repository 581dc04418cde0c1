"""Measures vLLM's loader on a cold and on a warm start, with real vLLM on the CPU.

`.ci/vllm --benchmark MODEL` installs vLLM, sets its environment, and runs this.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys

from npud.testing import SimulatedDaemon

ENGINE = """
import sys, vllm
vllm.LLM(
    sys.argv[1], load_format="npud", model_loader_extra_config={"required": True}, dtype="bfloat16",
    enforce_eager=True, max_model_len=256, max_num_batched_tokens=256, gpu_memory_utilization=0.1,
)
"""


def loader_seconds(model: str, action: str) -> float:
    """Start an engine, and return the time that its loader has logged."""
    command = [sys.executable, "-c", ENGINE, model]
    engine = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    found = re.search(rf"npud {action} the set .* in (\S+) s", engine.stdout)
    if engine.returncode or not found:
        sys.exit(f"{engine.stdout}\nThe engine has failed, or has not {action} a set.")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or the id of a model that has been downloaded")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    cold_seconds, warm_seconds = [], []
    for _ in range(args.rounds):
        with SimulatedDaemon(keepers=True) as daemon:
            os.environ["NPUD_SOCKET"] = str(daemon.socket)
            cold_seconds.append(loader_seconds(args.model, "loaded the checkpoint into"))
            warm_seconds.append(loader_seconds(args.model, "attached"))
    cold, warm = statistics.median(cold_seconds), statistics.median(warm_seconds)
    print(f"vLLM's loader: cold {cold:.3f} s, warm {warm:.3f} s")
    print(f"  ratio {warm / cold:.3f}, target at most 0.1")


if __name__ == "__main__":
    main()
