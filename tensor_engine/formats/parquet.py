"""Parquet files as tables."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensor_engine.errors import FormatError
from tensor_engine.keys import Array
from tensor_engine.runtime import Need
from tensor_engine.storage import File
from tensor_engine.streams import Section, Table, arrow_column, choose_columns

_BUFFER = 2**16  # with a buffer, a row group is read page by page and not whole
_PAGE_BYTES = 3 * 2**20  # a column's page, as stored and decoded, and its dictionary, at writers' default sizes


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.open() as stream:
        try:
            yield pq.ParquetFile(
                file.path or stream, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            reason = " ".join(str(error).split()).rstrip(".")
            raise FormatError(f"Cannot read {file} as Parquet: {reason}. Copy or write it again.") from None


def _column_names(schema: Any) -> list[str]:
    """Without the columns in which pandas keeps an unnamed index."""
    try:
        indexes = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
    except (KeyError, TypeError, ValueError):
        indexes = []
    return [name for name in schema.names if not (name in indexes and name.startswith("__index_level_"))]


def _read(file: File, groups: Sequence[int], names: Sequence[str], batch: int) -> Iterator[list[Array]]:
    with _opened(file) as parquet:
        for rows in parquet.iter_batches(batch, groups, list(dict.fromkeys(names)), use_threads=False):
            yield [arrow_column(rows.column(name)) for name in names]
    pa.default_memory_pool().release_unused()


class ParquetTable(Table):
    """One or more files with the same columns. A section is some row groups of one file."""

    count: int

    def __init__(self, files: Sequence[File], columns: Sequence[Any] | None, value: Any, ndim: int | None) -> None:
        self._files: list[tuple[File, list[int]]] = []
        self.names: list[str] = []
        types, largest = [], 0
        for file in files:
            with _opened(file) as parquet:
                schema, metadata = parquet.schema_arrow, parquet.metadata
                groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
            names = _column_names(schema)
            self.names = self.names or [names[i] for i in choose_columns(names, columns, value, ndim, str(file))]
            if missing := [name for name in self.names if names.count(name) != 1]:
                raise FormatError(f"{file} has no single column {missing[0]!r}. Give files with the same columns.")
            self._files.append((file, [group.num_rows for group in groups]))
            largest = max(largest, *(group.num_rows for group in groups), 0)
            types.append(schema.field(self.names[-1]).type)
        self.count = sum(sum(lengths) for _, lengths in self._files)
        if value is not None:
            self.dtype = np.result_type(*(arrow_column(pa.array([], kind)).dtype for kind in set(types)))
        self.need = Need(len(self.names) * min(_PAGE_BYTES, 16 * largest), f"a page of each column of {files[0]}")

    def sections(self, length: int) -> Iterator[Section]:
        for file, lengths in self._files:
            groups: list[int] = []
            start = count = 0
            for number, rows in enumerate(lengths):
                groups.append(number)
                count += rows
                if number + 1 == len(lengths) or count + lengths[number + 1] > length:
                    yield Section(partial(_read, file, groups, self.names), count, start, str(file))
                    groups, start, count = [], start + count, 0
