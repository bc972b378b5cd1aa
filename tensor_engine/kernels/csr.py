"""The compiled loops that take rows from a CSR matrix."""

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel


@kernel
def taken_pointers(pointers: Array, rows: Array, out: Array) -> None:
    out[0] = 0
    for i in range(len(rows)):
        out[i + 1] = out[i] + (pointers[rows[i] + 1] - pointers[rows[i]])


@kernel
def take_entries(pointers: Array, rows: Array, scale: int, entries: Array, out: Array) -> None:
    """Copy the given `rows` of a CSR matrix from its array `entries` to `out`, end to end.

    `pointers` are the row pointers. One entry takes `scale` elements of the array.
    """
    done = 0
    for row in rows:
        some = entries[pointers[row] * scale : pointers[row + 1] * scale]
        target = out[done : done + len(some)]
        for i in range(len(some)):
            target[i] = some[i]
        done += len(some)
