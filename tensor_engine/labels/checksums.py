"""Checksums of labels. They are stored with commit ids, so the way in which they are computed must never change.

They depend only on the values, and not on the width of a type, the unit of a time, or whether text is categorical.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from tensor_engine.kernels import Array
from tensor_engine.labels.columns import Column, missing
from tensor_engine.labels.dictionary import is_number, keys_of
from tensor_engine.labels.libraries import pa, pc
from tensor_engine.labels.matching import check_room
from tensor_engine.labels.tables import LabelTable
from tensor_engine.model import point_hashes


def _words(array: Any) -> Iterator[Array]:
    """Convert an Arrow array to int64 arrays of the same length, for hashing, and yield them.

    Numbers give one array, times give seconds and nanoseconds, and text gives its hashes. A struct gives the arrays of
    each of its fields.
    """
    kind = array.type
    if pa.types.is_struct(kind):
        for end in array.flatten():
            yield from _words(end)
    elif pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
        times = array.to_numpy(zero_copy_only=False)
        seconds = times.astype(f"{times.dtype.kind}8[s]")
        yield from (seconds.view(np.int64), (times - seconds).astype("m8[ns]").view(np.int64))
    elif is_number(kind):
        yield keys_of(array).data.view("<i8")
    else:
        items = pc.cast(array if "binary" in str(kind) else pc.cast(array, pa.large_string()), pa.large_binary())
        hashes = map(xxhash.xxh3_64_intdigest, pc.coalesce(items, pa.scalar(b"", items.type)).to_pylist())
        yield np.fromiter(hashes, np.uint64, len(array)).view(np.int64)


def _value_hashes(column: Column, array: Any) -> Array:
    array = column.plain(array)[1]
    return np.where(missing(array), np.uint64(0), point_hashes(1, np.stack(list(_words(array)))))


def row_hashes(table: LabelTable, memory: int) -> Array:
    """Return a uint64 hash of each row of a table."""
    check_room(8 * table.length, memory, f"Computing the checksum of {table.length:,} labels")
    hashes = np.empty(table.length, np.uint64)
    for start, arrays in table.stretches(memory):
        hashes[start : start + len(arrays[0])] = point_hashes(
            2, np.stack(list(map(_value_hashes, table.columns, arrays)))
        )
    return hashes


def table_checksum(table: LabelTable, memory: int) -> str:
    """Return a checksum of the rows in their order."""
    return xxhash.xxh3_64_hexdigest(row_hashes(table, memory).astype("<u8", copy=False).data)
