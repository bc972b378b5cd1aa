"""Sampling gridded data at the rows of a table."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from tensor_engine.api.grids import open_grid
from tensor_engine.api.tables import open_table
from tensor_engine.grids.column_matching import column_roles, names_of
from tensor_engine.plan.nodes.tables import AttachColumns, Locate, ScanTable
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.storage import StorageOptions
from tensor_engine.tables.names import listed
from tensor_engine.tables.options import Reading, TextKeywords, TextOptions
from tensor_engine.tensor import RowPlan, TableStream

_OUTSIDE = ("raise", "fill", "drop")


def _result_schema(given: Any, values: Locate) -> Any:
    """Return the Arrow schema of a table with the columns of the variables after its own."""
    import pyarrow as pa

    from tensor_engine.tables.output_columns import columns_of

    fields = list[Any]()
    for variable, field in zip(values.variables, values.schema.columns, strict=True):
        fields += (pa.field(name, column.type) for name, column in columns_of(variable.name, field.empty(0)))
    if taken := [field.name for field in fields if field.name in given.names]:
        raise ValueError(
            f"The table has a column {taken[0]!r}, and so has the result for a variable. Rename one of them, or "
            "choose other variables with variables=."
        )
    return pa.schema([*given, *fields], given.metadata)


def sample(
    source: Any,
    points: Any,
    *,
    on: Mapping[str, str | None] | Sequence[str] | None = None,
    method: str | Mapping[str, str] = "nearest",
    tolerance: Any = None,
    period: Any = None,
    outside: str = "raise",
    decode: bool = True,
    variables: Sequence[str] | None = None,
    timezone: Any = None,
    types: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    **text_options: Unpack[TextKeywords],
) -> TableStream:
    """The rows of a table, in order, each with the values of gridded data at its time and place.

    The answers are those of xarray's pointwise ``sel`` and ``interp``, except that missing values and bounds follow the
    CF conventions, and a point far from any data is outside. Each touched chunk is read once.

    Parameters
    ----------
    source
        An xarray Dataset or DataArray, the path or URL of a zarr group or a netCDF file, or a pattern or list of those.
    points
        A pandas, Polars, Arrow or dask table, a dict of columns, or the path of Parquet or CSV. It holds the source's
        own coordinates, such as times and degrees. All its columns pass through.
    on
        A mapping from dimensions or coordinates to columns, which adds to those that have the same name. None in place
        of a column asks for a dimension whole. A list names the only ones to match. The other dimensions come along
        whole. A latitude and a longitude may be 2-D, or lie along one dimension as on a mesh.
    method
        ``"nearest"``, ``"linear"`` or ``"exact"``, or a mapping by dimension, in which the default is the first.
        Where a coordinate has bounds, ``"nearest"`` takes the cell whose bounds hold the point.
    tolerance
        How far a point may be from the nearest coordinate, or a mapping by dimension: ``{"time": "30min"}``. On a
        curvilinear grid or a mesh, ``{"distance": 25}`` is a distance in km.
    period
        The length after which an axis repeats, as in ``{"lon": 360}``. That is the default for a coordinate whose
        attributes say that it is a longitude.
    outside
        What becomes of a row that is missing a coordinate, is beyond the tolerance or the grid, or is in a gap of the
        grid: ``"raise"``, ``"fill"`` with nulls, or ``"drop"``.
    decode
        Whether to decode times and packed or missing values by the CF conventions.
    variables
        The names of those to sample, if not all.
    timezone, types, **text_options
        How to read the table, as for `from_table`.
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
    from tensor_engine.api.grid_lookups import GridLookups  # pyarrow is slow to load

    if outside not in _OUTSIDE:
        raise ValueError(f"outside must be one of {', '.join(_OUTSIDE)}; got {outside!r}.")
    engine, wanted = resolve_engine(engine), None if variables is None else list(dict.fromkeys(names_of(variables)))
    grid = open_grid(source, wanted, bool(decode), storage_options)
    if not grid.variables:
        raise ValueError(f"There is no variable to sample in {grid.label}. Give a group or a file that holds data.")
    reading = Reading(column_roles(grid, on), TextOptions.of(text_options), types, timezone, is_whole=True)
    table = open_table(points, storage_options, reading, engine)
    if len(set(names := table.schema.names)) < len(names):
        raise ValueError(f"Several columns of the table have one name: {listed(names)}. Rename them.")
    lookups = GridLookups(grid, table, on, method, tolerance, period)
    lookups.check_budget(engine.memory)
    if not (sampled := lookups.variables(are_named=wanted is not None)):
        raise ValueError(f"{grid.label} holds nothing but coordinates. Name those to sample with variables=.")
    values = Locate(rows := ScanTable(table), sampled, lookups.nbytes, outside)
    schema = _result_schema(table.schema, values)
    return TableStream(engine, RowPlan(AttachColumns((rows, values), schema), schema), "sample")
