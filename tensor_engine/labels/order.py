"""Checks and sort keys for the order of labels that are numbers, times or text."""

from typing import Any

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.columns import missing
from tensor_engine.labels.dictionary import is_number, keys_of
from tensor_engine.labels.libraries import pa, pc
from tensor_engine.labels.tables import LabelTable


def has_order(table: LabelTable) -> bool:
    """Return whether the labels are one column of numbers, booleans, times, intervals or ordered categories."""
    column = table.columns[0]
    if len(table.columns) > 1 or column.categories:
        return len(table.columns) == 1 and column.is_ordered
    return is_number(column.type) or pa.types.is_struct(column.type)


def sort_keys(array: Any) -> Array:
    """Return a uint64 for each value that sorts as the value does.

    Intervals sort by their left end, and missing values sort last.
    """
    values = array.flatten()[0] if pa.types.is_struct(array.type) else array
    return np.where(missing(values), np.uint64(2**64 - 1), keys_of(values).data.view(">u8"))


def is_ascending(table: LabelTable, memory: int) -> bool:
    """Return whether no label is less than the one before it. The labels must be text, or pass `has_order`.

    Text with a missing value never ascends. Other missing values count as the greatest.
    """
    before: Any = None
    for _, (array,) in table.stretches(memory):
        if table.columns[0].is_text:
            if array.null_count or pc.any(pc.less(array[1:], array[:-1])).as_py():
                return False
            first, last = array[0].as_py(), array[-1].as_py()
        else:
            keys = sort_keys(array)
            if (keys[1:] < keys[:-1]).any():
                return False
            first, last = keys[0], keys[-1]
        if before is not None and first < before:
            return False
        before = last
    return True
