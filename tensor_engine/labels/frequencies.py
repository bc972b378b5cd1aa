"""Bins of time of one frequency, such as days or months, by the clock of a time zone.

Times are counted here as int64 ticks since 1970 in UTC. A bin starts when the clock first reaches a multiple of the
frequency, and ends where the next one starts, so every instant lies in exactly one bin however the clock is changed.
"""

import datetime
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.columns import as_index, column_of_type
from tensor_engine.labels.libraries import pa, pd

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_HOUR, _DAY = 3600 * 10**9, 86_400 * 10**9
_MONTHS = {"M": 1, "Q": 3, "Y": 12}
_MONTH_NAMES = "JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"
_DAY_NAMES = "SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"
_FIRST_MONDAY = -10  # The week that pandas numbers 0 starts this many days from 1970.


def is_frequency(bins: Any) -> bool:
    return isinstance(bins, str | datetime.timedelta | np.timedelta64 | pd.offsets.BaseOffset)


def _parsed(given: Any) -> tuple[int, int, int]:
    """Parse a pandas frequency, and return a bin's length in months, its length in nanoseconds, and an origin.

    One of the two lengths is 0. The origin is the start of some bin, counted from 1970 in the unit of the other.
    """
    match = re.fullmatch(r"(\d*)(W|M|Q|Y)([SE]?)(?:-([A-Z]{3}))?", str(getattr(given, "freqstr", given)))
    if not match:
        given = pd.Timedelta(given) if isinstance(given, np.timedelta64) else given
        return 0, pd.tseries.frequencies.to_offset(given).nanos, 0
    count, letter, names_start, anchor = int(match[1] or 1), match[2], match[3] == "S", match[4]
    if letter == "W":  # The anchor is the last day of a week. Weeks are counted as pandas numbers its periods.
        return 0, count * 7 * _DAY, (_FIRST_MONDAY + _DAY_NAMES.index(anchor or "SUN")) * _DAY
    if anchor is None:
        return count * _MONTHS[letter], 0, 0
    month = _MONTH_NAMES.index(anchor)
    return count * _MONTHS[letter], 0, month if names_start else month - 11


@dataclass(frozen=True)
class Frequency:
    """A frequency cuts time into bins of some `months`, or else of some `nanoseconds`.

    One bin starts at `origin`, which is counted in the same unit since 1970.
    """

    months: int
    nanoseconds: int
    origin: int
    zone: str | None
    #: This is the frequency as the caller spelled it, for messages.
    name: str

    @classmethod
    def of(cls, given: Any, zone: str | None, dim: str) -> Self:
        """Parse the frequency that the caller gave for the axis `dim`, or raise ValueError."""
        try:
            months, nanoseconds, origin = _parsed(given)
        except (TypeError, ValueError):
            months = nanoseconds = origin = 0
        if months + nanoseconds <= 0:
            raise ValueError(f"The bins of {dim!r} must be edges, or a frequency such as '1D' or 'MS'; got {given!r}.")
        return cls(months, nanoseconds, origin % (months + nanoseconds), zone, str(getattr(given, "freqstr", given)))

    def __str__(self) -> str:
        return f"bins of {self.name!r}" + (f" in {self.zone}" if self.zone else "")

    def has_steps_of(self, other: "Frequency") -> bool:
        """Return whether two frequencies are the same apart from their time zones."""
        return (self.months, self.nanoseconds, self.origin) == (other.months, other.nanoseconds, other.origin)

    @property
    def unit(self) -> str:
        """Return the unit of integer times: the coarsest of "s", "ms", "us" and "ns" that divides a bin's length."""
        return next(unit for unit, length in _NANOSECONDS.items() if not self.nanoseconds % length)

    def _ticks(self, nanoseconds: int) -> int:
        return nanoseconds // _NANOSECONDS[self.unit]

    def ticks_of(self, times: Any) -> Array:
        """Convert Arrow times or dates to int64 counts of `self.unit` since 1970, rounded down."""
        return times.to_numpy(zero_copy_only=False).astype(f"M8[{self.unit}]").view(np.int64)

    def index_of(self, ticks: Array, unit: str) -> Any:
        """Convert integer counts of `self.unit` since 1970 to a DatetimeIndex in the frequency's time zone.

        The index has the given `unit`, unless that is too coarse or its range is too short.
        """
        kind = pa.timestamp(self.unit, self.zone)
        index = as_index([column_of_type(None, kind)], [pa.array(ticks, kind)])
        length = min(_NANOSECONDS[unit], _NANOSECONDS[self.unit])
        fits = int(np.abs(ticks).max(initial=0)) * _NANOSECONDS[self.unit] // length < 2**63
        return index.as_unit(unit) if fits and length == _NANOSECONDS[unit] else index

    def _offsets(self, instants: Array) -> Array:
        """Return the time zone's offset from UTC at each UTC time. Both are integers in `self.unit`."""
        times = pd.DatetimeIndex(instants.view(f"M8[{self.unit}]")).tz_localize("UTC")
        return times.tz_convert(self.zone).tz_localize(None).asi8 - instants

    def _numbers(self, clock: Array) -> Array:
        """Return the number of the bin that each local time in `clock` lies in. Bin 0 starts at `origin`."""
        if self.months:
            return (clock.view("M8[s]").astype("M8[M]").view(np.int64) - self.origin) // self.months
        return (clock - self._ticks(self.origin)) // self._ticks(self.nanoseconds)

    def _readings(self, numbers: Array) -> Array:
        """Return the local time at which each numbered bin starts, in `self.unit` since 1970."""
        if self.months:
            return (numbers * self.months + self.origin).view("M8[M]").astype("M8[s]").view(np.int64)
        return numbers * self._ticks(self.nanoseconds) + self._ticks(self.origin)

    def _changes(self, before: Array, after: Array) -> Array:
        """Return the time at which the zone's UTC offset changes between each time in `before` and that in `after`."""
        offsets = self._offsets(after)
        while (after - before > 1).any():
            middle = before + (after - before) // 2
            is_changed = self._offsets(middle) == offsets
            before, after = np.where(is_changed, before, middle), np.where(is_changed, middle, after)
        return after

    def _first_reaching(self, readings: Array) -> Array:
        """Return the first UTC time at which the local clock shows each time in `readings`, or jumps past it."""
        day = self._ticks(_DAY)
        earlier, later = (readings - self._offsets(readings + shift) for shift in (-day, day))
        instants = np.where(earlier + self._offsets(earlier) == readings, earlier, later)
        if (is_skipped := instants + self._offsets(instants) != readings).any():
            instants[is_skipped] = self._changes(later[is_skipped], earlier[is_skipped])
        return instants

    def starts(self, instants: Array) -> Array:
        """Return the start of the bin that each time lies in. All times count `self.unit` since 1970 in UTC."""
        if self.zone is None or not len(instants):
            return self._readings(self._numbers(instants))
        offsets = self._offsets(instants)
        numbers = self._numbers(instants + offsets)
        if not self.months and self.nanoseconds <= _HOUR:
            # A change of the clock starts a new short bin, so an hour that the clock repeats is two bins.
            starts = self._readings(numbers) - offsets
            if (is_cut := self._offsets(starts) != offsets).any():
                starts[is_cut] = self._changes(starts[is_cut], instants[is_cut])
            return starts
        # After the clock is set back, an instant may read as an earlier bin than the one that has already begun.
        low, high = int(numbers.min()), int(numbers.max())
        near = np.arange(low, high + 1) if high - low < len(numbers) else np.unique(numbers)
        ahead = np.arange(2 if self.months else 2 + _DAY // self.nanoseconds)
        starts = self._first_reaching(self._readings(np.unique(near[:, None] + ahead)))
        return starts[starts.searchsorted(instants, "right") - 1]

    def _shortest(self) -> int:
        """Return a bin's length in `self.unit`, counting a month as 28 days and ignoring changes of the clock."""
        return self._ticks(self.nanoseconds or 28 * self.months * _DAY)

    def count_between(self, first: int, last: int) -> int:
        """Estimate the number of bins from the one that starts at `first` to the one that starts at `last`, inclusive.

        Both times count `self.unit` since 1970.
        """
        return (last - first) // self._shortest() + 1

    def between(self, first: int, last: int) -> Array:
        """Return the starts of all bins from the start `first` to the start `last`, inclusive."""
        found = new = np.unique(self.starts(np.append(np.arange(first, last, self._shortest()), last)))
        while len(new := np.setdiff1d(self.starts(new[new > first] - 1), found)):  # Some bins are cut short.
            found = np.union1d(found, new)
        return found
