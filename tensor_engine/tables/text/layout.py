"""How a table in text is laid out, and how one of its lines is split into cells."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensor_engine.tables.text.lines import Line

#: As a delimiter: any run of spaces and tabs.
SPACES = " "
# These patterns are for both Python and Arrow. A spreadsheet's error value is a broken cell and not a comment.
COMMENT = r"^\s*(#|%|//|```)"
CELL_ERROR = r"^\s*#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|#{4,}[,;\t])"
EMPTY_ROW = r'^[\s,;|"\x1a]*$'
SPACED_CELL = r'"(?:[^"\\]|\\.|"")*"|\S+'

NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d+)*\.?|[.,]\d+)([ed][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
MISSING = re.compile(r"na|n/a|null|none|#.+[!?a]", re.IGNORECASE)


@dataclass(frozen=True)
class TextLayout:
    """Where a table's rows start, and which of their cells are what."""

    start: int
    delimiter: str
    #: The cells in a row, but for empty ones at its end, of which a regular row has `padding`.
    width: int
    axes: Sequence[int] = ()
    #: None, one, or a real and an imaginary part.
    values: Sequence[int] = ()
    decimal: str | None = None
    padding: int = 0
    #: The header's names, or else the positions.
    names: Sequence[Any] = ()
    #: Names in a comment, which may mean something else. They can pick or refuse columns, but do not match files.
    hints: Sequence[str] = ()
    #: The cells of columns beyond `width`, which are not in the text and are the same in every row.
    constants: Mapping[int, str] = field(default_factory=dict)
    #: How many columns at the start hold the rows' names or numbers, as pandas and R write them.
    row_names: int = 0
    #: Columns whose first cells are all plain digits.
    digits: Sequence[int] = ()
    #: Columns that were left out for being empty, and so have to stay empty.
    blank: Sequence[int] = ()
    #: Whether rows start with a label, which may look like a comment.
    labelled: bool = False
    #: The columns whose first cells are numbers.
    numeric: Sequence[int] = ()
    #: Whether some columns hold text, which may have quoted line breaks and is kept as it is typed.
    has_text: bool = False
    #: Whether a blank line is a row whose cell is missing, as it is under the header of a single column.
    has_blank_rows: bool = False
    line_bytes: float = 16

    @property
    def is_line_by_line(self) -> bool:
        """Whether each line can be understood by itself, so that a task can start at any."""
        return not (self.has_text or self.has_blank_rows)


def is_comment(text: str) -> bool:
    return bool(re.match(COMMENT, text)) and not re.match(CELL_ERROR, text)


def content(lines: Iterable[Line]) -> Iterator[Line]:
    """The lines that are neither empty nor comments."""
    return (line for line in lines if not (re.match(EMPTY_ROW, line.text) or is_comment(line.text)))


def split(text: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        cells = re.findall(rf"(?:{SPACED_CELL})(?!\S)", text)
        comment = next((i for i, cell in enumerate(cells) if i and cell[0] == "#"), None)
        return [cell.strip('"') for cell in cells[:comment]]
    if len(delimiter) > 1:
        text, delimiter = text.replace(delimiter, "\x1f"), "\x1f"
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a cell beyond that module's limit
        cells = text.split(delimiter)
    return [cell.strip() for cell in cells]


def filled(cells: Sequence[str]) -> int:
    """Their number without the empty ones at the end."""
    return next((i + 1 for i in reversed(range(len(cells))) if cells[i]), 0)
