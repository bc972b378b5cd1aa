"""Reads and writes tables in text that declare no shape: CSV, TSV and FROSTT's .tns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.errors import FileCoordinateError, FormatError
from tensor_engine.formats.entries import Entries, Request, named_axes, no_entries
from tensor_engine.formats.text.reading import guess_bases, spooled_entries, undeclared_kind
from tensor_engine.formats.text.spool import RowSurvey, TextSpool, rebased
from tensor_engine.formats.text.writing import write_lines
from tensor_engine.ingest import ColumnReader, Columns
from tensor_engine.model import Array
from tensor_engine.runtime import Engine, Partition, ScratchDir
from tensor_engine.tables.choice import LAST, column_names
from tensor_engine.tables.headers import is_series, is_value, names_entries
from tensor_engine.tables.names import folded
from tensor_engine.tables.partitions import partition_keys, pick_partitioned
from tensor_engine.tables.text.detection import Sought, find_layout
from tensor_engine.tables.text.layout import SPACES, TextLayout
from tensor_engine.tables.text.lines import Text
from tensor_engine.tables.text.parser import Parser, TextSpan, chunk_bytes, value_type
from tensor_engine.tensor import BaseTensor

_DELIMITERS = {"csv": ",\t;| ", "tsv": "\t,;| ", "tns": " ,;|"}
_TIMES = (6.3e8, 2.2e9), (6.3e11, 2.2e12)  # These are the Unix times from 1990 to 2039, in seconds and in milliseconds.
_SURVEY_BYTES = 2**16  # The driver parses only this much at a time, as it has no share of the budget for it.


def _check_coordinates(text: Text, layout: TextLayout) -> None:
    """Raise FormatError if a table's header suggests a dense matrix, and not columns of coordinates and values.

    This applies if the caller picked no columns.
    """
    names = [name for name in layout.names[layout.row_names : layout.width] if isinstance(name, str)]
    advice = 'If it is a table of cells, give format="dense". If its last column is the value, give value_column=-1.'
    has_row_names = layout.row_names and 0 not in layout.blank
    if names and has_row_names and not (is_series(names) or names_entries(names)):
        raise FormatError(
            f"{text} has a name or a number for each row, and no column that is named as a value. {advice}"
        )
    if is_series(names):
        advice += " If it is a list of edges, give value_column=False." * (len(names) == 2)
        raise FormatError(f"The columns of {text} are numbered alike, so they may not be coordinates. {advice}")


def _check_times(parser: Parser) -> None:
    """Refuse a table whose value column seems to hold Unix times.

    Ratings and logs, such as those of MovieLens, often end with a time and have no header to say so.
    """
    layout = parser.layout
    if len(layout.axes) < 2 or is_value(layout.names[layout.values[0]]):
        return
    values = next(parser.copy().read(TextSpan(layout.start), 2**12))[-1]
    if any(first <= values.real.min() and values.real.max() < last for first, last in _TIMES):
        raise FormatError(
            f"The last column of {parser.text} would be the value, but its numbers look like Unix times. Pick the "
            "coordinates with columns= and the value with value_column=, or give value_column=False to count each row "
            "as 1. If the numbers are the values, give value_column=-1."
        )


def _check_index(text: Text, layout: TextLayout) -> None:
    """Raise if a table's coordinates seem to be in unnamed leading columns, as pandas writes a MultiIndex.

    That is assumed if there are at least two such columns, and at most one other column follows.
    """
    unnamed = [i for i in range(layout.row_names) if not layout.names[i] and i not in layout.blank]
    if len(unnamed) > 1 and layout.width - layout.row_names < 2:
        raise FileCoordinateError(
            f"The first {len(unnamed)} columns of {text} have no names, as when pandas writes an index of several "
            f"levels. Pick the coordinates by position, as in columns={unnamed}."
        )


def _match_columns(text: Text, names: Sequence[Any], first: TextLayout) -> list[int] | None:
    """Return the positions among `names`, the header of `text`, of the columns that were picked in the first file.

    `first` is that file's layout. Return None if names cannot tell, and raise FormatError if a column is missing.
    """
    picked = [*first.axes, *first.values]
    if list(names) == list(first.names):
        return picked
    ours, theirs = [folded(first.names[i]) for i in picked], list(map(folded, names))
    if not all(isinstance(each[0], str) for each in (ours, theirs)):
        return None
    if missing := [name for name in ours if name not in theirs]:
        raise FormatError(f"{text} has no column {missing[0]!r}. Give files with the same columns.")
    return list(map(theirs.index, ours)) if len(set(ours)) == len(ours) else None


def _parsers(texts: Sequence[Text], request: Request, format: str, value: Any, ndim: int | None) -> list[Parser]:
    """Return a parser for each text that has rows. Named columns are matched with the first text's by name."""
    parsers: list[Parser] = []
    asked = [name for name in (*(request.columns or ()), value) if isinstance(name, str)]
    sought = Sought(asked, are_picked=request.columns is not None, ndim=ndim)
    for text in texts:
        if (layout := find_layout(text, request, _DELIMITERS[format], sought)) is None:
            continue
        stored, keys = layout.hints or layout.names, partition_keys(text.content.file)
        if request.columns is None:
            _check_index(text, layout)
        ignored = [*layout.blank, *range(layout.row_names)]
        files = [each.content.file for each in ([text] if parsers else texts)]
        found = [*stored, *(name for name in keys if folded(name) not in map(folded, stored))]
        names = found if asked else [*layout.names, *found[layout.width :]]
        first = parsers[0].layout if parsers else None
        positions = _match_columns(text, names, first) if first else None
        if first is None or positions is None or len(names) != len(first.names):
            found, axes, values = pick_partitioned(files, stored, request.columns, value, ndim, ignored, request.dims)
            names = [*names[: layout.width], *found[layout.width :]]
        if first and positions is not None:
            axes, values = positions[: len(first.axes)], positions[len(first.axes) :]
        blank = [i for i in layout.blank if request.columns is None and i not in values]
        layout = replace(
            layout,
            axes=axes,
            values=values,
            names=names,
            constants={i: keys.get(name) or "" for i, name in enumerate(names) if i >= layout.width},
            blank=blank,
            labelled=layout.labelled and 0 not in (*axes, *values, *blank),
            has_text=layout.has_text
            and len({*axes, *values, *blank} - {*range(layout.width, len(names))}) < layout.width,
        )
        ndim = len(axes)
        bases = request.bases(ndim) or (None if format == "tns" else (0,) * ndim)
        parsers.append(
            Parser(
                text, layout, undeclared_kind(request), bases, request.shape, is_unbounded=request.is_unbounded
            ).primed()
        )
    return parsers


def _check_size_line(parser: Parser, survey: RowSurvey) -> None:
    """Raise FormatError if a table seems to be a Matrix Market file without its banner line.

    The sign is a first row that holds the greatest row index, the greatest column index and the number of other rows.
    `survey` has those figures for the whole table.
    """
    layout = parser.layout
    if layout.delimiter in (SPACES, "\t") and (*layout.axes, *layout.values) == (0, 1, 2) and survey.count > 1:
        first = next(parser.copy().read(TextSpan(layout.start), 2**8))
        if [column[0] for column in first] == [*survey.greatest, survey.count - 1]:
            raise FormatError(
                f"The first row of {parser.text} would be an entry, but it looks like the size line of Matrix "
                'Market. If it is, give format="mtx". If not, give value_column=-1.'
            )


def _without_rows(text: Text, request: Request) -> Entries:
    if request.shape is None:
        raise FormatError(f"{text} holds no entries, so it has no shape. If it should be empty, give shape=.")
    return no_entries(request.shape)


def read(format: str, texts: Sequence[Text], request: Request, engine: Engine, area: ScratchDir) -> Entries:
    request.allow("a table", "index_base", "columns", "value_column", "delimiter", "decimal", "header", "skip_rows")
    value = LAST if request.value_column is None else request.value_column
    picks_nothing = value is LAST and request.columns is None
    try:
        parsers = _parsers(texts, request, format, value, None if request.shape is None else len(request.shape))
    except FileCoordinateError as error:
        if picks_nothing and re.search("not a (whole )?number|never negative|a tensor has|axes are ind", str(error)):
            error.args = (f'{error} If the file is a table of cells and has no coordinates, give format="dense".',)
        raise
    if not parsers:
        return _without_rows(texts[0], request)
    if picks_nothing:
        _check_coordinates(parsers[0].text, parsers[0].layout)
        if format != "tns":
            _check_times(parsers[0])
    spool = TextSpool(engine, area, parsers)
    if not spool.survey.count:
        return _without_rows(texts[0], request)
    if picks_nothing:
        _check_size_line(parsers[0], spool.survey)
    layout = parsers[0].layout
    return replace(spooled_entries(spool), axes=named_axes([layout.names[i] for i in layout.axes], request))


def _read_span(parser: Parser, span: TextSpan, dtype: np.dtype[Any] | None, batch: int) -> Iterator[list[Array]]:
    assert parser.bases
    # A batch that the sort takes in fills an eighth of the task's memory, and parsing may take twice that.
    memory = 2 * batch * (24 * len(parser.bases) + 48)
    for columns in parser.copy().read(span, chunk_bytes(memory)):
        columns = rebased(parser.bases, dtype, 0, columns)
        for start in range(0, len(columns[0]), batch):
            yield [column[start : start + batch] for column in columns]


class TextReader(ColumnReader):
    """Reads the rows of delimited text files as coordinates, and optionally values, for a tensor of known shape.

    Each partition parses its own lines when it is read. The constructor parses only as much as it needs to find the
    type of the values, and whether a .tns file counts from 0 or 1.
    """

    def __init__(self, texts: Sequence[Text], request: Request, format: str, ndim: int) -> None:
        has_values = request.value_column is not None
        value = request.value_column if has_values or format != "tns" or request.columns is not None else -1
        parsers = _parsers(texts, request, format, value, ndim)
        if not has_values:
            parsers = [replace(parser, layout=replace(parser.layout, values=())) for parser in parsers]
        survey = RowSurvey()
        for parser in parsers if has_values or format == "tns" else ():
            for columns in parser.read(TextSpan(parser.layout.start), _SURVEY_BYTES):
                survey.add(len(columns[0]), *parser.extent)
                if format != "tns" and parser.layout.delimiter == "," and "point" in parser.marks:
                    break  # The values are floats, and a decimal comma could only come in quotes.
        if parsers and format == "tns":
            bases = guess_bases(survey, request.shape, ndim, texts[0])
            parsers = [replace(parser, bases=bases) for parser in parsers]
        if has_values:
            self.dtype = value_type(parsers) if parsers else np.dtype(np.float64)
        self._parsers = parsers
        self.need = max((text.need for text in texts), key=lambda need: need.nbytes)

    def partitions(self, length: int) -> Iterator[Columns]:
        for parser in self._parsers:
            # The spans are a little short, as lines tend to be shorter in some parts of a file than at its top.
            for span in parser.spans(max(1, int(0.9 * length * parser.layout.line_bytes))):
                label = str(parser.text) + f" from byte {span.start} on" * (span.start > parser.layout.start)
                yield Partition(partial(_read_span, parser, span, self.dtype), label=label)


def write_table(delimiter: str, stream: BinaryIO, tensor: BaseTensor, engine: Engine) -> None:
    stream.write(delimiter.join(column_names(tensor.ndim, tensor.dtype)).encode() + b"\n")
    write_lines(stream, tensor, engine, delimiter, 0)


def write_tns(stream: BinaryIO, tensor: BaseTensor, engine: Engine) -> None:
    write_lines(stream, tensor, engine, " ", 1)
