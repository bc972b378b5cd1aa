"""Reads and writes the matrices of AnnData, with the frames obs and var of their axes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.cf.packing import PACKING
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.execute import node_blocks
from tensor_engine.formats import tree_columns, vector_sinks
from tensor_engine.formats.entries import Entries, Request, declared_shape
from tensor_engine.formats.groups import Tree
from tensor_engine.formats.tree_contents import contents
from tensor_engine.ingest import array_entries, compressed_matrix
from tensor_engine.labels import Axis
from tensor_engine.model import Array, Block, KeySpace, batches, split_rows
from tensor_engine.notes import warn
from tensor_engine.plan import SinkKind
from tensor_engine.runtime import Engine, Job, ScratchDir
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.tensor import BaseTensor
from tensor_engine.tensor.sparse_chunks import to_dask_rows

_FOLDERS = ("layers", "obsp", "varp", "obsm", "varm")
#: This maps the place of a matrix to the frames that describe its two axes.
_FRAMES = {"X": ("obs", "var"), "layers": ("obs", "var"), "raw": ("obs", "raw/var"), "raw.": ("obs", "raw.var")}
_FRAMES |= {"obsm": ("obs", ""), "varm": ("var", ""), "obsp": ("obs", "obs"), "varp": ("var", "var")}
_STEP = 2**14
#: An unlabelled axis of up to this length is written with names. anndata numbers an axis that has none.
_MAX_NAMED_LENGTH = 2**26
_NAME_BYTES = 64  # A short Python string takes about this many bytes.


def layout_of(tree: Tree, name: str) -> str | None:
    """Return "csr" or "csc" if `name` in a zarr or HDF5 file is a sparse matrix, "dense" if it is an array, or None."""
    if name not in tree:
        return None
    if tree.is_array(name):
        return "dense"
    attributes = tree.attributes(name)
    layout = str(attributes.get("encoding-type", attributes.get("h5sparse_format"))).removesuffix("_matrix")
    return layout if layout in ("csr", "csc") else None


def _find(tree: Tree, key: str | None) -> str:
    """Return the path of the matrix that `key` names: a path, or a name in a usual folder such as layers."""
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
    """Return a shape attribute as a list, with whole floats as integers.

    R writes numbers as floats by default, and may write a vector as a matrix of one row.
    """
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
    """Read the names, labels and annotations of the axes of the matrix `key` from AnnData's obs and var tables.

    `var_names` picks the column of var that labels the genes. Return an empty list for a matrix outside AnnData's
    layout.
    """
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


def _split(space: KeySpace, blocks: Iterator[Block], index: Any, write: Callable[[Array], None]) -> Iterator[Block]:
    """Convert a matrix's sorted blocks to CSR, and yield blocks of column indices, of the dtype `index`, and values.

    The row pointers, which count the entries up to the end of each row, are passed to `write`, many rows at a time.
    """
    (size, width), ahead, count = space.shape, next(blocks, None), 0
    for low in range(0, size, _STEP):
        lengths = np.zeros(min(_STEP, size - low), np.int64)
        while ahead is not None and ahead.first < (high := (low + len(lengths)) * width):
            inside = ahead if ahead.last < high else ahead.between(0, high)
            split_rows(space, inside.keys, low, lengths, columns := np.empty(len(inside), index))
            yield Block(columns, inside.values)
            ahead = ahead[len(inside) :] if len(inside) < len(ahead) else next(blocks, None)
        write(ends := count + lengths.cumsum())
        count = int(ends[-1])


def write_matrix(sink: vector_sinks.TreeSink, name: str, tensor: BaseTensor, engine: Engine) -> None:
    """Write a matrix as the member `name`, in AnnData's CSR layout."""
    tensor = tensor.persist(engine=engine) if tensor._nnz is None else tensor  # Its entries have to be counted first.
    count, index = tensor.nnz, vector_sinks.index_type(max(tensor.nnz, *tensor.shape))
    sink.describe(name, {**vector_sinks.encoding("csr_matrix"), "shape": list(tensor.shape)})
    pointers = sink.appender(f"{name}/indptr", tensor.shape[0] + 1, index)
    columns = sink.appender(f"{name}/indices", count, index)
    values = sink.appender(f"{name}/data", count, vector_sinks.without_half(tensor.dtype))
    pointers(np.zeros(1, index))
    with Job(engine) as job:
        blocks = batches(node_blocks(job, tensor._node, SinkKind.ORDERED, paced=True), sink.batch)
        for block in _split(tensor._node.space, blocks, index, pointers):
            columns(block.keys)
            values(block.values)
        job.check_watches()


def _warn_if_transposed(tensor: BaseTensor) -> None:
    if tensor.dims == ("var", "obs"):
        warn("The tensor's axes are var and obs, so its genes become AnnData's rows. Transpose it to avoid that.")


def _frame(axis: Axis, size: int, memory: int) -> Any:
    """Return an axis's annotations as a DataFrame, indexed by its labels as text, or else by its positions as text."""
    names = [np.empty(0, object), *(texts for _, texts in tree_columns.row_names(axis.labels, size, memory))]
    index = labels.pd.Index(np.concatenate(names), object, name=tree_columns.index_name(axis))
    if not axis.annotations:
        return labels.pd.DataFrame(index=index)
    return labels.Annotations([replace(axis, labels=None)])[0].set_axis(index)


def to_anndata(tensor: BaseTensor, lazy: bool, engine: Engine) -> Any:
    """Return a matrix as an AnnData in memory, or with `lazy` as one whose X is a dask array."""
    library, scipy = import_extra("anndata", "anndata"), import_extra("scipy.sparse", "scipy")
    if tensor.ndim != 2:
        raise ValueError(f"AnnData holds a matrix, and the tensor has {tensor.ndim} axes. Reduce or reshape it first.")
    if (tensor := tensor._zero_filled(engine)).fill_value != 0:
        raise ValueError(
            f"AnnData's sparse X needs the fill value zero, but the tensor's is {tensor.fill_value}. If all the cells "
            "fit in memory, use anndata.AnnData(t.to_pandas())."
        )
    _warn_if_transposed(tensor)
    check_fits_machine(_NAME_BYTES * sum(tensor.shape), f"Names for the shape {tensor.shape}", "Select a part")
    tensor = tensor.astype(vector_sinks.without_half(tensor.dtype))
    matrix = to_dask_rows(tensor._computed(engine), engine) if lazy else scipy.csr_matrix(tensor.tocsr(engine=engine))
    return library.AnnData(
        matrix, *(_frame(*each, engine.memory) for each in zip(tensor._axes, tensor.shape, strict=True))
    )


def write(
    sink: vector_sinks.TreeSink,
    tensor: BaseTensor,
    engine: Engine,
    more: Callable[[vector_sinks.TreeSink], None] | None = None,
) -> None:
    """Write a matrix as AnnData's X, and the labels and annotations of its axes as the tables obs and var.

    The table of a very long axis that has neither is left out. `more` is called with `sink` to add other members.
    """
    _warn_if_transposed(tensor)
    if max(tensor.shape) <= _MAX_NAMED_LENGTH or any(axis.has_tables for axis in tensor._axes):
        for frame, axis, size in zip(("obs", "var"), tensor._axes, tensor.shape, strict=True):
            if axis.has_tables or size <= _MAX_NAMED_LENGTH:
                tree_columns.write_frame(sink, frame, axis, size, engine.memory)
    write_matrix(sink, "X", tensor, engine)
    if more:
        more(sink)
    sink.describe("", vector_sinks.encoding("anndata"))


def is_marked(tree: Tree) -> bool:
    """Return whether a group says that it is AnnData. A matrix is also read from one that does not."""
    return tree.attributes("").get("encoding-type") == "anndata"


def extras_written(tensor: BaseTensor) -> list[str]:
    """Return the names of the labels and annotations that an AnnData file of this tensor would have.

    They are spelled as `extras` spells those of an existing file, such as "obs_names" or "var/symbol".
    """
    names = []
    for frame, axis in zip(("obs", "var"), tensor._axes, strict=False):
        names += [f"{frame}_names"] * bool(axis.labels) + [f"{frame}/{name}" for name in axis.annotation_names]
    return names


def extras(tree: Tree) -> Iterator[str]:
    """Yield the names of what an AnnData file holds besides its matrix, such as "obs/age"."""
    names = tree.children("")
    is_lone_array = len(names) == 1 and names != ["X"] and tree.is_array(names[0])  # It is then the tensor.
    return contents(tree, [] if is_lone_array else [name for name in names if name != "X"])
