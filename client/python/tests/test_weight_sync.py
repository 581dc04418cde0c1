import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import allocated, eventually, start

import npud
from npud.weight_sync import BucketedWeightReceiver, BucketedWeightSender

CHANNEL = "ipc:///tmp/rl-colocate-zmq-0.sock"


def receive(on_bucket):
    BucketedWeightReceiver(
        zmq_handle=CHANNEL, device=torch.device("cpu"), use_shm=False
    ).receive_weights(on_bucket_received=on_bucket)


def test_any_tensors_arrive_in_order_as_verl_sends_them(client):
    weights = {
        "odd": torch.ones(3, dtype=torch.int8),
        "transposed": torch.arange(6.0).view(2, 3).T,
        "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
        "empty": torch.empty(0, 4),
        "larger than the bucket": torch.rand(300_000),
        "half": torch.nn.Parameter(torch.rand(140_000)),
        "another half": np.arange(140_000, dtype=np.int32),
    }

    async def generate():
        for pair in weights.items():
            yield pair

    sender = BucketedWeightSender(zmq_handle=CHANNEL, bucket_size_mb=1, use_shm=False)
    for given, sizes in [(generate(), [4, 1, 1, 1]), ([], [0])]:
        buckets = []
        with ThreadPoolExecutor() as threads:
            receiving = threads.submit(receive, lambda *bucket, to=buckets: to.append(bucket))
            asyncio.run(sender.async_send_weights(given))
            receiving.result()
        assert [len(pairs) for pairs, _ in buckets] == sizes
        assert [is_last for _, is_last in buckets] == [False] * (len(sizes) - 1) + [True]
        for name, tensor in (pair for pairs, _ in buckets for pair in pairs):
            torch.testing.assert_close(tensor, torch.as_tensor(weights[name]), rtol=0, atol=0)
    eventually(lambda: allocated(client) == 0)


def test_a_receivers_failure_reaches_the_sender(npud_daemon):
    with ThreadPoolExecutor() as threads:
        receiving = threads.submit(receive, lambda *_: 1 / 0)
        with pytest.raises(npud.AbortedError, match="PE 1"):
            BucketedWeightSender(CHANNEL, 1).send_weights([("x", torch.ones(1))])
        with pytest.raises(ZeroDivisionError):
            receiving.result()


def test_a_senders_death_reaches_the_receiver(client):
    program = """
        from npud.weight_sync import BucketedWeightSender
        def weights():
            yield "x", np.zeros(2 << 20, np.uint8)
            os.kill(os.getpid(), signal.SIGKILL)
        BucketedWeightSender(sys.argv[1], 1).send_weights(weights())
    """
    buckets = []
    with start(program, CHANNEL), pytest.raises(npud.AbortedError, match="PE 0"):
        receive(lambda pairs, is_last: buckets.append(is_last))
    assert buckets == [False]
    eventually(lambda: allocated(client) == 0)
