"""Rolling windows whose length is a duration, on an axis of times."""

import datetime
from typing import Any

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.axes import Axis
from tensor_engine.labels.columns import as_index
from tensor_engine.labels.libraries import pd
from tensor_engine.labels.matching import check_room


def is_duration(window: Any) -> bool:
    return isinstance(window, str | datetime.timedelta | np.timedelta64) or hasattr(window, "freqstr")


def _duration(window: Any) -> Any:
    try:
        duration = _length(pd.tseries.frequencies.to_offset(window)) if _is_offset(window) else pd.Timedelta(window)
    except ValueError:
        duration = pd.NaT
    if not duration > pd.Timedelta(0):
        raise ValueError(
            f"A window must be a number of positions, or a fixed, positive duration such as '7D', '1W' or '90min'; got "
            f"{window!r}. Give months and years in days."
        )
    return duration


def _length(offset: Any) -> Any:
    """Return the length of a pandas offset as a Timedelta, or raise ValueError if pandas gives it no fixed length.

    Plain weeks, "W", which pandas reads as "W-SUN", count as seven days.
    """
    is_weeks = offset.name in ("W", "W-SUN")
    return pd.Timedelta(weeks=offset.n) if is_weeks else pd.Timedelta(offset.nanos)


def _is_offset(window: Any) -> bool:
    return not isinstance(window, datetime.timedelta | np.timedelta64)


def _times(axis: Axis, dim: str, memory: int) -> Any:
    index = None
    if table := axis.labels:
        check_room(48 * table.length, memory, f"Finding the windows of {dim!r}")
        index = as_index(table.columns, table.whole())
    if index is not None and index.inferred_type == "date":
        index = pd.DatetimeIndex(index)
    if index is None or not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        raise TypeError(
            f"A window that is a duration needs times as labels, and {dim!r} has none. Give a number of positions, "
            "or add the times with with_labels."
        )
    if index.hasnans or not index.is_monotonic_increasing:
        raise ValueError(
            f"The times of {dim!r} must ascend, and none may be missing. Put them in order first, as with "
            f"sel({dim}=t.labels[{dim!r}].dropna().unique().sort_values())."
        )
    return index


def window_starts(axis: Axis, dim: str, window: Any, memory: int) -> Array:
    """Return, for each position of an axis of times, the first position of the rolling window that ends there.

    `window` is a duration such as "7D". A time exactly that long before is outside the window, as in pandas. If the
    times have a zone, no two share a date, and the window is whole days, the days are counted by the calendar.
    """
    duration, times = _duration(window), _times(axis, dim, memory)
    if getattr(times, "tz", None) and duration == duration.floor("D"):
        # Seven days are seven daily labels, also in the weeks in which the clocks change.
        local = times.tz_localize(None)
        times = local.normalize() if local.normalize().is_unique else times
    ticks = times.asi8.view(np.uint64) - times.asi8.view(np.uint64)[:1]
    length = min(-(-duration // pd.Timedelta(1, times.unit)), 2**64 - 1)
    return np.where(ticks < length, 0, ticks.searchsorted(ticks - np.uint64(length), "right"))
