"""Reading, building and searching key arrays of any width."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule, address_of

_kernels = LazyModule("tensor_engine.kernels.order")


def flat_rows(array: Array) -> tuple[Array, Any]:
    """Return a vector or matrix flattened, and a *width*: a dummy sequence whose length is that of a row.

    This is how compiled kernels take keys. Short widths are tuples. A tuple's length is part of its type, so kernels
    are compiled for the usual widths without an inner loop.
    """
    length = array.shape[1] if array.ndim == 2 else 1
    return array.reshape(-1), (0,) * length if length <= 2 else np.empty(length, np.uint8)


def low_words(keys: Array) -> Array:
    """Return the lowest 64 bits of each key. Wider keys are rows of uint64, with the most significant first."""
    return keys if keys.ndim == 1 else keys[:, -1]


def key_at(keys: Array, position: int) -> int:
    if keys.ndim == 1:
        return keys.item(position)
    key = 0
    for word in keys[position].tolist():
        key = key << 64 | word
    return key


def to_keys(values: Sequence[int], words: int) -> Array:
    """Return a uint64 array in which each non-negative int is a row of `words` parts, most significant first."""
    data = b"".join(value.to_bytes(8 * words) for value in values)
    return np.frombuffer(data, ">u8").astype(np.uint64).reshape(-1, words)


def first_at_least(keys: Array, bound: int) -> int:
    """Return the position of the first of the sorted `keys` that is not below `bound`, which may be any int.

    NumPy's search would compare a Python int as a float. It would also let go of the GIL, and getting that back from
    another thread takes longer than the search.
    """
    if bound <= 0:
        return 0
    if keys.ndim == 1:
        return bisect.bisect_left(range(len(keys)), bound, key=keys.item)
    shifts = range(64 * keys.shape[1] - 64, -1, -64)
    words = [bound >> shifts[0], *(bound >> shift & 2**64 - 1 for shift in shifts[1:])]
    return bisect.bisect_left(keys, words, key=np.ndarray.tolist)


def locate(keys: Array, wanted: Array) -> tuple[Array, Array]:
    """Return where each of `wanted` belongs among `keys`, and whether it is there. Both must be sorted."""
    positions = np.empty(len(wanted), np.int64)
    found = np.empty(len(wanted), np.bool_)
    _kernels.locate(*flat_rows(np.ascontiguousarray(keys)), np.ascontiguousarray(wanted).reshape(-1), positions, found)
    return positions, found


def search(keys: Array, wanted: Array) -> Array:
    """Return where each of a few sorted keys, `wanted`, belongs among the sorted `keys`. The GIL is not released."""
    positions = np.empty(len(wanted), np.int64)
    _kernels.search(*flat_rows(keys), wanted.reshape(-1), positions)
    return positions


def join_slices(addresses: Array, starts: Array, stops: Array, like: Array) -> Array:
    """Copy slices of the contiguous arrays at `addresses` end to end, into a new array.

    All arrays have the type and row shape of `like`. The bounds must be int64, in order, and within their arrays. NumPy
    would release the GIL for each slice, and getting it back takes longer than copying a short one.
    """
    joined = np.empty((int((stops - starts).sum()), *like.shape[1:]), like.dtype)
    if joined.nbytes:
        _kernels.join_slices(addresses, starts, stops, joined.nbytes // len(joined), joined.reshape(-1).view(np.uint8))
    return joined


class Joiner:
    """Joins slices of many arrays, which have the same row shape, end to end."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        dtype, row = np.result_type(*{array.dtype for array in arrays}), arrays[0].shape[1:]
        assert not dtype.hasobject and all(array.shape[1:] == row for array in arrays)
        self._arrays = [np.ascontiguousarray(array, dtype) for array in arrays]  # This list keeps the addresses valid.
        self._addresses = np.array(list(map(address_of, self._arrays)), np.intp)

    def join(self, starts: Array, stops: Array, owners: Array | slice = slice(None)) -> Array:
        """Return the slices from `starts` to `stops`, end to end.

        `owners` has the number of each slice's array. By default there is one slice of each array in turn.
        """
        return join_slices(self._addresses[owners], starts, stops, self._arrays[0])


def differences(keys: Array) -> Array:
    """Delta-encode keys: keep the first, and subtract from each later word that of the key before, wrapping around."""
    steps = np.empty(keys.shape, keys.dtype)
    steps[:1] = keys[:1]
    np.subtract(keys[1:], keys[:-1], out=steps[1:])
    return steps


def accumulate(steps: Array) -> None:
    """Turn delta-encoded keys back into keys, in place, by a running sum. The array must be contiguous."""
    _kernels.accumulate(*flat_rows(steps))
