"""Nodes that make one entry of many."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensor_engine.model import Aggregator, Block, KeySpace, Position
from tensor_engine.plan.nodes.base import Node, Unary


class Reduce(Unary):
    """It has the `kept` axes in that order, or one cell if there are none. No `reduced` axis is empty.

    The order of the `reduced` axes is that in which argmin and argmax count cells.
    """

    def __init__(
        self, node: Node, kept: Sequence[int], reduced: Sequence[int], aggregator: Aggregator, label: str
    ) -> None:
        self.kept, self.reduced, self.aggregator, self.label = list(kept), list(reduced), aggregator, label
        # A result to which no entry adds is the same as if one cell stored the fill value.
        first = np.zeros(1, np.uint32)
        with np.errstate(all="ignore"):
            one = Block(first, np.array([node.fill]), *[first] * isinstance(aggregator, Position))
            fill = aggregator.finish(aggregator.lift(one)).values[0]
        space = KeySpace([node.shape[axis] for axis in kept] or [1])
        super().__init__([node], (self.kept, self.reduced, aggregator, label), space, fill, node.max_entries)
        self.order = self.row_major


def reduction(node: Node, kept: Sequence[int], make: Callable[[np.generic, int], Aggregator], label: str) -> Node:
    """`make` is given the fill value and the number of cells in each result."""
    reduced = [axis for axis in range(node.ndim) if axis not in kept]
    return Reduce(node, kept, reduced, make(node.fill, math.prod(node.shape[axis] for axis in reduced)), label)
