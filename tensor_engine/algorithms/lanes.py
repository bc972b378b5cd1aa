"""Matrices as the kernels that work on lanes take them."""

import math

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.model import Array

_LINE = 64  # bytes


def padded_width(columns: int) -> int:
    return 1 << (columns - 1).bit_length() if columns <= 8 else -(-columns // 8) * 8


def lanes_of(width: int) -> tuple[int, ...]:
    """A tuple with an item for each lane that rows of a padded width are worked on in."""
    return (0,) * math.gcd(width, 16)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """They start at a cache line, so that a row lies in as few as it can."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(nbytes + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:nbytes].view(dtype).reshape(shape)


def padded(matrix: Array) -> Array:
    result = aligned_zeros((len(matrix), padded_width(matrix.shape[1])))
    result[:, : matrix.shape[1]] = matrix
    return result
