"""Converting NumPy arrays to Arrow columns, and making schemas that other libraries can read."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from tensor_engine.model import Array
from tensor_engine.tables import arrow

#: Before version 26, pyarrow cannot write a null in a column of fixed-size lists to Parquet and read it back.
_HAS_NULL_LISTS = int(pa.__version__.split(".")[0]) >= 26


def _flat(values: Array) -> Any:
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "D", "h", "m"):
        values = values.astype(f"{values.dtype.kind}8[s]")  # Arrow has no coarser unit.
    elif values.dtype.kind == "V" and not values.dtype.names:
        values = values.astype(np.float32)  # This is one of the short float types of ml_dtypes.
    return arrow.array(values)


def columns_of(name: str, values: Array, missing: Array | None = None) -> Iterator[tuple[str, Any]]:
    """Yield the name and the Arrow column for an array, or two columns if the array is complex.

    The rows of an array with several axes become fixed-size lists. Rows are null where `missing` is true.
    """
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
    """Return an Arrow record batch of tensor entries, with a column for each of `dims` and then for each of `names`.

    If there are `dims`, the first of `arrays` has a row of coordinates for each entry. The other arrays are the values
    for `names`. A complex one gives two columns.
    """
    columns = list(zip(dims, map(arrow.array, arrays[0].T), strict=True)) if dims else []
    for name, values in zip(names, arrays[bool(dims) :], strict=True):
        columns += columns_of(name, values)
    return record_batch(columns)


def _portable_field(field: Any) -> Any:
    kind = field.type
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        # Readers join the categories of all row groups, and those may be more than one batch's codes can number.
        kind = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    elif pa.types.is_timestamp(kind) and re.fullmatch(r"[-+]\d\d:(?!00)\d\d", kind.tz or ""):
        kind = pa.timestamp(kind.unit, "UTC")  # Polars knows a fixed offset only if it is whole hours.
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_portable_field, kind))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_portable_field(kind.value_field))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        size = getattr(kind, "list_size", -1) if _HAS_NULL_LISTS else -1
        kind = pa.list_(_portable_field(kind.value_field), size)
    return field.with_type(kind)


def portable_schema(schema: Any) -> Any:
    """Return `schema` with the types that other libraries misread replaced, for recording in a Parquet file.

    For example, the codes of dictionaries are widened to 32 bits. The new types are stored just as the old ones are, so
    the data need no conversion.
    """
    return pa.schema(map(_portable_field, schema), schema.metadata)


def writable(table: Any) -> Any:
    """Return an Arrow table that the installed pyarrow can write to Parquet and read back.

    Before pyarrow 26, fixed-size lists are converted to ordinary lists. Otherwise the table is unchanged.
    """
    for place, field in enumerate(table.schema):
        if not _HAS_NULL_LISTS and "fixed_size_list" in str(field.type):
            field = _portable_field(field)
            lists = arrow.compute.cast(table.column(place), field.type)
            # After the cast, a null still spans items, which the writer refuses. A copy leaves those out.
            table = table.set_column(place, field, arrow.compute.take(lists, np.arange(len(table))))
    return table


def without_columns(schema: Any, names: Collection[str]) -> Any:
    """Remove columns from a schema, and also from pandas' description of it, where dask would look for them."""
    metadata = dict(schema.metadata or {})
    with suppress(KeyError, TypeError, ValueError):  # There is no such description, or pandas did not write it.
        notes = json.loads(metadata[b"pandas"])
        notes["columns"] = [each for each in notes["columns"] if each["field_name"] not in names]
        notes["index_columns"] = [each for each in notes["index_columns"] if each not in list(names)]
        metadata[b"pandas"] = json.dumps(notes)
    return pa.schema([field for field in schema if field.name not in names], metadata or None)
