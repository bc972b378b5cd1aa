"""Turning the rows of a table whose columns hold labels into entries.

One pass codes each row's labels and keeps the codes with the row's values. Once all labels are numbered, the sort's
tasks read those rows and turn the codes into positions.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.ingest.intake import Intake, Lift
from tensor_engine.ingest.placed_rows import Placed, RowPlacer, with_starts
from tensor_engine.labels import Axis, LabelTable
from tensor_engine.labels.dictionary import Dictionary, keys_of
from tensor_engine.labels.numbering import LabelRun, Positions, numbered
from tensor_engine.model import Array, Block, Field, KeySpace, Schema, batches
from tensor_engine.runtime import (
    NO_ORIGIN,
    Job,
    Lifetime,
    Origin,
    Partition,
    RoomShare,
    ScratchDir,
    Task,
    TaskShare,
    grouped,
    partition_size,
)
from tensor_engine.store import BlockList, Blocks, Target, write_list
from tensor_engine.tables.source import RowPartition, TableSource

#: This is in rows. The longer a task keeps its dictionaries, the fewer labels are sorted twice.
_LONGEST_PARTITION = 2**24


class _Segment(NamedTuple):
    """A segment holds some rows of a table, with each label replaced by a temporary integer code.

    The rows have a column for each axis, and then the values. Their codes come from one dictionary for each axis.
    """

    rows: BlockList
    #: Each axis has the sorted dictionary that its codes refer to, or None if its labels are known.
    runs: list[LabelRun | None]
    #: Each value column has the greatest magnitude of its integers, or whether any of its booleans is false.
    extremes: list[int]


def _extreme(column: Array) -> int:
    """Return the greatest magnitude in a column of integers.

    For booleans, return whether any is false, and for other types 0.
    """
    if column.dtype.kind in "iu":
        return max(int(column.max()), -int(column.min()))
    return column.dtype.kind == "b" and not column.all()


@dataclass(frozen=True)
class _Coding:
    """This task reads one partition of a table, replaces its labels by temporary integer codes, and keeps the rows."""

    placer: RowPlacer
    target: Target
    area: ScratchDir

    @staticmethod
    def _blocks(
        rest: Iterator[Placed], dictionaries: Sequence[Dictionary | None], room: int, extremes: list[int]
    ) -> Iterator[Block]:
        """Yield the batches of rows in `rest` as blocks, with labels replaced by their codes in each axis's dictionary.

        It stops once the dictionaries take more than `room` bytes. `extremes` is updated in place with each value
        column's greatest magnitude.
        """
        for placed, columns in rest:
            codes = [
                (each if own is None else own.add(keys_of(each))).astype(np.int32, copy=False).view(np.uint32)
                for each, own in zip(placed, dictionaries, strict=True)
            ]
            extremes[:] = map(max, extremes, map(_extreme, columns))
            yield Block(*codes, *columns)
            if sum(each.nbytes for each in dictionaries if each is not None) > room:
                return

    def __call__(self, task: Task, partition: RowPartition) -> list[_Segment]:
        rest, segments, room = self.placer.batches(task, partition), [], TaskShare.DICTIONARIES.of(task.memory)
        axes, fields = self.placer.axes(), self.placer.layout.fields
        schema = Schema((*[Field(np.dtype(np.uint32))] * len(axes), *fields))
        for first in rest:
            dictionaries = [None if axis.labels else Dictionary(room) for axis in axes]
            extremes, runs = [0] * len(fields), []
            blocks = self._blocks(itertools.chain([first], rest), dictionaries, room, extremes)
            rows = write_list(task, blocks, schema, self.target)
            while dictionaries:  # Each dictionary is freed before the next is sorted.
                runs.append(None if (own := dictionaries.pop(0)) is None else LabelRun.of(own, task, self.area))
                del own
            segments.append(_Segment(rows, runs, extremes))
        return segments


def _entries(
    space: KeySpace, rows: BlockList, positions: Sequence[tuple[Positions, Array | None] | None], task: Task
) -> Iterator[Block]:
    tables = [each and (each[0].load() if each[1] is None else each[1][each[0].load()]) for each in positions]
    length = task.batch(24 * space.ndim + 48 + 3 * rows.schema.entry_bytes)
    for block in batches(rows.blocks(length), length):
        task.checkpoint()
        coords = (
            codes.astype(np.int64) if table is None else table.take(codes.astype(np.intp))
            for codes, table in zip(block.arrays, tables, strict=False)
        )
        yield Block(space.encode(*coords), *block.arrays[space.ndim :])


class CodedRows(Intake):
    """The rows of a table as the entries of a tensor, with each label turned into a position on its axis.

    Constructing it reads the whole table, collects the labels of each axis, and stores the rows with integer codes in
    place of labels. The rows stay in memory or in the scratch folder `area` for as long as the object is referenced.
    """

    exact = False
    origin = NO_ORIGIN

    def __init__(self, job: Job, area: ScratchDir, table: TableSource, placer: RowPlacer) -> None:
        self.area, self._fields, axes = area, placer.layout.fields, placer.axes()
        partitions, count = table.prepare(job)
        is_small = count * (4 * len(axes) + 9 * len(placer.layout.values)) < RoomShare.INPUT.of(job.room(Lifetime.JOB))
        coding = _Coding(placer, Target(Lifetime.JOB if is_small else None, area), area)
        started = with_starts(partitions, partition_size(job, count, _LONGEST_PARTITION) * 9 // 8)
        found = job.map("code the labels", coding, started, total=count, weigh=attrgetter("count"))
        segments = list(itertools.chain.from_iterable(found))
        self.axes: list[Axis] = []
        self._positions: list[tuple[list[Positions], Array | None] | None] = []
        numberings: dict[int, tuple[LabelTable, list[Positions], Array | None]] = {}
        for place, axis in enumerate(axes):
            if axis.labels is None and place not in numberings:
                # Axes that share their labels are numbered together.
                group = [at for at, other in enumerate(axes) if other is axis or axis.shared == (other.shared or "")]
                runs: Any = [segment.runs[at] for at in group for segment in segments]
                distinct, of_runs = numbered(job, area, runs, axis.column)
                labels, places = axis.finish(distinct, job.budget)
                for number, at in enumerate(group):
                    numberings[at] = labels, of_runs[number * len(segments) : (number + 1) * len(segments)], places
            numbering = numberings.get(place)
            self.axes.append(axis.with_labels(numbering[0] if numbering else axis.labels))
            self._positions.append(numbering[1:] if numbering else None)
        self._segments = [segment._replace(runs=[]) for segment in segments]
        self.space = KeySpace(axis.labels.length for axis in self.axes if axis.labels)
        self.count = sum(segment.rows.count for segment in segments)
        #: Each value column has the greatest magnitude of its integers, or whether any of its booleans is false.
        self.extremes = [max((each.extremes[at] for each in segments), default=0) for at in range(len(self._fields))]

    def identity(self) -> Origin:
        return self.origin

    @property
    def columns(self) -> Sequence[Field]:
        return self._fields

    def partitions(self, job: Job, schema: Schema, length: int, lift: Lift | None = None) -> Iterator[Blocks]:
        assert not lift

        def each() -> Iterator[Blocks]:
            for number, segment in enumerate(self._segments):
                positions = [own and (own[0][number].alone(), own[1]) for own in self._positions]
                yield Partition(partial(_entries, self.space, segment.rows, positions), segment.rows.count)

        return grouped(each(), length)
