"""The matrices of AnnData, with the frames of their axes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine.cf.packing import PACKING
from tensor_engine.errors import FormatError
from tensor_engine.formats import tree_columns, vector_sinks
from tensor_engine.formats.entries import Entries, Request, declared_shape
from tensor_engine.formats.groups import Tree
from tensor_engine.formats.tree_contents import contents
from tensor_engine.ingest import array_entries, compressed_matrix
from tensor_engine.labels import Axis
from tensor_engine.model import Array, Block, exact_batches
from tensor_engine.notes import warn
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.tensor import BaseTensor

_FOLDERS = ("layers", "obsp", "varp", "obsm", "varm")
#: By where a matrix lies, the frames of its axes.
_FRAMES = {"X": ("obs", "var"), "layers": ("obs", "var"), "raw": ("obs", "raw/var"), "raw.": ("obs", "raw.var")}
_FRAMES |= {"obsm": ("obs", ""), "varm": ("var", ""), "obsp": ("obs", "obs"), "varp": ("var", "var")}
_STEP = 2**14
#: The longest axis whose cells are given names. anndata numbers those of a file that has none.
_NAMED = 2**26


def layout_of(tree: Tree, name: str) -> str | None:
    """One of csr, csc and dense, or None for what is no matrix."""
    if name not in tree:
        return None
    if tree.is_array(name):
        return "dense"
    attributes = tree.attributes(name)
    layout = str(attributes.get("encoding-type", attributes.get("h5sparse_format"))).removesuffix("_matrix")
    return layout if layout in ("csr", "csc") else None


def _find(tree: Tree, key: str | None) -> str:
    """A key is a path, or the name of a matrix in one of the usual folders."""
    if key is None and layout_of(tree, ""):
        return ""
    wanted = "X" if key is None else key.strip("/")
    if layout_of(tree, wanted):
        return wanted
    folders = [folder for folder in _FOLDERS if folder in tree]
    # A listing may be incomplete, so it only serves the message.
    named = [f"{folder}/{wanted}" for folder in folders] + ["raw/X"] * (wanted == "raw") if key else []
    found = [path for path in named if layout_of(tree, path)]
    if len(found) == 1:
        return found[0]
    paths = ["X", "raw/X", "raw.X", *(f"{folder}/{name}" for folder in folders for name in tree.children(folder))]
    paths = found or [path for path in paths if layout_of(tree, path)]
    if wanted in tree and not paths:
        advice = "It is there, but is not marked as AnnData's CSR or CSC. Convert the file with anndata or scanpy"
    elif paths:
        advice = f"Pick one with key= from {', '.join(paths[:30])}"
    else:
        advice = f"Its members are: {', '.join(tree.children('')[:30])}. Give the path of a matrix as key="
    raise FormatError(f"{tree.label} has {'several matrices named' if found else 'no matrix'} {wanted!r}. {advice}.")


def _sizes(shape: Any) -> Any:
    """R's numbers are floats unless they are made otherwise, and it may write a vector as a matrix of one row."""
    sizes = np.ravel(shape).tolist()
    return [int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes]


def read_matrix(tree: Tree, key: str | None, fill_value: Any) -> Entries:
    name = _find(tree, key)
    layout, attributes = layout_of(tree, name), tree.attributes(name)
    if layout == "dense":
        if packing := [each for each in PACKING if each in attributes]:
            raise FormatError(
                f"The values of {f'{tree.label}/{name}'.rstrip('/')} are packed with {' and '.join(packing)}. Read "
                "them with te.asarray(te.open_dense(..., decode=True)), or decode=False for the stored numbers."
            )
        reader, shape, _ = array_entries(tree.source(name, with_attributes=True), fill_value)
        return Entries(reader, declared_shape(shape, tree.label))
    shape = declared_shape(_sizes(attributes.get("shape", attributes.get("h5sparse_shape"))), f"{tree.label}/{name}")
    vectors = (tree.vector(f"{name}/{member}".lstrip("/")) for member in ("indptr", "indices", "data"))
    return Entries(compressed_matrix(shape, layout == "csc", *vectors), shape)


def _read_axes(tree: Tree, key: str | None, shape: Sequence[int], var_names: str | None, engine: Engine) -> list[Axis]:
    """Return the axes of a matrix. A matrix that is no part of AnnData has none."""
    name = _find(tree, key)
    folder, _, last = name.rpartition("/")
    root, _, kind = folder.rpartition("/") if last != "X" or folder.endswith("raw") else (folder, "", "X")
    kind = "raw." if name == "raw.X" else kind
    if kind not in _FRAMES or not any(f"{root}/{frame}".lstrip("/") in tree for frame in ("obs", "var")):
        return []
    axes = []
    for frame, size in zip(_FRAMES[kind], shape, strict=False):
        dim = frame[-3:] or last
        axes.append(
            tree_columns.read_frame(tree, f"{root}/{frame}".lstrip("/"), dim, size, engine) if frame else Axis(dim)
        )
        axes[-1] = tree_columns.indexed_by(axes[-1], var_names if dim == "var" else None, tree.label)
    return axes + [Axis()] * (len(shape) - len(axes))


def read(tree: Tree, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    entries = read_matrix(tree, request.key, request.fill_value)
    if not request.labels:
        return entries
    return replace(entries, axes=_read_axes(tree, request.key, entries.shape, request.var_names, engine))


def _pointers(rows: Iterable[Array], size: int) -> Iterator[Array]:
    """Those of `size` rows, from the row of each entry."""
    done = count = 0
    for block in rows:
        block, end = np.ascontiguousarray(block), int(block[-1]) + 1
        for start in range(done, end, _STEP):
            yield count + block.searchsorted(np.arange(start, min(start + _STEP, end)))
        done, count = end, count + len(block)
    for start in range(done, size + 1, _STEP):
        yield np.full(min(_STEP, size + 1 - start), count)


def write_matrix(sink: vector_sinks.TreeSink, name: str, tensor: BaseTensor, engine: Engine) -> None:
    """As CSR."""
    tensor = tensor.persist(engine=engine) if tensor._nnz is None else tensor  # Its entries have to be counted first.
    count, index = tensor.nnz, vector_sinks.index_type(max(tensor.nnz, *tensor.shape))
    sink.describe(name, {**vector_sinks.encoding("csr_matrix"), "shape": list(tensor.shape)})
    targets = (
        sink.create(f"{name}/indices", [count], index),
        sink.create(f"{name}/data", [count], vector_sinks.without_half(tensor.dtype)),
    )

    def rows() -> Iterator[Array]:
        """Those of the entries, whose columns and values are written on the way."""
        start = 0
        with tensor.blocks(engine=engine) as blocks:
            for block in exact_batches((Block(*coords.T, values) for coords, values in blocks), sink.batch):
                for target, array in zip(targets, block.columns, strict=True):
                    target[start : start + len(block)] = np.ascontiguousarray(array, target.dtype)
                start += len(block)
                yield block.keys

    sink.array(f"{name}/indptr", [tensor.shape[0] + 1], index, _pointers(rows(), tensor.shape[0]))


def write(
    sink: vector_sinks.TreeSink,
    tensor: BaseTensor,
    engine: Engine,
    more: Callable[[vector_sinks.TreeSink], None] | None = None,
) -> None:
    """The tensor becomes X, and its axes obs and var. `more` may add other members."""
    if tensor.dims == ("var", "obs"):
        warn("The tensor's axes are var and obs, so its genes become AnnData's rows. Transpose it to avoid that.")
    if max(tensor.shape) <= _NAMED or any(axis.has_tables for axis in tensor._axes):
        for frame, axis, size in zip(("obs", "var"), tensor._axes, tensor.shape, strict=True):
            if axis.has_tables or size <= _NAMED:
                tree_columns.write_frame(sink, frame, axis, size, engine.memory)
    write_matrix(sink, "X", tensor, engine)
    if more:
        more(sink)
    sink.describe("", vector_sinks.encoding("anndata"))


def is_marked(tree: Tree) -> bool:
    """Return whether a group says that it is AnnData. A matrix is also read from one that does not."""
    return tree.attributes("").get("encoding-type") == "anndata"


def extras_written(tensor: BaseTensor) -> list[str]:
    """Return what `write` makes of a tensor's labels and annotations, under the names that `extras` gives them."""
    names = []
    for frame, axis in zip(("obs", "var"), tensor._axes, strict=False):
        names += [f"{frame}_names"] * bool(axis.labels) + [f"{frame}/{name}" for name in axis.annotation_names]
    return names


def extras(tree: Tree) -> Iterator[str]:
    names = tree.children("")
    is_lone_array = len(names) == 1 and names != ["X"] and tree.is_array(names[0])  # It is then the tensor.
    return contents(tree, [] if is_lone_array else [name for name in names if name != "X"])
