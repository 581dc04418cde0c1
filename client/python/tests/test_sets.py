import dataclasses
import subprocess

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import PATIENCE, allocated, eventually, run

import npud
from npud import _dtypes, _packing
from npud.testing import executable


def test_a_set_outlives_its_creator(client):
    run("""
        tensors = {"w": np.arange(6.0).reshape(2, 3), "naïve/名": np.int8(7)}
        npud.connect().put_set("model", tensors, device=1, metadata={"step": "9"})
    """)
    with client.attach_set("model") as attached:
        assert (list(attached), attached.metadata) == (["w", "naïve/名"], {"step": "9"})
        assert np.from_dlpack(attached["w"]).tolist() == [[0, 1, 2], [3, 4, 5]]
        assert (attached["naïve/名"].numpy(), attached["w"].device) == (7, 1)
    assert [(info.name.name, info.tensor_count) for info in client.sets()] == [("model", 2)]
    client.evict_set("model", timeout=PATIENCE)
    eventually(lambda: allocated(client, 1) == 0)


def test_every_dtype_keeps_its_bits(client):
    bits = np.arange(256, dtype=np.uint8)
    tensors = {name: bits.view(dtype) for name, dtype in _dtypes.NUMPY.items()}
    client.put_set("all", tensors, device=0)
    for name, tensor in client.attach_set("all").items():
        view = np.asarray(tensor)
        assert (tensor.dtype, view.dtype) == (name, tensors[name].dtype)
        assert view.tobytes() == bits.tobytes()


def test_tensors_of_any_size_and_layout_are_packed_apart(client, monkeypatch):
    monkeypatch.setattr(_packing, "BUFFER_BYTES", 3 << 20)
    random = np.random.default_rng(0)
    sizes = [0, 1, 513, 1 << 20, 0, 7, (1 << 20) + 1, 5, 4 << 20, 0, 900_000, 900_000, 3]
    tensors = {str(n): random.integers(256, size=size, dtype="u1") for n, size in enumerate(sizes)}
    tensors |= {"t": random.random((3, 5)).T, "big": np.arange(4, dtype=">i4")}
    client.put_set("mixed", tensors, device=0)
    attached = client.attach_set("mixed")
    assert len(client.lookup_set("mixed").buffers) == 3
    for name, array in tensors.items():
        assert np.array_equal(np.from_dlpack(attached[name]), array), name


def test_views_are_the_devices_memory(client):
    client.put_set("set", {"x": np.zeros(2, np.int32)}, device=0)
    view, found = np.from_dlpack(client.attach_set("set")["x"]), client.lookup_set("set")
    found.buffers[0].write(np.int32(5), offset=found.manifest()[0].offset)
    view[1] = 6
    assert view.tolist() == found.buffers[0].read(np.int32).tolist() == [5, 6]


@pytest.mark.parametrize("view_of", [np.from_dlpack, np.asarray, npud.Tensor.__dlpack__])
def test_a_mapping_lives_as_long_as_any_view(npud_daemon, client, view_of):
    client.put_set("set", {"x": np.arange(4)}, device=0)
    with npud_daemon.connect() as other, other.attach_set("set") as attached:
        view = view_of(attached["x"])
    with pytest.raises(npud.ClosedError):
        attached["x"]
    with pytest.raises(npud.DeadlineExceededError):
        client.evict_set("set", timeout=0.05)
    if isinstance(view, np.ndarray):
        assert view.tolist() == [0, 1, 2, 3]
    del view
    client.evict_set("set", timeout=PATIENCE)


def test_a_forced_eviction_tells_the_importer(client):
    client.put_set("set", {"x": np.ones(4)}, device=0)
    attached = client.attach_set("set")
    client.evict_set("set", force=True)
    assert attached.lost(PATIENCE).reason == "EVICTED"


def test_a_format_is_kept_and_never_viewed_as_plain(client):
    storage = np.arange(256, dtype=np.float16)
    client.put_set("nz", {"w": npud.RawTensor(storage, "F16", (3, 5), npu_format=29)}, device=0)
    client.put_set("copy", client.attach_set("nz"), device=1)
    tensor = client.attach_set("copy")["w"]
    assert (tensor.npu_format, tensor.shape, tensor.nbytes) == (29, (3, 5), 512)
    for view_of in [np.from_dlpack, np.asarray]:
        with pytest.raises(BufferError, match="npu_format 29"):
            view_of(tensor)
    assert tensor.storage().numpy().tobytes() == storage.tobytes()


def test_no_view_passes_the_end_of_its_storage(client):
    client.put_set("set", {"x": npud.RawTensor(np.arange(6), "I64", (3, 2), (1, 3))}, device=0)
    tensor = client.attach_set("set")["x"]
    assert np.from_dlpack(tensor).tolist() == tensor.numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    for change in [{"shape": (4, 2)}, {"strides": (-1, 3)}]:
        with pytest.raises(BufferError, match="passes the end"):
            np.from_dlpack(dataclasses.replace(tensor, **change))


def test_a_refused_set_leaves_nothing_behind(client):
    good = np.ones(4)
    for error, match, tensors in [
        (npud.InvalidArgumentError, "at least one", {}),
        (TypeError, "'b'.*list", {"a": good, "b": [1]}),
        (TypeError, "'b'.*complex128", {"a": good, "b": good.astype(complex)}),
        (TypeError, "'b'.*int4", {"b": np.ones(2, ml_dtypes.int4)}),
        (TypeError, "name must be a str", {1: good}),
        (TypeError, "mapping", good),
        (npud.InvalidArgumentError, "F99", {"a": npud.RawTensor(good, "F99", (1,))}),
        (ValueError, "short", {"short": npud.RawTensor(good, "F64", (5,))}),
    ]:
        with pytest.raises(error, match=match):
            client.put_set("set", tensors, device=0)
    eventually(lambda: allocated(client) == 0)
    with pytest.raises(npud.NotFoundError, match="set"):
        client.attach_set("set")
    client.put_set("set", {"a": good}, device=0)
    with pytest.raises(npud.AlreadyExistsError):
        client.put_set("set", {"a": good * 2}, device=0)
    assert np.array_equal(client.attach_set("set")["a"], good)


def test_it_attaches_what_npud_load_loaded(client, tmp_path):
    weights = np.float32([[1, 2], [3, 4]])
    safetensors.numpy.save_file({"w": weights}, path := tmp_path / "model.safetensors")
    subprocess.check_call([executable(), "load", path, "--name", "model", "--device", "0"])
    assert np.array_equal(client.attach_set("model")["w"], weights)
