import asyncio
import gc

import numpy as np
import pytest
import torch
from support import eventually

import npud
from npud.testing import SimulatedDaemon


def test_views_share_the_memory_and_outlive_the_buffer(client, device):
    host = device.allocate_host(64)
    array, tensor = host.numpy(np.uint16, (2, 4), offset=16), host.torch(torch.bfloat16, offset=16)
    tensor[5] = 1.0
    assert host.shared and array[1, 1] == 0x3F80
    with pytest.raises(npud.OutOfRangeError):
        host.numpy(np.uint8, 65)
    assert client.quotas()["pinned-memory"].used > 0
    host.close()
    with pytest.raises(npud.ClosedError):
        host.numpy()
    eventually(lambda: client.quotas()["pinned-memory"].used == 0)
    del host
    gc.collect()
    device.upload(np.arange(8, dtype=np.uint16)).read_into(array)
    assert tensor.view(torch.int16)[:8].tolist() == list(range(8))


def test_reading_into_what_exists(device):
    buffer = device.upload(np.arange(12, dtype=np.int32))
    view = device.allocate_host(100).numpy(np.int32, (2, 2), offset=4)
    for out in [np.empty((2, 2), np.int32), torch.empty(4, dtype=torch.int32), view]:
        buffer.read_into(out, offset=8)
        assert out.reshape(-1).tolist() == [2, 3, 4, 5]
        with device.create_stream() as stream:
            stream.read_into(buffer.at(32), out)
        assert out.reshape(-1).tolist() == [8, 9, 10, 11]
        with pytest.raises(npud.OutOfRangeError):
            buffer.read_into(out, offset=36)
    buffer.write(view[1], offset=4)
    buffer.read_into(out := bytearray(8))
    assert np.frombuffer(out, np.int32).tolist() == [0, 10]
    for out in [b"1234", np.int32(0), view.T, np.empty(1, ">i4")]:
        with pytest.raises(npud.InvalidArgumentError, match="the array to fill"):
            buffer.read_into(out)
    with pytest.raises(TypeError):
        buffer.read_into(torch.empty(1, device="meta"))


@pytest.mark.parametrize("on_stream", [False, True])
@pytest.mark.parametrize(("count", "is_shared"), [(70_000, True), (50, False), (0, True)])
def test_gather_and_scatter_then_signal(client, device, on_stream, count, is_shared):
    random = np.random.default_rng(count)
    data = random.integers(0, 256, (count + 1, 24), np.uint8)
    cache, copy, word = device.upload(data), device.allocate(data.nbytes), device.allocate(4)
    host = (
        device.allocate_host(data.nbytes).numpy() if is_shared else np.zeros(data.nbytes, np.uint8)
    )
    blocks, commands = random.permutation(count), device.create_stream() if on_stream else client
    commands.gather(host[24:], cache, 24 * blocks, 24, signal=npud.Signal.add(word, 1))
    client.wait(word, "==", 1, 60)
    assert np.array_equal(host[24:].reshape(-1, 24), data[blocks])
    places = torch.arange(1, count + 1) * 24
    commands.scatter(
        copy, host, 24 * blocks, 24, host_offsets=places, signal=npud.Signal.add(word, 1)
    )
    client.wait(word, "==", 2, 60)
    assert np.array_equal(copy.read(np.uint8, data.shape)[:count], data[:count])


def test_a_view_of_a_host_buffer_is_copied_by_the_chip_in_one_command(client, device):
    cache, view = device.allocate(4096), device.allocate_host(4096).torch(torch.float16)[8:]
    gc.collect()
    with client.subscribe(kinds=["copy"]) as records:
        client.gather(view, cache, [0, 64, 128], 32)
        assert [(it.name, it.size_bytes) for it in records.read(60)] == [("gather", 96)]


def test_bad_blocks_copy_nothing_and_raise_no_signal(client, device):
    cache, word, host = device.upload(b"\1" * 64), device.allocate(4), device.allocate_host(16)
    for offsets, error in [
        ([0, -8], npud.InvalidArgumentError),
        ([0, 57], npud.OutOfRangeError),
        ([0, 8, 16], npud.OutOfRangeError),
        ([0.0], TypeError),
        ([True], TypeError),
    ]:
        with pytest.raises(error):
            client.gather(host, cache, offsets, 8, signal=npud.Signal.set(word, 1))
    with pytest.raises(npud.InvalidArgumentError, match="overlap"):
        client.gather(host, cache, [0, 8], 8, host_offsets=[0, 7])
    assert not host.numpy().any() and client.fetch(word) == 0


def test_the_same_calls_work_on_an_event_loop_with_no_shared_memory():
    async def main(socket):
        async with await npud.connect_async(socket) as client:
            device = await client.device(0)
            cache, host = await device.upload(b"abcdef"), await device.allocate_host(4)
            await client.gather(host, cache, [4, 0], 2)
            return host.shared, host.numpy().tobytes()

    with SimulatedDaemon(args=["--no-shared-memory"]) as daemon:
        assert asyncio.run(main(daemon.socket)) == (False, b"efab")
