"""Turning the arguments of `sample` into the lookups that find a table's rows on each variable of a grid."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tensor_engine.errors import FormatError
from tensor_engine.grids.axis_nodes import AxisValues
from tensor_engine.grids.column_matching import Matched, Matching
from tensor_engine.grids.curvilinear import Curvilinear
from tensor_engine.grids.gridded import Grid
from tensor_engine.grids.lookups import Lookup, Match, axis_lookup
from tensor_engine.grids.meshes import Mesh
from tensor_engine.grids.places import nodes_of
from tensor_engine.grids.sphere import NODE_BYTES
from tensor_engine.grids.sphere_lookup import SphereLookup
from tensor_engine.join.footprint import chunk_need, is_blendable
from tensor_engine.plan.lowering.tables import with_coordinates
from tensor_engine.plan.nodes.tables import Sampled
from tensor_engine.runtime.budget import divide
from tensor_engine.tables.names import listed
from tensor_engine.tables.source import TableSource

_METHODS = ("nearest", "linear", "exact")
_DISTANCE = "distance"
_VALUE_BYTES = 96  # A value of an axis takes at most this while the axis is sorted and searched for gaps.


def _by_match(option: str, given: Any, matches: Sequence[Matched]) -> dict[Matched, Any]:
    """Return a dict with the value of an option of `sample` for each pairing of table columns with grid coordinates.

    `given` is one value for all the pairings in `matches`, or a dict whose keys name a coordinate or a dimension, or
    are "distance". `option` is the option's name.
    """
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(matches, given)
    found: dict[Matched, Any] = {}
    for key, value in given.items():
        named = [each for each in matches if str(key) in (*each.names, *each.dims)]
        if option == "tolerance" and key == _DISTANCE:
            named += [each for each in matches if len(each.names) == 2]
        if not named:
            names = [name for each in matches for name in each.names]
            if option == "tolerance" and key == _DISTANCE:
                raise ValueError(
                    f"A tolerance in km is for curvilinear grids and meshes, but each of {listed(names)} is an axis of "
                    f"its own. Give it in each axis's units, as in tolerance={{{names[-1]!r}: 0.25}}."
                )
            raise ValueError(f"{option}= names {key!r}, but the coordinates that are matched are {listed(names)}.")
        for match in named:
            if found.setdefault(match, value) != value:
                raise ValueError(
                    f"{option}= differs between {listed(match.names)}, which are matched as one. Give one."
                )
    return found


class GridLookups:
    """Builds the lookups that turn a table's coordinate values into positions in each variable of a grid.

    Variables that have the same coordinates share their lookups.
    """

    def __init__(self, grid: Grid, table: TableSource, on: Any, method: Any, tolerance: Any, period: Any) -> None:
        self._grid, self._table, self._matching = grid, table, Matching(grid, table.schema, on)
        matches = self._matching.matches
        self._methods = dict.fromkeys(matches, "nearest") | _by_match("method", method, matches)
        if wrong := [each for each in self._methods.values() if each not in _METHODS]:
            raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {wrong[0]!r}.")
        self._tolerances, self._periods = (
            _by_match("tolerance", tolerance, matches),
            _by_match("period", period, matches),
        )
        for match in matches:
            self._check_shapes(match)
            if len(match.names) == 2:
                self._check_sphere_options(match, tolerance)
        self._lookups: dict[Any, Lookup] = {}
        self._surfaces: dict[Matched, Curvilinear | Mesh] = {}

    def _check_shapes(self, match: Matched) -> None:
        for name in match.names:
            coordinate = self._grid.coordinate(name)
            if coordinate.shape != (shape := tuple(self._grid.sizes[dim] for dim in coordinate.dims)):
                raise FormatError(
                    f"The coordinate {name!r} has the shape {coordinate.shape}, but the data has {shape} along "
                    f"{listed(coordinate.dims)}. Give the coordinates that belong to this data."
                )

    def _check_sphere_options(self, match: Matched, tolerance: Any) -> None:
        method, distance, names = self._methods[match], self._tolerances.get(match), listed(match.names)
        if method == "exact" or (method == "linear" and len(match.dims) == 1):
            raise ValueError(
                f"method={method!r} does not work on {names}, which lie along {listed(match.dims)}. They take "
                "'nearest', which is the default in a mapping such as method={'time': 'linear'}."
            )
        is_named = isinstance(tolerance, Mapping) and _DISTANCE in tolerance
        if distance is not None and not (is_named and isinstance(distance, numbers.Real) and float(distance) >= 0):
            raise ValueError(
                f"The tolerance of {names} is a distance in km that is not negative. Give it as in "
                f"tolerance={{'distance': 25}}; got {tolerance!r}."
            )

    def _cell_count(self, match: Matched) -> int:
        return math.prod(self._grid.sizes[dim] for dim in match.dims)

    def check_budget(self, memory: int) -> None:
        """Raise BudgetError if the grid's matched coordinates would not fit in `memory` beside one task.

        This goes by their shapes, and does not read them. Coordinates that take no more than a task needs are not
        checked.
        """
        matches = self._matching.matches
        nbytes = sum(
            self._cell_count(each) * (NODE_BYTES if len(each.names) == 2 else _VALUE_BYTES) for each in matches
        )
        chunks = (chunk_need(each.source.as_workers_see_it(), True) for each in self._grid.variables.values())
        need = replace(
            max([self._table.need, *chunks], key=lambda each: each.nbytes), retained=self._table.need.retained
        )
        if nbytes > need.nbytes:
            divide(memory, 1, with_coordinates(need, nbytes))

    def _on_sphere(self, match: Matched, method: str) -> Lookup:
        if match not in self._surfaces:
            if not 0 < self._cell_count(match) < 2**30:
                raise ValueError(f"{listed(match.names)} must have from 1 to 2**30 cells. Sample a part of the source.")
            nodes = nodes_of({name: self._grid.coordinates[name] for name in match.names})
            shape = self._grid.coordinates[match.names[0]].shape
            self._surfaces[match] = Curvilinear(nodes, shape) if len(shape) == 2 else Mesh(nodes)
        distance = None if self._tolerances.get(match) is None else float(self._tolerances[match])
        return SphereLookup(self._surfaces[match], match.names, match.columns, self._table.schema, method, distance)

    def _on_axis(self, match: Matched, method: str, side: int) -> Lookup:
        (name,), (column,) = match.names, match.columns
        coordinate, kind = self._grid.coordinate(name), self._table.schema.field(column).type
        bounds = self._grid.coordinates.get(coordinate.bounds)
        if method == "exact" or (bounds and bounds.shape != (*coordinate.shape, 2)):
            bounds = None
        if pa.types.is_duration(kind):
            coordinate, bounds = coordinate.as_durations(), bounds and bounds.as_durations()
        values = coordinate.values.reshape(-1)
        ends = bounds.values.reshape(-1, 2) if bounds else None
        axis = AxisValues(values, np.arange(len(values)), ends, coordinate.seams)
        turn = 2 * math.pi if coordinate.units == "radians" else 360
        period = self._periods.get(match, turn if coordinate.meaning == "lon" else None)
        tolerance = None if method == "exact" else self._tolerances.get(match)
        return axis_lookup(Match(name, column, method, tolerance, period, side), axis, kind)

    def _lookup(self, match: Matched, method: str, side: int = 1) -> Lookup:
        is_pair = len(match.names) == 2
        if (key := (match, method, is_pair or side)) not in self._lookups:
            self._lookups[key] = self._on_sphere(match, method) if is_pair else self._on_axis(match, method, side)
        return self._lookups[key]

    def _sampled(self, name: str) -> Sampled:
        variable, matches = self._grid.variables[name], self._matching.of_variable(name)
        source, methods = variable.source, {match: self._methods[match] for match in matches}
        if not is_blendable(source):
            methods = {match: "nearest" if method == "linear" else method for match, method in methods.items()}
        found = {match: self._lookup(match, method) for match, method in methods.items()}
        linear = [match for match, lookup in found.items() if lookup.method == "linear" and match.dims]
        if len(linear) == 1 and len(linear[0].names) == 1:
            # Whether NaN spreads to a point on a node depends on the routine that xarray ends up in: scipy's interpn
            # for several axes, NumPy's interp for a vector with all in 64 bits, and else scipy's interp1d.
            is_wide = source.dtype == np.float64 and self._grid.coordinate(linear[0].names[0]).values.itemsize == 8
            found[linear[0]] = self._lookup(linear[0], "linear", 0 if is_wide and source.ndim == 1 else -1)
        axes = {dim: axis for axis, dim in enumerate(variable.dims)}
        return Sampled(name, source, {lookup: tuple(map(axes.get, match.dims)) for match, lookup in found.items()})

    def variables(self, are_named: bool) -> list[Sampled]:
        """Return the grid's variables to sample, each with the lookups that find a table's points in it.

        Variables that serve as coordinates are left out, unless the caller asked for them by name (`are_named`).
        """
        used = {name for match in self._matching.matches for name in match.names}
        return [self._sampled(name) for name in self._grid.variables if are_named or name not in used]

    @property
    def nbytes(self) -> int:
        """The bytes that each process takes for the indexes built so far to find points on the grid."""
        surfaces = sum(self._cell_count(match) * NODE_BYTES for match in self._surfaces)
        return surfaces + sum(lookup.nbytes for lookup in self._lookups.values())
