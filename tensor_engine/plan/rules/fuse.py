"""Fuse elementwise nodes, so that a chain of steps reads each of its inputs once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tensor_engine.plan.graph import walk
from tensor_engine.plan.nodes.base import Node
from tensor_engine.plan.nodes.elementwise import MAX_INPUTS, Elementwise, Step, StepKind, StepList
from tensor_engine.sources import Source


def _operands(node: Elementwise) -> set[tuple[StepKind, Node | Source]]:
    return {(step.kind, node.operand(step)) for step in node.steps if not step.arguments}


def fuse_elementwise(roots: Sequence[Node]) -> Sequence[Node]:
    """Return the roots with chains of elementwise nodes fused.

    A node is fused into its users only if they all end up in one node, as it would otherwise be computed twice.
    """
    nodes = walk(roots)
    #: For each node, the last nodes of the groups that visit its entries. None stands for any other use.
    users: dict[Node, set[Node | None]] = defaultdict(set, {root: {None} for root in roots})
    groups: dict[Node, list[Elementwise]] = {}
    operands: dict[Node, set[tuple[StepKind, Node | Source]]] = {}
    for node in reversed(nodes):
        if not isinstance(node, Elementwise):
            for each in node.inputs:
                users[each].add(None)
            continue
        own, last = _operands(node), next(iter(users[node])) if len(users[node]) == 1 else None
        joint = operands[last] - {(StepKind.ALIGNED, node)} | own if last else own
        if last is None or len(joint) > max(MAX_INPUTS, len(operands[last])):
            last, joint = node, own
        operands[last] = joint
        groups.setdefault(last, []).append(node)
        for kind, operand in own:
            if isinstance(operand, Node):
                users[operand].add(last if kind is StepKind.ALIGNED else None)

    made: dict[Node, Node] = {}
    for node in nodes:
        if len(groups.get(node, ())) > 1:
            made[node] = _fused(groups[node][::-1], made)
        elif node in groups or not isinstance(node, Elementwise):
            made[node] = node.over([made[each] for each in node.inputs])
    return [made[root] for root in roots]


def _fused(group: Sequence[Elementwise], made: Mapping[Any, Node]) -> Node:
    steps = StepList()
    results: dict[Node, int] = {}

    def read(step: Step, operand: Any) -> int:
        return results[operand] if operand in results else steps.read(step.kind, made.get(operand, operand))

    for node in group:
        results[node] = steps.extend(node, read)
    return steps.node()
