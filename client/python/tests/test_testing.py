import os
import subprocess
import sys

import pytest
from support import PATIENCE, run

import npud
from npud.testing import DaemonError, SimulatedDaemon, executable


def test_a_users_suite_gets_the_fixtures_with_no_setup(pytester):
    pytester.makepyfile("""
        import npud, pytest

        @pytest.mark.npud(devices=3, soc="950")
        def test_hardware(npud_client):
            assert [chip.soc_name[:9] for chip in npud.connect().devices()] == ["Ascend950"] * 3

        @pytest.mark.parametrize("turn", range(2))
        def test_a_fresh_daemon(npud_client, turn):
            npud_client.put_set("set", {"x": bytes([turn])}, device=0)
            assert npud_client.attach_set("set")["x"].numpy()[0] == turn
    """)
    pytester.runpytest_subprocess("--strict-markers").assert_outcomes(passed=3)


def test_a_daemon_that_cannot_start_says_why():
    with pytest.raises(DaemonError, match="911"):
        SimulatedDaemon(soc="911")


def test_a_variable_chooses_another_program(tmp_path, monkeypatch):
    program = tmp_path / "npud"
    program.write_text(f'#!/bin/sh\necho another >&2\nexec "{executable()}" "$@"\n')
    monkeypatch.setenv("NPUD_TESTING_PROGRAM", str(program))
    with pytest.raises(DaemonError, match="not an executable file"):
        SimulatedDaemon()
    program.chmod(0o755)
    with SimulatedDaemon() as daemon:
        assert daemon.log().startswith("another")


def test_stopping_removes_the_daemon():
    with SimulatedDaemon() as daemon:
        pass
    assert daemon.process.returncode == 0 and not daemon.socket.parent.exists()
    with pytest.raises(npud.UnavailableError, match=str(daemon.socket)):
        daemon.connect()


def test_a_daemon_outlives_ctrl_c_and_a_fork_but_not_its_script():
    pid, folder = run("""
        from npud.testing import SimulatedDaemon
        os.setsid()
        signal.signal(signal.SIGINT, lambda *_: None)
        daemon = SimulatedDaemon(devices=1)
        os.killpg(os.getpid(), signal.SIGINT)
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert len(daemon.connect().devices()) == 1
        print(daemon.process.pid, daemon.socket.parent)
    """).split(maxsplit=1)
    assert not os.path.exists(f"/proc/{pid}") and not os.path.exists(folder)


def test_a_violation_fails_the_test():
    program = """
        from npud.testing import DaemonError, SimulatedDaemon
        try:
            with SimulatedDaemon() as daemon, daemon.connect() as client:
                memory = client.device(0).allocate_local(4096)
                again = client.device(0).borrow_local(memory.address, memory.size, memory)
                publications = [client.publish(memory), client.publish(again)]
        except DaemonError as error:
            print(error)
    """
    assert "double-export" in run(program)


def test_mapping_from_a_second_kind_of_host_says_why_it_cannot(device):
    device.allocate_local(4)
    with SimulatedDaemon(soc="950") as daemon, daemon.connect() as client:
        buffer = client.device(0).allocate(4, shareable=True)
        with pytest.raises(npud.LocalRuntimeError, match="has joined the simulated host"):
            buffer.attach()


def test_faults_can_be_injected():
    faults = {"NPUD_SIM_FAULTS": "aclrtMalloc:1+:fail=207001"}
    with SimulatedDaemon(env=faults) as daemon, pytest.raises(npud.ResourceExhaustedError):
        daemon.connect().device(0).allocate(4)


def test_the_simulators_folder_alone_leaves_views_on_the_cpu():
    program = """if True:
        import numpy as np
        from npud.testing import SimulatedDaemon
        with SimulatedDaemon() as daemon, daemon.connect() as client:
            client.put_set("set", {"x": np.arange(3)}, device=0)
            raise SystemExit(int(client.attach_set("set")["x"].numpy().sum()))
    """
    command = [sys.executable, "-m", "npud.testing", sys.executable, "-c", program]
    assert subprocess.run(command, timeout=PATIENCE).returncode == 3
