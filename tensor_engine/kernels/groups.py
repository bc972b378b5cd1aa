"""Compiled loops that add up groups of rows."""

import numpy as np
from numpy import int32, uint32, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch, summing_kernel

_CACHED = 2**18  # totals, beyond which each is fetched `_AHEAD` entries before it is added to
_AHEAD = 32
_TILE = 1024  # entries whose places are worked out before any is used, which takes half the time


@kernel
def sum_groups(rows: Array, starts: Array, totals: Array) -> None:
    if rows.shape[1] == 1:  # the usual case, whose short groups an unrolled loop would only slow down
        for group in range(len(starts)):
            start = starts[group]
            stop = starts[group + 1] if group + 1 < len(starts) else len(rows)
            total = rows[uint64(start), 0]
            while start + 1 < stop:
                start += 1
                total += rows[uint64(start), 0]
            totals[group, 0] = total
        return
    for group in range(len(starts)):
        start = starts[group]
        stop = starts[group + 1] if group + 1 < len(starts) else len(rows)
        for column in range(rows.shape[1]):
            total = rows[start, column]
            for row in range(start + 1, stop):
                total += rows[row, column]
            totals[group, column] = total


@kernel
def sum_wide_groups(rows: Array, starts: Array, totals: Array) -> None:
    """Each row is a 128-bit integer: the high word, then the low one."""
    for group in range(len(starts)):
        stop = starts[group + 1] if group + 1 < len(starts) else len(rows)
        high = low = uint64(0)
        for row in range(starts[group], stop):
            low += rows[row, 1]
            high += rows[row, 0] + uint64(low < rows[row, 1])
        totals[group, 0] = high
        totals[group, 1] = low


@kernel
def add_at(places: Array, rows: Array, totals: Array) -> None:
    """``totals[places[i]] += rows[i]``."""
    if rows.shape[1] == 1:
        for i in range(len(places)):
            totals[uint64(places[i]), 0] += rows[uint64(i), 0]
        return
    for i in range(len(places)):
        for column in range(rows.shape[1]):
            totals[uint64(places[i]), column] += rows[i, column]


@kernel
def add_wide_at(places: Array, rows: Array, totals: Array) -> None:
    """As `add_at`, for rows as in `sum_wide_groups`."""
    for i in range(len(places)):
        place = uint64(places[i])
        totals[place, 1] = low = totals[place, 1] + rows[i, 1]
        totals[place, 0] += rows[i, 0] + uint64(low < rows[i, 1])


@summing_kernel
def sum_stretches(values: Array, edges: Array, totals: Array) -> None:
    """In the type of `totals`."""
    for i in range(len(totals)):
        total = totals.dtype.type(values[edges[i]])
        for j in range(uint64(edges[i] + 1), uint64(edges[i + 1])):
            total += totals.dtype.type(values[j])
        totals[i] = total


@inline
def _remainders(keys: Array, size: int, places: Array) -> None:
    """For keys that are below the size, or else of 32 bits with a size above 1. Vector units can do this in floats."""
    inverse = 1 / size
    for i in range(len(keys)):
        quotient = int32((keys[i] + 0.5) * inverse) if keys.itemsize == 4 else 0
        places[i] = keys[i] - uint32(uint32(quotient) * uint32(size))


@kernel
def add_values(keys: Array, values: Array, totals: Array, seen: Array) -> None:
    """Add each value at its key's remainder by the number of totals. That is marked as seen if it comes to zero."""
    places = np.empty(_TILE + _AHEAD, keys.dtype)
    for start in range(0, len(keys), _TILE):
        _remainders(keys[start : start + len(places)], len(totals), places)
        some = values[start : start + _TILE]
        for i in range(len(some)):
            if len(totals) > _CACHED:
                prefetch(totals, uint64(places[i + _AHEAD]))
            place = uint64(places[i])
            totals[place] = total = totals[place] + totals.dtype.type(some[i])
            if total == 0:
                seen[place] = True


@kernel
def add_deviations(keys: Array, values: Array, means: Array, squares: Array, counts: Array) -> None:
    """Welford's update of the mean, squared deviations and count at each key's remainder, likewise."""
    places = np.empty(_TILE, keys.dtype)
    for start in range(0, len(keys), _TILE):
        _remainders(keys[start : start + _TILE], len(means), places)
        some = values[start : start + _TILE]
        for i in range(len(some)):
            place, value = uint64(places[i]), means.dtype.type(some[i])
            count, gap = counts[place] + 1, value - means[place]
            mean = means[place] + gap / count
            squares[place] += (gap * (value - mean).conjugate()).real
            means[place], counts[place] = mean, count
