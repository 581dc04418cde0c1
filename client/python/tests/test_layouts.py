import subprocess

import numpy as np
import pytest
import safetensors.numpy

import npud
from npud.testing import executable


@pytest.mark.parametrize("loader", ["put_set", "npud load"])
@pytest.mark.parametrize("sizes", [[0, 1, 480, 481, 512, 4096], [4065], [4096], [2 << 20]], ids=str)
def test_each_tensor_of_a_set_has_canns_slack(client, tmp_path, loader, sizes):
    tensors = {f"t{size}": np.ones(size, np.uint8) for size in sizes}
    if loader == "put_set":
        client.put_set("set", tensors, device=0)
    else:
        safetensors.numpy.save_file(tensors, path := tmp_path / "model.safetensors")
        subprocess.check_call([executable(), "load", path, "--name", "set", "--device", "0"])
    found = client.lookup_set("set")
    manifest = sorted(found.manifest(), key=lambda info: info.offset)
    mapped = -(-found.buffers[0].size // 4096) * 4096
    # This fails unless the importer's mapping really has that many bytes.
    mapping = found.buffers[0].attach()
    client.device(0).borrow_local(mapping.address, mapped, mapping)
    ends = [*(info.offset for info in manifest[1:]), mapped]
    for info, end in zip(manifest, ends, strict=True):
        assert end - info.offset >= -(-info.nbytes // 32) * 32 + 32, info.name
    assert found.buffers[0].read().sum() == sum(array.size for array in tensors.values())


@pytest.mark.parametrize(
    ("dtype", "shape", "npu_format", "needed"),
    [
        ("F16", (17, 17), 29, 2048),
        ("I8", (3, 17, 17), 29, 3072),
        ("F4", (17, 34), 29, 1024),
        ("F32", (17, 3), 53, 512),
        ("F16", (2, 3, 5, 5), 3, 1600),
        ("F16", (2, 3, 1, 1), 4, 512),
    ],
)
def test_a_storage_is_checked_against_its_format(client, dtype, shape, npu_format, needed):
    def put(size):
        tensor = npud.RawTensor(bytes(size), dtype, shape, npu_format=npu_format)
        client.put_set("set", {"w": tensor}, device=0)

    with pytest.raises(npud.InvalidArgumentError, match=f"'w'.* needs {needed} bytes"):
        put(needed - 1)
    put(needed)
    assert client.attach_set("set")["w"].nbytes == needed
