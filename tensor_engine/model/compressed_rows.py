"""Converting between the keys of a matrix and compressed rows, which have a column for each key."""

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


def join_rows(space: KeySpace, first_row: int, ends: Array, columns: Array) -> Array | None:
    """Return the one-word keys of some entries of a CSR matrix, or None if one of their `columns` is out of range.

    The entries of row ``first_row + i`` end at the position ``ends[i]``, which is an int64. The last row must reach the
    end of `columns`, which must not be empty.
    """
    # Other types become int64, to limit compiled versions. An unsigned number that is too large for it turns negative.
    columns = np.require(columns, np.int32 if columns.dtype == np.int32 else np.int64, ["C", "A"])
    keys = np.empty(len(columns), space.dtype)
    return keys if _kernels.join_rows(ends, columns, np.uint64(first_row), np.uint64(space.shape[1]), keys) else None
