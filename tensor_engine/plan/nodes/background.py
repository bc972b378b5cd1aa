"""The nodes of tensors whose unstored cells follow broadcast operands."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensor_engine.model import Array, KeySpace
from tensor_engine.plan.nodes.base import Node


class Deferred(Node):
    """A placeholder for an operation that can be planned only once its broadcast operands have been computed.

    An example is ``t - t.mean(axis=0)``. Before a plan is made, `tensor/backgrounds/settling.py` calls `operation` and
    puts other nodes in this one's place. Until then its `fill` means nothing, and neither does that of any node that
    depends on it.
    """

    is_deferred = True
    #: An engine, and the cells that settling has worked out under it. They are kept for later slices of this node.
    known: tuple[Any, Any] | None = None

    def __init__(
        self, nodes: Sequence[Node], operation: Callable[..., Any], shape: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        space, self.operation = KeySpace(shape), operation
        super().__init__(nodes, (operation, tuple(shape), dtype), space, dtype.type(0), space.cells)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the cached cells in `known`, which may lie in this process's scratch
        space.
        """
        return {**self.__dict__, "known": None}


class Tiled(Node):
    """A tensor with the entries of the first input, and a value computed from the other inputs in each other cell.

    That value is `evaluate` of the other inputs' values at the cell. They broadcast to the first input, and are small
    enough to be held in memory. With `prunes`, a cell whose value comes out as `fill` stays unstored. The shape must
    have at most 2**64 cells.
    """

    def __init__(
        self, nodes: Sequence[Node], evaluate: Callable[..., Array], fill: np.generic, prunes: bool, max_entries: int
    ) -> None:
        super().__init__(nodes, (evaluate, fill, prunes, max_entries), nodes[0].space, fill, max_entries)
        self.evaluate, self.prunes, self.order = evaluate, prunes, self.row_major
        self.nnz = None if prunes else self.space.cells
