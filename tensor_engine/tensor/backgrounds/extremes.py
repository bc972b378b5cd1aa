"""Minima and maxima of cells with a background, and their positions.

The best unstored cell of a fibre is the first that it does not store, once the axis is ordered by the background.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import Array, Extreme, Position, ReducedCells, Sum, long_axes, widest
from tensor_engine.plan import Node, relocation
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.cells import Cells, flags, with_fill
from tensor_engine.tensor.backgrounds.formulas import Call, fold, leaves
from tensor_engine.tensor.backgrounds.mapping import mapped
from tensor_engine.tensor.backgrounds.moments import Grouping
from tensor_engine.tensor.backgrounds.operands import Operands
from tensor_engine.tensor.backgrounds.separating import separated

_INTEGER = np.dtype(np.int64)
_GREATEST = np.maximum, np.fmax, np.logical_or


def _of_stored(ufunc: np.ufunc, dtype: np.dtype[Any], cells: ReducedCells) -> Extreme:
    return Extreme(ufunc, dtype)


def _ordered(values: Array, descends: bool, is_nan_first: bool) -> Array:
    """Return the positions that sort the values, with NaN last unless `is_nan_first`. Equal values keep their order."""
    ranks = np.unique(values, return_inverse=True)[1] * (-1 if descends else 1)
    ranks[values != values] = -len(values) if is_nan_first else len(values)
    return ranks.argsort(kind="stable")


def _best(ufunc: np.ufunc, count: Array, size: Array, stored: Array, unstored: Array) -> Array:
    return np.where(count == 0, unstored, np.where(count < size, ufunc(stored, unstored), stored))


def _best_position(ufunc: np.ufunc, *columns: Array) -> Array:
    count, size, stored, stored_at, unstored, unstored_at = columns
    best = _best(ufunc, count, size, stored, unstored)
    is_stored_best, is_unstored_best = ((each == best) | (each != each) for each in (stored, unstored))
    are_both = is_stored_best & (count > 0) & is_unstored_best & (count < size)
    only = np.where(is_stored_best & (count > 0), stored_at, unstored_at)
    return np.where(are_both, np.minimum(stored_at, unstored_at), only)


class Extremes:
    """Finds the minima or maxima along axes of a tensor whose unstored cells follow a formula, or their positions.

    `values` and `positions` return None if they would have to compute every cell.
    """

    def __init__(self, cells: Cells, ufunc: np.ufunc, grouping: Grouping, operands: Operands) -> None:
        self._entries, self._background = cells.entries, operands.terms(cells.unstored)
        self._ufunc, self._grouping, self._operands = ufunc, grouping, operands
        #: The terms that vary within a result.
        self._varying = [term for term in leaves(self._background) if set(long_axes(term.shape)) & set(grouping.axes)]

    def _mapped(self, function: Callable[..., Any], *arguments: Any) -> Cells:
        given = [Cells(each) if isinstance(each, Node) else each for each in arguments]
        return mapped(function, given, self._grouping.shape(self._entries.shape), self._operands)

    def _stored(self) -> list[Node]:
        """Return three nodes that describe the cells which are reduced into each result.

        They hold how many of those cells are stored, how many there are in all, and the least or greatest stored value.
        """
        entries, grouping = self._entries, self._grouping
        return [
            grouping.of_entries(flags(entries), partial(Sum, _INTEGER), "sum"),
            grouping.sizes(entries.shape, np.dtype(np.float64), self._operands.engine),
            grouping.of_entries(entries, partial(_of_stored, self._ufunc, entries.dtype), self._ufunc.__name__),
        ]

    def _can_order(self) -> bool:
        """Return whether the unstored cells can be ordered along the reduced axis by sorting one vector in memory.

        That needs real values, one reduced axis without groups, and at most one operand that varies along that axis.
        """
        if len(self._varying) > 1 or len(self._grouping.axes) > 1 or self._grouping.codes is not None:
            return False
        fits = all(len(long_axes(term.shape)) == 1 and self._operands.fit([term] * 8) for term in self._varying)
        return fits and self._entries.dtype.kind != "c"

    def _first_unstored(self, descends: bool) -> tuple[Node, Node | None]:
        """Find, in each line of cells along the reduced axis, the unstored cell at which a broadcast vector is least.

        That vector is the operand of the unstored cells' formula that varies along the axis. With `descends`, find
        where it is greatest. Return a node of the positions and a node of the vector's values there. If there is no
        such vector, return the first unstored position of each line, and None.
        """
        marks, first = flags(self._entries), partial(Position, np.minimum, _INTEGER)
        if not self._varying:
            return self._grouping.of_entries(marks, first, "first unstored cell"), None
        values = self._operands.array(self._varying[0]).reshape(-1)
        order = _ordered(values, descends, self._ufunc not in (np.fmin, np.fmax))
        marks = relocation(marks, {self._grouping.axes[0]: order.argsort().astype(np.int32)}, marks.shape)
        ranks = self._grouping.of_entries(marks, first, "first unstored cell")
        position, value = (
            elementwise.apply(partial(np.take, table), [ranks], self._operands.engine)
            for table in (order, values[order])
        )
        return position, value

    def _background_at(self, value: Node | None) -> Cells:
        """Evaluate the formula of the unstored cells once for each cell of the result, and return the values.

        `value` has a number for each such cell, which stands in for the operand that varies along the reduced axis. It
        is None if no operand does.
        """

        def of_call(part: Call, inputs: list[Cells]) -> Cells:
            return self._mapped(part.function.function, *part.function.arguments(*inputs))

        return fold(self._background, lambda term: Cells(value if value and term in self._varying else term), of_call)

    def _is_linear(self) -> bool:
        """Return whether the unstored cells are floats, linear in the vector that varies along the reduced axis.

        If so, they have their extremes where that vector has.
        """
        products = separated(self._background, self._operands) or []
        own = [f for product in products for f in product.factors if f.shape[self._grouping.axes[0]] > 1]
        wide = elementwise.cast(self._varying[0], widest(self._background.dtype))
        return self._background.dtype.kind == "f" and own == [wide]

    def values(self) -> Cells | None:
        if not self._varying:
            unstored = self._background_at(None)
        elif not self._can_order():
            return None
        elif isinstance(self._background, Node):
            unstored = self._background_at(self._first_unstored(self._ufunc in _GREATEST)[1])
        elif self._is_linear():
            ends = (self._background_at(self._first_unstored(descends)[1]) for descends in (False, True))
            unstored = self._mapped(self._ufunc, *ends)
        else:
            return None
        return self._mapped(partial(_best, self._ufunc), *self._stored(), unstored)

    def positions(self) -> Cells | None:
        if not self._can_order() or (self._varying and not isinstance(self._background, Node)):
            return None
        dtype, descends = self._entries.dtype, self._ufunc in _GREATEST
        limits = (-np.inf, np.inf) if dtype.kind == "f" else (False, True) if dtype.kind == "b" else None
        worst = (limits or (np.iinfo(dtype).min, np.iinfo(dtype).max))[not descends]
        finder = partial(Position, self._ufunc, _INTEGER)
        stored_at = self._grouping.of_entries(with_fill(self._entries, dtype.type(worst)), finder, "best entry")
        unstored_at, value = self._first_unstored(descends)
        arguments = *self._stored(), stored_at, self._background_at(value), unstored_at
        return self._mapped(partial(_best_position, self._ufunc), *arguments)
