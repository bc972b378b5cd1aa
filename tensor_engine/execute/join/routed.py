"""Gathering through an exchange."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.execute.flow import Flow
from tensor_engine.execute.join.exchange import Asked, Exchange, Returned, batch_length
from tensor_engine.ingest import Margins
from tensor_engine.join.footprint import Footprint
from tensor_engine.model import Array, Block, KeySpace, Schema, batches, exact_batches
from tensor_engine.plan import ROWS, Regroup, Route
from tensor_engine.runtime import Job, Partition, ScratchDir, Task
from tensor_engine.store import Blocks, Scan, cut


@dataclass(frozen=True)
class _Note:
    """What is needed of a batch of points to put its values together."""

    count: int
    owners: Sequence[Array]
    #: The keys, unless the rows are numbered.
    keys: Array | None
    #: The rows that reach off the source, and their corners.
    overhang: tuple[Array, Array] | None


@dataclass(frozen=True)
class _Gather:
    footprints: Callable[[], Sequence[Footprint]]
    groups: Sequence[Sequence[int]]
    space: KeySpace
    is_numbered: bool
    fills: Sequence[Any]

    def ask(self, task: Task, blocks: Iterator[Block]) -> Iterator[Asked]:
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

    def blocks(self, returned: Returned, start: int, task: Task) -> Iterator[Block]:
        footprints, space = self.footprints(), self.space
        for answers, note in returned.batches(task, footprints):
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


def route(job: Job, action: Route, points: Flow, scratch: ScratchDir) -> tuple[Flow, list[int]]:
    """The points with their values, and how many of them each partition had."""
    exchange = Exchange(job, action.footprints, points.count, scratch)
    gather = _Gather(exchange.shared, action.groups, action.space, action.is_numbered, action.fills)
    lengths, returned = exchange.run(each.then(gather.ask) for each in points.partitions(exchange.run_length))

    def partitions(length: int) -> Iterator[Blocks]:
        start = 0
        for run in returned():
            yield Partition(partial(gather.blocks, run, start), run.count)
            start += run.count

    return Flow(partitions, sum(map(sum, lengths))), list(map(sum, lengths))


def _regrouped(action: Regroup, entry_bytes: int, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    return map(action.function, exact_batches(blocks, task.batch(3 * entry_bytes) * action.size))


def regroup(action: Regroup, entries: Scan, schema: Schema) -> Flow:
    def partitions(length: int) -> Iterator[Blocks]:
        for each in cut(entries, length * action.size, lambda key: key - key % action.span):
            yield replace(each, count=each.count // action.size).then(partial(_regrouped, action, schema.entry_bytes))

    return Flow(partitions, -(-entries.count // action.size))
