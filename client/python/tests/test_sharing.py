import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, allocated, eventually, run, start

import npud


def test_another_process_attaches_only_with_a_grant(device):
    buffer = device.upload(np.int32([1, 2]), shareable=True)
    program = """
        try:
            view = npud.connect().buffer(int(sys.argv[1])).attach().tensor(np.int32).numpy()
            view *= 10
        except npud.NotFoundError:
            print("refused")
    """
    assert run(program, buffer.handle) == "refused"
    buffer.grant(npud.Grant.user(os.getuid()))
    run(program, buffer.handle)
    assert buffer.read(np.int32).tolist() == [10, 20]


def test_a_view_keeps_memory_that_its_owner_has_freed(client, device):
    with device.upload(b"shared", shareable=True) as buffer, buffer.attach() as mapping:
        view = np.from_dlpack(mapping.tensor(offset=1))
    assert (view.tobytes(), allocated(client)) == (b"hared", 6)
    del view
    eventually(lambda: allocated(client) == 0)


def test_a_revoke_tells_the_importer(npud_daemon, device):
    buffer = device.allocate(8, shareable=True)
    with npud_daemon.connect() as other:
        grant = npud.Grant.lease(other.identity.lease)
        buffer.grant(grant)
        mapping = other.buffer(buffer.handle).attach()
        assert mapping.lost(timeout=0) is None
        buffer.revoke(grant)
        assert mapping.lost(PATIENCE).reason == "REVOKED"


def test_a_publication_is_found_by_name_and_withdrawn(client, device):
    memory = device.allocate_local(4)
    memory.write(b"mine")
    name, grants = npud.Name("rank0", "job"), [npud.Grant.user(os.getuid())]
    publication = client.publish(memory, name, grants)
    program = """
        mapping = npud.connect().lookup(npud.Name("rank0", "job")).attach()
        print(mapping.read(shape=4).tobytes().decode())
        mapping.write(b"ours")
        print("written")
        input()
    """
    with start(program) as importer:
        assert [importer.stdout.readline() for _ in range(2)] == ["mine\n", "written\n"]
        assert publication.buffer.read(shape=4).tobytes() == b"ours"
        with pytest.raises(npud.DeadlineExceededError):
            publication.withdraw(timeout=0.05)
        importer.communicate("\n")
    publication.withdraw(PATIENCE)
    with pytest.raises(npud.NotFoundError):
        client.lookup(name)


def test_a_withdrawal_delays_no_call_of_another_thread(client, device):
    publication = client.publish(device.allocate_local(4), "word", [npud.Grant.user(os.getuid())])

    def has_begun():
        try:
            client.lookup("word")
        except npud.NotFoundError:
            return True
        return False

    program = """
        mapping = npud.connect().lookup("word").attach()
        print("attached")
        input()
    """
    with start(program) as importer, ThreadPoolExecutor() as threads:
        assert importer.stdout.readline() == "attached\n"
        first = threads.submit(publication.withdraw, PATIENCE)
        eventually(has_begun)
        with pytest.raises(npud.DeadlineExceededError):
            publication.withdraw(timeout=0)
        importer.communicate("\n")
        first.result()


def test_borrowed_memory_keeps_its_owner_while_it_is_published(client, device):
    memory = device.allocate_local(4096)
    memory.write(b"lent")
    borrowed = device.borrow_local(memory.address, memory.size, memory)
    publication, owner = client.publish(borrowed), weakref.ref(memory)
    del memory, borrowed
    gc.collect()
    assert publication.buffer.read(shape=4).tobytes() == b"lent" and owner() is not None
    publication.withdraw()
    eventually(lambda: client.devices() and owner() is None)
