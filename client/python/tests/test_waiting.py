"""What a wait lets go on meanwhile, and what ends it."""

import asyncio
import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support import PATIENCE, allocated, eventually, start

import npud
from npud import Signal


def test_threads_answer_each_others_blocking_waits(client, device):
    word = device.allocate(4)

    def count(first):
        for turn in range(first, 100, 2):
            client.wait(word, "==", turn, PATIENCE)
            client.signal(Signal.add(word, 1))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(count, range(2)))
    assert client.fetch(word) == 100


@pytest.mark.parametrize(
    "call",
    [
        "client.wait(word, '==', 1)",
        "device.create_stream().wait(word, '==', 1).result()",
        "client.attach_set('never', wait=600)",
        "device.join_team('team', 0, 2, 4096)",
    ],
)
def test_ctrl_c_interrupts_a_wait_and_the_client_goes_on(npud_daemon, call):
    program = f"""
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = npud.connect()
        device = client.device(0)
        word = device.allocate(4)
        try:
            threading.Timer(0.1, print, ["waiting"]).start()
            {call}
        except KeyboardInterrupt:
            print("interrupted", client.fetch(word))
    """
    with start(program) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE)[0] == "interrupted 0\n"


def test_a_wait_ends_with_its_client_or_its_daemon(npud_daemon):
    for end, error in [
        (npud.Client.close, npud.ClosedError),
        (lambda _: npud_daemon.process.kill(), npud.UnavailableError),
    ]:
        with ThreadPoolExecutor(1) as threads, npud.connect() as client:
            word = client.device(0).allocate(4)
            waiting = threads.submit(client.wait, word, "==", 1, PATIENCE)
            assert wait([waiting], 0.05).not_done
            end(client)
            assert isinstance(waiting.exception(), error)


def test_asyncio_has_the_same_methods(npud_daemon):
    async def main():
        async with await npud.connect_async() as client:
            device = await client.device(0)
            word = await device.allocate(4)
            waits = asyncio.gather(*(client.wait(word, ">=", n) for n in range(1, 51)))
            async with await device.create_stream() as stream:
                await stream.signal(Signal.set(word, 50))
                assert await (await stream.fetch(word)).result() == 50
            assert await waits == [50] * 50

            await client.put_set("set", {"x": np.arange(5 << 20)}, device=device)
            async with await client.attach_set("set") as attached:
                assert np.array_equal(attached["x"], np.arange(5 << 20))
            with pytest.raises(npud.NotFoundError):
                await client.lookup("nothing")
            with pytest.raises(TypeError, match="async with"), word:
                pass

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_cancelled_tasks_leave_nothing_behind(client):
    async def main():
        other = await npud.connect_async()
        device = await other.device(0)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(other.wait(await device.allocate(4), "==", 1), 0.05)
        for steps in range(1, 12):
            put = other.put_set(f"set{steps}", {"x": np.ones(4 << 20)}, device=device)
            for task in map(asyncio.ensure_future, [put, device.allocate(100)]):
                await asyncio.sleep(0.0005 * steps)
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
        return other

    with_its_lease = asyncio.run(main())
    gc.collect()
    eventually(lambda: allocated(client) == sum(info.size_bytes for info in client.sets()))
    assert not with_its_lease.closed


def test_event_loops_leave_no_descriptors(npud_daemon):
    client = asyncio.run(npud.connect_async())
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        asyncio.run(client.devices())
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before
