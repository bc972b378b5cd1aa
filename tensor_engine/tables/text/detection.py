"""Detecting the layout of a table from its first lines.

The header is the line that has the names of the columns that the caller asked for. If none were asked for, the data
rows are told apart from titles and headers by the numbers in them.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensor_engine.tables.names import folded
from tensor_engine.tables.options import TextOptions
from tensor_engine.tables.text.layout import EMPTY_ROW, MISSING, NUMBER, SPACES, TextLayout, filled, is_comment, split
from tensor_engine.tables.text.lines import Line, Place, Text
from tensor_engine.tables.text.quotes import HIDDEN, hide_breaks

#: This matches a delimiter such as :: or |~| between two numbers. A run of the usual delimiters is empty cells instead.
_LONG_DELIMITER = re.compile(r"""\d"?\s*(?!\|+[^~:^*#@])(([^\w\s.,;"'+\u2212-])[^\w\s.,;"'+-]*\2)\s*"?[-+.]?\d""")
#: These words and marks tell a sentence from column names with spaces between them.
_PROSE = re.compile(
    r"^\s*[A-Z][a-z]+ (.* )?[a-z]{3}|[:,(=]"
    r"|\b(of|per|for|the|by|in|on|and|is|are|with|my|tensor|matrix|sparse|test|example|file|export)\b"
)
_KONECT = re.compile(r"%\s*(sym|asym|bip)\s+\w+\s*")
_SNAP = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*\d+\s*")
#: pandas gives the index no name, and a made-up one each time that it reads such a file as plain columns.
_UNNAMED = re.compile(r"(unnamed: 0(\.\d+)*)?", re.IGNORECASE)
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 2**16
_MAX_COMMENTS = 2000  # If there are more comments than this, they may be rows whose labels all start like comments.
_DASHES, _BRACKETED = re.compile(r"[-:=\u2013\u2014]*"), re.compile(r"\(.*\)|\[.*\]")
_SHOWING = str.maketrans({hidden: shown for shown, hidden in HIDDEN.items()})


@dataclass(frozen=True)
class Sought:
    """This holds what the caller knows about a table's columns, to guide the detection."""

    #: The header is likely to have these names.
    names: Sequence[str] = ()
    #: This function says whether one of those columns has to hold numbers or times. By default all do.
    is_quantity: Callable[[str], bool] = bool
    #: These say whether the caller has picked the columns, and how many axes it needs.
    are_picked: bool = False
    ndim: int | None = None
    #: This is true if a table without any numbers is acceptable.
    takes_text: bool = False


class _Top(NamedTuple):
    """This holds a file's first lines with content, the comments above them, and the delimiter if one is stated."""

    lines: list[Line]
    comments: list[Line]
    delimiter: str | None


def _numeric(cells: Sequence[str]) -> frozenset[int]:
    return frozenset(i for i, cell in enumerate(cells) if NUMBER.fullmatch(cell))


def _usual_numeric_columns(rows: Iterable[Sequence[str]]) -> tuple[frozenset[int], int]:
    """Return the set of columns that typically hold the numbers in `rows` of text cells, and a count that supports it.

    Rows are grouped by which of their cells are numbers. The group with the most numbers in all gives both results.
    """
    weights = Counter[frozenset[int]]()
    for numeric in map(_numeric, rows):
        weights[numeric] += len(numeric)
    return weights.most_common(1)[0] if weights else (frozenset(), 0)


def _delimiter(lines: Sequence[Line], candidates: str) -> str:
    """Return the delimiter that splits `lines` into the most numbers that stand in the same columns from row to row.

    If none gives any numbers, return the one that gives the last line the most cells. The characters of `candidates`
    are tried, and so is a longer delimiter such as `::` if the last line has one.
    """

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [split(line.text, delimiter) for line in lines]
        weight = _usual_numeric_columns(rows)[1]
        return weight, 0 if weight else len(rows[-1])

    if not lines:
        return candidates[0]
    long = _LONG_DELIMITER.search(lines[-1].text)
    return max([long[1], *candidates] if long else candidates, key=merit)


def _join_quoted_lines(lines: Iterator[Line], delimiter: str) -> Iterator[Line]:
    """Join the lines that a quoted cell spans."""
    for line in lines:
        if '"' not in line.text:
            yield line
            continue
        taken, text = [line], line.text
        while len(taken) < _SAMPLE_LINES and hide_breaks(text + "\n", delimiter, False, False)[-1] != "\n":
            if (following := next(lines, None)) is None:
                break
            taken, text = [*taken, following], f"{text}\n{following.text}"
        for row in hide_breaks(text, delimiter).split("\n"):
            last = row.count(HIDDEN["\n"])
            yield Line(taken[0].offset, taken[last].end, row)
            del taken[: last + 1]


def _top(lines: Iterable[Line], options: TextOptions, max_comments: int | None = None) -> _Top:
    sample: list[Line] = []
    comments: list[Line] = []
    delimiter, count = options.delimiter, 0
    for line in _join_quoted_lines(itertools.islice(lines, options.skip_rows, None), delimiter or ",;|\t"):
        if is_comment(line.text):
            comments = comments if sample else [*comments[:1], *comments[1:][-7:], line]
            if (count := count + bool(re.match(r"\s*[#%/]+\w", line.text))) == max_comments:
                break
        # Excel states the delimiter in a line such as `sep=;`.
        elif not sample and (hint := re.fullmatch(r'"?sep=([,;|\t ])"?[,;\s]*', line.text, re.IGNORECASE)):
            delimiter = delimiter or hint[1]
        elif not re.match(EMPTY_ROW, line.text):
            sample.append(line)
            if len(sample) == _SAMPLE_LINES or (len(sample) > 8 and line.end - sample[0].offset > _SAMPLE_BYTES):
                break
    return _Top(sample, comments, delimiter)


def sample_of(lines: Iterable[Line], options: TextOptions, delimiters: str) -> tuple[list[Line], list[Line], str]:
    """Return a sample of the first data and header lines of a text, the comments above them, and its delimiter.

    The delimiter is the one that `options` or the file states, or else a guess that tries the characters of
    `delimiters`.
    """
    top = _top(lines, options)
    return top.lines, top.comments, top.delimiter or _delimiter(top.lines, delimiters)


def _is_numbering(cells: Sequence[str]) -> bool:
    return list(cells) == list(map(str, range(len(cells))))


def _first_row(rows: Sequence[Sequence[str]], usual: frozenset[int]) -> int:
    """Return how many of a file's first lines, `rows`, are titles or headers above the data.

    `usual` has the positions of the cells that hold numbers in most rows. A line that may be a broken row counts as
    data, so that it is reported.
    """

    def is_row(cells: Sequence[str]) -> bool:
        if cells[:1] == [""] and _is_numbering(cells[1:]):  # pandas writes this header for columns without names.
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
    """Return the cells of the line `above` the data that names its `width` columns, or None if none has that width.

    The line that has the most of the names `wanted` is preferred.
    """
    asked = {folded(name) for name in wanted if isinstance(name, str)}
    fitting = [cells for cells in above if filled(cells) == width]
    return max(fitting, key=lambda cells: (len(asked & set(map(folded, cells))), len(set(cells) - {""})), default=None)


def _is_only_a_header(rows: Sequence[Sequence[str]], ndim: int | None) -> bool:
    """Return whether lines without numbers can be a header of enough columns, perhaps under a title, and no rows."""
    widths = list(map(filled, rows))
    return not widths or (len(widths) < 4 and widths[-1] >= (ndim or 1) and widths[-1] not in widths[:-1])


def _commented_names(comments: Sequence[Line], delimiter: str, width: int, wanted: Sequence[Any]) -> list[str]:
    """Return column names from a comment, as SNAP and `np.savetxt` write them, or an empty list.

    The comments that start KONECT and SNAP files imply standard names.
    """
    if comments and _KONECT.fullmatch(comments[0].text) and 2 <= width <= 4:
        return ["source", "target", "weight", "timestamp"][:width]
    texts = [line.text.lstrip("#%/ \t") for line in comments[::-1]]
    if not any(isinstance(name, str) for name in wanted):
        texts = [text for text in texts if not _PROSE.search(re.sub(r"\s*[,\t]\s*|::", ";", text))]
    rows = [split(text, mark) for text in texts for mark in (delimiter, "\t", ",", SPACES)]
    names = (_header([cells for cells in rows if not _numeric(cells)], width, wanted) or [])[:width]
    is_graph = width == 2 and any(_SNAP.fullmatch(line.text) for line in comments)
    return names or ["source", "target"] * is_graph


def _has_row_names(text: Text, options: TextOptions, delimiter: str, lines: Sequence[Line], must_ask: bool) -> bool:
    """Return whether the first of `lines`, which is a cell shorter than the rest, is a header as R writes one.

    If that is possible but not certain, and `must_ask` is true, raise an error that asks the caller to decide.
    """
    top, rows = lines[0].text.strip(), [split(line.text, delimiter) for line in lines[1:]]
    first_cells, width = [cells[0] for cells in rows], len(split(top, delimiter))
    is_plain = not _PROSE.search(top) if delimiter == SPACES else " " not in top  # A title is seldom this plain.
    if options.header:
        return True
    if not (is_plain or len(re.findall(r'"[^"]*"', top)) == width) or _numeric(split(top, delimiter)):
        return False
    are_distinct, count = len(set(first_cells)) == len(first_cells), len(first_cells)
    are_numbered = count > 2 and any(first_cells == list(map(str, range(one, count + one))) for one in (0, 1))
    # In `anna,tea,1,5`, the extra cell may come from a decimal comma.
    may_be_comma = delimiter == "," and len(_numeric(rows[0])) < width and "".join(rows[0][-2:]).isdecimal()
    are_words = not _numeric(first_cells[:1]) and not may_be_comma
    if are_numbered or (are_distinct and (are_words or lines[1].text.lstrip().startswith('"'))):
        return True
    if is_plain and width > 1 and must_ask and (are_distinct or delimiter != SPACES):
        raise text.error(
            Place(lines[0].offset),
            f"the header has {width} names, but the rows have {width + 1} cells. If each row starts with its name, "
            "as R writes it, give header=True. Otherwise correct the line, or skip it with skip_rows=.",
        )
    return False


def _extent(rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Return how many cells most rows have, and how many of those are ever filled."""
    length = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    return length, max((filled(cells) for cells in rows if len(cells) == length), default=0)


def _decimal_mark(rows: Sequence[Sequence[str]]) -> str | None:
    """Return the decimal mark if a number such as 1,250.5 shows it, and no other number speaks against it."""
    cells = [cell for row in rows for cell in row if NUMBER.fullmatch(cell.replace(" ", "").replace("'", ""))]
    for mark, others in (".", ", '"), (",", ". '"):
        grouped, fraction = rf"[1-9]\d{{0,2}}([{others}]\d{{3}})+", rf"[{mark}]\d+"
        if any(re.fullmatch(f"[-+]?{grouped}{fraction}", cell) for cell in cells):
            fit = (re.fullmatch(rf"[-+]?(\d*|{grouped})({fraction})?", cell) for cell in cells)
            return mark if all(fit) else None
    return None


def _with_column_facts(
    text: Text, layout: TextLayout, names: Sequence[str] | None, lines: Sequence[Line], data: Sequence[Sequence[str]]
) -> TextLayout:
    """Return `layout` with the columns' names, and with what a sample shows, such as which are numeric or blank.

    `names` is the header, or None. `lines` are the first lines of data, and `data` has their cells.
    """
    width, numeric = layout.width, sorted(i for i in _usual_numeric_columns(data)[0] if i < layout.width)
    blank = [i for i in range(width) if not (names and names[i]) and not any(row[i:] and row[i] for row in data)]
    # Where each line ends in two carriage returns and a line feed, every other line seems to be blank.
    has_blank_rows = bool(names) and width == 1 and b"\r\r\n" not in next(text.chunks(2**12))[1]
    return replace(
        layout,
        names=[name.translate(_SHOWING) for name in names[:width]] if names else list(range(width)),
        row_names=len(list(itertools.takewhile(_UNNAMED.fullmatch, (names or ())[:width]))),
        decimal=layout.decimal or _decimal_mark(data),
        blank=blank,
        digits=[i for i in range(width) if all(cells[i].isdecimal() for cells in data if len(cells) > i)],
        labelled=0 not in numeric,
        numeric=numeric,
        has_text=len(numeric) + len(blank) < width,
        has_blank_rows=has_blank_rows,
        line_bytes=(lines[-1].end - lines[0].offset) / len(lines) if lines else layout.line_bytes,
    )


def _headers(top: _Top, options: TextOptions, delimiters: str, asked: set[str]) -> Iterator[tuple[Any, Line, int, str]]:
    """Yield the lines at the top of a file that may be its header, as they have some of the column names `asked`.

    Each comes as a tuple of a score, which is higher for a likelier header, the line, the number in `top.lines` of the
    line after it, and the delimiter that splits it.
    """
    candidates = [(line, number + 1) for number, line in enumerate(top.lines[: 1 if options.header else None])]
    bare = [line._replace(text=line.text.lstrip("#%/ \t")) for line in top.comments[::-1]]
    for line, first in [*candidates, *((line, 0) for line in (*bare, *top.comments))]:
        if not any(name in line.text.casefold() for name in asked):
            continue
        long = re.search(r"""([^\w\s.,;"'+-])[^\w\s.,;"'+-]*\1""", line.text)
        for delimiter in [top.delimiter] if top.delimiter else [*delimiters, *[long[0] if long else ""] * bool(long)]:
            names = split(line.text, delimiter)
            if not (matched := len(asked.intersection(map(folded, names)))):
                continue
            below, width = top.lines[first : first + 20], filled(names)
            fitting = 0
            for row in below:  # R's row names add a cell, but so would a comma in the text of a single column.
                cells, spare = split(row.text, delimiter), width > 1 or row.text.startswith('"')
                fitting += len(cells) >= width and filled(cells) <= len(names) + spare
            is_regular = 2 * fitting >= len(below) if width > 1 else fitting == len(below)
            if is_regular or (first and delimiter != SPACES):
                yield (is_regular and width > 1, matched, is_regular), line, first, delimiter


def _is_units(row: Sequence[str], below: Sequence[Sequence[str]], asked: Mapping[int, bool]) -> bool:
    """Return whether the row after a header gives the units of the columns. If in doubt, it is data.

    `asked` says of each column that is read whether it has to hold numbers or times.
    """
    plain = {i for i, cell in enumerate(row) if not (_DASHES.fullmatch(cell) or _BRACKETED.fullmatch(cell))}
    columns = [[cells[i] for cells in below if cells[i:] and cells[i]] for i in range(len(row))]
    if not below or _numeric(row) or any(cell in column for cell, column in zip(row, columns, strict=True)):
        return False
    is_measured = [bool(column) and all(map(_starts_as_number, column)) for column in columns]
    units = {i for i, cell in enumerate(row) if cell and is_measured[i] and not _starts_as_number(cell)}
    if not plain:
        return bool(units) or all(len(cell) > 2 and _DASHES.fullmatch(cell) for cell in row)
    if keys := {i for i in plain if asked.get(i) is False}:  # These may be labels, unless the row could not be data.
        return keys <= units and any(map(asked.get, units))
    return bool(units) and (plain <= units or len(units) > 1)


def _starts_as_number(cell: str) -> bool:
    """Return whether a cell starts like a number. Dates, times and words for a missing number all count."""
    return bool(re.match(r"[-+\u2212]?[.,]?\d", cell) or NUMBER.fullmatch(cell) or MISSING.fullmatch(cell))


def _by_names(text: Text, options: TextOptions, top: _Top, delimiters: str, sought: Sought) -> TextLayout | None:
    """Return the layout of a table in text, taking as its header the line that best matches the names `sought.names`.

    Return None if none of the first lines, `top`, has one of those names and can be a header.
    """
    headers = _headers(top, options, delimiters, asked := set(map(folded, sought.names)))
    if not (best := max(headers, key=lambda each: each[0], default=None)):
        return None
    _, header, first, delimiter = best
    names, start, lines = split(header.text, delimiter), header.end, top.lines[first:]
    rows = [split(line.text, delimiter) for line in lines]
    kinds = {i: sought.is_quantity(name) for i, name in enumerate(names) if folded(name) in asked}
    while rows and _is_units(rows[0], rows[1:], kinds):
        start, lines, rows = lines[0].end, lines[1:], rows[1:]
    length, width = _extent(rows)
    if width == len(names) + 1 and _has_row_names(text, options, delimiter, [header, *lines], not sought.are_picked):
        names = ["", *names]
    width = max(filled(names), min(width, len(names)))
    layout = TextLayout(start, delimiter, width, decimal=options.decimal, padding=max(0, length - width))
    return _with_column_facts(text, layout, names, lines, rows)


def _by_numbers(text: Text, options: TextOptions, top: _Top, delimiters: str, sought: Sought) -> TextLayout | None:
    """Return the layout of a table, telling data from headers by which cells are numbers, or None if it has no rows."""
    sample, delimiter = top.lines, top.delimiter or _delimiter(top.lines, delimiters)
    rows = [split(line.text, delimiter) for line in sample]
    usual = _usual_numeric_columns(rows[1:] if options.header else rows)[0]
    first = _first_row(rows, usual) if options.header is None else int(options.header)
    if first >= len(rows):
        has_rows = any(sought.takes_text or re.search(r"\d", line.text) for line in sample[1:])
        is_binary = any(re.search(r"[\x00-\x08]", line.text) for line in sample)
        if is_binary or not (has_rows or _is_only_a_header(rows, sought.ndim)):
            raise text.error(
                Place(sample[:2][-1].offset),
                "there are no rows of numbers. Give a table of coordinates, or say how to read it with format=, "
                "delimiter=, encoding= or skip_rows=.",
            )
        if not has_rows:
            return None
        first = 1  # Then the first broken row is reported.
    if options.header is None and delimiter == "," and len(rows[0]) > 2 and _is_numbering(rows[0]) and not first:
        raise text.error(
            Place(sample[0].offset),
            f"{sample[0].text[:40]!r} may be a row, or the header that pandas writes for columns without names. If it "
            "is a row, give header=False. Otherwise give skip_rows=1.",
        )
    data, above = rows[first:], rows[:first]
    length, width = _extent([cells for cells in data if _numeric(cells) >= usual] or data)
    names = _header(above, width, sought.names)
    if names is None and above:
        last, line = above[-1][: filled(above[-1])], sample[first - 1]
        if len(last) == width - 1:
            has_row_names = _has_row_names(text, options, delimiter, sample[first - 1 :], not sought.are_picked)
            names = ["", *last] if has_row_names else None
        elif len(last) > width and (options.header or delimiter != SPACES):
            if options.header or len(last) <= length or " " not in line.text.strip():
                names, width = last, len(last)
        elif options.header:
            raise text.error(
                Place(line.offset),
                f"the header has {len(last)} names, but the rows have {width} cells. Correct it, or skip it "
                "with skip_rows= and pick the columns by position with columns=.",
            )
    start = sample[first].offset if (0 in usual and width > 1) or not first else sample[first - 1].end
    hints = (
        _commented_names(top.comments, delimiter, width, sought.names) if not names and options.header is None else ()
    )
    layout = TextLayout(start, delimiter, width, decimal=options.decimal, padding=max(0, length - width), hints=hints)
    return _with_column_facts(text, layout, names, sample[first:], data)


def find_layout(text: Text, options: TextOptions, delimiters: str, sought: Sought) -> TextLayout | None:
    """Detect the layout of a table, with no columns picked yet. The result may be None for a text without rows.

    `delimiters` has the characters to try, of which the first wins a tie.
    """
    if sought.names and options.header is not False:
        top = _top(text.lines(), options, _MAX_COMMENTS)
        if layout := _by_names(text, options, top, delimiters, sought):
            return layout
    return _by_numbers(text, options, _top(text.lines(), options), delimiters, sought)
