"""Finding the values of a table's column on an axis of a grid: numbers, times or text."""

import datetime
import numbers
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tensor_engine.dense.footprint import Between
from tensor_engine.dense.nodes import Nodes
from tensor_engine.errors import CoordinateError, import_extra
from tensor_engine.model import Array
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc

_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second
_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Match:
    """What the caller asks for one dimension. `name` is that of its coordinate."""

    name: str
    column: str
    method: str
    tolerance: Any = None
    period: Any = None
    #: For a linear match, as for `Nodes.between`.
    side: int = 1


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def _plain(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _whole(column: Any) -> tuple[Array, Array | None]:
    """An int64 column in NumPy, and where it is null, if anywhere."""
    if not column.null_count:
        return column.to_numpy(), None
    return pc.coalesce(column, 0).to_numpy(), pc.is_null(column).to_numpy(zero_copy_only=False)


class Lookup(ABC):
    """It can be sent to a worker."""

    def __init__(self, match: Match, values: Array, kind: Any) -> None:
        self.match, self.dtype, self._kind = match, values.dtype, kind
        if not len(values):
            raise ValueError(f"The dimension of {match.name!r} is empty, so no point can be found on it.")
        if (values != values).any():
            raise ValueError(f"The coordinate {match.name!r} has missing values. Leave those out of the source first.")
        ordered = np.sort(values)
        if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(
                f"The coordinate {match.name!r} has {repeats[0]} more than once, as when files overlap. "
                "Keep one of each, as with xarray's drop_duplicates."
            )
        self._ends = ordered[0], ordered[-1]
        self.nbytes = 2 * values.nbytes

    @abstractmethod
    def find(self, column: Any) -> Array | Between:
        """The cell of each row, or the two that it lies between. They are -1 if it is outside."""

    def _mismatch(self, wanted: str, advice: str = "Convert the column") -> TypeError:
        return TypeError(
            f"The column {self.match.column!r} holds {self._kind}, but the coordinate {self.match.name!r} holds "
            f"{wanted}. {advice}, or name another with on=."
        )

    def _cast(self, column: Any, *kinds: Any) -> Any:
        """To the first of `kinds` that fits."""
        for kind in kinds[:-1]:
            with suppress(pa.ArrowInvalid):
                return pc.cast(column, kind)
        try:
            return pc.cast(column, kinds[-1])
        except pa.ArrowInvalid as error:
            raise CoordinateError(
                f"The column {self.match.column!r} cannot be compared with the coordinate {self.match.name!r}: "
                f"{error}. Correct the value, or convert the column first."
            ) from None

    def complaint(self, value: Any) -> str:
        """Why a value, which is an Arrow scalar, is outside, and what to do."""
        match, (first, last) = self.match, self._ends
        given = value.cast(pa.string()).as_py() if pa.types.is_timestamp(value.type) else value.as_py()
        subject, advice = f"{match.column} is {given}", 'outside="fill" or "drop"'
        if given is None or given != given:
            return f"{match.column} is missing. Give {advice}"
        if match.method == "exact":
            return (
                f"{subject}, which is not a value of the coordinate {match.name!r}. Give another method=, or {advice}"
            )
        if match.period is None and "lon" in match.name.lower():
            advice = f"period={{{match.name!r}: 360}} if it wraps around, or {advice}"
        near = "" if match.tolerance is None else f", or is further than {match.tolerance} from its values"
        return f"{subject}, which is beyond the coordinate {match.name!r}, from {first} to {last}{near}. Give {advice}"


class _Names(Lookup):
    """Text has no distance, so it is always matched exactly."""

    def __init__(self, match: Match, values: Array, kind: Any) -> None:
        super().__init__(Match(match.name, match.column, "exact"), values, kind)
        if not (_is_text(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind)):
            raise self._mismatch("text")
        self._names = pc.cast(arrow.array(values), pa.large_string())

    def find(self, column: Any) -> Array:
        found = pc.index_in(self._cast(column, pa.large_string()), value_set=self._names)
        return pc.coalesce(pc.cast(found, pa.int64()), -1).to_numpy()


class _Ordered(Lookup):
    def _set_nodes(self, values: Array, tolerance: Any, period: Any) -> None:
        if (tolerance is not None and not tolerance >= 0) or (period is not None and not 0 < period < np.inf):
            raise ValueError(
                f"The tolerance of {self.match.name!r} must not be negative, and its period must be positive."
            )
        method = self.match.method
        self._nodes = Nodes(values, method == "nearest", 0 if method == "exact" else tolerance, period)

    @abstractmethod
    def _points(self, column: Any) -> tuple[Array, Array | None]:
        """In the units of the nodes, and which rows are outside whatever those numbers say."""

    def _wrong_amount(self, option: str, wanted: str) -> TypeError:
        return TypeError(
            f"The {option} of {self.match.name!r} must be {wanted}; got {getattr(self.match, option)!r}. "
            f"Give it by dimension, as in {option}={{'time': '1h', 'lon': 0.5}}."
        )

    def find(self, column: Any) -> Array | Between:
        points, is_outside = self._points(pc.cast(column, self._kind))
        is_linear = self.match.method == "linear"
        found = self._nodes.between(points, self.match.side) if is_linear else self._nodes.nearest(points)
        if is_outside is not None:
            (found.first if isinstance(found, Between) else found)[is_outside] = -1
        return found


class _Numbers(_Ordered):
    def __init__(self, match: Match, values: Array, kind: Any) -> None:
        super().__init__(match, values, kind)
        is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        if not (
            is_whole or pa.types.is_floating(kind) or pa.types.is_decimal(kind) or _is_text(kind) or kind == pa.null()
        ):
            raise self._mismatch("numbers", "Decode the source's times, or convert the column")
        for option in ("tolerance", "period"):
            if not isinstance(amount := getattr(match, option), numbers.Real | None) or isinstance(
                amount, np.timedelta64
            ):
                raise self._wrong_amount(option, "a number")
        tolerance = match.tolerance
        # Large identifiers stay exact. xarray rounds points to a float32 coordinate, unless it interpolates.
        self._is_whole = is_whole and values.dtype.kind in "biu" and not match.period and self._ends[1] <= _LARGEST
        is_single = values.dtype.kind == "f" and values.dtype.itemsize < 8 and match.method != "linear"
        if self._is_whole and tolerance is not None and tolerance >= 0:
            tolerance = int(min(tolerance, _LARGEST))
        dtype = np.int64 if self._is_whole else np.float32 if is_single else np.float64
        self._set_nodes(values.astype(dtype), tolerance, match.period)

    def _points(self, column: Any) -> tuple[Array, Array | None]:
        if self._is_whole:
            return _whole(self._cast(column, pa.int64()))
        floats = self._cast(column, pa.float64()) if _is_text(self._kind) else pc.cast(column, pa.float64(), safe=False)
        return floats.to_numpy(zero_copy_only=False), None


class _Times(_Ordered):
    """Dates and durations, as whole numbers of the finest unit in which the coordinate fits."""

    def __init__(self, match: Match, values: Array, kind: Any) -> None:
        if np.datetime_data(values.dtype)[0] not in _TICKS:
            values = values.astype(f"{values.dtype.kind}8[s]")
        super().__init__(match, values, kind)
        self._is_date = values.dtype.kind == "M"
        is_date = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or _is_text(kind)
        if not ((is_date if self._is_date else pa.types.is_duration(kind)) or kind == pa.null()):
            raise self._mismatch("dates" if self._is_date else "durations")
        own, whole = _TICKS[np.datetime_data(values.dtype)[0]], values.view(np.int64)
        largest = max(-int(whole.min()), int(whole.max()), int(whole.max()) - int(whole.min()))
        self._ticks = max(ticks for ticks in _TICKS.values() if ticks <= own or largest * ticks // own < _LARGEST)
        self._set_nodes(whole * (self._ticks // own), self._amount("tolerance"), self._amount("period"))

    def _amount(self, option: str) -> int | None:
        if (amount := getattr(self.match, option)) is None:
            return None
        if isinstance(amount, str | datetime.timedelta | np.timedelta64):
            with suppress(ValueError, TypeError):
                duration = import_extra("pandas", "xarray").Timedelta(amount)
                return int(duration.to_timedelta64().view(np.int64)) * self._ticks // _TICKS[duration.unit]
        raise self._wrong_amount(option, "a duration, such as '30min'")

    def _points(self, column: Any) -> tuple[Array, Array | None]:
        """A time with a zone is held as UTC, which is what a coordinate's times are."""
        if not self._is_date:
            column = pc.cast(column, pa.duration("s")) if column.type == pa.null() else column
        elif pa.types.is_date(column.type):
            column = self._cast(column, pa.timestamp("ms"))
        elif not pa.types.is_timestamp(column.type):
            column = self._cast(column, *(pa.timestamp(unit, zone) for zone in ("UTC", None) for unit in ("us", "ns")))
        (points, is_outside), own = _whole(column.view(pa.int64())), _TICKS[column.type.unit]
        if own < self._ticks:
            most = _LARGEST // (self._ticks // own)
            points, is_lost = points * (self._ticks // own), (points < -most) | (points > most)
        elif own > self._ticks:
            points, rest = np.divmod(points, own // self._ticks)
            is_lost = (rest > 0) & (self.match.method == "exact")
        else:
            return points, is_outside
        return points, is_lost if is_outside is None else is_outside | is_lost


def lookup(match: Match, values: Array, kind: Any) -> Lookup:
    """For a coordinate with these `values`, and a column of the Arrow type `kind`."""
    values = values.astype(values.dtype.newbyteorder("=")) if values.dtype.kind in "biufmM" else values
    if values.dtype.kind in "biuf":
        return _Numbers(match, values, _plain(kind))
    if values.dtype.kind in "mM":
        return _Times(match, values, _plain(kind))
    if not all(isinstance(value, str | bytes) for value in values.tolist()):
        raise TypeError(
            f"The coordinate {match.name!r} holds {type(values.flat[0]).__name__}, not numbers, times or text. "
            "For dates of another calendar, use xarray's convert_calendar('standard'), or decode=False and numbers."
        )
    return _Names(
        match, np.array([each.decode() if isinstance(each, bytes) else each for each in values.tolist()]), _plain(kind)
    )
