"""Lowering contractions and index arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import (
    PLUS_TIMES,
    Block,
    Projection,
    Schema,
    Semiring,
    inverse,
    keys_only,
    leading,
    multiply_values,
    unfold_rows,
)
from tensor_engine.plan.actions import (
    Accumulate,
    Apply,
    Fetch,
    LoadSource,
    MatchPairs,
    Multiply,
    MultiplyInSemiring,
    SampleProducts,
    Segments,
)
from tensor_engine.plan.lowering.choose import restricted
from tensor_engine.plan.lowering.context import Lowering, distinct_prefixes, rekeyed
from tensor_engine.plan.lowering.points import sorted_join
from tensor_engine.plan.nodes.contract import Pair, RowProduct, SampledProduct, Unfold
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory
from tensor_engine.sources import ArraySource, Source

_FEW = 2**17  # An inner side with this few entries may be read again for each batch of the outer side.


def lower_pair(context: Lowering, node: Pair, inputs: Sequence[Operator]) -> Operator:
    """Return an operator that computes a product of two sparse tensors by joining their entries on the shared axes.

    One input is sorted by those axes, and is searched for the partners of each entry of the other. That other input is
    sorted too, unless the searched one is short.
    """
    orders = [leading(own, each.ndim) for each, own in zip(node.inputs[:2], node.shared, strict=True)]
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
    if node.is_summed:
        pairs = context.combined(pairs, node.space.cells, node.semiring.aggregator(node.dtype))
    if node.masking and node.masking.finite_in is None:
        return restricted(
            context, pairs, rekeyed(inputs[2], node.inputs[2].space, node.masking.axes)[0], is_stored=True
        )
    return pairs


def _matrix(context: Lowering, source: Source, theirs: Sequence[int], summed: np.dtype[Any]) -> Operator | None:
    """Return a stage that loads a dense source as a matrix, with a row for each cell of its axes `theirs`.

    Return None if that is too large for memory, unless `theirs` is empty, as a single row is always loaded. If the
    compiled loops cannot take the source's type, it is converted to `summed`, the type of the product.
    """
    dtype = summed if source.dtype in (np.float16, np.uint64) else source.dtype  # The kernels take neither.
    array = source.array.transpose(leading(theirs, source.ndim)) if isinstance(source, ArraySource) else None
    is_usable = array is not None and dtype == source.dtype and array.flags.c_contiguous and array.flags.aligned
    nbytes = context.source_bytes(source, is_usable) // source.dtype.itemsize * dtype.itemsize
    if nbytes > context.load_limit and theirs:
        return None
    return context.loaded_source(LoadSource(nbytes, source, theirs, dtype))


def _with_rows(context: Lowering, entries: Operator, rows: Projection, source: Source, axes: Sequence[int]) -> Operator:
    """Return an operator that appends to each sorted entry one row of a dense `source`, read a chunk at a time.

    `rows` maps an entry's key to its leading axes, which index the source's `axes` and so pick the row.
    """
    costs = context.join_costs([source], axes)
    looked_up = context.spooled(sorted_join(context, distinct_prefixes(entries, rows), costs))
    return Operator(
        Fetch(rows), "look up", [entries, looked_up], schema=Schema((*entries.schema.fields, *costs.fields))
    )


def _scale_rows(semiring: Semiring, targets: Projection, dtype: np.dtype[Any], block: Block) -> Block:
    values, rows = np.broadcast_arrays(block.values[:, None], block.columns[1].reshape(len(block), -1))
    return Block(targets.keys(block.keys), np.require(multiply_values(semiring, dtype, values, rows), None, ["C", "W"]))


def lower_row_product(context: Lowering, node: RowProduct, entries: Operator) -> Operator:
    """Return an operator that multiplies a sparse tensor's `entries` by the node's dense operand.

    If the operand fits in memory, the products are added up one row of the result at a time, with the entries sorted by
    those rows. An array of totals is used instead if it fits and saves that sort, or if there is only one row. A larger
    operand is read by chunk, with the entries sorted by its rows, and the products are combined afterwards.
    """
    space, own, kept, semiring = node.input.space, node.own, node.kept, node.semiring
    aggregator, label = semiring.aggregator(node.dtype, node.width), f"multiply by a dense operand{semiring.remark}"
    matrix = _matrix(context, node.source, node.theirs, node.dtype)
    # A task has a row in each of a few blocks at once: as it is made, combined, encoded and decoded.
    facts: Any = {
        "schema": node.schema,
        "need": MinMemory(
            8 * node.schema.entry_bytes, f"a row of {node.source.label}", "multiply by fewer columns at a time"
        ),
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
        multiply = Multiply(rows, targets) if semiring == PLUS_TIMES else MultiplyInSemiring(rows, targets, semiring)
        products = Operator(multiply, label, [turned, matrix], **facts)
        return Operator(Segments(targets.group, aggregator.combine), "combine neighbours", [products])
    found = _with_rows(context, turned, rows, node.source, node.theirs)
    scale = Apply(partial(_scale_rows, semiring, targets, node.dtype), 4 * node.schema.entry_bytes + 64)
    return context.combined(Operator(scale, label, [found], is_ordered=False, **facts), node.space.cells, aggregator)


def lower_sampled_product(context: Lowering, node: SampledProduct, mask: Operator) -> Operator:
    """Return an operator that computes the product of two dense factors only at the cells that `mask` stores.

    If a factor cannot be held in memory, the mask's entries are sorted by the row of it that each needs, and those rows
    are read a chunk at a time.
    """
    entries = Operator(Apply(keys_only, 1, keeps_keys=True), "drop the values", [mask], schema=Schema.of(node.space))
    space, axes = node.space, list(node.row_major)  # The keys have these axes of the node, in this order.
    matrices = [_matrix(context, each.source, each.theirs, node.dtype) for each in node.factors]
    for factor in (each for each, matrix in zip(node.factors, matrices, strict=True) if not matrix):
        order = leading([axes.index(axis) for axis in factor.own], node.ndim)
        (entries, space), axes = rekeyed(entries, space, order), [axes[place] for place in order]
        leads = Projection(space, range(len(factor.own)))
        entries = _with_rows(context, context.in_order(entries), leads, factor.source, factor.theirs)
    rows = [
        Projection(space, [axes.index(axis) for axis in each.own]) if matrix else None
        for each, matrix in zip(node.factors, matrices, strict=True)
    ]
    products = Operator(
        SampleProducts(rows, node.semiring),
        f"multiply two dense operands at the mask's cells{node.semiring.remark}",
        [entries, *filter(None, matrices)],
        schema=node.schema,
        need=MinMemory(8 * entries.schema.entry_bytes, "a row of a dense operand", "use shorter rows"),
    )
    return rekeyed(products, space, inverse(axes))[0]


def lower_unfold(node: Unfold, entries: Operator) -> Operator:
    rows, width = node.rows.space, node.rows.width
    action = Apply(partial(unfold_rows, rows, width), width * (8 * rows.ndim + 48), width == 1, width)
    facts: Any = {"schema": node.schema, "max_entries": node.max_entries, "is_ordered": width == 1}
    return Operator(action, "unfold rows", [entries], **facts)
