"""A connection to the daemon, and the lease that it holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _native, _sets
from ._calls import Mode, Session, operation
from ._device import Device, DeviceInfo, device_info
from ._drafts._copying import Tensors, contents_of
from ._drafts._draft import Draft, checked_metadata
from ._memory._buffer import Buffer, Place
from ._memory._local import LocalMemory, wait_for_torch
from ._memory._publication import Publication
from ._names import Grant, Name
from ._operating._admin import HostAdmin
from ._operating._tracing import Tracing
from ._sets import AttachedSet, ResidentSet, SetInfo, Verification
from ._tensors import _npu, _torch
from ._work._commands import Commands, Comparison, Condition
from ._work._kernels import Launch

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor


@dataclasses.dataclass(frozen=True)
class Identity:
    """How the daemon sees a client."""

    lease: int
    user: str
    """A uid, `container-root`, `plain-tcp`, or `cert:` and a certificate's common name."""
    uid: int | None
    """None over TCP."""
    gids: list[int]
    bare_tgid: int | None
    """Its process id on the host."""
    may_launch: bool
    admin: bool
    daemon_bare_tgid: int | None


class Client(Commands[Mode], HostAdmin[Mode], Tracing[Mode]):
    """A connection and its lease. Any thread may use the client, but a forked child may not.

    Closing the client closes every object that it created, and ends the calls that are waiting.
    Tensors that view mapped memory stay valid. Times are in seconds. Sizes and offsets are in
    bytes.
    """

    identity: Identity
    _native: _native.Client

    def __init__(self, session: Session[Mode]) -> None:
        self._session, self._native = session, session.native
        self.identity = Identity(**session.native.identity())

    def __repr__(self) -> str:
        return f"<npud.Client: lease {self.identity.lease}>"

    @operation
    async def reconnect(self, *, wait: float = 30) -> Client[Mode]:
        """Return a new client with a new lease, for the same address and TLS settings.

        Use this after the daemon has restarted. If no daemon answers within `wait`, this raises
        `UnavailableError`. This client does not change. Its mappings and attached sets stay valid
        if a keeper holds their memory, so keep it open for as long as you use them.
        """
        native = await self._finish(self._native.reconnect(wait))
        return Client(Session(native, blocking=self._session.blocking))

    @operation
    async def devices(self) -> list[DeviceInfo]:
        """All the chips that the daemon serves."""
        return list(map(device_info, await self._finish(self._native.devices())))

    @operation
    async def device(self, index: int) -> Device[Mode]:
        """A chip by its visible device id: with `ASCEND_RT_VISIBLE_DEVICES=4,5`, 0 is chip 4."""
        return Device(self._session, await self._finish(self._native.physical_id(index)))

    def physical_device(self, physical_id: int) -> Device[Mode]:
        """A chip by its physical id, which means the same to every process."""
        return Device(self._session, physical_id)

    @operation
    async def buffer(self, handle: int) -> Buffer[Mode]:
        """Open a buffer that was granted to this client, by the handle from its owner."""
        return Buffer(self._session, await self._finish(self._native.buffer(handle)))

    @operation
    async def publish(
        self,
        memory: LocalMemory[Any] | TorchTensor,
        name: str | Name | None = None,
        grants: Sequence[Grant] = (),
        *,
        expose_pages: bool = False,
    ) -> Publication[Mode]:
        """Offer memory of this process, or a contiguous torch_npu tensor, to the grantees.

        With a name, they can look it up. The work that torch_npu has queued so far ends first.
        Do not resize a published tensor, because that frees its memory.

        The driver shares whole pages, so importers can read and write all of the last page. Memory
        that does not start on a page, like most tensors, needs `expose_pages`. Importers can then
        also reach the bytes before it in its first page, which may be 2 MiB of other tensors.
        """
        if _torch.is_on_npu(memory):
            tensor: TorchTensor = memory
            device = await self._finish(self._native.physical_id(tensor.device.index))
            address, size = _npu.extent_to_publish(tensor)
            memory = await self.physical_device(device)._borrow(address, size, tensor)
        elif not isinstance(memory, LocalMemory):
            kind = type(memory).__name__
            raise TypeError(f"expected a LocalMemory or a tensor on an NPU, not this {kind}")
        await wait_for_torch(self._session, memory._native)
        call = self._native.publish(memory._native, name, grants, expose_pages)
        return Publication(self._session, *await self._finish(call))

    @operation
    async def lookup(self, name: str | Name, *, wait: float | None = None) -> Buffer[Mode]:
        """Find a publication that this client was granted, waiting up to `wait` for it."""
        return Buffer(self._session, await self._finish(self._native.lookup(name, wait)))

    @operation
    async def put_set(
        self,
        name: str | Name,
        tensors: Tensors,
        *,
        device: int | Device[Any],
        metadata: Mapping[str, str] | None = None,
        grants: Sequence[Grant] = (),
        wait: float | None = None,
        fingerprint: str = "",
        replace: bool = False,
        keep_storage: bool = False,
    ) -> bool:
        """Copy NumPy arrays or PyTorch tensors into a new resident set, all or nothing.

        This is `begin_set`, `Draft.put` and `Draft.commit`, which describe the arguments. It
        returns False if `replace` found nothing to do. A generator is then never started.

        The set stays until it is evicted or its keeper exits. With no keeper, it ends with the
        daemon.
        """
        contents, metadata = contents_of(tensors, keep_storage), checked_metadata(metadata)
        _native.check_grants(grants)
        if (draft := await self._begin_set(name, device, wait, fingerprint, replace)) is None:
            return False
        await draft._put(contents)
        await draft._commit(metadata, grants)
        return True

    @operation
    async def begin_set(
        self,
        name: str | Name,
        *,
        device: int | Device[Any],
        wait: float | None = None,
        fingerprint: str = "",
        replace: bool = False,
    ) -> Draft[Mode] | None:
        """Reserve a name, and return an empty draft. A number in `device` is a visible device id.

        If another process is creating a set of this name, this waits up to `wait` to take over
        if that process dies. `AlreadyExistsError` means that the other process kept the name.

        `fingerprint` is any text that says what the set is made from. With `replace`, the commit
        takes the name from an existing set. If that set has this fingerprint already and is not
        marked, there is nothing to do, and this returns None.
        """
        return await self._begin_set(name, device, wait, fingerprint, replace)

    async def _begin_set(
        self,
        name: str | Name,
        device: int | Device[Any],
        wait: float | None,
        fingerprint: str,
        replace: bool,
    ) -> Draft[Mode] | None:
        chip = await self._chip(device)
        draft = await self._finish(self._native.begin_set(name, wait, fingerprint, replace))
        return None if draft is None else Draft(self._session, draft, chip)

    async def _chip(self, device: int | Device[Any]) -> int:
        if isinstance(device, Device):
            return device.id
        return await self._finish(self._native.physical_id(device))

    @operation
    async def attach_set(
        self,
        name: str | Name,
        *,
        wait: float | None = None,
        fingerprint: str | None = None,
        accept_changed: bool = False,
    ) -> AttachedSet[Mode]:
        """Map a resident set's tensors with no copy. This restores a parked set.

        It waits up to `wait` for the set to appear, or for a draft that may bring `fingerprint`.
        Another fingerprint gives the reason `FINGERPRINT_MISMATCH`. A set that `verify_set` has
        marked gives `SET_CHANGED`, unless you pass `accept_changed`.
        """
        call = self._native.attach_set(name, wait, fingerprint, accept_changed)
        found, attached = await self._finish(call)
        return await ResidentSet(self._session, found)._view(*attached)

    @operation
    async def lookup_set(
        self,
        name: str | Name,
        *,
        wait: float | None = None,
        fingerprint: str | None = None,
        leave_parked: bool = False,
    ) -> ResidentSet[Mode]:
        """Like `attach_set`, but map nothing. With `leave_parked`, a parked set is not restored."""
        call = self._native.find_set(name, wait, fingerprint, leave_parked)
        return ResidentSet(self._session, await self._finish(call))

    @operation
    async def verify_set(self, name: str | Name, *, accept: bool = False) -> Verification:
        """Hash each tensor again. A change marks the set, and a clean result removes the mark.

        With `accept`, the owner takes the present bytes as the set's contents.
        """
        fields = await self._finish(self._native.verify_set(name, accept))
        return Verification(**{**fields, "info": _sets.set_info(fields["info"])})

    @operation
    async def park_set(self, name: str | Name) -> SetInfo:
        """Move a set that no process has attached into host memory, and free its device memory."""
        return _sets.set_info(await self._finish(self._native.park_set(name)))

    @operation
    async def restore_set(
        self, name: str | Name, device: int | Device[Any] | Sequence[int | Device[Any]] = ()
    ) -> SetInfo:
        """Move a parked set back to its chips, to one chip, or to one for each of its `devices`.

        A number in `device` is a visible device id. After an error, the set is still parked.
        """
        devices = device if isinstance(device, Sequence) else [device]
        chips = [await self._chip(it) for it in devices]
        return _sets.set_info(await self._finish(self._native.restore_set(name, chips)))

    @operation
    async def sets(self, namespace: str | None = None) -> list[SetInfo]:
        """The sets that this client may access, in one namespace or in all."""
        return list(map(_sets.set_info, await self._finish(self._native.sets(namespace))))

    @operation
    async def evict_set(
        self, name: str | Name, *, timeout: float | None = None, force: bool = False
    ) -> None:
        """Remove a set once no process, including this one, has a view of it.

        After a timeout the set stays. `force` unmaps the memory while importers still use it.
        """
        await self._finish(self._native.evict_set(name, force, timeout))

    @operation
    async def time(self, launch: Launch) -> list[float]:
        """Run a kernel, and return the device's time in seconds for each repeat."""
        return await self._finish(self._native.time(launch._encode()))

    @operation
    async def wait(
        self, word: Place, comparison: Comparison, value: int, timeout: float | None = None
    ) -> int:
        """Wait until a signal word satisfies the comparison, and return its value."""
        return await self._finish(self._native.wait((word, comparison, value), timeout))

    @operation
    async def wait_any(
        self, conditions: Sequence[Condition], timeout: float | None = None
    ) -> dict[int, int]:
        """Wait until a condition is true. Map each true condition's index to its word's value."""
        return await self._finish(self._native.wait_many(conditions, False, timeout))

    @operation
    async def wait_all(
        self, conditions: Sequence[Condition], timeout: float | None = None
    ) -> dict[int, int]:
        """Like `wait_any`, but wait until each condition has been true at some moment."""
        return await self._finish(self._native.wait_many(conditions, True, timeout))

    @operation
    async def test(self, conditions: Sequence[Condition]) -> dict[int, int]:
        """Map the index of each condition that is true now to its word's value."""
        return await self._finish(self._native.test(conditions))

    @operation
    async def fetch(self, word: Place) -> int:
        """Read a signal word."""
        return await self._finish(self._native.fetch(word))
