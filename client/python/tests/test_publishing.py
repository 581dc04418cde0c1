import os

import numpy as np
import pytest
from support import PATIENCE, run

import npud

IMPORTER = """
    mapping = npud.connect().lookup(sys.argv[1]).attach()
    print(mapping.read().tobytes().decode(), mapping.tensor().numpy().tobytes().decode())
    mapping.write(b"O")
"""


def for_this_user():
    return [npud.Grant.user(os.getuid())]


@pytest.mark.parametrize("size", [16 << 10, 4 << 20], ids=["small pages", "huge pages"])
def test_memory_inside_a_page_is_published_only_with_consent(client, device, size):
    memory = device.allocate_local(size)
    memory.write(b"..one..two..", offset=4096 + 510)
    parts = [device.borrow_local(memory.address + 4096 + at, 3, memory) for at in [512, 517]]
    with pytest.raises(npud.LocalRuntimeError, match=r"start on a page.*expose_pages=True"):
        client.publish(parts[0])
    publications = {
        name: client.publish(part, name, for_this_user(), expose_pages=True)
        for name, part in zip(["one", "two"], parts, strict=True)
    }
    for name, publication in publications.items():
        assert publication.buffer.read().tobytes().decode() == name
        assert run(IMPORTER, name) == f"{name} {name}"
        with pytest.raises(npud.OutOfRangeError):
            publication.buffer.write(b"four")
        publication.withdraw(PATIENCE)
    assert memory.read(shape=12, offset=4096 + 510).tobytes() == b"..One..Owo.."


def test_an_importer_that_ignores_offsets_is_refused(client, device):
    memory = device.allocate_local(4096)
    part = device.borrow_local(memory.address + 512, 8, memory)
    publication = client.publish(part, expose_pages=True)
    # This sends the same request as the `attach` of a client that knows no offsets.
    with pytest.raises(npud.FailedPreconditionError, match="starts 512 bytes into") as refusal:
        publication.buffer.whitelist(os.getppid())
    assert refusal.value.reason == "OFFSET_IGNORED"
    publication.withdraw(PATIENCE)


def test_a_signal_word_in_a_publication_must_be_aligned_on_the_device(client, device):
    memory = device.allocate_local(4096)
    parts = [device.borrow_local(memory.address + at, 8, memory) for at in [512, 514]]
    aligned, misaligned = (client.publish(part, expose_pages=True) for part in parts)
    client.signal(npud.Signal.set(aligned.buffer, 7))
    assert memory.read(np.int32, 1, offset=512).tolist() == [7]
    with pytest.raises(npud.InvalidArgumentError, match="aligned"):
        client.signal(npud.Signal.set(misaligned.buffer, 7))
    for publication in [aligned, misaligned]:
        publication.withdraw(PATIENCE)


@pytest.mark.parametrize("cann", ["9.1", "8.5", "8.1"])
def test_an_overstated_size_is_not_borrowed(cann):
    program = """
        from npud.testing import SimulatedDaemon
        os.environ["NPUD_SIM_CANN"] = sys.argv[1]
        with SimulatedDaemon(env={"NPUD_SIM_CANN": sys.argv[1]}) as daemon:
            device = daemon.connect().device(0)
            memory = device.allocate_local(4096)
            assert device.borrow_local(memory.address, 4096, memory).size == 4096
            for size in [1 << 30, 2**64 - 1]:
                try:
                    device.borrow_local(memory.address, size, memory)
                except npud.OutOfRangeError as error:
                    print(error.reason)
    """
    assert run(program, cann).split() == ["OUT_OF_BOUNDS"] * 2


def test_a_range_has_one_publication_at_a_time(client, device):
    memory = device.allocate_local(4096)
    tail = device.borrow_local(memory.address + 512, 4096 - 512, memory)
    publication = client.publish(memory)
    for again in [memory, tail]:
        with pytest.raises(npud.Error, match="only one name") as refusal:
            client.publish(again, expose_pages=True)
        assert refusal.value.reason == "IPC_NAME_IN_USE"
    publication.withdraw(PATIENCE)
    client.publish(tail, expose_pages=True).withdraw(PATIENCE)
