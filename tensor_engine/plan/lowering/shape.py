"""Lowering the nodes that select or move entries."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensor_engine.model import Box, Schema, filtered, flip_keys, move, moving_bytes, on_diagonal
from tensor_engine.plan.actions import AppendInputs, Apply, Interleave, MoveBox, Repeat, Spread
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.nodes.base import UNBOUNDED
from tensor_engine.plan.nodes.elementwise import MAX_INPUTS
from tensor_engine.plan.nodes.shape import Broadcast, Concatenate, Diagonal, Filter, Flip, Select
from tensor_engine.plan.operator import Operator

_FEW_COPIES = 4


def _moved(entries: Operator, source: Box, target: Box, label: str, in_order: bool) -> Operator:
    action = (
        MoveBox(source, target)
        if in_order
        else Apply(partial(move, source=source, target=target), moving_bytes(source))
    )
    return Operator(
        action, label, [entries], schema=Schema.of(target.space, *entries.schema.columns), is_ordered=in_order
    )


def lower_select(node: Select, entries: Operator) -> Operator:
    box, label = Box(node.input.space, node.spans), f"select {node.shape} of {node.input.shape}"
    return _moved(entries, box, Box.whole(node.space), label, entries.is_ordered)


def lower_flip(node: Flip, entries: Operator) -> Operator:
    action = Apply(partial(flip_keys, node.space, node.axes), 8 * node.ndim + 32)
    return Operator(action, f"flip axes {node.axes}", [entries], is_ordered=False)


def lower_filter(node: Filter, entries: Operator) -> Operator:
    # An entry takes its coordinates, the test's temporaries, and the result.
    nbytes = 8 * node.ndim + 32 + node.schema.entry_bytes
    return Operator(Apply(partial(filtered, node.space, node.test), nbytes, keeps_keys=True), node.label, [entries])


def lower_diagonal(node: Diagonal, entries: Operator) -> Operator:
    action = Apply(partial(on_diagonal, node.input.space, node.first, node.second, node.space), 16 * node.ndim + 48)
    return Operator(action, "take a diagonal", [entries], schema=node.schema, is_ordered=False)


def lower_broadcast(context: Lowering, node: Broadcast, entries: Operator) -> Operator:
    """Return an operator that broadcasts `entries` to the node's shape.

    The result comes sorted if the input can be held in memory and the result is known to have fewer than 2**63 entries.
    Otherwise each entry is repeated as it comes.
    """
    label, spaces = f"broadcast to {node.shape}", (node.input.space, node.space)
    facts: Any = {"schema": node.schema, "max_entries": node.max_entries}
    loaded = context.loaded(entries, node.input, context.load_limit, as_entries=True)
    if loaded and node.max_entries < UNBOUNDED:
        return Operator(Spread(*spaces), label, [loaded], is_ordered=True, **facts)
    # Work is cut up by counts, and a bound that is far too high would be multiplied here.
    counted = context.spooled(entries) if node.nnz is None and node.copies > _FEW_COPIES else entries
    return Operator(Repeat(*spaces, node.copies), label, [counted], is_ordered=False, **facts)


def lower_concatenate(context: Lowering, node: Concatenate, inputs: Sequence[Operator]) -> Operator:
    """Return an operator that joins the entries of `inputs` along the node's axis.

    The result is sorted if all inputs are, and either they are few or all earlier axes have size 1.
    """
    overlap = len(inputs) if math.prod(node.shape[: node.axis]) > 1 else 1
    in_order = overlap <= MAX_INPUTS and all(each.is_ordered for each in inputs)
    inputs = context.narrowed(inputs) if in_order and overlap > 1 else inputs
    placed, starts = [], []
    for operand, entries, span in zip(node.inputs, inputs, node.spans, strict=True):
        if operand.max_entries:
            whole = Box.whole(operand.space)
            place = Box(node.space, [*whole.spans[: node.axis], span, *whole.spans[node.axis + 1 :]])
            placed.append(_moved(entries, whole, place, f"place at {span.start:,} on axis {node.axis}", in_order))
            starts.append(span.start * math.prod(node.shape[node.axis + 1 :]))
    action = Interleave(overlap, tuple(starts)) if in_order else AppendInputs()
    return Operator(action, "concatenate", placed, max_entries=node.max_entries)
