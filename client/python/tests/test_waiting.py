"""What a wait lets go on meanwhile, and what ends it."""

import asyncio
import contextlib
import gc
import os
import signal
import time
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


def test_closing_a_stream_cancels_it_while_a_thread_waits(client, device):
    word, out, stream = device.allocate(4), device.upload(bytes(4)), device.create_stream()
    held = stream.wait(word, "==", 1, PATIENCE)
    stream.fill(out, 7)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(stream.synchronize)
        assert wait([waiting], 0.05).not_done
        stream.close()
        with pytest.raises(npud.ClosedError, match="stream"):
            waiting.result()
    with pytest.raises(npud.Error) as caught:
        held.result()
    assert caught.value.reason == "CANCELLED"
    client.signal(Signal.set(word, 1))
    assert not out.read().any()


def test_closing_a_set_ends_its_watch_and_lets_it_be_evicted(client):
    client.put_set("set", {"x": np.arange(4)}, device=0)

    async def main():
        async with await npud.connect_async() as other:
            async with await other.attach_set("set") as attached:
                watch = asyncio.ensure_future(attached.lost())
                await asyncio.sleep(0)
            await other.evict_set("set", timeout=PATIENCE)
            with pytest.raises(npud.ClosedError):
                await watch

    asyncio.run(main())
    assert client.sets() == []


def test_large_transfers_yield_even_if_the_chip_is_never_behind(npud_daemon):
    pieces = 16
    data = np.arange(pieces << 19, dtype=np.int32)

    async def turns_of(transfer):
        task, turns = asyncio.ensure_future(transfer), 0
        while not task.done():
            # The chip catches up meanwhile.
            time.sleep(0.005)
            await asyncio.sleep(0)
            turns += 1
        assert turns >= 2 * (pieces - 1), "a piece takes a turn to ring, and one to be polled"
        return task.result()

    async def main():
        async with await npud.connect_async() as client:
            device = await client.device(0)
            buffer, stream = await device.allocate(data.nbytes), await device.create_stream()
            await turns_of(stream.write(buffer, data))
            read = await stream.read(buffer, np.int32)
            await stream.synchronize()
            assert np.array_equal(await turns_of(read.result()), data)
            assert np.array_equal(await turns_of(buffer.read(np.int32)), data)

    asyncio.run(main())


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("call", ["buffer.read()", "stream.fill(buffer, 1)"])
def test_one_ctrl_c_leaves_a_block_whose_daemon_does_not_answer(npud_daemon, client, call):
    program = f"""
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm({PATIENCE})
        device = npud.connect().device(0)
        try:
            with device.allocate(100) as unused, device.allocate(4) as buffer:
                with device.create_stream() as stream:
                    input("ready\\n")
                    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                    {call}
        except KeyboardInterrupt:
            input("left\\n")
    """
    with start(program) as process:
        assert process.stdout.readline() == "ready\n"
        with stopped(npud_daemon):
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "left\n"
        eventually(lambda: allocated(client) == 0)
        assert process.poll() is None
        process.communicate("\n")


def test_a_cancelled_task_leaves_a_block_whose_daemon_does_not_answer(npud_daemon, client):
    async def read(buffer):
        async with buffer:
            await buffer.read()

    async def main():
        async with await npud.connect_async() as other:
            buffer = await (await other.device(0)).allocate(100)
            with stopped(npud_daemon):
                task = asyncio.ensure_future(read(buffer))
                await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task], timeout=PATIENCE)
                assert task.cancelled()
            eventually(lambda: allocated(client) == 0)

    asyncio.run(main())


def test_a_cancelled_put_does_not_wait_for_a_daemon_that_does_not_answer(npud_daemon, client):
    async def main():
        async with await npud.connect_async() as other:
            put = other.put_set("set", {"x": np.ones(4 << 20)}, device=0)
            task = asyncio.ensure_future(put)
            while not allocated(client):
                await asyncio.sleep(0)
            with stopped(npud_daemon):
                task.cancel()
                await asyncio.wait([task], timeout=PATIENCE)
                assert task.cancelled()
            eventually(lambda: allocated(client) == 0)

    asyncio.run(main())
    assert client.sets() == []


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
