"""Looking up the values of another operand at some keys, in memory or in a sorted list."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.execute.loading import Loaded
from tensor_engine.model import (
    Array,
    Block,
    KeySpace,
    Projection,
    Schema,
    Tile,
    Untraceable,
    batches,
    is_sorted,
    key_at,
    locate,
    look_up,
    stretches,
)
from tensor_engine.plan import FetchRows
from tensor_engine.runtime import Task
from tensor_engine.store import Scan, Transform

#: A function that returns the values at some keys, and a mask of the stored ones. The mask is None if all count as
#: stored.
Finder: TypeAlias = Callable[[Task, Array], tuple[Array, Array | None]]

_SKIPPED = 2**16  # If there are this many entries for each wanted group, it pays to look each group up separately.


def find_sorted(task: Task, scan: Scan, keys: Array, fill: Any = 0) -> tuple[list[Array], Array]:
    """Look up sorted keys, which may repeat, in a scan. Return its columns there, and a mask of the keys found.

    A key that is not found gets `fill` in the first column, and zero in the others.
    """
    wanted, edges = stretches(keys)
    columns = [np.zeros((len(wanted), *field.shape), field.dtype) for field in scan.schema.columns]
    if fill != 0:
        columns[0][:] = fill
    stored = np.zeros(len(wanted), bool)
    for block in scan.find(task, wanted):
        rows, _ = locate(wanted, block.keys)
        stored[rows] = True
        for column, values in zip(columns, block.columns, strict=True):
            column[rows] = values
    if len(wanted) < len(keys):
        *columns, stored = (array.repeat(np.diff(edges), axis=0) for array in (*columns, stored))
    return columns, stored


def groups_of(task: Task, scan: Scan, group: int, wanted: Array) -> Iterator[Block]:
    """Return blocks of the entries of `scan` whose ``key // group`` is in `wanted`, which is sorted and has no repeats.

    The entries between those are included too where it is faster to read them than to skip them.
    """
    if group == 1:
        return filter(len, scan.find(task, wanted))
    span = scan.narrow(key_at(wanted, 0) * group, (key_at(wanted, -1) + 1) * group)
    if len(wanted) * _SKIPPED >= span.count:
        return span.read(task)
    keys = (key_at(wanted, position) for position in range(len(wanted)))
    return (block for key in keys for block in span.narrow(key * group, (key + 1) * group).read(task))


def _in_scan(scan: Scan, projection: Projection, fill: Any, task: Task, keys: Array) -> tuple[Array, Array]:
    if isinstance(keys, Tile):
        raise Untraceable
    (values,), stored = find_sorted(task, scan, projection.keys(keys), fill)
    return values, stored


def _in_memory(
    get: Callable[[], Loaded], projection: Projection, fill: Any, task: Task, keys: Array
) -> tuple[Array, Array | None]:
    if not isinstance(keys, Tile) and projection.has_long_stretches(keys) and is_sorted(keys):
        places, edges = projection.stretches(keys)
        (values, stored), lengths = _at(get(), places, fill), edges[1:] - edges[:-1]
        return values.repeat(lengths), None if stored is None else stored.repeat(lengths)
    return _at(get(), projection.keys(keys), fill)


def _at(loaded: Loaded, places: Array, fill: Any) -> tuple[Array, Array | None]:
    values, stored, own = loaded
    if isinstance(places, Tile):
        if own is not None or not (values.flags.c_contiguous and values.flags.aligned):
            raise Untraceable
        return look_up(values.reshape(-1), places), None if stored is None else look_up(stored, places)
    if own is not None:
        places = places.astype(own.dtype, copy=False)
        if not len(own):
            return np.full(len(places), fill), np.zeros(len(places), bool)
        rows = own.searchsorted(places)
        found = own.take(rows, mode="clip") == places
        return np.where(found, values.take(rows, mode="clip"), fill), found
    if not (values.flags.c_contiguous and values.flags.aligned):  # `take` would first copy it all.
        return values[tuple(KeySpace(values.shape).decode(places, by_axis=True))], None
    flags = None if stored is None else look_up(stored, places)
    return look_up(values.reshape(-1), places), None if flags is None or flags.all() else flags


def finder(operand: Scan | Callable[[], Loaded], projection: Projection, fill: Any) -> Finder:
    """Return a function ``find(task, keys)`` that looks up an operand's value for each of a result's `keys`.

    `projection` maps those keys to the operand's, as in broadcasting, and a cell that it does not store gives `fill`.
    The function returns the values and a mask of the stored ones, which may be None if all are. If the operand is a
    scan and so is not held in memory, the mapped keys must be sorted.
    """
    return partial(_in_scan if isinstance(operand, Scan) else _in_memory, operand, projection, fill)  # type: ignore[arg-type]


def fetch(looked_up: Scan, projection: Projection, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in batches(blocks, task.batch(4 * looked_up.schema.entry_bytes + projection.entry_bytes + 48)):
        columns, stored = find_sorted(task, looked_up, projection.keys(block.keys))
        if len(block := Block(*block.arrays, *columns).where(stored)):
            yield block


def fetch_cells(find: Finder, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    # An entry takes the coordinates and the key to look up, and what is found there.
    for block in batches(blocks, task.batch(96)):
        yield Block(*block.arrays, find(task, block.keys)[0])


class _Rows:
    """Looks up points on the first `ndim` axes of a sparse tensor, and returns all cells on its other axes for each.

    `scan` reads the tensor. A call takes the points' sorted keys, and returns a dense array of the shape ``(points,
    *other_axes)``, with `fill` in the unstored cells.
    """

    def __init__(self, scan: Scan, space: KeySpace, fill: np.generic, ndim: int) -> None:
        self._scan, self._fill, self._shape = scan, fill, space.shape[ndim:]
        self._points, self._cells = Projection(space, range(ndim)), Projection(space, range(ndim, space.ndim))

    def __call__(self, task: Task, keys: Array) -> Array:
        out = np.full((len(keys), math.prod(self._shape)), self._fill)
        for block in groups_of(task, self._scan, self._points.group, keys) if out.size else ():
            rows, found = locate(keys, self._points.keys(block.keys))
            out[rows[found], self._cells.keys(block.keys)[found]] = block.values[found]
        return out.reshape(len(keys), *self._shape)


def _attach(readers: Sequence[_Rows | None], entry_bytes: int, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Yield the entries of `blocks` with the same keys, and a column for each of `readers`.

    A reader is called with a block's keys, and returns a sparse tensor's values there. Where a reader is None, the next
    of the block's own columns is used.
    """
    for block in batches(blocks, task.batch(2 * entry_bytes + 32)):
        dense = iter(block.columns)
        yield Block(block.keys, *(read(task, block.keys) if read else next(dense) for read in readers))


def fetch_rows(action: FetchRows, schema: Schema, scans: Sequence[Scan]) -> Transform:
    rest = iter(scans)
    readers = [_Rows(next(rest), *form, action.ndim) if form else None for form in action.tensors]
    return partial(_attach, readers, schema.entry_bytes)
