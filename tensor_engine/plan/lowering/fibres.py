"""Lowering operations along fibres. Fibres go to the kernel as they come, or else as tallies from a sort by value."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensor_engine.model import (
    CENSUS,
    Block,
    FibreKernel,
    Field,
    KeySpace,
    Projection,
    Ranks,
    Schema,
    ValueKernel,
    long_axes,
    sum_columns,
)
from tensor_engine.plan.actions import Apply, Fetch, FetchCells, MapFibres, Segments, Sort
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.nodes.fibres import AlongFibres
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory, TaskShare

_COUNT = Field(np.dtype(np.int64))


def _capacity(context: Lowering, kernel: FibreKernel, entries: Operator) -> int:
    """Return the most entries of one fibre that a task has room to hold while it applies `kernel` to that fibre.

    The room is a part of one thread's memory, or of all threads' memory for a kernel that `streams` along the fibre, as
    a rolling window does.
    """
    room = TaskShare.FIBRE.of(context.limits.pool // (1 if kernel.streams else context.limits.threads))
    return max(1, room // (kernel.entry_bytes + entries.schema.entry_bytes))


def _mapped(context: Lowering, outer: tuple[int, ...], kernel: FibreKernel, entries: Operator, held: int) -> Operator:
    """Return the operator that applies `kernel`, such as a quantile, to each fibre of the sorted `entries`.

    `outer` is the shape of the axes that tell fibres apart. A task holds up to `held` entries of a fibre beside its
    batch.
    """
    source, target = KeySpace((*outer, *kernel.shape)), KeySpace((*outer, *kernel.result_shape))
    nbytes = held * (kernel.entry_bytes + entries.schema.entry_bytes) + kernel.fibre_bytes + kernel.table_bytes
    is_large = nbytes > TaskShare.BLOCK.of(context.limits.memory)
    return Operator(
        MapFibres(kernel, source, held),
        kernel.label,
        [entries],
        schema=Schema.of(target, Field(kernel.result_fill.dtype)),
        max_entries=min(target.cells, entries.max_entries * kernel.growth),
        need=MinMemory(
            nbytes * is_large, "one fibre with its groups or windows", "work on a part of the axis at a time"
        ),
    )


def _with_fills(
    context: Lowering, node: AlongFibres, inputs: Sequence[Operator], entries: Operator, space: KeySpace
) -> Operator:
    """Return an operator that gives `entries` sorted, with each one's fill value as an extra column if fibres differ.

    They differ if the node has a second input, whose operator ``inputs[1]`` gives each fibre's fill value. Otherwise
    the entries are only sorted. Their keys are those of `space`.
    """
    entries = context.in_order(entries)
    if len(inputs) == 1:
        return entries
    fills = node.inputs[1]
    found = context.loaded(inputs[1], fills, context.load_limit) or context.searchable(inputs[1])
    action = FetchCells(Projection(space, long_axes(fills.shape)), fills.fill)
    schema = Schema.of(space, *entries.schema.columns, Field(fills.dtype))
    return Operator(action, "look up each fibre's fill value", [entries, found], schema=schema)


def _tally(kernel: ValueKernel, source: KeySpace, target: KeySpace, block: Block) -> Block:
    return Block(target.encode(*kernel.tally_coords(source, block)[:-1]), np.ones(len(block), np.int64))


def _tallies(node: AlongFibres, kernel: ValueKernel, context: Lowering, inputs: Sequence[Operator]) -> Operator:
    """Return an operator that counts how often each value occurs in each fibre, for fibres too long to hold.

    Its entries, the *tallies*, are sorted by fibre and value. Each also carries the total counts of its fibre.
    """
    entries, source = inputs[0], node.inputs[0].space
    space = KeySpace((*node.outer, *kernel.shape))
    action = Apply(partial(_tally, kernel, source, space), 8 * (source.ndim + space.ndim) + 64)
    need = MinMemory(kernel.table_bytes, "the group of each position", "work on a part of the axis at a time")
    keyed = Operator(action, "key by value", [entries], schema=Schema.of(space, _COUNT), is_ordered=False, need=need)
    tallies = Operator(Sort(sum_columns), "sort by value and count", [keyed], is_ordered=True)
    tallies = _with_fills(context, node, inputs, tallies, space)

    outer = Projection(space, range(len(node.outer)))
    action = Apply(partial(kernel.count_tallies, space, outer), 8 * space.ndim + 96)
    counts = Operator(action, "count each fibre's values", [tallies], schema=Schema.of(outer.target, CENSUS))
    fibres = min(entries.max_entries, outer.target.cells)
    census = Operator(Segments(outer.group, sum_columns), "combine neighbours", [counts], max_entries=fibres)
    schema = Schema.of(space, *tallies.schema.columns, CENSUS)
    return Operator(Fetch(outer), "look up", [tallies, context.searchable(census)], schema=schema)


def _by_value(kernel: ValueKernel, source: KeySpace, target: KeySpace, block: Block) -> Block:
    return Block(target.encode(*kernel.tally_coords(source, block)))


def _at_entries(
    node: AlongFibres, kernel: ValueKernel, context: Lowering, entries: Operator, ranks: Operator
) -> Operator:
    """Return an operator that gives each of `entries` its rank within its fibre, under the entry's own key.

    The rank is looked up in `ranks`, which has one for each distinct value of each fibre.
    """
    space = KeySpace((*node.outer, *kernel.shape, node.shape[-1]))
    action = Apply(partial(_by_value, kernel, node.inputs[0].space, space), 8 * (node.ndim + space.ndim) + 64)
    keyed = Operator(action, "key by value and position", [entries], schema=Schema.of(space), is_ordered=False)
    inputs = [context.in_order(keyed), context.searchable(ranks)]
    fetch = Fetch(Projection(space, range(space.ndim - 1)))
    found = Operator(fetch, "look up", inputs, schema=Schema.of(space, Field(node.dtype)))
    back = Projection(space, [*range(len(node.outer)), space.ndim - 1])
    return Operator(Apply(back, back.entry_bytes), "key by position", [found], schema=node.schema, is_ordered=False)


def lower_along_fibres(context: Lowering, node: AlongFibres, inputs: Sequence[Operator]) -> Operator:
    kernel, entries = node.kernel, inputs[0]
    held, capacity = min(kernel.held, entries.max_entries), _capacity(context, kernel, entries)
    if isinstance(kernel, ValueKernel) and held > capacity:
        kernel = kernel.on_tallies()
        results = _mapped(context, node.outer, kernel, _tallies(node, kernel, context, inputs), kernel.held)
        return _at_entries(node, kernel, context, entries, results) if isinstance(kernel, Ranks) else results
    entries = _with_fills(context, node, inputs, entries, node.inputs[0].space)
    results = _mapped(context, node.outer, kernel, entries, min(held, capacity))
    # Any key range of the result is computed from the start of its fibre, so a very long fibre is computed only once.
    longest = min(math.prod(kernel.result_shape), results.max_entries)
    is_long = kernel.streams and longest > TaskShare.FLOW_LENGTH.of(context.limits.memory)
    return context.spooled(results) if is_long else results
