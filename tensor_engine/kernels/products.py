"""Compiled loops that multiply entries by rows of dense matrices."""

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch, summing_kernel

_FETCHED_BYTES = 512  # This much of a row is prefetched. The processor fetches the rest of a longer one by itself.
_CACHED_BYTES = 2**19  # If the rows span no more than this, prefetching them only takes time.
_AHEAD = 12  # Rows lie anywhere in memory, so they are prefetched this many entries ahead.


@inline
def _fetch_row(matrix: Array, row: int) -> None:
    """Prefetch a row of up to two cache lines. The processor fetches the rest of a longer one by itself."""
    width = uint64(matrix.shape[1])
    prefetch(matrix, uint64(row) * width)
    prefetch(matrix, uint64(row) * width + width // uint64(2))
    prefetch(matrix, uint64(row) * width + width - uint64(1))


@summing_kernel
def add_rows(targets: Array, sources: Array, values: Array, matrix: Array, out: Array) -> None:
    """Add ``values[i] * matrix[sources[i]]`` to ``out[targets[i]]``, for each i."""
    width, cells, totals = uint64(matrix.shape[1]), matrix.reshape(-1), out.reshape(-1)
    i = 0
    while i < len(values):
        target = uint64(targets[i]) * width
        # Four entries of one target at a time save loads and stores, and let their rows be fetched together.
        if i + 3 < len(values) and targets[i] == targets[i + 1] == targets[i + 2] == targets[i + 3]:
            for ahead in range(i + _AHEAD, min(i + _AHEAD + 4, len(values))):
                _fetch_row(matrix, sources[ahead])
            a, b = uint64(sources[i]) * width, uint64(sources[i + 1]) * width
            c, d = uint64(sources[i + 2]) * width, uint64(sources[i + 3]) * width
            p, q, r, s = values[i], values[i + 1], values[i + 2], values[i + 3]
            for j in range(width):
                totals[target + j] += (p * cells[a + j] + q * cells[b + j]) + (r * cells[c + j] + s * cells[d + j])
            i += 4
        else:
            ahead = min(i + _AHEAD, len(values) - 1)
            _fetch_row(matrix, sources[ahead])
            _fetch_row(out, targets[ahead])
            a, p = uint64(sources[i]) * width, values[i]
            for j in range(width):
                totals[target + j] += p * cells[a + j]
            i += 1


@kernel
def add_row_products(
    targets: Array, values: Array, left_rows: Array, left: Array, right_rows: Array, right: Array, out: Array
) -> None:
    """Add ``values[i] * left[left_rows[i]] * right[right_rows[i]]`` to ``out[targets[i]]``, for each i."""
    width, lefts, rights, totals = uint64(out.shape[1]), left.reshape(-1), right.reshape(-1), out.reshape(-1)
    for i in range(len(values)):
        ahead = uint64(min(i + _AHEAD, len(values) - 1))
        _fetch_row(left, left_rows[ahead])
        _fetch_row(right, right_rows[ahead])
        _fetch_row(out, targets[ahead])
        a, b = uint64(left_rows[i]) * width, uint64(right_rows[i]) * width
        target, value = uint64(targets[i]) * width, values[i]
        for j in range(width):
            totals[target + j] += value * lefts[a + j] * rights[b + j]


@summing_kernel
def add_stretches(first: int, edges: Array, sources: Array, values: Array, matrix: Array, out: Array) -> None:
    """Add the product of some CSR rows and a dense `matrix` to `out`, from its row `first` on.

    That adds ``values[j] * matrix[sources[j]]`` to ``out[first + i]``, for each j from ``edges[i]`` to ``edges[i +
    1]``.
    """
    width, cells, totals, wide = uint64(matrix.shape[1]), matrix.reshape(-1), out.reshape(-1), out.dtype.type
    fetched, line = min(width, uint64(_FETCHED_BYTES // matrix.itemsize)), uint64(64 // matrix.itemsize)
    last, least, greatest = edges[-1] - 1, sources[edges[0]], sources[edges[0]]
    for i in range(uint64(edges[0]), uint64(edges[-1])):
        least, greatest = min(least, sources[i]), max(greatest, sources[i])
    are_far = (greatest - least) * width * matrix.itemsize > _CACHED_BYTES
    for group in range(len(edges) - 1):
        target, i, stop = uint64(first + group) * width, edges[group], edges[group + 1]
        while i + 4 <= stop:
            for ahead in range(i + _AHEAD, i + _AHEAD + 4 * are_far):
                row = uint64(sources[uint64(min(ahead, last))]) * width
                for offset in range(uint64(0), fetched + line - uint64(1), line):
                    prefetch(cells, row + offset)
            a, b = uint64(sources[uint64(i)]) * width, uint64(sources[uint64(i + 1)]) * width
            c, d = uint64(sources[uint64(i + 2)]) * width, uint64(sources[uint64(i + 3)]) * width
            p, q = wide(values[uint64(i)]), wide(values[uint64(i + 1)])
            r, s = wide(values[uint64(i + 2)]), wide(values[uint64(i + 3)])
            for j in range(width):
                totals[target + j] += p * cells[a + j] + q * cells[b + j] + r * cells[c + j] + s * cells[d + j]
            i += 4
        for rest in range(uint64(i), uint64(stop)):
            if are_far:
                _fetch_row(matrix, sources[uint64(min(np.int64(rest) + _AHEAD, last))])
            a, p = uint64(sources[rest]) * width, wide(values[rest])
            for j in range(width):
                totals[target + j] += p * cells[a + j]


@kernel
def mark(places: Array, flags: Array) -> None:
    for i in range(len(places)):
        flags[uint64(places[i])] = True
