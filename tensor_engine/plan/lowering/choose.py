"""Lowering a top-k, and what it leaves out. Both read sorted entries as they come, and write none."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensor_engine.model import Block, Field, Schema, cast_values
from tensor_engine.plan.actions import Align, Apply, BestByRow, Evaluate, KeepBest, RowByRow
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.nodes.choose import TopK, Without
from tensor_engine.plan.nodes.elementwise import StepKind
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory


def _within_product(node: TopK, entries: Operator) -> Operator | None:
    """If the entries are a product's rows, with at most a conversion to the result's type after it."""
    if isinstance(action := entries.action, Evaluate) and len(action.steps) == 2:
        step = action.steps[1]
        if step.kind is StepKind.APPLY and getattr(step.function, "func", None) is cast_values:
            entries = entries.inputs[0]
    product, summed = entries.action, entries.schema.columns[0].dtype
    if type(product) is not RowByRow or product.width != node.shape[-1]:
        return None
    if summed.kind != node.dtype.kind or node.dtype.itemsize < 4:
        return None
    # Beside each total: a flag, its column, and its value in the result's type.
    need = replace(entries.need, nbytes=3 * entries.need.nbytes + 48 * node.count)
    best = BestByRow(product.rows, product.targets, product.width, node.count, node.largest, summed)
    label = f"{entries.label}, and keep the best {node.count:,} of each"
    return Operator(best, label, entries.inputs, schema=node.schema, max_entries=node.max_entries, need=need)


def lower_top_k(context: Lowering, node: TopK, entries: Operator) -> Operator:
    if fused := _within_product(node, entries):
        return fused
    # The best of a fibre so far and as many rivals: apart and joined, with the kernel's copy, heap and marks.
    nbytes = min(node.count, entries.max_entries) * (5 * node.schema.entry_bytes + 48)
    need = MinMemory(nbytes, f"the {node.count:,} best entries of a fibre", "ask for fewer")
    action = KeepBest(node.space, node.count, node.largest)
    return Operator(action, f"keep the best {node.count:,} of each fibre", [context.in_order(entries)], need=need)


def _only_first(block: Block) -> Block:
    return Block(block.keys, block.values).where(~block.columns[3])


def lower_without(context: Lowering, node: Without, inputs: Sequence[Operator]) -> Operator:
    columns = (field for each in node.inputs for field in (Field(each.dtype), Field(np.dtype(bool))))
    both = Operator(
        Align([each.fill for each in node.inputs]),
        "align",
        context.narrowed(list(map(context.in_order, inputs))),
        schema=Schema.of(node.space, *columns),
        max_entries=sum(each.max_entries for each in inputs),
    )
    action = Apply(_only_first, 2 * both.schema.entry_bytes + 16, keeps_keys=True)
    return Operator(action, "leave out the second's cells", [both], schema=node.schema)
