"""Parquet files as a table with all of its columns."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tensor_engine.dense import require_visible
from tensor_engine.errors import FormatError
from tensor_engine.runtime import Job, MinMemory, Partition, grouped
from tensor_engine.storage import File
from tensor_engine.storage.damage import decoding
from tensor_engine.tables import arrow
from tensor_engine.tables.partitions import partition_keys
from tensor_engine.tables.source import (
    PROBE_ROWS,
    Partitions,
    RowPartition,
    TableSource,
    Wanted,
    conformed,
    without_views,
)

_KEPT_PAGES = 28 * 2**20  # the most that Arrow's allocator was seen to keep of pages that a reader has freed
#: With a buffer, a row group is read page by page and not whole.
READING = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
PAGE_BYTES = 3 * 2**20  # a column's page, as stored and decoded, and its dictionary, at writers' default sizes
FOOTER_BYTES = 1200  # for each column of each row group, while a file is read


@contextmanager
def opened(file: File) -> Iterator[Any]:
    with file.open() as stream, decoding(f"{file} as Parquet"):
        yield pq.ParquetFile(file.path or stream, **READING)


def key_columns(files: Sequence[File], stored: Sequence[str]) -> tuple[list[Any], list[dict[str, Any]]]:
    """The fields of the columns that are in the names of folders, and each file's values for them as Arrow scalars."""
    rows, columns = list(map(partition_keys, files)), {}
    for name in dict.fromkeys(name for row in rows for name in row if name not in stored):
        keys = [row.get(name) for row in rows]
        is_text = any(isinstance(key, str) for key in keys)
        columns[name] = pa.array([str(key) if is_text and key is not None else key for key in keys])
    fields = [pa.field(name, column.type) for name, column in columns.items()]
    return fields, [{name: column[number] for name, column in columns.items()} for number in range(len(files))]


def with_keys(batch: Any, keys: Mapping[str, Any]) -> Any:
    for name, key in keys.items():
        batch = batch.append_column(name, pa.repeat(key, len(batch), arrow.POOL))
    return batch


def _read(file: File, groups: Sequence[int], schema: Any, keys: Mapping[str, Any], wanted: Wanted) -> Iterator[Any]:
    schema = pa.schema(map(schema.field, wanted.columns)) if wanted.columns else schema
    with opened(file) as parquet:
        stored = parquet.schema_arrow.names
        names = [name for name in stored if name in schema.names] or stored[:1]
        read = partial(parquet.iter_batches, row_groups=groups, columns=names, use_threads=False)
        if all(pa.types.is_primitive(field.type) for field in schema):
            length = max(1, min(wanted.rows, wanted.nbytes // (8 * len(schema))))
        else:  # The footer does not tell how long text is that a dictionary repeats.
            length = wanted.length(next(read(PROBE_ROWS)))
        left = sum(parquet.metadata.row_group(group).num_rows for group in groups)
        tidier = arrow.Tidier(16 * wanted.nbytes)
        for batch in read(length):
            left -= len(batch)
            tidier.passed(batch.nbytes)
            yield conformed(with_keys(batch, keys), schema)
        if left:
            raise ValueError("it holds another number of rows than it declares")


class ParquetSource(TableSource):
    count: int

    def __init__(self, files: Sequence[File], columns: Collection[str] | None = None) -> None:
        """With `columns`, no others will be read."""
        self._files, self._lengths, schemas = files, list[list[int]](), list[Any]()
        for file in files:
            with opened(file) as parquet:
                groups = list(map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups)))
                self._lengths.append([group.num_rows for group in groups])
                schemas += [parquet.schema_arrow] * (parquet.schema_arrow not in schemas)
                if groups:
                    self._note_need(file, groups, columns)
        try:
            schema = schemas[0] if len(schemas) == 1 else pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise FormatError(
                f"{files[0]} and the files beside it are not one table: {error}. Give files that agree."
            ) from None
        fields, self._keys = key_columns(files, schema.names)
        self.schema = without_views(pa.schema([*schema, *fields], schema.metadata))
        self.count = sum(map(sum, self._lengths))

    def _note_need(self, file: File, groups: Sequence[Any], columns: Collection[str] | None) -> None:
        largest = max(groups, key=attrgetter("total_byte_size"))
        chunks = map(largest.column, range(largest.num_columns))
        sizes = (each.total_uncompressed_size for each in chunks if columns is None or each.path_in_schema in columns)
        nbytes = sum(min(PAGE_BYTES, 2 * size) for size in sizes)
        pages = MinMemory(nbytes, f"a page of each column of {file}", "keep fewer columns")
        footer = f"the footer of {file}, with its {len(groups):,} row groups,"
        need = pages + MinMemory(len(groups) * largest.num_columns * FOOTER_BYTES, footer, "write fewer of them")
        need = replace(need, retained=min(nbytes * 7 // 4, _KEPT_PAGES))
        self.need = max(self.need, need, key=attrgetter("nbytes"))

    def is_kept(self, shares_memory: bool) -> bool:
        return False

    def _partitions(self, length: int) -> Iterator[RowPartition]:
        for file, keys, lengths in zip(self._files, self._keys, self._lengths, strict=True):
            groups, count = list[int](), 0
            for number, rows in enumerate(lengths):
                groups, count = [*groups, number], count + rows
                if count and (number + 1 == len(lengths) or count + lengths[number + 1] > length):
                    yield Partition(partial(_read, file, groups, self.schema, keys), count)
                    groups, count = [], 0

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        if not job.shares_memory:
            require_visible(job, (file.in_storage() for file in self._files))
        return lambda length: grouped(self._partitions(length), length), self.count
