"""Copies a caller's tensors into a draft. Tensors that share memory share a place."""

from __future__ import annotations

import dataclasses
import weakref
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from .. import _native
from .._packing import RawTensor, Source, TensorInfo, describe
from .._tensors._arrays import HostData, as_bytes
from .._tensors._pieces import Pieces
from ..errors import InvalidArgumentError
from ._space import Finish, Place, Space, room_for

# Adjacent tensors are joined into writes of up to this size, because each write is a round trip.
GATHER_BYTES = 1 << 20
# A generator's tensors wait in host memory until they have this size, and then get one buffer.
BATCH_BYTES = 128 << 20
BATCH_TENSORS = 16 << 10

_Pair: TypeAlias = tuple[str, HostData | RawTensor]
Tensors: TypeAlias = Mapping[str, HostData | RawTensor] | Iterable[_Pair] | AsyncIterable[_Pair]
Contents: TypeAlias = "list[Source] | _Stream"


@dataclasses.dataclass
class _Stream:
    pairs: Iterable[_Pair] | AsyncIterable[_Pair]
    keep_storage: bool


@dataclasses.dataclass
class _Block:
    """Bytes that one or more entries describe."""

    nbytes: int
    pieces: Pieces | None
    """None once the bytes are written."""
    place: Place | None = None


def contents_of(tensors: Tensors, keep_storage: bool) -> Contents:
    """Check a mapping's tensors now, so that a mistake is found before anything is allocated."""
    if isinstance(tensors, Mapping):
        if not tensors:
            raise no_tensors()
        return [describe(name, value, keep_storage) for name, value in tensors.items()]
    pairs: Any = tensors
    is_data = hasattr(pairs, "__array__") or isinstance(pairs, str | bytes)
    if is_data or not isinstance(pairs, Iterable | AsyncIterable):
        kind = type(pairs).__name__
        raise TypeError(f"expected a mapping of names to tensors, or pairs of them, not {kind}")
    return _Stream(pairs, keep_storage)


def no_tensors() -> InvalidArgumentError:
    return InvalidArgumentError("a set needs at least one tensor", "MISSING_FIELD")


class Copier:
    """One call of `Draft.put`."""

    def __init__(self, finish: Finish, draft: _native.Draft, space: Space, blocking: bool) -> None:
        self._finish, self._draft, self._space, self._blocking = finish, draft, space, blocking
        self._entries: list[tuple[TensorInfo, _Block]] = []
        self._blocks: list[_Block] = []
        self.tensor_count = 0

    async def copy(self, contents: Contents) -> None:
        if isinstance(contents, _Stream):
            await self._collect_stream(contents)
        else:
            blocks: dict[Hashable, _Block] = {}
            for source in contents:
                if source.identity not in blocks:
                    blocks[source.identity] = _Block(source.nbytes, _lazily(source))
                self._entries.append((source.info, blocks[source.identity]))
            self._blocks = list(blocks.values())
        await self._flush()

    async def _collect_stream(self, stream: _Stream) -> None:
        # A generator may free a tensor or overwrite it, so an address alone does not prove a tie.
        earlier: dict[Hashable, tuple[weakref.ref[Any], _Checksum, _Block]] = {}
        # Pages of this array take memory only once they are written.
        batch, used = np.empty(BATCH_BYTES, np.uint8), 0
        async for pair in self._each(stream.pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(
                    f"expected a pair of a name and a tensor, not {type(pair).__name__}"
                )
            source = describe(pair[0], pair[1], stream.keep_storage)
            known = earlier.get(source.identity)
            if known and known[0]() is not None and known[1].value == _Checksum.of(source.read()):
                self._entries.append((source.info, known[2]))
            else:
                checksum = _Checksum()
                block = _Block(source.nbytes, checksum.over(source.read()))
                earlier[source.identity] = source.owner, checksum, block
                self._entries.append((source.info, block))
                self._blocks.append(block)
                if used + source.nbytes > BATCH_BYTES or len(self._blocks) == BATCH_TENSORS:
                    await self._flush()
                    used = 0
                else:
                    _stage(block, batch[used : used + source.nbytes])
                    used += room_for(source.nbytes)
            # The generator must be able to free this tensor before it makes the next one.
            del pair, source

    async def _each(self, pairs: Iterable[_Pair] | AsyncIterable[_Pair]) -> AsyncIterator[_Pair]:
        """Neither loop keeps a pair in a variable while the generator runs."""
        if isinstance(pairs, AsyncIterable) and not self._blocking:
            async for pair in pairs:
                yield pair
                del pair
        elif isinstance(pairs, Iterable):
            for pair in pairs:
                yield pair
                del pair
        else:
            raise TypeError("an asynchronous generator needs a client from npud.connect_async()")

    async def _flush(self) -> None:
        blocks, entries, self._blocks, self._entries = self._blocks, self._entries, [], []
        sizes = [block.nbytes for block in blocks]
        places = await self._space.pack(self._finish, sizes) if blocks else []
        for block, place in zip(blocks, places, strict=True):
            block.place = place
        await self._finish(self._draft.add_tensors([_placed(*entry) for entry in entries]))
        self.tensor_count += len(entries)

        start, following, gathered = Place(0, 0), Place(0, 0), bytearray()
        for block, place in zip(blocks, places, strict=True):
            pieces, block.pieces = block.pieces or iter(()), None
            end = place.offset + block.nbytes - start.offset
            if place != following or end > GATHER_BYTES or not gathered:
                await self._write(start, [as_bytes(gathered)] if gathered else [])
                start, gathered = place, bytearray()
            following = place._replace(offset=place.offset + room_for(block.nbytes))
            if block.nbytes > GATHER_BYTES:
                await self._write(place, pieces)
            else:
                gathered += bytes(place.offset - start.offset - len(gathered))
                gathered += b"".join(piece.data for piece in pieces)
        await self._write(start, [as_bytes(gathered)] if gathered else [])

    async def _write(self, place: Place, pieces: Iterable[Any]) -> None:
        offset = place.offset
        for piece in pieces:
            await self._finish(self._space.buffers[place.buffer_index].write(offset, piece))
            offset += piece.size


class _Checksum:
    value = 0

    def over(self, pieces: Pieces) -> Pieces:
        for piece in pieces:
            self.value = zlib.crc32(piece.data, self.value)
            yield piece

    @staticmethod
    def of(pieces: Pieces) -> int:
        checksum = _Checksum()
        for _ in checksum.over(pieces):
            pass
        return checksum.value


def _lazily(source: Source) -> Pieces:
    yield from source.read()


def _stage(block: _Block, target: Any) -> None:
    offset = 0
    for piece in block.pieces or ():
        target[offset : offset + piece.size] = piece
        offset += piece.size
    block.pieces = iter([target])


def _placed(info: TensorInfo, block: _Block) -> TensorInfo:
    assert block.place is not None
    return info._replace(
        buffer_index=block.place.buffer_index, offset=block.place.offset + info.offset
    )
