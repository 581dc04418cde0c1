"""Live records of what the daemon does, and CANN's profiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from .. import _native
from .._calls import Connected, Mode, Releases, Resource, Session, operation


@dataclasses.dataclass(frozen=True)
class TraceRecord:
    """One action of the daemon. The API's reference explains each field. Times count from 1970."""

    kind: str
    """Such as `kernel`, `copy`, `allocation`, `signal`, `wait`, `marker` or `api-enter`."""
    name: str
    correlation_id: int
    command_number: int
    external_id: int
    lease: int
    uid: int | None
    device: int | None
    stream: int
    code: int
    reason: str
    """Empty unless the work failed."""
    queued_ns: int
    submitted_ns: int
    completed_ns: int
    size_bytes: int
    allocated_bytes: int
    words: list[int]
    mark: str | None
    """For a marker: `instant`, `range-start` or `range-end`."""
    mark_id: int


class Subscription(Resource[Mode]):
    """The records of everything that has happened since `Client.subscribe` returned."""

    dropped: int
    """How many records were lost so far, because they were read too slowly."""

    def __init__(self, session: Session[Mode], native: _native.Subscription) -> None:
        self._session, self._native, self.dropped = session, native, 0

    def _release(self) -> Releases:
        return [self._native.close()]

    @operation
    async def read(self, timeout: float | None = None) -> list[TraceRecord]:
        """Wait for the next records. After `timeout` seconds, the list is empty."""
        records, dropped = await self._finish(self._native.read(timeout))
        self.dropped += dropped
        return [TraceRecord(**it) for it in records]


class Profiler(Resource[Mode]):
    """A running capture of CANN's profiler. Closing it stops the capture."""

    def __init__(self, session: Session[Mode], native: _native.Profiler) -> None:
        self._session, self._native = session, native

    def _release(self) -> Releases:
        return [self._native.close()]

    @operation
    async def stop(self) -> str:
        """Wait until the profile is written, and return its folder on the daemon's host."""
        path = await self._finish(self._native.stop())
        await self._close()
        return path


class Tracing(Connected[Mode]):
    """The methods of a client that observe the daemon's work."""

    @operation
    async def subscribe(
        self,
        *,
        kinds: Sequence[str] = (),
        devices: Sequence[int] = (),
        leases: Sequence[int] = (),
        exact_times: bool = False,
    ) -> Subscription[Mode]:
        """Start to receive records. Only an admin sees other users' work.

        A record must match each list that is not empty. `devices` are physical ids. `exact_times`
        polls the end of each matching command separately, which slows a busy stream.
        """
        call = _native.Admin(self._session.native).subscribe(kinds, devices, leases, exact_times)
        return Subscription(self._session, await self._finish(call))

    @operation
    async def start_profiler(
        self,
        folder: str,
        devices: Sequence[int],
        *,
        core_metrics: int | None = None,
        data_kinds: int | None = None,
    ) -> Profiler[Mode]:
        """Run CANN's profiler, with its files in a new folder below the daemon's `--profile-dir`.

        It records every client's work, so only an admin may start it. `devices` are physical ids.
        `core_metrics` is CANN's `aclprofAicoreMetrics`, and `data_kinds` its `ACL_PROF_*` bits.
        """
        admin = _native.Admin(self._session.native)
        call = admin.start_profiler(devices, folder, core_metrics, data_kinds)
        return Profiler(self._session, await self._finish(call))
