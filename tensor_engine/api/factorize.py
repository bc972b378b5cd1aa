"""Tensor factorisation."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.algorithms import cp
from tensor_engine.api.dense import open_dense
from tensor_engine.model import Array
from tensor_engine.runtime import Engine
from tensor_engine.tensor import SparseTensor


def _checked(t: Any) -> SparseTensor:
    if not isinstance(t, SparseTensor):
        raise TypeError(f"Expected a SparseTensor; got {type(t).__name__}. Convert it with te.asarray.")
    return t


def mttkrp(t: SparseTensor, factors: Sequence[Any], mode: int | str, *, engine: Engine | None = None) -> Array:
    """The tensor, unfolded along `mode`, times the Khatri-Rao product of the other modes' factors.

    `factors` has a dense matrix of shape ``(t.shape[axis], rank)`` for each axis; that of `mode` is not used and
    may be None. The result has the shape ``(t.shape[mode], rank)``. Factors and result must fit the budget, or
    `BudgetError` is raised before any work.

    Examples
    --------
    >>> te.mttkrp(te.asarray([[1, 0], [2, 3]]), [None, np.array([[1], [10]])], 0)
    array([[ 1],
           [32]])
    """
    mode = _checked(t)._axis(mode)
    sources = [None if axis == mode else open_dense(factor)._source for axis, factor in enumerate(factors)]
    return cp.mttkrp(t._node, sources, mode, t._under(engine))


def cp_als(
    t: SparseTensor,
    rank: int,
    *,
    seed: Any = None,
    init: Sequence[Any] | None = None,
    max_iter: int = 50,
    tol: float = 1e-4,
    dtype: DTypeLike = "float64",
    engine: Engine | None = None,
) -> cp.Decomposition:
    """The CP decomposition of a real tensor, by alternating least squares. The factors must fit the budget.

    Parameters
    ----------
    seed, init
        The start: a dense matrix of shape ``(size, rank)`` for each axis, or else uniform random ones from `seed`.
    max_iter, tol
        Stop after this many iterations, or once the fit changes by less than `tol`.
    dtype
        float32 or float64, for the factors. Sums are in double precision either way.

    Returns
    -------
    An object with ``weights`` in descending order, ``factors`` (DenseTensors with columns of unit length),
    ``fit`` (1 - the norm of the residual / the norm of `t`) and ``converged``.

    Examples
    --------
    >>> result = te.cp_als(te.asarray([[3.0, 0.0], [4.0, 0.0]]), 1, seed=0)
    >>> result.weights.round(6), round(result.fit, 6)
    (array([5.]), 1.0)
    """
    if operator.index(rank) < 1 or operator.index(max_iter) < 1:
        raise ValueError(f"rank and max_iter must be at least 1; got {rank} and {max_iter}.")
    starts = None if init is None else [open_dense(factor)._source for factor in init]
    node = _checked(t).persist(engine=engine)._node
    return cp.cp_als(node, rank, starts, seed, max_iter, tol, np.dtype(dtype), t._under(engine))
