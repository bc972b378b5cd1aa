"""The encoding of a chunk, which is one array of one block: packed frames, or blosc. See docs/format.md."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numcodecs import blosc

from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Field, accumulate, differences

BLOSC_LEVEL = 5
_BLOSC = 2  # the first byte of its chunks
_STORE_PENALTY, _SCRATCH_PENALTY = 6, 100  # for an exception; what is read only once is not worth making small
_MAX_COLUMNS = 4  # the most numbers in a row that are each packed by themselves
_ZARR_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905
_NUMBER_TYPES = {size: tuple(np.dtype(f"{kind}{size}") for kind in "ifu") for size in (4, 8)}

_frames = LazyModule("tensor_engine.kernels.frames")
_packing = LazyModule("tensor_engine.kernels.packing")

#: Encoded bytes, which may be a view of a longer vector of uint8.
Chunk: TypeAlias = bytes | Array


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


def packed(array: Array, is_keys: bool, length: int, penalty: int = _STORE_PENALTY) -> list[Chunk]:
    """Return a chunk of frames for each `length` rows. One call of the kernel makes them all."""
    if not is_zarr_type(array.dtype):
        return compressed(array, is_keys, length)
    form = _form(array.dtype, array.shape[1:], is_keys)
    columns = np.ascontiguousarray(np.ascontiguousarray(array).view(form.own).reshape(-1, form.columns).T, form.wide)
    signed, floating, unsigned = _NUMBER_TYPES[columns.itemsize]
    lines = columns.view(signed)
    lines.flags.writeable = False  # Then one compiled version of the kernel serves all callers.
    ends, digits = np.empty(-(-len(array) // length), np.int64), np.empty(_frames.FRAME, unsigned)
    frames = form.columns * (lines.shape[1] // _frames.FRAME + len(ends))
    words = np.empty(lines.nbytes // 8 + 70 * frames, np.uint64)
    mode = _frames.STEPS if is_keys else _frames.WHOLE if form.own.kind == "f" else _frames.BITS
    _packing.pack(lines, lines.view(floating), digits, length * form.repeats, mode, penalty, words, ends)
    data = words.view(np.uint8)
    return [data[8 * start : 8 * stop] for start, stop in itertools.pairwise([0, *ends.tolist()])]


def compressed(array: Array, is_keys: bool, length: int) -> list[Chunk]:
    """Return a blosc chunk for each `length` rows. Blosc is several times slower, but finds patterns that repeat."""
    return [_blosc_chunk(array[start : start + length], is_keys) for start in range(0, len(array), length)]


def _blosc_chunk(array: Array, is_keys: bool) -> bytes:
    """Compress an array, and pad it to whole words."""
    width = array.itemsize if is_zarr_type(array.dtype) else 1
    if array.nbytes == 16 * len(array) and width == 8:  # A high word is mostly zeros, which have to lie side by side.
        width = 16
    data = np.ascontiguousarray(differences(array) if is_keys else array).reshape(-1).view(np.uint8)
    chunk: bytes = blosc.compress(data, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, 0, typesize=width)
    return chunk + bytes(-len(chunk) % 8)


class Encoder:
    """Encodes one array of a part. For a store, it tries blosc now and then, and keeps to it while that is smaller."""

    _PERIOD = 16  # blocks
    _SAVING = 1 / 32  # that is worth the slower reading

    def __init__(self, is_keys: bool, is_for_store: bool, block_length: int) -> None:
        self._is_keys, self._is_for_store, self._length = is_keys, is_for_store, block_length
        self._encode: Callable[[Array, bool, int], list[Chunk]] = packed
        self._blocks = 0

    def __call__(self, array: Array) -> list[Chunk]:
        """Return the chunks of the next blocks. Only the last block of a part may be short."""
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
        """Encode blocks in the way that suits the first of them."""
        first, rest, options = array[: self._length], array[self._length :], (self._is_keys, self._length)
        frames, other = packed(first, *options), compressed(first, *options)
        is_smaller = len(other[0]) < len(frames[0]) * (1 - self._SAVING)
        self._encode, chunks = (compressed, other) if is_smaller else (packed, frames)
        return chunks + self._encode(rest, *options) if len(rest) else chunks


def decode(data: bytes, spans: Sequence[tuple[int, int]], rows: Sequence[int], field: Field, is_keys: bool) -> Array:
    """The chunks at `spans` of `data` as one array, in which they start at `rows`. The last of those is its end.

    Raises ValueError for a chunk of neither kind.
    """
    array, chunks = field.empty(rows[-1]), list(zip(spans, itertools.pairwise(rows), strict=True))
    if frames := [(*span, *place) for span, place in chunks if data[span[0]] != _BLOSC]:
        form = _form(field.dtype, field.shape, is_keys)
        is_direct = form.columns == 1 and form.own is form.wide
        columns = array.reshape(1, -1) if is_direct else np.empty((form.columns, len(array) * form.repeats), form.wide)
        size, words = form.wide.itemsize, np.frombuffer(data, np.uint64, len(data) // 8)
        if not _frames.unpack(words, np.array(frames), size * form.repeats, size, columns.view(np.uint8)):
            raise ValueError("A frame is not whole.")
        for number in range(0 if is_direct else form.columns):
            array.view(form.own).reshape(-1, form.columns)[:, number] = columns[number]
    for (start, stop), (low, high) in chunks:
        if data[start] == _BLOSC:
            chunk, target = memoryview(data)[start:stop], array[low:high].reshape(-1).view(np.uint8)
            if int.from_bytes(chunk[4:8], "little") == len(target):
                blosc.decompress(chunk, target)
            else:  # In format 1, the last block is as long as the others.
                target[:] = np.frombuffer(blosc.decompress(chunk), np.uint8, len(target))
            if is_keys:
                accumulate(array[low:high])
    return array
