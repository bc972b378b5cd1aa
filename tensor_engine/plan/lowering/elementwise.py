"""Lowering elementwise nodes. An operand is held whole, read in step with the entries, or reached by two sorts."""

from collections.abc import Sequence

import numpy as np

from tensor_engine.model import Field, KeySpace, Projection, Schema, inverse, keys_only, leading, long_axes, padded
from tensor_engine.plan.actions import Align, Apply, Evaluate, Fetch, LoadSource
from tensor_engine.plan.lowering.context import Lowering, distinct_prefixes, rekeyed
from tensor_engine.plan.lowering.points import sorted_join
from tensor_engine.plan.nodes.base import Node
from tensor_engine.plan.nodes.elementwise import Elementwise, StepKind
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import TaskShare
from tensor_engine.sources import Source


def _held(context: Lowering, operand: Node | Source, entries: Operator | None, in_step: bool) -> Operator | None:
    if isinstance(operand, Source):
        nbytes = context.source_bytes(operand)
        return context.loaded_source(LoadSource(nbytes, operand)) if nbytes <= context.load_limit else None
    assert entries
    # An operand that is as small as a block is held even if it could be read in step.
    limit = min(context.load_limit, TaskShare.BLOCK.of(context.limits.memory)) if in_step else context.load_limit
    return context.loaded(entries, operand, limit)


def _by_prefix(
    context: Lowering, operand: Node | Source, entries: Operator | None, points: Operator, projection: Projection
) -> Operator:
    """Return an operator in which an operand's values can be looked up at the leading axes of the sorted `points`.

    `projection` maps a point to those axes. A dense operand is read at just those keys, and stored. For a sparse one,
    its operator `entries` is made searchable.
    """
    if isinstance(operand, Source):
        costs = context.join_costs([operand], range(operand.ndim))
        return context.spooled(sorted_join(context, distinct_prefixes(points, projection), costs))
    assert entries
    return context.searchable(entries)


def _at_points(
    context: Lowering, operand: Node | Source, entries: Operator | None, points: Operator, space: KeySpace
) -> Operator:
    """Return an operator with a broadcast operand's value at each key of `points`, for an operand too large to hold.

    The points are sorted by the operand's axes, looked up, and sorted back. `entries` is the operand's operator, or
    None if it is a dense source.
    """
    axes = long_axes(padded(operand.shape, space.ndim))
    order = leading(axes, space.ndim)
    keys = Operator(Apply(keys_only, 1, keeps_keys=True), "drop the values", [points], schema=Schema.of(space))
    turned, turned_space = rekeyed(keys, space, order)
    turned, projection = context.in_order(turned), Projection(turned_space, range(len(axes)))
    inputs = [turned, _by_prefix(context, operand, entries, turned, projection)]
    found = Operator(Fetch(projection), "look up", inputs, schema=Schema.of(space, Field(operand.dtype)))
    return context.searchable(rekeyed(found, turned_space, inverse(order))[0])


def lower_elementwise(context: Lowering, node: Elementwise, inputs: Sequence[Operator]) -> Operator:
    aligned = [inputs[step.number] for step in node.steps if step.kind is StepKind.ALIGNED]
    points = aligned[0]
    if len(aligned) > 1:
        columns = (field for each in node.aligned for field in (Field(each.dtype), Field(np.dtype(bool))))
        points = Operator(
            Align([each.fill for each in node.aligned]),
            "align",
            context.narrowed(list(map(context.in_order, aligned))),
            schema=Schema.of(node.space, *columns),
            max_entries=node.max_entries,
        )
    operands, projections = [], []
    for step in (step for step in node.steps if step.kind in (StepKind.SPARSE, StepKind.DENSE)):
        operand, entries = node.operand(step), inputs[step.number] if step.kind is StepKind.SPARSE else None
        projection = Projection(node.space, long_axes(padded(operand.shape, node.ndim)))
        in_step = projection.keeps_order and points.is_ordered and bool(entries and entries.is_searchable)
        if not (found := _held(context, operand, entries, in_step and bool(entries and entries.is_ordered))):
            points = context.in_order(points)
            if projection.keeps_order:
                found = _by_prefix(context, operand, entries, points, projection)
            else:
                found = _at_points(context, operand, entries, points, node.space)
                projection = Projection(node.space, node.row_major)
        operands.append(found)
        projections.append(projection)
    count = sum(bool(step.arguments) for step in node.steps)
    label = f"{count} elementwise step{'s' * (count != 1)}"
    return Operator(Evaluate(node.steps, projections), label, context.narrowed([points, *operands]), schema=node.schema)
