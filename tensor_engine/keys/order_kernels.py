"""Compiled loops that compare keys. Keys arrive as ``(n, words)``, also when there is one word."""

import numpy as np
from numpy import uint64

from tensor_engine.keys.arrays import Array
from tensor_engine.keys.jit import inline, kernel, trailing_zeros

_SHORT = 16  # the longest stretch that insertion sort handles


@inline
def _less(left: Array, i: int, right: Array, j: int) -> bool:
    word = 0
    while word < left.shape[1] - 1 and left[i, word] == right[j, word]:
        word += 1
    return left[i, word] < right[j, word]


@inline
def _differ(left: Array, i: int, right: Array, j: int) -> bool:
    differ = False
    for word in range(left.shape[1]):
        differ |= left[i, word] != right[j, word]
    return differ


@kernel
def is_sorted(keys: Array) -> bool:
    i = 1
    while i < len(keys) and not _less(keys, i, keys, i - 1):
        i += 1
    return i >= len(keys)


@kernel
def extremes(keys: Array) -> tuple[int, int]:
    """The positions of the least and the greatest key."""
    least = greatest = 0
    for i in range(1, len(keys)):
        if _less(keys, i, keys, least):
            least = i
        if _less(keys, greatest, keys, i):
            greatest = i
    return least, greatest


@kernel
def locate(keys: Array, wanted: Array, positions: Array, found: Array) -> None:
    """Gallop from the last position, so that both few and many wanted keys are cheap."""
    low = 0
    for j in range(len(wanted)):
        high, step = low, 1
        while high < len(keys) and _less(keys, high, wanted, j):
            low = high + 1
            high += step
            step *= 2
        high = min(high, len(keys))
        while low < high:
            middle = (low + high) // 2
            if _less(keys, middle, wanted, j):
                low = middle + 1
            else:
                high = middle
        positions[j] = low
        found[j] = low < len(keys) and not _differ(keys, low, wanted, j)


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
def count_groups(keys: Array) -> int:
    count = 1
    if keys.shape[1] == 1:
        flat = keys.reshape(-1)
        later = flat[1:]
        for i in range(len(later)):
            count += later[i] != flat[i]
    else:
        for i in range(1, len(keys)):
            count += _differ(keys, i, keys, i - 1)
    return count


@kernel
def group_starts(keys: Array, starts: Array) -> None:
    """`starts` needs one element more than there are groups."""
    starts[0] = 0
    count = uint64(1)
    for i in range(1, len(keys)):
        starts[count] = i
        count += uint64(_differ(keys, i, keys, i - 1))


@kernel
def pack(keys: Array, word: int, shift: uint64, base: uint64, row_bits: uint64, packed: Array) -> None:
    """Put 64 bits of each key, from bit `shift` of `word` upward and less `base`, above its row number."""
    for i in range(len(keys)):
        window = uint64(keys[i, word]) >> shift
        if word and shift:
            window |= uint64(keys[i, word - 1]) << (uint64(64) - shift)
        packed[i] = ((window - base) << row_bits) | uint64(i)


@kernel
def unpack(packed: Array, base: uint64, row_bits: uint64, keys: Array) -> None:
    """Take whole 1-D keys back out of `packed`, which keeps the row numbers."""
    mask = (uint64(1) << row_bits) - uint64(1)
    for i in range(len(packed)):
        keys[i] = (packed[i] >> row_bits) + base
        packed[i] &= mask


@kernel
def _sort_rows(keys: Array, rows: Array) -> None:
    """A stable merge sort of `rows` by their keys."""
    for i in range(1, len(rows)):
        row, j = rows[i], i
        while j % _SHORT and _less(keys, row, keys, rows[j - 1]):
            rows[j] = rows[j - 1]
            j -= 1
        rows[j] = row
    width = _SHORT
    while width < len(rows):
        for start in range(0, len(rows) - width, 2 * width):
            right, stop = start + width, min(start + 2 * width, len(rows))
            if _less(keys, rows[right], keys, rows[right - 1]):
                left = rows[start:right].copy()
                taken, out = 0, start
                while taken < width:
                    if right < stop and _less(keys, rows[right], keys, left[taken]):
                        rows[out] = rows[right]
                        right += 1
                    else:
                        rows[out] = left[taken]
                        taken += 1
                    out += 1
        width *= 2


@kernel
def settle_ties(packed: Array, row_bits: uint64, keys: Array) -> None:
    """Reduce `packed` to row numbers, ordering by the whole key those whose packed bits are equal."""
    mask = (uint64(1) << row_bits) - uint64(1)
    rows = packed.view(np.int64)
    start = 0
    while start < len(packed):
        prefix, stop = packed[start] >> row_bits, start
        while stop < len(packed) and packed[stop] >> row_bits == prefix:
            packed[stop] &= mask
            stop += 1
        if stop - start > 1:
            _sort_rows(keys, rows[start:stop])
        start = stop


@kernel
def accumulate(keys: Array) -> None:
    """Turn differences back into keys, word by word and wrapping around."""
    if keys.shape[1] == 1:
        flat = keys.reshape(-1)
        total = uint64(0)
        for i in range(len(flat)):
            total += uint64(flat[i])
            flat[i] = total
    else:
        for i in range(1, len(keys)):
            for word in range(keys.shape[1]):
                keys[i, word] += keys[i - 1, word]
