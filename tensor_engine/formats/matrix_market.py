"""Reads and writes Matrix Market files, including their vectors and taco's tensors."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.formats.entries import Entries, Request, Symmetry, declared_shape, mirrored
from tensor_engine.formats.text import reading
from tensor_engine.formats.text.spool import SpoolReader, TextSpool, rebased
from tensor_engine.formats.text.writing import write_lines
from tensor_engine.model import Array, differs
from tensor_engine.notes import warn
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.tables.text.cells import Kind
from tensor_engine.tables.text.layout import EMPTY_ROW, NUMBER, SPACES, TextLayout, content, is_comment, split
from tensor_engine.tables.text.lines import Line, Place, Text
from tensor_engine.tables.text.parser import Parser
from tensor_engine.tensor import BaseTensor

_BANNER = re.compile(r"\s*%+\s*MatrixMarket\S*", re.IGNORECASE)
_RANKS = {"matrix": 2, "vector": 1, "tensor": None}
#: For each field, this says how its numbers are read, and how many of them make a value.
_FIELDS: dict[str, tuple[Kind, int]] = {
    "real": ("float", 1),
    "integer": ("integer", 1),
    "unsigned-integer": ("integer", 1),
    "complex": ("float", 2),
    "pattern": ("float", 0),
}
_SYMMETRIES: dict[str, Symmetry | None] = {
    "general": None,
    "symmetric": "symmetric",
    "skew-symmetric": "skew",
    "hermitian": "hermitian",
}
#: Older readers accept these words, so some writers use them.
_SYNONYMS = {
    **dict.fromkeys(("double", "float"), "real"),
    **dict.fromkeys(("asymmetric", "unsymmetric", "nonsymmetric"), "general"),
    **{"int": "integer", "skew": "skew-symmetric", "sparse": "coordinate", "dense": "array"},
}


def _banner(text: Text) -> Line | None:
    """Return the %%MatrixMarket line, which may come after other comments, or None if there is none."""
    top = itertools.takewhile(lambda line: is_comment(line.text) or re.match(EMPTY_ROW, line.text), text.lines())
    return next((line for line in top if _BANNER.match(line.text)), None)


def recognises(text: Text, request: Request) -> bool:
    return _banner(text) is not None


def _implied_keywords(text: Text) -> list[str]:
    """Infer the four keywords of a missing banner from the first lines. The field is "" if only the values can tell."""
    lines = list(itertools.islice(content(text.lines()), 100))
    sizes, *rows = [split(line.text, SPACES) for line in lines] or [[]]
    ndim, width = len(sizes) - 1, len(rows[0]) if rows else len(sizes)
    points = [[int(cell) for cell in row[:ndim]] for row in rows if "".join(row[:ndim]).isdecimal()]
    is_array = width == 1 < len(sizes)
    if not "".join(sizes).isdecimal() or not (
        is_array or all(index <= int(size) for point in points for index, size in zip(point, sizes, strict=False))
    ):
        # Below a title may come the size, which a table would take for an entry.
        advice = "If it is a title or a header, remove it or start it with %."
        if sizes and all(map(NUMBER.fullmatch, sizes)):
            advice = "Correct it. Only if it is an entry itself, read the file as a table with format='tns'."
        raise text.error(
            Place(lines[0].offset if lines else 0),
            f"there is no %%MatrixMarket banner, and the line does not give the size of the entries below it. {advice}",
        )
    if is_array:
        return ["tensor", "array", "", "general"]
    if ndim == 2 and sizes[0] == sizes[1] and len(points) > 9 and {(i > j) - (i < j) for i, j in points} - {0} == {1}:
        warn(
            f"{text} has no %%MatrixMarket banner, and is read as a general matrix, though it starts as a lower "
            "triangle. If it is symmetric, add a banner that says so."
        )
    return ["tensor", "coordinate", {0: "pattern", 2: "complex"}.get(width - ndim, ""), "general"]


def _keywords(text: Text) -> list[str]:
    """Return the four keywords of a file's banner: the object, the format, the field and the symmetry."""
    if (banner := _banner(text)) is None:
        return _implied_keywords(text)
    words = re.findall(r"[^\s,;%]+", _BANNER.sub("", banner.text).lower().replace("_", "-"))
    words = [_SYNONYMS.get(word, word) for word in words]
    words += ["general"] * (len(words) == 3)
    words += [""] * (4 - len(words))
    allowed: list[Collection[str]] = [_RANKS, ("coordinate", "array"), _FIELDS, _SYMMETRIES]
    for word, choices in zip(words[:4], allowed, strict=True):
        if word not in choices:
            raise text.error(
                Place(banner.offset),
                f"the banner has {word[:40]!r} in place of one of {', '.join(choices)}. Correct it.",
            )
    if words[1:3] == ["array", "pattern"]:
        raise text.error(Place(banner.offset), "an array cannot be a pattern. Correct the banner.")
    return words[:4]


@dataclass(frozen=True)
class _ColumnsToEntries:
    """Turns the parsed columns of a file into 0-based entries, with the mirror images that its symmetry implies."""

    label: str
    shape: Sequence[int]
    dtype: np.dtype[Any]
    symmetry: Symmetry | None
    #: This is None for a dense array, whose cells are kept where they differ from `fill`.
    bases: Sequence[int] | None
    fill: Any

    def __call__(self, start: int, columns: list[Array]) -> list[Array]:
        if self.bases is None:
            columns = [*self._cells(np.arange(start, start + len(columns[0]))), columns[0].astype(self.dtype)]
        else:
            columns = rebased(self.bases, self.dtype, start, columns)
        if self.symmetry:
            columns = mirrored(self.symmetry, self.label, columns)
        if self.bases is None:
            kept = np.flatnonzero(differs(columns[-1], self.fill))
            columns = [column[kept] for column in columns]
        return columns

    def _cells(self, positions: Array) -> Sequence[Array]:
        """Return the coordinates of a dense array's values at these positions in the file.

        The values come column by column, and with a symmetry they cover only the lower triangle.
        """
        if not self.symmetry:
            return np.unravel_index(positions, self.shape, order="F")
        below = int(self.symmetry == "skew")
        lengths = np.arange(self.shape[0] - below, 0, -1)
        starts = lengths.cumsum() - lengths
        across = starts.searchsorted(positions, "right") - 1
        return positions - starts[across] + across + below, across


def read(text: Text, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    request.allow("Matrix Market", "index_base", "decimal")
    kind, form, field, structure = _keywords(text)
    numbers, width = _FIELDS.get(field, (reading.undeclared_kind(request), 1))
    if reading.undeclared_kind(request) == "float":  # Some aligners declare integers and write fractions.
        numbers = "float"
    symmetry, is_array = _SYMMETRIES[structure], form == "array"
    line = next(content(text.lines()), None)
    what = "the size of each axis" + " and the number of entries" * (not is_array)
    sizes = reading.whole_numbers(text, line, what)
    assert line
    count = 0 if is_array else sizes.pop()
    if _RANKS[kind] not in (None, len(sizes)):
        raise text.error(Place(line.offset), f"expected {what} of a {kind}, but found {line.text[:80]!r}. Correct it.")
    shape = declared_shape(sizes, text.where(Place(line.offset)))
    if symmetry and (len(shape) != 2 or shape[0] != shape[1]):
        raise text.error(
            Place(line.offset), f"only a square matrix can be {structure}. Correct the size or the banner."
        )
    if is_array:
        count = shape[0] * (shape[0] + (-1 if symmetry == "skew" else 1)) // 2 if symmetry else math.prod(shape)
        if symmetry == "skew" and request.fill_value not in (None, 0):
            raise ValueError("A skew-symmetric array leaves out its diagonal of zeros. Leave fill_value out.")
    ndim = 0 if is_array else len(shape)
    reading.check_room(text, line, count, ndim + width)
    limits, bases = reading.common_shape(request, shape, text), request.bases(ndim) or (1,) * ndim
    line_bytes = reading.line_bytes(text, count, ndim + width)
    values = range(ndim, ndim + width)
    layout = TextLayout(line.end, SPACES, ndim + width, range(ndim), values, request.decimal, line_bytes=line_bytes)
    spool = TextSpool(engine, area, [Parser(text, layout, numbers, bases, limits).primed()])
    reading.check_count(text, line, count, spool)
    dtype = spool.dtype
    if field == "unsigned-integer" and numbers == "integer" and "negative" not in spool.marks:
        dtype = np.dtype(np.uint64)
    fill = 0 if request.fill_value is None else request.fill_value
    finish = _ColumnsToEntries(str(text), shape, dtype, symmetry, None if is_array else bases, fill)
    return Entries(SpoolReader(spool, finish, dtype), shape)


def write(kind: str, stream: BinaryIO, tensor: BaseTensor, engine: Engine) -> None:
    """Write a tensor in the coordinate format. `kind` is the object in the banner, "matrix" or "tensor"."""
    tensor = tensor.persist(engine=engine)  # The entries have to be counted first.
    field = {"f": "real", "c": "complex"}.get(tensor.dtype.kind, "integer")
    field = "unsigned-integer" if tensor.dtype == np.uint64 else field
    sizes = " ".join(map(str, (*tensor.shape, tensor.nnz)))
    stream.write(f"%%MatrixMarket {kind} coordinate {field} general\n{sizes}\n".encode())
    write_lines(stream, tensor, engine, " ", 1)
