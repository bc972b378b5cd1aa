"""Choosing the format of a path."""

import errno
import os
from functools import partial
from typing import Any

from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats import npy
from tensor_engine.storage import File, Location, StorageOptions, as_file, zarr_store
from tensor_engine.streams import Options

_PARQUET, _HDF5, _ZIP = b"PAR1", b"\x89HDF", b"PK"


def _magic(file: File) -> bytes:
    with file.open() as stream:
        return stream.read(8)


def _missing(file: File) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder", str(file))


def _is_zarr(file: File) -> bool:
    return any(file.child(name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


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
    try:
        node = h5py.File(path, "r")[name or "/"]
    except KeyError:
        raise _missing(File(f"{path}/{name}")) from None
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
    if _is_zarr(file):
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
    if inside or not (file.path or magic):
        raise _missing(as_file(location, options))
    if magic.startswith(npy.MAGIC) or file.name.lower().endswith(".npy"):
        return npy.open_npy(*file.in_storage())
    raise FormatError(f"{file} is not a .npy file, a zarr array or an HDF5 file. Convert it to one of those.")


def _open_coords(storage_options: StorageOptions, location: Location, options: Options) -> Any:
    if isinstance(location, str | os.PathLike) and not _is_zarr(whole := as_file(location, storage_options)):
        files = whole.expand()
        if files and (
            files != [whole] or _magic(whole).startswith(_PARQUET) or whole.name.lower().endswith((".parquet", ".pq"))
        ):
            from tensor_engine.formats.parquet import ParquetTable

            return ParquetTable(files, options.columns, options.value, options.ndim)
        if files and not _magic(whole).startswith((npy.MAGIC, _HDF5, _ZIP)) and not whole.name.lower().endswith(".npy"):
            raise FormatError(f"{whole} is not a .npy, zarr or Parquet file. Convert it to one of those.")
    return open_array(location, storage_options)


def coordinate_options(ndim: int, columns: Any, storage_options: StorageOptions) -> Options:
    columns = [columns] if isinstance(columns, str) else None if columns is None else list(columns)
    return Options(ndim, partial(_open_coords, storage_options), columns)
