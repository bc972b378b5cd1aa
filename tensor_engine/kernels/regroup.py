"""Compiled loops that give the positions of one axis other numbers, and put rows in order again."""

from typing import Any

import numpy as np
from numba import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel

_1, _6, _63 = map(uint64, (1, 6, 63))


@kernel
def renumber(keys: Array, numbers: Array, count: Any, inner: Any, result: Array, kept: Array) -> None:
    """For an axis with `inner` cells after it, whose `numbers` are below `count`, or -1 for positions that go.

    Keys that lie near the one before need no division.
    """
    size, low, length, new, is_kept = uint64(len(numbers)), uint64(0), uint64(0), uint64(0), True
    count, inner = uint64(count), uint64(inner)
    if inner == 1:
        for i in range(len(keys)):
            if uint64(keys[i]) - low >= length:
                outer = uint64(keys[i]) // size
                low, length, new = outer * size, size, outer * count
            number = int64(numbers[uint64(keys[i]) - low])
            result[i], kept[i] = new + uint64(number), number >= 0
        return
    for i in range(len(keys)):
        if uint64(keys[i]) - low >= length:
            row = uint64(keys[i]) // inner
            outer = row // size
            number = int64(numbers[row - outer * size])
            low, length, new, is_kept = row * inner, inner, (outer * count + uint64(number)) * inner, number >= 0
        result[i], kept[i] = new + (uint64(keys[i]) - low), is_kept


@inline
def _count_bits(word: Any) -> Any:
    """The compiler makes one instruction of this."""
    word = word - (word >> _1 & uint64(0x5555555555555555))
    word = (word & uint64(0x3333333333333333)) + (word >> uint64(2) & uint64(0x3333333333333333))
    return ((word + (word >> uint64(4))) & uint64(0x0F0F0F0F0F0F0F0F)) * uint64(0x0101010101010101) >> uint64(56)


@kernel
def sort_rows(keys: Array, width: Any, ordered: Array, order: Array) -> None:
    """For distinct keys whose rows of `width` cells ascend. A key's place is the count of the bits before its own."""
    width = uint64(width)
    bits, before = np.zeros((width >> _6) + _1, np.uint64), np.empty((width >> _6) + _1, np.uint64)
    start, count = uint64(0), uint64(len(keys))
    while start < count:
        origin, stop, total = uint64(keys[start]) // width * width, start, start
        while stop < count and uint64(keys[stop]) - origin < width:
            column, stop = uint64(keys[stop]) - origin, stop + _1
            bits[column >> _6] |= _1 << (column & _63)
        for word in range(uint64(len(bits))):
            before[word], total = total, total + _count_bits(bits[word])
        for i in range(start, stop):
            column = uint64(keys[i]) - origin
            place = before[column >> _6] + _count_bits(bits[column >> _6] & (_1 << (column & _63)) - _1)
            ordered[place], order[place] = keys[i], i
        bits[:], start = 0, stop
