import asyncio

import numpy as np
import pytest
from support import PATIENCE, allocated

import npud
from npud import Argument, Launch, Recorder, Signal


def test_a_replay_takes_new_scalars_addresses_and_signal_values(client, device, kernels):
    ones, word = device.upload(np.ones(4, np.float32)), device.allocate(4)
    first, second = device.allocate(16), device.allocate(16)
    target, source = first.at(0).marked(0), np.float32([5])
    steps = Recorder()
    steps.write(target, source)
    source[:] = 0
    count = Argument.marked(np.uint64(0), 1)
    steps.launch(Launch(kernels.function("add_f32"), 1, [target, target, ones, count]))
    steps.signal(Signal.set(word, 0), value_parameter=2)
    steps.wait(word, "==", 0, PATIENCE, value_parameter=2)
    with device.record(steps) as recording, device.create_stream() as stream:
        assert len(steps) == 4 and not first.read().any()
        stream.replay(recording, first, np.uint64(2), np.int32(7))
        assert stream.fetch(word).result() == 7
        client.replay(recording, second.at(4), np.uint64(3), np.int32(-1))
    assert first.read(np.float32).tolist() == [6, 1, 0, 0]
    assert second.read(np.float32).tolist() == [0, 6, 1, 1] and client.fetch(word) == -1


def test_each_mistake_names_its_step_or_its_value(client, device, kernels):
    buffer, steps = device.allocate(8), Recorder()
    steps.fill(buffer, 1)
    steps.launch(Launch(kernels.function("fault"), 1, [Argument.marked(np.uint64(0), 0)]))
    recording = device.record(steps)
    with pytest.raises(TypeError, match="value 0 is of type int"):
        client.replay(recording, 5)
    with pytest.raises(npud.InvalidArgumentError, match="4 bytes, not a value of 8 bytes"):
        client.replay(recording, np.int32(5))
    assert not buffer.read().any()
    with pytest.raises(npud.AbortedError, match="step 1") as failure:
        client.replay(recording, np.uint64(5))
    assert failure.value.metadata["step"] == "1"
    steps.copy(buffer.at(4), buffer)
    with pytest.raises(npud.OutOfRangeError, match="step 2"):
        device.record(steps)


def test_a_recording_keeps_a_closed_buffer_until_its_own_close(client, device):
    source, target, steps = device.upload(b"data"), device.allocate(4), Recorder()
    steps.copy(target, source)
    recording = device.record(steps)
    source.close()
    client.replay(recording)
    assert bytes(target.read()) == b"data" and allocated(client) == 8
    recording.close()
    assert allocated(client) == 4
    with pytest.raises(npud.ClosedError, match="recording"):
        client.replay(recording)


def test_recordings_work_on_an_event_loop(npud_daemon):
    async def main():
        async with await npud.connect_async(npud_daemon.socket) as client:
            device, steps = await client.device(0), Recorder()
            word, stream = await device.allocate(4), await device.create_stream()
            steps.signal(Signal.add(word, 2))
            recording = await device.record(steps)
            await client.replay(recording)
            await stream.replay(recording)
            return await (await stream.fetch(word)).result()

    assert asyncio.run(main()) == 4


def test_a_launch_that_is_sent_again_still_follows_its_objects(client, device, kernels):
    sums, ones = device.allocate(8), device.upload(np.ones(2, np.float32))
    arguments, stream = [sums, sums, ones.at(0), np.uint64(2)], device.create_stream()
    launch = Launch(kernels.function("add_f32"), 1, arguments)
    # This is more than the stream's credits.
    for _ in range(10_000):
        stream.launch(launch)
    assert launch._prepared is not None
    arguments[3] = np.uint64(1)
    for _ in range(3):
        stream.launch(launch)
    assert stream.read(sums, np.float32).result().tolist() == [10_003, 10_000]
    ones.close()
    assert allocated(client) == 8
    with pytest.raises(npud.ClosedError, match="buffer"):
        stream.launch(launch)


def test_a_launch_that_is_sent_again_sees_a_failure_and_a_close(device, kernels):
    stream, nop = device.create_stream(), Launch(kernels.function("nop"), 1, [np.uint64(0)])
    for _ in range(3):
        stream.launch(nop)
    stream.cancel()
    with pytest.raises(npud.CancelledError):
        stream.launch(nop)
    stream.acknowledge()
    stream.launch(nop)
    kernels.close()
    with pytest.raises(npud.ClosedError, match="module"):
        stream.launch(nop)
