"""Compiled loops that compare keys. Keys of any width arrive as `flat_rows` gives them."""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.keys.arrays import Array
from tensor_engine.keys.jit import brief_kernel, inline, kernel, prefetch, trailing_zeros

_SHORT = 16  # the longest stretch that insertion sort handles
_AHEAD = 24  # rows that are asked of the memory before they are needed


@inline
def _less(left: Array, i: int, right: Array, j: int, width: Any) -> bool:
    less = False
    for word in range(len(width) - 1, -1, -1):
        one, other = left[uint64(i * len(width) + word)], right[uint64(j * len(width) + word)]
        less = (one < other) | ((one == other) & less)
    return less


@inline
def _differ(left: Array, i: int, right: Array, j: int, width: Any) -> bool:
    differ = False
    for word in range(len(width)):
        differ |= left[uint64(i * len(width) + word)] != right[uint64(j * len(width) + word)]
    return differ


@kernel
def is_sorted(keys: Array, width: Any) -> bool:
    i, count = 1, len(keys) // len(width)
    while i < count and not _less(keys, i, keys, i - 1, width):
        i += 1
    return i >= count


@kernel
def extremes(keys: Array, width: Any) -> tuple[Array, Array]:
    """The words of the least and of the greatest key."""
    least, greatest = keys[: len(width)].copy(), keys[: len(width)].copy()
    if len(width) == 1:
        low = high = keys[0]
        for i in range(len(keys)):
            low, high = min(low, keys[uint64(i)]), max(high, keys[uint64(i)])
        least[0], greatest[0] = low, high
        return least, greatest
    for i in range(1, len(keys) // len(width)):
        if _less(keys, i, least, 0, width):
            for word in range(len(width)):
                least[word] = keys[uint64(i * len(width) + word)]
        elif _less(greatest, 0, keys, i, width):
            for word in range(len(width)):
                greatest[word] = keys[uint64(i * len(width) + word)]
    return least, greatest


@inline
def _bisect(keys: Array, low: int, high: int, wanted: Array, j: int, width: Any) -> int:
    while low < high:
        middle = (low + high) // 2
        if _less(keys, middle, wanted, j, width):
            low = middle + 1
        else:
            high = middle
    return low


@brief_kernel
def search(keys: Array, width: Any, wanted: Array, positions: Array) -> None:
    for j in range(len(positions)):
        positions[j] = _bisect(keys, 0, len(keys) // len(width), wanted, j, width)


@kernel
def locate(keys: Array, width: Any, wanted: Array, positions: Array, found: Array) -> None:
    """Gallop from the last position, so that both few and many wanted keys are cheap."""
    low, count = 0, len(keys) // len(width)
    for j in range(len(positions)):
        high, step = low, 1
        while high < count and _less(keys, high, wanted, j, width):
            low = high + 1
            high += step
            step *= 2
        positions[j] = low = _bisect(keys, low, min(high, count), wanted, j, width)
        found[j] = low < count and not _differ(keys, low, wanted, j, width)


@kernel
def drop_repeats(keys: Array) -> int:
    """Move the distinct keys of a sorted, non-empty 1-D array to its front, and count them."""
    count, last = uint64(1), keys[0]
    for key in keys[1:]:
        keys[count] = key
        count += uint64(key != last)
        last = key
    return int(count)


@kernel
def sort_by_bitmap(keys: Array, low: uint64, bitmap: Array) -> int:
    """As sorting and then `drop_repeats`. `bitmap` is clear, and has a bit for each key from `low` on."""
    for i in range(len(keys)):
        bit = uint64(keys[i]) - low
        bitmap[bit >> uint64(6)] |= uint64(1) << (bit & uint64(63))
    count = uint64(0)
    for word in bitmap:
        while word:
            keys[count] = low + trailing_zeros(word)
            word &= word - uint64(1)
            count += uint64(1)
        low += uint64(64)
    return int(count)


@kernel
def count_groups(keys: Array, width: Any) -> int:
    count, later = 1, keys[len(width) :]
    for i in range(len(later) // len(width)):
        count += _differ(later, i, keys, i, width)
    return count


@kernel
def group_starts(keys: Array, width: Any, starts: Array) -> None:
    """`starts` needs one element more than there are groups."""
    starts[0] = 0
    count = uint64(1)
    for i in range(1, len(keys) // len(width)):
        starts[count] = i
        count += uint64(_differ(keys, i, keys, i - 1, width))


@inline
def _leading(keys: Array, i: int, width: Any, word: int, shift: uint64, base: uint64) -> uint64:
    """64 bits of a key, from bit `shift` of `word` upward, less `base`."""
    if len(width) == 1:
        return (uint64(keys[uint64(i)]) >> shift) - base
    bits = uint64(keys[uint64(i * len(width) + word)]) >> shift
    if word and shift:
        bits |= uint64(keys[uint64(i * len(width) + word - 1)]) << (uint64(64) - shift)
    return bits - base


@kernel
def pack(keys: Array, width: Any, word: int, shift: uint64, base: uint64, row_bits: uint64, packed: Array) -> None:
    """Put each key's leading bits above its row number."""
    for i in range(len(packed)):
        packed[i] = (_leading(keys, i, width, word, shift, base) << row_bits) | uint64(i)


@kernel
def choose_buckets(
    keys: Array, width: Any, word: int, shift: uint64, base: uint64, digits: int, most: int, buckets: Array
) -> Array:
    """Number the bucket of each key, whose leading bits are a digit below `digits`, and count each bucket's keys.

    A bucket has consecutive digits. It has more than `most` keys only if it has one digit.
    """
    counts, of_digit, lengths = np.zeros(digits, np.int64), np.empty(digits, np.uint8), np.zeros(256, np.int64)
    for i in range(len(buckets)):
        counts[_leading(keys, i, width, word, shift, base)] += 1
    bucket = 0
    for digit in range(digits):
        if counts[digit] and lengths[bucket] and lengths[bucket] + counts[digit] > most:
            bucket += 1
        of_digit[digit] = bucket
        lengths[bucket] += counts[digit]
    for i in range(len(buckets)):
        buckets[i] = of_digit[_leading(keys, i, width, word, shift, base)]
    return lengths[: bucket + 1]


@kernel
def scatter(source: Array, width: Any, buckets: Array, places: Array, target: Array) -> None:
    """Copy each row to the next place of its bucket. `places` has the first ones, and is used up."""
    for i in range(len(buckets)):
        place = places[buckets[i]]
        places[buckets[i]] = place + 1
        for word in range(len(width)):
            target[uint64(place * len(width) + word)] = source[uint64(i * len(width) + word)]


@kernel
def take(source: Array, width: Any, rows: Array, target: Array) -> None:
    for i in range(len(rows)):
        prefetch(source, uint64(rows[uint64(min(i + _AHEAD, len(rows) - 1))] * len(width)))
        for word in range(len(width)):
            target[uint64(i * len(width) + word)] = source[uint64(rows[uint64(i)] * len(width) + word)]


@kernel
def unpack(packed: Array, base: uint64, row_bits: uint64, keys: Array) -> None:
    """Take whole 1-D keys back out of `packed`, which keeps the row numbers."""
    mask = (uint64(1) << row_bits) - uint64(1)
    for i in range(len(packed)):
        keys[i] = (packed[i] >> row_bits) + base
        packed[i] &= mask


@kernel
def _sort_rows(keys: Array, width: Any, rows: Array) -> None:
    """A stable merge sort of `rows` by their keys."""
    for i in range(1, len(rows)):
        row, j = rows[i], i
        while j % _SHORT and _less(keys, row, keys, rows[j - 1], width):
            rows[j] = rows[j - 1]
            j -= 1
        rows[j] = row
    half = _SHORT
    while half < len(rows):
        for start in range(0, len(rows) - half, 2 * half):
            right, stop = start + half, min(start + 2 * half, len(rows))
            if _less(keys, rows[right], keys, rows[right - 1], width):
                left = rows[start:right].copy()
                taken, out = 0, start
                while taken < half:
                    if right < stop and _less(keys, rows[right], keys, left[taken], width):
                        rows[out] = rows[right]
                        right += 1
                    else:
                        rows[out] = left[taken]
                        taken += 1
                    out += 1
        half *= 2


@kernel
def settle_ties(packed: Array, row_bits: uint64, keys: Array, width: Any) -> None:
    """Reduce `packed` to row numbers, ordering by the whole key those whose packed bits are equal."""
    mask = (uint64(1) << row_bits) - uint64(1)
    rows = packed.view(np.int64)
    start, prefix = 0, packed[0] >> row_bits
    for i in range(len(packed)):
        word = packed[uint64(i)]
        if word >> row_bits != prefix:
            if i - start > 1:
                _sort_rows(keys, width, rows[start:i])
            start, prefix = i, word >> row_bits
        packed[uint64(i)] = word & mask
    _sort_rows(keys, width, rows[start:])


@kernel
def accumulate(keys: Array, width: Any) -> None:
    """Turn differences back into keys, word by word and wrapping around."""
    for word in range(len(width)):
        total = uint64(0)
        for i in range(len(keys) // len(width)):
            total += uint64(keys[uint64(i * len(width) + word)])
            keys[uint64(i * len(width) + word)] = total
