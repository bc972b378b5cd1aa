"""Writing a stream's blocks, as `results` has them, as CSV."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.formats.results import COORDS
from tensor_engine.model import Array
from tensor_engine.tables import arrow

#: How a cell starts that a spreadsheet would run. An apostrophe before it keeps it text.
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
    """The names of the columns, as they are written."""
    return [re.sub(_FORMULA, r"'\1", name) for name in _table(names, empty).schema.names]


def write_csv(
    stream: BinaryIO, names: Sequence[str], empty: Sequence[Array], blocks: Iterable[Sequence[Array]], memory: int
) -> None:
    """With a header. Rows of values become a column for each cell."""
    cells = headings(names, empty)
    header = ('"' + name.replace('"', '""') + '"' if set(name) & set(',;"\t\r\n') else name for name in cells)
    rest = iter(blocks)
    first = list(itertools.islice(rest, 1))  # most failures come before it, and then nothing is written
    stream.write(",".join(header).encode() + b"\n")
    for arrays in itertools.chain(first, rest):
        csv.write_csv(_table(names, arrays), stream, csv.WriteOptions(include_header=False), arrow.POOL)
