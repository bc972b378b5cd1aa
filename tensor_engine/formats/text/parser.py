"""From chunks of lines to columns of numbers.

A chunk takes the first of three ways that can read it: a kernel for plain lines, Arrow's CSV reader for regular ones,
and `Cells` for the rest. Only the last reports errors, and the others take nothing that it would read differently.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.errors import FormatError
from tensor_engine.formats import arrow
from tensor_engine.formats.text.cells import EXACT, SETTLE, Cells
from tensor_engine.formats.text.layout import SPACES, Layout
from tensor_engine.formats.text.source import Place, Text
from tensor_engine.keys import Array, LazyModule
from tensor_engine.keys.space import MAX_AXIS_SIZE

#: How values are read. "inferred" are integers if all are written so, and otherwise floats.
Kind: TypeAlias = Literal["inferred", "integer", "float"]

_CHUNK = 2**8, 2**19  # the least and the most bytes that are parsed at once
_EXPANSION = 48  # the memory that parsing an irregular chunk of short cells takes, in sizes of the chunk
_TABS = bytes.maketrans(b"\t", b" ")

_kernels = LazyModule("tensor_engine.formats.text.plain_kernels")


def chunk_bytes(memory: int) -> int:
    return min(max(memory // _EXPANSION, _CHUNK[0]), _CHUNK[1])


def _squeezed(data: bytes) -> bytes:
    """With one space between cells, and none around them."""
    chars = np.frombuffer(b"\n" + data.translate(_TABS) + b"\n", np.uint8)
    chars = chars[1:][(chars[1:] != 32) | (chars[:-1] > 32)]
    return chars[:-1][(chars[:-1] != 32) | (chars[1:] > 32)].tobytes()


@dataclass(frozen=True)
class Span:
    """The lines of a text that begin in a range of bytes. They are in `data` if the driver had to read them."""

    start: int
    stop: int | None = None
    data: Sequence[tuple[int, bytes]] | None = None


@dataclass
class Parser:
    """Reads one text's rows. A task works with a copy, which learns from each chunk what to try first on the next."""

    text: Text
    layout: Layout
    kind: Kind
    #: Each axis's first index, or None while that is unknown, and its size.
    bases: Sequence[int] | None = None
    shape: Sequence[int] | None = None
    #: The first place of each way of writing values that bears on the whole file.
    marks: dict[str, Place] = field(default_factory=dict)
    #: The least and the greatest index of each axis in the latest chunk.
    extent: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    _float_axes: bool = False

    def primed(self) -> "Parser":
        """Having seen the first rows."""
        for offset, data in self.text.chunks(2**12, self.layout.start):
            self._parse(offset, data)
            break
        return self

    def copy(self) -> "Parser":
        return replace(self, marks=copy.copy(self.marks))

    def spans(self, nbytes: int) -> Iterator[Span]:
        """Those that tasks can read for themselves."""
        if not self.text.is_seekable:
            yield Span(self.layout.start)
            return
        for start in range(self.layout.start, self.text.size, nbytes):
            yield Span(start, min(start + nbytes, self.text.size))

    def read(self, span: Span, size: int) -> Iterator[list[Array]]:
        """The indices as they are written, and then the values, of about `size` bytes at a time."""
        text, start, stop = self.text, span.start, span.stop
        if span.data is None and stop is not None:
            start, stop = start if start == self.layout.start else text.line_start(start), text.line_start(stop)
        for offset, data in text.chunks(size, start, stop) if span.data is None else span.data:
            if columns := self._parse(offset, data):
                yield columns

    def _parse(self, offset: int, data: bytes) -> list[Array]:
        columns = self._regular(data)
        if columns is None or (len(columns[0]) and self._outside(columns) is not None):
            columns = self._irregular(offset, data)
        if not len(columns[0]):
            return []
        if self.layout.values and columns[-1].dtype.kind == "i" and b"-" in data and columns[-1].min() < 0:
            self._note("negative", Place(offset))
        if len(self.layout.values) == 2:
            values = np.empty(len(columns[0]), np.complex128)
            values.imag, values.real = columns.pop(), columns.pop()
            columns.append(values)
        return columns

    def _note(self, mark: str, place: Place) -> None:
        self.marks.setdefault(mark, place)

    def _limits(self, axis: int) -> tuple[int, int]:
        size = MAX_AXIS_SIZE if self.shape is None else self.shape[axis]
        return (0, size) if self.bases is None else (self.bases[axis], self.bases[axis] + size - 1)

    def _outside(self, columns: Sequence[Array]) -> int | None:
        """The first axis that has an index out of range."""
        axes = columns[: len(self.layout.axes)]
        self.extent = [int(axis.min()) for axis in axes], [int(axis.max()) for axis in axes]
        for axis, (least, greatest) in enumerate(zip(*self.extent, strict=True)):
            low, high = self._limits(axis)
            if least < low or greatest > high:
                return axis
        return None

    @property
    def _has_floats(self) -> bool:
        return self.kind == "float" or "float" in self.marks or len(self.layout.values) == 2

    def _regular(self, data: bytes) -> list[Array] | None:
        """None unless the chunk is regular, and written in no way that has yet to be noted."""
        layout = self.layout
        used = {*layout.axes, *layout.values}
        decimal = layout.decimal or ("," if "comma" in self.marks else ".")
        is_noted = layout.decimal or decimal == "," or "point" in self.marks
        if layout.values and self._has_floats and not is_noted and b"." in data:
            return None
        if decimal == "." and (columns := self._plain(data)):
            return columns
        if (b"x" in data or b"X" in data) and (b"0x" in data or b"0X" in data):  # Arrow takes hexadecimal
            return None
        if 0 not in used and not layout.labelled and any(mark in data for mark in (b"#", b"%", b"//", b"`")):
            return None
        if layout.delimiter != SPACES:
            return self._with_any_axes(data, layout.delimiter, decimal)
        if len(used) < layout.width and b"#" in data:
            return None
        return self._with_any_axes(_squeezed(data), " ", decimal)

    def _plain(self, data: bytes) -> list[Array] | None:
        """For rows with no cells but indices in plain digits and then at most one for the value."""
        layout = self.layout
        order = [*layout.axes, *layout.values]
        if sorted(layout.axes) + order[len(layout.axes) :] != list(range(layout.width)) or len(layout.values) > 1:
            return None
        chars = np.frombuffer(data if data.endswith((b"\n", b"\r")) else data + b"\n", np.uint8)
        has_text, most = bool(layout.values) and self._has_floats, len(chars) // (2 * layout.width)
        integers = np.empty((layout.width - has_text, most), np.int64)
        cells, ends = np.empty(len(chars) * has_text, np.uint8), np.empty((most + 1) * has_text, np.int32)
        ends[:1] = 0
        if (count := _kernels.split_lines(chars, ord(layout.delimiter), integers, cells, ends)) < 0:
            return None
        columns = list(integers[:, :count])
        if has_text:
            strings = pa.StringArray.from_buffers(count, pa.py_buffer(ends), pa.py_buffer(cells))
            try:
                columns.append(arrow.compute.cast(strings, pa.float64()).to_numpy())
            except pa.ArrowInvalid:
                return None
        return [columns[position] for position in order]

    def _with_any_axes(self, data: bytes, delimiter: str, decimal: str) -> list[Array] | None:
        if not self._float_axes and (columns := self._arrow(data, delimiter, decimal, pa.int64())):
            return columns
        if not self.layout.decimal and (delimiter == ";" or decimal == ","):  # where 1.000 or 1,000 is in doubt
            return None
        columns, count = self._arrow(data, delimiter, decimal, pa.float64()), len(self.layout.axes)
        self._float_axes = columns is not None and all(
            ((np.abs(axis) < EXACT) & (axis == np.trunc(axis))).all() for axis in columns[:count]
        )
        if columns is None or not self._float_axes:
            return None
        return [axis.astype(np.int64) for axis in columns[:count]] + columns[count:]

    def _arrow(self, data: bytes, delimiter: str, decimal: str, axis_type: Any) -> list[Array] | None:
        layout = self.layout
        length = layout.width + layout.padding
        types = dict.fromkeys([*layout.blank, *range(layout.width, length)], pa.null())
        types |= dict.fromkeys(layout.values, pa.float64() if self._has_floats else pa.int64())
        types |= dict.fromkeys(layout.axes, axis_type)
        is_quoted = layout.delimiter != SPACES and b'"' in data
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(length)))
                ),
                csv.ParseOptions(delimiter=delimiter, quote_char=is_quoted and '"'),
                csv.ConvertOptions(
                    column_types={str(position): kind for position, kind in types.items()},
                    include_columns=list(map(str, types)),
                    null_values=[""] if layout.blank or layout.padding else [],
                    decimal_point=decimal,
                ),
                memory_pool=arrow.POOL,
            )
        except pa.ArrowInvalid:
            return None
        if is_quoted and len(table) != data.count(b"\n") + (not data.endswith(b"\n")):  # a quote took in a line end
            return None
        columns = [table.column(str(position)) for position in (*layout.axes, *layout.values)]
        return None if any(column.null_count for column in columns) else [column.to_numpy() for column in columns]

    def _irregular(self, offset: int, data: bytes) -> list[Array]:
        layout = self.layout
        try:
            return self._by_cells(layout, offset, data)
        except FormatError as error:
            if layout.delimiter != "\t" or len({*layout.axes, *layout.values}) < layout.width:
                raise
            try:  # spaces in place of some tabs
                return self._by_cells(replace(layout, delimiter=SPACES), offset, data)
            except FormatError:
                raise error from None

    def _by_cells(self, layout: Layout, offset: int, data: bytes) -> list[Array]:
        cells = Cells(self.text, layout, offset, data, self._note)
        if not len(cells):
            return [np.empty(0)]
        columns = [cells.whole(position) for position in layout.axes]
        if (axis := self._outside(columns)) is not None:
            low, high = self._limits(axis)
            wrong = (columns[axis] < low) | (columns[axis] > high)
            if (index := columns[axis][wrong.argmax()]) < low:
                problem = "but indices are never negative. Correct or remove the line."
                problem = problem if index else "but indices start at 1. If the file is 0-based, give index_base=0."
            else:
                size = MAX_AXIS_SIZE if self.shape is None else self.shape[axis]
                problem = f"outside an axis of size {size}. Check the line against the shape and index_base=."
            cells.refuse(layout.axes[axis], wrong, problem)
        read = cells.floats if self._has_floats else cells.whole if self.kind == "integer" else cells.inferred
        values = [read(position) for position in layout.values]
        if self.kind == "integer" and values and values[0].dtype.kind == "u":
            self._note("unsigned", cells.place(int(values[0].argmax())))
        return [axis.astype(np.int64, copy=False) for axis in columns] + values


def value_type(parsers: Sequence[Parser]) -> np.dtype[Any]:
    """The type of the values of whole texts, once their parsers have all their marks."""
    first: dict[str, Parser] = {}
    for parser in parsers:
        first = dict.fromkeys(parser.marks, parser) | first

    def where(mark: str) -> str:
        return first[mark].text.where(first[mark].marks[mark])

    if "comma" in first and "point" in first:
        raise FormatError(
            f"{where('comma')}: the value has a comma, but that of {where('point')} has a point. {SETTLE}"
        )
    for mark in "comma", "point":
        if (doubt := f"doubtful {mark}") in first and mark not in first:
            raise FormatError(f"{where(doubt)}: the {mark} in the value may be a thousands separator. {SETTLE}")
    if any(len(parser.layout.values) == 2 for parser in parsers):
        return np.dtype(np.complex128)
    if "float" in first or parsers[0].kind == "float":
        return np.dtype(np.float64)
    if "huge" in first or ("unsigned" in first and "negative" in first):
        raise FormatError(
            f"{where('huge' if 'huge' in first else 'unsigned')}: the value is an integer that int64 cannot hold. "
            'To read the values as floats, give dtype="float64".'
        )
    return np.dtype(np.uint64 if "unsigned" in first else np.int64)
