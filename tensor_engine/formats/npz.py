"""Reads and writes the .npz files of scipy.sparse and pydata/sparse."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.formats import vector_sinks
from tensor_engine.formats.entries import Entries, Request, declared_shape
from tensor_engine.formats.groups import Archive
from tensor_engine.formats.vectors import SMALL, Derived, Member
from tensor_engine.ingest import ColumnReader, check_numeric, compressed_matrix
from tensor_engine.ingest.compressed import block_matrix, compressed_array, diagonal_matrix
from tensor_engine.ingest.levels import LevelReader, Sparse
from tensor_engine.ingest.vectors import Chunked, Vector
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.sources import as_source
from tensor_engine.tensor import BaseTensor

_OWN_ARRAY = re.compile("format|shape|_is_array|fill_value|data|row|col|coords|indices|indptr|offsets|compressed_axes")


def _member(archive: Archive, name: str, ndim: int = 1) -> Member:
    if len((member := archive.vector(name)).shape) != ndim:
        raise FormatError(f"{member.label} has shape {member.shape}, but should have {ndim} axes. Write it again.")
    return member


def _row_major(member: Member) -> Vector:
    if not member.is_fortran:
        return member
    if member.nbytes > SMALL:
        raise FormatError(f"{member.label} is in Fortran order, which cannot be streamed. Save the matrix as CSR.")
    return Chunked(as_source(member.whole().reshape(-1)))


def _coo(archive: Archive, shape: Sequence[int]) -> ColumnReader:
    axes: list[Vector]
    if "coords" in archive:
        coords = _member(archive, "coords", 2)
        ndim, count = coords.shape
        first, step = (1, ndim) if coords.is_fortran else (count, 1)
        axes = [Derived(coords, axis * first, step, count) for axis in range(min(ndim, len(shape) + 1))]
    else:
        axes = [_member(archive, name) for name in ("row", "col")[-len(shape) :]]
    if len(axes) != len(shape):
        raise FormatError(f"The coordinates in {archive.label} do not fit its shape {tuple(shape)}. Write it again.")
    return LevelReader([Sparse(axes)], _member(archive, "data"))


def _gcxs(archive: Archive, shape: Sequence[int]) -> ColumnReader:
    indices, data = _member(archive, "indices"), _member(archive, "data")
    if len(shape) == 1:
        return LevelReader([Sparse([indices])], data)
    major = _member(archive, "compressed_axes").whole().tolist()
    return compressed_array(shape, major, _member(archive, "indptr"), indices, data)


def _scipy(archive: Archive, format: str, shape: Sequence[int]) -> ColumnReader:
    if format == "dia" and len(shape) == 2:
        data = _member(archive, "data", 2)
        return diagonal_matrix(shape, data.shape[1], _member(archive, "offsets"), _row_major(data))
    if format not in ("csr", "csc", "bsr") or len(shape) not in ((1, 2) if format == "csr" else (2,)):
        raise FormatError(f"{archive.label} has the format {format[:40]!r} with {len(shape)} axes. Save it as COO.")
    pointers, indices = _member(archive, "indptr"), _member(archive, "indices")
    if len(shape) == 1:
        return LevelReader([Sparse([indices], pointers)], _member(archive, "data"))
    if format != "bsr":
        return compressed_matrix(shape, format == "csc", pointers, indices, _member(archive, "data"))
    data = _member(archive, "data", 3)
    return block_matrix(shape, data.shape[1:], pointers, indices, _row_major(data))


def read(archive: Archive, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    if "shape" not in archive or "data" not in archive:
        listing = ", ".join(archive.arrays()[:20])
        raise FormatError(
            f"{archive.label} holds no sparse array of scipy, pydata/sparse or binsparse. Its arrays are: "
            f"{listing or 'none'}. Load your own arrays with np.load, and give them to te.from_coords."
        )
    shape, fill = declared_shape(archive.vector("shape").whole().tolist(), archive.label), None
    if "fill_value" in archive:
        fill = archive.vector("fill_value").whole().reshape(())[()]
        check_numeric(fill.dtype, f"fill_value in {archive.label}")
    if "format" in archive or fill is None:
        format = archive.text("format").lower()
    else:
        format = "coo" if "coords" in archive else "gcxs"
    if format == "coo":
        return Entries(_coo(archive, shape), shape, fill)
    is_general = format == "gcxs" or "compressed_axes" in archive
    return Entries(_gcxs(archive, shape) if is_general else _scipy(archive, format, shape), shape, fill)


def write(for_scipy: bool, sink: vector_sinks.NpzSink, tensor: BaseTensor, engine: Engine) -> None:
    """Write a tensor in the COO layout. Unless it is only `for_scipy`, both scipy and pydata/sparse can load it."""
    tensor = tensor.persist(engine=engine)  # The tensor is read once for each axis.
    count, index = tensor.nnz, vector_sinks.index_type(max(tensor.shape))
    sink.small("format", b"coo" if for_scipy else "coo")
    sink.small("shape", tensor.shape)
    sink.small("_is_array", True)
    if not for_scipy:
        sink.small("fill_value", tensor.fill_value)
    if tensor.ndim == 2:  # scipy before 1.17 knows only these members.
        for axis, name in enumerate(("row", "col")):
            sink.array(name, [count], index, vector_sinks.axis_blocks(tensor, engine, axis))
    if tensor.ndim != 2 or not for_scipy:
        axes = (vector_sinks.axis_blocks(tensor, engine, axis) for axis in range(tensor.ndim))
        blocks = itertools.chain.from_iterable(axes)
        sink.array("coords", [tensor.ndim, count], index if for_scipy else np.dtype(np.int64), blocks)
    dtype = vector_sinks.without_half(tensor.dtype) if for_scipy else tensor.dtype
    sink.array("data", [count], dtype, vector_sinks.value_blocks(tensor, engine))


def extras(archive: Archive) -> list[str]:
    return [name for name in archive.arrays() if not _OWN_ARRAY.fullmatch(name)]
