"""Choosing the reader of a file. Those that need pyarrow are imported on first use, as it is slow to load."""

import glob
import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from tensor_engine.api import files, sources, tables
from tensor_engine.errors import FormatError
from tensor_engine.formats import anndata, binsparse, groups, hdf5, matlab, npz, tenx
from tensor_engine.formats.entries import Decoded, Entries, Request, declared_shape
from tensor_engine.ingest import Converted, array_entries, permuted
from tensor_engine.labels import has_names
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.storage import File, Location, StorageOptions, as_file, zarr_store
from tensor_engine.storage.damage import decoding

#: The formats that are read and written, and the containers that each can be in.
FORMATS = {
    **dict.fromkeys(files.TEXTS, ("text",)),
    "parquet": ("parquet",),
    **dict.fromkeys(("npz", "scipy", "pydata"), ("zip",)),
    **dict.fromkeys(("anndata", "binsparse"), ("hdf5", "zarr", "zip")),
}
READABLE = {**FORMATS, **dict.fromkeys(files.READ_ONLY, ("text",)), "10x": ("hdf5", "text")}


def checked_format(format: Any, known: Collection[str] = READABLE) -> str | None:
    if format is not None and (name := str(format).lower().lstrip(".")) not in known:
        if name in READABLE:
            raise ValueError(f"The {name} format is read but not written. Give one of {', '.join(known)}.")
        raise ValueError(f"format must be one of {', '.join(known)}; got {format!r}.")
    return None if format is None else name


def _several(found: list[File]) -> FormatError:
    return FormatError(
        f"{found[0]} is one of {len(found)} files, but only a table can be spread over several. "
        "Read them one by one, and join them with te.concatenate."
    )


def _from_texts(found: list[File], format: str | None, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    from tensor_engine.formats import delimited, dense_text, libsvm, matrix_market, sptensor
    from tensor_engine.tables.text.lines import Text

    texts = [Text.of(file, request.encoding, request.key) for file in found]
    request = replace(request, encoding=None, key=None if texts[0].content.member else request.key)
    has_columns = request.columns is not None or request.value_column is not None
    if format is None:
        format = files.text_format(texts[0])
        format = "csv" if format == "libsvm" and has_columns else format
    elif format in files.TABLES and not has_columns and request.skip_rows is None:
        # Such files are often called .tns too, and the sizes in their headers must not become entries.
        format = (
            "sptensor" if sptensor.recognises(texts[0]) else "mtx" if matrix_market.recognises(texts[0]) else format
        )
    if format in files.TABLES:
        return delimited.read(texts, request, format, engine, area)
    if format == "libsvm":
        tables.check_unpartitioned(found[0], found)
        return libsvm.read(texts, request, engine, area)
    if len(texts) > 1:
        raise _several(found)
    return {"sptensor": sptensor, "dense": dense_text}.get(format, matrix_market).read(texts[0], request, engine, area)


def _is_10x(tree: groups.Tree, key: str) -> bool:
    """A key that leads to one of its arrays reads just that."""
    return isinstance(tree, hdf5.Hdf5Tree) and "/" not in key and bool(tenx.matrices_of(tree))


def _with_names_beside(entries: Entries, file: File, request: Request, engine: Engine) -> Entries:
    """For a text file whose labels lie in other files."""
    from tensor_engine.formats.name_lists import frostt_axes

    if len(entries.shape) == 2 and tenx.has_lists(file):
        return replace(entries, axes=tenx.axes_beside(file, entries.shape, request.var_names, engine))
    if files.suffix_of(file)[0] not in (".tns", ".sptensor") or file.location.lower().startswith("http"):
        return entries
    found = frostt_axes(file, entries.shape, engine)
    shape = tuple(axis.labels.length if axis.labels else size for axis, size in zip(found, entries.shape, strict=True))
    return replace(entries, shape=shape, axes=found) if has_names(found) else entries


def _from_10x(matrix: File, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    """Cells by genes, which is the transpose of the matrix."""
    shape = request.shape and request.shape[::-1]
    entries = _from_texts([matrix], "mtx", replace(request, key=None, shape=shape), engine, area)
    if request.labels:
        entries = replace(entries, axes=tenx.axes_beside(matrix, entries.shape, request.var_names, engine))
    table = Converted(entries.table, partial(permuted, (1, 0)), entries.table.dtype)
    table.max_magnitude = entries.table.max_magnitude
    return Entries(table, entries.shape[::-1], entries.fill, entries.axes[::-1])


def open_tree(location: Location, options: StorageOptions) -> groups.Tree:
    """HDF5, zarr or zipped zarr."""
    if not isinstance(location, str | os.PathLike):
        return groups.ZarrTree(*zarr_store(location, options), "the store")
    if files.is_zarr(file := as_file(location, options)):
        return groups.ZarrTree(*zarr_store(file.location, options), str(file))
    if not file.is_file():
        raise files.missing(file)
    kind = files.container_of(file)
    if not isinstance(tree := hdf5.Hdf5Tree(file) if kind == "hdf5" else kind == "zip" and _zipped(file), groups.Tree):
        raise FormatError(f"{file} is not AnnData. Give an .h5ad file or a zarr folder.")
    return tree


def _from_group(group: groups.Group, format: str | None, request: Request, engine: Engine) -> Entries:
    key = (request.key or "").strip("/")
    request.allow(group.label, *["key"] * isinstance(group, groups.Tree))
    with decoding(group.label), group.kept_open():
        if format == "binsparse" or (format is None and binsparse.recognises(group, key)):
            entries = binsparse.read(group, key, request.fill_value)
        elif isinstance(group, groups.Tree) and (format == "10x" or (format is None and _is_10x(group, key))):
            entries = tenx.read_tree(group, request, engine)
        elif isinstance(group, groups.Tree):
            entries = anndata.read(group, request.key, request.fill_value)
            if request.labels:
                axes = anndata.read_axes(group, request.key, entries.shape, request.var_names, engine)
                entries = replace(entries, axes=axes)
        else:
            assert isinstance(group, groups.Archive)
            entries = npz.read(group)
    return replace(entries, table=Decoded(entries.table, group.label))


def _holds_text(file: File) -> bool:
    """Whether a zip file is neither .npz nor zarr."""
    archive = groups.Archive(file)
    is_npz = files.suffix_of(file)[0] == ".npz" or any(name.endswith(".npy") for name in archive.names)
    return bool(archive.names) and not is_npz and archive.zarr_root() is None


def _zipped(file: File) -> groups.Group:
    archive = groups.Archive(file)
    if (root := archive.zarr_root()) is None:
        return archive
    if file.path is None:
        raise FormatError(f"{file} is zipped zarr, which is only read from a local file. Copy it here, or unzip it.")
    from zarr.storage import ZipStore

    return groups.ZarrTree(ZipStore(file.path, mode="r"), root, str(file))


def entries_at(
    location: Location, options: StorageOptions, format: str | None, request: Request, engine: Engine, area: ScratchDir
) -> Entries:
    """Text is parsed at once, into `area`. Other formats are read when the entries are."""
    if not isinstance(location, str | os.PathLike):
        return _from_group(groups.ZarrTree(*zarr_store(location, options), "the store"), format, request, engine)
    whole = as_file(location, options)
    is_zarr = files.is_zarr(whole)
    if format in (None, "10x") and not is_zarr:
        is_folder = not whole.is_file() and not glob.has_magic(whole.name)
        if matrix := tenx.matrix_in(whole.expand() if is_folder else [whole] * (format == "10x"), request.key):
            return _from_10x(matrix, request, engine, area)
    found = [whole] if is_zarr else tables.table_files(whole)
    if not found:
        raise files.missing(whole)
    kind = "zarr" if is_zarr else files.container_of(found[0])
    if kind == "zip" and _holds_text(found[0]):
        kind = "text"
    if format == "dense" and kind == "parquet":
        from tensor_engine.formats.parquet import CELLS_ADVICE

        raise FormatError(f'{whole} is Parquet, and format="dense" reads only text. {CELLS_ADVICE}')
    if format and kind not in READABLE[format]:
        if kind == "zarr" or len(READABLE[format]) > 1:
            raise FormatError(f"{whole} is not in {format} format. Leave format= out.")
        (kind,) = READABLE[format]
    if kind == "text" and format == "10x":
        raise FormatError(f"{whole} is no matrix.mtx with barcodes.tsv beside it.")
    if kind == "text":
        entries = _from_texts(found, format, request, engine, area)
        return _with_names_beside(entries, found[0], request, engine) if request.labels and len(found) == 1 else entries
    if kind == "parquet":
        from tensor_engine.formats import parquet

        return parquet.read(found, request, engine)
    if len(found) > 1:
        raise _several(found)
    if kind == "npy":
        request.allow(str(whole))
        table, shape, _ = array_entries(sources.open_array(found[0].location, options), request.fill_value)
        return Entries(table, declared_shape(shape, whole))
    if kind == "zarr":
        return _from_group(groups.ZarrTree(*zarr_store(whole.location, options), str(whole)), format, request, engine)
    if kind == "hdf5" and format is None and matlab.recognises(found[0]):
        request.allow(str(whole), "key")
        with decoding(whole):
            entries = matlab.read(hdf5.Hdf5Tree(found[0]), request)
        return replace(entries, table=Decoded(entries.table, str(whole)))
    return _from_group(hdf5.Hdf5Tree(found[0]) if kind == "hdf5" else _zipped(found[0]), format, request, engine)
