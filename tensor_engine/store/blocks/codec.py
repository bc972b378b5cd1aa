"""The encoding of a chunk, which is one array of one block: packed frames, or blosc. See docs/format.md."""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numcodecs import blosc

from tensor_engine.kernels import BITS, BLOSC, FRAME, STEPS, WHOLE, LazyModule
from tensor_engine.model import Array, Field, accumulate, differences
from tensor_engine.storage import checksum

BLOSC_LEVEL = 5
_STORE_PENALTY, _SCRATCH_PENALTY = 6, 100  # for an exception; what is read only once is not worth making small
_MAX_COLUMNS = 4  # the most numbers in a row that are each packed by themselves
_ZARR_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905

_checksums = LazyModule("tensor_engine.kernels.checksums")
_frames = LazyModule("tensor_engine.kernels.frames")
_unpacking = LazyModule("tensor_engine.kernels.unpacking")


def is_zarr_type(dtype: np.dtype[Any]) -> bool:
    """Whether zarr 3 has a core data type for `dtype`. Others only pass through scratch, and are never packed."""
    return dtype in _ZARR_TYPES


class _Form(NamedTuple):
    """A row is `columns` times `repeats` numbers of the type `own`, which are packed as `wide` ones."""

    own: np.dtype[Any]
    wide: np.dtype[Any]
    columns: int
    repeats: int


@lru_cache(64)
def _form(dtype: np.dtype[Any], row: tuple[int, ...], is_keys: bool) -> _Form:
    own = np.dtype({"?": "u1", "e": "u2", "F": "f4", "D": "f8"}.get(dtype.char, dtype))
    count = math.prod(row) * dtype.itemsize // own.itemsize
    columns = count if is_keys or count <= _MAX_COLUMNS else 1
    return _Form(own, own if own.itemsize >= 4 else np.dtype(np.int32), columns, count // columns)


def packed(array: Array, is_keys: bool, penalty: int = _STORE_PENALTY) -> bytes:
    if not is_zarr_type(array.dtype):
        return compressed(array, is_keys)
    form = _form(array.dtype, array.shape[1:], is_keys)
    columns = np.ascontiguousarray(np.ascontiguousarray(array).view(form.own).reshape(-1, form.columns).T, form.wide)
    data = columns.view(np.uint8)
    data.flags.writeable = False  # Then one compiled version of the kernel serves all callers.
    words = np.empty(data.size // 8 + 70 * form.columns * (columns.shape[1] // FRAME + 1), np.uint64)
    mode = STEPS if is_keys else WHOLE if form.own.kind == "f" else BITS
    return words[: _frames.pack(data, columns.itemsize, mode, penalty, words)].tobytes()


def compressed(array: Array, is_keys: bool) -> bytes:
    """By blosc, and padded to whole words. It is several times slower, but finds patterns that repeat."""
    width = array.itemsize if is_zarr_type(array.dtype) else 1
    if array.nbytes == 16 * len(array) and width == 8:  # A high word is mostly zeros, which have to lie side by side.
        width = 16
    data = np.ascontiguousarray(differences(array) if is_keys else array).reshape(-1).view(np.uint8)
    chunk: bytes = blosc.compress(data, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, 0, typesize=width)
    return chunk + bytes(-len(chunk) % 8)


class Encoder:
    """For one array of a part. For a store, it tries blosc now and then, and keeps to it while that is smaller."""

    _PERIOD = 16  # blocks
    _SAVING = 1 / 32  # that is worth the slower reading

    def __init__(self, is_keys: bool, is_for_store: bool) -> None:
        self._is_keys = is_keys
        self._encode: Callable[[Array, bool], bytes] = partial(packed, penalty=_SCRATCH_PENALTY)
        self._is_trial = itertools.cycle([is_for_store] + [False] * (self._PERIOD - 1))

    def __call__(self, array: Array) -> bytes:
        if not next(self._is_trial):
            return self._encode(array, self._is_keys)
        frames, other = packed(array, self._is_keys), compressed(array, self._is_keys)
        self._encode, chunk = (compressed, other) if len(other) < len(frames) * (1 - self._SAVING) else (packed, frames)
        return chunk


class Chunks(NamedTuple):
    """The encoded chunks of one array of consecutive blocks."""

    data: bytes
    #: For each chunk, as contiguous int64: where it starts in `data`, its size and its checksum.
    places: Array
    #: The entries in each block but the last, and those in all blocks together.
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
        """Return the number of the first chunk that is cut short or has another checksum than it should."""
        words, is_confirmed = self.words.view(np.int64), np.empty(1, bool)
        _checksums.confirm(words, len(self.data), self.places, len(self.places), is_confirmed)
        for number, (start, size, expected) in enumerate(() if is_confirmed[0] else self.places.tolist()):
            if len(self.data) < start + size or checksum(self.data[start : start + size]) != expected:
                return number
        return None


def unpacked_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type of the numbers in the frames of real values."""
    return _form(dtype, (), False).wide


@lru_cache(2)
def frame_unpacker(size: int) -> int:
    """Return the address of the loop that unpacks a frame of numbers that have `size` bytes."""
    kinds = np.int64, np.uint64, np.int64, f"u{size}", np.uint64
    return int(_unpacking.unpack_frame.address(*(np.empty(0, kind) for kind in kinds)))


def _unpack(chunks: Chunks, form: _Form, array: Array) -> bool:
    """Write the chunks that are made of frames into their rows of `array`. Return whether blosc compressed others."""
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
    """Return the chunks as one array. Raises ValueError for a chunk that is neither frames nor blosc."""
    array, data = field.empty(chunks.length), chunks.data
    if is_zarr_type(field.dtype) and not _unpack(chunks, _form(field.dtype, field.shape, is_keys), array):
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
