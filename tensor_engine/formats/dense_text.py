"""Reads a dense table of cells in text, with or without names for its rows and columns."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import CoordinateError, FileCoordinateError, FormatError
from tensor_engine.formats.entries import Entries, Request, no_entries
from tensor_engine.formats.text.reading import undeclared_kind
from tensor_engine.formats.text.spool import SpoolReader, TextSpool, rebased
from tensor_engine.labels import Axis, PickedTable, column_of_type, label_table, pa, spooled
from tensor_engine.model import Array, differs
from tensor_engine.runtime import DriverShare, Engine, MinMemory, ScratchDir
from tensor_engine.runtime.machine import return_freed_memory
from tensor_engine.tables.names import choose_columns, words_of
from tensor_engine.tables.text.cells import BrokenRow, Cells, matches
from tensor_engine.tables.text.detection import sample_of
from tensor_engine.tables.text.layout import MISSING, NUMBER, TextLayout, filled, split
from tensor_engine.tables.text.lines import LONGEST_LINE, Line, Place, Text
from tensor_engine.tables.text.parser import Parser, chunk_bytes
from tensor_engine.tables.text.rows import TextRows

# Spreadsheets, R and pandas give these names to a row or column of totals.
_TOTALS = r"^\s*((Grand |Sub)[Tt]otal|Totals?|TOTAL|Sum|All):?\s*$"
_HEAD = 2**11  # This many characters of each line are looked at to find the layout.
_CELL_BYTES = 32  # A line may have this many bytes for each cell, and `LONGEST_LINE` in any case.
#: Parsing holds a line as bytes, as text, and in each of Arrow's steps. A cell has offsets, positions and a number.
_LINE_COPIES, _CELL_MEMORY = 9, 64
#: A first column whose name ends in one of these holds the rows' names, even if those are numbers.
_ROW_WORDS = {"id", "ids", "index", "name", "names", "rownames", "geneid", "barcode"}
#: Above rows that are named in words, one of these starts a header, even if the columns are numbered.
_CORNER_WORDS = {"gene", "genes", "cell", "sample", "feature", "row", "user", "item", "word", "term", "label"}


@dataclass
class _Parser(Parser):
    # These are the positions in a row of the cells that are read.
    positions: Array = field(default_factory=lambda: np.empty(0, int))
    fill: Any = 0

    @property
    def need(self) -> MinMemory:
        nbytes = _LINE_COPIES * int(self.layout.line_bytes) + _CELL_MEMORY * self.layout.width
        return self.text.need + MinMemory(nbytes, f"a row of {self.text}", "transpose the table")

    def _parse(self, offset: int, data: bytes) -> list[Array]:
        if self.layout.line_bytes > LONGEST_LINE // 2:  # Otherwise each thread keeps the pages of its last row.
            return_freed_memory()
        rows, width = TextRows(self.text.decode(offset, data), self.layout), len(self.positions)
        with self._reporting(offset, rows.lines.__getitem__):
            rows.check_widths()
            if self.layout.labelled and self.shape is None and (totals := matches(rows.cells(0), _TOTALS)).any():
                raise BrokenRow(
                    int(totals.argmax()), "the row seems to hold totals. Remove it, or give shape= to keep it."
                )
        with self._reporting(offset, lambda cell: rows.lines[cell // width]) as marks:
            try:
                values = Cells(rows.cells(self.positions), self.layout, marks).values(self.kind)
            except BrokenRow as broken:
                broken.problem = f"in column {self.positions[broken.row % width]}, {broken.problem}"
                broken.problem += " Other columns can be left out with columns=." * ("not a number" in broken.problem)
                raise
        kept = np.flatnonzero(differs(values, self.fill))
        down, across = np.divmod(kept, width)
        above, self.height = self.height, self.height + len(rows.lines)
        self.extent = [0, 0], [self.height - 1, width - 1]
        return [above + down, across, values[kept]]


def _is_text(cell: str) -> bool:
    """Return whether a cell is text, and not empty, a missing value, a boolean or a number.

    A number may have thousands separators.
    """
    plain = re.sub(r"(?<=\d)[\s'](?=\d)", "", cell)
    return bool(cell) and not (NUMBER.fullmatch(plain) or MISSING.fullmatch(cell) or cell.lower() in ("true", "false"))


def _heads(text: Text) -> Iterator[Line]:
    """Yield the lines of a text with long ones cut short, since a sample of wide rows would not fit a small budget."""
    return (line._replace(text=line.text[:_HEAD]) for line in text.lines())


def _cells_at(text: Text, line: Line, delimiter: str) -> list[str]:
    return split(next(text.lines(line.offset)).text, delimiter)


def _names_rows(name: str) -> bool:
    """Return whether a first column's heading suggests row names, as "", "Unnamed: 0" and "user_id" do."""
    words = words_of(name)
    return not name or words[:1] == ["unnamed"] or bool(_ROW_WORDS.intersection(words[-1:]))


def _has_numbered_header(text: Text, lines: Sequence[Line], rows: Sequence[list[str]], labels: int) -> bool:
    """Return whether the first of some lines of numbers is a header. The first `labels` columns name the rows.

    Raise an error that asks for `header=` if it could be either.
    """
    top, below = rows[:2]
    is_quoted = [line.text.count('"') > 2 * labels + 2 for line in lines[:2]] == [True, False]
    has_corner = bool(below[0]) and (not top[0] or _is_text(top[0]))
    numbers = [int(cell) if cell.isdecimal() else -1 for cell in top[max(labels, has_corner) : filled(top)]]
    steps = {second - first for first, second in itertools.pairwise(numbers)} if -1 not in numbers else {0}
    if labels:
        is_short = not _is_text(top[0]) and len(top) == len(below) - 1
        is_header = is_short or (has_corner and (_names_rows(top[0]) or top[0].lower() in _CORNER_WORDS))
    else:
        is_header = has_corner and min(steps, default=1) > 0 and len({cells[0] for cells in rows}) == len(rows)
    if is_header or is_quoted:
        return True
    # Consecutive numbers may be a header: pandas numbers columns from 0, and columns may be years.
    is_run = steps == {1} and (numbers[0] > 1000 or (numbers[0] == 0 and (len(numbers) > 2 or "." in below[-1])))
    if is_run or (has_corner and not labels):
        raise text.error(
            Place(lines[0].offset),
            "the line may be a row, or the names of the columns. Say which with header=False or header=True.",
        )
    return False


def _first_row(text: Text, lines: Sequence[Line], rows: Sequence[list[str]], labels: int) -> int:
    """Return how many of the first `lines` of a dense table are titles or headers above the data.

    `rows` has their cells, of which the first `labels` name the row. A line that may be a broken row counts as data, so
    that it is reported.
    """

    def is_row(cells: Sequence[str]) -> bool:
        return 2 * sum(bool(cell) and not _is_text(cell) for cell in cells[labels:]) >= max(1, filled(cells[labels:]))

    first = next((i for i, cells in enumerate(rows) if is_row(cells)), len(rows))
    has_header = first and filled(rows[first - 1]) >= filled(rows[-1]) - 1 > 1
    if has_header or first + 1 >= len(rows):
        return first
    return first + _has_numbered_header(text, lines[first:], rows[first:], labels)


def _layout(text: Text, request: Request) -> tuple[TextLayout, Array, list[str], int] | None:
    """Detect the layout of a table, or return None if it has no rows.

    Return the layout, the positions in a row of the cells to read, the header, and how many columns name the rows.
    """
    lines, comments, delimiter = sample_of(_heads(text), request, ",\t;| ")
    rows = [split(line.text, delimiter)[: -1 if len(line.text) == _HEAD else None] or [""] for line in lines]
    body = rows[len(rows) // 2 :]
    are_labels = (
        2 * sum(_is_text(cells[i]) for cells in body if len(cells) > i) > len(body)
        or not any(cells[i] for cells in body if len(cells) > i)
        for i in range(max(map(filled, body), default=0))
    )
    labels = sum(1 for _ in itertools.takewhile(bool, are_labels))
    first = _first_row(text, lines, rows, labels) if request.header is None else int(request.header)
    if first >= len(rows):
        if len(rows) > 1:
            raise text.error(Place(lines[1].offset), "there are no rows of numbers. Check delimiter= and skip_rows=.")
        return None
    cells = _cells_at(text, lines[first], delimiter)
    length, width = len(cells), filled(cells)
    names: list[str] = []
    commented: list[str] = []
    for line in lines[:first]:
        above = _cells_at(text, line, delimiter)
        if not names and width - 1 <= filled(above) <= length:
            is_title = filled(above) < width and " " in line.text.strip() and delimiter != " " and not labels
            names = [] if is_title else [""] * (filled(above) < width) + above[: filled(above)]
    if not labels and names and (_names_rows(names[0]) or (not any(map(_is_text, names[1:])) and _is_text(names[0]))):
        labels = 1
    if not (labels or names) and comments:  # BIOM's header starts with "#OTU ID".
        corner, *others = _cells_at(text, comments[-1], delimiter)
        labels = int(filled(others) == width - 1 and bool(words_of(corner)) and _names_rows(corner))
        commented = [corner.lstrip("#% "), *others] * labels
    if not names and len(rows) > first + 2 and all(filled(row) > length for row in rows[first + 1 :]):
        raise text.error(
            Place(lines[first].offset),
            f"the line has {length} cells, but the rows below it have more. Correct it. If it is a title, or the size "
            "that stands above word vectors, skip it with skip_rows=.",
        )
    width = max(width, len(names))
    if labels >= width:
        raise text.error(
            Place(lines[first].offset), "there are no columns of numbers. Check delimiter= and skip_rows=."
        )
    if names and re.match(_TOTALS, names[-1]) and request.columns is None and request.shape is None:
        raise FormatError(
            f"The last column of {text}, {names[-1]!r}, seems to hold totals. Pick the others with columns=, or give "
            "shape= to keep it."
        )
    try:
        picked = request.columns and choose_columns(names or range(width), request.columns, None, None, str(text))
    except CoordinateError as error:
        raise FileCoordinateError(str(error)) from None
    layout = TextLayout(
        lines[first - 1].end if first else lines[0].offset,
        delimiter,
        width,
        axes=(0, 1),
        values=(2,),
        decimal=request.decimal,
        padding=max(0, length - width),
        names=() if first else (0,),
        labelled=_is_text(rows[first][0]),
        line_bytes=max(line.end - line.offset for line in lines[first:]),
    )
    return layout, np.array(picked) if picked else np.arange(labels, width), names or commented, labels


def _row_names(text: Text, layout: TextLayout, count: int, memory: int) -> Iterator[list[Any]]:
    """Yield the first `count` cells of each row exactly as they are written, a chunk of rows at a time.

    The cells of `TextRows` would not do, because it replaces typographic signs with plain ones for parsing numbers.
    """
    for offset, data in text.chunks(chunk_bytes(DriverShare.WORKING.of(memory)), layout.start):
        content = text.decode(offset, data)
        lines, rows = re.split("\r\n?|\n", content), []
        for number in TextRows(content, layout).lines.tolist():
            cells = split(lines[number][:_HEAD].lstrip("\ufeff"), layout.delimiter)
            rows.append((cells if len(cells) > count else split(lines[number], layout.delimiter))[:count])
        yield [pa.array([row[place] for row in rows], pa.large_string()) for place in range(count)]


def _axes(
    text: Text, layout: TextLayout, positions: Array, header: Sequence[str], leading: int, engine: Engine
) -> list[Axis]:
    """Return the row and column axes of a dense table in text, with their labels.

    The first `leading` columns hold text: the first labels the rows, and the others annotate them. The columns of
    values, at `positions`, take their labels from `header`.
    """
    names = [header[i] if header and header[i] not in ("", *header[:i]) else f"column_{i}" for i in range(leading)]
    is_named = leading and header and words_of(header[0])[:1] not in ([], ["unnamed"])
    rows = Axis(header[0] if is_named else "row")
    if leading:
        columns = [column_of_type(name, pa.large_string()) for name in (rows.name if is_named else None, *names[1:])]
        table = spooled(engine, columns, _row_names(text, layout, leading, engine.memory))
        rows = Axis(rows.name, PickedTable(table, [0]), PickedTable(table, range(1, leading)) if leading > 1 else None)
    across = [header[i] if i < len(header) else "" for i in positions.tolist()]
    return [rows, Axis("column", label_table(across, "column") if header else None)]


def read(text: Text, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    """Read a text file that spells out every cell of a matrix, and return the cells that differ from the fill value."""
    request.allow("a table of cells", "columns", "delimiter", "decimal", "header", "skip_rows")
    request.check_rank(2, text)
    text = replace(text, longest_line=max(LONGEST_LINE, DriverShare.BLOCK.of(engine.memory)))
    if (found := _layout(text, request)) is None:
        if request.shape is None:
            raise FormatError(f"{text} holds no rows, so it has no shape. If it should be empty, give shape=.")
        return no_entries(request.shape)
    layout, positions, header, leading = found
    text = replace(text, longest_line=max(LONGEST_LINE, _CELL_BYTES * layout.width, 2 * int(layout.line_bytes)))
    fill = 0 if request.fill_value is None else request.fill_value
    parser = _Parser(text, layout, undeclared_kind(request), shape=request.shape, positions=positions, fill=fill)
    spool = TextSpool(engine, area, [parser])
    shape = spool.survey.height, len(positions)
    if any(size > asked for size, asked in zip(shape, request.shape or shape, strict=True)):
        raise FormatError(f"{text} has {shape[0]} rows of {shape[1]} cells, more than shape= says. Correct shape=.")
    axes = _axes(text, layout, positions, header, leading, engine) if request.labels and (header or leading) else ()
    return Entries(SpoolReader(spool, partial(rebased, (0, 0), spool.dtype), spool.dtype), shape, axes=axes)
