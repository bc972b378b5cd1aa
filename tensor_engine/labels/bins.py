"""The bins that an axis's labels stand for, and checks of whether other labels stand for the same bins."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.checksums import table_checksum
from tensor_engine.labels.columns import Column, as_index, column_of_type, converted, from_pandas, missing
from tensor_engine.labels.frequencies import Frequency
from tensor_engine.labels.libraries import pa, pc, pd
from tensor_engine.labels.matching import check_room
from tensor_engine.labels.tables import HeldTable, LabelTable


@dataclass(frozen=True)
class Edges:
    """Records that an axis's labels are bins between edges that the caller gave, as in a histogram.

    The labels are the intervals themselves, so this keeps only a checksum of the edges, the last edge, and any period
    after which the values wrap around.
    """

    checksum: str
    #: This is the last edge, as `edge_text` spells it. It belongs to the last bin, although the bin's label excludes
    #: it.
    last: str
    #: If the values wrap around, as longitudes do, `period` is the length after which they repeat, and `first` is the
    #: first edge, at which a period starts.
    period: float | None = None
    first: float | None = None

    def wrapped(self, values: Any) -> Any:
        """Move each number by whole periods into ``[first, first + period)``, as a longitude of 370 becomes 10."""
        assert self.period is not None and self.first is not None
        with np.errstate(invalid="ignore"):  # An infinite value becomes NaN, which is in no bin.
            values = values - np.floor((values - self.first) / self.period) * self.period
        return np.maximum(values, self.first)  # Rounding must not move a value out of the first bin.

    def ranges(self, low: float | None, high: float | None) -> list[tuple[float | None, float | None]]:
        """Return the one or two ``(low, high)`` ranges that the values from `low` to `high` wrap around into.

        With a period of 360 from 0, the values 350 to 370 give ``[(350, None), (None, 10)]``. None is an open end.
        """
        assert self.period is not None and self.first is not None
        low, high = (None if end is None or math.isinf(end) else end for end in (low, high))
        start, stop = (None if end is None else float(self.wrapped(end)) for end in (low, high))
        if low is None or high is None or start is None or stop is None:
            return [(start, None if high == self.first + self.period else stop)]
        if high - low >= self.period:
            return [(start, None), (None, start)]
        return [(start, stop)] if start <= stop else [(start, None), (None, stop)]

    def __str__(self) -> str:
        return "bins between given edges" + (f" with a period of {self.period:g}" if self.period else "")


Bins: TypeAlias = Frequency | Edges


def edge_text(edge: Any) -> str:
    """Return a number, a time or a duration as text that does not depend on its type, unit or zone.

    Anything else gives the empty string.
    """
    if isinstance(edge, pd.Timestamp | pd.Timedelta):
        return str((edge.tz_convert(None) if getattr(edge, "tz", None) else edge).isoformat())
    return repr(float(edge) + 0.0) if isinstance(edge, int | float | np.number) else ""


def edges_checksum(edges: Any, memory: int) -> str:
    """Return a checksum of a pandas Index of bin edges. Integers give the same checksum as the equal floats."""
    column, array = from_pandas(None, edges.astype(np.float64) if edges.dtype.kind in "iu" else edges)
    return table_checksum(HeldTable([column], [array]), memory)


def are_same_bins(first: Bins | None, second: Bins | None) -> bool:
    if isinstance(first, Frequency) and isinstance(second, Frequency):
        return first.has_steps_of(second) and first.zone == second.zone
    if isinstance(first, Edges) and isinstance(second, Edges):
        return first.checksum == second.checksum and len({first.period, second.period} - {None}) < 2
    return first == second


def _are_starts(frequency: Frequency, column: Column, array: Any) -> Array:
    """Return a mask of the labels in an Arrow array that are times at which one of the frequency's bins starts."""
    column, array = column.plain(array)
    is_time = pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)
    if not is_time or bool(getattr(array.type, "tz", None)) != bool(frequency.zone):
        return np.zeros(len(array), bool)
    times, is_between_ticks = converted(array, pa.timestamp(frequency.unit, getattr(array.type, "tz", None)))
    ticks = frequency.ticks_of(pc.coalesce(times, pa.scalar(0, times.type)))
    return (frequency.starts(ticks) == ticks) & ~is_between_ticks & ~missing(array)


def first_stray(frequency: Frequency, table: LabelTable, memory: int) -> int | None:
    """Return the position of the first label that is not the start of one of a frequency's bins, or None."""
    for start, arrays in table.stretches(memory):
        if not (are_starts := _are_starts(frequency, table.columns[0], arrays[0]) & (len(arrays) == 1)).all():
            return start + int(are_starts.argmin())
    return None


def ticks_of(frequency: Frequency, table: LabelTable) -> Array:
    """Convert a table of the times at which bins start to int64 counts of `frequency.unit` since 1970."""
    return frequency.ticks_of(table.columns[0].plain(table.whole()[0])[1])


def starts_between(frequency: Frequency, first: int, last: int, dim: str, memory: int) -> Array:
    """Return the start times of all the frequency's bins from the start `first` to the start `last`, inclusive.

    Times are counts of `frequency.unit` since 1970. Raise BudgetError if labelling the bins would not fit `memory`.
    """
    count = frequency.count_between(first, last)
    check_room(48 * count, memory, f"Labelling the {count:,} bins of {dim!r}")
    return frequency.between(first, last)


def holding_bins(frequency: Frequency, times: Any) -> Any:
    """Return the start of the bin that each time of a DatetimeIndex lies in."""
    return frequency.index_of(frequency.starts(frequency.ticks_of(pa.array(times))), times.unit)


def bin_labels(frequency: Frequency, ticks: Array, like: Column) -> LabelTable:
    """Return a label table of time bins that start at `ticks`, which count `frequency.unit` since 1970.

    The table's column takes its name from the column `like`, and also its unit of time where that holds the starts.
    """
    like = (like.categories or like).named(like.name)
    unit = as_index([column_of_type(None, like.type)], [like.nulls(0)]).unit
    column, array = from_pandas(like.name, frequency.index_of(ticks, unit))
    return HeldTable([column], [array])
