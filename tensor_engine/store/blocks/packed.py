"""Entries that stay bit-packed until compiled code unpacks them, one frame at a time.

That code is the loop `unpack_next`. It keeps its place in a *cursor*, which `kernels/slots.py` describes.
"""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tensor_engine.kernels import FRAME, LazyModule, address_of, aligned_words, slots
from tensor_engine.model import Array, Block, Field, Schema
from tensor_engine.store.blocks.codec import Chunks, frame_unpacker, is_zarr_type, row_format

_checksums = LazyModule("tensor_engine.kernels.checksums")
_reading = LazyModule("tensor_engine.kernels.reading")
_tiles = LazyModule("tensor_engine.kernels.tiles")
_unpacking = LazyModule("tensor_engine.kernels.unpacking")


def _has_lines(field: Field) -> bool:
    if not (is_zarr_type(field.dtype) and field.nbytes):
        return False
    form = row_format(field.dtype, field.shape, False)
    return form.repeats == 1 and (form.columns == 1 or form.own == form.wide)


def can_stay_packed(schema: Schema) -> bool:
    """Return whether `unpack_next` takes such entries. They need a key of one word, and one short value or none."""
    keys, *columns = schema.fields
    return not keys.shape and keys.dtype.str[1:] in ("u4", "u8") and len(columns) <= 1 and all(map(_has_lines, columns))


def new_spare() -> Array:
    """Return the room that `unpack_next` works in."""
    return aligned_words(3 * FRAME)


def new_cursor() -> Array:
    """Return a cursor that has no entries left."""
    return np.zeros(slots.CURSOR_LENGTH, np.int64)


def _buffers(schema: Schema, length: int, frame: int) -> Block:
    """Return arrays for `length` entries, with room to unpack the last `frame` of them at four bytes each."""
    return Block(*(each.empty(length + frame * max(0, 4 // each.nbytes - 1)) for each in schema.fields))


def new_frame(schema: Schema, block_length: int) -> Block:
    """Return buffers for `unpack_into`, which can take each frame of blocks of up to `block_length` entries."""
    return _buffers(schema, length := min(FRAME, block_length + 128), length)


def unpack_into(cursor: Array, frame: Block) -> None:
    """Tell a cursor the buffers that get each frame. They must outlive its use, and have four bytes for each number."""
    for number, array in enumerate(frame.arrays):
        form = row_format(array.dtype, array.shape[1:], False)
        cursor[slots.UNPACKERS + number] = frame_unpacker(form.wide.itemsize)
        cursor[slots.LINES] = form.columns if number else 0
        cursor[slots.FRAMES + number], cursor[slots.SIZES + number] = address_of(array), array.strides[0]


@dataclass
class Packed(ABC):
    """The keys and values of consecutive stored blocks, which have not been decoded."""

    #: This function makes the error to raise if a frame turns out to be damaged.
    damage: Callable[[], Exception]
    #: Only the entries with ``low <= key < high`` count. The blocks must be sorted unless that is all of them.
    low: int
    high: int | None
    #: The blocks have this many entries, including those outside that range.
    count: int

    @abstractmethod
    def load(self, cursor: Array) -> None:
        """Put a cursor at the start of these entries, which must outlive its use."""

    def decoded(self, schema: Schema, length: int) -> Iterator[Block]:
        """Yield the entries in new blocks of up to `length`, or of up to a frame if that is more."""
        cursor, counts, spare = new_cursor(), np.ones(2, np.int64), new_spare()
        unpack_next, left = _tiles.unpack_next.address(counts, cursor, spare), self.count
        self.load(cursor)
        while counts.item(1):
            room = max(FRAME, min(length, left + -left % FRAME))
            unpack_into(cursor, block := _buffers(schema, room, FRAME))
            _tiles.unpack_many(unpack_next, cursor, spare, room, counts)
            if counts.item(1) < 0:
                raise self.damage()
            if count := counts.item(0):
                for array in block.arrays:
                    array.resize((count, *array.shape[1:]), refcheck=False)
                yield block
                del array
            del block
            if not (left := left - count):
                return

    def _set(self, cursor: Array, total: int, block_length: int, *addresses: int) -> None:
        last = 2**64 - 1 if self.high is None else min(self.high, 2**64) - 1
        cursor.view(np.uint64)[: slots.UNPACKERS] = 0, total, block_length, self.low, last, *addresses


@cache
def _functions() -> list[int]:
    """Return the numbers with which every record begins."""
    library, words = ctypes.CDLL(None), np.empty(0, np.int64)
    loops = _reading.read_chunks.address(words), _checksums.confirm.address(0, 0, words, 0, words)
    functions = (getattr(library, name, 0) for name in ("open", "pread", "close", "posix_fadvise"))
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    return [*loops, *addresses, os.O_RDONLY | os.O_CLOEXEC, getattr(os, "POSIX_FADV_WILLNEED", 0)]


@dataclass
class PackedFiles(Packed):
    """The blocks of a part in local files, which compiled code reads into `buffer` and checks as it needs them.

    It stops early at anything unusual, and `resume_at` then tells where.
    """

    #: These are the paths of the files with the keys, the values and the index.
    paths: Sequence[str]
    #: These are the index's start in its file, its size and its checksum.
    index: tuple[int, int, int]
    block_length: int
    buffer: Array

    def __post_init__(self) -> None:
        self._record = np.empty(slots.RECORD_LENGTH, np.int64)
        self._record[slots.NEXT : slots.CONFIRMED] = -1, 0, 0, 0

    def load(self, cursor: Array) -> None:
        self._names = {path: np.frombuffer(os.fsencode(path) + b"\0", np.uint8) for path in set(self.paths)}
        self._rows = np.empty(self.index[1], np.uint8)
        buffer, record = address_of(self.buffer), address_of(self._record)
        paths = [address_of(self._names[path]) for path in self.paths]
        facts = self.index[0], self.index[2], address_of(self._rows), self.count, buffer, len(self.buffer)
        self._record[: slots.NEXT] = *_functions(), *paths, *facts
        self._set(cursor, 0, self.block_length, buffer, buffer, record + 8 * slots.CHUNKS, 0, record)

    @property
    def resume_at(self) -> int | None:
        """The number of the block from which on nothing has been read, or None if all wanted blocks have been."""
        number = self._record.item(slots.NEXT)
        return None if number == self._record.item(slots.STOP) else max(0, number)


@dataclass
class PackedChunks(Packed):
    """Blocks that have been read, and whose checksums have been verified."""

    #: These are the chunks of the keys, and those of the values if there are any.
    arrays: Sequence[Chunks]

    def load(self, cursor: Array) -> None:
        keys, values = self.arrays[0], self.arrays[-1]
        tables = address_of(keys.places), address_of(values.places)
        self._set(cursor, self.count, keys.block_length, keys.base, values.base, *tables, 0)

    def by_remainder(self, divisor: int, schema: Schema) -> "PackedChunks | None":
        """Return the same entries with their frames in the order of ``key % divisor``, each taken at its first key.

        If `divisor` is the width of a matrix, the frames of different rows come together where they cover the same
        columns. Return None if there are more such rows than frames, or if blocks end in short frames.
        """
        if self.arrays[0].block_length % FRAME or (count := self.arrays[0].length // FRAME) < 2:
            return None
        keys = _frames(self.arrays[0])
        starts = keys.places[:count, 2].astype(schema.fields[0].dtype)  # A short frame has to stay last.
        if (starts[-1:] - starts[:1]).item() > count * divisor:
            return None
        values, order = _frames(self.arrays[1]), np.argsort(starts % np.uint64(divisor), kind="stable")
        for places in keys.places, values.places:
            places[:count] = places[order]
        return replace(self, arrays=(keys, values))


def _frames(chunks: Chunks) -> Chunks:
    """Return `chunks` as if each frame were a chunk.

    Frames have no checksums. For keys, the third number of a row of `places` is instead close to the frame's first key.
    """
    places = np.empty((-(-chunks.length // FRAME), 3), np.int64)
    _unpacking.list_frames(chunks.base, chunks.places, chunks.block_length, chunks.length, places)
    return chunks._replace(places=places, block_length=FRAME)
