"""CSV files with a header as a table with all of its columns.

Arrow's own reader settles a column's type by its first rows, and fails if later ones do not fit. Here the files are
first read through for the narrowest type that holds each column. Identifiers such as 007 stay text.
"""

import csv
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.csv

from tensor_engine.errors import FormatError
from tensor_engine.storage import File
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.parquet import key_columns, with_keys
from tensor_engine.tables.source import FedSource, Wanted, one_batch
from tensor_engine.tables.text.lines import Place, Text

_TIMES = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")]
_TYPES = [pa.int64(), pa.float64(), pa.bool_(), pa.date32(), *_TIMES]
#: What would not be the same as a number.
_IDENTIFIERS = {pa.int64(): r"^[+-]?0[0-9xX]", pa.float64(): r"^[+-]?(0[0-9]+|[0-9]{17,})$"}
_NULLS = pa.array(["", "NA", "N/A", "NaN", "nan", "NaT", "null", "NULL"])  # unless the column is text
_CHUNK_BYTES = 2**18
_LONGEST_CELL = 2**22


def _header(text: Text) -> tuple[list[str], str, int]:
    """The names, the delimiter, and where the rows start."""
    if not (line := next((line for line in text.lines() if line.text.strip()), None)):
        raise FormatError(f"{text} is empty. Give a table whose first line names its columns.")
    delimiter = max(",;\t|", key=line.text.count)
    return [name.strip() for name in next(csv.reader([line.text], delimiter=delimiter))], delimiter, line.end


def _records(text: Text, start: int, nbytes: int) -> Iterator[tuple[int, bytes]]:
    """Whole rows as UTF-8, with their offset. A line end may be in quotes."""
    first, waiting = start, b""
    for offset, data in text.chunks(nbytes, start):
        first, waiting = first if waiting else offset, waiting + text.decode(offset, data).encode()
        if not waiting.count(b'"') % 2 or len(waiting) > _LONGEST_CELL:  # or else the quote is a plain character
            yield first, waiting
            waiting = b""
    if waiting:
        yield first, waiting


def _cells(text: Text, nbytes: int) -> Iterator[Any]:
    """Batches of text, which is null in an empty cell."""
    names, delimiter, start = _header(text)
    parsing = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    kinds = dict.fromkeys(names, pa.string())
    converting = pyarrow.csv.ConvertOptions(
        column_types=kinds, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
    )
    for offset, data in _records(text, start, nbytes):
        if data.strip():
            reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names)
            try:
                table = pyarrow.csv.read_csv(pa.BufferReader(data), reading, parsing, converting, arrow.POOL)
            except pa.ArrowInvalid as error:
                raise FormatError(
                    f"Counting from {text.where(Place(offset))}: {error}. Correct or remove the line."
                ) from None
            yield one_batch(table)


def _trimmed(column: Any) -> Any:
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(column, value_set=_NULLS), None, column)


def _fits(column: Any, kind: Any) -> bool:
    try:
        pc.cast(column.slice(0, 64), kind)  # A cast goes on after it has failed, and is then slow.
        pc.cast(column, kind)
    except pa.ArrowInvalid:
        return False
    return kind not in _IDENTIFIERS or not pc.any(pc.match_substring_regex(column, _IDENTIFIERS[kind])).as_py()


def _schema(texts: Sequence[Text], names: Sequence[str]) -> Any:
    possible, filled = dict.fromkeys(names, _TYPES), set[str]()
    for batch in itertools.chain.from_iterable(_cells(text, _CHUNK_BYTES) for text in texts):
        filled.update(name for name in names if batch.column(name).null_count < len(batch))
        for name in filter(possible.get, names):
            possible[name] = list(filter(partial(_fits, _trimmed(batch.column(name))), possible[name]))
    # A column that fits all types has nothing but words for null, such as NA, which may as well be text.
    kinds = (possible[name][0] if 0 < len(possible[name]) < len(_TYPES) else pa.string() for name in names)
    return pa.schema((name, kind if name in filled else pa.null()) for name, kind in zip(names, kinds, strict=True))


def _converted(column: Any, kind: Any) -> Any:
    if kind == pa.null():
        return pa.nulls(len(column))
    return column if kind == pa.string() else pc.cast(_trimmed(column), kind)


def csv_input(files: Sequence[File]) -> FedSource:
    texts = list(map(Text.of, files))
    names = _header(texts[0])[0]
    if len(set(names)) < len(names):
        raise FormatError(f"The first line of {texts[0]} must give each column a name of its own; it has {names[:20]}.")
    if odd := next((text for text in texts if sorted(_header(text)[0]) != sorted(names)), None):
        raise FormatError(f"{odd} has other columns than {texts[0]}. Give files with the same columns.")
    schema, (fields, keys) = _schema(texts, names), key_columns(files, names)

    def read(size: Wanted) -> Iterator[Any]:
        for text, own in zip(texts, keys, strict=True):
            for cells in _cells(text, max(2**8, min(size.nbytes // 4, _CHUNK_BYTES))):
                columns = [_converted(cells.column(field.name), field.type) for field in schema]
                yield with_keys(pa.RecordBatch.from_arrays(columns, schema=schema), own)

    return FedSource(pa.schema([*schema, *fields]), read)
