"""Sampling gridded data at the rows of a table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor_engine.api.grids import open_grid
from tensor_engine.api.tables import open_table
from tensor_engine.dense.footprint import is_blendable
from tensor_engine.dense.gridded import Coordinate, Grid
from tensor_engine.errors import CoordinateError
from tensor_engine.ingest import is_placeholder, listed, words_of
from tensor_engine.runtime import Engine, Job, connect, resolve_engine
from tensor_engine.storage import StorageOptions
from tensor_engine.tensor import Rows, TableStream

if TYPE_CHECKING:
    from tensor_engine.execute.join.sampling import Sampled, Sampling

_METHODS, _OUTSIDE = ("nearest", "linear", "exact"), ("raise", "fill", "drop")


class _SampledRows(Rows):
    def __init__(self, sampling: "Sampling") -> None:
        self._sampling, self.schema = sampling, sampling.schema

    def explanation(self, engine: Engine) -> str:
        return self._sampling.explanation(connect(engine), bool(engine._journal))

    def partitions(self, job: Job, as_given: bool) -> Any:
        with job.resuming(self._sampling):
            return self._sampling.partitions(job)


def _names(given: Any) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def _curvilinear(name: str, coordinate: Coordinate) -> CoordinateError:
    return CoordinateError(
        f"The coordinate {name!r} is {len(coordinate.dims)}-D, on {coordinate.dims}, and points are only found along "
        f"1-D coordinates. Project the points to {listed(coordinate.dims)} and give those columns, or regrid."
    )


def _check_left_over(grid: Grid, matched: Mapping[str, str], columns: Sequence[str]) -> None:
    """A dimension that is not matched comes along whole, which is hardly meant if a column seems to be for it."""
    unused = {tuple(words_of(column)): column for column in columns if column not in matched}
    whole = [dim for dim in grid.sizes if dim not in matched]
    for name, coordinate in {**{dim: Coordinate((dim,), None) for dim in whole}, **grid.coordinates}.items():
        column = unused.get(tuple(words_of(name))) or unused.get((coordinate.meaning or "",))
        if column and words_of(column) and set(coordinate.dims) & set(whole):
            if len(coordinate.dims) > 1:
                raise _curvilinear(name, coordinate)
            raise CoordinateError(
                f"The column {column!r} seems to be for the coordinate {name!r}, which no column is matched to. Say "
                f"which are meant, as in on={ {**matched, name: column} }."
            )


def _matches(grid: Grid, columns: Sequence[str], on: Any) -> dict[str, tuple[str, str]]:
    """For each dimension that points index: the coordinate to find them on, and the column."""
    if on is None:
        on = {dim: dim for dim in grid.sizes if dim in columns}
        _check_left_over(grid, on, columns)
    on = {str(k): str(v) for k, v in on.items()} if isinstance(on, Mapping) else {name: name for name in _names(on)}
    if not on:
        raise CoordinateError(
            f"No column of the table, which has {listed(columns)}, is matched to a dimension of the source, which has "
            f"{listed(list(grid.sizes))}. Map dimensions to columns with on=."
        )
    matches: dict[str, tuple[str, str]] = {}
    for name, column in on.items():
        dims = grid.coordinates[name].dims if name in grid.coordinates else (name,)
        if len(dims) > 1:
            raise _curvilinear(name, grid.coordinates[name])
        if not dims or dims[0] not in grid.sizes:
            raise CoordinateError(f"on= names {name!r}, but the source's dimensions are {listed(list(grid.sizes))}.")
        if dims[0] in matches:
            raise CoordinateError(
                f"{matches[dims[0]][0]!r} and {name!r} both lie along {dims[0]!r}, as in a list of stations or a mesh, "
                "and points are only found on a grid. Find each point's position first, and give that column."
            )
        if column not in columns:
            raise CoordinateError(f"There is no column {column!r} in the table. Its columns are {listed(columns)}.")
        matches[dims[0]] = name, column
    return matches


def _by_dimension(
    option: str, given: Any, matches: Mapping[str, tuple[str, str]], default: Any = None
) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(matches, given)
    dims = {name: dim for dim, (name, _) in matches.items()} | {dim: dim for dim in matches}
    if unknown := [key for key in given if str(key) not in dims]:
        raise ValueError(
            f"{option}= names {unknown[0]!r}, but the dimensions that are matched are {listed(list(matches))}."
        )
    return dict.fromkeys(matches, default) | {dims[str(key)]: value for key, value in given.items()}


def _variables(grid: Grid, schema: Any, on: Any, method: Any, tolerance: Any, period: Any) -> Iterable["Sampled"]:
    import pyarrow as pa

    from tensor_engine.execute.join.sampling import Sampled
    from tensor_engine.tables.lookups import Lookup, Match, lookup

    matches = _matches(grid, [name for name in schema.names if not is_placeholder(name)], on)
    methods = _by_dimension("method", method, matches, "nearest")
    if wrong := [each for each in methods.values() if each not in _METHODS]:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {wrong[0]!r}.")
    tolerances, periods = _by_dimension("tolerance", tolerance, matches), _by_dimension("period", period, matches)
    lookups: dict[Match, Lookup] = {}

    def on_axis(dim: str, **changes: Any) -> Lookup:
        name, column = matches[dim]
        own = None if methods[dim] == "exact" else tolerances[dim]
        if (match := replace(Match(name, column, methods[dim], own, periods[dim]), **changes)) not in lookups:
            kind, coordinate = (
                schema.field(column).type,
                grid.coordinates.get(name) or Coordinate((dim,), np.arange(grid.sizes[dim])),
            )
            values = coordinate.as_durations() if pa.types.is_duration(kind) else coordinate.values
            assert values is not None
            lookups[match] = lookup(match, values, kind)
        return lookups[match]

    for name, variable in grid.variables.items():
        found = {axis: on_axis(dim) for axis, dim in enumerate(variable.dims) if dim in matches}
        linear = [axis for axis, each in found.items() if each.match.method == "linear"]
        if not is_blendable(variable.source):
            found |= {axis: on_axis(variable.dims[axis], method="nearest") for axis in linear}
        elif len(linear) == 1:
            # Whether NaN spreads to a point on a node depends on the routine that xarray ends up in: scipy's interpn
            # for several axes, NumPy's interp for a vector with all in 64 bits, and else scipy's interp1d.
            is_wide = variable.source.dtype == np.float64 and found[linear[0]].dtype.itemsize == 8
            found[linear[0]] = on_axis(
                variable.dims[linear[0]], side=0 if is_wide and variable.source.ndim == 1 else -1
            )
        yield Sampled(name, variable.source, found)


def sample(
    source: Any,
    points: Any,
    *,
    on: Mapping[str, str] | Sequence[str] | None = None,
    method: str | Mapping[str, str] = "nearest",
    tolerance: Any = None,
    period: Any = None,
    outside: str = "raise",
    decode: bool = True,
    variables: Sequence[str] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> TableStream:
    """The rows of a table, in order, each with the values of gridded data at its time and place.

    The answers are those of xarray's pointwise ``sel`` and ``interp``. Each touched chunk is read once.

    Parameters
    ----------
    source
        An xarray Dataset or DataArray, the path or URL of a zarr group or a netCDF file, or a pattern or list of those.
    points
        A pandas, Polars, Arrow or dask table, a dict of columns, or the path of Parquet or CSV. It holds the source's
        own coordinates, such as times and degrees. All its columns pass through.
    on
        The column for each dimension; by default those of the same name. The other dimensions come along whole.
    method
        ``"nearest"``, ``"linear"`` or ``"exact"``, or a mapping by dimension, in which the default is the first.
    tolerance
        How far a point may be from the nearest coordinate, or a mapping by dimension: ``{"time": "30min"}``.
    period
        The length after which an axis repeats, as in ``{"lon": 360}``.
    outside
        What becomes of a row that is missing a coordinate, or is beyond the tolerance or an axis: ``"raise"``,
        ``"fill"`` with nulls, or ``"drop"``.
    decode
        Whether to decode times and packed or missing values by the CF conventions.
    variables
        The names of those to sample, if not all.
    storage_options
        Settings for URLs.
    engine
        The engine to run under, if not the default one.

    Examples
    --------
    >>> import xarray as xr
    >>> depth = xr.DataArray([10.0, 20.0, 40.0], {"lon": [0, 120, 240]}, name="depth")
    >>> te.sample(depth, {"lon": [60, -60]}, method="linear", period={"lon": 360}).collect().to_pydict()
    {'lon': [60, -60], 'depth': [15.0, 25.0]}
    """
    from tensor_engine.execute.join.sampling import Sampling

    if outside not in _OUTSIDE:
        raise ValueError(f"outside must be one of {', '.join(_OUTSIDE)}; got {outside!r}.")
    engine, wanted = resolve_engine(engine), None if variables is None else list(dict.fromkeys(_names(variables)))
    grid = open_grid(source, wanted, bool(decode), storage_options)
    if not grid.variables:
        raise ValueError(f"There is no variable to sample in {grid.label}. Give a group or a file that holds data.")
    table = open_table(points, storage_options)
    if len(set(names := table.schema.names)) < len(names):
        raise ValueError(f"Several columns of the table have one name: {listed(names)}. Rename them.")
    sampled = list(_variables(grid, table.schema, on, method, tolerance, period))
    return TableStream(engine, _SampledRows(Sampling(table, sampled, outside)), "sample")
