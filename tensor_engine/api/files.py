"""Choosing the format of a path."""

import errno
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats import npy
from tensor_engine.formats.entries import Request, decoding
from tensor_engine.formats.groups import ZARR_ROOTS
from tensor_engine.storage import File, Location, StorageOptions, as_file, zarr_store
from tensor_engine.streams import Options

if TYPE_CHECKING:
    from tensor_engine.formats.text.source import Text

_PARQUET, _HDF5, _ZIP = b"PAR1", b"\x89HDF", (b"PK\x03\x04", b"PK\x05\x06")
#: The text formats that have no header of their own.
TABLES = ("csv", "tsv", "tns")
TEXTS = ("tns", "sptensor", "mtx", "ttx", "csv", "tsv")
TEXT_SUFFIXES = {**{f".{name}": name for name in TEXTS}, ".mm": "mtx"}
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
#: The kind of file that a suffix promises.
_CONTAINERS = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".h5", ".hdf5", ".h5ad"), "hdf5"),
    **dict.fromkeys((".npz", ".zip"), "zip"),
    ".npy": "npy",
}


def _magic(file: File) -> bytes:
    if file.path and not os.path.isfile(file.path):
        raise FormatError(f"{file} is a pipe or a device, which cannot be read twice. Save its content to a file.")
    with file.open() as stream:
        return stream.read(8)


def missing(file: File) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder", str(file))


def is_zarr(file: File) -> bool:
    return any(file.child(name).is_file() for name in ZARR_ROOTS)


def suffix_of(file: File) -> tuple[str, str]:
    """That of the format, in lower case, and the codec that a further suffix names, if there is one."""
    stem, suffix = os.path.splitext(file.name.lower())
    return (os.path.splitext(stem)[1], _CODECS[suffix]) if suffix in _CODECS else (suffix, "")


def container_of(file: File) -> str:
    """One of parquet, hdf5, zip, npy and text: by the first bytes, or else by the suffix."""
    magic = _magic(file)
    for kind, start in ("parquet", _PARQUET), ("hdf5", _HDF5), ("zip", _ZIP), ("npy", npy.MAGIC):
        if magic.startswith(start):
            return kind
    return _CONTAINERS.get(suffix_of(file)[0], "text")


def text_format(text: "Text") -> str:
    """By the first line, or else by the suffix."""
    from tensor_engine.formats import matrix_market, sptensor

    if matrix_market.recognises(text):
        return "mtx"
    if sptensor.recognises(text):
        return "sptensor"
    format = TEXT_SUFFIXES.get(suffix_of(text.file)[0], "csv")
    return "mtx" if format == "ttx" else format


def table_files(whole: File) -> list[File]:
    """The file at a path, or the parts of one table that are in a folder or match a pattern."""
    files = whole.expand()
    kinds = {suffix_of(file)[0] for file in files}
    if len(kinds) > 1 and any(container_of(file) != "parquet" for file in files):
        raise FormatError(
            f"{whole} has files of several kinds: {', '.join(sorted(kinds)[:10])}. "
            "Give the path of one file, or a pattern such as folder/*.csv."
        )
    return files


def check_unpartitioned(whole: File, files: list[File]) -> None:
    """Writers leave a column out of the files if they name folders for it, and entries would collapse along it."""
    folders = [str(file).split("/")[:-1] for file in files]
    for names in zip(*folders, strict=False):
        if "=" in names[0] and len(set(names)) > 1:
            raise FormatError(
                f"{whole} is partitioned into folders such as {names[0]}, whose names are not read as a column. "
                "Read it with dask.dataframe for te.from_coords, or pick from the files' own columns with columns=."
            )


def _only_array(arrays: dict[str, Any], label: str) -> Any:
    if len(arrays) != 1:
        listing = f": {', '.join(sorted(arrays)[:20])}" if arrays else ""
        raise FormatError(f"{label} holds {len(arrays)} arrays{listing}. Give the path of one, as in {label}/name.")
    return next(iter(arrays.values()))


def _open_zarr(location: Location, options: StorageOptions, label: str) -> Any:
    import zarr

    store, path = zarr_store(location, options)
    try:
        node = zarr.open(store, path=path, mode="r")
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"Cannot read {label} as zarr: {error}") from None
    return node if isinstance(node, zarr.Array) else _only_array(dict(node.arrays()), label)


def _open_hdf5(path: str, name: str) -> Any:
    h5py = import_extra("h5py", "h5py")
    with decoding(path):
        opened = h5py.File(path, "r", rdcc_nbytes=0)  # chunks are read whole and once, so a cache only takes memory
    try:
        node = opened[name or "/"]
    except KeyError:
        raise missing(File(f"{path}/{name}")) from None
    if isinstance(node, h5py.Dataset):
        return node
    return _only_array(
        {key: item for key, item in node.items() if isinstance(item, h5py.Dataset)},
        f"{path}/{name}".rstrip("/"),
    )


def open_array(location: Location, options: StorageOptions) -> Any:
    """The array at a path: a .npy file, zarr, or a dataset of an HDF5 file as in ``file.h5/name``."""
    if not isinstance(location, str | os.PathLike):
        return _open_zarr(location, options, "the store")
    file = as_file(location, options)
    if is_zarr(file):
        return _open_zarr(file.location, options, str(file))
    inside = ""
    while file.path and not os.path.exists(file.path):
        parent, name = os.path.split(file.path)
        file, inside = File(parent), f"{name}/{inside}".rstrip("/")
    magic = _magic(file) if file.is_file() else b""
    if magic.startswith(_HDF5) and file.path:
        return _open_hdf5(file.path, inside)
    if magic.startswith(_ZIP) and file.path:
        from zarr.storage import StorePath, ZipStore

        return _open_zarr(StorePath(ZipStore(file.path, mode="r"), inside), None, str(file))
    if magic.startswith((_HDF5, *_ZIP)):
        raise FormatError(f"{file} is an HDF5 or zip file, whose arrays are only opened locally. Copy it here.")
    if inside or not (file.path or magic):
        raise missing(as_file(location, options))
    if magic.startswith(npy.MAGIC) or file.name.lower().endswith(".npy"):
        return npy.open_npy(*file.in_storage())
    raise FormatError(f"{file} is not a .npy file, a zarr array or an HDF5 file. Convert it to one of those.")


def _open_coords(storage_options: StorageOptions, location: Location, options: Options) -> Any:
    is_path = isinstance(location, str | os.PathLike)
    whole = as_file(location, storage_options) if is_path else None
    if whole is None or is_zarr(whole) or not (files := table_files(whole)):
        return open_array(location, storage_options)
    if (kind := container_of(files[0])) == "parquet":
        from tensor_engine.formats.parquet import ParquetTable

        return ParquetTable(files, options.columns, options.value, options.ndim)
    if kind != "text":
        return open_array(location, storage_options)

    from tensor_engine.formats.delimited import TextTable
    from tensor_engine.formats.text.source import Text

    texts = [Text.of(file) for file in files]
    if (format := text_format(texts[0])) not in TABLES:
        raise FormatError(f"{files[0]} is a tensor in {format} format, not a table of coordinates. Use te.read.")
    request = Request(options.shape, columns=options.columns, value_column=options.value)
    return TextTable(texts, request, format, options.ndim)


def column_list(columns: Any) -> list[Any] | None:
    return [columns] if isinstance(columns, str) else None if columns is None else list(columns)


def coordinate_options(ndim: int, columns: Any, storage_options: StorageOptions) -> Options:
    return Options(ndim, partial(_open_coords, storage_options), column_list(columns))
