import os
from pathlib import Path

import pytest
from support import eventually

import npud
from npud.testing import SimulatedDaemon


def test_listings_and_ending_a_lease(npud_daemon, client):
    other = npud_daemon.connect()
    buffer = other.device(0).allocate(100)
    holder = client.holders()[0]
    assert (holder.kind, holder.lease, holder.process.pid) == (
        "lease",
        other.identity.lease,
        os.getpid(),
    )
    assert [(it.device, it.held_bytes) for it in holder.usage] == [(buffer.device, 100)]
    assert client.quotas()["device-memory"] == npud.Quota(used=100, limit=None)
    assert 'npud_device_allocated_bytes{device="0"} 100' in client.metrics()
    assert {it.check: it.verdict for it in client.diagnose()}["keepers"] == "ok"
    client.end_lease(holder.lease)
    eventually(lambda: client.quotas()["device-memory"].used == 0)


def test_drain_and_reset(device):
    buffer = device.allocate(1)
    with pytest.raises(npud.DeadlineExceededError):
        device.drain(wait=0.01)
    assert device.info().drained
    device.undrain()
    with pytest.raises(npud.FailedPreconditionError):
        device.reset()
    device.reset(force=True)
    with pytest.raises(npud.AbortedError):
        buffer.read()


def test_a_subscription_gets_the_records_that_it_asked_for(client, device):
    with client.subscribe(kinds=["fill", "marker"], devices=[device.id]) as subscription:
        assert subscription.read(0) == []
        with device.create_stream() as stream:
            assert stream.cann_id() is not None
            stream.set_external_id(7)
            stream.fill(device.allocate(10), 1)
            stream.mark("step", "range-start", 3)
        records = []
        eventually(lambda: records.extend(subscription.read(1)) or len(records) == 2)
    seen = [(it.kind, it.external_id, it.size_bytes, it.mark) for it in records]
    assert seen == [("fill", 7, 10, None), ("marker", 7, 0, "range-start")]
    with pytest.raises(npud.ClosedError):
        subscription.read()
    with pytest.raises(npud.InvalidArgumentError, match="kernal"):
        client.subscribe(kinds=["kernal"])


def test_compute_groups_and_the_profiler(device, tmp_path):
    with pytest.raises(npud.UnimplementedError):
        device.compute_groups()
    settings = {"args": ["--profile-dir", str(tmp_path)], "soc": "310P"}
    with SimulatedDaemon(**settings) as daemon, daemon.connect() as client:
        groups = client.device(0).compute_groups()
        client.device(0).select_compute_group(groups[-1].id)
        with pytest.raises(npud.NotFoundError):
            client.device(0).select_compute_group(len(groups))
        with client.start_profiler("run", [0]) as profiler:
            assert Path(profiler.stop()) == tmp_path.resolve() / "run"
