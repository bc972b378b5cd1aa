"""Encodes and decodes chunks, as bit-packed frames or with blosc. See docs/format.md.

A chunk is one array of one block, such as its keys or its values.
"""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numcodecs import blosc

from tensor_engine.kernels import BITS, BLOSC, FRAME, STEPS, WHOLE, LazyModule, address_of
from tensor_engine.model import Array, Field, accumulate, differences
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

#: A chunk's encoded bytes may be a view of a longer vector of uint8.
Chunk: TypeAlias = bytes | Array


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


@lru_cache(64)
def _row_format(dtype: np.dtype[Any], row: tuple[int, ...], is_keys: bool) -> _RowFormat:
    own = np.dtype({"?": "u1", "e": "u2", "F": "f4", "D": "f8"}.get(dtype.char, dtype))
    count = math.prod(row) * dtype.itemsize // own.itemsize
    columns = count if is_keys or count <= _MAX_COLUMNS else 1
    return _RowFormat(own, own if own.itemsize >= 4 else np.dtype(np.int32), columns, count // columns)


def packed(array: Array, is_keys: bool, length: int, penalty: int = _STORE_PENALTY) -> list[Chunk]:
    """Compress an array by bit-packing, and return the encoded bytes of each `length` rows.

    With `is_keys`, the differences between rows are packed. `penalty` is the extra cost, in bits, of a number that is
    too wide to be packed with its neighbours. A higher one gives larger chunks that are faster to read. A type that
    zarr 3 lacks is compressed with blosc instead.
    """
    if not is_zarr_type(array.dtype):
        return compressed(array, is_keys, length)
    form = _row_format(array.dtype, array.shape[1:], is_keys)
    columns = np.ascontiguousarray(np.ascontiguousarray(array).view(form.own).reshape(-1, form.columns).T, form.wide)
    signed, unsigned = _NUMBER_TYPES[columns.itemsize]
    places, room = np.empty((-(-len(array) // length), 3), np.int64), np.empty(3 * FRAME, unsigned)
    frames = form.columns * (columns.shape[1] // FRAME + len(places))
    words = np.empty(columns.nbytes // 8 + 90 * frames, np.uint64)
    mode = STEPS if is_keys else WHOLE if form.own.kind == "f" else BITS
    _packing.pack(columns.view(signed), *columns.shape, length * form.repeats, mode, penalty, room, words, places)
    data = words.view(np.uint8)
    return [data[start : start + size] for start, size, _ in places.tolist()]


def compressed(array: Array, is_keys: bool, length: int) -> list[Chunk]:
    """Compress an array with blosc, and return the encoded bytes of each `length` rows.

    With `is_keys`, the differences between rows are compressed. Blosc is several times slower than bit-packing, but
    finds patterns that repeat.
    """
    return [_blosc_chunk(array[start : start + length], is_keys) for start in range(0, len(array), length)]


def _blosc_chunk(array: Array, is_keys: bool) -> bytes:
    """Return an array's bytes compressed with blosc, and padded with zeros to a multiple of eight bytes.

    With `is_keys`, the differences between rows are compressed.
    """
    width = array.itemsize if is_zarr_type(array.dtype) else 1
    if array.nbytes == 16 * len(array) and width == 8:  # A high word is mostly zeros, which have to lie side by side.
        width = 16
    data = np.ascontiguousarray(differences(array) if is_keys else array).reshape(-1).view(np.uint8)
    chunk: bytes = blosc.compress(data, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, 0, typesize=width)
    return chunk + bytes(-len(chunk) % 8)


def checksums_of(chunks: list[Chunk]) -> list[int]:
    """Return the checksum of each chunk. Where the processor allows, many are computed without the GIL."""
    if len(chunks) > _FEW_CHUNKS:
        arrays = [np.frombuffer(each, np.uint8) if isinstance(each, bytes) else each for each in chunks]
        places = np.full((len(chunks), 3), -1, np.int64)
        origin = address_of(places)  # The loop finds chunks by their distance from any one array.
        places[:, 0], places[:, 1] = [address_of(each) - origin for each in arrays], list(map(len, arrays))
        _checksums.compute(places, places, len(places))
        if places[0, 2] >= 0:
            return list(places[:, 2].tolist())
    return list(map(checksum, chunks))


class Encoder:
    """Compresses one column of a tensor's entries, such as the keys or the values, in blocks of `block_length` rows.

    Scratch data is bit-packed. With `is_for_store`, blosc is tried as well on one block at regular intervals, and is
    used until the next trial if it gives clearly fewer bytes.
    """

    _PERIOD = 16  # Both encodings are tried once in this many blocks.
    _SAVING = 1 / 32  # Blosc must save this fraction of the size to be worth its slower reading.

    def __init__(self, is_keys: bool, is_for_store: bool, block_length: int) -> None:
        self._is_keys, self._is_for_store, self._length = is_keys, is_for_store, block_length
        self._encode: Callable[[Array, bool, int], list[Chunk]] = packed
        self._blocks = 0

    def __call__(self, array: Array) -> list[Chunk]:
        """Compress the next rows of the column, and return the encoded bytes of each block of `block_length` rows.

        The number of rows must be a multiple of `block_length`, except in the last call.
        """
        is_keys, length = self._is_keys, self._length
        if not self._is_for_store:
            return packed(array, is_keys, length, _SCRATCH_PENALTY)
        chunks: list[Chunk] = []
        while len(array):
            count = (self._PERIOD - self._blocks % self._PERIOD) * length
            some, array = array[:count], array[count:]
            new = self._encode(some, is_keys, length) if self._blocks % self._PERIOD else self._try_both(some)
            chunks, self._blocks = chunks + new, self._blocks + len(new)
        return chunks

    def _try_both(self, array: Array) -> list[Chunk]:
        """Return the encoded blocks of `array`, using bit-packing or blosc, whichever suits its first block better.

        The choice is kept for the blocks that follow.
        """
        first, rest, options = array[: self._length], array[self._length :], (self._is_keys, self._length)
        frames, other = packed(first, *options), compressed(first, *options)
        is_smaller = len(other[0]) < len(frames[0]) * (1 - self._SAVING)
        self._encode, chunks = (compressed, other) if is_smaller else (packed, frames)
        return chunks + self._encode(rest, *options) if len(rest) else chunks


class Chunks(NamedTuple):
    """The compressed bytes of consecutive blocks of one column of entries, such as the keys or the values.

    Each block's bytes are one *chunk*. They all lie in `data`, and `places` says where.
    """

    data: bytes | memoryview
    #: Each row holds a chunk's start in `data`, its size and its checksum. The array is contiguous int64.
    places: Array
    #: Every block but the last has `block_length` entries, and all of them together have `length`.
    block_length: int
    length: int

    @property
    def words(self) -> Array:
        return np.frombuffer(self.data, np.uint64, len(self.data) // 8)

    def some(self, start: int, count: int) -> "Chunks":
        """Return up to `count` of the chunks, from the one with the number `start` on."""
        length = min(count * self.block_length, self.length - start * self.block_length)
        return Chunks(self.data, self.places[start : start + count], self.block_length, length)

    def are_frames(self) -> bool:
        return bool((np.frombuffer(self.data, np.uint8)[self.places[:, 0]] != BLOSC).all())

    def first_damaged(self) -> int | None:
        """Return the number of the first chunk that is cut short or has a wrong checksum, or None if all are intact."""
        is_confirmed = np.zeros(1, bool)
        if len(self.places) > 1:  # For one chunk, calling the loop takes longer than the check below.
            _checksums.confirm(self.words.view(np.int64), len(self.data), self.places, len(self.places), is_confirmed)
        for number, (start, size, expected) in enumerate(() if is_confirmed[0] else self.places.tolist()):
            if len(self.data) < start + size or checksum(bytes(self.data[start : start + size])) != expected:
                return number
        return None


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
    is_direct, shape = form.columns == 1 and form.own is form.wide, (form.columns, len(array) * form.repeats)
    columns = array.view(form.own).reshape(1, -1) if is_direct else np.empty(shape, form.wide)
    sizes = np.array([*columns.shape, chunks.block_length * form.repeats, columns.itemsize], np.int64)
    spare, state = np.empty(3 * FRAME, np.uint64), np.zeros(4, np.int64)
    unpacker = frame_unpacker(columns.itemsize)
    _unpacking.unpack_chunks(unpacker, chunks.words, chunks.places, sizes, columns.view(np.uint8), spare, state)
    if state[1] < 0:
        raise ValueError("A frame is not whole.")
    for number in range(0 if is_direct else form.columns):
        array.view(form.own).reshape(-1, form.columns)[:, number] = columns[number]
    return bool(state[3])


def decode(chunks: Chunks, field: Field, is_keys: bool) -> Array:
    """Decompress the chunks of consecutive blocks, and return them as one array of the type of `field`.

    Raise ValueError for a chunk that is neither validly bit-packed nor blosc.
    """
    array, data = field.empty(chunks.length), chunks.data
    if is_zarr_type(field.dtype) and not _unpack(chunks, _row_format(field.dtype, field.shape, is_keys), array):
        return array
    for low, (start, size, _) in zip(itertools.count(0, chunks.block_length), chunks.places.tolist()):
        if data[start] == BLOSC:
            rows = array[low : low + chunks.block_length]
            chunk, target = memoryview(data)[start : start + size], rows.reshape(-1).view(np.uint8)
            if int.from_bytes(chunk[4:8], "little") == len(target):
                blosc.decompress(chunk, target)
            else:  # In format 1, the last block is as long as the others.
                target[:] = np.frombuffer(blosc.decompress(chunk), np.uint8, len(target))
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
