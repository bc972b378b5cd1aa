"""The compiled loops of a top-k. A *heap* is an array of values and one of their indices, with the worst first."""

from typing import Any

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch

_MOST_PRODUCTS = 2**24  # One call makes about this many products at most, so that a job can be stopped.
_AHEAD = 4  # Rows are prefetched this many entries ahead.


@inline
def _loses(a: Any, b: Any, largest: bool) -> bool:
    return a < b if largest else a > b


@inline
def _is_worse(a: Any, i: Any, b: Any, j: Any, largest: bool) -> bool:
    """Return whether the value `a` at index `i` ranks below the value `b` at index `j` in a top-k.

    Greater values are better if `largest` is set, and otherwise smaller ones. NaN is the worst, and a higher index
    loses a tie.
    """
    if (a != a) | (b != b):
        return (a != a) & ((b == b) | (i > j))
    return _loses(a, b, largest) | ((a == b) & (i > j))


@inline
def _sink(best: Array, indices: Array, start: int, value: Any, index: Any, largest: bool) -> None:
    """Put a value and its index into a binary heap at position `start`, and sift them down to where they belong.

    The heap is the values `best` with their `indices`, and has the worst on top. `largest` says that greater values are
    better.
    """
    place, last = uint64(start), uint64(len(best) - 1)
    while place + place < last:
        left = place + place + uint64(1)
        right = min(left + uint64(1), last)
        child = right if _is_worse(best[right], indices[right], best[left], indices[left], largest) else left
        if not _is_worse(best[child], indices[child], value, index, largest):
            break
        best[place], indices[place], place = best[child], indices[child], child
    best[place], indices[place] = value, index


@kernel
def mark_best(values: Array, edges: Array, largest: bool, best: Array, indices: Array, kept: Array) -> None:
    """Set `kept` at the k largest values of each slice ``values[edges[i]:edges[i + 1]]``, or at the k smallest.

    `best` and `indices` are work arrays for a heap, and their length is k.
    """
    for number in range(len(edges) - 1):
        start, stop = edges[number], edges[number + 1]
        if stop - start <= len(best):
            kept[start:stop] = True
            continue
        for place in range(len(best) - 1, -1, -1):
            _sink(best, indices, place, values[start + place], uint64(start + place), largest)
        worst = best[0]
        for i in range(uint64(start + len(best)), uint64(stop)):
            if _loses(worst, values[i], largest) or (worst != worst and values[i] == values[i]):
                _sink(best, indices, 0, values[i], i, largest)
                worst = best[0]
        for index in indices:
            kept[index] = True


@kernel
def best_of_products(
    left: tuple[Array, Array, Array, Array],
    right: tuple[Array, Array, Array],
    row: tuple[Array, Array, Array, Array, Array],
    heap: tuple[Array, Array],
    largest: bool,
    is_last: bool,
    keys: Array,
    sums: Array,
) -> tuple[int, int]:
    """Multiply two sparse matrices, and write the top k entries of each result row to `keys` and `sums`, unsorted.

    Return how many left entries were taken and how many results were written. `heap` is two work arrays of length k.

    `left` has, for each left entry, the first key of the result's row, the start and stop of the right entries that it
    multiplies, and its value. `right` has those entries' column numbers and values, and the column that each number
    stands for, or nothing if that is itself.

    `row` carries the unfinished row from call to call, until `is_last`: its first key and its number of columns, its
    totals, a flag for each, those columns, and room for their totals in the result's type. Entries are ranked in that
    type.
    """
    (origins, starts, stops, factors), (columns, values, names) = left, right
    (state, totals, seen, touched, rounded), (best, indices) = row, heap
    taken, given, products, count = 0, 0, 0, state[1]
    while taken < len(origins) + is_last and products < _MOST_PRODUCTS:
        if taken == len(origins) or origins[taken] != state[0]:
            if given + len(best) > len(keys):
                break
            for i in range(count):
                rounded[i], totals[touched[i]], seen[touched[i]] = totals[touched[i]], 0, 0
            if count <= len(best):
                for i in range(count):
                    best[i], indices[i] = rounded[i], touched[i]
            else:
                for place in range(len(best) - 1, -1, -1):
                    _sink(best, indices, place, rounded[place], uint64(touched[place]), largest)
                worst = best[0]
                for i in range(uint64(len(best)), count):
                    if not _loses(rounded[i], worst, largest):
                        if _is_worse(worst, indices[0], rounded[i], uint64(touched[i]), largest):
                            _sink(best, indices, 0, rounded[i], uint64(touched[i]), largest)
                        worst = best[0]
            for i in range(min(count, uint64(len(best)))):
                keys[given], sums[given] = state[0] + (names[indices[i]] if len(names) else indices[i]), best[i]
                given += 1
            count = uint64(0)
            if taken == len(origins):
                break
            state[0] = origins[taken]
        ahead = uint64(starts[min(taken + _AHEAD, len(starts) - 1)])
        for line in range(3):
            prefetch(columns, ahead + uint64(16 * line))
            prefetch(values, ahead + uint64(16 * line))
        factor = factors[taken]
        for i in range(uint64(starts[taken]), uint64(stops[taken])):
            column = uint64(columns[i])
            totals[column] += factor * values[i]
            touched[count] = column
            count += uint64(seen[column] == 0)
            seen[column] = 1
        products += stops[taken] - starts[taken]
        taken += 1
    state[1] = count
    return taken, given
