"""Opening the dense array at a path."""

import os
from typing import Any

from tensor_engine.api.files import HDF5, ZIP, is_zarr, magic_of, missing
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats import npy
from tensor_engine.formats.entries import decoding
from tensor_engine.storage import File, Location, StorageOptions, as_file, zarr_store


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
    magic = magic_of(file) if file.is_file() else b""
    if magic.startswith(HDF5) and file.path:
        return _open_hdf5(file.path, inside)
    if magic.startswith(ZIP) and file.path:
        from zarr.storage import StorePath, ZipStore

        return _open_zarr(StorePath(ZipStore(file.path, mode="r"), inside), None, str(file))
    if magic.startswith((HDF5, *ZIP)):
        raise FormatError(f"{file} is an HDF5 or zip file, whose arrays are only opened locally. Copy it here.")
    if inside or not (file.path or magic):
        raise missing(as_file(location, options))
    if magic.startswith(npy.MAGIC) or file.name.lower().endswith(".npy"):
        return npy.open_npy(*file.in_storage())
    raise FormatError(f"{file} is not a .npy file, a zarr array or an HDF5 file. Convert it to one of those.")
