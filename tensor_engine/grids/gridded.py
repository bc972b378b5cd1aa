"""Gridded data, which consists of variables on named dimensions and of their coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tensor_engine.grids.coordinates import Coordinate
from tensor_engine.sources.source import Source


@dataclass(frozen=True)
class Variable:
    dims: tuple[str, ...]
    source: Source
    #: These are the units as `units_of` describes them.
    units: str = ""
    #: These are the names in the variable's attribute `coordinates`.
    coordinates: tuple[str, ...] = ()


@dataclass(frozen=True)
class Grid:
    variables: Mapping[str, Variable]
    coordinates: Mapping[str, Coordinate]
    label: str

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {
            dim: size
            for each in self.variables.values()
            for dim, size in zip(each.dims, each.source.shape, strict=True)
        }

    def has_coordinate(self, dim: str) -> bool:
        return dim in self.coordinates and self.coordinates[dim].dims == (dim,)

    def coordinate(self, name: str) -> Coordinate:
        """Return the coordinate `name`, or for a dimension that has none, a coordinate that counts from 0."""
        if name in self.coordinates:
            return self.coordinates[name]
        return Coordinate((name,), (self.sizes[name],), partial(np.arange, self.sizes[name]))
