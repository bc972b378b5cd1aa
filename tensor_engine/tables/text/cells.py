"""Converting a column of strings to numbers. The strings are respelled as Arrow expects, and Arrow converts them."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
import pyarrow as pa

from tensor_engine.errors import FormatError
from tensor_engine.model import Array
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.text.layout import TextLayout

#: A kind says how values are read. "inferred" gives integers if all are written as integers, and otherwise floats.
Kind: TypeAlias = Literal["inferred", "integer", "float"]
#: Marks are features of the text that affect a whole column. Each has a function that gives the file and the line where
#: it first occurs.
Marks: TypeAlias = Mapping[str, Callable[[], str]]

#: This table translates typographic signs, spaces and digits to ASCII.
PLAIN = {0x2212: "-", 0xA0: " ", 0x202F: " ", 0xFEFF: None, **{code + 0xFEE0: chr(code) for code in b"+-.0123456789"}}
SETTLE = 'Say which is the decimal mark, with decimal="." or decimal=","; the other then groups thousands.'
_EXACT = 2**53  # A float64 holds every integer below this.
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}([{}]\d{{3}})+({}\d*)?$"  # The placeholders are for the thousands and decimal marks.
_DOUBTFUL = r"^[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}$"  # The placeholder is for a mark that may be either.


class BrokenRow(Exception):
    """A row of a chunk cannot be read. The parser catches this, and reports the row's line in the file."""

    def __init__(self, row: int, problem: str, is_axis: bool = False) -> None:
        self.row, self.problem, self.is_axis = row, problem, is_axis


def matches(strings: Any, pattern: str) -> Array:
    # The bits are cast because `to_numpy` would unpack them with Arrow's own allocator.
    return pc.cast(pc.match_substring_regex(strings, pattern), pa.uint8()).to_numpy().view(bool)


def characters(strings: Any) -> bytes:
    """Return the bytes of all the strings together, which are far quicker to search than one string at a time."""
    _, offsets, data = strings.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[strings.offset, strings.offset + len(strings)]]
    return data[start:stop].to_pybytes() if stop > start else b""


def cast(strings: Any, kind: Any) -> Array | None:
    try:
        return pc.cast(strings, kind).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _as_integers(strings: Any) -> Array | None:
    """Parse digits with an optional sign as int64, or else as uint64. Return None if neither fits."""
    strings = pc.ascii_ltrim(strings, "+")
    signed = cast(strings, pa.int64())
    return cast(strings, pa.uint64()) if signed is None else signed


class Cells:
    """Converts the text cells of one column, from some consecutive rows of a file, to coordinates or values.

    `strings` is an Arrow array, which may hold numbers already. `axis` is None for a column of values, and `name` is
    the column's name, if it has one. Features that decide how the whole column is read, such as a decimal comma, are
    added to the dict `marks` with the first row that shows them.
    """

    def __init__(
        self, strings: Any, layout: TextLayout, marks: dict[str, Any], axis: int | None = None, name: Any = None
    ):
        self._layout, self._marks, self._axis, self._name = layout, marks, axis, name
        self._characters = characters(strings) if strings.type == pa.string() else b""
        if not self._characters.isascii():
            strings = arrow.array([cell.translate(PLAIN) for cell in strings.to_pylist()], pa.string())
            self._characters = characters(strings)
        self._written = pc.ascii_trim(strings, " \t\x1a") if self._has(" \t\x1a") else strings

    def _has(self, chars: str) -> bool:
        return any(char in self._characters for char in chars.encode())

    def refuse(self, wrong: Array, problem: str) -> NoReturn:
        """Raise BrokenRow for the first row at which the mask `wrong` is true."""
        row, is_axis = int(wrong.argmax()), self._axis is not None
        cell = str(self._written[row].as_py())
        subject = f"the coordinate on axis {self._axis}" if is_axis else "the value"
        subject += f" (column {self._name!r})" if isinstance(self._name, str) else ""
        if not cell:
            problem = "is missing. Fill it in, or remove the line."
        elif (
            self._layout.decimal is None
            and re.fullmatch(r"[-+]?[1-9]\d{0,2}([., ']\d{3})+([.,]\d*)?", cell)
            and (re.search(r"[, ']|\..*\.", cell) or (is_axis and re.search(r"\.\d{3}$", cell)))
        ):
            problem = f"is {cell!r}, which may have a thousands separator. {SETTLE}"
        else:
            problem = f"is {cell[:60]!r}, {problem}"
        raise BrokenRow(row, f"{subject} {problem}", is_axis)

    def _note(self, mark: str, rows: Array) -> None:
        if rows.any():
            self._marks.setdefault(mark, int(rows.argmax()))

    def with_points(self) -> Any:
        """Return the cells with a point as their decimal mark, and without thousands separators."""
        strings, decimal, in_semicolons = self._written, self._layout.decimal, self._layout.delimiter == ";"
        if decimal and self._has((other := "," if decimal == "." else ".") + " '"):
            grouped = arrow.array(matches(strings, _GROUPED.format(other + " '", re.escape(decimal))))
            strings = pc.if_else(grouped, pc.replace_substring_regex(strings, f"[{other} ']", ""), strings)
            if (wrong := matches(strings, f"[{other}]")).any():
                self.refuse(wrong, f"not a number with decimal={decimal!r}. Correct the cell or the option.")
        for mark, char in (("point", "."), ("comma", ",")) if not decimal else ():
            # With semicolons as delimiters, the point in 2.500 may well group thousands. Otherwise the comma in 2,500
            # may.
            is_unusual = in_semicolons == (mark == "point")
            if not self._has(char):
                continue
            if self._axis is None and mark not in self._marks:
                doubtful = matches(strings, _DOUBTFUL.format(char)) & is_unusual
                self._note(f"doubtful {mark}", doubtful)
                self._note(mark, matches(strings, f"[{char}]") & ~doubtful)
            is_axis_in_doubt = self._axis is not None and (in_semicolons or is_unusual)
            if is_axis_in_doubt and (wrong := matches(strings, _DOUBTFUL.format(char))).any():
                self.refuse(wrong, "")
        if not self._has(","):
            return strings
        _, offsets, data = strings.buffers()  # This is several times as fast as `replace_substring`.
        points = pa.py_buffer(data.to_pybytes().replace(b",", b"."))
        return pa.StringArray.from_buffers(len(strings), offsets, points, offset=strings.offset)

    def _floats(self) -> tuple[Any, Array]:
        """Return the cells respelled as Python's `float` would accept them, and their values as floats."""
        strings = self.with_points()
        if self._has("dD"):  # Fortran writes exponents with a D.
            strings = pc.replace_substring_regex(strings, r"([\d.])[dD]([-+]?\d)", r"\1e\2")
        for word, digit in (("true", "1"), ("false", "0")) if self._axis is None and self._has("uUsS") else ():
            strings = pc.replace_substring_regex(strings, f"(?i)^{word}$", digit)
        if (numbers := cast(strings, pa.float64())) is None:
            advice = ", or choose other columns with columns= and value_column=" * bool(
                self._layout.axes and self._name is not None
            )
            self.refuse(~matches(strings, _NUMBER), f"not a number. Correct or remove the line{advice}.")
        return strings, numbers

    def _digits(self) -> Array | None:
        """Return the cells as int64 if all are plain integers, or else None.

        The characters are checked first, because Arrow would also accept hexadecimal, and is slow to fail.
        """
        return None if self._has(".,eExX") else cast(self._written, pa.int64())

    def whole(self) -> Array:
        """Return the cells as exact int64 or uint64, even if they are written as `3.0` or `1e3`.

        Raise BrokenRow for a cell that is not a whole number or does not fit 64 bits.
        """
        if (integers := self._digits()) is not None:
            return integers
        strings, numbers = self._floats()
        advice = 'Correct the line, or read the values as floats with dtype="float64".'
        if self._axis is not None:
            advice = "If that column is not an axis, say so with columns= or value_column=."
            advice = "Correct or remove the line." if self._name is None else advice
        if (wrong := (numbers != np.trunc(numbers)) | np.isinf(numbers)).any():
            self.refuse(wrong, f"not a whole number. {advice}")
        large = np.abs(numbers) >= _EXACT
        if not large.any():
            return numbers.astype(np.int64)
        if (integers := _as_integers(pc.replace_substring_regex(strings, r"\.0*$", ""))) is not None:
            return integers
        exact = np.where(large, 0, numbers).astype(np.int64).astype(object)
        exact[large] = [Decimal(cell) for cell in pc.filter(strings, arrow.array(large)).to_pylist()]
        kind = np.int64 if (exact < 0).any() or (exact < 2**63).all() else np.uint64
        if (wrong := (exact < np.iinfo(kind).min) | (exact > np.iinfo(kind).max)).any():
            self.refuse(wrong, "beyond the 64-bit integers. Correct or remove the line.")
        if (wrong := exact % 1 != 0).any():
            self.refuse(wrong, f"not a whole number. {advice}")
        return exact.astype(kind)

    def _inferred(self) -> Array:
        """Return the cells as integers if all are written as integers and fit 64 bits, and otherwise as floats."""
        if (integers := self._digits()) is not None:
            return integers
        strings, numbers = self._floats()
        if (fractions := ~matches(strings, r"^[-+]?\d+$")).any():
            self._note("float", fractions)
            return numbers
        if (integers := _as_integers(strings)) is None:
            self._note("huge", np.abs(numbers) >= 2**63)
        return numbers if integers is None else integers

    def values(self, kind: Kind) -> Array:
        if kind == "float" or "float" in self._marks:
            return self._floats()[1]
        values = self.whole() if kind == "integer" else self._inferred()
        if values.dtype.kind != "f":
            self._note(*(("unsigned", values >= 2**63) if values.dtype.kind == "u" else ("negative", values < 0)))
        return values


def number_type(marks: Marks, are_floats: bool, advice: str) -> np.dtype[Any]:
    """Return float64, int64 or uint64 as the type of a column of numbers in text. Raise FormatError if none fits.

    `marks` has the features seen in the text, such as "float", "negative" or a decimal "comma", which must not
    conflict. `are_floats` forces float64. `advice` is the option that a message suggests for reading the numbers as
    floats.
    """
    if "comma" in marks and "point" in marks:
        comma, point = marks["comma"](), marks["point"]()
        is_one_file = comma.rpartition(", line")[0] == point.rpartition(", line")[0]
        advice = SETTLE if is_one_file else "If the files have different decimal marks, read them one by one."
        raise FormatError(f"{comma}: the value has a comma, but that of {point} has a point. {advice}")
    for mark in "comma", "point":
        if (doubt := f"doubtful {mark}") in marks and mark not in marks:
            raise FormatError(f"{marks[doubt]()}: the {mark} in the value may be a thousands separator. {SETTLE}")
    if "float" in marks or are_floats:
        return np.dtype(np.float64)
    if "huge" in marks or ("unsigned" in marks and "negative" in marks):
        raise FormatError(
            f"{marks['huge' if 'huge' in marks else 'unsigned']()}: the value is an integer that int64 cannot hold. "
            f"To read the values as floats, give {advice}."
        )
    return np.dtype(np.uint64 if "unsigned" in marks else np.int64)
