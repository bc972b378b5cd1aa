"""Sorting and grouping keys in memory."""

import numpy as np

from tensor_engine.keys.arrays import Array, as_words, key_at
from tensor_engine.keys.lazy import LazyModule

_kernels = LazyModule("tensor_engine.keys.order_kernels")
_radix = LazyModule("tensor_engine.keys.radix_kernels")

_RADIX_LEAST = 2**13
_SAMPLE = 128
_BITMAP_BITS = 2**23  # a larger bitmap would not stay in the cache


def is_sorted(keys: Array) -> bool:
    return _kernels.is_sorted(as_words(keys))


def sort_keys(keys: Array) -> Array:
    """The keys in order. `keys` may be overwritten."""
    if keys.ndim == 2:
        return stable_order(keys)[0]
    if keys.itemsize == 8 and _RADIX_LEAST <= len(keys) < 2**32 and _is_spread(keys):
        _radix.radix_sort(keys, np.empty(len(keys) if len(keys) > _radix.CACHED else 0, keys.dtype))
    else:
        keys.sort()
    return keys


def _is_spread(keys: Array) -> bool:
    """Whether the keys lie evenly enough over their range for a radix sort to beat NumPy's."""
    sample = np.sort(keys[:: len(keys) // _SAMPLE])
    usual_gap = int(np.sort(np.diff(sample))[len(sample) // 2])
    return usual_gap * len(sample) * 64 > int(sample[-1] - sample[0])


def sort_distinct(keys: Array) -> Array:
    """The distinct ones of the non-empty `keys`, in order. `keys` may be overwritten."""
    if is_sorted(keys):
        return drop_repeats(keys)
    if keys.ndim == 1 and len(keys) <= _BITMAP_BITS:
        low = keys.min()
        if (span := int(keys.max() - low)) < min(_BITMAP_BITS, 32 * len(keys)):
            return keys[: _kernels.sort_by_bitmap(keys, np.uint64(low), np.zeros(span // 64 + 1, np.uint64))]
    return drop_repeats(sort_keys(keys))


def stable_order(keys: Array) -> tuple[Array, Array]:
    """The non-empty `keys` in order, and the int64 row that each came from. `keys` may be overwritten.

    Each key is packed above its row number in one word, which sorts many times faster than `argsort` and
    is stable. If the keys' range leaves too few bits for that, their leading bits are packed, and the
    rest is consulted only where those tie.
    """
    words = as_words(keys)
    if keys.ndim == 1:
        low, high = int(keys.min()), int(keys.max())
    else:
        low, high = (key_at(keys, position) for position in _kernels.extremes(keys))
    row_bits = max(1, (len(keys) - 1).bit_length())
    dropped = max(0, (high - low).bit_length() + row_bits - 64)
    if ((high >> dropped) - (low >> dropped)) >> (64 - row_bits):
        dropped += 1
    base, bits = np.uint64((low >> dropped) % 2**64), np.uint64(row_bits)

    packed = np.empty(len(keys), np.uint64)
    _kernels.pack(words, words.shape[1] - 1 - dropped // 64, np.uint64(dropped % 64), base, bits, packed)
    rows = sort_keys(packed).view(np.int64)
    if keys.ndim == 1 and not dropped:
        _kernels.unpack(packed, base, bits, keys)
        return keys, rows
    _kernels.settle_ties(packed, bits, words)
    return keys.take(rows, axis=0), rows


def group_starts(keys: Array) -> Array | None:
    """Where each stretch of equal keys starts, or None if no key equals its neighbour."""
    if len(keys) < 2 or (count := _kernels.count_groups(as_words(keys))) == len(keys):
        return None
    starts = np.empty(count + 1, np.int64)
    _kernels.group_starts(as_words(keys), starts)
    return starts[:count]


def drop_repeats(keys: Array) -> Array:
    """The distinct ones of the sorted `keys`, which may be overwritten."""
    if keys.ndim == 1 and len(keys):
        return keys[: _kernels.drop_repeats(keys)]
    starts = group_starts(keys)
    return keys if starts is None else keys.take(starts, axis=0)
