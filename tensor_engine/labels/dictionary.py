"""Numbering distinct labels. A label of any type is first made a *key*: bytes that are equal, and sort, as it does."""

import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.labels.columns import numbers
from tensor_engine.labels.libraries import pa, pc

_kernels = LazyModule("tensor_engine.kernels.dictionary")
_SIGN = np.uint64(2**63)
#: What a key takes in a dictionary besides its own bytes: a header, padding and a place, and either slots or the
#: buffers of the sort.
KEY_BYTES = 44
_MAX_WORDS = 2**31
_LARGE_BYTES = 2**20


class Keys(NamedTuple):
    """Strings of bytes, as Arrow lays them out."""

    offsets: Array
    data: Array

    @classmethod
    def of_words(cls, words: Array) -> "Keys":
        """Rows of one or more 64-bit words."""
        width = 8 * (words.shape[1] if words.ndim > 1 else 1)
        return cls(np.arange(0, width * len(words) + 1, width), words.reshape(-1).view(np.uint8))

    @property
    def length(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    def at(self, position: int) -> bytes:
        return self.data[self.offsets[position] : self.offsets[position + 1]].tobytes()

    def between(self, start: int, stop: int) -> "Keys":
        return Keys(self.offsets[start : stop + 1], self.data)


def is_bytes(kind: Any) -> bool:
    return kind in (pa.large_string(), pa.large_binary())


def is_number(kind: Any) -> bool:
    """Whether its keys are eight bytes that sort as its values do."""
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_temporal, pa.types.is_null
    return any(test(kind) for test in tests) and not pa.types.is_interval(kind)


def _integer_type(kind: Any) -> Any:
    return pa.int32() if kind.bit_width == 32 else pa.int64()


def keys_of(array: Any) -> Keys:
    """What a missing value gives means nothing."""
    kind = array.type
    if not is_number(kind):
        array = (
            array if is_bytes(kind) else pc.cast(array, pa.large_binary() if "binary" in str(kind) else "large_utf8")
        )
        _, offsets, data = array.buffers()
        if not len(array):
            return Keys(np.zeros(1, np.int64), np.empty(0, np.uint8))
        return Keys(
            np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset), np.frombuffer(data or b"", "u1")
        )
    if pa.types.is_floating(kind):
        bits = (array.to_numpy(zero_copy_only=False).astype(np.float64) + 0.0).view(np.int64)  # -0 becomes 0
        words = (bits ^ (bits >> 63)).view(np.uint64) | (~bits).view(np.uint64) & _SIGN
    elif kind == pa.uint64():
        words = numbers(array, 0)
    else:
        array = array.view(_integer_type(kind)) if pa.types.is_temporal(kind) else array
        words = numbers(pc.cast(array, pa.int64()), 0).view(np.uint64) ^ _SIGN
    return Keys.of_words(words.byteswap())


def values_of(keys: Keys, kind: Any) -> Any:
    """The inverse of `keys_of`, for bytes and numbers."""
    if is_bytes(kind):
        return pa.Array.from_buffers(kind, keys.length, [None, pa.py_buffer(keys.offsets), pa.py_buffer(keys.data)])
    words = keys.data.view(np.uint64).byteswap()
    if pa.types.is_floating(kind):
        return pc.cast(pa.array(np.where(words & _SIGN, words ^ _SIGN, ~words).view(np.float64)), kind)
    array = pa.array(words if kind == pa.uint64() else (words ^ _SIGN).view(np.int64))
    return pc.cast(array, _integer_type(kind)).view(kind) if pa.types.is_temporal(kind) else pc.cast(array, kind)


def _read_only(array: Array) -> Array:
    """So that one compiled version serves all callers."""
    view = array.view()
    view.flags.writeable = False
    return view


def _unfilled(length: int, dtype: Any) -> Array:
    """Return an array whose pages are resident only once they are filled, and only as long as it is referenced.

    The heap would keep the pages of a large one, and could not use them for the next once small blocks lie in them.
    """
    if (nbytes := length * np.dtype(dtype).itemsize) < _LARGE_BYTES:
        return np.empty(length, dtype)
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype)


def _grown(array: Array, used: int, length: int) -> Array:
    if length <= len(array):
        return array
    longer = _unfilled(max(length, 2 * len(array)), array.dtype)
    longer[:used] = array[:used]
    return longer


class Dictionary:
    """Gives each distinct key a code, from 0 in the order in which they come. It expects to take about `nbytes`."""

    def __init__(self, nbytes: int = 0) -> None:
        self._slots, self._used = np.zeros(16, np.uint64), np.array([0, 1])
        self._arena, self._places = _unfilled(nbytes // 8 + 1, np.uint64), _unfilled(nbytes // KEY_BYTES, np.uint32)

    def __len__(self) -> int:
        return int(self._used[0])

    @property
    def nbytes(self) -> int:
        """With what it takes to grow, or to sort. It is too much for any budget when the places near their limit."""
        return 8 * int(self._used[1]) + 32 * len(self) if self._used[1] < _MAX_WORDS else 2**62

    def _encode(self, keys: Keys, adds: bool) -> Array:
        codes, tables = np.empty(keys.length, np.int32), (self._slots, self._arena, self._places, self._used)
        data = keys.data if len(keys.data) >= 8 else np.append(keys.data, np.zeros(8, np.uint8))
        _kernels.encode(_read_only(keys.offsets), _read_only(data), *tables, adds, codes)
        return codes

    def add(self, keys: Keys) -> Array:
        count, words = self._used.tolist()
        if 3 * (maximum := count + keys.length) > 2 * len(self._slots):
            old, self._slots = self._slots, np.zeros(max(2 * maximum, 7 * len(self._slots) // 4), np.uint64)
            _kernels.rehash(old, self._slots)
            del old
        self._places = _grown(self._places, count, maximum)
        self._arena = _grown(self._arena, words, words + 2 * keys.length + keys.nbytes // 8 + 1)
        return self._encode(keys, True)

    def find(self, keys: Keys) -> Array:
        """-1 for a key that was never added. Threads may do this side by side."""
        return self._encode(keys, False)

    def in_order(self, nbytes: int) -> Iterator[tuple[Array, Keys]]:
        """The codes and keys, sorted, in stretches of about `nbytes`. This uses the dictionary up."""
        del self._slots
        places, step = self._places[: len(self)], max(1, nbytes * len(self) // (8 * int(self._used[1])))
        _kernels.sort(self._arena, places)
        for start in range(0, len(places), step):
            some = places[start : start + step]
            codes, offsets = np.empty(len(some), np.int32), np.empty(len(some) + 1, np.int64)
            _kernels.measure(self._arena, some, codes, offsets)
            _kernels.extract(self._arena, some, offsets, data := np.empty(offsets[-1], np.uint8))
            yield codes, Keys(offsets, data)
