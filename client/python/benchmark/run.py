"""Measures the package's ratios on a simulated daemon, each side in turn with the other.

It needs a release build of the package, PyTorch, and the Rust side: `docs/python.md` has the steps.
With no arguments it measures only the gather, which needs neither PyTorch nor the Rust side.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import npud
from npud.testing import SimulatedDaemon, executable

UPLOAD_BYTES = 256 << 20
BLOCKS, BLOCK_BYTES = 32_768, 32 << 10

# As the second engine of `examples/restart_without_reloading.py` does, with its connection too.
ATTACH = """
import time, torch, npud
started = time.perf_counter()
weights = npud.connect().attach_set("model").torch()
print(time.perf_counter() - started)
"""


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def medians(rounds: int, *sides: Callable[[], float]) -> list[float]:
    """The first round only warms up: it commits the simulator's pages, and reads the file."""
    seconds = [[side() for side in sides] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*seconds[1:], strict=True)]


def compare_uploads(client: npud.Client, rust_program: Path, rounds: int) -> None:
    array = np.resize(np.arange(256, dtype=np.uint8), UPLOAD_BYTES)
    command, pipe = [str(rust_program), str(UPLOAD_BYTES)], subprocess.PIPE
    with (
        client.device(0).allocate(UPLOAD_BYTES) as buffer,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process,
    ):

        def from_rust() -> float:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        python, rust = medians(rounds, lambda: timed(lambda: buffer.write(array)), from_rust)
    gibibytes = UPLOAD_BYTES / (1 << 30)
    print(f"upload: NumPy {gibibytes / python:.2f} GiB/s, Rust {gibibytes / rust:.2f} GiB/s")
    print(f"  ratio {rust / python:.2f}, target at least 0.9")


def compare_gathers(client: npud.Client, rounds: int) -> None:
    size, device = BLOCKS * BLOCK_BYTES, client.device(0)
    offsets = np.random.default_rng(0).permutation(BLOCKS) * BLOCK_BYTES
    with device.allocate(size) as cache, device.allocate_host(size) as host:
        cache.fill(1)
        gather, plain = medians(
            rounds,
            lambda: timed(lambda: client.gather(host, cache, offsets, BLOCK_BYTES)),
            lambda: timed(lambda: cache.read_into(host)),
        )
    print(f"gather: {BLOCKS} blocks {1000 * gather:.0f} ms, one copy {1000 * plain:.0f} ms")
    print(f"  ratio {plain / gather:.2f}, target at least 0.7")


def compare_restarts(client: npud.Client, checkpoint: Path, rounds: int) -> None:
    def by_loading() -> float:
        if client.sets():
            client.evict_set("model")
        command = [str(executable()), "load", str(checkpoint), "--name", "model", "--device", "0"]
        return timed(lambda: subprocess.check_output(command))

    def by_attaching() -> float:
        return float(subprocess.check_output([sys.executable, "-c", ATTACH]))

    load, attach = medians(rounds, by_loading, by_attaching)
    print(f"restart: attaching {1000 * attach:.1f} ms, npud load {1000 * load:.1f} ms")
    print(f"  ratio {attach / load:.3f}, target at most 0.1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rust_program", type=Path, nargs="?", help="built from upload.rs, for the row of uploads"
    )
    parser.add_argument(
        "checkpoint", type=Path, nargs="?", help="a .safetensors file, for the row of restarts"
    )
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with SimulatedDaemon() as daemon, daemon.connect() as client:
        os.environ["NPUD_SOCKET"] = str(daemon.socket)
        if args.rust_program:
            compare_uploads(client, args.rust_program, args.rounds)
        compare_gathers(client, args.rounds)
        if args.checkpoint:
            compare_restarts(client, args.checkpoint, args.rounds)


if __name__ == "__main__":
    main()
