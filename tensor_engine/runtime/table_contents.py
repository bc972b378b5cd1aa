"""Taking the objects of pandas, Arrow and Polars apart into values that have a fingerprint.

Each function returns all that a program could learn from its object, or raises `NotFingerprintable`.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from tensor_engine.runtime.function_contents import NotFingerprintable

#: This many rows are converted at a time.
STRETCH_ROWS = 2**14


def _stretches(values: Any) -> Iterator[Any]:
    return (values[start : start + STRETCH_ROWS] for start in range(0, len(values), STRETCH_ROWS))


def _arrow_checksum(array: Any) -> str:
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if "dictionary" in str(getattr(array.type, "storage_type", array.type)):  # Serializing leaves dictionaries out.
        raise NotFingerprintable(f"a column of the type {array.type}")
    return xxhash.xxh3_128_hexdigest(pa.record_batch([array], [""]).serialize())


def arrow_content(value: Any) -> Any:
    import pyarrow as pa

    if isinstance(value, pa.DataType | pa.Field):
        value = pa.schema([value if isinstance(value, pa.Field) else ("", value)])
    if isinstance(value, pa.Schema):
        return xxhash.xxh3_128_hexdigest(value.serialize())
    if isinstance(value, pa.Scalar):
        return value.type, repr(value)
    if isinstance(value, pa.Table | pa.RecordBatch):
        return value.schema, value.columns
    if isinstance(value, pa.ChunkedArray):
        return value.type, value.chunks
    if isinstance(value, pa.DictionaryArray):
        return value.type, value.indices, value.dictionary
    if isinstance(value, pa.Array):
        return value.type, list(map(_arrow_checksum, _stretches(value)))
    raise NotFingerprintable(f"a {type(value).__name__} of pyarrow")


def polars_content(value: Any) -> Any:
    polars = sys.modules["polars"]
    if type(value) is not polars.DataFrame or polars.Object in value.dtypes:
        raise NotFingerprintable(f"a {type(value).__name__} of polars")
    return list(map(str, value.dtypes)), value.to_arrow(compat_level=polars.CompatLevel.oldest())


def _objects(values: Any) -> Any:
    """Return a short stand-in with a checksum for an object array of text, or else the array itself.

    The text may have missing values, if they are all None or all NaN. It is hashed through Arrow, which is much faster.
    Other objects are not, because Arrow would not tell 1 from 1.0.
    """
    import pyarrow as pa

    others = set(map(type, values)) - {str}
    if others in (set(), {type(None)}, {float}):  # A missing text is None or NaN.
        with suppress(pa.ArrowException, UnicodeError):
            return str(others), _arrow_checksum(pa.array(values, pa.large_string(), from_pandas=True))
    return values


def _column(column: Any) -> Any:
    """Return what the fingerprint of a pandas Series or Index is made from: its data, or checksums of it."""
    import pandas as pd
    import pyarrow as pa

    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return column.array.codes, dtype.categories, bool(dtype.ordered)
    if isinstance(dtype, np.dtype):
        return list(map(_objects, _stretches(column.to_numpy()))) if dtype.hasobject else column.to_numpy()
    if type(dtype).__module__.partition(".")[0] != "pandas":
        raise NotFingerprintable(f"the column {column.name!r} of the type {dtype}")
    try:
        checksums = [_arrow_checksum(pa.array(stretch)) for stretch in _stretches(column.array)]
        return repr(dtype), getattr(dtype, "storage", None), checksums
    except (pa.ArrowException, TypeError, ValueError):
        raise NotFingerprintable(f"the column {column.name!r}, which Arrow cannot hold") from None


def pandas_content(value: Any) -> Any:
    import pandas as pd

    if value is pd.NA or value is pd.NaT:
        return repr(value)
    if isinstance(value, pd.Timestamp):
        return repr(value), value.unit, value.tzinfo
    if isinstance(value, pd.Timedelta):
        return repr(value), value.unit
    if isinstance(value, pd.offsets.BaseOffset):
        return repr(value), value.n, value.normalize, value.kwds
    if not isinstance(value, pd.Index | pd.Series | pd.DataFrame):
        raise NotFingerprintable(f"a {type(value).__name__} of pandas")
    # A caller may set attributes of any name. The others belong to pandas.
    added = {name: each for name, each in vars(value).items() if name[0] != "_" and not hasattr(type(value), name)}
    if isinstance(value, pd.RangeIndex):
        return added, value.name, range(value.start, value.stop, value.step)
    if isinstance(value, pd.MultiIndex):
        return added, list(value.names), list(value.levels), list(value.codes)
    if isinstance(value, pd.Index):
        return added, value.name, getattr(value, "freq", None), _column(value)
    shared = added, value.index, value.attrs, value.flags.allows_duplicate_labels
    if isinstance(value, pd.Series):
        return shared, value.name, _column(value)
    return shared, value.columns, [_column(column) for _, column in value.items()]
