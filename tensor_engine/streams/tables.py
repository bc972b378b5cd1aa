"""Tables: input that tasks can read for themselves, a section each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.dense import RowReader, Source, in_step
from tensor_engine.keys import Array
from tensor_engine.runtime import Need

#: Given the most rows to hand over at once, gives the columns of a few rows at a time. A 2-D array among them
#: is several columns. Values, if there are any, come last.
ReadColumns: TypeAlias = Callable[[int], Iterator[list[Array]]]


@dataclass(frozen=True)
class Section:
    """Consecutive rows. They can be sent to a worker and read more than once."""

    read: ReadColumns
    count: int | None
    #: For messages: the rows are those from `start` on, of the input that `label` names.
    start: int = 0
    label: str = ""


class Table(ABC):
    #: The number of rows, if it is known. Then so is that of each section.
    count: int | None = None
    #: The type of the values, if the table has any.
    dtype: np.dtype[Any] | None = None
    #: No integer value is further from zero, if more is known of that than their type says.
    reach: int | None = None
    need = Need()
    #: Whether some of it is in the caller's memory, and would have to travel with the tasks.
    resident = False

    @abstractmethod
    def sections(self, length: int) -> Iterator[Section]:
        """All the rows in order, about `length` at a time where the table allows it."""


def _side_by_side(readers: Sequence[ReadColumns], batch: int) -> Iterator[list[Array]]:
    if len(readers) == 1:
        return readers[0](batch)
    return ([array for arrays in step for array in arrays] for step in in_step([read(batch) for read in readers]))


def _need(source: Source) -> Need:
    across = source.grid[1].count if source.ndim > 1 else 1
    return Need(source.need.nbytes * across, source.need.what)


class ArrayTable(Table):
    """Vectors and matrices of equally many rows."""

    count: int

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self.count = sources, sources[0].shape[0]
        self.need = sum(map(_need, sources), Need())
        self.resident = any(source.resident for source in sources)

    def sections(self, length: int) -> Iterator[Section]:
        chunked = [source.grid[0] for source in self._sources if not source.resident]
        ruler = max(chunked, key=lambda ruler: ruler.longest, default=None)
        start = 0
        while start < self.count:
            stop = min(start + length, self.count)
            if ruler and stop < self.count:  # end with a chunk: the nearest below, or else this one
                span = ruler.span(ruler.chunk_of(stop))
                stop = span.start if span.start > start else span.stop
            readers = [RowReader(source, start, stop).read for source in self._sources]
            yield Section(partial(_side_by_side, readers), stop - start, start)
            start = stop


class WithValues(Table):
    """A table of known length, and a vector of as many values."""

    def __init__(self, table: Table, values: Source) -> None:
        self._table, self._values = table, values
        self.count, self.dtype, self.need = table.count, values.dtype, table.need + values.need
        self.resident = table.resident or values.resident

    def sections(self, length: int) -> Iterator[Section]:
        start = 0
        for section in self._table.sections(length):
            assert section.count is not None
            values = RowReader(self._values, start, start + section.count)
            yield replace(section, read=partial(_side_by_side, [section.read, values.read]))
            start += section.count


def _converted(read: ReadColumns, convert: Callable[[list[Array]], list[Array]], batch: int) -> Iterator[list[Array]]:
    return map(convert, read(batch))


class Converted(Table):
    """A table whose columns pass through a function."""

    def __init__(self, table: Table, convert: Callable[[list[Array]], list[Array]], dtype: np.dtype[Any] | None = None):
        self._table, self._convert = table, convert
        self.count, self.dtype, self.need, self.resident = table.count, dtype, table.need, table.resident

    def sections(self, length: int) -> Iterator[Section]:
        for section in self._table.sections(length):
            yield replace(section, read=partial(_converted, section.read, self._convert))
