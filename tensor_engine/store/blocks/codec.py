"""Checks and decodes chunks, which are bit-packed frames or compressed with blosc. See docs/format.md.

A chunk is one array of one block, such as its keys or its values.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numcodecs import blosc

from tensor_engine.kernels import BLOSC, FRAME, LazyModule, address_of, slots
from tensor_engine.model import Array, Field, accumulate
from tensor_engine.storage import checksum

BLOSC_LEVEL = 5
_ZARR_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905

_checksums = LazyModule("tensor_engine.kernels.checksums")
_unpacking = LazyModule("tensor_engine.kernels.unpacking")


def is_zarr_type(dtype: np.dtype[Any]) -> bool:
    """Return whether zarr 3 has a core data type for `dtype`.

    Other types occur only in scratch space, and are never packed.
    """
    return dtype in _ZARR_TYPES


class RowFormat(NamedTuple):
    """The way in which an array is turned into sequences of plain numbers for bit-packing.

    Each row is viewed as ``columns * repeats`` numbers of the type `own`, which are cast to `wide`, a type of at least
    four bytes. Either each of the row's numbers goes to a sequence of its own (`columns`), or all go to one
    (`repeats`).
    """

    own: np.dtype[Any]
    wide: np.dtype[Any]
    columns: int
    repeats: int
    #: This says that the array's memory is that one sequence already.
    is_direct: bool


@lru_cache(64)
def row_format(dtype: np.dtype[Any], row: tuple[int, ...], is_keys: bool) -> RowFormat:
    own = np.dtype({"?": "u1", "e": "u2", "F": "f4", "D": "f8"}.get(dtype.char, dtype))
    count = math.prod(row) * dtype.itemsize // own.itemsize
    columns = count if is_keys or count <= slots.MAX_LINES else 1
    wide = own if own.itemsize >= 4 else np.dtype(np.int32)
    return RowFormat(own, wide, columns, count // columns, columns == 1 and own is wide)


class DamagedChunk(Exception):
    """Raised for a chunk that is cut short or has a wrong checksum. `number` counts among the chunks that were read."""

    def __init__(self, number: int, is_cut_short: bool) -> None:
        self.number, self.is_cut_short = number, is_cut_short


class Chunks(NamedTuple):
    """The compressed bytes of consecutive blocks of one column of entries, such as the keys or the values.

    Each block's bytes are one *chunk*. They all lie in `data`, and `places` says where.
    """

    #: These are the bytes of a file from the offset `origin` on, as uint8.
    data: Array
    origin: int
    #: Each row holds a chunk's start in the file, its size and its checksum. The array is contiguous int64.
    places: Array
    #: Every block but the last has `block_length` entries, and all of them together have `length`.
    block_length: int
    length: int

    @property
    def base(self) -> int:
        """Return the address at which the file would begin in memory. Compiled code adds the chunks' starts to it."""
        return address_of(self.data) - self.origin

    def some(self, start: int, count: int) -> "Chunks":
        """Return up to `count` of the chunks, from the one with the number `start` on."""
        length = min(count * self.block_length, self.length - start * self.block_length)
        return Chunks(self.data, self.origin, self.places[start : start + count], self.block_length, length)

    def each(self) -> Iterator[tuple[Array, int, int]]:
        """Yield each chunk's bytes, and the size and the checksum that they should have."""
        for start, size, expected in self.places.tolist():
            yield self.data[start - self.origin :][:size], size, expected

    def check(self) -> bool:
        """Raise `DamagedChunk` unless all chunks are intact, and return whether they are all bit-packed."""
        if (count := len(self.places)) > 1:  # For one chunk, calling the loop takes longer than the check below.
            _checksums.confirm(self.base, self.origin + len(self.data), self.places, count, frames := np.empty(1, "i8"))
            if frames.item() >= 0:
                return bool(frames.item() == count)
        are_frames = True
        for number, (chunk, size, expected) in enumerate(self.each()):
            if len(chunk) < size or checksum(chunk.tobytes()) != expected:
                raise DamagedChunk(number, len(chunk) < size)
            are_frames &= chunk.item(0) != BLOSC
        return are_frames


@lru_cache(2)
def frame_unpacker(size: int) -> int:
    """Return the address of the compiled function that decodes one bit-packed group of numbers of `size` bytes."""
    kinds = np.int64, np.uint64, np.int64, f"u{size}", np.uint64
    return int(_unpacking.unpack_frame.address(*(np.empty(0, kind) for kind in kinds)))


def _unpack(chunks: Chunks, form: RowFormat, array: Array) -> bool:
    """Decode those of the compressed blocks `chunks` that are bit-packed into their rows of `array`.

    Return whether any were skipped because they are compressed with blosc. `form` says how rows were split into
    numbers.
    """
    shape, room = (form.columns, len(array) * form.repeats), np.empty(3 * FRAME + 4, np.int64)
    columns, size = array if form.is_direct else np.empty(shape, form.wide), form.wide.itemsize
    sizes = *shape, chunks.block_length * form.repeats, size
    _unpacking.unpack_chunks(frame_unpacker(size), chunks.base, chunks.places, *sizes, address_of(columns), room)
    if room.item(0) < 0:
        raise ValueError("A frame is not whole.")
    for number in range(0 if form.is_direct else form.columns):
        array.view(form.own).reshape(-1, form.columns)[:, number] = columns[number]
    return bool(room.item(0))


def decode(chunks: Chunks, field: Field, is_keys: bool) -> Array:
    """Decompress the chunks of consecutive blocks, and return them as one array of the type of `field`.

    Raise ValueError for a chunk that is neither validly bit-packed nor blosc.
    """
    array = field.empty(chunks.length)
    if is_zarr_type(field.dtype) and not _unpack(chunks, row_format(field.dtype, field.shape, is_keys), array):
        return array
    for low, (chunk, _, _) in zip(itertools.count(0, chunks.block_length), chunks.each()):
        if chunk.item(0) == BLOSC:
            rows = array[low : low + chunks.block_length]
            target = rows.reshape(-1).view(np.uint8)
            if int.from_bytes(chunk[4:8].data, "little") == len(target):
                blosc.decompress(chunk.data, target)
            else:  # In format 1, the last block is as long as the others.
                target[:] = np.frombuffer(blosc.decompress(chunk.data), np.uint8, len(target))
            if is_keys:
                accumulate(rows)
    return array


def look_in(chunk: bytes, length: int, dtype: np.dtype[Any], wanted: int, is_keys: bool) -> tuple[int, Any] | None:
    """Look up one number among the `length` real numbers bit-packed in `chunk`, and return its position and the number.

    With `is_keys`, `wanted` is a number to search for in the sorted chunk, and the position is -1 if it is absent.
    Otherwise `wanted` is a position. The chunk is decoded only up to that place. Return None if the bytes are not
    validly bit-packed, in which case the caller has to use `decode`.
    """
    wide, room = row_format(dtype, (), False).wide, np.empty(3 * FRAME + 4, np.uint64)
    words, size = np.frombuffer(chunk, np.uint64, len(chunk) // 8), wide.itemsize
    _unpacking.unpack_one(frame_unpacker(size), words, len(words), length, size, wanted, is_keys, room)
    position = room.view(np.int64).item(0)
    return None if position < -1 else (position, dtype.type(room[1:2].view(wide)[0]))
