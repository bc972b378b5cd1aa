"""The encoding of a chunk, which is one array of one block: packed frames, or blosc. See docs/format.md."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numcodecs import blosc

from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Field, accumulate, differences

BLOSC_LEVEL = 5
_BLOSC = 2  # the first byte of its chunks
_STORE_PENALTY, _SCRATCH_PENALTY = 6, 100  # for an exception; what is read only once is not worth making small
_MAX_COLUMNS = 4  # the most numbers in a row that are each packed by themselves
_ZARR_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905

_frames = LazyModule("tensor_engine.kernels.frames")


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
    words = np.empty(data.size // 8 + 70 * form.columns * (columns.shape[1] // _frames.FRAME + 1), np.uint64)
    mode = _frames.STEPS if is_keys else _frames.WHOLE if form.own.kind == "f" else _frames.BITS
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
