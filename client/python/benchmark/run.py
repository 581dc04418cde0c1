"""Measures the package's ratios on a simulated daemon, each side in turn with the other.

It needs a release build of the package, PyTorch, and the Rust side: `docs/python.md` has the steps.
With no arguments it measures only the gather, which needs neither PyTorch nor the Rust side.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import npud
from npud.testing import SimulatedDaemon, executable

UPLOAD_BYTES = 256 << 20
LAUNCHES, REPLAYED_LAUNCHES = 10_000, 1000
SLOW_LAUNCHES = {"NPUD_SIM_FAULTS": "aclrtLaunchKernelWithHostArgs:1+:busy=5us"}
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


@contextlib.contextmanager
def rust_side(program: Path, daemon: SimulatedDaemon) -> Iterator[Callable[[str], float]]:
    """Yield a function that makes the Rust program do some work, and returns its seconds."""
    with tempfile.NamedTemporaryFile() as kernels:
        Path(kernels.name).write_bytes(daemon.kernels())
        command = [program, kernels.name, UPLOAD_BYTES, LAUNCHES, REPLAYED_LAUNCHES]
        variables, pipe = {**os.environ, "NPUD_SOCKET": str(daemon.socket)}, subprocess.PIPE
        with subprocess.Popen(
            list(map(str, command)), env=variables, stdin=pipe, stdout=pipe, text=True
        ) as process:

            def seconds_of(work: str) -> float:
                assert process.stdin and process.stdout
                print(work, file=process.stdin, flush=True)
                return float(process.stdout.readline())

            yield seconds_of


def compare_launches(
    device: npud.Device, kernels: bytes, in_rust: Callable[[str], float], rounds: int
) -> None:
    small, stream = device.allocate(64), device.create_stream()
    add = device.load_module(kernels).function("add_f32")
    launch = npud.Launch(add, 1, [small, small, small, np.uint64(16)])

    def launch_all() -> None:
        for _ in range(LAUNCHES):
            stream.launch(launch)
        stream.synchronize()

    python, rust = medians(rounds, lambda: timed(launch_all), lambda: in_rust("launch"))
    print(f"launch: Python {1e6 * python / LAUNCHES:.2f} µs, Rust {1e6 * rust / LAUNCHES:.2f} µs")
    print(f"  ratio {python / rust:.2f}, target at most 3")


def compare_replays(program: Path, rounds: int) -> None:
    with (
        SimulatedDaemon(env=SLOW_LAUNCHES) as daemon,
        daemon.connect() as client,
        rust_side(program, daemon) as in_rust,
    ):
        device, steps = client.device(0), npud.Recorder()
        nop = device.load_module(daemon.kernels()).function("nop")
        for _ in range(REPLAYED_LAUNCHES):
            steps.launch(npud.Launch(nop, 1, [npud.Argument.marked(np.uint64(0), 0)]))
        recording, stream = device.record(steps), device.create_stream()

        def replay() -> None:
            stream.replay(recording, np.uint64(1))
            stream.synchronize()

        python, rust = medians(7 * rounds, lambda: timed(replay), lambda: in_rust("replay"))
    print(f"replay: Python {1e6 * python:.0f} µs, Rust {1e6 * rust:.0f} µs")
    print(f"  ratio {python / rust:.3f}; `npud bench` compares Rust's with the direct calls")


def compare_uploads(client: npud.Client, in_rust: Callable[[str], float], rounds: int) -> None:
    array = np.resize(np.arange(256, dtype=np.uint8), UPLOAD_BYTES)
    with client.device(0).allocate(UPLOAD_BYTES) as buffer:
        sides = (lambda: timed(lambda: buffer.write(array))), (lambda: in_rust("upload"))
        python, rust = medians(rounds, *sides)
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
        "rust_program", type=Path, nargs="?", help="built from rust_side.rs, for three rows"
    )
    parser.add_argument(
        "checkpoint", type=Path, nargs="?", help="a .safetensors file, for the row of restarts"
    )
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with SimulatedDaemon() as daemon, daemon.connect() as client:
        os.environ["NPUD_SOCKET"] = str(daemon.socket)
        if args.rust_program:
            with rust_side(args.rust_program, daemon) as in_rust:
                compare_launches(client.device(0), daemon.kernels(), in_rust, args.rounds)
                compare_uploads(client, in_rust, args.rounds)
            compare_replays(args.rust_program, args.rounds)
        compare_gathers(client, args.rounds)
        if args.checkpoint:
            compare_restarts(client, args.checkpoint, args.rounds)


if __name__ == "__main__":
    main()
