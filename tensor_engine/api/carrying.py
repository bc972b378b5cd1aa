"""Taking the other matrices of an AnnData file along into a copy that has only some of its cells and genes."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tensor_engine.api import reading
from tensor_engine.api.origins import origins
from tensor_engine.api.sparse import build
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.api.streams import gather
from tensor_engine.errors import FormatError
from tensor_engine.formats import anndata, groups, tree_columns
from tensor_engine.formats.entries import Decoded
from tensor_engine.formats.vector_sinks import TreeSink, encoding
from tensor_engine.ingest import ReaderIntake
from tensor_engine.labels import Axis
from tensor_engine.model import Array, KeySpace
from tensor_engine.notes import warn
from tensor_engine.runtime import Engine
from tensor_engine.sources import DenseTensor
from tensor_engine.storage import Location, StorageOptions, as_file, zarr_store
from tensor_engine.storage.damage import decoding
from tensor_engine.tensor import BuildOptions, Destination

#: Which of the matrix's axes the leading axes of each folder's members are.
_FOLDERS = {"layers": (0, 1), "obsm": (0,), "varm": (1,), "obsp": (0, 0), "varp": (1, 1)}


class Carried:
    """It is checked against the tensor when it is made, before anything is written."""

    def __init__(self, source: Location, options: StorageOptions, tensor: SparseTensor, engine: Engine) -> None:
        self._tree, self._axes, self._engine = reading.open_tree(source, options), tensor._axes, engine
        self._source, self._options, self._positions, self._sizes = source, options, [], []
        for axis, frame in zip(tensor._axes, ("obs", "var"), strict=True):
            with decoding(self._tree.label):
                theirs = tree_columns.read_frame(self._tree, frame, frame, None, engine)
            self._positions.append(origins(axis, theirs, f"{self._tree.label}/{frame}", engine.memory))
            self._sizes.append(theirs.labels.length if theirs.labels else 0)
        #: The paths of the members that are carried, each with its form, and of those that are not.
        self.forms: dict[str, str] = {}
        self._left = [name for name in ("raw", "uns") if name in self._tree and self._tree.children(name)]
        for folder in (folder for folder in _FOLDERS if folder in self._tree):
            for path in (f"{folder}/{name}" for name in self._tree.children(folder)):
                if form := self._form(path):
                    self.forms[path] = form
                else:
                    self._left.append(path)

    def _form(self, path: str) -> str | None:
        """Return "dataframe", the layout of a matrix, or None for a member that cannot be carried."""
        if (kind := self._tree.attributes(path).get("encoding-type")) == "dataframe":
            return "dataframe"
        return None if kind in ("string-array", "rec-array") else anndata.layout_of(self._tree, path)

    def reads_zarr_at(self, location: Location) -> bool:
        if not isinstance(self._tree, groups.ZarrTree):
            return False
        places = self._source, location
        if all(isinstance(each, str | os.PathLike) for each in places):
            return len({str(as_file(each)).rstrip("/") for each in places}) == 1
        return zarr_store(self._source, self._options) == zarr_store(location, self._options)

    def _check(self, path: str, shape: Sequence[int], axes: Sequence[int]) -> None:
        if list(shape[: len(axes)]) != [self._sizes[axis] for axis in axes]:
            raise FormatError(f"{self._tree.label}/{path} has the shape {shape}, which does not fit obs and var.")

    def _sparse(self, sink: TreeSink, path: str, axes: Sequence[int]) -> None:
        with decoding(self._tree.label):
            entries = anndata.read_matrix(self._tree, path, None)
        self._check(path, entries.shape, axes)
        intake = ReaderIntake(Decoded(entries.reader, self._tree.label), KeySpace(entries.shape))
        whole = build(intake, BuildOptions(), Destination(self._engine))
        anndata.write_matrix(
            sink, path, whole.sel(dict(enumerate(self._positions[axis] for axis in axes))), self._engine
        )

    def _rows(self, source: Any, axes: Sequence[int]) -> Iterator[Array]:
        for rows in gather(DenseTensor(source), self._positions[axes[0]][:, None], axes=[0], engine=self._engine):
            yield rows.take(self._positions[axes[1]], axis=1) if axes[1:] else rows

    def _dense(self, sink: TreeSink, path: str, axes: Sequence[int]) -> None:
        source = self._tree.source(path)
        self._check(path, source.shape, axes)
        shape = [*(len(self._positions[axis]) for axis in axes), *source.shape[len(axes) :]]
        target, start = sink.create(path, shape, source.dtype), 0
        for rows in self._rows(source, axes) if math.prod(shape) else ():
            target[start : (start := start + len(rows))] = rows
        sink.describe(path, encoding("array", "0.2.0"))

    def _frame(self, sink: TreeSink, path: str, axis: int) -> None:
        with decoding(self._tree.label):
            theirs = tree_columns.read_frame(self._tree, path, path, self._sizes[axis], self._engine)
        ours = Axis(path, self._axes[axis].labels, theirs.taken(self._positions[axis]).annotations)
        tree_columns.write_frame(sink, path, ours, len(self._positions[axis]), self._engine.memory)

    def write(self, sink: TreeSink) -> None:
        for folder in _FOLDERS:
            sink.describe(folder, encoding("dict"))
        for path, form in self.forms.items():
            axes = _FOLDERS[path.partition("/")[0]]
            if form == "dataframe":
                self._frame(sink, path, axes[0])
            else:
                (self._dense if form == "dense" else self._sparse)(sink, path, axes)
        if self._left:
            warn(f"These parts of {self._tree.label} are not carried along: {', '.join(self._left)}.")
