"""The tables of pandas, Polars, Arrow and dask as input. A library is only looked at if the caller has imported it."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from tensor_engine.dense import is_instance
from tensor_engine.runtime import Collection, Job, Lifetime, Partition, Task
from tensor_engine.tables import arrow
from tensor_engine.tables.calendars import cftime_as_text, holds_cftime
from tensor_engine.tables.kept import KeptBatch, keep
from tensor_engine.tables.source import (
    FedSource,
    FrameSource,
    Partitions,
    TableSource,
    Wanted,
    conformed,
    kept_partition,
    kept_size,
    one_batch,
    sliced,
    whole,
    without_views,
)


def _series(frame: Any, position: int) -> Any:
    """The levels of the index follow the columns."""
    width = frame.shape[1]
    if position < width:
        return frame.iloc[:, position]
    return frame.index.get_level_values(position - width) if frame.index.nlevels > 1 else frame.index


def _unfit(name: str, error: Exception) -> TypeError:
    return TypeError(f"The column {name!r} does not fit one Arrow type: {error}. Give it a dtype, as with astype(str).")


def _pandas_schema(frame: Any) -> Any:
    """Arrow would convert each column of objects whole to learn its type."""
    schema = pa.Schema.from_pandas(frame.iloc[:0], preserve_index=True)
    for position, field in enumerate(schema):
        if field.type == pa.null() and len(frame):
            values = _series(frame, position).to_numpy()
            try:
                kind = pa.string() if holds_cftime(values) else pa.infer_type(values, from_pandas=True)
            except pa.ArrowException as error:
                raise _unfit(field.name, error) from None
            schema = schema.set(position, field.with_type(kind))
    return schema


def _slice_pandas(frame: Any, schema: Any, start: int, length: int, columns: Sequence[str] | None) -> Any:
    rows, fields, arrays = frame.iloc[start : start + length], list(map(schema.field, columns or schema.names)), []
    for field in fields:
        series = _series(rows, schema.get_field_index(field.name))
        kind = field.type if series.dtype == "object" else None
        try:
            array = whole(pa.array(cftime_as_text(series), kind, from_pandas=True, memory_pool=arrow.POOL))
            arrays.append(array if array.type == field.type else arrow.compute.cast(array, field.type))
        except (pa.ArrowException, OverflowError) as error:
            raise _unfit(field.name, error) from None
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields, schema.metadata))


def _slice_arrow(table: Any, start: int, length: int, columns: Sequence[str] | None) -> Any:
    rows = (table.select(columns) if columns else table).slice(start, length)
    return conformed(one_batch(rows), without_views(rows.schema))


def _slice_polars(frame: Any, start: int, length: int, columns: Sequence[str] | None) -> Any:
    return one_batch((frame[list(columns)] if columns else frame).slice(start, length).to_arrow())


def _query_batches(query: Any, size: Wanted) -> Iterator[Any]:
    for frame in query.collect_batches(chunk_size=max(1, min(size.rows, size.nbytes // 128)), engine="streaming"):
        yield from frame.to_arrow().to_batches()


def _keep_partition(schema: Any, task: Task, partition: Any) -> list[KeptBatch]:
    frame = partition.inputs[0].value()
    return keep(
        task, sliced(partial(_slice_pandas, frame, schema), 0, len(frame), kept_size(task.memory)), Lifetime.JOB
    )


def _nothing(limit: Any) -> Iterator[Any]:
    return iter(())


class _DaskSource(TableSource):
    """dask computes each partition once."""

    def __init__(self, frame: Any) -> None:
        from dask.dataframe.dispatch import make_meta, meta_nonempty

        self._frame, example = frame, meta_nonempty(make_meta(frame))
        objects = [name for name, dtype in example.dtypes.items() if dtype == "object"]
        schema = _pandas_schema(example.astype(dict.fromkeys(objects, str)))
        # A partition may have more categories than the example.
        widened = (
            field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
            if pa.types.is_dictionary(field.type)
            else field
            for field in schema
        )
        self.schema = pa.schema(widened, schema.metadata)

    def is_kept(self, shares_memory: bool) -> bool:
        return True

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        collection = Collection(self._frame)
        given = [Partition(_nothing, inputs=[collection.chunk([i])]) for i in range(collection.partitions())]
        kept = list(map(kept_partition, job.map("keep the table", partial(_keep_partition, self.schema), given)))
        return lambda length: kept, sum(partition.count for partition in kept)


def frame_source(table: Any) -> TableSource:
    if is_instance(table, "xarray", "Dataset"):
        raise TypeError("The points are an xarray Dataset. Give its to_dataframe() or to_dask_dataframe().")
    if isinstance(table, Mapping | pa.RecordBatch):
        table = pa.table({k: cftime_as_text(v) for k, v in table.items()} if isinstance(table, Mapping) else table)
    if isinstance(table, pa.Table):
        return FrameSource(table.schema, len(table), partial(_slice_arrow, table), table.columns)
    if is_instance(table, "pandas", "DataFrame"):
        # A shallow copy keeps the columns that the frame has now, whichever the caller adds or replaces later.
        table, schema = table.copy(deep=False), _pandas_schema(table)
        columns = [table.index, *(column for _, column in table.items())]
        return FrameSource(schema, len(table), partial(_slice_pandas, table, schema), columns)
    if is_instance(table, "dask.dataframe", "DataFrame"):
        return _DaskSource(table)
    if is_instance(table, "polars", "DataFrame"):
        table = table.clone()  # It shares the columns until one of the frames is changed.
        numbers = [column.to_frame() for column in table.iter_columns() if column.dtype.is_numeric()]  # may be NumPy's
        return FrameSource(table.head(1).to_arrow().schema, len(table), partial(_slice_polars, table), numbers)
    if is_instance(table, "polars", "LazyFrame"):
        if tuple(map(int, sys.modules["polars"].__version__.split(".")[:2])) < (1, 37):
            raise ImportError("Before Polars 1.37, a query that fails just ends. Upgrade it, or give collect().")
        return FedSource(table.collect_schema().to_frame().to_arrow().schema, partial(_query_batches, table))
    if is_instance(table, "pyarrow.dataset", "Dataset"):
        return FedSource(table.schema, lambda size: table.to_batches(batch_readahead=1, fragment_readahead=1))
    if hasattr(table, "__arrow_c_stream__"):
        reader = pa.RecordBatchReader.from_stream(table)
        return FedSource(reader.schema, lambda size: reader)
    raise TypeError(
        f"Cannot read a table from a {type(table).__name__}. Give a pandas, Polars, Arrow or dask table, a dict of "
        "columns, or the path of Parquet or CSV."
    )
