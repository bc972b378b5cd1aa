"""Nodes that give the positions of some axes other numbers."""

import math
from collections.abc import Sequence

import numpy as np

from tensor_engine.model import KeySpace, MakeAggregator, Numbering, ReducedCells, result_of_fill
from tensor_engine.plan.nodes.base import Empty, Node, Unary
from tensor_engine.plan.nodes.shape import Rearranging


def _keeps_order(numbers: np.ndarray) -> bool:  # type: ignore[type-arg]
    kept = numbers[numbers >= 0]
    return bool((kept[1:] > kept[:-1]).all())


class Relocate(Rearranging):
    """The input's entries moved to new indices, in a tensor of this `shape`.

    `numbering` maps an axis to the new index of each old one, which is negative to drop its entries. No two indices of
    an axis may get the same new one.
    """

    def __init__(self, node: Node, numbering: Numbering, shape: Sequence[int]) -> None:
        super().__init__([node], (numbering, shape), KeySpace(shape), node.fill, node.max_entries)
        self.numbering = {axis: np.asarray(numbers) for axis, numbers in numbering.items()}
        #: The axes whose positions change places.
        self.shuffled = [axis for axis, numbers in self.numbering.items() if not _keeps_order(numbers)]
        self.order = None if self.shuffled else node.order
        self.nnz = node.nnz if all(numbers.min() >= 0 for numbers in self.numbering.values()) else None


def relocation(node: Node, numbering: Numbering, shape: Sequence[int]) -> Node:
    """Return a node that moves the entries of `node` to new indices, in a tensor of this `shape`.

    `numbering` maps an axis to the new index of each old one, which is negative to drop it. Any other axis keeps its
    indices, and may grow.
    """
    if not (node.max_entries and math.prod(shape)):
        return Empty(shape, node.fill)
    moving = {
        axis: numbers for axis, numbers in numbering.items() if not np.array_equal(numbers, np.arange(node.shape[axis]))
    }
    return Relocate(node, moving, tuple(shape)) if moving or tuple(shape) != node.shape else node


class GroupReduce(Unary):
    """A group-by reduction, which combines the cells that `numbering` sends to the same cell of the new `shape`.

    `make` builds the aggregator for a group of a given size. A group without entries stays unstored, and the fill value
    is the result for such a group if it has `usual` cells.
    """

    def __init__(
        self,
        node: Node,
        numbering: Numbering,
        shape: Sequence[int],
        make: MakeAggregator,
        usual: int,
        label: str,
    ) -> None:
        self.numbering, self.make, self.label = numbering, make, label
        self.aggregator = make(ReducedCells(node.fill, usual))
        fill, parameters = result_of_fill(self.aggregator, node.fill), (numbering, shape, make, usual, label)
        super().__init__([node], parameters, KeySpace(shape), fill, node.max_entries)
        self.order = self.row_major
