"""The values of an operand, which may be broadcast, at the keys of a scan."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.blocks import Block, Field, Scan, Schema, batches, deliver
from tensor_engine.dense import ArraySource, DenseTensor, Join, Source
from tensor_engine.keys import Array, KeySpace, locate
from tensor_engine.runtime import Job, Need, Task
from tensor_engine.sort import result_pieces
from tensor_engine.sparse.node import Flow, Node
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.base import Blockwise, Grouped, Projection, keep, searchable_scan, sort, spool
from tensor_engine.sparse.ops.broadcast import operand_ranges, padded
from tensor_engine.sparse.ops.pairs import distinct

#: Given keys, the values there, and which of them are stored (None if that means nothing).
Finder: TypeAlias = Callable[[Task, Array], tuple[Array, Array | None]]

_SURELY_LOADED = 2**16  # bytes
_LOADED_SHARE = 8  # an operand is held whole if it takes at most this part of a task's memory


def load(source: Source) -> Array:
    """All the values of a source that is small or in memory."""
    if isinstance(source, ArraySource):
        return source.finish(source.array)
    return np.asarray(DenseTensor(source))


def is_loaded(data: Node | Source) -> bool:
    """Whether `load` would copy nothing."""
    return isinstance(data, ArraySource) and data.is_finished


def is_loadable(source: Source, job: Job, among: int = 1) -> bool:
    if is_loaded(source) and job.is_local:
        return True
    return math.prod(source.shape) * source.dtype.itemsize <= job.memory // (_LOADED_SHARE * among)


def keys_only(block: Block) -> Block:
    return Block(block.keys)


def no_columns(block: Block, starts: Array) -> tuple[()]:
    return ()


def _group_keys(projection: Projection, block: Block) -> Block:
    return Block(projection.keys(block.keys))


def group_keys(scan: Scan, projection: Projection) -> Scan:
    """The distinct keys that an order-keeping projection makes of a scan's."""
    transform = Blockwise(partial(_group_keys, projection), projection.entry_bytes)
    return Grouped(scan, projection.group, transform, no_columns, Schema.of(projection.target))


def joined(job: Job, points: Scan, join: Any, among: int = 1) -> Scan:
    """The points with the values of a join's sources, in a list that can be searched."""
    pieces = join.for_job(job).sorted_pieces(job, points)
    return keep(job, pieces, Schema.of(join.space, *join.fields), job.memory // (16 * among), points.count)


def find_sorted(task: Task, scan: Scan, keys: Array, fill: Any = 0) -> tuple[list[Array], Array]:
    """The columns of a scan at sorted keys that may repeat, and which of the keys it has."""
    wanted, edges = distinct(keys)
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


def _in_scan(scan: Scan, projection: Projection, fill: Any, task: Task, keys: Array) -> tuple[Array, Array]:
    (values,), stored = find_sorted(task, scan, projection.keys(keys), fill)
    return values, stored


def _in_array(
    values: Array, stored: Array | None, projection: Projection, task: Task, keys: Array
) -> tuple[Array, Array | None]:
    places = projection.keys(keys)
    if not (values.flags.c_contiguous and values.flags.aligned):  # `take` would first copy it all
        return values[tuple(KeySpace(values.shape).decode(places, by_axis=True))], None
    places = places.astype(np.intp)
    return values.reshape(-1).take(places), None if stored is None else stored.take(places)


def _stored_values(find: Finder, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in batches(blocks, task.batch(128)):
        values, stored = find(task, block.keys)
        yield Block(block.keys, values).where(stored) if stored is not None else Block(block.keys, values)


class Operand:
    """A node or a source whose shape, padded with ones, broadcasts to that of `space`."""

    def __init__(self, data: Node | Source, space: KeySpace) -> None:
        self.data, self.space, self.dtype = data, space, data.dtype
        self.fill = data.fill if isinstance(data, Node) else data.dtype.type(0)
        self._shape = padded(data.shape, space.ndim)
        self._axes = [axis for axis, size in enumerate(self._shape) if size != 1]
        self._projection = Projection(space, self._axes)

    @property
    def need(self) -> Need:
        return self.data.need if isinstance(self.data, Node) else self._join().need

    @property
    def keeps_order(self) -> bool:
        return self._projection.keeps_order

    @property
    def is_resident(self) -> bool:
        return isinstance(self.data, ArraySource)

    @property
    def is_large(self) -> bool:
        """Whether it may be too large to be held whole."""
        return not self.is_resident and math.prod(self._shape) * self.dtype.itemsize > _SURELY_LOADED

    def _join(self) -> Join:
        assert isinstance(self.data, Source)
        return Join([self.data], tuple(range(self.data.ndim)))

    def sliced(self, ranges: Sequence[range]) -> "Operand":
        own = operand_ranges(self._shape, ranges)[self.space.ndim - self.data.ndim :]
        if isinstance(self.data, Node):
            data: Node | Source = shapes.sliced(self.data, own)
        else:
            data = DenseTensor(self.data)[tuple(slice(span.start, span.stop, span.step) for span in own)]._source
        return Operand(data, KeySpace(map(len, ranges)))

    def loaded(self, job: Job, among: int) -> Finder | None:
        """A way to look up keys in any order, if the operand can be held whole."""
        data = self.data
        if isinstance(data, Source):
            return partial(_in_array, load(data), None, self._projection) if is_loadable(data, job, among) else None
        if data.space.cells * (data.dtype.itemsize + 1) > job.memory // (_LOADED_SHARE * among):
            return None
        values, stored = np.full(data.space.cells, data.fill), np.zeros(data.space.cells, bool)
        for block in deliver(job, "read", result_pieces(job, data.scan(job), data.schema), data.schema):
            values[block.keys], stored[block.keys] = block.values, True
        return partial(_in_array, values, stored, self._projection)

    def at(self, job: Job, points: Scan, among: int) -> Finder:
        """A way to look up the keys of `points` in order. Unless the operand's axes lead, that takes two sorts."""
        if self.keeps_order:
            return self._by_prefix(job, points, self._projection, among)
        order = [*self._axes, *(axis for axis in range(self.space.ndim) if axis not in self._axes)]
        there = Projection(self.space, order)
        back = Projection(there.target, np.argsort(order).tolist())
        turned = sort(job, Flow.of(points).then(there.transform), Schema.of(there.target))
        find = self._by_prefix(job, turned, Projection(there.target, range(len(self._axes))), 1)
        schema = Schema.of(self.space, Field(self.dtype))
        found = sort(job, Flow.of(turned).then(partial(_stored_values, find)).then(back.transform), schema)
        whole = Projection(self.space, range(self.space.ndim))
        return partial(_in_scan, spool(job, found, job.memory // (16 * among)), whole, self.fill)

    def _by_prefix(self, job: Job, points: Scan, projection: Projection, among: int) -> Finder:
        if isinstance(self.data, Node):
            return partial(_in_scan, searchable_scan(job, self.data, among), projection, self.fill)
        return partial(
            _in_scan, joined(job, group_keys(points, projection), self._join(), among), projection, self.fill
        )
