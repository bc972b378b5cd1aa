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
    """Return the Arrow schema of the result of `sample`: the table's schema `given`, and then the sampled columns.

    `values` is the step of the plan that samples the variables. Raise ValueError if a column's name would come twice.
    """
    import pyarrow as pa

    from tensor_engine.tables.output_columns import columns_of

    fields = list[Any]()
    for variable, field in zip(values.variables, values.schema.columns, strict=True):
        fields += (pa.field(name, column.type) for name, column in columns_of(variable.name, field.empty(0)))
    if taken := [field.name for field in fields if field.name in given.names]:
        raise ValueError(
            f"The table has a column {taken[0]!r}, which is also the name of a sampled variable. Rename one of them, "
            "or choose other variables with variables=."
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
    """Add the values of gridded data to each row of a table, at that row's time and place.

    The rows keep their order. The answers are those of xarray's pointwise ``sel`` and ``interp``, except that missing
    values and bounds follow the CF conventions, and a point far from any data is outside. Each chunk that holds a point
    is read once. The table is read twice: first for its points, and then to attach the values.

    Parameters
    ----------
    source
        An xarray Dataset or DataArray, the path or URL of a zarr group or a netCDF file, or a pattern, folder or list
        of those. ``"file.nc/name"`` picks a group or one variable.
    points
        A pandas, Polars, Arrow or dask table, a dict of columns, an Arrow stream, or the path of Parquet or CSV. It
        holds the source's own coordinates, such as times and degrees. Times may have any resolution and zone, or be ISO
        text; the grid's are taken as UTC. All columns pass through, and none may have the name of a variable.
    on
        Which column to match to which dimension or coordinate. By default a column is matched to the dimension of the
        same name, in any letter case unless the name is a single letter. A mapping such as ``{"latitude": "lat"}`` adds
        to those matches, and ``{"time": None}`` removes one. A list names the only ones to match. Dimensions that are
        not matched come along whole, as fixed-size lists.
    method
        ``"nearest"``, ``"linear"`` or ``"exact"``, or a mapping by dimension whose default is ``"nearest"``.
    tolerance
        How far a point may be from the nearest coordinate, or a mapping by dimension such as ``{"time": "30min"}``. On
        a curvilinear grid or a mesh, ``{"distance": 25}`` is a distance in km.
    period
        The length after which an axis repeats, as in ``{"lon": 360}``. Longitudes of any convention then match, and a
        global grid is joined at its seam. That is the default for a coordinate whose units are ``degrees_east`` or
        whose ``standard_name`` is ``longitude``.
    outside
        What to do with a row that lacks a coordinate, is beyond the tolerance or the grid, or is in a gap. ``"raise"``
        raises `CoordinateError` before any row is given, and ``"drop"`` leaves the row out. ``"fill"`` gives null in
        each variable that has that dimension, whereas a missing cell of the grid is NaN.
    decode
        Whether to decode times and packed or missing values by the CF conventions; see `open_dense`.
    variables
        The names of the variables to sample. The default is all but coordinates, bounds and grid mappings. Each is
        sampled on the dimensions that it has, so static variables can stand beside those that vary in time.
    timezone, types, **text_options
        How to read the table; see `from_table`.
    storage_options
        Settings for URLs; see `Engine`.
    engine
        The engine to run under, if not the default one.

    Notes
    -----
    **Methods.** ``"nearest"`` takes the cell whose bounds hold the point, where the bounds are the variable that the
    coordinate's attribute ``bounds`` names. A point on an edge belongs to the later or greater cell. Without bounds it
    takes the nearest coordinate, and a tie goes to the greater. ``"linear"`` blends the cells around the point as
    float64, and gives NaN if one of them is NaN; text and booleans take the nearest cell. Coordinates that are text are
    always matched exactly.

    **Coordinates.** They may descend and be uneven, but must not repeat, as they do when files overlap. A cell whose
    coordinate is missing is no part of the grid, and a dimension without a coordinate is counted from 0. If a column
    seems meant for a coordinate that nothing is matched to, as with timestamps beside ``valid_time`` or a scalar time,
    the error shows the `on` for both choices. It is also an error to match a latitude or longitude to an axis of a
    rotated or projected grid that has true ones.

    **Several files.** The files may hold different variables, or different stretches of one dimension. They are joined
    along the one dimension whose coordinate differs, or else by their dates, which may be a scalar in each file or a
    coordinate such as WRF's ``XTIME``. Each file is decoded by its own attributes, and steps in hours and in days are
    joined as durations. The files must agree in all other units, in their calendar, and in the other coordinates that
    are matched. A static variable that each file repeats must be the same in all. It is read from every file at the
    call to check that, unless `variables` leaves it out.

    **Gaps.** With ``"nearest"``, a cell reaches to its bounds, or else half a step past the end of the axis or into a
    gap. Where there are bounds, a hole between them is a gap. Otherwise a step between two coordinates is a gap if:

    - it lies between two files and is over 1.5 times the steps beside it, as when a month's file is absent;
    - it is the widest on a periodic axis and is over 1.5 times the steps beside it, as in a regional grid; or
    - it lies between two evenly spaced stretches and is over 3 times their steps, as in a series of summers.

    A `tolerance` of half a gap's length bridges it, except that ``"nearest"`` never goes beyond a cell's bounds.

    **Curvilinear grids.** If latitude and longitude are 2-D, ``"nearest"`` takes the nearest cell on the sphere, and a
    point over half a step beyond the edge is outside. ``"linear"`` is bilinear in the quadrilateral of four cells, and
    a point in no quadrilateral is outside. A global grid is joined at its seam, but ``"linear"`` does not blend over a
    pole beyond the last row, or across the northern fold of a tripolar grid unless the rows there overlap. A latitude
    that repeats along time, as WRF's does, counts as 2-D. For a staggered grid, name each pair, as in ``on={"XLAT":
    "lat", "XLONG": "lon", "XLAT_U": "lat", "XLONG_U": "lon"}``.

    **Meshes and stations.** If latitude and longitude lie along one dimension, only ``"nearest"`` works. A cell reaches
    as far as its eighth neighbour, or a nearer one if there are under 17 cells. It reaches further into a small void
    that cells surround, and less far if it lies alone. The corners of cells are not used.

    On both kinds of grid, a tolerance in km makes ``"nearest"`` take the nearest cell within that distance, wherever
    the edge is. The table's coordinates are degrees. The grid's are radians if their units say so, or if they have
    MPAS's names, such as ``latCell``, unless they are too large for that. Cells whose coordinates are missing are
    holes, and so are the blocks of land to which NEMO gives 0 or -1 as both coordinates. The coordinates and their
    index count toward the memory budget with 88 bytes for each cell, and scipy is needed.

    **Model calendars.** On ``noleap``, ``all_leap``, ``360_day`` and ``julian``, a point is matched by its year, month,
    day and time of day. A date that the calendar lacks is outside, such as 29 February on ``noleap``. For a date such
    as 30 February, give ISO text or cftime's dates. Arrow has no type for those, so they come out as ISO text, and so
    do variables that hold a model's dates.

    Examples
    --------
    >>> import xarray as xr
    >>> depth = xr.DataArray([10.0, 20.0, 40.0], {"lon": [0, 120, 240]}, name="depth")
    >>> te.sample(depth, {"lon": [60, -60]}, method="linear", period={"lon": 360}).collect().to_pydict()
    {'lon': [60, -60], 'depth': [15.0, 25.0]}
    """
    from tensor_engine.api.grid_lookups import GridLookups  # It imports pyarrow, which is slow to load.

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
        raise ValueError(
            f"{grid.label} holds nothing but coordinates. To sample some of those, list them in variables=. If the "
            "table has a column of the same name, rename that column and match it with on=."
        )
    values = Locate(rows := ScanTable(table), sampled, lookups.nbytes, outside)
    schema = _result_schema(table.schema, values)
    return TableStream(engine, RowPlan(AttachColumns((rows, values), schema), schema), "sample")
