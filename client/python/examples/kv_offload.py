"""A sidecar process offloads an engine's KV cache to host memory, and later restores it.

The engine publishes its cache and a small control area. For each request it writes the block
numbers there, and raises a signal. The sidecar has no CANN and maps no device memory: the daemon
copies the blocks, and then raises the signal that the engine waits for.

    npud serve --sim --socket /tmp/npud.sock &
    NPUD_SOCKET=/tmp/npud.sock python kv_offload.py
"""

import multiprocessing
import os
import sys

import numpy as np

import npud

BLOCKS, BLOCK_BYTES, BLOCKS_PER_REQUEST = 512, 32 << 10, 200
PATIENCE_SECONDS = 60
# The control area holds int32 words: two counters, the request's kind, and the block numbers.
REQUESTED, COMPLETED, REQUEST = 0, 4, 8
OFFLOAD, RESTORE, STOP = range(3)


def sidecar(namespace: str) -> None:
    with npud.connect() as client:
        cache, control = (
            client.lookup(npud.Name(name, namespace), wait=PATIENCE_SECONDS)
            for name in ("cache", "control")
        )
        store = client.physical_device(cache.device).allocate_host(BLOCKS_PER_REQUEST * BLOCK_BYTES)
        request, number = np.empty(1 + BLOCKS_PER_REQUEST, np.int32), 0
        while True:
            number = client.wait(control.at(REQUESTED), ">", number, PATIENCE_SECONDS)
            control.read_into(request, offset=REQUEST)
            offsets = request[1:].astype(np.int64) * BLOCK_BYTES
            completed = npud.Signal.set(control.at(COMPLETED), number)
            if request[0] == OFFLOAD:
                client.gather(store, cache, offsets, BLOCK_BYTES, signal=completed)
            elif request[0] == RESTORE:
                client.scatter(cache, store, offsets, BLOCK_BYTES, signal=completed)
            else:
                return client.signal(completed)


def engine(namespace: str) -> None:
    with npud.connect() as client:
        # A real engine publishes its torch_npu tensor, and synchronizes before each request.
        memory = client.device(0).allocate_local(BLOCKS * BLOCK_BYTES)
        grants = [npud.Grant.user(os.getuid())]
        with (
            client.publish(memory, npud.Name("cache", namespace), grants),
            client.publish(
                client.device(0).allocate_local(4096), npud.Name("control", namespace), grants
            ) as control,
        ):

            def ask(number: int, kind: int, blocks: list[int]) -> None:
                words, requested = (
                    control.buffer,
                    npud.Signal.set(control.buffer.at(REQUESTED), number),
                )
                client.put_signal(words.at(REQUEST), np.array([kind, *blocks], np.int32), requested)
                client.wait(words.at(COMPLETED), "==", number, PATIENCE_SECONDS)

            random = np.random.default_rng(0)
            contents = random.integers(0, 256, (BLOCKS, BLOCK_BYTES), np.uint8)
            memory.write(contents)
            before, after = (random.permutation(BLOCKS)[:BLOCKS_PER_REQUEST] for _ in range(2))
            ask(1, OFFLOAD, before.tolist())
            # Other requests use the cache, and this one later gets other blocks.
            memory.write(np.zeros_like(contents))
            ask(2, RESTORE, after.tolist())
            if not np.array_equal(memory.read(np.uint8, contents.shape)[after], contents[before]):
                sys.exit("the restored blocks are wrong")
            ask(3, STOP, [])
            print(f"engine: {BLOCKS_PER_REQUEST} blocks were offloaded and restored")


def main() -> None:
    namespace = f"kv-offload-{os.getpid()}"
    other = multiprocessing.get_context("spawn").Process(
        target=sidecar, args=(namespace,), daemon=True
    )
    other.start()
    engine(namespace)
    other.join()
    sys.exit(other.exitcode)


if __name__ == "__main__":
    main()
