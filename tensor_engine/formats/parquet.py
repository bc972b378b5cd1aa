"""Reads and writes the entries of a tensor as Parquet files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensor_engine.errors import FormatError
from tensor_engine.execute import read_input
from tensor_engine.formats.entries import Entries, Request, declared_shape, named_axes
from tensor_engine.ingest import ColumnReader, Columns, Converted, TableReader, arrow_column, check_numeric
from tensor_engine.model import MAX_AXIS_SIZE, Array
from tensor_engine.runtime import DriverShare, Engine, Job, ScratchDir, Task
from tensor_engine.storage import File
from tensor_engine.tables.choice import LAST, column_names
from tensor_engine.tables.headers import is_series
from tensor_engine.tables.options import Reading, TextOptions
from tensor_engine.tables.pandas_index import is_placeholder, noted
from tensor_engine.tables.parquet import Footer, ParquetSource, read_footers
from tensor_engine.tables.partitions import partition_keys, pick_partitioned
from tensor_engine.tensor import BaseTensor

_SIZES = b"tensor_engine.sizes"  # Under this key, a file's metadata has the size of each column's axis, by name.
_COMPARED_ROWS = 4096  # This many rows are compared to tell whether an index is a copy of a column.
CELLS_ADVICE = "For a table of cells in Parquet, use te.asarray(pandas.read_parquet(path).to_numpy())."


def _source(footers: Sequence[Footer], names: Sequence[str]) -> ParquetSource:
    return ParquetSource(footers, Reading(dict.fromkeys(names, "number"), TextOptions()))


def _repeats_a_column(footer: Footer, level: str) -> bool:
    """Return whether a level of the index is a copy of the column of its name, as after `set_index(drop=False)`."""
    name = footer.index.levels[level]
    if name == level or name in footer.index.levels or name not in footer.schema.names:
        return False
    for partition in TableReader(_source([footer], [name, level]), [name, level], False).partitions(1):
        for column, copy in partition.read(_COMPARED_ROWS):
            return np.array_equal(column, copy)
    return True


def _index_columns(footers: Sequence[Footer]) -> list[str]:
    """Return the names of the levels of the pandas index that some Parquet files have.

    A level that is noted in the metadata but no longer stored is left out, as pandas does. So is a copy of a column.
    """
    first = next((each for each in footers if each.count), footers[0])
    is_range = first.index.numbers is not None and (first.numbers is not None or len(footers) > 1)
    present = {*first.schema.names, *partition_keys(first.file)}
    levels = [level for level in first.index.levels if is_range or level in present]
    if is_range and first.numbers is None:
        return [level for level in levels if not is_placeholder(level)]
    return [level for level in levels if not _repeats_a_column(first, level)]


class _ValueReader(ColumnReader):
    """A reader that refuses missing values. If two value columns follow the coordinates, it makes them complex."""

    def __init__(self, reader: ColumnReader, ndim: int, dtype: np.dtype[Any]) -> None:
        self._reader, self._ndim = reader, ndim
        self.count, self.need, self.dtype = reader.count, reader.need, dtype

    def partitions(self, length: int) -> Iterator[Columns]:
        for each in self._reader.partitions(length):
            yield replace(each, read=partial(_read_checked, each, self._ndim, self.dtype))


def _read_checked(partition: Columns, ndim: int, dtype: Any, batch: int) -> Iterator[list[Array]]:
    start = partition.start
    for columns in partition.read(batch):
        for column in filter(np.ma.is_masked, columns[ndim:]):
            row = start + np.ma.getmaskarray(column).argmax()
            raise FormatError(f"Row {row} of {partition.label}: the value is missing. Drop such rows, or fill them in.")
        start += len(columns[0])
        if len(columns) == ndim + 2:
            values = np.empty(len(columns[0]), dtype)
            values.imag, values.real = columns.pop(), columns.pop()
            columns.append(values)
        yield columns


def open_entries(
    footers: Sequence[Footer], columns: Any, value: Any, ndim: int | None, dims: Sequence[str] | None = None
) -> tuple[ColumnReader, list[str]]:
    """Return a reader of the coordinates and values in some Parquet files, and the names of the coordinate columns.

    `columns` and `value` pick the coordinate and value columns. `ndim` and `dims` are the expected number and names of
    the axes, if those are known.
    """
    first, files = footers[0], [each.file for each in footers]
    index = _index_columns(footers)
    stored = [name for name in first.schema.names if name in index or not is_placeholder(name)]
    if value is LAST and len(stored) == 1 < len(first.schema) - 1 and not (index or partition_keys(first.file)):
        raise FormatError(
            f"{first.file} has one column beside an index whose levels have no names. If those are the "
            "coordinates, name them with rename_axis, and write the file again."
        )
    names, axes, values = pick_partitioned(files, stored, columns, value, ndim, (), dims, index, first.index.written)
    if value is LAST and columns is None and is_series([name for name in stored if name not in index]):
        raise FormatError(
            f"The columns of {first.file} are numbered alike, so they may not be coordinates. {CELLS_ADVICE} "
            "If its last column is the value, give value_column=-1."
        )
    wanted = [names[i] for i in (*axes, *values)]
    source = _source(footers, wanted)
    types = [arrow_column(source.schema.empty_table().column(name)).dtype for name in wanted[len(axes) :]]
    for name, dtype in zip(wanted[len(axes) :], types, strict=True):
        role = "which is the value unless value_column= picks another" if value is LAST else "the value"
        check_numeric(dtype, f"The column {name!r} of {first.file}, {role},")
    reader: ColumnReader = TableReader(source, wanted, False)
    if values:
        reader = _ValueReader(reader, len(axes), np.result_type(*types, *[np.complex64] * (len(values) == 2)))
    return reader, wanted[: len(axes)]


def _largest_indices(ndim: int, task: Task, partition: Columns) -> list[int]:
    """Return the greatest index on each axis. Invalid indices are skipped, and reported when the entries are read."""
    greatest = [-1] * ndim
    for columns in partition.read(task.batch(16 * ndim + 32)):
        task.checkpoint()
        for axis, column in enumerate(map(np.ma.compressed, columns[:ndim])):
            if column.dtype.kind in "iuf" and len(column := column[np.isfinite(column)]):
                greatest[axis] = max(greatest[axis], int(column.max()))
    return greatest


def _shape(footers: Sequence[Footer], names: Sequence[str], bases: Sequence[int], engine: Engine) -> tuple[int, ...]:
    """Find the shape that the indices need, or a larger one if the files' metadata states it. This takes one pass.

    Column statistics would save the pass, but pyarrow ends the process if it is asked for damaged ones.
    """
    reader = TableReader(_source(footers, names), names, False)
    with Job(engine, reader.need) as job:
        scan, partitions = partial(_largest_indices, len(names)), reader.partitions(2**22)
        greatest, _ = read_input(
            job, "measure", reader, scan, partitions, total=reader.count, weigh=lambda each: each.count
        )
    needed = [
        min(max((each[axis] - base + 1 for each in greatest), default=0), MAX_AXIS_SIZE)
        for axis, base in enumerate(bases)
    ]
    notes = ((noted(each.schema, _SIZES), each.file) for each in footers)
    declared = [declared_shape([sizes.get(name) or 0 for name in names], file) for sizes, file in notes]
    return tuple(map(max, needed, *declared))


def _rebased(bases: Sequence[int], columns: list[Array]) -> list[Array]:
    for axis, base in enumerate(bases):
        if base and (kind := columns[axis].dtype.kind) in "iuf":
            columns[axis] = columns[axis].astype(np.float64 if kind == "f" else np.int64) - base
    return columns


def _with_ones(columns: list[Array]) -> list[Array]:
    return [*columns, np.ones(len(columns[0]), np.int64)]


def read(files: Sequence[File], request: Request, engine: Engine, area: ScratchDir) -> Entries:
    request.allow("Parquet", "index_base", "columns", "value_column")
    value = LAST if request.value_column is None else request.value_column
    footers = read_footers(files)
    reader, names = open_entries(footers, request.columns, value, None if request.shape is None else len(request.shape))
    bases = request.bases(len(names)) or (0,) * len(names)
    shape = request.shape or _shape(footers, names, bases, engine)
    entries = Converted(reader, partial(_rebased, bases), reader.dtype)
    entries = Converted(entries, _with_ones, np.dtype(np.int64)) if reader.dtype is None else entries
    return Entries(entries, shape, axes=named_axes(names, request))


def _rows(names: Sequence[str], coords: Array, values: Array) -> Any:
    components = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    return pa.table([np.ascontiguousarray(column) for column in (*coords.T, *components)], list(names))


def _batch(schema: Any, arrays: Sequence[Array]) -> Any:
    return pa.RecordBatch.from_arrays([each.chunk(0) for each in _rows(schema.names, *arrays).columns], schema=schema)


def write(file: File, overwrite: bool, tensor: BaseTensor, engine: Engine) -> None:
    names = column_names(tensor.ndim, tensor.dtype)
    schema = _rows(names, np.empty((0, tensor.ndim), np.int64), np.empty(0, tensor.dtype)).schema
    schema = schema.with_metadata({_SIZES: json.dumps(dict(zip(names, tensor.shape, strict=False)))})
    stream = tensor.blocks(engine=engine)._table(partial(_batch, schema))
    stream._write_parquet(file.location, overwrite, file.options, DriverShare.BOOKKEEPING.of(engine.memory))


def columns_of(file: File) -> list[str]:
    """Return the column names of a Parquet file, including a named pandas RangeIndex, but no unnamed index columns."""
    with file.open() as stream:
        schema = pq.read_schema(stream)
    ranges = [each for each in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict)]
    stored = [name for name in schema.names if not name.startswith(("__index_level_", "__null_dask_index__"))]
    return [str(each["name"]) for each in ranges if each.get("name") is not None] + stored
