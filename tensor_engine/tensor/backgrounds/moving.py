"""Selects and moves cells that have a background, by doing the same to the entries and to each leaf of the formula."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensor_engine.plan import Empty, Node, Pair, broadcast, concatenation, diagonal, flip, reshape, select, transpose
from tensor_engine.plan.nodes.regroup import Relocate
from tensor_engine.plan.nodes.shape import Broadcast, Concatenate, Diagonal, Flip, Reshape, Select, Transpose
from tensor_engine.sources import Source, views
from tensor_engine.tensor.backgrounds.cells import Cells, all_true, with_fill
from tensor_engine.tensor.backgrounds.filling import plain, simplified
from tensor_engine.tensor.backgrounds.formulas import Formula, call, leaves, with_leaves
from tensor_engine.tensor.backgrounds.operands import Operands, spans_within


def _spread(leaf: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    """Broadcast a node to the lengths that `shape` has on the given `axes`, and leave its other axes as they are."""
    return broadcast(leaf, [shape[axis] if axis in axes else size for axis, size in enumerate(leaf.shape)])


def _reshaped_operand(operand: Sequence[int], old: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """Return the new shape of a broadcast operand of shape `operand` when its tensor is reshaped from `old` to `new`.

    Return None if the reshape mixes axes that the operand varies along with axes that it is broadcast along.
    """
    shape, axis, cells_left, varies = [], 0, 1, False
    for size in new:
        while cells_left % size:
            if old[axis] > 1 and cells_left > 1 and varies != (operand[axis] > 1):
                return None
            varies = operand[axis] > 1 if old[axis] > 1 else varies
            cells_left, axis = cells_left * old[axis], axis + 1
        cells_left //= size
        shape.append(size if varies else 1)
    return shape


def _picked(node: Pair, leaf: Node) -> Node:
    """Index `leaf`, an operand that is broadcast to a tensor, as `node` indexes that tensor with arrays.

    Return a node that broadcasts to the result of `node`.
    """
    axes = node.shared[0]
    if all(leaf.shape[axis] == 1 for axis in axes):
        return reshape(leaf, [1 if side else leaf.shape[axis] for side, axis in node.axes])
    return _pair(node, _spread(leaf, node.inputs[0].shape, axes))


def _pair(node: Pair, picked_from: Node) -> Node:
    shared, axes, function, _, *rest = node.parameters
    return Pair((picked_from, node.inputs[1]), shared, axes, function, picked_from.fill, *rest)


def _moved_leaf(node: Node, leaf: Node) -> Node:
    old = node.inputs[0].shape
    match node:
        case Select():
            return select(leaf, spans_within(leaf.shape, node.spans))
        case Transpose():
            return transpose(leaf, node.axes)
        case Flip():
            return flip(leaf, node.axes)
        case Reshape():
            return reshape(leaf, _reshaped_operand(leaf.shape, old, node.shape) or ())
        case Diagonal():
            varies = leaf.shape[node.first] > 1 or leaf.shape[node.second] > 1
            axes = node.first, node.second
            if leaf.shape[node.first] == leaf.shape[node.second] or not varies:
                return diagonal(leaf, 0, *axes)
            turned = transpose(leaf, [*(axis for axis in leaf.row_major if axis not in axes), *axes])
            return reshape(turned, [*turned.shape[:-2], node.shape[-1]])
        case Relocate():
            numbering = {axis: numbers for axis, numbers in node.numbering.items() if leaf.shape[axis] > 1}
            shape = [node.shape[axis] if axis in numbering else size for axis, size in enumerate(leaf.shape)]
            return Relocate(leaf, numbering, shape) if numbering else leaf
        case Pair():
            return _picked(node, leaf)
    return leaf


def _can_move(node: Node, background: Formula) -> bool:
    if isinstance(node, Reshape):
        return all(_reshaped_operand(leaf.shape, node.input.shape, node.shape) for leaf in leaves(background))
    return isinstance(node, Select | Transpose | Flip | Diagonal | Broadcast | Relocate | Pair)


def _remade(node: Node, entries: Node) -> Node:
    if not entries.max_entries:
        return Empty(node.shape, entries.fill, entries)
    new = _pair(node, entries) if isinstance(node, Pair) else node.over([entries])
    new.history = node.history
    return new


def moved(node: Node, cells: Cells, operands: Operands) -> Cells:
    """Index, transpose, reshape or otherwise rearrange the tensor `cells` as `node` does its first input.

    The result has both its entries and the formula for its unstored cells rearranged. Where that formula cannot follow,
    as in some reshapes, the cells that differ from the commonest value become entries first. A `Pair` node must pick by
    index arrays, and a `Relocate` node must add no cells.
    """
    if cells.background is None or not _can_move(node, cells.background):
        return Cells(_remade(node, plain(cells, operands)))

    def move(leaf: Node | Source) -> Formula:
        if isinstance(leaf, Source) and isinstance(node, Transpose):
            return views.transposed(leaf, node.axes)
        if isinstance(leaf, Source) and isinstance(node, Select):
            spans = spans_within(leaf.shape, node.spans)
            if len(ranges := [span for span in spans if isinstance(span, range)]) == len(spans):
                return views.sliced(leaf, ranges)
        return _moved_leaf(node, operands.node_of(leaf))

    return Cells(_remade(node, cells.entries), with_leaves(cells.background, move))


def _placed(axis: int, span: range, size: int, leaf: Node) -> Node:
    """Pad the node `leaf` along `axis` to the length `size`, so that its cells lie at the positions `span`.

    A node that is only broadcast along that axis is returned unchanged.
    """
    if leaf.shape[axis] != len(span):
        return leaf
    shapes = ([*leaf.shape[:axis], length, *leaf.shape[axis + 1 :]] for length in (span.start, size - span.stop))
    before, after = ([Empty(shape, leaf.fill)] if math.prod(shape) else [] for shape in shapes)
    return concatenation([*before, leaf, *after], axis)


def concatenated(node: Concatenate, inputs: Sequence[Cells], operands: Operands) -> Cells:
    """Concatenate the tensors `inputs` along the axis of `node`, and return the result's entries and unstored values.

    Each part keeps the values of its own unstored cells. If those differ, the result has a formula for them.
    """
    axis, size, engine = node.axis, node.shape[node.axis], operands.engine
    parts = [(cells, span) for cells, span in zip(inputs, node.spans, strict=True) if span]
    operands.prepare(cells.background for cells, _ in parts if cells.background is not None)
    parts = [(simplified(cells, operands), span) for cells, span in parts]
    first = parts[0][0]
    if all(
        cells.background is None and cells.entries.fill.tobytes() == first.entries.fill.tobytes() for cells, _ in parts
    ):
        return Cells(concatenation([cells.entries for cells, _ in parts], axis))
    background: Formula | None = None
    for cells, span in parts:
        place = partial(_placed, axis, span, size)
        own = with_leaves(cells.unstored, place)
        is_inside = place(all_true([len(span) if each == axis else 1 for each in node.row_major], engine))
        background = own if background is None else call(np.where, is_inside, own, background)
    zero = node.dtype.type(0)
    return Cells(concatenation([with_fill(cells.entries, zero) for cells, _ in parts], axis), background)
