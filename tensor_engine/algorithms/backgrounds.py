"""Splitting a matrix with a background for the solvers, into sparse entries D and a few outer products U W'."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.model import Array, long_axes
from tensor_engine.plan import Node
from tensor_engine.tensor import BaseTensor, persist
from tensor_engine.tensor.backgrounds.contracting import Split, split
from tensor_engine.tensor.backgrounds.formulas import constant
from tensor_engine.tensor.backgrounds.mapping import with_background
from tensor_engine.tensor.backgrounds.operands import Operands
from tensor_engine.tensor.backgrounds.separating import Product

_MAX_CANCELLATION = 1e6  # A column's squares may be this many times greater in D than in the matrix itself.


class LowRank(NamedTuple):
    """The matrix ``left @ right.T``, which corrects the Gram matrix of a sparse part to that of the whole matrix."""

    left: Array
    right: Array


def computed(t: BaseTensor) -> BaseTensor:
    """Compute and keep the entries of a lazy matrix, and return it in the form that the SVD solvers take.

    In that form, the unstored cells are either zero or given by a formula (a *background*). So a fill value other than
    zero is turned into a constant formula.
    """
    if (t := t.persist())._lazy.is_deferred or t.fill_value == 0:
        return t
    return t._like(with_background(t._node, constant(t.fill_value, t.ndim)))


def _split(t: BaseTensor, operands: Operands, separates: bool = True) -> Split:
    dtype = np.dtype(np.float32 if t.dtype == np.float32 else np.float64)
    return split(t._lazy, operands, dtype, is_streamed=True, separates=separates)


def _by_column(products: Sequence[Product], width: int, operands: Operands) -> Array:
    """Return the right-hand vectors of some outer products, times their scales, as the columns of a matrix.

    Each vector has `width` numbers, one for each column of the matrix that the products add up to.
    """
    found = np.ones((width, len(products))) * [product.scale for product in products]
    for number, product in enumerate(products):
        for factor in product.factors:
            if factor.shape[0] == 1:
                found[:, number] *= operands.array(factor)[0]
    return found


def without_offsets(t: BaseTensor) -> tuple[BaseTensor, Any]:
    """Split a matrix into a sparse one and an offset for each column, which add up to it, and return both.

    If the unstored cells do not depend on the column alone, return the matrix as it is, and 0.
    """
    excess, products, is_dense = _split(t, operands := Operands(t._engine))
    if is_dense or any(factor.shape[0] > 1 for product in products for factor in product.factors):
        return t, 0.0
    return t._like(excess), _by_column(products, t.shape[1], operands).sum(axis=1)


def gram_parts(t: BaseTensor) -> tuple[Node, LowRank | None]:
    """Return a matrix D with a fill value of zero, and a low-rank term or None, that give ``t.T @ t`` as D' D + term.

    The term accounts for unstored cells of `t` that are not zero. If those are no sum of outer products, or if adding
    the term would cancel too many digits, D has all the cells instead, which are computed a few at a time.
    """
    if not t._lazy.is_deferred:
        return t._node, None
    excess, products, _ = _split(t, operands := Operands(t._engine))
    if not products:
        return excess, None
    if all(len(long_axes(factor.shape)) == 1 for product in products for factor in product.factors):
        rows = [next((f for f in each.factors if f.shape[0] > 1), constant(np.float64(1), 2)) for each in products]
        entries, by_row = t._like(excess).astype(np.float64), [t._like(row) for row in rows]
        sums = [entries.map_stored(np.multiply, row).sum(axis=0) for row in by_row]
        squares, *crossed = (each.todense() for each in persist(np.square(entries).sum(axis=0), *sums))  # type: ignore[call-overload]
        inner = np.array([[(first * second).mean() * len(t) for second in by_row] for first in by_row])
        by_column, cross = _by_column(products, t.shape[1], operands), np.column_stack(crossed)
        added = LowRank(np.hstack([cross, by_column]), np.hstack([by_column, cross + by_column @ inner]))
        diagonal = squares + (added.left * added.right).sum(axis=1)
        if (squares <= _MAX_CANCELLATION * np.maximum(diagonal, np.median(diagonal))).all():
            return excess, added
    return _split(t, operands, separates=False).excess, None
