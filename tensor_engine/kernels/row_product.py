"""Gustavson's sparse product: a row of the result is added up in an array, and a bitmap gives its columns in order."""

from typing import Any

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import count_bits, inline, kernel, prefetch, trailing_zeros, viewed
from tensor_engine.kernels.semirings import plus, times

_MOST_PRODUCTS = 2**24  # One call makes about this many products at most, so that a job can be stopped.
_AHEAD = 8  # Rows are prefetched this many entries ahead.
_SEARCH_COST = 32  # This many columns can be tested against a mask in the time that it takes to search for one.
_0, _1, _3, _6, _9, _63 = map(uint64, (0, 1, 3, 6, 9, 63))


@inline
def _first_at_least(columns: Array, start: uint64, stop: uint64, wanted: Any) -> uint64:
    """Return the position of the first of the sorted ``columns[start:stop]`` that is at least `wanted`.

    If all are less, return that of the last. The slice must not be empty.
    """
    length = stop - start
    while length > _1:
        half = length >> _1
        start += half if columns[start + half - _1] < wanted else _0
        length -= half
    return start


@kernel
def multiply_rows(
    semiring: Any,
    identity: Any,
    left: tuple[Array, Array, Array, Array],
    columns: Array,
    values: Array | None,
    names: Array,
    row: tuple[Array, Array, Array, Array],
    mask: tuple[Array, ...] | None,
    is_last: bool,
    keys: Array,
    sums: Array,
) -> tuple[int, int]:
    """Multiply two sparse matrices in a semiring, row by row, until the outputs `keys` and `sums` are nearly full.

    Return how many left entries were taken, and how many results were written.

    `left` has, for each entry, the first key of the result's row, where its partners start and stop, and its value. Its
    partners are the right entries that it multiplies. They have `columns`, and `values` if the semiring reads those.
    `names` has what each column stands for, or nothing if that is itself.

    `row` holds the unfinished row: its state, its totals, a bit for each, and a byte for each 512 bits. It is written
    when the next one starts, or after the entries if `is_last`. That end counts as one more entry that was taken. The
    state says whether there is such a row, its first key, and where its cells start and stop in the mask.

    `mask` has, for each cell that is wanted, the first key of its row and its column. Then come a bit for each column,
    for each word of those bits the number of the row's cells before it, and room to list one more partner than a row
    has cells. With a mask, a row has a total for each of its cells, and not for each column.
    """
    (origins, starts, stops, factors), (state, totals, bits, marks) = left, row
    marked, taken, given, products = viewed(marks, uint64), 0, _0, _0
    is_open, origin, low, high = state[0] > 0, state[1], state[2], state[3]
    if mask is not None:
        mask_origins, wanted, allowed, ranks, picked = mask
    while taken < len(origins) + is_last and products < _MOST_PRODUCTS:
        if is_open and (taken == len(origins) or origins[taken] != origin):
            for group in range(uint64(len(marked))):
                while marked[group]:
                    line = (group << _3) + (trailing_zeros(marked[group]) >> _3)
                    for place in range(line << _3, (line + _1) << _3):
                        word = bits[place]
                        if word and given + uint64(64) > uint64(len(keys)):
                            state[0], state[1], state[2], state[3] = _1, origin, low, high
                            return taken, int(given)
                        bits[place] = 0
                        while word:
                            slot = column = (place << _6) + trailing_zeros(word)
                            if mask is not None:
                                column = uint64(wanted[low + slot])
                            keys[given] = origin + (names[column] if len(names) else column)
                            sums[given], totals[slot] = totals[slot], identity
                            word &= word - _1
                            given += _1
                    marked[group] &= marked[group] - _1
            if mask is not None:
                for cell in range(low, high):
                    allowed[uint64(wanted[cell]) >> _6] = 0
            is_open = False
        if taken == len(origins):
            taken += 1
            break
        if not is_open:
            is_open, origin, low = True, origins[taken], high
            if mask is not None:
                while low < uint64(len(wanted)) and mask_origins[low] < origin:
                    low += _1
                high = low
                while high < uint64(len(wanted)) and mask_origins[high] == origin:
                    column = uint64(wanted[high])
                    ranks[column >> _6] = high - low - count_bits(allowed[column >> _6])
                    allowed[column >> _6] |= _1 << (column & _63)
                    high += _1
        ahead = uint64(starts[min(taken + _AHEAD, len(starts) - 1)])
        prefetch(columns, ahead)
        prefetch(columns, ahead + uint64(16))
        if values is not None:
            prefetch(values, ahead)
        factor, start, stop = factors[taken], uint64(starts[taken]), uint64(stops[taken])
        count = stop - start
        if mask is not None:
            # The partners that the mask wants are listed without a branch, which the processor could not predict.
            count = _0
            if (high - low) * uint64(_SEARCH_COST) < stop - start:
                for cell in range(low, high):
                    picked[count] = found = _first_at_least(columns, start, stop, wanted[cell])
                    count += uint64(columns[found] == wanted[cell])
            else:
                for i in range(start, stop):
                    picked[count], column = i, uint64(columns[i])
                    count += allowed[column >> _6] >> (column & _63) & _1
        for turn in range(count):
            partner = start + turn if mask is None else picked[turn]
            slot = uint64(columns[partner])
            if mask is not None:
                slot = uint64(ranks[slot >> _6]) + count_bits(allowed[slot >> _6] & ((_1 << (slot & _63)) - _1))
            value = factor if values is None else values[partner]
            totals[slot] = plus(semiring, totals, totals[slot], times(semiring, totals, factor, value))
            bits[slot >> _6] |= _1 << (slot & _63)
            marks[slot >> _9] = 1
        products += stop - start
        taken += 1
    state[0], state[1], state[2], state[3] = is_open, origin, low, high
    return taken, int(given)
