"""Writes the results of a stream as CSV, from blocks of arrays or from Arrow record batches."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.formats.result_arrays import COORDS
from tensor_engine.model import Array
from tensor_engine.tables import arrow
from tensor_engine.tables.output_columns import record_batch

#: A spreadsheet would run a cell that starts like this as a formula. An apostrophe before it keeps it text.
_FORMULA = r"^([\t\r]|\s*[=+\-@])"


def _columns(name: str, array: Array) -> Iterator[tuple[str, Any]]:
    if name == COORDS:
        yield from ((f"dim_{axis}", arrow.array(column)) for axis, column in enumerate(array.T))
    elif array.dtype.kind == "c":
        yield from _columns(f"{name}_real", array.real)
        yield from _columns(f"{name}_imag", array.imag)
    else:
        array = array.astype(np.float32) if array.dtype == np.float16 else array
        for index in np.ndindex(array.shape[1:]):
            column = arrow.array(array[:, *index])
            if array.dtype.kind in "SU":
                column = arrow.compute.replace_substring_regex(column, _FORMULA, r"'\1")
            yield "_".join([name, *map(str, index)]), column


def _table(names: Sequence[str], arrays: Sequence[Array]) -> Any:
    columns = [column for name, array in zip(names, arrays, strict=True) for column in _columns(name, array)]
    titles = [name for name, _ in columns]
    if len(set(titles)) < len(titles):
        raise ValueError(f"Two columns would be named {Counter(titles).most_common(1)[0][0]}. Rename a source.")
    return pa.table([column for _, column in columns], titles)


def headings(names: Sequence[str], empty: Sequence[Array]) -> list[str]:
    """Return the column names that `write_csv` writes for arrays like `empty`."""
    return [re.sub(_FORMULA, r"'\1", name) for name in _table(names, empty).schema.names]


def write_csv(
    stream: BinaryIO, names: Sequence[str], empty: Sequence[Array], blocks: Iterable[Sequence[Array]], memory: int
) -> None:
    """Write blocks of rows as CSV with a header. Each block has an array for each of `names`, like those in `empty`.

    An array with several values per row gets a column for each. Text that a spreadsheet would run as a formula gets a
    leading apostrophe.
    """
    _write(stream, headings(names, empty), (_table(names, arrays) for arrays in blocks))


def _write(stream: BinaryIO, cells: Sequence[str], tables: Iterator[Any]) -> None:
    header = ('"' + name.replace('"', '""') + '"' if set(name) & set(',;"\t\r\n') else name for name in cells)
    first = list(itertools.islice(tables, 1))  # Most failures come before the first block, and then nothing is written.
    stream.write(",".join(header).encode() + b"\n")
    for table in itertools.chain(first, tables):
        csv.write_csv(table, stream, csv.WriteOptions(include_header=False), arrow.POOL)


def _cells(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    kind = column.type
    if pa.types.is_dictionary(kind):
        yield from _cells(name, arrow.compute.cast(column, kind.value_type))
    elif pa.types.is_fixed_size_list(kind):
        for index in range(kind.list_size):
            yield from _cells(f"{name}_{index}", arrow.compute.list_element(column, index))
    elif pa.types.is_nested(kind):
        raise ValueError(f"The column {name!r} holds {kind}, which CSV cannot store. Write Parquet instead.")
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        yield name, arrow.compute.replace_substring_regex(column, _FORMULA, r"'\1")
    else:
        yield name, arrow.compute.cast(column, pa.float32()) if kind == pa.float16() else column


def _flat(batch: Any) -> Any:
    return record_batch(cell for pair in zip(batch.schema.names, batch.columns, strict=True) for cell in _cells(*pair))


def table_headings(schema: Any) -> list[str]:
    """Return the column names that `write_table_csv` writes for an Arrow schema."""
    return [re.sub(_FORMULA, r"'\1", name) for name in _flat(pa.RecordBatch.from_pylist([], schema)).schema.names]


def write_table_csv(stream: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    """Write Arrow record batches as CSV with a header. A list of fixed size gets a column for each item.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    _write(stream, table_headings(schema), map(_flat, batches))
