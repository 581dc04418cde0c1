"""Connects to the daemon at an address."""

import os
import re
from typing import NamedTuple, TypeAlias

from . import _native
from ._calls import Asyncio, Blocking, Session, finish_on_loop
from ._client import Client
from ._tensors import _cann
from .errors import InvalidArgumentError

StrPath: TypeAlias = str | os.PathLike[str]


class Tls(NamedTuple):
    """The PEM files of a remote client."""

    ca: StrPath
    """The CA of the daemon's certificate."""
    cert: StrPath
    key: StrPath
    server_name: str | None = None
    """The name in the daemon's certificate, if that is not the address's host."""


def connect(address: StrPath | None = None, *, tls: Tls | None = None) -> Client[Blocking]:
    """Connect to the daemon, and return a client whose methods block.

    `address` is a socket's path, `tls://HOST:PORT`, or `tcp://IP:PORT` for `--plain-tcp`. The
    default is `NPUD_SOCKET`, or else the service's socket. `tls` defaults to `NPUD_TLS_CA`,
    `NPUD_TLS_CERT`, `NPUD_TLS_KEY` and `NPUD_TLS_NAME`. With `tls`, `tls://` may be left out.
    """
    return Client(Session(_dial(address, tls).wait(), blocking=True))


async def connect_async(
    address: StrPath | None = None, *, tls: Tls | None = None
) -> Client[Asyncio]:
    """Connect as `connect` does, and return a client whose methods are coroutines."""
    return Client(Session(await finish_on_loop(_dial(address, tls)), blocking=False))


def _dial(address: StrPath | None, tls: Tls | None) -> _native.Call[_native.Client]:
    _cann.prepare()
    if not isinstance(address, str):
        if tls:
            raise _bad_address("`tls` needs an address of the form tls://HOST:PORT")
        return _native.connect_unix(address)
    scheme, rest = (
        address.split("://", 1) if "://" in address else ("tls" if tls else "unix", address)
    )
    if scheme == "tls":
        return _native.connect_tls(rest, *(tls or _tls_from_environment()))
    if tls:
        raise _bad_address(f"`tls` was given, but {address!r} is not tls://HOST:PORT")
    if scheme == "tcp":
        return _native.connect_plain_tcp(rest)
    if re.fullmatch(r"[^/]+:\d+", address) and not os.path.exists(address):
        hint = f"for a network address, write tls://{address} or tcp://{address}"
        raise _bad_address(f"there is no socket {address!r}; {hint}")
    if scheme == "unix" and rest:
        return _native.connect_unix(rest)
    raise _bad_address(f"{address!r} is not a socket's path, tls://HOST:PORT or tcp://IP:PORT")


def _tls_from_environment() -> Tls:
    files = {name: os.getenv(name, "") for name in ["NPUD_TLS_CA", "NPUD_TLS_CERT", "NPUD_TLS_KEY"]}
    if missing := [name for name, path in files.items() if not path]:
        raise _bad_address(f"a TLS address needs `tls=npud.Tls(...)`, or else {', '.join(missing)}")
    ca, cert, key = files.values()
    return Tls(ca, cert, key, os.getenv("NPUD_TLS_NAME") or None)


def _bad_address(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(message, "BAD_ADDRESS")
