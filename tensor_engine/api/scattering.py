"""Writing values at points of dense storage."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from tensor_engine.api.dense import open_dense
from tensor_engine.api.streams import checked_axes
from tensor_engine.api.tables import coordinate_options
from tensor_engine.dense_output.targets import DenseTarget
from tensor_engine.execute.scatter import scatter as write_cells
from tensor_engine.execute.scattered_rows import scattered_cells
from tensor_engine.formats.signatures import is_zarr
from tensor_engine.ingest import check_value_type, is_location, open_entries
from tensor_engine.model import Array, KeySpace, check_duplicates, checked_shape, duplicates_aggregator
from tensor_engine.runtime import Engine, Job, MinMemory, resolve_engine
from tensor_engine.sources import RawSource, Source, as_source, is_array
from tensor_engine.sources.memory import write_scratch
from tensor_engine.storage import StorageOptions, as_file, zarr_store
from tensor_engine.tables.options import TextKeywords

_EXISTING = {"replace": None, "sum": "sum", "add": "sum", "min": "min", "max": "max"}
_WIDEST = {"i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}


def _open_target(target: Any, options: StorageOptions) -> Any:
    """Open `target` for writing if it is a path, a URL or a store. Return any other target as it is."""
    if not is_location(target):
        return target
    if str(target).lower().endswith(".npy"):
        return np.load(target, mmap_mode="r+")
    if isinstance(target, str | os.PathLike) and not is_zarr(file := as_file(target, options)):
        raise FileNotFoundError(f"There is no zarr array at {file}. Create it first, or give an open h5py dataset.")
    import zarr

    store, path = zarr_store(target, options)
    if not isinstance(node := zarr.open(store, path=path, mode="r+"), zarr.Array):
        raise ValueError(
            f"The target is a zarr group. Give the path of one of its arrays: {', '.join(node.array_keys())}."
        )
    return node


def _check_rows(shape: tuple[int, ...], row: tuple[int, ...]) -> None:
    if shape[1:] != row or not shape:
        raise ValueError(
            f"values has the shape {shape}, but each point has cells of the shape {row} on the other axes. "
            "Give such a row for each point, or one number."
        )


def _spill_rows(job: Job, blocks: Iterable[Any], row: tuple[int, ...]) -> Source:
    """Write the arrays in `blocks` end to end to a scratch file, and return that as a dense array that tasks can read.

    Each array must have the shape ``(n, *row)``, and a type that casts safely to that of the first. This is needed
    because only the calling process can iterate `blocks`.
    """
    types, counts = list[np.dtype[Any]](), [0]

    def checked() -> Iterator[Array]:
        for block in map(np.asarray, blocks):
            _check_rows(block.shape, row)
            types[:] = types or [block.dtype]
            if not np.can_cast(block.dtype, types[0]):
                raise TypeError(f"The first values are {types[0]}, and later ones {block.dtype}. Give all one type.")
            counts[0] += len(block)
            yield block.astype(types[0], copy=False)

    file = write_scratch(job, checked())
    return RawSource(*file, 0, (counts[0], *row), types[0] if types else np.dtype(float))


def scatter(
    target: Any,
    coords: Any,
    values: Any,
    *,
    axes: Sequence[int] | int | None = None,
    duplicates: str = "last",
    existing: str = "replace",
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    **text_options: Unpack[TextKeywords],
) -> None:
    """Write values at points of an existing dense array. This is the inverse of `gather`.

    Parameters
    ----------
    target
        A NumPy array or memory map, a zarr or h5py array, or the path of a zarr array or a ``.npy`` file.
    coords, axes, columns, storage_options, engine, **text_options
        See `gather`.
    values
        A number, the name of a column of `coords`, an array with a value for each point, or an iterable of such arrays.
        With `axes`, an array has the shape ``(n, *other_axes)``.
    duplicates
        How to combine the values of a point that comes more than once; see `from_coords`.
    existing
        What to do with the value that a cell already holds: ``"replace"`` it, or take its ``"sum"``, ``"min"`` or
        ``"max"`` with the new value.

    Notes
    -----
    Each chunk or shard that holds a point is written once, by one task. Nothing is written until all input has been
    checked, but a job that is interrupted after that leaves some chunks changed. On a cluster, workers write a zarr
    array that they can see, and the client writes any other target.

    Examples
    --------
    >>> cells = np.ones((2, 2), int)
    >>> te.scatter(cells, [[0, 1], [1, 0], [0, 1]], [5, 6, 7], duplicates="sum", existing="sum")
    >>> cells
    array([[ 1, 13],
           [ 7,  1]])
    """
    check_duplicates(duplicates)
    if existing not in _EXISTING:
        raise ValueError(f"existing must be one of replace, sum, min, max; got {existing!r}.")
    if values is None:
        raise TypeError("values is None. Give a number, an array with a value for each point, or a column's name.")
    opened = DenseTarget(array := _open_target(target, storage_options), "The target")
    check_value_type(dtype := opened.dtype)
    indexed = checked_axes(axes, len(checked_shape(opened.shape)))
    space, row = (
        KeySpace(opened.shape[i] for i in indexed),
        tuple(n for i, n in enumerate(opened.shape) if i not in indexed),
    )
    dims = as_source(array, decode=False).dims
    names = tuple(dims[axis] or f"dim_{axis}" for axis in indexed) if dims else None
    has_rows = bool(row) and not (
        isinstance(values, str) or np.isscalar(values) or getattr(values, "shape", None) == ()
    )
    points = open_entries(
        coords,
        None if has_rows else values,
        space,
        coordinate_options(space.ndim, columns, storage_options, text_options, names),
    )
    with Job(resolve_engine(engine)) as job:
        rows = None
        if has_rows and (
            is_array(values) or is_location(values) or isinstance(values, list | tuple) or hasattr(values, "__array__")
        ):
            rows = open_dense(values, storage_options=storage_options)._source
            _check_rows(rows.shape, row)
        elif has_rows:
            rows = _spill_rows(job, values, row)
        job.require(max(opened.need, points.need + (rows.need if rows else MinMemory()), key=lambda need: need.nbytes))
        check_value_type(given := rows.dtype if rows else np.dtype(points.dtype))
        # What is added to a cell need not fit its type, as long as the sum does.
        is_added = _EXISTING[existing] == "sum" and dtype != np.uint64
        settled = np.dtype(_WIDEST.get(dtype.kind, dtype)) if is_added else dtype
        repeats = duplicates_aggregator(duplicates, opened.space, given, settled)
        with_cell = duplicates_aggregator(way, opened.space, settled, dtype) if (way := _EXISTING[existing]) else None
        try:
            if math.prod(row):
                cells = scattered_cells(job, points, rows, indexed, opened.space, repeats)
                write_cells(job, opened, cells, repeats, with_cell, way == "sum")
        except (ValueError, OverflowError) as error:  # The aggregators' advice is for building a tensor.
            error.args = (re.sub(r"(Build the tensor as|Use) (a \w+ type),.*", r"Give a target of \2.", str(error)),)
            raise
