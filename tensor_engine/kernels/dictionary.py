"""Compiled loops that number distinct strings of bytes, and sort them.

The strings lie in an *arena* of words: one with a string's code above its length, and then its bytes, padded with
zeros. A *slot* of the hash table is zero, or has 32 bits of a string's hash above its place in the arena.
"""

from typing import Any

import numpy as np
from numba import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch, word_at

_LOW = np.uint64(2**32 - 1)
_HALF = np.uint64(32)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_AHEAD = 64  # strings whose slots, and then whose places in the arena, are fetched side by side
_FEW = 24  # strings that are sorted by insertion


@inline
def _word(data: Array, position: int, stop: int) -> Any:
    """Up to eight bytes, and zeros from `stop` on."""
    count = min(stop - position, 8)
    if position + 8 <= len(data):
        return word_at(data, uint64(position)) & (~uint64(0) >> uint64(64 - 8 * count))
    word = uint64(0)
    for byte in range(count):
        word |= uint64(data[position + byte]) << uint64(8 * byte)
    return word


@inline
def _hash(data: Array, start: int, stop: int) -> Any:
    state = uint64(stop - start) * _ODD
    for position in range(start, stop, 8):
        state = (state ^ _word(data, position, stop)) * _ODD
        state ^= state >> _HALF
    return (state * _ODD) >> _HALF


@inline
def _is_at(arena: Array, place: Any, data: Array, start: int, stop: int) -> bool:
    if arena[place] & _LOW != uint64(stop - start):
        return False
    for position in range(start, stop, 8):
        place += uint64(1)
        if arena[place] != _word(data, position, stop):
            return False
    return True


@kernel
def encode(
    offsets: Array, data: Array, slots: Array, arena: Array, places: Array, used: Array, adds: bool, codes: Array
) -> None:
    """The code of each string. A new one gets the next if it `adds`, and else -1. There must be room for all.

    `used` has the number of codes and that of the arena's words.
    """
    size, hashes = uint64(len(slots)), np.empty(_AHEAD, np.uint64)
    for first in range(0, len(codes), _AHEAD):
        count = min(_AHEAD, len(codes) - first)
        for i in range(count):
            hashes[i] = _hash(data, offsets[first + i], offsets[first + i + 1])
            prefetch(slots, hashes[i] * size >> _HALF)
        for i in range(count):
            prefetch(arena, slots[hashes[i] * size >> _HALF] & _LOW)
        for i in range(count):
            start, stop, slot = offsets[first + i], offsets[first + i + 1], hashes[i] * size >> _HALF
            while True:
                found = slots[slot]
                if not found:
                    codes[first + i] = used[0] if adds else -1
                    if adds:
                        place = uint64(used[1])
                        slots[slot], places[used[0]] = hashes[i] << _HALF | place, place
                        arena[place] = uint64(used[0]) << _HALF | uint64(stop - start)
                        for position in range(start, stop, 8):
                            place += uint64(1)
                            arena[place] = _word(data, position, stop)
                        used[0], used[1] = used[0] + 1, int64(place) + 1
                    break
                if found >> _HALF == hashes[i] and _is_at(arena, found & _LOW, data, start, stop):
                    codes[first + i] = arena[found & _LOW] >> _HALF
                    break
                slot = slot + uint64(1) if slot + uint64(1) < size else uint64(0)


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
def _load_keys(arena: Array, places: Array, keys: Array, depth: int) -> None:
    """Each string's word at `depth`. Strings that have all ended differ only in how many zeros they end with."""
    longest = 0
    for i in range(len(places)):
        length = int64(arena[places[i]] & _LOW)
        longest = max(longest, length)
        keys[i] = _big_endian(arena[places[i] + 1 + depth]) if length > 8 * depth else uint64(0)
    if longest <= 8 * depth:
        for i in range(len(places)):
            keys[i] = arena[places[i]] & _LOW


@kernel
def sort(arena: Array, places: Array) -> None:
    """Put the places of distinct strings in the order of their bytes: a radix sort from the front."""
    keys, spare_keys, spare = np.empty(len(places), np.uint64), np.empty(len(places), np.uint64), places.copy()
    edges = np.empty(257, np.int64)
    waiting = [(0, len(places), 0, False)]
    while waiting:
        low, high, depth, is_loaded = waiting.pop()
        if high - low < 2:
            continue
        if not is_loaded:
            _load_keys(arena, places[low:high], keys[low:high], depth)
        if high - low <= _FEW:
            for i in range(low + 1, high):
                key, place, j = keys[i], places[i], i
                while j > low and keys[j - 1] > key:
                    keys[j], places[j], j = keys[j - 1], places[j - 1], j - 1
                keys[j], places[j] = key, place
            for i in range(low + 1, high + 1):
                if i == high or keys[i] != keys[low]:
                    if i - low > 1:
                        waiting.append((low, i, depth + 1, False))
                    low = i
            continue
        differing, shift = uint64(0), uint64(0)
        for i in range(low, high):
            differing |= keys[i] ^ keys[low]
        if not differing:
            waiting.append((low, high, depth + 1, False))
            continue
        while differing >> shift > uint64(255):
            shift += uint64(1)
        edges[:] = 0
        for i in range(low, high):
            edges[int64(keys[i] >> shift & uint64(255)) + 1] += 1
        edges[0] = low
        for digit in range(256):
            edges[digit + 1] += edges[digit]
            if edges[digit + 1] - edges[digit] > 1:
                waiting.append((edges[digit], edges[digit + 1], depth, True))
        for i in range(low, high):
            digit = int64(keys[i] >> shift & uint64(255))
            spare_keys[edges[digit]], spare[edges[digit]] = keys[i], places[i]
            edges[digit] += 1
        for i in range(low, high):
            keys[i], places[i] = spare_keys[i], spare[i]


@kernel
def measure(arena: Array, places: Array, codes: Array, offsets: Array) -> None:
    """The codes of the strings at some places, and the offsets that they would have one after the other."""
    offsets[0] = 0
    for i in range(len(places)):
        codes[i], offsets[i + 1] = arena[places[i]] >> _HALF, offsets[i] + int64(arena[places[i]] & _LOW)


@kernel
def extract(arena: Array, places: Array, offsets: Array, data: Array) -> None:
    source = arena.view(np.uint8)
    for i in range(len(places)):
        start, first = uint64(offsets[i]), uint64(8) * (uint64(places[i]) + uint64(1))
        for byte in range(offsets[i + 1] - offsets[i]):
            data[start + uint64(byte)] = source[first + uint64(byte)]
