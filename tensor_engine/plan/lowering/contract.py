"""Lowering contractions and index arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import Block, Projection, RowSum, Schema, Sum, leading, unfold_rows
from tensor_engine.plan.actions import Accumulate, Apply, Fetch, LoadSource, MatchPairs, Multiply, Segments
from tensor_engine.plan.lowering.context import Lowering, distinct_prefixes, rekeyed
from tensor_engine.plan.lowering.points import sorted_join
from tensor_engine.plan.nodes.contract import Pair, RowProduct, Unfold
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory
from tensor_engine.sources import ArraySource

_FEW = 2**17  # entries that may be read again for each batch of the other side


def lower_pair(context: Lowering, node: Pair, inputs: Sequence[Operator]) -> Operator:
    """The inner side must be sorted by the shared axes. So must the outer, unless the inner is short."""
    orders = [leading(own, each.ndim) for each, own in zip(node.inputs, node.shared, strict=True)]
    sides = [rekeyed(inputs[side], node.inputs[side].space, orders[side]) for side in (0, 1)]
    small = int(inputs[1].max_entries < inputs[0].max_entries)
    inner = 1 - small if sides[1 - small][0].is_ordered else small
    (outer_entries, outer_space), (inner_entries, inner_space) = sides[1 - inner], sides[inner]
    if inner_entries.max_entries > _FEW:
        outer_entries = context.in_order(outer_entries)
    axes = [(int(side == inner), orders[side].index(axis)) for side, axis in node.axes]
    pairs = Operator(
        MatchPairs((outer_space, inner_space), len(node.shared[0]), axes, node.space, node.function, inner == 0),
        node.label,
        context.narrowed([outer_entries, context.searchable(inner_entries)]),
        schema=node.schema,
        max_entries=node.max_pairs,
        is_ordered=False,
    )
    return context.combined(pairs, node.space.cells, Sum(node.dtype)) if node.is_summed else pairs


def _matrix(context: Lowering, node: RowProduct) -> Operator | None:
    """The dense operand with a row for each cell of its shared axes, if that can be held."""
    source = node.source
    dtype = node.dtype if source.dtype in (np.float16, np.uint64) else source.dtype  # The kernels take neither.
    array = source.array.transpose(leading(node.theirs, source.ndim)) if isinstance(source, ArraySource) else None
    is_usable = array is not None and dtype == source.dtype and array.flags.c_contiguous and array.flags.aligned
    nbytes = context.source_bytes(source, is_usable) // source.dtype.itemsize * dtype.itemsize
    if nbytes > context.load_limit and node.own:
        return None
    return context.loaded_source(LoadSource(nbytes, source, node.theirs, dtype))


def _scale_rows(targets: Projection, dtype: np.dtype[Any], block: Block) -> Block:
    values, rows = block.columns
    return Block(targets.keys(block.keys), rows.reshape(len(block), -1).astype(dtype) * values.astype(dtype)[:, None])


def lower_row_product(context: Lowering, node: RowProduct, entries: Operator) -> Operator:
    """Row by row if the kept axes lead, into an accumulator if the result fits, and else after or by a sort."""
    space, own, kept, label = node.input.space, node.own, node.kept, "multiply by a dense operand"
    aggregator, matrix = RowSum(node.dtype, node.width), _matrix(context, node)
    # A task has a row in each of a few blocks at once: as it is made, combined, encoded and decoded.
    facts: Any = {
        "schema": node.schema,
        "need": MinMemory(8 * node.schema.entry_bytes, f"a row of {node.source.label}"),
    }
    order = leading(kept if matrix else own, space.ndim)
    turned, turned_space = rekeyed(entries, space, order)
    nbytes = context.accumulator_bytes(node.space.cells, aggregator)
    if matrix and nbytes is not None and not (turned.is_ordered and node.space.cells > 1):
        action = Accumulate(aggregator, node.space.cells, nbytes, Projection(space, own), Projection(space, kept))
        return Operator(action, f"{label}, and accumulate", [entries, matrix], is_ordered=True, **facts)
    turned = context.in_order(turned)
    rows, targets = (Projection(turned_space, [order.index(axis) for axis in axes]) for axes in (own, kept))
    if matrix:
        products = Operator(Multiply(rows, targets), label, [turned, matrix], **facts)
        return Operator(Segments(targets.group, aggregator.combine), "combine neighbours", [products])
    costs = context.join_costs([node.source], node.theirs)
    looked_up = context.spooled(sorted_join(context, distinct_prefixes(turned, rows), costs))
    schema = Schema((*turned.schema.fields, *costs.fields))
    found = Operator(Fetch(rows), "look up", [turned, looked_up], schema=schema)
    scale = Apply(partial(_scale_rows, targets, node.dtype), 4 * node.schema.entry_bytes + 64)
    return context.combined(Operator(scale, label, [found], is_ordered=False, **facts), node.space.cells, aggregator)


def lower_unfold(node: Unfold, entries: Operator) -> Operator:
    rows, width = node.rows.space, node.rows.width
    action = Apply(partial(unfold_rows, rows, width), width * (8 * rows.ndim + 48), width == 1, width)
    facts: Any = {"schema": node.schema, "max_entries": node.max_entries, "is_ordered": width == 1}
    return Operator(action, "unfold rows", [entries], **facts)
