"""The calendars of climate models, in which a date is known by its year, month and day. cftime counts their days."""

import datetime
import functools
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.model import Array

_LAST_YEAR = 200_000  # Microseconds overflow soon after it.
_MICROSECOND = datetime.timedelta(microseconds=1)


@functools.lru_cache(maxsize=2**12)
def _month(calendar: str, has_year_zero: bool, number: int) -> tuple[int, int]:
    """Return the first day and the length in days of the month `number` in a cftime calendar, or zeros if it has none.

    Both months and days are counted from the start of 1970.
    """
    year, month = divmod(number, 12)
    if abs(year := year + 1970) > _LAST_YEAR or (year < 1 and not has_year_zero):
        return 0, 0
    date = functools.partial(import_extra("cftime", "xarray").datetime, calendar=calendar, has_year_zero=has_year_zero)
    first, following = date(year, month + 1, 1), date(year + (month == 11), (month + 1) % 12 + 1, 1)
    return (first - date(1970, 1, 1)).days, (following - first).days


class Calendar:
    """Converts dates to times since 1970 in a climate model's calendar, such as one with 360 days in a year.

    The calendar is that of the cftime date `example`.
    """

    def __init__(self, example: Any) -> None:
        self.name, self._has_year_zero = str(example.calendar), bool(example.has_year_zero)

    def counted(self, dates: Array) -> Array:
        """Return the microseconds from the start of 1970 to each cftime date, in its own calendar, as datetime64.

        The results keep the dates' order and spacing, but need not show the same year, month and day.
        """
        start = dates.flat[0].replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
        return np.array([(each - start) // _MICROSECOND for each in dates.flat]).view("M8[us]").reshape(dates.shape)

    def days(self, real_days: Array, later: Array | int) -> tuple[Array, Array]:
        """Convert days since 1970 in the real calendar to days since 1970 in this one, keeping year, month and day.

        Also return a mask of the dates that this calendar lacks. `later` is added to the day of the month, so that a
        date can be one that the real calendar lacks, such as 30 February.
        """
        months = real_days.view("M8[D]").astype("M8[M]")
        within = real_days - months.astype("M8[D]").view(np.int64) + later
        distinct, rows = np.unique(months.view(np.int64), return_inverse=True)
        found = np.array([_month(self.name, self._has_year_zero, number) for number in distinct.tolist()], np.int64)
        firsts, lengths = found.reshape(-1, 2).T
        return firsts[rows] + within, within >= lengths[rows]
