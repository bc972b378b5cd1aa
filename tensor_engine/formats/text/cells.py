"""The slower way through a chunk of lines, which takes irregular ones and says which one is broken.

It works on whole columns, with Arrow's string functions.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from tensor_engine.errors import FormatError
from tensor_engine.formats import arrow
from tensor_engine.formats.arrow import compute as pc
from tensor_engine.formats.entries import FileCoordinateError
from tensor_engine.formats.text.layout import CELL_ERROR, COMMENT, EMPTY_ROW, SPACES, Layout
from tensor_engine.formats.text.source import Place, Text
from tensor_engine.keys import Array

EXACT = 2**53  # float64 holds every integer below this
_PLAIN = {0x2212: "-", 0xA0: " ", 0x202F: " ", 0xFEFF: None, **{code + 0xFEE0: chr(code) for code in b"+-.0123456789"}}
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}([{}]\d{{3}})+({}\d*)?$"  # of the marks for thousands and for decimals
_DOUBTFUL = r"^[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}$"  # of a mark that may be either
SETTLE = 'Say which is the decimal mark, with decimal="." or decimal=","; the other then groups thousands.'
_BOUNDARY = "\x1f"


def _mask(bits: Any) -> Array:
    """`to_numpy` would unpack them with Arrow's own allocator."""
    return pc.cast(bits, pa.uint8()).to_numpy().view(bool)


def _matches(strings: Any, pattern: str) -> Array:
    return _mask(pc.match_substring_regex(strings, pattern))


def _holds(strings: Any, part: str) -> Array:
    return _mask(pc.match_substring(strings, part))


def _cast(strings: Any, kind: Any) -> Array | None:
    try:
        return pc.cast(strings, kind).to_numpy()
    except pa.ArrowInvalid:
        return None


def _as_integers(strings: Any) -> Array | None:
    """Digits with a sign as int64 or else uint64, if they fit."""
    strings = pc.ascii_ltrim(strings, "+")
    signed = _cast(strings, pa.int64())
    return _cast(strings, pa.uint64()) if signed is None else signed


def _split(lines: Any, delimiter: str, data: bytes) -> Any:
    if delimiter == SPACES:
        lines = pc.replace_substring_regex(lines, r"\s#.*", "") if b"#" in data else lines
        return pc.ascii_split_whitespace(pc.ascii_trim(lines, " \t\v\f\x1a"))
    if b'"' not in data:
        return pc.split_pattern(lines, delimiter)
    mark = rf"\x{ord(delimiter):02x}"
    ended = pc.binary_join_element_wise(lines, "", delimiter)
    marked = pc.replace_substring_regex(ended, rf'( *"(?:[^"]|"")*" *|[^{mark}]*){mark}', rf"\1{_BOUNDARY}")
    return pc.split_pattern(pc.utf8_slice_codeunits(marked, 0, -1), _BOUNDARY)


class Cells:
    """The rows of one chunk. `note` is told the first place of each way of writing a value."""

    def __init__(self, text: Text, layout: Layout, offset: int, data: bytes, note: Callable[[str, Place], None]):
        self._text, self._layout, self._offset, self._note = text, layout, offset, note
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
        if not data.isascii():
            data = data.decode(errors="replace").translate(_PLAIN).encode()
        lines = pc.split_pattern(arrow.array([data], pa.string()), "\n").flatten()
        rows = _split(lines, layout.delimiter, data)
        lengths = pc.list_value_length(rows).to_numpy()
        comments = _matches(lines, COMMENT)
        if comments.any():
            is_labelled_row = layout.labelled & (lengths == layout.width + layout.padding)
            comments = comments & ~_matches(lines, CELL_ERROR) & ~is_labelled_row
        self._lines = np.flatnonzero(~(comments | _matches(lines, EMPTY_ROW)))
        rows, lengths = pc.take(rows, self._lines), lengths[self._lines]
        self._starts = lengths.cumsum() - lengths
        self._cells = pc.ascii_trim(rows.flatten(), " \t\x1a")
        if b'"' in data:
            self._cells = pc.replace_substring_regex(self._cells, r'^" *(.*?) *"$', r"\1")
        self._check_widths(lengths)

    def __len__(self) -> int:
        return len(self._lines)

    def place(self, row: int) -> Place:
        return Place(self._offset, int(self._lines[row]))

    def _is_first(self, row: int) -> bool:
        """Whether this row was taken for the first of a table with no header."""
        return self._offset == self._layout.start and not row and 0 in self._layout.names

    def _check_widths(self, lengths: Array) -> None:
        width, wrong = self._layout.width, lengths < self._layout.width
        if self._layout.blank or (lengths > width).any():
            filled = np.flatnonzero(pc.binary_length(self._cells).to_numpy())  # empty cells can be a byte each
            owners = self._starts.searchsorted(filled, "right") - 1
            positions = filled - self._starts[owners]
            wrong[owners[(positions >= width) | np.isin(positions, self._layout.blank)]] = True
        if wrong.any():
            row = int(wrong.argmax())
            cells = self._cells[self._starts[row] : self._starts[row] + lengths[row]].to_pylist()
            count, usual = sum(map(bool, cells)), width - len(self._layout.blank)
            advice = "Correct or remove the line"
            if count > usual and self._layout.delimiter == ",":
                advice += "; a number with a comma in it needs quotes"
            elif self._is_first(row):
                advice += ", or pass over it with skip_rows="
            shown = self._layout.delimiter.join(cells)[:80]
            raise self._text.error(
                self.place(row), f"{shown!r} has {count} cells where {usual} are expected. {advice}."
            )

    def refuse(self, column: int, wrong: Array, problem: str) -> NoReturn:
        """Raise for the first row that is `wrong`."""
        row, layout = int(wrong.argmax()), self._layout
        cell = self._cells[self._starts[row] + column].as_py()
        name = layout.names[column] if layout.names else column
        is_axis = column in layout.axes
        subject = f"the coordinate on axis {layout.axes.index(column)}" if is_axis else "the value"
        subject += f" (column {name!r})" if isinstance(name, str) else ""
        if not cell:
            problem = "is missing. Fill it in, or remove the line."
        elif (
            layout.decimal is None
            and re.fullmatch(r"[-+]?[1-9]\d{0,2}([., ']\d{3})+([.,]\d*)?", cell)
            and (re.search(r"[, ']|\..*\.", cell) or (is_axis and re.search(r"\.\d{3}$", cell)))
        ):
            problem = f"is {cell!r}, which may have a thousands separator. {SETTLE}"
        else:
            problem = f"is {cell[:60]!r}, {problem}"
        if self._is_first(row):
            problem += " If the line is a title or a header, give skip_rows= or header=."
        error = FileCoordinateError if is_axis else FormatError
        raise error(f"{self._text.where(self.place(row))}: {subject} {problem}")

    def _note_any(self, mark: str, rows: Array) -> None:
        if rows.any():
            self._note(mark, self.place(int(rows.argmax())))

    def _strings(self, column: int) -> Any:
        """A column's cells with a decimal point and no thousands separators."""
        strings, decimal = pc.take(self._cells, self._starts + column), self._layout.decimal
        in_semicolons = self._layout.delimiter == ";"
        if decimal:
            other = "," if decimal == "." else "."
            if (grouped := _matches(strings, _GROUPED.format(other + " '", re.escape(decimal)))).any():
                strings = pc.if_else(
                    arrow.array(grouped), pc.replace_substring_regex(strings, f"[{other} ']", ""), strings
                )
            if (wrong := _holds(strings, other)).any():
                self.refuse(column, wrong, f"not a number with decimal={decimal!r}. Correct the cell or the option.")
            return pc.replace_substring(strings, ",", ".")
        commas = _holds(strings, ",")
        if column in self._layout.axes:
            marks = ".," if in_semicolons else ","
            if (in_semicolons or commas.any()) and (wrong := _matches(strings, _DOUBTFUL.format(marks))).any():
                self.refuse(column, wrong, "")
        else:
            points = _holds(strings, ".")
            if in_semicolons and points.any():  # where 2.500 is as likely to be thousands
                doubtful = _matches(strings, _DOUBTFUL.format("."))
                self._note_any("doubtful point", doubtful)
                points = points & ~doubtful
            self._note_any("point", points)
            if commas.any():
                doubtful = _matches(strings, _DOUBTFUL.format(",")) & (not in_semicolons)
                self._note_any("doubtful comma", doubtful)
                self._note_any("comma", commas & ~doubtful)
        return pc.replace_substring(strings, ",", ".") if commas.any() else strings

    def _floats(self, column: int, strings: Any) -> tuple[Any, Array]:
        """The strings as Python would take them, and their numbers."""
        if (numbers := _cast(strings, pa.float64())) is not None:
            return strings, numbers
        strings = pc.replace_substring_regex(strings, r"([\d.])[dD]([-+]?\d)", r"\1e\2")  # Fortran's exponent
        if column in self._layout.values:
            for word, digit in ("true", "1"), ("false", "0"):
                strings = pc.replace_substring_regex(strings, f"(?i)^{word}$", digit)
        if (numbers := _cast(strings, pa.float64())) is None:
            advice = "Correct or remove the line"
            if self._layout.names:
                advice += ", or choose other columns with columns= and value_column="
            self.refuse(column, ~_matches(strings, _NUMBER), f"not a number. {advice}.")
        return strings, numbers

    def whole(self, column: int) -> Array:
        """Exact int64 or uint64, however they are written."""
        strings, numbers = self._floats(column, self._strings(column))
        advice = "Correct or remove the line."
        if column in self._layout.axes and self._layout.names:
            advice = "If that column is no axis, say so with columns= or value_column=."
        if (wrong := (numbers != np.trunc(numbers)) | np.isinf(numbers)).any():
            self.refuse(column, wrong, f"not a whole number. {advice}")
        large = np.abs(numbers) >= EXACT
        if not large.any():
            return numbers.astype(np.int64)
        if (integers := _as_integers(pc.replace_substring_regex(strings, r"\.0*$", ""))) is not None:
            return integers
        exact = np.where(large, 0, numbers).astype(np.int64).astype(object)
        exact[large] = [Decimal(cell) for cell in pc.filter(strings, arrow.array(large)).to_pylist()]
        kind = np.int64 if (exact < 0).any() or (exact < 2**63).all() else np.uint64
        if (wrong := (exact < np.iinfo(kind).min) | (exact > np.iinfo(kind).max)).any():
            self.refuse(column, wrong, "beyond the 64-bit integers. Correct or remove the line.")
        if (wrong := exact % 1 != 0).any():
            self.refuse(column, wrong, f"not a whole number. {advice}")
        return exact.astype(kind)

    def floats(self, column: int) -> Array:
        return self._floats(column, self._strings(column))[1]

    def inferred(self, column: int) -> Array:
        """Integers if all are written as such and fit 64 bits, and otherwise floats."""
        strings, numbers = self._floats(column, self._strings(column))
        if (fractions := ~_matches(strings, r"^[-+]?\d+$")).any():
            self._note_any("float", fractions)
            return numbers
        integers = _as_integers(strings)
        if integers is None or integers.dtype.kind == "u":
            self._note_any("huge" if integers is None else "unsigned", np.abs(numbers) >= 2**63)
        return numbers if integers is None else integers
