"""Reductions of cells with a background, at the cost of the entries where that is possible.

A sum over the unstored cells is the background's sum over all cells, less its sum over the stored ones.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import (
    Array,
    Block,
    Extreme,
    MakeAggregator,
    Mean,
    Position,
    Product,
    ReducedCells,
    Sum,
    Variance,
    cast_values,
    square,
    widest,
)
from tensor_engine.plan import Deferred, Empty, Node
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.cells import Cells, LookedUp, at_entries, flags, formula_at, with_fill
from tensor_engine.tensor.backgrounds.extremes import Extremes
from tensor_engine.tensor.backgrounds.filling import Background, simplified
from tensor_engine.tensor.backgrounds.formulas import Formula, call
from tensor_engine.tensor.backgrounds.mapping import mapped
from tensor_engine.tensor.backgrounds.moments import Grouping, NotFiniteError, moments
from tensor_engine.tensor.backgrounds.operands import Operands

_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)


class _StoredSquares(Variance):
    """An aggregator that sums the squared deviations of the stored values from their mean."""

    def __init__(self, cells: ReducedCells) -> None:
        super().__init__(False, 0, False, _FLOAT, cells)

    def finish(self, block: Block) -> Block:
        return Block(block.keys, np.ascontiguousarray(block.columns[1]))


def _total_of_alike(count: Array, stored: Array, size: Array, background: Array) -> Array:
    """Return the sum of `size` cells, of which `count` add up to `stored` and all the others equal `background`."""
    rest, background = size - count, np.array(background, stored.dtype)
    if stored.dtype.kind == "c":  # Each part is multiplied by itself, so that an infinite one leaves the other alone.
        parts = np.stack(np.broadcast_arrays(rest * background.real, rest * background.imag), -1)
        return stored + np.where(rest > 0, parts.view(stored.dtype)[..., 0], 0)
    return stored + np.where(rest != 0, rest * background, 0)


def _product_of_alike(dtype: np.dtype[Any], count: Array, stored: Array, size: Array, background: Array) -> Array:
    powers = np.array(background, stored.dtype) ** (size - count)
    return (np.where(count > 0, stored, 1) * powers).astype(dtype)


def _square_of_number(values: Array, mean: Array) -> Array:
    return np.where(values == values, square(values - mean), 0)


def _variance_of_numbers(root: bool, ddof: float, dtype: np.dtype[Any], squares: Array, size: Array) -> Array:
    return np.where(size > ddof, _variance(root, ddof, dtype, squares, size), np.nan)


def _squares_of_both(count: Array, total: Array, squares: Array, size: Array, mean: Array, others: Array) -> Array:
    """Return the sum of the squared deviations of `size` cells from their mean, by combining stored and unstored ones.

    The `count` stored cells have the sum `total`, and `squares` about their own mean. The unstored cells have the mean
    `mean`, and the squared deviations `others` about it.
    """
    rest, gap = size - count, np.where(count > 0, square(total / count - mean), 0)
    return squares + np.where(rest > 0, others + gap * count * (rest / size), 0)


def _squares_of_alike(count: Array, total: Array, squares: Array, size: Array, background: Array) -> Array:
    mean = np.array(background, total.dtype)
    # The unstored cells do not deviate from their own mean, but an infinity must give NaN.
    return _squares_of_both(count, total, squares, size, mean, square(mean - mean))


def _squares_of_unalike(*columns: Array) -> Array:
    """Return the sum of the squared deviations from the mean, for fibres whose unstored cells follow a formula.

    The `columns` are the count, sum and squared deviations of the entries; the sum and squared deviations of the
    formula at those entries; and the number of all cells, with the formula's sum and variance over them.
    """
    count, total, squares, hidden_total, hidden_squares, size, whole_total, whole_variance = columns
    rest, whole_mean = size - count, whole_total / size
    gap = np.where(count > 0, hidden_total / count - whole_mean, 0)
    others = np.maximum(whole_variance * size - hidden_squares - gap**2 * count * (size / rest), 0)
    return _squares_of_both(count, total, squares, size, whole_mean - gap * count / rest, others)


def _variance(root: bool, ddof: float, dtype: np.dtype[Any], squares: Array, size: Array) -> Array:
    variance = squares / np.maximum(size - ddof, 0)
    return (np.sqrt(variance) if root else variance).astype(dtype)


def _quotient(dtype: np.dtype[Any], total: Array, size: Array) -> Array:
    return cast_values(dtype, total / size)


def _finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _nan_to_zero(values: Array) -> Array:
    return np.where(values != values, 0, values)


def _is_number(values: Array) -> Array:
    return values == values


def _is_nan_or(infinity: float, values: Array) -> Array:
    return (values != values) | (values == infinity)


def _with_infinities(total: Array, above: Array, below: Array) -> Array:
    return total + np.where(above != 0, np.inf, 0) + np.where(below != 0, -np.inf, 0)


def _nan_where(squares: Array, count: Array) -> Array:
    return np.where(count != 0, np.nan, squares)


class _Reducer:
    """Computes sums, means and other reductions of a tensor whose unstored cells follow a formula.

    A method returns None if it has no way that is both exact and cheaper than computing every cell.
    """

    def __init__(self, shape: tuple[int, ...], grouping: Grouping, operands: Operands) -> None:
        self._shape, self._grouping, self._operands = shape, grouping, operands
        self._result_shape = grouping.shape(shape)
        self.size = grouping.sizes(shape, _FLOAT, operands.engine)

    def _stored_sum(self, entries: Node) -> Node:
        return self._grouping.of_entries(entries, partial(Sum, widest(entries.dtype)), "sum")

    def _stored_moments(self, entries: Node) -> list[Node]:
        return [self._stored_sum(entries), self._grouping.of_entries(entries, _StoredSquares, "squared deviations")]

    def _joined(self, function: Callable[..., Any], stored: Sequence[Node], others: Sequence[Formula]) -> Cells:
        """Compute a reduction's result as ``function(*stored, *others)``, cell by cell, and return it as `Cells`.

        `stored` are statistics of each fibre's entries, such as their count and sum. They must all store the same
        cells, and count as zero for a fibre without entries. `others` are formulas for what else the function needs,
        such as the length of a fibre and the value of its unstored cells.
        """
        background = call(function, *(np.array(node.dtype.type(0)) for node in stored), *others)
        if not stored[0].max_entries:
            return Cells(Empty(self._result_shape, background.dtype.type(0)), background)
        return Cells(at_entries(function, [*stored, *map(LookedUp, others)]), background)

    def mapped(self, function: Callable[..., Any], *arguments: Any) -> Cells:
        given = [Cells(each) if isinstance(each, Node) else each for each in arguments]
        return mapped(function, given, arguments[0].entries.shape, self._operands)

    def _split(self, cells: Cells) -> tuple[Node, Formula]:
        return with_fill(cells.entries, cells.entries.dtype.type(0)), self._operands.terms(cells.unstored)

    def _is_alike(self, background: Formula) -> bool:
        """Return whether `background`, the formula of the unstored cells, is constant along all the reduced axes."""
        return all(background.shape[axis] == 1 for axis in self._grouping.axes)

    def _widened(self, background: Formula, dtype: np.dtype[Any]) -> Formula:
        is_wide = background.dtype == dtype
        return background if is_wide else self._operands.terms(call(partial(cast_values, dtype), background))

    def _count_unstored(self, entries: Node, test: Callable[[Array], Array], background: Formula) -> Cells | None:
        return self.total(Cells(at_entries(np.logical_not, [flags(entries)]), call(test, background)))

    def total(self, cells: Cells) -> Cells | None:
        """Return the sums of `cells` over the reduced axes, or None if there is no cheap and exact way.

        The sums have the widest type of their kind.
        """
        (entries, background), dtype = self._split(cells), widest(cells.entries.dtype)
        if self._is_alike(background):
            size = self._grouping.sizes(self._shape, _INTEGER if dtype.kind == "i" else _FLOAT, self._operands.engine)
            stored = [self._stored_sum(flags(entries)), self._stored_sum(entries)]
            return self._joined(_total_of_alike, stored, [size, background])
        wide = self._widened(background, dtype)
        try:
            whole = moments(wide, self._shape, self._grouping, False, self._operands)
        except NotFiniteError:
            if dtype.kind == "c":
                return None
            parts = [self.total(Cells(entries, call(_finite_or_zero, background)))]
            parts += [self._count_unstored(entries, partial(_is_nan_or, end), background) for end in (np.inf, -np.inf)]
            return self.mapped(_with_infinities, *parts) if all(parts) else None
        if not whole:
            return None
        excess = at_entries(np.subtract, [elementwise.cast(entries, dtype), LookedUp(wide)])
        return self._joined(np.add, [self._stored_sum(excess)], [whole.total])

    def squares(self, cells: Cells) -> Cells | None:
        """Return the sums of the squared deviations from the mean over the reduced axes, or None if that is costly."""
        entries, background = self._split(cells)
        entries = entries if entries.dtype.kind in "fc" else elementwise.cast(entries, _FLOAT)
        stored = [self._stored_sum(flags(entries)), *self._stored_moments(entries)]
        if self._is_alike(background):
            return self._joined(_squares_of_alike, stored, [self.size, background])
        if entries.dtype.kind == "c":
            return None
        try:
            whole = moments(self._widened(background, _FLOAT), self._shape, self._grouping, True, self._operands)
        except NotFiniteError:
            finite = self.squares(Cells(entries, call(_finite_or_zero, background)))
            odd = self._count_unstored(entries, np.logical_not, call(np.isfinite, background))
            return self.mapped(_nan_where, finite, odd) if finite and odd else None
        if not whole or whole.variance is None:
            return None
        hidden = formula_at(
            cells.entries, background if background.dtype.kind == "f" else self._widened(background, _FLOAT)
        )
        return self._joined(
            _squares_of_unalike, stored + self._stored_moments(hidden), [self.size, whole.total, whole.variance]
        )

    def mean(self, cells: Cells, skip_nan: bool, dtype: np.dtype[Any]) -> Cells | None:
        size: Any = self.size
        if skip_nan:
            size, cells = self.total(self.mapped(_is_number, cells)), self.mapped(_nan_to_zero, cells)
        if cells.entries.dtype.kind not in "fc":
            cells = self.mapped(partial(cast_values, _FLOAT), cells)
        total = self.total(cells)
        return self.mapped(partial(_quotient, dtype), total, size) if total and size else None

    def variance(self, cells: Cells, root: bool, ddof: float, skip_nan: bool, dtype: np.dtype[Any]) -> Cells | None:
        if not skip_nan:
            squares = self.squares(cells)
            return squares and self.mapped(partial(_variance, root, ddof, dtype), squares, self.size)
        if self._grouping.codes is not None or not (mean := self.mean(cells, True, widest(cells.entries.dtype))):
            return None
        squares = self.total(self.mapped(_square_of_number, cells, mean))
        size = self.total(self.mapped(_is_number, cells))
        return (
            self.mapped(partial(_variance_of_numbers, root, ddof, dtype), squares, size) if squares and size else None
        )

    def product(self, cells: Cells, dtype: np.dtype[Any]) -> Cells | None:
        (entries, background), wide = self._split(cells), widest(dtype)
        if not self._is_alike(background) or wide.kind == "c" or self.size.fill >= 2**53:
            return None
        stored = self._grouping.of_entries(with_fill(entries, entries.dtype.type(1)), partial(Product, wide), "prod")
        size = self._grouping.sizes(self._shape, _INTEGER, self._operands.engine)
        counts = self._stored_sum(flags(entries))
        return self._joined(partial(_product_of_alike, dtype), [counts, stored], [size, background])

    def extreme(self, cells: Cells, make: MakeAggregator, ufunc: np.ufunc) -> Cells | None:
        """Return the minima or maxima of the tensor `cells` over the reduced axes, as `ufunc` says.

        Axes along which the unstored cells are constant are reduced first, or else the last axis is. The other axes
        follow, with the same reduction given as the aggregator factory `make`. Return None if the first step would have
        to compute every cell.
        """
        axes, background = self._grouping.axes, self._split(cells)[1]
        first = tuple(axis for axis in axes if background.shape[axis] == 1) or axes[-1:]
        if first == axes:
            return Extremes(cells, ufunc, self._grouping, self._operands).values()
        found = Extremes(cells, ufunc, Grouping(first), self._operands).values()
        rest = Grouping(tuple(axis for axis in axes if axis not in first))
        reduce_plain = partial(rest.of_entries, make=make, label=ufunc.__name__)
        return found and _settle(reduce_plain, make, rest, self._operands, found)

    def reduced(self, cells: Cells, make: MakeAggregator) -> Cells | None:
        """Return the reduction of `cells` that the aggregator factory `make` stands for, such as a sum or a variance.

        `make` is recognised as a `partial` of an aggregator class. Return None if it is unknown or has no cheap way.
        """
        kind, options = (make.func, make.args) if isinstance(make, partial) else (None, ())
        if kind is Sum and widest(options[0]) == widest(cells.entries.dtype):
            total = self.total(cells)
            return total and self.mapped(partial(cast_values, options[0]), total)
        if kind is Mean and options[1].kind in "fc":
            return self.mean(cells, *options)
        if kind is Variance:
            return self.variance(cells, *options)
        if kind is Product:
            return self.product(cells, *options)
        if kind is Position:
            return Extremes(cells, options[0], self._grouping, self._operands).positions()
        return self.extreme(cells, make, options[0]) if kind is Extreme else None


def _settle(
    reduce_plain: Callable[[Node], Node],
    make: MakeAggregator,
    grouping: Grouping | None,
    operands: Operands,
    cells: Cells,
) -> Cells:
    cells = simplified(cells, operands)
    if cells.background is None:
        return Cells(reduce_plain(cells.entries))
    background = Background(cells, operands)
    if background.is_nearly(0):
        return Cells(reduce_plain(background.filled(0)))
    if background.is_nearly(background.commonest):
        return Cells(reduce_plain(background.filled()))
    found = (
        _Reducer(cells.entries.shape, grouping, operands).reduced(cells, make) if grouping and grouping.axes else None
    )
    return found or Cells(reduce_plain(background.streamed()))


def reduced(node: Node, reduce_plain: Callable[[Node], Node], make: MakeAggregator, grouping: Grouping | None) -> Node:
    """Return the node of a reduction of `node`, whose unstored cells may follow a formula. It keeps all axes.

    `reduce_plain` does the reduction for a node with a single fill value. `make`, its aggregator factory, and
    `grouping`, its axes or groups, let the formula be reduced directly. Without a `grouping`, every cell may have to be
    computed.
    """
    if not node.is_deferred:
        return reduce_plain(node)
    outline = reduce_plain(Empty(node.shape, node.fill))
    return Deferred([node], partial(_settle, reduce_plain, make, grouping), outline.shape, outline.dtype)
