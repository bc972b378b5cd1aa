"""Recognising the form in which a caller gives coordinates and values, and opening a reader for it."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import CoordinateError
from tensor_engine.ingest.checks import WIDTH_ADVICE, as_numbers, checked_values
from tensor_engine.ingest.frames import (
    DaskReader,
    FrameReader,
    LooseArrayReader,
    arrow_column,
    is_frame,
    pandas_column,
    query_reader,
)
from tensor_engine.ingest.intake import Feed, Intake, ReaderIntake, check_unused
from tensor_engine.ingest.margins import Margins
from tensor_engine.ingest.readers import ArrayReader, ColumnReader, Converted, WithValues
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import portable_shuffles
from tensor_engine.sources import as_source, is_array, is_instance, is_mapped
from tensor_engine.tables.names import choose_columns

_MAX_PLAIN_MAPPED_BYTES = 2**18


@dataclass(frozen=True)
class InputOptions:
    """The options for reading a caller's coordinates: how many axes they index, and which columns of a table to use."""

    ndim: int
    #: This function opens a path, a URL or a zarr store as an array or a `ColumnReader`.
    open_file: Callable[[Any, "InputOptions"], Any]
    columns: Sequence[Any] | None = None
    #: This is the column that holds the values, if one does.
    value: Any = None
    #: This is the size of each axis, once it is known.
    shape: tuple[int, ...] | None = None
    #: This is the name of each indexed axis, if the source has names for them.
    dims: tuple[str, ...] | None = None
    #: If this is true, coordinates may be outside their axes.
    is_unbounded: bool = False

    @property
    def choice(self) -> tuple[Sequence[Any] | None, Any, int, tuple[str, ...] | None]:
        """Return `columns`, `value`, `ndim` and `dims`, the options that decide which columns of a table are read."""
        return self.columns, self.value, self.ndim, self.dims


def is_location(value: object) -> bool:
    return (
        isinstance(value, str | os.PathLike)
        or is_instance(value, "zarr.abc.store", "Store")
        or is_instance(value, "zarr.storage", "StorePath")
    )


def _is_unsized(array: Any) -> bool:
    return is_instance(array, "dask.array", "Array") and math.isnan(array.shape[0])


def _as_array(value: Any, options: InputOptions, convert: Callable[[Any], Array] = as_numbers) -> Any:
    """Return an array for `value`, which may be a file's path, a frame's column, a sequence or an array already.

    `convert` converts sequences. Return None if `value` is none of these.
    """
    if is_location(value):
        value = options.open_file(value, options)
    if is_array(value):
        return np.asarray(value) if isinstance(value, np.matrix) else value
    if is_instance(value, "pandas", "Series", "Index"):
        return pandas_column(value)
    if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return arrow_column(value)
    if is_instance(value, "polars", "Series"):
        return arrow_column(value.to_arrow())
    if is_instance(value, "dask.dataframe", "Series"):
        with portable_shuffles():
            return value.to_dask_array()
    if isinstance(value, list | tuple | range) or hasattr(value, "__array__"):
        return convert(value)
    return None


def _is_column(value: Any) -> bool:
    return (
        is_instance(value, "pandas", "Series")
        or is_instance(value, "pyarrow", "Array", "ChunkedArray")
        or is_instance(value, "polars", "Series")
    )


def _depth(value: Any) -> int:
    """Return how many dimensions `value` has: 0 for a number, 1 for a column, and one more for each enclosing list.

    A path or a table counts as 2.
    """
    if isinstance(value, list | tuple):
        return 1 + (_depth(value[0]) if value else 0)
    if isinstance(value, range) or _is_column(value):
        return 1
    if value is None or isinstance(value, numbers.Number):
        return 0
    return 2 if isinstance(value, np.ndarray) and value.dtype.names else getattr(value, "ndim", 2)


def _is_blocks(coords: Sequence[Any], options: InputOptions) -> bool:
    """Return whether a list or tuple holds batches of points, rather than single points or an array for each axis."""
    if isinstance(coords, tuple) and len(coords) == options.ndim and all(_depth(axis) == 1 for axis in coords):
        return False
    depth = next((_depth(item) for item in coords if not hasattr(item, "__len__") or _depth(item) != 1 or len(item)), 2)
    return depth >= (1 if options.ndim == 1 and options.columns is None else 2)


def _pick(positions: Sequence[int], groups: list[Array]) -> list[Array]:
    columns = [column for group in groups for column in ([group] if group.ndim == 1 else group.T)]
    return [columns[position] for position in positions]


def _array_reader(arrays: Sequence[Any]) -> ColumnReader:
    if any(map(_is_unsized, arrays)):
        if all(is_instance(a, "dask.array", "Array") and a.numblocks[0] == arrays[0].numblocks[0] for a in arrays):
            return DaskReader(arrays)
        raise CoordinateError("A dask array has chunks of unknown size. Call its compute_chunk_sizes() first.")
    if len(lengths := {array.shape[0] for array in arrays}) > 1:
        raise CoordinateError(
            f"The arrays of the axes differ in length, from {min(lengths)} to {max(lengths)}. "
            "Give each one coordinate per point."
        )
    if all(isinstance(array, np.ndarray) for array in arrays) and any(map(_is_irregular, arrays)):
        return LooseArrayReader(arrays)
    return ArrayReader([as_source(array) for array in arrays])


def _is_irregular(array: Any) -> bool:
    """Return whether an array is masked, or holds objects or strings, so that its rows must be checked one by one."""
    return isinstance(array, np.ma.MaskedArray) or array.dtype.hasobject or array.dtype.kind == "T"


def _matrix_reader(array: Any, options: InputOptions) -> ColumnReader:
    if options.value is not None:
        raise TypeError(
            f"values={options.value!r} names a column, but the coordinates have no column names. Give the values as "
            "an array, or the coordinates as a table."
        )
    width = array.shape[1] if array.ndim == 2 else 1
    if array.ndim == 2 and options.columns is not None:
        positions = choose_columns(range(width), options.columns, None, options.ndim, label="the array")
        return Converted(_array_reader([array]), partial(_pick, positions))
    if array.shape != (0,) and (array.ndim not in (1, 2) or width != options.ndim):
        hint = (
            " If its rows are axes, pass its transpose." if array.ndim == 2 and array.shape[0] == options.ndim else ""
        )
        raise CoordinateError(
            f"Coordinates of shape {array.shape} do not index {options.ndim} axes: expected (n, {options.ndim}). "
            f"{WIDTH_ADVICE}{hint}"
        )
    return _array_reader([array])


def _named_reader(columns: Mapping[Any, Any], options: InputOptions) -> ColumnReader:
    names = list(columns)
    chosen = [columns[names[i]] for i in choose_columns(names, *options.choice)]
    reader = _vector_reader(chosen, options)
    if options.value is not None:
        reader.dtype = _as_array(chosen[-1], options, np.asarray).dtype
    return reader


def _vector_reader(vectors: Sequence[Any], options: InputOptions) -> ColumnReader:
    arrays = [_as_array(vector, options) for vector in vectors]
    if any(array is None or array.ndim != 1 for array in arrays):
        raise CoordinateError(f"The coordinates of each axis must be a 1-D array. {WIDTH_ADVICE}")
    return _array_reader(arrays)


def _reader(coords: Any, options: InputOptions) -> ColumnReader | None:
    """Return a reader that gives `coords`, which is a path, a table or arrays, as columns of coordinates.

    Return None if `coords` is not one such input, and has to be iterated over for batches of points.
    """
    if is_location(coords):
        coords = options.open_file(coords, options)
    if isinstance(coords, ColumnReader):
        return coords
    if is_frame(coords):
        return FrameReader(coords, *options.choice)
    if is_instance(coords, "dask.dataframe", "DataFrame"):
        return DaskReader.of_frame(coords, *options.choice)
    if isinstance(coords, np.ndarray) and coords.dtype.names:
        return _named_reader({name: coords[name] for name in coords.dtype.names}, options)
    if isinstance(coords, Mapping):
        return _named_reader(coords, options)
    if isinstance(coords, list | tuple) and _is_blocks(coords, options):
        return None
    if (
        isinstance(coords, tuple)
        and _depth(coords) == 2
        and (len(coords) == options.ndim or not isinstance(coords[0], list | tuple))
    ):
        return _named_reader(dict(enumerate(coords)), options)
    if _is_batches(coords) or (array := _as_array(coords, options)) is None:
        return None
    return _matrix_reader(array, options)


def _is_batches(coords: Any) -> bool:
    """Return whether `coords` is a table of another library that can be read as Arrow batches."""
    if _is_column(coords):
        return False
    return hasattr(coords, "__arrow_c_stream__") or is_instance(coords, "pyarrow.dataset", "Dataset")


def _blocks(coords: Any) -> Iterable[Any]:
    if is_instance(coords, "polars", "LazyFrame"):
        return [coords]
    if _is_batches(coords):
        import pyarrow as pa

        if hasattr(coords, "__arrow_c_stream__"):
            return pa.RecordBatchReader.from_stream(coords)
        return coords.to_batches(batch_readahead=1, fragment_readahead=1)
    if not isinstance(coords, Iterable) or isinstance(coords, bytes):
        raise TypeError(
            f"Cannot read coordinates from a {type(coords).__name__}. Give an array with a row per point, a tuple "
            "of arrays, a table, a path, or an iterable of those."
        )
    return coords


def _is_plain(block: Any) -> bool:
    """Return whether `block` is a NumPy array that can be used as it is.

    A large memory-mapped array cannot. It goes through a reader, which releases its pages after use.
    """
    if type(block) not in (np.ndarray, np.memmap) or block.dtype.names:
        return False
    return block.nbytes <= _MAX_PLAIN_MAPPED_BYTES or not is_mapped(block)


def _open_block(options: InputOptions, block: Any) -> ColumnReader | list[Array]:
    plain = options.columns is None and options.value is None
    if plain and _is_plain(block) and (block.ndim == 2 or block.ndim == 1 == options.ndim):
        return [np.asarray(block)]
    per_axis = plain and type(block) is tuple and len(block) == options.ndim
    if per_axis and all(_is_plain(axis) and axis.ndim == 1 and axis.shape == block[0].shape for axis in block):
        return list(map(np.asarray, block))
    if plain and _depth(block) < min(2, options.ndim):  # The block is a single point.
        return [as_numbers(block).reshape(1, -1) if np.size(block) else np.empty((0, options.ndim), np.int64)]
    if (reader := _reader(block, options)) is not None:
        return reader
    if isinstance(block, list | tuple):
        return _matrix_reader(as_numbers(block), options)
    if is_instance(block, "polars", "LazyFrame"):
        return query_reader(block, *options.choice)
    if _is_batches(block):
        import pyarrow as pa

        return FrameReader(pa.table(block), *options.choice)
    raise TypeError(f"A block of coordinates is a {type(block).__name__}. Give arrays with a row per point.")


def _with_constant(value: Array, columns: list[Array]) -> list[Array]:
    return [*columns, np.full(len(columns[0]), value)]


def _value_array(values: Any, options: InputOptions) -> Any:
    if isinstance(values, numbers.Number):
        return np.asarray(values)
    if isinstance(values, list | tuple) and _depth(values) > 1:
        return None
    array = _as_array(values, options, np.asarray)
    if array is not None and array.ndim > 1:
        raise ValueError(f"values has shape {array.shape}. Give one value per point, as a 1-D array.")
    return array


def _with_values(coords: ColumnReader | list[Array], values: Any) -> ColumnReader | list[Array] | None:
    """Return `coords`, a reader or a list of columns, with `values` added as the last column.

    A single value is repeated for every row. Raise ValueError if the lengths differ. Return None if a length is
    unknown, unless both are dask collections with matching partitions.
    """
    if values.ndim == 0:
        constant = partial(_with_constant, np.asarray(values))
        return Converted(coords, constant, values.dtype) if isinstance(coords, ColumnReader) else constant(coords)
    count = coords.count if isinstance(coords, ColumnReader) else len(coords[0])
    if count is None or _is_unsized(values):
        return coords.with_values(values) if isinstance(coords, DaskReader) else None
    if count != values.shape[0]:
        raise ValueError(f"There are {count} points and {values.shape[0]} values. Give one value per point.")
    if isinstance(coords, list):
        if isinstance(values, np.ndarray) and not is_mapped(values):
            return [*coords, values]
        coords = LooseArrayReader(coords)
    if isinstance(values, np.ndarray) and _is_irregular(values):
        values = checked_values(values, "Row {}".format)
    return WithValues(coords, as_source(values))


def _value_block(options: InputOptions, block: Any) -> ColumnReader | list[Array]:
    if (array := _value_array(block, options)) is None:
        raise TypeError(f"A block of values is a {type(block).__name__}. Give 1-D arrays.")
    if isinstance(array, np.ndarray) and (array.ndim == 0 or not is_mapped(array)):
        return [array.reshape(-1)]
    reader = _array_reader([array])
    reader.dtype = array.dtype
    return reader


def open_entries(coords: Any, values: Any, space: KeySpace, options: InputOptions) -> Intake:
    """Return an `Intake`, from which a job reads the caller's points `coords` and their `values` in batches.

    Each point is checked and encoded as an integer key of `space`. `values` is None, a column's name, a number, an
    array, or an iterable of arrays.
    """
    options = replace(options, shape=space.shape, is_unbounded=isinstance(space, Margins) and space.mode != "refuse")
    if isinstance(values, str):
        options, values = replace(options, value=values), None
    reader = _reader(coords, options)
    open_block = partial(_open_block, options)
    array = None if values is None else _value_array(values, options)
    if reader is not None:
        whole = reader if values is None else None if array is None else _with_values(reader, array)
        if isinstance(whole, ColumnReader):
            return ReaderIntake(whole, space)
    blocks = _blocks(coords) if reader is None else [reader]
    if array is not None and array.ndim == 0:
        feed = Feed(blocks, lambda block: _open_pair(options, (block, array)), space)
    elif values is not None:
        if array is None and not isinstance(values, Iterable):
            raise TypeError(f"Cannot read values from a {type(values).__name__}. Give a 1-D array or a number.")
        check_unused(values)
        feed = Feed(
            blocks,
            open_block,
            space,
            map(partial(_value_block, options), values if array is None else [array]),
        )
    else:
        feed = Feed(blocks, open_block, space)
    if values is not None or options.value is not None:
        feed.find_dtype()
    return feed


def _open_pair(options: InputOptions, pair: Any) -> ColumnReader | list[Array]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"Each block must be a pair (coords, values); got {type(pair).__name__}.")
    coords, values = pair
    if isinstance(values, str):
        return _open_block(replace(options, value=values), coords)
    array = _value_array(values, options)
    if array is None or (opened := _with_values(_open_block(options, coords), array)) is None:
        raise TypeError("The values of a block must be a number, or a 1-D array as long as its coordinates.")
    return opened


def open_blocks(blocks: Any, space: KeySpace, options: InputOptions) -> Intake:
    """Return an `Intake`, from which a job reads the entries in `blocks`, an iterable of (coords, values) pairs.

    Each point is checked and encoded as an integer key of `space`. The first pair that has entries is drawn at once, to
    find the type of the values.
    """
    if not isinstance(blocks, Iterable) or is_array(blocks) or is_location(blocks):
        raise TypeError(f"blocks must be an iterable of (coords, values) pairs; got {type(blocks).__name__}.")
    feed = Feed(blocks, partial(_open_pair, replace(options, shape=space.shape)), space)
    feed.find_dtype()
    return feed
