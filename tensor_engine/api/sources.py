"""Opening the dense array at a path."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from tensor_engine.cf.packing import plain_attribute
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats import netcdf, npy
from tensor_engine.formats.hdf5 import Hdf5Tree
from tensor_engine.formats.signatures import HDF5, NPY, ZIP, is_zarr, magic_of, missing
from tensor_engine.sources import hdf5_files, hdf5_source
from tensor_engine.storage import File, Location, StorageOptions, as_file, zarr_store
from tensor_engine.storage.damage import decoding

#: In these CF attributes, a variable names other variables that only describe it.
REFERENCES = ("coordinates", "bounds", "climatology", "grid_mapping")


def data_names(members: Mapping[Any, tuple[Iterable[Any], Mapping[str, Any]]]) -> list[Any]:
    """Return the names of the members that hold data, leaving out coordinates, bounds and grid mappings.

    `members` has the dimensions and the attributes of each array, by its name.
    """
    described = {
        word.rstrip(":")
        for _, attributes in members.values()
        for key in REFERENCES
        for word in str(plain_attribute(attributes.get(key, ""))).split()
    }
    return [name for name, (dims, _) in members.items() if name not in described and tuple(dims) != (name,)]


def _only(members: Mapping[str, tuple[Iterable[Any], Mapping[str, Any]]], label: str) -> str:
    """Return the name of a group's only data variable or array, and raise if there is not exactly one."""
    names = data_names(members) or list(members)
    if len(names) != 1:
        listing = f": {', '.join(sorted(names)[:20])}" if names else " that can be listed"
        raise FormatError(f"{label} holds {len(names)} arrays{listing}. Give the path of one, as in {label}/name.")
    return names[0]


def _open_zarr(location: Location, options: StorageOptions, label: str) -> Any:
    import zarr

    from tensor_engine.sources.zarr_source import zarr_dims

    store, path = zarr_store(location, options)
    try:
        node = zarr.open(store, path=path, mode="r")
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"Cannot read {label} as zarr: {error}") from None
    if isinstance(node, zarr.Array):
        return node
    arrays = dict(node.arrays())
    return arrays[_only({name: (zarr_dims(array), array.attrs) for name, array in arrays.items()}, label)]


def _hdf5_member(tree: Hdf5Tree, group: str) -> str:
    """Return the path of the only data variable or array in an HDF5 group."""
    h5py, members = import_extra("h5py", "h5py"), {}
    with tree.node(group) as parent:
        for name in parent:
            is_link = not isinstance(parent.get(name, getlink=True), h5py.HardLink)
            with tree.node(posixpath.join(group, name)) if is_link else nullcontext(parent[name]) as node:
                if isinstance(node, h5py.Dataset):
                    references = {key: node.attrs[key] for key in REFERENCES if key in node.attrs}
                    members[name] = [name] * (node.ndim == 1 and node.is_scale), references
    return posixpath.join(group, _only(members, f"{tree.label}/{group}".rstrip("/")))


def _open_hdf5(file: File, name: str) -> Any:
    tree = Hdf5Tree(file)
    with decoding(file):
        folder, last = posixpath.split(name)
        if (hidden := posixpath.join(folder, hdf5_source.NON_COORDINATE + last)) in tree:
            name = hidden
        if name in tree and not tree.is_array(name):
            name = _hdf5_member(tree, name)
        is_there = name in tree
    if not is_there:
        raise missing(file.child(name))
    file, path = tree.place(name)
    # A local file stays open, so that reading a few cells does not have to open it each time.
    with nullcontext(hdf5_files.open_local(file.path)[path]) if file.path else tree.node(name) as dataset:
        return hdf5_source.of_dataset(dataset, file, as_netcdf=hdf5_source.is_netcdf(dataset))


def _open_netcdf(file: File, name: str) -> Any:
    variables = netcdf.variables(file)
    name = name or _only({key: (each.dims, each.attrs) for key, each in variables.items()}, str(file))
    if name not in variables:
        raise FileNotFoundError(f"{file} has no variable {name}. Give one of: {', '.join(sorted(variables)[:20])}.")
    return netcdf.source(file, name, variables[name])


def containing_file(whole: File) -> tuple[File, str]:
    """Return the file or local folder that a path leads into, and the rest of the path. Raise if there is none."""
    if whole.path:
        root, path, query = "", whole.path, ""
    else:
        scheme, _, rest = whole.location.partition("://")
        path, mark, query = rest.partition("?") if scheme.lower() in ("http", "https") else (rest, "", "")
        root, query = f"{scheme}://", mark + query
    file, inside = whole, ""
    while not (os.path.exists(file.path) if file.path else file.is_file()):
        path, name = posixpath.split(path.rstrip("/"))
        if "/" not in path:
            raise missing(whole)
        file, inside = File(root + path + query, whole.options), f"{name}/{inside}".rstrip("/")
    return file, inside


def open_array(location: Location, options: StorageOptions) -> Any:
    """Open the array at a path: a .npy file, zarr, or a variable of an HDF5 or netCDF file as in ``file.nc/name``."""
    if not isinstance(location, str | os.PathLike):
        return _open_zarr(location, options, "the store")
    whole = as_file(location, options)
    if is_zarr(whole):
        return _open_zarr(whole.location, options, str(whole))
    file, inside = containing_file(whole)
    magic = magic_of(file) if file.is_file() else b""
    if magic.startswith(netcdf.MAGIC):
        return _open_netcdf(file, inside)
    if magic.startswith(ZIP):
        if not file.path:
            raise FormatError(f"{file} is a zip file, whose arrays are only opened locally. Copy it here.")
        from zarr.storage import StorePath, ZipStore

        return _open_zarr(StorePath(ZipStore(file.path, mode="r"), inside), None, str(file))
    if magic.startswith(HDF5):
        if not (inside or file.path or file.in_bucket()):
            raise FormatError(f"{file} is an HDF5 file. Copy it here, or give the path of an array, as in {file}/name.")
        return _open_hdf5(file, inside)
    if inside:
        raise missing(whole)
    if magic.startswith(NPY) or file.name.lower().endswith(".npy"):
        return npy.open_npy(*file.in_storage())
    raise FormatError(f"{file} is not a .npy file, a zarr array, HDF5 or netCDF. Convert it to one of those.")
