"""Compiled loops over the stretches of sorted keys that have one quotient by `group`, such as the rows of a matrix."""

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel


@inline
def _end(keys: Array, start: int, origin: uint64, group: uint64) -> int:
    for step in 256, 16, 1:
        while start + step <= len(keys) and uint64(keys[uint64(start + step - 1)]) - origin < group:
            start += step
    return start


@kernel
def split_rows(keys: Array, first_row: uint64, width: uint64, lengths: Array, columns: Array) -> None:
    """Convert the sorted `keys` of a matrix with `width` columns to CSR form.

    `columns` gets each key's column, and the number of keys in row r is added to ``lengths[r - first_row]``.
    """
    start = 0
    while start < len(keys):
        row = uint64(keys[start]) // width
        origin = row * width
        stop = _end(keys, start + 1, origin, width)
        some, out = keys[start:stop], columns[start:stop]
        for i in range(len(some)):
            out[i] = uint64(some[i]) - origin
        lengths[row - first_row] += stop - start
        start = stop


@kernel
def join_rows(ends: Array, columns: Array, first_row: uint64, width: uint64, keys: Array) -> bool:
    """Write the keys of entries in CSR form to `keys`, and return whether all `columns` lie from 0 up to `width`.

    The entries of row ``first_row + i`` end at the position ``ends[i]``.
    """
    start, least, greatest = 0, columns[0], columns[0]
    for row in range(len(ends)):
        stop, origin = max(start, ends[row]), (first_row + uint64(row)) * width
        some, out = columns[start:stop], keys[start:stop]
        for i in range(len(some)):
            out[i] = origin + uint64(some[i])
            least, greatest = min(least, some[i]), max(greatest, some[i])
        start = stop
    return bool(least >= 0 and uint64(greatest) < width)
