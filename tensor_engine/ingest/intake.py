"""Intakes, which turn input into partitions of checked keys. Either tasks read the input, or the driver does."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.errors import BudgetError, UsageError
from tensor_engine.ingest.checks import checked_values, encode
from tensor_engine.ingest.margins import Margins
from tensor_engine.ingest.readers import ColumnReader, Columns, Keyed
from tensor_engine.ingest.rebatch import Rebatcher
from tensor_engine.model import Array, Block, Field, KeySpace, Schema
from tensor_engine.runtime import (
    Job,
    Lifetime,
    MinMemory,
    NotFingerprintable,
    Partition,
    Task,
    TaskShare,
    computed,
    format_size,
)
from tensor_engine.sources import UnevenError, in_step
from tensor_engine.store import Blocks, Target, write_list

#: A lift converts a block of keys and values, as they were given, to the schema that is wanted.
Lift: TypeAlias = Callable[[Block], Block]


class Intake(ABC):
    """The input of a job: a caller's points, checked and encoded as integer keys, and their values if they have any.

    `partitions` divides the input into parts, each of which one task reads in batches.
    """

    space: KeySpace
    #: This is the number of entries, if it is known.
    count: int | None = None
    #: This is true if the count of each partition is exact.
    exact = True
    #: This is the type of the values. For an iterable of blocks, it comes from the first block with values.
    dtype: np.dtype[Any] | None = None
    #: No integer value is further from zero than this, if such a bound is known.
    max_magnitude: int | None = None
    need = MinMemory()
    #: This is true if tasks read the input for themselves, so that none of it waits for them in memory.
    is_plain = False
    #: This is true if the partitions have `inputs`, which dask computes.
    is_in_dask = False
    #: This is true if the entries usually come in row-major order, with each cell once.
    is_often_sorted = False

    @property
    def columns(self) -> Sequence[Field]:
        return [] if self.dtype is None else [Field(self.dtype)]

    def borrowed(self) -> Sequence[Any]:
        """Return the caller's arrays and other inputs that are read without a copy, and so might still change."""
        return ()

    @abstractmethod
    def partitions(self, job: Job, schema: Schema, length: int, lift: Lift | None = None) -> Iterator[Blocks]:
        """Divide the entries, in input order, into parts of about `length`, each of which one task of `job` reads.

        A part yields blocks of keys and values. The function `lift`, if given, converts each block to `schema`.
        """


def _row_bytes(space: KeySpace) -> int:
    return 24 * space.ndim + 48


def _where(label: str, start: int, row: int) -> str:
    return f"Row {start + row}" + (f" of {label}" if label else "")


def _block(space: KeySpace, columns: list[Array], has_values: bool, where: Callable[[int], str]) -> Block:
    if isinstance(columns, Keyed):
        return Block(*columns)
    if isinstance(space, Margins):
        return Block(space.admit(columns, where))
    if has_values:
        return Block(encode(space, columns[:-1], where), checked_values(columns[-1], where))
    return Block(encode(space, columns, where))


def _read_rows(space: KeySpace, has_values: bool, lift: Lift | None, partition: Columns, task: Task) -> Iterator[Block]:
    start = partition.start
    for columns in partition.read(task.long_batch(_row_bytes(space))):
        if len(columns[0]):
            block = _block(space, columns, has_values, partial(_where, partition.label, start))
            del columns
            start += len(block)
            task.counts["entries_in"] += len(block)
            yield lift(block) if lift else block


class ReaderIntake(Intake):
    """The input of a job whose coordinates and values come from a `ColumnReader`, and are encoded as keys of `space`.

    Each task reads its own rows. But if the rows are in the caller's memory and the tasks run in other processes, the
    calling process reads and encodes them.
    """

    is_plain = True

    def __init__(self, reader: ColumnReader, space: KeySpace) -> None:
        self.reader, self.space = reader, space
        self.count, self.dtype, self.max_magnitude, self.need = (
            reader.count,
            reader.dtype,
            reader.max_magnitude,
            reader.need,
        )
        self.exact, self.is_in_dask = reader.count is not None, reader.is_in_dask
        self.is_often_sorted = reader.is_often_sorted

    def borrowed(self) -> Sequence[Any]:
        return self.reader.borrowed()

    def partitions(self, job: Job, schema: Schema, length: int, lift: Lift | None = None) -> Iterator[Blocks]:
        reader = self.reader
        if not job.shares_memory:
            if reader.resident:  # Keys in scratch are far smaller than arrays in tasks.
                feed = Feed([reader], lambda reader: reader, self.space)
                feed.dtype = self.dtype
                return feed.partitions(job, schema, length, lift)
            reader = reader.for_workers(job)
        reader = reader if isinstance(self.space, Margins) else reader.for_keys(self.space)
        read = partial(_read_rows, self.space, self.dtype is not None, lift)
        return (Partition(partial(read, rows), rows.count, inputs=rows.inputs) for rows in reader.partitions(length))


def _inside(margins: Margins, space: KeySpace, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        corners = margins.decode(block.keys, by_axis=True)
        if (corners := np.delete(corners, margins.overhanging(corners), axis=1)).size:
            yield Block(space.encode(*corners))


class InsideOnly(Intake):
    """This input of points drops those whose window of cells would reach outside the source array.

    Its `count` is that of all the points, and so is an upper bound.
    """

    exact = False

    def __init__(self, points: Intake, margins: Margins) -> None:
        self._points, self._margins, self.space = points, margins, KeySpace(margins.sizes)
        self.count, self.need, self.is_plain, self.is_in_dask = (
            points.count,
            points.need,
            points.is_plain,
            points.is_in_dask,
        )

    def partitions(self, job: Job, schema: Schema, length: int, lift: Lift | None = None) -> Iterator[Blocks]:
        inside = partial(_inside, self._margins, self.space)
        return map(methodcaller("then", inside), self._points.partitions(job, Schema.of(self._margins), length))


def check_unused(blocks: Any) -> None:
    if inspect.isgenerator(blocks) and inspect.getgeneratorstate(blocks) == inspect.GEN_CLOSED:
        raise UsageError("The input generator is already exhausted. Make a new one for each use.")


class Feed(Intake):
    """The input of a job whose entries come from an iterable, which the calling process reads and passes on to tasks.

    `open_block` turns an item of `blocks` into columns of coordinates and perhaps values, or into a reader of those.
    Each item is used up before the next is drawn, as the caller may then overwrite it. `values`, if given, yields
    columns of values that go with the points row by row.
    """

    def __init__(
        self,
        blocks: Iterable[Any],
        open_block: Callable[[Any], ColumnReader | list[Array]],
        space: KeySpace,
        values: Iterable[ColumnReader | list[Array]] | None = None,
    ) -> None:
        check_unused(blocks)
        self._blocks, self._open, self.space, self._values = blocks, open_block, space, values
        self._opened: Iterator[ColumnReader | list[Array]] | None = None

    def identity(self) -> None:
        raise NotFingerprintable("an iterable, such as a generator, that may give other blocks each time")

    def borrowed(self) -> Sequence[Any]:
        """Return the inputs that the caller might still change: the list or tuple of batches, if one was given."""
        return [self._blocks] if isinstance(self._blocks, list | tuple) else ()

    def _open_all(self) -> Iterator[ColumnReader | list[Array]]:
        check_unused(self._blocks)
        return self._opened or map(self._open, self._blocks)

    def find_dtype(self) -> None:
        """Set `dtype` to the type of the values in the first batch of the input that is not empty.

        That batch is kept to be read later. If all are empty the last one decides, and without any the type is float64.
        """
        rest = self._open_all() if self._values is None else iter(self._values)
        self.dtype, ahead = np.dtype(np.float64), []
        for opened in rest:
            dtype, count = (
                (opened.dtype, opened.count) if isinstance(opened, ColumnReader) else (opened[-1].dtype, len(opened[0]))
            )
            assert dtype is not None
            self.dtype, ahead = dtype, [opened]
            if count != 0:
                break
        if self._values is None:
            self._opened, self._blocks = itertools.chain(iter(ahead), rest), ()
        else:
            self._values = itertools.chain(iter(ahead), rest)

    def partitions(self, job: Job, schema: Schema, length: int, lift: Lift | None = None) -> Iterator[Blocks]:
        task = job.local_task()
        blocks = self._encoded(job, task)
        blocks = map(lift, blocks) if lift else blocks
        waiting: list[Block] = []

        def some() -> Iterator[Block]:
            room = length
            while room and (block := waiting.pop() if waiting else next(blocks, None)) is not None:
                if len(block) > room:
                    waiting.append(block[room:])
                    block = block[:room]
                room -= len(block)
                yield block

        while (spool := write_list(task, some(), schema, Target(Lifetime.TRANSIT))).count:
            partition = [Partition(spool.read, spool.count)]
            del spool
            yield partition.pop()  # No reference is left here, so the memory is freed when the task is done.

    def _encoded(self, job: Job, task: Task) -> Iterator[Block]:
        batch, start = task.batch(_row_bytes(self.space)), 0
        rebatcher = partial(Rebatcher, batch, partial(_read_columns, job=job, batch=batch), job.check_running)
        points = rebatcher()
        rows = points(self._open_all())
        if self._values is not None:
            rows = (coords + values for coords, values in in_step([rows, rebatcher()(self._values)]))

        def where(row: int) -> str:
            return points.name(start + row)

        try:
            for columns in rows:
                if len(columns[0]):
                    block = _block(self.space, columns, self.dtype is not None, where)
                    start += len(block)
                    task.counts["entries_in"] += len(block)
                    yield Block(block.keys, *(column.copy() for column in block.columns))
        except UnevenError as error:
            short, long = ("values", "coordinates") if error.reader else ("coordinates", "values")
            raise ValueError(
                f"The {short} end after {error.rows} rows, but the {long} go on. Give one value per point."
            ) from None


def _read_columns(reader: ColumnReader, job: Job, batch: int) -> Iterator[list[Array]]:
    if reader.need.nbytes > TaskShare.POINTS.of(max(job.memory * job.parallel, 2**23)):
        raise BudgetError(
            f"Reading {reader.need.what} takes {format_size(reader.need.nbytes)}, which is too much for a block of "
            "an iterable under this budget. Pass the array by itself, or give a larger memory=."
        )
    for partition in reader.partitions(2**62):
        with computed(partition.inputs):
            rows = list(partition.read(batch)) if partition.inputs else partition.read(batch)
        yield from rows
