"""Gustavson's sparse product: a row of the result is added up in an array, and a bitmap gives its columns in order."""

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel, prefetch, trailing_zeros, viewed

_MOST_PRODUCTS = 2**24  # in one call, so that a job can be stopped
_AHEAD = 4  # entries
_1, _3, _6, _9, _63 = map(uint64, (1, 3, 6, 9, 63))


@kernel
def multiply_rows(
    left: tuple[Array, Array, Array, Array],
    right: tuple[Array, Array, Array],
    row: tuple[Array, Array, Array, Array],
    is_last: bool,
    keys: Array,
    sums: Array,
) -> tuple[int, int]:
    """Work through some entries, until `keys` and `sums` are nearly full. Returns how many were taken, and given.

    `left` has, for each entry, the first key of the result's row, where its partners start and stop, and its value.
    `right` has the partners' columns and values, and what each column stands for, or nothing if that is itself.
    `row` is the unfinished one: its first key, its totals, a bit for each, and a byte for each 512 bits. It is given
    when the next one starts, or after the entries if they are the last.
    """
    (origins, starts, stops, factors), (columns, values, names), (origin, totals, bits, marks) = left, right, row
    marked, taken, given, products = viewed(marks, uint64), 0, uint64(0), 0
    while taken < len(origins) + is_last and products < _MOST_PRODUCTS:
        if taken == len(origins) or origins[taken] != origin[0]:
            for group in range(uint64(len(marked))):
                while marked[group]:
                    line = (group << _3) + (trailing_zeros(marked[group]) >> _3)
                    for place in range(line << _3, (line + _1) << _3):
                        word = bits[place]
                        if word and given + uint64(64) > uint64(len(keys)):
                            return taken, int(given)
                        bits[place] = 0
                        while word:
                            column = (place << _6) + trailing_zeros(word)
                            keys[given] = origin[0] + (names[column] if len(names) else column)
                            sums[given], totals[column] = totals[column], 0
                            word &= word - _1
                            given += _1
                    marked[group] &= marked[group] - _1
            if taken == len(origins):
                break
            origin[0] = origins[taken]
        ahead = uint64(starts[min(taken + _AHEAD, len(starts) - 1)])
        prefetch(columns, ahead)
        prefetch(values, ahead)
        factor = factors[taken]
        for i in range(uint64(starts[taken]), uint64(stops[taken])):
            column = uint64(columns[i])
            totals[column] += factor * values[i]
            bits[column >> _6] |= _1 << (column & _63)
            marks[column >> _9] = 1
        products += stops[taken] - starts[taken]
        taken += 1
    return taken, int(given)
