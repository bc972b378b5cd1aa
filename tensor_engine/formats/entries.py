"""The options that a format's reader is given, and the entries that it returns."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from tensor_engine.errors import FileCoordinateError, FormatError
from tensor_engine.ingest import ColumnReader, Columns, LooseArrayReader
from tensor_engine.labels import Axis
from tensor_engine.model import MAX_AXES, MAX_AXIS_SIZE, Array, KeySpace
from tensor_engine.storage.damage import decoding
from tensor_engine.tables.options import TextOptions

Symmetry: TypeAlias = Literal["symmetric", "skew", "hermitian"]
_OPTIONS = "index_base", "columns", "value_column", "key", "delimiter", "decimal", "header", "skip_rows", "encoding"


@dataclass(frozen=True)
class Request(TextOptions):
    """The caller's options for reading a file. None means that the file decides."""

    shape: tuple[int, ...] | None = None
    index_base: int | tuple[int, ...] | None = None
    columns: Sequence[Any] | None = None
    value_column: Any = None
    key: str | None = None
    #: The values will be stored as this type.
    dtype: np.dtype[Any] | None = None
    fill_value: Any = None
    #: `labels` says whether to read the file's names, and `var_names` is the column of var that labels the genes.
    labels: bool = False
    var_names: str | None = None
    #: If a table holds coordinates into a source with named dimensions, these are the ones that its columns index.
    dims: tuple[str, ...] | None = None
    #: This says whether those coordinates may lie outside the source.
    is_unbounded: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        bases = self.index_base if isinstance(self.index_base, tuple) else (self.index_base or 0,)
        if not all(base in (0, 1) for base in bases):
            raise ValueError(f"index_base must be 0, 1, or one of those per axis; got {self.index_base!r}.")
        if not isinstance(self.labels, bool | np.bool_):
            raise TypeError(
                f"labels must be True or False; got {self.labels!r:.80}. To attach labels of your own, call "
                "with_labels on the result."
            )
        if self.var_names is not None and not self.labels:
            raise ValueError("var_names= picks the genes' labels, so it needs labels=True.")

    @property
    def picks_columns(self) -> bool:
        return self.columns is not None or self.value_column is not None

    def allow(self, what: str, *names: str) -> None:
        """Raise ValueError if a format-specific option other than `names` was given. `what` names the format."""
        for name in _OPTIONS:
            if name not in names and getattr(self, name) is not None:
                raise ValueError(f"{name}= has no meaning for {what}. Leave it out.")

    def bases(self, ndim: int) -> tuple[int, ...] | None:
        """Return the number, 0 or 1, from which each of `ndim` axes counts, or None without an `index_base`."""
        if not isinstance(self.index_base, tuple):
            return None if self.index_base is None else (int(self.index_base),) * ndim
        if len(self.index_base) != ndim:
            raise ValueError(
                f"index_base has {len(self.index_base)} items, but the file has {ndim} axes. Give one number, or one "
                "for each axis."
            )
        return tuple(map(int, self.index_base))

    def check_rank(self, ndim: int, label: object) -> None:
        if self.shape is not None and len(self.shape) != ndim:
            raise FileCoordinateError(f"{label} has {ndim} axes, but shape= has {len(self.shape)}. Correct shape=.")


@dataclass(frozen=True)
class Entries:
    """The content of a file: its shape, and a reader of its 0-based coordinates and values in any order."""

    reader: ColumnReader
    shape: tuple[int, ...]
    #: The fill value is None unless the file states one.
    fill: Any = None
    #: The axes are empty unless labels were asked for and the file has some.
    axes: Sequence[Axis] = ()


def named_axes(names: Sequence[Any], request: Request) -> list[Axis]:
    """Return an `Axis` for each of `names`, the headings of a table's coordinate columns.

    Return an empty list if labels were not asked for, or if any heading is missing or is just the default "dim_N".
    """
    own = [name for place, name in enumerate(names) if isinstance(name, str) and name not in ("", f"dim_{place}")]
    return list(map(Axis, own)) if request.labels and len(own) == len(names) else []


def no_entries(shape: tuple[int, ...]) -> Entries:
    reader = LooseArrayReader([np.empty(0)])
    reader.dtype = np.dtype(np.float64)
    return Entries(reader, shape)


def declared_shape(sizes: Any, where: object) -> tuple[int, ...]:
    """Check the sizes that a file states, and return them as a shape. `where` names the file in the error."""
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        shape = ()
    if not 1 <= len(shape) <= MAX_AXES or not all(0 <= size <= MAX_AXIS_SIZE for size in shape):
        raise FormatError(
            f"{where}: the shape is {str(sizes)[:200]}, but a tensor has 1 to {MAX_AXES} axes of 0 to 2**63 - 1 "
            "cells. Correct the file."
        )
    return shape


def mirrored(symmetry: Symmetry, label: str, columns: list[Array]) -> list[Array]:
    """Take ``[rows, columns, values]`` of a matrix, and return them with (j, i) added after each off-diagonal (i, j).

    The added value is negated if `symmetry` is "skew", and conjugated if it is "hermitian". `label` names the file in
    errors.
    """
    rows, across, values = columns
    copies = 1 + (rows != across)
    second = (copies.cumsum() - 1)[copies == 2]
    rows, across, values = (column.astype(np.int64) if i < 2 else column for i, column in enumerate(columns))
    rows, across, values = rows.repeat(copies), across.repeat(copies), values.repeat(copies)
    rows[second], across[second] = across[second], rows[second]
    if symmetry == "hermitian" and values.dtype.kind == "c":
        values[second] = values[second].conj()
    elif symmetry == "skew":
        kind, images = values.dtype.kind, values[second]
        if (kind in "bu" and images.any()) or (kind == "i" and (images == np.iinfo(values.dtype).min).any()):
            raise FormatError(
                f"{label} is skew-symmetric, but {values.dtype} cannot hold the negative of a value. Write the file "
                "again with a wider, signed type."
            )
        values[second] = images if kind in "bu" else -images
    return [rows, across, values]


def _decoded(label: str, read: Callable[[int], Iterator[list[Array]]], batch: int) -> Iterator[list[Array]]:
    with decoding(label):
        yield from read(batch)


class Decoded(ColumnReader):
    """A wrapper of a reader that turns errors about unreadable data into a FormatError naming `label`."""

    def __init__(self, reader: ColumnReader, label: str) -> None:
        self._reader, self._label = reader, label
        self.count, self.dtype, self.need = reader.count, reader.dtype, reader.need
        self.is_often_sorted, self.compressed_rows = reader.is_often_sorted, reader.compressed_rows
        self.transposed = reader.transposed and Decoded(reader.transposed, label)

    def for_keys(self, space: KeySpace) -> ColumnReader:
        return Decoded(self._reader.for_keys(space), self._label)

    def partitions(self, length: int) -> Iterator[Columns]:
        for partition in self._reader.partitions(length):
            yield replace(partition, read=partial(_decoded, self._label, partition.read), label=self._label)
