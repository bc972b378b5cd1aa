"""The main job."""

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
    **text_options: Unpack[TextKeywords],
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
    **text_options
        For a file of text: `delimiter`, `decimal`, `header`, `skip_rows` and `encoding`, as for `read`.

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
    """The distinct points of `coords` with the values of `source` there, in row-major order of the points.

    The stream's blocks are pairs ``(coordinates, values)``. Each touched chunk of `source` is read once.

    Parameters
    ----------
    source
        Anything that `open_dense` takes, a `SparseTensor`, or a mapping of such sources of one shape, such as
        an xarray Dataset. Then the values come as a dict, and sources that name their dimensions are aligned
        with the first.
    coords, columns, storage_options, engine, **text_options
        As for `sorted_coords`.
    axes
        The source axis that each coordinate column indexes. The other axes come along whole, so values
        have the shape ``(n, *other_axes)``.
    outside
        What becomes of a point that is off the source: ``"raise"``, ``"fill"`` or ``"drop"``.
    fill_value
        Its value under ``"fill"``, or a mapping by the source's name. By default NaN or NaT, or a tensor's own
        fill value. Other types need one.
    decode
        As for `open_dense`: packed and missing values and times are decoded unless this is False.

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
    """The values of `source` at `coords`, in input order and with repeats kept, as a stream of blocks.

    The parameters are those of `sorted_values`, except that no point can be dropped. With `window`, a length for each
    indexed axis, each point is the first corner of a box, and values have the shape ``(n, *window, *other_axes)``.
    Under ``outside="fill"``, the cells of a box that are off the source are filled, and so are missing points.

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
