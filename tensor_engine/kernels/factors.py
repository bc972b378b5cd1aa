"""Compiled loops that multiply entries by rows of factors.

`coords` has a row for each axis. The factors are stacked in one `table`, where that of each axis starts at its
`offsets`. Its width is a multiple of the number of `lanes`.
"""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch
from tensor_engine.kernels.lanes import add, load, repeat, store, times

_AHEAD = 16  # Rows lie anywhere in memory, so they are prefetched this many entries ahead.
_SWEEPS = 100


@inline
def _fetch(array: Array, position: Any, lanes: Any) -> None:
    for lane in range(0, len(lanes), 8):
        prefetch(array, position + uint64(lane))


@inline
def _add_at(array: Array, position: Any, values: Any, lanes: Any) -> None:
    store(array, position, add(load(array, position, lanes), values))


@kernel
def tile(coords: Array, values: Array, axis: int, shift: int, starts: Array, placed: Array, moved: Array) -> None:
    """Copy `coords` to `placed` and `values` to `moved`, stably sorted by the entries' ``coords[axis] >> shift``.

    `starts` is the work array of this counting sort, and must be all zeros.
    """
    indices = coords[axis]
    for index in indices:
        starts[uint64((index >> shift) + 1)] += 1
    for place in range(1, len(starts)):
        starts[place] += starts[place - 1]
    places = np.empty(len(values), np.uint32)
    for i in range(len(values)):
        group = uint64(indices[i] >> shift)
        places[starts[group]] = i
        starts[group] += 1
    for each in range(len(coords)):
        for i in range(len(values)):
            placed[each, i] = coords[each, places[i]]
    for i in range(len(values)):
        moved[i] = values[places[i]]


@kernel
def add_products(targets: Array, coords: Array, values: Array, axes: Any, table: Array, lanes: Any, out: Array) -> None:
    """Add ``values[i]`` times the elementwise product of entry i's factor rows to ``out[targets[i]]``, as in MTTKRP.

    The factor matrices are stacked in `table`. `axes` has a pair for each: the row of `coords` that indexes it, and its
    first row in `table`. ``len(lanes)`` columns are computed at once.
    """
    width, last = uint64(table.shape[1]), len(values) - 1
    for lane in range(0, table.shape[1], len(lanes)):
        first = uint64(lane)
        for i in range(len(values)):
            here, ahead = uint64(i), uint64(min(i + _AHEAD, last))
            _fetch(out, targets[ahead] * width + first, lanes)
            product = repeat(values[here], lanes)
            for axis, offset in axes:
                start = uint64(offset) * width + first
                _fetch(table, start + coords[uint64(axis), ahead] * width, lanes)
                product = times(product, load(table, start + coords[uint64(axis), here] * width, lanes))
            _add_at(out, targets[here] * width + first, product, lanes)


@kernel
def add_normal_equations(coords: Array, values: Array, table: Array, offsets: Array, lanes: Any, out: Array) -> None:
    """Add entries to the least-squares normal equations in `out`, which has a matrix for each index on the first axis.

    An entry adds z z', and in the row below that its value times z. z is the elementwise product of its factor rows on
    all other axes. The factor matrices are stacked in `table`, where each starts at its `offsets`.
    """
    width, rank, z = uint64(table.shape[1]), uint64(out.shape[1] - 1), np.empty(table.shape[1])
    for i in range(len(values)):
        here, ahead = uint64(i), uint64(min(i + _AHEAD, len(values) - 1))
        for lane in range(0, len(z), len(lanes)):
            product = repeat(1.0, lanes)
            for axis in range(1, len(coords)):
                start = offsets[axis] * width + uint64(lane)
                _fetch(table, start + coords[axis, ahead] * width, lanes)
                product = times(product, load(table, start + coords[axis, here] * width, lanes))
            store(z, lane, product)
        for lane in range(0, len(z), len(lanes)):
            start, product = coords[0, here] * (rank + uint64(1)) * width + uint64(lane), load(z, lane, lanes)
            for r in range(rank):
                _add_at(out, start + r * width, times(repeat(z[r], lanes), product), lanes)
            _add_at(out, start + rank * width, times(repeat(values[here], lanes), product), lanes)


@kernel
def add_kronecker_products(
    coords: Array, values: Array, ranks: Array, table: Array, offsets: Array, lanes: Any, out: Array
) -> None:
    """Add each entry's value times the Kronecker product of its factor rows to `out`, as a Tucker projection does.

    The index on the first axis picks the row of `out`, and the other indices pick the factor rows. The factors are
    stacked in `table`, start at `offsets` and have `ranks` columns. `out` has the axes (first, all in between, last).
    Neighbours that differ only on the last axis are summed first.
    """
    width, end, count = uint64(table.shape[1]), len(coords) - 1, len(values)
    weights, step = np.empty(out.shape[1]), uint64(out.shape[2])
    for lane in range(0, out.shape[2], len(lanes)):
        total, start = repeat(0.0, lanes), offsets[end] * width + uint64(lane)
        for i in range(count):
            here, ahead, after = uint64(i), uint64(min(i + _AHEAD, count - 1)), uint64(min(i + 1, count - 1))
            for axis in range(1, end + 1):
                _fetch(table, (offsets[axis] + coords[axis, ahead]) * width + uint64(lane), lanes)
            row = load(table, start + coords[end, here] * width, lanes)
            total, goes_on = add(total, times(repeat(values[here], lanes), row)), i + 1 < count
            for axis in range(end):
                goes_on &= coords[axis, here] == coords[axis, after]
            if goes_on:
                continue
            weights[0], length = 1.0, uint64(1)
            for axis in range(end - 1, 0, -1):
                index = offsets[axis] + coords[axis, here]
                for r in range(ranks[axis] - 1, -1, -1):
                    for p in range(length):
                        weights[uint64(r) * length + p] = weights[p] * table[index, uint64(r)]
                length *= uint64(ranks[axis])
            target = coords[0, here] * length * step + uint64(lane)
            for p in range(length):
                _add_at(out, target + p * step, times(repeat(weights[p], lanes), total), lanes)
            total = repeat(0.0, lanes)


@kernel
def solve_nonnegative(normals: Array, products: Array, floor: float, rows: Array) -> None:
    """Move each of `rows`, in place, toward the x >= `floor` that minimises x' N x - 2 p' x, by coordinate descent.

    p is the same row of `products`. `normals` has a symmetric N for each row, or one for all.
    """
    rank = rows.shape[1]
    slope = np.empty(rank)
    for i in range(len(rows)):
        normal, row = normals[min(i, len(normals) - 1)], rows[i]
        for r in range(rank):  # An assignment to a slice would compile its error message, which takes two seconds.
            slope[r] = products[i, r]
        for r in range(rank):
            row[r] = max(floor, row[r])
            for s in range(rank):
                slope[s] -= row[r] * normal[r, s]
        first = 0.0
        for _ in range(_SWEEPS):
            gain = 0.0
            for r in range(rank):
                wanted = max(floor, row[r] + slope[r] / normal[r, r]) if normal[r, r] > 0 else floor
                change, row[r] = wanted - row[r], wanted
                if change != 0:
                    gain += change * change * normal[r, r]
                    for s in range(rank):
                        slope[s] -= change * normal[r, s]
            first = max(first, gain)
            if gain <= 1e-4 * first:
                break
