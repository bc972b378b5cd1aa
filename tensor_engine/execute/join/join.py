"""Reading sources at sorted points a slab at a time, and at a few points in any order."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from tensor_engine.execute.flow import Flow, result_partitions
from tensor_engine.execute.join.exchange import TASKS_PER_THREAD
from tensor_engine.execute.join.routed import route
from tensor_engine.model import Block, Schema, batches, concatenate
from tensor_engine.plan import ROWS, JoinCosts, SlabJoin
from tensor_engine.runtime import Job, Partition, Task, TaskShare, grouped, partition_size
from tensor_engine.store import Blocks, Scan, Transform, key_ranges


def _number(start: int, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        yield Block(np.arange(start, start + len(block), dtype=ROWS.dtype), block.keys)
        start += len(block)


def numbered(points: Flow) -> Flow:
    """Return a flow of entries whose keys count the `points` from 0, and whose values are the points' own keys.

    Each partition of `points` must know its exact number of entries.
    """

    def partitions(length: int) -> Iterator[Blocks]:
        start = 0
        for partition in points.partitions(length):
            yield partition.then(partial(_number, start))
            start += partition.count

    return Flow(partitions, points.count)


class Join:
    def __init__(self, job: Job, costs: JoinCosts) -> None:
        self._costs = JoinCosts([source.for_job(job) for source in costs.sources], costs.axes, costs.slab_room)

    def rows(self, points: Flow) -> Flow:
        """Return a flow with the keys of `points`, and a column with each dense array's values at those points.

        The keys of `points` are row numbers, and its values are the encoded coordinates to read at. Unless all the
        arrays are in memory, one task takes all points.
        """
        if not self._costs.chunked:
            return points.then(partial(self._read_batches, numbered=True))
        whole = Flow(lambda length: grouped(points.partitions(length), points.count or 0), points.count)
        return whole.then(partial(self._read_all, numbered=True))

    def sorted_partitions(self, job: Job, points: Scan, action: SlabJoin) -> Iterator[Blocks]:
        """Yield partitions that read the dense arrays at the sorted `points`, for tasks to run.

        Each gives blocks with the points' keys and a column of values from each array. The points' own columns are
        dropped. `action` says how to route the points of a key range that is too large for one task.
        """
        costs = self._costs
        schema = Schema.of(costs.space, *costs.fields)
        if not costs.chunked:
            yield from (partition.then(self._read_batches) for partition in result_partitions(job, points, schema))
            return
        room = TaskShare.POINTS.of(job.memory) + costs.slab_room - points.memory
        maximum = min(room // costs.point_bytes(1), job.result_bytes() // schema.entry_bytes)
        size = partition_size(job, points.count, maximum)
        if costs.is_mostly_reading(points.count):
            size = max(1, min(size, points.count // (TASKS_PER_THREAD * job.parallel)))
        lacks_slabs = action.may_spread and costs.slab_count < job.parallel
        slab_fits = costs.slab_bytes(job.memory) <= room

        def way(span: tuple[int, int | None, int], doubt: int) -> Transform | None:
            """Return the function with which a task should read the arrays at the points in a range of keys.

            That function holds either all those points, or else the chunks that neighbouring points share. Return None
            if neither fits in memory, or if the reading should be spread over more tasks; the points are then sent to
            their chunks instead. `span` has the range's bounds and its number of points, which may be too low by
            `doubt`.
            """
            low, high, count = span
            if lacks_slabs and costs.is_mostly_reading(count):
                return None
            if count + doubt <= maximum or costs.point_bytes(count + doubt, low, high) <= room:
                return self._read_all
            return self._read_batches if slab_fits else None

        # Counting closely reads all the keys once more, which is needless if even the greatest error leaves room.
        ranges, grain = partial(key_ranges, points, size, costs.slab_start), points.free_grain
        if not size // 8 < grain <= 2 * size or not all(way(span, grain) for span in ranges(grain)):
            grain = 0
        for read, spans in itertools.groupby(ranges(grain), lambda span: way(span, grain)):
            if read:
                for low, high, count in spans:
                    yield Partition(points.narrow(low, high).read, count).then(read)
            else:
                lows, highs, _ = zip(*spans, strict=True)
                crowded = points.narrow(lows[0], highs[-1])
                job.counts["crowded_slabs"] += 1
                assert action.route
                yield from result_partitions(job, route(job, action.route, crowded, job.scratch)[0], schema)

    def _read_all(self, task: Task, blocks: Iterator[Block], numbered: bool = False) -> Iterator[Block]:
        if found := [block.owned() for block in blocks]:
            block, columns = concatenate(found), []
            del found
            for selection in self._costs.selections:
                with selection.open(task) as picker:
                    columns.append(picker.rows(block.values if numbered else block.keys))
                del picker
            yield Block(block.keys, *columns)

    def _read_batches(self, task: Task, blocks: Iterator[Block], numbered: bool = False) -> Iterator[Block]:
        """Yield blocks with a column of values from each source, reading them for one batch of points at a time.

        The points are the blocks' keys, or their values if `numbered`. They must be sorted unless all sources are in
        memory.
        """
        with ExitStack() as stack:
            pickers = [
                stack.enter_context(selection.open(task, keep_slab=True)) for selection in self._costs.selections
            ]
            for block in batches(blocks, batch := task.batch(self._costs.point_bytes(1)), batch // 2):
                keys = np.ascontiguousarray(block.values if numbered else block.keys)
                yield Block(block.keys, *(picker.rows(keys) for picker in pickers))
