"""Copying the other members of an AnnData file into a new file that has only some of its cells and genes."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from tensor_engine.api import reading
from tensor_engine.api.anndata_members import FOLDERS, MemberWriter, write_folder, write_rows, write_source, write_value
from tensor_engine.api.origins import origins
from tensor_engine.api.sparse import build
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.api.streams import gather
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats import anndata, groups, tree_columns
from tensor_engine.formats.entries import Decoded
from tensor_engine.formats.vector_sinks import TreeSink, encoding
from tensor_engine.ingest import ReaderIntake
from tensor_engine.labels import Axis
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import Engine
from tensor_engine.sources import DenseTensor
from tensor_engine.storage import Location, StorageOptions, as_file, zarr_store
from tensor_engine.storage.damage import UnsupportedError, decoding
from tensor_engine.tensor import BuildOptions, Destination


class CarriedMembers:
    """The elements, such as layers and obsm, that are copied from the AnnData file that ``carry=`` names.

    Each is held as a function that writes it. The tensor's cells and genes are found in that file when this is made,
    before anything is written.
    """

    def __init__(self, source: Location, options: StorageOptions, tensor: SparseTensor, engine: Engine) -> None:
        self._tree, self._axes, self._engine = reading.open_tree(source, options), tensor._axes, engine
        self.label = self._tree.label
        self._source, self._options, self._positions, self._sizes = source, options, [], []
        for axis, frame in zip(tensor._axes, ("obs", "var"), strict=True):
            with decoding(self._tree.label):
                theirs = tree_columns.read_frame(self._tree, frame, frame, None, engine)
            self._positions.append(origins(axis, theirs, f"{self._tree.label}/{frame}", engine.memory))
            self._sizes.append(theirs.labels.length if theirs.labels else 0)
        #: `writers` has the members that are carried, by path, and `left` has the paths of those that cannot be.
        self.writers: dict[str, MemberWriter] = {}
        self.left: list[str] = []
        for folder in (folder for folder in (*FOLDERS, "uns") if folder in self._tree):
            for path in self._members(folder):
                self._add(path, self._unstructured(path) if folder == "uns" else self._aligned(path, FOLDERS[folder]))
        if "raw" in self._tree and self._tree.children("raw"):
            self._add_raw()

    def _members(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in self._tree.children(folder)]

    def _add(self, path: str, writer: MemberWriter | None) -> None:
        if writer:
            self.writers[path] = writer
        else:
            self.left.append(path)

    def _add_raw(self) -> None:
        """Plan the copying of the AnnData file's ``raw``, which is cut to the tensor's cells but keeps its genes.

        The functions that copy its parts are added to `writers`, and the paths of what cannot be copied to `left`.
        """
        if not (matrix := self._aligned("raw/X", (0,))):
            self.left.append("raw")
            return
        self.writers["raw/X"] = partial(self._raw_matrix, matrix)
        if "raw/var" in self._tree:
            self.writers["raw/var"] = self._whole_frame
        if "raw/varm" in self._tree:
            self._add("raw/varm", self._unstructured("raw/varm"))

    def _aligned(self, path: str, axes: Sequence[int]) -> MemberWriter | None:
        """Return a function that copies the AnnData element at `path`, cut to the tensor's cells and genes.

        `axes` says which axes of the matrix its leading axes run along. Return None if it is absent or cannot be
        copied.
        """
        if path not in self._tree:
            return None
        if (kind := self._tree.attributes(path).get("encoding-type")) == "dataframe":
            return partial(self._frame, axes[0])
        layout = None if kind in ("string-array", "rec-array") else anndata.layout_of(self._tree, path)
        return partial(self._dense if layout == "dense" else self._sparse, axes) if layout else None

    def _unstructured(self, path: str) -> MemberWriter | None:
        """Return a function that copies the AnnData element at `path` unchanged, or None if part of it cannot be read.

        Arrays of numbers and sparse matrices are streamed. anndata reads and writes the other kinds, one at a time.
        """
        try:
            with decoding(f"{self._tree.label}/{path}"):
                kind, layout = self._tree.attributes(path).get("encoding-type"), anndata.layout_of(self._tree, path)
                if kind == "array":
                    with self._tree.guarded(path) as array:
                        is_streamed = bool(array.shape) and array.dtype.kind in "biufc"
                    if is_streamed:
                        return partial(write_source, self._tree.source(path), self._engine)
                if layout in ("csr", "csc"):
                    return partial(self._sparse, ())
                if not layout and kind in (None, "dict"):
                    found = {name: self._unstructured(f"{path}/{name}") for name in self._tree.children(path)}
                    writers = {name: writer for name, writer in found.items() if writer}
                    return partial(write_folder, writers) if len(writers) == len(found) else None
        except (FormatError, UnsupportedError):
            return None
        if not find_spec("anndata"):
            return None
        try:
            self._value(path)
        except Exception:  # anndata has no public class for the error about an encoding that it does not know.
            return None
        return self._copy_value

    def _value(self, path: str) -> Any:
        with self._tree.guarded(path) as node:
            return import_extra("anndata.io", "anndata").read_elem(node)

    def _copy_value(self, sink: TreeSink, path: str) -> None:
        write_value(self._value(path), sink, path)

    def reads_zarr_at(self, location: Location) -> bool:
        """Return whether the AnnData file that elements are copied from is the zarr group at `location`."""
        if not isinstance(self._tree, groups.ZarrTree):
            return False
        places = self._source, location
        if all(isinstance(each, str | os.PathLike) for each in places):
            return len({str(as_file(each)).rstrip("/") for each in places}) == 1
        return zarr_store(self._source, self._options) == zarr_store(location, self._options)

    def _check(self, path: str, shape: Sequence[int], axes: Sequence[int]) -> None:
        if list(shape[: len(axes)]) != [self._sizes[axis] for axis in axes]:
            raise FormatError(f"{self._tree.label}/{path} has the shape {shape}, which does not fit obs and var.")

    def _sparse(self, axes: Sequence[int], sink: TreeSink, path: str) -> None:
        with decoding(self._tree.label):
            entries = anndata.read_matrix(self._tree, path, None)
        self._check(path, entries.shape, axes)
        intake = ReaderIntake(Decoded(entries.reader, self._tree.label), KeySpace(entries.shape))
        whole = build(intake, BuildOptions(), Destination(self._engine))
        wanted = whole.sel(dict(enumerate(self._positions[axis] for axis in axes))) if axes else whole
        anndata.write_matrix(sink, path, wanted, self._engine)

    def _rows(self, source: Any, axes: Sequence[int]) -> Iterator[Array]:
        for rows in gather(DenseTensor(source), self._positions[axes[0]][:, None], axes=[0], engine=self._engine):
            yield rows.take(self._positions[axes[1]], axis=1) if axes[1:] else rows

    def _dense(self, axes: Sequence[int], sink: TreeSink, path: str) -> None:
        source = self._tree.source(path)
        self._check(path, source.shape, axes)
        shape = [*(len(self._positions[axis]) for axis in axes), *source.shape[len(axes) :]]
        write_rows(sink, path, shape, source.dtype, self._rows(source, axes))

    def _frame(self, axis: int, sink: TreeSink, path: str) -> None:
        with decoding(self._tree.label):
            theirs = tree_columns.read_frame(self._tree, path, path, self._sizes[axis], self._engine)
        ours = Axis(path, self._axes[axis].labels, theirs.taken(self._positions[axis]).annotations)
        tree_columns.write_frame(sink, path, ours, len(self._positions[axis]), self._engine.memory)

    def _whole_frame(self, sink: TreeSink, path: str) -> None:
        with decoding(self._tree.label):
            axis = tree_columns.read_frame(self._tree, path, path, None, self._engine)
        tree_columns.write_frame(sink, path, axis, axis.labels.length if axis.labels else 0, self._engine.memory)

    def _raw_matrix(self, write: MemberWriter, sink: TreeSink, path: str) -> None:
        sink.describe("raw", encoding("raw"))
        write(sink, path)
