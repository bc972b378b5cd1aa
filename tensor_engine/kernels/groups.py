"""Compiled loops that add up groups of rows."""

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import high_product, inline, kernel, prefetch, summing_kernel

_CACHED = 2**18  # totals, beyond which each is fetched `_AHEAD` entries before it is added to
_AHEAD = 32


@kernel
def sum_groups(rows: Array, starts: Array, totals: Array) -> None:
    if rows.shape[1] == 1:  # the usual case, whose short groups an unrolled loop would only slow down
        cells, sums = rows.reshape(-1), totals.reshape(-1)
        for group in range(len(starts)):
            start = starts[group]
            stop = starts[group + 1] if group + 1 < len(starts) else len(rows)
            total = cells[uint64(start)]
            while start + 1 < stop:
                start += 1
                total += cells[uint64(start)]
            sums[group] = total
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
        cells, sums = rows.reshape(-1), totals.reshape(-1)
        for i in range(len(places)):
            sums[uint64(places[i])] += cells[i]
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
def _inverse(size: int) -> uint64:
    """For quotients that are exact if keys are below the size, or if it is above 1 and both are below 2**32."""
    return ~uint64(0) // uint64(size) + uint64(1) if size < 2**32 else uint64(0)


@kernel
def add_values(keys: Array, values: Array, totals: Array, seen: Array) -> None:
    """Add each value at its key's remainder by the number of totals. That is marked as seen if it comes to zero."""
    inverse, fetched = _inverse(len(totals)), len(keys) - _AHEAD if len(totals) > _CACHED else 0
    for i in range(len(keys)):
        if i < fetched:
            prefetch(totals, uint64(keys[i + _AHEAD]))
        place = uint64(keys[i]) - high_product(uint64(keys[i]), inverse) * uint64(len(totals))
        totals[place] = total = totals[place] + totals.dtype.type(values[i])
        if total == 0:
            seen[place] = True


@kernel
def add_deviations(keys: Array, values: Array, means: Array, squares: Array, counts: Array) -> None:
    """Welford's update of the mean, squared deviations and count at each key's remainder, likewise."""
    inverse = _inverse(len(means))
    for i in range(len(keys)):
        place = uint64(keys[i]) - high_product(uint64(keys[i]), inverse) * uint64(len(means))
        value = means.dtype.type(values[i])
        count, gap = counts[place] + 1, value - means[place]
        mean = means[place] + gap / count
        rest = value - mean
        squares[place] += (gap * rest.conjugate()).real
        means[place], counts[place] = mean, count
