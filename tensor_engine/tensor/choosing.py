"""Chooses among a tensor's stored entries, at random or by their values."""

import numbers
import operator
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.execute import node_blocks
from tensor_engine.labels import check_diagonal
from tensor_engine.model import Array, batches, fibre_edges, in_band, in_share, inverse, whole_fibres
from tensor_engine.plan import Filter, Node, SinkKind, TopK, Without, broadcast, transpose
from tensor_engine.runtime import Engine, Job, format_size
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.tensor import labelled
from tensor_engine.tensor.tensor import BaseTensor, TensorT

_MAX_PADDING = 2**30  # The result of argtopk may have this many bytes of padding under any budget.


def checked_tensor(t: TensorT, engine: Engine | None = None) -> TensorT:
    """Return `t`, or raise TypeError if it is not a tensor. With `engine`, return an equal tensor that runs on that."""
    if not isinstance(t, BaseTensor):
        raise TypeError(f"Expected a SparseTensor; got {type(t).__name__}. Convert it with te.asarray.")
    return t if engine is None else type(t)(t._lazy, t._under(engine), t._axes)


def split(t: TensorT, fraction: float, *, seed: Any) -> tuple[TensorT, TensorT]:
    """Split the stored entries at random into two lazy tensors of the same shape, ``train, test``.

    Each entry goes to `test` with the probability `fraction`, by a hash of `seed` and its coordinates. So it goes the
    same way under any budget, on any cluster, and after appends have added entries or grown the shape. With the same
    seed, the `test` of a smaller fraction is a subset of the `test` of a larger one.

    Examples
    --------
    >>> train, test = te.split(te.asarray(np.ones((100, 100))), 0.2, seed=0)
    >>> train.nnz + test.nnz, round(test.nnz / 10_000, 1)
    (10000, 0.2)
    """
    node = checked_tensor(t)._node
    if not (isinstance(fraction, numbers.Real) and 0 <= float(fraction) <= 1):
        raise ValueError(f"fraction is the share of the entries that test gets, from 0 to 1; got {fraction!r}.")
    chosen = partial(in_share, int(np.random.default_rng(seed).bit_generator.random_raw()), float(fraction))
    return (
        t._like(Filter(node, partial(chosen, False), f"drop a share of {fraction}")),
        t._like(Filter(node, partial(chosen, True), f"keep a share of {fraction}")),
    )


def _left_out(t: BaseTensor, exclude: Any) -> Node:
    if not isinstance(node := t._operand(exclude), Node):
        raise TypeError(f'exclude must be "diagonal" or a sparse tensor; got {exclude!r:.60}.')
    if node.ndim > t.ndim or any(
        own not in (1, size) for own, size in zip(node.shape[::-1], t.shape[::-1], strict=False)
    ):
        raise ValueError(f"exclude has shape {node.shape}, which does not broadcast to {t.shape}.")
    labelled.elementwise_axes([t, exclude], t._engine.memory)  # It raises if their labels differ.
    return broadcast(node, t.shape)


def topk(t: TensorT, k: int, *, axis: int | str = -1, largest: bool = True, exclude: Any = None) -> TensorT:
    """Keep only the `k` best stored entries of each fibre along `axis`, in a lazy tensor of the same shape.

    Unstored cells take no part. Ties go to the lower index, and NaN always ranks last. Only `k` entries of a fibre are
    held, so along the last axis of a product such as ``a @ b``, each row is cut down as it is computed.

    Parameters
    ----------
    largest
        Whether the greatest values are the best. Otherwise the least are.
    exclude
        The cells to leave out: ``"diagonal"`` for a matrix, or a tensor whose stored cells are left out. For the
        diagonal, the labels of the two axes must be equal.

    Examples
    --------
    >>> te.topk(te.asarray([[5, 1, 3], [0, -2, 0]]), 2).todense().tolist()
    [[5, 0, 3], [0, -2, 0]]
    """
    place = checked_tensor(t)._axis(axis)
    if operator.index(k) < 0:
        raise ValueError(f"k must not be negative; got {k}.")
    if t.dtype.kind == "c":
        raise TypeError("Complex numbers have no order. Use abs(t), t.real or t.imag.")
    order = [*range(place), *range(place + 1, t.ndim), place]

    def best(node: Node, count: int) -> Node:
        return node if count >= min(node.shape[-1], node.max_entries) else TopK(node, count, bool(largest))

    node = transpose(t._node, order)
    if isinstance(exclude, str):
        if exclude != "diagonal" or t.ndim != 2:
            raise ValueError(f'exclude must be "diagonal", for a matrix, or a tensor; got {exclude!r} and {t.shape}.')
        check_diagonal(t._axes[0], t._axes[1], t._engine.memory)
        # The best k + 1 still hold k without the diagonal, and only those few have their coordinates decoded.
        node = Filter(best(node, int(k) + 1), partial(in_band, 0, 0, False), "leave out the diagonal")
    elif exclude is not None:
        node = Without([node, transpose(_left_out(t, exclude), order)])
    return t._like(transpose(best(node, int(k)), inverse(order)))


def argtopk(
    t: BaseTensor, k: int, *, largest: bool = True, exclude: Any = None, engine: Engine | None = None
) -> tuple[Array, Array]:
    """Return ``indices, values`` of the `k` best stored entries in each row of a matrix, best first.

    Both are NumPy arrays of shape ``(len(t), k)``. A row with fewer entries is padded with -1 and the fill value. The
    options and the rules for ties are those of `topk`.

    Examples
    --------
    >>> indices, values = te.argtopk(te.asarray([[3, 1, 5], [0, -2, 0]]), 2)
    >>> indices.tolist(), values.tolist()
    ([[2, 0], [1, -1]], [[5, 3], [-2, 0]])
    """
    if (t := checked_tensor(t, engine)).ndim != 2:
        raise ValueError(f"argtopk takes a matrix; got shape {t.shape}. Reshape it, as with t[None], or use te.topk.")
    node = topk(t, k, largest=largest, exclude=exclude)._node
    column_bytes = len(t) * (8 + t.dtype.itemsize)
    if (int(k) - t.shape[1]) * column_bytes > max(t._engine.memory, _MAX_PADDING):
        raise BudgetError(
            f"k={k:,} would fill the result with {format_size((int(k) - t.shape[1]) * column_bytes)} of padding, as a "
            f"row has only {t.shape[1]:,} cells. Give a k of at most {t.shape[1]:,}."
        )
    check_fits_machine(int(k) * column_bytes, f"The best {k:,} of {len(t):,} rows", "Use te.topk, which stays sparse")
    indices, values = np.full((len(t), k), -1), np.full((len(t), k), t.fill_value)
    with Job(t._engine) as job:
        blocks = batches(node_blocks(job, node, SinkKind.ORDERED), job.local_task().batch(96))
        for block in whole_fibres(blocks, t.shape[1]):
            (rows, columns), edges = node.space.decode(block.keys, by_axis=True), fibre_edges(node.space, block.keys)
            negate = np.negative if t.dtype.kind == "f" else np.invert  # Neither overflows, and NaN stays last.
            order = np.lexsort([negate(block.values) if largest else block.values, rows])
            ranks = np.arange(len(block)) - edges[:-1].repeat(np.diff(edges))
            indices[rows, ranks], values[rows, ranks] = columns[order], block.values[order]
    return indices, values
