"""Checking and writing the layers, obsm, varm, obsp and uns that a caller gives for an AnnData file."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine import labels
from tensor_engine.api.sparse import asarray
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.api.streams import gather
from tensor_engine.errors import ExistsError, import_extra
from tensor_engine.formats import anndata, tree_columns
from tensor_engine.formats.vector_sinks import TreeSink, encoding, without_half
from tensor_engine.ingest import check_numeric, is_backed, is_sparse
from tensor_engine.labels import Axis
from tensor_engine.model import Array
from tensor_engine.plan import Node
from tensor_engine.runtime import Engine
from tensor_engine.sources import DenseTensor, Source, as_source, is_array, is_instance
from tensor_engine.storage import Location, Storage, StorageOptions, local_path, open_storage
from tensor_engine.tensor import labelled
from tensor_engine.tensor.ranking import RankTest

#: A function of this type writes one member, at the path that it is given.
MemberWriter: TypeAlias = Callable[[TreeSink, str], None]

#: For each folder, this says which axes of the matrix the leading axes of its members run along.
FOLDERS = {"layers": (0, 1), "obsm": (0,), "varm": (1,), "obsp": (0, 0), "varp": (1, 1)}
_FRAMES = "obs", "var"
_POSITIONS_PER_BLOCK = 2**16
_RESERVED_NAMES = "", ".", "..", ".zattrs", ".zgroup", ".zarray"


def write_members(writers: Mapping[str, MemberWriter], sink: TreeSink) -> None:
    """Create an AnnData file's groups, such as layers and uns, and call each of `writers` with its path."""
    for folder in (*FOLDERS, "uns"):
        sink.describe(folder, encoding("dict"))
    for path, write in writers.items():
        write(sink, path)


def write_folder(writers: Mapping[str, MemberWriter], sink: TreeSink, path: str) -> None:
    """Write an AnnData dict as the group at `path` in the output file `sink`.

    Each of `writers` is called with `sink` and the path of its name within that group, and writes the element there.
    """
    sink.describe(path, encoding("dict"))
    for name, write in writers.items():
        write(sink, f"{path}/{name}")


def write_rows(sink: TreeSink, path: str, shape: Sequence[int], dtype: Any, blocks: Iterable[Array]) -> None:
    """Write a dense array at `path` in the AnnData output file `sink`, from `blocks` of consecutive rows."""
    target, start = sink.create(path, shape, dtype), 0
    for rows in blocks if math.prod(shape) else ():
        target[start : (start := start + len(rows))] = rows
    sink.describe(path, encoding("array", "0.2.0"))


def write_source(source: Source, engine: Engine, sink: TreeSink, path: str) -> None:
    """Copy the whole dense array `source` to `path` in the AnnData output file `sink`, a few rows at a time."""
    length = source.shape[0]
    positions = (
        np.arange(at, min(at + _POSITIONS_PER_BLOCK, length))[:, None] for at in range(0, length, _POSITIONS_PER_BLOCK)
    )
    write_rows(sink, path, source.shape, source.dtype, gather(DenseTensor(source), positions, axes=[0], engine=engine))


def write_value(value: Any, sink: TreeSink, path: str) -> None:
    """Write `value`, an object in memory, at `path` in the AnnData output file `sink`, using the anndata library.

    Raise TypeError if anndata cannot write it.
    """
    folder, _, name = path.rpartition("/")
    library = import_extra("anndata.io", "anndata")
    try:
        library.write_elem(sink.root[folder], name, value)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The class of anndata's error for an unknown type is not public.
        raise TypeError(
            f"anndata cannot write {path}, which is a {type(value).__name__}: {error}. Give numbers, text, arrays, "
            "DataFrames or tensors, or a dict of those. For a result such as that of te.pca, give a dict of its arrays."
        ) from error


def _write_tensor(t: SparseTensor, engine: Engine, sink: TreeSink, path: str) -> None:
    """Write a tensor at `path` in the AnnData output file `sink`, as CSR if it is a matrix with a fill value of zero.

    Any other is written as a dense array. So is one in obsm or varm that stores over half of its cells, as scanpy needs
    embeddings dense.
    """
    plain = t._like(t._node_under(engine))
    is_sparse_matrix = t.ndim == 2 and plain.fill_value == 0
    if is_sparse_matrix and path.startswith(("obsm/", "varm/")):
        t = plain = plain.persist(engine=engine)
        is_sparse_matrix = 2 * t.nnz <= t.size
    if is_sparse_matrix:
        anndata.write_matrix(sink, path, plain, engine)
        return
    target = sink.create(path, t.shape, without_half(t.dtype))
    if t.size:
        t.todense(out=target, engine=engine)
    sink.describe(path, encoding("array", "0.2.0"))


def _has_file(storage: Storage, name: str) -> bool:
    try:
        storage.read(name, 0, 1)
    except FileNotFoundError:
        return False
    return True


def _checked_names(members: Any, folder: str) -> Mapping[str, Any]:
    """Return `members` after checking that it is a dict whose keys AnnData accepts as names."""
    if not isinstance(members, Mapping):
        raise TypeError(f"{folder} must be a dict by name, such as {{'name': ...}}; got {type(members).__name__}.")
    for name in members:
        if not isinstance(name, str) or "/" in name or name in _RESERVED_NAMES:
            raise ValueError(f"AnnData cannot have a member named {name!r} in {folder}. Give a string without '/'.")
    return members


class GivenMembers:
    """The layers, obsm, uns and other AnnData elements that the caller gave, each as a function that writes it.

    Each element is first checked against the tensor's shape and labels.
    """

    def __init__(self, t: SparseTensor, folders: Mapping[str, Any], has_labels: bool, engine: Engine) -> None:
        self._t, self._has_labels, self._engine = t, has_labels, engine
        self.writers: dict[str, MemberWriter] = {}
        #: These two list all that is written, so that a resumed program can tell whether it wrote the same before.
        self.nodes: list[Node] = []
        self.contents: list[Any] = []
        self._sources: dict[str, Source] = {}
        if folders and t.ndim != 2:
            raise ValueError(
                f"{next(iter(folders))}= is for AnnData, which holds a matrix. The tensor has {t.ndim} axes."
            )
        for folder, members in folders.items():
            for name, value in _checked_names(members, folder).items():
                path = f"{folder}/{name}"
                self.writers[path] = self._unstructured(path, value) if folder == "uns" else self._aligned(path, value)

    def check_apart_from(self, target: Location, options: StorageOptions) -> None:
        """Raise ExistsError if a dense array that is to be written to an AnnData file is itself stored within `target`.

        This applies only if `target` is a URL or a zarr store, as those are emptied before they are written.
        """
        if not self._sources or local_path(target):
            return
        place = open_storage(target, options)
        folder = place.describe().rstrip("/") + "/"
        for path, source in self._sources.items():
            # Stores in memory all have one description, so the file must also be there.
            files = (storage.describe(name) for storage, name in source.files())
            if any(file.startswith(folder) and _has_file(place, file.removeprefix(folder)) for file in files):
                raise ExistsError(
                    f"Zarr at a URL or in a store is emptied before it is written, so {path} cannot be read from the "
                    "same place. Write to another name."
                )

    def _tensor(self, path: str, t: SparseTensor) -> MemberWriter:
        self.nodes.append(t._lazy)
        self.contents.append(path)
        return partial(_write_tensor, t, self._engine)

    def _unstructured(self, path: str, value: Any) -> MemberWriter:
        """Return a function that writes `value` as the element at `path` in AnnData's uns."""
        if isinstance(value, SparseTensor):
            return self._tensor(path, value)
        if isinstance(value, RankTest):
            groups = np.array([str(group) for group in value.groups], object)
            value = {"statistic": value.statistic, "pvalue": value.pvalue, "auc": value.auc, "groups": groups}
        if isinstance(value, Mapping):
            self.contents.append(path)
            members = {
                name: self._unstructured(f"{path}/{name}", each) for name, each in _checked_names(value, path).items()
            }
            return partial(write_folder, members)
        import_extra("anndata", "anndata")
        self.contents.append((path, value))
        return partial(write_value, list(value) if isinstance(value, tuple) else value)

    def _check(self, path: str, shape: Sequence[int], own: Sequence[Axis]) -> None:
        """Raise unless the AnnData element at `path`, such as "obsm/pca", matches the matrix that it is written with.

        Its `shape` must fit the numbers of cells and genes, and the labels of its axes, `own`, must agree with theirs.
        """
        places = FOLDERS[path.partition("/")[0]]
        sizes = tuple(self._t.shape[place] for place in places)
        if tuple(shape[: len(places)]) != sizes or (len(places) == 2 and len(shape) != 2):
            wanted = f"the shape {sizes}" if len(places) == 2 else f"{sizes[0]:,} rows"
            raise ValueError(f"{path} has the shape {tuple(shape)}, and must have {wanted} to fit the tensor.")
        for place, axis in zip(places, own, strict=False):
            labels.check_same_labels(self._t._axes[place], _FRAMES[place], axis, path, self._engine.memory)

    def _aligned(self, path: str, value: Any) -> MemberWriter:
        """Check `value` against the tensor, and return a function that writes it at `path`, as in layers or obsm."""
        folder = path.partition("/")[0]
        if folder == "layers" and isinstance(value, SparseTensor) and value.dims[::-1] == self._t.dims:
            value = value.T
        value, axes = (value, own) if (own := labelled.operand_axes(value)) else labelled.unwrapped(value)
        if is_sparse(value) or is_backed(value):
            value = asarray(value, engine=self._engine)
        if isinstance(value, SparseTensor):
            self._check(path, value.shape, axes)
            return self._tensor(path, value)
        if is_instance(value, "pandas", "DataFrame") and folder in ("obsm", "varm"):
            self._check(path, value.shape, axes)
            self.contents.append((path, value))
            table = labels.annotation_table(value.rename(columns=str), path)
            return partial(self._write_frame, FOLDERS[folder][0], table)
        array = value if is_array(value) else np.asarray(value)
        self._check(path, array.shape, axes)
        check_numeric(array.dtype, path)
        self._sources[path] = source = as_source(array)
        self.contents.append((path, source))
        return partial(write_source, source, self._engine)

    def _write_frame(self, place: int, table: labels.LabelTable | None, sink: TreeSink, path: str) -> None:
        axis = Axis(path, self._t._axes[place].labels if self._has_labels else None, table)
        tree_columns.write_frame(sink, path, axis, self._t.shape[place], self._engine.memory)
