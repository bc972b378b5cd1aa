"""Column readers, which give positions and values in partitions that tasks can read for themselves."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import Job, MinMemory, Partition
from tensor_engine.sources import RowReader, Source, in_step

#: Such a function takes the most rows to give at once, and yields the columns of each batch. A 2-D array among them is
#: several columns. Values, if there are any, come last.
ReadColumns: TypeAlias = Callable[[int], Iterator[list[Array]]]


#: Such a partition holds consecutive rows of a reader, which a task reads as columns.
Columns: TypeAlias = Partition[int, list[Array]]


class Keyed(list[Array]):
    """The columns of a batch whose coordinates have been checked and encoded already: its keys and its values."""


class ColumnReader(ABC):
    """Gives an input's entries as a table, with a column for each coordinate and then the values, if there are any."""

    #: This is the number of rows, if it is known. Then the count of each partition is known too.
    count: int | None = None
    #: This is the type of the values, if the reader has any.
    dtype: np.dtype[Any] | None = None
    #: No integer value is further from zero than this, if a tighter bound is known than their type gives.
    max_magnitude: int | None = None
    need = MinMemory()
    #: This is true if some of the input is in the caller's memory, and would have to be sent with the tasks.
    resident = False
    #: This is true if the partitions have `inputs`, which dask computes.
    is_in_dask = False
    #: This is true if the entries usually come in row-major order, with each cell once, as those of CSR do.
    is_often_sorted = False
    #: A matrix that is stored by columns has a reader of its transpose, whose entries are often sorted.
    transposed: "ColumnReader | None" = None
    #: A plain matrix in CSR form has its pointers, its indices and its values here.
    compressed_rows: tuple[Vector, Vector, Vector] | None = None

    def for_workers(self, job: Job) -> "ColumnReader":
        """Return a reader of the same rows for tasks in other processes. Raise if those cannot see its files."""
        return self

    def for_keys(self, space: KeySpace) -> "ColumnReader":
        """Return a reader of the same rows that may give any batch as `Keyed`, with the keys of `space`."""
        return self

    def borrowed(self) -> Sequence[Any]:
        """Return the sources, arrays or columns that are read in place, and that the caller might change."""
        return ()

    @abstractmethod
    def partitions(self, length: int) -> Iterator[Columns]:
        """Yield all rows in order, in partitions of about `length` rows where the input allows that."""


def _side_by_side(readers: Sequence[ReadColumns], batch: int) -> Iterator[list[Array]]:
    if len(readers) == 1:
        return readers[0](batch)
    return ([array for arrays in step for array in arrays] for step in in_step([read(batch) for read in readers]))


def _need(source: Source) -> MinMemory:
    across = source.grid[1].count if source.ndim > 1 else 1
    return MinMemory(source.need.nbytes * across, source.need.what)


class ArrayReader(ColumnReader):
    """This reads arrays with the same number of rows side by side, as the coordinates and values of entries."""

    count: int

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self.count = sources, sources[0].shape[0]
        self.need = sum(map(_need, sources), MinMemory())
        self.resident = any(source.resident for source in sources)
        self.is_in_dask = any(source.is_in_dask for source in sources)

    def borrowed(self) -> Sequence[Any]:
        return self._sources

    def for_workers(self, job: Job) -> ColumnReader:
        reader = copy.copy(self)
        reader._sources = [source.for_workers(job) for source in self._sources]
        return reader

    def partitions(self, length: int) -> Iterator[Columns]:
        chunked = [source.grid[0] for source in self._sources if not source.resident]
        chunking = max(chunked, key=lambda chunking: chunking.longest, default=None)
        start = 0
        while start < self.count:
            stop = min(start + length, self.count)
            # End at the chunk edge before `stop`, or at the next one if that would leave no rows.
            if chunking and stop < self.count:
                span = chunking.span(chunking.chunk_of(stop))
                stop = span.start if span.start > start else span.stop
            readers = [RowReader(source, start, stop) for source in self._sources]
            read, inputs = [each.read for each in readers], [chunk for each in readers for chunk in each.inputs]
            yield Partition(partial(_side_by_side, read), stop - start, start, inputs=inputs)
            start = stop


class WithValues(ColumnReader):
    """This adds a vector of values to a reader of coordinates that has the same, known number of rows."""

    def __init__(self, reader: ColumnReader, values: Source) -> None:
        self._reader, self._values = reader, values
        self.count, self.dtype, self.need = reader.count, values.dtype, reader.need + values.need
        self.resident, self.is_in_dask = reader.resident or values.resident, reader.is_in_dask or values.is_in_dask

    def for_workers(self, job: Job) -> ColumnReader:
        return WithValues(self._reader.for_workers(job), self._values.for_workers(job))

    def partitions(self, length: int) -> Iterator[Columns]:
        start = 0
        for partition in self._reader.partitions(length):
            values = RowReader(self._values, start, start + partition.count)
            read = partial(_side_by_side, [partition.read, values.read])
            yield replace(partition, read=read, inputs=[*partition.inputs, *values.inputs])
            start += partition.count


def _converted(read: ReadColumns, convert: Callable[[list[Array]], list[Array]], batch: int) -> Iterator[list[Array]]:
    return map(convert, read(batch))


class Converted(ColumnReader):
    """This passes the arrays of coordinates and values that another reader gives through a function."""

    def __init__(
        self, reader: ColumnReader, convert: Callable[[list[Array]], list[Array]], dtype: np.dtype[Any] | None = None
    ):
        self._reader, self._convert = reader, convert
        self.count, self.dtype, self.need, self.resident = reader.count, dtype, reader.need, reader.resident
        self.is_in_dask = reader.is_in_dask

    def borrowed(self) -> Sequence[Any]:
        return self._reader.borrowed()

    def for_workers(self, job: Job) -> ColumnReader:
        return Converted(self._reader.for_workers(job), self._convert, self.dtype)

    def partitions(self, length: int) -> Iterator[Columns]:
        for partition in self._reader.partitions(length):
            yield replace(partition, read=partial(_converted, partition.read, self._convert))
