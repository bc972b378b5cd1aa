"""Compiled loops that walk along fibres and write a result for each cell that an entry reaches.

`fibres` has the edges of the fibres, the key of each one's first cell, and each entry's position and value. `out` has
room for keys and values, and a count of the results for each fibre. A call goes on from the fibre, entry and position
in `state`, up to the position `stop` of the last fibre or until `out` is full, and returns the number of results.
"""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel

#: The statistics that `roll` can compute.
SUM, MEAN, MIN, MAX = range(4)


@kernel
def accumulate(
    fibres: tuple[Array, ...], state: Array, stop: int, out: tuple[Array, ...], fill: Any, is_steady: bool, last: Array
) -> int:
    """Write the keys and the values of a sparse tensor's cumulative sums to `out`, and return how many were written.

    `fibres` has the stored entries of each fibre, which is a line of cells along the summed axis. Its other cells hold
    `fill`. Results begin at a fibre's first entry. A call goes on from the place in `state`, with the sum so far in
    `last`, until `out` is full or it reaches the position `stop` of the last fibre. `is_steady` says that any sum of
    fill values equals `fill`. Then unstored cells whose sum is `fill` are left out.
    """
    (edges, origins, positions, values), (keys, sums, lengths) = fibres, out
    fibre, entry, place, total, count = state[0], state[1], state[2], last[0], 0
    while True:
        end, before = edges[fibre + 1], count
        if place == 0 and positions[entry] > 0:
            place, total = positions[entry], fill if is_steady else fill * positions[entry]
        while place < stop and count < len(keys):
            following = positions[entry] if entry < end else stop
            if following == place:
                total, entry, cells, step = total + values[entry], entry + 1, 1, last.dtype.type(0)
            else:
                total, cells, step = total + fill, min(following - place, len(keys) - count), fill
                if is_steady and (total == fill or (total != total and fill != fill)):
                    place = following
                    continue
            for cell in range(cells):
                total += step if cell else last.dtype.type(0)
                keys[uint64(count + cell)], sums[uint64(count + cell)] = origins[fibre] + uint64(place + cell), total
            count, place = count + cells, place + cells
        lengths[fibre] = count - before
        if place >= stop:
            fibre += 1
        if place < stop or fibre == len(origins):
            state[0], state[1], state[2], last[0] = fibre, entry, place, total
            return count
        place, total = 0, last.dtype.type(0)


@inline
def _joined(kind: int, total: float, value: float) -> float:
    """Return the sum, minimum or maximum of `total` and `value`, as `kind` says. A `value` of NaN is skipped."""
    if kind <= MEAN:
        return total + value if value == value else total
    return value if (value < total if kind == MIN else value > total) else total


@inline
def _cells(place: Any, length: int, before: int, after: int) -> Any:
    """Return how many cells the rolling window at position `place` covers, in a fibre of `length` cells.

    The window reaches `before` cells back and `after` cells forward, but not past the fibre's ends.
    """
    return min(place, before) + min(length - 1 - place, after) + 1


@kernel
def roll(
    fibres: tuple[Array, ...],
    state: Array,
    stop: int,
    out: tuple[Array, ...],
    windows: tuple[int, int, int, Array, Array],
    statistic: tuple[int, int, float],
    suffixes: Array,
) -> int:
    """Write a rolling sum, mean, minimum or maximum along sparse fibres to `out`, and return the number of results.

    Only windows that hold an entry get a result, and NaN counts as missing. A call goes on from `state` until `out` is
    full or it reaches the position `stop` of the last fibre. `statistic` has the kind, `min_periods` and the fill
    value.

    `windows` is the fibre's length, and how many cells a window has before and after its own. Windows that differ in
    length have two arrays in place of `before`: the first window that is past each position, and the cells in each.

    Nothing is ever subtracted from a total, so a huge or infinite value leaves no trace. The entries from `tail` to
    `split` have their totals up to `split` in `suffixes`, and `newest` is the total of those from `split` to `head`.
    """
    (edges, origins, positions, values), (keys, results, lengths) = fibres, out
    (length, before, after, exits, sizes), (kind, min_periods, fill) = windows, statistic
    nothing = 0.0 if kind <= MEAN else np.inf if kind == MIN else -np.inf
    fibre, place, count = state[0], state[2], 0
    while True:
        head = tail = split = uint64(edges[fibre])
        end, newest, missing, earlier = uint64(edges[fibre + 1]), nothing, 0, count
        while count < len(keys):
            if tail == head:
                place = max(place, min(stop, positions[head] - after) if head < end else stop)
            if place >= stop:
                break
            while head < end and positions[head] - after <= place:
                newest, missing = _joined(kind, newest, values[head]), missing + (values[head] != values[head])
                head += uint64(1)
            until = min(stop, positions[head] - after) if head < end else stop
            while tail < head:
                position = positions[tail]
                gone = exits[position] if len(exits) else position + min(before + 1, length - position)
                if gone > place:
                    until = min(until, gone)
                    break
                if tail == split:
                    total, i = nothing, head
                    while i > tail:
                        i -= uint64(1)
                        suffixes[i] = total = _joined(kind, total, values[i])
                    split, newest = head, nothing
                missing, tail = missing - (values[tail] != values[tail]), tail + uint64(1)
            if tail == head:
                continue
            total = newest
            if tail < split:
                total = total + suffixes[tail] if kind <= MEAN else _joined(kind, total, suffixes[tail])
            size = sizes[place] if len(sizes) else _cells(place, length, before, after)
            is_usual = not len(sizes) and before <= place < length - after
            cells = min(min(until, length - after) - place if is_usual else 1, len(keys) - count)
            unstored = size - np.int64(head - tail)
            if unstored:
                total = _joined(kind, total, fill * unstored if kind <= MEAN else fill)
            present = size - missing - (unstored if fill != fill else 0)
            total = np.nan if present < min_periods else total / present if kind == MEAN else total
            first = origins[fibre] + uint64(place)
            for cell in range(uint64(cells)):
                keys[uint64(count) + cell], results[uint64(count) + cell] = first + cell, total
            count, place = count + cells, place + cells
        lengths[fibre] = count - earlier
        if place >= stop:
            fibre += 1
        if place < stop or fibre == len(origins):
            state[0], state[2] = fibre, place
            return count
        place = 0


@kernel
def add_to_windows(
    fibres: tuple[Array, ...],
    state: Array,
    stop: int,
    out: tuple[Array, ...],
    windows: tuple[int, int, int, Array, Array],
    statistic: tuple[int, int, float],
) -> int:
    """Write the keys and the values of rolling sums or means to `out`, and return how many were written.

    This is a faster form of `roll` for short windows, with the same arguments, that adds each stored entry to each
    window that holds it. Unstored cells must be zero, and no value NaN. Each fibre, which is a line of cells along the
    rolled axis, must be given whole, and `out` must have room for the results of any one.
    """
    (edges, origins, positions, values), (keys, sums, lengths) = fibres, out
    (length, before, after, _, _), (kind, min_periods, _) = windows, statistic
    fibre, count, span = state[0], 0, before + 1 + after
    sums[:] = 0
    while fibre < len(origins) and count + min(length, span * (edges[fibre + 1] - edges[fibre])) <= len(keys):
        origin, earlier, reach = origins[fibre], count, 0
        for i in range(uint64(edges[fibre]), uint64(edges[fibre + 1])):
            low, high = max(0, positions[i] - after), positions[i] + min(before + 1, length - positions[i])
            at, first, value = uint64(count - max(0, reach - low)), origin + uint64(low), values[i]
            for cell in range(uint64(high - low)):
                keys[at + cell] = first + cell
                sums[at + cell] += value
            count, reach = np.int64(at) + high - low, high
        if kind == MEAN or min_periods > min(after + 1, length):
            for i in range(uint64(earlier), uint64(count)):
                size = _cells(np.int64(keys[i] - origin), length, before, after)
                sums[i] = np.nan if size < min_periods else sums[i] / size if kind == MEAN else sums[i]
        lengths[fibre], fibre = count - earlier, fibre + 1
    state[0] = fibre
    return count
