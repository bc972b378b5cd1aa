"""Turning the sorted keys of a matrix into compressed rows, with a length for each row and a column for each key."""

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.space import KeySpace

_kernels = LazyModule("tensor_engine.kernels.stretches")


def split_rows(space: KeySpace, keys: Array, first_row: int, lengths: Array, columns: Array) -> None:
    """Convert the sorted `keys` of a matrix to CSR form, in the given arrays.

    `columns` gets each key's column, and the number of keys in row r is added to ``lengths[r - first_row]``.
    """
    if space.words == 1:
        _kernels.split_rows(
            np.ascontiguousarray(keys), np.uint64(first_row), np.uint64(space.shape[1]), lengths, columns
        )
    else:
        rows, columns[:] = space.decode(keys, by_axis=True)
        np.add.at(lengths, rows - first_row, 1)
