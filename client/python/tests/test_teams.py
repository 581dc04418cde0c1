from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE

import npud


def on_two_pes(work):
    def join(pe):
        with npud.connect() as client:
            team = client.device(pe).join_team("team", pe, 2, 1 << 20, timeout=PATIENCE)
            return work(team.with_timeout(PATIENCE))

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(join, range(2)))


def test_pes_exchange_data_with_signals():
    def exchange(team):
        with team:
            inbox, word = team.allocate(4, np.float32), team.allocate(1, np.int32)
            other = 1 - team.pe
            signal = npud.Signal.set(team.at(other, word), 1)
            team.put_signal(other, inbox[:2], [team.pe, 0.5], signal)
            team.wait_until(word, "==", 1)
            team.barrier()
            team.get_into(inbox[2:], other, inbox[:2])
            assert team.fetch(other, word) == 1 and team.test(word, ">", 0)
            return team.get(team.pe, inbox).tolist()

    assert on_two_pes(exchange) == [[1, 0.5, 0, 0.5], [0, 0.5, 1, 0.5]]


def test_a_pe_that_leaves_fails_the_others_wait():
    def leave_or_wait(team):
        word = team.allocate(1, np.int32)
        if team.pe == 0:
            return team.close()
        with pytest.raises(npud.AbortedError) as caught:
            team.wait_until(word, "==", 1)
        return caught.value.reason

    assert on_two_pes(leave_or_wait) == [None, "PE_GONE"]


def test_a_put_neither_converts_nor_overruns(device):
    with device.join_team("alone", 0, 1, 4096) as team:
        array = team.allocate(2, np.int32)
        for error, source in [
            (TypeError, np.float32([1, 2])),
            (TypeError, [1.5]),
            (OverflowError, [1 << 40]),
            (npud.OutOfRangeError, [1, 2, 3]),
        ]:
            with pytest.raises(error):
                team.put(0, array, source)
        with pytest.raises(npud.InvalidArgumentError, match="one int32"):
            team.wait_until(array, "==", 0)
        assert team.get(0, array).tolist() == [0, 0]
        team.free(array)


def test_closing_any_view_closes_the_pe(device):
    team = device.join_team("alone", 0, 1, 4096)
    with team:
        team.with_timeout(1).close()
        assert team.closed


@pytest.fixture(autouse=True)
def daemon(npud_daemon):
    return npud_daemon
