"""Encodes and decodes chunks, as bit-packed frames or with blosc. See docs/format.md.

A chunk is one array of one block, such as its keys or its values.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numcodecs import blosc

from tensor_engine.kernels import BITS, BLOSC, FRAME, STEPS, WHOLE, LazyModule, address_of
from tensor_engine.model import Array, Field, accumulate, differences, for_loop
from tensor_engine.storage import checksum

BLOSC_LEVEL = 5
# The packer counts this many extra bits for an exception, which is a number too wide for its frame. Scratch data is
# read only once, so its speed matters more than its size.
_STORE_PENALTY, _SCRATCH_PENALTY = 6, 100
_MAX_COLUMNS = 4  # A row of up to this many numbers is packed one column at a time.
_FEW_CHUNKS = 4  # For this many checksums, calling the loop holds the GIL for longer than the library does.
_ZARR_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905
_NUMBER_TYPES = {size: tuple(np.dtype(f"{kind}{size}") for kind in "iu") for size in (4, 8)}

_checksums = LazyModule("tensor_engine.kernels.checksums")
_unpacking = LazyModule("tensor_engine.kernels.unpacking")
_packing = LazyModule("tensor_engine.kernels.packing")

#: A chunk that is to be written has its encoded bytes, which may be a view of a longer buffer, and their checksum.
Chunk: TypeAlias = tuple[bytes | memoryview, int]


def is_zarr_type(dtype: np.dtype[Any]) -> bool:
    """Return whether zarr 3 has a core data type for `dtype`.

    Other types occur only in scratch space, and are never packed.
    """
    return dtype in _ZARR_TYPES


class _RowFormat(NamedTuple):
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
def _row_format(dtype: np.dtype[Any], row: tuple[int, ...], is_keys: bool) -> _RowFormat:
    own = np.dtype({"?": "u1", "e": "u2", "F": "f4", "D": "f8"}.get(dtype.char, dtype))
    count = math.prod(row) * dtype.itemsize // own.itemsize
    columns = count if is_keys or count <= _MAX_COLUMNS else 1
    wide = own if own.itemsize >= 4 else np.dtype(np.int32)
    return _RowFormat(own, wide, columns, count // columns, columns == 1 and own is wide)


def packed(array: Array, is_keys: bool, length: int, penalty: int = _STORE_PENALTY) -> list[Chunk]:
    """Compress an array by bit-packing, and return a chunk for each `length` rows.

    With `is_keys`, the differences between rows are packed. `penalty` is the extra cost, in bits, of a number that is
    too wide to be packed with its neighbours. A higher one gives larger chunks that are faster to read. A type that
    zarr 3 lacks is compressed with blosc instead.
    """
    if not is_zarr_type(array.dtype):
        return [compressed(array[start : start + length], is_keys) for start in range(0, len(array), length)]
    form, numbers = _row_format(array.dtype, array.shape[1:], is_keys), for_loop(array)
    if not form.is_direct:
        numbers = np.ascontiguousarray(numbers.view(form.own).reshape(-1, form.columns).T, form.wide)
    (signed, unsigned), blocks = _NUMBER_TYPES[form.wide.itemsize], -(-len(array) // length)
    places, room, total = np.empty((blocks, 3), np.int64), np.empty(3 * FRAME, unsigned), len(array) * form.repeats
    words = np.empty(numbers.nbytes // 8 + 90 * form.columns * (total // FRAME + blocks), np.uint64)
    mode = STEPS if is_keys else WHOLE if form.own.kind == "f" else BITS
    _packing.pack(numbers.view(signed), form.columns, total, length * form.repeats, mode, penalty, room, words, places)
    if blocks > _FEW_CHUNKS:
        _checksums.compute(words, places, blocks)
    data = words.data.cast("B")
    return [
        (chunk := data[start : start + size], checksum(chunk.tobytes()) if known < 0 else known)
        for start, size, known in places.tolist()
    ]


def compressed(array: Array, is_keys: bool) -> Chunk:
    """Compress an array with blosc into one chunk, which is padded with zeros to a multiple of eight bytes.

    With `is_keys`, the differences between rows are compressed. Blosc is several times slower than bit-packing, but
    finds patterns that repeat.
    """
    width = array.itemsize if is_zarr_type(array.dtype) else 1
    if array.nbytes == 16 * len(array) and width == 8:  # A high word is mostly zeros, which have to lie side by side.
        width = 16
    data = np.ascontiguousarray(differences(array) if is_keys else array).reshape(-1).view(np.uint8)
    chunk: bytes = blosc.compress(data, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, 0, typesize=width)
    chunk += bytes(-len(chunk) % 8)
    return chunk, checksum(chunk)


class Encoder:
    """Compresses one column of a tensor's entries, such as the keys or the values, in blocks of `block_length` rows.

    Blocks are bit-packed. With `is_for_store`, blosc is tried as well, and is used for a block if it gives clearly
    fewer bytes. After a success it is tried on the next block, and after each failure it waits longer.
    """

    _GROWTH, _LONGEST_GAP = 8, 128  # The blocks from one trial to the next grow by this factor, up to this number.
    _SAVING = 1 / 32  # Blosc must save this fraction of the size to be worth its slower reading.

    def __init__(self, is_keys: bool, is_for_store: bool, block_length: int) -> None:
        self._is_keys, self._is_for_store, self._length = is_keys, is_for_store, block_length
        self._next_trial, self._gap = 0, 2

    def __call__(self, array: Array) -> list[Chunk]:
        """Compress the next rows of the column, and return a chunk for each block of `block_length` rows.

        The number of rows must be a multiple of `block_length`, except in the last call.
        """
        chunks = packed(array, self._is_keys, self._length, _STORE_PENALTY if self._is_for_store else _SCRATCH_PENALTY)
        while self._is_for_store and (number := self._next_trial) < len(chunks):
            other = compressed(array[number * self._length : (number + 1) * self._length], self._is_keys)
            if len(other[0]) < len(chunks[number][0]) * (1 - self._SAVING):
                chunks[number], self._gap = other, 1
            else:
                self._gap = min(self._GROWTH * self._gap, self._LONGEST_GAP)
            self._next_trial += self._gap
        self._next_trial -= len(chunks)
        return chunks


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


def unpacked_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which real values of `dtype` are bit-packed, which is int32 for those under four bytes."""
    return _row_format(dtype, (), False).wide


@lru_cache(2)
def frame_unpacker(size: int) -> int:
    """Return the address of the compiled function that decodes one bit-packed group of numbers of `size` bytes."""
    kinds = np.int64, np.uint64, np.int64, f"u{size}", np.uint64
    return int(_unpacking.unpack_frame.address(*(np.empty(0, kind) for kind in kinds)))


def _unpack(chunks: Chunks, form: _RowFormat, array: Array) -> bool:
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
    if is_zarr_type(field.dtype) and not _unpack(chunks, _row_format(field.dtype, field.shape, is_keys), array):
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
    wide, room = unpacked_type(dtype), np.empty(3 * FRAME + 4, np.uint64)
    words, size = np.frombuffer(chunk, np.uint64, len(chunk) // 8), wide.itemsize
    _unpacking.unpack_one(frame_unpacker(size), words, len(words), length, size, wanted, is_keys, room)
    position = room.view(np.int64).item(0)
    return None if position < -1 else (position, dtype.type(room[1:2].view(wide)[0]))
