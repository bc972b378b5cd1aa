"""Finding out from its first lines how a table is laid out."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensor_engine.formats.columns import folded, pick_columns
from tensor_engine.formats.entries import Request
from tensor_engine.formats.text.source import Line, Place, Text

#: As a delimiter: any run of spaces and tabs.
SPACES = " "
# These patterns are for both Python and Arrow. A spreadsheet's error value is a broken cell and not a comment.
COMMENT = r"^\s*(#|%|//|```)"
CELL_ERROR = r"^\s*#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|#{4,}[,;\t])"
EMPTY_ROW = r'^[\s,;|"\x1a]*$'

_NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d+)*\.?|[.,]\d+)([ed][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_MISSING = re.compile(r"na|n/a|null|none|#.+[!?a]", re.IGNORECASE)
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 2**16


@dataclass(frozen=True)
class Layout:
    """Where a table's rows start, and which of their cells are what."""

    start: int
    delimiter: str
    #: The cells in a row, but for empty ones at its end, of which a regular row has `padding`.
    width: int
    axes: Sequence[int]
    #: None, one, or a real and an imaginary part.
    values: Sequence[int]
    decimal: str | None = None
    padding: int = 0
    names: Sequence[Any] = ()
    #: Columns that were left out for being empty, and so have to stay empty.
    blank: Sequence[int] = ()
    #: Whether rows start with a label, which may look like a comment.
    labelled: bool = False
    line_bytes: float = 16


def is_comment(text: str) -> bool:
    return bool(re.match(COMMENT, text)) and not re.match(CELL_ERROR, text)


def content(lines: Iterable[Line]) -> Iterator[Line]:
    """The lines that are neither empty nor comments."""
    return (line for line in lines if not (re.match(EMPTY_ROW, line.text) or is_comment(line.text)))


def _split(text: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        return [cell.strip('"') for cell in re.split(r"\s#", text)[0].split()]
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a cell beyond that module's limit
        cells = text.split(delimiter)
    return [cell.strip() for cell in cells]


def _filled(cells: Sequence[str]) -> int:
    """Their number without the empty ones at the end."""
    return next((i + 1 for i in reversed(range(len(cells))) if cells[i]), 0)


def _numeric(cells: Sequence[str]) -> frozenset[int]:
    return frozenset(i for i, cell in enumerate(cells) if _NUMBER.fullmatch(cell))


def _usual(rows: Iterable[Sequence[str]]) -> tuple[frozenset[int], int]:
    """The positions at which most rows have their numbers, and how many numbers those rows have in all."""
    weights = Counter[frozenset[int]]()
    for numeric in map(_numeric, rows):
        weights[numeric] += len(numeric)
    return weights.most_common(1)[0] if weights else (frozenset(), 0)


def _delimiter(lines: Sequence[Line], candidates: str) -> str:
    """The one that gives the most numbers in regular rows, or else the most cells."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [_split(line.text, delimiter) for line in lines]
        weight = _usual(rows)[1]
        return weight, 0 if weight else len(rows[-1])

    return max(candidates, key=merit) if lines else candidates[0]


def _sample(lines: Iterable[Line]) -> tuple[list[Line], list[Line]]:
    """The first lines with content, and the last comments above them."""
    sample: list[Line] = []
    comments: list[Line] = []
    for line in lines:
        if is_comment(line.text):
            comments = comments if len(sample) else [*comments[-7:], line]
        elif not re.match(EMPTY_ROW, line.text):
            sample.append(line)
            if len(sample) == _SAMPLE_LINES or (len(sample) > 8 and line.end - sample[0].offset > _SAMPLE_BYTES):
                break
    return sample, comments


def _first_row(rows: Sequence[Sequence[str]], usual: frozenset[int]) -> int:
    """The number of lines above the data. A line that may be a broken row is data, so that it is reported."""

    def is_row(cells: Sequence[str]) -> bool:
        if cells[:1] == [""] and cells[1:] == list(map(str, range(len(cells) - 1))):  # pandas with no names
            return False
        numeric = _numeric(cells) | {i for i, cell in enumerate(cells) if _MISSING.fullmatch(cell)}
        return bool(numeric) and (0 in numeric or 2 * len(numeric) >= len(usual))

    if not usual:
        return len(rows)
    whole = next(i for i, cells in enumerate(rows) if _numeric(cells) >= usual)
    # Whatever stands above a header is a title, even with numbers in it.
    headers = [i for i in range(whole) if not is_row(rows[i]) and _filled(rows[i]) > max(usual)]
    top = headers[0] if headers else 0
    return next((i for i in range(top, len(rows)) if is_row(rows[i])), len(rows))


def _header(above: Sequence[list[str]], width: int, wanted: Sequence[Any]) -> list[str] | None:
    """Of the lines above the data, the one that names its columns."""
    asked = {folded(name) for name in wanted if isinstance(name, str)}
    fitting = [cells for cells in above if _filled(cells) == width]
    return max(fitting, key=lambda cells: (len(asked & set(map(folded, cells))), len(set(cells) - {""})), default=None)


def _is_only_a_header(rows: Sequence[Sequence[str]], ndim: int | None) -> bool:
    """Whether lines with no numbers are at most a title and the names of enough columns."""
    widths = list(map(_filled, rows))
    return not widths or (len(widths) < 4 and widths[-1] >= (ndim or 1) and widths[-1] not in widths[:-1])


def find_layout(text: Text, request: Request, value: Any, ndim: int | None, delimiters: str) -> Layout | None:
    """None if the text has no rows. The likeliest of `delimiters` is first. `value` is as in `pick_columns`."""
    lines = itertools.islice(text.lines(), request.skip_rows, None)
    sample, comments = _sample(lines)
    delimiter = request.delimiter
    if sample and (hint := re.fullmatch(r'"?sep=([,;|\t ])"?[,;\s]*', sample[0].text, re.IGNORECASE)):  # Excel's
        sample, delimiter = sample[1:], delimiter or hint[1]
    delimiter = delimiter or _delimiter(sample, delimiters)
    rows = [_split(line.text, delimiter) for line in sample]
    usual = _usual(rows[1:] if request.header else rows)[0]
    first = _first_row(rows, usual) if request.header is None else int(request.header)
    if first >= len(rows):
        has_digits = any(re.search(r"\d", line.text) for line in sample[1:])
        if any(re.search(r"[\x00-\x08\ufffd]", line.text) for line in sample) or not (
            has_digits or _is_only_a_header(rows, ndim)
        ):
            raise text.error(
                Place(sample[:2][-1].offset),
                "there are no rows of numbers. Give a table of coordinates, or say how to read it with format=, "
                "delimiter= or skip_rows=.",
            )
        if not has_digits:
            return None
        first = 1  # so that the first broken row is reported
    data, above = rows[first:], rows[:first]
    regular = [cells for cells in data if _numeric(cells) >= usual] or data
    length = Counter(map(len, regular)).most_common(1)[0][0]
    width = max(_filled(cells) for cells in regular if len(cells) == length)
    wanted = [*(request.columns or ()), value]
    names = _header(above, width, wanted)
    if names is None and above and (request.header or delimiter != SPACES):
        last = above[-1][: _filled(above[-1])]
        is_plain = " " not in sample[first - 1].text.strip()  # as names often are, and titles seldom
        if len(last) > width and (is_plain or len(last) <= length or request.header):
            names, width = last, len(last)
        elif request.header or (is_plain and len(last) == width - 1 > 1 and request.columns is None):
            raise text.error(
                Place(sample[first - 1].offset),
                f"the header has {len(last)} names, but the rows have {width} cells. Correct it, or pass over it "
                "with skip_rows= and pick the columns by position with columns=.",
            )
    if names is None and request.header is None and any(isinstance(name, str) for name in wanted):
        names = _header([_split(line.text.lstrip("#%/ \t"), delimiter) for line in comments[::-1]], width, wanted)
    labels: list[Any] = list(range(width)) if names is None else list(names[:width])
    unnamed = [i for i in range(width) if names is None or not names[i]]
    blank = [i for i in unnamed if not any(cells[i] for cells in data if len(cells) > i)]
    row_numbers = [0] if names is not None and folded(names[0]) in ("", "unnamed: 0") else []  # as pandas writes
    axes, values = pick_columns(labels, request.columns, value, ndim, str(text), blank + row_numbers)
    return Layout(
        start=sample[first].offset if 0 in usual or not first else sample[first - 1].end,
        delimiter=delimiter,
        width=width,
        axes=axes,
        values=values,
        decimal=request.decimal,
        padding=max(0, length - width),
        names=labels,
        blank=[i for i in blank if request.columns is None and i not in values],
        labelled=0 not in (*usual, *axes, *values, *blank),
        line_bytes=(sample[-1].end - sample[first].offset) / len(data),
    )
