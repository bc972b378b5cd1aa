"""Inferring the type of a column of text from all of its cells.

Each type that the column may have checks the cells a chunk at a time, and records *marks*: features of the text that
affect the whole column, such as a fraction or a UTC offset. The marks of all chunks then settle the Arrow type.
"""

import datetime
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tensor_engine.errors import FormatError
from tensor_engine.labels import pd
from tensor_engine.model import Array
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.options import Reading
from tensor_engine.tables.text.cells import BrokenRow, Cells, Marks, cast, characters, matches, number_type
from tensor_engine.tables.text.layout import TextLayout

#: These words stand for missing numbers and times. In a column of text they stay text, as NA is also Namibia's code.
_NULLS = pa.array(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "None", "null", "NULL", "\\N"])
_ZONE = r"(?: ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", "T%H:%M:%S", "T%H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_CLEAR_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%Y-%m")
_NAMED_DATES = ("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y")
_ORDERS = {"day": ("%d/%m/%Y", "%d-%m-%Y"), "month": ("%m/%d/%Y", "%m-%d-%Y")}


def _note(marks: dict[str, Any], mark: str, rows: Array) -> None:
    if rows.any():
        marks.setdefault(mark, int(rows.argmax()))


def _flags(booleans: Any) -> Array:
    return pc.cast(booleans, pa.uint8()).to_numpy().view(bool)


@dataclass(frozen=True)
class CellType(ABC):
    """A cell type is one way to read the cells of a column. Its methods are never given missing cells."""

    name: str
    #: This is the Arrow type, once it is settled.
    type: Any = field(default=None, kw_only=True)

    @abstractmethod
    def check(self, cells: Any, layout: TextLayout, marks: dict[str, Any]) -> None:
        """Raise BrokenRow if one of the text `cells` cannot be read as this type.

        Features of the text that decide the column's type, such as a decimal comma, are added to `marks`, each with the
        number of the first row that shows it.
        """

    @abstractmethod
    def settled(self, marks: Marks) -> Self:
        """Return a copy with the Arrow type that follows from `marks`, the features seen in the whole column's text.

        Raise FormatError if they contradict each other, as a decimal comma and a decimal point do.
        """

    def convert(self, cells: Any, layout: TextLayout) -> Any:
        return pc.cast(cells, self.type)


class Flags(CellType):
    """This type reads `true` and `false`, in any letter case."""

    def check(self, cells: Any, layout: TextLayout, marks: dict[str, Any]) -> None:
        if not matches(cells, "(?i)^(true|false)$").all():
            raise BrokenRow(0, "")

    def settled(self, marks: Marks) -> Self:
        return replace(self, type=pa.bool_())


@dataclass(frozen=True)
class Numbers(CellType):
    """Reads a column of text as integers or floats, allowing for spellings such as decimal commas and exponents.

    With `are_floats`, the column is read as floats even if all of its cells are integers.
    """

    are_floats: bool = False

    def check(self, cells: Any, layout: TextLayout, marks: dict[str, Any]) -> None:
        Cells(cells, layout, marks, name=self.name).values("float" if self.are_floats else "inferred")

    def settled(self, marks: Marks) -> Self:
        advice = f"types={{{self.name!r}: float}}"
        return replace(self, type=pa.from_numpy_dtype(number_type(marks, self.are_floats, advice)))

    def convert(self, cells: Any, layout: TextLayout) -> Any:
        column = Cells(cells, layout, dict.fromkeys(("point", "comma")))
        return arrow.array(column.values("float" if self.type == pa.float64() else "integer"), self.type)


class PrintedNumbers(CellType):
    """Reads a column of text as numbers only if each would be printed exactly as it is written.

    A column of ids such as `007` therefore does not fit, so no id is changed and no two become equal.
    """

    def check(self, cells: Any, layout: TextLayout, marks: dict[str, Any]) -> None:
        if (are_whole := matches(cells, r"^(0|-?[1-9]\d*)$")).all() and (whole := cast(cells, pa.int64())) is not None:
            _note(marks, "negative", whole < 0)
            _note(marks, "inexact", (whole > 2**53) | (whole < -(2**53)))
            marks.setdefault("short style", 0)
        elif are_whole.all() and cast(cells, pa.uint64()) is not None:
            marks.update(dict.fromkeys(("unsigned", "inexact", "short style"), 0) | marks)
        else:
            self._check_floats(cells, layout, marks, are_whole)

    def _check_floats(self, cells: Any, layout: TextLayout, marks: dict[str, Any], are_whole: Array) -> None:
        typed, cells = characters(cells), Cells(cells, layout, marks).with_points()
        has_commas = b"," in typed and layout.delimiter != ";" and layout.decimal != ","
        if (
            has_commas
            or matches(cells, "^-0$").any()
            or len(characters(cells)) < len(typed)
            or (numbers := cast(cells, pa.float64())) is None
        ):
            raise BrokenRow(0, "")
        # Arrow prints 7 and 0.00001 where Python prints 7.0 and 1e-05. A column may keep to either style.
        printed = pc.cast(arrow.array(numbers), pa.string())
        is_short = _flags(pc.equal(printed, cells))
        is_pointed = _flags(pc.equal(pc.binary_join_element_wise(printed, ".0", ""), cells))
        others = np.flatnonzero(~(is_short | is_pointed))
        if any(repr(float(cell)) != cell for cell in pc.take(cells, others).to_pylist()):
            raise BrokenRow(0, "")
        _note(marks, "short style", is_short & (are_whole | (np.abs(numbers) < 1e-4)))
        _note(marks, "Python's style", ~is_short)
        _note(marks, "inexact", are_whole & (np.abs(numbers) > 2**53))
        marks.setdefault("float", 0)

    def settled(self, marks: Marks) -> Self:
        if {"short style", "Python's style"} <= marks.keys() or {"inexact", "float"} <= marks.keys():
            raise FormatError(f"Some cells of {self.name!r} would not print back as they are typed.")
        return replace(self, type=pa.from_numpy_dtype(number_type(marks, False, "")))

    def convert(self, cells: Any, layout: TextLayout) -> Any:
        return pc.cast(pc.replace_substring(cells, ",", ".") if b"," in characters(cells) else cells, self.type)


def _iso_times(cells: Any, unit: str = "us") -> Any:
    """Parse cells as ISO 8601 times, or return None if one does not fit.

    A few cells are tried first, because Arrow's cast is slow when it fails, and does not stop at the first failure.
    """
    kind = pa.timestamp(unit)
    return None if cast(cells[:16], kind) is None else cast(cells, kind)


def _without_zones(cells: Any, marks: dict[str, Any]) -> tuple[Any, Array]:
    """Split times in text into the text without its time zone, and the UTC offset in minutes, and return both.

    Each offset that occurs is recorded in `marks` with its first row.
    """
    minutes = np.zeros(len(cells), np.int64)
    left = matches(cells, rf":\d\d(\.\d+)?{_ZONE}$")
    _note(marks, "no offset", ~left)
    while left.any():
        suffix = re.findall(f"{_ZONE}$", cells[row := int(left.argmax())].as_py())[0]
        digits = re.sub(r"\D", "", suffix).ljust(4, "0")
        rows = left & _flags(pc.ends_with(cells, suffix))
        minutes[rows] = (-1 if "-" in suffix else 1) * (60 * int(digits[:2]) + int(digits[2:]))
        marks.setdefault(
            "offset " + (f"{'-' if '-' in suffix else '+'}{digits[:2]}:{digits[2:]}" * bool(int(digits)) or "UTC"), row
        )
        cells, left = (
            pc.if_else(arrow.array(rows), pc.utf8_slice_codeunits(cells, 0, -len(suffix)), cells),
            left & ~rows,
        )
    return cells, minutes


def _fits(cell: str, format: str) -> bool:
    try:
        return bool(datetime.datetime.strptime(cell, format))
    except ValueError:
        return False


def _formatted_times(cells: Any, formats: Sequence[str]) -> Array:
    """Parse each text cell with one of the `strptime` formats, and return an array of NumPy times.

    The first cell that fits no format gets NaT. Parsing stops there, so later cells may be NaT too.
    """
    coded = pc.dictionary_encode(cells)
    distinct = np.array(coded.dictionary.to_pylist(), object)
    times, left = np.full(len(distinct), "NaT", "M8[us]"), np.arange(len(distinct))
    while len(left):
        format = next((each for each in formats if _fits(distinct[left[0]], each)), formats[0])
        parsed = pd.to_datetime(distinct[left], format=format, errors="coerce", utc=True).tz_localize(None)
        times[left] = parsed.as_unit("us").to_numpy()
        left = left[:0] if pd.isna(parsed[0]) else left[parsed.isna()]
    return times[coded.indices.to_numpy()]


@dataclass(frozen=True)
class Times(CellType):
    """This type reads ISO 8601 dates and times, and with `is_lenient` also other unambiguous spellings."""

    is_lenient: bool = False
    #: This is the format that the caller gave, if any.
    format: str | None = None
    #: This is true if the times will be binned by their own clock, so that all need the same offset.
    needs_zone: bool = False
    #: This says which of the day and the month may come first in a date such as 03/04/2026.
    orders: tuple[str, ...] = tuple(_ORDERS)

    @classmethod
    def of_format(cls, name: str, format: str) -> Self:
        """Return a `Times` that parses the column `name` with a `strptime` format, and is ready to convert cells.

        Its Arrow type is a timestamp in microseconds, in UTC if the format has a time zone.
        """
        kind = pa.timestamp("us", "UTC" if "%z" in format.lower() else None)
        return cls(name, format=format, type=kind, orders=("day",))

    def _parse_with_formats(self, cells: Any, marks: dict[str, Any]) -> Array:
        """Parse text cells as NumPy times, in the caller's format or else in common ones, or raise BrokenRow.

        Dates such as 03/04/2026 are tried both with the day first and with the month first. The dict `marks` gets the
        first row that rules out each of those, and the first row for which both work but differ.
        """
        found = {}
        for order in self.orders:
            dates = (*_CLEAR_DATES, *_ORDERS[order], *_NAMED_DATES)
            formats = [self.format] if self.format else list(map("".join, itertools.product(dates, _CLOCKS)))
            found[order] = _formatted_times(cells, formats)
            _note(marks, f"not {order} first", np.isnat(found[order]))
        if not (fitting := [times for times in found.values() if not np.isnat(times).any()]):
            row = max(int(np.isnat(times).argmax()) for times in found.values())
            expected = f"in the format {self.format!r}" if self.format else "a date or a time"
            raise BrokenRow(
                row,
                f"the cell of the column {self.name!r} is {cells[row].as_py()[:60]!r}, which is not {expected}. "
                f"Correct the line, or give the format, as in types={{{self.name!r}: '%d/%m/%y %H:%M'}}.",
            )
        _note(marks, "ambiguous", fitting[0] != fitting[-1])
        return fitting[0]

    def _parse(self, cells: Any, marks: dict[str, Any]) -> Array:
        """Parse text as NumPy times, in UTC if they have an offset. The offsets that occur are recorded in `marks`."""
        if self.format:
            marks.setdefault("offset UTC" if "%z" in self.format.lower() else "no offset", 0)
            return self._parse_with_formats(cells, marks)
        if (times := _iso_times(cells)) is not None:
            marks.setdefault("no offset", 0)
            return times
        cells, minutes = _without_zones(cells, marks)
        if (times := _iso_times(cells)) is None and (times := _iso_times(cells, "ns")) is not None:
            marks.setdefault("nanoseconds", 0)
        if times is None and not self.is_lenient:
            raise BrokenRow(0, "")
        return (self._parse_with_formats(cells, marks) if times is None else times) - minutes.view("m8[m]")

    def check(self, cells: Any, layout: TextLayout, marks: dict[str, Any]) -> None:
        times = self._parse(cells, marks)
        if "clock" not in marks and (b":" in characters(cells) or (times != times.astype("M8[D]")).any()):
            marks["clock"] = 0
        if np.datetime_data(times.dtype)[0] == "us":
            _note(marks, "beyond nanoseconds", np.abs(times.view(np.int64)) > 2**63 // 1000)

    def settled(self, marks: Marks) -> Self:
        orders = tuple(order for order in _ORDERS if f"not {order} first" not in marks)
        advice = f"Give the format, as in types={{{self.name!r}: '%d/%m/%Y'}} or '%m/%d/%Y %H:%M'."
        if not orders:
            day, month = (marks[f"not {order} first"]() for order in ("month", "day"))
            raise FormatError(
                f"{day}: {self.name!r} has the day first, but at {month} it has the month first. Correct the line."
            )
        if len(orders) > 1 and "ambiguous" in marks:
            raise FormatError(f"{marks['ambiguous']()}: {self.name!r} may have the day or the month first. {advice}")
        offsets = [mark for mark in marks if mark.startswith("offset ")]
        if offsets and "no offset" in marks:
            raise FormatError(
                f"{marks['no offset']()}: {self.name!r} has no UTC offset, but at {marks[offsets[0]]()} it has one. "
                "Write all times in the same way."
            )
        if len(offsets) > 1 and self.needs_zone:
            raise FormatError(
                f"{marks[offsets[1]]()}: {self.name!r} has the {offsets[1]}, but at {marks[offsets[0]]()} it has the "
                f"{offsets[0]}. Say by which clock to bin the times, as in timezone='Europe/Paris' or timezone='UTC'."
            )
        if "nanoseconds" in marks and "beyond nanoseconds" in marks:
            raise FormatError(
                f"{marks['beyond nanoseconds']()}: {self.name!r} is outside the years 1678 to 2261, which a column "
                f"with nanoseconds, as at {marks['nanoseconds']()}, cannot hold. Correct one of the lines."
            )
        zone = None if not offsets else "UTC" if offsets[1:] else offsets[0].removeprefix("offset ")
        kind = pa.timestamp("ns" if "nanoseconds" in marks else "us", zone) if "clock" in marks else pa.date32()
        return replace(self, type=kind, orders=orders[:1])

    def convert(self, cells: Any, layout: TextLayout) -> Any:
        return pc.cast(arrow.array(self._parse(cells, {})), self.type)


def candidates(name: str, reading: Reading) -> list[CellType]:
    """Return the types to try, best first, for parsing the text column `name`, given the caller's options `reading`.

    The list is empty if the column must stay text.
    """
    role, kind = reading.role(name), reading.type(name)
    if role == "text":
        return []
    if role == "number":
        return [Flags(name), Numbers(name, kind is not None and pa.types.is_floating(kind))]
    if role in ("time", "local time"):
        return [
            Times(name, True, kind if isinstance(kind, str) else None, role == "local time" and not reading.timezone)
        ]
    return [Times(name)] if role == "name" else [Flags(name), PrintedNumbers(name), Times(name)]


def _fill_missing(cells: Any) -> tuple[Any, Array]:
    """Return the cells with each missing one replaced by a copy of the first present one, and a mask of the missing."""
    is_absent = _flags(pc.or_kleene(pc.is_null(cells), pc.is_in(cells, value_set=_NULLS)))
    if is_absent.any() and not is_absent.all():
        cells = pc.if_else(arrow.array(is_absent), cells[int(is_absent.argmin())], cells)
    return cells, is_absent


@dataclass
class CellSurvey:
    """A survey records which types fit the cells of a column that have been seen so far."""

    #: This maps each type that fits all the cells to its marks.
    fitting: dict[CellType, dict[str, Callable[[], str]]]
    #: If no type fits, that is an error if this is true. Otherwise the column stays text.
    is_quantity: bool
    has_values: bool = False
    has_text: bool = False

    @classmethod
    def of(cls, name: str, reading: Reading) -> "CellSurvey":
        return cls({each: {} for each in candidates(name, reading)}, reading.is_quantity(name))

    def copy(self) -> "CellSurvey":
        return replace(self, fitting={each: dict(marks) for each, marks in self.fitting.items()})

    def add(self, cells: Any, layout: TextLayout, where: Callable[[int], str]) -> None:
        """Check more cells of the column. `where` gives the file and the line for the number of a cell."""
        self.has_text |= cells.null_count < len(cells)
        if not self.fitting:
            return
        cells, is_absent = _fill_missing(cells)
        self.has_values |= not is_absent.all()
        first = int(is_absent.argmin()) if len(cells) else 0  # The cells before it are copies of it.
        for each, marks in list(self.fitting.items()) if not is_absent.all() else ():
            found: dict[str, Any] = dict(marks)
            try:
                each.check(cells, layout, found)
            except BrokenRow as broken:
                del self.fitting[each]
                if self.is_quantity and not self.fitting:
                    raise FormatError(f"{where(max(first, broken.row))}: {broken.problem}") from None
            marks |= {mark: partial(where, max(first, row)) for mark, row in found.items() if mark not in marks}

    def merge(self, later: "CellSurvey") -> None:
        kept = (each for each in self.fitting if each in later.fitting)
        self.fitting = {each: self.fitting[each] | later.fitting[each] | self.fitting[each] for each in kept}
        self.has_values, self.has_text = self.has_values or later.has_values, self.has_text or later.has_text

    def settled(self) -> "ColumnType":
        if not self.has_values and not self.is_quantity:
            return ColumnType(pa.string() if self.has_text or not self.fitting else pa.null())
        if not self.has_values:
            last = list(self.fitting)[-1]
            return ColumnType(pa.timestamp("us") if isinstance(last, Times) else last.settled({}).type, last)
        for each, marks in self.fitting.items():
            try:
                return ColumnType((each := each.settled(marks)).type, each)
            except FormatError:
                if self.is_quantity:
                    raise
        return ColumnType(pa.string())


@dataclass(frozen=True)
class ColumnType:
    type: Any
    #: The reader is None for a column that stays text, or is empty.
    reader: CellType | None = None

    def convert(self, cells: Any, layout: TextLayout) -> Any:
        if self.type == pa.string():
            return cells
        cells, is_absent = _fill_missing(cells)
        if self.reader is None or is_absent.all():
            return pa.nulls(len(cells), self.type, arrow.POOL)
        values = self.reader.convert(cells, layout)
        return pc.if_else(arrow.array(is_absent), None, values) if is_absent.any() else values


def typed(cells: Any, survey: CellSurvey, where: Callable[[int], str]) -> Any:
    """Infer the type of a whole column of text with `survey`, and return the column converted to it.

    `where` describes the location of a cell by its number, for error messages.
    """
    layout = TextLayout(0, ",", 1, decimal=".")
    survey.add(cells, layout, where)
    return survey.settled().convert(cells, layout)
