"""Helpers with which kernels compare and copy keys of any width, which arrive as `flat_rows` gives them."""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline
from tensor_engine.kernels.loops import copy_memory


@inline
def less(left: Array, i: int, right: Array, j: int, width: Any) -> bool:
    result = False
    for word in range(len(width) - 1, -1, -1):
        one, other = left[uint64(i * len(width) + word)], right[uint64(j * len(width) + word)]
        result = (one < other) | ((one == other) & result)
    return result


@inline
def differ(left: Array, i: int, right: Array, j: int, width: Any) -> bool:
    result = False
    for word in range(len(width)):
        result |= left[uint64(i * len(width) + word)] != right[uint64(j * len(width) + word)]
    return result


@inline
def copy_row(source: Array, i: int, target: Array, j: int, width: Any) -> None:
    for word in range(len(width)):
        target[uint64(j * len(width) + word)] = source[uint64(i * len(width) + word)]


@inline
def copy_rows(source: Array, i: int, target: Array, j: int, width: Any, count: int) -> None:
    size = source.itemsize * len(width)
    copy_memory(np.intp(source.ctypes.data) + i * size, np.intp(target.ctypes.data) + j * size, count * size)


@inline
def leading(keys: Array, i: int, width: Any, word: int, shift: uint64, base: uint64) -> uint64:
    """Return the leading bits of key `i` as a uint64: those from bit `shift` of its word number `word` up, less `base`.

    `keys` is flattened, and each key has ``len(width)`` words, the most significant first.
    """
    low = uint64(keys[uint64(i * len(width) + word * (len(width) > 1))])
    high = uint64(keys[uint64(i * len(width) + max(0, word - 1) * (len(width) > 2))])
    scale = (uint64((len(width) > 1) & (word > 0)) << uint64(1)) << (uint64(63) - shift)
    return high * scale + (low >> shift) - base
