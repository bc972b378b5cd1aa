"""The node of elementwise operations: a list of steps, each of which gives a value for every cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from tensor_engine.plan.fingerprint import Immutable
from tensor_engine.plan.nodes.base import Node
from tensor_engine.plan.nodes.shape import Broadcast
from tensor_engine.sources import Source

#: The most inputs that a task reads side by side.
MAX_INPUTS = 8


class StepKind(Enum):
    ALIGNED = auto()  # The step reads an input of the node's own shape, whose entries are visited.
    SPARSE = auto()  # The step looks up an input at those entries. That input may be broadcast.
    DENSE = auto()  # The step looks up a source.
    APPLY = auto()  # The step applies a function to all cells.
    STORED = auto()  # The step applies a function to the cells that its first argument stores.
    PRUNE = auto()


@dataclass(frozen=True)
class Step(Immutable):
    kind: StepKind
    fill: Any
    #: The positions of the earlier steps whose results this one takes.
    arguments: tuple[int, ...] = ()
    function: Callable[..., Any] | None = None
    #: For a step without arguments, this is the number of the node's input or source that it reads.
    number: int = 0
    #: Whether the function is the caller's own, which must see each entry only once.
    is_foreign: bool = False


class Elementwise(Node):
    """An elementwise computation, given as a list of steps. The last step gives the result."""

    def __init__(self, nodes: Sequence[Node], steps: Sequence[Step], sources: Sequence[Source]) -> None:
        self.steps, self.sources = steps, sources
        self.aligned = [nodes[step.number] for step in steps if step.kind is StepKind.ALIGNED]
        # These are the nodes that the entries come from, however many steps lie between. Each counts once.
        origins = {
            each for node in self.aligned for each in (node.origins if isinstance(node, Elementwise) else [node])
        }
        bound = sum(node.max_entries for node in origins)
        super().__init__(nodes, (steps, sources), self.aligned[0].space, steps[-1].fill, bound)
        self.origins: set[Node] = origins if len(origins) <= MAX_INPUTS else set(self.aligned)
        orders = {node.order for node in self.aligned if not isinstance(node, Broadcast)}
        self.order = orders.pop() if len(orders) == 1 else self.row_major
        may_drop = any(step.kind in (StepKind.PRUNE, StepKind.SPARSE) for step in steps)
        if len(origins) == 1 and not may_drop and all(node.nnz is not None for node in self.aligned):
            self.nnz = self.aligned[0].nnz

    def operand(self, step: Step) -> Node | Source:
        """Return the input or source that a step without arguments reads."""
        return self.sources[step.number] if step.kind is StepKind.DENSE else self.inputs[step.number]

    def with_operands(self, change: Callable[[Step, Any], Node | Source]) -> "Elementwise":
        """Return a node with the same steps, in which each operand is replaced by ``change(step, operand)``."""
        builder = StepList()
        builder.extend(self, lambda step, operand: builder.read(step.kind, change(step, operand)))
        return builder.node()


class StepList:
    """Builds an `Elementwise` node step by step. A method that adds or finds a step returns its position."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._sources: list[Source] = []
        self._steps: list[Step] = []
        self._reads: dict[tuple[StepKind, Node | Source], int] = {}

    def add(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    def read(self, kind: StepKind, operand: Node | Source) -> int:
        if (kind, operand) not in self._reads:
            kept: list[Any] = self._sources if kind is StepKind.DENSE else self._nodes
            fill = operand.fill if isinstance(operand, Node) else operand.dtype.type(0)
            self._reads[kind, operand] = self.add(Step(kind, fill, number=len(kept)))
            kept.append(operand)
        return self._reads[kind, operand]

    def extend(self, node: Elementwise, read: Callable[[Step, Any], int]) -> int:
        """Append the steps of `node`, and return the position of the one that gives its result.

        A step that reads an operand is not copied. ``read(step, operand)`` returns the position of the step to use
        instead.
        """
        places: list[int] = []
        for step in node.steps:
            arguments = tuple(places[earlier] for earlier in step.arguments)
            moved = step if arguments == step.arguments else replace(step, arguments=arguments)
            places.append(self.add(moved) if arguments else read(step, node.operand(step)))
        return places[-1]

    def node(self) -> Elementwise:
        return Elementwise(self._nodes, self._steps, self._sources)
