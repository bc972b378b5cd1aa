"""Finding out from its first lines how a table is laid out."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensor_engine.tables.names import folded
from tensor_engine.tables.options import TextOptions
from tensor_engine.tables.text.lines import Line, Place, Text

#: As a delimiter: any run of spaces and tabs.
SPACES = " "
# These patterns are for both Python and Arrow. A spreadsheet's error value is a broken cell and not a comment.
COMMENT = r"^\s*(#|%|//|```)"
CELL_ERROR = r"^\s*#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|#{4,}[,;\t])"
EMPTY_ROW = r'^[\s,;|"\x1a]*$'
SPACED_CELL = r'"(?:[^"\\]|\\.|"")*"|\S+'

NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d+)*\.?|[.,]\d+)([ed][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
MISSING = re.compile(r"na|n/a|null|none|#.+[!?a]", re.IGNORECASE)
#: A delimiter such as :: or |~| between two numbers. Those made of the usual ones are empty cells instead.
_LONG_DELIMITER = re.compile(r"""\d"?\s*(?!\|+[^~:^*#@])(([^\w\s.,;"'+\u2212-])[^\w\s.,;"'+-]*\2)\s*"?[-+.]?\d""")
#: Words and marks that tell a sentence from names with spaces between them.
_PROSE = re.compile(
    r"^\s*[A-Z][a-z]+ (.* )?[a-z]{3}|[:,(=]"
    r"|\b(of|per|for|the|by|in|on|and|is|are|with|my|tensor|matrix|sparse|test|example|file|export)\b"
)
_KONECT = re.compile(r"%\s*(sym|asym|bip)\s+\w+\s*")
_SNAP = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*\d+\s*")
#: pandas gives the index no name, and a made-up one each time that it reads such a file as plain columns.
_UNNAMED = re.compile(r"(unnamed: 0(\.\d+)*)?", re.IGNORECASE)
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 2**16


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
    line_bytes: float = 16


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


def _numeric(cells: Sequence[str]) -> frozenset[int]:
    return frozenset(i for i, cell in enumerate(cells) if NUMBER.fullmatch(cell))


def _usual(rows: Iterable[Sequence[str]]) -> tuple[frozenset[int], int]:
    """The positions at which most rows have their numbers, and how many numbers those rows have in all."""
    weights = Counter[frozenset[int]]()
    for numeric in map(_numeric, rows):
        weights[numeric] += len(numeric)
    return weights.most_common(1)[0] if weights else (frozenset(), 0)


def _delimiter(lines: Sequence[Line], candidates: str) -> str:
    """The one that gives the most numbers in regular rows, or else the most cells."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [split(line.text, delimiter) for line in lines]
        weight = _usual(rows)[1]
        return weight, 0 if weight else len(rows[-1])

    if not lines:
        return candidates[0]
    long = _LONG_DELIMITER.search(lines[-1].text)
    return max([long[1], *candidates] if long else candidates, key=merit)


def sample_of(lines: Iterable[Line], options: TextOptions, delimiters: str) -> tuple[list[Line], list[Line], str]:
    """The first lines with content, the comments above them, and the delimiter. The likeliest of those is first."""
    sample: list[Line] = []
    comments: list[Line] = []
    delimiter = options.delimiter
    for line in itertools.islice(lines, options.skip_rows, None):
        if is_comment(line.text):
            comments = comments if sample else [*comments[:1], *comments[1:][-7:], line]
        elif not sample and (hint := re.fullmatch(r'"?sep=([,;|\t ])"?[,;\s]*', line.text, re.IGNORECASE)):  # Excel's
            delimiter = delimiter or hint[1]
        elif not re.match(EMPTY_ROW, line.text):
            sample.append(line)
            if len(sample) == _SAMPLE_LINES or (len(sample) > 8 and line.end - sample[0].offset > _SAMPLE_BYTES):
                break
    return sample, comments, delimiter or _delimiter(sample, delimiters)


def _first_row(rows: Sequence[Sequence[str]], usual: frozenset[int]) -> int:
    """The number of lines above the data. A line that may be a broken row is data, so that it is reported."""

    def is_row(cells: Sequence[str]) -> bool:
        if cells[:1] == [""] and cells[1:] == list(map(str, range(len(cells) - 1))):  # pandas with no names
            return False
        numeric = _numeric(cells) | {i for i, cell in enumerate(cells) if MISSING.fullmatch(cell)}
        return bool(numeric) and (0 in numeric or 2 * len(numeric) >= len(usual))

    if not usual:
        return len(rows)
    whole = next(i for i, cells in enumerate(rows) if _numeric(cells) >= usual)
    # Whatever stands above a header is a title, even with numbers in it.
    headers = [i for i in range(whole) if not is_row(rows[i]) and filled(rows[i]) > max(usual)]
    top = headers[0] if headers else 0
    return next((i for i in range(top, len(rows)) if is_row(rows[i])), len(rows))


def _header(above: Sequence[list[str]], width: int, wanted: Sequence[Any]) -> list[str] | None:
    """Of the lines above the data, the one that names its columns."""
    asked = {folded(name) for name in wanted if isinstance(name, str)}
    fitting = [cells for cells in above if filled(cells) == width]
    return max(fitting, key=lambda cells: (len(asked & set(map(folded, cells))), len(set(cells) - {""})), default=None)


def _is_only_a_header(rows: Sequence[Sequence[str]], ndim: int | None) -> bool:
    """Whether lines with no numbers are at most a title and the names of enough columns."""
    widths = list(map(filled, rows))
    return not widths or (len(widths) < 4 and widths[-1] >= (ndim or 1) and widths[-1] not in widths[:-1])


def _commented_names(comments: Sequence[Line], delimiter: str, width: int, wanted: Sequence[Any]) -> list[str]:
    """As SNAP and `np.savetxt` write them. KONECT's first line stands for the names of its columns."""
    if comments and _KONECT.fullmatch(comments[0].text) and 2 <= width <= 4:
        return ["source", "target", "weight", "timestamp"][:width]
    texts = [line.text.lstrip("#%/ \t") for line in comments[::-1]]
    if not any(isinstance(name, str) for name in wanted):
        texts = [text for text in texts if not _PROSE.search(re.sub(r"\s*[,\t]\s*|::", ";", text))]
    rows = [split(text, mark) for text in texts for mark in (delimiter, "\t", ",", SPACES)]
    names = (_header([cells for cells in rows if not _numeric(cells)], width, wanted) or [])[:width]
    is_graph = width == 2 and any(_SNAP.fullmatch(line.text) for line in comments)
    return names or ["source", "target"] * is_graph


def _has_row_names(text: Text, options: TextOptions, delimiter: str, lines: Sequence[Line], are_picked: bool) -> bool:
    """Whether the first of `lines`, which is a cell shorter than the rest, is a header as R's write.table writes."""
    top, first_cells = lines[0].text.strip(), [split(line.text, delimiter)[0] for line in lines[1:]]
    is_plain = not _PROSE.search(top) if delimiter == SPACES else " " not in top  # as titles seldom are
    is_quoted = len(re.findall(r'"[^"]*"', top)) == len(split(top, delimiter))
    if options.header:
        return True
    if not (is_plain or is_quoted) or _numeric(split(top, delimiter)):
        return False
    are_distinct, count = len(set(first_cells)) == len(first_cells), len(first_cells)
    are_numbered = count > 2 and any(first_cells == list(map(str, range(one, count + one))) for one in (0, 1))
    if are_numbered or not _numeric(first_cells[:1]) or (are_distinct and lines[1].text.lstrip().startswith('"')):
        return True
    width = len(split(top, delimiter))
    if is_plain and width > 1 and not are_picked and (are_distinct or delimiter != SPACES):
        raise text.error(
            Place(lines[0].offset),
            f"the header has {width} names, but the rows have {width + 1} cells. If each row starts with its name, "
            "as R writes it, give header=True. Otherwise correct the line, or pass over it with skip_rows=.",
        )
    return False


def find_layout(
    text: Text, options: TextOptions, ndim: int | None, delimiters: str, columns: Sequence[Any] | None, value: Any
) -> TextLayout | None:
    """With no columns picked yet. None if the text has no rows."""
    sample, comments, delimiter = sample_of(text.lines(), options, delimiters)
    rows = [split(line.text, delimiter) for line in sample]
    usual = _usual(rows[1:] if options.header else rows)[0]
    first = _first_row(rows, usual) if options.header is None else int(options.header)
    if first >= len(rows):
        has_digits = any(re.search(r"\d", line.text) for line in sample[1:])
        is_binary = any(re.search(r"[\x00-\x08]", line.text) for line in sample)
        if is_binary or not (has_digits or _is_only_a_header(rows, ndim)):
            raise text.error(
                Place(sample[:2][-1].offset),
                "there are no rows of numbers. Give a table of coordinates, or say how to read it with format=, "
                "delimiter=, encoding= or skip_rows=.",
            )
        if not has_digits:
            return None
        first = 1  # so that the first broken row is reported
    data, above = rows[first:], rows[:first]
    regular = [cells for cells in data if _numeric(cells) >= usual] or data
    length = Counter(map(len, regular)).most_common(1)[0][0]
    width = max(filled(cells) for cells in regular if len(cells) == length)
    wanted = [*(columns or ()), value]
    names = _header(above, width, wanted)
    if names is None and above:
        last, top = above[-1][: filled(above[-1])], sample[first - 1]
        if len(last) == width - 1:
            names = (
                ["", *last]
                if _has_row_names(text, options, delimiter, sample[first - 1 :], columns is not None)
                else None
            )
        elif len(last) > width and (options.header or delimiter != SPACES):
            if options.header or len(last) <= length or " " not in top.text.strip():
                names, width = last, len(last)
        elif options.header:
            raise text.error(
                Place(top.offset),
                f"the header has {len(last)} names, but the rows have {width} cells. Correct it, or pass over it "
                "with skip_rows= and pick the columns by position with columns=.",
            )
    unnamed = [i for i in range(width) if names is None or not names[i]]
    return TextLayout(
        start=sample[first].offset if 0 in usual or not first else sample[first - 1].end,
        delimiter=delimiter,
        width=width,
        decimal=options.decimal,
        padding=max(0, length - width),
        names=list(range(width)) if names is None else names[:width],
        hints=_commented_names(comments, delimiter, width, wanted) if not names and options.header is None else (),
        row_names=len(list(itertools.takewhile(_UNNAMED.fullmatch, (names or ())[:width]))),
        blank=[i for i in unnamed if not any(cells[i] for cells in data if len(cells) > i)],
        digits=[i for i in range(width) if all(cells[i].isdecimal() for cells in data if len(cells) > i)],
        labelled=0 not in usual,
        line_bytes=(sample[-1].end - sample[first].offset) / len(data),
    )
