"""Push slices toward the stored blocks, so that only what is wanted is read and computed."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from tensor_engine.model import Runs, below, inverse, normalized, operand_ranges
from tensor_engine.plan.graph import walk
from tensor_engine.plan.nodes.base import Node, Read
from tensor_engine.plan.nodes.elementwise import Elementwise, Step, StepKind
from tensor_engine.plan.nodes.fibres import AlongFibres
from tensor_engine.plan.nodes.reduce import Reduce
from tensor_engine.plan.nodes.shape import (
    Broadcast,
    Concatenate,
    Flip,
    Reshape,
    Select,
    Transpose,
    concatenation,
    flip,
    reshape,
    select,
    transpose,
)
from tensor_engine.sources import Source, views

Ranges: TypeAlias = tuple[range, ...]

_MAX_BOXES = 64  # If more boxes than this are wanted of one node, the box around them all is computed once.


def _whole(node: Node) -> Ranges:
    return tuple(map(range, node.shape))


def _within_operand(ranges: Ranges, step: Step, operand: Node | Source) -> Node | Source:
    if step.kind is not StepKind.ALIGNED:
        ranges = tuple(operand_ranges(operand.shape, ranges[len(ranges) - operand.ndim :]))
    return select(operand, ranges) if isinstance(operand, Node) else views.sliced(operand, ranges)


def _push_box(node: Node, ranges: Ranges) -> Node | None:
    """Return ``node[ranges]`` rewritten as the node's operation on slices of its inputs, or None if it cannot be."""
    match node:
        case Select():
            spans = list(zip(node.spans, ranges, strict=True))
            # A step through runs would list every position that it picks, so it stays a selection of its own.
            if any(isinstance(span, Runs) and r.step > 1 for span, r in spans):
                return None
            return select(node.input, [span[r.start : r.stop : r.step] for span, r in spans])
        case Reshape() if node.renamed is not None:
            inner = [ranges[node.renamed[axis]] if axis in node.renamed else range(1) for axis in node.input.row_major]
            return reshape(select(node.input, inner), tuple(map(len, ranges)))
        case Transpose():
            return transpose(select(node.input, [ranges[axis] for axis in inverse(node.axes)]), node.axes)
        case Flip():
            inner = [
                normalized(range(size - 1, -1, -1)[r.start : r.stop : r.step][::-1]) if axis in node.axes else r
                for axis, (r, size) in enumerate(zip(ranges, node.shape, strict=True))
            ]
            return flip(select(node.input, inner), node.axes)
        case Broadcast():
            selected, shape = select(node.input, operand_ranges(node.input.shape, ranges)), tuple(map(len, ranges))
            return selected if selected.shape == shape else Broadcast(selected, shape)
        case Concatenate():
            wanted, selections = ranges[node.axis], []
            for each, span in zip(node.inputs, node.spans, strict=True):
                shifted = range(wanted.start - span.start, wanted.stop - span.start, wanted.step)
                if own := shifted[below(wanted, span.start) : below(wanted, span.stop)]:
                    selections.append(select(each, [*ranges[: node.axis], normalized(own), *ranges[node.axis + 1 :]]))
            return concatenation(selections, node.axis)
        case Elementwise():
            return node.with_operands(partial(_within_operand, ranges))
        case Reduce() if node.kept:
            kept = dict(zip(node.kept, ranges, strict=True))
            return node.over([select(node.input, [kept.get(axis, r) for axis, r in enumerate(_whole(node.input))])])
        case AlongFibres() if node.kernel.is_uniform:
            outer, within = ranges[: len(node.outer)], ranges[len(node.outer) :]
            if outer != _whole(node)[: len(outer)]:
                cells = [*outer, *map(range, node.kernel.shape)]
                fibres = node.over([select(each, operand_ranges(each.shape, cells)) for each in node.inputs])
                return select(fibres, [*(range(len(each)) for each in outer), *within])
    return None


def _request(node: Node) -> tuple[Node, Ranges]:
    """Return `node` as a pair ``(inner, ranges)`` such that it equals ``inner[ranges]``.

    Unless the node is a selection by ranges, that is the node itself and its whole shape.
    """
    if isinstance(node, Select) and all(isinstance(span, range) for span in node.spans):
        return node.input, tuple(normalized(span) for span in node.spans if isinstance(span, range))
    return node, _whole(node)


def _overlap(first: Ranges, second: Ranges) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))


def _boxes_to_compute(node: Node, boxes: Sequence[Ranges]) -> dict[Ranges, Ranges]:
    """Map each slice that is wanted of a node, given as a range for each axis, to the slice to compute for it.

    That is the slice itself, unless there are very many or they would repeat work. All then get one that encloses them.
    """
    computes = isinstance(node, Elementwise | Reduce | AlongFibres)
    # Two boxes in one fibre would each compute all of it.
    compared = [box[: len(node.outer)] for box in boxes] if isinstance(node, AlongFibres) else boxes
    if len(boxes) <= _MAX_BOXES and not (
        computes and any(itertools.starmap(_overlap, itertools.combinations(compared, 2)))
    ):
        return {box: box for box in boxes}
    around = (range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in zip(*boxes, strict=True))
    return dict.fromkeys(boxes, tuple(around))


def push_slices(roots: Sequence[Node]) -> Sequence[Node]:
    nodes = walk(roots)
    selections = [node for node in nodes if isinstance(node, Select)]
    if len(selections) < 2 and all(isinstance(node.input, Read) for node in selections):
        return roots
    wanted: dict[Node, dict[Ranges, None]] = {node: {} for node in nodes}
    made: dict[tuple[Node, Ranges], Node] = {}

    def asked(node: Node) -> tuple[Node, Ranges] | None:
        """Return a node of the plan as it was before rewriting, and the ranges of it that `node` equals.

        Return None if `node` is neither such a node nor a slice of one.
        """
        return next((box for box in (_request(node), (node, _whole(node))) if box[0] in wanted), None)

    def ask(draft: Node) -> None:
        if box := asked(draft):
            wanted[box[0]][box[1]] = None
        else:
            for each in draft.inputs:
                ask(each)

    def build(draft: Node) -> Node:
        return made[box] if (box := asked(draft)) else draft.over(list(map(build, draft.inputs)))

    # From the roots down, each box of a node is drafted from boxes of its inputs, which are then wanted too.
    drafts: dict[Node, dict[Ranges, tuple[Ranges, Node | None]]] = {}
    for root in roots:
        ask(root)
    for node in reversed(nodes):
        covers, whole = _boxes_to_compute(node, list(wanted[node])), _whole(node)
        pushed = {cover: None if cover == whole else _push_box(node, cover) for cover in set(covers.values())}
        drafts[node] = {box: (cover if pushed[cover] else whole, pushed[cover]) for box, cover in covers.items()}
        for draft in pushed.values():
            for each in [draft] if draft else node.inputs:
                ask(each)

    # From the leaves up, the drafts are built.
    for node in nodes:
        built: dict[Ranges, Node] = {}
        for box, (cover, draft) in drafts[node].items():
            if cover not in built:
                built[cover] = build(draft) if draft else node.over(list(map(build, node.inputs)))
            inside = [range(r.start - c.start, r.stop - c.start, r.step) for r, c in zip(box, cover, strict=True)]
            made[node, box] = built[cover] if box == cover else select(built[cover], inside)
    return list(map(build, roots))
