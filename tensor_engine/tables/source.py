"""Table sources, which give a caller's table as partitions of record batches that tasks can read more than once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from tensor_engine.runtime import Job, Lifetime, MinMemory, NotFingerprintable, Partition, TaskShare, grouped
from tensor_engine.tables import arrow
from tensor_engine.tables.kept_batches import KeptBatch, keep

#: This many rows are read to estimate the size of a table's rows.
PROBE_ROWS = 256
_MIN_BATCH_ROWS = 2**12  # A batch with fewer rows than this is joined to the next.


@dataclass(frozen=True)
class BatchRequest:
    """A request asks a table for batches of at most `rows` rows and about `nbytes` bytes.

    If `columns` is None, all columns are read.
    """

    rows: int
    nbytes: int
    columns: Sequence[str] | None = None

    def length(self, example: Any) -> int:
        """Return how many rows a batch should have, if they are as large as those of the batch `example`."""
        nbytes = sum(
            each.indices.nbytes if pa.types.is_dictionary(each.type) else each.nbytes for each in example.columns
        )
        return max(1, min(self.rows, self.nbytes * max(1, len(example)) // max(1, nbytes)))

    def cut(self, batch: Any) -> Iterator[Any]:
        batch = batch.select(self.columns) if self.columns else batch
        length = self.length(batch)
        return (batch.slice(start, length) for start in range(0, len(batch), length))


#: A row partition holds consecutive rows. If it has a count, that is exact.
RowPartition: TypeAlias = Partition[BatchRequest, Any]
#: Such a function takes the approximate number of rows in a partition, and returns the partitions.
Partitions: TypeAlias = Callable[[int], Iterable[RowPartition]]


def _row(number: int) -> str:
    return f"Row {number}"


class TableSource(ABC):
    schema: Any
    #: This is the number of rows, if it is known.
    count: int | None = None
    need = MinMemory()
    #: The source reads these columns in place, so it would see any change that the caller makes to them.
    borrowed: Sequence[Any] = ()
    #: This function describes a row by its number, for a message. It can be sent to a worker.
    where: Callable[[int], str] = staticmethod(_row)

    @abstractmethod
    def prepare(self, job: Job) -> tuple[Partitions, int]:
        """Make the table readable, more than once, by the tasks of `job`. Return a function and the number of rows.

        The function takes a number of rows, and divides the table into partitions of about that length where it can.
        Rows that tasks could not reach or read twice are first copied to memory or scratch space.
        """

    @abstractmethod
    def is_kept(self, shares_memory: bool) -> bool:
        """Return whether `prepare` has to copy the rows first. `shares_memory` says that tasks run in this process."""

    def partitions(self, length: int) -> Iterator[RowPartition]:
        """Yield all rows in partitions of about `length` rows, without keeping a copy.

        The partitions may refer to the caller's memory, or be readable only once. A source that can be read only
        through `prepare` raises NotImplementedError.
        """
        raise NotImplementedError


def _read_kept(kept: Sequence[KeptBatch], request: BatchRequest) -> Iterator[Any]:
    for each in kept:
        yield from request.cut(each.read())


def kept_partition(kept: Sequence[KeptBatch]) -> RowPartition:
    return Partition(partial(_read_kept, kept), sum(each.count for each in kept))


def kept_size(memory: int) -> BatchRequest:
    """Return the limits on the rows and bytes of a batch that is copied for later use, under the budget `memory`."""
    return BatchRequest(2**20, TaskShare.BLOCK.of(memory))


def whole(column: Any) -> Any:
    """Return an Arrow column as one array, joining its chunks if it has any."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks(arrow.POOL)


def one_batch(table: Any) -> Any:
    return pa.RecordBatch.from_arrays(list(map(whole, table.columns)), schema=table.schema)


def conformed(batch: Any, schema: Any) -> Any:
    """Return a batch with the columns and types of `schema`. A column that the batch lacks is null."""
    if batch.schema.equals(schema):
        return batch
    columns = [
        arrow.compute.cast(batch.column(field.name), field.type)
        if field.name in batch.schema.names
        else pa.nulls(len(batch), field.type, arrow.POOL)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def without_views(schema: Any) -> Any:
    """Return the schema with string and binary views replaced by the plain types.

    A slice of a column of views keeps all of its text alive, and Arrow cannot filter such a column.
    """
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return pa.schema([field.with_type(plain.get(field.type, field.type)) for field in schema], schema.metadata)


class FedSource(TableSource):
    """A table that only the calling process can read, such as a stream, and whose rows are copied for tasks to use.

    `read` is called once, with the wanted size of a batch, and returns the Arrow record batches.
    """

    def __init__(self, schema: Any, read: Callable[[BatchRequest], Iterable[Any]]) -> None:
        self.schema, self._read = without_views(schema), read

    def identity(self) -> Any:
        raise NotFingerprintable("a stream of rows, which may be others each time")

    def is_kept(self, shares_memory: bool) -> bool:
        return True

    def _short_batches(self, request: BatchRequest) -> Iterator[Any]:
        for batch in self._read(request):
            yield from request.cut(batch)

    def partitions(self, length: int) -> Iterator[RowPartition]:
        yield Partition(self._short_batches)

    def _batches(self, job: Job, size: BatchRequest) -> Iterator[Any]:
        short: list[Any] = []
        count = nbytes = done = 0
        for batch in self._short_batches(size):
            job.report("keep the table", done := done + len(batch), self.count)
            short.append(batch := conformed(batch, self.schema))
            count, nbytes = count + len(batch), nbytes + batch.nbytes
            if count >= _MIN_BATCH_ROWS or nbytes >= size.nbytes // 2:
                yield one_batch(pa.Table.from_batches(short, self.schema))
                short, count, nbytes = [], 0, 0
        if short:
            yield one_batch(pa.Table.from_batches(short, self.schema))
        job.report("keep the table", done, done)

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        task = job.local_task()
        kept = keep(task, self._batches(job, kept_size(task.memory)), Lifetime.JOB)
        return partial(grouped, [kept_partition([each]) for each in kept]), sum(each.count for each in kept)


#: A slicer makes a record batch from a frame, given the first row, the number of rows, and the columns or None for all.
Slicer: TypeAlias = Callable[[int, int, Sequence[str] | None], Any]


def sliced(slicer: Slicer, start: int, stop: int, request: BatchRequest) -> Iterator[Any]:
    """Yield the rows of a frame from `start` to `stop` as Arrow batches of the size that `request` asks for.

    ``slicer(start, length, columns)`` makes one batch. The size of a row is estimated from the batch before.
    """
    length = request.length(slicer(start, min(PROBE_ROWS, stop - start), request.columns)) if start < stop else 0
    while start < stop:
        batch = slicer(start, min(length, stop - start), request.columns)
        start, length = start + len(batch), request.length(batch)
        yield batch
        del batch


class FrameSource(FedSource):
    """This source reads a table in the caller's memory. A cluster's workers get its rows through scratch space."""

    count: int

    def __init__(self, schema: Any, count: int, slicer: Slicer, borrowed: Sequence[Any]) -> None:
        super().__init__(schema, partial(sliced, slicer, 0, count))
        self.count, self._slicer, self.borrowed = count, slicer, borrowed

    def identity(self) -> Any:
        return self.schema, self.count, self._slicer

    def is_kept(self, shares_memory: bool) -> bool:
        return not shares_memory

    def partitions(self, length: int) -> Iterator[RowPartition]:
        for start in range(0, self.count, length):
            stop = min(start + length, self.count)
            yield Partition(partial(sliced, self._slicer, start, stop), stop - start)

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        return (self.partitions, self.count) if job.shares_memory else super().prepare(job)
