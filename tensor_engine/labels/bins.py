"""The bins that an axis's labels stand for, and whether other labels stand for the same ones."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.columns import Column, as_index, column_of_type, converted, from_pandas, missing
from tensor_engine.labels.frequencies import Frequency
from tensor_engine.labels.libraries import pa, pc
from tensor_engine.labels.matching import check_room
from tensor_engine.labels.tables import Held, LabelTable


@dataclass(frozen=True)
class Edges:
    """Bins between given edges. The labels are their intervals, so only a checksum of the edges is kept here."""

    checksum: str

    def __str__(self) -> str:
        return "bins between given edges"


Bins: TypeAlias = Frequency | Edges


def are_same_bins(first: Bins | None, second: Bins | None) -> bool:
    if isinstance(first, Frequency) and isinstance(second, Frequency):
        return first.has_steps_of(second) and first.zone == second.zone
    return first == second


def _are_starts(frequency: Frequency, column: Column, array: Any) -> Array:
    """Return a mask of the labels at which a bin starts."""
    column, array = column.plain(array)
    is_time = pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)
    if not is_time or bool(getattr(array.type, "tz", None)) != bool(frequency.zone):
        return np.zeros(len(array), bool)
    times, is_between_ticks = converted(array, pa.timestamp(frequency.unit, getattr(array.type, "tz", None)))
    ticks = frequency.ticks_of(pc.coalesce(times, pa.scalar(0, times.type)))
    return (frequency.starts(ticks) == ticks) & ~is_between_ticks & ~missing(array)


def first_stray(frequency: Frequency, table: LabelTable, memory: int) -> int | None:
    """Return the position of the first label that is not the start of one of a frequency's bins."""
    for start, arrays in table.stretches(memory):
        if not (are_starts := _are_starts(frequency, table.columns[0], arrays[0]) & (len(arrays) == 1)).all():
            return start + int(are_starts.argmin())
    return None


def ticks_of(frequency: Frequency, table: LabelTable) -> Array:
    """Return labels that are starts of bins as the frequency's ticks."""
    return frequency.ticks_of(table.columns[0].plain(table.whole()[0])[1])


def starts_between(frequency: Frequency, first: int, last: int, dim: str, memory: int) -> Array:
    count = frequency.count_between(first, last)
    check_room(48 * count, memory, f"Labelling the {count:,} bins of {dim!r}")
    return frequency.between(first, last)


def bin_labels(frequency: Frequency, ticks: Array, like: Column) -> LabelTable:
    """Return the starts of bins as labels, with the name and the unit of a column of times."""
    like = (like.categories or like).named(like.name)
    unit = as_index([column_of_type(None, like.type)], [like.nulls(0)]).unit
    column, array = from_pandas(like.name, frequency.index_of(ticks, unit))
    return Held([column], [array])
