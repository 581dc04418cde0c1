"""Building a set with torch_npu's tensors."""

import os

import pytest
import torch
import torch_npu
from support import PATIENCE, allocated, run

import npud
from npud._tensors import _pieces, _storages

NZ = 29
IS_EXPANDABLE = "expandable_segments:True" in os.getenv("PYTORCH_NPU_ALLOC_CONF", "")
needs_pools = pytest.mark.skipif(IS_EXPANDABLE, reason="expandable segments bypass a pool")


def fractal_nz(shape):
    torch.npu.config.allow_internal_format = True
    weight = torch_npu.empty_with_format(shape, dtype=torch.half, device="npu", acl_format=NZ)
    content = torch.randint(256, _storages.raw(weight).shape, dtype=torch.uint8)
    _storages.raw(weight).copy_(content)
    return weight, content


@pytest.mark.skipif(not IS_EXPANDABLE, reason="this needs expandable segments")
def test_a_memory_pool_refuses_expandable_segments(client):
    draft = client.begin_set("set", device=0)
    with pytest.raises(npud.UnimplementedError, match="expandable_segments"), draft.memory_pool():
        pass


@needs_pools
def test_a_memory_pool_allocates_in_the_draft(client):
    host = torch.arange(24.0).reshape(4, 6)
    with client.begin_set("set", device=0) as draft:
        with draft.memory_pool() as pool:
            assert isinstance(pool, torch.npu.MemPool)
            small, (nz, content) = host.npu(), fractal_nz((17, 40))
            large = torch.ones(3 << 20, dtype=torch.uint8).npu()
        draft.add({"small": small, "part": small.T[1:], "nz": nz, "nz.T": nz.T, "large": large})
        with pytest.raises(npud.InvalidArgumentError, match="not the draft's"):
            draft.add({"outside": host.npu()})
        with pytest.raises(npud.UnimplementedError, match="a part of a storage"):
            draft.add({"slice": nz[1:]})
        draft.commit()
    with client.attach_set("set") as attached:
        views = attached.torch()
        assert attached["nz.T"].storage().torch().cpu().equal(content)
    assert [views[it].data_ptr() for it in ("small", "large")] == [
        small.data_ptr(),
        large.data_ptr(),
    ]
    assert views["part"].cpu().equal(host.T[1:]) and views["large"].cpu().all()
    assert (torch_npu.get_npu_format(views["nz.T"]), views["nz.T"].stride()) == (NZ, (1, 40))
    assert client.verify_set("set").changed_count == 0
    del views, small, nz, large, pool
    torch.npu.empty_cache()
    if torch_npu.__version__ >= "2.13":
        # Older releases never give a pool's segments back.
        client.evict_set("set", timeout=PATIENCE)


@needs_pools
def test_a_pool_that_runs_out_of_memory_names_the_cause(client):
    with client.begin_set("set", device=0) as draft:
        with pytest.raises(npud.ResourceExhaustedError), draft.memory_pool():
            torch.empty(65 << 30, dtype=torch.uint8, device="npu")
        assert allocated(client) <= 2 << 20
    assert torch.ones(2).npu().cpu().sum() == 2


def test_a_generator_keeps_formats_strides_and_shared_storage(client, monkeypatch):
    monkeypatch.setattr(_pieces, "PIECE_BYTES", 1000)
    host, (nz, content) = torch.arange(600.0).reshape(20, 30), fractal_nz((17, 40))
    plain = host.npu()
    tensors = {"nz": nz, "nz.T": nz.T, "rows": plain[5:], "plain.T": plain.T}
    for name, keep_storage in [("apart", False), ("shared", True)]:
        client.put_set(name, iter(tensors.items()), device=0, keep_storage=keep_storage)
        attached = client.attach_set(name)
        views = attached.torch()
        assert [it.stride() for it in views.values()] == [it.stride() for it in tensors.values()]
        assert attached["nz.T"].npu_format == NZ
        assert attached["nz.T"].storage().torch().cpu().equal(content)
        assert views["rows"].cpu().equal(host[5:]) and views["plain.T"].cpu().equal(host.T)
    assert attached["nz"].address == attached["nz.T"].address
    assert attached["rows"].address == attached["plain.T"].address + 5 * 30 * 4


def test_a_generator_of_npu_tensors_needs_one_batch_of_host_memory(npud_daemon):
    growth = run("""
        import torch, torch_npu
        from npud._drafts import _copying
        _copying.BATCH_BYTES = 32 << 20
        client, weight = npud.connect(), torch.empty(22 << 20, dtype=torch.uint8, device="npu")
        def anonymous():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
        before, peaks = anonymous(), []
        def tensors():
            for n in range(40):
                yield str(n), weight[n:]
                peaks.append(anonymous() - before)
        client.put_set("set", tensors(), device=0)
        print(max(peaks))
    """)
    assert int(growth) < 96
