"""Listings, diagnosis, drain and reset, and compute groups."""

from __future__ import annotations

import dataclasses
from datetime import datetime, timezone
from typing import Any, NamedTuple

from .. import _native
from .._calls import Connected, Mode, operation


class Quota(NamedTuple):
    """How much of a resource the user holds, over all their leases and sets."""

    used: int
    limit: int | None


@dataclasses.dataclass(frozen=True)
class Usage:
    """What one holder has on one chip."""

    device: int
    held_bytes: int
    attached_bytes: int
    """The buffers that its process has attached, whoever owns them."""
    published_bytes: int
    streams: int


@dataclasses.dataclass(frozen=True)
class LocalProcess:
    """A process on the daemon's host."""

    pid: int
    command: str
    container: str
    """Empty on the host."""
    cgroup: str


@dataclasses.dataclass(frozen=True)
class Holder:
    """A row of `npud ps`."""

    kind: str
    """`lease`, `set`, `importer` or `work`."""
    lease: int
    user: str
    name: str
    """A set's `namespace/name`."""
    process: LocalProcess | None
    start_time: datetime | None
    usage: list[Usage]
    handles: int
    queued_commands: int
    completed_commands: int
    address: str
    """Where a remote lease was made from."""
    keeper_bare_tgids: list[int]


@dataclasses.dataclass(frozen=True)
class Finding:
    """A line of `npud doctor`."""

    check: str
    verdict: str
    """`ok`, `warning` or `failure`."""
    detail: str
    remedy: str


@dataclasses.dataclass(frozen=True)
class ComputeGroup:
    """A part of a 310P."""

    id: int
    ai_cores: int
    vector_cores: int
    ai_cpus: int
    sdma_engines: int
    active_streams: int
    selected: bool


def _holder(fields: dict[str, Any]) -> Holder:
    process, start = fields["process"], fields["start_time"]
    fields["process"] = process and LocalProcess(**process)
    fields["start_time"] = None if start is None else datetime.fromtimestamp(start, timezone.utc)
    fields["usage"] = [Usage(**it) for it in fields["usage"]]
    return Holder(**fields)


class HostAdmin(Connected[Mode]):
    """The methods of a client that concern the whole daemon."""

    @operation
    async def quotas(self) -> dict[str, Quota]:
        """This user's quotas, by their names in the configuration. Memory is in bytes."""
        quotas = await self._finish(_native.Admin(self._session.native).quotas())
        return {name: Quota(used, limit) for name, used, limit in quotas}

    @operation
    async def holders(self) -> list[Holder]:
        """The holders of device memory, the largest first. Only an admin sees other users."""
        return list(map(_holder, await self._finish(_native.Admin(self._session.native).holders())))

    @operation
    async def end_lease(self, lease: int) -> None:
        """Abort a lease's work and free its memory. Only an admin may end another user's lease."""
        await self._finish(_native.Admin(self._session.native).end_lease(lease))

    @operation
    async def diagnose(self) -> list[Finding]:
        """Make the daemon check its libraries, device files, namespaces and limits. Admins only."""
        findings = await self._finish(_native.Admin(self._session.native).diagnose())
        return [Finding(**it) for it in findings]

    @operation
    async def metrics(self) -> str:
        """The daemon's metrics, in Prometheus's text format. Admins only."""
        return await self._finish(_native.Admin(self._session.native).metrics())


class ChipAdmin(Connected[Mode]):
    """The methods of a device that concern all of the chip's users."""

    id: int

    @operation
    async def drain(self, *, wait: float | None = None) -> None:
        """Make the chip refuse new objects, and close once it is empty. Admins only.

        With `wait`, this fails unless the chip closes in time. It stays drained in both cases.
        """
        await self._finish(_native.Admin(self._session.native).drain(self.id, wait))

    @operation
    async def undrain(self) -> None:
        """Put a drained chip back in service. Admins only."""
        await self._finish(_native.Admin(self._session.native).undrain(self.id))

    @operation
    async def reset(self, *, force: bool = False) -> None:
        """Close the daemon's contexts on the chip, and open it again. Admins only.

        This is refused while the chip has any objects, unless `force` is set to destroy them.
        """
        await self._finish(_native.Admin(self._session.native).reset(self.id, force))

    @operation
    async def compute_groups(self) -> list[ComputeGroup]:
        """Only a 310P has compute groups. Other chips raise `UnimplementedError`."""
        groups = await self._finish(_native.Admin(self._session.native).compute_groups(self.id))
        return [ComputeGroup(**it) for it in groups]

    @operation
    async def select_compute_group(self, group: int) -> None:
        """Run all of the daemon's later work on the chip in this group. Admins only."""
        await self._finish(_native.Admin(self._session.native).select_compute_group(self.id, group))
