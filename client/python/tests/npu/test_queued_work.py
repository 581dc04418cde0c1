"""Each program runs with slow tasks, so that torch_npu's work is still queued when npud acts."""

import numpy as np
import pytest
from support import PATIENCE, run


@pytest.fixture(autouse=True)
def slow_tasks(client, monkeypatch):
    client.put_set("set", {"x": np.arange(4096, dtype=np.int32)}, device=1)
    monkeypatch.setenv("NPUD_SIM_LATENCY", "200ms")


def test_no_mapping_closes_under_queued_work():
    program = """
        import asyncio, ctypes, threading, torch
        torch.npu.set_device(1)
        expected, observer = torch.arange(4096, dtype=torch.int32), npud.connect()

        def drop(client, target):
            target.copy_(client.attach_set("set").torch()["x"])

        def close_the_set(client, target):
            with client.attach_set("set") as attached:
                target.copy_(attached["x"].torch())

        def close_the_client(client, target):
            with client:
                kept.append(client.attach_set("set"))
                target.copy_(kept[-1]["x"].torch())
            kept.clear()

        def close_a_mapping_on_a_loop(_, target):
            async def copy():
                client = await npud.connect_async()
                async with await (await client.lookup_set("set")).buffers[0].attach() as mapping:
                    target.copy_((await mapping.tensor(torch.int32, 4096)).torch())
            asyncio.run(copy())

        def drop_on_another_thread_and_stream(client, target):
            views = client.attach_set("set").torch()
            with torch.npu.stream(torch.npu.Stream()):
                target.copy_(views["x"])
            (thread := threading.Thread(target=views.clear)).start()
            thread.join()

        def drop_dlpack(client, target):
            target.copy_(torch.from_dlpack(client.attach_set("set")["x"]))

        def delete_without_the_gil(client, target):
            tensor = client.attach_set("set")["x"]
            target.copy_(torch.from_dlpack(tensor))
            capsule, api = ctypes.py_object(tensor.__dlpack__()), ctypes.pythonapi
            del tensor
            api.PyCapsule_GetPointer.restype = ctypes.c_void_p
            managed = api.PyCapsule_GetPointer(capsule, b"dltensor")
            api.PyCapsule_SetName(capsule, b"used_dltensor")
            # The deleter is at offset 56 of a DLManagedTensor. ctypes releases the GIL for it.
            ctypes.CFUNCTYPE(None, ctypes.c_void_p).from_address(managed + 56)(managed)

        def free_local_memory(client, target):
            with client.device(1).allocate_local(expected.nbytes) as memory:
                memory.write(expected)
                target.copy_(memory.tensor(torch.int32).torch())

        kept = []
        for way in [
            drop, close_the_set, close_the_client, close_a_mapping_on_a_loop,
            drop_on_another_thread_and_stream, drop_dlpack, delete_without_the_gil,
            free_local_memory,
        ]:
            target = torch.zeros_like(expected).npu()
            way(npud.connect(), target)
            while observer.sets()[0].importers:
                time.sleep(0.005)
            torch.npu.synchronize()
            assert torch.equal(target.cpu(), expected), way.__name__
    """
    run(program)


def test_queued_work_ends_before_the_process_does(client):
    program = """
        import torch
        views = npud.connect().attach_set("set").torch()
        views["x"][:2].copy_(views["x"][7:9])
        del views
    """
    run(program)
    assert client.lookup_set("set").buffers[0].read(np.int32, 3).tolist() == [7, 8, 2]
    client.evict_set("set", timeout=PATIENCE)


def test_npud_reads_and_writes_after_queued_work():
    program = """
        import asyncio, torch
        client = npud.connect()
        device, attached = client.device(1), client.attach_set("set")
        numbers, tensor = attached["x"].torch(), torch.zeros(1, dtype=torch.int32).to("npu:1")
        memory = device.borrow_local(tensor.data_ptr(), 4, tensor)

        async def read_on_a_loop():
            device = await (await npud.connect_async()).device(1)
            return await (await device.borrow_local(tensor.data_ptr(), 4, tensor)).read(np.int32)

        for number, read in enumerate([
            lambda: memory.read(np.int32),
            lambda: asyncio.run(read_on_a_loop()),
            lambda: device.upload(tensor).read(np.int32),
        ], 1):
            tensor.copy_(numbers[number : number + 1])
            print(*read())
        numbers[:1].copy_(numbers[4:5])
        print(*device.upload(attached["x"]).read(np.int32, 1))
        tensor.copy_(numbers[9:10])
        memory.write(np.int32(5))
        print(*tensor.cpu().tolist())
    """
    assert run(program).split() == list("12345")


def test_a_tensor_is_published_after_queued_work():
    program = """
        import torch
        client = npud.connect()
        numbers = client.attach_set("set")["x"].torch()
        tensor = torch.zeros(1, dtype=torch.int32).to("npu:1")
        tensor.copy_(numbers[6:7])
        with client.publish(tensor, expose_pages=True) as publication:
            print(*publication.buffer.read(np.int32))
            publication.withdraw()
    """
    assert run(program) == "6"


def test_memory_stays_until_torch_npu_can_synchronize(monkeypatch):
    monkeypatch.setenv("NPUD_SIM_FAULTS", "aclrtSynchronizeDeviceWithTimeout:1:fail=507046")
    program = """
        import warnings, torch
        client = npud.connect()
        warnings.showwarning = lambda message, *_: (
            str(message).startswith("npud keeps") and print(client.sets()[0].importers)
        )
        client.attach_set("set").torch()
        client.evict_set("set")
    """
    assert run(program) == "1"
