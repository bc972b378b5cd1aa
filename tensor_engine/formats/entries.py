"""What a reader is asked for, and what it gives back."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from tensor_engine.errors import FileCoordinateError, FormatError
from tensor_engine.ingest import ColumnReader, Columns, LooseArrayReader
from tensor_engine.labels import Axis
from tensor_engine.model import MAX_AXES, MAX_AXIS_SIZE, Array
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
    #: The type that the values will be stored as.
    dtype: np.dtype[Any] | None = None
    fill_value: Any = None
    #: Whether to read the names that the file has, and which of AnnData's var is to label the genes.
    labels: bool = False
    var_names: str | None = None
    #: The names of the dimensions that a table's columns index, if it holds coordinates into a source that has names.
    dims: tuple[str, ...] | None = None
    #: Whether those coordinates may be off the source.
    is_unbounded: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        bases = self.index_base if isinstance(self.index_base, tuple) else (self.index_base or 0,)
        if not all(base in (0, 1) for base in bases):
            raise ValueError(f"index_base must be 0, 1, or one of those per axis; got {self.index_base!r}.")
        if not isinstance(self.labels, bool | np.bool_):
            raise TypeError(f"labels must be True or False; got {self.labels!r:.80}. Give your own to with_labels.")
        if self.var_names is not None and not self.labels:
            raise ValueError("var_names= picks the genes' labels, so it needs labels=True.")

    @property
    def picks_columns(self) -> bool:
        return self.columns is not None or self.value_column is not None

    def allow(self, what: str, *names: str) -> None:
        """Refuse the options, other than `names`, that only some formats have."""
        for name in _OPTIONS:
            if name not in names and getattr(self, name) is not None:
                raise ValueError(f"{name}= has no meaning for {what}. Leave it out.")

    def bases(self, ndim: int) -> tuple[int, ...] | None:
        if not isinstance(self.index_base, tuple):
            return None if self.index_base is None else (int(self.index_base),) * ndim
        if len(self.index_base) != ndim:
            raise ValueError(f"index_base has {len(self.index_base)} items, but the file has {ndim} axes.")
        return tuple(map(int, self.index_base))

    def check_rank(self, ndim: int, label: object) -> None:
        if self.shape is not None and len(self.shape) != ndim:
            raise FileCoordinateError(f"{label} has {ndim} axes, but shape= has {len(self.shape)}. Correct shape=.")


@dataclass(frozen=True)
class Entries:
    """A reader of 0-based coordinates and values, in any order."""

    reader: ColumnReader
    shape: tuple[int, ...]
    #: None unless the file states one.
    fill: Any = None
    #: Empty unless labels were asked for, and the file has some.
    axes: Sequence[Axis] = ()


def named_axes(names: Sequence[Any], request: Request) -> list[Axis]:
    """For the columns of a table of coordinates."""
    own = [name for place, name in enumerate(names) if isinstance(name, str) and name not in ("", f"dim_{place}")]
    return list(map(Axis, own)) if request.labels and len(own) == len(names) else []


def no_entries(shape: tuple[int, ...]) -> Entries:
    reader = LooseArrayReader([np.empty(0)])
    reader.dtype = np.dtype(np.float64)
    return Entries(reader, shape)


def declared_shape(sizes: Any, where: object) -> tuple[int, ...]:
    """The shape that a file states, checked."""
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
    """A matrix's entries, each that is off the diagonal followed by its mirror image."""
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
            raise FormatError(f"{label} is skew-symmetric, but {values.dtype} cannot hold the negative of a value.")
        values[second] = images if kind in "bu" else -images
    return [rows, across, values]


def _decoded(label: str, read: Callable[[int], Iterator[list[Array]]], batch: int) -> Iterator[list[Array]]:
    with decoding(label):
        yield from read(batch)


class Decoded(ColumnReader):
    """A reader that reads under `decoding`."""

    def __init__(self, reader: ColumnReader, label: str) -> None:
        self._reader, self._label = reader, label
        self.count, self.dtype, self.need = reader.count, reader.dtype, reader.need
        self.is_often_sorted, self.compressed_rows = reader.is_often_sorted, reader.compressed_rows
        self.transposed = reader.transposed and Decoded(reader.transposed, label)

    def partitions(self, length: int) -> Iterator[Columns]:
        for partition in self._reader.partitions(length):
            yield replace(partition, read=partial(_decoded, self._label, partition.read), label=self._label)
