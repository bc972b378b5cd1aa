"""Compiled loops that find cells in a chunk and copy them out."""

import numpy as np
from numpy import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import high_product, inline, kernel

_TILE = 512  # This many keys stay in the first-level cache while each axis is visited.


@kernel
def find_segments(keys: Array, size: uint64, step: uint64, edges: Array, starts: Array) -> int:
    """Split `keys` into segments that each lie in one row and one chunk, and return the number of segments.

    `starts` gets the position at which each begins, followed by the number of keys. A row has `size` cells. Its chunks
    end every `step` cells, or at `edges` if that is 0.
    """
    count, first, room = 0, uint64(0), uint64(0)
    for i in range(len(keys)):
        key = uint64(keys[i])
        if key < first or key - first >= room:
            index = key % size
            if step:
                end = min(index - index % step + step, size)
            else:
                end = uint64(edges[np.searchsorted(edges, int64(index), "right")])
            first, room = key, end - index
            starts[count] = i
            count += 1
    starts[count] = len(keys)
    return count


@kernel
def copy_segments(
    cells: Array,
    out: Array,
    keys: Array,
    starts: Array,
    segments: Array,
    coords: Array,
    strides: Array,
    origin: int,
    row: int,
    runs: Array,
    run_length: int,
    run_stride: int,
) -> None:
    """Copy the cells that some points select from one chunk, `cells`, to `out`, where each point has `row` elements.

    Each s in `segments` names the points ``keys[starts[s]:starts[s + 1]]``, which lie in one row of the chunk. `coords`
    has the indices in the chunk of each segment's first point.

    `cells` and `out` are flat, and all distances are in their elements. A point selects runs of `run_length` cells,
    `run_stride` apart. Each row of `runs` has where one starts: from the point in `cells`, and from the point's first
    element in `out`.
    """
    step = strides[-1]
    for j in range(len(segments)):
        start, stop = starts[segments[j]], starts[segments[j] + 1]
        base, first = origin, keys[start]
        for axis in range(len(strides)):
            base += coords[j, axis] * strides[axis]
        if len(runs) == 1 and run_length == 1:
            base += runs[0, 0]
            for i in range(start, stop):
                out[uint64(i * row + runs[0, 1])] = cells[uint64(base + int64(keys[uint64(i)] - first) * step)]
            continue
        for i in range(start, stop):
            point = base + int64(keys[i] - first) * step
            for run in range(len(runs)):
                source, target = point + runs[run, 0], i * row + runs[run, 1]
                if run_stride == 1:
                    for k in range(run_length):
                        out[uint64(target + k)] = cells[uint64(source + k)]
                else:
                    for k in range(run_length):
                        out[uint64(target + k)] = cells[uint64(source + k * run_stride)]


@inline
def _quotient(value: uint64, size: uint64, inverse: uint64) -> uint64:
    estimate = high_product(value, inverse)
    return estimate + uint64(value - estimate * size >= size)


@kernel
def weighted_sum(keys: Array, table: Array, constant: uint64, sums: Array) -> None:
    """Decode each key into indices, and write `constant` plus a weighted sum of those to `sums`.

    Each axis adds ``index * weight + index // step * jump``. `table` has a row for each axis from the last on: its size
    and inverse, its weight, its step and inverse, and its jump.
    """
    rests, indices, totals = np.empty(_TILE, uint64), np.empty(_TILE, uint64), np.empty(_TILE, uint64)
    for start in range(0, len(keys), _TILE):
        tile, out = keys[start : start + _TILE], sums[start : start + _TILE]
        for i in range(len(tile)):
            rests[i], totals[i] = tile[i], constant
        for axis in range(len(table)):
            size, inverse, weight, step, step_inverse, jump = table[axis]
            if axis + 1 < len(table):
                for i in range(len(tile)):
                    quotient = _quotient(rests[i], size, inverse)
                    rests[i], indices[i] = quotient, rests[i] - quotient * size
            else:
                rests, indices = indices, rests
            if jump:
                for i in range(len(tile)):
                    totals[i] += _quotient(indices[i], step, step_inverse) * jump
            for i in range(len(tile)):
                totals[i] += indices[i] * weight
        for i in range(len(tile)):
            out[i] = totals[i]


@kernel
def small_weighted_sum(keys: Array, table: Array, constant: float, sums: Array) -> None:
    """Decode each key into indices, and write `constant` plus a weighted sum of those to `sums`, computing in floats.

    Each axis adds ``index * weight + index // step * jump``. `table` has a row for each axis from the last on: its
    size, weight, step and jump. Vector instructions can divide floats, but no number may be above 2**50.
    """
    rests, totals = np.empty(_TILE), np.empty(_TILE)
    for start in range(0, len(keys), _TILE):
        tile, out = keys[start : start + _TILE], sums[start : start + _TILE]
        for i in range(len(tile)):
            rests[i], totals[i] = tile[i], constant
        for axis in range(len(table)):
            size, weight, step, jump = table[axis]
            inverse, step_inverse = 1 / size, 1 / step
            for i in range(len(tile)):
                quotient = np.floor((rests[i] + 0.5) * inverse)
                index, rests[i] = rests[i] - quotient * size, quotient
                totals[i] += index * weight + np.floor((index + 0.5) * step_inverse) * jump
        for i in range(len(tile)):
            out[i] = int64(totals[i])
