"""Opening gridded data with its coordinates: from xarray, a zarr group, a netCDF file, or many such files."""

import glob
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.api.files import HDF5, is_zarr, magic_of, missing
from tensor_engine.api.sources import REFERENCES, containing_file, data_names
from tensor_engine.dense import Source, as_source, hdf5_source, is_instance, read_all
from tensor_engine.dense.gridded import Coordinate, Grid, Variable, as_datetimes, combined, decoded
from tensor_engine.dense.packing import CF_ATTRIBUTES, plain_attribute
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats import netcdf
from tensor_engine.formats.entries import decoding
from tensor_engine.formats.hdf5 import Hdf5Tree
from tensor_engine.ingest import is_location, listed
from tensor_engine.notes import warn
from tensor_engine.storage import File, StorageOptions, as_file, zarr_store

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


@dataclass(frozen=True)
class _Member:
    """An array of a group, for as long as its file is open."""

    dims: tuple[str, ...]
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any]
    source: Callable[[], Source]
    values: Callable[[], Any]


def _dims(name: str, given: Sequence[Any], ndim: int) -> tuple[str, ...]:
    """An axis without a name is shared with no other array."""
    return tuple(str(dim or f"{name}_dim_{axis}") for axis, dim in enumerate(given or [None] * ndim))


def _chosen(names: Sequence[str], wanted: Sequence[str] | None, label: str, is_all: bool = True) -> Sequence[str]:
    if wanted is None:
        return names
    if is_all and (absent := [name for name in wanted if name not in names]):
        raise ValueError(f"{label} has no variable {absent[0]!r}. It has {listed(names)}.")
    return [name for name in wanted if name in names]


def _grid(members: Mapping[str, _Member], label: str, wanted: Sequence[str] | None, decode: bool, is_all: bool) -> Grid:
    """`is_all` says that no other file can hold what is `wanted`."""
    data, coordinates = data_names({name: (each.dims, each.attributes) for name, each in members.items()}), {}
    for name, member in members.items():
        is_spelled = member.dtype == "S1" and len(member.dims) == 2 and member.dims[0] == name  # classic netCDF's text
        if is_spelled:
            coordinates[name] = Coordinate((name,), np.array([b"".join(row) for row in member.values().tolist()]))
        elif name not in data:
            values = np.asarray(member.values()) if len(member.dims) == 1 else None
            if decode and values is not None:
                values = decoded(values, member.attributes, f"{label}/{name}")
            coordinates[name] = Coordinate(member.dims, values, member.attributes)
    names = _chosen([name for name in members if wanted or name not in coordinates], wanted, label, is_all)
    if not wanted and (text := [name for name in names if members[name].dtype.kind in "OTS" and members[name].dims]):
        warn(f"The variables {listed(text)} hold text, and are left out. To sample them, open the source with xarray.")
    names = [name for name in names if wanted or members[name].dtype.kind not in "OTS"]
    return Grid(
        {name: Variable(members[name].dims, as_source(members[name].source(), decode)) for name in names},
        coordinates,
        label,
    )


def _zarr_members(group: Any) -> dict[str, _Member]:
    from tensor_engine.dense.zarr_source import ZarrSource, zarr_dims

    return {
        name: _Member(
            _dims(name, list(zarr_dims(array)), array.ndim),
            array.dtype,
            dict(array.attrs),
            partial(ZarrSource, array),
            partial(array.__getitem__, ...),
        )
        for name, array in sorted(group.arrays())
    }


def _open_zarr(location: Any, options: StorageOptions, label: str) -> Any:
    import zarr

    store, path = zarr_store(location, options)
    try:
        return zarr.open(store, path=path, mode="r")
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"Cannot read {label} as zarr: {error}") from None


def _classic_members(file: File) -> dict[str, _Member]:
    members = {}
    for name, each in netcdf.variables(file).items():
        source = partial(netcdf.source, file, name, each, may_map=False)
        members[name] = _Member(
            each.dims, each.dtype, each.attrs | each.cf_attributes, source, partial(_stored, source)
        )
    return members


def _stored(source: Callable[[], Source]) -> Any:
    return read_all(source())


def _hdf5_members(group: Any, file: File) -> dict[str, _Member]:
    h5py, members = import_extra("h5py", "h5py"), {}
    for key, dataset in group.items():
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            continue
        if not str(plain_attribute(dataset.attrs.get("NAME", ""))).startswith(_BARE_DIMENSION):
            name = key.removeprefix(hdf5_source.NON_COORDINATE)
            attributes = {
                each: dataset.attrs[each]
                for each in (*CF_ATTRIBUTES, *REFERENCES, "standard_name")
                if each in dataset.attrs
            }
            source = partial(hdf5_source.of_dataset, dataset, file, as_netcdf=hdf5_source.is_netcdf(dataset))
            dims = _dims(name, hdf5_source.hdf5_dims(dataset), dataset.ndim)
            members[name] = _Member(dims, dataset.dtype, attributes, source, partial(dataset.__getitem__, ...))
    return members


@contextmanager
def _members(whole: File) -> Iterator[tuple[Mapping[str, _Member], str]]:
    """Those of the group that a path leads to or into, and the name of the array if it leads to one."""
    if is_zarr(whole):
        node, name = _open_zarr(whole.location, whole.options, str(whole)), ""
        if is_instance(node, "zarr", "Array"):
            parent, name = posixpath.split(whole.location.rstrip("/"))
            if not is_zarr(File(parent, whole.options)):
                raise FormatError(f"{whole} is a zarr array in no group, so it has no coordinates. Use te.gather.")
            node = _open_zarr(parent, whole.options, str(whole))
        yield _zarr_members(node), name
        return
    file, inside = containing_file(whole)
    magic = magic_of(file) if file.is_file() else b""
    if magic.startswith(netcdf.MAGIC):
        yield _classic_members(file), inside
    elif magic.startswith(HDF5):
        tree = Hdf5Tree(file)
        with decoding(file):
            group, name = (inside, "") if inside in tree and not tree.is_array(inside) else posixpath.split(inside)
            place = tree.place(group)[0]
        with tree.node(group) as node:
            with decoding(file):
                members = _hdf5_members(node, place)
            yield members, name
    elif inside:
        raise missing(whole)
    else:
        raise FormatError(f"{file} is not a zarr group or a netCDF file. Open it with xarray, and give the Dataset.")


def _expanded(whole: File) -> list[File]:
    """The files or zarr groups that match a pattern or lie in a folder. Any other path stands for itself."""
    is_web = whole.location.lower().startswith(("http://", "https://"))
    if is_web or whole.is_file() or is_zarr(whole):
        return [whole]
    if glob.has_magic(whole.location):
        roots = (file for name in ("zarr.json", ".zgroup") for file in whole.child(name).expand())
        if groups := [File(posixpath.dirname(root.location), whole.options) for root in roots]:
            return groups
    return whole.expand() or [whole]


def _from_xarray(source: Any, wanted: Sequence[str] | None, decode: bool) -> Grid:
    if is_instance(source, "xarray", "DataArray"):
        given = {"value" if source.name is None else str(source.name): source}
    else:
        described = {name: (each.dims, {**each.encoding, **each.attrs}) for name, each in source.variables.items()}
        names = source.variables if wanted else [name for name in data_names(described) if name in source.data_vars]
        given = {str(name): source[name] for name in names}
    variables, coordinates = {}, {}
    for name in _chosen(list(given), wanted, "The source"):
        variable = given[name].variable
        if variable.dtype.kind in "OT":
            variable = variable.compute() if variable.ndim <= 1 else variable
            if variable.ndim > 1 or not all(isinstance(each, str) for each in variable.values.flat):
                raise TypeError(f"The variable {name!r} holds objects. Convert it, or choose others with variables=.")
            variable = variable.copy(data=np.array(variable.values.tolist(), str))
        variables[name] = Variable(tuple(map(str, variable.dims)), as_source(variable, decode))
    for name, array in source.coords.items():
        values = None
        if array.ndim == 1:  # Times with a zone come as UTC.
            values = array.to_index().values if name in source.indexes else array.values
            values = as_datetimes(decoded(np.asarray(values), array.attrs, str(name)) if decode else np.asarray(values))
        coordinates[str(name)] = Coordinate(tuple(map(str, array.dims)), values, array.attrs)
    return Grid(variables, coordinates, "the source")


def open_grid(source: Any, wanted: Sequence[str] | None, decode: bool, options: StorageOptions) -> Grid:
    """With the variables that are `wanted`, or else all that hold data. No file stays open."""
    if is_instance(source, "xarray", "Dataset", "DataArray"):
        return _from_xarray(source, wanted, decode)
    if is_location(source) and not isinstance(source, str | os.PathLike):
        source = _open_zarr(source, options, "the store")
    if is_instance(source, "zarr", "Group"):
        return _grid(_zarr_members(source), "the zarr group", wanted, decode, True)
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"Cannot sample a {type(source).__name__}. Give an xarray Dataset or DataArray, or the path of a zarr "
            "group or a netCDF file, or a pattern of those. For an array without coordinates, use te.gather."
        )
    files, grids = [file for path in paths for file in _expanded(as_file(path, options))], []
    for file in files:
        with _members(file) as (members, name):
            grids.append(_grid(members, str(file), [name] if name else wanted, decode, len(files) == 1))
    grid = combined(grids)
    return Grid(
        {name: grid.variables[name] for name in _chosen(list(grid.variables), wanted, grid.label)},
        grid.coordinates,
        grid.label,
    )
