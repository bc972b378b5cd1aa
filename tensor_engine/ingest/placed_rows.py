"""Turning a table's rows into entries: checking their labels, placing them on the axes, and reading their values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensor_engine.errors import CoordinateError
from tensor_engine.labels import missing
from tensor_engine.labels.dictionary import KEY_BYTES
from tensor_engine.labels.table_axes import TableAxis, plain_values
from tensor_engine.model import Array, Block, Field, KeySpace
from tensor_engine.runtime import Job, Partition, Task, TaskShare
from tensor_engine.store import Blocks
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.source import BatchRequest, Partitions, RowPartition, TableSource

#: Placed rows are the result of `TableAxis.place` for each axis, and the columns of the values.
Placed = tuple[list[Any], list[Array]]


class Value(NamedTuple):
    """This names a column of values. If `dtype` is None, only the presence of each value is read."""

    name: str
    dtype: np.dtype[Any] | None


def _missing_value_error(row: str, name: str) -> CoordinateError:
    return CoordinateError(f"{row}: {name!r} is missing. Fill it in, or leave such rows out with skipna=True.")


def _unknown_label_error(row: str, value: Any, axis: TableAxis) -> Exception:
    return (CoordinateError if axis.is_found else UnknownLabelError)(f"{row}: {axis.refusal(value)}")


class UnknownLabelError(CoordinateError, KeyError):
    __str__ = CoordinateError.__str__


@dataclass(frozen=True)
class Layout:
    """A description of the arrays in which the value columns of a table are held.

    Each of `values` has an array of numbers, unless its `dtype` is None. A boolean array follows that says where the
    value is present, if `skipna` is set or there are no numbers.
    """

    values: Sequence[Value]
    skipna: bool

    @property
    def fields(self) -> list[Field]:
        fields = []
        for value in self.values:
            fields += [] if value.dtype is None else [Field(value.dtype)]
            fields += [Field(np.dtype(bool))] * (self.skipna or value.dtype is None)
        return fields

    def columns_of(self, number: int | None) -> tuple[int | None, int | None]:
        """Return which of the arrays in `fields` hold the numbers of value column `number`, and which its presence
        mask.

        Both are indices. Either is None if the column has no such array, and both are if `number` is None.
        """
        if number is None:
            return None, None
        at, has_numbers = len(replace(self, values=self.values[:number]).fields), self.values[number].dtype is not None
        return at if has_numbers else None, at + has_numbers if self.skipna or not has_numbers else None


@dataclass(frozen=True)
class RowPlacer:
    """A converter of a table's rows to a tensor's entries, which finds the position of each label on its axis.

    It raises for a missing value or an unknown label, unless such rows are to be left out.
    """

    axes: Callable[[], Sequence[TableAxis]]
    layout: Layout
    #: This returns the table's `where` function, which describes a row in a message.
    shared_where: Callable[[], Callable[[int], str]]

    def _where(self, row: Any) -> str:
        return self.shared_where()(int(row))

    def _checked(self, batch: Any, start: int) -> tuple[list[Any], list[Any]]:
        """Check a batch of rows for missing or unknown labels, and return a list of axis columns and one of values.

        An axis column has positions if the axis's labels are known, and otherwise the labels. Rows that are skipped or
        dropped are left out. `start` is the number of the batch's first row, for messages.
        """
        axes, wanted, skipna = self.axes(), self.layout.values, self.layout.skipna
        keys = [plain_values(batch.column(axis.dim)) for axis in axes]
        values = [plain_values(batch.column(value.name)) for value in wanted]
        rows: Any = range(len(batch))
        gaps = []
        for axis, array in zip(axes, keys, strict=True):
            if (array.null_count or pa.types.is_floating(array.type)) and (absent := missing(array)).any():
                if not skipna:
                    raise _missing_value_error(self._where(start + absent.argmax()), axis.dim)
                gaps.append(absent)
        if gaps:
            rows = np.flatnonzero(~np.logical_or.reduce(gaps))
            keys = [pc.take(array, rows) for array in keys]
        placed, others = [axis.place(array) for axis, array in zip(axes, keys, strict=True)], []
        for axis, array, found in zip(axes, keys, placed, strict=True):
            if len(rows) and (found.min() < 0 if axis.labels else found.null_count):
                others.append(found < 0 if axis.labels else missing(found))
                if not axis.drops_others:
                    row = int(others[-1].argmax())
                    raise _unknown_label_error(self._where(start + rows[row]), array[row].as_py(), axis)
        if others:
            kept = np.flatnonzero(~np.logical_or.reduce(others))
            placed = [each[kept] if isinstance(each, np.ndarray) else pc.take(each, kept) for each in placed]
            rows = rows[kept] if gaps else kept
        values = values if len(rows) == len(batch) else [pc.take(array, rows) for array in values]
        for value, array in zip(wanted, values, strict=True):
            may_lack = value.dtype is not None and not skipna and (array.null_count or value.dtype.kind == "f")
            if may_lack and (absent := missing(array)).any():
                raise _missing_value_error(self._where(start + rows[absent.argmax()]), value.name)
        return placed, values

    def _columns(self, arrays: Sequence[Any]) -> Iterator[Array]:
        for value, array in zip(self.layout.values, arrays, strict=True):
            if value.dtype is not None:
                whole = pc.coalesce(array, pc.cast(pa.scalar(0), array.type)) if array.null_count else array
                yield whole.to_numpy(zero_copy_only=False)
            if self.layout.skipna or value.dtype is None:
                yield ~missing(array)

    def batches(self, task: Task, partition: RowPartition) -> Iterator[Placed]:
        names = list(
            dict.fromkeys([*(axis.dim for axis in self.axes()), *(value.name for value in self.layout.values)])
        )
        start = partition.start
        wanted = BatchRequest(task.batch((KEY_BYTES + 24) * len(names)), TaskShare.SMALL_BLOCK.of(task.memory), names)
        for batch in partition.read(wanted):
            task.checkpoint()
            task.counts["entries_in"] += len(batch)
            (placed, values), start = self._checked(batch, start), start + len(batch)
            if len(placed[0]):
                yield placed, list(self._columns(values))

    def _blocks(self, space: KeySpace, partition: RowPartition, task: Task) -> Iterator[Block]:
        return (Block(space.encode(*placed), *columns) for placed, columns in self.batches(task, partition))

    def entries(self, space: KeySpace, partitions: Partitions, length: int) -> Iterator[Blocks]:
        """Divide a table into parts of about `length` rows, each of which one task reads as blocks of keys and values.

        A row's key is the cell of `space` that its labels name, so the labels of all axes must be known already.
        """
        return (Partition(partial(self._blocks, space, rows), rows.count) for rows in with_starts(partitions, length))


def with_starts(partitions: Partitions, length: int) -> Iterator[RowPartition]:
    start = 0
    for partition in partitions(length):
        yield replace(partition, start=start)
        start += partition.count


class PreparedTable(TableSource):
    """This is a table whose rows have been counted, and that the tasks of one job can read any number of times."""

    count: int

    def __init__(self, source: TableSource, job: Job) -> None:
        self.source, self.schema, self.need, self.where = source, source.schema, source.need, source.where
        self._partitions, self.count = source.prepare(job)

    def identity(self) -> TableSource:
        return self.source

    def is_kept(self, shares_memory: bool) -> bool:
        return False

    def partitions(self, length: int) -> Iterator[RowPartition]:
        return iter(self._partitions(length))

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        return self.partitions, self.count
