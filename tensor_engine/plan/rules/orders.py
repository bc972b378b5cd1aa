"""Read each use of a stored tensor from whichever of its orders makes the plan cheapest.

Reading another order is a transpose of that order's entries. The `transposes` rule then moves it up, so no other rule
and no lowering has to know of orders. Their choice is made by planning some alternatives, and comparing the estimates.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from tensor_engine.errors import BudgetError
from tensor_engine.model import Box, inverse, long_axes
from tensor_engine.plan.costs import READING, SORTING, plan_cost, share_read
from tensor_engine.plan.graph import walk
from tensor_engine.plan.nodes.base import Node, Read
from tensor_engine.plan.nodes.shape import Select, select, transpose
from tensor_engine.plan.physical import Plan
from tensor_engine.plan.rules.fuse import fuse_elementwise
from tensor_engine.plan.rules.slices import push_slices
from tensor_engine.store import TensorData

#: A node, or None for the plan's roots, and the position of one of its inputs.
Use: TypeAlias = tuple[Node | None, int]
Axes: TypeAlias = tuple[int, ...]

_MAX_SINGLE_CHANGES = 16  # Each may take another plan, which is about a millisecond of work.


class _Leaf:
    """A read of a stored tensor, or of a selection of it, that can use any of several copies sorted by other axes.

    `orders` maps each order of the axes to its copy.
    """

    def __init__(self, node: Node, orders: Mapping[Axes, TensorData]) -> None:
        self._node, self.orders = node, orders
        costs = {axes: data.read_cost * self._share(axes) for axes, data in self.orders.items()}
        #: The order that takes the least reading.
        self.shortest, second = sorted(costs, key=costs.__getitem__)[:2]
        #: Whether that order is the best for any use. It is if the result has one axis, or if reading and sorting it
        #: still costs less than reading another.
        self.is_settled = (
            len(long_axes(node.shape)) < 2 or costs[self.shortest] * (1 + SORTING / READING) < costs[second]
        )

    def _share(self, axes: Axes) -> float:
        if not isinstance(self._node, Select):
            return 1
        data = self.orders[axes]
        return share_read(Box(data.space, [self._node.spans[axis] for axis in axes]), data.max_entries)

    def read_in(self, axes: Axes) -> Node:
        if axes == self._node.row_major:
            return self._node
        entries: Node = Read(self.orders[axes])
        if isinstance(self._node, Select):
            entries = select(entries, [self._node.spans[axis] for axis in axes])
        return transpose(entries, inverse(axes))


def _leaves(roots: Sequence[Node], nodes: Sequence[Node]) -> dict[Use, _Leaf]:
    """Find where a plan reads tensors that are stored in several axis orders, and return a `_Leaf` for each such use.

    A use is the reading node, or None for a root, and the position of the input.
    """
    found: dict[Node, _Leaf] = {}
    for node in nodes:
        read = node.input if isinstance(node, Select) else node
        if isinstance(read, Read) and (transposes := read.data.transposes):
            found[node] = _Leaf(node, {read.row_major: read.data, **transposes})
    users = [(None, roots), *((node, node.inputs) for node in nodes if node not in found)]
    return {(user, place): found[each] for user, inputs in users for place, each in enumerate(inputs) if each in found}


def _rewritten(roots: Sequence[Node], nodes: Sequence[Node], chosen: Mapping[Use, Node]) -> Sequence[Node]:
    made: dict[Node, Node] = {}

    def inputs_of(user: Node | None, inputs: Sequence[Node]) -> list[Node]:
        return [chosen.get((user, place)) or made[each] for place, each in enumerate(inputs)]

    for node in nodes:
        made[node] = node.over(inputs_of(node, node.inputs))
    return inputs_of(None, roots)


def _changes(leaves: Mapping[Use, _Leaf]) -> Iterator[dict[Use, Axes]]:
    """Yield the alternatives that the planner should try, each a mapping from uses of stored tensors to axis orders.

    First each order is given to all the uses that have it, and then, if there are few, to one use at a time.
    """
    for axes in dict.fromkeys(axes for leaf in leaves.values() for axes in leaf.orders):
        yield {use: axes for use, leaf in leaves.items() if axes in leaf.orders}
    if len(singles := [{use: axes} for use, leaf in leaves.items() for axes in leaf.orders]) <= _MAX_SINGLE_CHANGES:
        yield from singles


def cheapest_plan(roots: Sequence[Node], plan_of: Callable[[Sequence[Node]], Plan]) -> Plan:
    """Return the cheapest plan that `plan_of` makes of the roots, trying each tensor's stored axis orders."""
    if not any(isinstance(node, Read) and node.data.transposes for node in walk(roots)):
        return plan_of(roots)
    # The choice depends on the slices. Those reach the leaves sooner through steps that are fused.
    nodes = walk(roots := push_slices(fuse_elementwise(roots)))
    leaves = _leaves(roots, nodes)

    def planned(choice: Mapping[Use, Axes]) -> Plan:
        return plan_of(_rewritten(roots, nodes, {use: leaves[use].read_in(axes) for use, axes in choice.items()}))

    best = {use: leaf.shortest for use, leaf in leaves.items()}
    plan: Plan | None = None
    least, tried = float("inf"), []
    if unsettled := {use: leaf for use, leaf in leaves.items() if not leaf.is_settled}:
        for change in [{}, *_changes(unsettled)]:
            if (choice := best | change) not in tried:
                tried.append(choice)
                with suppress(BudgetError):  # If no choice fits, the last line raises.
                    if (cost := plan_cost(candidate := planned(choice))) < least:
                        best, plan, least = choice, candidate, cost
    return plan or planned(best)
