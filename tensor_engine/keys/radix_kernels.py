"""A radix sort of unsigned words.

A long stretch is distributed by its leading bits into stretches that fit the cache. Such a stretch is sorted on
a few more leading bits than it takes to tell uniform words apart, in two counting passes, and the words that are
still out of order are settled by insertion. Bits are counted from each stretch's own least word, so that skew
costs further rounds only for the words that are crowded.
"""

import numpy as np
from numpy import uint64

from tensor_engine.keys.arrays import Array
from tensor_engine.keys.jit import inline, kernel

CACHED = 2**17  # the longest stretch that is sorted without being distributed first
_BUCKET_BITS = 13  # distribution aims at stretches of this many bits in length
_FAN_BITS = 9
_DIGIT_BITS = 11
_SHORT = 32  # the longest stretch that insertion handles


@inline
def _bit_length(value: uint64) -> int:
    bits = 0
    while value:
        value >>= uint64(1)
        bits += 1
    return bits


@inline
def _insert(words: Array, start: int, stop: int) -> None:
    for i in range(start + 1, stop):
        word, j = words[uint64(i)], i
        while j > start and word < words[uint64(j - 1)]:
            words[uint64(j)] = words[uint64(j - 1)]
            j -= 1
        words[uint64(j)] = word


@inline
def _to_starts(counts: Array) -> None:
    total = 0
    for digit in range(len(counts)):
        counts[digit], total = total, total + counts[digit]


@inline
def _scatter(source: Array, target: Array, starts: Array, low: uint64, shift: uint64) -> None:
    """Leaves each of `starts` at the end of its digit's words."""
    mask = uint64(len(starts) - 1)
    for i in range(len(source)):
        word = source[uint64(i)]
        digit = ((uint64(word) - low) >> shift) & mask
        place = starts[digit]
        target[place] = word
        starts[digit] = place + 1


@kernel
def radix_sort(words: Array, spare: Array) -> None:
    """Sort fewer than 2**32 words in place. `spare` is as long, unless they are at most `CACHED`."""
    middle = np.empty(min(len(words), CACHED), words.dtype)
    tables = np.empty((2, 1 << _DIGIT_BITS), np.uint32)
    waiting = [(0, len(words), False)]  # stretches, and whether each is in `spare`
    while waiting:
        start, stop, moved = waiting.pop()
        home = words[start:stop]
        source = spare[start:stop] if moved else home
        count, ordered = stop - start, 1
        while ordered < count and source[uint64(ordered - 1)] <= source[uint64(ordered)]:
            ordered += 1
        if ordered == count or count <= _SHORT:
            for i in range(count * moved):
                home[uint64(i)] = source[uint64(i)]
            _insert(home, 0, count * (ordered < count))
            continue
        least = greatest = source[0]
        for i in range(count):
            least, greatest = min(least, source[uint64(i)]), max(greatest, source[uint64(i)])
        low, count_bits = uint64(least), _bit_length(uint64(count))
        bits = _bit_length(uint64(greatest) - low)

        if count > CACHED:
            fan = min(_FAN_BITS, count_bits - _BUCKET_BITS + 2, bits)
            ends, shift = tables[0, : 1 << fan], uint64(bits - fan)
            ends[:] = 0
            for i in range(count):
                ends[(uint64(source[uint64(i)]) - low) >> shift] += 1
            _to_starts(ends)
            _scatter(source, home if moved else spare[start:stop], ends, low, shift)
            stop = start
            for end in ends:
                if start + end > stop:
                    waiting.append((stop, start + end, not moved))
                    stop = start + end
            continue

        width = min(_DIGIT_BITS, (count_bits + 7) // 2, (bits + 1) // 2)
        shift = uint64(max(0, bits - 2 * width))
        lower, upper, mask = tables[0, : 1 << width], tables[1, : 1 << width], uint64((1 << width) - 1)
        lower[:] = 0
        upper[:] = 0
        for i in range(count):
            digits = (uint64(source[uint64(i)]) - low) >> shift
            lower[digits & mask] += 1
            upper[digits >> uint64(width)] += 1
        _to_starts(lower)
        _to_starts(upper)
        _scatter(source, middle, lower, low, shift)
        _scatter(middle[:count], home, upper, low, shift + uint64(width))
        i = 1 if shift else count
        while i < count:
            if home[uint64(i)] < home[uint64(i - 1)]:  # among words whose leading bits are equal
                leading, first = (uint64(home[i]) - low) >> shift, i - 1
                while first and (uint64(home[first - 1]) - low) >> shift == leading:
                    first -= 1
                while i < count and (uint64(home[i]) - low) >> shift == leading:
                    i += 1
                if i - first <= _SHORT:
                    _insert(home, first, i)
                else:
                    waiting.append((start + first, start + i, False))
            i += 1
