"""Parquet files as tables."""

import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tensor_engine.errors import FormatError
from tensor_engine.formats.entries import Entries, Request, declared_shape, named_axes
from tensor_engine.ingest import Columns, Converted, Table, arrow_column, check_numeric
from tensor_engine.model import MAX_AXIS_SIZE, Array
from tensor_engine.notes import warn
from tensor_engine.runtime import Engine, Job, MinMemory, Partition, Task
from tensor_engine.storage import File
from tensor_engine.storage.damage import decoding
from tensor_engine.tables.choice import LAST, column_names
from tensor_engine.tables.headers import is_series
from tensor_engine.tables.names import folded
from tensor_engine.tables.pandas_index import PandasIndex, is_placeholder, noted
from tensor_engine.tables.parquet import FOOTER_BYTES, PAGE_BYTES, opened
from tensor_engine.tables.partitions import partition_keys, pick_partitioned
from tensor_engine.tensor import SparseTensor

# Arrow's allocator keeps tens of megabytes of freed pages. A task whose batches are short has no room for those, and
# has them given back after every few batches.
_SHORT_BATCH, _TIDY_BATCHES = 2**16, 8
_SIZES = b"tensor_engine.sizes"  # in a file's metadata: the size of the axis of each column, by name
_COMPARED_ROWS = 4096  # to tell whether an index is a copy of a column
CELLS_ADVICE = "For a table of cells in Parquet, use te.asarray(pandas.read_parquet(path).to_numpy())."

#: Where a column comes from: the name that it has in the file, the numbers of a RangeIndex, or one key for all rows.
_Source: TypeAlias = str | range | Array


@dataclass(frozen=True)
class _Part:
    """What is kept of a file's footer."""

    file: File
    #: The columns that the file holds. Parts whose schemas are equal share one.
    schema: Any
    index: PandasIndex
    #: The number of rows in each row group.
    lengths: list[int]
    footer_bytes: int

    @property
    def count(self) -> int:
        return sum(self.lengths)


def _parts(files: Sequence[File]) -> list[_Part]:
    parts: list[_Part] = []
    for file in files:
        with opened(file) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
            lengths = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            is_same = parts and schema.equals(parts[-1].schema, check_metadata=True)
            described = (parts[-1].schema, parts[-1].index) if is_same else (schema, PandasIndex.of(schema))
            parts.append(_Part(file, *described, lengths, len(lengths) * metadata.num_columns * FOOTER_BYTES))
    return parts


def _row_numbers(parts: Sequence[_Part]) -> list[range | None]:
    """Each file's stretch of a named RangeIndex. None where the range no longer fits the rows.

    Arrow notes the whole range in every file when it splits a table. In partitions, the rows have been reordered.
    """
    whole, starts = parts[0].index.numbers, list(itertools.accumulate((part.count for part in parts), initial=0))
    if whole and len(whole) == starts[-1] and all(part.index.numbers == whole for part in parts):
        is_in_order = len({part.file.folders for part in parts}) == 1
        return [whole[start:stop] if is_in_order else None for start, stop in itertools.pairwise(starts)]
    return [part.index.numbers if len(part.index.numbers or ()) == part.count else None for part in parts]


def _repeats_a_column(part: _Part, level: str, numbers: range | None) -> bool:
    """Whether a level of the index is a copy of the column whose name it has, as after `set_index(drop=False)`."""
    name = part.index.levels[level]
    if name == level or name in part.index.levels or name not in part.schema.names:
        return False
    sources: list[_Source] = [name, level if numbers is None else numbers]
    with closing(_read(part.file, range(len(part.lengths)), 0, sources, 0, _COMPARED_ROWS)) as batches:
        return all(np.array_equal(column, copy) for column, copy in itertools.islice(batches, 1))


def _index_columns(parts: Sequence[_Part], numbers: Sequence[range | None]) -> list[str]:
    """The named levels of the index. pandas passes over those that are noted but are no longer there."""
    part, first = next(
        ((part, each) for part, each in zip(parts, numbers, strict=True) if part.count), (parts[0], None)
    )
    is_range = part.index.numbers is not None and (first is not None or not part.count or len(parts) > 1)
    present = {*part.schema.names, *partition_keys(part.file)}
    levels = [level for level in part.index.levels if is_range or level in present]
    if is_range and first is None:
        return [level for level in levels if not is_placeholder(level)]
    return [level for level in levels if not _repeats_a_column(part, level, first)]


def _source(part: _Part, numbers: range | None, name: str) -> _Source:
    stored = part.schema.names
    found = [each for each in stored if each == name] or [each for each in stored if folded(each) == folded(name)]
    if len(found) == 1:
        return found[0]
    if not found and name in (keys := partition_keys(part.file)):
        return np.array(keys[name], object if isinstance(keys[name], str) else None)
    if not found and part.index.numbers is not None and name in part.index.levels:
        if numbers is None and part.count:
            raise FormatError(
                f"The index {name!r} of {part.file} was written as a range, which does not fit the file's rows. "
                "Write the table again with index=True, or leave the index out with columns=."
            )
        return numbers or range(0)
    raise FormatError(f"{part.file} has no single column {name!r}. Give files with the same columns.")


def _column(source: _Source, rows: Any, start: int) -> Array:
    if isinstance(source, str):
        return arrow_column(rows.column(source))
    if isinstance(source, range):
        return source.start + source.step * np.arange(start, start + len(rows))
    return np.full(len(rows), source)


def _read(
    file: File, groups: Sequence[int], start: int, sources: Sequence[_Source], parts: int, batch: int
) -> Generator[list[Array], None, None]:
    """The last `parts` columns hold the value."""
    with opened(file) as parquet:
        stop = start + sum(parquet.metadata.row_group(group).num_rows for group in groups)
        names = list(dict.fromkeys(source for source in sources if isinstance(source, str)))
        for number, rows in enumerate(parquet.iter_batches(batch, groups, names, use_threads=False), 1):
            if batch < _SHORT_BATCH and number % _TIDY_BATCHES == 0:
                pa.default_memory_pool().release_unused()
            columns = [_column(source, rows, start) for source in sources]
            for column in filter(np.ma.is_masked, columns[len(columns) - parts :]):
                row = start + np.ma.getmaskarray(column).argmax()
                raise FormatError(f"Row {row} of {file}: the value is missing. Drop such rows, or fill them in.")
            start += len(rows)
            if parts == 2:
                values = np.empty(len(rows), np.result_type(*columns[-2:], np.complex64))
                values.imag, values.real = columns.pop(), columns.pop()
                columns.append(values)
            yield columns
        if start != stop:
            raise ValueError("it holds another number of rows than it declares")
    pa.default_memory_pool().release_unused()


class ParquetTable(Table):
    """One or more files with the same columns. A partition is some row groups of one file.

    `value` and `dims` are as in `pick_columns`.
    """

    count: int

    def __init__(
        self,
        files: Sequence[File],
        columns: Sequence[Any] | None,
        value: Any,
        ndim: int | None,
        dims: Sequence[str] | None = None,
    ) -> None:
        parts = _parts(files)
        numbers, first = _row_numbers(parts), parts[0]
        with decoding(f"{first.file} as Parquet"):
            index = _index_columns(parts, numbers)
            stored = [name for name in first.schema.names if name in index or not is_placeholder(name)]
        if value is LAST and len(stored) == 1 < len(first.schema) - 1 and not (index or partition_keys(first.file)):
            raise FormatError(
                f"{first.file} has one column beside an index whose levels have no names. If those are the "
                "coordinates, name them with rename_axis, and write the file again."
            )
        names, axes, values = pick_partitioned(
            files, stored, columns, value, ndim, (), dims, index, first.index.written
        )
        wanted, self.ndim = [names[i] for i in (*axes, *values)], len(axes)
        if value is LAST and columns is None and is_series([name for name in stored if name not in index]):
            warn(
                f"{first.file} is read as coordinates, but its columns are numbered alike. {CELLS_ADVICE} "
                "If its last column is the value, name it with value_column=."
            )
        self.names = wanted[: self.ndim]
        self._files: list[tuple[File, list[_Source], list[int]]] = []
        #: For each file, each axis's size as `write` noted it, or None.
        self.sizes = [[noted(part.schema, _SIZES).get(name) for name in wanted[: self.ndim]] for part in parts]
        types = set()
        for part, each in zip(parts, numbers, strict=True):
            sources = [_source(part, each, name) for name in wanted]
            self._files.append((part.file, sources, part.lengths))
            for name, source in zip(wanted[self.ndim :], sources[self.ndim :], strict=True):
                with decoding(f"{part.file} as Parquet"):
                    dtype = _column(source, part.schema.empty_table(), 0).dtype
                role = "which is the value unless value_column= picks another" if value is LAST else "the value"
                check_numeric(dtype, f"The column {name!r} of {part.file}, {role},")
                types.add(dtype)
        self.count = sum(part.count for part in parts)
        if types:
            self.dtype = np.result_type(*types, *[np.complex64] * (len(values) == 2))
        longest = max((length for part in parts for length in part.lengths), default=0)
        self.need = MinMemory(len(wanted) * min(PAGE_BYTES, 16 * longest), f"a page of each column of {files[0]}")
        most = max(parts, key=lambda part: part.footer_bytes)
        footer = f"the footer of {most.file}, with its {len(most.lengths):,} row groups,"
        self.need += MinMemory(most.footer_bytes, footer, "write fewer of them")

    def partitions(self, length: int, with_values: bool = True) -> Iterator[Columns]:
        for file, sources, lengths in self._files:
            sources = sources if with_values else sources[: self.ndim]
            groups: list[int] = []
            start = count = 0
            for number, rows in enumerate(lengths):
                groups.append(number)
                count += rows
                if number + 1 == len(lengths) or count + lengths[number + 1] > length:
                    read = partial(_read, file, groups, start, sources, len(sources) - self.ndim)
                    yield Partition(read, count, start, str(file))
                    groups, start, count = [], start + count, 0


def _largest_indices(ndim: int, task: Task, partition: Columns) -> list[int]:
    """What is not a valid index is passed over here, and reported when the entries are read."""
    greatest = [-1] * ndim
    for columns in partition.read(task.batch(16 * ndim + 32)):
        task.checkpoint()
        for axis, column in enumerate(map(np.ma.compressed, columns[:ndim])):
            if column.dtype.kind in "iuf" and len(column := column[np.isfinite(column)]):
                greatest[axis] = max(greatest[axis], int(column.max()))
    return greatest


def _shape(table: ParquetTable, bases: Sequence[int], engine: Engine, label: str) -> tuple[int, ...]:
    """What the indices need, or more where the files note it.

    Column statistics would save this pass, but pyarrow ends the process if it is asked for damaged ones.
    """
    with Job(engine, table.need) as job, job.resuming(table):
        scan, partitions = partial(_largest_indices, table.ndim), table.partitions(2**22, with_values=False)
        greatest = job.kept_map("measure", scan, partitions, total=table.count, weigh=lambda each: each.count)
    needed = [
        min(max((each[axis] - base + 1 for each in greatest), default=0), MAX_AXIS_SIZE)
        for axis, base in enumerate(bases)
    ]
    declared = [declared_shape([size or 0 for size in sizes], label) for sizes in table.sizes]
    return tuple(map(max, needed, *declared))


def _rebased(bases: Sequence[int], columns: list[Array]) -> list[Array]:
    for axis, base in enumerate(bases):
        if base and (kind := columns[axis].dtype.kind) in "iuf":
            columns[axis] = columns[axis].astype(np.float64 if kind == "f" else np.int64) - base
    return columns


def _with_ones(columns: list[Array]) -> list[Array]:
    return [*columns, np.ones(len(columns[0]), np.int64)]


def read(files: Sequence[File], request: Request, engine: Engine) -> Entries:
    request.allow("Parquet", "index_base", "columns", "value_column")
    value = LAST if request.value_column is None else request.value_column
    table = ParquetTable(files, request.columns, value, None if request.shape is None else len(request.shape))
    bases = request.bases(table.ndim) or (0,) * table.ndim
    shape = request.shape or _shape(table, bases, engine, str(files[0]))
    entries = Converted(table, partial(_rebased, bases), table.dtype)
    entries = Converted(entries, _with_ones, np.dtype(np.int64)) if table.dtype is None else entries
    return Entries(entries, shape, axes=named_axes(table.names, request))


def _rows(names: Sequence[str], coords: Array, values: Array) -> Any:
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    return pa.table([np.ascontiguousarray(column) for column in (*coords.T, *parts)], list(names))


def _batch(schema: Any, arrays: Sequence[Array]) -> Any:
    return pa.RecordBatch.from_arrays([each.chunk(0) for each in _rows(schema.names, *arrays).columns], schema=schema)


def write(file: File, overwrite: bool, tensor: SparseTensor, engine: Engine) -> None:
    names = column_names(tensor.ndim, tensor.dtype)
    schema = _rows(names, np.empty((0, tensor.ndim), np.int64), np.empty(0, tensor.dtype)).schema
    schema = schema.with_metadata({_SIZES: json.dumps(dict(zip(names, tensor.shape, strict=False)))})
    table = tensor.blocks(engine=engine)._table(partial(_batch, schema))
    table._write_parquet(file.location, overwrite, file.options, engine.memory // 4)
