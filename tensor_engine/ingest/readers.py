"""Column readers: positions and values that tasks can read for themselves, a partition each."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import Array
from tensor_engine.runtime import Job, MinMemory, Partition
from tensor_engine.sources import RowReader, Source, in_step

#: Given the most rows to hand over at once, gives the columns of a few rows at a time. A 2-D array among them
#: is several columns. Values, if there are any, come last.
ReadColumns: TypeAlias = Callable[[int], Iterator[list[Array]]]


#: Consecutive rows of a reader, which a task reads as columns.
Columns: TypeAlias = Partition[int, list[Array]]


class ColumnReader(ABC):
    #: The number of rows, if it is known. Then so is that of each partition.
    count: int | None = None
    #: The type of the values, if the reader has any.
    dtype: np.dtype[Any] | None = None
    #: No integer value is further from zero, if more is known of that than their type says.
    max_magnitude: int | None = None
    need = MinMemory()
    #: Whether some of it is in the caller's memory, and would have to travel with the tasks.
    resident = False
    #: Whether its partitions have `inputs`.
    is_in_dask = False
    #: Whether its entries usually come in row-major order, each cell once, as those of CSR do.
    is_often_sorted = False
    #: For a matrix that comes by columns: a reader of its transpose, whose entries then often are sorted.
    transposed: "ColumnReader | None" = None
    #: For a plain matrix in CSR form: its pointers, its indices and its values.
    compressed_rows: tuple[Vector, Vector, Vector] | None = None

    def for_workers(self, job: Job) -> "ColumnReader":
        """The same rows in a form that tasks in other processes can read. It raises if they cannot see its files."""
        return self

    def borrowed(self) -> Sequence[Any]:
        """Return the sources, arrays or columns that it reads in place, and that the caller may change."""
        return ()

    @abstractmethod
    def partitions(self, length: int) -> Iterator[Columns]:
        """All the rows in order, about `length` at a time where the reader allows it."""


def _side_by_side(readers: Sequence[ReadColumns], batch: int) -> Iterator[list[Array]]:
    if len(readers) == 1:
        return readers[0](batch)
    return ([array for arrays in step for array in arrays] for step in in_step([read(batch) for read in readers]))


def _need(source: Source) -> MinMemory:
    across = source.grid[1].count if source.ndim > 1 else 1
    return MinMemory(source.need.nbytes * across, source.need.what)


class ArrayReader(ColumnReader):
    """Vectors and matrices of equally many rows."""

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
            if chunking and stop < self.count:  # end with a chunk: the nearest below, or else this one
                span = chunking.span(chunking.chunk_of(stop))
                stop = span.start if span.start > start else span.stop
            readers = [RowReader(source, start, stop) for source in self._sources]
            read, inputs = [each.read for each in readers], [chunk for each in readers for chunk in each.inputs]
            yield Partition(partial(_side_by_side, read), stop - start, start, inputs=inputs)
            start = stop


class WithValues(ColumnReader):
    """A reader of known length, and a vector of as many values."""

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
    """A reader whose columns pass through a function."""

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
