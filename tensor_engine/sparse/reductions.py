"""SparseTensor's reductions."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tensor_engine.keys import KeySpace
from tensor_engine.sparse.arithmetic import Arithmetic
from tensor_engine.sparse.node import Node
from tensor_engine.sparse.ops import reducers
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.reduce import Reduced, position
from tensor_engine.sparse.shaping import Axes, Shaping, integers


def _nan_to(replacement: float, values: Any) -> Any:
    return np.where(values != values, values.dtype.type(replacement), values)


def _magnitude(power: float, values: Any) -> Any:
    values = values.astype(np.result_type(values.dtype, np.float64))
    return reducers.square(values) if power == 2 else np.abs(values) ** power


class Reductions(Shaping, Arithmetic):
    """They mean what they do in NumPy: unstored cells count as the fill value.

    Floats are accumulated in double precision. A result with no axes is computed at once and is a NumPy scalar;
    any other is a lazy tensor.
    """

    def _axes(self, axis: Axes | None) -> tuple[int, ...]:
        return tuple(range(self.ndim)) if axis is None else normalize_axis_tuple(integers(axis), self.ndim)

    def _probe(self, function: Callable[..., Any], axis: Axes | None, **options: Any) -> Any:
        """What NumPy makes of one cell, or of none if the axes are empty: that tells the type, or raises."""
        cells = np.ones(int(all(self.shape[each] for each in self._axes(axis))), self.dtype)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return function(cells, **options)

    def _kept(self, node: Node, axis: Axes | None) -> Self:
        """A reduced node, with the reduced axes back as axes of one cell."""
        axes = self._axes(axis)
        return self._like(shapes.reshape(node, [1 if each in axes else size for each, size in enumerate(self.shape)]))

    def _reduce(self, make: Callable[..., reducers.Reducer], axis: Axes | None, probe: Any, name: str) -> Self:
        axes = self._axes(axis)
        kept = [each for each in range(self.ndim) if each not in axes]
        if not all(self.shape[each] for each in axes):
            return self._kept(shapes.empty(KeySpace([self.shape[each] for each in kept] or [1]), probe), axis)
        return self._kept(Reduced(self._node, kept, partial(make, dtype=probe.dtype), f"{name} over axes {axes}"), axis)

    def _done(self, axis: Axes | None, keepdims: bool) -> Any:
        return self if keepdims else self.squeeze(self._axes(axis))

    def _accumulate(self, function: Any, make: Any, axis: Axes | None, dtype: DTypeLike | None, keepdims: bool) -> Any:
        probe = self._probe(function, axis, dtype=dtype)
        cells = self if np.can_cast(self.dtype, probe.dtype) else self.astype(probe.dtype)
        return cells._reduce(make, axis, probe, function.__name__)._done(axis, keepdims)

    def sum(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The sum. Integers wrap around as in NumPy.

        Examples
        --------
        >>> te.asarray([[1, 0], [2, 3]]).sum(axis=0).todense()
        array([3, 3])
        """
        return self._accumulate(np.sum, reducers.Sum, axis, dtype, keepdims)

    def prod(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The product."""
        return self._accumulate(np.prod, reducers.Product, axis, dtype, keepdims)

    def _extreme(self, ufunc: np.ufunc, axis: Axes | None, keepdims: bool) -> Any:
        probe = self._probe(ufunc.reduce, axis)
        return self._reduce(partial(reducers.Extreme, ufunc), axis, probe, ufunc.__name__)._done(axis, keepdims)

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The least value, or NaN if there is one."""
        return self._extreme(np.minimum, axis, keepdims)

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The greatest value, or NaN if there is one."""
        return self._extreme(np.maximum, axis, keepdims)

    def any(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Whether any cell is true."""
        return self.astype(bool)._extreme(np.logical_or, axis, keepdims)

    def all(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Whether every cell is true."""
        return self.astype(bool)._extreme(np.logical_and, axis, keepdims)

    def count_nonzero(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The number of cells that are not zero."""
        if self.fill_value != 0 and (cells := math.prod(self.shape[each] for each in self._axes(axis))) >= 2**63:
            raise OverflowError(f"Up to {cells} cells are not zero, which int64 cannot hold. Count (t == 0) instead.")
        return self.astype(bool).sum(axis, keepdims=keepdims)

    def _mean(self, counts: Any, axis: Axes | None, dtype: np.dtype[Any], keepdims: bool) -> Any:
        totals = self.sum(axis, dtype=np.result_type(self.dtype, np.float64), keepdims=True)
        return totals._apply(np.divide, [totals, counts]).astype(dtype)._done(axis, keepdims)

    def mean(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The mean."""
        count = reducers.as_float(math.prod(self.shape[each] for each in self._axes(axis)))
        return self._mean(count, axis, self._probe(np.mean, axis, dtype=dtype).dtype, keepdims)

    def _spread(self, root: bool, skip_nan: bool, axis: Axes | None, dtype: Any, ddof: float, keepdims: bool) -> Any:
        make = partial(reducers.Variance, ddof, skip_nan)
        result = self._reduce(make, axis, np.float64(np.nan), "variance")
        result = result._apply(np.sqrt, [result]) if root else result
        return result.astype(self._probe(np.var, axis, dtype=dtype).dtype)._done(axis, keepdims)

    def var(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        """The variance, computed in a numerically stable way."""
        return self._spread(False, False, axis, dtype, ddof, keepdims)

    def std(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        """The standard deviation."""
        return self._spread(True, False, axis, dtype, ddof, keepdims)

    def _position(self, ufunc: np.ufunc, axis: int | None, keepdims: bool) -> Any:
        axes = self._axes(None if axis is None else normalize_axis_index(axis, self.ndim))
        self._probe(np.argmax, axes)
        if axis is None and self.size >= 2**63:  # an axis at a time, to a Python int
            if keepdims:
                raise OverflowError(f"An index into {self.size} cells does not fit int64. Leave keepdims out.")
            first = int(self._extreme(ufunc, axes[1:], False)._position(ufunc, 0, False))
            return first * (self.size // len(self)) + int(self[first]._position(ufunc, None, False))
        return self._kept(position(self._node, axes, ufunc), axes)._done(axes, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """The index of the first least value. Over 2**63 cells or more it is a Python int."""
        return self._position(np.minimum, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """The index of the first greatest value. Over 2**63 cells or more it is a Python int."""
        return self._position(np.maximum, axis, keepdims)

    def norm(self, ord: float | str | None = None, *, axis: Axes | None = None, keepdims: bool = False) -> Any:
        """As ``np.linalg.norm``, without the matrix norms that need singular values.

        The default, the root of the sum of squares, may be over any axes.
        """
        axes = self._axes(axis)
        power = ord if len(axes) == 1 and isinstance(ord, int | float | np.number) and 0 < abs(ord) < np.inf else None
        power = 2 if ord is None or (ord == "fro" and len(axes) == 2) else power
        cells = self._apply(partial(_magnitude, 1 if power is None else float(power)), [self])
        if power is not None:
            result = cells.sum(axes, keepdims=True) ** (1 / power)
        elif len(axes) == 1 and ord == 0:
            result = cells.count_nonzero(axes, keepdims=True)
        elif ord in {1: (np.inf, -np.inf), 2: (1, -1, np.inf, -np.inf)}.get(len(axes), ()):
            if len(axes) == 2:
                summed, other = axes if ord in (1, -1) else axes[::-1]
                cells, axes = cells.sum(summed, keepdims=True), (other,)
            result = cells._extreme(np.maximum if ord in (1, np.inf) else np.minimum, axes, True)
        else:
            raise ValueError(f"There is no norm of order {ord!r} over {len(axes)} axes here. See help(t.norm).")
        return result.astype(np.finfo(self.dtype).dtype if self.dtype.kind in "fc" else np.float64)._done(
            axis, keepdims
        )

    def _without_nan(self, replacement: float) -> Self:
        return self._apply(partial(_nan_to, replacement), [self]) if self.dtype.kind in "fc" else self

    def nansum(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The sum of the cells that are not NaN."""
        return self._without_nan(0).sum(axis, dtype=dtype, keepdims=keepdims)

    def nanmean(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The mean of the cells that are not NaN."""
        if self.dtype.kind not in "fc":
            return self.mean(axis, dtype=dtype, keepdims=keepdims)
        counts = self._apply(np.equal, [self, self]).sum(axis, dtype=np.float64, keepdims=True)
        return self._without_nan(0)._mean(counts, axis, self._probe(np.mean, axis, dtype=dtype).dtype, keepdims)

    def nanmin(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The least of the cells that are not NaN."""
        return self._extreme(np.fmin, axis, keepdims)

    def nanmax(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The greatest of the cells that are not NaN."""
        return self._extreme(np.fmax, axis, keepdims)
