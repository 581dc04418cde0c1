import asyncio
import socket

import numpy as np
import pytest
import trustme
from support import allocated, eventually, run, start

import npud
from npud.testing import SimulatedDaemon


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def site(tmp_path):
    """A daemon with mutual TLS, its address, and a client's files."""
    ca, address = trustme.CA(), free_address()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ["server", "trainer"]:
        issued = ca.issue_cert("127.0.0.1", common_name=name)
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    (config := tmp_path / "npud.toml").write_text(f"""
        listen = "{address}"
        server-cert = "{tmp_path}/server.pem"
        server-key = "{tmp_path}/server.key"
        client-ca = "{tmp_path}/ca.pem"
    """)
    files = [tmp_path / name for name in ["ca.pem", "trainer.pem", "trainer.key"]]
    with SimulatedDaemon(args=["--config", config, "--lease-grace-time", "1h"]) as daemon:
        yield daemon, address, npud.Tls(*files)


def test_a_socket_is_named_by_a_path_a_url_or_the_environment(npud_daemon):
    path = npud_daemon.socket
    leases = {npud.connect(it).identity.lease for it in [None, path, str(path), f"unix://{path}"]}
    assert len(leases) == 4


def test_a_remote_trainer_puts_a_set_that_a_local_engine_attaches(site):
    daemon, address, tls = site
    weights = np.arange(1 << 20)
    with daemon.connect() as local, npud.connect(f"tls://{address}", tls=tls) as remote:
        assert remote.identity.user == "cert:trainer"
        remote.put_set(
            "set", {"w": weights}, device=0, grants=[npud.Grant.user(local.identity.uid)]
        )
        name = npud.Name("set", owner="cert:trainer")
        assert [info.name for info in local.sets()] == [name]
        assert np.array_equal(local.attach_set(name)["w"], weights)
        with pytest.raises(npud.FailedPreconditionError) as caught:
            remote.attach_set("set")
        assert caught.value.reason == "NO_TGID"
    assert asyncio.run(npud.connect_async(address, tls=tls)).identity.user == "cert:trainer"


def test_a_remote_client_reconnects_with_its_certificate(site):
    daemon, address, tls = site
    with npud.connect(address, tls=tls) as client:
        daemon.restart()
        with client.reconnect() as again:
            assert again.identity.user == "cert:trainer" and again.sets() == []


def test_closing_ends_a_remote_lease_before_the_process_exits(site, monkeypatch):
    daemon, address, tls = site
    for name, path in zip(["CA", "CERT", "KEY"], tls, strict=False):
        monkeypatch.setenv(f"NPUD_TLS_{name}", str(path))
    program = """
        with npud.connect(sys.argv[1]) as client:
            buffer = client.device(0).allocate(100)
        os._exit(0)
    """
    run(program, f"tls://{address}")
    eventually(lambda: allocated(daemon.connect()) == 0)


def test_bad_addresses_and_files_name_their_cause(site, monkeypatch):
    _, address, tls = site
    monkeypatch.delenv("NPUD_TLS_KEY", raising=False)
    for match, where, files in [
        ("NPUD_TLS_KEY", f"tls://{address}", None),
        ("is not a socket's path", f"http://{address}", None),
        ("is not a socket's path", "", None),
        (f"write tls://{address} or tcp://{address}", address, None),
        ("is not IP:PORT", "tcp://127.0.0.1", None),
        ("is not HOST:PORT", "tls://127.0.0.1", tls),
        ("`tls` was given", f"tcp://{address}", tls),
        ("`tls` needs an address", None, tls),
        (r"ca\.pem holds no unencrypted private key", address, tls._replace(key=tls.ca)),
    ]:
        with pytest.raises(npud.InvalidArgumentError, match=match):
            npud.connect(where, tls=files)
    with pytest.raises(npud.UnavailableError, match="elsewhere"):
        npud.connect(address, tls=tls._replace(server_name="elsewhere"))


def test_a_child_does_not_keep_its_parents_remote_lease():
    address = free_address()
    args = ["--plain-tcp", address, "--keepalive-time", "1s", "--lease-grace-time", "100ms"]
    program = """
        buffer = npud.connect(sys.argv[1]).device(0).allocate(100)
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
    """
    with SimulatedDaemon(args=args) as daemon, start(program, f"tcp://{address}") as parent:
        assert parent.stdout.readline() == "forked\n"
        assert allocated(daemon.connect()) == 100
        parent.kill()
        eventually(lambda: allocated(daemon.connect()) == 0)
