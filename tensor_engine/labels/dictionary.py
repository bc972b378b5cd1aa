"""A hash table that numbers distinct labels.

Each label is first converted to a *key*: a string of bytes that compares and sorts as the label does.
"""

import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.kernels import Array, LazyModule, read_only
from tensor_engine.labels.columns import numbers
from tensor_engine.labels.libraries import pa, pc

_kernels = LazyModule("tensor_engine.kernels.dictionary")
_SIGN = np.uint64(2**63)
#: A key takes this many bytes in a dictionary besides its own: for a header, padding and an offset, and for either hash
#: slots or the buffers of the sort.
KEY_BYTES = 44
_MAX_WORDS = 2**31
_LARGE_BYTES = 2**20


class Keys(NamedTuple):
    """Keys are labels encoded as byte strings, held as in Arrow: one array of bytes, and each string's offset."""

    offsets: Array
    data: Array

    @classmethod
    def of_words(cls, words: Array) -> "Keys":
        """Return one byte string for each row of a 1-D or 2-D array of 64-bit integers, made of that row's bytes."""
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
    """Return whether an Arrow type is numeric, boolean, temporal or null, so that its values encode as eight bytes."""
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_temporal, pa.types.is_null
    return any(test(kind) for test in tests) and not pa.types.is_interval(kind)


def _integer_type(kind: Any) -> Any:
    return pa.int32() if kind.bit_width == 32 else pa.int64()


def keys_of(array: Any) -> Keys:
    """Encode each value of an Arrow array as a byte string for a `Dictionary`. A missing value gets arbitrary bytes."""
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
        # Adding 0 turns -0 into 0.
        bits = (array.to_numpy(zero_copy_only=False).astype(np.float64) + 0.0).view(np.int64)
        words = (bits ^ (bits >> 63)).view(np.uint64) | (~bits).view(np.uint64) & _SIGN
    elif kind == pa.uint64():
        words = numbers(array, 0)
    else:
        array = array.view(_integer_type(kind)) if pa.types.is_temporal(kind) else array
        words = numbers(pc.cast(array, pa.int64()), 0).view(np.uint64) ^ _SIGN
    return Keys.of_words(words.byteswap())


def values_of(keys: Keys, kind: Any) -> Any:
    """Decode labels that `keys_of` encoded as byte strings, and return them as an Arrow array of the type `kind`.

    The type must be large_string, large_binary, or one of numbers or times.
    """
    if is_bytes(kind):
        return pa.Array.from_buffers(kind, keys.length, [None, pa.py_buffer(keys.offsets), pa.py_buffer(keys.data)])
    words = keys.data.view(np.uint64).byteswap()
    if pa.types.is_floating(kind):
        return pc.cast(pa.array(np.where(words & _SIGN, words ^ _SIGN, ~words).view(np.float64)), kind)
    array = pa.array(words if kind == pa.uint64() else (words ^ _SIGN).view(np.int64))
    return pc.cast(array, _integer_type(kind)).view(kind) if pa.types.is_temporal(kind) else pc.cast(array, kind)


def _empty_array(length: int, dtype: Any) -> Array:
    """Return an uninitialised array whose pages are resident only once they are written, and only until it is freed.

    A large array is mapped directly. The heap would keep its pages, and could not reuse them for the next large array
    once small blocks lie in them.
    """
    if (nbytes := length * np.dtype(dtype).itemsize) < _LARGE_BYTES:
        return np.empty(length, dtype)
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype)


def _grown(array: Array, used: int, length: int) -> Array:
    if length <= len(array):
        return array
    longer = _empty_array(max(length, 2 * len(array)), array.dtype)
    longer[:used] = array[:used]
    return longer


class Dictionary:
    """A hash table that gives each distinct byte string, or *key*, an integer id, from 0 in order of arrival.

    `nbytes` is the size that it is expected to reach.
    """

    def __init__(self, nbytes: int = 0) -> None:
        self._slots, self._used = np.zeros(16, np.uint64), np.array([0, 1])
        self._arena, self._places = (
            _empty_array(nbytes // 8 + 1, np.uint64),
            _empty_array(nbytes // KEY_BYTES, np.uint32),
        )

    def __len__(self) -> int:
        return int(self._used[0])

    @property
    def nbytes(self) -> int:
        """Return the memory that the dictionary takes, including the room to grow or to sort.

        When the 32-bit offsets of the keys near their limit, the result is larger than any budget.
        """
        return 8 * int(self._used[1]) + 32 * len(self) if self._used[1] < _MAX_WORDS else 2**62

    def _encode(self, keys: Keys, adds: bool) -> Array:
        codes, tables = np.empty(keys.length, np.int32), (self._slots, self._arena, self._places, self._used)
        data = keys.data if len(keys.data) >= 8 else np.append(keys.data, np.zeros(8, np.uint8))
        _kernels.encode(read_only(keys.offsets), read_only(data), *tables, adds, codes)
        return codes

    def add(self, keys: Keys) -> Array:
        """Return the integer id of each key, and give the next free ids to keys that are not yet known."""
        count, words = self._used.tolist()
        if 3 * (maximum := count + keys.length) > 2 * len(self._slots):
            old, self._slots = self._slots, np.zeros(max(2 * maximum, 7 * len(self._slots) // 4), np.uint64)
            _kernels.rehash(old, self._slots)
            del old
        self._places = _grown(self._places, count, maximum)
        self._arena = _grown(self._arena, words, words + 2 * keys.length + keys.nbytes // 8 + 1)
        return self._encode(keys, True)

    def find(self, keys: Keys) -> Array:
        """Return the integer id of each key, or -1 for one never added. Several threads may call this at once."""
        return self._encode(keys, False)

    def in_order(self, nbytes: int) -> Iterator[tuple[Array, Keys]]:
        """Yield pairs of integer ids and their keys, sorted by key, about `nbytes` at a time.

        The dictionary is unusable afterwards.
        """
        del self._slots
        places, step = self._places[: len(self)], max(1, nbytes * len(self) // (8 * int(self._used[1])))
        _kernels.sort(self._arena, places)
        for start in range(0, len(places), step):
            some = places[start : start + step]
            codes, offsets = np.empty(len(some), np.int32), np.empty(len(some) + 1, np.int64)
            _kernels.measure(self._arena, some, codes, offsets)
            _kernels.extract(self._arena, some, offsets, data := np.empty(offsets[-1], np.uint8))
            yield codes, Keys(offsets, data)
