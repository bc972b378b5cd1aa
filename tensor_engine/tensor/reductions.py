"""The reductions of a tensor, with the arguments of NumPy's. Each returns a tensor, or a scalar if no axis is left."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.model import Aggregator, Extreme, Mean, Position, Product, Sum, Variance, square
from tensor_engine.plan import Empty, Node
from tensor_engine.tensor.backgrounds.moments import Grouping
from tensor_engine.tensor.backgrounds.reducing import reduced
from tensor_engine.tensor.core import Axes
from tensor_engine.tensor.elementwise_methods import ElementwiseMethods
from tensor_engine.tensor.other_spellings import explains_xarray_options
from tensor_engine.tensor.shape_methods import ShapeMethods


@explains_xarray_options
class ReductionMethods(ShapeMethods, ElementwiseMethods):
    def sum(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """Return the sum over some axes, or over all. Integers wrap around as in NumPy.

        Examples
        --------
        >>> te.asarray([[1, 0], [2, 3]]).sum(axis=0).todense()
        array([3, 3])
        """
        return accumulate(self, np.sum, axis, dtype, keepdims)

    def prod(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """Return the product over some axes, or over all."""
        return accumulate(self, np.prod, axis, dtype, keepdims)

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Return the least value over some axes, or over all. It is NaN if any of the cells is."""
        return extreme(self, np.minimum, axis, keepdims)

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Return the greatest value over some axes, or over all. It is NaN if any of the cells is."""
        return extreme(self, np.maximum, axis, keepdims)

    def any(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Return whether any cell is true, over some axes or over all."""
        return extreme(self.astype(bool), np.logical_or, axis, keepdims)

    def all(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Return whether every cell is true, over some axes or over all."""
        return extreme(self.astype(bool), np.logical_and, axis, keepdims)

    def count_nonzero(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Count the cells that are not zero, over some axes or over all."""
        return count_nonzero(self, axis, keepdims)

    def mean(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """Return the mean over some axes, or over all. Unstored cells count as the fill value."""
        return mean(self, False, axis, dtype, keepdims)

    def var(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        """Return the variance over some axes, or over all, computed in a numerically stable way."""
        return spread(self, False, False, axis, dtype, ddof, keepdims)

    def std(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        """Return the standard deviation over some axes, or over all."""
        return spread(self, True, False, axis, dtype, ddof, keepdims)

    def argmin(self, axis: int | str | None = None, *, keepdims: bool = False) -> Any:
        """Return the index of the first least value. Over 2**63 cells or more, it is a Python int."""
        return position(self, np.minimum, axis, keepdims)

    def argmax(self, axis: int | str | None = None, *, keepdims: bool = False) -> Any:
        """Return the index of the first greatest value. Over 2**63 cells or more, it is a Python int."""
        return position(self, np.maximum, axis, keepdims)

    def norm(self, ord: float | str | None = None, *, axis: Axes | None = None, keepdims: bool = False) -> Any:
        """Return a vector or matrix norm, as ``np.linalg.norm`` does.

        The default is the root of the sum of squares, over any axes. Over one axis, `ord` may be any number. Over two,
        it may be ``"fro"``, 1, -1, inf or -inf; the matrix norms that need singular values are not supported.
        """
        return norm(self, ord, axis, keepdims)

    def nansum(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """Return the sum of the cells that are not NaN."""
        return without_nan(self, 0).sum(axis, dtype=dtype, keepdims=keepdims)

    def nanmean(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """Return the mean of the cells that are not NaN."""
        return mean(self, self.dtype.kind in "fc", axis, dtype, keepdims)

    def nanmin(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Return the least of the cells that are not NaN."""
        return extreme(self, np.fmin, axis, keepdims)

    def nanmax(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Return the greatest of the cells that are not NaN."""
        return extreme(self, np.fmax, axis, keepdims)


def axes_of(t: ReductionMethods, axis: Axes | None) -> tuple[int, ...]:
    return tuple(range(t.ndim)) if axis is None else t._axis_tuple(axis)


def _cells(t: ReductionMethods, axis: Axes | None) -> int:
    """Return the number of cells that are reduced into each cell of the result."""
    return math.prod(t.shape[each] for each in axes_of(t, axis))


def _probe(function: Callable[..., Any], t: ReductionMethods, cells: int, dtype: DTypeLike | None = None) -> Any:
    """Apply a NumPy reduction to one cell, or to none if `cells` is zero, to learn its type or raise as it does."""
    if dtype is None:
        return function(np.ones(min(1, cells), t.dtype))
    return function(np.ones(min(1, cells), dtype), dtype=dtype)


def _nan(dtype: np.dtype[Any]) -> Any:
    with np.errstate(all="ignore"):
        return np.array([np.nan]).astype(dtype)[0]


def reduce_axes(
    t: ReductionMethods, name: str, make: Callable[..., Aggregator], of_nothing: Any, axis: Axes | None, keepdims: bool
) -> Any:
    """Reduce some axes of a tensor with the aggregator ``make(dtype, cells)``. `name` is what `explain` calls it.

    `of_nothing` is a NumPy scalar. It has the type of the result, and is the result if a reduced axis is empty.
    """
    axes = axes_of(t, axis)
    grouping, make = Grouping(tuple(sorted(axes))), partial(make, of_nothing.dtype)
    node: Node = Empty(grouping.shape(t.shape), of_nothing)
    if _cells(t, axis):
        node = reduced(t._lazy, partial(Grouping.of_entries, grouping, make=make, label=name), make, grouping)
    result = t._like(node, [each.bare if place in axes else each for place, each in enumerate(t._axes)])
    return result if keepdims else result.squeeze(axes)


def accumulate(t: ReductionMethods, function: Any, axis: Axes | None, dtype: DTypeLike | None, keepdims: bool) -> Any:
    """Return the sum or the product over some axes. `function` is np.sum or np.prod."""
    probe = _probe(function, t, _cells(t, axis), dtype)
    cells = t if np.can_cast(t.dtype, probe.dtype) else t.astype(probe.dtype)
    return reduce_axes(cells, function.__name__, Sum if function is np.sum else Product, probe, axis, keepdims)


def extreme(t: ReductionMethods, ufunc: np.ufunc, axis: Axes | None, keepdims: bool) -> Any:
    return reduce_axes(
        t, ufunc.__name__, partial(Extreme, ufunc), _probe(ufunc.reduce, t, _cells(t, axis)), axis, keepdims
    )


def count_nonzero(t: ReductionMethods, axis: Axes | None, keepdims: bool) -> Any:
    if (cells := _cells(t, axis)) >= 2**63 and t.fill_value != 0:
        raise OverflowError(f"Up to {cells} cells are not zero, which int64 cannot hold. Count (t == 0) instead.")
    return t.astype(bool).sum(axis, keepdims=keepdims)


def mean(t: ReductionMethods, skip_nan: bool, axis: Axes | None, dtype: DTypeLike | None, keepdims: bool) -> Any:
    return reduce_axes(t, "mean", partial(Mean, skip_nan), _nan(_probe(np.mean, t, 1, dtype).dtype), axis, keepdims)


def spread(
    t: ReductionMethods, root: bool, skip_nan: bool, axis: Axes | None, dtype: Any, ddof: float, keepdims: bool
) -> Any:
    """Return the variance over some axes, or with `root` the standard deviation."""
    make = partial(Variance, root, ddof, skip_nan)
    return reduce_axes(t, "std" if root else "var", make, _nan(_probe(np.var, t, 1, dtype).dtype), axis, keepdims)


def position(t: ReductionMethods, ufunc: np.ufunc, axis: int | str | None, keepdims: bool) -> Any:
    """Return the argmin or the argmax, for a `ufunc` of np.minimum or np.maximum."""
    axis = None if axis is None else t._axis(axis)
    probe, is_huge = _probe(np.argmax, t, _cells(t, axis)), _cells(t, axis) >= 2**63
    if is_huge and keepdims:
        raise OverflowError(f"An index into {t.size} cells does not fit int64. Leave keepdims out.")
    # Going an axis at a time needs neither int64 nor, for a transposed tensor, a sort, nor tiles for a background.
    is_plain = not t._lazy.is_deferred and t._lazy.order in (None, t._lazy.row_major)
    if is_huge or (axis is None and not keepdims and t.ndim > 1 and not is_plain):
        first = int(position(extreme(t, ufunc, range(1, t.ndim), False), ufunc, 0, False))
        index = first * (t.size // len(t)) + int(position(t[first], ufunc, None, False))
        return index if is_huge else probe.dtype.type(index)
    return reduce_axes(t, f"arg{ufunc.__name__[:3]}", partial(Position, ufunc), probe, axis, keepdims)


def _magnitude(power: float, values: Any) -> Any:
    values = values.astype(np.result_type(values.dtype, np.float64))
    return square(values) if power == 2 else np.abs(values) ** power


def norm(t: ReductionMethods, ord: float | str | None, axis: Axes | None, keepdims: bool) -> Any:
    axes = axes_of(t, axis)
    power = ord if len(axes) == 1 and isinstance(ord, int | float | np.number) and 0 < abs(ord) < np.inf else None
    power = 2 if ord is None or (ord == "fro" and len(axes) == 2) else power
    if power == 2 and t.dtype.kind in "biuf":  # A background that is a sum of products is still one after these steps.
        cells = (wide := t.astype(np.result_type(t.dtype, np.float64)))._apply(np.square, [wide])
    else:
        cells = t._apply(partial(_magnitude, 1 if power is None else float(power)), [t])
    if power is not None:
        result = cells.sum(axes, keepdims=True) ** (1 / power)
    elif len(axes) == 1 and ord == 0:
        result = cells.count_nonzero(axes, keepdims=True)
    elif ord in {1: (np.inf, -np.inf), 2: (1, -1, np.inf, -np.inf)}.get(len(axes), ()):
        if len(axes) == 2:
            summed, other = axes if ord in (1, -1) else axes[::-1]
            cells, axes = cells.sum(summed, keepdims=True), (other,)
        result = extreme(cells, np.maximum if ord in (1, np.inf) else np.minimum, axes, True)
    else:
        raise ValueError(f"There is no norm of order {ord!r} over {len(axes)} axes here. See help(t.norm).")
    result = result.astype(np.finfo(t.dtype).dtype if t.dtype.kind in "fc" else np.float64)
    return result if keepdims else result.squeeze(axes_of(t, axis))


def _nan_to(replacement: float, values: Any) -> Any:
    return np.where(values != values, values.dtype.type(replacement), values)


def without_nan(t: ReductionMethods, replacement: float) -> ReductionMethods:
    return t._apply(partial(_nan_to, replacement), [t]) if t.dtype.kind in "fc" else t
