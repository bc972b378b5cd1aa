"""Linear functions of points, taken straight from their keys."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.dense.source import Index
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, KeySpace

_kernels = LazyModule("tensor_engine.kernels.pick")


@functools.lru_cache(32)
def _table(shape: Index, weights: Index, steps: Index, jumps: Index) -> Array:
    """A row for each axis that is longer than 1, last axis first. Inverses turn division into multiplication."""
    rows = [
        (size, (2**64 - 1) // size, weight % 2**64, step, (2**64 - 1) // step, jump % 2**64 * (step < size))
        for size, weight, step, jump in zip(shape, weights, steps, jumps, strict=True)
        if size > 1
    ]
    return np.array(rows[::-1], np.uint64).reshape(-1, 6)


def weighted_sum(
    space: KeySpace,
    keys: Array,
    weights: Sequence[int],
    constant: int,
    dtype: np.dtype[Any],
    steps: Sequence[int] = (),
    jumps: Sequence[int] = (),
) -> Array:
    """`constant`, plus ``index * weight + index // step * jump`` for each axis. It wraps around at 64 bits.

    `weights` are those of the last axes. Wide keys take no `steps`.
    """
    weights = (0,) * (space.ndim - len(weights)) + tuple(weights)
    if space.words > 1:
        factors = np.array([weight % 2**64 for weight in weights], np.uint64)
        return (space.decode(keys).view(np.uint64) @ factors + np.uint64(constant % 2**64)).astype(dtype)
    table = _table(space.shape, weights, tuple(steps) or (1,) * space.ndim, tuple(jumps) or (0,) * space.ndim)
    sums = np.empty(len(keys), dtype)
    unsigned = sums.view(f"u{sums.itemsize}")
    _kernels.weighted_sum(np.ascontiguousarray(keys), table, np.uint64(constant % 2**64), unsigned)
    return sums
