"""Finding the latitudes and longitudes of a table's rows on a curvilinear grid or a mesh."""

from collections.abc import Sequence
from typing import Any

from tensor_engine.grids.curvilinear import Curvilinear
from tensor_engine.grids.lookups import OTHERWISE, Lookup, Place, floats_of, is_numeric
from tensor_engine.grids.meshes import Mesh
from tensor_engine.grids.sphere import chord, unit_vectors


class SphereLookup(Lookup):
    """A lookup that finds, for the latitude and longitude in each row of a table, the cells of a grid or mesh to read.

    With the `method` "linear" those are the cells around the point, and otherwise the nearest one. `names` has the
    grid's two coordinates and `columns` the table's two columns, latitude first. `distance` is how far, in km, a point
    may be from its cells.
    """

    def __init__(
        self,
        surface: Curvilinear | Mesh,
        names: Sequence[str],
        columns: Sequence[str],
        schema: Any,
        method: str,
        distance: float | None,
    ) -> None:
        self.name, self.columns, self.method = " and ".join(names), tuple(columns), method
        self._surface, self._names, self._distance = surface, tuple(names), distance
        for name, column in zip(names, columns, strict=True):
            if not is_numeric(kind := schema.field(column).type):
                raise TypeError(
                    f"The column {column!r} holds {kind}, but the coordinate {name!r} holds degrees. Convert the "
                    "column, or name another with on=."
                )

    def find(self, batch: Any) -> Sequence[Place]:
        pairs = zip(self.columns, self._names, strict=True)
        points = unit_vectors(*(floats_of(batch.column(column), column, name) for column, name in pairs))
        reach = None if self._distance is None else chord(self._distance)
        if self.method == "linear":
            assert isinstance(self._surface, Curvilinear)
            return self._surface.between(points, reach)
        return self._surface.nearest(points, reach)

    def complaint(self, batch: Any, row: int) -> str:
        given = {column: batch.column(column)[row].as_py() for column in self.columns}
        if absent := [column for column, value in given.items() if value is None or value != value]:
            return f"{absent[0]} is missing. Give {OTHERWISE}"
        subject = " and ".join(f"{column} is {value}" for column, value in given.items())
        if abs(float(given[self.columns[0]])) > 90:
            return (
                f"{subject}, but a latitude is from -90 to 90. Check that the two are not swapped, or give {OTHERWISE}"
            )
        if self.method == "linear":
            near = "" if self._distance is None else f", or is further than {self._distance} km from them"
            return f"{subject}, which is not between the cells of {self.name}{near}. Give {OTHERWISE}"
        if self._distance is not None:
            return f"{subject}, which is further than {self._distance} km from every cell. Give {OTHERWISE}"
        return (
            f"{subject}, which is beyond the cells of {self.name}. Give tolerance={{'distance': 100}} to take the "
            f"nearest cell within 100 km, or {OTHERWISE}"
        )
