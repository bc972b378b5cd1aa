"""Converts a tensor to one of scipy's sparse arrays. Each block is decoded straight into the arrays of the result."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.execute import append_blocks, expected_entries, fill_with_entries
from tensor_engine.model import Array, Block, KeySpace, split_rows
from tensor_engine.plan import Node, transpose
from tensor_engine.runtime import Engine
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.core import TensorCore
from tensor_engine.tensor.fill_values import refill_advice


def check_zero_fill(t: TensorCore) -> None:
    if t.fill_value != 0:
        raise ValueError(
            f"scipy has no fill value but zero, and this one is {t.fill_value}. to_sparse() keeps it, and gives an "
            f"array of pydata/sparse. For scipy, give the tensor a fill value of zero. {refill_advice()}"
        )


def in_scipy_type(node: Node) -> Node:
    """Convert a node of float16, which scipy's sparse arrays cannot hold, to float32."""
    return elementwise.cast(node, np.dtype(np.float32)) if node.dtype == np.float16 else node


def _index_type(*sizes: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if max(sizes) < 2**31 else np.int64)


def csr_of(pointers: Array, columns: Array, values: Array, shape: tuple[int, ...]) -> Any:
    """Wrap the row pointers, column indices and values of a matrix in a scipy ``csr_array``.

    The columns of each row must be ascending and distinct. They are copied only if their type must change.
    """
    index = _index_type(len(values), *shape)
    arrays = values, columns.astype(index, copy=False), pointers.astype(index, copy=False)
    array = import_extra("scipy.sparse", "scipy").csr_array(arrays, shape=shape)
    array.has_canonical_format = True
    return array


def _csr(space: KeySpace, dtype: np.dtype[Any], rows: range, expected: int, fill: Callable[..., None]) -> Any:
    """Build a scipy ``csr_array`` of some `rows` of a matrix, which have about `expected` entries.

    `fill` supplies the entries. It is called with a list of two arrays, for the column indices and the values, and with
    a function ``put(block, columns, values)``. It must call that for each block of entries, with the slices of the two
    arrays where the block belongs.
    """
    check_fits_machine(8 * len(rows), f"A pointer for each of {len(rows):,} rows", "Use to_scipy(), which needs none")
    width, pointers, lock = space.shape[1], np.zeros(len(rows) + 1, np.int64), threading.Lock()

    def put(block: Block, columns: Array, values: Array) -> None:
        first = block.first // width
        lengths = np.zeros(block.last // width - first + 1, np.int64)
        split_rows(space, block.keys, first, lengths, columns)
        values[:] = block.values
        with lock:  # Two threads may have parts of one row.
            pointers[first - rows.start + 1 :][: len(lengths)] += lengths

    columns, values = np.empty(expected, _index_type(expected, len(rows), width)), np.empty(expected, dtype)
    fill([columns, values], put)
    return csr_of(pointers.cumsum(out=pointers), columns, values, (len(rows), width))


def compressed_rows(space: KeySpace, dtype: np.dtype[Any], rows: range, blocks: Iterable[Block], expected: int) -> Any:
    """Return some `rows` of a matrix as a ``csr_array``. `blocks` are their sorted entries, about `expected` in all."""
    return _csr(space, dtype, rows, expected, partial(append_blocks, blocks))


def to_compressed(t: TensorCore, engine: Engine) -> Any:
    """Load a matrix into memory as a scipy ``csr_array``, or as a ``csc_array`` if that saves sorting its entries.

    A tensor that does not have two axes gives a ``coo_array``. Raises ValueError unless the fill value is zero.
    """
    check_zero_fill(t)
    if t.ndim != 2:
        return to_coo(t, engine)  # scipy converts a vector, and refuses more axes.
    is_by_columns = t._node.order == (1, 0) and t.shape[1] <= max(t.shape[0], expected_entries(t._node))
    node = in_scipy_type(transpose(t._node, (1, 0)) if is_by_columns else t._node)
    fill = partial(fill_with_entries, node, engine)
    array = _csr(node.space, node.dtype, range(node.shape[0]), expected_entries(node), fill)
    return array.T if is_by_columns else array


def to_coo(t: TensorCore, engine: Engine) -> Any:
    """Load a tensor into memory as a scipy ``coo_array`` in row-major order. The fill value must be zero."""
    scipy, node = import_extra("scipy.sparse", "scipy"), in_scipy_type(t._node)
    check_zero_fill(t)

    def put(block: Block, values: Array, *axes: Array) -> None:
        values[:] = block.values
        for axis, positions in zip(axes, node.space.decode(block.keys, by_axis=True), strict=True):
            axis[:] = positions

    values, *axes = (np.empty(expected_entries(node), each) for each in (node.dtype, *[_index_type(*t.shape)] * t.ndim))
    fill_with_entries(node, engine, [values, *axes], put)
    array = scipy.coo_array((values, tuple(axes)), shape=t.shape)
    array.has_canonical_format = True
    return array
