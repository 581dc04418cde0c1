"""Fingerprints, versions, verification and parking."""

import asyncio

import numpy as np
import pytest
from support import PATIENCE, allocated, eventually

import npud


def put(client, value, **options):
    return client.put_set("set", {"a": np.full(4, value), "b": np.zeros(3)}, device=0, **options)


def test_another_fingerprint_is_an_error_that_shows_both(client):
    put(client, 1, fingerprint="step 100")
    assert client.attach_set("set", fingerprint="step 100").info.fingerprint == "step 100"
    for find in [client.attach_set, client.lookup_set]:
        with pytest.raises(npud.FailedPreconditionError) as caught:
            find("set", fingerprint="step 200")
        assert caught.value.reason == "FINGERPRINT_MISMATCH"
        assert "step 100" in str(caught.value) and "step 200" in str(caught.value)


def test_a_reader_keeps_its_version_and_hears_of_the_next(client):
    assert put(client, 1, fingerprint="one", replace=True)
    old = client.attach_set("set")
    assert not put(client, 9, fingerprint="one", replace=True)
    assert not old.superseded(timeout=0)
    assert put(client, 2, fingerprint="two", replace=True)
    assert old.superseded(PATIENCE) and old.lost(timeout=0) is None
    new = client.attach_set("set")
    assert (old["a"].numpy()[0], new["a"].numpy()[0]) == (1, 2)
    assert (new.info.version, new.info.superseded_importers) == (2, 1)
    both = allocated(client)
    old.close()
    eventually(lambda: allocated(client) == both // 2)
    client.evict_set("set", force=True)
    with pytest.raises(npud.AbortedError):
        new.superseded(PATIENCE)


def test_a_write_of_one_byte_marks_the_set(client):
    put(client, 1)
    byte = client.attach_set("set")["b"].storage().numpy()[5:6]
    byte ^= 1
    found = client.verify_set("set")
    assert (found.changed_count, found.changed_names, found.info.changed_tensors) == (1, ["b"], 1)
    for attach in [client.lookup_set("set").attach, lambda **it: client.attach_set("set", **it)]:
        with pytest.raises(npud.FailedPreconditionError) as caught:
            attach()
        assert caught.value.reason == "SET_CHANGED"
        assert attach(accept_changed=True)["b"].numpy().any()
    byte ^= 1
    assert client.verify_set("set").info.changed_tensors == 0
    byte ^= 2
    assert client.verify_set("set", accept=True).changed_names == ["b"]
    assert client.verify_set("set").changed_count == 0
    assert client.attach_set("set")["b"].numpy().any()


def test_a_parked_set_returns_to_any_chip(client):
    put(client, 7)
    with client.attach_set("set"), pytest.raises(npud.FailedPreconditionError, match="attached"):
        client.park_set("set")
    assert client.park_set("set").parked
    eventually(lambda: allocated(client) == 0)
    assert client.lookup_set("set", leave_parked=True).buffers == []
    assert client.restore_set("set", 3).devices == [3]
    client.park_set("set")
    attached = client.attach_set("set")
    assert (attached["a"].device, attached["a"].numpy().tolist()) == (3, [7] * 4)


def test_the_asyncio_forms(npud_daemon):
    async def main():
        async with await npud.connect_async() as client:
            await put(client, 1, fingerprint="one")
            async with await client.attach_set("set", fingerprint="one") as old:
                replacing = put(client, 2, replace=True)
                assert await asyncio.gather(old.superseded(PATIENCE), replacing) == [True, True]
            assert (await client.verify_set("set")).changed_count == 0
            assert (await client.park_set("set")).parked
            assert (await client.restore_set("set", [client.physical_device(1)])).devices == [1]

    asyncio.run(main())
