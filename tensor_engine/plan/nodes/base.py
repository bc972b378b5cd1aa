"""What every node has: inputs, parameters, and the properties that follow from them."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.model import Field, KeySpace, Schema
from tensor_engine.plan.fingerprint import node_fingerprint
from tensor_engine.runtime import Watch
from tensor_engine.store import History, TensorData

#: This bound on a number of entries means that nothing is known about it.
UNBOUNDED = 2**63

#: The axes by which entries come without a sort, from the one that changes slowest, or None if they have no order.
Order: TypeAlias = tuple[int, ...] | None


class Node:
    """One operation of a logical plan, which describes a result without computing it.

    The result is entries with the keys of `space`. A tensor's entries have one value, and its other cells are `fill`. A
    subclass is made from its inputs and then its `parameters`, which are all else that decides its entries. Nodes with
    one fingerprint are equal, so a plan holds each piece of work once.
    """

    #: The number of entries, if it is known without work.
    nnz: int | None = None
    order: Order = None
    #: Whether the node only selects or moves entries, so that their values still mean what they did when they were
    #: built.
    keeps_values = False
    #: These tell whether the caller has changed what the node reads. The planner collects them before any rule runs.
    watches: Sequence[Watch] = ()
    #: Whether this is a `Deferred` node or lies above one. It must then be settled before it is planned.
    is_deferred = False
    #: Whether this node stands for a deferred one, whose operands were computed to make it. `explain` says so.
    is_settled = False

    def __init__(
        self,
        inputs: Sequence["Node"],
        parameters: tuple[Any, ...],
        space: KeySpace,
        fill: Any,
        max_entries: int,
        columns: Sequence[Field] | None = None,
    ) -> None:
        self.inputs, self.parameters, self.space, self.fill = tuple(inputs), parameters, space, fill
        self.shape, self.ndim = space.shape, space.ndim
        self.is_deferred |= any(node.is_deferred for node in inputs)
        self.schema = Schema.of(space, *([Field(fill.dtype)] if columns is None else columns))
        #: A bound on the number of entries.
        self.max_entries = min(max_entries, space.cells)
        self.fingerprint: str = node_fingerprint(type(self), parameters, [node.fingerprint for node in inputs])
        #: Plans do not use the history, so it is no part of the fingerprint.
        self.history: History = History.of_result([node.history for node in inputs], self.keeps_values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def identity(self) -> tuple[Any, ...]:
        return self.parameters, self.inputs

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.schema.columns[0].dtype

    @property
    def row_major(self) -> tuple[int, ...]:
        return tuple(range(self.ndim))

    def over(self, inputs: Sequence["Node"]) -> "Node":
        """Return a node for the same operation on other inputs."""
        if all(map(operator.is_, inputs, self.inputs)):
            return self
        remake: Any = type(self)
        return remake(inputs[0] if isinstance(self, Unary) else inputs, *self.parameters)


class Unary(Node):
    """A node with one input, which its constructor takes directly and not in a sequence."""

    @property
    def input(self) -> Node:
        return self.inputs[0]


class Read(Node):
    def __init__(self, data: TensorData) -> None:
        super().__init__((), (data,), data.space, data.fill, data.max_entries)
        self.data, self.nnz, self.order = data, data.nnz, self.row_major
        self.history = data.history


class Empty(Node):
    """A tensor with no entries. If a `source` node is given, it takes over that node's record of how it was made."""

    def __init__(self, shape: Sequence[int], fill: np.generic, source: Node | None = None) -> None:
        super().__init__((), (shape, fill), KeySpace(shape), fill, 0)
        self.nnz, self.order = 0, self.row_major
        self.history = source.history if source else self.history
