"""Reading tables of pandas, Polars, Arrow and dask. A library is checked for only if the caller has imported it."""

import datetime
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tensor_engine.labels import pd
from tensor_engine.runtime import Collection, Job, Lifetime, Partition, Task
from tensor_engine.sources import is_instance
from tensor_engine.tables import arrow
from tensor_engine.tables.cftime_columns import cftime_as_text, holds_cftime
from tensor_engine.tables.kept_batches import KeptBatch, keep
from tensor_engine.tables.options import Reading
from tensor_engine.tables.pandas_index import PandasIndex, with_stored_index
from tensor_engine.tables.source import (
    BatchRequest,
    FedSource,
    FrameSource,
    Partitions,
    TableSource,
    conformed,
    kept_partition,
    kept_size,
    one_batch,
    sliced,
    whole,
    without_views,
)


def _series(frame: Any, position: int) -> Any:
    """Return the column of a pandas frame at a position. The levels of the index are numbered after the columns."""
    width = frame.shape[1]
    if position < width:
        return frame.iloc[:, position]
    return frame.index.get_level_values(position - width) if frame.index.nlevels > 1 else frame.index


def _column_type_error(name: str, error: Exception) -> TypeError:
    return TypeError(f"The column {name!r} does not fit one Arrow type: {error}. Give it a dtype, as with astype(str).")


def _first_object(values: Any) -> Any:
    """Return the first value that is not missing, if a column holds Python objects, and otherwise None."""
    if not isinstance(values, list | tuple) and str(getattr(values, "dtype", None)) != "object":
        return None
    missing = type(None), float, type(pd.NA), type(pd.NaT)
    return next((each for each in values if not isinstance(each, missing)), None)


def _mixes_dates(values: Any) -> bool:
    """Return whether a column of Python objects mixes dates and datetimes, of which Arrow would keep only the dates."""
    if not isinstance(_first_object(values), datetime.date):
        return False
    kinds = set(map(type, values)) - {type(pd.NaT)}
    return datetime.date in kinds and any(issubclass(kind, datetime.datetime) for kind in kinds)


def _holds_uuids(values: Any) -> bool:
    """Return whether Python objects are UUIDs, which only recent releases of Arrow convert by themselves."""
    return isinstance(_first_object(values), uuid.UUID)


def _convertible(values: Any, kind: Any = None) -> Any:
    """Return a column of values in a form that Arrow converts without loss, to the Arrow type `kind` if that is known.

    This handles lists of NumPy dates, dates mixed with datetimes, UUIDs and cftime's dates.
    """
    if isinstance(values, list | tuple) and set(map(type, values)) - {type(None)} == {np.datetime64}:
        return np.array(values, "datetime64")  # Arrow takes NumPy's days, and mixed units, only in an array.
    if _mixes_dates(values) if kind is None else pa.types.is_timestamp(kind) and datetime.date in map(type, values):
        return [datetime.datetime(*each.timetuple()[:3]) if type(each) is datetime.date else each for each in values]
    if kind == pa.uuid() or _holds_uuids(values):
        stored = pa.array([getattr(each, "bytes", each) for each in values], pa.binary(16), from_pandas=True)
        return pa.ExtensionArray.from_storage(pa.uuid(), stored)
    return cftime_as_text(values)


def _object_type(values: Any) -> Any:
    if holds_cftime(values):
        return pa.string()
    if _holds_uuids(values):
        return pa.uuid()
    return pa.timestamp("us") if _mixes_dates(values) else pa.infer_type(values, from_pandas=True)


def _pandas_schema(frame: Any) -> Any:
    """Return the Arrow schema of a pandas frame, without converting whole columns of objects as Arrow would."""
    schema = pa.Schema.from_pandas(frame.iloc[:0], preserve_index=True)
    for position, field in enumerate(schema):
        if field.type == pa.null() and len(frame):
            values = _series(frame, position).to_numpy()
            try:
                kind = _object_type(values)
            except pa.ArrowException as error:
                raise _column_type_error(field.name, error) from None
            schema = schema.set(position, field.with_type(kind))
    return schema


def _slice_pandas(frame: Any, schema: Any, start: int, length: int, columns: Sequence[str] | None) -> Any:
    rows, fields, arrays = frame.iloc[start : start + length], list(map(schema.field, columns or schema.names)), []
    for field in fields:
        series = _series(rows, schema.get_field_index(field.name))
        kind = field.type if series.dtype == "object" else None
        try:
            array = whole(pa.array(_convertible(series, kind), kind, from_pandas=True, memory_pool=arrow.POOL))
            arrays.append(array if array.type == field.type else arrow.compute.cast(array, field.type))
        except (pa.ArrowException, OverflowError) as error:
            raise _column_type_error(field.name, error) from None
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields, schema.metadata))


def _slice_arrow(table: Any, start: int, length: int, columns: Sequence[str] | None) -> Any:
    rows = (table.select(columns) if columns else table).slice(start, length)
    return conformed(one_batch(rows), without_views(rows.schema))


def _slice_polars(frame: Any, start: int, length: int, columns: Sequence[str] | None) -> Any:
    return one_batch((frame[list(columns)] if columns else frame).slice(start, length).to_arrow())


def _query_batches(query: Any, size: BatchRequest) -> Iterator[Any]:
    query = query.select(list(size.columns)) if size.columns else query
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
    """This source computes each partition of a dask frame once, and keeps its rows for the job."""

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


def with_range_index(table: Any) -> Any:
    """Return an Arrow table with its named pandas RangeIndex, which is only in its metadata, added as a column.

    The table is returned as it is if it has no such index, or if the index does not have one number for each row.
    """
    index = PandasIndex.of(table.schema)
    if index.numbers is None or len(index.numbers) != len(table):
        return table
    numbers = np.arange(index.numbers.start, index.numbers.stop, index.numbers.step)
    return pa.table([*table.columns, numbers], schema=with_stored_index(table.schema, next(iter(index.levels))))


def narrowed(table: Any, reading: Reading) -> Any:
    """Return an in-memory table with only the columns that `reading` asks for, so that the others are never converted.

    A structured array becomes a dict, and a list of dicts becomes a pandas frame. Only dicts and pandas and Polars
    frames lose columns, and any other table is returned as it is.
    """
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    elif isinstance(table, list) and table and all(isinstance(row, Mapping) for row in table):
        table = pd.DataFrame(table, dtype=object)  # pandas would make floats of integers beside a None.
    elif is_instance(table, "polars", "DataFrame", "LazyFrame") and not reading.is_whole:
        reading.check_present(names := table.collect_schema().names(), "the table")
        return table.select(list(map(sys.modules["polars"].selectors.by_name, reading.used(names))))
    is_frame = is_instance(table, "pandas", "DataFrame")
    if reading.is_whole or not (is_frame or isinstance(table, Mapping)):
        return table
    own, levels = (
        list(map(str, table)),
        [str(name) for name in table.index.names if name is not None] if is_frame else [],
    )
    reading.check_present(names := [*own, *(level for level in levels if level not in own)], "the table")
    used = set(reading.used(names))
    if not is_frame:
        return {str(name): each for name, each in table.items() if str(name) in used}
    if odd := [name for name, dtype in table.dtypes.items() if str(name) in used and dtype.kind == "c"]:
        raise TypeError(
            f"The column {odd[0]!r} is complex, which Arrow cannot hold. Build one tensor from its real part and "
            "another from its imaginary part."
        )
    columns = {place: table.iloc[:, place].array for place, name in enumerate(own) if name in used}
    narrow = pd.DataFrame(columns, table.index if used - set(own) else None, copy=False)
    narrow.columns = [own[place] for place in columns]
    return narrow


def frame_source(table: Any) -> TableSource:
    if is_instance(table, "xarray", "Dataset"):
        raise TypeError("The points are an xarray Dataset. Give its to_dataframe() or to_dask_dataframe().")
    if isinstance(table, Mapping | pa.RecordBatch):
        table = pa.table({k: _convertible(v) for k, v in table.items()} if isinstance(table, Mapping) else table)
    if isinstance(table, pa.Table):
        table = with_range_index(table)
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
        # Columns of numbers may share their memory with the caller's NumPy arrays.
        numbers = [column.to_frame() for column in table.iter_columns() if column.dtype.is_numeric()]
        return FrameSource(table.head(1).to_arrow().schema, len(table), partial(_slice_polars, table), numbers)
    if is_instance(table, "polars", "LazyFrame"):
        if tuple(map(int, sys.modules["polars"].__version__.split(".")[:2])) < (1, 37):
            raise ImportError(
                "Reading a LazyFrame needs Polars 1.37 or newer, as earlier ones drop the rows of a query that fails "
                "without an error. Upgrade it, or write the rows with sink_parquet and give the path."
            )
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
