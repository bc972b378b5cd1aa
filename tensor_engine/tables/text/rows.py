"""From a chunk of lines to columns of strings, with Arrow.

Its CSV reader takes a chunk whose lines all have the same number of cells. It knows no comments, ragged rows, padded
quotes or delimiters of several characters, so other chunks are split by Arrow's string functions.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.model import Array
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.text.cells import BrokenRow, characters, matches
from tensor_engine.tables.text.layout import CELL_ERROR, COMMENT, EMPTY_ROW, SPACED_CELL, SPACES, TextLayout

BOUNDARY = "\x1f"  # stands between cells in place of a delimiter that is not one byte
_PLAIN = {0x2212: "-", 0xA0: " ", 0x202F: " ", 0xFEFF: None, **{code + 0xFEE0: chr(code) for code in b"+-.0123456789"}}
_COMMENTS = b"#", b"%", b"//", b"`"  # A search for the first byte alone is many times quicker.


def _squeezed(data: bytes) -> bytes:
    """With one space between cells, and none around them."""
    chars = np.frombuffer(b"\n" + data.replace(b"\t", b" ") + b"\n", np.uint8)
    if not ((chars[1:] <= 32) & (chars[:-1] <= 32))[:-1].any() and not data.endswith(b" "):
        return chars[1:-1].tobytes()
    chars = chars[1:][(chars[1:] != 32) | (chars[:-1] > 32)]
    return chars[:-1][(chars[:-1] != 32) | (chars[1:] > 32)].tobytes()


def regular_columns(data: bytes, layout: TextLayout, has_floats: bool) -> dict[int, Any] | None:
    """The columns that are used, by position. None unless `Rows` would find the same.

    They are strings, but for axes in plain digits, and for values if `has_floats` with a decimal point.
    """
    used, length = {*layout.axes, *layout.values} - set(layout.constants), layout.width + layout.padding
    if 0 not in used and not layout.labelled and any(mark[0] in data and mark in data for mark in _COMMENTS):
        return None
    if layout.delimiter == SPACES and len(used) < layout.width and b"#" in data:
        return None
    empty = [*layout.blank, *range(layout.width, length)]
    numbers = {i: pa.float64() for i in layout.values if has_floats and i not in layout.axes}
    if not any(x in data and b"0" + x in data for x in (b"x", b"X")):  # Arrow would take hexadecimal.
        numbers |= {i: pa.int64() for i in layout.axes if i in layout.digits and i not in layout.values}
    types = {str(i): numbers.get(i, pa.string()) for i in (*used, *empty)}
    try:
        table = csv.read_csv(
            pa.BufferReader(_squeezed(data) if layout.delimiter == SPACES else data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(length)))),
            csv.ParseOptions(delimiter=layout.delimiter, quote_char=b'"' in data and '"'),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[], check_utf8=False),
            memory_pool=arrow.POOL,
        )
    except pa.ArrowInvalid:
        return None
    if b'"' in data and len(table) != data.count(b"\n") + (not data.endswith(b"\n")):  # A quote took in a line end.
        return None
    if not (used and len(table)) or table.column(0).num_chunks > 1:
        return None
    columns = {int(name): table.column(name).chunk(0) for name in types}
    is_clean = all(characters(columns[i]).isascii() for i in used - set(numbers)) and not any(
        characters(columns[i]) for i in empty
    )
    return columns if is_clean else None


def split_lines(text: str) -> Any:
    """With the usual characters in place of typographic signs, spaces and digits."""
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    text = text if text.isascii() else text.translate(_PLAIN)
    return pc.split_pattern(arrow.array([text], pa.string()), "\n").flatten()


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
    marked = pc.replace_substring_regex(ended, pattern + "+" * (delimiter == SPACES), rf"\1{BOUNDARY}")
    return pc.split_pattern(pc.utf8_slice_codeunits(marked, 0, -1), BOUNDARY)


class Rows:
    """The lines of a chunk that are neither empty nor comments."""

    def __init__(self, text: str, layout: TextLayout) -> None:
        self._layout, delimiter = layout, layout.delimiter
        if len(delimiter.encode()) > 1:
            text, delimiter = text.replace(delimiter, BOUNDARY), BOUNDARY
        lines = split_lines(text)
        rows = _split_cells(lines, delimiter, text)
        lengths = pc.list_value_length(rows).to_numpy()
        comments = matches(lines, COMMENT)
        if comments.any():
            is_labelled_row = layout.labelled & (lengths == layout.width + layout.padding)
            comments = comments & ~matches(lines, CELL_ERROR) & ~is_labelled_row
        #: The number of each row's line in the chunk.
        self.lines = np.flatnonzero(~(comments | matches(lines, EMPTY_ROW)))
        self._lengths = lengths[self.lines]
        self._starts = self._lengths.cumsum() - self._lengths
        self._cells = (rows if len(self.lines) == len(rows) else pc.take(rows, self.lines)).flatten()
        if '"' in text and matches(self._cells, r'^\s*"').any():
            self._cells = pc.replace_substring_regex(self._cells, r'^\s*"(.*)"\s*$', r"\1")

    def cells(self, positions: int | Array) -> Any:
        """Those at one or more positions, row by row."""
        return pc.take(self._cells, np.add.outer(self._starts, positions).ravel())

    def check_widths(self) -> None:
        layout, lengths = self._layout, self._lengths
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
            shown = layout.delimiter.join(cells)[:80]
            raise BrokenRow(
                row, f"{shown!r} has {count} cells where {usual} are expected. Correct or remove the line{hint}."
            )
