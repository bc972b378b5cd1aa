"""Stored entries with a background, and the elementwise steps that are taken at those entries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.model import Array
from tensor_engine.plan import Empty, Node, Step, StepKind, StepList, broadcast
from tensor_engine.plan.nodes.elementwise import Elementwise
from tensor_engine.runtime import Engine
from tensor_engine.sources import Source
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.formulas import Call, Formula, constant, fold, result_type
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.elementwise import Bound

_COMMUTATIVE = np.add, np.multiply, np.maximum, np.minimum, np.logical_and, np.logical_or, np.equal, np.not_equal


class Cells(NamedTuple):
    """All the cells of a tensor: the stored `entries`, and a formula, `background`, for the values of the others.

    Without a formula, the others have the fill value of `entries`.
    """

    entries: Node
    background: Formula | None = None

    @property
    def unstored(self) -> Formula:
        """The formula that gives the values of the unstored cells. It is a constant if they all have the fill value."""
        return constant(self.entries.fill, self.entries.ndim) if self.background is None else self.background


def pattern_of(node: Node) -> Node:
    """Return the earliest input of `node` that is known to have entries in exactly the same cells, or else `node`.

    The search goes back through elementwise operations that change only the stored values.
    """
    while isinstance(node, Elementwise):
        last, kinds = node.steps[-1], {step.kind for step in node.steps[:-1]}
        if last.kind is StepKind.STORED and (first := node.steps[last.arguments[0]]).kind is StepKind.ALIGNED:
            node = node.inputs[first.number]
        elif last.kind is StepKind.APPLY and len(node.inputs) == 1 and kinds <= {StepKind.ALIGNED, StepKind.DENSE}:
            node = node.inputs[0]
        else:
            break
    return node


class LookedUp(NamedTuple):
    """Wraps an elementwise formula as an argument of `at_entries`, to be evaluated only where another has entries.

    It thus adds no entries to the result. If the formula is a function call, all of its tensor operands must be nodes,
    and not dense arrays.
    """

    formula: Formula


def _moved_back(function: Bound, place: int, first: Array, *others: Array) -> Array:
    return function(*others[:place], first, *others[place:])


def at_entries(function: Callable[..., Any], arguments: Sequence[Any]) -> Node:
    """Apply an elementwise function only at the cells where the first tensor expression in `arguments` has entries.

    Return an expression (a `Node`) with those entries and a fill value of zero. Any other nodes must have the same
    shape and no entries in other cells. The remaining arguments are numbers, or formulas wrapped in `LookedUp`, which
    are evaluated at those cells.
    """
    fixed = {place: each for place, each in enumerate(arguments) if not isinstance(each, Node | LookedUp)}
    bound, steps = Bound(function, fixed), StepList()
    operands = [each for each in arguments if isinstance(each, Node | LookedUp)]

    def read(leaf: Node | Source) -> tuple[int, Any]:
        if isinstance(leaf, Source):
            return steps.read(StepKind.DENSE, leaf), None
        return steps.read(StepKind.SPARSE, leaf), leaf.fill

    def add(part: Call, inputs: list[tuple[int, Any]]) -> tuple[int, Any]:
        with np.errstate(all="ignore"):
            fill = np.asarray(part.function(*(np.array([fill]) for _, fill in inputs)))[0]
        return steps.add(Step(StepKind.APPLY, fill, tuple(place for place, _ in inputs), part.function)), fill

    first = next(place for place, each in enumerate(operands) if isinstance(each, Node))
    zero = result_type(bound, [each if isinstance(each, Node) else each.formula for each in operands]).type(0)
    places = [
        steps.read(StepKind.ALIGNED, each) if isinstance(each, Node) else fold(each.formula, read, add)[0]
        for each in [operands[first], *operands[:first], *operands[first + 1 :]]
    ]
    applied = partial(_moved_back, bound, first) if first and function not in _COMMUTATIVE else bound
    steps.add(Step(StepKind.STORED, zero, tuple(places), applied))
    return steps.node()


def _true(values: Array) -> Array:
    return values.astype(bool) | True  # A tile program can trace this.


def _second(first: Array, second: Array) -> Array:
    return second


def _chosen(visited: Array, is_stored: Array, stored: Array, unstored: Array) -> Array:
    return np.where(is_stored, stored, unstored)


def flags(node: Node) -> Node:
    """Return a node that is True at the entries of `node`, and stores no other cells."""
    return at_entries(_true, [node])


def union(nodes: Sequence[Node], engine: Engine) -> Node:
    """Return a boolean tensor expression with a True entry in each cell where any of `nodes` has an entry."""
    found = flags(nodes[0])
    for node in nodes[1:]:
        found = elementwise.apply(np.logical_or, [found, flags(node)], engine)
    return found


def formula_at(pattern: Node, formula: Formula) -> Node:
    """Return a node that stores the same cells as `pattern`, with the values of the elementwise `formula` there."""
    return at_entries(_second, [pattern, LookedUp(formula)])


def cells_at(pattern: Node, cells: Cells) -> Node:
    """Return a node that stores the same cells as `pattern`, with the values that the tensor `cells` has there.

    `pattern` must store every cell that `cells` stores.
    """
    if not cells.entries.max_entries:
        return formula_at(pattern, cells.unstored)
    if cells.background is None:
        return at_entries(_second, [pattern, cells.entries])
    return at_entries(_chosen, [pattern, flags(cells.entries), cells.entries, LookedUp(cells.background)])


def with_fill(node: Node, fill: np.generic) -> Node:
    """Return a tensor expression with the entries of `node`, and with `fill` as the value of all other cells."""
    if not node.max_entries:
        return Empty(node.shape, fill, node)
    return node if node.fill.tobytes() == fill.tobytes() else elementwise.with_fill(node, fill)


def all_true(shape: Sequence[int], engine: Engine) -> Node:
    """Return a boolean tensor expression of this `shape` that has a True entry in every cell."""
    return broadcast(as_node(np.ones(1, bool), engine), shape)


def every_cell(node: Node, engine: Engine) -> Node:
    """Return a node with the same values that stores every cell, and has a fill value of zero."""
    if node.nnz == node.space.cells:
        return with_fill(node, node.dtype.type(0))
    return formula_at(all_true(node.shape, engine), node)


def refilled(node: Node, fill: np.generic, engine: Engine) -> Node:
    """Return a node with the same values and another fill value, which stores exactly the cells that differ from it."""
    is_same = node.fill == fill or (node.fill != node.fill and fill != fill)
    return elementwise.prune(with_fill(node if is_same else every_cell(node, engine), fill))
