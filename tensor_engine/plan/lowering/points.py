"""Lowering the main job, and the building of tensors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.ingest import Intake, Lift, Margins, encode
from tensor_engine.join.footprint import footprints_of, joint_need
from tensor_engine.join.requests import MAX_KEY_BITS
from tensor_engine.join.tiles import TileRequests
from tensor_engine.join.traced import TracedFootprint
from tensor_engine.model import Aggregator, Array, Block, KeySpace, Projection, Schema
from tensor_engine.plan.actions import (
    Apply,
    Fetch,
    FetchRows,
    Ingest,
    NumberRows,
    PickRows,
    Regroup,
    Route,
    SlabJoin,
    Sort,
)
from tensor_engine.plan.join_costs import ROWS, JoinCosts
from tensor_engine.plan.lowering.context import Lowering, distinct_prefixes
from tensor_engine.plan.lowering.reduce import finished
from tensor_engine.plan.nodes.base import UNBOUNDED, Empty
from tensor_engine.plan.nodes.points import Convert, Distinct, LookUp
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory, TaskShare
from tensor_engine.sources import Source

_MAX_ROWS = 2**48  # The keys allow for this many points when their number is unknown.


def lower_input(intake: Intake, schema: Schema, lift: Lift | None = None) -> Operator:
    count = UNBOUNDED if intake.count is None else intake.count
    facts: Any = {"schema": schema, "max_entries": count, "is_ordered": False, "need": intake.need}
    points = Operator(Ingest(intake, lift), "take in the input", **facts)
    points.is_exact = intake.count is not None
    return points


def _lift_unrounded(aggregator: Aggregator, block: Block) -> Block:
    """Return ``aggregator.lift(block)``, but raise if a value would be rounded in the aggregator's type.

    This is for a type that was only guessed from the first block.
    """
    values = block.values
    if not np.can_cast(values.dtype, aggregator.dtype) and aggregator.dtype.kind in "bfc":
        with np.errstate(all="ignore"):
            real = values.real if aggregator.dtype.kind != "c" else values
            if ((real.astype(aggregator.dtype) != values) & (values == values)).any():
                raise ValueError(
                    f"The first block of values is {aggregator.dtype}, which cannot hold later ones of {values.dtype}. "
                    "Say which type to store, with dtype=."
                )
    return aggregator.lift(block)


def lower_distinct(node: Distinct, points: Operator) -> Operator:
    if (aggregator := node.aggregator) is None:
        return Operator(Sort(), "sort and drop repeats", [points], is_ordered=True)
    lift = partial(_lift_unrounded, aggregator) if node.is_guessed else aggregator.lift
    lifted = lower_input(node.intake, Schema.of(node.space, *aggregator.fields), lift)
    settled = Operator(Sort(aggregator.combine), "sort and settle duplicates", [lifted], is_ordered=True)
    return finished(settled, aggregator, node.schema, takes_tiles=True)


def _name_point(coords: Array, row: int) -> str:
    return f"The stream's point {tuple(coords[row].tolist())}"


def _convert(old: KeySpace, new: KeySpace, aggregator: Aggregator, block: Block) -> Block:
    if old.shape != new.shape:
        coords = old.decode(block.keys)
        block = Block(encode(new, [coords], partial(_name_point, coords)), block.values)
    return aggregator.finish(aggregator.lift(block))


def lower_convert(node: Convert, entries: Operator) -> Operator:
    convert = partial(_convert, node.input.space, node.space, node.aggregator)
    action = Apply(convert, 8 * node.ndim + 64, keeps_keys=node.input.shape == node.shape)
    return Operator(action, f"convert to {node.dtype}", [entries], schema=node.schema)


def _label(sources: Sequence[Source]) -> str:
    return ", ".join(source.label for source in sources)


def _is_in_dask(costs: JoinCosts) -> bool:
    """Return whether any of the sources that `costs` describes is read from the chunks of a dask array.

    A task gets only those chunks that are named before it starts, so the points must first be grouped by chunk.
    """
    return any(selection.inner.source.is_in_dask for selection in costs.chunked)


def _request_room(context: Lowering) -> int:
    """Return the extra bytes that a task may use for chunks and requests when it reads sources at grouped points.

    They come on top of the least that it needs, which is one chunk and one point's values.
    """
    return TaskShare.CHUNKS.of(context.limits.pool // context.limits.threads)


def _route(context: Lowering, costs: JoinCosts, is_numbered: bool, chunk_room: int) -> tuple[Route, MinMemory]:
    """Return a `Route` action that reads the sources of `costs` at points, and the memory that each task needs.

    The action groups the points by chunk, and they must all lie inside the sources. With `is_numbered`, its result is
    keyed by each point's position in the input. Sources with the same chunks may be read together, if a chunk of each
    fits in `chunk_room` bytes.
    """
    sources, each_alone = costs.sources, [[number] for number in range(len(costs.sources))]
    if all(selection.inner is selection for selection in costs.selections):
        footprints, groups = footprints_of(sources, [(costs.axes, None, ())] * len(sources), chunk_room)
    else:
        footprints, groups = [TracedFootprint(each.as_workers_see_it(), costs.axes) for each in sources], each_alone
    # A footprint is faster than requests for tiles, but it packs a request in one word and asks for a row at once.
    need, are_narrow = joint_need(footprints), all(footprint.key_bits <= MAX_KEY_BITS for footprint in footprints)
    if are_narrow and need.nbytes <= costs.need.nbytes + _request_room(context):
        return Route(footprints, groups, costs.space, is_numbered, ()), need
    tiles = [TileRequests(source, costs.axes) for source in sources]
    return Route(tiles, each_alone, costs.space, is_numbered, ()), costs.need


def _routed(points: Operator, sources: Sequence[Source], schema: Schema, action: Route, need: MinMemory) -> Operator:
    label = f"route to their chunks, read {_label(sources)}, and put back"
    return Operator(action, label, [points], schema=schema, is_ordered=True, need=need)


def sorted_join(context: Lowering, points: Operator, costs: JoinCosts) -> Operator:
    """Return an operator that reads the dense sources of `costs` at the sorted `points`.

    Its entries have the points' keys, and one column of values for each source. The points are read in order, one range
    of keys at a time, or are first grouped by chunk if that is faster or memory or dask requires it.
    """
    limits, is_input = context.limits, isinstance(points.action, Sort) and isinstance(points.inputs[0].action, Ingest)
    count = points.max_entries if is_input and points.inputs[0].is_exact else 0
    schema, roomy = Schema.of(costs.space, *costs.fields), costs.with_slab_room(count, limits.pool, limits.threads)
    # With fewer slabs than threads, only an exchange lets all threads share the reading.
    lacks_slabs = count and costs.chunked and costs.slab_count < limits.parallel and costs.is_mostly_reading(count)
    if _is_in_dask(costs) or lacks_slabs or (count and roomy.is_crowded(count, limits.memory, limits.parallel)):
        return _routed(points, costs.sources, schema, *_route(context, costs, False, _request_room(context)))
    label = f"read {_label(costs.sources)}"
    if costs.chunked and not (count and costs.point_bytes(count) <= TaskShare.COLLECTED.of(limits.memory)):
        label += ", routing the points of any slab that does not fit"
    action = SlabJoin(roomy, not count, _route(context, costs, False, 0)[0] if costs.chunked else None)
    return Operator(action, label, [points], schema=schema, need=roomy.need)


def _sorted_look_up(context: Lowering, node: LookUp, points: Operator, tensors: Sequence[Operator]) -> Operator:
    if dense := [source for source in node.sources if source]:
        points = sorted_join(context, points, context.join_costs(dense, node.axes))
    if not tensors:
        return points
    nodes = iter(node.inputs[1:])
    forms = [None if source else ((each := next(nodes)).space, each.fill) for source in node.sources]
    schema = Schema.of(node.inputs[0].space, *node.schema.columns)
    inputs = [points, *context.narrowed(list(map(context.searchable, tensors)))]
    need = MinMemory(4 * schema.entry_bytes, "the values of one point", "ask for fewer cells at each point")
    return Operator(FetchRows(forms, len(node.axes)), "look up", inputs, schema=schema, need=need)


def _request(points: KeySpace, requests: KeySpace, block: Block) -> Block:
    return Block(requests.encode(points.decode(block.values), block.keys.astype(np.int64)))


def _by_row(rows: Projection, block: Block) -> Block:
    return Block(rows.keys(block.keys).astype(ROWS.dtype), *block.columns)


def _gather_by_point(context: Lowering, node: LookUp, numbered: Operator, tensors: Sequence[Operator]) -> Operator:
    """Return an operator that looks up sparse `tensors` at points in any order, and keeps the order of the points.

    `numbered` has row numbers as keys and points as values. It is sorted by point, the distinct points are looked up,
    and the results are sorted back by row. Sparse tensors have no chunks to route requests to.
    """
    points = node.inputs[0].space
    space = KeySpace((*points.shape, min(max(1, numbered.max_entries), _MAX_ROWS)))
    ask = Apply(partial(_request, points, space), 8 * space.ndim + 32)
    requests = context.in_order(Operator(ask, "key by point", [numbered], schema=Schema.of(space), is_ordered=False))
    to_points, to_rows = Projection(space, range(points.ndim)), Projection(space, [points.ndim])
    looked_up = context.spooled(_sorted_look_up(context, node, distinct_prefixes(requests, to_points), tensors))
    found = Operator(Fetch(to_points), "look up", [requests, looked_up], schema=Schema.of(space, *node.schema.columns))
    answer = Apply(partial(_by_row, to_rows), to_rows.entry_bytes + node.schema.entry_bytes)
    return context.in_order(Operator(answer, "key by row", [found], schema=node.schema, is_ordered=False))


def _routed_with_margins(context: Lowering, node: LookUp, points: Operator) -> Operator | None:
    """Return an operator that reads dense sources in windows around `points`, or at points that may lie outside them.

    It groups the points by chunk, and puts the values back in their order. Return None if a source is sparse, or has so
    many cells that a request for one does not fit in a 64-bit word.
    """
    if len(node.inputs) > 1:
        return None
    sources = [source for source in node.sources if source]
    footprints, groups = footprints_of(sources, [(node.axes, node.window, ())] * len(sources), _request_room(context))
    if any(footprint.key_bits > MAX_KEY_BITS for footprint in footprints):
        return None
    action = Route(footprints, groups, node.inputs[0].space, node.is_numbered, node.fills)
    return _routed(points, sources, node.schema, action, joint_need(footprints))


def _numbered(context: Lowering, points: Operator, must_count: bool) -> Operator:
    assert isinstance(points.action, Ingest)
    intake = points.action.intake
    # Numbering takes exact counts. dask has to compute its collections all at once, and cannot wait for a consumer.
    if not intake.exact or intake.is_in_dask or (intake.count is None and must_count):
        points = context.spooled(points)
    schema = Schema.of(ROWS, points.schema.fields[0])
    return Operator(NumberRows(), "number the rows", [points], schema=schema, is_ordered=True)


def _window_cells(margins: Margins, block: Block) -> Block:
    """Return a block with an entry for each cell of each window, given a block of the windows' first corners.

    Each given entry has its window's number i as key and the corner as value. Cell j of that window gets the key ``2 *
    (i * cells_per_window + j)``, plus 1 if it lies outside the source. Its value is its key in the source, or that of
    the nearest cell inside.
    """
    corners, offsets = margins.decode(block.values, by_axis=True), np.indices(margins.extents).reshape(margins.ndim, -1)
    cells = (
        (corners[:, :, None] + offsets[:, None])
        .reshape(margins.ndim, -1)
        .clip(0, np.subtract(margins.sizes, 1)[:, None])
    )
    numbers = 2 * (block.first * offsets.shape[1] + np.arange(cells.shape[1])) + margins.off_cells(corners).reshape(-1)
    return Block(numbers.astype(ROWS.dtype), KeySpace(margins.sizes).encode(*cells))


def _windows(window: tuple[int, ...], fills: Sequence[Any], block: Block) -> Block:
    size, columns = math.prod(window), [column.copy() for column in block.columns]
    for column, fill in zip(columns, fills, strict=False):
        column[block.keys & 1 == 1] = fill
    keys = block.keys[::size] // (2 * size)
    return Block(keys, *(column.reshape(len(keys), *window, *column.shape[1:]) for column in columns))


def _cell_by_cell(context: Lowering, node: LookUp, margins: Margins, inputs: Sequence[Operator]) -> Operator:
    """Return an operator that reads a window at each point, by looking up each of its cells as a point of its own."""
    size, space, numbered = math.prod(margins.extents), KeySpace(margins.sizes), _numbered(context, inputs[0], True)
    plain = LookUp([Empty(space.shape, np.False_), *node.inputs[1:]], node.sources, node.axes, True)
    action = Apply(partial(_window_cells, margins), 24 * space.ndim + 48, growth=2 * size)
    facts: Any = {"schema": Schema.of(ROWS, *Schema.of(space).fields), "max_entries": 2 * size * numbered.max_entries}
    cells = Operator(action, "list the cells", [numbered], **facts)
    found = _gather_by_point(context, plain, cells, inputs[1:])
    regroup = Regroup(partial(_windows, node.window or (), node.fills), size, 2 * size)
    need = MinMemory(
        4 * node.schema.entry_bytes + size * action.entry_bytes,
        "the values of one point",
        "ask for fewer cells at each point",
    )
    return Operator(regroup, "put the cells together", [found], schema=node.schema, need=need)


def lower_look_up(context: Lowering, node: LookUp, inputs: Sequence[Operator]) -> Operator:
    points, *tensors = inputs
    if node.margins:
        if not (routed := _routed_with_margins(context, node, points)) and not node.is_numbered:
            raise ValueError(
                'sorted_values cannot use outside="fill" with a sparse tensor, or with a source that has too many '
                'cells to number. Use gather, or give outside="drop".'
            )
        return routed or _cell_by_cell(context, node, node.margins, inputs)
    if not node.is_numbered:
        return _sorted_look_up(context, node, points, tensors)
    if tensors:
        return _gather_by_point(context, node, _numbered(context, points, True), tensors)
    limits, costs = context.limits, context.join_costs([source for source in node.sources if source], node.axes)
    count = points.max_entries  # Each point is held with its row number, and is sorted by chunk through 8 bytes more.
    fits = count * (costs.point_bytes(1) + 16) <= TaskShare.POINTS.of(limits.memory) and not _is_in_dask(costs)
    if not costs.chunked or (fits and not (limits.parallel > 1 and costs.is_mostly_reading(count))):
        numbered = _numbered(context, points, bool(costs.chunked))
        return Operator(
            PickRows(costs), f"read {_label(costs.sources)}", [numbered], schema=node.schema, need=costs.need
        )
    return _routed(points, costs.sources, node.schema, *_route(context, costs, True, _request_room(context)))
