"""Sends a trainer's weights to inference processes on the same host, one bucket at a time.

The two classes take the arguments, and have the methods, of verl's classes of the same names. They
need no ZeroMQ and no `reduce_tensor`, and the processes may be in different containers.

The sender and its receivers form a team, so each learns at once if another fails or dies. The team
carries only signals and the handle of each bucket. The bucket is a buffer of the sender, which a
receiver on the same chip maps with no copy. A receiver on another chip gets a copy on its own chip.
"""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from . import _dtypes
from ._calls import Asyncio
from ._client import Client
from ._connect import connect, connect_async
from ._device import Device
from ._memory._buffer import Buffer
from ._names import Access, Grant, Name
from ._tensors import _torch
from ._tensors._arrays import as_array
from ._work._commands import Signal
from ._work._team import Symmetric, Team
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

__all__ = ["BucketedWeightReceiver", "BucketedWeightSender"]

Weights: TypeAlias = Iterable[tuple[str, Any]] | AsyncIterable[tuple[str, Any]]

_NAMESPACE, _SENDER, _HEAP_BYTES = "weight-sync", 0, 16 << 10
# As in a set, each tensor is aligned and has CANN's 32 bytes of slack.
_ALIGNMENT, _SLACK = 512, 64


class _Heap(NamedTuple):
    """The same offsets on every PE."""

    notice: Symmetric
    """The handles of a bucket and of its index, and whether it is the last."""
    ready: Symmetric
    """At a receiver: the number of buckets that were sent."""
    done: Symmetric
    """At the sender: the number of acknowledgements from all the receivers."""
    leases: Symmetric
    """At the sender: each PE's lease, for the grants."""

    @staticmethod
    def of(numbers: Symmetric) -> _Heap:
        words = numbers[3].view(np.int32)
        return _Heap(numbers[:3], words[0], words[1], numbers[4:])


def _current_device() -> int:
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    return int(npu.current_device()) if npu and npu.is_initialized() else 0


def _synchronize(view: TorchTensor | None) -> None:
    if view is not None and view.device.type == "npu":
        sys.modules["torch_npu"].npu.synchronize(view.device)


def _tensor_in(bucket: TorchTensor, dtype: str, shape: list[int], offset: int, size: int) -> Any:
    import torch

    return bucket[offset : offset + size].view(getattr(torch, dtype)).view(shape)


async def _each(weights: Weights) -> AsyncIterator[tuple[str, Any]]:
    if isinstance(weights, AsyncIterable):
        async for pair in weights:
            yield pair
    else:
        for pair in weights:
            yield pair


class _Bucket:
    """A buffer of the sender, and the index of the tensors in it."""

    def __init__(self, buffer: Buffer[Asyncio]) -> None:
        self.buffer, self.used = buffer, 0
        self.index: list[tuple[str, str, list[int], int, int]] = []
        self.view: TorchTensor | None = None

    def fits(self, weight: Any) -> bool:
        return bool(self.used + weight.nbytes + _SLACK <= self.buffer.size)

    async def add(self, name: str, weight: Any) -> None:
        kind = (
            _torch.dtype_name(weight) if _torch.is_tensor(weight) else _dtypes.name_of(weight.dtype)
        )
        dtype = _dtypes.TORCH_F4 if kind == _dtypes.F4 else _dtypes.NUMPY[kind].name
        entry = dtype, list(weight.shape), self.used, weight.nbytes
        if _torch.is_on_npu(weight):
            if self.view is None:
                self.view = (await (await self.buffer.attach()).tensor()).torch()
            _tensor_in(self.view, *entry).copy_(weight.detach(), non_blocking=True)
        else:
            await self.buffer.write(weight, offset=self.used)
        self.index.append((name, *entry))
        self.used += -(-(weight.nbytes + _SLACK) // _ALIGNMENT) * _ALIGNMENT


class _Round:
    """The sender's side of one transfer of all the weights."""

    def __init__(self, device: Device[Asyncio], team: Team[Asyncio], heap: _Heap) -> None:
        self.device, self.team, self.heap, self.sent = device, team, heap, 0
        self.leases: list[int] = []

    async def granted(self, buffer: Buffer[Asyncio], access: Access) -> Buffer[Asyncio]:
        for lease in self.leases:
            await buffer.grant(Grant.lease(lease, access))
        return buffer

    async def new_bucket(self, size: int) -> _Bucket:
        return _Bucket(
            await self.granted(await self.device.allocate(size, shareable=True), "attach")
        )

    async def send_all(self, weights: Weights, bucket_bytes: int) -> None:
        await self.team.barrier()
        self.leases = (await self.team.get(_SENDER, self.heap.leases[1:])).tolist()
        bucket = await self.new_bucket(bucket_bytes)
        async for name, given in _each(weights):
            weight = given if _torch.is_tensor(given) else as_array(given)
            if bucket.index and not bucket.fits(weight):
                await self.send(bucket, is_last=False)
            if bucket.fits(weight):
                await bucket.add(name, weight)
                continue
            alone = await self.new_bucket(weight.nbytes + _SLACK)
            async with alone.buffer:
                await alone.add(name, weight)
                await self.send(alone, is_last=False)
            del alone
        await self.send(bucket, is_last=True)

    async def send(self, bucket: _Bucket, *, is_last: bool) -> None:
        """Return when every receiver has finished with the bucket."""
        _synchronize(bucket.view)
        team, receivers, self.sent = self.team, range(1, self.team.pe_count), self.sent + 1
        text = json.dumps(bucket.index).encode()
        async with await self.granted(await self.device.upload(text), "use") as index:
            notice = np.array([bucket.buffer.handle, index.handle, is_last], np.uint64)
            for pe in receivers:
                ready = Signal.set(team.at(pe, self.heap.ready), self.sent)
                await team.put_signal(pe, self.heap.notice, notice, ready)
            await team.wait_until(self.heap.done, "==", self.sent * len(receivers))
        bucket.index, bucket.used = [], 0


class BucketedWeightSender:
    """Packs weights into a bucket on its chip, and sends the bucket whenever it is full.

    `zmq_handle` is any text that both sides know; no socket is made. `use_shm` has no effect.
    `device` is a visible device id, by default torch_npu's current device. The sender waits up to
    `timeout` seconds for its `receivers` to start, and they must be of the same user.
    """

    def __init__(
        self,
        zmq_handle: str,
        bucket_size_mb: int = 512,
        use_shm: bool = False,
        *,
        device: int | None = None,
        receivers: int = 1,
        timeout: float = 600,
    ) -> None:
        if bucket_size_mb < 1 or receivers < 1:
            message = (
                f"bucket_size_mb ({bucket_size_mb}) and receivers ({receivers}) must be positive"
            )
            raise InvalidArgumentError(message, "INVALID_FIELD")
        self._name, self._bucket_bytes = Name(zmq_handle, _NAMESPACE), int(bucket_size_mb) << 20
        self._device, self._pe_count, self._timeout = device, 1 + receivers, timeout

    def send_weights(self, weights: Weights) -> None:
        """The blocking form of `async_send_weights`."""
        asyncio.run(self.async_send_weights(weights))

    async def async_send_weights(self, weights: Weights) -> None:
        """Send (name, tensor) pairs, and return when every receiver has taken them all.

        A tensor may be on an NPU or on the host. One that is larger than the bucket travels in a
        buffer of its own.
        """
        async with await connect_async() as client:
            device = await client.device(
                _current_device() if self._device is None else self._device
            )
            shape = _SENDER, self._pe_count, _HEAP_BYTES
            async with await device.join_team(self._name, *shape, timeout=self._timeout) as team:
                heap = _Heap.of(await team.allocate(4 + self._pe_count, np.uint64))
                await _Round(device, team, heap).send_all(weights, self._bucket_bytes)


class BucketedWeightReceiver:
    """Receives the buckets of one `BucketedWeightSender`.

    `device` is where the tensors should be: an NPU of torch_npu, or the CPU. With several
    `receivers`, each has its own `rank`, from 0. The other arguments are as for the sender.
    """

    def __init__(
        self,
        zmq_handle: str,
        device: object,
        use_shm: bool = False,
        *,
        rank: int = 0,
        receivers: int = 1,
        timeout: float = 600,
    ) -> None:
        import torch

        self._device = torch.device(device)
        if self._device.type not in ("npu", "cpu") or not 0 <= rank < receivers:
            message = (
                f"expected an NPU or the CPU, and a rank below {receivers}, not {device} and {rank}"
            )
            raise InvalidArgumentError(message, "INVALID_FIELD")
        self._name, self._timeout = Name(zmq_handle, _NAMESPACE), timeout
        self._pe, self._pe_count = 1 + rank, 1 + receivers

    def receive_weights(
        self, on_bucket_received: Callable[[list[tuple[str, TorchTensor]], bool], object]
    ) -> None:
        """Call the function with each bucket's (name, tensor) pairs, and whether it is the last.

        Tensors on an NPU are views of the bucket, so copy whatever you need after the call.
        """
        index = self._device.index if self._device.type == "npu" else None
        with connect() as client:
            device = client.device(_current_device() if index is None else index)
            shape = self._pe, self._pe_count, _HEAP_BYTES
            with device.join_team(self._name, *shape, timeout=self._timeout) as team:
                heap = _Heap.of(team.allocate(4 + self._pe_count, np.uint64))
                team.put(
                    _SENDER, heap.leases[self._pe], np.array([client.identity.lease], np.uint64)
                )
                team.barrier()
                reader = _Reader(client, device if self._device.type == "npu" else None)
                received = is_last = 0
                while not is_last:
                    received = team.wait_until(heap.ready, ">", received)
                    bucket, entries, is_last = map(int, team.get(self._pe, heap.notice))
                    on_bucket_received(reader.tensors(bucket, entries), bool(is_last))
                    _synchronize(reader.view)
                    team.signal_nbi(Signal.add(team.at(_SENDER, heap.done), 1))


class _Reader:
    """Turns the sender's buckets into tensors on `device`, or on the host if that is None."""

    def __init__(self, client: Client, device: Device | None) -> None:
        self.client, self.device = client, device
        self.view: TorchTensor | None = None
        # The handle of the sender's bucket, and the buffer behind `view`.
        self.mapped: tuple[int, Buffer] | None = None

    def tensors(self, bucket_handle: int, index_handle: int) -> list[tuple[str, TorchTensor]]:
        index = json.loads(self.client.buffer(index_handle).read().tobytes())
        size = max((offset + size for *_, offset, size in index), default=0)
        bucket = self.bytes_of(self.client.buffer(bucket_handle), size)
        return [(name, _tensor_in(bucket, *entry)) for name, *entry in index]

    def bytes_of(self, bucket: Buffer, size: int) -> TorchTensor:
        import torch

        if self.device is None:
            bucket.read_into(copy := torch.empty(size, dtype=torch.uint8, device="cpu"))
            return copy
        if self.mapped is None or self.mapped[0] != bucket.handle:
            self.mapped = self.view = None
            is_beside = bucket.device == self.device.id
            near = bucket if is_beside else self.device.allocate(bucket.size, shareable=True)
            self.mapped, self.view = (bucket.handle, near), near.attach().tensor().torch()
        if self.mapped[1].handle != bucket.handle:
            self.client.copy(self.mapped[1], bucket, size)
        return self.view
