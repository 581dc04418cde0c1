"""From resident sets and mappings to torch_npu's tensors."""

import copy
import dataclasses
import gc
import io

import numpy as np
import pytest
import torch
import torch_npu
from support import PATIENCE

import npud
from npud import _dtypes


def test_every_dtype_becomes_an_npu_tensor_with_its_bits(client):
    bits = torch.arange(256).to(torch.uint8)
    dtypes = {name: getattr(torch, it.name) for name, it in _dtypes.NUMPY.items()}
    dtypes["F4"] = torch.float4_e2m1fn_x2
    client.put_set("first", {name: bits.view(it) for name, it in dtypes.items()}, device=0)
    client.put_set("second", client.attach_set("first").torch(), device=1)
    for name, tensor in client.attach_set("second").items():
        view = tensor.torch()
        assert (tensor.dtype, view.dtype, str(view.device)) == (name, dtypes[name], "npu:1")
        assert (view.data_ptr(), torch_npu.get_npu_format(view)) == (tensor.address, 2)
        assert torch.equal(view.cpu().view(torch.uint8), bits), name


@pytest.mark.parametrize("shape", [(), (0, 4), (6,), (2, 3), (2, 3, 1, 2), (1, 2, 3, 1, 2)])
def test_a_view_can_be_saved_and_copied(client, shape):
    tensor = torch.rand(shape)
    client.put_set("set", {"x": tensor}, device=0)
    view, file = client.attach_set("set")["x"].torch(), io.BytesIO()
    assert torch_npu.get_npu_format(view) == torch_npu.get_npu_format(tensor.npu())
    torch.save(view, file)
    file.seek(0)
    assert torch.equal(torch.load(file, map_location="cpu"), tensor)
    assert torch.equal(copy.deepcopy(view).cpu(), tensor)


def test_a_model_loads_its_state_with_and_without_a_copy(client):
    source = torch.nn.Linear(3, 2)
    client.put_set("model", source.state_dict(), device=0)
    attached = client.attach_set("model")
    for assign in [False, True]:
        model = torch.nn.Linear(3, 2).npu()
        model.load_state_dict(attached.torch(), assign=assign)
        assert torch.equal(model.weight.cpu(), source.weight)
        assert (model.weight.data_ptr() == attached["weight"].address) == assign


def test_dlpack_gives_an_npu_tensor_but_never_a_malformed_one(client):
    tensors = {"x": torch.arange(3), "fp8": torch.ones(3).to(torch.float8_e4m3fn)}
    client.put_set("set", tensors, device=0)
    attached = client.attach_set("set")
    view = torch.from_dlpack(attached["x"])
    assert (view.device.type, view.cpu().tolist()) == ("npu", [0, 1, 2])
    with pytest.raises(BufferError, match=r"use torch\(\)"):
        torch.from_dlpack(attached["fp8"])
    with pytest.raises(BufferError, match="host cannot address"):
        attached["x"].numpy()


def test_a_view_of_a_view_is_the_devices_memory_and_keeps_it(client):
    client.put_set("set", {"x": torch.zeros(4, dtype=torch.int32)}, device=0)
    with client.attach_set("set") as attached:
        part = attached["x"].torch()[2:]
    gc.collect()
    with pytest.raises(npud.DeadlineExceededError):
        client.evict_set("set", timeout=0.05)
    part.copy_(torch.ones(2, dtype=torch.int32))
    assert client.lookup_set("set").buffers[0].read(np.int32, 4).tolist() == [0, 0, 1, 1]
    del part
    client.evict_set("set", timeout=PATIENCE)


def test_no_view_is_larger_than_its_storage(client):
    """Another client's manifest may state any format."""
    client.put_set("set", {"w": np.ones((17, 17), np.float16)}, device=0)
    tensor = client.attach_set("set")["w"]
    for change, error, match in [
        ({"npu_format": 29}, npud.InvalidArgumentError, "needs 2048 bytes .* has 578"),
        ({"npu_format": 27}, npud.InvalidArgumentError, "cannot hold 2 dimensions"),
        ({"npu_format": 999}, npud.UnimplementedError, "npu_format 999 is unknown"),
        ({"shape": (18, 17)}, BufferError, "passes the end"),
        ({"strides": (-17, 1)}, BufferError, "passes the end"),
    ]:
        with pytest.raises(error, match=match):
            dataclasses.replace(tensor, **change).torch()
