"""Parsing chunks of lines into columns of numbers.

Arrow splits the lines (`rows.py`) and converts the cells (`cells.py`). A faster kernel takes the chunks whose lines are
all plain.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tensor_engine.errors import FileCoordinateError, FormatError
from tensor_engine.kernels import LazyModule
from tensor_engine.model import MAX_AXIS_SIZE, Array
from tensor_engine.runtime import Job, MinMemory, TaskShare
from tensor_engine.tables import arrow
from tensor_engine.tables.text.cells import BrokenRow, Cells, Kind, cast, number_type
from tensor_engine.tables.text.layout import SPACES, TextLayout
from tensor_engine.tables.text.lines import Place, Text
from tensor_engine.tables.text.quotes import row_chunks
from tensor_engine.tables.text.rows import BOUNDARY, TextRows, has_blank_rows, regular_columns

_CHUNK = 2**8, 2**19  # These are the least and the most bytes that are parsed at once.
#: These are the least bytes that are worth sending to a task, and the most that the driver reads for one.
FED_BYTES = 2**19, 2**23

_kernels = LazyModule("tensor_engine.kernels.text")


def chunk_bytes(memory: int) -> int:
    return min(max(TaskShare.TEXT_CHUNK.of(memory), _CHUNK[0]), _CHUNK[1])


@dataclass(frozen=True)
class TextSpan:
    """A span is the lines of a text that begin in a range of bytes.

    If the driver had to read them, they are in `data`.
    """

    start: int
    stop: int | None = None
    data: Sequence[tuple[int, bytes]] | None = None


def fed_spans(job: Job, text: Text, layout: TextLayout) -> Iterator[TextSpan]:
    """Read a whole text on the driver, and yield its lines in batches of about the size that a task can hold."""
    size = chunk_bytes(job.memory)
    chunks = row_chunks(text, layout, size, layout.start)
    while data := list(itertools.islice(chunks, max(1, min(TaskShare.BATCH.of(job.memory), FED_BYTES[1]) // size))):
        yield TextSpan(data[0][0], data[-1][0] + len(data[-1][1]), data)


@dataclass
class Parser:
    """A parser reads the rows of one text, each of which is an entry of a tensor. Each task works with its own copy."""

    text: Text
    layout: TextLayout
    kind: Kind
    #: These are the first index and the size of each axis, or None while they are unknown.
    bases: Sequence[int] | None = None
    shape: Sequence[int] | None = None
    #: This has the first place of each mark, which is a feature of the text that affects the whole file.
    marks: dict[str, Place] = field(default_factory=dict)
    #: These are the least and the greatest index of each axis in the latest chunk.
    extent: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    #: In a format whose lines are the rows of a matrix, this counts the rows read. Each copy counts from 0.
    height: int = 0
    #: If this is true, an index may be any integer.
    is_unbounded: bool = False

    @property
    def need(self) -> MinMemory:
        return self.text.need

    def primed(self) -> Self:
        """Parse the first few kilobytes of rows and discard them, and return this parser.

        It thereby learns how numbers are written, such as with a decimal comma, before it is copied for each task.
        """
        for offset, data in row_chunks(self.text, self.layout, 2**12, self.layout.start):
            self._parse(offset, data)
            break
        return self

    def copy(self) -> Self:
        return replace(self, marks=dict(self.marks), height=0)

    def spans(self, nbytes: int) -> Iterator[TextSpan]:
        """Yield ranges of lines of about `nbytes` for tasks to read. A text that is not seekable is one range."""
        if not self.text.is_seekable:
            yield TextSpan(self.layout.start)
        elif self.layout.is_line_by_line:
            for start in range(self.layout.start, self.text.size, nbytes):
                yield TextSpan(start, min(start + nbytes, self.text.size))
        else:  # Only a reader that has started at the top can tell where a row ends.
            start = self.layout.start
            for offset, _ in row_chunks(self.text, self.layout, min(nbytes, 2**18), start):
                if offset - start >= nbytes:
                    yield TextSpan(start, start := offset)
            yield TextSpan(start, self.text.size)

    def read(self, span: TextSpan, size: int) -> Iterator[list[Array]]:
        """Parse a span of lines, about `size` bytes at a time, and yield each chunk as a list of arrays.

        The list has the indices on each axis, as they are written, and then the values if there are any.
        """
        text, start, stop = self.text, span.start, span.stop
        if span.data is None and stop is not None:
            start, stop = start if start == self.layout.start else text.line_start(start), text.line_start(stop)
        for offset, data in row_chunks(text, self.layout, size, start, stop) if span.data is None else span.data:
            if (columns := self._parse(offset, data)) and len(columns[0]):
                yield columns

    def _parse(self, offset: int, data: bytes) -> list[Array]:
        if columns := self._parse_regular(offset, data):
            return columns
        layout, text = self.layout, self.text.decode(offset, data)
        try:
            return self._parse_irregular(offset, text, layout)
        except FormatError:
            if layout.delimiter == "\t" and len({*layout.axes, *layout.values}) == layout.width:
                with suppress(FormatError):  # There may be spaces in place of some tabs.
                    return self._parse_irregular(offset, text, replace(layout, delimiter=SPACES))
            raise

    def _parse_regular(self, offset: int, data: bytes) -> list[Array] | None:
        """Parse a chunk of lines by the fast paths, and return an array for each axis and then the values, if any.

        These paths do not track line numbers. So return None if the chunk is irregular, has an error, or is the first
        to show a feature such as a decimal comma, whose line must be recorded.
        """
        layout, marks = self.layout, dict(self.marks)
        if has_blank_rows(data, layout):
            return None
        if self.text.encoding or not layout.delimiter.isascii():
            data = self.text.decode(offset, data).encode()
        if len(delimiter := layout.delimiter.encode()) > 1:
            data, layout = data.replace(delimiter, BOUNDARY.encode()), replace(layout, delimiter=BOUNDARY)
        if (columns := self._parse_plain(data, layout)) and len(columns[0]) and self._outside(columns) is None:
            if layout.values and columns[-1].dtype.kind == "i" and b"-" in data and columns[-1].min() < 0:
                self.marks.setdefault("negative", Place(offset))
            return columns
        if strings := regular_columns(data, layout, self._has_floats and self._has_points):
            with suppress(BrokenRow):
                columns = self._numbers(strings.__getitem__, len(strings[min(strings)]), marks)
                return columns if marks == self.marks else None
        return None

    @property
    def _has_floats(self) -> bool:
        return bool(self.layout.values) and (self.kind == "float" or "float" in self.marks)

    @property
    def _has_points(self) -> bool:
        return self.layout.decimal == "." or "point" in self.marks

    def _parse_plain(self, data: bytes, layout: TextLayout) -> list[Array] | None:
        """Parse lines of plain integers in a compiled loop, and return an array for each axis and then the values.

        The last column may be floats. Return None if the lines hold anything else.
        """
        has_floats = self._has_floats
        if layout.blank or layout.constants or (has_floats and list(layout.values) != [layout.width - 1]):
            return None
        if len(layout.values) > 1 or (has_floats and layout.width - 1 in layout.axes):
            return None
        if has_floats and not self._has_points:
            if b"." in data:  # The general path has to record or refuse the first point.
                return None
            if (layout.decimal or "comma" in self.marks) and layout.delimiter != ",":
                data = data.replace(b",", b".")
        chars = np.frombuffer(data if data.endswith((b"\n", b"\r")) else data + b"\n", np.uint8)
        maximum = len(chars) // (2 * layout.width)
        integers = np.empty((layout.width - has_floats, maximum), np.int64)
        cells, ends = np.empty(len(chars) * has_floats, np.uint8), np.empty((maximum + 1) * has_floats, np.int32)
        ends[:1] = 0
        if (count := _kernels.split_lines(chars, ord(layout.delimiter), integers, cells, ends)) < 0:
            return None
        columns = list(integers[:, :count])
        if has_floats:
            strings = pa.StringArray.from_buffers(count, pa.py_buffer(ends), pa.py_buffer(cells))
            if (values := cast(strings, pa.float64())) is None:
                return None
            columns.append(values)
        return [columns[position] for position in (*layout.axes, *layout.values)]

    def _parse_irregular(self, offset: int, text: str, layout: TextLayout) -> list[Array]:
        rows = TextRows(text, layout)
        with self._reporting(offset, rows.lines.__getitem__) as marks:
            rows.check_widths()
            return self._numbers(rows.cells, len(rows.lines), marks) if len(rows.lines) else []

    @contextmanager
    def _reporting(self, offset: int, line_of: Callable[[int], Any]) -> Iterator[dict[str, Any]]:
        """Give a context for parsing the chunk at the byte `offset`, which adds the file and the line to errors.

        It yields a dict for features of the text, such as a decimal comma, with their first rows. On exit, the line of
        each new one is recorded. `line_of` maps a row to its line in the chunk.
        """
        marks: dict[str, Any] = dict(self.marks)
        try:
            yield marks
        except BrokenRow as broken:
            problem, error = broken.problem, FileCoordinateError if broken.is_axis else FormatError
            if offset == self.layout.start and not broken.row and 0 in self.layout.names:
                problem += " If the line is a title or a header, give skip_rows= or header=."
            raise error(f"{self.text.where(Place(offset, int(line_of(broken.row))))}: {problem}") from None
        self.marks |= {mark: Place(offset, int(line_of(marks[mark]))) for mark in marks.keys() - self.marks.keys()}

    def _numbers(self, strings: Callable[[int], Any], count: int, marks: dict[str, Any]) -> list[Array]:
        """Convert `count` rows of text to an array of indices for each axis, followed by the values if there are any.

        `strings` gives the cells of the column at a position. Features of the text, such as a decimal comma, are added
        to `marks`.
        """
        layout = self.layout

        def cells(position: int, axis: int | None = None) -> Cells:
            constant = layout.constants.get(position)
            column = strings(position) if constant is None else pa.repeat(constant, count, arrow.POOL)
            return Cells(column, layout, marks, axis, layout.names[position] if layout.names else None)

        axes = [cells(position, axis).whole() for axis, position in enumerate(layout.axes)]
        if (axis := self._outside(axes)) is not None:
            self._refuse_outside(cells(layout.axes[axis], axis), axes[axis], axis)
        values = [
            cells(position).values("float" if len(layout.values) == 2 else self.kind) for position in layout.values
        ]
        if len(values) == 2:
            values = [np.stack(values, axis=1).view(np.complex128).ravel()]
        return [axis.astype(np.int64, copy=False) for axis in axes] + values

    def _limits(self, axis: int) -> tuple[int, int]:
        if self.is_unbounded:
            return -MAX_AXIS_SIZE, MAX_AXIS_SIZE
        size = MAX_AXIS_SIZE if self.shape is None else self.shape[axis]
        return (0, size) if self.bases is None else (self.bases[axis], self.bases[axis] + size - 1)

    def _outside(self, columns: Sequence[Array]) -> int | None:
        """Return the first axis on which the parsed `columns` have an index outside the allowed range, or None.

        Also store the least and the greatest index of each axis in `extent`.
        """
        axes = columns[: len(self.layout.axes)]
        self.extent = [int(axis.min()) for axis in axes], [int(axis.max()) for axis in axes]
        for axis, (least, greatest) in enumerate(zip(*self.extent, strict=True)):
            low, high = self._limits(axis)
            if least < low or greatest > high:
                return axis
        return None

    def _refuse_outside(self, cells: Cells, indices: Array, axis: int) -> None:
        low, high = self._limits(axis)
        wrong = (indices < low) | (indices > high)
        if (index := indices[wrong.argmax()]) < low:
            problem = "but indices are never negative. Correct or remove the line."
            problem = problem if index else "but indices start at 1. If the file is 0-based, give index_base=0."
        else:
            size = MAX_AXIS_SIZE if self.shape is None else self.shape[axis]
            problem = f"outside an axis of size {size}. Check the line against the shape and index_base=."
        cells.refuse(wrong, problem)


def value_type(parsers: Sequence[Parser]) -> np.dtype[Any]:
    """Return the NumPy type that holds the values of some text files, from what their parsers saw in all their rows."""
    marks = {mark: partial(each.text.where, place) for each in parsers[::-1] for mark, place in each.marks.items()}
    is_complex = any(len(parser.layout.values) == 2 for parser in parsers)
    dtype = number_type(marks, is_complex or parsers[0].kind == "float", 'dtype="float64"')
    return np.dtype(np.complex128) if is_complex else dtype
