import asyncio
import gc

import ml_dtypes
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


def test_each_dtype_gives_a_view_that_can_be_filled_or_a_clear_error(client, device):
    data = np.arange(96, dtype=np.uint8) % 2
    source, copy, host = device.upload(data), device.allocate(96), device.allocate_host(112)
    supported = set()
    for dtype in {it for it in vars(torch).values() if isinstance(it, torch.dtype)}:
        try:
            view = host.torch(dtype, (2, 48 // dtype.itemsize), offset=16)
        except TypeError as error:
            assert str(error) == f"NumPy has no type for {dtype}"
            continue
        supported.add(str(dtype).removeprefix("torch."))
        host.numpy()[:] = 7
        client.gather(view, source, [0, 48], 48)
        assert view.dtype == dtype and view.data_ptr() == host.numpy().ctypes.data + 16
        assert np.array_equal(host.numpy(offset=16), data)
        copy.fill(7)
        copy.write(view)
        assert np.array_equal(copy.read(), data)
        for shape in [(), (0,), (3, 0)]:
            assert host.torch(dtype, shape).shape == shape
    assert supported >= {"bool", "uint64", "bfloat16", "complex64", "complex128", "float8_e5m2"}
    assert "float4_e2m1fn_x2" in supported and "qint8" not in supported

    host.numpy(np.complex128)[0] = 1 + 2j
    assert host.torch(np.complex128)[0] == 1 + 2j
    for dtype in [np.longdouble, "datetime64[s]", "S3", "i4,i4", ml_dtypes.float4_e2m1fn]:
        with pytest.raises(TypeError, match="PyTorch has no type for"):
            host.torch(dtype)
    with pytest.raises(npud.InvalidArgumentError, match="offset 8 is no multiple of 16"):
        host.torch(torch.complex128, offset=8)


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


@pytest.mark.parametrize("on_stream", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_bad_signal_copies_nothing(npud_daemon, client, device, on_stream, is_shared):
    cache, word = device.upload(b"\1" * 64), device.allocate(8)
    host = device.allocate_host(16).numpy() if is_shared else np.zeros(16, np.uint8)
    commands, other = device.create_stream() if on_stream else client, npud_daemon.connect()
    freed = other.device(0).allocate(4)
    freed.grant(npud.Grant.lease(client.identity.lease, "use"))
    stale = client.buffer(freed.handle)
    freed.close()
    for signal, reason in [
        (npud.Signal.set(word.at(8), 1), "OUT_OF_BOUNDS"),
        (npud.Signal.add(word.at(2), 1), "MISALIGNED_WORD"),
        (npud.Signal.set(stale, 1), "UNKNOWN_HANDLE"),
        (npud.Signal.set(other.device(0).allocate(4), 1), "UNKNOWN_HANDLE"),
        (npud.Signal.set(cache.at(36), 1), "OVERLAP"),
        (npud.Signal.add(word, 1, request_id="once"), "INVALID_FIELD"),
        (npud.Signal(word, "or", 1), "INVALID_FIELD"),
    ]:
        for copy, ends in [
            (commands.gather, (host, cache.at(8))),
            (commands.scatter, (cache.at(8), host)),
        ]:
            with pytest.raises(npud.Error) as refused:
                copy(*ends, [0, 24], 8, signal=signal)
            assert refused.value.reason == reason
    if on_stream:
        commands.synchronize()
    assert not host.any() and cache.read().all() and not word.read().any()

    # A word may lie between the blocks.
    commands.gather(host, cache.at(8), [0, 24], 8, signal=npud.Signal.set(cache.at(16), 5))
    assert client.wait(cache.at(16), "==", 5, 60) == 5 and host.all()


def test_a_signal_in_a_teams_heap_is_checked_too(client, device):
    with device.join_team("team", 0, 1, 4096) as team:
        words, host = team.allocate(4, np.int32), np.ones(2, np.int32)
        first, signal = team.heap.at(words.offset), npud.Signal.set(team.at(0, words[2]), 5)
        with pytest.raises(npud.InvalidArgumentError, match="needs a stream"):
            client.scatter(first, host, [0], 8, signal=signal)
        with pytest.raises(npud.InvalidArgumentError, match="overlaps the block at offset 4"):
            team.stream.scatter(first, host, [4], 8, signal=signal)
        assert not team.get(0, words).any()
        team.stream.scatter(first, host, [0], 8, signal=signal)
        assert team.get(0, words).tolist() == [1, 1, 5, 0]


def test_the_same_calls_work_on_an_event_loop_with_no_shared_memory():
    async def main(socket):
        async with await npud.connect_async(socket) as client:
            device = await client.device(0)
            cache, host = await device.upload(b"abcdef"), await device.allocate_host(4)
            await client.gather(host, cache, [4, 0], 2)
            return host.shared, host.numpy().tobytes()

    with SimulatedDaemon(args=["--no-shared-memory"]) as daemon:
        assert asyncio.run(main(daemon.socket)) == (False, b"efab")
