"""Mapping the values of a table's column to an axis's positions: by given labels, by bins, or by distinct values."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.labels.axes import Axis
from tensor_engine.labels.bins import Bins, Edges, bin_labels, edge_text, edges_checksum, starts_between
from tensor_engine.labels.columns import (
    Column,
    are_convertible,
    as_index,
    column_of_type,
    common_column,
    conformed,
    converted,
    from_pandas,
    is_string,
)
from tensor_engine.labels.dictionary import is_bytes, is_number
from tensor_engine.labels.frequencies import Frequency
from tensor_engine.labels.given import label_table, to_index
from tensor_engine.labels.libraries import pa, pc, pd
from tensor_engine.labels.matching import Coder, check_room, repeated
from tensor_engine.labels.tables import LabelTable, subset

_kernels = LazyModule("tensor_engine.kernels.locate")
_MIN_LABEL_BYTES = 40  # A label takes at least this much in a dictionary.
_EDGE_BYTES = 100  # An edge takes this much while its bin is labelled, mostly as Python numbers.


def plain_values(array: Any) -> Any:
    """Convert an Arrow array to the type that labels are held in.

    Dictionaries and extension types are decoded, and decimals become int64 or float64. Text and the null type become
    large_string, and bytes become large_binary.
    """
    array = pc.take(array.dictionary, array.indices) if pa.types.is_dictionary(array.type) else array
    array = array.storage if isinstance(array.type, pa.BaseExtensionType) else array
    if pa.types.is_decimal(kind := array.type):
        # Arrow rounds correctly from text, but not from a decimal.
        return pc.cast(pc.cast(array, pa.string()), pa.float64()) if kind.scale else pc.cast(array, pa.int64())
    if is_string(kind) or kind == pa.null():
        return pc.cast(array, pa.large_string())
    return pc.cast(array, pa.large_binary()) if "binary" in str(kind) and not pa.types.is_nested(kind) else array


def _column(field: Any) -> Column:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if getattr(kind, "extension_name", "").startswith("pandas."):
        return from_pandas(field.name, pd.Series(pd.array([], kind.to_pandas_dtype())))[0]
    return column_of_type(field.name, kind if kind == pa.uuid() else plain_values(pa.nulls(0, kind)).type)


class TableAxis(ABC):
    """Maps the values of one column of a data table to positions on an axis of the tensor that is built from it.

    Either it has `labels` from the start, or the column's distinct values have to be collected and numbered first.
    """

    labels: LabelTable | None = None
    #: If this is true, a value that has no position is left out. Otherwise it is an error.
    drops_others = False
    #: The axis holds this many bytes to look values up.
    nbytes = 0
    #: These three attributes are passed on to the `Axis`.
    is_found = True
    bins: Bins | None = None
    shared: str | None = None
    #: This message about the column's type is raised only if the column turns out to have a value.
    _wrong_type: str | None = None

    def __init__(self, field: Any) -> None:
        self.dim, self.column = str(field.name), _column(field)

    def _refuse_type(self, field: Any, message: str, usual: Column) -> None:
        """Raise TypeError with `message` for an Arrow field whose type does not suit this axis, or put the error off.

        It is put off until a value is seen if the type is null or float64, which an empty column may have by default.
        The axis then takes the type of the column `usual`.
        """
        if field.type not in (pa.null(), pa.float64()):
            raise TypeError(message)
        self._wrong_type, self.column = message, usual.named(self.dim)

    def _check_deferred_type(self, array: Any) -> Any:
        """Return the Arrow array of a column's values, or raise the TypeError about its type that was put off.

        The error is put off for as long as the column is empty. Such an empty array is returned in the axis's own type.
        """
        if self._wrong_type and len(array):
            raise TypeError(self._wrong_type)
        return self.column.nulls(0) if self._wrong_type else array

    @abstractmethod
    def place(self, array: Any) -> Any:
        """Return the position of each value as a NumPy array, with -1 for a value that has none.

        An axis without `labels` returns an Arrow array of the values to be numbered instead.
        """

    def finish(self, found: LabelTable, memory: int) -> tuple[LabelTable, Array | None]:
        """Return the axis's final labels, given the sorted distinct values `found` that were collected from its column.

        Also return the position of each found value among those labels, or None if value i has position i.
        """
        return found, None

    def refusal(self, value: Any) -> str:
        """Return an error message that says why a value has no position on the axis, and what to do about it."""
        raise NotImplementedError

    def with_labels(self, labels: LabelTable | None) -> Axis:
        return Axis(self.dim, labels, None, self.is_found, self.bins, self.shared)


def common_field(fields: Sequence[Any]) -> Any:
    """Return the first of some Arrow fields, with a type that holds the values of all, or raise TypeError."""
    if all(field.type == fields[0].type for field in fields):
        return fields[0]
    try:
        return fields[0].with_type(common_column([_column(field) for field in fields]).type)
    except TypeError as error:
        names = " and ".join(repr(field.name) for field in fields)
        raise TypeError(
            f"The columns {names} cannot share labels, as {error}. Give them one type with types=."
        ) from None


class DistinctAxis(TableAxis):
    """This axis has the column's distinct values as its labels, in sorted order."""

    def __init__(self, field: Any) -> None:
        super().__init__(field)
        if not (is_bytes(self.column.type) or is_number(self.column.type)):
            raise TypeError(
                f"The column {self.dim!r} holds {field.type}, which cannot be sorted into labels. Convert it, or give "
                "its labels with labels=."
            )

    def place(self, array: Any) -> Any:
        if array.type == self.column.type:
            return array
        values, is_lost = converted(array, self.column.type)
        return pc.if_else(is_lost, None, values)

    def refusal(self, value: Any) -> str:
        return (
            f"{value!r} cannot be held as {self.column.label}, the type of the labels that {self.dim!r} shares. Give "
            "the columns one type with types=."
        )


class GivenAxis(TableAxis):
    """This axis looks the column's values up among labels that the caller gave."""

    is_found = False

    def __init__(self, field: Any, labels: Any, drops_others: bool, memory: int) -> None:
        super().__init__(field)
        index = to_index(labels, f"The labels of {self.dim!r}")
        check_room(2 * _MIN_LABEL_BYTES * len(index), memory, f"Looking up the given labels of {self.dim!r}")
        if _is_time(self.column.type) and index.inferred_type == "string":
            index = pd.DatetimeIndex(index, tz=getattr(self.column.type, "tz", None))
        table, self.drops_others, self._coder = label_table(index, self.dim), drops_others, Coder()
        if len(table.columns) > 1:
            raise TypeError(
                f"The labels of {self.dim!r} have several levels, but its column has one value in each row. "
                "Give labels with one level."
            )
        own = table.columns[0].categories or table.columns[0]
        try:
            self._common = common_column([self.column, table.columns[0]])
        except TypeError as error:
            message = f"The column {self.dim!r} and its labels do not go together, as {error}. Give both one type."
            self._refuse_type(field, message, own)
            self._common = own
        if are_convertible(self.column, own):
            self._common = own  # A value that the labels' type cannot hold matches no label.
        for start, (array,) in table.stretches(memory):
            codes = self._coder.add([conformed(array, table.columns[0], self._common)])
            if len(self._coder) < start + len(codes):
                raise repeated(table, start + int((codes != np.arange(start, start + len(codes))).argmax()), self.dim)
            check_room(2 * self._coder.nbytes, memory, f"Looking up the given labels of {self.dim!r}")
        self.labels, self.nbytes = table, self._coder.nbytes

    def place(self, array: Any) -> Any:
        array = self._check_deferred_type(array)
        if not are_convertible(self.column, self._common):
            return self._coder.find([conformed(array, self.column, self._common)])
        values, is_lost = converted(array, self._common.type)
        return np.where(is_lost, -1, self._coder.find([values]))

    def refusal(self, value: Any) -> str:
        return (
            f"{value!r} is not among the labels given for {self.dim!r}. Add it, or leave such rows out with "
            "unknown='drop'."
        )


class OrderedAxis(TableAxis):
    """This axis has the ordered categories that occur in the column as its labels, in the categories' order."""

    def __init__(self, field: Any, categories: Any, memory: int) -> None:
        super().__init__(field)
        index = as_index([self.column], [plain_values(categories)])
        self._all = GivenAxis(field, pd.CategoricalIndex(index, index.rename(None), True, name=self.dim), False, memory)
        self.column = column_of_type(self.dim, pa.int32())

    def place(self, array: Any) -> Any:
        return pa.array(codes := self._all.place(array), mask=codes < 0)

    def finish(self, found: LabelTable, memory: int) -> tuple[LabelTable, Array | None]:
        assert self._all.labels
        return subset(self._all.labels, found.whole()[0].to_numpy().astype(np.int64)), None

    def refusal(self, value: Any) -> str:
        return (
            f"{value!r} is not among the ordered categories that {self.dim!r} has in its first rows. Give all of them "
            "with labels=."
        )


def _is_time(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _nanoseconds(dtype: np.dtype[Any]) -> int:
    """Return the nanoseconds in one unit of a datetime64 or timedelta64 type, or 1 for any other type."""
    return int(np.ones((), dtype.str.replace("M", "m")) / np.timedelta64(1, "ns")) if dtype.kind in "mM" else 1


def _whole_edges(edges: Array, dtype: np.dtype[Any]) -> tuple[Array, bool]:
    """Convert bin edges to integers in the unit of `dtype`, because converting the values instead could change them.

    Return the least value in each bin followed by the least value beyond the last bin, and a flag that is false if the
    type has no value beyond the last bin.
    """
    limits, unit = np.iinfo(np.uint64 if dtype == np.uint64 else np.int64), _nanoseconds(dtype)
    given = (edges.view(np.int64) if edges.dtype.kind in "mM" else edges).tolist()
    exact = [max(-(2**128), min(edge * _nanoseconds(edges.dtype), 2**128)) for edge in given]
    whole = [*(-(-math.ceil(edge) // unit) for edge in exact[:-1]), math.floor(exact[-1]) // unit + 1]
    return np.array([max(limits.min, min(edge, limits.max)) for edge in whole], limits.dtype), whole[-1] <= limits.max


def _edges_of(given: Any, what: str) -> Any:
    """Return the edges of bins that are given as intervals. Return any other Index as it is."""
    if not isinstance(given, pd.IntervalIndex):
        return given
    if given.closed != "left" or not given.left[1:].equals(given.right[:-1]):
        raise ValueError(
            f"{what} are intervals, but a bin holds its left edge and not its right one, and starts where the one "
            "before it ends. Give their edges, or such intervals, as from pd.interval_range(..., closed='left'). For "
            "other intervals, convert the column with pd.cut."
        )
    return given.left.append(given.right[-1:])


class BinnedAxis(TableAxis):
    """This axis puts values into bins between given edges. As in np.histogram, the last bin includes its right edge.

    With a `period`, as longitudes have, a value is first moved by whole periods into the period that starts at the
    first edge.
    """

    bins: Edges

    def __init__(self, field: Any, edges: Any, period: Any, drops_others: bool, memory: int) -> None:
        super().__init__(field)
        kind, what = self.column.type, f"The bins of {self.dim!r}"
        if not np.iterable(edges):
            raise TypeError(f"{what} must be their edges, such as np.linspace(low, high, {edges} + 1); got {edges!r}.")
        index = _edges_of(to_index(edges, what), what)
        if field.type in (pa.null(), pa.float64()) and index.dtype.kind == "O":
            with suppress(TypeError, ValueError):
                index = pd.DatetimeIndex(index)
        check_room(_EDGE_BYTES * len(index), memory, f"Labelling the {len(index) - 1:,} bins of {self.dim!r}")
        if _is_time(kind) and index.dtype.kind in "OM":
            index, zone = pd.DatetimeIndex(index), getattr(kind, "tz", None)
            if index.tz and not zone:
                raise TypeError(f"{what} have a time zone, and its column has none. Give both one, or neither.")
            index = index.tz_convert(zone) if index.tz else index.tz_localize(zone)
        kinds = index.dtype.kind, as_index([self.column], [self.column.nulls(0)]).dtype.kind
        if not (set(kinds) <= set("iuf") or kinds == ("m", "m") or (kinds[0] == "M" and _is_time(kind))):
            message = f"{what} are {index.dtype} and its column is {field.type}. Give numbers or times for both."
            if kinds[0] not in "iufmM":
                raise TypeError(message)
            self._refuse_type(field, message, from_pandas(None, index[:0])[0])
            kinds = kinds[0], kinds[0]
        if len(index) < 2 or not (index.is_monotonic_increasing and index.is_unique):
            raise ValueError(f"{what} must have at least two edges, each greater than the one before.")
        given = (index.tz_convert(None) if getattr(index, "tz", None) else index).to_numpy()
        repeats = () if period is None else (self._checked_period(period, given), float(given[0]))
        if period is None and kinds[1] != "f":
            dtype = self.column.nulls(0).to_numpy(zero_copy_only=False).dtype
            self._edges, self._ends_beyond = _whole_edges(given, dtype)
        else:
            self._edges, self._ends_beyond = given.astype(np.float64), False
        self.labels = label_table(pd.IntervalIndex.from_breaks(index, "left", self.dim), self.dim)
        self.bins = Edges(edges_checksum(index, memory), edge_text(index[-1]), *repeats)
        self.drops_others = drops_others

    def _checked_period(self, period: Any, edges: Array) -> float:
        if edges.dtype.kind in "mM" or not (isinstance(period, numbers.Real) and 0 < float(period) < math.inf):
            raise ValueError(
                f"The period of {self.dim!r} must be a positive number, such as 360, for a column of numbers; got "
                f"{period!r}."
            )
        if (width := float(edges[-1]) - float(edges[0])) > float(period) * (1 + 1e-9):
            raise ValueError(
                f"The bins of {self.dim!r} span {width:g}, which is more than its period of {period}, so they overlap. "
                "Give edges that span at most one period."
            )
        return float(period)

    def place(self, array: Any) -> Any:
        values, edges = self._check_deferred_type(array).to_numpy(zero_copy_only=False), self._edges.view()
        points = values.view(np.int64) if values.dtype.kind in "mM" else values.astype(edges.dtype, copy=False).view()
        points = points if self.bins.period is None else self.bins.wrapped(points)
        found = np.empty(len(array), np.int64)
        edges.flags.writeable = points.flags.writeable = False  # Then one compiled version serves all columns.
        _kernels.bins(edges, points, found)
        if self._ends_beyond:
            found[points == edges[-1]] = -1
        return found

    def refusal(self, value: Any) -> str:
        assert self.labels
        first, last = self.labels.at(0).left, self.labels.at(self.labels.length - 1).right
        is_number = self.bins.period is None and isinstance(first, numbers.Real)
        return (
            f"{value} is outside the bins of {self.dim!r}, which go from {first} to {last}. Widen them, or leave such "
            "rows out with unknown='drop'."
            + f" If the values wrap around, as longitudes do, give period={{{self.dim!r}: 360}}."
            * is_number
        )


class PeriodicAxis(TableAxis):
    """This axis puts times into the bins of a frequency, which are labelled by their starts.

    It has every bin from the first that has a value to the last.
    """

    bins: Frequency

    def __init__(self, field: Any, frequency: Any) -> None:
        super().__init__(field)
        if not _is_time(self.column.type):
            message = f"A frequency is for times, and {self.dim!r} holds {field.type}. Convert it, or give edges."
            self._refuse_type(field, message, column_of_type(None, pa.timestamp("ns")))
        self.bins = Frequency.of(frequency, getattr(self.column.type, "tz", None), self.dim)
        self._times, self.column = self.column, column_of_type(self.dim, pa.int64())

    def place(self, array: Any) -> Any:
        return pa.array(self.bins.starts(self.bins.ticks_of(self._check_deferred_type(array))))

    def finish(self, found: LabelTable, memory: int) -> tuple[LabelTable, Array | None]:
        every = starts = found.whole()[0].to_numpy()
        if len(starts):
            every = starts_between(self.bins, int(starts[0]), int(starts[-1]), self.dim, memory)
        return bin_labels(self.bins, every, self._times), every.searchsorted(starts)
