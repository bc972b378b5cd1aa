"""Turns a background into a fill value, and into entries for the cells that differ from that value."""

import math
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.execute import count_of
from tensor_engine.model import Array, broadcast_shapes, differs
from tensor_engine.plan import Empty, Node, Tiled, broadcast
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.bounds import Regions, classes, only_value
from tensor_engine.tensor.backgrounds.cells import Cells, all_true, cells_at, formula_at, refilled, union, with_fill
from tensor_engine.tensor.backgrounds.formulas import Evaluator, leaves
from tensor_engine.tensor.backgrounds.operands import Operands

#: A tensor is refused if its background would give it more entries than this, and `MAX_GROWTH` times those it has.
MAX_ENTRIES = 10**9
MAX_GROWTH = 100
#: Storing this many cells always counts as cheap.
FEW_CELLS = 2**16
_MAX_REGIONS = 1024
_MAX_TILED = 2**48  # Computing more cells than this by tiles would take weeks.
_MAX_SEARCHED = 2**40  # At most this many cells are examined to see whether they differ from the fill value.
_TILES_ARE_FASTER = 16  # Tiles beat a list of cells if the list has more than one cell in this many.


def _is_of_class(fill: np.generic, number: int, values: Array) -> Array:
    return classes(fill, values) == number


class Background:
    """Analyses the formula of a tensor's unstored cells, and turns it into a fill value and further entries.

    A *region* is the cells in which each operand of the formula has values of a given class, such as zero or positive.
    The bounds of the classes often show that the formula has one value in a whole region, however many cells that has.
    """

    def __init__(self, cells: Cells, operands: Operands) -> None:
        self.entries, self.formula, self._operands = cells.entries, operands.terms(cells.unstored), operands
        self._terms: list[Node] = leaves(self.formula)
        self._engine, self._size = operands.engine, cells.entries.space.cells

    @cached_property
    def _regions(self) -> Regions | None:
        return self._operands.regions(self.formula, _MAX_REGIONS)

    @cached_property
    def only_value(self) -> Any:
        """The value of all unstored cells, or None if they may differ."""
        return only_value(self._regions)

    @cached_property
    def sample(self) -> Array:
        return self._operands.sample(self.formula)

    @cached_property
    def commonest(self) -> Any:
        """The commonest value of the formula for the unstored cells, judged by a sample if it has many cells.

        In a tie it is zero if that is among the tied values, and otherwise the least of them.
        """
        if self.only_value is not None:
            return self.only_value
        values, counts = np.unique(self.sample, return_counts=True)
        best = values[counts == counts.max()]
        return self.entries.dtype.type(0) if (best == 0).any() else best[0]

    def _share(self, numbers: Sequence[int]) -> float:
        """Return an upper bound on the fraction of cells in which the formula's operands are of the classes `numbers`.

        There is one number for each operand, which stands for a kind of value such as zero, positive or NaN.
        """
        least: dict[tuple[int, ...], float] = {}
        for term, number in zip(self._terms, numbers, strict=True):
            share = self._operands.summary(term).counts[number] / term.space.cells
            least[term.shape] = min(share, least.get(term.shape, 1))
        lengths = list(zip(*least, strict=True))
        are_apart = all(sum(size > 1 for size in sizes) <= 1 for sizes in lengths)
        return math.prod(least.values()) if are_apart else min(least.values())

    def _differing_regions(self, fill: Any) -> list[tuple[int, ...]]:
        """List the cases in which the formula for the unstored cells may give another value than `fill`.

        A case is a tuple with a number for each operand of the formula, which stands for a kind of value such as zero,
        positive or NaN. The list is also empty if there were too many cases to examine.
        """
        return [key for key, bounds in (self._regions or {}).items() if not (bounds and bounds.is_only(fill))]

    def count_differing(self, fill: Any) -> int:
        """Return an upper bound on the number of cells where the unstored cells' formula does not give `fill`."""
        if self._regions is None:
            return self._size
        share = sum(map(self._share, self._differing_regions(fill)))
        return min(self._size, math.ceil(share * self._size))

    def is_nearly(self, fill: Any) -> bool:
        """Return whether so few unstored cells differ from `fill` that it is cheap to store them as entries.

        They must be known to be at most `FEW_CELLS`, or at most a quarter of the entries.
        """
        return self.count_differing(fill) <= max(FEW_CELLS, self.entries.max_entries // 4)

    def _region(self, numbers: Sequence[int]) -> Node:
        """Return a node that stores the cells where each operand of the formula has a given kind of value.

        `numbers` has a number for each operand, which stands for a kind such as zero, positive or NaN.
        """
        masks: dict[tuple[int, ...], Node] = {}
        for term, number in zip(self._terms, numbers, strict=True):
            if len(self._operands.summary(term).counts) > 1:
                mask = elementwise.apply(partial(_is_of_class, term.fill, number), [term], self._engine)
                masks[term.shape] = elementwise.apply(np.logical_and, [masks.get(term.shape, True), mask], self._engine)
        stored = self._operands.compute(refilled(mask, np.False_, self._engine) for mask in masks.values())

        def both(left: Node, right: Node) -> Node:
            return elementwise.common_cells(left, right, broadcast_shapes(left.shape, right.shape))

        shape = self.entries.shape
        return broadcast(reduce(both, stored), shape) if stored else all_true(shape, self._engine)

    def _differing(self, fill: np.generic) -> tuple[Node, int]:
        """Return a node of the cells where the unstored cells' formula does not give `fill`, and their number.

        The number is 0 if it is unknown.
        """
        if isinstance(self.formula, Node):
            [term] = self._operands.compute([refilled(self.formula, fill, self._engine)])
            count = count_of(term, self._engine) if term.nnz is None else term.nnz
            return broadcast(term, self.entries.shape), count * (self._size // term.space.cells)
        if 2 * self.count_differing(fill) > self._size:
            visited = all_true(self.entries.shape, self._engine)
        else:
            visited = union(list(map(self._region, self._differing_regions(fill))), self._engine)
        return elementwise.prune(with_fill(formula_at(visited, self.formula), fill)), 0

    def _check_growth(self, fill: np.generic) -> None:
        stored = self.entries.max_entries + sum(term.max_entries for term in self._terms)
        limit = max(MAX_ENTRIES, MAX_GROWTH * stored)
        if self.count_differing(fill) <= limit:
            return
        certain = sum(self._share(key) for key, own in (self._regions or {}).items() if own and own.excludes(fill))
        count = round(max(certain, differs(self.sample, fill).mean()) * self._size)
        if self.count_differing(fill) > _MAX_SEARCHED:
            count = count if count > limit else self.count_differing(fill)
        if count > limit:
            raise BudgetError(
                f"The unstored cells of this tensor of shape {self.entries.shape} follow a broadcast operand, and "
                f"about {count:.2g} of them differ from {fill}. This operation would have to store them all, where "
                f"the tensor has at most {self.entries.max_entries:,} entries. Select a part first, or reduce it: "
                "reductions, products with dense arrays, svd and pca store none of those cells. To write every cell, "
                "use todense(out=...). If NaN from empty rows or columns is the cause, use np.nan_to_num."
            )

    def _can_tile(self) -> bool:
        return self._size <= _MAX_TILED and self._operands.fit(self._terms)

    def filled(self, fill: Any = None, *, is_checked: bool = True) -> Node:
        """Return the tensor as a node with one fill value, by storing the unstored cells that differ from that value.

        The fill value is `fill`, or else the commonest unstored value. Raises BudgetError if the cells to add would be
        far more than the entries, unless `is_checked` is False.
        """
        fill = self.commonest if fill is None else self.entries.dtype.type(fill)
        if not (count := self.count_differing(fill)):
            return with_fill(self.entries, fill)
        if is_checked:
            self._check_growth(fill)
        if isinstance(self.formula, Node) and count > FEW_CELLS and self._operands.fit(self._terms):
            count = self._differing(fill)[1]
        if count * _TILES_ARE_FASTER >= self._size and self._can_tile():
            nodes, bound = [self.entries, *self._terms], self.entries.max_entries + count
            return Tiled(nodes, Evaluator.of(self.formula), fill, True, bound)
        others = self._differing(fill)[0]
        if not (self.entries.max_entries and others.max_entries):
            return with_fill(self.entries if self.entries.max_entries else others, fill)
        visited = union([self.entries, others], self._engine)
        return with_fill(cells_at(visited, Cells(self.entries, self.formula)), fill)

    def streamed(self, fill: Any = None) -> Node:
        """Return the tensor as a node with one fill value, for a caller that scans its entries without keeping them.

        The fill value is `fill`, or else the commonest unstored value. If most cells of a large tensor may differ from
        it, and the broadcast operands fit in memory, the node yields every cell as an entry, computed a part at a time.
        """
        fill = self.commonest if fill is None else self.entries.dtype.type(fill)
        if 2 * self.count_differing(fill) > self._size > FEW_CELLS and self._can_tile():
            return Tiled([self.entries, *self._terms], Evaluator.of(self.formula), fill, False, self._size)
        return self.filled(fill, is_checked=self.count_differing(fill) > _MAX_TILED)


def simplified(cells: Cells, operands: Operands) -> Cells:
    """Compute the operands of the formula that gives a tensor's unstored cells, and return the equal `Cells`.

    If the formula turns out to have only one value, that becomes the fill value and the formula is dropped.
    """
    if cells.background is None:
        return cells
    background = Background(cells, operands)
    if background.only_value is None:
        return Cells(cells.entries, background.formula)
    return Cells(with_fill(cells.entries, background.only_value))


def plain(cells: Cells, operands: Operands, fill: Any = None, *, is_checked: bool = True) -> Node:
    """Convert `cells`, whose unstored cells may follow a formula, to an equal node with a single fill value.

    Cells that differ from that value become entries. If `fill` is given, it becomes the fill value, unless that would
    mean storing one other value in nearly all the cells of a large tensor.
    """
    if not cells.entries.space.cells:
        return Empty(cells.entries.shape, cells.entries.fill)
    cells = simplified(cells, operands)
    background = Background(cells, operands)
    if cells.background is None and (fill is None or (cells.entries.max_entries and not background.is_nearly(fill))):
        return cells.entries
    return background.filled(fill, is_checked=is_checked)
