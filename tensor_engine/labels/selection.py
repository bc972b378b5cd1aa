"""From labels to positions, as `SparseTensor.sel` describes. The labels are read a stretch at a time."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.axes import Axis, axis_number, dims_of, merged
from tensor_engine.labels.columns import Column, are_convertible, as_index, converted
from tensor_engine.labels.given import is_numbering, label_table, to_index
from tensor_engine.labels.libraries import pa, pc, pd
from tensor_engine.labels.matching import Coder, alike, check_room, hits
from tensor_engine.labels.order import is_ascending
from tensor_engine.labels.tables import Held, LabelTable, Picked, subset

#: One position, whose axis goes; or several.
Selection: TypeAlias = int | range | Array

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


def _as_printed(numbers: Array, dtype: np.dtype[Any]) -> Array:
    """Return floats in a narrower type if they print the same in it, as 0.1 does in float32, and else as they are."""
    if dtype.itemsize >= numbers.dtype.itemsize:
        return numbers
    with np.errstate(over="ignore"):
        narrow = numbers.astype(dtype)
    return np.where(narrow.astype(str).astype(numbers.dtype) == numbers, narrow, numbers)


class _Selector:
    def __init__(self, table: LabelTable, dim: str, memory: int, is_found: bool = False) -> None:
        self._table, self._dim, self._memory, self._is_found = table, dim, memory, is_found
        #: An empty Index of the labels' type, or of their categories'.
        self._kind = self._plain([column.nulls(0) for column in table.columns])
        self._ends = self._kind.left if isinstance(self._kind, pd.IntervalIndex) else self._kind

    def _plain(self, arrays: Sequence[Any]) -> Any:
        columns, arrays = zip(*map(Column.plain, self._table.columns, arrays), strict=True)
        if len(arrays) == 1 and (pa.types.is_date(arrays[0].type) or pa.types.is_timestamp(arrays[0].type)):
            return pd.DatetimeIndex(arrays[0].to_pandas(date_as_object=False))
        return as_index(columns, arrays)

    def _unknown(self, label: Any, others: int = 0) -> KeyError:
        label = label.item() if isinstance(label, np.generic) and label.dtype.kind not in "mM" else label
        kind = " x ".join(column.label for column in self._table.columns)
        example = f"Its labels are {kind}, such as {self._table.at(0)!r}." if self._table.length else "It has none."
        return KeyError(f"{label!r}{f' (and {others:,} more)' * bool(others)} is no label of {self._dim!r}. {example}")

    def _where(self, test: Callable[[Any], Any]) -> Array:
        """The positions whose Arrow arrays pass a test."""
        found, count = [np.empty(0, np.int64)], 0
        for start, arrays in self._table.stretches(self._memory):
            found.append(start + np.flatnonzero(pd.array(test(arrays), "boolean").to_numpy(bool, na_value=False)))
            check_room(16 * (count := count + len(found[-1])), self._memory, f"Selecting so much of {self._dim!r}")
        return np.concatenate(found)

    def _span(self, label: Any) -> tuple[Any, Any]:
        """The least and the greatest value that a label stands for. A date as text covers its whole day or month."""
        try:
            if isinstance(self._ends, pd.DatetimeIndex):
                if isinstance(label, int | float | np.number) and not isinstance(label, np.timedelta64):
                    raise ValueError
                first = last = _start_of(label) if isinstance(label, pd.Period) else pd.Timestamp(label)
                if isinstance(label, pd.Period) or (isinstance(label, str) and first.tz is None):
                    last = _end_of(pd.Period(label))
                elif type(label) is datetime.date:
                    last = _end_of(pd.Period(label, "D"))
                return self._zoned(first, True), self._zoned(last, False)
            if isinstance(self._ends, pd.PeriodIndex):
                period = pd.Period(label) if isinstance(label, str | pd.Period) else pd.Period(label, self._ends.freq)
                return period.asfreq(self._ends.freq, "start"), period.asfreq(self._ends.freq, "end")
            if isinstance(self._ends, pd.TimedeltaIndex):
                return (pd.Timedelta(label),) * 2
        except (ValueError, TypeError):
            raise self._unknown(label) from None
        if self._ends.dtype.kind == "f" and isinstance(label, float) and isinstance(self._ends.dtype, np.dtype):
            label = _as_printed(np.array([label]), self._ends.dtype)[0]
        elif self._ends.dtype.kind in "iu" and isinstance(label, float) and label.is_integer():
            label = int(label)  # Large integers would be rounded to be compared with a float.
        return label, label

    def _zoned(self, time: Any, is_first: bool) -> Any:
        if time.tz is not None and self._ends.tz is None:
            raise ValueError
        if time.tz is None and self._ends.tz is not None:
            shift = "shift_forward" if is_first else "shift_backward"
            return time.tz_localize(self._ends.tz, ambiguous=is_first, nonexistent=shift)
        return time

    def _between(self, low: Any, high: Any) -> Array:
        """By value, with both ends. An interval counts if it has a value between them."""

        def test(arrays: Sequence[Any]) -> Any:
            index = self._plain(arrays)
            inside = pd.array(index.notna(), "boolean")
            if isinstance(index, pd.IntervalIndex):
                inside &= low is None or (index.right >= low if index.closed_right else index.right > low)
                return inside & (high is None or (index.left <= high if index.closed_left else index.left < high))
            return inside & (low is None or index >= low) & (high is None or index <= high)

        try:
            return self._where(test)
        except TypeError:
            raise self._unknown(high if low is None else low) from None

    def _ends_at(self, label: Any, last: bool) -> int:
        return int(self.listed([label])[-1 if last else 0])

    def _text_slice(self, start: Any, stop: Any) -> range | Array:
        """By value if the labels were found in rows. Others are cut as they lie, or by value if they are sorted."""
        is_text = len(self._table.columns) == 1 and self._table.columns[0].is_text
        is_text &= all(isinstance(end, str | None) for end in (start, stop))
        if is_text and self._is_found:
            return self._sorted(self._between(start, stop))
        try:
            first = 0 if start is None else self._ends_at(start, False)
            return range(first, self._table.length if stop is None else self._ends_at(stop, True) + 1)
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
        if not isinstance(wanted.step, int | np.integer | None):
            raise TypeError(f"The step of a slice of {self._dim!r} counts positions; got {wanted.step!r}.")
        start, stop = (wanted.stop, wanted.start) if (wanted.step or 1) < 0 else (wanted.start, wanted.stop)
        if start is None and stop is None:
            return range(self._table.length)[:: wanted.step]
        if self._ends.dtype.kind not in "iufmM" and not isinstance(self._ends, pd.PeriodIndex):
            return self._text_slice(start, stop)[:: wanted.step]
        if isinstance(start, pd.Interval) or isinstance(stop, pd.Interval):
            start, stop = (end.mid if isinstance(end, pd.Interval) else end for end in (start, stop))
        first, last = ((None, None) if end is None else self._span(end) for end in (start, stop))
        found = self._between(first[0], last[1])
        if not len(found) and start is not None and stop is not None and self._descends():
            found = self._between(last[0], first[1])
        elif self._is_found and self._kind.dtype.kind in "iufmM" and not self._table.columns[0].categories:
            is_flipped = len(found) > 1 and is_ascending(subset(self._table, found[::-1]), self._memory)
            found = found if is_flipped and self._descends() else self._sorted(found)
        return found[:: wanted.step]

    def _descends(self) -> bool:
        ends = self._plain(self._table.take(np.array([0, self._table.length - 1] if self._table.length else [], int)))
        return bool(ends.is_monotonic_decreasing and ends.is_unique)

    def one(self, label: Any) -> int | Array:
        if not self._is_exact(label):
            found = self._between(*(span := self._span(label)))
            if not len(found):
                raise self._unknown(label)
            is_month = isinstance(self._ends, pd.DatetimeIndex) and span[1] - span[0] > pd.Timedelta(hours=25)
            return int(found[0]) if len(found) == 1 and not is_month else found
        if self._kind.nlevels > 1 and not isinstance(label, tuple):
            return _Selector(Picked(self._table, [0]), self._dim, self._memory).listed([label])
        found = self.listed([label])
        return int(found[0]) if len(found) == 1 else found

    def _is_exact(self, label: Any) -> bool:
        """Whether it must equal a label, and is no span of time or value within an interval."""
        if isinstance(label, tuple | pd.Interval) or pd.isna(label):
            return True
        return not isinstance(self._kind, pd.IntervalIndex | pd.DatetimeIndex | pd.PeriodIndex)

    def _typed(self, wanted: Any) -> Any:
        kind = self._kind
        if isinstance(kind, pd.DatetimeIndex) and not isinstance(wanted, pd.DatetimeIndex):
            times = (pd.NaT if pd.isna(each) else self._span(each)[0] for each in wanted)
            instants = np.array([each.as_unit(kind.unit, round_ok=False).asm8 for each in times], f"M8[{kind.unit}]")
            return pd.DatetimeIndex(instants, tz="UTC" if kind.tz else None)
        if isinstance(kind, pd.DatetimeIndex) and wanted.tz is None:
            return wanted.tz_localize(kind.tz)
        if isinstance(kind, pd.PeriodIndex):
            return wanted.astype(kind.dtype)
        if isinstance(kind, pd.TimedeltaIndex):
            return pd.to_timedelta(wanted)
        if kind.dtype.kind == wanted.dtype.kind == "f":
            own = getattr(kind.dtype, "numpy_dtype", kind.dtype)
            return pd.Index(
                _as_printed(wanted.to_numpy(getattr(wanted.dtype, "numpy_dtype", None), na_value=np.nan), own)
            )
        return wanted

    def _in_own_types(self, wanted: LabelTable) -> LabelTable:
        """Convert wanted numbers and times to the labels' types. Raises ValueError if that would change one."""
        columns, arrays = list(wanted.columns), wanted.whole()
        for place, own in enumerate(self._table.columns[: len(columns)]):
            (column, array), own = columns[place].plain(arrays[place]), own.categories or own
            if are_convertible(column, own):
                columns[place], (arrays[place], is_lost) = own, converted(array, own.type)
                if is_lost.any():
                    raise ValueError
        return Held(columns, arrays)

    def listed(self, labels: Any) -> Array:
        """Every match of each label, in the order given."""
        wanted = to_index(labels, f"The labels to select on {self._dim!r}")
        if not len(wanted):
            return np.empty(0, np.int64)
        is_within = isinstance(self._kind, pd.IntervalIndex) and not self._is_exact(wanted[0])
        if is_within or (self._kind.nlevels > 1 and wanted.nlevels == 1):
            return np.concatenate([np.atleast_1d(self.one(label)) for label in wanted])
        coder = Coder()
        try:
            typed = (
                pd.Index([None] * len(wanted)) if wanted.nlevels == 1 and wanted.isna().all() else self._typed(wanted)
            )
            table, asked = alike([self._table, self._in_own_types(label_table(typed, self._dim))], self._dim)
            own = coder.add(asked.whole())
            found = [(np.empty(0, np.int64), np.empty(0, np.int32)), *hits(coder, table, self._memory)]
        except (TypeError, ValueError):  # They are of another type than the labels, or of several.
            for label in wanted if len(wanted) > 1 else ():
                self.listed([label])
            raise self._unknown(wanted[0]) from None
        positions, codes = map(np.concatenate, zip(*found, strict=True))
        counts = np.bincount(codes, minlength=len(coder))
        if not (lengths := counts[own]).all():
            raise self._unknown(wanted[int(lengths.argmin())], int((counts == 0).sum()) - 1)
        shifts = (counts.cumsum() - counts)[own] - (lengths.cumsum() - lengths)
        return positions[codes.argsort(kind="stable")][shifts.repeat(lengths) + np.arange(lengths.sum())]


def _is_single(wanted: Any, table: LabelTable | None) -> bool:
    if isinstance(wanted, tuple):
        return table is not None and len(table.summary) > 1 and not any(isinstance(each, tuple) for each in wanted)
    return isinstance(wanted, str | bytes) or not np.iterable(wanted)


def _mask(wanted: Any, axis: Axis, size: int, dim: str, memory: int) -> Array | None:
    """The positions where booleans, one for each position, are true."""
    if hasattr(wanted, "todense") and wanted.dtype == bool and wanted.ndim == 1:
        merged([axis, *getattr(wanted, "_axes", ())], memory)
        wanted = wanted.todense()
    if (index := to_index(wanted, f"The labels to select on {dim!r}")).dtype.kind != "b":
        return None
    if len(index) != size:
        raise IndexError(f"The mask for {dim!r} has {len(index):,} items, but the axis has {size:,} positions.")
    if isinstance(wanted, pd.Series) and not is_numbering(wanted.index):
        merged([axis, Axis(dim, label_table(wanted.index, dim))], memory)
    return np.flatnonzero(index.to_numpy(bool, na_value=False))


def _by_position(wanted: Any, size: int, dim: str) -> Selection:
    try:
        if isinstance(wanted, slice):
            return range(size)[wanted]
        positions = np.asarray(wanted)
        if positions.size and (
            positions.dtype.kind not in "iu" or not -size <= positions.min() <= positions.max() < size
        ):
            raise TypeError
    except TypeError:
        raise KeyError(
            f"The axis {dim!r} has no labels, and {wanted!r:.80} is not among its {size:,} positions."
        ) from None
    positions = positions.astype(np.int64) % max(1, size)
    return positions if positions.ndim else int(positions)


def _select(
    table: LabelTable | None, wanted: Any, axis: Axis, size: int, dim: str, memory: int
) -> tuple[Selection, bool]:
    """Return the positions, and whether the caller has listed the labels in an order."""
    wanted = wanted.values[()] if hasattr(wanted, "coords") and not wanted.ndim else wanted
    wanted = wanted[()] if isinstance(wanted, np.ndarray) and not wanted.ndim else wanted
    wanted = sorted(wanted) if isinstance(wanted, set | frozenset) else wanted
    wanted = list(wanted) if hasattr(wanted, "__next__") else wanted
    is_list = not isinstance(wanted, slice) and not _is_single(wanted, table)
    has_booleans = table is not None and table.summary[0][1] in ("bool", "boolean")
    if is_list and not has_booleans and (mask := _mask(wanted, axis, size, dim, memory)) is not None:
        return mask, False
    if table is None:
        return _by_position(wanted, size, dim), is_list
    selector = _Selector(table, dim, memory, axis.is_found)
    if isinstance(wanted, slice):
        return selector.sliced(wanted), False
    return (selector.listed if is_list else selector.one)(wanted), is_list


def has_annotation_value(axis: Axis, name: str, value: Any, memory: int) -> bool:
    """Return whether the axis has an annotation of this name, and some position has this value there."""
    try:
        return bool(len(_Selector(axis.annotation([name], name), name, memory).listed([value])))
    except KeyError:
        return False


def as_array(selection: Selection) -> Array:
    if isinstance(selection, range):
        return np.arange(selection.start, selection.stop, selection.step)
    return np.atleast_1d(selection)


def _column(axes: Sequence[Axis], name: str) -> tuple[int, LabelTable] | None:
    """The one annotation, or level of labels, of that name."""
    found = [
        (place, Picked(table, [number]))
        for place, axis in enumerate(axes)
        for table in (axis.annotations if name in axis.annotation_names else axis.labels,)
        if table
        for number, (own, _) in enumerate(table.summary)
        if own == name
    ]
    if len(found) > 1:
        raise ValueError(f"Several axes have an annotation {name!r}. Select with a mask of the one that you mean.")
    return found[0] if found else None


def selections(
    axes: Sequence[Axis], shape: Sequence[int], wanted: Mapping[Any, Any], memory: int
) -> dict[int, Selection]:
    """By axis. A key that is no axis may be an annotation, which narrows down the positions of its axis."""
    dims, found = dims_of(axes), dict[int, list[tuple[Selection, bool]]]()
    for key, labels in sorted(wanted.items(), key=lambda item: isinstance(item[0], str) and item[0] not in dims):
        if isinstance(key, str) and key not in dims and (column := _column(axes, key)):
            place, table = column
            chosen, is_listed = _select(table, labels, axes[place], shape[place], key, memory)
            found.setdefault(place, []).append((as_array(chosen), is_listed))
        else:
            place = range(len(axes))[axis_number(axes, key)]
            own = _select(axes[place].labels, labels, axes[place], shape[place], dims[place], memory)
            found.setdefault(place, []).append(own)
    return {place: _tidied(_intersection(each)) for place, each in found.items()}


def _intersection(found: Sequence[tuple[Selection, bool]]) -> Selection:
    """Return the positions that all selections have, in the order of the first list, or else of the first selection."""
    chosen, *others = (selection for selection, _ in sorted(found, key=lambda each: not each[1]))
    for allowed in others:
        chosen = as_array(chosen)[np.isin(as_array(chosen), as_array(allowed))]
    return chosen


def _tidied(selection: Selection) -> Selection:
    """Consecutive positions as a range, which reads only the blocks that hold them."""
    if isinstance(selection, np.ndarray) and (np.diff(selection) == 1).all():
        return range(int(selection[0]), int(selection[-1]) + 1) if len(selection) else range(0)
    return selection
