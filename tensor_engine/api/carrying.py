"""Taking the other matrices of an AnnData file along into a copy that has only some of its cells and genes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tensor_engine import labels
from tensor_engine.api import reading
from tensor_engine.api.sparse import build
from tensor_engine.api.streams import gather
from tensor_engine.dense import DenseTensor
from tensor_engine.errors import FormatError
from tensor_engine.formats import anndata, frames
from tensor_engine.formats.entries import Decoded, decoding
from tensor_engine.formats.sinks import TreeSink, encoding
from tensor_engine.ingest import TableIntake
from tensor_engine.labels import Axis, LabelTable
from tensor_engine.model import Array, KeySpace
from tensor_engine.notes import warn
from tensor_engine.runtime import Engine
from tensor_engine.storage import Location, StorageOptions
from tensor_engine.tensor import BuildOptions, Destination, SparseTensor

#: Which of the matrix's axes the leading axes of each folder's members are.
_FOLDERS = {"layers": (0, 1), "obsm": (0,), "varm": (1,), "obsp": (0, 0), "varp": (1, 1)}


def _keys(axis: Axis) -> dict[str | None, LabelTable]:
    """The columns that may tell positions apart: the labels, and the annotations that are text."""
    found: dict[str | None, LabelTable] = {None: axis.labels} if axis.labels else {}
    columns = axis.annotations.columns if axis.annotations else ()
    return found | {column.name: axis.annotation([str(column.name)], "") for column in columns if column.is_text}


def _origins(ours: Axis, theirs: Axis, where: str, memory: int) -> Array:
    """The position in the source of each of ours."""
    if not (ours.labels and theirs.labels):
        raise ValueError(
            f"carry= finds positions by their labels, and the tensor or {where} has none. Read with labels."
        )
    own, known, (whole, positions) = _keys(ours), _keys(theirs), labels.origin(ours.labels)
    if any(labels.are_equal(whole, table, memory) for table in known.values()):
        return positions
    # Labels that repeat, as gene symbols do, may have an annotation beside them that does not.
    pairs = [(ours.labels, table) for table in known.values()] + [(own[n], known[n]) for n in own if n and n in known]
    problems: list[Exception] = []
    for wanted, table in pairs:
        try:
            places = labels.places_among(table, wanted, str(theirs.name), memory)
            if places.min(initial=0) >= 0 and (
                wanted is ours.labels or labels.are_equal(ours.labels, labels.subset(theirs.labels, places), memory)
            ):
                return places
            problems.append(KeyError(f"{wanted.at(int(places.argmin()))!r} is not in {where}, so nothing is carried."))
        except (TypeError, ValueError) as error:
            problems.append(error)
    raise problems[0]


class Carried:
    """It is checked against the tensor when it is made, before anything is written."""

    def __init__(self, source: Location, options: StorageOptions, tensor: SparseTensor, engine: Engine) -> None:
        self._tree, self._axes, self._engine = reading.open_tree(source, options), tensor._axes, engine
        self._positions, self._sizes = [], []
        for axis, frame in zip(tensor._axes, ("obs", "var"), strict=True):
            with decoding(self._tree.label):
                theirs = frames.read_frame(self._tree, frame, frame, None, engine)
            self._positions.append(_origins(axis, theirs, f"{self._tree.label}/{frame}", engine.memory))
            self._sizes.append(theirs.labels.length if theirs.labels else 0)

    def _check(self, path: str, shape: Sequence[int], axes: Sequence[int]) -> None:
        if list(shape[: len(axes)]) != [self._sizes[axis] for axis in axes]:
            raise FormatError(f"{self._tree.label}/{path} has the shape {shape}, which does not fit obs and var.")

    def _sparse(self, sink: TreeSink, path: str, axes: Sequence[int]) -> None:
        with decoding(self._tree.label):
            entries = anndata.read(self._tree, path, None)
        self._check(path, entries.shape, axes)
        intake = TableIntake(Decoded(entries.table, self._tree.label), KeySpace(entries.shape))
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
            theirs = frames.read_frame(self._tree, path, path, self._sizes[axis], self._engine)
        ours = Axis(path, self._axes[axis].labels, theirs.taken(self._positions[axis]).annotations)
        frames.write_frame(sink, path, ours, len(self._positions[axis]), self._engine.memory)

    def write(self, sink: TreeSink) -> None:
        tree = self._tree
        left = [name for name in ("raw", "uns") if name in tree and tree.children(name)]
        for folder, axes in _FOLDERS.items():
            sink.describe(folder, encoding("dict"))
            for path in (f"{folder}/{name}" for name in (tree.children(folder) if folder in tree else ())):
                kind = tree.attributes(path).get("encoding-type")
                if kind == "dataframe":
                    self._frame(sink, path, axes[0])
                elif kind not in ("string-array", "rec-array") and (layout := anndata.layout_of(tree, path)):
                    (self._dense if layout == "dense" else self._sparse)(sink, path, axes)
                else:
                    left.append(path)
        if left:
            warn(f"These parts of {tree.label} are not carried along: {', '.join(left)}.")
