import numpy as np
import pytest
import torch
from support import PATIENCE

import npud
from npud import _dtypes


def test_every_dtype_goes_in_and_comes_out_both_ways(client):
    bits = torch.arange(256).to(torch.uint8)
    tensors = {name: bits.view(getattr(torch, it.name)) for name, it in _dtypes.NUMPY.items()}
    client.put_set("all", tensors, device=0)
    for name, tensor in client.attach_set("all").items():
        for view in [tensor.torch(), torch.from_dlpack(tensor)]:
            assert (tensor.dtype, view.dtype) == (name, tensors[name].dtype)
            assert torch.equal(view.view(torch.uint8), bits)


def test_awkward_tensors_keep_their_values(client):
    tensors = {
        "transposed": torch.arange(6).reshape(2, 3).T.bfloat16(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "scalar": torch.tensor(3.0, dtype=torch.bfloat16),
        "empty": torch.empty(0, 4),
        "expanded": torch.arange(2).expand(3, 2),
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }
    client.put_set("set", tensors, device=0)
    for name, view in client.attach_set("set").torch().items():
        assert torch.equal(view, tensors[name]), name


def test_tensors_without_plain_bytes_are_refused_by_name(client):
    for tensor in [torch.ones(2, device="meta"), torch.eye(2).to_sparse()]:
        with pytest.raises(TypeError, match=r"'w'.*(meta|sparse)"):
            client.put_set("set", {"w": tensor}, device=0)


def test_tied_weights_stay_tied(client):
    weight = torch.ones(1024)
    client.put_set("set", {"a": weight, "b": weight.detach(), "c": weight.clone()}, device=0)
    views = client.attach_set("set").torch()
    assert views["a"].data_ptr() == views["b"].data_ptr() != views["c"].data_ptr()


def test_a_view_of_a_view_is_the_devices_memory_and_keeps_it(client):
    client.put_set("set", {"x": torch.zeros(4, dtype=torch.int32)}, device=0)
    with client.attach_set("set") as attached:
        part = attached["x"].torch()[2:]
    with pytest.raises(npud.DeadlineExceededError):
        client.evict_set("set", timeout=0.05)
    part += 1
    assert client.lookup_set("set").buffers[0].read(np.int32).tolist() == [0, 0, 1, 1]
    del part
    client.evict_set("set", timeout=PATIENCE)


def test_a_format_is_refused_on_the_cpu(client):
    client.put_set("nz", {"w": npud.RawTensor(bytes(512), "F16", (3, 5), npu_format=29)}, device=0)
    with pytest.raises(BufferError, match="npu_format 29"):
        client.attach_set("nz").torch()
