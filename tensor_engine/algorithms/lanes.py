"""Padding and aligning matrices for the kernels that work on SIMD lanes."""

import math

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.model import Array

_LINE = 64  # This is the size of a cache line in bytes.


def padded_width(columns: int) -> int:
    return 1 << (columns - 1).bit_length() if columns <= 8 else -(-columns // 8) * 8


def lanes_of(width: int) -> tuple[int, ...]:
    """Return a tuple of zeros whose length is how many numbers a compiled loop takes at once from rows of `width`.

    That length is the greatest power of two, up to 16, that divides `width`. It is passed as a tuple because Numba
    knows a tuple's length when it compiles.
    """
    return (0,) * math.gcd(width, 16)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Return an array of zeros that starts at a cache line, so that each row lies in as few lines as possible."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(nbytes + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:nbytes].view(dtype).reshape(shape)


def padded(matrix: Array) -> Array:
    result = aligned_zeros((len(matrix), padded_width(matrix.shape[1])))
    result[:, : matrix.shape[1]] = matrix
    return result
