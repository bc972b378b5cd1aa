"""Compiled loops for A' A. Row i of A has the entries from ``edges[i]`` to ``edges[i + 1]``, by ascending column."""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel, prefetch
from tensor_engine.kernels.lanes import add, load, repeat, store, times

_AHEAD = 16


@kernel
def find_rows(keys: Array, width: uint64, edges: Array) -> int:
    """Find the rows among the sorted `keys` of a matrix with `width` columns, and return how many have entries.

    `edges` gets the position in `keys` at which each such row starts, followed by the number of keys.
    """
    count = start = 0
    while start < len(keys):
        edges[count] = start
        origin, step = uint64(keys[start]) // width * width, 1
        while start + step < len(keys) and uint64(keys[start + step]) - origin < width:
            start, step = start + step, step * 2
        while step > 1:
            step //= 2
            if start + step < len(keys) and uint64(keys[start + step]) - origin < width:
                start += step
        count, start = count + 1, start + 1
    edges[count] = start
    return count


@kernel
def find_columns(keys: Array, width: uint64, edges: Array, columns: Array) -> None:
    for row in range(len(edges) - 1):
        origin = uint64(keys[edges[row]]) // width * width
        for i in range(uint64(edges[row]), uint64(edges[row + 1])):
            columns[i] = uint64(keys[i]) - origin


@kernel
def add_gram(edges: Array, columns: Array, values: Array, longest: int, out: Array) -> None:
    """Add the upper triangle of A' A to `out`, using only the rows of A that have at most `longest` entries.

    A is the CSR matrix with row pointers `edges`. The loop goes column by column, so that the row of `out` stays in the
    cache.
    """
    starts = np.zeros(len(out) + 2, np.int64)
    for row in range(len(edges) - 1):
        for i in range(edges[row], edges[row + 1] * (edges[row + 1] - edges[row] <= longest)):
            starts[columns[i] + 2] += 1
    for column in range(len(out)):
        starts[column + 2] += starts[column + 1]
    spans = np.empty((starts[-1], 2), np.uint32)  # Each span goes from an entry to the end of its row.
    for row in range(len(edges) - 1):
        for i in range(edges[row], edges[row + 1] * (edges[row + 1] - edges[row] <= longest)):
            place = starts[columns[i] + 1]
            spans[place, 0], spans[place, 1], starts[columns[i] + 1] = i, edges[row + 1], place + 1
    for column in range(len(out)):
        totals = out[column]
        for place in range(starts[column], starts[column + 1]):
            ahead = spans[min(place + 2, len(spans) - 1), 0]
            prefetch(columns, ahead)
            prefetch(values, ahead)
            start, stop = uint64(spans[place, 0]), uint64(spans[place, 1])
            value = np.float64(values[start])
            for i in range(start, stop):
                totals[columns[i]] += value * values[i]


@kernel
def fill_panel(
    edges: Array, columns: Array, values: Array, rows: Array, centre: Array, panel: Array, sums: Array
) -> None:
    """Fill the dense matrix `panel` with as many of the given `rows` of a CSR matrix as it holds, each minus `centre`.

    `edges` are the row pointers. The rows' entries are also added to the column totals in `sums`.
    """
    for place in range(len(panel)):
        cells, row = panel[place], rows[place]
        for column in range(len(centre)):
            cells[column] = -centre[column]
        for i in range(uint64(edges[row]), uint64(edges[row + 1])):
            cells[columns[i]] += values[i]
            sums[columns[i]] += values[i]


@kernel
def add_gram_products(edges: Array, columns: Array, values: Array, vectors: Array, lanes: Any, out: Array) -> None:
    """Add A' A times the matrix `vectors` to `out`, where A is the CSR matrix with row pointers `edges`.

    The width of `vectors` must be a multiple of ``len(lanes)``. Each row of A is used for both products in turn, while
    it is in the cache.
    """
    width, last = uint64(vectors.shape[1]), uint64(len(values) - 1)
    for lane in range(0, vectors.shape[1], len(lanes)):
        first = uint64(lane)
        for row in range(len(edges) - 1):
            start, stop, total = uint64(edges[row]), uint64(edges[row + 1]), repeat(0.0, lanes)
            for i in range(start, stop):
                for line in range(0, len(lanes), 8):
                    prefetch(vectors, columns[min(i + uint64(_AHEAD), last)] * width + first + uint64(line))
                total = add(total, times(repeat(values[i], lanes), load(vectors, columns[i] * width + first, lanes)))
            for i in range(start, stop):
                for line in range(0, len(lanes), 8):
                    prefetch(out, columns[min(i + uint64(_AHEAD), last)] * width + first + uint64(line))
                place = columns[i] * width + first
                store(out, place, add(load(out, place, lanes), times(repeat(values[i], lanes), total)))
