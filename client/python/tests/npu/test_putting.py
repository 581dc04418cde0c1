"""From tensors on the NPU to sets, buffers and publications."""

import os

import numpy as np
import pytest
import torch
import torch_npu
from support import PATIENCE, run

import npud

NZ = 29


@pytest.fixture(autouse=True)
def internal_formats():
    torch.npu.config.allow_internal_format = True


def test_a_tensor_keeps_its_values_and_its_strides(client, device):
    layouts = {
        "transposed": lambda x: x.T,
        "permuted": lambda x: x.view(2, 2, 3, 2).permute(0, 3, 1, 2),
        "rows": lambda x: x[1:3],
        "columns": lambda x: x[:, 1:5:2],
        "expanded": lambda x: x[1].expand(3, 6),
        "scalar": lambda x: x[2, 3],
        "empty": lambda x: x[:0],
        "parameter": torch.nn.Parameter,
    }
    host = torch.arange(1.0, 25.0).reshape(4, 6)
    tensors = {name: layout(host.npu()) for name, layout in layouts.items()}
    client.put_set("set", tensors, device=0)
    attached = client.attach_set("set")
    for name, view in attached.torch().items():
        expected = layouts[name](host).detach()
        assert (view.stride(), view.cpu().tolist()) == (expected.stride(), expected.tolist()), name
        for source in [tensors[name], attached[name]] if expected.numel() else []:
            uploaded = device.upload(source).read(np.float32, expected.shape)
            assert uploaded.tolist() == expected.tolist(), name
    with_gaps = device.upload(attached["columns"].storage()).read(np.float32)
    assert with_gaps[with_gaps != 0].tolist() == host[:, 1:5:2].flatten().tolist()


def test_a_pending_conjugation_or_negation_is_applied(client):
    number = torch.tensor([1 + 2j]).npu()
    client.put_set("set", {"z": number, "c": number.conj(), "n": number._neg_view()}, device=0)
    views = client.attach_set("set").torch().values()
    assert [view.cpu().item() for view in views] == [1 + 2j, 1 - 2j, -1 - 2j]


def test_tied_weights_stay_tied(client):
    weight = torch.ones(1024).npu()
    client.put_set("set", {"a": weight, "b": weight.detach(), "c": weight.clone()}, device=0)
    views = client.attach_set("set").torch()
    assert views["a"].data_ptr() == views["b"].data_ptr() != views["c"].data_ptr()


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_fractal_nz_keeps_its_format_and_its_bytes(client, device, dtype):
    weight = torch_npu.empty_with_format((17, 40), dtype=dtype, device="npu", acl_format=NZ)
    size = weight.untyped_storage().nbytes()
    content = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    device.borrow_local(weight.data_ptr(), size, weight).write(content)
    tensors = {"w": weight, "t": weight.T}
    client.put_set("first", tensors, device=0)
    client.put_set("second", client.attach_set("first").torch(), device=0)
    for name, tensor in client.attach_set("second").items():
        view, source = tensor.torch(), tensors[name]
        assert (tensor.npu_format, torch_npu.get_npu_format(view)) == (NZ, NZ)
        assert (view.shape, view.stride()) == (source.shape, source.stride())
        assert torch_npu.get_storage_size(view) == torch_npu.get_storage_size(source)
        assert tensor.storage().torch().cpu().tolist() == content.tolist()
    with pytest.raises(npud.UnimplementedError, match="put the tensor in a set"):
        device.upload(weight)


@pytest.mark.parametrize("npu_format", [3, 4, NZ])
def test_a_format_needs_the_storage_that_torch_npu_gives_it(client, npu_format):
    shape = (5, 19, 3, 18)
    made = torch_npu.empty_with_format(shape, dtype=torch.half, device="npu", acl_format=npu_format)
    client.put_set("set", {"w": made}, device=0)
    tensor = client.attach_set("set")["w"]
    assert torch_npu.get_npu_format(tensor.torch()) == npu_format
    short = npud.RawTensor(bytes(tensor.nbytes - 1), torch.half, shape, npu_format=npu_format)
    with pytest.raises(npud.InvalidArgumentError, match=f"needs {tensor.nbytes} bytes"):
        client.put_set("short", {"w": short}, device=0)


def test_a_part_of_a_fractal_storage_is_never_put_as_the_whole(client):
    """Copying the part needs an operator, which the simulator does not have."""
    weight = torch_npu.empty_with_format((32, 32), dtype=torch.half, device="npu", acl_format=NZ)
    with pytest.raises(npud.UnimplementedError, match=r"'w'.*part of a storage"):
        client.put_set("set", {"w": weight[16:]}, device=0)


def test_an_attached_tensor_is_put_and_uploaded_after_its_client_has_closed(npud_daemon, client):
    client.put_set("first", {"x": np.arange(6).reshape(2, 3)}, device=0)
    with npud_daemon.connect() as other:
        tensor = other.attach_set("first")["x"]
    client.put_set("second", {"x": tensor}, device=1)
    assert client.attach_set("second")["x"].torch().cpu().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert client.device(1).upload(tensor).read(np.int64).tolist() == list(range(6))


def test_a_large_tensor_is_borrowed_up_to_its_end(device):
    tensor = torch.ones(50 << 20, dtype=torch.uint8).npu()
    memory = device.borrow_local(tensor.data_ptr(), tensor.nbytes, tensor)
    assert memory.read(offset=tensor.nbytes - 2).tolist() == [1, 1]
    with pytest.raises(npud.OutOfRangeError):
        device.borrow_local(tensor.data_ptr(), 1 << 40, tensor)


def test_a_view_whose_memory_holds_other_elements_is_not_published(client):
    plain = torch.ones(4, 4).npu()
    weight = torch_npu.empty_with_format((32, 32), dtype=torch.half, device="npu", acl_format=NZ)
    for view in [plain.T, plain[:, :2], weight[16:]]:
        with pytest.raises(npud.InvalidArgumentError, match="publish a dense copy"):
            client.publish(view, expose_pages=True)
    with pytest.raises(TypeError, match="a tensor on an NPU"):
        client.publish(torch.ones(4))


def test_a_publication_keeps_its_memory_when_its_tensor_gets_other_memory(client):
    def filled(value):
        return torch.full((64,), value, dtype=torch.int32).npu()

    parameter = torch.nn.Parameter(filled(1), requires_grad=False)
    publication = client.publish(parameter, expose_pages=True)
    address, parameter.data = parameter.data_ptr(), filled(2)
    others = [filled(3) for _ in range(8)]
    assert address not in [other.data_ptr() for other in others]
    assert publication.buffer.read(np.int32).tolist() == [1] * 64
    publication.withdraw(PATIENCE)


def test_a_large_storage_is_borrowed_and_an_empty_tensor_is_not_published(client, device):
    storage = torch.zeros(12_000_000, dtype=torch.int32).npu().untyped_storage()
    assert device.borrow_local(storage.data_ptr(), 48_000_000, storage).size == 48_000_000
    with pytest.raises(npud.InvalidArgumentError, match="empty tensor"):
        client.publish(torch.zeros(0).npu(), expose_pages=True)


def test_tensors_anywhere_in_a_segment_are_published(client):
    lengths = [3, 1000, 5000, 7, 300_000, 400_000, 2_000_000]
    tensors = [torch.arange(length, dtype=torch.int32).npu() for length in lengths]
    with pytest.raises(npud.LocalRuntimeError, match="expose_pages=True"):
        client.publish(next(it for it in tensors if it.data_ptr() % 4096))
    grants = [npud.Grant.user(os.getuid())]
    publications = [client.publish(it, str(len(it)), grants, expose_pages=True) for it in tensors]
    program = """
        for name in sys.argv[1:]:
            mapping = npud.connect().lookup(name).attach()
            assert np.array_equal(mapping.read(np.int32), np.arange(int(name)))
            mapping.write(np.int32(-1))
    """
    run(program, *lengths)
    assert [tensor[:2].cpu().tolist() for tensor in tensors] == [[-1, 1]] * len(lengths)
    for publication in publications:
        publication.withdraw(PATIENCE)
