"""The kernel that hands the rows of a matrix to a caller's function, as scipy's CSR arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.kernels import Array
from tensor_engine.model.block import Block
from tensor_engine.model.casts import checked_cast
from tensor_engine.model.fibre_kernel import FibreKernel, Fibres, Room


def csr_rows(edges: Array, columns: Array, values: Array, width: int) -> Any:
    """Return the rows as a CSR array with its own copies of the data, so that a caller's function may write to it."""
    scipy = import_extra("scipy.sparse", "scipy")
    index = scipy.get_index_dtype(maxval=max(width, len(values)))
    rows = scipy.csr_array((values.copy(), columns.astype(index), edges.astype(index)), (len(edges) - 1, width))
    rows.has_canonical_format = True
    return rows


def checked_rows(result: Any, count: int, width: int) -> Any:
    """Check what a caller's function returned for `count` rows, and return it as a canonical CSR array."""
    scipy = import_extra("scipy.sparse", "scipy")
    if not (scipy.issparse(result) or isinstance(result, np.ndarray)) or result.ndim != 2:
        found = f"an array of shape {result.shape}" if hasattr(result, "shape") else repr(type(result).__name__)
        raise TypeError(f"The function of map_rows must return a scipy sparse matrix or a 2-D array; got {found}.")
    if result.shape[0] != count:
        raise ValueError(
            f"The function of map_rows was given {count:,} rows and returned {result.shape[0]:,}. It must return a row "
            "for each row. To leave rows out, index the tensor."
        )
    if result.shape[1] != width:
        raise ValueError(
            f"The function of map_rows returned {result.shape[1]:,} columns, not {width:,}. If that is intended, give "
            f"columns={result.shape[1]}."
        )
    # A new array does not trust the flags of one whose indices the function may have changed in place.
    rows = scipy.csr_array(result)
    rows = scipy.csr_array((rows.data, rows.indices, rows.indptr), rows.shape)
    try:
        rows.check_format()
    except ValueError as error:
        raise ValueError(f"The function of map_rows returned a CSR array that is not valid: {error}.") from None
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


@dataclass(frozen=True, eq=False)
class RowFunction(FibreKernel):
    """Calls `function` on batches of rows. Each row of the result has `columns` cells of `dtype`."""

    function: Callable[[Any], Any]
    columns: int
    dtype: np.dtype[Any]
    #: Whether each row ends in an extra entry, which is there only so that rows without entries are visited.
    is_marked: bool
    #: The most entries that the function was seen to make of a short row.
    row_entries: int

    label = "call the function on whole rows"
    is_foreign = True

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.columns,)

    @property
    def result_fill(self) -> np.generic:
        zero: np.generic = self.dtype.type(0)
        return zero

    @property
    def usual_growth(self) -> int:
        return 1

    @property
    def fibre_bytes(self) -> int:
        return 32 + 48 * self.row_entries

    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        fibres = next(batches)
        edges, columns, values, width = fibres.edges, fibres.positions(), fibres.block.values, self.shape[0]
        if self.is_marked:
            is_kept = columns < (width := width - 1)
            edges, columns, values = edges - np.arange(len(edges)), columns[is_kept], values[is_kept]
        rows = checked_rows(self.function(csr_rows(edges, columns, values, width)), len(fibres.keys), self.columns)
        if rows.nnz:
            results = checked_cast(rows.data, self.dtype, lambda _: "A result of the function of map_rows")
            # The function may use its arrays again for the next rows.
            yield Block(fibres.keys_at(self.columns, np.diff(rows.indptr), rows.indices), results.copy())
