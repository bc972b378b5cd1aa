"""NumPy's products that are made of contractions and elementwise operations."""

from typing import Any

import numpy as np

from tensor_engine.ingest import is_sparse
from tensor_engine.model import padded
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.functions import einsum, first_tensor, tensordot
from tensor_engine.tensor.tensor import BaseTensor


def _tensors(*operands: Any) -> list[BaseTensor]:
    first = first_tensor(operands)
    kind, engine = type(first), first._engine
    arrays = (each if getattr(each, "ndim", 0) else np.atleast_1d(each) for each in operands)
    return [each if isinstance(each, BaseTensor) else kind(as_node(each, engine), engine) for each in arrays]


def dot(a: Any, b: Any, out: Any = None) -> Any:
    """Sum the products over the last axis of `a` and the last but one, or only, axis of `b`, as ``np.dot`` does.

    The result is as for `einsum`.

    Examples
    --------
    >>> te.dot(te.asarray([1, 0, 2]), [3, 4, 5])
    np.int64(13)
    """
    if not (np.ndim(a) and np.ndim(b)):
        # Here, unlike in a ufunc, the type of a Python number counts.
        a, b = (each if np.ndim(each) else np.asarray(each) for each in (a, b))
        return np.multiply(a, b, out=out)
    return tensordot(a, b, (-1, -min(2, np.ndim(b))), out=out)


def outer(a: Any, b: Any) -> Any:
    """Return the matrix of the products of each cell of `a` with each cell of `b`.

    Examples
    --------
    >>> te.outer(te.asarray([1, 0]), [2, 3]).todense().tolist()
    [[2, 3], [0, 0]]
    """
    left, right = _tensors(a, b)
    return left.flatten()[:, None] * right.flatten()[None]


def kron(a: Any, b: Any) -> Any:
    """Return the Kronecker product, in which each cell of `a` is replaced by that multiple of `b`.

    Examples
    --------
    >>> te.kron(te.asarray([1, 0, 2]), [1, 10]).todense()
    array([ 1, 10,  0,  0,  2, 20])
    """
    left, right = (type(each)(each._node, each._engine) for each in _tensors(a, b))
    ndim = max(left.ndim, right.ndim)
    pairs = list(zip(padded(left.shape, ndim), padded(right.shape, ndim), strict=True))
    blocks = left.reshape([size for outside, _ in pairs for size in (outside, 1)])
    cells = right.reshape([size for _, inside in pairs for size in (1, inside)])
    product = elementwise.apply(np.multiply, [blocks._node, cells._node], left._engine)  # It has no background.
    return blocks._like(product).reshape([outside * inside for outside, inside in pairs])


def vecdot(x1: Any, x2: Any, *, axis: int | str = -1) -> Any:
    """Return the sum of ``conj(x1) * x2`` over an axis. The other axes are broadcast.

    Examples
    --------
    >>> t = te.asarray([[1, 0], [2, 3]])
    >>> te.vecdot(t, t).todense()
    array([ 1, 13])
    """
    first = first_tensor([x1, x2])
    # A dense operand is taken to end with the same axes as the tensor that has the name.
    place = first._axis(axis) - first.ndim if isinstance(axis, str) else axis
    given = (_tensors(first, each)[1] if is_sparse(each) else each for each in (x1, x2))
    left, right = (
        each.moveaxis(axis, -1) if isinstance(each, BaseTensor) else np.moveaxis(np.asarray(each), place, -1)
        for each in given
    )
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(
            f"The axis has {left.shape[-1]} cells in x1 and {right.shape[-1]} in x2. The two must be equal."
        )
    left = left.conj() if left.dtype.kind == "c" else left
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return einsum("...i,...i->...", left, right)
    return (products := left * right).sum(-1, dtype=products.dtype)
