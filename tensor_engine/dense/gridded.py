"""Gridded data: variables on named dimensions, and the coordinates of those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensor_engine.dense.concatenated import Concatenated
from tensor_engine.dense.packing import cf_attributes, plain_attribute, unpacker
from tensor_engine.dense.source import Source
from tensor_engine.dense.views import transposed
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.model import Array

_DURATIONS = ("days", "hours", "minutes", "seconds")
_MEANINGS = {
    "latitude": "lat",
    "longitude": "lon",
    "degrees_north": "lat",
    "degree_north": "lat",
    "degrees_east": "lon",
    "degree_east": "lon",
}


@dataclass(frozen=True)
class Variable:
    dims: tuple[str, ...]
    source: Source


@dataclass(frozen=True)
class Coordinate:
    dims: tuple[str, ...]
    #: None unless it has one dimension.
    values: Array | None
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def meaning(self) -> str | None:
        """By its attributes: "lat" or "lon"."""
        name, units = (str(plain_attribute(self.attributes.get(key))) for key in ("standard_name", "units"))
        return _MEANINGS.get(name) or _MEANINGS.get(units)

    def as_durations(self) -> Array | None:
        """Numbers in units such as hours, as forecasts give their steps, are durations if the points are."""
        units = str(plain_attribute(self.attributes.get("units")))
        if self.values is None or self.values.dtype.kind not in "iuf" or units not in _DURATIONS:
            return self.values
        return import_extra("pandas", "xarray").to_timedelta(self.values, units).to_numpy()


def decoded(values: Array, attributes: Mapping[str, Any], label: str) -> Array:
    """A coordinate's values by the CF conventions. Dates of another calendar than ours stay objects."""
    attributes = cf_attributes(attributes)
    if values.dtype.kind not in "iuf" or "units" not in attributes:
        if not any(name in attributes for name in ("scale_factor", "add_offset", "_Unsigned")):
            return values
        unpack = unpacker(values.dtype, attributes, label)
        return unpack(values) if unpack else values
    xarray = import_extra("xarray", "xarray")
    attributes.pop("_FillValue", None)
    stored = xarray.Dataset({"times": ("cell", values.astype(values.dtype.newbyteorder("=")), attributes)})
    try:
        return xarray.decode_cf(stored, decode_times=xarray.coders.CFDatetimeCoder(use_cftime=False))["times"].values
    except (ValueError, OverflowError):
        pass
    try:
        return as_datetimes(
            xarray.decode_cf(stored, decode_times=xarray.coders.CFDatetimeCoder(use_cftime=True))["times"].values
        )
    except (ValueError, OverflowError) as error:
        raise FormatError(
            f"The times of {label}, in {attributes['units']!r}, cannot be decoded. Give decode=False, and numbers "
            "in those units."
        ) from error


def as_datetimes(values: Array) -> Array:
    """cftime's dates as NumPy's, if their calendar is ours. xarray gives them for years beyond its nanoseconds."""
    if (
        values.dtype.hasobject
        and len(values)
        and getattr(values[0], "calendar", "") in ("standard", "proleptic_gregorian")
    ):
        return np.array([each.isoformat() for each in values], "datetime64[us]")
    return values


@dataclass(frozen=True)
class Grid:
    variables: Mapping[str, Variable]
    coordinates: Mapping[str, Coordinate]
    label: str

    @property
    def sizes(self) -> dict[str, int]:
        return {
            dim: size
            for each in self.variables.values()
            for dim, size in zip(each.dims, each.source.shape, strict=True)
        }

    def values(self, dim: str) -> Array | None:
        return self.coordinates[dim].values if dim in self.coordinates else None


def _are_equal(first: Array | None, second: Array | None) -> bool:
    return first is second if first is None or second is None else np.array_equal(first, second)


def _have_one_grid(first: Grid, second: Grid) -> bool:
    dims = (name for name, coordinate in first.coordinates.items() if coordinate.dims == (name,))
    return all(_are_equal(first.values(dim), second.values(dim)) for dim in dims)


def _splitting_dim(grids: Sequence[Grid]) -> str | None:
    """The dimension whose coordinates differ between the files."""
    firsts: dict[str, Grid] = {}
    differing: dict[str, Grid] = {}
    for grid in grids:
        for dim, size in grid.sizes.items():
            first = firsts.setdefault(dim, grid)
            if size != first.sizes[dim] or not _are_equal(first.values(dim), grid.values(dim)):
                differing.setdefault(dim, grid)
    if len(differing) > 1 or any(grid.values(dim) is None for dim in differing for grid in grids if dim in grid.sizes):
        listing = " and ".join(f"{dim!r} (as in {grid.label})" for dim, grid in differing.items())
        raise FormatError(
            f"The files differ from {grids[0].label} in {listing}. They may differ only in the coordinates of one "
            "dimension. Combine them with xarray.open_mfdataset, and give that."
        )
    return next(iter(differing), None)


def _joined(name: str, grids: Sequence[Grid], dim: str) -> tuple[Variable, Array]:
    """A variable from all the files that have it, in the order of their coordinates."""
    pairs = [(values, grid) for grid in grids if (values := grid.values(dim)) is not None and len(values)]
    pairs.sort(
        key=lambda pair: pair[0][0], reverse=any(len(values) > 1 and values[0] > values[1] for values, _ in pairs)
    )
    dims, parts = grids[0].variables[name].dims, []
    for _, grid in pairs:
        if sorted((own := grid.variables[name]).dims) != sorted(dims):
            raise FormatError(
                f"{name!r} has the dimensions {own.dims} in {grid.label}, but {dims} in {grids[0].label}. "
                "Give files that agree."
            )
        parts.append(transposed(own.source, tuple(map(own.dims.index, dims))))
    source = Concatenated(parts, dims.index(dim)) if len(parts) > 1 else parts[0]
    return Variable(dims, source), np.concatenate([values for values, _ in pairs])


def combined(grids: Sequence[Grid]) -> Grid:
    """Files that hold other variables, or other stretches of one dimension. What lacks that one is the first file's."""
    if len(grids) == 1:
        return grids[0]
    dim, variables, joined = _splitting_dim(grids), {}, {}
    for name in dict.fromkeys(name for grid in grids for name in grid.variables):
        first, *others = holders = [grid for grid in grids if name in grid.variables]
        variables[name] = first.variables[name]
        if dim is not None and dim in variables[name].dims:
            variables[name], joined[name] = _joined(name, holders, dim)
        elif others and dim is None and variables[name].dims and _have_one_grid(first, others[0]):
            raise FormatError(
                f"{first.label} and {others[0].label} both hold {name!r}, at the same coordinates. Give one of them, "
                "or stack them with xarray.open_mfdataset(..., combine='nested') and give that."
            )
    coordinates = {name: each for grid in reversed(grids) for name, each in grid.coordinates.items()}
    if dim is not None:
        (name, values), *rest = joined.items()
        if odd := next((other for other, own in rest if not np.array_equal(own, values)), None):
            raise FormatError(
                f"The files hold {name!r} and {odd!r} for different values of {dim!r}, as when one is missing. "
                "Add it, or sample the two separately with variables=."
            )
        coordinates = {name: each for name, each in coordinates.items() if each.dims != (dim,)}
        coordinates[dim] = Coordinate(
            (dim,), values, next(grid for grid in grids if dim in grid.sizes).coordinates[dim].attributes
        )
    return Grid(variables, coordinates, grids[0].label)
