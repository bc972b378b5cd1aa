"""Loops that combine values into totals: at any places, or over the stretches between edges.

The first argument of each points to the number of entries, or to that of stretches.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numpy import int64, uint64

from tensor_engine.kernels import CACHED_TOTALS
from tensor_engine.kernels.jit import inline, prefetch_far
from tensor_engine.kernels.loops import Loop, Pointer, after, as_element, summing_loop
from tensor_engine.kernels.vectors import FLOAT32, FLOAT64, INT64, Memory, Variable, Vector, vector_code

_AHEAD = 128  # Totals that do not fit the cache are prefetched this many entries before they are added to.
_LONG_STRETCH = 16  # From this many keys on, finding the end of a stretch is faster than looking at each key.
_FLOAT_KEYS = 2**50  # Double precision divides keys below this exactly.


@Loop
def add_at(
    count: Pointer, places: Pointer, values: Pointer, step: int, totals: Pointer, cells: int, seen: Pointer
) -> None:
    """Add ``values[i * step]`` to ``totals[places[i]]`` for `count` entries. There are `cells` totals.

    A total that comes to zero is marked in `seen`, to tell it from one that got no value.
    """
    length = count[0]
    for i in range(length):
        if cells > CACHED_TOTALS:
            prefetch_far(totals, int64(places[min(i + _AHEAD, length - 1)]))
        place = int64(places[i])
        totals[place] = total = totals[place] + values[i * step]
        if total == 0:
            seen[place] = True


@inline
def _better(best: Any, value: Any, wants_greatest: int, skips_nan: int) -> Any:
    is_better = value > best if wants_greatest else value < best
    return value if is_better | (best != best if skips_nan else value != value) else best


@Loop
def keep_extreme_at(
    count: Pointer,
    places: Pointer,
    values: Pointer,
    wants_greatest: int,
    skips_nan: int,
    totals: Pointer,
    cells: int,
    seen: Pointer,
) -> None:
    """Replace ``totals[places[i]]`` by its maximum or minimum with ``values[i]``, for ``count[0]`` entries.

    NaN loses to any number if `skips_nan` is set, and otherwise wins. There are `cells` totals. One that is not yet
    marked in `seen` takes the value as it is, and is then marked.
    """
    length = count[0]
    for i in range(length):
        if cells > CACHED_TOTALS:
            ahead = int64(places[min(i + _AHEAD, length - 1)])
            prefetch_far(totals, ahead)
            prefetch_far(seen, ahead)
        place, value = int64(places[i]), values[i]
        best = _better(totals[place], value, wants_greatest, skips_nan)
        totals[place] = best if seen[place] else value
        seen[place] = True


@Loop
def add_deviations_at(
    count: Pointer, places: Pointer, values: Pointer, means: Pointer, squares: Pointer, counts: Pointer, step: int
) -> None:
    """Add each value to a running variance, by Welford's method. Value i goes to the index ``places[i] * step``.

    At that index, `means` has the mean so far, `squares` the sum of squared deviations, and `counts` the number of
    values.
    """
    for i in range(count[0]):
        place, value = int64(places[i]) * step, values[i]
        weight, gap = counts[place] + 1, value - means[place]
        mean = means[place] + gap / weight
        squares[place] += (gap * (value - mean).conjugate()).real
        means[place], counts[place] = mean, weight


@Loop
def merge_deviations(count: Pointer, means: Pointer, squares: Pointer, weights: Pointer, total: Pointer) -> None:
    """Merge the statistics of `count` samples into `total`, which is a mean, a sum of squared deviations and a size.

    `means`, `squares` and `weights` have those three numbers for each sample.
    """
    for i in range(count[0]):
        weight, gap = total[2] + weights[i], means[i] - total[0]
        total[1] += squares[i] + (gap * gap * total[2] * (weights[i] / weight) if total[2] else 0.0)
        total[0] += gap * (weights[i] / weight)
        total[2] = weight


@Loop
def find_stretches(
    count: Pointer, keys: Pointer, group: Pointer, found: Pointer, quotients: Pointer, edges: Pointer
) -> None:
    """Find the runs of sorted `keys` that have the same quotient ``key // group``, and write their number to `found`.

    `quotients` gets each run's quotient. `edges` gets the position at which each starts, followed by the number of
    keys. If the runs are short, `quotients` must have room for one of each key.
    """
    length, size, number = count[0], group[0], 0
    last = uint64(keys[length - 1]) if length else uint64(0)
    if (
        length
        and last < _FLOAT_KEYS
        and int64(last // size - uint64(keys[0]) // size + uint64(1)) * _LONG_STRETCH > length
    ):
        inverse, previous = 1 / size, int64(-1)
        for i in range(length):  # This loop has no branch, since the processor could not predict one.
            quotient = int64((int64(keys[i]) + 0.5) * inverse)
            quotients[number], edges[number] = quotient, i
            number, previous = number + (quotient != previous), quotient
    else:
        start = 0
        while start < length:
            origin = uint64(keys[start]) // size * size
            quotients[number], edges[number] = origin // size, start
            number += 1
            for step in 256, 16, 1:
                while start + step <= length and uint64(keys[start + step - 1]) - origin < size:
                    start += step
    found[0], edges[number] = number, length


@Loop
def one_stretch(count: Pointer, found: Pointer, quotients: Pointer, edges: Pointer) -> None:
    """Describe `count` keys as a single run, in the form of `find_stretches`, for a reduction over all of them.

    `found` gets 1, or 0 if there are no keys. `quotients` gets 0, and `edges` gets 0 and the count.
    """
    found[0], quotients[0], edges[0], edges[1] = count[0] > 0, 0, 0, count[0]


@summing_loop
def sum_stretches(count: Pointer, edges: Pointer, values: Pointer, totals: Pointer) -> None:
    for stretch in range(count[0]):
        total = as_element(totals, values[edges[stretch]])
        for i in range(edges[stretch] + 1, edges[stretch + 1]):
            total += as_element(totals, values[i])
        totals[stretch] = total


@Loop
def count_stretches(count: Pointer, edges: Pointer, value: Pointer, totals: Pointer) -> None:
    """Write ``(edges[i + 1] - edges[i]) * value[0]`` to ``totals[i]``, which sums a constant over each slice."""
    for stretch in range(count[0]):
        totals[stretch] = (edges[stretch + 1] - edges[stretch]) * value[0]


@Loop
def extremes_of_stretches(
    count: Pointer, edges: Pointer, values: Pointer, wants_greatest: int, skips_nan: int, totals: Pointer
) -> None:
    for stretch in range(count[0]):
        best = values[edges[stretch]]
        for i in range(edges[stretch] + 1, edges[stretch + 1]):
            best = _better(best, values[i], wants_greatest, skips_nan)
        totals[stretch] = best


@summing_loop
def sum_deviations(count: Pointer, edges: Pointer, deviations: Pointer, sums: Pointer, squares: Pointer) -> None:
    """Write each slice's sum to `sums`, and its sum of squares to `squares`.

    Slice i is ``deviations[edges[i]:edges[i + 1]]``.
    """
    for stretch in range(count[0]):
        total = of_squares = 0.0
        for i in range(edges[stretch], edges[stretch + 1]):
            total += deviations[i]
            of_squares += deviations[i] * deviations[i]
        sums[stretch], squares[stretch] = total, of_squares


@Loop
def subtract_by_stretch(count: Pointer, edges: Pointer, values: Pointer, origins: Pointer, out: Pointer) -> None:
    """Write to `out` each slice ``values[edges[i]:edges[i + 1]]`` minus ``origins[i]``.

    This is a loop of its own, as a summing loop could reorder the subtraction.
    """
    for stretch in range(count[0]):
        origin = origins[stretch]
        for i in range(edges[stretch], edges[stretch + 1]):
            out[i] = values[i] - origin


@vector_code
def _dot_eights(places: Memory, values: Memory, vector: Memory, count: Any, out: Memory) -> Any:
    """Write the sum of ``values[i] * vector[places[i]]`` to `out`, eight terms at a time. Return how many were summed.

    That is `count` rounded down to a multiple of eight, or 0 unless `out` is float64 and the factors are floats. If it
    is 0, nothing is written. The caller adds the remaining terms.
    """
    if out.element != FLOAT64 or not all(each.element in (FLOAT32, FLOAT64) for each in (values, vector)):
        return None
    builder, sums = out.builder, Variable(Vector(out.builder, ir.VectorType(FLOAT64, 8)(None)))
    done = builder.and_(count, INT64(-8))
    with builder.if_then(builder.icmp_signed(">", done, INT64(0))):
        with cgutils.for_range_slice(builder, INT64(0), done, INT64(8)) as (start, _):
            # Single loads fetch the factors, as gather instructions take twice as long.
            factors = vector.picked([places.after(start)[lane] for lane in range(8)]).converted("fpext", FLOAT64)
            sums.set(factors.times_plus(values.after(start).load(8).converted("fpext", FLOAT64), sums.get()))
        total = sums.get()
        for half in 4, 2, 1:
            total = total.shuffled(range(half)) + total.shuffled(range(half, 2 * half))
        out.store(total)
    return done


@Loop
def dot_stretches(
    count: Pointer,
    edges: Pointer,
    quotients: Pointer,
    group: int,
    keys: Pointer,
    values: Pointer,
    vector: Pointer,
    out: Pointer,
) -> None:
    """Multiply `count` sparse rows of `group` columns by a dense `vector`, and write each row's dot product to `out`.

    Row i has the `keys` and `values` from ``edges[i]`` to ``edges[i + 1]``, and its row number is ``quotients[i]``.
    """
    for stretch in range(count[0]):
        factors = after(vector, -int64(quotients[stretch]) * group)
        start, stop = edges[stretch], edges[stretch + 1]
        done = _dot_eights((after(keys, start), after(values, start), factors, stop - start, after(out, stretch)))
        total = out[stretch] if done else as_element(out, 0)
        for i in range(start + int64(done), stop):
            total += as_element(out, values[i]) * factors[int64(keys[i])]
        out[stretch] = total
