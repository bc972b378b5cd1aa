"""Opening the container at a path, and handing it to the reader of its format."""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensor_engine.api import tables
from tensor_engine.errors import FormatError
from tensor_engine.formats import groups, hdf5, registry, signatures, tenx
from tensor_engine.formats.entries import Decoded, Entries, Request
from tensor_engine.formats.format import Container, Format
from tensor_engine.labels import has_names
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.storage import File, Location, StorageOptions, as_file, zarr_store
from tensor_engine.storage.damage import decoding


def _container_of(file: File) -> Container:
    """Return the kind of file that holds the data, such as "text", "hdf5" or "zarr".

    A zip file that is not .npz counts as the zarr or the text that it holds.
    """
    if (container := registry.container_of(file)) != "zip":
        return container
    archive = groups.Archive(file)
    if archive.zarr_root() is not None:
        return "zarr"
    is_npz = signatures.suffix_of(file)[0] == ".npz" or any(name.endswith(".npy") for name in archive.names)
    return "text" if archive.names and not is_npz else "zip"


def _zipped_zarr(file: File) -> groups.Tree:
    if file.path is None:
        raise FormatError(f"{file} is zipped zarr, which is only read from a local file. Copy it here, or unzip it.")
    from zarr.storage import ZipStore

    return groups.ZarrTree(ZipStore(file.path, mode="r"), groups.Archive(file).zarr_root() or "", str(file))


def _zarr_at(location: Location, options: StorageOptions) -> groups.Tree | None:
    """Open a zarr store or folder, or return None if `location` is neither."""
    if not isinstance(location, str | os.PathLike):
        return groups.ZarrTree(*zarr_store(location, options), "the store")
    file = as_file(location, options)
    return groups.ZarrTree(*zarr_store(file.location, options), str(file)) if signatures.is_zarr(file) else None


def open_tree(location: Location, options: StorageOptions) -> groups.Tree:
    """Open the HDF5, zarr or zipped zarr of an AnnData file as a tree of groups and arrays."""
    if tree := _zarr_at(location, options):
        return tree
    if not (file := as_file(location, options)).is_file():
        raise signatures.missing(file)
    if (container := _container_of(file)) not in ("hdf5", "zarr"):
        raise FormatError(f"{file} is not AnnData. Give an .h5ad file or a zarr folder.")
    return hdf5.Hdf5Tree(file) if container == "hdf5" else _zipped_zarr(file)


def _only(found: Sequence[Any]) -> Any:
    """Return the only file in `found`, and raise if there are several."""
    if len(found) > 1:
        raise FormatError(
            f"{found[0]} is one of {len(found)} files, but only a table can be spread over several. "
            "Read them one by one, and join them with te.concatenate."
        )
    return found[0]


def _container_for(format: Format | None, found: Container, label: object) -> Container:
    """Return the kind of file, such as "text" or "hdf5", to open as, given the `format` asked for and the kind `found`.

    If they disagree and the format comes in only one kind, that one is returned, as its reader gives the best error.
    """
    if format is None or found in format.containers:
        return found
    if format.name == "dense" and found == "parquet":
        from tensor_engine.formats.parquet import CELLS_ADVICE

        raise FormatError(f'{label} is Parquet, and format="dense" reads only text. {CELLS_ADVICE}')
    if found == "zarr" or len(format.containers) > 1 or format.containers[0] in ("zarr", "folder"):
        raise FormatError(f"{label} is not in {format.name} format. Leave format= out.")
    return format.containers[0]


def _with_names_beside(entries: Entries, file: File, request: Request, engine: Engine) -> Entries:
    """Return a text file's `entries` with labels from the 10x or FROSTT lists of names beside it, if there are any.

    The file's name, not its format, decides where to look.
    """
    from tensor_engine.formats.name_lists import frostt_axes

    if len(entries.shape) == 2 and tenx.has_lists(file):
        return replace(entries, axes=tenx.axes_beside(file, entries.shape, request.var_names, engine))
    if signatures.suffix_of(file)[0] not in (".tns", ".sptensor") or file.location.lower().startswith("http"):
        return entries
    found = frostt_axes(file, entries.shape, engine)
    shape = tuple(axis.labels.length if axis.labels else size for axis, size in zip(found, entries.shape, strict=True))
    return replace(entries, shape=shape, axes=found) if has_names(found) else entries


def _read_text(found: list[File], format: Format | None, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    from tensor_engine.tables.text.lines import Text

    texts = [Text.of(file, request.encoding, request.key) for file in found]
    request = replace(request, encoding=None, key=None if texts[0].content.member else request.key)
    if format is None:
        format = registry.identify("text", texts[0], request)
    elif format.is_table and not request.picks_columns and request.skip_rows is None:
        # Files with a header are often called .tns too, and the sizes in the header must not become entries.
        format = registry.recognised(texts[0], request, registry.held_by("text")) or format
    entries = format.read(texts if format.spans_files else _only(texts), request, engine, area)
    if request.labels and len(found) == 1 and "folder" not in format.containers:  # A folder's reader finds its own.
        return _with_names_beside(entries, found[0], request, engine)
    return entries


def _read_group(
    container: Container, group: groups.Group, format: Format | None, request: Request, engine: Engine, area: ScratchDir
) -> Entries:
    request.allow(group.label, *["key"] * isinstance(group, groups.Tree))
    with decoding(group.label), group.kept_open():
        entries = (format or registry.identify(container, group, request)).read(group, request, engine, area)
    return replace(entries, reader=Decoded(entries.reader, group.label))


def entries_at(
    location: Location,
    options: StorageOptions,
    format: Format | None,
    request: Request,
    engine: Engine,
    area: ScratchDir,
) -> Entries:
    """Open the file, folder or zarr store at `location`, and return a reader of its entries with their shape and axes.

    `format` is detected if it is None, and `request` has the options for parsing. Text is parsed at once, into the
    scratch folder `area`. Other formats are read on demand.
    """
    if tree := _zarr_at(location, options):
        return _read_group(_container_for(format, "zarr", tree.label), tree, format, request, engine, area)
    whole = as_file(location, options)
    in_folders = [each for each in registry.held_by("folder") if format in (None, each)]
    if in_folders and not whole.is_file() and not glob.has_magic(whole.name):
        found = whole.expand()
        if recognised := registry.recognised(found, request, in_folders):
            return recognised.read(found, request, engine, area)
    if not (found := tables.table_files(whole)):
        raise signatures.missing(whole)
    match container := _container_for(format, _container_of(found[0]), whole):
        case "text":
            return _read_text(found, format, request, engine, area)
        case "hdf5" | "zip" | "zarr":
            group = {"hdf5": hdf5.Hdf5Tree, "zip": groups.Archive, "zarr": _zipped_zarr}[container](_only(found))
            return _read_group(container, group, format, request, engine, area)
        case _:
            format = format or registry.identify(container, found[0], request)
            return format.read(found if format.spans_files else _only(found), request, engine, area)
