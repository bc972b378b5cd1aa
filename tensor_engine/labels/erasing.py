"""Removing positions from a stored axis, so that nothing of their labels or annotations is written again."""

from dataclasses import replace

import numpy as np

from tensor_engine.labels.axes import Axis
from tensor_engine.labels.columns import Column, numbers
from tensor_engine.labels.libraries import pc
from tensor_engine.labels.tables import ChainedTable, LabelTable, subset
from tensor_engine.model import Array, Span


def _used_categories(table: LabelTable, memory: int) -> dict[int, Array]:
    """Return, by the number of each categorical column, a mask of the categories that some row has."""
    columns = enumerate(table.columns)
    used = {place: np.zeros(len(column.category_values) + 1, bool) for place, column in columns if column.categories}
    for _, arrays in table.stretches(memory) if used else ():
        for place, mask in used.items():
            mask[numbers(arrays[place], -1)] = True
    return {place: mask[:-1] for place, mask in used.items()}


def _erased(table: LabelTable | None, removed: Span, kept: Span, memory: int) -> LabelTable | None:
    """Return the rows of `table` at the positions `kept`, or None if there is no table.

    Categorical columns lose the categories that only the rows at the positions `removed` had.
    """
    if table is None:
        return None
    rest = subset(table, kept)
    columns: list[Column] = list(table.columns)
    before, after = _used_categories(subset(table, removed), memory), _used_categories(rest, memory)
    for place in before:
        values = pc.filter(columns[place].category_values, after[place] | ~before[place])
        columns[place] = replace(columns[place], category_values=values)
    return ChainedTable(columns, [rest], [range(len(columns))]) if before else rest


def erased(axis: Axis, removed: Span, kept: Span, memory: int) -> Axis:
    """Return the axis with only its `kept` positions, and without the categories that only `removed` positions had."""
    labels, annotations = (_erased(table, removed, kept, memory) for table in (axis.labels, axis.annotations))
    return replace(axis, labels=labels, annotations=annotations)
