"""A set that has its name already, and that no other process can see yet."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _dtypes, _native
from .._calls import Mode, Releases, Resource, Session, _run, operation, unless_interrupted
from .._dtypes import DType
from .._memory._buffer import Buffer
from .._memory._local import wait_for_torch
from .._names import Grant
from .._packing import TensorInfo, entry_of, naming
from .._tensors import _layouts, _torch
from .._tensors._tensor import Tensor
from .._work._commands import encode_transfer
from ..errors import ClosedError, Error, InvalidArgumentError, UnimplementedError
from . import _pool
from ._copying import Contents, Copier, Tensors, contents_of, no_tensors
from ._space import Space, room_for

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

T = TypeVar("T")


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    for key, value in (metadata := dict(metadata or {})).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata maps str to str, but has {key!r}: {value!r}")
    return metadata


class Draft(Resource[Mode]):
    """A set that is being built, from `Client.begin_set`.

    Closing the draft before its commit frees the name. Tensors that view the draft's memory stay
    valid in either case, and after the commit they view the set.
    """

    device: int
    """The physical id of the draft's chip."""

    def __init__(self, session: Session[Mode], native: _native.Draft, device: int) -> None:
        self._session, self._native, self.device = session, native, device
        self._space = Space(session.native, native, device)
        self._tensor_count = 0
        self._pool: Any = None

    def __repr__(self) -> str:
        return f"<npud.Draft: {self._tensor_count} tensors on device {self.device}>"

    def _release(self) -> Releases:
        self._pool = None
        mappings = [mapping.close() for mapping in self._space.mappings.values()]
        buffers = [buffer.close() for buffer in self._space.buffers.values()]
        return [self._native.close(), *mappings, *buffers]

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the draft has been committed or closed", "CLOSED")

    async def _abandon(self, cause: BaseException | None) -> None:
        for call in unless_interrupted(self._begin_close(), cause):
            # An interrupted commit may have succeeded, and then the set owns the buffers.
            with contextlib.suppress(Error):
                await self._finish(call)

    @operation
    async def put(self, tensors: Tensors, *, keep_storage: bool = False) -> None:
        """Copy tensors into the draft. If a copy or a generator fails, the draft is closed.

        `tensors` is a mapping of names to tensors, or pairs of them, as from a generator. Each
        pair is read before the next one is requested. An asyncio client also takes an
        asynchronous generator.

        Tied tensors stay tied. A torch_npu tensor keeps its format and its strides, and so does
        an attached `Tensor`. With `keep_storage`, the whole storage of each PyTorch tensor is
        copied once, so that all views of it keep their strides and still overlap.
        """
        await self._put(contents_of(tensors, keep_storage))

    async def _put(self, contents: Contents) -> None:
        self._check_open()
        copier = Copier(self._finish, self._native, self._space, self._session.blocking)
        try:
            await copier.copy(contents)
        except BaseException as error:
            await self._abandon(error)
            raise
        self._tensor_count += copier.tensor_count

    @operation
    async def reserve(self, sizes: Iterable[int]) -> None:
        """Allocate exactly the room that `empty` or `put` needs for tensors of these sizes.

        Sizes are in bytes. Without this, the draft grows in steps, and each step may leave some of
        its memory unused.
        """
        self._check_open()
        await self._space.reserve(self._finish, _lengths(sizes, "a size"))

    @operation
    async def empty(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str | DType,
        *,
        strides: Sequence[int] = (),
        npu_format: int | None = None,
    ) -> Tensor:
        """Allocate a tensor in the draft, and return a view for you to fill.

        The arguments mean the same as those of `RawTensor`.
        """
        self._check_open()
        with naming(name):
            info = _empty_entry(name, shape, dtype, strides, npu_format)
        place = await self._space.take(self._finish, room_for(info.nbytes))
        info = info._replace(buffer_index=place.buffer_index, offset=place.offset)
        view = await self._space.view(self._finish, info)
        await self._add([info])
        return view

    @contextlib.contextmanager
    def memory_pool(self) -> Iterator[Any]:
        """Make torch_npu allocate in the draft, and yield the `torch.npu.MemPool`.

        This applies to the calling thread and the draft's chip. Afterwards, pass the tensors to
        `add`. All that the pool has taken stays in the set, so make temporary tensors outside it.
        The allocations block, even with an asyncio client.
        """
        self._check_open()

        def take(size: int) -> Tensor:
            place = _run(self._space.take(_blocking, size))
            segment = TensorInfo("", "U8", (size,), (1,), None, *place, size)
            return _run(self._space.view(_blocking, segment))

        # A mapping shows which of this process's devices the chip is.
        probe = take(0)
        if probe.on_host:
            raise UnimplementedError("a memory pool needs torch_npu and its CANN", "UNSUPPORTED")
        self._pool = self._pool or _pool.create()
        with _pool.using(self._pool, probe._span.device()[1], take):
            yield self._pool

    @operation
    async def add(self, tensors: Mapping[str, TorchTensor | Tensor]) -> None:
        """Name tensors that are already in the draft's memory. Nothing is copied.

        These are tensors from `memory_pool`, and any views of those or of a tensor from `empty`.
        They keep their strides and formats, and views of one storage still overlap.
        """
        self._check_open()
        entries = []
        for name, tensor in tensors.items():
            with naming(name):
                if not isinstance(tensor, Tensor) and not _torch.is_tensor(tensor):
                    raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
                info, address = entry_of(name, tensor)
                if info.nbytes:
                    place = self._space.locate(address, info.nbytes)
                else:
                    place = await self._space.take(self._finish, 0)
            entries.append(info._replace(buffer_index=place.buffer_index, offset=place.offset))
        await self._add(entries)

    @operation
    async def _allocate(self, entries: list[TensorInfo]) -> list[Tensor]:
        """Like `empty`, for entries whose sizes are known, and with no spare room."""
        places = await self._space.pack(self._finish, [info.nbytes for info in entries])
        pairs = zip(entries, places, strict=True)
        entries = [it._replace(buffer_index=index, offset=offset) for it, (index, offset) in pairs]
        await self._add(entries)
        return [await self._space.view(self._finish, info) for info in entries]

    @operation
    async def _copy_set(self, buffers: Sequence[Buffer[Any]], entries: list[TensorInfo]) -> None:
        """Make an empty draft a copy of another set. The daemon copies between the chips."""
        for source in buffers:
            index = await self._space.add_buffer(self._finish, source.size)
            transfer = encode_transfer(Buffer(self._session, self._space.buffers[index]), source)
            await self._finish(self._session.native.copy([transfer], None))
        await self._add(entries)

    @operation
    async def _attach_all(self) -> list[_native.Memory]:
        """Return new mappings, which stay open after the commit and report a loss."""
        return [await self._finish(buffer.attach()) for buffer in self._space.buffers.values()]

    async def _add(self, entries: list[TensorInfo]) -> None:
        await self._finish(self._native.add_tensors(entries))
        self._tensor_count += len(entries)

    @operation
    async def commit(
        self, *, metadata: Mapping[str, str] | None = None, grants: Sequence[Grant] = ()
    ) -> None:
        """Make the whole set visible at once, and close the draft.

        The daemon hashes the tensors now, after the work that torch_npu has queued.
        """
        _native.check_grants(grants)
        await self._commit(checked_metadata(metadata), grants)

    async def _commit(self, metadata: dict[str, str], grants: Sequence[Grant]) -> None:
        self._check_open()
        try:
            if not self._tensor_count:
                raise no_tensors()
            for mapping in list(self._space.mappings.values())[:1]:
                await wait_for_torch(self._session, mapping)
            await self._finish(self._native.commit(metadata, grants))
        except BaseException as error:
            await self._abandon(error)
            raise
        await self._abandon(None)


async def _blocking(call: _native.Call[T]) -> T:
    return call.wait()


def _lengths(numbers: Iterable[int], what: str) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, numbers))
    if negative := [length for length in lengths if length < 0]:
        raise InvalidArgumentError(f"{what} is negative: {negative[0]}", "INVALID_FIELD")
    return lengths


def _empty_entry(
    name: str, shape: Sequence[int], dtype: Any, strides: Sequence[int], npu_format: int | None
) -> TensorInfo:
    shape = _lengths(shape, "a length")
    strides = _lengths(strides, "a stride") or _layouts.row_major_strides(shape)
    if len(strides) != len(shape):
        raise InvalidArgumentError(f"the shape {shape} has the strides {strides}", "INVALID_FIELD")
    if _dtypes.is_torch_f4(dtype) and strides[-1:] in [(), (1,)]:
        dtype, (shape, strides) = _dtypes.F4, _layouts.from_pairs(shape, strides)
    elif not isinstance(dtype, str):
        dtype = _dtypes.name_of(dtype)
    if dtype in _dtypes.NUMPY:
        nbytes = _layouts.storage_bytes(npu_format, shape, strides, _dtypes.NUMPY[dtype].itemsize)
    elif dtype == _dtypes.F4 and (pairs := _layouts.in_pairs(shape, strides)):
        nbytes = _layouts.storage_bytes(npu_format, *pairs, 1)
    else:
        message = f"the dtype {dtype} is unknown, or its rows of {shape} are not whole bytes"
        raise InvalidArgumentError(message, "INVALID_FIELD")
    return TensorInfo(name, dtype, shape, strides, npu_format, 0, 0, nbytes)
