"""Opening gridded data with its coordinates: from xarray, a zarr group, a netCDF file, or many such files."""

import copy
import glob
import math
import os
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.api.sources import REFERENCES, containing_file, data_names
from tensor_engine.cf.packing import CF_ATTRIBUTES, PACKING, as_datetimes, plain_attribute, time_units, without
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats import netcdf
from tensor_engine.formats.hdf5 import Hdf5Tree
from tensor_engine.formats.signatures import HDF5, is_zarr, magic_of, missing
from tensor_engine.grids.column_matching import measure_of
from tensor_engine.grids.coordinates import Coordinate, calendar_of, decoded, first_plane, text_attribute, units_of
from tensor_engine.grids.file_sets import combined
from tensor_engine.grids.gridded import Grid, Variable
from tensor_engine.ingest import is_location
from tensor_engine.model import Array
from tensor_engine.notes import warn
from tensor_engine.sources import Source, as_source, hdf5_source, is_instance, read_all
from tensor_engine.sources.adapters import stored_source
from tensor_engine.storage import File, StorageOptions, as_file, zarr_store
from tensor_engine.storage.damage import decoding
from tensor_engine.tables.names import listed

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_READ_AT_ONCE = 2**12  # A coordinate of up to so many values is read while its file is open.


@dataclass(frozen=True)
class _Member:
    """An array of a zarr, netCDF or xarray group, with its dimensions, shape, type and attributes.

    ``source()`` opens it for reading chunk by chunk, and ``values()`` reads it whole. For an array in a file, both must
    be called while that file is open.
    """

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any]
    source: Callable[[], Source]
    values: Callable[[], Any]


def _dims(name: str, given: Sequence[Any], ndim: int) -> tuple[str, ...]:
    """Return the names of an array's dimensions. An unnamed one gets a name that no other array shares."""
    return tuple(str(dim or f"{name}_dim_{axis}") for axis, dim in enumerate(given or [None] * ndim))


def _chosen_names(names: Sequence[str], wanted: Sequence[str] | None, label: str, is_all: bool = True) -> Sequence[str]:
    """Return the `wanted` variable names that are among `names`, or all `names` if `wanted` is None.

    With `is_all`, a wanted name that is absent raises a ValueError, in which `label` names the file.
    """
    if wanted is None:
        return names
    if is_all and (absent := [name for name in wanted if name not in names]):
        raise ValueError(f"{label} has no variable {absent[0]!r}. It has {listed(names)}.")
    return [name for name in wanted if name in names]


def _with_bounds_units(members: Mapping[str, _Member]) -> dict[str, _Member]:
    """Return a group's arrays, with each CF bounds variable given the units and the calendar of its coordinate.

    A bounds variable that has units of time of its own keeps them.
    """
    found = dict(members)
    for parent in members.values():
        for name in (text_attribute(parent.attributes, key) for key in ("bounds", "climatology")):
            if (own := members.get(name)) is not None:
                inherited = {key: parent.attributes[key] for key in ("units", "calendar") if key in parent.attributes}
                attributes = {**own.attributes, **inherited, **time_units(own.attributes)}
                found[name] = replace(own, attributes=attributes, source=partial(_bounds_source, own, parent))
    return found


def _bounds_source(bounds: _Member, parent: _Member) -> Source:
    """Open the CF bounds variable `bounds`, which has the edges of the cells of the coordinate `parent`, for reading.

    It gets the time units and the calendar of `parent` where it has none of its own.
    """
    source = copy.copy(bounds.source())
    source.attributes = {**time_units(parent.attributes), **source.attributes}
    return source


def _decoded(read: Callable[[], Array], attributes: Mapping[str, Any], label: str) -> Array:
    return decoded(read(), attributes, label)


def _coordinate(name: str, member: _Member, label: str, decode: bool, is_data: bool) -> Coordinate | None:
    """Return an array of a grid as a `Coordinate` to match points against, or None if its type or shape rules that out.

    `is_data` says that the file lists it as a data variable. `label` names the file in errors.
    """
    dims, shape, kind, attributes = member.dims, member.shape, member.dtype.kind, member.attributes
    if member.dtype == "S1" and len(dims) == 2 and (dims[0] == name or not is_data):
        # Classic netCDF stores text as characters along a further axis.
        return Coordinate(dims[:1], shape[:1], np.array([b"".join(row) for row in member.values().tolist()]).view)
    holds_dates = kind == "M" or " since " in text_attribute(attributes, "units")
    if kind not in "biufmM":  # Text and objects cannot be read in chunks. Of those, only bounds have two axes.
        if is_data or kind not in "OTSU" or (len(dims) > 1 and shape[1:] != (2,)):
            return None
        values = np.asarray(member.values())
        holds_dates = values.dtype.kind == "M" or bool(calendar_of(values))
        return Coordinate(dims, shape, partial(as_datetimes, values), attributes, holds_dates=holds_dates)
    found = Coordinate(dims, shape, member.values, attributes, units_of(attributes, decode), holds_dates, is_data)
    is_place = measure_of(name, found) in ("lat", "lon")
    if len(dims) > (1 if is_data else 2) and not is_place:
        return None
    source = member.source()
    stored: Callable[[], Array] = partial(read_all, source)
    if len(dims) > 2:
        found, stored = replace(found, dims=dims[-2:], shape=source.shape[-2:]), partial(first_plane, source)
    else:
        found = replace(found, shape=source.shape)
        if not is_data and not source.is_in_dask and math.prod(source.shape) <= _READ_AT_ONCE:
            stored = stored().view
    return replace(found, read=partial(_decoded, stored, source.attributes, f"{label}/{name}") if decode else stored)


def _coordinates(
    members: Mapping[str, _Member], data: Collection[str], label: str, decode: bool
) -> dict[str, Coordinate]:
    """Return, by name, the arrays of a group that can serve as coordinates for locating points.

    The data variables, named in `data`, are considered too, as many files list latitudes and longitudes among them.
    """
    found = {name: _coordinate(name, member, label, decode, name in data) for name, member in members.items()}
    return {name: coordinate for name, coordinate in found.items() if coordinate}


def _variable(member: _Member, decode: bool) -> Variable:
    source, named = as_source(member.source(), decode, for_table=True), text_attribute(member.attributes, "coordinates")
    return Variable(member.dims, source, units_of(member.attributes, decode), tuple(named.split()))


def _grid(members: Mapping[str, _Member], label: str, wanted: Sequence[str] | None, decode: bool, is_all: bool) -> Grid:
    """Return a `Grid` of a group's coordinates and its `wanted` variables, given the group's arrays by name.

    If `wanted` is None, it has all the data variables except those of text. `is_all` says that the group is the whole
    source, so that a wanted variable that it lacks is an error. `decode` says whether to apply the CF attributes.
    """
    members = _with_bounds_units(members)
    data = data_names({name: (each.dims, each.attributes) for name, each in members.items()})
    coordinates = _coordinates(members, data, label, decode)
    data = [name for name in data if name not in coordinates or coordinates[name].is_data]
    names = _chosen_names(list(members) if wanted else data, wanted, label, is_all)
    if not wanted and (text := [name for name in names if members[name].dtype.kind in "OTS" and members[name].dims]):
        warn(f"The variables {listed(text)} hold text, and are left out. To sample them, open the source with xarray.")
    names = [name for name in names if wanted or members[name].dtype.kind not in "OTS"]
    return Grid({name: _variable(members[name], decode) for name in names}, coordinates, label)


def _zarr_members(group: Any) -> dict[str, _Member]:
    from tensor_engine.sources.zarr_source import ZarrSource, zarr_dims

    return {
        name: _Member(
            _dims(name, list(zarr_dims(array)), array.ndim),
            array.shape,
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
            each.dims, each.shape, each.dtype, each.attrs | each.cf_attributes, source, partial(_stored_values, source)
        )
    return members


def _stored_values(source: Callable[[], Source]) -> Any:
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
            members[name] = _Member(
                dims, dataset.shape, dataset.dtype, attributes, source, partial(dataset.__getitem__, ...)
            )
    return members


@contextmanager
def _members(whole: File) -> Iterator[tuple[Mapping[str, _Member], str]]:
    """Open the zarr or netCDF group at the path `whole`, and yield once its arrays by name, together with a name.

    If the path leads to an array, its group is opened and the name is the array's. Otherwise the name is empty.
    """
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


def _grid_files(whole: File) -> list[File]:
    """Return the files or zarr groups that match a pattern or lie in a folder. Any other path stands for itself."""
    is_web = whole.location.lower().startswith(("http://", "https://"))
    if is_web or whole.is_file() or is_zarr(whole):
        return [whole]
    if glob.has_magic(whole.location):
        roots = (file for name in ("zarr.json", ".zgroup") for file in whole.child(name).expand())
        if groups := [File(posixpath.dirname(root.location), whole.options) for root in roots]:
            return groups
    return whole.expand() or [whole]


def _xarray_source(name: str, variable: Any) -> Source:
    if variable.dtype.kind in "OT":
        values = variable.values if variable.ndim <= 1 or variable.shape[1:] == (2,) else None
        if values is not None and calendar_of(values):
            values = np.array([each.isoformat() for each in values.flat], object).reshape(values.shape)
        if values is None or not all(isinstance(each, str) for each in values.flat):
            raise TypeError(f"The variable {name!r} holds objects. Convert it, or choose others with variables=.")
        variable = variable.copy(data=np.array(values.tolist(), str))
    return stored_source(variable)


def _xarray_member(name: str, variable: Any) -> _Member:
    # xarray moves the attributes that it has applied into the encoding, where "dtype" means something else.
    attributes = {**without(variable.encoding, "dtype", *PACKING), **variable.attrs}
    is_plain = isinstance(variable.dtype, np.dtype)  # An index of times with a zone is not, and gives them as UTC.
    dtype = variable.dtype if is_plain else np.dtype(object)
    values = partial(getattr, variable if is_plain or variable.ndim != 1 else variable.to_index(), "values")
    source = partial(_xarray_source, name, variable)
    return _Member(tuple(map(str, variable.dims)), variable.shape, dtype, attributes, source, values)


def _from_xarray(source: Any, wanted: Sequence[str] | None, decode: bool) -> Grid:
    is_array = is_instance(source, "xarray", "DataArray")
    variables = source.coords.variables if is_array else source.variables
    members = _with_bounds_units({str(name): _xarray_member(str(name), each) for name, each in variables.items()})
    if is_array:
        name = "value" if source.name is None else str(source.name)
        given, data = {name: _xarray_member(name, source.variable)}, []
    else:
        described = data_names({name: (each.dims, each.attributes) for name, each in members.items()})
        data = [name for name in map(str, source.data_vars) if name in described]
        given = members if wanted else {name: members[name] for name in data}
    chosen = {name: _variable(given[name], decode) for name in _chosen_names(list(given), wanted, "The source")}
    return Grid(chosen, _coordinates(members, data, "the source", decode), "the source")


def open_grid(source: Any, wanted: Sequence[str] | None, decode: bool, options: StorageOptions) -> Grid:
    """Open the source of `sample` as a grid with the `wanted` variables, or all that hold data. No file stays open."""
    if is_instance(source, "xarray", "Dataset", "DataArray"):
        return _from_xarray(source, wanted, decode)
    if is_location(source) and not isinstance(source, str | os.PathLike):
        source = _open_zarr(source, options, "the store")
    if is_instance(source, "zarr", "Group"):
        return _grid(_zarr_members(source), "the zarr group", wanted, decode, True)
    paths = list(source) if isinstance(source, list | tuple | Iterator) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"Cannot sample a {type(source).__name__}. Give an xarray Dataset or DataArray, or the path of a zarr "
            "group or a netCDF file, or a pattern of those. For an array without coordinates, use te.gather."
        )
    files, grids = [file for path in paths for file in _grid_files(as_file(path, options))], []
    for file in files:
        with _members(file) as (members, name):
            grids.append(_grid(members, str(file), [name] if name else wanted, decode, len(files) == 1))
    grid = combined(grids)
    return Grid(
        {name: grid.variables[name] for name in _chosen_names(list(grid.variables), wanted, grid.label)},
        grid.coordinates,
        grid.label,
    )
