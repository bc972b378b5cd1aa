"""The node of reductions over axes."""

import math
from collections.abc import Sequence

from tensor_engine.model import Aggregator, KeySpace, MakeAggregator, ReducedCells, result_of_fill
from tensor_engine.plan.nodes.base import Node, Unary


class Reduce(Unary):
    """A reduction over the `reduced` axes, none of which is empty.

    The result has the `kept` axes in that order, or one cell if there are none.

    The order of the `reduced` axes is that in which argmin and argmax count cells.
    """

    def __init__(
        self, node: Node, kept: Sequence[int], reduced: Sequence[int], aggregator: Aggregator, label: str
    ) -> None:
        self.kept, self.reduced, self.aggregator, self.label = list(kept), list(reduced), aggregator, label
        fill = result_of_fill(aggregator, node.fill)
        space = KeySpace([node.shape[axis] for axis in kept] or [1])
        super().__init__([node], (self.kept, self.reduced, aggregator, label), space, fill, node.max_entries)
        self.order = self.row_major


def reduction(node: Node, kept: Sequence[int], make: MakeAggregator, label: str) -> Node:
    """Return a node that reduces all axes but the `kept` ones."""
    reduced = [axis for axis in range(node.ndim) if axis not in kept]
    cells = ReducedCells(node.fill, math.prod(node.shape[axis] for axis in reduced))
    return Reduce(node, kept, reduced, make(cells), label)
