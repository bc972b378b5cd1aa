"""Compiled loops that number distinct strings of bytes, and sort them.

The strings lie in an *arena* of words: one with a string's code above its length, and then its bytes, padded with
zeros. A *slot* of the hash table is zero, or has 32 bits of a string's hash above its place in the arena.
"""

from typing import Any

import numpy as np
from numba import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch, viewed, word_at

_LOW = np.uint64(2**32 - 1)
_HALF = np.uint64(32)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_1, _8 = np.uint64(1), np.uint64(8)
_AHEAD = np.uint64(64)  # The slots of this many strings, and then their places in the arena, are fetched side by side.
_FEW = 24  # This many strings or fewer are sorted by insertion.


@inline
def _trimmed(word: Any, skipped: Any, count: Any) -> Any:
    """Return a 64-bit word without its `skipped` lowest bytes, cut to at most `count` bytes.

    This extracts the end of a string, where the word had to be read early so as not to pass the end of the data.
    """
    return word >> _8 * skipped & ~uint64(0) >> _8 * (_8 - min(count, _8))


@kernel
def encode(
    offsets: Array, data: Array, slots: Array, arena: Array, places: Array, used: Array, adds: bool, codes: Array
) -> None:
    """Look up strings in a hash table, and write the integer id (the *code*) of each to `codes`.

    String i is ``data[offsets[i]:offsets[i + 1]]``. A new string gets the next code if `adds` is set, and otherwise -1.
    `slots` is the table, the buffer `arena` holds the known strings, and `places` has each code's position in it. They
    must have room for all strings. `used` has the number of codes and that of the arena's words.

    `data` has at least eight bytes. No array is passed to a helper, since counting its references would take longer
    than the search.
    """
    size, last, hashes = uint64(len(slots)), uint64(len(data) - 8), np.empty(_AHEAD, np.uint64)
    count, end, total = uint64(used[0]), uint64(used[1]), uint64(len(codes))
    for first in range(uint64(0), total, _AHEAD):
        some = min(_AHEAD, total - first)
        for i in range(some):
            at, stop = uint64(offsets[first + i]), uint64(offsets[first + i + _1])
            state = (stop - at) * _ODD
            while at < stop:
                state = (state ^ _trimmed(word_at(data, min(at, last)), at - min(at, last), stop - at)) * _ODD
                state, at = state ^ state >> _HALF, at + _8
            hashes[i] = state * _ODD >> _HALF
            prefetch(slots, hashes[i] * size >> _HALF)
        for i in range(some):
            slot = hashes[i] * size >> _HALF
            slot = slot if slots[slot] >> _HALF == hashes[i] else min(slot + _1, size - _1)
            prefetch(arena, slots[slot] & _LOW)
            prefetch(arena, (slots[slot] & _LOW) + _1 + _1)
        for i in range(some):
            start, stop = uint64(offsets[first + i]), uint64(offsets[first + i + _1])
            slot, code = hashes[i] * size >> _HALF, -1
            while code < 0 and slots[slot]:
                place, at = slots[slot] & _LOW, start
                if slots[slot] >> _HALF == hashes[i] and arena[place] & _LOW == stop - start:
                    code, differing = int64(arena[place] >> _HALF), uint64(0)
                    while at < stop:
                        word = _trimmed(word_at(data, min(at, last)), at - min(at, last), stop - at)
                        differing, place, at = differing | word ^ arena[place + _1], place + _1, at + _8
                    code = -1 if differing else code
                slot = slot + _1 if slot + _1 < size else uint64(0)
            if code < 0 and adds:
                slots[slot], places[count], arena[end] = hashes[i] << _HALF | end, end, count << _HALF | stop - start
                code, count, end, at = int64(count), count + _1, end + _1, start
                while at < stop:
                    arena[end] = _trimmed(word_at(data, min(at, last)), at - min(at, last), stop - at)
                    end, at = end + _1, at + _8
            codes[first + i] = code
    if adds:
        used[0], used[1] = count, end


@kernel
def rehash(old: Array, new: Array) -> None:
    size = uint64(len(new))
    for found in old:
        if found:
            slot = (found >> _HALF) * size >> _HALF
            while new[slot]:
                slot = slot + uint64(1) if slot + uint64(1) < size else uint64(0)
            new[slot] = found


@inline
def _big_endian(word: Any) -> Any:
    result = uint64(0)
    for byte in range(8):
        result = result << uint64(8) | (word >> uint64(8 * byte)) & uint64(255)
    return result


@inline
def _load_keys(arena: Array, places: Array, keys: Array, low: int, high: int, depth: int) -> None:
    """Write eight bytes of each string to `keys` as an integer to sort by, starting at byte ``8 * depth``.

    The strings are those at ``places[low:high]`` in the string buffer `arena`. If all have ended, they differ only in
    how many zeros they end with, so their lengths are the keys.
    """
    longest = 0
    for i in range(uint64(low), uint64(high)):
        length = int64(arena[places[i]] & _LOW)
        longest = max(longest, length)
        keys[i] = _big_endian(arena[places[i] + 1 + depth]) if length > 8 * depth else uint64(0)
    if longest <= 8 * depth:
        for i in range(uint64(low), uint64(high)):
            keys[i] = arena[places[i]] & _LOW


@inline
def _push(waiting: Array, top: int, low: int, high: int, state: int) -> int:
    """Push the range from `low` to `high` on the stack of ranges `waiting` to be sorted, and return the new `top`.

    A range of fewer than two strings is left out. `state` is twice the depth of the words to compare, plus one if those
    words are loaded. A list would take as long to compile as all the rest.
    """
    if high - low < 2:
        return top
    waiting[top], waiting[top + 1], waiting[top + 2] = low, high, state
    return top + 3


@kernel
def sort(arena: Array, places: Array) -> None:
    """Sort `places`, the positions of distinct strings in the buffer `arena`, by the strings' bytes (a radix sort)."""
    keys, spare_keys = np.empty(len(places), np.uint64), np.empty(len(places), np.uint64)
    spare, edges = np.empty(len(places), places.dtype), np.empty(257, np.int64)
    # The stretches that wait lie apart, and have at least two strings. Only the first pages of this are ever touched.
    waiting = np.empty(3 * (len(places) // 2 + 1), np.uint32)
    top = _push(waiting, 0, 0, len(places), 0)
    while top:
        top -= 3
        low, high, depth = int64(waiting[top]), int64(waiting[top + 1]), int64(waiting[top + 2]) >> 1
        is_loaded = waiting[top + 2] & 1
        if not is_loaded:
            _load_keys(arena, places, keys, low, high, depth)
        if high - low <= _FEW:
            for i in range(low + 1, high):
                key, place, j = keys[i], places[i], i
                while j > low and keys[j - 1] > key:
                    keys[j], places[j], j = keys[j - 1], places[j - 1], j - 1
                keys[j], places[j] = key, place
            for i in range(low + 1, high + 1):
                if i == high or keys[i] != keys[low]:
                    top, low = _push(waiting, top, low, i, 2 * depth + 2), i
            continue
        differing, shift = uint64(0), uint64(0)
        for i in range(low, high):
            differing |= keys[i] ^ keys[low]
        if not differing:
            top = _push(waiting, top, low, high, 2 * depth + 2)
            continue
        while differing >> shift > uint64(255):
            shift += uint64(1)
        for digit in range(257):
            edges[digit] = 0
        for i in range(low, high):
            edges[int64(keys[i] >> shift & uint64(255)) + 1] += 1
        edges[0] = low
        for digit in range(256):
            edges[digit + 1] += edges[digit]
            top = _push(waiting, top, edges[digit], edges[digit + 1], 2 * depth + 1)
        for i in range(low, high):
            digit = int64(keys[i] >> shift & uint64(255))
            spare_keys[edges[digit]], spare[edges[digit]] = keys[i], places[i]
            edges[digit] += 1
        for i in range(low, high):
            keys[i], places[i] = spare_keys[i], spare[i]


@kernel
def measure(arena: Array, places: Array, codes: Array, offsets: Array) -> None:
    """Read the id and the length of some strings from `arena`, the buffer that holds a dictionary's strings.

    String i is at ``arena[places[i]]``. ``codes[i]`` gets the integer id that the dictionary gave it. `offsets` gets 0
    and then the cumulative lengths, so it says where each string would start if they were joined end to end.
    """
    offsets[0] = 0
    for i in range(len(places)):
        codes[i], offsets[i + 1] = arena[places[i]] >> _HALF, offsets[i] + int64(arena[places[i]] & _LOW)


@kernel
def extract(arena: Array, places: Array, offsets: Array, data: Array) -> None:
    source = viewed(arena, np.uint8)
    for i in range(len(places)):
        start, first = uint64(offsets[i]), uint64(8) * (uint64(places[i]) + uint64(1))
        for byte in range(offsets[i + 1] - offsets[i]):
            data[start + uint64(byte)] = source[first + uint64(byte)]
