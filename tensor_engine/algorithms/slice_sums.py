"""Summing over each slice of a tensor along one axis, from a copy that is sorted by that axis."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.algorithms.factors import Factors
from tensor_engine.algorithms.lanes import lanes_of
from tensor_engine.algorithms.passes import fold, grouped_partitions
from tensor_engine.model import Array, Block, Field, KeySpace, Schema, batches, stretches
from tensor_engine.runtime import DriverShare, Job, Task, TaskShare, partition_size
from tensor_engine.store import Blocks, Scan, deliver
from tensor_engine.tensor import BaseTensor

#: A function that takes coordinates, values, stacked factors, their offsets and their lanes, and adds to the rows of
#: its last argument.
Adder: TypeAlias = Callable[[Array, Array, Array, Array, Any, Array], None]

_LONGEST_PARTITION = 2**24


def rotation(ndim: int, axis: int) -> list[int]:
    return [*range(axis, ndim), *range(axis)]


def rotations(t: BaseTensor) -> list[BaseTensor]:
    """Compute and return a copy of `t` for each axis, with the axes rotated so that this one comes first.

    The copies are made one after another, so that each sort has the whole memory budget.
    """
    first = t.persist()
    return [first.transpose(rotation(t.ndim, axis)).persist() for axis in range(t.ndim)]


def index_type(shape: Sequence[int]) -> type:
    return np.uint32 if max(shape) <= 2**32 else np.uint64


@dataclass(frozen=True)
class SliceSum:
    """Says how to reduce each *slice* of a tensor, which is the entries with one index on an axis, to a row of numbers.

    Each slice gets an array of zeros of this `shape`. The function `add` adds to it a term for each entry, made of its
    value and the rows of the factor matrices at its coordinates. `finish` turns a stack of those arrays into rows of
    `width` numbers.
    """

    add: Adder
    shape: tuple[int, ...]
    finish: Callable[[Array], Array]
    width: int


def _sums(
    what: SliceSum,
    space: KeySpace,
    axes: Sequence[int],
    factors: Factors,
    task: Task,
    blocks: Iterator[Block],
) -> Iterator[Block]:
    entry_bytes = 16 * space.ndim + 64
    # Rows from files cost a sweep for each batch, so those batches take most of the task's memory.
    maximum = (
        TaskShare.POINTS.of(task.memory) // (entry_bytes + factors.entry_bytes)
        if factors.entry_bytes
        else task.batch(entry_bytes)
    )
    max_rows = min(task.batch(24 * int(np.prod(what.shape))), max(1, 2**16 // int(np.prod(what.shape))))
    last = None  # The last slice may continue in the next batch.

    def finished(block: Block) -> Block:
        with np.errstate(all="ignore"):
            return Block(block.keys.astype(np.uint64), what.finish(block.values))

    for block in batches(blocks, max(1, maximum), maximum * 7 // 8):
        coords, values = space.decode(block.keys, by_axis=True), block.values.astype(np.float64)
        (rows, edges), (stacked, offsets) = stretches(coords[0].copy()), factors.stack_for(axes, coords)
        coords[0] = (np.arange(len(rows)) % max_rows).repeat(np.diff(edges))
        for first in range(0, len(rows), max_rows):
            some = rows[first : first + max_rows]
            span, sums = slice(edges[first], edges[first + len(some)]), np.zeros((len(some), *what.shape))
            own: Array = np.ascontiguousarray(coords[:, span], index_type(space.shape))
            what.add(own, values[span], stacked, offsets, lanes_of(what.shape[-1]), sums)
            if last is not None and last.keys[0] == some[0]:
                sums[0] += last.values[0]
            elif last is not None:
                yield finished(last)
            if len(some) > 1:
                yield finished(Block(some[:-1], sums[:-1]))
            last = Block(some[-1:], sums[-1:]).owned()
        del stacked, coords
    if last is not None:
        yield finished(last)


#: The type of `_sums` once its first three arguments are bound.
_Rows: TypeAlias = Callable[[Factors, Task, Iterator[Block]], Iterator[Block]]


def _shared_rows(rows: _Rows, get: Callable[[], Factors], task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    return rows(get(), task, blocks)


def _term(rows: _Rows, function: Callable[[Block], Array], factors: Factors, task: Task, partition: Blocks) -> Any:
    total: Any = 0
    for block in rows(factors, task, partition.read(task)):
        total += function(block)
    return total


class Slices:
    """Runs reductions over each slice of a tensor, which is the entries that share a position on `axis`.

    The caller passes a `SliceSum`, which says what to add up for an entry. `rows` yields one row of sums for each slice
    that has entries, and `total` adds up a function of those rows. `scan` must have its axes rotated so that `axis`
    comes first.
    """

    def __init__(self, job: Job, scan: Scan, shape: Sequence[int], axis: int) -> None:
        self._job, self._scan, self._axes = job, scan, rotation(len(shape), axis)
        self._space = KeySpace(shape[each] for each in self._axes)
        self._cut: dict[int, list[Blocks]] = {}

    def _partitions(self, longest: int) -> list[Blocks]:
        length = partition_size(self._job, self._scan.count, longest) * 9 // 8
        if length not in self._cut:
            self._cut[length] = grouped_partitions(self._scan, length, self._space.cells // self._space.shape[0])
        return self._cut[length]

    def rows(self, phase: str, what: SliceSum, factors: Factors) -> Iterator[Block]:
        """Reduce the entries at each index of the axis to a row, as `what` says, and yield the rows in blocks.

        The blocks' keys are the indices, in ascending order, without those that have no entries. `factors` are the
        matrices that `what` multiplies the entries by, and `phase` names the work in progress reports.
        """
        job, schema = self._job, Schema((Field(np.dtype(np.uint64)), Field(np.dtype(np.float64), (what.width,))))
        with closing(job.new_scratch()) as scratch:
            rows = partial(_shared_rows, partial(_sums, what, self._space, self._axes), job.share(factors, scratch))
            partitions = (each.then(rows) for each in self._partitions(self._longest(schema, factors)))
            yield from deliver(job, phase, partitions, schema, self._scan.count, paced=True)

    def _longest(self, schema: Schema, factors: Factors) -> int:
        """Return the most entries that one task should read, so that its result rows can be returned in memory.

        `schema` gives the size of a row. The limit is raised where it would leave a task too few entries to fill its
        memory.
        """
        per_row = max(1, self._scan.count // self._space.shape[0])
        minimum = self._job.memory // (factors.entry_bytes or 1024)
        rows = DriverShare.SMALL_BLOCK.of(self._job.budget) // schema.entry_bytes
        return min(_LONGEST_PARTITION, max(minimum, rows * per_row))

    def total(
        self, phase: str, what: SliceSum, factors: Factors, function: Callable[[Block], Any], start: Array
    ) -> Array:
        """Reduce the entries at each index of the axis to a row, as `what` says, and return a sum over those rows.

        `function` is called on each block of rows, and its results are added to `start` in place. `factors` are the
        matrices that `what` multiplies the entries by, and `phase` names the work in progress reports.
        """
        term = partial(_term, partial(_sums, what, self._space, self._axes), function)
        return fold(self._job, phase, term, factors, self._partitions(_LONGEST_PARTITION), self._scan.count, start)


class RowCursor:
    """Reads ascending blocks of numbered rows as a dense matrix, with zeros for the missing rows.

    It must be indexed with consecutive slices.
    """

    def __init__(self, blocks: Iterator[Block], width: int) -> None:
        self._blocks, self._width = blocks, width
        self._ahead = next(blocks, None)

    def __getitem__(self, slab: slice) -> Array:
        rows = np.zeros((slab.stop - slab.start, self._width))
        while self._ahead is not None and self._ahead.first < slab.stop:
            inside = self._ahead.between(0, slab.stop)
            rows[inside.keys.astype(np.intp) - slab.start] = inside.values
            self._ahead = self._ahead[len(inside) :] if len(inside) < len(self._ahead) else next(self._blocks, None)
        return rows
