"""A radix sort of keys of any width.

A long stretch is distributed by its leading bits into stretches that fit the cache. Such a stretch is sorted on
a few more leading bits than it takes to tell uniform keys apart, in two counting passes, and the keys that are
still out of order are settled by insertion. Bits are counted from each stretch's own least key, so that skew
costs further rounds only for the keys that are crowded.

A wide key is seen through a window of 64 bits, which moves down as the keys of a stretch come to share more.
"""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import bit_length, inline, kernel, subroutine
from tensor_engine.kernels.rows import copy_row, leading, less, ordered_up_to

CACHED = 2**17  # This is the longest stretch that is sorted without being distributed first.
_BUCKET_BITS = 13  # Distribution aims at stretches of two to the power of this many keys.
_FAN_BITS = 9
_DIGIT_BITS = 11
_SHORT = 32  # This is the longest stretch that insertion handles.
_COARSE = 8  # A range of fewer bits than this says too little about the bits below it.


@inline
def _seen(keys: Array, i: int, width: Any, lowest: int, base: uint64) -> uint64:
    """Return the 64 bits of key `i` from bit `lowest` upward, less `base`."""
    lowest *= len(width) > 1  # This lets the compiler see that it is 0 for keys of one word.
    return leading(keys, i, width, len(width) - 1 - (lowest >> 6), uint64(lowest & 63), base)


@subroutine
def _fit(keys: Array, width: Any, lowest: int, base: uint64) -> tuple[int, uint64, int]:
    """Return the lowest window that holds the range of the keys: its lowest bit, its base, and the bits in use."""
    while True:
        least, greatest = ~uint64(0), uint64(0)
        for i in range(len(keys) // len(width)):
            seen = _seen(keys, i, width, lowest, base)
            least, greatest = min(least, seen), max(greatest, seen)
        bits = int(np.int64(bit_length(greatest - least)))
        step = min(lowest, 63, 64 - bits)
        lowest, base = lowest - step, (base + least) << uint64(step)
        if bits >= _COARSE or not step:
            return lowest, base, bits + step


@inline
def _insert(keys: Array, width: Any, start: int, stop: int) -> None:
    for i in range(start + 1, stop):
        j = i
        while j > start and less(keys, j, keys, j - 1, width):
            for word in range(j * len(width), (j + 1) * len(width)):
                here, before = uint64(word), uint64(word - len(width))
                keys[here], keys[before] = keys[before], keys[here]
            j -= 1


@inline
def _to_starts(counts: Array) -> None:
    total = 0
    for digit in range(len(counts)):
        counts[digit], total = total, total + counts[digit]


@subroutine
def _count_two(
    keys: Array, width: Any, lower: Array, upper: Array, lowest: int, base: uint64, shift: uint64, size: uint64
) -> None:
    """Write to `lower` and `upper` where the keys of each digit start, for two digits of `size` bits."""
    mask = uint64(len(lower) - 1)
    lower[:] = 0
    upper[:] = 0
    for i in range(len(keys) // len(width)):
        digits = _seen(keys, i, width, lowest, base) >> shift
        lower[digits & mask] += 1
        upper[digits >> size] += 1
    _to_starts(lower)
    _to_starts(upper)


@subroutine
def _scatter(source: Array, target: Array, width: Any, starts: Array, lowest: int, base: uint64, shift: uint64) -> None:
    """Copy keys to `target` in the order of one digit. Each of `starts` is left at the end of its digit's keys."""
    mask = uint64(len(starts) - 1)
    for i in range(len(source) // len(width)):
        digit = (_seen(source, i, width, lowest, base) >> shift) & mask
        place = starts[digit]
        copy_row(source, i, target, place, width)
        starts[digit] = place + 1


@kernel
def radix_sort(keys: Array, width: Any, spare: Array) -> None:
    """Sort fewer than 2**32 keys in place. `spare` must be as long as `keys`, unless there are at most `CACHED`."""
    words = len(width)
    middle = np.empty(min(len(keys), CACHED * words), keys.dtype)
    tables = np.empty((2, 1 << _DIGIT_BITS), np.uint32)
    # Each stretch that waits has its bounds, whether it lies in `spare`, and its window.
    waiting = [(0, len(keys) // words, False, 64 * words - 64, uint64(0))]
    while waiting:
        start, stop, moved, lowest, base = waiting.pop()
        home = keys[start * words : stop * words]
        source = spare[start * words : stop * words] if moved else home
        count, ordered = stop - start, ordered_up_to(source, width, 1)
        if ordered == count or count <= _SHORT:
            for i in range(len(home) * moved):
                home[uint64(i)] = source[uint64(i)]
            _insert(home, width, 0, count * (ordered < count))
            continue
        lowest, base, bits = _fit(source, width, lowest, base)
        count_bits = int(np.int64(bit_length(uint64(count))))

        if count > CACHED:
            fan = min(_FAN_BITS, count_bits - _BUCKET_BITS + 2, bits)
            ends, shift = tables[0, : 1 << fan], uint64(bits - fan)
            ends[:] = 0
            for i in range(count):
                ends[_seen(source, i, width, lowest, base) >> shift] += 1
            _to_starts(ends)
            _scatter(source, home if moved else spare[start * words : stop * words], width, ends, lowest, base, shift)
            stop = start
            for end in ends:
                if start + end > stop:
                    waiting.append((stop, start + end, not moved, lowest, base))
                    stop = start + end
            continue

        size = min(_DIGIT_BITS, (count_bits + 7) // 2, (bits + 1) // 2)
        shift = uint64(max(0, bits - 2 * size))
        lower, upper = tables[0, : 1 << size], tables[1, : 1 << size]
        _count_two(source, width, lower, upper, lowest, base, shift, uint64(size))
        _scatter(source, middle, width, lower, lowest, base, shift)
        _scatter(middle[: len(home)], home, width, upper, lowest, base, shift + uint64(size))
        i = ordered_up_to(home, width, 1) if shift or lowest else count
        while i < count:  # Keys can still be out of order among those whose leading bits are equal.
            digits, first = _seen(home, i, width, lowest, base) >> shift, i - 1
            while first and _seen(home, first - 1, width, lowest, base) >> shift == digits:
                first -= 1
            while i < count and _seen(home, i, width, lowest, base) >> shift == digits:
                i += 1
            if i - first <= _SHORT:
                _insert(home, width, first, i)
            else:
                waiting.append((start + first, start + i, False, lowest, base))
            i = ordered_up_to(home, width, i)
