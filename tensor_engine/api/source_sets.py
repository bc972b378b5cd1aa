"""Opening several sources for one join, with their axes in one order."""

from collections.abc import Mapping
from typing import Any

from tensor_engine.api.dense import open_dense
from tensor_engine.api.sources import REFERENCES, data_names
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.labels import has_names
from tensor_engine.notes import warn
from tensor_engine.sources import DenseTensor, Source, as_source, is_instance
from tensor_engine.storage import StorageOptions
from tensor_engine.tensor.labelled import elementwise_axes

Dims = tuple[str | None, ...]


def _data_vars(dataset: Any) -> dict[Any, Any]:
    """Return the data variables of an xarray Dataset, each with its axes in the order of the first."""
    variables = dict(dataset.data_vars)
    dims = next((variable.dims for variable in variables.values()), ())
    if odd := [name for name, variable in variables.items() if set(variable.dims) != set(dims)]:
        raise ValueError(
            f"The variable {odd[0]!r} has dimensions {variables[odd[0]].dims}, and the first has {dims}. "
            "Select variables with the same dimensions, as in dataset[['a', 'b']]."
        )
    return {name: variable.transpose(*dims) for name, variable in variables.items()}


def _references(array: Any) -> Mapping[str, Any]:
    """Return the attributes of a zarr, HDF5 or netCDF array, to find which other arrays are its coordinates or bounds.

    If it has no mapping `attrs`, only the CF attributes that name other arrays are returned.
    """
    attributes = getattr(array, "attrs", None)
    if isinstance(attributes, Mapping):
        return attributes
    return {name: getattr(array, name) for name in REFERENCES if hasattr(array, name)}


def _without_coordinates(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the data variables of a group, or all its arrays if they have one shape and so can be read together."""
    if len({array.shape for array in arrays.values()}) <= 1:
        return arrays
    members = {}
    for name, array in arrays.items():
        try:
            members[name] = as_source(array, decode=False).dims, _references(array)
        except TypeError:  # The array holds text, so it is taken for the labels of an axis.
            members[name] = (name,), {}
    return {name: arrays[name] for name in data_names(members)} or arrays


def members(source: Any) -> Mapping[Any, Any] | None:
    """Return the arrays of a mapping, a dataset or a group by name, or None if `source` is a single array."""
    if is_instance(source, "xarray", "Dataset"):
        return _data_vars(source)
    if is_instance(source, "zarr", "Group"):
        if not (arrays := dict(sorted(source.arrays()))):
            raise ValueError("The zarr group lists no arrays. Give them by name, as in {'a': group['a']}.")
        return _without_coordinates(arrays)
    if is_instance(source, "h5py", "Group"):
        return _without_coordinates({name: source[name] for name in source if not hasattr(source[name], "keys")})
    netcdf_groups = ("netCDF4", "Dataset"), ("h5netcdf.core", "Group"), ("scipy.io", "netcdf_file")
    if any(is_instance(source, module, name) for module, name in netcdf_groups):
        return _without_coordinates(source.variables)
    return source if isinstance(source, Mapping) else None


def _listing(dims: Mapping[Any, Dims]) -> str:
    return ", ".join(f"{name!r} has {names or 'none'}" for name, names in dims.items())


def _align(sources: dict[Any, Source | SparseTensor]) -> Dims:
    """Make the axes of several arrays agree by their names, and return the name of each axis, or () if none is named.

    If all have the same names in different orders, the items of `sources` are replaced by transposes in the first one's
    order. Otherwise axes are matched by position, and an axis whose names differ gets None, with a warning. Raise
    ValueError if that would put one name on two axes.
    """
    dims = {
        name: source.dims if isinstance(source, Source) or has_names(source._axes) else ()
        for name, source in sources.items()
    }
    named = [names for names in dims.values() if names]
    if len(set(named)) <= 1:
        return named[0] if named else ()
    first = named[0]
    is_permutable = len(named) == len(dims) and None not in first and len(set(first)) == len(first)
    if is_permutable and all(len(names) == len(first) and set(names) == set(first) for names in named):
        for name, source in sources.items():
            order = [source.dims.index(dim) for dim in first]  # type: ignore[arg-type]
            if isinstance(source, Source):
                sources[name] = DenseTensor(source).transpose(order)._source
            else:
                sources[name] = source.transpose(order)
        return first
    # Otherwise they go by position, if that puts no name on two axes.
    places = {(dim, axis) for names in named for axis, dim in enumerate(names) if dim}
    if len(places) > len({dim for dim, _ in places}) or len(set(map(len, named))) > 1:
        raise ValueError(
            f"The sources cannot be aligned by the names of their dimensions: {_listing(dims)}. "
            "Transpose them to one order, or join them separately."
        )
    by_axis = [set(filter(None, names)) for names in zip(*named, strict=True)]
    if max(map(len, by_axis)) > 1:
        warn(
            f"The sources name their dimensions differently, and are matched by position: {_listing(dims)}. "
            "Rename the dimensions, or join the sources separately."
        )
    return tuple(min(names) if len(names) == 1 else None for names in by_axis)


def open_sources(
    arrays: Mapping[Any, Any], decode: bool | None, options: StorageOptions
) -> tuple[list[Source | SparseTensor], Dims]:
    """Open the values of `arrays` for reading at the same points, and return a list of them and their axes' names.

    Sparse tensors are not opened, and `decode` says whether to apply the CF attributes of the others. All are
    transposed to the first one's order of named axes where that is possible, and must then have one shape.
    """
    if not arrays:
        raise ValueError("The mapping of sources is empty. Give at least one.")
    sources: dict[Any, Source | SparseTensor] = {
        name: array
        if isinstance(array, SparseTensor)
        else open_dense(array, decode=decode, storage_options=options)._source
        for name, array in arrays.items()
    }
    dims = _align(sources)
    if len({opened.shape for opened in sources.values()}) > 1:
        shapes = ", ".join(f"{name!r} has {opened.shape}" for name, opened in sources.items())
        raise ValueError(f"The sources must have one shape, but {shapes}. Join them separately.")
    if tensors := [source for source in sources.values() if isinstance(source, SparseTensor)]:
        elementwise_axes(tensors, tensors[0]._engine.memory)  # Their labels must agree.
    return list(sources.values()), dims
