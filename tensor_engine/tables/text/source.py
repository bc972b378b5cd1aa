"""Reading files of delimited text as a table with typed columns.

Arrow's own reader settles a column's type by its first rows, and fails if later ones do not fit. Here tasks first read
all of the files, to find a type that holds each column and to count the rows.
"""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from tensor_engine.errors import FormatError
from tensor_engine.runtime import Engine, Job, Partition, Task, grouped
from tensor_engine.tables import arrow
from tensor_engine.tables.names import as_spelled, listed
from tensor_engine.tables.options import Reading
from tensor_engine.tables.partitions import partition_keys
from tensor_engine.tables.source import BatchRequest, FedSource, Partitions, RowPartition
from tensor_engine.tables.text.cell_types import CellSurvey, ColumnType
from tensor_engine.tables.text.cells import BrokenRow
from tensor_engine.tables.text.detection import Sought, find_layout
from tensor_engine.tables.text.layout import TextLayout
from tensor_engine.tables.text.lines import Place, Text
from tensor_engine.tables.text.parser import TextSpan, chunk_bytes, fed_spans
from tensor_engine.tables.text.quotes import row_chunks
from tensor_engine.tables.text.rows import TextRows, text_columns

_MAX_STRETCHES = 2048  # A file is cut into at most this many stretches, because each task is told of them all.
#: Three characters in a row beyond ASCII hardly occur in the languages of Windows-1252, but do in any other script.
_OTHER_SCRIPT = re.compile("[^\x00-\x7f\xa0]{3}")


@dataclass(frozen=True)
class _TextFile:
    text: Text
    layout: TextLayout
    #: Each column that is read maps to its position, to a value from a folder's name that all its cells have, or to
    #: None.
    columns: Mapping[str, int | str | None]

    def _decoded(self, offset: int, data: bytes) -> str:
        content = self.text.decode(offset, data)
        is_guessed = not self.text.encoding and len(content) == len(data) and not data.isascii()
        if is_guessed and (found := _OTHER_SCRIPT.search(content)):
            place = Place(offset, len(data[: found.end()].splitlines()) - 1)
            problem = f"the text is not UTF-8, and as Windows-1252 it has {found[0]!r}."
            raise self.text.error(place, f"{problem} Name its encoding, as in encoding='cp1251' or 'cp1252'.")
        return content

    def cells(self, offset: int, data: bytes, names: Sequence[str]) -> list[Any]:
        """Split the rows in `data`, which start at the byte `offset`, and return the columns `names` as Arrow strings.

        An empty cell is null.
        """
        sources, content = [self.columns[name] for name in names], self._decoded(offset, data)
        try:
            found = text_columns(content, self.layout, [each for each in sources if isinstance(each, int)] or [0])
        except BrokenRow as broken:
            raise FormatError(f"{self.where(offset, broken.row)}: {broken.problem}") from None
        count = len(next(iter(found.values())))
        return [
            found[each] if isinstance(each, int) else pa.repeat(pa.scalar(each, pa.string()), count, arrow.POOL)
            for each in sources
        ]

    def where(self, offset: int, row: int) -> str:
        """Return the file and the line of a row, which is counted from the one at `offset`."""
        for start, data in row_chunks(self.text, self.layout, 2**16, offset):
            if row < len(lines := TextRows(self.text.decode(start, data), self.layout).lines):
                return self.text.where(Place(start, int(lines[row])))
            row -= len(lines)
        return str(self.text)


class _Stretch(NamedTuple):
    """A stretch is `length` consecutive rows of a file, from the byte `start` to the byte `stop`."""

    file: _TextFile
    start: int
    stop: int
    length: int


def _survey(surveys: Mapping[str, CellSurvey], task: Task | None, item: tuple[_TextFile, TextSpan]) -> tuple[int, Any]:
    """Read a span of a file's lines to learn which types fit its columns. `item` has the file and the span.

    Return the number of rows, and updated copies of `surveys`, which record the types that fit each column by name.
    """
    (file, span), count = item, 0
    copies = {id(each): each.copy() for each in surveys.values()}
    surveys = {name: copies[id(each)] for name, each in surveys.items()}
    for offset, data in span.data or ():
        if task:
            task.checkpoint()
        columns = file.cells(offset, data, list(surveys))
        for survey, cells in zip(surveys.values(), columns, strict=True):
            survey.add(cells, file.layout, partial(file.where, offset))
        count += len(columns[0])
    return count, surveys


def _read(types: Mapping[str, ColumnType], stretch: _Stretch, request: BatchRequest) -> Iterator[Any]:
    file, names, left = stretch.file, list(request.columns or types), stretch.length
    schema = pa.schema((name, types[name].type) for name in names)
    for offset, data in row_chunks(
        file.text, file.layout, chunk_bytes(16 * request.nbytes), stretch.start, stretch.stop
    ):
        columns = zip(names, file.cells(offset, data, names), strict=True)
        batch = pa.record_batch([types[name].convert(cells, file.layout) for name, cells in columns], schema=schema)
        if (left := left - len(batch)) < 0:
            break
        yield from request.cut(batch)
    if left:
        raise FormatError(f"{file.text} changed while it was being read. Run the call again once it is complete.")


def _where(stretches: Sequence[_Stretch], row: int) -> str:
    starts = list(itertools.accumulate((each.length for each in stretches), initial=0))
    stretch = stretches[number := bisect.bisect_right(starts, row) - 1]
    with suppress(OSError):  # A cluster's workers need not see the file.
        return stretch.file.where(stretch.start, row - starts[number])
    return f"Row {row}"


def _column_names(layout: TextLayout) -> list[str | None]:
    """Return the column names of a table in text, with `Unnamed: 3` and the like for empty names, as pandas gives them.

    A column that has neither a name nor any content gets None.
    """
    names = enumerate(layout.hints or layout.names)
    return [None if i in layout.blank and not layout.hints else str(name) or f"Unnamed: {i}" for i, name in names]


def _open(texts: Sequence[Text], reading: Reading) -> tuple[list[str], list[_TextFile]]:
    """Detect the layout of each text file. Return all column names, and the files that have a header or rows."""
    sought, files = Sought(list(reading.roles), reading.is_quantity, takes_text=True), list[_TextFile]()
    folders = [partition_keys(text.content.file) for text in texts]
    names: list[str] = []
    for text, own_keys in zip(texts, folders, strict=True):
        if (layout := find_layout(text, reading.text, ",\t;| ", sought)) is None:
            continue
        own = _column_names(layout)
        if not files:
            names = [name for name in own if name is not None]
            names += dict.fromkeys(key for each in folders for key in each if as_spelled(names, key) not in names)
            stored = [name for name in own if name is not None]
        columns: dict[str, int | str | None] = {}
        for name in reading.used(names):
            if (count := own.count(spelled := as_spelled(own, name))) > 1 or (not count and name in stored):
                problem = "several columns that are named" if count else "no column"
                raise FormatError(f"{text} has {problem} {name!r}. Its columns are {listed(own)}.")
            columns[name] = own.index(spelled) if count else own_keys.get(name)
        if reading.is_whole and (extra := [each for each in own if each and as_spelled(names, each) not in names]):
            raise FormatError(f"{text} has a column {extra[0]!r} that {files[0].text} lacks. Give files that agree.")
        files.append(_TextFile(text, replace(layout, has_text=True), columns))
    if not files:
        raise FormatError(f"{texts[0]} is empty. Give a table whose first line names its columns.")
    return names, files


class TextSource(FedSource):
    """This source reads files of delimited text as one table.

    Tasks read plain files themselves. The driver reads files that are not seekable, such as compressed ones, and all
    files if the tasks run on a cluster.
    """

    count: int

    def __init__(self, texts: Sequence[Text], reading: Reading, engine: Engine) -> None:
        names, self._files = _open(texts, reading)
        self.need = max((text.need for text in texts), key=lambda need: need.nbytes)
        used = reading.used(names)
        reading.check_present(names, str(texts[0]))
        leaders = {name: as_spelled(used, reading.leader(name)) for name in used}
        shared = {leader: CellSurvey.of(leader, reading) for leader in leaders.values()}
        surveys = self._surveyed({name: shared[leader] for name, leader in leaders.items()}, engine)
        self._types = {name: survey.settled() for name, survey in surveys.items()}
        self.count, self.where = sum(each.length for each in self._stretches), partial(_where, self._stretches)
        super().__init__(pa.schema((name, each.type) for name, each in self._types.items()), self._read_all)

    def _surveyed(self, surveys: dict[str, CellSurvey], engine: Engine) -> dict[str, CellSurvey]:
        first = self._files[0]
        top = list(itertools.islice(row_chunks(first.text, first.layout, 2**12, first.layout.start), 1))
        # Most types are ruled out by the first rows, so that no task has to try them.
        primed = _survey(surveys, None, (first, TextSpan(0, 0, top)))[1]
        self._stretches: list[_Stretch] = []
        with Job(engine, self.need) as job:
            started: list[tuple[_TextFile, TextSpan]] = []

            def items() -> Iterator[tuple[_TextFile, TextSpan]]:
                for file in self._files:
                    for span in fed_spans(job, file.text, file.layout):
                        started.append((file, replace(span, data=None)))
                        yield file, span

            for count, found in job.map("survey the columns", partial(_survey, primed), items()):
                for name, survey in surveys.items():
                    survey.merge(found[name])
                self._add(*started.pop(0), count)
        return surveys

    def _add(self, file: _TextFile, span: TextSpan, count: int) -> None:
        assert span.stop is not None
        start, last = span.start, self._stretches[-1] if self._stretches else None
        shortest = file.text.size // _MAX_STRETCHES if file.text.is_seekable else math.inf
        if last and last.file is file and last.stop - last.start < shortest:
            start, count = last.start, self._stretches.pop().length + count
        self._stretches.append(_Stretch(file, start, span.stop, count))

    def identity(self) -> Any:
        return self._stretches, self._types

    def _read_all(self, request: BatchRequest) -> Iterator[Any]:
        for stretch in self._stretches:
            yield from _read(self._types, stretch, request)

    def is_kept(self, shares_memory: bool) -> bool:
        return not (shares_memory and all(file.text.is_seekable for file in self._files))

    def partitions(self, length: int) -> Iterator[RowPartition]:
        whole = (Partition(partial(_read, self._types, each), each.length) for each in self._stretches if each.length)
        return grouped(whole, length)

    def prepare(self, job: Job) -> tuple[Partitions, int]:
        return super().prepare(job) if self.is_kept(job.shares_memory) else (self.partitions, self.count)
