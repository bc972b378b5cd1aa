"""Compiled loops that multiply entries by rows of dense matrices."""

import numpy as np
from numpy import uint64

from tensor_engine.keys.arrays import Array
from tensor_engine.keys.jit import kernel


@kernel
def add_rows(targets: Array, sources: Array, values: Array, matrix: Array, out: Array) -> None:
    """``out[targets[i]] += values[i] * matrix[sources[i]]``."""
    width, cells, totals = uint64(matrix.shape[1]), matrix.reshape(-1), out.reshape(-1)
    i = 0
    while i < len(values):
        target = uint64(targets[i]) * width
        # Four entries of one target at a time save loads and stores, and let their rows be fetched together.
        if i + 3 < len(values) and targets[i] == targets[i + 1] == targets[i + 2] == targets[i + 3]:
            a, b = uint64(sources[i]) * width, uint64(sources[i + 1]) * width
            c, d = uint64(sources[i + 2]) * width, uint64(sources[i + 3]) * width
            p, q, r, s = values[i], values[i + 1], values[i + 2], values[i + 3]
            for j in range(width):
                totals[target + j] += (p * cells[a + j] + q * cells[b + j]) + (r * cells[c + j] + s * cells[d + j])
            i += 4
        else:
            a, p = uint64(sources[i]) * width, values[i]
            for j in range(width):
                totals[target + j] += p * cells[a + j]
            i += 1


@kernel
def add_khatri_rao(targets: Array, sources: Array, values: Array, factors: tuple[Array, ...], out: Array) -> None:
    """As `add_rows`, with the product of a row of each factor. ``sources[k]`` are the rows of factor k."""
    rank = out.shape[1]
    row, last = np.empty(rank, out.dtype), len(factors) - 1
    for i in range(len(values)):
        target, value = uint64(targets[i]), values[i]
        for j in range(rank):
            row[j] = value
        for k in range(last):
            factor, source = factors[k], uint64(sources[k, i])
            for j in range(rank):
                row[j] *= factor[source, j]
        factor, source = factors[last], uint64(sources[last, i])
        for j in range(rank):
            out[target, j] += row[j] * factor[source, j]
