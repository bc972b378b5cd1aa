"""Reading the latitudes and longitudes of a curvilinear grid or a mesh, in the ways that models write them."""

import math
import re
from collections.abc import Mapping

import numpy as np

from tensor_engine.errors import CoordinateError
from tensor_engine.grids.coordinates import Coordinate
from tensor_engine.grids.sphere import unit_vectors
from tensor_engine.model import Array

_MPAS_NAME = re.compile(r"(lat|lon)(Cell|Edge|Vertex)")  # MPAS gives these in radians, often without units.
_PLACEHOLDERS = 0, -1  # NEMO gives these as both coordinates of the blocks of land that it did not compute.
_LENGTHS = "m", "km"


def _angles(name: str, coordinate: Coordinate, dims: tuple[str, ...]) -> Array:
    values = coordinate.read()
    if values.dtype.kind not in "iuf" or coordinate.units in _LENGTHS:
        held = f"lengths in {coordinate.units}" if coordinate.units in _LENGTHS else values.dtype
        raise CoordinateError(f"The coordinate {name!r} holds {held}, and not degrees. Name another with on=.")
    return values.transpose(list(map(coordinate.dims.index, dims)))


def _may_be_radians(name: str, coordinate: Coordinate) -> bool:
    return coordinate.units == "radians" or bool(not coordinate.units and _MPAS_NAME.fullmatch(name))


def _has_degrees(lats: Array, lons: Array) -> bool:
    """Return whether latitudes and longitudes must be in degrees, because some are too large for radians.

    Values too large for degrees mark missing places, and are ignored.
    """
    limits = (lats, math.pi / 2 + 1e-3, 90), (lons, 4 * math.pi, 360)
    return any(((abs(values) > radians) & (abs(values) <= degrees)).any() for values, radians, degrees in limits)


def _are_placeholders(lats: Array, lons: Array) -> Array:
    """Return a mask of the grid cells whose latitude and longitude are both 0 or both -1, meaning "missing".

    One real cell may lie at such a place, so a cell counts only if an adjacent one has the same values.
    """
    found = np.zeros(lats.shape, bool)
    for value in _PLACEHOLDERS:
        is_there = (lats == value) & (lons == value)
        for marks, cells in (found, is_there), (found.T, is_there.T):
            is_pair = cells[1:] & cells[:-1]
            marks[1:] |= is_pair
            marks[:-1] |= is_pair
    return found


def nodes_of(coordinates: Mapping[str, Coordinate]) -> Array:
    """Read two `coordinates`, a latitude and then a longitude, and return each cell's place as a 3-D unit vector.

    The result has a row for each cell in row-major order, which is NaN if the cell's place is missing or invalid.
    """
    dims = next(iter(coordinates.values())).dims
    lats, lons = (_angles(name, each, dims) for name, each in coordinates.items())
    is_absent = _are_placeholders(lats, lons).reshape(-1) if len(dims) == 2 else np.zeros(lats.size, bool)
    # Values that were converted to degrees often keep their old attributes.
    if all(_may_be_radians(*each) for each in coordinates.items()) and not _has_degrees(lats, lons):
        lats, lons = np.degrees(lats, dtype=np.float64), np.degrees(lons, dtype=np.float64)
    nodes = unit_vectors(lats, lons)
    nodes[is_absent] = np.nan
    if np.isnan(nodes[:, 0]).all():
        names = " and ".join(map(repr, coordinates))
        raise CoordinateError(f"No cell of {names} has a latitude and a longitude in degrees. Name others with on=.")
    return nodes
