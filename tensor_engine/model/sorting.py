"""Sorting and grouping keys in memory."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.keys import flat_rows, key_at

_kernels = LazyModule("tensor_engine.kernels.order")
_radix = LazyModule("tensor_engine.kernels.radix")

_RADIX_LEAST = 2**13
_SAMPLE = 128
_BITMAP_BITS = 2**23  # a larger bitmap would not stay in the cache
_DIGIT_BITS = 11  # that tell buckets apart
_BUCKETS = 255  # any two neighbours are longer together than one may be


def is_sorted(keys: Array) -> bool:
    return _kernels.is_sorted(*flat_rows(keys))


def sort_keys(keys: Array, spare: Array | None = None) -> Array:
    """The keys in order. `keys` may be overwritten, and so may `spare`, which is like them."""
    keys = np.ascontiguousarray(keys)
    if keys.ndim == 2 or (_RADIX_LEAST <= len(keys) < 2**32 and _is_spread(keys)):
        spare = np.empty(keys.size * (len(keys) > _radix.CACHED), keys.dtype) if spare is None else spare
        _radix.radix_sort(*flat_rows(keys), spare.reshape(-1))
    else:
        keys.sort()
    return keys


def _is_spread(keys: Array) -> bool:
    """Whether the keys lie evenly enough over their range for a radix sort to beat NumPy's."""
    sample = np.sort(keys[:: len(keys) // _SAMPLE])
    usual_gap = int(np.sort(np.diff(sample))[len(sample) // 2])
    return usual_gap * len(sample) * 64 > int(sample[-1] - sample[0])


def sort_distinct(keys: Array, spare: Array | None = None) -> Array:
    """As `sort_keys`, but only the distinct ones. There must be some."""
    keys = np.ascontiguousarray(keys)
    if is_sorted(keys):
        return drop_repeats(keys)
    if keys.ndim == 1 and len(keys) <= _BITMAP_BITS:
        low, high = _extremes(keys)
        if (span := high - low) < min(_BITMAP_BITS, 32 * len(keys)):
            return keys[: _kernels.sort_by_bitmap(keys, np.uint64(low), np.zeros(span // 64 + 1, np.uint64))]
    return drop_repeats(sort_keys(keys, spare))


def stable_order(keys: Array) -> tuple[Array, Array]:
    """The non-empty `keys` in order, and the int64 row that each came from. `keys` may be overwritten.

    Each key is packed above its row number in one word, which sorts many times faster than `argsort` and
    is stable. If the keys' range leaves too few bits for that, their leading bits are packed, and the
    rest is consulted only where those tie.
    """
    row_bits = max(1, (len(keys) - 1).bit_length())
    word, shift, base = _window(keys, 64 - row_bits)
    packed, bits = np.empty(len(keys), np.uint64), np.uint64(row_bits)
    _kernels.pack(*flat_rows(keys), word, shift, base, bits, packed)
    rows = sort_keys(packed).view(np.int64)
    if keys.ndim == 1 and not shift:
        _kernels.unpack(packed, base, bits, keys)
        return keys, rows
    _kernels.settle_ties(packed, bits, *flat_rows(keys))
    return take(keys, rows), rows


def distribute(arrays: Sequence[Array], targets: Sequence[Array], length: int) -> list[slice]:
    """Copy the rows of `arrays`, whose first is the keys, into buckets of `targets`. All must be contiguous.

    The buckets are ascending key ranges of about `length` rows, within which rows keep their order. One may be
    longer where keys are crowded, but there are two or more unless all keys are equal.
    """
    keys = arrays[0]
    most = max(min(length, len(keys) - 1), -(-len(keys) // (_BUCKETS // 2)))
    buckets = np.empty(len(keys), np.uint8)
    lengths = _kernels.choose_buckets(*flat_rows(keys), *_window(keys, _DIGIT_BITS), 2**_DIGIT_BITS, most, buckets)
    edges = [0, *itertools.accumulate(lengths.tolist())]
    for source, target in zip(arrays, targets, strict=True):
        if source.nbytes:
            _kernels.scatter(*_raw_rows(source), buckets, np.array(edges), _raw_rows(target)[0])
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def take(array: Array, rows: Array) -> Array:
    """As NumPy's, for a contiguous array and int64 `rows` that are known to be in range. It fetches rows ahead."""
    taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
    if taken.nbytes:
        _kernels.take(*_raw_rows(array), rows, _raw_rows(taken)[0])
    return taken


def _raw_rows(array: Array) -> tuple[Array, Any]:
    """`flat_rows` of the bytes, in the widest unsigned type, so that few kernels serve all types."""
    return flat_rows(array.reshape(len(array), -1).view(f"u{math.gcd(8, array.nbytes // len(array))}"))


def _extremes(keys: Array) -> tuple[int, int]:
    least, greatest = _kernels.extremes(*flat_rows(keys))
    return key_at(least[None], 0), key_at(greatest[None], 0)


def _window(keys: Array, bits: int) -> tuple[int, np.uint64, np.uint64]:
    """The word and the bit at which to cut the keys, and what to subtract, so that what is above fits `bits`."""
    low, high = _extremes(keys)
    dropped = max(0, (high - low).bit_length() - bits)
    if ((high >> dropped) - (low >> dropped)) >> bits:
        dropped += 1
    words = keys.size // len(keys)
    return words - 1 - dropped // 64, np.uint64(dropped % 64), np.uint64((low >> dropped) % 2**64)


def group_starts(keys: Array) -> Array | None:
    """Where each stretch of equal keys starts, or None if no key equals its neighbour."""
    if len(keys) < 2 or (count := _kernels.count_groups(*flat_rows(keys))) == len(keys):
        return None
    starts = np.empty(count + 1, np.int64)
    _kernels.group_starts(*flat_rows(keys), starts)
    return starts[:count]


def stretches(keys: Array) -> tuple[Array, Array]:
    """The distinct ones of some sorted keys, and where each one's stretch starts, followed by the end."""
    starts = group_starts(keys)
    if starts is None:
        return keys, np.arange(len(keys) + 1)
    return keys.take(starts, axis=0), np.append(starts, len(keys))


def drop_repeats(keys: Array) -> Array:
    """The distinct ones of the sorted, non-empty, contiguous `keys`, which may be overwritten."""
    count = _kernels.drop_repeats(*flat_rows(keys))
    return keys if count == len(keys) else keys[:count]
