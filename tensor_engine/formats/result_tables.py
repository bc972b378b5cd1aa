"""Writing a stream's blocks, as `results` has them, in Parquet or CSV."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.formats import arrow
from tensor_engine.formats.parquet import write_groups
from tensor_engine.formats.results import COORDS, in_batches
from tensor_engine.model import Array

#: How a cell starts that a spreadsheet would run. An apostrophe before it keeps it text.
_FORMULA = r"^([\t\r]|\s*[=+\-@])"


def _columns(name: str, array: Array, nested: bool) -> Iterator[tuple[str, Any]]:
    if name == COORDS:
        yield from ((f"dim_{axis}", arrow.array(column)) for axis, column in enumerate(array.T))
    elif array.dtype.kind == "c":
        yield from _columns(f"{name}_real", array.real, nested)
        yield from _columns(f"{name}_imag", array.imag, nested)
    elif nested:
        column = arrow.array(array.reshape(-1))
        for size in array.shape[:0:-1]:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        yield name, column
    else:
        array = array.astype(np.float32) if array.dtype == np.float16 else array
        for index in np.ndindex(array.shape[1:]):
            column = arrow.array(array[:, *index])
            if array.dtype.kind in "SU":
                column = arrow.compute.replace_substring_regex(column, _FORMULA, r"'\1")
            yield "_".join([name, *map(str, index)]), column


def _table(names: Sequence[str], arrays: Sequence[Array], nested: bool) -> Any:
    columns = [column for name, array in zip(names, arrays, strict=True) for column in _columns(name, array, nested)]
    titles = [name for name, _ in columns]
    if len(set(titles)) < len(titles):
        raise ValueError(f"Two columns would be named {Counter(titles).most_common(1)[0][0]}. Rename a source.")
    return pa.table([column for _, column in columns], titles)


def headings(names: Sequence[str], empty: Sequence[Array], is_csv: bool) -> list[str]:
    """The names of the columns, as they are written."""
    found = _table(names, empty, not is_csv).schema.names
    return [re.sub(_FORMULA, r"'\1", name) for name in found] if is_csv else found


def write_parquet(
    stream: BinaryIO, names: Sequence[str], empty: Sequence[Array], blocks: Iterable[Sequence[Array]], memory: int
) -> None:
    """Rows of values become fixed-size lists. `empty` is a block of no rows, and `memory` is the engine's."""
    tables = (_table(names, block.arrays, True) for block in in_batches(empty, blocks, memory // 32))
    write_groups(stream, _table(names, empty, True).schema, tables, memory)


def write_csv(
    stream: BinaryIO, names: Sequence[str], empty: Sequence[Array], blocks: Iterable[Sequence[Array]], memory: int
) -> None:
    """With a header. Rows of values become a column for each cell."""
    cells = headings(names, empty, True)
    header = ('"' + name.replace('"', '""') + '"' if set(name) & set(',;"\t\r\n') else name for name in cells)
    rest = iter(blocks)
    first = list(itertools.islice(rest, 1))  # most failures come before it, and then nothing is written
    stream.write(",".join(header).encode() + b"\n")
    for arrays in itertools.chain(first, rest):
        csv.write_csv(_table(names, arrays, False), stream, csv.WriteOptions(include_header=False), arrow.POOL)
