"""How the values of a table's column become the positions of an axis: by given labels, by bins, or by themselves."""

import datetime
import re
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.labels.columns import (
    Column,
    as_index,
    column_of_type,
    common_column,
    conformed,
    from_pandas,
    is_string,
)
from tensor_engine.labels.dictionary import is_bytes, is_number
from tensor_engine.labels.given import label_table, to_index
from tensor_engine.labels.libraries import pa, pc, pd
from tensor_engine.labels.matching import Coder, check_room, repeated
from tensor_engine.labels.tables import LabelTable, subset

_kernels = LazyModule("tensor_engine.kernels.locate")


def plain_values(array: Any) -> Any:
    """In the types that labels are held in."""
    array = pc.take(array.dictionary, array.indices) if pa.types.is_dictionary(array.type) else array
    array = array.storage if isinstance(array.type, pa.BaseExtensionType) else array
    if pa.types.is_decimal(kind := array.type):
        return pc.cast(array, pa.float64() if kind.scale else pa.int64())
    if is_string(kind) or kind == pa.null():
        return pc.cast(array, pa.large_string())
    return pc.cast(array, pa.large_binary()) if "binary" in str(kind) and not pa.types.is_nested(kind) else array


def _column(field: Any) -> Column:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if getattr(kind, "extension_name", "").startswith("pandas."):
        return from_pandas(field.name, pd.Series(pd.array([], kind.to_pandas_dtype())))[0]
    return column_of_type(field.name, plain_values(pa.nulls(0, kind)).type)


class TableAxis(ABC):
    """Either it has `labels` from the start, or the distinct values of `column` have to be found first."""

    labels: LabelTable | None = None
    #: Whether a value that has no position is left out, and is no error.
    drops_others = False
    #: What it holds to look values up.
    nbytes = 0

    def __init__(self, field: Any) -> None:
        self.dim, self.column = str(field.name), _column(field)

    @abstractmethod
    def place(self, array: Any) -> Any:
        """Positions in NumPy, with -1 for a value that has none; or else the values to number, in Arrow."""

    def finish(self, found: LabelTable, memory: int) -> tuple[LabelTable, Array | None]:
        """From the sorted distinct values: the labels, and where each value is among them, if not at its own place."""
        return found, None


class Distinct(TableAxis):
    def __init__(self, field: Any) -> None:
        super().__init__(field)
        if not (is_bytes(self.column.type) or is_number(self.column.type)):
            raise TypeError(
                f"The column {self.dim!r} holds {field.type}, which cannot be sorted into labels. Convert it, or give "
                "its labels with labels=."
            )

    def place(self, array: Any) -> Any:
        return array


class Given(TableAxis):
    def __init__(self, field: Any, labels: Any, drops_others: bool, memory: int) -> None:
        super().__init__(field)
        index = to_index(labels, f"The labels of {self.dim!r}")
        if _is_time(self.column.type) and index.inferred_type == "string":
            index = pd.DatetimeIndex(index, tz=getattr(self.column.type, "tz", None))
        table, self.drops_others, self._coder = label_table(index, self.dim), drops_others, Coder()
        if len(table.columns) > 1:
            raise TypeError(f"The labels of {self.dim!r} have several levels, and its column has one value a row.")
        try:
            self._common = common_column([self.column, table.columns[0]])
        except TypeError as error:
            raise TypeError(f"The column {self.dim!r} and its labels do not go together, as {error}.") from None
        for start, (array,) in table.stretches(memory):
            codes = self._coder.add([conformed(array, table.columns[0], self._common)])
            if len(self._coder) < start + len(codes):
                raise repeated(table, start + int((codes != np.arange(start, start + len(codes))).argmax()), self.dim)
            check_room(2 * self._coder.nbytes, memory, f"Looking up the given labels of {self.dim!r}")
        self.labels, self.nbytes = table, self._coder.nbytes

    def place(self, array: Any) -> Any:
        return self._coder.find([conformed(array, self.column, self._common)])


class Ordered(TableAxis):
    """Ordered categories, of which those that occur keep their order."""

    def __init__(self, field: Any, categories: Any, memory: int) -> None:
        super().__init__(field)
        index = as_index([self.column], [plain_values(categories)])
        self._all = Given(field, pd.CategoricalIndex(index, index.rename(None), True, name=self.dim), False, memory)
        self.column = column_of_type(self.dim, pa.int32())

    def place(self, array: Any) -> Any:
        return pa.array(codes := self._all.place(array), mask=codes < 0)

    def finish(self, found: LabelTable, memory: int) -> tuple[LabelTable, Array | None]:
        assert self._all.labels
        return subset(self._all.labels, found.whole()[0].to_numpy().astype(np.int64)), None


def _is_time(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _times(array: Any) -> Any:
    return as_index([column_of_type(None, array.type)], [array])


class Binned(TableAxis):
    """As in np.histogram, the last bin has its right edge too, and values outside all bins are left out."""

    drops_others = True

    def __init__(self, field: Any, edges: Any) -> None:
        super().__init__(field)
        kind, what = self.column.type, f"The bins of {self.dim!r}"
        if not np.iterable(edges):
            raise TypeError(f"{what} must be their edges, such as np.linspace(low, high, {edges} + 1); got {edges!r}.")
        index = to_index(edges, what)
        if _is_time(kind) and index.dtype.kind in "OM":
            index, zone = pd.DatetimeIndex(index), getattr(kind, "tz", None)
            if index.tz and not zone:
                raise TypeError(f"{what} have a time zone, and its column has none. Give both one, or neither.")
            index = index.tz_convert(zone) if index.tz else index.tz_localize(zone)
        kinds = index.dtype.kind, as_index([self.column], [self.column.nulls(0)]).dtype.kind
        if not (set(kinds) <= set("iuf") or kinds == ("m", "m") or (kinds[0] == "M" and _is_time(kind))):
            raise TypeError(f"{what} are {index.dtype} and its column is {field.type}. Give numbers or times for both.")
        if len(index) < 2 or not (index.is_monotonic_increasing and index.is_unique):
            raise ValueError(f"{what} must have at least two edges, each greater than the one before.")
        self._edges = (index.tz_convert(None) if getattr(index, "tz", None) else index).to_numpy()
        self.labels = label_table(pd.IntervalIndex.from_breaks(index, "left", self.dim), self.dim)

    def place(self, array: Any) -> Any:
        given = self._edges, array.to_numpy(zero_copy_only=False)
        common, found = np.result_type(*given), np.empty(len(array), np.int64)
        wide = np.dtype({"f": "f8", "i": "i8", "u": "u8"}.get(common.kind, common))
        edges, points = (each.astype(wide, copy=False).view("i8" if wide.kind in "mM" else wide) for each in given)
        edges.flags.writeable = points.flags.writeable = False  # Then one compiled version serves all columns.
        _kernels.bins(edges, points, found)
        return found


def is_frequency(bins: Any) -> bool:
    return isinstance(bins, str | datetime.timedelta | pd.offsets.BaseOffset)


class Periodic(TableAxis):
    """Bins of a frequency, labelled by their starts, from the first that has a value to the last.

    They go by the clock of the column's zone. Those of a fixed length count from 1970, so that all tables agree.
    """

    def __init__(self, field: Any, frequency: Any) -> None:
        super().__init__(field)
        if not _is_time(self.column.type):
            raise TypeError(
                f"A frequency is for times, and {self.dim!r} holds {field.type}. Convert it, or give edges."
            )
        self._zone, self._period, self._step = getattr(self.column.type, "tz", None), None, None
        spelled = str(getattr(frequency, "freqstr", frequency))
        # Here a month is "M", "MS" or "ME" alike. pandas tells those apart by where the label is.
        if (match := re.fullmatch(r"(\d*)(W|M|Q|Y)[SE]?(-[A-Z]{3})?", spelled)) and not (match[3] and "S-" in spelled):
            self._count, self._period = int(match[1] or 1), match[2] + (match[3] or "")
        else:
            try:
                self._step = pd.Timedelta(pd.tseries.frequencies.to_offset(frequency).nanos)
            except (TypeError, ValueError):
                self._step = pd.Timedelta(0)
        if not (self._count if self._step is None else self._step.value) > 0:
            raise ValueError(
                f"The bins of {self.dim!r} must be edges, or a frequency such as '1D' or 'MS'; got {frequency!r}."
            )
        #: Short bins are told apart by their instant, so that an hour that the clock repeats is two.
        self._is_short = self._step is not None and self._step <= pd.Timedelta(hours=1)
        is_finer = self._step is not None and self._step.value % 10**9
        self._unit = "ns" if is_finer else _times(self.column.nulls(0)).unit
        self.column = column_of_type(self.dim, pa.int64() if self._period else pa.timestamp(self._unit))

    def place(self, array: Any) -> Any:
        times = _times(array).as_unit(self._unit)
        clock = times.tz_localize(None)
        if self._period:
            return pa.array(clock.to_period(self._period).asi8 // self._count)
        starts = clock.floor(self._step)
        return pa.array(
            (times.tz_convert(None) - (clock - starts) if self._is_short and self._zone else starts).to_numpy()
        )

    def finish(self, found: LabelTable, memory: int) -> tuple[LabelTable, Array | None]:
        values = found.whole()[0].to_numpy()
        step = 1 if self._step is None else self._step.as_unit(self._unit).to_timedelta64()
        count = int((values[-1] - values[0]) // step) + 1 if len(values) else 0
        check_room(48 * count, memory, f"Labelling the {count:,} bins of {self.dim!r}")
        every = np.union1d(values, values[0] + step * np.arange(count)) if count else values
        if self._period:
            index = pd.PeriodIndex.from_ordinals(every * self._count, freq=self._period).start_time.as_unit(self._unit)
        else:
            index = pd.DatetimeIndex(every)
        if self._zone and self._is_short:
            index = index.tz_localize("UTC").tz_convert(self._zone)
        elif self._zone:
            index = index.tz_localize(self._zone, ambiguous=np.ones(len(index), bool), nonexistent="shift_forward")
        return label_table(index.rename(self.dim), self.dim), every.searchsorted(values)
