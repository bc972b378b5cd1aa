"""Combining the grids of several files into one. Each file's data is interpreted only by that file's own metadata."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.grids.coordinates import DURATIONS, Coordinate, are_equal, calendar_of, is_missing
from tensor_engine.grids.gridded import Grid, Variable
from tensor_engine.model import Array
from tensor_engine.sources.concatenated import Concatenated
from tensor_engine.sources.reading import slabs
from tensor_engine.sources.row_reader import in_step
from tensor_engine.sources.views import reshaped, transposed

_COMPARED_BYTES = 2**21  # This many bytes of a variable are read at once to compare two files.


def _require_same(name: str, what: str, found: Mapping[str, str]) -> None:
    """Raise FormatError if files disagree on a property, `what`, of the array `name`, such as its units.

    `found` maps each file's label to its value, which is empty if the file does not state one.
    """
    labels = {text: label for label, text in found.items() if text}
    if len(labels) > 1:
        (first, here), (second, there), *_ = labels.items()
        raise FormatError(
            f"{name!r} has the {what} {first!r} in {here}, but {second!r} in {there}. Convert the files so that they "
            "agree, or sample them separately."
        )


def _in_same_units(name: str, grids: Sequence[Grid]) -> list[Coordinate]:
    """Return the coordinate `name` of each file, or raise if their units differ.

    Numbers in different units of time are converted to durations instead.
    """
    coordinates = [grid.coordinates[name] for grid in grids]
    units = {each.units for each in coordinates}
    if len(units) > 1 and units <= {*DURATIONS, ""}:
        return [each.as_durations() for each in coordinates]
    _require_same(name, "units", {grid.label: each.units for grid, each in zip(grids, coordinates, strict=True)})
    return coordinates


def _comparable(name: str, grids: Sequence[Grid]) -> list[Array]:
    """Read a coordinate from each file, in types that can be compared and joined."""
    copies = [each.values for each in _in_same_units(name, grids)]
    kinds = [calendar_of(copy) or {"M": "standard", "m": "duration"}.get(copy.dtype.kind, "none") for copy in copies]
    found = zip(grids, copies, kinds, strict=True)
    _require_same(name, "calendar", {grid.label: kind for grid, copy, kind in found if copy.size})
    if copies[0].dtype.kind == "M" and len({copy.dtype for copy in copies}) > 1:
        # NumPy would join them in nanoseconds, which overflow after the year 2262.
        return [copy.astype("M8[us]") for copy in copies]
    return copies


def _have_one_grid(first: Grid, second: Grid) -> bool:
    dims = (dim for dim in first.coordinates if first.has_coordinate(dim) and second.has_coordinate(dim))
    return all(are_equal(first.coordinates[dim].values, second.coordinates[dim].values) for dim in dims)


def _first_differing(name: str, grids: Sequence[Grid]) -> Grid | None:
    """Return the first file whose values of a coordinate differ from those of the first file that has it, or None."""
    holders = [grid for grid in grids if name in grid.coordinates]
    copies = _comparable(name, holders)
    return next((grid for grid, copy in zip(holders, copies, strict=True) if not are_equal(copy, copies[0])), None)


def _with_new_axis(coordinate: Coordinate, dim: str) -> Coordinate:
    read = partial(np.expand_dims, coordinate.values, 0)
    return replace(coordinate, dims=(dim, *coordinate.dims), shape=(1, *coordinate.shape), read=read)


def _as_one_step(grid: Grid, times: Sequence[str]) -> Grid:
    """Return a file's grid with a time dimension of length 1 in front of its variables, so that files can be joined.

    `times` names the scalar time coordinates, which move to that dimension. It is named after the first of them.
    """
    if (dim := times[0]) not in grid.coordinates:
        return grid
    scalars = [name for name in times if name in grid.coordinates]
    moved = {*scalars, *(grid.coordinates[name].bounds for name in scalars)}
    variables = {
        name: replace(each, dims=(dim, *each.dims), source=reshaped(each.source, (1, *each.source.shape)))
        for name, each in grid.variables.items()
    }
    coordinates = {
        name: _with_new_axis(each, dim) if name in moved else each for name, each in grid.coordinates.items()
    }
    return Grid(variables, coordinates, grid.label)


def _with_time_axis(grids: Sequence[Grid]) -> Sequence[Grid]:
    """Return the files' grids, changed so that they can be joined along time if only their dates tell them apart.

    Scalar dates, as in files of one step each, become a new dimension. Dates along a dimension without a coordinate, as
    in WRF's files, become its coordinate. In any other case the grids are returned unchanged.
    """
    held = [name for grid in grids for name, each in grid.variables.items() if each.dims]
    axes = {dim for grid in grids for dim in grid.sizes if grid.has_coordinate(dim)}
    if len(set(held)) == len(held) or any(_first_differing(dim, grids) for dim in axes):
        return grids
    dates = {name: each for grid in grids for name, each in grid.coordinates.items() if each.holds_dates}
    bounds = {each.bounds for each in dates.values()}
    times = [name for name, each in dates.items() if len(each.dims) <= 1 and name not in bounds]
    times = [name for name in times if not axes & set(dates[name].dims) and _first_differing(name, grids)]
    if name := next((name for name in times if dates[name].dims), ""):
        (dim,) = dates[name].dims
        return [
            replace(grid, coordinates={**grid.coordinates, dim: grid.coordinates[name]})
            if name in grid.coordinates
            else grid
            for grid in grids
        ]
    scalars = [name for name in times if not dates[name].is_data]
    return [_as_one_step(grid, scalars) for grid in grids] if scalars else grids


def _splitting_dim(grids: Sequence[Grid]) -> str | None:
    """Return the dimension along which to join files, whose coordinate values differ between them, or None.

    Raise FormatError if several dimensions differ, or if one differs that lacks a coordinate in some file.
    """
    differing: dict[str, Grid] = {}
    can_join = True
    for dim in dict.fromkeys(dim for grid in grids for dim in grid.sizes):
        holders = [grid for grid in grids if dim in grid.sizes]
        if all(grid.has_coordinate(dim) for grid in holders):
            odd = _first_differing(dim, holders)
        else:
            forms = [(grid.sizes[dim], grid.has_coordinate(dim)) for grid in holders]
            odd = next((grid for grid, form in zip(holders, forms, strict=True) if form != forms[0]), None)
            can_join &= not odd
        if odd:
            differing[dim] = odd
    if len(differing) > 1 or not can_join:
        listing = " and ".join(f"{dim!r} (as in {grid.label})" for dim, grid in differing.items())
        raise FormatError(
            f"The files differ from {grids[0].label} in {listing}. They may differ only in the coordinates of one "
            "dimension. Combine them with xarray.open_mfdataset, and give that."
        )
    return next(iter(differing), None)


def _in_order(grids: Sequence[Grid], dim: str) -> list[Grid]:
    """Sort files by their first coordinate value on `dim`, in descending order if the values within a file descend.

    Files without any values there are left out. If that would leave none, only the first file is returned.
    """
    present = (copy[~is_missing(copy)] for copy in _comparable(dim, grids))
    pairs = [(values, grid) for values, grid in zip(present, grids, strict=True) if len(values)]
    descends = any(len(values) > 1 and values[0] > values[1] for values, _ in pairs)
    return [grid for _, grid in sorted(pairs, key=lambda pair: pair[0][0], reverse=descends)] or [grids[0]]


def _aligned(name: str, grids: Sequence[Grid]) -> list[Variable]:
    """Return the variable `name` of each file, with its axes in the order that they have in the first file."""
    _require_same(name, "units", {grid.label: grid.variables[name].units for grid in grids})
    dims, found = grids[0].variables[name].dims, []
    for grid in grids:
        if sorted((own := grid.variables[name]).dims) != sorted(dims):
            raise FormatError(
                f"{name!r} has the dimensions {own.dims} in {grid.label}, but {dims} in {grids[0].label}. "
                "Give files that agree."
            )
        found.append(replace(own, dims=dims, source=transposed(own.source, tuple(map(own.dims.index, dims)))))
    return found


def _joined(name: str, grids: Sequence[Grid], dim: str) -> Variable:
    first, *others = copies = _aligned(name, grids)
    return (
        replace(first, source=Concatenated([each.source for each in copies], first.dims.index(dim)))
        if others
        else first
    )


def _repeated(name: str, grids: Sequence[Grid]) -> Variable:
    """Return a variable that each file holds a copy of, after checking that the copies are equal."""
    first, *others = _aligned(name, grids)
    for grid, other in zip(grids[1:], others, strict=True):
        both = [([slab] for slab in slabs(each.source, _COMPARED_BYTES)) for each in (first, other)]
        if not all(are_equal(left, right) for (left,), (right,) in in_step(both)):
            raise FormatError(
                f"{grids[0].label} and {grid.label} hold different values of {name!r}, which does not lie along the "
                "dimension that they are joined on. Leave it out with variables=, or sample the files separately."
            )
    return first


def _read_repeated(name: str, grids: Sequence[Grid]) -> Array:
    """Read a coordinate that each file holds a copy of. Only two copies are in memory at a time."""
    first, *others = _in_same_units(name, grids)
    values = first.read()
    for grid, other in zip(grids[1:], others, strict=True):
        if other.dims != first.dims or not are_equal(values, other.read()):
            raise FormatError(
                f"The coordinate {name!r} differs between {grids[0].label} and {grid.label}. Sample them separately."
            )
    return values


def _read_joined(name: str, series: Sequence[Sequence[Grid]], dim: str) -> Array:
    """Read the coordinate `name` from several files, and return it concatenated along the dimension `dim`.

    `series` has a list of files for each variable. Raise FormatError unless all lists give the same values.
    """
    found = []
    for grids in series:
        if lacking := [grid for grid in grids if name not in grid.coordinates]:
            raise FormatError(f"{lacking[0].label} lacks {name!r}, which other files have. Sample it separately.")
        found.append(np.concatenate(_comparable(name, grids), grids[0].coordinates[name].dims.index(dim)))
        if not are_equal(found[0], found[-1]):
            raise FormatError(
                f"The coordinate {name!r} differs between {series[0][0].label} and {grids[0].label}, or the files "
                "that follow them. Sample their variables separately with variables=."
            )
    return found[0]


def _coordinate(name: str, grids: Sequence[Grid], series: Sequence[Sequence[Grid]], dim: str | None) -> Coordinate:
    """Return the coordinate `name` for several files that are joined along `dim`, or not joined if that is None.

    `grids` has all files, and `series` a list of files for each variable. The values are read and compared only if the
    coordinate is used.
    """
    holders = [grid for grid in grids if name in grid.coordinates]
    holders = [grid for grid in holders if grid.variables] or holders
    copies = [grid.coordinates[name] for grid in holders]
    first = next((each for each in copies if each.bounds), copies[0])
    first = replace(first, units=next((each.units for each in copies if each.units), ""))
    series = [each for each in series if any(name in grid.coordinates for grid in each)]
    if dim is None or dim not in first.dims or not series:
        return replace(first, read=partial(_read_repeated, name, holders))
    stops = [list(itertools.accumulate(grid.sizes[dim] for grid in each)) for each in series]
    return replace(
        first,
        shape=tuple(stops[0][-1] if own == dim else size for own, size in zip(first.dims, first.shape, strict=True)),
        read=partial(_read_joined, name, series, dim),
        seams=tuple(sorted({stop for each in stops for stop in each[:-1]})),
    )


def combined(grids: Sequence[Grid]) -> Grid:
    """Combine the grids of files that hold different variables, or different stretches of one dimension."""
    if len(grids) == 1:
        return grids[0]
    names = dict.fromkeys(name for grid in grids for name in grid.coordinates)
    grids = _with_time_axis(grids)
    dim, variables = _splitting_dim(grids), {}
    series: dict[str, list[Grid]] = {}
    for name in dict.fromkeys(name for grid in grids for name in grid.variables):
        first, *others = holders = [grid for grid in grids if name in grid.variables]
        if dim is not None and dim in first.variables[name].dims:
            _aligned(name, holders)
            series[name] = _in_order(holders, dim)
            variables[name] = _joined(name, series[name], dim)
        elif others and dim is None and first.variables[name].dims and _have_one_grid(first, others[0]):
            raise FormatError(
                f"{first.label} and {others[0].label} both hold {name!r}, at the same coordinates. Give one of them, "
                "or stack them with xarray.open_mfdataset(..., combine='nested', concat_dim=...) and give that."
            )
        else:
            variables[name] = _repeated(name, holders)
    if dim is not None:
        (name, values), *rest = ((name, _read_joined(dim, [own], dim)) for name, own in series.items())
        if odd := next((other for other, own in rest if not are_equal(own, values)), None):
            raise FormatError(
                f"The files hold {name!r} and {odd!r} for different values of {dim!r}, as when a file is missing. "
                "Add that file, or sample the two separately with variables=."
            )
    distinct = list({tuple(map(id, each)): each for each in series.values()}.values())
    return Grid(variables, {name: _coordinate(name, grids, distinct, dim) for name in names}, grids[0].label)
