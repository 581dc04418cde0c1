import struct

import numpy as np
import pytest

import npud
from npud import Argument, Launch, Signal


def test_a_stream_runs_its_commands_in_order(device, kernels):
    vector = device.allocate(12)
    double = Launch(kernels.function("add_f32"), 1, [vector, vector, vector, np.uint64(3)])
    source = np.float32([1, 2, 3])
    with device.create_stream() as stream:
        stream.write(vector, source)
        source[:] = 0
        stream.launch(double)
        once = stream.read(vector, np.float32)
        stream.launch(double)
    assert once.result().tolist() == once.result().tolist() == [2, 4, 6]
    assert vector.read(np.float32).tolist() == [4, 8, 12]


def test_a_stream_moves_more_than_one_command_holds(device):
    data = np.arange(3 << 19, dtype=np.int32)
    buffer, stream = device.allocate(data.nbytes), device.create_stream()
    stream.write(buffer, data)
    stream.fill(buffer.at(data.nbytes - 4), 0)
    assert np.array_equal(stream.read(buffer, np.int32).result(), np.append(data[:-1], 0))


def test_a_large_write_that_does_not_fit_queues_nothing(device):
    buffer, stream = device.upload(np.zeros(5 << 20, np.uint8)), device.create_stream()
    with pytest.raises(npud.OutOfRangeError):
        stream.write(buffer.at(1), np.ones(5 << 20, np.uint8))
    assert not stream.read(buffer).result().any()


def test_a_result_that_has_arrived_outlives_its_client(npud_daemon):
    data = np.arange(3 << 19, dtype=np.int32)
    with npud_daemon.connect() as client:
        device = client.device(0)
        buffer = device.upload(data)
        never = device.create_stream().wait(buffer, "==", -1)
        with device.create_stream() as stream:
            read, fetched = stream.read(buffer, np.int32), stream.fetch(buffer.at(8))
    assert np.array_equal(read.result(), data) and fetched.result() == 2
    with pytest.raises(npud.ClosedError, match="client"):
        never.result()


def test_a_result_keeps_its_stream(client, device):
    word = device.allocate(4)
    waited = device.create_stream().wait(word, "==", 1)
    client.signal(Signal.set(word, 1))
    assert waited.result() == 1


def test_arguments_are_packed_at_their_alignment(client, device, kernels):
    out = device.allocate(48)
    rest = [np.int8(-1), np.float32(2), np.uint16(3), Argument.raw(b"abcd", 4), np.int64(5), None]
    client.launch(Launch(kernels.function("echo_args"), 1, [out, np.uint64(48), *rest]))
    assert struct.unpack("<bxxxfHxx4sqQ", out.read(offset=16)) == (-1, 2, 3, b"abcd", 5, 0)


def test_tiling_data_reaches_the_kernel(client, device, kernels):
    out = device.allocate(4)
    arguments = [out, Argument.tiling(b"tile"), np.uint64(4)]
    client.launch(Launch(kernels.function("copy_bytes"), 1, arguments))
    assert out.read().tobytes() == b"tile"


def test_bad_launches_name_their_cause(npud_daemon, client, device, kernels, tmp_path):
    with pytest.raises(npud.NotFoundError, match="add_f32"):
        kernels.function("add_f23")
    nop = kernels.function("nop")
    with pytest.raises(TypeError, match="argument 0 is of type int"):
        client.launch(Launch(nop, 1, [1]))
    with pytest.raises(npud.InvalidArgumentError):
        device.load_module(b"no object")
    (path := tmp_path / "kernels.o").write_bytes(npud_daemon.kernels())
    assert "nop" in device.load_module(path).function_names
    path.with_suffix(".json").write_text("{}", "utf-16")
    with pytest.raises(npud.InvalidArgumentError, match=r"kernels\.json is not UTF-8"):
        device.load_module(path)
    kernels.close()
    with pytest.raises(npud.ClosedError, match="module"):
        client.launch(Launch(nop, 1, [np.uint64(0)]))


def test_events_and_timings_give_seconds(client, device, kernels):
    sleep = Launch(kernels.function("sleep_us"), 1, [np.uint64(2000)], repeat=2)
    start, end, stream = device.create_event(), device.create_event(), device.create_stream()
    stream.record(start)
    stream.mark("sleeping")
    timings = stream.time(sleep)
    stream.record(end)
    assert 0.004 <= end.since(start) < 60
    for seconds in [timings.result(), client.time(sleep)]:
        assert [0.002 <= each < 60 for each in seconds] == [True, True]


def test_a_fault_stays_until_it_is_acknowledged(device, kernels):
    buffer, stream = device.upload(b"safe"), device.create_stream()
    stream.launch(Launch(kernels.function("fault"), 1, [np.uint64(0)]))
    with pytest.raises(npud.AbortedError) as caught:
        stream.synchronize()
    assert caught.value.commands.completed_through == 0
    with pytest.raises(npud.AbortedError):
        stream.write(buffer, b"lost")
    assert stream.acknowledge().reason == caught.value.reason
    assert stream.read(buffer).result().tobytes() == b"safe"


def test_a_hung_kernel_times_out_or_is_cancelled(client, device, kernels):
    hang = kernels.function("hang"), 1, [np.uint64(0)]
    with pytest.raises(TimeoutError):
        client.launch(Launch(*hang, timeout=0.05))
    stream = device.create_stream()
    stream.launch(Launch(*hang))
    stream.cancel()
    assert isinstance(stream.acknowledge(), npud.CancelledError)


def test_a_wait_holds_its_stream_until_the_put_signals(client, device):
    data, words, stream = device.allocate(4), device.allocate(8), device.create_stream()
    waited = stream.wait(words.at(4), ">=", 2)
    seen = stream.read(data)
    client.signal(Signal.add(words.at(4), 1))
    client.put_signal(data, b"data", Signal.add(words.at(4), 1))
    assert (waited.result(), seen.result().tobytes()) == (2, b"data")

    conditions = [(words, "!=", 0), (words.at(4), "==", 2)]
    assert client.wait_any(conditions) == client.test(conditions) == {1: 2}
    with pytest.raises(npud.DeadlineExceededError):
        client.wait_all(conditions, timeout=0.01)
    for _ in range(2):
        stream.signal(Signal.add(words, -3, request_id="once"))
    assert stream.wait_all(conditions).result() == {0: -3, 1: 2}
    assert client.fetch(words) == stream.fetch(words).result() == -3


def test_bad_waits_name_their_cause(client, device):
    word = device.allocate(8)
    with pytest.raises(npud.InvalidArgumentError, match='"=>" is not one of'):
        client.wait(word, "=>", 0)
    with pytest.raises(npud.InvalidArgumentError, match="NaN"):
        client.wait(word, "==", 0, float("nan"))
    with pytest.raises(npud.InvalidArgumentError, match="align"):
        client.wait(word.at(1), "==", 0)
    assert client.wait(word, "==", 0, float("inf")) == 0
