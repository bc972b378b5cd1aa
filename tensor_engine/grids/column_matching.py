"""Matching the columns of a table to the coordinates of a grid."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensor_engine.errors import CoordinateError
from tensor_engine.grids.coordinates import Coordinate, text_attribute
from tensor_engine.grids.gridded import Grid, Variable
from tensor_engine.tables.names import INDEX_WORDS, as_spelled, listed, words_of
from tensor_engine.tables.options import Role
from tensor_engine.tables.pandas_index import is_placeholder

_TIME_WORDS = {"time", "times", "timestamp", "date", "datetime"}
_MAX_PROBED = 2**16  # A longer coordinate is not read before it is known to fit the budget.
_PLACE_WORD = re.compile(r"(?:[xtuvc]|geo)?(lat|lon)g?")  # This matches names such as XLAT, TLONG, clon and geolat.
#: A column with one of these names is for a vertical dimension that matches its pattern, such as deptht or plev.
_VERTICAL_WORDS = {"depth": r"depth[tuvw]?", "level": r"[op]?lev(el)?s?", "lev": r"[op]?lev(el)?s?"}
#: A column with one of these words holds the grid's own indices or rotated degrees.
_GRID_WORDS = INDEX_WORDS | {"rot", "rotated", "grid"}


@dataclass(frozen=True)
class Matched:
    """A pairing of a table's `columns` with the grid coordinates `names` in which their values are looked up.

    It has one coordinate, or a latitude and a longitude that both lie along the dimensions `dims`.
    """

    names: tuple[str, ...]
    columns: tuple[str, ...]
    dims: tuple[str, ...]


def _place_word(name: str) -> str | None:
    return next((found[1] for word in words_of(name) if (found := _PLACE_WORD.fullmatch(word))), None)


def _is_vertical_match(dim: str, column: str) -> bool:
    pattern = _VERTICAL_WORDS.get(column.lower())
    return pattern is not None and any(re.fullmatch(pattern, word) for word in words_of(dim))


def _is_named_time(name: str) -> bool:
    return bool(words := set(words_of(name)) - {"valid"}) and words <= _TIME_WORDS


def measure_of(name: str, coordinate: Coordinate) -> str | None:
    """Return "lat", "lon" or "time" if a coordinate's attributes or its name say that it is one of those."""
    if coordinate.meaning or text_attribute(coordinate.attributes, "standard_name"):
        return coordinate.meaning
    if _is_named_time(name):
        return "time"
    return _place_word(name) if coordinate.units[:3].lower() in ("", "deg", "rad") else None


def _column_measure(field: Any) -> str | None:
    import pyarrow as pa

    kind = field.type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    is_time = _is_named_time(field.name) or (is_text and _TIME_WORDS & set(words_of(field.name)))
    return "time" if is_time or pa.types.is_timestamp(kind) or pa.types.is_date(kind) else _place_word(field.name)


def names_of(given: Any) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def _role(grid: Grid, name: str) -> Role:
    coordinate = grid.coordinate(name)
    if measure_of(name, coordinate) in ("lat", "lon"):
        return "number"
    if math.prod(coordinate.shape) > _MAX_PROBED and not coordinate.holds_dates:
        return "key"
    roles: dict[str, Role] = {"M": "time", "m": "key", "i": "number", "u": "number", "f": "number"}
    return roles.get(coordinate.values.dtype.kind, "name")


def column_roles(grid: Grid, on: Any) -> dict[str, Callable[[], Role]]:
    """Return the names of the table columns that may be matched to a grid's coordinates, given `sample`'s `on`.

    Each name maps to a function that says how to read that column from text, such as "number" or "time".
    """
    if on is None or isinstance(on, Mapping):
        places = [name for name, each in grid.coordinates.items() if measure_of(name, each) in ("lat", "lon")]
        columns = {name: name for name in (*grid.sizes, *places)} | {
            str(name): each for name, each in (on or {}).items()
        }
    else:
        columns = {name: name for name in names_of(on)}
    known = [
        name for name, column in columns.items() if column is not None and name in (*grid.sizes, *grid.coordinates)
    ]
    return {str(columns[name]): partial(_role, grid, name) for name in known}


def _aliases(grid: Grid, columns: Sequence[str], on: Any) -> dict[str, str]:
    """Map table columns to the grid names, or names in `on`, from which they differ only in case, as "Lat" to "lat".

    Columns that already match a name exactly are left out, and so are names of one letter.
    """
    given = names_of(on.values() if isinstance(on, Mapping) else () if on is None else on)
    # Beside WRF's dimension Time, a column time is meant for the coordinate XTIME, and does not hold positions.
    indirect = {dim for each in grid.coordinates.values() for dim in each.dims if not grid.has_coordinate(dim)}
    sought = (name for name in column_roles(grid, on) if name in given or name not in indirect)
    # T and t may be different things.
    aliases = {as_spelled(columns, name): name for name in sought if len(name) > 1 and name not in columns}
    return {own: name for own, name in aliases.items() if own not in (*grid.sizes, *grid.coordinates, *given)}


class Matching:
    """Decides which columns of a table of points are looked up in which coordinates of a grid, for `sample`.

    `on` lists the names to match, or maps coordinates to columns. If it is a mapping or None, further columns are
    matched by name, and CoordinateError is raised if a column that seems meant for a coordinate is left unmatched.
    """

    def __init__(self, grid: Grid, schema: Any, on: Any) -> None:
        aliases = _aliases(grid, schema.names, on)
        self._spellings = {name: own for own, name in aliases.items()}
        fields = {(name := aliases.get(field.name, field.name)): field.with_name(name) for field in schema}
        self._grid, self._fields = grid, fields
        self._columns = {name: _column_measure(field) for name, field in fields.items() if not is_placeholder(name)}
        self._measures = {name: measure_of(name, grid.coordinate(name)) for name in (*grid.sizes, *grid.coordinates)}
        self._bounds = {each.bounds for each in grid.coordinates.values()}
        adds_by_name = on is None or isinstance(on, Mapping)
        given = dict(on or {}) if adds_by_name else {name: name for name in names_of(on)}
        #: This has the column of each coordinate or dimension, or None for one that the caller wants whole.
        self._on = {str(name): None if column is None else str(column) for name, column in given.items()}
        self._check_given()
        self._check_measures()
        if adds_by_name:
            self._add_dimensions()
            self._add_places()
            self._check_left_over()
        #: The matches are in the order of `on`.
        self.matches = list(self._grouped())
        if not self.matches:
            raise CoordinateError(
                f"No column of the table, which has {listed(list(self._columns))}, is matched to a dimension of the "
                f"source, which has {listed(list(grid.sizes))}. Map dimensions to columns with on=."
            )

    def _dims(self, name: str) -> tuple[str, ...]:
        return self._grid.coordinate(name).dims

    def _measure(self, name: str) -> str | None:
        """Return "lat", "lon" or "time" if the coordinate `name`, or else its column, seems to be one, or None."""
        return self._measures[name] or self._columns.get(self._on.get(name) or "")

    def _check_given(self) -> None:
        grid = self._grid
        for name, column in self._on.items():
            is_known = name in grid.sizes or name in grid.coordinates
            if not is_known or (column is not None and not set(self._dims(name)) <= set(grid.sizes)):
                raise self._unknown_name_error(name, column)
            if column is not None and column not in self._columns:
                raise CoordinateError(
                    f"There is no column {column!r} in the table. Its columns are {listed(list(self._columns))}."
                )

    def _unknown_name_error(self, name: str, column: str | None) -> CoordinateError:
        grid = self._grid
        own = (each for each, found in grid.coordinates.items() if set(found.dims) <= set(grid.sizes))
        known = list(dict.fromkeys([*grid.sizes, *(each for each in own if each not in self._bounds)]))
        message = (
            f"on= names {name!r}, but the dimensions and coordinates of the sampled variables are {listed(known)}."
        )
        if column in known and name in self._columns:
            message += f" The source's name comes first, as in on={ {column: name} }."
        return CoordinateError(message)

    def _proper_coordinate(self, name: str, column: str | None) -> str | None:
        """Return the coordinate that `column` seems meant for, if matching it to `name` looks like a mistake, or None.

        An example is a column of latitudes that is matched to the y axis of a projected grid.
        """
        import pyarrow as pa

        if column is None or column == name or len(dims := self._dims(name)) != 1:
            return None
        measure, has_values = self._columns[column], name in self._grid.coordinates
        if measure is None or _GRID_WORDS & set(words_of(column)) or (has_values and self._measures[name] == measure):
            return None
        if measure == "time" and (has_values or pa.types.is_integer(self._fields[column].type)):
            return None
        along = (each for each in self._grid.coordinates if set(dims) <= set(self._dims(each)) <= set(self._grid.sizes))
        return next((each for each in along if self._measures[each] == measure and each not in self._bounds), None)

    def _check_measures(self) -> None:
        """Raise CoordinateError if `on` matches a column of latitudes, longitudes or dates to the wrong coordinate.

        That is assumed if it would be read as plain indices or as an axis of a projected or rotated grid, although a
        coordinate of the column's own kind lies along that dimension.
        """
        proper = {name: self._proper_coordinate(name, column) for name, column in self._on.items()}
        if name := next(filter(proper.get, proper), None):
            meant = {proper[each] or each: column for each, column in self._on.items()}
            raise CoordinateError(
                f"on= matches the column {self._on[name]!r} to {name!r}, but it seems to be for the coordinate "
                f"{proper[name]!r}. Give on={meant}. If the column does hold values of {name!r}, rename it to that."
            )

    def _settled_dims(self, names: Iterable[str]) -> set[str]:
        """Return the grid dimensions that need no further column, given the coordinates `names` among the keys of `on`.

        These are the dimensions of each coordinate that has a column, and of each 1-D one that the caller mapped to
        None.
        """
        pairs = ((self._dims(name), self._on[name]) for name in names)
        return {dim for dims, column in pairs if column is not None or len(dims) == 1 for dim in dims}

    def _is_free(self, name: str) -> bool:
        return name in self._columns and name not in self._on and name not in self._on.values()

    def _add_dimensions(self) -> None:
        settled = self._settled_dims(self._on)
        for dim in self._grid.sizes:
            if self._is_free(dim) and dim not in settled and self._dims(dim) == (dim,):
                if not self._grid.has_coordinate(dim):
                    self._check_positions(dim)
                self._on[dim] = dim

    def _check_positions(self, dim: str) -> None:
        """Raise CoordinateError if the table's column `dim` may not hold indices along the grid dimension of that name.

        The dimension has no coordinate of its own. The doubt arises if the column may be meant for another coordinate
        that lies along it.
        """
        import pyarrow as pa

        is_whole, stem = pa.types.is_integer(self._fields[dim].type), set(words_of(dim))
        for name, coordinate in self._grid.coordinates.items():
            if dim not in coordinate.dims or name in self._bounds:
                continue
            measure = self._measures[name]
            is_alike = set(words_of(name)) - INDEX_WORDS == stem or (measure and measure == self._columns[dim])
            is_other_way = (len(coordinate.dims) == 1 and not coordinate.is_data) or name in self._columns
            if is_alike or (is_other_way and not is_whole):
                column = name if name in self._columns else dim
                raise CoordinateError(
                    f"The dimension {dim!r} has no coordinate of its own, but {name!r} lies along it. Give "
                    f"on={ {name: column} } to find the points on that, or on={ {dim: dim} } if the column {dim!r} "
                    "holds positions."
                )

    def _add_places(self) -> None:
        """Match a latitude and a longitude coordinate to the columns of the same names, as for a curvilinear grid.

        This is done only if the two lie along the same dimensions, and no other matched coordinate lies along those.
        """
        matched = [name for name, column in self._on.items() if column is not None]
        free = [name for name in self._grid.coordinates if self._is_free(name) and self._dims(name)]
        free = [name for name in free if self._measure(name) in ("lat", "lon")]
        whole = {self._dims(name) for name, column in self._on.items() if column is None and len(self._dims(name)) == 1}
        for name in free:
            dims = set(self._dims(name))
            sharing = [other for other in (*matched, *free) if dims & set(self._dims(other))]
            is_pair = sorted(map(str, map(self._measure, sharing))) == ["lat", "lon"]
            is_usable = dims <= set(self._grid.sizes) and not any((dim,) in whole for dim in dims)
            if is_pair and is_usable and all(set(self._dims(other)) == dims for other in sharing):
                self._on[name] = name

    def _meant_column(self, name: str, measure: str | None, is_measured: bool) -> str | None:
        """Return the table column that seems meant for the coordinate `name`, judging by names, or None.

        `measure` is "lat", "lon" or "time" if the coordinate is one of those. `is_measured` says that another
        coordinate of that kind is already matched.
        """
        words, unused = words_of(name), [column for column in self._columns if column not in self._on.values()]
        if same := [column for column in unused if words and words_of(column) == words]:
            return same[0]
        if name in self._grid.sizes and (alike := [column for column in unused if _is_vertical_match(name, column)]):
            return alike[0]
        if measure is None or is_measured:
            return None
        # One column may be meant for several coordinates, as on a staggered grid, or with time and time_1.
        columns = self._columns if measure != "time" or _TIME_WORDS & set(words) else unused
        alike = [column for column in columns if self._columns[column] == measure]
        return min(alike, key=lambda column: (not _is_named_time(column), len(words_of(column))), default=None)

    def _left_over(self, variable: Variable) -> Iterator[tuple[str, str]]:
        """Yield ``(coordinate, column)`` for each unmatched coordinate of a variable that a column seems meant for."""
        grid, suggested = self._grid, set[str]()
        own = [name for name in self._on if set(self._dims(name)) <= set(variable.dims)]
        settled, measured = self._settled_dims(own), set(map(self._measure, own))
        others = sorted(grid.coordinates, key=lambda name: (not self._dims(name), name not in variable.coordinates))
        # The axes of a tripolar grid have only nominal degrees. Its variables name the 2-D coordinates with the true
        # ones.
        true = [name for name in others if name in variable.coordinates and len(self._dims(name)) == 2]
        true = [name for name in true if self._measures[name] in ("lat", "lon")]
        for name in dict.fromkeys([*true, *filter(grid.has_coordinate, variable.dims), *others, *variable.dims]):
            coordinate = grid.coordinate(name)
            dims, measure = set(coordinate.dims), self._measures[name]
            is_open = name not in self._on and dims <= set(variable.dims) and not (dims and dims <= settled)
            is_coordinate = (measure in ("lat", "lon") and dims) if coordinate.is_data else name not in self._bounds
            column = self._meant_column(name, measure, measure in measured) if is_open and is_coordinate else None
            if column and column not in suggested:
                suggested.add(column)
                yield name, column

    def _check_left_over(self) -> None:
        """Raise if a coordinate is unmatched although a column seems to be for it.

        An unmatched dimension is returned whole for every row, which the caller is then unlikely to want.
        """
        if found := dict(pair for variable in self._grid.variables.values() for pair in self._left_over(variable)):
            name, column = next(iter(found.items()))
            raise CoordinateError(
                f"The column {column!r} seems to be for the coordinate {name!r}, which no column is matched to. Give "
                f"on={self._on | found} to match it, or on={self._on | dict.fromkeys(found)} to leave it unmatched."
            )

    def _grouped(self) -> Iterator[Matched]:
        groups: dict[Any, dict[str, str]] = {}
        for name, column in self._on.items():
            if column is not None:
                groups.setdefault(frozenset(self._dims(name)) or name, {})[name] = self._spellings.get(column, column)
        for columns in groups.values():
            first, *others = columns
            if not others and len(self._dims(first)) <= 1:
                yield Matched((first,), (columns[first],), self._dims(first))
                continue
            lats, lons = ([name for name in columns if self._measure(name) == each] for each in ("lat", "lon"))
            if not len(lats) == len(lons) == len(columns) / 2 or len(self._dims(first)) > 2:
                raise CoordinateError(
                    f"Points cannot be found on {listed(list(columns))}, along {listed(self._dims(first))}. Only a "
                    "latitude and a longitude may be 2-D or share a dimension, and then both are needed. Name the two "
                    "with on=, or name one 1-D coordinate for each dimension."
                )
            for lat, lon in zip(lats, lons, strict=True):
                yield Matched((lat, lon), (columns[lat], columns[lon]), self._dims(lat))

    def of_variable(self, name: str) -> list[Matched]:
        """Return the pairings of columns with coordinates that locate a table's rows on the variable `name`.

        No two of them index the same axis.
        """
        variable, chosen = self._grid.variables[name], list[Matched]()
        dims, taken = set(variable.dims), set[str]()
        # On a staggered grid, a variable names its own latitude and longitude, or has dimensions of its own.
        ranked = sorted(
            self.matches, key=lambda each: (not set(each.dims) <= dims, each.names[0] not in variable.coordinates)
        )
        for match in ranked:
            shared = dims & set(match.dims)
            if shared & taken:
                rival = next(each for each in chosen if shared & set(each.dims))
                if len(match.names) == 1 or len(rival.names) == 1:
                    raise CoordinateError(
                        f"{rival.names[0]!r} and {match.names[0]!r} both lie along {min(shared & taken)!r}. Name only "
                        "one of them in on=."
                    )
            elif shared or not match.dims:
                self._check_own_place(name, match)
                chosen.append(match)
                taken |= shared
        return [match for match in self.matches if match in chosen]

    def _check_own_place(self, name: str, match: Matched) -> None:
        named: Sequence[str] = self._grid.variables[name].coordinates
        if len(match.names) == 2 and match.names[0] not in named:
            alike = [each for each in named if each in self._grid.coordinates and self._dims(each) == match.dims]
            own = {
                each: match.columns[self._measure(each) == "lon"]
                for each in alike
                if self._measure(each) in ("lat", "lon")
            }
            if len(own) == 2 and not own.keys() & self._on.keys():
                raise CoordinateError(
                    f"The variable {name!r} lies at {listed(list(own))}, and not at {listed(match.names)}. Give "
                    f"on={self._on | own}, or leave it out with variables=."
                )
