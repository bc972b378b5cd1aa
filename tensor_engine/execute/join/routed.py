"""Reading sources at points through an exchange. The points keep their order."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.execute.flow import Flow
from tensor_engine.execute.join.exchange import Exchange, RequestBatch, ReturnedRun, batch_length, batches_per_point
from tensor_engine.ingest import Margins
from tensor_engine.join.footprint import Footprint
from tensor_engine.join.tiles import TileRequests
from tensor_engine.model import Array, Block, KeySpace, Schema, batches, exact_batches
from tensor_engine.plan import ROWS, Regroup, Route
from tensor_engine.runtime import Job, Partition, ScratchDir, Task, partition_size
from tensor_engine.store import Blocks, Scan, cut


@dataclass(frozen=True)
class _Note:
    """What must be remembered about a batch of points to put its values together from the cells that chunks return."""

    count: int
    owners: Sequence[Array]
    #: The keys, unless the rows are numbered.
    keys: Array | None
    #: The rows that reach off the source, and their corners.
    overhang: tuple[Array, Array] | None


@dataclass(frozen=True)
class _GatherBoxes:
    """Reads chunked arrays at points, by asking each chunk for the rectangle of cells that a point needs from it.

    `ask` turns points into those requests, and `blocks` turns the answers into a column of values for each array. Each
    of the `footprints` makes the requests for some arrays, and `groups` has the numbers of those arrays.
    """

    footprints: Callable[[], Sequence[Footprint]]
    groups: Sequence[Sequence[int]]
    space: KeySpace
    is_numbered: bool
    fills: Sequence[Any]

    def ask(self, task: Task, blocks: Iterator[Block]) -> Iterator[RequestBatch]:
        footprints, space = self.footprints(), self.space
        for block in batches(blocks, length := batch_length(task.memory, footprints), min(length, 2**16) // 4):
            keys, overhang = np.ascontiguousarray(block.keys), None
            if isinstance(space, Margins):
                corners = space.decode(keys, by_axis=True)
                asked = [each.ask(dict(zip(each.axes, corners, strict=True)), len(keys)) for each in footprints]
                overhang = (rows := space.overhanging(corners)), corners[:, rows]
            else:
                asked = [footprint.ask_by_keys(space, keys) for footprint in footprints]
            requests, owners = zip(*asked, strict=True)
            yield len(keys), requests, _Note(len(keys), owners, None if self.is_numbered else keys.copy(), overhang)

    def blocks(self, runs: Sequence[ReturnedRun], start: int, task: Task) -> Iterator[Block]:
        footprints, space = self.footprints(), self.space
        for answers, note in (batch for run in runs for batch in run.batches(task, footprints)):
            columns: dict[int, Array] = {}
            rows, corners = note.overhang or (np.empty(0, np.int64),) * 2
            off = rows[:0] if isinstance(space, Margins) and space.window else rows
            for footprint, group, own, owners in zip(footprints, self.groups, answers, note.owners, strict=True):
                columns.update(zip(group, footprint.values(own, owners, note.count, off), strict=True))
            if isinstance(space, Margins) and len(rows):
                first, *others = np.nonzero(space.off_cells(corners))
                for number, fill in enumerate(self.fills):
                    columns[number][rows[first], *others] = fill
            keys = np.arange(start, start + note.count, dtype=ROWS.dtype) if self.is_numbered else note.keys
            start += note.count
            yield Block(keys, *(columns[number] for number in range(len(columns))))


@dataclass(frozen=True)
class _GatherTiles:
    """Reads a whole row of cells at each point from chunked arrays, with a request to each chunk that the row crosses.

    `ask` turns points into those requests, and `blocks` turns the answers into a column of values for each array. One
    point's requests are spread over `steps` batches, so that a very long row fits in memory.
    """

    formats: Callable[[], Sequence[TileRequests]]
    is_numbered: bool
    steps: int

    def ask(self, task: Task, blocks: Iterator[Block]) -> Iterator[RequestBatch]:
        formats, steps = self.formats(), self.steps
        slots = [form.requests_per_point for form in formats]
        for block in batches(blocks, length := batch_length(task.memory, formats), min(length, 2**16) // 4):
            keys = np.ascontiguousarray(block.keys)
            for step in range(steps):
                requests = [
                    form.ask(keys, range(count * step // steps, count * (step + 1) // steps))
                    for form, count in zip(formats, slots, strict=True)
                ]
                # Points are counted with their last batch.
                is_last = step == steps - 1
                yield len(keys) * is_last, requests, keys.copy() if is_last and not self.is_numbered else None

    def blocks(self, runs: Sequence[ReturnedRun], start: int, task: Task) -> Iterator[Block]:
        formats = self.formats()
        answered = (batch for run in runs for batch in run.batches(task, formats))
        while found := list(itertools.islice(answered, self.steps)):
            keys, answers = (
                found[-1][1],
                [np.concatenate(each) for each in zip(*(own for own, _ in found), strict=True)],
            )
            del found
            columns = [form.values(answers.pop(0)) for form in formats]
            if self.is_numbered:
                keys = np.arange(start, start := start + len(columns[0]), dtype=ROWS.dtype)
            yield Block(keys, *columns)


def route(job: Job, action: Route, points: Scan | Flow, scratch: ScratchDir) -> tuple[Flow, list[int]]:
    """Read the sources of `action` at `points`, which may be in any order, by sending requests to the chunks.

    Return a flow of the values in the order of the points, and the number of points in each partition of the input.
    """
    # Unless rows are numbered, the keys wait in the notes, and are copied twice when a run is written.
    exchange = Exchange(
        job, action.formats, points.count, scratch, 0 if action.is_numbered else 3 * action.space.key_bytes
    )
    gather: _GatherBoxes | _GatherTiles
    if isinstance(action.formats[0], TileRequests):
        steps = batches_per_point(job.memory, action.formats)
        gather = _GatherTiles(exchange.shared, action.is_numbered, steps)
    else:
        gather, steps = _GatherBoxes(exchange.shared, action.groups, action.space, action.is_numbered, action.fills), 1
    length = exchange.run_length
    if isinstance(points, Scan) and steps == 1:
        # Each partition of a merge reads one extra block from every sorted run, so it should be long beside those.
        length = partition_size(job, points.count, max(length, 4 * points.memory // points.schema.entry_bytes))
    lengths, returned = exchange.run(each.then(gather.ask) for each in Flow.of(points).partitions(length))
    # A run may end within a point that fills several batches. One task then takes all the runs of a partition.
    run_counts = list(map(len, lengths)) if steps > 1 else [1] * sum(map(len, lengths))

    def partitions(length: int) -> Iterator[Blocks]:
        start, runs = 0, returned()
        for run_count in filter(None, run_counts):
            own = list(itertools.islice(runs, run_count))
            count = sum(run.count for run in own)
            yield Partition(partial(gather.blocks, own, start), count)
            start += count

    return Flow(partitions, sum(map(sum, lengths))), list(map(sum, lengths))


def _regrouped(action: Regroup, entry_bytes: int, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    return map(action.function, exact_batches(blocks, task.batch(3 * entry_bytes) * action.size))


def regroup(action: Regroup, entries: Scan, schema: Schema) -> Flow:
    def partitions(length: int) -> Iterator[Blocks]:
        for each in cut(entries, length * action.size, lambda key: key - key % action.span):
            yield replace(each, count=each.count // action.size).then(partial(_regrouped, action, schema.entry_bytes))

    return Flow(partitions, -(-entries.count // action.size))
