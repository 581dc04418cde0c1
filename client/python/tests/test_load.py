"""Dropping, cancelling and starting many calls, and daemons that restart or do not answer."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import PATIENCE, run

import npud
from npud.testing import SimulatedDaemon
from npud.testing._daemon import executable

MIB = 1 << 20
small_chip = pytest.mark.npud(memory="64MiB")


@small_chip
def test_what_was_dropped_or_closed_is_free_for_the_next_call(client: npud.Client) -> None:
    device = client.device(0)
    with ThreadPoolExecutor(1) as threads:
        for _ in range(25):
            device.allocate(40 * MIB)
            threads.submit([device.allocate(40 * MIB)].clear).result()
            with device.allocate(40 * MIB) as buffer:
                client.wait_any([(buffer, "==", 0), (buffer.at(4), "==", 1)])
            with device.allocate(40 * MIB) as buffer:
                stream = device.create_stream()
                stream.wait(buffer, "==", 1)
                stream.close()


@small_chip
def test_a_dropped_mapping_or_publication_is_gone_for_the_next_call(
    npud_daemon: SimulatedDaemon,
) -> None:
    program = """
        client = npud.connect()
        device = client.device(0)
        for _ in range(50):
            device.allocate(40 << 20, shareable=True).attach()
            device.allocate(40 << 20)
            # The daemon finishes its frees before its own next allocation, not before CANN's here.
            device.allocate(1)
            device.allocate_local(40 << 20)
            client.publish(device.allocate_local(4096), "name")
    """
    run(program)


@small_chip
def test_a_cancelled_call_holds_nothing_for_the_next_call(npud_daemon: SimulatedDaemon) -> None:
    async def main() -> None:
        async with await npud.connect_async() as client:
            device = await client.device(0)
            for _ in range(50):
                async with await device.allocate(40 * MIB) as buffer:
                    with pytest.raises(asyncio.TimeoutError):
                        await asyncio.wait_for(client.wait(buffer, "==", 1), 0.002)
                async with await device.allocate(40 * MIB) as buffer:
                    read = asyncio.ensure_future(buffer.read(shape=MIB))
                    await asyncio.sleep(0)
                await (await device.allocate(40 * MIB)).close()
                await asyncio.gather(read, return_exceptions=True)

    asyncio.run(main())


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_any_number_of_calls_can_be_started_or_cancelled_at_once(
    npud_daemon: SimulatedDaemon, is_cancelled: bool
) -> None:
    data = np.arange(3 * MIB, dtype=np.uint8)

    async def burst(calls: Iterable[Awaitable[object]]) -> None:
        with contextlib.suppress(*[asyncio.TimeoutError] * is_cancelled):
            await asyncio.wait_for(asyncio.gather(*calls), 0.02 if is_cancelled else PATIENCE)

    async def main() -> None:
        async with await npud.connect_async() as client:
            buffer = await (await client.device(0)).allocate(3 * MIB)
            await buffer.write(data)
            await burst(buffer.write(data) for _ in range(100))
            await burst(buffer.read() for _ in range(100))
            await burst(buffer.read(shape=2 * MIB) for _ in range(150))
            await burst(client.fetch(buffer) for _ in range(10_000))
            assert np.array_equal(await buffer.read(), data)

    asyncio.run(main())


def test_a_hundred_threads_can_write_at_once(client: npud.Client) -> None:
    buffer, data = client.device(0).allocate(3 * MIB), np.ones(3 * MIB, np.uint8)
    with ThreadPoolExecutor(100) as threads:
        list(threads.map(buffer.write, [data] * 200))
    assert buffer.read().all()


def test_connecting_to_a_listener_that_says_nothing_times_out(tmp_path: Path) -> None:
    def in_asyncio(address: str) -> object:
        return asyncio.run(npud.connect_async(address))

    with socket.socket(socket.AF_UNIX) as local, socket.create_server(("127.0.0.1", 0)) as tcp:
        local.bind(str(tmp_path / "s"))
        local.listen()
        addresses = [str(tmp_path / "s"), f"tcp://127.0.0.1:{tcp.getsockname()[1]}"]
        ways: list[Callable[[str], Any]] = [npud.connect, in_asyncio]
        with ThreadPoolExecutor(4) as threads:
            for attempt in [threads.submit(way, it) for way in ways for it in addresses]:
                with pytest.raises(npud.UnavailableError, match="did not answer") as caught:
                    attempt.result(PATIENCE)
                assert caught.value.reason == "UNREACHABLE"


def test_a_process_attaches_again_after_a_clean_restart(tmp_path: Path) -> None:
    program = """
        import subprocess
        command = [sys.argv[1], "serve", "--sim", "--log", "off", "--socket", sys.argv[2]]
        old = None
        for value in range(3):
            with subprocess.Popen(command, env={}) as daemon:
                try:
                    client = None
                    while client is None and daemon.poll() is None:
                        try:
                            client = npud.connect(sys.argv[2])
                        except npud.UnavailableError:
                            time.sleep(0.01)
                    if old is not None:
                        old.close()
                    client.put_set("set", {"x": np.full(4, value)}, device=0)
                    old = client.attach_set("set")
                    print(np.array(old["x"])[0])
                finally:
                    daemon.terminate()
    """
    assert run(program, executable(), tmp_path / "s").split() == ["0", "1", "2"]
