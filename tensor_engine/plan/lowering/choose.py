"""Lowering top-k and the selection of cells by another tensor. Both stream sorted entries, and write none."""

from dataclasses import replace
from functools import partial

import numpy as np

from tensor_engine.model import PLUS_TIMES, Block, Field, Schema, cast_values
from tensor_engine.plan.actions import Align, Apply, BestByRow, Evaluate, KeepBest, RowByRow
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.nodes.choose import TopK
from tensor_engine.plan.nodes.elementwise import StepKind
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory


def _within_product(node: TopK, entries: Operator) -> Operator | None:
    """Return one operator for both a top-k and the sparse product that feeds it, or None if they cannot be fused.

    `entries` must be a row-by-row product, followed at most by a conversion to the result's type.
    """
    if isinstance(action := entries.action, Evaluate) and len(action.steps) == 2:
        step = action.steps[1]
        if step.kind is StepKind.APPLY and getattr(step.function, "func", None) is cast_values:
            entries = entries.inputs[0]
    product, summed = entries.action, entries.schema.columns[0].dtype
    if type(product) is not RowByRow or product.width != node.shape[-1]:
        return None
    if product.semiring != PLUS_TIMES or len(entries.inputs) > 2:  # Its kernel knows no semirings and no masks.
        return None
    if summed.kind != node.dtype.kind or node.dtype.itemsize < 4:
        return None
    # Each total comes with a flag, its column, and its value in the result's type.
    need = replace(entries.need, nbytes=3 * entries.need.nbytes + 48 * node.count)
    best = BestByRow(product.rows, product.targets, product.width, node.count, node.largest, summed)
    label = f"{entries.label}, and keep the best {node.count:,} of each"
    return Operator(best, label, entries.inputs, schema=node.schema, max_entries=node.max_entries, need=need)


def lower_top_k(context: Lowering, node: TopK, entries: Operator) -> Operator:
    if fused := _within_product(node, entries):
        return fused
    # A task holds a fibre's best entries so far and as many candidates, both apart and joined, and the kernel's copy,
    # heap and marks.
    nbytes = min(node.count, entries.max_entries) * (5 * node.schema.entry_bytes + 48)
    need = MinMemory(nbytes, f"the {node.count:,} best entries of a fibre", "ask for fewer")
    action = KeepBest(node.space, node.count, node.largest)
    return Operator(action, f"keep the best {node.count:,} of each fibre", [context.in_order(entries)], need=need)


def _first_where(is_stored: bool, block: Block) -> Block:
    _, in_first, _, in_second = block.columns
    return Block(block.keys, block.values).where(in_first & in_second if is_stored else ~in_second)


def restricted(context: Lowering, entries: Operator, cells: Operator, *, is_stored: bool) -> Operator:
    """Return the entries whose keys are in `cells` if `is_stored`, and otherwise those whose keys are not."""
    inputs = [entries, cells]
    values = [each.schema.columns[0] for each in inputs]
    both = Operator(
        Align([field.dtype.type(0) for field in values]),
        "align",
        context.narrowed(list(map(context.in_order, inputs))),
        schema=Schema((entries.schema.fields[0], *(each for own in values for each in (own, Field(np.dtype(bool)))))),
        max_entries=sum(each.max_entries for each in inputs),
    )
    action = Apply(partial(_first_where, is_stored), 2 * both.schema.entry_bytes + 16, keeps_keys=True)
    label = f"{'keep' if is_stored else 'leave out'} the second's cells"
    return Operator(action, label, [both], schema=entries.schema)
