"""Compiled loops that give the positions of one axis other numbers, and put rows in order again."""

from typing import Any

import numpy as np
from numba import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import count_bits, inline, kernel
from tensor_engine.kernels.loops import Loop, Pointer, after

_STEP = 16  # Vector instructions take this many keys at once.
_1, _6, _63 = map(uint64, (1, 6, 63))


@inline
def _all_within(keys: Pointer, low: int, span: int) -> bool:
    """Return whether the next `_STEP` keys, which may come in any order, all satisfy ``low <= key < low + span``."""
    if uint64(int64(keys[_STEP - 1]) - low) >= uint64(span):
        return False
    outside = 0
    for i in range(_STEP):
        outside |= (int64(keys[i]) - low) | (low + span - 1 - int64(keys[i]))
    return outside >= 0


@Loop
def renumber(
    length: Pointer, keys: Pointer, numbers: Pointer, size: int, count: int, inner: int, result: Pointer, kept: Pointer
) -> None:
    """Write ``length[0]`` keys to `result`, with each one's index i on one axis replaced by ``numbers[i]``.

    The axis has `size` positions before and `count` afterwards, and the later axes have `inner` cells together. `kept`
    gets False where the number is -1, which drops the entry. Keys that lie near the one before need no division.
    """
    total, low, span, new = length[0], 0, 0, 0
    if inner == 1:
        for i in range(total):
            if uint64(int64(keys[i]) - low) >= uint64(span):
                outer = int64(uint64(keys[i]) // uint64(size))
                low, span, new = outer * size, size, outer * count
            number = int64(numbers[int64(keys[i]) - low])
            result[i], kept[i] = new + number, number >= 0
        return
    start = 0
    while start < total:
        row = int64(uint64(keys[start]) // uint64(inner))
        outer = int64(uint64(row) // uint64(size))
        number, low, stop = int64(numbers[row - outer * size]), row * inner, start
        offset = (outer * count + number) * inner - low
        while stop + _STEP <= total and _all_within(after(keys, stop), low, inner):
            for i in range(_STEP):
                result[stop + i] = int64(keys[stop + i]) + offset
            for i in range(_STEP):
                kept[stop + i] = number >= 0
            stop += _STEP
        while stop < total and uint64(int64(keys[stop]) - low) < uint64(inner):
            result[stop], kept[stop] = int64(keys[stop]) + offset, number >= 0
            stop += 1
        start = stop


@kernel
def sort_rows(keys: Array, values: Array, width: Any, ordered: Array, moved: Array) -> None:
    """Sort distinct keys that are out of order only within rows of `width` cells, and write them to `ordered`.

    `moved` gets the `values` in the same order. Each row is marked in a bitmap, and a key's place is the count of the
    bits before its own.
    """
    width = uint64(width)
    bits, before = np.zeros((width >> _6) + _1, np.uint64), np.empty((width >> _6) + _1, np.uint64)
    start, count = uint64(0), uint64(len(keys))
    while start < count:
        origin, stop, total = uint64(keys[start]) // width * width, start, start
        while stop < count and uint64(keys[stop]) - origin < width:
            column, stop = uint64(keys[stop]) - origin, stop + _1
            bits[column >> _6] |= _1 << (column & _63)
        for word in range(uint64(len(bits))):
            before[word], total = total, total + count_bits(bits[word])
        for i in range(start, stop):
            column = uint64(keys[i]) - origin
            place = before[column >> _6] + count_bits(bits[column >> _6] & (_1 << (column & _63)) - _1)
            ordered[place], moved[place] = keys[i], values[i]
        bits[:], start = 0, stop
