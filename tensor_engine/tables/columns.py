"""NumPy arrays as Arrow columns."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensor_engine.model import Array
from tensor_engine.tables import arrow


def _flat(values: Array) -> Any:
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "D", "h", "m"):
        values = values.astype(f"{values.dtype.kind}8[s]")  # Arrow has no coarser unit.
    elif values.dtype.kind == "V" and not values.dtype.names:
        values = values.astype(np.float32)  # one of the short floats of ml_dtypes
    return arrow.array(values)


def columns_of(name: str, values: Array, missing: Array | None = None) -> Iterator[tuple[str, Any]]:
    """The column of an array, or two of a complex one. Its rows become fixed-size lists, and null where `missing`."""
    if values.dtype.kind == "c":
        yield from columns_of(f"{name}_real", values.real, missing)
        yield from columns_of(f"{name}_imag", values.imag, missing)
        return
    column = _flat(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        kind, count = pa.list_(column.type, values.shape[axis]), math.prod(values.shape[:axis])
        column = pa.Array.from_buffers(kind, count, [None], children=[column])
    if missing is not None and missing.any():
        column = arrow.compute.take(column, pa.array(np.arange(len(values)), mask=missing, memory_pool=arrow.POOL))
    yield name, column


def record_batch(columns: Iterable[tuple[str, Any]]) -> Any:
    names, arrays = zip(*columns, strict=True)
    if len(set(names)) < len(names):
        raise ValueError(f"Two columns would be named {Counter(names).most_common(1)[0][0]}. Rename a source.")
    return pa.RecordBatch.from_arrays(list(arrays), list(names))


def entries_batch(dims: Sequence[str], names: Sequence[str], arrays: Sequence[Array]) -> Any:
    """From coordinates, if there are `dims`, and an array of values for each of `names`."""
    columns = list(zip(dims, map(arrow.array, arrays[0].T), strict=True)) if dims else []
    for name, values in zip(names, arrays[bool(dims) :], strict=True):
        columns += columns_of(name, values)
    return record_batch(columns)
