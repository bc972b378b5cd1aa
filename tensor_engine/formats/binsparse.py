"""Reads and writes binsparse 0.1, in HDF5, zarr or an .npz file."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.formats import vector_sinks
from tensor_engine.formats.entries import Entries, Request, Symmetry, declared_shape, mirrored
from tensor_engine.formats.groups import Archive, Group, Tree
from tensor_engine.formats.tree_contents import contents
from tensor_engine.formats.vectors import Derived, Repeated
from tensor_engine.ingest import permuted
from tensor_engine.ingest.levels import Dense, Level, LevelReader, Sparse
from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import Array, differs
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.tensor import BaseTensor

NAME = "binsparse"
_OWN_ARRAY = re.compile(r"(indices|pointers_to)_\d+|values|fill_value|binsparse")
_DENSE, _SPARSE, _PAIRS = ("dense", 1), ("sparse", 1), ("sparse", 2)
#: For each format, this gives the kind and rank of each level, and whether the two axes are swapped.
_FORMATS = {
    "DVEC": ([_DENSE], False),
    "DMAT": ([_DENSE, _DENSE], False),
    "DMATR": ([_DENSE, _DENSE], False),
    "DMATC": ([_DENSE, _DENSE], True),
    "CVEC": ([_SPARSE], False),
    "CSR": ([_DENSE, _SPARSE], False),
    "CSC": ([_DENSE, _SPARSE], True),
    "DCSR": ([_SPARSE, _SPARSE], False),
    "DCSC": ([_SPARSE, _SPARSE], True),
    "COO": ([_PAIRS], False),
    "COOR": ([_PAIRS], False),
    "COOC": ([_PAIRS], True),
}
_STRUCTURES: dict[str, Symmetry] = {"symmetric": "symmetric", "hermitian": "hermitian", "skew_symmetric": "skew"}


def _has_descriptor(group: Group, key: str) -> bool:
    return NAME in group if not isinstance(group, Tree) else key in group and NAME in group.attributes(key)


def recognises(group: Group, request: Request) -> bool:
    return _has_descriptor(group, (request.key or "").strip("/"))


def _descriptor(group: Group, key: str) -> Mapping[str, Any]:
    if not _has_descriptor(group, key):
        raise FormatError(f"{group.label} has no binsparse descriptor. Give the group that has one as key=.")
    found: Any = group.attributes(key)[NAME] if isinstance(group, Tree) else None
    found = group.text(NAME) if isinstance(group, Archive) else found
    found = json.loads(found) if isinstance(found, str) else found
    descriptor = found.get(NAME, found)
    for name in ("version", "format", "shape", "number_of_stored_values", "data_types"):
        if name not in descriptor:
            raise FormatError(f"The binsparse descriptor of {group.label} lacks {name!r}. Write it again.")
    if not re.fullmatch(r"0\.1(\.\d+)?", str(descriptor["version"])):
        raise FormatError(f"{group.label} is binsparse {descriptor['version']}, and only 0.1 is read. Convert it.")
    return descriptor


def _structure(descriptor: Mapping[str, Any], ndim: int, label: str) -> tuple[list[tuple[str, int]], list[int]]:
    """Return the levels that a binsparse descriptor declares, and the tensor's axis for each stored dimension.

    A level is a pair of "dense" or "sparse" and the number of dimensions that it covers. `label` names the file in
    errors.
    """
    format, kinds, order = descriptor["format"], [], list(range(ndim))
    if format == "custom":
        level, order = descriptor["custom"]["level"], descriptor["custom"].get("transpose") or order
        while level["level_desc"] != "element":
            kinds.append((level["level_desc"], level["rank"]))
            level = level["level"]
    elif format in _FORMATS:
        kinds, order = _FORMATS[format][0], [1, 0] if _FORMATS[format][1] else order
    else:
        raise FormatError(f"{label} has the binsparse format {format!r}, not one of {', '.join(_FORMATS)} or custom.")
    is_known = all(kind in ("dense", "sparse") and rank >= 1 for kind, rank in kinds)
    if not is_known or sum(rank for _, rank in kinds) != ndim or sorted(order) != list(range(ndim)):
        raise FormatError(f"The levels of {label} do not describe its {ndim} axes. Write it again.")
    return kinds, order


def _values(vector: Vector, declared: str, count: int) -> Vector:
    """Return binsparse's stored values as a vector of the type that the descriptor has `declared` for them.

    A type such as "iso[float32]" means that one value is stored for all entries, and it is repeated `count` times.
    """
    if inner := re.fullmatch(r"iso\[(.+)\]", declared):
        if (single := _values(vector, inner[1], 1)).length != 1:
            raise FormatError(f"{vector.label} should hold one value, but holds {single.length}. Write it again.")
        return Repeated(single.item(0), count, vector.label)
    if (inner := re.fullmatch(r"complex\[float(32|64)\]", declared)) and vector.dtype.kind == "f":
        return Derived(vector, 0, 2, vector.length // 2, np.dtype(f"complex{2 * int(inner[1])}"))
    if declared == "bint8":
        return Derived(vector, 0, 1, vector.length, np.dtype(bool))
    if not re.fullmatch(r"u?int(8|16|32|64)|float(32|64)", declared) or not np.can_cast(vector.dtype, declared):
        raise FormatError(f"{vector.label} holds {vector.dtype}, but is declared as {declared!r}. Write it again.")
    return Derived(vector, 0, 1, vector.length, np.dtype(declared))


def _arrange(order: Sequence[int], symmetry: Symmetry | None, fill: Any, label: str, columns: list[Array]) -> Any:
    """Take coordinate arrays in stored order followed by values, and return them in the tensor's axis order.

    Unless `fill` is None, entries that equal it are dropped. With a `symmetry`, the implied entries across the diagonal
    are added.
    """
    columns = permuted(order, columns)
    if fill is not None:
        kept = np.flatnonzero(differs(columns[-1], fill))
        columns = [column[kept] for column in columns]
    return mirrored(symmetry, label, columns) if symmetry else columns


def read(group: Group, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    key, fill_value = (request.key or "").strip("/"), request.fill_value
    descriptor, label = _descriptor(group, key), group.label
    shape, count = declared_shape(descriptor["shape"], label), descriptor["number_of_stored_values"]
    kinds, order = _structure(descriptor, len(shape), label)

    def vector(name: str) -> Vector:
        return group.vector(f"{key}/{name}".lstrip("/"))

    levels: list[Level] = []
    depth = 0
    for kind, rank in kinds:
        if kind == "dense":
            levels += [Dense(shape[axis]) for axis in order[depth : depth + rank]]
        else:
            indices = [vector(f"indices_{index}") for index in range(depth, depth + rank)]
            levels.append(Sparse(indices, vector(f"pointers_to_{depth}") if depth else None))
        depth += rank
    types, fill, symmetry = descriptor["data_types"], None, None
    values = _values(vector("values"), types["values"], count)
    if values.length != count:
        raise FormatError(f"{label} declares {count} values, but holds {values.length}. Copy or write it again.")
    if descriptor.get("fill"):
        declared = types.get("fill_value") or re.sub(r"^iso\[(.+)\]$", r"\1", types["values"])
        fill = _values(vector("fill_value"), f"iso[{declared}]", 1).item(0)
    if (structure := descriptor.get("structure") or "general") != "general":
        symmetry = _STRUCTURES.get(re.sub("_(lower|upper)$", "", structure))
        if symmetry is None or len(shape) != 2 or shape[0] != shape[1]:
            raise FormatError(
                f"{label} has the structure {structure!r}, which is unknown or which the shape {shape} cannot have. "
                "Write it again."
            )
    absent = next(each for each in (fill, fill_value, 0) if each is not None) if kinds[-1][0] == "dense" else None
    reader = LevelReader(levels, values, partial(_arrange, order, symmetry, absent, label))
    if order == [1, 0] and symmetry is None and absent is None:
        reader.transposed = LevelReader(levels, values)
    return Entries(reader, shape, fill)


def write(sink: vector_sinks.Sink, tensor: BaseTensor, engine: Engine) -> None:
    """Write a tensor of any rank in the COO layout."""
    tensor = tensor.persist(engine=engine)  # The tensor is read once for each array.
    count, index, dtype = (
        tensor.nnz,
        vector_sinks.index_type(max(tensor.shape)),
        vector_sinks.without_half(tensor.dtype),
    )
    stored = np.dtype(np.uint8) if dtype.kind == "b" else np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    declared = {"b": "bint8", "c": f"complex[{stored}]"}.get(dtype.kind, dtype.name)
    types = {"values": declared, "fill_value": declared}
    for axis in range(tensor.ndim):
        sink.array(f"indices_{axis}", [count], index, vector_sinks.axis_blocks(tensor, engine, axis))
        types[f"indices_{axis}"] = index.name
    components, fill = dtype.itemsize // stored.itemsize, [np.array([tensor.fill_value])]
    for name, length, blocks in ("values", count, vector_sinks.value_blocks(tensor, engine)), ("fill_value", 1, fill):
        sink.array(
            name, [components * length], stored, (np.ascontiguousarray(each, dtype).view(stored) for each in blocks)
        )
    descriptor = {
        "version": "0.1.0",
        "format": {1: "CVEC", 2: "COOR"}.get(tensor.ndim, "custom"),
        "shape": list(tensor.shape),
        "number_of_stored_values": count,
        "fill": True,
        "data_types": types,
    }
    if tensor.ndim > 2:
        level = {"level_desc": "sparse", "rank": tensor.ndim, "level": {"level_desc": "element"}}
        descriptor["custom"] = {"level": level}
    if isinstance(sink, vector_sinks.TreeSink):
        sink.describe("", {NAME: {NAME: descriptor} if sink.is_zarr else json.dumps({NAME: descriptor})})
    elif isinstance(sink, vector_sinks.NpzSink):
        sink.small(NAME, json.dumps({NAME: descriptor}))


def extras(group: Tree | Archive) -> Iterable[str]:
    if isinstance(group, Archive):
        return [name for name in group.arrays() if not _OWN_ARRAY.fullmatch(name)]
    return contents(group, [name for name in group.children("") if not _OWN_ARRAY.fullmatch(name)])
