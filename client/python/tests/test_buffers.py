import pickle

import ml_dtypes
import numpy as np
import pytest
from support import allocated, eventually

import npud


@pytest.mark.parametrize("size", [1, (2 << 20) + 1, (16 << 20) + 3])
def test_each_transfer_path_keeps_the_bytes(device, size):
    data = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    buffer = device.allocate(size + 5)
    buffer.write(data, offset=5)
    assert np.array_equal(buffer.read(offset=5), data)
    assert not buffer.read(shape=5).any()


def test_arrays_arrive_row_major_and_in_native_order(device):
    grid = np.arange(12, dtype=np.int32).reshape(3, 4)
    for array in [grid.T, grid[::-1, ::2], grid.astype(">i4"), np.broadcast_to(grid[0], (2, 4))]:
        assert np.array_equal(device.upload(array).read(np.int32, array.shape), array)
    assert device.upload(np.float32(1.5)).read(np.float32, ()) == 1.5
    assert device.upload(b"abc").read().tobytes() == b"abc"
    halves = np.array([1.5, -2], ml_dtypes.bfloat16)
    assert np.array_equal(device.upload(halves).read(ml_dtypes.bfloat16), halves)


def test_a_read_is_writable_and_outlives_its_client(client, device):
    array = device.upload(np.arange(4.0)).read(np.float64)
    client.close()
    array += 1
    assert array.tolist() == [1, 2, 3, 4]


def test_nothing_is_nothing(device):
    buffer = device.upload(b"ab")
    buffer.write(b"", offset=2)
    assert buffer.read(offset=2).shape == (0,)
    assert buffer.read(np.float32, (0, 3)).shape == (0, 3)


def test_fill_and_copy_between_chips(client, device):
    near, far = device.allocate(8), client.device(1).allocate(8)
    near.fill(7, 3, offset=1)
    client.copy(far.at(2), near, 4)
    client.copy_many([npud.Transfer(far, b"\1"), npud.Transfer(far.at(7), near.at(1), 1)])
    assert far.read().tolist() == [1, 0, 0, 7, 7, 7, 0, 7]


def test_bad_input_names_its_cause_and_writes_nothing(client, device):
    buffer = device.upload(b"keep")
    for error, match, action in [
        (npud.OutOfRangeError, "5", lambda: buffer.write(b"12345")),
        (npud.OutOfRangeError, "offset -1", lambda: buffer.write(b"1", offset=-1)),
        (npud.OutOfRangeError, "pass the end", lambda: buffer.read(np.int64, 1 << 60)),
        (npud.InvalidArgumentError, "negative", lambda: buffer.read(shape=-1)),
        (npud.InvalidArgumentError, "size_bytes", lambda: device.allocate(0)),
        (npud.ResourceExhaustedError, None, lambda: device.allocate(1 << 50)),
        (npud.NotFoundError, "99", lambda: client.device(99)),
        (npud.NotFoundError, None, lambda: client.buffer(12345)),
        (npud.InvalidArgumentError, "no known memory kind", lambda: device.memory("tape")),
        (TypeError, "not list", lambda: buffer.write([1, 2])),
        (TypeError, "not str", lambda: buffer.write("text")),
        (TypeError, "dtype object", lambda: buffer.write(np.array([None]))),
        (TypeError, "Buffer or an Address", lambda: client.copy(3, buffer)),
        (TypeError, "Buffer or an Address", lambda: device.create_stream().read(3)),
        (TypeError, "a str or a Name, not int", lambda: client.lookup(3)),
        (TypeError, "a Grant, not int", lambda: buffer.grant(3)),
        (TypeError, "a Signal, not Buffer", lambda: client.signal(buffer)),
        (TypeError, "cannot be pickled", lambda: pickle.dumps(buffer)),
    ]:
        with pytest.raises(error, match=match):
            action()
    assert buffer.read().tobytes() == b"keep"


def test_an_error_has_its_reason_and_survives_pickling(device):
    with pytest.raises(npud.Error) as caught:
        device.allocate(4).write(b"12345")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.reason) == (npud.OutOfRangeError, "OUT_OF_BOUNDS")
    assert copy.metadata == caught.value.metadata != {}


def test_a_buffer_goes_with_its_block_its_last_reference_or_its_client(npud_daemon, client, device):
    with device.allocate(100) as buffer:
        assert allocated(client) == 100
    eventually(lambda: allocated(client) == 0)
    with pytest.raises(npud.ClosedError, match="buffer"):
        buffer.read()
    buffer.close()

    device.allocate(100)
    eventually(lambda: allocated(client) == 0)

    with npud_daemon.connect() as other:
        kept = other.device(0).allocate(100)
    eventually(lambda: allocated(client) == 0)
    with pytest.raises(npud.ClosedError, match="client"):
        kept.read()


def test_devices_are_numbered_as_cann_does(client, monkeypatch):
    assert [(chip.id, chip.simulated) for chip in client.devices()] == [(n, True) for n in range(8)]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    assert client.device(1).id == 5
    assert client.device(1).memory().total_bytes == 64 << 30
    assert [chip.state for chip in client.devices()[4:6]] == ["closed", "open"]
