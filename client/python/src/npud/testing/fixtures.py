"""The pytest plugin. pytest loads it automatically."""

from collections.abc import Iterator

import pytest

import npud

from .._tensors._cann import shared_simulator
from ._daemon import SimulatedDaemon


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker."""
    marker = "npud(**options): the options of npud.testing.SimulatedDaemon, for npud_daemon"
    config.addinivalue_line("markers", marker)


@pytest.fixture
def npud_daemon(request: pytest.FixtureRequest) -> Iterator[SimulatedDaemon]:
    """A new simulated daemon, which `npud.connect()` finds here and in subprocesses.

    Configure it with `@pytest.mark.npud(devices=4, soc="950")`. The test ends in an error if the
    simulator saw anything that is undefined on an NPU.
    """
    marker = request.node.get_closest_marker("npud")
    options = marker.kwargs if marker else {}
    with SimulatedDaemon(**options) as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUD_SOCKET", str(daemon.socket))
        # These would lead the test's commands to another daemon, or its mappings to other chips.
        hidden = ["NPUD_ADDRESS", "ASCEND_RT_VISIBLE_DEVICES"]
        for name in hidden if shared_simulator() else [*hidden, "NPUD_CANN_DIR", "NPUD_SIM_DIR"]:
            patch.delenv(name, raising=False)
        yield daemon


@pytest.fixture
def npud_client(npud_daemon: SimulatedDaemon) -> Iterator[npud.Client]:
    """A blocking client of `npud_daemon`."""
    with npud_daemon.connect() as client:
        yield client
