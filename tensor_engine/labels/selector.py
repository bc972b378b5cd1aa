"""Finding the positions of a label, a list or a slice in one table of labels, which is read a stretch at a time."""

import datetime
import numbers
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.bins import Bins, Edges, edge_text, holding_bins
from tensor_engine.labels.columns import Column, are_convertible, as_index, as_printed, converted
from tensor_engine.labels.frequencies import Frequency
from tensor_engine.labels.given import label_table, to_index
from tensor_engine.labels.libraries import pa, pc, pd
from tensor_engine.labels.matching import Coder, alike, check_room, hits
from tensor_engine.labels.order import is_ascending
from tensor_engine.labels.tables import HeldTable, LabelTable, PickedTable, subset

_NANOSECOND_YEARS = range(1679, 2261)


def _start_of(period: Any) -> Any:
    """Return the first instant of a period, also in the years that nanoseconds do not reach."""
    if period.year in _NANOSECOND_YEARS:
        return period.start_time
    return pd.Timestamp(np.datetime64(period.asfreq("us", "start").ordinal, "us"))


def _end_of(period: Any) -> Any:
    if period.year in _NANOSECOND_YEARS:
        return period.end_time
    return pd.Timestamp(np.datetime64(period.asfreq("us", "end").ordinal, "us"))


class PartialBinError(ValueError):
    """Stored entries were to be removed for a time that is only a part of its bin."""


class Selector:
    """Finds the positions of wanted labels, lists or slices in `table`, which has an axis's labels or one annotation.

    `is_found` says that the labels were collected from the rows of a data table, and not listed by the caller. Slices
    then go by value, and 12 matches "12". `bins` describes the bins that the labels stand for, if any. With
    `is_deleting`, a time that is only a part of its bin is an error, because the whole bin would be removed.
    """

    def __init__(
        self,
        table: LabelTable,
        dim: str,
        memory: int,
        is_found: bool = False,
        bins: Bins | None = None,
        is_deleting: bool = False,
    ) -> None:
        self._table, self._dim, self._memory, self._is_found = table, dim, memory, is_found
        self._bins, self._is_deleting = bins, is_deleting
        #: This empty Index has the type of the labels, or of their categories.
        self._kind = self._as_index([column.nulls(0) for column in table.columns])
        self._ends = self._kind.left if isinstance(self._kind, pd.IntervalIndex) else self._kind

    def _as_index(self, arrays: Sequence[Any]) -> Any:
        """Convert rows of the table to a pandas Index, with categories replaced by their values."""
        columns, arrays = zip(*map(Column.plain, self._table.columns, arrays), strict=True)
        if len(arrays) == 1 and (pa.types.is_date(arrays[0].type) or pa.types.is_timestamp(arrays[0].type)):
            return pd.DatetimeIndex(arrays[0].to_pandas(date_as_object=False))
        return as_index(columns, arrays)

    def _unknown_label_error(self, label: Any, others: int = 0) -> KeyError:
        label = label.item() if isinstance(label, np.generic) and label.dtype.kind not in "mM" else label
        kind = " x ".join(column.label for column in self._table.columns)
        example = f"Its labels are {kind}, such as {self._table.at(0)!r}." if self._table.length else "It has none."
        return KeyError(
            f"{label!r}{f' (and {others:,} more)' * bool(others)} is not a label of {self._dim!r}. {example}"
        )

    def _where(self, test: Callable[[Any], Any]) -> Array:
        """Return the positions of the labels that pass `test`, which maps a batch of Arrow arrays to a mask."""
        found, count = [np.empty(0, np.int64)], 0
        for start, arrays in self._table.stretches(self._memory):
            found.append(start + np.flatnonzero(pd.array(test(arrays), "boolean").to_numpy(bool, na_value=False)))
            check_room(16 * (count := count + len(found[-1])), self._memory, f"This selection on {self._dim!r}")
        return np.concatenate(found)

    def _span(self, label: Any) -> tuple[Any, Any]:
        """Return the least and the greatest value that a label stands for, which for most labels are the label itself.

        On an axis of times, a date, a period or text such as "2024-03" covers all of the time that it names. Raise
        KeyError if such an axis cannot read the label as a time.
        """
        try:
            if isinstance(self._ends, pd.DatetimeIndex):
                if isinstance(label, int | float | np.number) and not isinstance(label, np.timedelta64):
                    raise ValueError
                first = last = _start_of(label) if isinstance(label, pd.Period) else pd.Timestamp(label)
                if isinstance(label, pd.Period) or (isinstance(label, str) and first.tz is None):
                    last = _end_of(pd.Period(label))
                elif type(label) is datetime.date:
                    last = _end_of(pd.Period(label, "D"))
                return self._in_labels_zone(first, True), self._in_labels_zone(last, False)
            if isinstance(self._ends, pd.PeriodIndex):
                period = pd.Period(label) if isinstance(label, str | pd.Period) else pd.Period(label, self._ends.freq)
                return period.asfreq(self._ends.freq, "start"), period.asfreq(self._ends.freq, "end")
            if isinstance(self._ends, pd.TimedeltaIndex):
                return (pd.Timedelta(label),) * 2
        except (ValueError, TypeError):
            raise self._unknown_label_error(label) from None
        if self._ends.dtype.kind == "f" and isinstance(label, float) and isinstance(self._ends.dtype, np.dtype):
            label = as_printed(np.array([label]), self._ends.dtype)[0]
        elif self._ends.dtype.kind in "iu" and isinstance(label, float) and label.is_integer():
            label = int(label)  # Large integers would be rounded to be compared with a float.
        return label, label

    def _in_labels_zone(self, time: Any, is_first: bool) -> Any:
        """Give a time without a zone the labels' zone. Raise ValueError if only the time has a zone.

        `is_first` says that the time starts a span, which decides how a time that the clock skips or repeats is read.
        """
        if time.tz is not None and self._ends.tz is None:
            raise ValueError
        if time.tz is None and self._ends.tz is not None:
            shift = "shift_forward" if is_first else "shift_backward"
            return time.tz_localize(self._ends.tz, ambiguous=is_first, nonexistent=shift)
        return time

    def _between(self, low: Any, high: Any) -> Array:
        """Return the positions whose labels are from `low` to `high`, inclusive. None is an open end.

        An interval counts if any of its values is in that range.
        """

        def test(arrays: Sequence[Any]) -> Any:
            index = self._as_index(arrays)
            inside = pd.array(index.notna(), "boolean")
            if isinstance(index, pd.IntervalIndex):
                has_right = index.closed_right or (isinstance(self._bins, Edges) and edge_text(low) == self._bins.last)
                inside &= low is None or (index.right >= low if has_right else index.right > low)
                return inside & (high is None or (index.left <= high if index.closed_left else index.left < high))
            return inside & (low is None or index >= low) & (high is None or index <= high)

        try:
            return self._where(test)
        except TypeError:
            raise self._unknown_label_error(high if low is None else low) from None

    def _periodic_bins(self, *values: Any) -> Edges | None:
        """Return the axis's bins if they wrap around, as longitudes do, and all `values` are numbers or None.

        Otherwise return None.
        """
        are_numbers = all(isinstance(value, numbers.Real | None) for value in values)
        return self._bins if are_numbers and isinstance(self._bins, Edges) and self._bins.period else None

    def _wrapping_slice(self, bins: Edges, start: Any, stop: Any) -> Array:
        """Return the positions of the bins from the value `start` to `stop` on an axis that wraps around.

        For longitudes, 350 to 10 gives the bins up to 360 and then those from 0.
        """
        is_flipped = self._descends()
        if is_flipped and start is not None and stop is not None and start > stop:
            start, stop = stop, start
        sections = [self._between(*ends)[:: -1 if is_flipped else 1] for ends in bins.ranges(start, stop)]
        found: Array = pd.unique(np.concatenate(sections))
        return found[::-1] if is_flipped else found

    def _category_slice(self, start: Any, stop: Any) -> Array:
        """Return the positions between two ordered categories, which need not be on the axis themselves."""
        categories = self._table.columns[0].category_type.categories
        for end in (start, stop):
            if end is not None and end not in categories:
                raise self._unknown_label_error(end)
        low = 0 if start is None else categories.get_loc(start)
        high = len(categories) if stop is None else categories.get_loc(stop)
        return self._sorted(self._where(lambda arrays: pd.Series(arrays[0].to_pandas()).between(low, high)))

    def _position_of(self, label: Any, last: bool) -> int:
        """Return the first or the last position of a label."""
        return int(self.listed([label])[-1 if last else 0])

    def _text_slice(self, start: Any, stop: Any) -> range | Array:
        """Return the positions of the labels from `start` to `stop` inclusive, for labels that are not numbers or
        times.

        Text and ordered categories that were collected from the rows of a table are selected by value, in sorted order.
        So are ascending ordered categories, and ascending text if an end is not on the axis. Otherwise the slice runs
        from the position of `start` to that of `stop`, and an unknown end raises KeyError.
        """
        is_ordered = len(self._table.columns) == 1 and self._table.columns[0].is_ordered
        if is_ordered and (self._is_found or is_ascending(self._table, self._memory)):
            return self._category_slice(start, stop)
        is_text = len(self._table.columns) == 1 and self._table.columns[0].is_text
        is_text &= all(isinstance(end, str | None) for end in (start, stop))
        if is_text and self._is_found:
            return self._sorted(self._between(start, stop))
        try:
            first = 0 if start is None else self._position_of(start, False)
            return range(first, self._table.length if stop is None else self._position_of(stop, True) + 1)
        except KeyError:
            if not (is_text and is_ascending(self._table, self._memory)):
                raise
        return self._between(start, stop)

    def _sorted(self, positions: Array) -> Array:
        """Put positions in the order of their labels, which appends may have left in any order."""
        if is_ascending(chosen := subset(self._table, positions), self._memory):
            return positions
        check_room(len(positions) * (2 * chosen.row_bytes + 24), self._memory, f"Sorting a slice of {self._dim!r}")
        return positions[pc.sort_indices(chosen.whole()[0]).to_numpy()]

    def sliced(self, wanted: slice) -> range | Array:
        """Return the positions of a slice of labels. Both ends are included, and the step counts positions."""
        if not isinstance(wanted.step, int | np.integer | None):
            raise TypeError(
                f"The step of a slice of {self._dim!r} counts positions, so it must be an integer; got {wanted.step!r}."
            )
        start, stop = (wanted.stop, wanted.start) if (wanted.step or 1) < 0 else (wanted.start, wanted.stop)
        if start is None and stop is None:
            return range(self._table.length)[:: wanted.step]
        if self._ends.dtype.kind not in "iufmM" and not isinstance(self._ends, pd.PeriodIndex):
            return self._text_slice(start, stop)[:: wanted.step]
        if isinstance(start, pd.Interval) or isinstance(stop, pd.Interval):
            start, stop = (end.mid if isinstance(end, pd.Interval) else end for end in (start, stop))
        if bins := self._periodic_bins(start, stop):
            return self._wrapping_slice(bins, start, stop)[:: wanted.step]
        first, last = ((None, None) if end is None else self._span(end) for end in (start, stop))
        found = self._between(first[0], last[1])
        if not len(found) and start is not None and stop is not None and self._descends():
            found = self._between(last[0], first[1])
        elif self._is_found and self._kind.dtype.kind in "iufmM" and not self._table.columns[0].categories:
            is_flipped = len(found) > 1 and is_ascending(subset(self._table, found[::-1]), self._memory)
            found = found if is_flipped and self._descends() else self._sorted(found)
        return found[:: wanted.step]

    def _descends(self) -> bool:
        ends = self._as_index(
            self._table.take(np.array([0, self._table.length - 1] if self._table.length else [], int))
        )
        return bool(ends.is_monotonic_decreasing and ends.is_unique)

    def one(self, label: Any, skips_unknown: bool = False) -> int | Array:
        """Return the position of a label, or an array of positions if it matches several.

        A value matches the bin or interval that holds it. A time such as "2024-03", which is longer than a day, or a
        label of only the first of several levels, may give an array even for one match. An unknown label raises
        KeyError, or with `skips_unknown` gives an empty array.
        """
        try:
            return self._one(label)
        except KeyError:
            if skips_unknown:
                return np.empty(0, np.int64)
            raise

    def _bin_containing(self, label: Any, span: tuple[Any, Any]) -> int | Array:
        """Return the position of the time bin that contains both times in `span`, the first and last that `label`
        covers.

        Return an array if the axis repeats that bin, and raise KeyError if it has no such bin.
        """
        is_in_one = isinstance(self._bins, Frequency) and holding_bins(self._bins, self._instants(span)).nunique() == 1
        if is_in_one and len(found := self.listed([span[0]], skips_unknown=True)):
            return int(found[0]) if len(found) == 1 else found
        raise self._unknown_label_error(label)

    def _one(self, label: Any) -> int | Array:
        if not self._is_exact(label):
            bins = self._periodic_bins(label)
            found = self._between(*(span := self._span(float(bins.wrapped(label)) if bins else label)))
            if not len(found):
                return self._bin_containing(label, span)
            is_month = isinstance(self._ends, pd.DatetimeIndex) and span[1] - span[0] > pd.Timedelta(hours=25)
            return int(found[0]) if len(found) == 1 and not is_month else found
        if self._kind.nlevels > 1 and not isinstance(label, tuple):
            return Selector(PickedTable(self._table, [0]), self._dim, self._memory).listed([label])
        found = self.listed([label])
        return int(found[0]) if len(found) == 1 else found

    def _is_exact(self, label: Any) -> bool:
        """Return whether a label is matched by equality, and not as a span of time or a value within an interval."""
        if isinstance(label, tuple | pd.Interval) or pd.isna(label):
            return True
        return not isinstance(self._kind, pd.IntervalIndex | pd.DatetimeIndex | pd.PeriodIndex)

    def _instants(self, wanted: Any) -> Any:
        """Convert the times `wanted` to a DatetimeIndex that can be compared with the axis's labels.

        A time that is finer than the labels' unit may be rounded down only if the axis has time bins.
        """
        kind, may_round = self._kind, isinstance(self._bins, Frequency)
        if isinstance(wanted, pd.DatetimeIndex):
            return wanted.tz_localize(kind.tz) if wanted.tz is None else wanted
        times = (pd.NaT if pd.isna(each) else self._span(each)[0] for each in wanted)
        instants = np.array([each.as_unit(kind.unit, round_ok=may_round).asm8 for each in times], f"M8[{kind.unit}]")
        return pd.DatetimeIndex(instants, tz="UTC" if kind.tz else None)

    def _bin_starts(self, times: Any) -> Any:
        """Return the start of the time bin that each of `times` lies in, which is that bin's label.

        Return `times` as they are if the axis has no time bins, if a time is missing, or if only one side has a time
        zone. When deleting, raise `PartialBinError` for a time that is not the start of its bin.
        """
        if not isinstance(self._bins, Frequency) or times.hasnans or bool(times.tz) != bool(self._kind.tz):
            return times
        starts = holding_bins(self._bins, times)
        if self._is_deleting and (is_inside := starts != times).any():
            time, start = (each[is_inside.argmax()] for each in (times, starts))
            raise PartialBinError(
                f"{self._dim!r} has {self._bins}, and {time.tz_convert(start.tz) if start.tz else time} is only a part "
                f"of one. Entries can be removed only for a whole bin. To do that, give its label, '{start}'."
            )
        return starts

    def _as_label_kind(self, wanted: Any) -> Any:
        """Convert an Index of wanted labels to the kind of values that the table has, such as text to times."""
        kind = self._kind
        if isinstance(kind, pd.DatetimeIndex):
            return self._bin_starts(self._instants(wanted))
        is_text = kind.nlevels == 1 and (self._table.columns[0].categories or self._table.columns[0]).is_text
        if is_text and all(isinstance(each, uuid.UUID) for each in wanted):
            return wanted.map(str)
        # Whether ids were found as integers or as text can depend on the rows that a file happened to have.
        if self._is_found and is_text and wanted.inferred_type == "integer":
            return wanted.map(str, na_action="ignore")
        if self._is_found and kind.dtype.kind in "iu" and wanted.inferred_type == "string":
            return to_index([int(each) if str(int(each)) == each else each for each in wanted], self._dim)
        if isinstance(kind, pd.PeriodIndex):
            return wanted.astype(kind.dtype)
        if isinstance(kind, pd.TimedeltaIndex):
            return pd.to_timedelta(wanted)
        if kind.dtype.kind == wanted.dtype.kind == "f":
            own = getattr(kind.dtype, "numpy_dtype", kind.dtype)
            return pd.Index(
                as_printed(wanted.to_numpy(getattr(wanted.dtype, "numpy_dtype", None), na_value=np.nan), own)
            )
        return wanted

    def _in_own_types(self, wanted: LabelTable) -> LabelTable:
        """Convert wanted numbers and times to the labels' types. Raise ValueError if that would change a value."""
        columns, arrays = list(wanted.columns), wanted.whole()
        for place, own in enumerate(self._table.columns[: len(columns)]):
            (column, array), own = columns[place].plain(arrays[place]), own.categories or own
            if are_convertible(column, own):
                columns[place], (arrays[place], is_lost) = own, converted(array, own.type)
                if is_lost.any():
                    raise ValueError
        return HeldTable(columns, arrays)

    def listed(self, labels: Any, skips_unknown: bool = False) -> Array:
        """Return all the positions of each label, in the order in which the labels are given.

        An unknown label raises KeyError, or with `skips_unknown` is left out.
        """
        wanted = to_index(labels, f"The labels to select on {self._dim!r}")
        if not len(wanted):
            return np.empty(0, np.int64)
        is_within = isinstance(self._kind, pd.IntervalIndex) and not self._is_exact(wanted[0])
        if is_within or (self._kind.nlevels > 1 and wanted.nlevels == 1):
            return np.concatenate([np.atleast_1d(self.one(label, skips_unknown)) for label in wanted])
        coder = Coder()
        try:
            typed = (
                pd.Index([None] * len(wanted))
                if wanted.nlevels == 1 and wanted.isna().all()
                else self._as_label_kind(wanted)
            )
            table, asked = alike([self._table, self._in_own_types(label_table(typed, self._dim))], self._dim)
            own = coder.add(asked.whole())
            found = [(np.empty(0, np.int64), np.empty(0, np.int32)), *hits(coder, table, self._memory)]
        except PartialBinError:
            raise
        # The wanted labels have another type than the table's, or mixed types.
        except (KeyError, TypeError, ValueError):
            if half := len(wanted) // 2:
                sections = wanted[:half].tolist(), wanted[half:].tolist()
                return np.concatenate([self.listed(section, skips_unknown) for section in sections])
            if skips_unknown:
                return np.empty(0, np.int64)
            raise self._unknown_label_error(wanted[0]) from None
        positions, codes = map(np.concatenate, zip(*found, strict=True))
        counts = np.bincount(codes, minlength=len(coder))
        if not (lengths := counts[own]).all() and not skips_unknown:
            raise self._unknown_label_error(wanted[int(lengths.argmin())], int((counts == 0).sum()) - 1)
        shifts = (counts.cumsum() - counts)[own] - (lengths.cumsum() - lengths)
        return positions[codes.argsort(kind="stable")][shifts.repeat(lengths) + np.arange(lengths.sum())]
