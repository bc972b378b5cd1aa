"""Nodes that keep some entries by comparing them with others: top-k, and selection by the cells of another tensor."""

import math
from collections.abc import Sequence

from tensor_engine.plan.nodes.base import Node, Unary


class TopK(Unary):
    """The `count` largest or smallest entries of each fibre along the last axis."""

    def __init__(self, node: Node, count: int, largest: bool) -> None:
        bound = min(node.max_entries, count * math.prod(node.shape[:-1]))
        super().__init__([node], (count, largest), node.space, node.fill, bound)
        self.count, self.largest, self.order = count, largest, self.row_major


class Without(Node):
    """The entries of the first input whose cells the second, of the same shape, does not store."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__(nodes, (), nodes[0].space, nodes[0].fill, nodes[0].max_entries)
        self.order = self.row_major


class Within(Node):
    """The entries of the first input whose cells the second, of the same shape, stores too."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__(nodes, (), nodes[0].space, nodes[0].fill, min(node.max_entries for node in nodes))
        self.order = self.row_major
