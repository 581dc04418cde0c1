"""A trainer sends each step's weights to three readers, with `npud.weight_sync`.

The weights are larger than the bucket, and so is one of the tensors. With torch_npu, give each
reader an NPU as its device, and it gets views of the bucket.

    npud serve --sim --socket /tmp/npud.sock &
    NPUD_SOCKET=/tmp/npud.sock python weight_sync.py
"""

import multiprocessing
import os
import sys

import torch

from npud.weight_sync import BucketedWeightReceiver, BucketedWeightSender

READERS, STEPS = 3, 5
SHAPES = {"embed": (3000, 256), "up": (256, 1024), "down": (1024, 256), "norm": (256,)}


def weights_of(step: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(step)
    return {name: torch.rand(shape, dtype=torch.bfloat16) for name, shape in SHAPES.items()}


def read(channel: str, rank: int) -> None:
    model = weights_of(-1)

    def load(bucket: list[tuple[str, torch.Tensor]], is_last: bool) -> None:
        for name, tensor in bucket:
            model[name].copy_(tensor)

    receiver = BucketedWeightReceiver(channel, "cpu", rank=rank, receivers=READERS)
    for step in range(STEPS):
        receiver.receive_weights(load)
        if not all(torch.equal(model[name], it) for name, it in weights_of(step).items()):
            sys.exit(f"reader {rank}: the weights of step {step} are wrong")
    print(f"reader {rank}: checked {STEPS} steps")


def main() -> None:
    channel, context = f"example-{os.getpid()}", multiprocessing.get_context("spawn")
    readers = [
        context.Process(target=read, args=(channel, it), daemon=True) for it in range(READERS)
    ]
    for reader in readers:
        reader.start()
    sender = BucketedWeightSender(channel, bucket_size_mb=1, receivers=READERS)
    for step in range(STEPS):
        sender.send_weights(weights_of(step).items())
    print(f"trainer: {READERS} readers have acknowledged {STEPS} steps")
    for reader in readers:
        reader.join()
        if reader.exitcode != 0:
            sys.exit("a reader failed")


if __name__ == "__main__":
    main()
