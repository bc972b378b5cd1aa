"""Lowering the nodes that renumber positions. Groups are reduced in an accumulator if one fits, or else by a sort."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import (
    Aggregator,
    Block,
    Box,
    Numbering,
    Schema,
    Span,
    Sum,
    finish_groups,
    group_sizes,
    renumbered,
)
from tensor_engine.plan.actions import Apply, MoveBox, MoveWithin
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.lowering.reduce import finished
from tensor_engine.plan.nodes.regroup import GroupReduce, Relocate
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory, TaskShare


def _need(context: Lowering, numbering: Numbering) -> MinMemory:
    nbytes = sum(np.asarray(numbers).nbytes for numbers in numbering.values())
    advice = "work on a part of the axis at a time"
    is_large = nbytes > TaskShare.BATCH.of(context.limits.memory)
    return MinMemory(nbytes * is_large, "the new place of each position", advice)


def lower_relocate(context: Lowering, node: Relocate, entries: Operator) -> Operator:
    source, label, need = (
        node.input.space,
        f"move labels to their places in {node.shape}",
        _need(context, node.numbering),
    )
    if entries.is_ordered and not node.shuffled:
        old: list[Span] = [range(size) for size in source.shape]
        new = list(old)
        for axis, numbers in node.numbering.items():
            old[axis], new[axis] = np.flatnonzero(numbers >= 0), numbers[numbers >= 0].astype(np.int64)
        return Operator(
            MoveBox(Box(source, old), Box(node.space, new)), label, [entries], schema=node.schema, need=need
        )
    move, entry_bytes = partial(renumbered, source, node.space, node.numbering), 16 * node.ndim + 48
    first = min(axis for axis in range(node.ndim) if axis in node.numbering or source.shape[axis] != node.shape[axis])
    widths = math.prod(source.shape[first:]), math.prod(node.shape[first:])
    # A row is held as it was read, joined, moved and sorted, and its order takes two bits for each new cell.
    row_bytes = min(widths[0], entries.max_entries) * (4 * node.schema.entry_bytes + entry_bytes) + widths[1] // 4
    if (
        first
        and entries.is_ordered
        and source.words == node.space.words == 1
        and row_bytes <= TaskShare.LARGE_BATCH.of(context.limits.memory)
    ):
        return Operator(MoveWithin(move, widths), f"{label}, row by row", [entries], schema=node.schema, need=need)
    action = Apply(move, entry_bytes)
    return Operator(action, label, [entries], schema=node.schema, is_ordered=False, need=need)


def _lift(renumber: Callable[[Block], Block], aggregator: Aggregator, block: Block) -> Block:
    return aggregator.lift(renumber(block))


def lower_group_reduce(context: Lowering, node: GroupReduce, entries: Operator) -> Operator:
    source, aggregator = node.input.space, node.aggregator
    schema, label = Schema.of(node.space, *aggregator.fields), f"{node.label} by group"
    renumber, entry_bytes = (
        partial(renumbered, source, node.space, node.numbering),
        8 * node.ndim + 3 * schema.entry_bytes,
    )
    facts: Any = {"is_ordered": False, "need": _need(context, node.numbering)}
    if context.accumulator_bytes(node.space.cells, aggregator) is None:
        lifted = Operator(
            Apply(partial(_lift, renumber, aggregator), entry_bytes), label, [entries], schema=schema, **facts
        )
        totals = context.combined(lifted, node.space.cells, aggregator)
    else:
        facts["schema"] = Schema.of(node.space, *entries.schema.columns)
        values = Operator(Apply(renumber, entry_bytes, takes_tiles=True), "key by group", [entries], **facts)
        totals = context.accumulated(values, node.space, aggregator, label)
    if type(aggregator) is Sum and node.input.fill == 0:  # The size of a group makes no difference.
        return finished(totals, aggregator, node.schema)
    sizes = [(axis, group_sizes(each, source.shape[axis], node.shape[axis])) for axis, each in node.numbering.items()]
    finish = partial(finish_groups, node.make, node.input.fill, node.space, sizes)
    action = Apply(finish, 8 * node.ndim + 5 * schema.entry_bytes + 32, keeps_keys=True)
    return Operator(action, "finish", [totals], schema=node.schema)
