"""Tables in text with no declared shape: CSV, TSV and FROSTT's .tns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.formats.columns import LAST, column_names, folded
from tensor_engine.formats.entries import Entries, Request
from tensor_engine.formats.text.layout import find_layout
from tensor_engine.formats.text.parser import Parser, Span, chunk_bytes, value_type
from tensor_engine.formats.text.reading import guess_bases, spooled_entries, undeclared_kind
from tensor_engine.formats.text.source import Text
from tensor_engine.formats.text.spool import Spool, Survey, rebased
from tensor_engine.formats.text.writing import write_lines
from tensor_engine.keys import Array
from tensor_engine.runtime import Area, Engine
from tensor_engine.sparse import SparseTensor
from tensor_engine.streams import LooseTable, Section, Table

_DELIMITERS = {"csv": ",\t;| ", "tsv": "\t,;| ", "tns": " ,;|"}
_SURVEY_BYTES = 2**16  # parsed at a time by the driver, which has no share of the budget


def _parsers(texts: Sequence[Text], request: Request, format: str, value: Any, ndim: int | None) -> list[Parser]:
    """One for each text that has rows. Columns are matched with the first text's by name, if they have names."""
    parsers: list[Parser] = []
    for text in texts:
        if (layout := find_layout(text, request, value, ndim, _DELIMITERS[format])) is None:
            continue
        if parsers:
            first = parsers[0].layout
            ours, theirs = (
                [folded(first.names[i]) for i in (*first.axes, *first.values)],
                list(map(folded, layout.names)),
            )
            if all(isinstance(names[0], str) for names in (ours, theirs)):
                if missing := [name for name in ours if name not in theirs]:
                    raise FormatError(f"{text} has no column {missing[0]!r}. Give files with the same columns.")
                if len(set(ours)) == len(ours):
                    positions = list(map(theirs.index, ours))
                    layout = replace(layout, axes=positions[: len(first.axes)], values=positions[len(first.axes) :])
        ndim = len(layout.axes)
        bases = request.bases(ndim) or (None if format == "tns" else (0,) * ndim)
        parsers.append(Parser(text, layout, undeclared_kind(request), bases, request.shape).primed())
    return parsers


def read(texts: Sequence[Text], request: Request, format: str, engine: Engine, area: Area) -> Entries:
    request.allow("a table", "index_base", "columns", "value_column", "delimiter", "decimal", "header", "skip_rows")
    value = LAST if request.value_column is None else request.value_column
    if parsers := _parsers(texts, request, format, value, None if request.shape is None else len(request.shape)):
        return spooled_entries(Spool(engine, area, parsers))
    if request.shape is None:
        raise FormatError(f"{texts[0]} holds no entries, so it has no shape. If it should be empty, give shape=.")
    table = LooseTable([np.empty(0)])
    table.dtype = np.dtype(np.float64)
    return Entries(table, request.shape)


def _read_span(parser: Parser, span: Span, dtype: np.dtype[Any] | None, batch: int) -> Iterator[list[Array]]:
    assert parser.bases
    # A batch of the intake's takes an eighth of the task's memory, and parsing may take twice that.
    memory = 2 * batch * (24 * len(parser.bases) + 48)
    for columns in parser.copy().read(span, chunk_bytes(memory)):
        columns = rebased(parser.bases, dtype, 0, columns)
        for start in range(0, len(columns[0]), batch):
            yield [column[start : start + batch] for column in columns]


class TextTable(Table):
    """Texts as coordinates in a known shape, parsed by the tasks that sort them.

    The driver reads ahead only for what must be known first: the type of the values, and a .tns file's first index.
    """

    def __init__(self, texts: Sequence[Text], request: Request, format: str, ndim: int) -> None:
        has_values = request.value_column is not None
        value = request.value_column if has_values or format != "tns" or request.columns is not None else LAST
        parsers = _parsers(texts, request, format, value, ndim)
        if not has_values:
            parsers = [replace(parser, layout=replace(parser.layout, values=())) for parser in parsers]
        survey = Survey()
        for parser in parsers if has_values or format == "tns" else ():
            for columns in parser.read(Span(parser.layout.start), _SURVEY_BYTES):
                survey.add(len(columns[0]), *parser.extent)
                if format != "tns" and parser.layout.delimiter == "," and "point" in parser.marks:
                    break  # floats, and a comma can only be in quotes
        if parsers and format == "tns":
            bases = guess_bases(survey, request.shape, ndim, texts[0])
            parsers = [replace(parser, bases=bases) for parser in parsers]
        if has_values:
            self.dtype = value_type(parsers) if parsers else np.dtype(np.float64)
        self._parsers = parsers
        self.need = max((text.need for text in texts), key=lambda need: need.nbytes)

    def sections(self, length: int) -> Iterator[Section]:
        for parser in self._parsers:
            # A little short, as lines tend to be shorter in some parts of a file than at its top.
            for span in parser.spans(max(1, int(0.9 * length * parser.layout.line_bytes))):
                label = str(parser.text) + f" from byte {span.start} on" * (span.start > parser.layout.start)
                yield Section(partial(_read_span, parser, span, self.dtype), None, 0, label)


def write_table(delimiter: str, stream: BinaryIO, tensor: SparseTensor, engine: Engine) -> None:
    stream.write(delimiter.join(column_names(tensor.ndim, tensor.dtype)).encode() + b"\n")
    write_lines(stream, tensor, engine, delimiter, 0)


def write_tns(stream: BinaryIO, tensor: SparseTensor, engine: Engine) -> None:
    write_lines(stream, tensor, engine, " ", 1)
