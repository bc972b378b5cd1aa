"""A table whose columns hold labels, as entries.

One pass codes each row's labels and puts the codes aside with its values. Once all labels are numbered, the sort's
tasks read those and turn codes into positions.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensor_engine.errors import CoordinateError
from tensor_engine.ingest.intake import Intake, Lift
from tensor_engine.labels import Axis, missing
from tensor_engine.labels.dictionary import KEY_BYTES, Dictionary, keys_of
from tensor_engine.labels.numbering import DICTIONARY_SHARE, Positions, Run, numbered
from tensor_engine.labels.table_axes import TableAxis, plain_values
from tensor_engine.model import Array, Block, Field, KeySpace, Schema, batches
from tensor_engine.runtime import Job, Lifetime, Partition, ScratchDir, Task, grouped, partition_size, sure
from tensor_engine.store import BlockList, Blocks, Target, write_list
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.inputs import Partitions, RowPartition, Wanted

_LONGEST_PARTITION = 2**24  # rows. The longer a task keeps its dictionaries, the fewer labels are sorted twice.


class Value(NamedTuple):
    """A column of values. Without a `dtype`, it only matters whether each is there."""

    name: str
    dtype: np.dtype[Any] | None


class _Segment(NamedTuple):
    """Coded rows. They have a column for each axis, and then for each Value its numbers and whether each is there."""

    rows: BlockList
    #: For each axis whose labels are not given, the dictionary that the codes are of.
    runs: list[Run | None]
    #: For each Value, the greatest magnitude of an integer, and whether any is missing.
    magnitudes: list[int]
    has_gaps: list[bool]


@dataclass(frozen=True)
class _Coding:
    """As a function, the task that codes a partition."""

    axes: Callable[[], Sequence[TableAxis]]
    values: Sequence[Value]
    skipna: bool
    target: Target
    area: ScratchDir

    def _checked(self, batch: Any, start: int) -> tuple[list[Any], list[Any]]:
        """What each axis makes of the rows that are kept, and their values."""
        keys = [plain_values(batch.column(axis.dim)) for axis in self.axes()]
        values = [plain_values(batch.column(value.name)) for value in self.values]
        rows = np.arange(len(batch))
        for name, array in zip([each.dim for each in self.axes()], keys, strict=True):
            if (array.null_count or pa.types.is_floating(array.type)) and (absent := missing(array)).any():
                if not self.skipna:
                    raise _missing(start + int(absent.argmax()), name)
                rows = rows[~absent[rows]]
        keys = keys if len(rows) == len(batch) else [pc.take(array, rows) for array in keys]
        placed, kept = (
            [axis.place(array) for axis, array in zip(self.axes(), keys, strict=True)],
            np.ones(len(rows), bool),
        )
        for axis, array, found in zip(self.axes(), keys, placed, strict=True):
            if axis.labels and len(rows) and found.min() < 0 and axis.drops_others:
                kept &= found >= 0
            elif len(rows) and (found.min() < 0 if axis.labels else found.null_count):
                row = int((found < 0 if axis.labels else missing(found)).argmax())
                raise _unknown(start + int(rows[row]), array[row].as_py(), axis)
        if not kept.all():
            rows = rows[kept]
            placed = [each[kept] if isinstance(each, np.ndarray) else pc.filter(each, kept) for each in placed]
        values = values if len(rows) == len(batch) else [pc.take(array, rows) for array in values]
        for value, array in zip(self.values, values, strict=True):
            if array.null_count and value.dtype is not None and not self.skipna:
                raise _missing(start + int(rows[pc.is_null(array).to_numpy(zero_copy_only=False).argmax()]), value.name)
        return placed, values

    def _blocks(
        self,
        rest: Iterator[tuple[list[Any], list[Any]]],
        dictionaries: Sequence[Dictionary | None],
        room: int,
        found: _Segment,
    ) -> Iterator[Block]:
        """Until the dictionaries are full."""
        for placed, values in rest:
            columns = [
                (each if own is None else own.add(keys_of(each))).astype(np.int32, copy=False).view(np.uint32)
                for each, own in zip(placed, dictionaries, strict=True)
            ]
            for place, (value, array) in enumerate(zip(self.values, values, strict=True)):
                if value.dtype is not None:
                    whole = pc.coalesce(array, pc.cast(pa.scalar(0), array.type)) if array.null_count else array
                    columns.append(numbers := whole.to_numpy(zero_copy_only=False))
                    if value.dtype.kind in "iu":
                        found.magnitudes[place] = max(found.magnitudes[place], int(numbers.max()), -int(numbers.min()))
                if self.skipna or value.dtype is None:
                    columns.append(~missing(array))
                    found.has_gaps[place] |= not columns[-1].all()
            yield Block(*columns)
            if sum(each.nbytes for each in dictionaries if each is not None) > room:
                return

    def _batches(self, task: Task, partition: RowPartition) -> Iterator[tuple[list[Any], list[Any]]]:
        names = list(dict.fromkeys([*(axis.dim for axis in self.axes()), *(value.name for value in self.values)]))
        start = partition.start
        for batch in partition.read(Wanted(task.batch((KEY_BYTES + 24) * len(names)), task.memory // 32, names)):
            task.checkpoint()
            task.counts["entries_in"] += len(batch)
            checked, start = self._checked(batch, start), start + len(batch)
            if len(checked[0][0]):
                yield checked

    def __call__(self, task: Task, partition: RowPartition) -> list[_Segment]:
        rest, segments, room = self._batches(task, partition), [], int(task.memory * DICTIONARY_SHARE)
        fields = [Field(np.dtype(np.uint32))] * len(self.axes())
        for value in self.values:
            fields += [] if value.dtype is None else [Field(value.dtype)]
            fields += [Field(np.dtype(bool))] * (self.skipna or value.dtype is None)
        schema = Schema(tuple(fields))
        for first in rest:
            dictionaries = [None if axis.labels else Dictionary(room) for axis in self.axes()]
            found = _Segment(BlockList(schema, ()), [], [1] * len(self.values), [False] * len(self.values))
            rows = write_list(
                task, self._blocks(itertools.chain([first], rest), dictionaries, room, found), schema, self.target
            )
            while dictionaries:  # Each one's memory is free for the sort of the next.
                found.runs.append(None if (own := dictionaries.pop(0)) is None else Run.of(own, task, self.area))
                del own
            segments.append(found._replace(rows=rows))
        return segments


def _missing(row: int, name: str) -> CoordinateError:
    return CoordinateError(f"Row {row}: {name!r} is missing. Fill it in, or leave such rows out with skipna=True.")


def _unknown(row: int, value: Any, axis: TableAxis) -> Exception:
    if axis.labels is None:
        return CoordinateError(
            f"Row {row}: {value!r} is not among the ordered categories that {axis.dim!r} has in its first rows. Give "
            "all of them with labels=."
        )
    return UnknownLabelError(
        f"Row {row}: {value!r} is not among the labels given for {axis.dim!r}. Add it, or leave such rows out with "
        "unknown='drop'."
    )


class UnknownLabelError(CoordinateError, KeyError):
    __str__ = CoordinateError.__str__


#: For a column of an entry: where a coded row has its numbers, or None for ones; and where it has their presence.
_Pick = tuple[int | None, int | None]


def _entries(
    space: KeySpace,
    picks: Sequence[_Pick],
    lift: Lift | None,
    rows: BlockList,
    positions: Sequence[tuple[Positions, Array | None] | None],
    task: Task,
) -> Iterator[Block]:
    tables = [each and (each[0].load() if each[1] is None else each[1][each[0].load()]) for each in positions]
    length = task.batch(24 * space.ndim + 48 + 3 * rows.schema.entry_bytes)
    for block in batches(rows.blocks(length), length):
        task.checkpoint()
        for _, presence in picks:
            block = block if presence is None else block.where(block.arrays[presence])
        if len(block):
            coords = (
                codes.astype(np.int64) if table is None else table.take(codes.astype(np.intp))
                for codes, table in zip(block.arrays, tables, strict=False)
            )
            values = (np.ones(len(block), np.int64) if at is None else block.arrays[at] for at, _ in picks)
            block = Block(space.encode(*coords), *values)
            yield lift(block) if lift else block


class _CodedIntake(Intake):
    def __init__(self, rows: "CodedRows", picks: Sequence[_Pick], dtype: np.dtype[Any], magnitude: int | None) -> None:
        self._rows, self._picks, self.dtype, self.max_magnitude = rows, picks, dtype, magnitude
        self.space, self.count, self.exact = rows.space, rows.count, all(presence is None for _, presence in picks)

    def partitions(self, job: Job, schema: Schema, length: int, lift: Lift | None = None) -> Iterator[Blocks]:
        def each() -> Iterator[Blocks]:
            for number, segment in enumerate(self._rows.segments):
                positions = [own and (own[0][number].alone(), own[1]) for own in self._rows.positions]
                yield Partition(
                    partial(_entries, self.space, self._picks, lift, segment.rows, positions), segment.rows.count
                )

        return grouped(each(), length)


class CodedRows:
    """The rows stay in memory or in `area` for as long as this is referenced."""

    def __init__(
        self,
        job: Job,
        area: ScratchDir,
        partitions: Partitions,
        count: int,
        axes: Sequence[TableAxis],
        values: Sequence[Value],
        skipna: bool,
    ) -> None:
        self._values, self._skipna, self._origin = values, skipna, job.origin
        is_small = count * (4 * len(axes) + 9 * len(values)) < job.room(Lifetime.JOB) // 2
        coding = _Coding(job.share(axes), values, skipna, Target(Lifetime.JOB if is_small else None, area), area)

        def started() -> Iterator[RowPartition]:
            start = 0
            for partition in partitions(partition_size(job, count, _LONGEST_PARTITION) * 9 // 8):
                yield replace(partition, start=start)
                start += partition.count

        found = job.map(
            "code the labels", coding, started(), total=count, weigh=lambda partition: partition.count, keep=True
        )
        self.segments = list(itertools.chain.from_iterable(found))
        self.axes: list[Axis] = []
        self.positions: list[tuple[list[Positions], Array | None] | None] = []
        for place, axis in enumerate(axes):
            table, positions = axis.labels, None
            if table is None:
                runs: Any = [segment.runs[place] for segment in self.segments]
                distinct, of_runs = numbered(job, area, runs, axis.column)
                table, places = axis.finish(distinct, job.budget)
                positions = of_runs, places
            self.axes.append(Axis(axis.dim, table))
            self.positions.append(positions)
        self.segments = [segment._replace(runs=[]) for segment in self.segments]
        self.space = KeySpace(axis.labels.length for axis in self.axes if axis.labels)
        self.count = sum(segment.rows.count for segment in self.segments)

    def identity(self) -> str:
        return sure(self._origin)

    def has_gaps(self, number: int | None) -> bool:
        return number is not None and any(segment.has_gaps[number] for segment in self.segments)

    def intake(self, numbers: Sequence[int | None]) -> Intake:
        """Entries with a column for each of some Values, or of ones for None, in the rows that have them all.

        Its type and magnitude are those of the first.
        """
        picks, at = dict[int | None, _Pick]({None: (None, None)}), self.space.ndim
        for number, value in enumerate(self._values):
            own, at = (None, at) if value.dtype is None else (at, at + 1)
            picks[number] = own, at if self.has_gaps(number) else None
            at += self._skipna or value.dtype is None
        first = numbers[0]
        dtype = None if first is None else self._values[first].dtype
        magnitude = 1 if first is None else max((segment.magnitudes[first] for segment in self.segments), default=1)
        return _CodedIntake(
            self, list(map(picks.__getitem__, numbers)), np.dtype(np.int64) if dtype is None else dtype, magnitude
        )
