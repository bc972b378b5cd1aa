"""Splitting a chunk of lines into columns of strings, with Arrow.

Arrow's CSV reader takes a chunk whose lines all have the same number of cells. It cannot handle comments, ragged rows,
padded quotes or delimiters of several characters, so other chunks are split by Arrow's string functions.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.model import Array
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.text.cells import PLAIN, BrokenRow, characters, matches
from tensor_engine.tables.text.layout import CELL_ERROR, COMMENT, EMPTY_ROW, SPACED_CELL, SPACES, TextLayout
from tensor_engine.tables.text.quotes import HIDDEN, contains, hide_breaks, is_plainly_quoted

BOUNDARY = "\x1f"  # This replaces a delimiter that is longer than one byte.
_CUT = "\x1e"  # This separates cells once the quoted ones have been found.
_PADDING = " \t\x1a\xa0\ufeff"
_COMMENTS = b"#", b"%", b"//", b"`"  # A search for the first byte alone is many times quicker.
_COMMENT_LINE = r"(^|[\r\n])[ \t]*(#|%|//|```)"
_EMPTY_LINE = r'(^|[\r\n])[ \t,;|"\x1a]+([\r\n]|$)'
_QUOTED = r'^\s*"((?:[^"]|""|\\")*)"\s*$'


def _single_spaced(data: bytes) -> bytes:
    """Return the lines with one space between cells, and none at their start or end."""
    chars = np.frombuffer(b"\n" + data.replace(b"\t", b" ") + b"\n", np.uint8)
    if not ((chars[1:] <= 32) & (chars[:-1] <= 32))[:-1].any() and not data.endswith(b" "):
        return chars[1:-1].tobytes()
    chars = chars[1:][(chars[1:] != 32) | (chars[:-1] > 32)]
    return chars[:-1][(chars[:-1] != 32) | (chars[1:] > 32)].tobytes()


def has_blank_rows(data: bytes, layout: TextLayout) -> bool:
    """Return whether a chunk has blank lines that count as rows, as in a table of one column with missing values.

    Arrow's CSV reader would drop them, so such a chunk needs `TextRows`.
    """
    return layout.has_blank_rows and contains(data, r"^[\r\n]|\n[\r\n]|\r\r")


def _may_have_comments(data: bytes) -> bool:
    return any(mark[0] in data and mark in data for mark in _COMMENTS)


def _read_csv_columns(data: bytes, layout: TextLayout, types: Mapping[int, Any]) -> dict[int, Any] | None:
    """Read a chunk of lines with Arrow's CSV reader, and return the columns in `types` by their position.

    `types` maps positions to Arrow types. Return None if no column is asked for, if the reader fails, finds no rows or
    returns a column in several arrays, or if a cell has text where `layout` expects a blank column or padding.
    """
    length = layout.width + layout.padding
    empty = [*layout.blank, *range(layout.width, length)]
    named = {str(i): kind for i, kind in {**dict.fromkeys(empty, pa.string()), **types}.items()}
    try:
        table = csv.read_csv(
            pa.BufferReader(_single_spaced(data) if layout.delimiter == SPACES else data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(length)))),
            csv.ParseOptions(delimiter=layout.delimiter, quote_char=b'"' in data and '"', newlines_in_values=True),
            csv.ConvertOptions(column_types=named, include_columns=list(named), null_values=[], check_utf8=False),
            memory_pool=arrow.POOL,
        )
    except pa.ArrowInvalid:
        return None
    if not (types and len(table)) or table.column(0).num_chunks > 1:
        return None
    columns = {int(name): table.column(name).chunk(0) for name in named}
    return None if any(characters(columns[i]) for i in empty) else {i: columns[i] for i in types}


def regular_columns(data: bytes, layout: TextLayout, has_floats: bool) -> dict[int, Any] | None:
    """Read the columns of the axes and values from a chunk with Arrow's CSV reader, and return them by position.

    Return None if the reader cannot be trusted with the chunk, for example because of comments or ragged rows. The
    columns are strings, except for axes in plain digits, and for values if `has_floats` says that they are floats with
    a decimal point.
    """
    used = {*layout.axes, *layout.values} - set(layout.constants)
    if 0 not in used and _may_have_comments(data) and contains(data, _COMMENT_LINE):
        return None
    if layout.delimiter == SPACES and len(used) < layout.width and b"#" in data:
        return None
    numbers = {i: pa.float64() for i in layout.values if has_floats and i not in layout.axes}
    if not any(x in data and b"0" + x in data for x in (b"x", b"X")):  # Arrow would take hexadecimal.
        numbers |= {i: pa.int64() for i in layout.axes if i in layout.digits and i not in layout.values}
    if (columns := _read_csv_columns(data, layout, {i: numbers.get(i, pa.string()) for i in used})) is None:
        return None
    if b'"' in data and len(columns[min(used)]) != data.count(b"\n") + (not data.endswith(b"\n")):
        return None  # A quoted cell spans a line end.
    return columns if all(characters(columns[i]).isascii() for i in used - set(numbers)) else None


def _trimmed(cells: Any) -> Any:
    """Return an Arrow array of strings with the blanks around each removed, and with empty strings made null."""
    if not (chars := characters(cells)).isascii() or any(char in chars for char in b" \t\x1a"):
        cells = pc.utf8_trim(cells, _PADDING)
    lengths = pc.binary_length(cells)
    return cells if lengths.to_numpy().all() else pc.if_else(pc.equal(lengths, 0), None, cells)


def text_columns(text: str, layout: TextLayout, positions: Sequence[int]) -> dict[int, Any]:
    """Return the cells at some positions as they are typed, without padding and quotes. Empty cells are null."""
    data, delimiter = text.encode(), layout.delimiter
    is_regular = len(delimiter.encode()) == 1 and not has_blank_rows(data, layout)
    if delimiter == SPACES:
        is_regular = is_regular and b'"' not in data and b"#" not in data
    if is_regular and _may_have_comments(data):
        is_regular = not contains(data, _COMMENT_LINE)
    if is_regular and is_plainly_quoted(data, delimiter):
        found = _read_csv_columns(data, layout, dict.fromkeys(positions, pa.string())) or {}
        columns = {position: _trimmed(cells) for position, cells in found.items()}
        may_be_empty = all(cells.null_count for cells in columns.values())
        if columns and not (may_be_empty and contains(data, _EMPTY_LINE)):
            return columns
    rows = TextRows(text, layout)
    rows.check_widths()
    return {position: _trimmed(rows.cells(position)) for position in positions}


def split_lines(text: str, is_typed: bool = False) -> Any:
    """Split a text into an Arrow array of lines.

    Typographic signs, spaces and digits become their ASCII forms, unless `is_typed` asks for the text as it was typed.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    text = text if text.isascii() else text.replace("\ufeff", "") if is_typed else text.translate(PLAIN)
    return pc.split_pattern(arrow.array([text.removesuffix("\n")], pa.string()), "\n").flatten()


def _split_cells(lines: Any, delimiter: str, text: str) -> Any:
    if delimiter == SPACES:
        if "#" in text and '"' in text:
            lines = pc.replace_substring_regex(lines, r'^((?:\s*"[^"]*")*.*?)(\s#.*)?$', r"\1")
        elif "#" in text:  # A pattern without groups is many times quicker.
            lines = pc.replace_substring_regex(lines, r"\s#.*", "")
        lines = pc.ascii_trim(lines, " \t\v\f\x1a")
        if '"' not in text:
            return pc.ascii_split_whitespace(lines)
        pattern = rf"({SPACED_CELL})\s"
    elif '"' not in text:
        return pc.split_pattern(lines, delimiter)
    else:
        mark = rf"\x{ord(delimiter):02x}"
        pattern = rf'( *"(?:[^"]|""|\\")*" *|[^{mark}]*){mark}'
    ended = pc.binary_join_element_wise(lines, "", delimiter)
    marked = pc.replace_substring_regex(ended, pattern + "+" * (delimiter == SPACES), rf"\1{_CUT}")
    return pc.split_pattern(pc.utf8_slice_codeunits(marked, 0, -1), _CUT)


def _comments(lines: Any, rows: Any, lengths: Array, layout: TextLayout) -> Array:
    """Return a mask of the `lines` that are comments. `rows` has each line's cells, and `lengths` their number.

    If rows start with a label, which may look like a comment, a line with a row's number of cells is usually a row.
    """
    comments = matches(lines, COMMENT)
    if not comments.any():
        return comments
    are_rows = comments & layout.labelled & (lengths == layout.width + layout.padding)
    spaced = np.flatnonzero(are_rows & matches(lines, COMMENT + r"+\s"))
    if layout.numeric and len(spaced):  # Such a line is a sentence with commas if it has a word in place of a number.
        numbers = pc.list_element(pc.take(rows, spaced), layout.numeric[-1])
        are_rows[spaced] = matches(numbers, r'^[\s"]*([-+.]?\d|(NA|NaN)?[\s"]*$)')
    return comments & ~matches(lines, CELL_ERROR) & ~are_rows


def _unquoted(cells: Any, replacements: Mapping[str, str]) -> Any:
    inner = pc.replace_substring_regex(cells, _QUOTED, r"\1")
    for old, new in replacements.items():
        inner = pc.replace_substring(inner, old, new) if old.encode() in characters(inner) else inner
    return pc.if_else(arrow.array(matches(cells, _QUOTED)), inner, cells)


class TextRows:
    """This splits the lines of a chunk into cells, and leaves out empty lines and comments."""

    def __init__(self, text: str, layout: TextLayout) -> None:
        self._layout, delimiter = layout, layout.delimiter
        replacements = {'""': '"', **{hidden: shown for shown, hidden in HIDDEN.items()}}
        if len(delimiter.encode()) > 1:
            text, delimiter, replacements[BOUNDARY] = text.replace(delimiter, BOUNDARY), BOUNDARY, delimiter
        if layout.has_text and '"' in text:
            text = hide_breaks(text, delimiter, layout.labelled)
        lines = split_lines(text, layout.has_text)
        rows = _split_cells(lines, delimiter, text)
        lengths = pc.list_value_length(rows).to_numpy()
        are_empty = matches(lines, EMPTY_ROW)
        if layout.has_blank_rows:
            are_empty = are_empty & ~matches(lines, '^("")?$')
        kept = np.flatnonzero(~(_comments(lines, rows, lengths, layout) | are_empty))
        #: This is the number of each row's first line in the chunk.
        self.lines = kept
        if any(hidden in text for hidden in HIDDEN.values()):
            breaks = pc.count_substring_regex(lines, "{1}{0}?|{0}".format(*HIDDEN.values())).to_numpy()
            self.lines = kept + (breaks.cumsum() - breaks)[kept]
        self._lengths = lengths[kept]
        self._starts = self._lengths.cumsum() - self._lengths
        self._cells = (rows if len(kept) == len(rows) else pc.take(rows, kept)).flatten()
        self._unclosed: Sequence[int] | Array = ()
        if '"' in text and matches(self._cells, r'^\s*"').any():
            self._unclosed = np.flatnonzero(matches(self._cells, r'^\s*"[^"]*$'))
            self._cells = _unquoted(self._cells, replacements)

    def cells(self, positions: int | Array) -> Any:
        """Return the text in the columns at `positions` as one flat Arrow array, one row after another."""
        return pc.take(self._cells, np.add.outer(self._starts, positions).ravel())

    def check_widths(self) -> None:
        layout, lengths = self._layout, self._lengths
        if len(self._unclosed):
            cell, row = (
                self._cells[self._unclosed[0]].as_py(),
                self._starts.searchsorted(self._unclosed[0], "right") - 1,
            )
            raise BrokenRow(int(row), f"the quote in {cell[:60]!r} is never closed. Correct or remove the line.")
        wrong = lengths < layout.width
        if layout.blank or (lengths > layout.width).any():
            self._cells = pc.ascii_trim(self._cells, " \t\x1a")
            filled = np.flatnonzero(pc.binary_length(self._cells).to_numpy())  # Empty cells can be a byte each.
            owners = self._starts.searchsorted(filled, "right") - 1
            positions = filled - self._starts[owners]
            wrong[owners[(positions >= layout.width) | np.isin(positions, layout.blank)]] = True
        if wrong.any():
            row = int(wrong.argmax())
            cells = [cell.strip() for cell in self._cells[self._starts[row] :][: lengths[row]].to_pylist()]
            count, usual = sum(map(bool, cells)), layout.width - len(layout.blank)
            hint = "; a number with a comma in it needs quotes" * (count > usual and layout.delimiter == ",")
            shown, found = layout.delimiter.join(cells)[:80], f"{count} cell" + "s" * (count != 1)
            raise BrokenRow(
                row,
                f"{shown!r} has {found} where {usual} are expected. Correct or remove the line{hint}.",
            )
