"""Finding the values of a table's column on an axis of a grid: numbers, times or text."""

import datetime
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tensor_engine.errors import CoordinateError, import_extra
from tensor_engine.grids.axis_nodes import AxisValues, Nodes
from tensor_engine.grids.calendars import Calendar
from tensor_engine.grids.coordinates import calendar_of, is_missing
from tensor_engine.join.footprint import Between
from tensor_engine.model import Array
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc

_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # These are the ticks of each unit in a second.
_LARGEST = 2**63 - 1
_DAY_SECONDS = 86_400
#: This matches ISO text for a day from the 29th to the 31st that its month does not have.
_UNREAL_DATE = (
    r"^(\d{4}-(02-3[01]|(0[469]|11)-31)"
    r"|(\d\d([02468][1235679]|[13579][01345789])|([02468][1235679]|[13579][01345789])00)-02-29)"
)
OTHERWISE = 'outside="fill" or "drop"'

#: A place is the cell of each row along one dimension, or the two cells that the row lies between.
Place: TypeAlias = Array | Between


def first_cells(place: Place) -> Array:
    return place.first if isinstance(place, Between) else place


@dataclass(frozen=True)
class Match:
    """The settings for looking up the values of a table's `column` in the 1-D grid coordinate `name`.

    `method` is "nearest", "linear" or "exact". `tolerance` limits the distance to a value, and `period` makes the axis
    wrap around.
    """

    name: str
    column: str
    method: str
    tolerance: Any = None
    period: Any = None
    #: In a linear match, this says which neighbour a point exactly on a node is paired with. See `Nodes.between`.
    side: int = 1


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def _plain(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _formatted(value: Any) -> str:
    """Format a value for a message. A time loses its fraction of a second if that is zero."""
    return re.sub(r"(?<=:\d\d)\.0+(?!\d)", "", str(value))


def _integers_and_nulls(column: Any) -> tuple[Array, Array | None]:
    """Return an int64 column as a NumPy array, and a mask of its nulls, or None if it has none."""
    if not column.null_count:
        return column.to_numpy(), None
    return pc.coalesce(column, 0).to_numpy(), pc.is_null(column).to_numpy(zero_copy_only=False)


def is_numeric(kind: Any) -> bool:
    """Return whether an Arrow type may convert to numbers, as numbers, booleans, nulls and also text do."""
    kind = _plain(kind)
    tests = pa.types.is_integer, pa.types.is_boolean, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null
    return _is_text(kind) or any(test(kind) for test in tests)


def _cast(values: Any, column: str, name: str, *kinds: Any) -> Any:
    """Cast the values of a column, which are for the coordinate `name`, to the first of `kinds` that fits."""
    for kind in kinds[:-1]:
        with suppress(pa.ArrowInvalid):
            return pc.cast(values, kind)
    try:
        return pc.cast(values, kinds[-1])
    except pa.ArrowInvalid as error:
        raise CoordinateError(
            f"The column {column!r} cannot be compared with the coordinate {name!r}: {error}. Correct the value, or "
            "convert the column first."
        ) from None


def floats_of(values: Any, column: str, name: str) -> Array:
    """Return the values of a numeric column as float64, with NaN for null."""
    values = pc.cast(values, _plain(values.type))
    if pa.types.is_decimal(values.type):  # Arrow's direct cast often misses the nearest float.
        values = pc.cast(values, pa.string())
    is_text = _is_text(values.type)
    floats = _cast(values, column, name, pa.float64()) if is_text else pc.cast(values, pa.float64(), safe=False)
    return floats.to_numpy(zero_copy_only=False)


class Lookup(ABC):
    """Finds the grid indices, along one or two dimensions, of the points that a table's rows describe.

    It can be pickled and sent to a worker.
    """

    #: These are the name of the coordinates, the columns that are read, and "nearest", "linear" or "exact".
    name: str
    columns: tuple[str, ...]
    method: str
    #: The lookup holds this many bytes that it does not share with other lookups.
    nbytes = 0

    @abstractmethod
    def find(self, batch: Any) -> Sequence[Place]:
        """Return, for each dimension that this lookup covers, the grid index of each row of the Arrow record batch.

        For the method "linear", there are instead the two indices around each row and a weight. A row that is outside
        the grid has -1 as its index, or its first index, along all dimensions.
        """

    @abstractmethod
    def complaint(self, batch: Any, row: int) -> str:
        """Return a message that says why a row is outside the grid, and what to do."""


class _AxisLookup(Lookup):
    def __init__(self, match: Match, values: Array, kind: Any) -> None:
        self.name, self.columns, self.method = match.name, (match.column,), match.method
        self.match, self._kind = match, kind
        ordered = np.sort(values)
        if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(
                f"The coordinate {match.name!r} has {_formatted(repeats[0])} more than once, as when files overlap. "
                "Keep one of each, as with xarray's drop_duplicates."
            )
        self._ends = _formatted(ordered[0]), _formatted(ordered[-1])
        self.nbytes = 2 * values.nbytes

    def _mismatch(self, wanted: str, advice: str = "Convert the column") -> TypeError:
        return TypeError(
            f"The column {self.match.column!r} holds {self._kind}, but the coordinate {self.match.name!r} holds "
            f"{wanted}. {advice}, or name another with on=."
        )

    def _cast(self, column: Any, *kinds: Any) -> Any:
        return _cast(column, self.match.column, self.name, *kinds)

    def _reason(self, column: Any) -> str:
        """Return the part of an error message that says why the one value in `column` is not on the axis.

        The caller appends the advice ``outside="fill" or "drop"``, so the text ends with a word that leads to it.
        """
        return f"not a value of the coordinate {self.name!r}. Give"

    def complaint(self, batch: Any, row: int) -> str:
        (value,) = column = batch.column(self.match.column).slice(row, 1)
        given = value.cast(pa.string()).as_py() if pa.types.is_timestamp(value.type) else value.as_py()
        if given is None or given != given:
            return f"{self.match.column} is missing. Give {OTHERWISE}"
        reason = self._reason(pc.cast(column, self._kind))
        return f"{self.match.column} is {_formatted(given)}, which is {reason} {OTHERWISE}"


class _TextLookup(_AxisLookup):
    """This looks values up in a coordinate of text. Text has no distance, so it is always matched exactly."""

    def __init__(self, match: Match, axis: AxisValues, kind: Any) -> None:
        values = np.array([each.decode() if isinstance(each, bytes) else each for each in axis.values.tolist()])
        super().__init__(Match(match.name, match.column, "exact"), values, kind)
        if not (_is_text(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind)):
            raise self._mismatch("text")
        self._names, self._cells = pc.cast(arrow.array(values), pa.large_string()), np.append(axis.cells, -1)

    def find(self, batch: Any) -> Sequence[Place]:
        found = pc.index_in(self._cast(batch.column(self.match.column), pa.large_string()), value_set=self._names)
        return [self._cells[pc.coalesce(pc.cast(found, pa.int64()), -1).to_numpy()]]


class _OrderedLookup(_AxisLookup):
    def _set_nodes(self, axis: AxisValues, tolerance: Any, period: Any, **options: Any) -> None:
        if (tolerance is not None and not tolerance >= 0) or (period is not None and not 0 < period < np.inf):
            raise ValueError(
                f"The tolerance of {self.match.name!r} must not be negative, and its period must be positive."
            )
        self._nodes = Nodes(axis, self.method, 0 if self.method == "exact" else tolerance, period, **options)
        self.nbytes = self._nodes.nbytes

    @abstractmethod
    def _points(self, column: Any) -> tuple[Array, Array | None]:
        """Convert an Arrow column to NumPy numbers that can be compared with the coordinate's values.

        Also return a mask of the rows that cannot match any value, such as nulls, or None if no mask is needed.
        """

    def _wrong_amount(self, option: str, wanted: str) -> TypeError:
        return TypeError(
            f"The {option} of {self.match.name!r} must be {wanted}; got {getattr(self.match, option)!r}. "
            f"Give it by dimension, as in {option}={{'time': '1h', 'lon': 0.5}}."
        )

    def _reason(self, column: Any) -> str:
        if self.method == "exact":
            return f"{super()._reason(column)} another method=, or"
        (points, is_lost), (first, last) = self._points(column), self._ends
        reason = "ends" if is_lost is not None and is_lost[0] else self._nodes.why_outside(points)
        coordinate, tolerance = f"the coordinate {self.name!r}", self.match.tolerance
        if reason == "gap":
            return f"in a gap of {coordinate}. Give a tolerance= of half the gap's length to bridge it, or"
        if reason == "bounds":
            return f"not within the bounds of any cell of {coordinate}. Give"
        if reason == "tolerance":
            return f"further than {tolerance} from every value of {coordinate}. Give a greater tolerance=, or"
        if first == last and self.method == "nearest" and not self._nodes.has_bounds:
            return f"too far from {first}, the only value of {coordinate}. Give a tolerance= that reaches it, or"
        may_wrap = self.match.period is None and "lon" in self.name.lower()
        advice = f" period={{{self.name!r}: 360}} if it wraps around, or" if may_wrap else ""
        return f"beyond {coordinate}, which runs from {first} to {last}. Give{advice}"

    def find(self, batch: Any) -> Sequence[Place]:
        points, is_outside = self._points(pc.cast(batch.column(self.match.column), self._kind))
        is_linear = self.match.method == "linear"
        found = self._nodes.between(points, self.match.side) if is_linear else self._nodes.nearest(points)
        if is_outside is not None:
            first_cells(found)[is_outside] = -1
        return [found]


class _NumberLookup(_OrderedLookup):
    def __init__(self, match: Match, axis: AxisValues, kind: Any) -> None:
        super().__init__(match, axis.values, kind)
        if not is_numeric(kind):
            raise self._mismatch("numbers", "Decode the source's times, or convert the column")
        for option in ("tolerance", "period"):
            if not isinstance(amount := getattr(match, option), numbers.Real | None) or isinstance(
                amount, np.timedelta64
            ):
                raise self._wrong_amount(option, "a number")
        tolerance, own = (
            match.tolerance,
            np.result_type(axis.values, axis.values if axis.bounds is None else axis.bounds),
        )
        is_whole = (
            pa.types.is_integer(kind) or pa.types.is_boolean(kind) or (pa.types.is_decimal(kind) and not kind.scale)
        )
        # Large identifiers stay exact. xarray rounds points to a float32 coordinate, unless it interpolates.
        self._is_whole = is_whole and own.kind in "biu" and not match.period and axis.values.max() <= _LARGEST
        is_single = own.kind == "f" and own.itemsize < 8
        if self._is_whole and tolerance is not None and tolerance >= 0:
            tolerance = int(min(tolerance, _LARGEST))
        dtype = np.int64 if self._is_whole else np.float32 if is_single and match.method != "linear" else np.float64
        is_rounded = axis.values.dtype == np.float32 or kind == pa.float32()
        precision = float(np.finfo(np.float32).eps if is_rounded else 4 * np.finfo(np.float64).eps)
        self._set_nodes(axis.astype(dtype), tolerance, match.period, precision=precision)

    def _points(self, column: Any) -> tuple[Array, Array | None]:
        if self._is_whole:
            return _integers_and_nulls(self._cast(column, pa.int64()))
        return floats_of(column, self.match.column, self.name), None


class _TimeLookup(_OrderedLookup):
    """This looks up dates or durations, which are compared as integers in the finest unit that fits the coordinate."""

    def __init__(self, match: Match, axis: AxisValues, kind: Any) -> None:
        super().__init__(match, axis.values, kind)
        self._calendar = Calendar(axis.values[0]) if axis.values.dtype.hasobject else None
        if self._calendar:
            bounds = None if axis.bounds is None else self._calendar.counted(axis.bounds)
            axis = replace(axis, values=self._calendar.counted(axis.values), bounds=bounds)
        self._is_date = axis.values.dtype.kind == "M"
        is_date = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or _is_text(kind)
        if not ((is_date if self._is_date else pa.types.is_duration(kind)) or kind == pa.null()):
            raise self._mismatch("dates" if self._is_date else "durations")
        # The largest time in seconds, or the span of the times, decides the unit.
        arrays, letter = [axis.values, *([] if axis.bounds is None else [axis.bounds])], axis.values.dtype.kind
        ends = [int(end(each.astype(f"{letter}8[s]").view(np.int64))) for each in arrays for end in (np.min, np.max)]
        largest = max(-min(ends), max(ends), max(ends) - min(ends)) + 1
        own = min(_TICKS.get(np.datetime_data(each.dtype)[0], 1) for each in arrays)
        unit = max(
            (unit for unit, ticks in _TICKS.items() if ticks <= own or largest * ticks < _LARGEST),
            key=_TICKS.__getitem__,
        )
        self._ticks, axis = _TICKS[unit], axis.astype(f"{letter}8[{unit}]").astype(np.int64)
        self._set_nodes(axis, self._amount("tolerance"), self._amount("period"), are_dates=self._is_date)

    def _reason(self, column: Any) -> str:
        times, later = self._as_times(column)
        if self._calendar:
            real_days = _integers_and_nulls(times.view(pa.int64()))[0] // (_DAY_SECONDS * _TICKS[times.type.unit])
            if self._calendar.days(real_days, later)[1][0]:
                return f"a date that the {self._calendar.name} calendar lacks. Give"
        elif np.any(later):
            return "a date that the standard calendar lacks. Give"
        return super()._reason(column)

    def _amount(self, option: str) -> int | None:
        if (amount := getattr(self.match, option)) is None:
            return None
        if isinstance(amount, str | datetime.timedelta | np.timedelta64):
            with suppress(ValueError, TypeError):
                duration = import_extra("pandas", "xarray").Timedelta(amount)
                return int(duration.to_timedelta64().view(np.int64)) * self._ticks // _TICKS[duration.unit]
        raise self._wrong_amount(option, "a duration, such as '30min'")

    def _parsed(self, text: Any) -> tuple[Any, Array | int]:
        """Return ISO text as timestamps, and the days that are to be added to each within its month.

        A date that only a model's calendar has, such as 30 February, becomes the 28th plus the remaining days.
        """
        kinds = [pa.timestamp(unit, zone) for zone in ("UTC", None) for unit in ("us", "ns")]
        with suppress(CoordinateError):
            return self._cast(text, *kinds), 0
        text = self._cast(text, pa.large_string())
        is_unreal = pc.match_substring_regex(text, _UNREAL_DATE)
        days = self._cast(pc.if_else(is_unreal, pc.utf8_slice_codeunits(text, 8, 10), "28"), pa.int64())
        real = pc.if_else(is_unreal, pc.utf8_replace_slice(text, 8, 10, "28"), text)
        return self._cast(real, *kinds), pc.coalesce(days, 28).to_numpy() - 28

    def _as_times(self, column: Any) -> tuple[Any, Array | int]:
        """Convert an Arrow column to timestamps or durations, and return them and a number of days to add to each.

        That number is 0 except for a date such as 30 February, which only a climate model's calendar has.
        """
        if not self._is_date:
            return pc.cast(column, pa.duration("s")) if column.type == pa.null() else column, 0
        if pa.types.is_date(column.type):
            return self._cast(column, pa.timestamp("ms")), 0
        return (column, 0) if pa.types.is_timestamp(column.type) else self._parsed(column)

    def _points(self, column: Any) -> tuple[Array, Array | None]:
        """Convert an Arrow column of times to integers in the coordinate's unit and calendar.

        Also return a mask of the rows that cannot match, such as nulls, or None. Arrow holds a time with a zone in UTC,
        and a coordinate's times are taken to be in UTC too.
        """
        column, later = self._as_times(column)
        (points, is_null), own = _integers_and_nulls(column.view(pa.int64())), _TICKS[column.type.unit]
        lost = [] if is_null is None else [is_null]
        if self._calendar:
            day = _DAY_SECONDS * own
            real_days, time_of_day = np.divmod(points, day)
            days, is_lacking = self._calendar.days(real_days, later)
            points = days * day + time_of_day
            lost.append(is_lacking | (abs(days) >= _LARGEST // day))
        elif isinstance(later, np.ndarray):
            lost.append(later > 0)
        if own < self._ticks:
            maximum = _LARGEST // (self._ticks // own)
            lost.append((points < -maximum) | (points > maximum))
            points = points * (self._ticks // own)
        elif own > self._ticks:
            points, rest = np.divmod(points, own // self._ticks)
            lost.append((rest > 0) & (self.match.method == "exact"))
        return points, np.logical_or.reduce(lost) if lost else None


def _kind_of(values: Array) -> str:
    return calendar_of(values) or ("number" if values.dtype.kind in "biuf" else values.dtype.kind)


def axis_lookup(match: Match, axis: AxisValues, kind: Any) -> Lookup:
    """Return an object that finds the values of a table column, of the Arrow type `kind`, in the 1-D coordinate `axis`.

    Missing values of the coordinate are left out. The cells' bounds are used only if none of the remaining ones is
    missing.
    """
    axis = axis.take(np.flatnonzero(~is_missing(axis.values)))
    values, bounds = axis.values, axis.bounds
    if not len(values):
        raise ValueError(f"The coordinate {match.name!r} has no values, so no point can be found on it.")
    if values.dtype.kind in "biufmM":
        axis = replace(axis, values=values.astype(values.dtype.newbyteorder("=")))
    if bounds is not None and (_kind_of(bounds) != _kind_of(values) or is_missing(bounds).any()):
        axis = replace(axis, bounds=None)
    if values.dtype.kind in "biuf":
        return _NumberLookup(match, axis, _plain(kind))
    if values.dtype.kind in "mM" or calendar_of(values):
        return _TimeLookup(match, axis, _plain(kind))
    if not all(isinstance(value, str | bytes) for value in values.tolist()):
        raise TypeError(
            f"The coordinate {match.name!r} holds {type(values.flat[0]).__name__}, not numbers, times or text. "
            "Convert it, or name another with on=."
        )
    return _TextLookup(match, axis, _plain(kind))
