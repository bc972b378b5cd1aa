"""The TableStream class, a job whose results are rows."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter, call
from typing import Any

from tensor_engine.errors import CorruptionError, UsageError, import_extra
from tensor_engine.execute import Flow, open_entries_of
from tensor_engine.plan import Node, SinkKind, explanation
from tensor_engine.runtime import (
    MIN_PARTITION,
    NO_ORIGIN,
    DriverShare,
    Engine,
    Fingerprints,
    Job,
    Lifetime,
    Partition,
    ScratchDir,
    Task,
    TaskShare,
    grouped,
    kept_output,
)
from tensor_engine.storage import StorageOptions, as_file, check_replaceable
from tensor_engine.store import LONGEST_SCAN
from tensor_engine.tables.pandas_index import is_placeholder
from tensor_engine.tensor.one_use import USED, OneUse


class RowPlan:
    """Supplies the rows of a `TableStream`, by computing a lazy node whose output is Arrow record batches."""

    def __init__(self, node: Node, schema: Any) -> None:
        self._node = node
        #: This is the schema of the batches. It may have columns for a frame's unnamed index, which only pandas gets.
        self.schema = schema

    def explanation(self, engine: Engine) -> str:
        return explanation(self._node, engine)

    def partitions(self, job: Job, as_given: bool) -> tuple[Iterable[Partition[Task, Any]], int | None]:
        """Start computing the rows, and return them as parts that tasks can read, with an estimated row count.

        Each part yields record batches. Any work that must come first, such as a sort, is done here. `as_given` asks
        for one part for each chunk of an input that is in dask; only `EntryRows` needs to act on it.
        """
        rows = Flow.of(open_entries_of(job, self._node, SinkKind.ORDERED))
        return rows.cut(job, LONGEST_SCAN), rows.count


def _max_held(job: Job) -> int:
    """Return how many bytes of finished rows one task may keep in memory until the caller takes them.

    Without a limit, one long Parquet row group could take all the memory for results. Under a small budget the limit is
    lower, as Arrow's allocator keeps many pages for itself.
    """
    return job.result_bytes() // (1 if job.budget >= 2**27 else 8)


def _keep(scratch: ScratchDir | None, maximum: int, task: Task, partition: Partition[Task, Any]) -> Any:
    from tensor_engine.tables.kept_batches import keep

    return keep(task, partition.read(task), Lifetime.TRANSIT, scratch, maximum)


def _take_batches(job: Job, kept: list[Any]) -> Iterator[Any]:
    kept.reverse()
    while kept:  # Each batch's room is free again as soon as it has been taken.
        job.check_running()
        job.counts["entries_out"] += kept[-1].count
        yield kept[-1].read()
        kept.pop().delete()


def _batches(job: Job, rows: RowPlan, phase: str, *, paced: bool) -> Generator[Any, None, None]:
    with job:
        job.check_running()
        partitions, total = rows.partitions(job, False)
        keep = partial(_keep, None, _max_held(job))
        for kept in job.map(phase, keep, partitions, total=total, weigh=attrgetter("count"), paced=paced):
            yield from _take_batches(job, kept)
        if paced:
            job.check_watches()


def _row_groups(job: Job, rows: RowPlan, phase: str, schema: Any) -> Generator[Any, None, None]:
    """Compute `rows`, encode them as Parquet with `schema`, and yield the bytes of each row group in order.

    `phase` names this step of the job.
    """
    from tensor_engine.tables.parquet_output import encode_row_groups

    job.check_running()
    partitions, total = rows.partitions(job, False)
    group_bytes = min(DriverShare.SMALL_BLOCK.of(job.budget), TaskShare.OUTPUT.of(job.memory))
    # A row group lies within one partition, so very short partitions are joined.
    partitions = grouped(partitions, min(MIN_PARTITION, group_bytes // (16 * len(schema))))
    encode = partial(encode_row_groups, schema, group_bytes, 0 if job.is_keeping else _max_held(job))
    for groups in job.map(phase, encode, partitions, total=total, weigh=attrgetter("count"), paced=True):
        groups.reverse()
        while groups:
            job.check_running()
            job.counts["entries_out"] += groups[-1].count
            yield groups[-1].take(is_needed_again=job.is_keeping)
            groups.pop()
    job.check_watches()


def _only_columns(schema: Any, batches: Iterator[Any]) -> Generator[Any, None, None]:
    """Yield each Arrow record batch of `batches` without the columns that `schema` lacks."""
    for batch in batches:
        is_whole = batch.num_columns == len(schema)
        yield batch if is_whole else batch.select(schema.names).replace_schema_metadata(schema.metadata)
        del batch


def _frame(schema: Any, batches: Iterable[Any]) -> Any:
    import pyarrow as pa

    return pa.Table.from_batches(batches, schema).to_pandas(use_threads=False)


def _load_frame(schema: Any, kept: Sequence[Any]) -> Any:
    try:
        return _frame(schema, [each.read() for each in kept])
    except CorruptionError:
        if any(kept[0].content.storage.walk("")):
            raise
        raise UsageError(
            "This dask DataFrame reads from scratch space that is gone, as it is once its engine is closed. "
            "Compute or save the frame before the engine closes."
        ) from None


class TableStream(OneUse):
    """The rows of a result as Arrow record batches, which are computed as you take them.

    A table stream does nothing until it is used. You can use it once, by iterating over it, by calling one of its
    methods, or by passing it to a library that reads Arrow streams, such as DuckDB or Polars. No batch is empty. The
    stream's scratch space is removed when it ends, fails or is closed.

    Examples
    --------
    >>> table = te.sorted_coords([[1, 0], [0, 1], [1, 0]], (2, 2)).to_table()
    >>> [batch.to_pydict() for batch in table]
    [{'dim_0': [0, 1], 'dim_1': [1, 0]}]
    """

    def __init__(self, engine: Engine, rows: RowPlan, phase: str, same_as: OneUse | None = None) -> None:
        super().__init__(engine, same_as)
        self._rows, self._phase = rows, phase

    @property
    def schema(self) -> Any:
        """The Arrow schema of the batches."""
        from tensor_engine.tables.output_columns import without_columns

        schema = self._rows.schema
        return without_columns(schema, names) if (names := list(filter(is_placeholder, schema.names))) else schema

    def explain(self) -> None:
        """Print the steps that the stream takes, with its passes, sorts and scratch space. This does not use it up."""
        print(self._rows.explanation(self._engine))

    def _with_index(self, paced: bool = True) -> Generator[Any, None, None]:
        return _batches(self._open(), self._rows, self._phase, paced=paced)

    def _items(self, paced: bool = True) -> Generator[Any, None, None]:
        return _only_columns(self.schema, self._with_index(paced))

    def collect(self) -> Any:
        """Run the job, and return all the rows as an Arrow table in memory."""
        import pyarrow as pa

        return pa.Table.from_batches(list(self._items(paced=False)), self.schema)

    def to_pandas(self) -> Any:
        """Run the job, and return all the rows as a pandas DataFrame. Rows that came from a frame keep its index."""
        import_extra("pandas", "xarray")
        return _frame(self._rows.schema, list(self._with_index(paced=False)))

    def to_parquet(self, path: Any, *, overwrite: bool = False, storage_options: StorageOptions = None) -> None:
        """Write the rows to a path or URL, which must be new unless `overwrite`.

        The result is one file, or a folder of files if one footer would not fit the budget.
        """
        self._write_parquet(path, overwrite, storage_options, DriverShare.BLOCK.of(self._engine.memory))

    def _write_parquet(self, path: Any, overwrite: bool, options: StorageOptions, footer_bytes: int) -> None:
        from tensor_engine.tables.parquet_output import write_parquet

        journal, file, schema = self._engine._journal, as_file(path, options), self.schema
        fingerprints = Fingerprints(journal.files_read if journal else None)
        origin = fingerprints.origin(self._rows, "parquet") if journal else NO_ORIGIN
        with kept_output(self._engine, path, options, overwrite, origin) as output:
            if output.is_written:
                self._open().close()
                return
            check_replaceable(file, ".parquet", output.overwrite)  # A refusal does not use the stream up.
            with self._open() as job, job.keeping(origin) as work:
                job.fingerprints = fingerprints
                with closing(_row_groups(job, self._rows, self._phase, schema)) as groups:
                    write_parquet(file, schema, groups, footer_bytes, output.overwrite)
                if work:
                    work.finish([])

    def to_dask(self) -> Any:
        """Run the job, and return a dask DataFrame that reads from scratch space.

        That space is kept until the engine closes. If the input was in dask, the frame has the same partitions.
        """
        import_extra("pandas", "xarray")
        import dask.dataframe
        from dask.dataframe.utils import clear_known_categories

        with self._open() as job:
            partitions, total = self._rows.partitions(job, True)
            keep = partial(_keep, area := job.new_scratch(), -1)
            kept = list(job.map(self._phase, keep, partitions, total=total, weigh=attrgetter("count")))
            job.hand_over(area)
            job.engine._kept.append(area)
            job.counts["entries_out"] += sum(each.count for some in kept for each in some)
        schema = self._rows.schema
        loaders = [partial(_load_frame, schema, some) for some in kept or [[]]]
        meta = clear_known_categories(_frame(schema, []))
        return dask.dataframe.from_map(call, loaders, meta=meta, label="table", enforce_metadata=False)

    def _deferred_batches(self) -> Generator[Any, None, None]:
        yield from self

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Export the rows as an Arrow stream. Work starts at the first batch, as some readers want only the schema."""
        import pyarrow as pa

        if self._unused.locked():
            raise UsageError(USED)
        return pa.RecordBatchReader.from_batches(self.schema, self._deferred_batches()).__arrow_c_stream__(
            requested_schema
        )
