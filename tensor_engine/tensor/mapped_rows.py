"""Applies a caller's function to the whole rows of a matrix."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.errors import import_extra
from tensor_engine.ingest import check_value_type
from tensor_engine.model import RowFunction, checked_rows, csr_rows
from tensor_engine.plan import AlongFibres, Empty, broadcast, concatenation
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.core import TensorCore
from tensor_engine.tensor.fill_values import require_zero_fill
from tensor_engine.tensor.mapped_functions import differing, variable_watches
from tensor_engine.tensor.scipy_output import in_scipy_type

_T = TypeVar("_T", bound=TensorCore)
_Function = Callable[[Any], Any]

#: The rows that a function is tried on: small positive numbers in the first columns. The last row is empty.
_SAMPLE = np.array([[3, 1, 0, 2], [7, 0, 4, 5], [1, 6, 0, 0], [0, 0, 0, 0]])


def _tried(function: _Function, t: TensorCore, rows: slice, width: int) -> Any:
    """Return what the function of `map_rows` makes of some `rows` of a small test matrix, or None if it raises.

    The matrix has the columns and the type of `t`, and the result must have `width` columns.
    """
    cells = _SAMPLE[rows, : t.shape[1]]
    edges = np.append(0, np.count_nonzero(cells, axis=1).cumsum())
    given = csr_rows(edges, cells.nonzero()[1], cells[cells != 0].astype(t.dtype), t.shape[1])
    try:
        with np.errstate(all="ignore"):
            result = function(given)
    except Exception:  # The function need not take these rows, and the real ones will show any fault that it has.
        return None
    return checked_rows(result, len(cells), width).copy()


def _are_alike(first: Any, second: Any) -> bool:
    columns = np.union1d(first.indices, second.indices)
    cells = np.zeros((2, first.shape[0], len(columns)), np.result_type(first.dtype, second.dtype))
    for own, entries in zip(cells, (first.tocoo(), second.tocoo()), strict=True):
        own[entries.row, columns.searchsorted(entries.col)] = entries.data
    return not differing(cells[0].ravel(), cells[1].ravel(), [_SAMPLE]).any()


def _check_rows_apart(function: _Function, t: TensorCore, results: Any) -> None:
    """Raise if the function of `map_rows` gives a row another result alone than it gave among others, in `results`.

    The rows are those of a small test matrix. A function whose results are random passes.
    """
    for row in range(count := results.shape[0]):
        alone = _tried(function, t, slice(row, row + 1), results.shape[1])
        if alone is None or _are_alike(results[row : row + 1], alone):
            continue
        again = (_tried(function, t, slice(count), results.shape[1]) for _ in range(8))
        if all(each is not None and _are_alike(results, each) for each in again):
            raise ValueError(
                "The result of the function of map_rows for a row depends on the other rows that it is called with. "
                "It gets a few rows at a time, in no fixed groups. Compute what needs all rows first, as with "
                "t.sum(axis=0).todense(), and use that in the function."
            )
        return


def map_rows(t: _T, function: _Function, columns: int | None, dtype: DTypeLike | None) -> _T:
    import_extra("scipy.sparse", "scipy")
    if t.ndim != 2:
        raise ValueError(f"map_rows takes a matrix; got shape {t.shape}. Reshape it, as with t.reshape(len(t), -1).")
    if not callable(function):
        raise TypeError(f"map_rows takes a function of a CSR array; got {function!r:.60}.")
    require_zero_fill((t := t._zero_filled())._node, "map_rows")
    t = t._like(in_scipy_type(t._node))
    if dtype is not None and np.dtype(dtype) == np.float16:
        wide = map_rows(t, function, columns, np.float32)
        return wide._like(elementwise.cast(wide._node, np.dtype(np.float16)))
    if (width := t.shape[1] if columns is None else operator.index(columns)) < 0:
        raise ValueError(f"columns is the number of columns that the function returns; got {columns}.")

    watches = variable_watches(function, "map_rows", "Call persist() on the result before you change it.")
    sample = _tried(function, t, slice(None), width)
    # Rows without entries are passed over only if the function is known to leave them empty.
    is_marked = sample is None or sample[-1:].count_nonzero() > 0
    if sample is None:
        sample = _tried(function, t, slice(-1), width)
    if sample is not None:
        _check_rows_apart(function, t, sample)
    result_type = np.dtype((t if sample is None else sample).dtype if dtype is None else dtype).newbyteorder("=")
    check_value_type(result_type)
    axes = t._axes if columns is None else [t._axes[0], t._axes[1].bare]
    if not (len(t) and width):
        return t._like(Empty((len(t), width), result_type.type(0)), axes)

    node = t._node
    if is_marked:
        node = concatenation([node, broadcast(as_node(np.ones((1, 1), t.dtype), t._engine), (len(t), 1))], 1)
    row_entries = width if sample is None else int(np.diff(sample.indptr).max())
    kernel = RowFunction(node.shape[1:], node.fill, function, width, result_type, is_marked, row_entries)
    result = AlongFibres([node], kernel)
    # What the function changes by itself, such as a random generator or a count of its calls, is not watched.
    result.watches = [watch for watch in watches if not watch.has_changed()]
    return t._like(result, axes)
