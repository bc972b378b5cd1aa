"""Reading and writing the files of other tools."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.api import reading, tables, writing
from tensor_engine.api.anndata_members import GivenMembers
from tensor_engine.api.sparse import asarray, build, open
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.errors import CoordinateError, FileCoordinateError, FormatError
from tensor_engine.execute import tensor_output
from tensor_engine.formats import registry, signatures
from tensor_engine.formats.entries import Request
from tensor_engine.ingest import ReaderIntake
from tensor_engine.labels import distinct, unnamed
from tensor_engine.model import KeySpace, checked_shape, differs
from tensor_engine.runtime import Engine, ScratchDir, note_input, resolve_engine
from tensor_engine.storage import Location, StorageOptions, as_file, open_storage
from tensor_engine.store import Store
from tensor_engine.tensor import BuildOptions, Destination, destination
from tensor_engine.tensor.by_columns import by_columns


def is_stored(location: Location, options: StorageOptions) -> bool:
    if isinstance(location, str | os.PathLike) and not signatures.is_zarr(as_file(location, options)):
        return False
    return Store(open_storage(location, options, to_read=True)).is_ours()


def make_request(
    building: BuildOptions, shape: Any = None, index_base: Any = None, columns: Any = None, **options: Any
) -> Request:
    """The type to store says how to parse values only if they are stored as they come, or added up."""
    as_given = building.dtype is not None and building.duplicates not in ("count", "mean")
    return Request(
        None if shape is None else checked_shape(shape),
        tuple(index_base) if np.iterable(index_base) else index_base,
        tables.column_list(columns),
        dtype=np.dtype(building.dtype) if as_given else None,
        fill_value=building.fill_value,
        **options,
    )


def read_into(
    place: Destination,
    path: Location,
    options: StorageOptions,
    format: str | None,
    request: Request,
    building: BuildOptions,
) -> SparseTensor:
    """The fill value in `building` may be None."""
    place.engine._check_open()
    # The default says nothing of what a file's values mean, so only a rule that the caller chose is remembered.
    place.duplicates = None if building.duplicates == "sum" else building.duplicates
    note_input(place.engine, path)
    with closing(ScratchDir(place.engine._scratch)) as area:
        entries = reading.entries_at(path, options, registry.named(format), request, place.engine, area)
        request.check_rank(len(entries.shape), as_file(path) if isinstance(path, str | os.PathLike) else "The store")
        fills = [fill for fill in (entries.fill, building.fill_value) if fill is not None] or [0]
        if differs(np.asarray(fills[0]), fills[-1]):
            raise ValueError(f"The file's fill value is {fills[0]}, not {fills[-1]}. Leave fill_value out.")
        intake = ReaderIntake(entries.reader, KeySpace(request.shape or entries.shape))
        for axis, size, asked in zip(entries.axes, entries.shape, intake.space.shape, strict=False):
            if axis.has_tables and size != asked:
                raise FormatError(
                    f"The file names {size:,} positions on {axis.name!r}, not {asked:,}. Leave shape= out."
                )
        if request.var_names is not None and not any(axis.name == "var" for axis in entries.axes):
            raise ValueError("var_names= is for the genes of AnnData and 10x Genomics files. Leave it out.")
        building, axes = BuildOptions(building.duplicates, building.dtype, fills[0]), distinct(entries.axes)
        if not place.is_stored and intake.space.shape == entries.shape:
            name = str(as_file(path)) if isinstance(path, str | os.PathLike) else "the zarr store"
            if node := by_columns(entries.reader, intake.space, building, name, place.engine):
                return SparseTensor(node, place.engine, axes)
        try:
            return build(intake, building, place, axes)
        except CoordinateError as error:
            raise FileCoordinateError(str(error)) from None


def read(
    path: Location,
    *,
    format: str | None = None,
    shape: Sequence[int] | int | None = None,
    index_base: int | Sequence[int] | None = None,
    columns: Sequence[str | int] | None = None,
    value_column: str | int | Literal[False] | None = None,
    key: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    labels: bool = False,
    var_names: str | None = None,
    duplicates: str = "sum",
    dtype: DTypeLike | None = None,
    fill_value: Any = None,
    store: Location | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> SparseTensor:
    """Read a sparse file of any size, within the memory budget.

    Without `store`, a large CSC matrix in HDF5 or zarr stays in its file, so that a few columns cost only their own
    reading. The file must then not change while the tensor is in use, unless `persist` has been called.

    Parameters
    ----------
    path
        A path, a URL or a zarr store. A table may be a folder of files, or a pattern such as ``parts/*.parquet``.
        Text may be compressed with gzip, bz2, xz or zstd, and may be in a tar or zip archive.
    format
        ``"tns"``, ``"sptensor"``, ``"mtx"``, ``"ttx"``, ``"csv"``, ``"tsv"``, ``"parquet"``, ``"npz"`` (also
        ``"scipy"`` or ``"pydata"``), ``"anndata"``, ``"binsparse"``, ``"libsvm"``, ``"10x"``, ``"matlab"``,
        ``"npy"``, or ``"dense"`` for a table of cells in text. By default the content tells, or else the name.
    shape
        By default the one that the file declares, or else what its largest indices need.
    index_base
        The first index: 0, 1, or one of those per axis. By default 0 in a table and 1 in Matrix Market and libsvm. In
        .tns and sptensor text it is 1, unless the file says otherwise or holds a 0.
    columns, value_column
        A table's coordinates and value, by name or position. By default the last column is the value. With
        ``value_column=False`` none is, and each row counts 1. In a table of cells, `columns` picks those to read.
    key
        The matrix of AnnData: ``"X"``, a path such as ``"layers/counts"``, or just ``"counts"``. In binsparse, a group.
        In a MATLAB file, a variable. In an archive, a file.
    delimiter, decimal, header, skip_rows
        For a table in text, where they cannot be told from its first lines: what stands between cells (``" "`` for
        any run of spaces and tabs), the decimal mark, whether the first row has names, and the lines above the table.
    encoding
        That of text, such as ``"cp932"``. By default UTF-8, UTF-16, UTF-32 and Windows-1252 are recognised.
    labels
        Whether to read the names and annotations that the file has. A stored tensor always has its own.
    var_names
        For 10x Genomics and AnnData: ``"gene_symbols"``, ``"gene_ids"`` or another column of var, to label the genes.
    duplicates, dtype, fill_value, store, storage_options, engine
        As for `from_coords`. Values of no declared type are int64 if all are written as integers, else float64.

    Raises
    ------
    FormatError
        If the file is broken or ambiguous. The message names the line, and nothing is stored.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("tiny.tns").write_text("1 1 2\\n2 3 5\\n1 1 2\\n")
    >>> te.read("tiny.tns").todense()
    array([[4, 0, 0],
           [0, 0, 5]])
    """
    building = BuildOptions(duplicates, dtype, fill_value)
    text = {"delimiter": delimiter, "decimal": decimal, "header": header, "skip_rows": skip_rows, "encoding": encoding}
    naming = {"labels": labels, "var_names": var_names}
    request = make_request(building, shape, index_base, columns, value_column=value_column, key=key, **text, **naming)
    if is_stored(path, storage_options):
        request.allow("a stored tensor")
        tensor = open(path, storage_options=storage_options, engine=engine)
        if format is not None or request.shape not in (None, tensor.shape):
            raise FormatError(f"This is a stored tensor of shape {tensor.shape}. Leave format= and shape= out.")
        return asarray(tensor, dtype=dtype, fill_value=fill_value, store=store, storage_options=storage_options)
    return read_into(destination(store, storage_options, engine), path, storage_options, format, request, building)


def write(
    tensor: SparseTensor,
    path: Location,
    *,
    format: str | None = None,
    overwrite: bool = False,
    labels: bool = True,
    layers: Mapping[str, Any] | None = None,
    obsm: Mapping[str, Any] | None = None,
    varm: Mapping[str, Any] | None = None,
    obsp: Mapping[str, Any] | None = None,
    uns: Mapping[str, Any] | None = None,
    carry: Location | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> None:
    """Write a tensor for other tools, within the memory budget. The file appears whole or not at all.

    Parameters
    ----------
    format
        As for `read`, but not ``"libsvm"``, ``"10x"``, ``"matlab"``, ``"npy"`` or ``"dense"``. By default the suffix
        tells: .tns, .sptensor, .mtx, .ttx, .csv and .tsv, each of which may be followed by .gz, .bz2, .xz or .zst;
        .parquet; .npz, which scipy and pydata/sparse both load; .zarr and .h5ad for AnnData; .h5, .binsparse.zarr and
        .binsparse.npz for binsparse.
    overwrite
        Whether to replace a file that is there. One that holds more than is written in its place, such as layers,
        other columns or comments, is never replaced: remove it first if you mean to lose those.
    labels
        Whether to write labels and annotations. Only AnnData has a place for them, and other formats warn.
    layers, obsm, varm, obsp
        For AnnData: further matrices by name. Each is a tensor, a sparse matrix or a dense array, and in `obsm` and
        `varm` may be a DataFrame. They are streamed. Where they have labels, those must equal the tensor's.
    uns
        For AnnData: a dict of tensors, further dicts, and whatever else anndata can write. It needs anndata.
    carry
        The AnnData file that the tensor's cells and genes were selected from. Its ``layers``, ``obsm``, ``varm``,
        ``obsp``, ``varp``, ``uns`` and ``raw`` are written too, for those cells and genes. A member that is also given
        above is replaced. It may be `path` itself.

    Raises
    ------
    FormatError
        If the format cannot hold the tensor's fill value, rank or type.

    Examples
    --------
    >>> te.write(te.from_coords([[0, 1]], [2.5], (2, 2)), "tiny.mtx")
    >>> te.read("tiny.mtx").todense().tolist()
    [[0.0, 2.5], [0.0, 0.0]]
    """
    if not isinstance(tensor, SparseTensor):
        raise TypeError(f"write takes a SparseTensor and then a path; got {type(tensor).__name__}. See te.asarray.")
    engine = tensor._engine if engine is None else resolve_engine(engine)
    asked = registry.named(format, to_write=True)
    folders = {"layers": layers, "obsm": obsm, "varm": varm, "obsp": obsp, "uns": uns}
    members = GivenMembers(tensor, {name: each for name, each in folders.items() if each is not None}, labels, engine)
    if overwrite:
        members.check_apart_from(path, storage_options)
    if not labels:
        tensor = tensor._like(tensor._lazy, unnamed(tensor.ndim))
    content = [tensor._lazy, *members.nodes], tensor._axes, (asked and asked.name, members.contents)
    with tensor_output(engine, path, storage_options, overwrite, content if carry is None else None) as output:
        if not output.is_written:
            writing.write_to(tensor, path, storage_options, asked, output, engine, carry, members.writers)
