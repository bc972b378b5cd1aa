"""Writes entries as lines of text."""

from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.execute import write_encoded
from tensor_engine.model import Array
from tensor_engine.runtime import Engine
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tensor import BaseTensor


def _floats(values: Array) -> Any:
    """Format each value as the shortest text that reads back as the same float64, and never as an integer."""
    values = values.astype(np.float64)
    strings = pc.cast(values, pa.string())
    if not (values == np.trunc(values)).any():
        return strings
    are_digits = pc.ascii_is_decimal(pc.ascii_ltrim(strings, "-"))
    return pc.binary_join_element_wise(strings, pc.if_else(are_digits, ".0", ""), "")


def _value_columns(values: Array) -> list[Any]:
    if values.dtype.kind == "c":
        return [_floats(values.real), _floats(values.imag)]
    return [_floats(values) if values.dtype.kind == "f" else values.view(np.uint8) if values.dtype == bool else values]


def _lines(delimiter: str, base: int, coords: Array, values: Array, memory: int) -> Iterator[Any]:
    options = csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style="none", batch_size=2**12)
    step = max(1, min(2**16, memory // (48 * coords.shape[1] + 200)))
    for start in range(0, len(values), step):
        columns = [axis + base for axis in coords[start : start + step].T]
        columns += _value_columns(values[start : start + step])
        lines = pa.BufferOutputStream(arrow.POOL)
        csv.write_csv(pa.table(columns, list(map(str, range(len(columns))))), lines, options, arrow.POOL)
        yield lines.getvalue()


def write_lines(stream: BinaryIO, tensor: BaseTensor, engine: Engine, delimiter: str, base: int) -> None:
    write_encoded(stream, engine, tensor._node, partial(_lines, delimiter, base))
