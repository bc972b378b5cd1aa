"""Turning the points and values of a scatter into entries for the cells of its target."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensor_engine.dense_output.targets import TiledSpace
from tensor_engine.execute.flow import Flow
from tensor_engine.execute.scatter import batch_length
from tensor_engine.ingest import Intake
from tensor_engine.model import Aggregator, Array, Block, Field, KeySpace, Schema, batches
from tensor_engine.runtime import Job, Lifetime, Partition, Task, TaskShare
from tensor_engine.sources import Index, Source, in_step
from tensor_engine.sources.reading import slabs
from tensor_engine.sources.views import sliced
from tensor_engine.store import Target, write_partitions


@dataclass(frozen=True)
class _Cells:
    points: KeySpace
    axes: Index
    space: TiledSpace
    aggregator: Aggregator

    @property
    def row(self) -> KeySpace:
        """Return the key space of the cells that one scattered point writes to in the target array.

        Its axes are those of the target on which points have no coordinate. If there are none, it has a single cell.
        """
        return KeySpace([size for axis, size in enumerate(self.space.sizes) if axis not in self.axes] or [1])

    def _spread(self, task: Task, blocks: Iterator[Block]) -> Iterator[list[Array]]:
        """Expand points to all the target cells that they write to, and yield ``[keys, *columns]`` in batches.

        A point's columns are repeated for each of its cells.
        """
        row, length = self.row, batch_length(task, self.space)
        others = [axis for axis in range(len(self.space.sizes)) if axis not in self.axes]
        for block in batches(blocks, max(1, length // row.cells)):
            points = self.points.decode(block.keys, by_axis=True)
            for first in range(0, row.cells, length):
                within = row.decode(np.arange(first, min(first + length, row.cells), dtype=row.dtype), by_axis=True)
                count = within.shape[1]
                coords = dict(zip(self.axes, points.repeat(count, axis=1) if count > 1 else points, strict=True))
                coords |= {axis: np.tile(cells, len(block)) for axis, cells in zip(others, within, strict=False)}
                keys = self.space.keys_of(coords[axis] for axis in sorted(coords))
                yield [keys, *(column.repeat(count) for column in block.columns)]

    def of_entries(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        return (self.aggregator.lift(Block(*arrays)) for arrays in self._spread(task, blocks))

    def of_rows(self, rows: Source, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        values = ([slab] for slab in slabs(rows, TaskShare.BLOCK.of(task.memory)))
        for (keys,), (own,) in in_step([self._spread(task, blocks), values]):
            yield self.aggregator.lift(Block(keys, own))


def scattered_cells(
    job: Job, points: Intake, rows: Source | None, axes: Index, space: TiledSpace, aggregator: Aggregator
) -> Flow:
    """Expand a scatter's points into an unsorted stream of entries, one for each array cell that a point writes to.

    `space` gives the keys of the dense array's cells. Coordinate i of a point is on axis ``axes[i]``, and the point
    covers all of the other axes. It has one value for all its cells, unless `rows` gives it a row of values. The values
    are converted by ``aggregator.lift``, so that they can be combined later.
    """
    cells = _Cells(points.space, axes, space, aggregator)
    schema, growth = Schema.of(points.space, *([] if points.dtype is None else [Field(points.dtype)])), cells.row.cells
    flow = Flow(partial(points.partitions, job, schema), points.count)
    if rows is None:
        return flow.then(cells.of_entries, growth)
    given, source = flow.cut(job, TaskShare.FLOW_LENGTH.of(job.memory) // growth + 1), rows.for_job(job)
    if points.count is None or not points.exact:  # Rows are matched by position, which takes exact counts.
        given = [
            Partition(each.read, each.count)
            for each in write_partitions(job, "count", given, schema, Target(Lifetime.JOB))
        ]
    given, partitions, start = list(given), [], 0
    if (count := sum(each.count for each in given)) != rows.shape[0]:
        raise ValueError(f"There are {count} points and {rows.shape[0]} rows of values. Give one row per point.")
    for each in filter(lambda each: each.count, given):
        own = sliced(source, [range(start, start := start + each.count), *map(range, rows.shape[1:])])
        own = own.only(own.indices())
        partitions.append(
            replace(each, count=each.count * growth, inputs=[*each.inputs, *own.inputs]).then(
                partial(cells.of_rows, own)
            )
        )
    return Flow(lambda length: partitions, count * growth)
