import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE, eventually

import npud
from npud.testing import SimulatedDaemon

WEIGHTS = np.arange(1000)
# Longer than a client needs to notice a dead keeper.
QUIET_SECONDS = 1.5

with_keepers = pytest.mark.npud(keepers=True)
by_either_signal = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])


@pytest.fixture
def attached(client):
    client.put_set("set", {"w": WEIGHTS}, device=0)
    return client.attach_set("set")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@with_keepers
@by_either_signal
def test_an_attached_set_outlives_the_daemon_and_hears_the_next(npud_daemon, client, attached, how):
    assert attached.outlives_daemon
    npud_daemon.kill(how)
    assert attached.lost(QUIET_SECONDS) is None
    for _ in range(3):
        npud_daemon.restart(how)
        assert np.array_equal(attached["w"], WEIGHTS)
    assert attached.lost(0.1) is None

    with client.reconnect() as again:
        assert again.identity.lease != client.identity.lease
        assert np.array_equal(again.attach_set("set")["w"], WEIGHTS)
        again.evict_set("set", force=True)
    assert attached.lost(PATIENCE).reason == "EVICTED"


@by_either_signal
def test_with_no_keeper_a_set_ends_with_the_daemon(npud_daemon, client, attached, how):
    assert not attached.outlives_daemon and client.device(0).info().keeper is None
    npud_daemon.restart(how)
    assert attached.lost(PATIENCE).reason == (
        "STOPPING" if how == signal.SIGTERM else "DISCONNECTED"
    )
    attached.close()
    assert client.reconnect().sets() == []


@with_keepers
def test_a_set_that_is_closed_while_no_daemon_runs_blocks_no_eviction(
    npud_daemon, client, attached
):
    npud_daemon.kill()
    attached.close()
    client.close()
    npud_daemon.restart()
    npud_daemon.connect().evict_set("set", timeout=PATIENCE)


@with_keepers
def test_a_view_keeps_its_attachment_through_a_restart(npud_daemon, client, attached):
    view = attached["w"].numpy()
    attached.close()
    client.close()
    npud_daemon.restart()
    with npud_daemon.connect() as admin:
        with pytest.raises(npud.DeadlineExceededError):
            admin.evict_set("set", timeout=0.2)
        assert np.array_equal(view, WEIGHTS)
        del view
        admin.evict_set("set", timeout=PATIENCE)


@with_keepers
@pytest.mark.parametrize("daemon_runs", [True, False])
def test_the_end_of_a_keeper_is_a_loss(npud_daemon, device, daemon_runs):
    buffer = device.upload(WEIGHTS, shareable=True)
    mapping = buffer.attach()
    assert mapping.outlives_daemon
    if not daemon_runs:
        npud_daemon.kill()
    os.kill(npud_daemon.keeper_pid(0), signal.SIGKILL)
    cause = mapping.lost(PATIENCE)
    assert isinstance(cause, npud.AbortedError) and cause.reason == "KEEPER_GONE"
    mapping.close()


@with_keepers
def test_a_chip_describes_its_keeper(npud_daemon, client, attached):
    first, second = (chip.keeper for chip in client.devices()[:2])
    assert first == client.device(0).info().keeper
    assert first.bare_tgid == npud_daemon.keeper_pid(0) and first.version and first.error is None
    assert first.held_bytes == client.device(0).info().allocated_bytes >= WEIGHTS.nbytes
    assert second.bare_tgid is None and npud_daemon.keeper_pid(1) is None


@pytest.mark.npud(keepers=True, env={"KUBERNETES_SERVICE_HOST": "localhost"})
def test_a_missing_keeper_is_named(device):
    with pytest.raises(npud.UnavailableError) as caught:
        device.allocate(4, shareable=True)
    assert caught.value.reason == device.info().keeper.error.reason == "KEEPER_UNAVAILABLE"


def test_reconnect_waits_for_the_daemon_but_not_forever(npud_daemon, client):
    npud_daemon.kill()
    started = time.monotonic()
    with pytest.raises(npud.UnavailableError, match=str(npud_daemon.socket)) as caught:
        client.reconnect(wait=0.2)
    assert caught.value.reason == "UNREACHABLE" and time.monotonic() - started >= 0.2

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.reconnect, wait=PATIENCE)
        time.sleep(0.1)
        npud_daemon.restart()
        assert len(waiting.result().devices()) == 8


def test_closing_a_client_ends_its_reconnect(npud_daemon, client):
    npud_daemon.kill()
    threading.Timer(0.1, client.close).start()
    with pytest.raises(npud.ClosedError):
        client.reconnect(wait=PATIENCE)


@with_keepers
def test_an_asyncio_client_reconnects_as_an_asyncio_client(npud_daemon):
    async def main():
        async with await npud.connect_async() as client:
            await client.put_set("set", {"w": WEIGHTS}, device=0)
            attached = await client.attach_set("set")
            lost = asyncio.create_task(attached.lost(PATIENCE))
            npud_daemon.kill()
            again, _ = await asyncio.gather(
                client.reconnect(), asyncio.to_thread(npud_daemon.restart)
            )
            async with again:
                assert np.array_equal(attached["w"], WEIGHTS) and not lost.done()
                await again.evict_set("set", force=True)
                assert (await lost).reason == "EVICTED"

    asyncio.run(main())


@pytest.mark.parametrize("daemon_runs", [True, False])
def test_stopping_ends_the_keepers(daemon_runs):
    with SimulatedDaemon(keepers=True) as daemon, daemon.connect() as client:
        for chip in [0, 3]:
            client.put_set(f"set{chip}", {"w": WEIGHTS}, device=chip)
        pids = [daemon.keeper_pid(0), daemon.keeper_pid(3)]
        if not daemon_runs:
            daemon.kill()
        assert all(map(is_running, pids))
    eventually(lambda: not any(map(is_running, pids)))
    assert not daemon.socket.parent.exists()
