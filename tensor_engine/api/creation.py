"""The functions that make constant, diagonal and random tensors of a given shape."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.api.sparse import asarray, from_blocks
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.ingest import check_value_type
from tensor_engine.model import Array, KeySpace, checked_shape
from tensor_engine.plan import Empty
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.storage import Location, StorageOptions
from tensor_engine.tensor import pad

_POINTS_PER_DRAW = 2**14  # This decides what a seed gives, so it must not depend on the budget.
_LONGEST_DIAGONAL = 3 * 10**9  # Its square must fit an axis.


def full(
    shape: Sequence[int] | int, fill_value: Any, dtype: DTypeLike | None = None, *, engine: Engine | None = None
) -> SparseTensor:
    """Return a tensor whose cells all hold `fill_value`. It stores no entries, so it may have any size.

    Examples
    --------
    >>> te.full((1, 2), 7).todense()
    array([[7, 7]])
    """
    if (fill := np.array(fill_value, dtype)).size != 1:
        raise ValueError(f"fill_value has shape {fill.shape}. Give one number, as the result is sparse.")
    check_value_type(fill.dtype)
    return SparseTensor(Empty(checked_shape(shape), fill.flat[0]), resolve_engine(engine))


def zeros(shape: Sequence[int] | int, dtype: DTypeLike | None = None, *, engine: Engine | None = None) -> SparseTensor:
    """Return a tensor of zeros that stores no entries. The default type is float64.

    Examples
    --------
    >>> te.zeros(2).todense()
    array([0., 0.])
    """
    return full(shape, 0.0, dtype, engine=engine)


def ones(shape: Sequence[int] | int, dtype: DTypeLike | None = None, *, engine: Engine | None = None) -> SparseTensor:
    """Return a tensor of ones. Its fill value is 1, so it stores no entries. The default type is float64.

    Examples
    --------
    >>> te.ones((10**9, 10**9)).nnz
    0
    """
    return full(shape, 1.0, dtype, engine=engine)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None, *, engine: Engine | None = None
) -> SparseTensor:
    """Return a lazy matrix of `N` rows and `M` columns, with ones on diagonal `k` and zeros elsewhere.

    Examples
    --------
    >>> te.eye(2, 3, 1, int).todense().tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    (rows, columns), k = checked_shape((N, N if M is None else M)), operator.index(k)
    top, left = max(0, -k), max(0, k)
    if (length := min(rows - top, columns - left)) < 1:
        return zeros((rows, columns), dtype, engine=engine)
    if length > _LONGEST_DIAGONAL:
        raise ValueError(f"The diagonal has {length:,} cells; the limit is {_LONGEST_DIAGONAL:,}.")
    # In rows that are one cell longer, the diagonal is the first column.
    column = asarray(np.ones((1, 1), dtype), engine=engine).broadcast_to((length, 1))
    square = pad(column, [(0, 0), (0, length)]).flatten()[: length**2].reshape(length, length)
    return pad(square, [(top, rows - top - length), (left, columns - left - length)])


def _points(corner: Array, shape: list[int], count: int, draws: np.random.Generator) -> Iterator[Array]:
    """Yield blocks of `count` distinct random points in all, from the box of this `shape` that starts at `corner`.

    The box is halved until each part has few enough points to draw at once.
    """
    cells = math.prod(shape)
    if count > _POINTS_PER_DRAW:
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        half, size = shape[axis] // 2, shape[axis]
        first = cells // size * half
        if cells < 10**9:
            share = int(draws.hypergeometric(first, cells - first, count))
        else:  # NumPy's hypergeometric takes no larger population, so a normal distribution stands in.
            spread = math.sqrt(count * (first / cells) * (1 - first / cells) * (1 - count / cells))
            share = round(draws.normal(count * first / cells, spread))
            share = max(0, count - (cells - first), min(share, count, first))
        for start, length, own in (0, half, share), (half, size - half, count - share):
            moved = corner + start * (np.arange(len(shape)) == axis)
            yield from _points(moved, [*shape[:axis], length, *shape[axis + 1 :]], own, draws)
    elif cells >= 2**63:  # The chance that two points coincide is below 1e-10.
        yield corner + draws.integers(0, shape, (count, len(shape)))
    elif count:
        space = KeySpace(shape)
        yield corner + space.decode(np.sort(draws.choice(cells, count, False, shuffle=False)).astype(space.dtype))


def random(
    shape: Sequence[int] | int,
    density: float | None = None,
    *,
    nnz: int | None = None,
    seed: Any = None,
    data_rvs: Callable[[int], Any] | None = None,
    dtype: DTypeLike | None = None,
    fill_value: Any = 0,
    store: Location | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> SparseTensor:
    """Return a tensor with entries at uniformly random cells. A `seed` gives the same tensor under any budget.

    Parameters
    ----------
    density, nnz
        The share of the cells to store, which is 0.01 by default, or else their number.
    data_rvs
        A function that takes a count and returns that many values. By default the values are uniform, above 0 and up to
        1.
    dtype, fill_value, store, storage_options, engine
        See `from_coords`.

    Examples
    --------
    >>> te.random((100, 50), 0.1, seed=0).nnz
    500
    """
    sizes, draws = checked_shape(shape), np.random.default_rng(seed)
    cells = math.prod(sizes)
    if nnz is None:
        if not 0 <= (density := 0.01 if density is None else density) <= 1:
            raise ValueError(f"density must lie between 0 and 1; got {density}.")
        nnz = round(cells * Fraction(float(density)))
    elif density is not None:
        raise ValueError("Give density or nnz, and not both.")
    if not 0 <= operator.index(nnz) <= (maximum := min(cells, 2**48)):
        raise ValueError(f"A tensor of shape {sizes} can have 0 to {maximum:,} random entries; got {nnz:,}.")
    if data_rvs is None and np.dtype(dtype).kind not in "fc":
        raise TypeError(f"The values lie between 0 and 1, which {np.dtype(dtype)} cannot hold. Give data_rvs=.")
    values = data_rvs or (lambda count: (1 - draws.random(count)).astype(dtype))
    points = _points(np.zeros(len(sizes), np.int64), list(sizes), int(nnz), draws)
    blocks = ((coords, values(len(coords))) for coords in points)
    options = {"dtype": dtype, "fill_value": fill_value, "store": store, "storage_options": storage_options}
    return from_blocks(blocks, sizes, duplicates="first", engine=engine, **options)
