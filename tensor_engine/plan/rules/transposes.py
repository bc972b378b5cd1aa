"""Move transposes toward the roots, where they cancel or meet an operation that takes its axes in any order.

A transposed scan is still in order, by other axes. This lets the operations above it work in that order.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from tensor_engine.model import Projection, inverse, leading, long_axes, padded
from tensor_engine.plan.graph import walk
from tensor_engine.plan.nodes.base import Node
from tensor_engine.plan.nodes.contract import Pair, RowProduct
from tensor_engine.plan.nodes.elementwise import Elementwise, Step, StepKind
from tensor_engine.plan.nodes.reduce import Reduce
from tensor_engine.plan.nodes.shape import (
    Broadcast,
    Concatenate,
    Reshape,
    Select,
    Transpose,
    broadcast,
    concatenation,
    reshape,
    select,
    transpose,
)
from tensor_engine.sources import Source, views


def _untransposed(node: Node) -> tuple[Node, Sequence[int]]:
    """Return the input and the axes of a transpose, or any other node with its axes in their own order."""
    return (node.input, node.axes) if isinstance(node, Transpose) else (node, node.row_major)


def _transposed_operand(axes: Sequence[int], step: Step, operand: Node | Source) -> Node | Source:
    if isinstance(operand, Source):
        return views.transposed(views.reshaped(operand, padded(operand.shape, len(axes))), tuple(axes))
    if isinstance(operand, Broadcast):
        return broadcast(transpose(operand.input, axes), [operand.shape[axis] for axis in axes])
    return transpose(operand, axes)


def _is_cheap(node: Elementwise, step: Step, loadable: int) -> bool:
    """Return whether the operand that `step` looks up needs no sort of the node's entries.

    It needs none if it is in memory or fits in `loadable` bytes, or if it can be read in the same order as the entries.
    """
    operand = node.operand(step)
    if isinstance(operand, Source):
        return operand.resident or math.prod(operand.shape) * operand.dtype.itemsize <= loadable
    in_step = operand.order == operand.row_major and Projection(node.space, long_axes(operand.shape)).keeps_order
    return in_step or operand.max_entries * operand.schema.entry_bytes <= loadable


def _above_elementwise(node: Elementwise, loadable: int) -> Node:
    visited = [each for each in node.aligned if not isinstance(each, Broadcast)]
    if not (visited and isinstance(first := visited[0], Transpose) and first.order):
        return node
    if any(_untransposed(each)[1] != first.axes for each in visited):
        return node
    turned = node.with_operands(partial(_transposed_operand, inverse(first.axes)))
    lookups = [step for step in turned.steps if step.kind in (StepKind.SPARSE, StepKind.DENSE)]
    return transpose(turned, first.axes) if all(_is_cheap(turned, step, loadable) for step in lookups) else node


def _absorb_transposes(node: Node) -> Node:
    """Return an equivalent node that reads its inputs untransposed, or the node itself if that is not possible.

    A reduction or a product renumbers its own axes. For some other nodes, the result is transposed instead.
    """
    if not any(isinstance(each, Transpose) for each in node.inputs):
        return node
    inputs, names = zip(*map(_untransposed, node.inputs), strict=True)

    def renamed(axes: Sequence[int], side: int = 0) -> list[int]:
        return [names[side][axis] for axis in axes]

    match node:
        case Reduce():
            return Reduce(inputs[0], renamed(node.kept), renamed(node.reduced), *node.parameters[2:])
        case RowProduct():
            return RowProduct(inputs[0], renamed(node.own), renamed(node.kept), *node.parameters[2:])
        case Pair():
            shared = [renamed(own, side) for side, own in enumerate(node.shared)]
            pair = Pair(inputs, shared, [(side, names[side][axis]) for side, axis in node.axes], *node.parameters[2:])
            if node.masking:
                return pair.masked(inputs[2], node.masking._replace(axes=renamed(node.masking.axes, 2)))
            return pair
        case Concatenate() if len(set(names)) == 1:
            return transpose(concatenation(inputs, names[0][node.axis]), names[0])
        case Select():
            return transpose(select(inputs[0], [node.spans[axis] for axis in inverse(names[0])]), names[0])
        case Reshape() if node.renamed:
            order = leading([node.renamed[axis] for axis in inverse(names[0]) if axis in node.renamed], node.ndim)
            return transpose(reshape(inputs[0], [node.shape[axis] for axis in order]), inverse(order))
    return node


def _transpose_result(node: Node, axes: Sequence[int]) -> Node:
    """Return `node` transposed to `axes`.

    A reduction or a product gives its axes in the new order itself, which saves a sort.
    """
    match node:
        case Reduce():
            return Reduce(node.input, [node.kept[axis] for axis in axes], *node.parameters[1:])
        case Pair():
            pair = Pair(node.inputs, node.shared, [node.axes[axis] for axis in axes], *node.parameters[2:])
            if masking := node.masking:
                return pair.masked(node.inputs[2], masking._replace(axes=[masking.axes[axis] for axis in axes]))
            return pair
    return transpose(node, axes)


def lift_transposes(roots: Sequence[Node], loadable: int) -> Sequence[Node]:
    """Move a plan's transposes toward its roots, where they may cancel or be absorbed, and return the new roots.

    An operand of up to `loadable` bytes can be held whole.
    """
    nodes = walk(roots)
    if not any(isinstance(node, Transpose) for node in nodes):
        return roots
    uses = Counter([*roots, *(each for node in nodes for each in node.inputs)])
    made: dict[Node, Node] = {}
    for old in nodes:
        node = old.over([made[each] for each in old.inputs])
        if isinstance(node, Transpose):
            is_only_use = uses[old.inputs[0]] == 1 and isinstance(old.inputs[0], Reduce | Pair)
            made[old] = (_transpose_result if is_only_use else transpose)(node.input, node.axes)
        else:
            made[old] = (
                _above_elementwise(node, loadable) if isinstance(node, Elementwise) else _absorb_transposes(node)
            )
    return [made[root] for root in roots]
