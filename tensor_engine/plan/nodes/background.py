"""The nodes of tensors whose unstored cells follow broadcast operands."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensor_engine.model import Array, KeySpace
from tensor_engine.plan.nodes.base import Node


class Deferred(Node):
    """An operation whose best plan depends on the values of broadcast operands, as in ``t - t.mean(axis=0)``.

    It never runs as it is. `tensor/backgrounds/settling.py` calls `operation` and puts other nodes in its place. Until
    then its `fill` means nothing, and neither does that of any node above it.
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
        """Return the state without `known`, which may lie in this process's scratch space."""
        return {**self.__dict__, "known": None}


class Tiled(Node):
    """The entries of the first input, and in each other cell ``evaluate(*values of the other inputs)``.

    The other inputs broadcast to the first, and are small enough to be held whole. A cell that comes out as `fill`
    stays unstored if the node `prunes`. The keys have one word.
    """

    def __init__(
        self, nodes: Sequence[Node], evaluate: Callable[..., Array], fill: np.generic, prunes: bool, max_entries: int
    ) -> None:
        super().__init__(nodes, (evaluate, fill, prunes, max_entries), nodes[0].space, fill, max_entries)
        self.evaluate, self.prunes, self.order = evaluate, prunes, self.row_major
        self.nnz = None if prunes else self.space.cells
