"""The layout of a table in text, and the splitting of one of its lines into cells."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensor_engine.tables.text.lines import Line

#: As a delimiter, this stands for any run of spaces and tabs.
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
    """A layout says at which byte a table's rows start, how they are split, and what each column holds."""

    start: int
    delimiter: str
    #: This is the number of cells in a row, without the empty ones at its end, of which a regular row has `padding`.
    width: int
    axes: Sequence[int] = ()
    #: There may be no value column, one, or two for a real and an imaginary part.
    values: Sequence[int] = ()
    decimal: str | None = None
    padding: int = 0
    #: These are the header's names, or else the positions.
    names: Sequence[Any] = ()
    #: These names come from a comment, so they may mean something else. They can pick or refuse columns, but are not
    #: used to match the columns of different files.
    hints: Sequence[str] = ()
    #: These are the cells of columns beyond `width`, which are not in the text and are the same in every row.
    constants: Mapping[int, str] = field(default_factory=dict)
    #: This many columns at the start hold the rows' names or numbers, as pandas and R write them.
    row_names: int = 0
    #: The first cells of these columns are all plain digits.
    digits: Sequence[int] = ()
    #: These columns were left out for being empty, and so have to stay empty.
    blank: Sequence[int] = ()
    #: This is true if rows start with a label, which may look like a comment.
    labelled: bool = False
    #: The first cells of these columns are numbers.
    numeric: Sequence[int] = ()
    #: This is true if some columns hold text, which may have quoted line breaks and is kept as it is typed.
    has_text: bool = False
    #: This is true if a blank line is a row whose cell is missing, as it is under the header of a single column.
    has_blank_rows: bool = False
    line_bytes: float = 16

    @property
    def is_line_by_line(self) -> bool:
        """Return whether each line can be parsed by itself, so that a task can start at any line."""
        return not (self.has_text or self.has_blank_rows)


def is_comment(text: str) -> bool:
    return bool(re.match(COMMENT, text)) and not re.match(CELL_ERROR, text)


def content(lines: Iterable[Line]) -> Iterator[Line]:
    """Yield the lines that are neither empty nor comments."""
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
    except csv.Error:  # A cell is longer than the csv module allows.
        cells = text.split(delimiter)
    return [cell.strip() for cell in cells]


def filled(cells: Sequence[str]) -> int:
    """Return the number of cells, not counting empty ones at the end."""
    return next((i + 1 for i in reversed(range(len(cells))) if cells[i]), 0)
