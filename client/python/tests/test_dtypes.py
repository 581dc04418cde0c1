import subprocess

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import npud
from npud.testing import executable

FP4 = torch.float4_e2m1fn_x2


def as_list(fp4):
    return fp4.view(torch.uint8).tolist()


def test_a_torch_dtype_is_accepted_wherever_a_dtype_is(client, device):
    buffer = device.upload(torch.tensor([1, 2], dtype=torch.bfloat16), shareable=True)
    mapping = buffer.attach()
    with device.create_stream() as stream:
        queued = stream.read(buffer, torch.bfloat16)
    for array in [buffer.read(torch.bfloat16), mapping.read(torch.bfloat16), queued.result()]:
        assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, [1, 2])
    assert mapping.tensor(torch.bfloat16).torch().tolist() == [1, 2]
    with device.join_team("team", 0, 1, 4096) as team:
        block = team.allocate(4, torch.int32)
        assert (block.dtype, block.view(torch.float16).dtype) == (np.int32, np.float16)
    raw = {str(it): npud.RawTensor(bytes(8), it, (2,)) for it in [torch.float32, np.float32]}
    client.put_set("set", raw, device=0)
    assert [tensor.dtype for tensor in client.attach_set("set").values()] == ["F32", "F32"]
    with pytest.raises(TypeError, match=r"torch\.qint8"):
        buffer.read(torch.qint8)


def test_fp4_goes_in_and_comes_out(client, device):
    pairs = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    numbers = np.array([[0.5, 1, -6, 0]], ml_dtypes.float4_e2m1fn)
    tensors = {
        "torch": pairs.view(FP4),
        "transposed": pairs.view(FP4).T,
        "raw": npud.RawTensor(pairs, FP4, (2, 4)),
        "empty": pairs[:0].view(FP4),
        "numpy": numbers,
    }
    client.put_set("first", tensors, device=0)
    client.put_set("second", client.attach_set("first"), device=0)
    attached = client.attach_set("second")
    assert {tensor.dtype for tensor in attached.values()} == {"F4"}
    assert [it.shape for it in attached.values()] == [(2, 8), (4, 4), (2, 8), (0, 8), (1, 4)]
    views = attached.torch()
    assert {view.dtype for view in views.values()} == {FP4}
    expected = [pairs.tolist(), pairs.T.tolist(), pairs.tolist(), [], [[0x21, 0x0F]]]
    assert list(map(as_list, views.values())) == expected
    buffer = device.upload(attached["torch"], shareable=True)
    assert as_list(buffer.attach().tensor(FP4, (2, 4)).torch()) == pairs.tolist()


def test_fp4_from_a_file_is_what_safetensors_reads(client, tmp_path):
    pairs = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    safetensors.torch.save_file({"w": pairs.view(FP4)}, path := tmp_path / "model.safetensors")
    subprocess.check_call([executable(), "load", path, "--name", "model", "--device", "0"])
    view = client.attach_set("model").torch()["w"]
    assert (view.dtype, as_list(view)) == (FP4, pairs.tolist())


def test_a_tensor_that_torch_has_no_type_for_is_named(client):
    for name, dtype, match in [("odd", "F4", "not whole bytes"), ("six", "F6_E2M3", "storage")]:
        client.put_set(name, {name: npud.RawTensor(bytes(8), dtype, (2, 3))}, device=0)
        with pytest.raises(BufferError, match=f"'{name}'.*{match}"):
            client.attach_set(name).torch()
