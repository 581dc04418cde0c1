"""A chip, and the objects that can be created on it."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from . import _native
from ._calls import Mode, Session, operation
from ._memory._buffer import Buffer
from ._memory._host import HostBuffer
from ._memory._local import LocalMemory
from ._names import Name
from ._operating._admin import ChipAdmin
from ._tensors import _queue, _torch
from ._tensors._arrays import HostData, as_bytes
from ._work._kernels import Module
from ._work._recording import Recorder, Recording
from ._work._stream import Event, Stream
from ._work._team import Membership, Team
from .errors import Error, InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class KeeperInfo:
    """The process that holds a chip's shareable memory, so that sets outlive the daemon."""

    bare_tgid: int | None
    """Its process id on the host. None while the chip has no keeper. One starts when needed."""
    version: str
    held_bytes: int
    """The part of the chip's `allocated_bytes` that the keeper holds."""
    error: Error | None
    """Why the daemon could not use the keeper when it last tried."""


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    """What the daemon knows of a chip."""

    id: int
    """The physical id, which means the same to every process."""
    soc_name: str
    simulated: bool
    allocated_bytes: int
    """The size of the daemon's buffers. A buffer above 1 MiB counts as whole 2 MiB pages."""
    open: bool
    state: str
    """`closed` or `open` for a healthy chip. Otherwise `failed`, `lost` or `stuck`."""
    drained: bool
    ai_cores: int | None
    vector_cores: int | None
    sdid: int | None
    """Its id within a super pod."""
    server_id: int | None
    super_pod_id: int | None
    peers: list[int]
    """The chips whose memory this chip can access directly."""
    keeper: KeeperInfo | None = None
    """None if the daemon runs without `--keeper-dir`."""


def device_info(fields: dict[str, Any]) -> DeviceInfo:
    return DeviceInfo(**{**fields, "keeper": fields["keeper"] and KeeperInfo(**fields["keeper"])})


class MemoryInfo(NamedTuple):
    """A chip's memory, over all processes."""

    free_bytes: int
    total_bytes: int


class Device(ChipAdmin[Mode]):
    """A chip."""

    id: int
    """Its physical id."""

    def __init__(self, session: Session[Mode], physical_id: int) -> None:
        self._session, self._client, self.id = session, session.native, physical_id

    def __repr__(self) -> str:
        return f"<npud.Device {self.id}>"

    @operation
    async def info(self) -> DeviceInfo:
        """Describe the chip, without opening it."""
        return device_info(await self._finish(self._client.device_info(self.id)))

    @operation
    async def memory(self, kind: str = "hbm") -> MemoryInfo:
        """The free and total memory of one of CANN's kinds: `hbm`, `ddr`, `hbm-huge`..."""
        return MemoryInfo(*await self._finish(self._client.memory(self.id, kind)))

    @operation
    async def allocate(self, size: int, *, shareable: bool = False) -> Buffer[Mode]:
        """Allocate `size` bytes of zeros. Only a shareable buffer can be attached."""
        call = self._client.allocate(self.id, size, shareable)
        return Buffer(self._session, await self._finish(call))

    @operation
    async def allocate_host(self, size: int) -> HostBuffer[Mode]:
        """Allocate `size` bytes of zeroed host memory that this chip can copy to and from."""
        native = await self._finish(_native.allocate_host(self._client, self.id, size))
        return HostBuffer(self._session, native, size)

    @operation
    async def upload(self, data: HostData, *, shareable: bool = False) -> Buffer[Mode]:
        """Allocate a buffer that holds a copy of an array."""
        content = as_bytes(data)
        buffer = await self._finish(self._client.allocate(self.id, content.size, shareable))
        try:
            await self._finish(buffer.write(0, content))
        except BaseException:
            buffer.close()
            raise
        return Buffer(self._session, buffer)

    @operation
    async def create_stream(
        self, *, priority: int = 0, fast_launch: bool = False, fast_sync: bool = False
    ) -> Stream[Mode]:
        """Make a stream. `priority`, from 0 (the highest) to 7, and the flags go to CANN."""
        call = self._client.create_stream(self.id, priority, fast_launch, fast_sync)
        return Stream(self._session, await self._finish(call))

    @operation
    async def create_event(self) -> Event[Mode]:
        """Make an event, for `Stream.record`."""
        return Event(self._session, await self._finish(self._client.create_event(self.id)))

    @operation
    async def load_module(
        self, kernel_object: bytes | str | os.PathLike[str], sidecar_json: str | None = None
    ) -> Module[Mode]:
        """Load a compiled kernel object, from bytes or from a `.o` file.

        For a file, the sidecar is by default the `.json` beside it, if there is one.
        """
        if isinstance(kernel_object, str | os.PathLike):
            path = Path(kernel_object)
            kernel_object = path.read_bytes()
            if sidecar_json is None:
                sidecar_json = _read_sidecar(path.with_suffix(".json"))
        call = self._client.load_module(self.id, as_bytes(kernel_object), sidecar_json)
        return Module(self._session, await self._finish(call))

    @operation
    async def record(self, steps: Recorder) -> Recording[Mode]:
        """Have the daemon check the steps, for `replay`. Their kernels must be on this chip."""
        call = self._client.record(self.id, steps._steps)
        return Recording(self._session, await self._finish(call))

    @operation
    async def join_team(
        self, name: str | Name, pe: int, pe_count: int, heap_bytes: int, *, timeout: float = 120
    ) -> Team[Mode]:
        """Join a team with a heap on this chip, and wait up to `timeout` seconds for the others."""
        call = self._client.join_team(self.id, name, pe, pe_count, heap_bytes, timeout)
        return Team(Membership(self._session, await self._finish(call), pe, pe_count))

    @operation
    async def allocate_local(self, size: int) -> LocalMemory[Mode]:
        """Allocate zeros with this process's own CANN, rounded up to whole pages, to publish."""
        call = self._client.allocate_local(self.id, size)
        return LocalMemory(self._session, await self._finish(call))

    @operation
    async def borrow_local(self, address: int, size: int, owner: object) -> LocalMemory[Mode]:
        """Wrap device memory that other code of this process allocated, such as a torch_npu tensor.

        The range must be on this chip, and stay allocated while `owner` lives. `owner` is kept
        alive until the result, its views and its publication are released. See `Client.publish` for
        a range that does not start on a page.

        If `owner` is a torch_npu tensor or storage, the range may span several mappings of an
        expandable segment. Do not resize it, because that frees its memory.
        """
        return await self._borrow(address, size, owner)

    async def _borrow(self, address: int, size: int, owner: object) -> LocalMemory[Mode]:
        storage = _torch.npu_storage_of(owner)
        # A tensor can be given other memory, as `Module.to` does, and would then free this memory.
        is_torch = storage is not None
        call = self._client.borrow_local(self.id, address, size, (owner, storage), is_torch)
        native = await self._finish(call)
        _queue.note_shared(native.device_index)
        return LocalMemory(self._session, native)

    @operation
    async def import_buffer(self, ipc_name: bytes, size: int) -> Buffer[Mode]:
        """Make the daemon open a name that another server of the super pod has whitelisted."""
        call = self._client.import_buffer(self.id, ipc_name, size)
        return Buffer(self._session, await self._finish(call))


def _read_sidecar(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        return None
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{path} is not UTF-8: {error}", "BAD_SIDECAR") from None
