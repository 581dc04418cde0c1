"""A trainer sends each step's weights to several readers, a bucket at a time.

The weights are larger than the heaps, so they pass through two slots: the trainer fills one while
the readers unpack the other. Two signals carry all the order. `ready` counts the buckets that a
reader has been sent, and the trainer's `done` counts those that each reader has acknowledged.

    npud serve --sim --sim-devices 4 --socket /tmp/npud.sock &
    NPUD_SOCKET=/tmp/npud.sock python weight_sync.py
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import npud

TRAINER, READERS = 0, (1, 2, 3)
STEPS = 5
SHAPES = {"embed": (2000, 256), "up": (256, 1024), "down": (1024, 256), "norm": (256,)}
BUCKET_LENGTH = 1 << 18
PATIENCE_SECONDS = 60

Weights = dict[str, NDArray[np.float16]]


class Piece(NamedTuple):
    """Part of a flattened tensor, and where in its bucket it goes."""

    name: str
    in_tensor: slice
    in_bucket: slice


class Layout(NamedTuple):
    """The same offsets on every PE."""

    slots: list[npud.Symmetric]
    ready: npud.Symmetric
    done: npud.Symmetric


def plan_buckets() -> list[list[Piece]]:
    """Small tensors share a bucket, and large ones span several."""
    buckets: list[list[Piece]] = []
    used = BUCKET_LENGTH
    for name, shape in SHAPES.items():
        start, length = 0, int(np.prod(shape))
        while start < length:
            if used == BUCKET_LENGTH:
                buckets.append([])
                used = 0
            count = min(length - start, BUCKET_LENGTH - used)
            buckets[-1].append(Piece(name, slice(start, start + count), slice(used, used + count)))
            start, used = start + count, used + count
    return buckets


def weights_of(step: int) -> Weights:
    random = np.random.default_rng(step)
    return {name: random.random(shape).astype(np.float16) for name, shape in SHAPES.items()}


@contextmanager
def join(name: str, pe: int) -> Iterator[tuple[npud.Team, Layout]]:
    with npud.connect() as client:
        chips = client.devices()
        device = client.physical_device(chips[pe % len(chips)].id)
        team = device.join_team(name, pe, 1 + len(READERS), 2 << 20, timeout=PATIENCE_SECONDS)
        with team.with_timeout(PATIENCE_SECONDS) as team:
            slots = [team.allocate(BUCKET_LENGTH, np.float16) for _ in range(2)]
            ready, done = team.allocate(1, np.int32), team.allocate(team.pe_count, np.int32)
            yield team, Layout(slots, ready, done)


def train(name: str) -> None:
    """All of this is only queued. If a reader dies, the wait for it fails and names it."""
    with join(name, TRAINER) as (team, (slots, ready, done)):
        sent = 0
        for step in range(STEPS):
            weights = weights_of(step)
            for bucket in plan_buckets():
                sent += 1
                slot = slots[sent % 2]
                for piece in bucket:
                    part = weights[piece.name].reshape(-1)[piece.in_tensor]
                    team.put_nbi(TRAINER, slot[piece.in_bucket], part)
                filled = slot[: bucket[-1].in_bucket.stop]
                for reader in READERS:
                    # The reader's slot still holds the bucket before last.
                    team.wait_until_nbi(done[reader], ">=", sent - 2)
                    signal = npud.Signal.set(team.at(reader, ready), sent)
                    team.put_signal_nbi(reader, filled, filled, signal)
        for reader in READERS:
            team.wait_until(done[reader], "==", sent)
        print(f"trainer: {len(READERS)} readers have acknowledged {sent} buckets")


def read(name: str, pe: int) -> None:
    with join(name, pe) as (team, (slots, ready, done)), team.heap.attach() as heap:
        weights = {key: np.empty(shape, np.float16) for key, shape in SHAPES.items()}
        received = 0
        for step in range(STEPS):
            for bucket in plan_buckets():
                received += 1
                team.wait_until(ready, ">=", received)
                # An engine would copy on its chip, from `heap.tensor(...).torch()`.
                slot = heap.read(np.float16, BUCKET_LENGTH, offset=slots[received % 2].offset)
                for piece in bucket:
                    weights[piece.name].reshape(-1)[piece.in_tensor] = slot[piece.in_bucket]
                team.signal_nbi(npud.Signal.set(team.at(TRAINER, done[pe]), received))
            for key, expected in weights_of(step).items():
                if not np.array_equal(weights[key], expected):
                    sys.exit(f"reader {pe}: {key} is wrong in step {step}")
        print(f"reader {pe}: checked {STEPS} steps")


def main() -> None:
    name, context = f"weight-sync-{os.getpid()}", multiprocessing.get_context("spawn")
    readers = [context.Process(target=read, args=(name, pe), daemon=True) for pe in READERS]
    for reader in readers:
        reader.start()
    train(name)
    for reader in readers:
        reader.join()
        if reader.exitcode != 0:
            sys.exit("a reader failed")


if __name__ == "__main__":
    main()
