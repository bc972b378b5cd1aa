"""Converting a table's columns to the names, the types and the time zone that the caller gave."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from tensor_engine.errors import FormatError
from tensor_engine.labels.columns import is_string
from tensor_engine.labels.table_axes import plain_values
from tensor_engine.runtime import Job
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.names import as_spelled
from tensor_engine.tables.options import Reading
from tensor_engine.tables.output_columns import without_columns
from tensor_engine.tables.source import BatchRequest, Partitions, RowPartition, TableSource


def _wanted_type(field: Any, reading: Reading) -> Any:
    kind = reading.type(field.name)
    if kind is None and pa.types.is_decimal(field.type) and not reading.is_whole and reading.role(field.name) == "key":
        return pa.float64() if field.type.scale else pa.int64()
    if isinstance(kind, str) and not pa.types.is_temporal(field.type):
        from tensor_engine.tables.text.cell_types import Times

        kind = Times.of_format(field.name, kind).type
    elif kind is None or isinstance(kind, str):
        kind = field.type
    if not pa.types.is_timestamp(kind):
        return kind
    return pa.timestamp(kind.unit, reading.timezone or kind.tz or getattr(field.type, "tz", None))


def _decimal_keys(column: Any, name: str) -> Any:
    """Convert an Arrow column of decimals to integers or floats, for use as the labels of an axis.

    Raise FormatError, which cites the column `name`, if that would change one of them.
    """
    with suppress(pa.ArrowInvalid):
        numbers = plain_values(column)
        if pc.cast(pc.cast(numbers, pa.string()), column.type).equals(column):
            return numbers
    raise FormatError(
        f"The column {name!r} has decimals with too many digits for a label that is a number. Keep them as text with "
        f"types={{{name!r}: str}}."
    )


def _in_zone(column: Any, field: Any) -> Any:
    column = pc.cast(column, pa.timestamp(field.type.unit))
    try:
        return pc.assume_timezone(column, field.type.tz)
    except pa.ArrowInvalid as error:
        raise FormatError(
            f"In the column {field.name!r}, the clock was changed at a time that has no UTC offset: {error}. Leave "
            "timezone= out to go by the clock as it is written, or give the times with their offsets."
        ) from None


def _parsed_times(column: Any, name: str, time_format: str) -> Any:
    # The readers of text are slow to load, and most tables have no use for them.
    from tensor_engine.tables.text.cell_types import ColumnType, Times
    from tensor_engine.tables.text.cells import BrokenRow
    from tensor_engine.tables.text.layout import TextLayout

    reader = Times.of_format(name, time_format)
    try:
        return ColumnType(reader.type, reader).convert(pc.cast(column, pa.string()), TextLayout(0, ",", 1))
    except BrokenRow as broken:
        raise FormatError(f"In the table, {broken.problem}") from None


def _converted(column: Any, field: Any, given: Any) -> Any:
    """Convert a column to the type of `field`. `given` is the column's entry in `types=`, or None."""
    if column.type == field.type:
        return column
    if pa.types.is_decimal(column.type) and given is None:
        return _decimal_keys(column, field.name)
    try:
        column = column if pa.types.is_decimal(column.type) and is_string(field.type) else plain_values(column)
        if isinstance(given, str) and not pa.types.is_temporal(column.type):
            column = _parsed_times(column, field.name, given)
        if getattr(field.type, "tz", None) and not getattr(column.type, "tz", None):
            column = _in_zone(column, field)
        return pc.cast(column, field.type)
    except pa.ArrowException as error:
        raise FormatError(
            f"The column {field.name!r} cannot be converted to {field.type}: {str(error).rstrip('.')}. Correct it, or "
            "change types=."
        ) from None


def _read(
    schema: Any, origins: Mapping[str, tuple[str, Any]], partition: RowPartition, request: BatchRequest
) -> Iterator[Any]:
    fields = list(map(schema.field, request.columns or schema.names))
    own = list(dict.fromkeys(origins[field.name][0] for field in fields))
    for batch in partition.read(replace(request, columns=own)):
        columns = [_converted(batch.column(origins[field.name][0]), field, origins[field.name][1]) for field in fields]
        yield pa.record_batch(columns, schema=pa.schema(fields, schema.metadata))


class _ConvertedSource(TableSource):
    """This source renames and converts the columns of another as they are read.

    `origins` has, for each column of the schema, its name in the table and the type that the caller gave.
    """

    def __init__(self, table: TableSource, schema: Any, origins: Mapping[str, tuple[str, Any]]) -> None:
        self._table, self.schema, self._origins = table, schema, origins
        self.count, self.need, self.borrowed, self.where = table.count, table.need, table.borrowed, table.where

    def identity(self) -> Any:
        return self._table, self.schema, self._origins

    def is_kept(self, shares_memory: bool) -> bool:
        return self._table.is_kept(shares_memory)

    def _partitions(self, partitions: Partitions, length: int) -> Iterator[RowPartition]:
        for each in partitions(length):
            yield replace(each, read=partial(_read, self.schema, self._origins, each))

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        partitions, count = self._table.prepare(job)
        return partial(self._partitions, partitions), count


def as_asked(table: TableSource, reading: Reading) -> TableSource:
    """Return the table with the types that `reading` asks for.

    Unless the table is read whole, it keeps only the columns that were asked for, spelled as the caller spelled them.
    """
    names: Sequence[str] = table.schema.names
    reading.check_present(names, "the table", is_narrowed=True)
    if len(set(names)) < len(names) and reading.is_whole:
        return table
    spellings = {name: as_spelled(names, name) for name in (names if reading.is_whole else reading.roles)}
    before = [table.schema.field(own) for own in spellings.values()]
    after = [
        own.with_name(name).with_type(_wanted_type(own, reading)) for name, own in zip(spellings, before, strict=True)
    ]
    if after == before:
        return table
    changed = [old.name for old, new in zip(before, after, strict=True) if old != new]
    kept = without_columns(table.schema, changed)  # pandas would otherwise give them their old types again.
    origins = {name: (own, reading.type(own)) for name, own in spellings.items()}
    return _ConvertedSource(table, pa.schema(after, kept.metadata), origins)
