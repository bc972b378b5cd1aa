"""Compiled loops over the order codes of fibres. Fibre i has the entries from ``edges[i]`` to ``edges[i + 1]``.

`counts` says how many entries each code stands for. If it is empty, each stands for one.
"""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import high_product, inline, kernel

_KEPT_STOPS = 64


@kernel
def float_codes(bits: Array, sign: Any, infinity: Any, codes: Array) -> None:
    """Write to `codes` unsigned integers that sort as the floats with the given `bits` do.

    `sign` and `infinity` are the type's sign bit and the bits of its infinity. Both zeros get one code, and NaN the
    greatest.
    """
    word = codes.dtype.type
    for i in range(len(bits)):
        magnitude = word(bits[i] & word(~sign))
        code = word(sign - magnitude) if bits[i] & sign else word(sign + magnitude)
        codes[i] = word(sign | ~sign) if magnitude > infinity else code


@inline
def _count_around(codes: Array, pivot: Any) -> tuple[int, int]:
    """Return how many of the integers `codes` are less than `pivot`, and how many are equal to it."""
    less = equal = 0
    for i in range(len(codes)):
        less += codes[i] < pivot
        equal += codes[i] == pivot
    return less, equal


@kernel
def take_census(edges: Array, codes: Array, counts: Array, fills: Array, greatest: Any, census: Array) -> None:
    """Write four counts to each fibre's row of `census`: all entries, NaN, those below the fill value, and those at it.

    Fibre i has ``codes[edges[i]:edges[i + 1]]``, which are integers that sort as its values do. `fills` has the code of
    each fibre's fill value, and `greatest` is that of NaN. `counts`, unless empty, says how many entries each code
    stands for.
    """
    for fibre in range(len(edges) - 1):
        start, stop, fill = edges[fibre], edges[fibre + 1], fills[fibre]
        stored = last = less = equal = 0
        if len(counts):
            for i in range(start, stop):
                stored, last = stored + counts[i], last + counts[i] * (codes[i] == greatest)
                less, equal = less + counts[i] * (codes[i] < fill), equal + counts[i] * (codes[i] == fill)
        else:
            stored, last = stop - start, _count_around(codes[start:stop], greatest)[1]
            less, equal = _count_around(codes[start:stop], fill)
        census[fibre, 0], census[fibre, 1], census[fibre, 2], census[fibre, 3] = stored, last, less, equal


@inline
def _move_forward(codes: Array, bound: Any) -> None:
    """Move the integers in `codes` that are at most `bound` to the front, without a branch that depends on them."""
    front = uint64(0)
    for i in range(len(codes)):
        code = codes[i]
        codes[i] = codes[front]
        codes[front] = code
        front += uint64(code <= bound)


@kernel
def select(edges: Array, codes: Array, places: Array, found: Array) -> None:
    """Write to ``found[i, j]`` the number that would be at index ``places[i, j]`` if fibre i were sorted.

    Fibre i is ``codes[edges[i]:edges[i + 1]]``, and is rearranged. Its places ascend, apart from negative ones, which
    are passed over. This is quickselect. It keeps the ends of the stretches that it has set apart, so the next place is
    looked for only in its own stretch.
    """
    stops, seed = np.empty(_KEPT_STOPS, np.int64), uint64(1)
    for fibre in range(len(edges) - 1):
        start, stop, depth = edges[fibre], edges[fibre + 1], 0
        pivot, known = codes[start], start  # The places before `known` that may still be asked for hold the pivot.
        for column in range(places.shape[1]):
            place = edges[fibre] + places[fibre, column]
            while place >= stop:
                depth -= 1
                start, stop = stop, stops[depth]
            while place >= known:
                seed = seed * uint64(6364136223846793005) + uint64(1)
                stretch = codes[start:stop]
                pivot = stretch[high_product(seed, uint64(len(stretch)))]
                less, equal = _count_around(stretch, pivot)
                if place < start + less:
                    _move_forward(stretch, codes.dtype.type(pivot - uint64(1)))
                    if depth < _KEPT_STOPS:
                        stops[depth] = stop
                        depth += 1
                    stop = start + less
                elif place >= start + less + equal:
                    _move_forward(stretch, pivot)
                    start += less + equal
                else:
                    known = start + less + equal
            found[fibre, column] = pivot


@kernel
def rank_sorted(
    edges: Array, codes: Array, counts: Array, fills: Array, unstored: Array, done: Array, ranks: Array
) -> None:
    """Write to `ranks` the rank of each value within its fibre, from 1 on. Ties get their average rank.

    Fibre i has the sorted values ``codes[edges[i]:edges[i + 1]]``, and ``unstored[i]`` more cells with the value
    ``fills[i]``. `counts`, unless empty, says how many entries each code stands for. `done` counts each fibre's entries
    in earlier calls, and is advanced.
    """
    for fibre in range(len(edges) - 1):
        start, stop, before, fill = uint64(edges[fibre]), uint64(edges[fibre + 1]), done[fibre], fills[fibre]
        while start < stop:
            code, end, ties = codes[start], start, 0
            while end < stop and codes[end] == code:
                ties += counts[end] if len(counts) else 1
                end += uint64(1)
            rank = before + (ties + 1) / 2 + unstored[fibre] * ((code > fill) + (code >= fill)) / 2
            for i in range(start, end):
                ranks[i] = rank
            start, before = end, before + ties
        done[fibre] = before


@kernel
def add_ranks(
    edges: Array, ranks: Array, counts: Array, groups: Array, middle: float, of_fill: Array, sums: Array
) -> None:
    """Add entries to the rank sums of a rank test. `sums` has a row for each fibre, and a column for each group.

    Fibre i has the entries from ``edges[i]`` to ``edges[i + 1]``. Each adds its rank less the fill value's,
    ``of_fill[i]``, to the column that `groups` names, and its rank's squared distance from `middle` to an extra last
    column. `counts`, unless empty, says how often each entry counts.
    """
    for fibre in range(len(edges) - 1):
        row, squares = sums[fibre], 0.0
        for i in range(uint64(edges[fibre]), uint64(edges[fibre + 1])):
            count = counts[i] if len(counts) else 1
            row[uint64(groups[i])] += count * (ranks[i] - of_fill[fibre])
            squares += count * (ranks[i] - middle) ** 2
        row[-1] += squares
