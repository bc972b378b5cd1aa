"""Compiled loops that add up groups of rows."""

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel


@kernel
def sum_number_groups(numbers: Array, starts: Array, totals: Array) -> None:
    """Write the sum of ``numbers[starts[i]:starts[i + 1]]`` to ``totals[i]``. The last group runs to the end.

    No group may be empty. The inner loop is kept from being unrolled, which would only slow short groups down.
    """
    for group in range(len(starts)):
        start = starts[group]
        stop = starts[group + 1] if group + 1 < len(starts) else len(numbers)
        total = numbers[uint64(start)]
        while start + 1 < stop:
            start += 1
            total += numbers[uint64(start)]
        totals[group] = total


@kernel
def sum_groups(rows: Array, starts: Array, totals: Array) -> None:
    """Write the column sums of ``rows[starts[i]:starts[i + 1]]`` to ``totals[i]``. The last group runs to the end.

    No group may be empty.
    """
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
    """Write the sum of ``rows[starts[i]:starts[i + 1]]`` to ``totals[i]``. The last group runs to the end.

    Each row, and each total, is a 128-bit integer in two words, with the high word first.
    """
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
    """Add ``rows[i]`` to ``totals[places[i]]``, for each i."""
    if rows.shape[1] == 1:
        for i in range(len(places)):
            totals[uint64(places[i]), 0] += rows[uint64(i), 0]
        return
    for i in range(len(places)):
        for column in range(rows.shape[1]):
            totals[uint64(places[i]), column] += rows[i, column]


@kernel
def add_wide_at(places: Array, rows: Array, totals: Array) -> None:
    """Add ``rows[i]`` to ``totals[places[i]]``, where each row is a 128-bit integer with the high word first."""
    for i in range(len(places)):
        place = uint64(places[i])
        totals[place, 1] = low = totals[place, 1] + rows[i, 1]
        totals[place, 0] += rows[i, 0] + uint64(low < rows[i, 1])
