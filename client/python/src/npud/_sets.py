"""Resident sets: named tensors that stay on the device after their creator exits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from . import _native
from ._calls import Mode, Releases, Resource, Session, operation
from ._memory._buffer import Buffer
from ._names import Grant, Name
from ._packing import TensorInfo, naming
from ._tensors._tensor import Tensor
from .errors import ClosedError, Error

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor


@dataclasses.dataclass(frozen=True)
class SetInfo:
    """What `npud ls` shows of a set."""

    name: Name
    devices: list[int]
    size_bytes: int
    tensor_count: int
    importers: int
    """How many processes have it attached."""
    evicting: bool
    commit_time: datetime
    fingerprint: str = ""
    """What the set was made from, as its creator stated it."""
    version: int = 1
    """One more after each replacement."""
    parked: bool = False
    """Whether it is in host memory. `devices` are then the chips that it was on."""
    changed_tensors: int = 0
    """How many changed tensors the last verification found. Above 0, the set is marked."""
    superseded_importers: int = 0
    """How many processes still have an earlier version attached."""


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `Client.verify_set` has found."""

    changed_count: int
    """How many tensors no longer have the bytes that they had at the commit."""
    changed_names: list[str]
    """The names of those tensors, as many as fit in 1 MiB."""
    info: SetInfo
    """The set after the verification."""


def set_info(fields: dict[str, Any]) -> SetInfo:
    committed = datetime.fromtimestamp(fields["commit_time"], timezone.utc)
    return SetInfo(**{**fields, "name": Name(**fields["name"]), "commit_time": committed})


def _tensor_info(entry: _native._Entry) -> TensorInfo:
    name, dtype, shape, strides = entry[:4]
    return TensorInfo(name, dtype, tuple(shape), tuple(strides), *entry[4:])


class ResidentSet(Resource[Mode]):
    """A committed set, as it was when it was looked up. Closing this leaves the set in place."""

    info: SetInfo
    metadata: dict[str, str]
    buffers: list[Buffer[Mode]]
    """`TensorInfo.buffer_index` is an index into this list."""

    def __init__(self, session: Session[Mode], native: _native.ResidentSet) -> None:
        self._session, self._native = session, native
        self.info, self.metadata = set_info(native.summary()), native.metadata()
        self.buffers = [Buffer(session, buffer) for buffer in native.buffers()]

    def _release(self) -> Releases:
        return [self._native.close()]

    @operation
    async def manifest(self) -> list[TensorInfo]:
        """All of its tensors, in the order they were added."""
        return list(map(_tensor_info, await self._finish(self._native.manifest())))

    @operation
    async def attach(self, *, accept_changed: bool = False) -> AttachedSet[Mode]:
        """Map the set into this process with no copy. A marked set needs `accept_changed`."""
        return await self._view(*await self._finish(self._native.attach(accept_changed)))

    async def _view(
        self, entries: list[_native._Entry], mappings: list[_native.Memory]
    ) -> AttachedSet[Mode]:
        spans = [await self._finish(mapping.span()) for mapping in mappings]
        tensors = {}
        for name, dtype, shape, strides, npu_format, index, offset, size in entries:
            mapping, span = mappings[index], spans[index].slice(offset, size)
            layout = dtype, tuple(shape), tuple(strides), npu_format
            tensors[name] = Tensor(*layout, mapping.device, mapping.address + offset, span)
        return AttachedSet(self, tensors, mappings)

    @operation
    async def grant(self, grant: Grant) -> None:
        """Give a grantee access. This replaces any earlier grant to that grantee."""
        await self._finish(self._native.grant(grant))

    @operation
    async def revoke(self, grant: Grant) -> None:
        """Revoke a grant. If it ever whitelisted a process, all importers lose their mappings."""
        await self._finish(self._native.revoke(grant))


class AttachedSet(Resource[Mode], Mapping[str, Tensor]):
    """A resident set in this process's address space, as a dict of its tensors.

    Closing releases the tensors. Their memory stays mapped until its last view is released.
    """

    info: SetInfo
    metadata: dict[str, str]
    outlives_daemon: bool
    """Whether keepers hold the memory, so that the tensors stay valid when the daemon restarts."""

    def __init__(
        self, found: ResidentSet[Mode], tensors: dict[str, Tensor], mappings: list[_native.Memory]
    ) -> None:
        self._session, self.info, self.metadata = found._session, found.info, found.metadata
        self._tensors, self._mappings = tensors, mappings
        self.outlives_daemon = all(it.keeper_bare_tgid is not None for it in mappings)

    def __repr__(self) -> str:
        return f"<npud.AttachedSet {self.info.name.name!r}: {self.info.tensor_count} tensors>"

    def _release(self) -> Releases:
        self._tensors = {}
        return [mapping.close() for mapping in self._mappings]

    @property
    def _open_tensors(self) -> dict[str, Tensor]:
        if self._closed:
            raise ClosedError("the attached set has been closed", "CLOSED")
        return self._tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._open_tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._open_tensors)

    def __len__(self) -> int:
        return len(self._open_tensors)

    def torch(self) -> dict[str, TorchTensor]:
        """`Tensor.torch` of each tensor, as needed for `load_state_dict(..., assign=True)`."""
        views = {}
        for name, tensor in self.items():
            with naming(name):
                views[name] = tensor.torch()
        return views

    @operation
    async def lost(self, timeout: float | None = None) -> Error | None:
        """Wait until the set's memory is no longer valid, and return the cause.

        The set was evicted or revoked, its chip was lost or reset, or its keeper ended. With no
        keeper, the daemon's exit is a cause too. After `timeout` seconds this returns None.
        Closing the set ends the wait with `ClosedError`.
        """
        return await self._finish(_native.Memory.lost(self._mappings, timeout))

    @operation
    async def superseded(self, timeout: float | None = None) -> bool:
        """Wait until a newer version has taken the set's name. The tensors stay valid.

        After `timeout` seconds this returns False. If the memory is lost first, this raises the
        cause.
        """
        return await self._finish(self._mappings[0].superseded(timeout))
