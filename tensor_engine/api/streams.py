"""The functions that sort points and look them up in sources: `sorted_coords`, `sorted_values` and `gather`."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensor_engine.api import source_sets
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.api.tables import coordinate_options
from tensor_engine.ingest import InsideOnly, Margins, coordinate_watches, open_entries, source_watches
from tensor_engine.model import KeySpace, checked_shape, fill_of
from tensor_engine.plan import Distinct, Input, look_up
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.sources import Source, is_instance
from tensor_engine.storage import StorageOptions
from tensor_engine.tables.options import TextKeywords
from tensor_engine.tensor import Stream


def checked_axes(axes: Any, ndim: int, dims: Sequence[str | None] = ()) -> tuple[int, ...]:
    """Return the positions of the source axes that `axes` gives by position or name. None stands for all axes."""
    if axes is None:
        return tuple(range(ndim))
    try:
        each = axes if np.iterable(axes) and not isinstance(axes, str) else [axes]
        names = [dim or f"dim_{axis}" for axis, dim in enumerate(dims or [None] * ndim)]
        given = tuple(names.index(axis) if axis in names else operator.index(axis) for axis in each)
    except TypeError:
        raise TypeError(
            f"axes must be the positions of source axes, such as (1, 2), or their names; got {axes!r}."
        ) from None
    if not given:
        raise ValueError("axes is empty. Give the source axis that each coordinate column indexes.")
    return tuple(normalize_axis_tuple(given, ndim, "axes"))


def _window(window: Any, ndim: int) -> tuple[int, ...] | None:
    if window is None:
        return None
    try:
        extents = tuple(map(operator.index, window if np.iterable(window) else [window] * ndim))
    except TypeError:
        raise TypeError(f"window must be whole numbers of cells, such as (3, 5, 5); got {window!r}.") from None
    if len(extents) != ndim or min(extents) < 1:
        raise ValueError(f"window must have a length of 1 or more for each of the {ndim} indexed axes; got {window!r}.")
    return extents


def _fill(source: Source | SparseTensor, name: Any, fill_value: Any) -> Any:
    """Return the value that a point outside `source` gets, in the source's type.

    That is `fill_value`, or its item `name` if it is a mapping. If none is given, it is a sparse tensor's own fill
    value, or else NaN or NaT. Raise ValueError if the type cannot hold the value.
    """
    dtype, label = source.dtype, "the source" if name is None else repr(name)
    given = fill_value.get(name) if isinstance(fill_value, Mapping) else fill_value
    if given is None and isinstance(source, SparseTensor):
        return source.fill_value
    if given is None and dtype.kind not in "fcmM":
        raise ValueError(
            f"The values of {label} are {dtype}, which has no NaN. Give a fill_value= for what is outside."
        )
    try:
        if given is None:
            return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)[()]
        if dtype.kind in "biufc":
            return fill_of(given, dtype)
        if (fill := np.array(given, dtype)).ndim == 0 and (
            dtype.kind not in "SU" or fill == np.array(given, dtype.kind)
        ):
            return fill[()]
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"fill_value is {given!r}, but the values of {label} are {dtype}. Give one value of that type.")


def _look_up(
    source: Any,
    coords: Any,
    axes: Any,
    columns: Any,
    storage_options: StorageOptions,
    text_options: TextKeywords,
    engine: Engine | None,
    *,
    in_input_order: bool,
    outside: str,
    fill_value: Any,
    decode: bool | None,
    window: Any = None,
) -> Stream:
    """Return a stream of the values that `source` has at the points `coords`.

    With `in_input_order`, it has a value for each point, as `gather` gives. Otherwise it has the distinct points in
    sorted order with their values, as `sorted_values` gives.
    """
    if outside not in (ways := ("raise", "fill") if in_input_order else ("raise", "fill", "drop")):
        raise ValueError(f"outside must be one of {', '.join(ways)}; got {outside!r}.")
    if fill_value is not None and outside != "fill":
        raise ValueError('fill_value= is for points that are outside. Give outside="fill" with it.')
    named = source_sets.members(source)
    sources, dims = source_sets.open_sources({None: source} if named is None else named, decode, storage_options)
    indexed = checked_axes(axes, len(checked_shape(sources[0].shape)), dims)
    if engine is None:
        engine = next((each._engine for each in sources if isinstance(each, SparseTensor)), None)
    engine, space = resolve_engine(engine), KeySpace(sources[0].shape[axis] for axis in indexed)
    axis_names = tuple(dims[axis] or f"dim_{axis}" for axis in indexed) if dims else None
    if (window := _window(window, space.ndim)) or outside != "raise":
        keeps = outside == "fill" and not in_input_order
        space = Margins(space.shape, window, "refuse" if outside == "raise" else "keep" if keeps else "clip")
    intake = open_entries(
        coords, None, space, coordinate_options(space.ndim, columns, storage_options, text_options, axis_names)
    )
    points = Input(InsideOnly(intake, space) if isinstance(space, Margins) and outside == "drop" else intake)
    points.watches = coordinate_watches(intake)
    for dense in (each for each in sources if isinstance(each, Source)):
        points.watches += source_watches(dense, intake, indexed, window)
    operands = [each._node if isinstance(each, SparseTensor) else each for each in sources]
    names = None if named is None else [*named]
    fills = [_fill(*pair, fill_value) for pair in zip(sources, names or [None], strict=True) if outside == "fill"]
    if in_input_order:
        return Stream(engine, look_up(points, operands, indexed, True, fills), "gather", names, _row_chunks(coords))
    return Stream(engine, look_up(Distinct(points), operands, indexed, False, fills), "join", names, dims=axis_names)


def _row_chunks(coords: Any) -> Sequence[float] | None:
    """Return the number of rows in each chunk of dask coordinates, with NaN if unknown, or None for other input."""
    first = coords[0] if isinstance(coords, tuple) and coords else coords
    if is_instance(first, "dask.dataframe", "DataFrame", "Series"):
        return [math.nan] * first.npartitions
    if is_instance(first, "dask.array", "Array") and (first is coords or first.ndim == 1):
        return first.chunks[0]
    return None


def sorted_coords(
    coords: Any,
    shape: Sequence[int] | int,
    *,
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    **text_options: Unpack[TextKeywords],
) -> Stream:
    """Sort points in row-major order and drop the repeats, as a stream of int64 blocks of shape ``(n, ndim)``.

    Parameters
    ----------
    coords
        Positions that start at 0, with a row for each point. This may be an array (NumPy, memory map, zarr, dask, h5py,
        nested lists), a table (pandas, Arrow, dask, a structured array, a dict of columns), the path or URL of .npy,
        zarr, Parquet or delimited text, or an iterable of those. A tuple of `ndim` vectors always means one vector for
        each axis. Every integer type works, and so do floats that are whole.
    shape
        The size of each axis. There may be up to 32 axes of up to 2**63 - 1 cells each, and their product has no limit.
    columns
        The columns of a table that are the coordinates, by name or position, in the order of the axes.
    storage_options
        Settings for a URL; see `Engine`.
    engine
        The engine to run under, if not the default one.
    **text_options
        `delimiter`, `decimal`, `header`, `skip_rows` and `encoding`, for a text file; see `read`.

    Raises
    ------
    CoordinateError
        When the stream is used, if a coordinate is not a whole number within its axis. The message names the row.

    Notes
    -----
    Tasks read files and chunked arrays in parallel. An iterable, such as a generator or another stream, is read once in
    the calling thread, and may reuse its buffer.

    Examples
    --------
    >>> te.sorted_coords([[1, 0], [0, 2], [1, 0]], (2, 3)).collect()
    array([[0, 2],
           [1, 0]])
    """
    space = KeySpace(checked_shape(shape))
    options = coordinate_options(space.ndim, columns, storage_options, text_options)
    points = Input(open_entries(coords, None, space, options))
    points.watches = coordinate_watches(points.intake)
    return Stream(resolve_engine(engine), Distinct(points), "merge")


def sorted_values(
    source: Any,
    coords: Any,
    *,
    axes: Sequence[int | str] | int | str | None = None,
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    outside: str = "raise",
    fill_value: Any = None,
    decode: bool | None = None,
    **text_options: Unpack[TextKeywords],
) -> Stream:
    """Look up each distinct point of `coords` in `source`, in row-major order of the points.

    The result is a stream whose blocks are pairs ``(coordinates, values)``.

    Parameters
    ----------
    source
        Anything that `open_dense` takes, or a `SparseTensor`. It may also be several such sources of one shape, as a
        dict, an xarray Dataset, or a zarr, h5py or netCDF group; the values then come as a dict. A group means all its
        arrays if they have one shape, and otherwise its data variables.
    coords, columns, storage_options, engine, **text_options
        See `sorted_coords`.
    axes
        The source axis that each coordinate column indexes. The other axes come along whole, so the values have the
        shape ``(n, *other_axes)``.
    outside
        What to do with a point that is outside the source: ``"raise"``, ``"fill"`` or ``"drop"``. Filling works only
        for dense sources, and for points whose coordinates are not missing.
    fill_value
        The value of such a point under ``"fill"``, or a mapping by the source's name. The default is NaN or NaT, or a
        tensor's own fill value. For other types you must give one.
    decode
        Whether to decode times and packed or missing values, which is the default; see `open_dense`.

    Notes
    -----
    **Named dimensions.** xarray, zarr, netCDF, and HDF5's labels and scales name a source's dimensions, and views keep
    the names. Made-up names such as ``dim_0`` do not count. A table's columns of those names are used, whatever their
    order. Other columns go by position, and raise `CoordinateError` if their names suggest another order, as
    ``longitude, latitude`` do for ``lat, lon``.

    Sources that have the same names in any order are aligned with the first, whose order the coordinates follow.
    Sources with different names are matched by position, with a warning, if that puts no name on two axes. Any other
    disagreement is an error, and so are two orders beside a source without names.

    **Cost.** Each chunk that holds a point is read once, whatever the chunking, and dask computes only those chunks.
    The exception is a lazy xarray variable that was sliced across its stored chunks; open it with ``chunks={}``, or
    slice a `DenseTensor` instead. A join is fastest when one layer of chunks, or the points in it with their values,
    fit a thread's share of the budget, as the points are then joined while they leave the sort. Otherwise they are sent
    to their chunks after the sort, and the values are put back in order. A view is slower where a reshape cuts across
    chunks, as each cell on the reshaped axes is then traced back by itself.

    On a cluster, a source in files that the workers cannot see is refused before any work. A source without a path,
    such as an open file object, is copied to them through scratch space.

    Examples
    --------
    >>> te.sorted_values(np.array([[1, 2], [3, 4]]), [[1, 1], [0, 0], [1, 1]]).collect()
    (array([[0, 0],
           [1, 1]]), array([1, 4]))
    """
    return _look_up(
        source,
        coords,
        axes,
        columns,
        storage_options,
        text_options,
        engine,
        in_input_order=False,
        outside=outside,
        fill_value=fill_value,
        decode=decode,
    )


def gather(
    source: Any,
    coords: Any,
    *,
    axes: Sequence[int | str] | int | str | None = None,
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    outside: str = "raise",
    fill_value: Any = None,
    window: Sequence[int] | int | None = None,
    decode: bool | None = None,
    **text_options: Unpack[TextKeywords],
) -> Stream:
    """Look up the values of `source` at `coords`, as a stream of blocks in input order with repeats kept.

    This needs no sort, and each chunk that holds a point is read once. If `coords` is in dask, the stream's
    ``to_dask()`` gives arrays with the same chunks of rows.

    Parameters
    ----------
    source, coords, axes, columns, storage_options, engine, fill_value, decode, **text_options
        See `sorted_values`.
    outside
        What to do with a point that is outside the source or has a missing coordinate: ``"raise"`` or ``"fill"``.
    window
        A length for each indexed axis. Each point is then the first corner of a box, and the values have the shape
        ``(n, *window, *other_axes)``. With ``outside="fill"``, the cells of a box that are outside the source are
        filled.

    Examples
    --------
    >>> te.gather(np.array([[1, 2], [3, 4]]), [[1, 1], [0, 0]]).collect()
    array([4, 1])
    >>> te.gather(np.arange(5), [1, 3], window=3, outside="fill", fill_value=-1).collect()
    array([[ 1,  2,  3],
           [ 3,  4, -1]])
    """
    return _look_up(
        source,
        coords,
        axes,
        columns,
        storage_options,
        text_options,
        engine,
        in_input_order=True,
        outside=outside,
        fill_value=fill_value,
        decode=decode,
        window=window,
    )
