"""Lowering reductions: a segmented scan if the kept axes lead, an accumulator if the result fits, else a sort."""

from collections.abc import Callable
from functools import partial

from tensor_engine.model import Aggregator, Block, Position, Projection, Schema, combined
from tensor_engine.plan.actions import Apply, Segments
from tensor_engine.plan.lowering.context import Lowering, rekeyed
from tensor_engine.plan.nodes.reduce import Reduce
from tensor_engine.plan.operator import Operator


def _lift(kept: Projection, indices: Projection | None, aggregator: Aggregator, block: Block) -> Block:
    lifted = aggregator.lift(Block(*block.arrays, indices.keys(block.keys)) if indices else block)
    return Block(kept.keys(block.keys), *lifted.columns)


def _lift_stretches(kept: Projection, indices: Projection | None, aggregator: Aggregator, block: Block) -> Block:
    keys, edges = kept.stretches(block.keys)
    block = Block(*block.arrays, indices.keys(block.keys)) if indices else block
    return aggregator.lift_stretches(block, keys, edges)


def _lift_and_combine(lift: Callable[[Block], Block], aggregator: Aggregator, block: Block) -> Block:
    return combined(lift(block), aggregator.combine)


def finished(accumulators: Operator, aggregator: Aggregator, schema: Schema, takes_tiles: bool = False) -> Operator:
    # `finish` holds an accumulator, a mask, the values that it chooses between, and its result.
    action = Apply(aggregator.finish, 4 * accumulators.schema.entry_bytes, keeps_keys=True, takes_tiles=takes_tiles)
    return Operator(action, "finish", [accumulators], schema=schema)


def lower_reduce(context: Lowering, node: Reduce, entries: Operator) -> Operator:
    space, kept, reduced, aggregator = node.input.space, node.kept, node.reduced, node.aggregator
    is_positional = isinstance(aggregator, Position)
    counted = [axis for axis in reduced if space.shape[axis] != 1]
    fits = context.accumulator_bytes(node.space.cells, aggregator) is not None
    ascends = entries.is_ordered and counted == sorted(counted)
    # argmin and argmax need ascending indices. If a sort is due anyway, it is better to sort the entries, which are
    # several times smaller than their accumulators.
    if is_positional and not (ascends and (fits or Projection(space, sorted(kept)).keeps_order)):
        entries, space = rekeyed(entries, space, [*kept, *reduced])
        entries, kept, reduced = context.in_order(entries), list(range(len(kept))), list(range(len(kept), space.ndim))

    # With one result, a scan would be one task. If the kept axes lead in another order, a scan has to be followed by
    # a sort, but only of its results.
    leads = entries.is_ordered and node.space.cells > 1 and Projection(space, sorted(kept)).keeps_order
    scans = leads and (Projection(space, kept).keeps_order or not fits)
    projection = Projection(space, sorted(kept) if scans else kept)
    lift = partial(
        _lift_stretches if scans else _lift,
        projection,
        Projection(space, reduced) if is_positional else None,
        aggregator,
    )
    if fits and not (scans or is_positional):
        totals = context.accumulated(context.projected(entries, space, kept), node.space, aggregator, node.label)
        return finished(totals, aggregator, node.schema)
    if not (scans or fits) and space.ndim - 1 not in kept:  # Neighbours often share a key, and need not all be sorted.
        lift = partial(_lift_and_combine, lift, aggregator)
    schema = Schema.of(projection.target, *aggregator.fields)
    # An accumulator is held as it is lifted, as it is combined, and in a temporary.
    entry_bytes = projection.entry_bytes + 3 * schema.entry_bytes
    action = Apply(lift, entry_bytes, takes_tiles=scans and not is_positional)
    lifted = Operator(action, node.label, [entries], schema=schema, is_ordered=scans)
    if not scans:
        return finished(context.combined(lifted, node.space.cells, aggregator), aggregator, node.schema)
    action_of_groups = Segments(projection.group, aggregator.combine)
    groups = Operator(action_of_groups, "combine neighbours", [lifted], max_entries=node.max_entries)
    order = [sorted(kept).index(axis) for axis in kept]
    return rekeyed(finished(groups, aggregator, node.schema), projection.target, order)[0]
