"""The main job."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensor_engine.api import source_sets
from tensor_engine.api.tables import coordinate_options
from tensor_engine.dense import Join, is_instance
from tensor_engine.keys import KeySpace, checked_shape
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.sparse import SparseTensor, joined
from tensor_engine.storage import StorageOptions
from tensor_engine.streams import (
    Intake,
    Stream,
    gather_stream,
    open_entries,
    sorted_coords_stream,
    sorted_values_stream,
)


def _intake(
    coords: Any, space: KeySpace, columns: Any, storage_options: StorageOptions, dims: tuple[str, ...] | None = None
) -> Intake:
    return open_entries(coords, None, space, coordinate_options(space.ndim, columns, storage_options, dims=dims))


def _axes(axes: Any, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    try:
        given = tuple(map(operator.index, axes if np.iterable(axes) else [axes]))
    except TypeError:
        raise TypeError(f"axes must be the positions of source axes, such as (1, 2); got {axes!r}.") from None
    if not given:
        raise ValueError("axes is empty. Give the source axis that each coordinate column indexes.")
    return tuple(normalize_axis_tuple(given, ndim, "axes"))


def _join(
    source: Any, coords: Any, axes: Any, columns: Any, storage_options: StorageOptions, engine: Engine | None
) -> tuple[Engine, Intake, Join, list[Any] | None]:
    """The engine to run under, the points, the join, and the names of its sources if there is a set of them."""
    named = source_sets.members(source)
    sources, dims = source_sets.open_sources({None: source} if named is None else named, storage_options)
    indexed = _axes(axes, len(checked_shape(sources[0].shape)))
    if engine is None:
        engine = next((each._engine for each in sources if isinstance(each, SparseTensor)), None)
    join, engine = joined(sources, indexed), resolve_engine(engine)
    names = tuple(dims[axis] or f"dim_{axis}" for axis in indexed) if dims else None
    return (
        engine,
        _intake(coords, join.space, columns, storage_options, names),
        join,
        None if named is None else [*named],
    )


def _row_chunks(coords: Any) -> Sequence[float] | None:
    """Those of coordinates that are in dask."""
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
) -> Stream:
    """The distinct points of `coords` in row-major order, as a stream of int64 blocks of shape ``(n, ndim)``.

    Parameters
    ----------
    coords
        0-based integers with a row per point: an array (NumPy, memory map, zarr, dask), a tuple with an
        array per axis, a pandas, Arrow or dask table, the path of a coordinate file, or an iterable of those.
    shape
        The size of each axis. The number of cells has no limit.
    columns
        The columns of a table that are the coordinates, by name or position, in the order of the axes.
    storage_options
        Settings for a URL.
    engine
        The engine to run under, if not the default one.

    Examples
    --------
    >>> te.sorted_coords([[1, 0], [0, 2], [1, 0]], (2, 3)).collect()
    array([[0, 2],
           [1, 0]])
    """
    space = KeySpace(checked_shape(shape))
    return sorted_coords_stream(resolve_engine(engine), _intake(coords, space, columns, storage_options))


def sorted_values(
    source: Any,
    coords: Any,
    *,
    axes: Sequence[int] | int | None = None,
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> Stream:
    """The distinct points of `coords` with the values of `source` there, in row-major order of the points.

    The stream's blocks are pairs ``(coordinates, values)``. Each touched chunk of `source` is read once.

    Parameters
    ----------
    source
        Anything that `open_dense` takes, a `SparseTensor`, or a mapping of such sources of one shape, such as
        an xarray Dataset. Then the values come as a dict, and sources that name their dimensions are aligned
        with the first.
    coords, columns, storage_options, engine
        As for `sorted_coords`.
    axes
        The source axis that each coordinate column indexes. The other axes come along whole, so values
        have the shape ``(n, *other_axes)``.

    Examples
    --------
    >>> te.sorted_values(np.array([[1, 2], [3, 4]]), [[1, 1], [0, 0], [1, 1]]).collect()
    (array([[0, 0],
           [1, 1]]), array([1, 4]))
    """
    engine, intake, join, names = _join(source, coords, axes, columns, storage_options, engine)
    return sorted_values_stream(engine, intake, join, names)


def gather(
    source: Any,
    coords: Any,
    *,
    axes: Sequence[int] | int | None = None,
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> Stream:
    """The values of `source` at `coords`, in input order and with repeats kept, as a stream of blocks.

    The parameters are those of `sorted_values`.

    Examples
    --------
    >>> te.gather(np.array([[1, 2], [3, 4]]), [[1, 1], [0, 0]]).collect()
    array([4, 1])
    """
    engine, intake, join, names = _join(source, coords, axes, columns, storage_options, engine)
    return gather_stream(engine, intake, join, names, _row_chunks(coords))
