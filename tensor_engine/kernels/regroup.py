"""The compiled loop that gives the positions of one axis other numbers."""

from typing import Any

from numba import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel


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
