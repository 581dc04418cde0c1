import pytest

pytest_plugins = ["pytester"]


@pytest.fixture
def client(npud_client):
    return npud_client


@pytest.fixture
def device(client):
    return client.device(0)


@pytest.fixture
def kernels(npud_daemon, device):
    return device.load_module(npud_daemon.kernels())
