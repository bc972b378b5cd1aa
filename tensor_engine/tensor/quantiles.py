"""Medians and quantiles, over axes or over groups of positions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from tensor_engine import labels
from tensor_engine.labels import Axis
from tensor_engine.model import PICKING_METHODS, Array, Quantiles, inverse
from tensor_engine.plan import Empty, Node, relocation, reshape, transpose
from tensor_engine.runtime import Engine
from tensor_engine.tensor.along import Operand, Operation, along_last, axes_last, by_value, check_real
from tensor_engine.tensor.backgrounds.cells import Cells
from tensor_engine.tensor.core import Axes, TensorCore
from tensor_engine.tensor.reductions import ReductionMethods, axes_of


@dataclass(frozen=True)
class QuantileRequest:
    """The checked arguments of a call for medians or quantiles, with methods that plan computing them.

    `q` has the quantiles from 0 to 1, in the shape that the caller gave them. `dtype` is the type of the result.
    """

    q: Array
    method: str
    skips_nan: bool
    dtype: np.dtype[Any]

    @classmethod
    def median(cls, t: TensorCore, skips_nan: bool) -> Self:
        check_real(t.dtype, "A median")
        return cls(np.array(0.5), "median", skips_nan, np.median(np.ones(1, t.dtype)).dtype)

    @classmethod
    def of(cls, function: Callable[..., Any], t: TensorCore, q: Any, method: str) -> Self:
        """Check the arguments of a call of NumPy's quantile or percentile `function`, and return them as a request."""
        check_real(t.dtype, "A quantile")
        q = q.todense() if hasattr(q, "todense") else q
        if np.asarray(q).dtype.kind not in "biuf":
            raise TypeError(f"q must be a number or an array of numbers; got {q!r:.60}.")
        picks = method in PICKING_METHODS
        dtype = np.asarray(
            function(np.ones(2, np.uint8 if t.dtype == bool and not picks else t.dtype), q, method=method)
        ).dtype
        is_percent, shares = function in (np.percentile, np.nanpercentile), np.array(q, np.float64)
        if method == "linear" and not is_percent and np.asarray(q).dtype.kind != "f":
            method = "lower"  # For the integers 0 and 1, NumPy does not interpolate.
        return cls(np.array(shares / 100) if is_percent else shares, method, "nan" in function.__name__, dtype)

    def _of_fibres(self, depth: int, sizes: Array | None, operand: Operand) -> Cells:
        q, fill = tuple(self.q.ravel().tolist()), operand.node.fill
        kernel = Quantiles(operand.node.shape[-depth:], fill, q, self.method, self.skips_nan, self.dtype, sizes)
        return by_value(operand, kernel)

    def _of_groups(self, places: Array, sizes: Array, operand: Operand) -> Cells:
        node, fills, shape = operand.node, operand.fills, (*operand.node.shape[:-1], len(sizes), int(sizes.max()))
        moved = relocation(node, {node.ndim - 1: places}, (*shape[:-2], shape[-2] * shape[-1]))
        fills = fills and reshape(fills, (*fills.shape, 1))
        return self._of_fibres(1, sizes, Operand(reshape(moved, shape), operand.engine, fills))

    def _of_nothing(self, shape: Sequence[int]) -> Node:
        dtype = self.dtype if self.dtype.kind == "f" or not math.prod(shape) else np.dtype(np.float64)
        return Empty(shape, dtype.type(np.nan if dtype.kind == "f" else 0))

    def over_axes(self, node: Node, axes: Sequence[int], engine: Engine) -> Node:
        """Return a node of the requested quantiles of `node` over `axes`.

        Its first axis has a position for each quantile, even if there is only one. The axes that are not reduced
        follow.
        """
        kept = [size for axis, size in enumerate(node.shape) if axis not in axes]
        if not (self.q.size and node.space.cells):
            return self._of_nothing([self.q.size, *kept])
        operation = Operation(partial(self._of_fibres, len(axes), None), [self.q.size], self.dtype, True)
        return transpose(along_last(node, axes, operation, engine), [len(kept), *range(len(kept))])

    def axes(self, others: Sequence[Axis]) -> list[Axis]:
        """Return the result's axes: those of `q`, followed by `others`, the axes that were not reduced.

        If `others` have names, a list of `q` becomes the labels of an axis named ``quantile``.
        """
        if self.q.ndim == 1 and labels.has_names(others):
            name = "quantile"
            while name in [axis.name for axis in others]:
                name += "_"
            return [Axis(name, labels.label_table(self.q, name)), *others]
        return [*labels.unnamed(self.q.ndim), *others]

    def over_groups(self, node: Node, axis: int, codes: Array, sizes: Array, engine: Engine) -> Node:
        """Return a node of the quantiles of each group of positions on `axis`. The groups take that axis's place.

        If several quantiles are asked for, their axes come first. `codes` has each position's group number, or -1 to
        leave it out, and `sizes` the number of positions in each group.
        """
        shape = (*self.q.shape, *node.shape[:axis], len(sizes), *node.shape[axis + 1 :])
        if not math.prod(shape):
            return self._of_nothing(shape)
        # Each group gets a fibre as long as the largest group, and its positions move to the front of that.
        labels.check_room(32 * len(codes), engine.memory, "Putting the positions of each group together")
        members, places = np.argsort(codes, kind="stable")[len(codes) - sizes.sum() :], np.full(len(codes), -1)
        padding = np.arange(len(sizes)) * sizes.max() - (sizes.cumsum() - sizes)
        places[members] = np.arange(len(members)) + padding.repeat(sizes)
        operation = Operation(partial(self._of_groups, places, sizes), [len(sizes), self.q.size], self.dtype, True)
        results = along_last(node, [axis], operation, engine)
        return reshape(transpose(results, [node.ndim, *inverse(axes_last(node.ndim, [axis]))]), shape)


def _checked(t: Any) -> ReductionMethods:
    if not isinstance(t, ReductionMethods):
        raise TypeError(f"Expected a SparseTensor; got {type(t).__name__}. Convert it with te.asarray.")
    return t


def _over_axes(t: ReductionMethods, request: QuantileRequest, axis: Axes | None, keepdims: bool) -> Any:
    axes, lead = axes_of(t, axis), request.q.ndim
    node = t._lazy if axes else reshape(t._lazy, (*t.shape, 1))
    node = request.over_axes(node, sorted(axes) or [t.ndim], t._engine)
    shape = (*request.q.shape, *(1 if each in axes else size for each, size in enumerate(t.shape)))
    result = t._like(reshape(node, shape), request.axes([a.bare if i in axes else a for i, a in enumerate(t._axes)]))
    return result if keepdims else result.squeeze([lead + each for each in axes])


def median(t: Any, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
    """Return the median over some axes, or over all, as ``np.median`` does. Unstored cells count as the fill value.

    The result is a lazy tensor, or a NumPy scalar if no axis is left. It is exact under any budget.

    Notes
    -----
    For medians, quantiles and ranks, the entries are sorted by value in scratch space whenever a full fibre might not
    fit in a quarter of one worker's budget, at about 100 bytes a cell. `explain` then shows "sort by value".

    A background costs nothing more if it is constant within each fibre, as that of ``t - t.mean(axis=0)`` is along axis
    0. Otherwise every cell takes time.

    Examples
    --------
    >>> te.median(te.asarray([[1, 0, 3, 4], [0, 0, 0, 9]]), axis=1).todense()
    array([2., 0.])
    """
    return _over_axes(_checked(t), QuantileRequest.median(t, False), axis, keepdims)


def nanmedian(t: Any, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
    """Return the median of the cells that are not NaN. With NaN as the fill value, those are the stored entries.

    Examples
    --------
    >>> t = te.asarray([[1.0, 0, 3, 4], [0, 0, 0, 9]])
    >>> te.nanmedian(t.with_fill_value(np.nan), axis=1).todense()
    array([3., 9.])
    """
    return _over_axes(_checked(t), QuantileRequest.median(t, True), axis, keepdims)


def quantile(t: Any, q: Any, axis: Axes | None = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    """Return the quantiles `q`, from 0 to 1, as ``np.quantile`` does with any `method`, but without weights.

    Several `q` give the result a new first axis. If the tensor has names, that axis is called ``quantile``, and has `q`
    as its labels. See also `median`.

    Examples
    --------
    >>> te.quantile(te.asarray([[1, 0, 3], [0, 0, 8]]), [0.25, 0.75], axis=1).todense().tolist()
    [[0.5, 0.0], [2.0, 4.0]]
    """
    return _over_axes(_checked(t), QuantileRequest.of(np.quantile, t, q, method), axis, keepdims)


def nanquantile(t: Any, q: Any, axis: Axes | None = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    """Return the quantiles of the cells that are not NaN. See `quantile`.

    Examples
    --------
    >>> float(te.nanquantile(te.asarray([0, np.nan, 8]), 0.25))
    2.0
    """
    return _over_axes(_checked(t), QuantileRequest.of(np.nanquantile, t, q, method), axis, keepdims)


def percentile(t: Any, q: Any, axis: Axes | None = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    """Return the percentiles `q`, from 0 to 100. See `quantile`.

    Examples
    --------
    >>> float(te.percentile(te.asarray([0, 0, 8]), 75))
    4.0
    """
    return _over_axes(_checked(t), QuantileRequest.of(np.percentile, t, q, method), axis, keepdims)


def nanpercentile(t: Any, q: Any, axis: Axes | None = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    """Return the percentiles of the cells that are not NaN. See `quantile`.

    Examples
    --------
    >>> float(te.nanpercentile(te.asarray([0, np.nan, 8]), 25))
    2.0
    """
    return _over_axes(_checked(t), QuantileRequest.of(np.nanpercentile, t, q, method), axis, keepdims)
