"""A caller's table with all of its columns, as partitions of record batches that tasks can read more than once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from tensor_engine.runtime import Job, Lifetime, MinMemory, NotFingerprintable, Partition, TaskShare, grouped
from tensor_engine.tables import arrow
from tensor_engine.tables.kept_batches import KeptBatch, keep

#: So many rows tell how large a table's rows are.
PROBE_ROWS = 256
_SHORT = 2**12  # rows of a batch that is worth joining to the next


@dataclass(frozen=True)
class BatchRequest:
    """What a reader asks for: batches of at most `rows`, and of about `nbytes` at most, with all or some columns."""

    rows: int
    nbytes: int
    columns: Sequence[str] | None = None

    def length(self, example: Any) -> int:
        """That of a batch whose rows are like those of an example."""
        nbytes = sum(
            each.indices.nbytes if pa.types.is_dictionary(each.type) else each.nbytes for each in example.columns
        )
        return max(1, min(self.rows, self.nbytes * max(1, len(example)) // max(1, nbytes)))

    def cut(self, batch: Any) -> Iterator[Any]:
        batch = batch.select(self.columns) if self.columns else batch
        length = self.length(batch)
        return (batch.slice(start, length) for start in range(0, len(batch), length))


#: Consecutive rows. Their count is exact.
RowPartition: TypeAlias = Partition[BatchRequest, Any]
#: Given about how many rows a partition should have, the partitions.
Partitions: TypeAlias = Callable[[int], Iterable[RowPartition]]


def _row(number: int) -> str:
    return f"Row {number}"


class TableSource(ABC):
    schema: Any
    #: The number of rows, if it is known.
    count: int | None = None
    need = MinMemory()
    #: The columns that it reads in place, and that the caller may change.
    borrowed: Sequence[Any] = ()
    #: Names a row by its number, for a message. It can be sent to a worker.
    where: Callable[[int], str] = staticmethod(_row)

    @abstractmethod
    def prepare(self, job: Job) -> tuple[Partitions, int]:
        """The partitions and the number of rows. Rows that tasks could not read twice are first kept."""

    @abstractmethod
    def is_kept(self, shares_memory: bool) -> bool:
        """Whether `prepare` makes a pass over the rows."""

    def partitions(self, length: int) -> Iterator[RowPartition]:
        """Give all the rows without keeping any. They may be in the caller's memory, or readable only once."""
        raise NotImplementedError


def _read_kept(kept: Sequence[KeptBatch], request: BatchRequest) -> Iterator[Any]:
    for each in kept:
        yield from request.cut(each.read())


def kept_partition(kept: Sequence[KeptBatch]) -> RowPartition:
    return Partition(partial(_read_kept, kept), sum(each.count for each in kept))


def kept_size(memory: int) -> BatchRequest:
    """That of the batches that are kept, by a task or a driver with so much memory."""
    return BatchRequest(2**20, TaskShare.BLOCK.of(memory))


def whole(column: Any) -> Any:
    """An array that may be in chunks as one."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks(arrow.POOL)


def one_batch(table: Any) -> Any:
    return pa.RecordBatch.from_arrays(list(map(whole, table.columns)), schema=table.schema)


def conformed(batch: Any, schema: Any) -> Any:
    """With the schema's types. A column that the batch lacks is null."""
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
    """A slice of a column of views keeps all of its text alive, and Arrow cannot filter one."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return pa.schema([field.with_type(plain.get(field.type, field.type)) for field in schema], schema.metadata)


class FedSource(TableSource):
    """Batches that only the driver can draw. `read` is called once, with the size that they should have."""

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
            if count >= _SHORT or nbytes >= size.nbytes // 2:
                yield one_batch(pa.Table.from_batches(short, self.schema))
                short, count, nbytes = [], 0, 0
        if short:
            yield one_batch(pa.Table.from_batches(short, self.schema))
        job.report("keep the table", done, done)

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        task = job.local_task()
        kept = keep(task, self._batches(job, kept_size(task.memory)), Lifetime.JOB)
        return partial(grouped, [kept_partition([each]) for each in kept]), sum(each.count for each in kept)


#: Makes a record batch of the rows of a frame from a start and of a length, with all or some columns.
Slicer: TypeAlias = Callable[[int, int, Sequence[str] | None], Any]


def sliced(slicer: Slicer, start: int, stop: int, request: BatchRequest) -> Iterator[Any]:
    """Each batch's length goes by the rows of the one before."""
    length = request.length(slicer(start, min(PROBE_ROWS, stop - start), request.columns)) if start < stop else 0
    while start < stop:
        batch = slicer(start, min(length, stop - start), request.columns)
        start, length = start + len(batch), request.length(batch)
        yield batch
        del batch


class FrameSource(FedSource):
    """A table in the caller's memory. It reaches a cluster through scratch space."""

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
