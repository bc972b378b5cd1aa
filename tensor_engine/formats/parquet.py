"""Parquet files as tables."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensor_engine.blocks import Block, exact_batches
from tensor_engine.errors import BudgetError, FormatError
from tensor_engine.formats.columns import LAST, column_names, folded, pick_columns
from tensor_engine.formats.entries import Entries, Request, declared_shape, decoding
from tensor_engine.keys import Array
from tensor_engine.keys.space import MAX_AXIS_SIZE
from tensor_engine.runtime import Engine, Job, Need, Task, format_size
from tensor_engine.sparse import SparseTensor
from tensor_engine.storage import File
from tensor_engine.streams import Section, Table, arrow_column, check_numeric
from tensor_engine.streams.tables import Converted

_BUFFER = 2**16  # with a buffer, a row group is read page by page and not whole
_PAGE_BYTES = 3 * 2**20  # a column's page, as stored and decoded, and its dictionary, at writers' default sizes
_FOOTER_BYTES = 1200, 1400  # for each column of each row group, while a file is read and while it is written
# Arrow's allocator keeps tens of megabytes of freed pages. A task whose batches are short has no room for those, and
# has them given back after every few batches.
_SHORT_BATCH, _TIDY_BATCHES = 2**16, 8
_SIZES = b"tensor_engine.sizes"  # in a file's metadata: the size of the axis of each column, by name
_GROUP = 2**20  # the most rows that are written as a group


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.open() as stream, decoding(f"{file} as Parquet"):
        yield pq.ParquetFile(
            file.path or stream, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True
        )


def _noted(schema: Any, key: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads((schema.metadata or {})[key]))
    except (KeyError, TypeError, ValueError):
        return {}


def _column_names(schema: Any) -> list[str]:
    """Without the columns in which pandas keeps an unnamed index."""
    indexes = _noted(schema, b"pandas").get("index_columns", [])
    return [name for name in schema.names if not (name in indexes and name.startswith("__index_level_"))]


def _read(
    file: File, groups: Sequence[int], start: int, names: Sequence[str], parts: int, batch: int
) -> Iterator[list[Array]]:
    """The last `parts` columns hold the value."""
    with _opened(file) as parquet:
        stop = start + sum(parquet.metadata.row_group(group).num_rows for group in groups)
        batches = parquet.iter_batches(batch, groups, list(dict.fromkeys(names)), use_threads=False)
        for number, rows in enumerate(batches, 1):
            if batch < _SHORT_BATCH and number % _TIDY_BATCHES == 0:
                pa.default_memory_pool().release_unused()
            columns = [arrow_column(rows.column(name)) for name in names]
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
    """One or more files with the same columns. A section is some row groups of one file.

    `value` is as in `pick_columns`.
    """

    count: int

    def __init__(self, files: Sequence[File], columns: Sequence[Any] | None, value: Any, ndim: int | None) -> None:
        self._files: list[tuple[File, list[str], list[int]]] = []
        #: For each file, each axis's size as `write` noted it, or None.
        self.sizes: list[list[Any]] = []
        types, largest, footer = set(), 0, Need()
        for file in files:
            with _opened(file) as parquet:
                schema, metadata = parquet.schema_arrow, parquet.metadata
                groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
                names = _column_names(schema)
                if not self._files:
                    axes, values = pick_columns(names, columns, value, ndim, str(file))
                    wanted, self.ndim = [names[i] for i in (*axes, *values)], len(axes)
                spelled = {folded(name): name for name in names}
                chosen = [name if name in names else spelled.get(folded(name), name) for name in wanted]
                if missing := [name for name in chosen if names.count(name) != 1]:
                    raise FormatError(f"{file} has no single column {missing[0]!r}. Give files with the same columns.")
                self._files.append((file, chosen, [group.num_rows for group in groups]))
                self.sizes.append([_noted(schema, _SIZES).get(name) for name in chosen[: self.ndim]])
                largest = max(largest, *(group.num_rows for group in groups), 0)
                if (nbytes := len(groups) * metadata.num_columns * _FOOTER_BYTES[0]) > footer.nbytes:
                    footer = Need(
                        nbytes, f"the footer of {file}, with its {len(groups):,} row groups,", "write fewer of them"
                    )
                for name in chosen[self.ndim :]:
                    dtype = arrow_column(pa.array([], schema.field(name).type)).dtype
                    check_numeric(dtype, f"The column {name!r} of {file}, which would be the value,")
                    types.add(dtype)
        self.axis_names = wanted[: self.ndim]
        self.count = sum(sum(lengths) for *_, lengths in self._files)
        if types:
            self.dtype = np.result_type(*types, *[np.complex64] * (len(values) == 2))
        self.need = Need(len(wanted) * min(_PAGE_BYTES, 16 * largest), f"a page of each column of {files[0]}")
        self.need += footer

    def sections(self, length: int) -> Iterator[Section]:
        for file, names, lengths in self._files:
            groups: list[int] = []
            start = count = 0
            for number, rows in enumerate(lengths):
                groups.append(number)
                count += rows
                if number + 1 == len(lengths) or count + lengths[number + 1] > length:
                    read = partial(_read, file, groups, start, names, len(names) - self.ndim)
                    yield Section(read, count, start, str(file))
                    groups, start, count = [], start + count, 0


def _largest_indices(ndim: int, task: Task, section: Section) -> list[int]:
    """What is not a valid index is passed over here, and reported when the entries are read."""
    greatest = [-1] * ndim
    for columns in section.read(task.batch(16 * ndim + 32)):
        task.checkpoint()
        for axis, column in enumerate(map(np.ma.compressed, columns[:ndim])):
            if column.dtype.kind in "iuf" and len(column := column[np.isfinite(column)]):
                greatest[axis] = max(greatest[axis], int(column.max()))
    return greatest


def _shape(table: ParquetTable, bases: Sequence[int], engine: Engine, label: str) -> tuple[int, ...]:
    """What the indices need, or more where the files note it.

    Column statistics would save this pass, but pyarrow ends the process if it is asked for damaged ones.
    """
    with Job(engine, table.need) as job:
        scan, sections = partial(_largest_indices, table.ndim), table.sections(2**22)
        greatest = list(job.map("measure", scan, sections, total=table.count, weigh=lambda each: each.count or 0))
    needed = [
        min(max((each[axis] - base + 1 for each in greatest), default=0), MAX_AXIS_SIZE)
        for axis, base in enumerate(bases)
    ]
    noted = [declared_shape([size or 0 for size in sizes], label) for sizes in table.sizes]
    return tuple(map(max, needed, *noted))


def _rebased(bases: Sequence[int], columns: list[Array]) -> list[Array]:
    for axis, base in enumerate(bases):
        if base and (kind := columns[axis].dtype.kind) in "iuf":
            columns[axis] = columns[axis].astype(np.float64 if kind == "f" else np.int64) - base
    return columns


def read(files: Sequence[File], request: Request, engine: Engine) -> Entries:
    request.allow("Parquet", "index_base", "columns", "value_column")
    value = LAST if request.value_column is None else request.value_column
    table = ParquetTable(files, request.columns, value, None if request.shape is None else len(request.shape))
    bases = request.bases(table.ndim) or (0,) * table.ndim
    shape = request.shape or _shape(ParquetTable(files, table.axis_names, None, None), bases, engine, str(files[0]))
    return Entries(Converted(table, partial(_rebased, bases), table.dtype), shape)


def _rows(names: Sequence[str], coords: Array, values: Array) -> Any:
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    return pa.table([np.ascontiguousarray(column) for column in (*coords.T, *parts)], list(names))


def _check_footer(groups: int, schema: Any, memory: int) -> None:
    if groups * len(schema) * _FOOTER_BYTES[1] > memory // 4:
        raise BudgetError(
            f"The footer of a Parquet file of {groups:,} row groups does not fit a budget of {format_size(memory)}. "
            "Give more memory, as twice as much is enough for two to four times the rows, or write another format."
        )


def write_groups(stream: BinaryIO, schema: Any, tables: Iterable[Any], memory: int) -> None:
    """Each table becomes a row group. The writer keeps something of each until the end."""
    with pq.ParquetWriter(stream, schema, use_dictionary=False, write_page_checksum=True) as writer:
        for number, table in enumerate(tables):
            _check_footer(number, schema, memory)
            writer.write_table(table)
            del table  # before the next one is made


def write(stream: BinaryIO, tensor: SparseTensor, engine: Engine) -> None:
    names = column_names(tensor.ndim, tensor.dtype)
    schema = _rows(names, np.empty((0, tensor.ndim), np.int64), np.empty(0, tensor.dtype)).schema
    schema = schema.with_metadata({_SIZES: json.dumps(dict(zip(names, tensor.shape, strict=False)))})
    length = max(1, min(_GROUP, engine.memory // 32 // (8 * tensor.ndim + 16)))
    _check_footer((tensor._node.nnz or 0) // length, schema, engine.memory)
    with tensor.blocks(engine=engine) as blocks:
        groups = exact_batches((Block(*arrays) for arrays in blocks), length)
        write_groups(stream, schema, (_rows(names, *block.arrays) for block in groups), engine.memory)
