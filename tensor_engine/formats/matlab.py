"""Reads the matrices of a MATLAB file of version 7.3, which is HDF5."""

from functools import partial

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.formats.entries import Entries, Request, declared_shape, no_entries
from tensor_engine.formats.groups import Tree
from tensor_engine.formats.hdf5 import Hdf5Tree
from tensor_engine.ingest import Converted, array_entries, compressed_matrix, permuted
from tensor_engine.runtime import Engine, ScratchDir

_NUMERIC = ("double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


def recognises(tree: Hdf5Tree, request: Request) -> bool:
    with tree.file.open() as stream:
        return stream.read(10) == b"MATLAB 7.3"


def _matrices(tree: Tree, name: str = "") -> list[str]:
    """Return the paths of the numeric variables, including those in a struct such as SuiteSparse's `Problem`."""
    attributes = tree.attributes(name)
    kind = attributes.get("MATLAB_class")
    if name and kind != "struct":
        return [name] if kind in _NUMERIC and not attributes.get("MATLAB_empty") else []
    return [path for child in tree.children(name) or () for path in _matrices(tree, f"{name}/{child}".lstrip("/"))]


def read(tree: Tree, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    """Read the matrix that ``request.key`` names from a MATLAB 7.3 file.

    Without a key, read the only sparse matrix, or the only array if none is sparse. Raise FormatError if there are
    several.
    """
    names = _matrices(tree)
    if request.key is None:
        found = [name for name in names if "MATLAB_sparse" in tree.attributes(name)] or names
    else:
        found = [name for name in names if name == request.key.replace(".", "/").strip("/")]
    if len(found) != 1:
        problem = f"{len(found)} matrices" if request.key is None else f"no matrix {request.key!r}"
        listing = ", ".join(names[:30]) or "none"
        raise FormatError(f"{tree.label} is a MATLAB file with {problem}. Pick one with key= from: {listing}.")
    name = found[0]
    if (height := tree.attributes(name).get("MATLAB_sparse")) is None:
        reader, sizes, _ = array_entries(tree.source(name), request.fill_value)
        # MATLAB's order is column-major, so HDF5 has the axes reversed.
        reversed_reader = Converted(reader, partial(permuted, range(len(sizes))[::-1]), reader.dtype)
        return Entries(reversed_reader, declared_shape(sizes[::-1], tree.label))
    shape = declared_shape((np.asarray(height).item(), tree.source(f"{name}/jc").shape[0] - 1), tree.label)
    if f"{name}/data" not in tree:  # MATLAB leaves it out of a matrix of zeros.
        return no_entries(shape)
    return Entries(
        compressed_matrix(shape, True, *(tree.vector(f"{name}/{member}") for member in ("jc", "ir", "data"))), shape
    )
