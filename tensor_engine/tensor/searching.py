"""Finds the cells that are not zero, and the distinct values. Only the answer is held in memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensor_engine.ingest import Feed
from tensor_engine.model import Array, KeySpace
from tensor_engine.tensor.build import BuildOptions, Destination, from_intake
from tensor_engine.tensor.choosing import checked_tensor
from tensor_engine.tensor.positions import with_false_fill
from tensor_engine.tensor.tensor import BaseTensor


def argwhere(a: BaseTensor) -> Array:
    """Return the coordinates of the cells that are not zero, in row-major order, as an array of shape ``(n, ndim)``.

    To stream them instead, use ``(a != 0).prune().blocks()``.

    Examples
    --------
    >>> te.argwhere(te.asarray([[0, 5], [7, 0]])).tolist()
    [[0, 1], [1, 0]]
    """
    mask = checked_tensor(a).astype(bool)
    if mask.fill_value:
        mask = mask._like(with_false_fill(mask._node, mask._engine))
    return mask.prune().blocks().collect()[0]


def nonzero(a: BaseTensor) -> tuple[Array, ...]:
    """Return the coordinates of the cells that are not zero, in row-major order, as an array for each axis.

    Examples
    --------
    >>> te.nonzero(te.asarray([[0, 5], [7, 0]]))
    (array([0, 1]), array([1, 0]))
    """
    return tuple(argwhere(a).T)


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


def _tally(t: BaseTensor) -> UniqueCounts:
    """Return the distinct values of a tensor's cells, unsorted, and how many cells have each.

    Each NaN is listed by itself. The values are counted by building a tensor in which their bits are the coordinates.
    """
    word = np.dtype(f"u{min(4, t.dtype.itemsize)}")
    space = KeySpace([256**word.itemsize] * (t.dtype.itemsize // word.itemsize))

    def points(values: Array) -> Array:
        return (values + t.dtype.type(0)).view(word).reshape(len(values), -1)  # The sum turns -0.0 into 0.0.

    def blocks() -> Iterator[tuple[Array, Array]]:
        unstored = t.size
        for _, values in t.blocks():
            distinct, counts = np.unique_counts(values)
            unstored -= len(values)
            yield points(distinct), counts
        if unstored:
            yield points(np.array([t.fill_value])), np.array([min(unstored, 2**62)])

    feed = Feed(blocks(), list, space)
    feed.dtype = np.dtype(np.int64)
    node = from_intake(feed, BuildOptions(), Destination(t._engine))
    values, counts, done = np.empty(node.max_entries, t.dtype), np.empty(node.max_entries, np.int64), 0
    for coords, some in type(t)(node, t._engine).blocks():
        values[done : done + len(some)] = coords.astype(word).reshape(-1).view(t.dtype)
        counts[done : done + len(some)] = some
        done += len(some)
    if (is_nan := values != values).any():  # No NaN equals another.
        values = values.repeat(copies := np.where(is_nan, counts, 1))
        counts = np.where(is_nan, 1, counts).repeat(copies)
    return UniqueCounts(values, counts)


def unique_values(x: BaseTensor) -> Array:
    """Return the distinct values of all cells in ascending order. Each NaN counts as a different value.

    Examples
    --------
    >>> te.unique_values(te.asarray([3, 0, 3, -1]))
    array([-1,  0,  3])
    """
    values = _tally(checked_tensor(x)).values
    values.sort()
    return values


def unique_counts(x: BaseTensor) -> UniqueCounts:
    """Return the distinct ``values`` of all cells in ascending order, and the ``counts`` of the cells that have each.

    Examples
    --------
    >>> te.unique_counts(te.asarray([3, 0, 3, -1])).counts
    array([1, 1, 2])
    """
    if checked_tensor(x).size > 2**62:
        raise OverflowError(f"The counts of {x.size:,} cells may not fit an int64. Count a slice at a time.")
    values, counts = _tally(x)
    counts = counts[values.argsort()]
    values.sort()
    return UniqueCounts(values, counts)
