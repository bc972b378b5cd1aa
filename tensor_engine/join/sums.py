"""Linear functions of points' coordinates, computed straight from their keys."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, KeySpace
from tensor_engine.sources.source import Index

_kernels = LazyModule("tensor_engine.kernels.pick")
_SMALL = 2**49


@functools.lru_cache(32)
def _axis_terms(shape: Index, weights: Index, steps: Index, jumps: Index) -> Array:
    """Return the arguments of `weighted_sum` as a table of integers for its compiled loop.

    Each axis longer than 1 has a row, the last axis first. A row includes the inverses of the axis's size and step,
    which turn division into multiplication.
    """
    rows = [
        (size, (2**64 - 1) // size, weight % 2**64, step, (2**64 - 1) // step, jump % 2**64 * (step < size))
        for size, weight, step, jump in zip(shape, weights, steps, jumps, strict=True)
        if size > 1
    ]
    return np.array(rows[::-1], np.uint64).reshape(-1, 6)


@functools.lru_cache(32)
def _small_axis_terms(shape: Index, weights: Index, steps: Index, jumps: Index) -> Array | None:
    """Return the arguments of `weighted_sum` as a table of floats, for the compiled loop `small_weighted_sum`.

    Each axis longer than 1 has a row, the last axis first. Return None if keys or sums are too large to be exact as
    floats.
    """
    rows = [row for row in zip(shape, weights, steps, jumps, strict=True) if row[0] > 1]
    largest = sum(size * abs(weight) + size // step * abs(jump) for size, weight, step, jump in rows)
    return np.array(rows[::-1], float).reshape(-1, 4) if max(math.prod(shape), largest) < _SMALL else None


def weighted_sum(
    space: KeySpace,
    keys: Array,
    weights: Sequence[int],
    constant: int,
    dtype: np.dtype[Any],
    steps: Sequence[int] = (),
    jumps: Sequence[int] = (),
) -> Array:
    """Return for each key `constant` plus the sum over the axes of ``index * weight + index // step * jump``.

    The sum wraps around at 64 bits. If there are fewer `weights` than axes, they belong to the last axes. Keys of more
    than one word cannot take `steps`.
    """
    weights = (0,) * (space.ndim - len(weights)) + tuple(weights)
    if space.words > 1:
        factors = np.array([weight % 2**64 for weight in weights], np.uint64)
        return (space.decode(keys).view(np.uint64) @ factors + np.uint64(constant % 2**64)).astype(dtype)
    axes = space.shape, weights, tuple(steps) or (1,) * space.ndim, tuple(jumps) or (0,) * space.ndim
    keys, sums = np.ascontiguousarray(keys), np.empty(len(keys), dtype)
    unsigned = sums.view(f"u{sums.itemsize}")
    if (terms := _small_axis_terms(*axes)) is not None and abs(constant) < _SMALL:
        _kernels.small_weighted_sum(keys, terms, float(constant), unsigned)
    else:
        _kernels.weighted_sum(keys, _axis_terms(*axes), np.uint64(constant % 2**64), unsigned)
    return sums
