"""Reading Parquet files as one table, including columns that are only in pandas' metadata or in folder names."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensor_engine.errors import FormatError
from tensor_engine.runtime import Job, MinMemory, Partition, grouped
from tensor_engine.sources import require_visible
from tensor_engine.storage import File
from tensor_engine.storage.damage import decoding
from tensor_engine.tables import arrow
from tensor_engine.tables.names import as_spelled
from tensor_engine.tables.options import Reading
from tensor_engine.tables.pandas_index import PandasIndex, with_stored_index
from tensor_engine.tables.partitions import partition_keys
from tensor_engine.tables.source import PROBE_ROWS, BatchRequest, Partitions, RowPartition, TableSource, without_views

#: With a buffer, a row group is read page by page and not whole.
_READING = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
#: At writers' default sizes, a column's stored page, decoded page and dictionary take this much together.
_PAGE_BYTES = 3 * 2**20
_FOOTER_BYTES = 1200  # While a file is read, its footer takes this much for each column of each row group.
#: This is the most that Arrow's allocator was seen to keep of the pages that a reader has freed.
_KEPT_PAGES = 28 * 2**20

#: An origin is a column's name in the file, the numbers of a RangeIndex, or an Arrow scalar that all rows have.
_Origin: TypeAlias = str | range | Any


@contextmanager
def opened(file: File) -> Iterator[Any]:
    with file.open() as stream, decoding(f"{file} as Parquet"):
        yield pq.ParquetFile(file.path or stream, **_READING)


@dataclass(frozen=True)
class Footer:
    """This holds the facts from a Parquet file's footer that are needed to read it."""

    file: File
    #: The schema has the columns that the file holds. Consecutive files with equal schemas share one object.
    schema: Any
    index: PandasIndex
    #: These are the numbers of rows in the row groups.
    lengths: list[int]
    #: These are the uncompressed bytes of each column in the largest row group.
    sizes: Mapping[str, int]
    #: This is the file's share of a named RangeIndex. It is None if there is none, or if the range does not fit the
    #: rows.
    numbers: range | None = None

    @property
    def count(self) -> int:
        return sum(self.lengths)


def _with_numbers(footers: Sequence[Footer]) -> list[Footer]:
    """Return the footers of Parquet files with `numbers` set to the values of each file's rows in a named RangeIndex.

    When Arrow splits a pandas table, it records the whole range in every file. `numbers` stays unset where the values
    cannot be known, as when the rows were reordered into partition folders.
    """
    whole, starts = footers[0].index.numbers, list(itertools.accumulate((each.count for each in footers), initial=0))
    if not (whole and len(whole) == starts[-1] and all(each.index.numbers == whole for each in footers)):
        fit = (each.index.numbers is not None and len(each.index.numbers) == each.count for each in footers)
        return [
            replace(each, numbers=each.index.numbers) if fits else each for each, fits in zip(footers, fit, strict=True)
        ]
    if len({each.file.folders for each in footers}) > 1:
        return list(footers)
    return [replace(each, numbers=whole[start:][: each.count]) for each, start in zip(footers, starts, strict=False)]


def read_footers(files: Sequence[File]) -> list[Footer]:
    footers: list[Footer] = []
    for file in files:
        with opened(file) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            largest = max(groups, key=attrgetter("total_byte_size"), default=None)
            chunks = map(largest.column, range(largest.num_columns)) if largest else ()
            sizes = {each.path_in_schema: each.total_uncompressed_size for each in chunks}
            is_same = footers and schema.equals(footers[-1].schema, check_metadata=True)
            described = (footers[-1].schema, footers[-1].index) if is_same else (schema, PandasIndex.of(schema))
            footers.append(Footer(file, *described, [group.num_rows for group in groups], sizes))
    return _with_numbers(footers)


def _need(footer: Footer, columns: Sequence[str]) -> MinMemory:
    """Return the least memory that a task needs to read `columns` from the Parquet file with this `footer`."""
    sizes = (size for path, size in footer.sizes.items() if path in columns or path.partition(".")[0] in columns)
    nbytes, groups = sum(min(_PAGE_BYTES, 2 * size) for size in sizes), len(footer.lengths)
    pages = MinMemory(nbytes, f"a page of each column of {footer.file}", "keep fewer columns")
    what = f"the footer of {footer.file}, with its {groups:,} row groups,"
    need = pages + MinMemory(groups * len(footer.sizes) * _FOOTER_BYTES, what, "write fewer of them")
    return replace(need, retained=min(nbytes * 7 // 4, _KEPT_PAGES))


def _common_field(fields: Sequence[tuple[File, Any]]) -> Any:
    """Return a field whose type holds a column of all the files, which may differ in width, zone or encoding."""
    common = fields[0][1]
    for file, field in fields[1:]:
        if field.type == common.type:
            continue
        pair = [common, field.with_name(common.name)]
        if pa.types.is_dictionary(common.type) != pa.types.is_dictionary(field.type):
            pair = [each.with_type(getattr(each.type, "value_type", each.type)) for each in pair]
        if getattr(common.type, "tz", None) and getattr(field.type, "tz", None):
            pair[1] = pair[1].with_type(pa.timestamp(field.type.unit, common.type.tz))
        try:
            common = pa.unify_schemas([pa.schema([each]) for each in pair], promote_options="permissive").field(0)
        except pa.ArrowException:
            raise FormatError(
                f"The column {common.name!r} holds {field.type} in {file}, but {common.type} in the files before it. "
                "Write them with one type, or read them one by one."
            ) from None
    return common if len(fields) == 1 else common.with_nullable(True)


def _key_column(name: str, files: Sequence[File], reading: Reading) -> Any:
    """Return a column that is only in folder names, such as `day=1/`, with one typed value for each file."""
    from tensor_engine.tables.text.cell_types import CellSurvey, Times, typed  # Most files have no use for it.

    survey = CellSurvey.of(name, reading)
    if not survey.is_quantity:  # Dates in the names of folders stay text, as they do in pandas.
        survey.fitting = {each: {} for each in survey.fitting if not isinstance(each, Times)}
    keys = arrow.array([partition_keys(file).get(name) for file in files], pa.string())
    try:
        return typed(keys, survey, lambda row: f"In the folders of {files[row]}")
    except FormatError as error:
        raise FormatError(str(error).replace("the line", "the folder")) from None


def _column(origin: _Origin, field: Any, rows: Any, start: int, file: File) -> Any:
    if isinstance(origin, range):
        column = arrow.array(origin.start + origin.step * np.arange(start, start + len(rows)))
    else:
        column = rows.column(origin) if isinstance(origin, str) else pa.repeat(origin, len(rows), arrow.POOL)
    try:
        return column if column.type == field.type else arrow.compute.cast(column, field.type)
    except pa.ArrowException as error:
        raise FormatError(
            f"The column {field.name!r} holds {column.type} in {file}, and it does not fit {field.type}, which the "
            f"other files need: {str(error).rstrip('.')}. Write the files with one type, or read them one by one."
        ) from None


def _read(
    file: File, groups: Sequence[int], start: int, schema: Any, origins: Mapping[str, _Origin], request: BatchRequest
) -> Iterator[Any]:
    schema = pa.schema(map(schema.field, request.columns), schema.metadata) if request.columns else schema
    with opened(file) as parquet:
        names = [origin for name in schema.names if isinstance(origin := origins[name], str)]
        names = list(dict.fromkeys(names)) or parquet.schema_arrow.names[:1]
        read = partial(parquet.iter_batches, row_groups=groups, columns=names, use_threads=False)
        if all(pa.types.is_primitive(field.type) for field in schema):
            length = max(1, min(request.rows, request.nbytes // (8 * len(schema))))
        else:  # The footer does not tell how large dictionary-encoded text is once decoded, so a few rows are read.
            length = request.length(next(read(PROBE_ROWS)))
        stop = start + sum(parquet.metadata.row_group(group).num_rows for group in groups)
        releaser = arrow.PageReleaser(16 * request.nbytes)
        for rows in read(length):
            releaser.passed(rows.nbytes)
            columns = [_column(origins[field.name], field, rows, start, file) for field in schema]
            start += len(rows)
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
        if start != stop:
            raise ValueError("it holds a different number of rows than it declares")


def _where(files: Sequence[File], starts: Sequence[int], row: int) -> str:
    number = bisect.bisect_right(starts, row) - 1
    return f"Row {row - starts[number]} of {files[number]}"


def _origin(footer: Footer, name: str) -> _Origin:
    """Return how to get the column `name` from the Parquet file with this footer, or None if the file lacks it.

    The result is the name as the file spells it, or the range of values if the column is a pandas RangeIndex. Raise
    FormatError if several columns have the name, or if the range does not fit the file's rows.
    """
    stored = footer.schema.names
    if (count := stored.count(spelled := as_spelled(stored, name))) > 1:
        raise FormatError(f"Several columns of {footer.file} are named {name!r}. Write it with names that differ.")
    if count or name not in footer.index.levels or footer.index.numbers is None:
        return spelled if count else None
    if footer.numbers is None and footer.count:
        raise FormatError(
            f"The index {name!r} of {footer.file} was written as a range, which does not fit the file's rows. "
            "Write the table again with index=True, or leave the index out with columns=."
        )
    return footer.numbers or range(0)


class ParquetSource(TableSource):
    """This source reads Parquet files as one table. A column is null in the rows of files that lack it."""

    count: int

    def __init__(self, footers: Sequence[Footer], reading: Reading) -> None:
        files, distinct = [each.file for each in footers], {id(each.schema): each for each in footers[::-1]}
        described, names = footers[0].schema, list(footers[0].schema.names)
        ranged = next((each for each in footers if each.index.numbers is not None), None)
        if ranged and (ranged.numbers is not None or not reading.is_whole):
            described = with_stored_index(ranged.schema, level := next(iter(ranged.index.levels)))
            names += [level] * (level not in names)
        others = [each.schema.names for each in reversed(distinct.values())] + list(
            map(list, map(partition_keys, files))
        )
        for name in itertools.chain.from_iterable(others):
            names += [name] * (as_spelled(names, name) not in names)
        reading.check_present(names, str(files[0]))
        fields, self._origins = [], [dict[str, _Origin]() for _ in footers]
        for name in reading.used(names):
            origins = [_origin(each, name) for each in footers]
            typed_in = [
                (each.file, each.schema.field(origin) if isinstance(origin, str) else pa.field(name, pa.int64()))
                for each, origin in zip(footers, origins, strict=True)
                if origin is not None
            ]
            keys = None if typed_in else _key_column(name, files, reading)
            fields.append(_common_field(typed_in).with_name(name) if keys is None else pa.field(name, keys.type))
            for number, origin in enumerate(origins):
                absent = pa.scalar(None) if keys is None else keys[number]
                self._origins[number][name] = absent if origin is None else origin
        self._footers, self.schema = footers, without_views(pa.schema(fields, described.metadata))
        starts = list(itertools.accumulate((each.count for each in footers), initial=0))
        self.count, self.where = starts[-1], partial(_where, files, starts)
        self.need = max((_need(each, self.schema.names) for each in footers), key=attrgetter("nbytes"))

    def is_kept(self, shares_memory: bool) -> bool:
        return False

    def partitions(self, length: int) -> Iterator[RowPartition]:
        """Yield partitions of about `length` rows, each made of whole row groups of one file."""
        for footer, origins in zip(self._footers, self._origins, strict=True):
            groups, start, count, lengths = list[int](), 0, 0, footer.lengths
            for number, rows in enumerate(lengths):
                groups, count = [*groups, number], count + rows
                if count and (number + 1 == len(lengths) or count + lengths[number + 1] > length):
                    read = partial(_read, footer.file, groups, start, self.schema, origins)
                    yield Partition(read, count, start, str(footer.file))
                    groups, start, count = [], start + count, 0

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        if not job.shares_memory:
            require_visible(job, (each.file.in_storage() for each in self._footers))
        return lambda length: grouped(self.partitions(length), length), self.count
