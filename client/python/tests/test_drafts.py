"""Building a set in place, and from a generator."""

import asyncio
import json
import weakref

import numpy as np
import pytest
import torch
from support import PATIENCE, allocated, eventually, run, start

import npud
from npud._drafts import _copying
from npud._tensors import _pieces

MIB = 1 << 20


def test_of_racing_replicas_one_loads(client):
    source = """
        client = npud.connect()
        print("ready")
        sys.stdin.readline()
        def weights():
            print("loading")
            yield "w", np.arange(4)
        client.put_set("set", weights(), device=0, fingerprint="one", replace=True, wait=60)
        print(client.attach_set("set", fingerprint="one")["w"].numpy().sum())
    """
    replicas = [start(source) for _ in range(3)]
    # The replicas wait for this draft, and one of them takes over when it is closed.
    with client.begin_set("set", device=0):
        for replica in replicas:
            assert replica.stdout.readline() == "ready\n"
            print(file=replica.stdin, flush=True)
        with pytest.raises(npud.AlreadyExistsError):
            client.begin_set("set", device=0)
    outputs = [replica.communicate(timeout=PATIENCE)[0] for replica in replicas]
    assert sorted(outputs) == ["6\n", "6\n", "loading\n6\n"]


def test_tensors_are_allocated_in_place_and_stay_valid(client):
    with client.begin_set("set", device=1) as draft:
        weight = draft.empty("w", (4, 6), torch.float32).torch()
        weight.copy_(torch.arange(24.0).reshape(4, 6))
        draft.empty("columns", (2, 3), "I8", strides=(1, 2)).numpy()[...] = [[1, 2, 3], [4, 5, 6]]
        assert draft.empty("nz", (17, 17), np.float16, npu_format=29).nbytes == 2048
        assert draft.empty("f4", (2, 4), torch.float4_e2m1fn_x2).shape == (2, 8)
        draft.add({"tied": weight, "part": weight.T[1:, 2:], "none": torch.empty(0)})
        draft.put({"copied": np.ones(2)})
        assert client.sets() == []
        draft.commit(metadata={"step": "1"})
    attached = client.attach_set("set")
    assert attached["columns"].storage().numpy().tolist() == [1, 4, 2, 5, 3, 6]
    assert (
        attached["w"].torch().data_ptr() == attached["tied"].torch().data_ptr() == weight.data_ptr()
    )
    assert torch.equal(attached["part"].torch(), weight.T[1:, 2:])
    assert (attached["part"].strides, attached["nz"].npu_format) == ((1, 6), 29)
    assert client.verify_set("set").changed_count == 0
    with pytest.raises(npud.ClosedError):
        draft.empty("late", (1,), "U8")


def test_a_refused_tensor_leaves_the_draft_usable(client):
    with client.begin_set("set", device=0) as draft:
        draft.empty("w", (2,), "F32").numpy()[:] = 3
        for match, call in [
            ("already", lambda: draft.empty("w", (2,), "F32")),
            ("'x'.*F99", lambda: draft.empty("x", (2,), "F99")),
            ("'x'.*negative", lambda: draft.empty("x", (-2,), "F32")),
            ("'x'.*strides", lambda: draft.empty("x", (2,), "F32", strides=(1, 1))),
            ("'x'.*999", lambda: draft.empty("x", (2,), "F32", npu_format=999)),
            ("'x'.*not the draft's", lambda: draft.add({"x": torch.ones(2)})),
        ]:
            with pytest.raises(npud.InvalidArgumentError, match=match):
                call()
        with pytest.raises(npud.UnimplementedError, match="torch_npu"), draft.memory_pool():
            pass
        with pytest.raises(TypeError, match="a Grant"):
            draft.commit(grants=[1001])
        with pytest.raises(npud.InvalidArgumentError, match='"write" is no known access'):
            draft.commit(grants=[npud.Grant.user(1001, "write")])
        draft.commit()
    assert {name: it.numpy().tolist() for name, it in client.attach_set("set").items()} == {
        "w": [3, 3]
    }


def test_reserved_room_is_exact_and_other_room_grows_in_few_buffers(client):
    with client.begin_set("reserved", device=0) as draft:
        draft.reserve([3 * MIB] * 5)
        for n in range(5):
            draft.empty(str(n), (3 * MIB,), "U8")
        assert allocated(client) == 16 * MIB
    eventually(lambda: allocated(client) == 0)
    with client.begin_set("grown", device=0) as draft:
        for n in range(200):
            draft.empty(str(n), (MIB + 1,), "U8")
        assert len(draft._space.buffers) < 110


@pytest.mark.parametrize("sizes", [[3 * MIB] * 200, [16 * MIB, 4096, 43 * MIB] * 20])
def test_a_draft_that_grows_leaves_little_unused(client, sizes):
    with client.begin_set("set", device=0) as draft:
        for n, size in enumerate(sizes):
            draft.empty(str(n), (size,), "U8")
        assert allocated(client) <= 1.12 * sum(sizes)


def test_a_generator_fills_the_reserved_room(client, monkeypatch):
    monkeypatch.setattr(_copying, "BATCH_BYTES", 4 * MIB)
    sizes = [3 * MIB, 10, 0, 500] * 5
    with client.begin_set("set", device=0) as draft:
        draft.reserve(sizes)
        draft.put((str(n), np.full(size, n, np.uint8)) for n, size in enumerate(sizes))
        assert allocated(client) == 16 * MIB
        draft.commit()
    for n, tensor in enumerate(client.attach_set("set").values()):
        assert np.array_equal(tensor, np.full(sizes[n], n))


def test_copies_into_scattered_room_leave_their_neighbours_alone(client):
    with client.begin_set("set", device=0) as draft:
        for name, size in [("a", 2 * MIB - 4096), ("b", 2 * MIB - 16384)]:
            draft.empty(name, (size,), "U8").numpy()[:] = ord(name)
        sizes = {"c": 10, "d": 8000, "e": 10, "f": 9000, "g": 10, "h": 5000}
        draft.put({name: np.full(size, ord(name), np.uint8) for name, size in sizes.items()})
        draft.commit()
    for name, tensor in client.attach_set("set").items():
        assert (tensor.numpy() == ord(name)).all()


def test_a_generator_may_reuse_and_free_its_memory(client, monkeypatch):
    monkeypatch.setattr(_copying, "BATCH_BYTES", 4096)
    tied = torch.arange(5)

    def tensors():
        yield "tied", tied
        reused = np.zeros(100, np.int64)
        for n in range(12):
            reused[:] = n
            yield f"reused{n}", reused
        for n, size in enumerate([8, 8, 0, 2000, 8]):
            fresh = torch.zeros(size)
            storage = weakref.ref(fresh.untyped_storage())
            yield f"fresh{n}", fresh
            del fresh
            assert storage() is None
        yield "tied again", tied.detach()

    client.put_set("set", tensors(), device=0)
    attached = client.attach_set("set")
    assert [set(attached[f"reused{n}"].numpy()) for n in range(12)] == [{n} for n in range(12)]
    assert attached["tied"].address == attached["tied again"].address
    assert attached["tied"].numpy().tolist() == tied.tolist()
    assert attached["fresh0"].address != attached["fresh1"].address
    assert len(client.lookup_set("set").buffers) > 2


@pytest.mark.parametrize("form", [dict, iter])
def test_views_of_one_storage_still_overlap(client, form):
    whole = torch.arange(24.0).reshape(4, 6)
    views = {"rows": whole[1:], "columns": whole.T[2:], "bits": whole.view(torch.int16)[3]}
    client.put_set("set", form(views.items()), device=0, keep_storage=True)
    attached = client.attach_set("set").torch()
    attached["rows"][2, 4] = whole[3, 4] = -1
    for name, view in views.items():
        assert torch.equal(attached[name], view) and attached[name].stride() == view.stride()


def test_a_large_array_with_gaps_is_copied_in_pieces(client, monkeypatch):
    monkeypatch.setattr(_pieces, "PIECE_BYTES", 100_000)
    array = np.arange(3 * 500 * 300, dtype=">i4").reshape(3, 500, 300).transpose(0, 2, 1)
    client.put_set("first", {"x": array}, device=0)
    client.put_set("second", client.attach_set("first").items(), device=1)
    assert np.array_equal(client.attach_set("second")["x"], array)


def test_a_generator_that_fails_leaves_nothing_behind(client, monkeypatch):
    monkeypatch.setattr(_copying, "BATCH_BYTES", 1024)

    def failing():
        yield "a", np.ones(1000)
        raise OSError("a shard is missing")

    async def asynchronous():
        yield "a", np.ones(1)

    for error, match, tensors in [
        (OSError, "a shard", failing()),
        (npud.InvalidArgumentError, "at least one", iter([])),
        (npud.InvalidArgumentError, "already", [("a", np.ones(1)), ("a", np.ones(1))]),
        (TypeError, "a pair", [np.ones(2)]),
        (TypeError, "connect_async", asynchronous()),
    ]:
        with pytest.raises(error, match=match):
            client.put_set("set", tensors, device=0)
    eventually(lambda: allocated(client) == 0)
    assert client.sets() == []


def test_the_asyncio_forms(client):
    async def tensors():
        yield "generated", np.arange(3)

    async def main():
        async with await npud.connect_async() as other:
            draft = await other.begin_set("set", device=0)
            async with draft:
                await draft.put(tensors())
                views = await asyncio.gather(*(draft.empty(n, (MIB,), "I32") for n in "12"))
                for value, view in enumerate(views, 1):
                    view.numpy()[:] = value
                await draft.commit()

    asyncio.run(main())
    sums = {name: it.numpy().sum() for name, it in client.attach_set("set").items()}
    assert sums == {"generated": 3, "1": MIB, "2": 2 * MIB}


def test_a_generator_needs_one_batch_of_host_memory_and_no_spare_device_memory(npud_daemon):
    output = run("""
        import json
        from npud._drafts import _copying
        _copying.BATCH_BYTES = 16 << 20
        client = npud.connect()
        def anonymous():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) << 10
        before, peaks = anonymous(), []
        def tensors():
            for n in range(24):
                yield str(n), np.full((20 if n == 9 else 5) << 20, n, np.uint8)
                peaks.append(anonymous() - before)
        client.put_set("set", tensors(), device=0)
        print(json.dumps([max(peaks), client.device(0).info().allocated_bytes]))
    """)
    host, chip = json.loads(output)
    assert host < 48 * MIB
    assert 135 * MIB <= chip <= (135 + 20) * MIB
