"""Parsing texts once, into block lists.

The sort needs the shape, the first index and the type of the values, and only the last line settles those. So tasks
first put the parsed columns aside, which costs far less than parsing them again.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.execute import read_input
from tensor_engine.ingest import ColumnReader, Columns
from tensor_engine.model import Array, Block, Field, Schema, batches
from tensor_engine.runtime import Engine, Job, Lifetime, Partition, RoomShare, ScratchDir, Task, TaskShare
from tensor_engine.store import BlockList, Target, write_list
from tensor_engine.tables.text.lines import Place
from tensor_engine.tables.text.parser import FED_BYTES, Parser, TextSpan, chunk_bytes, fed_spans, value_type

#: A function that turns parsed columns into coordinates and values, given the position of their first row.
Finish: TypeAlias = Callable[[int, list[Array]], list[Array]]
#: This holds some parsed rows, and the number of matrix rows (`Parser.height`) that earlier tasks parsed.
_SpooledPart: TypeAlias = tuple[BlockList, int]

_SPAN_BYTES = 2**20, 2**25  # Fewer bytes than the first are not worth a task, and the second is enough for one.
_MAX_SPANS = 2048  # One text is cut into at most this many spans, as the driver keeps a little for each.


@dataclass
class RowSurvey:
    """The number of some parsed entries, the least and greatest index on each axis, and a bound on their values."""

    count: int = 0
    least: list[int] = field(default_factory=list)
    greatest: list[int] = field(default_factory=list)
    height: int = 0  # This counts the matrix rows, in formats that have a line for each row.
    max_magnitude: int = 1  # No value that is written as an integer is further from zero.

    def add(self, count: int, least: list[int], greatest: list[int]) -> None:
        if count:
            self.least = list(map(min, self.least, least)) if self.count else least
            self.greatest = list(map(max, self.greatest, greatest)) if self.count else greatest
            self.count += count


def _blocks(task: Task, parser: Parser, span: TextSpan, survey: RowSurvey) -> Iterator[Block]:
    """Parse a range of a text's lines, add their count and extent to `survey`, and yield the rows as blocks.

    To save space, indices get an unsigned type that has held all so far, of at least 32 bits on the first axis and 16
    on the others. Integer values get the smallest signed type that has, while they fit 32 bits. Other values keep their
    type.
    """
    ndim = len(parser.layout.axes)
    for columns in parser.read(span, chunk_bytes(task.memory)):
        task.checkpoint()
        survey.add(len(columns[0]), *parser.extent)
        types = [np.min_scalar_type(max(2**8 if i else 2**16, top)) for i, top in enumerate(survey.greatest)]
        if len(columns) > ndim and (values := columns[-1]).dtype.kind in "iu":
            survey.max_magnitude = max(survey.max_magnitude, int(values.max()), -int(values.min()))
            if survey.max_magnitude < 2**31:
                types.append(np.min_scalar_type(~survey.max_magnitude))
        narrowed = [column.astype(dtype) for column, dtype in zip(columns, types, strict=False)] + columns[len(types) :]
        # A block needs keys. Those of an unsorted list can be any column of 32 or 64 unsigned bits.
        yield Block(*narrowed) if ndim else Block(np.zeros(len(columns[0]), np.uint32), *narrowed)


def _schema(block: Block) -> Schema:
    return Schema(tuple(Field(array.dtype) for array in block.arrays))


def _spool(
    target: Target, task: Task, item: tuple[int, Parser, TextSpan]
) -> tuple[int, dict[str, Place], RowSurvey, list[BlockList]]:
    number, parser, survey = item[0], item[1].copy(), RowSurvey()
    alike = itertools.groupby(_blocks(task, parser, item[2], survey), _schema)
    lists = [write_list(task, blocks, schema, target) for schema, blocks in alike]
    survey.height = parser.height
    return number, parser.marks, survey, lists


def _spans(job: Job, parser: Parser) -> Iterator[TextSpan]:
    text, room = parser.text, TaskShare.BATCH.of(job.memory)
    if text.is_seekable or room < FED_BYTES[0]:
        even = max(text.size // (2 * job.parallel), _SPAN_BYTES[0])
        yield from parser.spans(max(min(room, even, _SPAN_BYTES[1]), text.size // _MAX_SPANS, 1))
    else:
        yield from fed_spans(job, text, parser.layout)


def _lines(item: tuple[int, Parser, TextSpan]) -> int:
    """Estimate the number of lines in the byte range of a text that `item` names, or return 0 if its end is unknown."""
    _, parser, span = item
    return 0 if span.stop is None else round((span.stop - span.start) / parser.layout.line_bytes)


def _read(parts: Sequence[_SpooledPart], start: int, ndim: int, finish: Finish, batch: int) -> Iterator[list[Array]]:
    for entries, above in parts:
        for block in batches(entries.blocks(), batch):
            first, *others = block.arrays[0 if ndim else 1 :]
            yield finish(start, [first.astype(np.int64) + above if above else first, *others])
            start += len(block)


class TextSpool:
    """Parses text files with the same columns once, and keeps their rows as numbers for reading later.

    The rows stay in memory or in the scratch folder `area` for as long as this object is referenced.
    """

    def __init__(self, engine: Engine, area: ScratchDir, parsers: Sequence[Parser]) -> None:
        self._engine, self._area, self.parsers = engine, area, parsers
        self.survey = RowSurvey()
        self.parts: list[_SpooledPart] = []
        need = max((parser.need for parser in parsers), key=lambda need: need.nbytes)
        with Job(engine, need) as job:
            is_small = sum(parser.text.size for parser in parsers) < RoomShare.INPUT.of(job.room(Lifetime.JOB))
            spool = partial(_spool, Target(Lifetime.JOB if is_small else None))
            items = ((i, parser, span) for i, parser in enumerate(parsers) for span in _spans(job, parser))
            total = None
            if all(parser.text.is_seekable for parser in parsers):
                total = sum(_lines((0, parser, TextSpan(parser.layout.start, parser.text.size))) for parser in parsers)
            found: list[dict[str, Place]] = [{} for _ in parsers]
            parsed, self._origin = read_input(job, "parse", parsers, spool, items, area, total=total, weigh=_lines)
            for number, marks, survey, lists in parsed:
                found[number] = marks | found[number]
                self.survey.add(survey.count, survey.least, survey.greatest)
                self.survey.max_magnitude = max(self.survey.max_magnitude, survey.max_magnitude)
                above, self.survey.height = self.survey.height, self.survey.height + survey.height
                self.parts += [(BlockList(each.schema, [part]), above) for each in lists for part in each.parts]
        self.marks = {mark for marks in found for mark in marks}
        self.dtype = value_type([replace(parser, marks=marks) for parser, marks in zip(parsers, found, strict=True)])
        if not (self.survey.count or self.survey.height) and parsers[0].kind == "inferred":
            self.dtype = np.dtype(np.float64)

    def identity(self) -> Any:
        """Return a value that identifies the parsed content, so that a resumed program can tell whether it is the same.

        It consists of the files' fingerprint when they were parsed, the type of the values, and the rows' count and
        extent.
        """
        return self._origin, self.dtype, self.survey

    def check_limits(self, bases: Sequence[int], shape: Sequence[int]) -> None:
        """Raise an error that names the first line with an index outside `shape`, if there is such a line.

        `bases` has the number, 0 or 1, from which each axis counts. The files are parsed again only to find that line.
        """
        limits = zip(self.survey.least, self.survey.greatest, bases, shape, strict=False)
        if any(least < base or greatest - base >= size for least, greatest, base, size in limits):
            self.parts.clear()
            TextSpool(self._engine, self._area, [replace(each, bases=bases, shape=shape) for each in self.parsers])


def rebased(bases: Sequence[int], dtype: np.dtype[Any] | None, start: int, columns: list[Array]) -> list[Array]:
    """Return parsed index columns with `bases`, each axis's first index, subtracted, and then the values as `dtype`.

    If `dtype` is None, only the indices are returned. If there is a type but no column of values, each row counts 1.
    `start` is not used.
    """
    axes = [axis - base if base else axis for axis, base in zip(columns, bases, strict=False)]
    if dtype is None:
        return axes
    return [*axes, columns[-1].astype(dtype, copy=False) if columns[len(bases) :] else np.ones(len(axes[0]), dtype)]


class SpoolReader(ColumnReader):
    """Reads the already parsed rows that a `TextSpool` keeps, as batches of coordinates and values.

    `finish` converts each batch of parsed columns. It may add or drop entries, which `count` does not reflect.
    """

    def __init__(self, spool: TextSpool, finish: Finish, dtype: np.dtype[Any]) -> None:
        self._spool, self._finish = spool, finish
        self.count, self.dtype, self.max_magnitude = spool.survey.count, dtype, spool.survey.max_magnitude

    def partitions(self, length: int) -> Iterator[Columns]:
        parser, parts = self._spool.parsers[0], self._spool.parts
        first = start = count = 0
        for number, (part, _) in enumerate(parts, 1):
            count += part.count
            if number == len(parts) or count + parts[number][0].count > length:
                read = partial(_read, parts[first:number], start, len(parser.layout.axes), self._finish)
                yield Partition(read, count, start, str(parser.text))
                first, start, count = number, start + count, 0
