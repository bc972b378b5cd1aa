"""The inner loop of `rows`."""

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel


@kernel
def split_rows(keys: Array, first_row: np.uint64, width: np.uint64, lengths: Array, columns: Array) -> None:
    """Write each sorted key's column, and add its row's entries to `lengths`, which start at `first_row`."""
    start, count = 0, len(keys)
    while start < count:
        row = np.uint64(keys[start]) // width
        origin = row * width
        stop = start + 1
        while stop + 16 <= count and np.uint64(keys[stop + 15]) - origin < width:
            stop += 16
        while stop < count and np.uint64(keys[stop]) - origin < width:
            stop += 1
        some, out = keys[start:stop], columns[start:stop]
        for i in range(len(some)):
            out[i] = np.uint64(some[i]) - origin
        lengths[row - first_row] += stop - start
        start = stop
