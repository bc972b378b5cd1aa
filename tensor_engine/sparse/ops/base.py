"""What the operations share: nodes that are made from others, and the ways to get their entries in order."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensor_engine.blocks import (
    Block,
    BlockList,
    Piece,
    Scan,
    Schema,
    Target,
    Transform,
    Wrapper,
    batches,
    cut,
    deliver,
    write_pieces,
)
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Engine, Job, Need, Stay, Task
from tensor_engine.sort import Combine, Sorter, combine_neighbours, piece_size
from tensor_engine.sparse.node import COUNTING_PIECE, Flow, Node, Outline


class Derived(Node):
    """A node that is computed from `inputs`. A job makes its scan once, however often it is used."""

    def __init__(self, space: KeySpace, fill: np.generic, inputs: Sequence[Node], most: int) -> None:
        super().__init__(space, fill)
        self.inputs, self.most = tuple(inputs), min(most, space.cells)
        self._reading = sum(node.reading for node in inputs)
        self.need = Need(self._reading, "a block of each stored operand")
        self.require(*(node.need for node in inputs))

    def require(self, *needs: Need) -> None:
        self.need = max(self.need, *needs, Need(), key=lambda need: need.nbytes)

    @property
    def reading(self) -> int:
        return self._reading

    def scan(self, job: Job) -> Scan:
        if self.token not in job.made:
            job.made[self.token] = self.make_scan(job) if self.most else BlockList(self.schema, ())
        return job.made[self.token]

    @abstractmethod
    def make_scan(self, job: Job) -> Scan: ...


class Unordered(Derived):
    """Its entries come in any order, so a chain of such nodes is sorted once, at its end."""

    is_ordered = False

    @property
    def reading(self) -> int:
        return 0  # the blocks of a sort's runs fit a task's own share

    @abstractmethod
    def flow(self, job: Job) -> Flow: ...

    def make_scan(self, job: Job) -> Scan:
        return sort(job, self.flow(job), self.schema)

    def outline(self, ordered: bool) -> Outline:
        inputs = [(node, False) for node in self.inputs]
        return Outline(self.label, inputs, [self.most * self.schema.entry_bytes] * ordered)


class Spooled(Derived):
    """A node's entries written to scratch, which frees the memory that reading its inputs takes."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.space, node.fill, [node], node.most)
        self.nnz, self._reading = node.nnz, 0

    def make_scan(self, job: Job) -> Scan:
        return spool(job, self.inputs[0].scan(job), job.memory // 64)

    def outline(self, ordered: bool) -> Outline:
        return Outline("keep", [(self.inputs[0], True)], spools=[self.most * self.schema.entry_bytes])


def sort(job: Job, flow: Flow, schema: Schema, combine: Combine | None = None) -> Scan:
    sorter = Sorter(job, schema, combine, flow.count)
    return sorter.sort(flow.pieces(sorter.run_length))


def keep(job: Job, pieces: Iterator[Piece], schema: Schema, block_bytes: int, total: int | None = None) -> BlockList:
    """Pieces that are in order, as one list that lasts for the job."""
    target = Target(Stay.JOB, block_length=max(1, min(block_bytes, 2**19) // schema.entry_bytes))
    lists = write_pieces(job, "write", pieces, schema, target, total)
    return BlockList(schema, [part for entries in lists for part in entries.parts])


def spool(job: Job, scan: Scan, block_bytes: int) -> BlockList:
    return keep(job, cut(scan, piece_size(job, scan.count, COUNTING_PIECE)), scan.schema, block_bytes, scan.count)


def lean_scan(job: Job, node: Node, among: int) -> Scan:
    """A node's scan that one task can read in step with others, `among` in all."""
    scan, share = node.scan(job), job.memory // (8 * among)
    return scan if scan.memory <= node.reading + share else spool(job, scan, share // 2)


def searchable_scan(job: Job, node: Node, among: int = 1) -> Scan:
    """A node's scan from which many short key ranges can be read without merging runs for each."""
    scan = lean_scan(job, node, among)
    return scan if node.is_ordered or isinstance(scan, BlockList) else spool(job, scan, job.memory // (16 * among))


def scalar(node: Node, engine: Engine) -> Any:
    """The value of a node's only cell."""
    with Job(engine, node.need) as job:
        scan = node.scan(job)
        found = list(deliver(job, "read", [Piece(scan.read, 1)] if scan.count else [], node.schema))
    return found[0].values[0] if found else node.fill


class Blockwise:
    """A transform from a function of one block, which takes `entry_bytes` for each entry."""

    def __init__(self, function: Callable[[Block], Block], entry_bytes: int) -> None:
        self._function, self._entry_bytes = function, entry_bytes

    def __call__(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        batch = task.batch(self._entry_bytes)
        return filter(len, map(self._function, batches(blocks, batch, batch // 2)))


class Projection:
    """From the keys of a space to those of some of its axes, in any order. No axes make one cell."""

    def __init__(self, space: KeySpace, axes: Sequence[int]) -> None:
        self.target = KeySpace([space.shape[axis] for axis in axes] or [1])
        places = {axis: place for place, axis in enumerate(axis for axis in axes if space.shape[axis] != 1)}
        # Axes that stay side by side, or are dropped side by side, are decoded as one.
        sizes: list[int] = []
        firsts: list[int | None] = []
        previous: int | None = None
        for axis, size in enumerate(space.shape):
            if size != 1:
                place = places.get(axis)
                follows = place is None if previous is None else place == previous + 1
                if sizes and follows and sizes[-1] * size < 2**63:
                    sizes[-1] *= size
                else:
                    sizes.append(size)
                    firsts.append(place)
                previous = place
        self._source = KeySpace(sizes or [1])
        self._order = [group for _, group in sorted((place, i) for i, place in enumerate(firsts) if place is not None)]
        self._joined = KeySpace(sizes[group] for group in self._order)
        #: Whether sorted keys stay sorted. If so, each key of the target stands for `group` consecutive ones.
        self.keeps_order = self._order == list(range(len(self._order)))
        self.group = math.prod(size for axis, size in enumerate(space.shape) if axis not in axes)
        self.entry_bytes = 8 * len(sizes) + 2 * self.target.key_bytes

    def keys(self, keys: Array) -> Array:
        if not self._order:
            return np.zeros(len(keys), self.target.dtype)
        if self.keeps_order and self.group == 1:
            return keys
        if self.keeps_order and keys.ndim == 1:
            return (keys // keys.dtype.type(self.group)).astype(self.target.dtype, copy=False)
        if self._order == [self._source.ndim - 1] and keys.ndim == 1:
            size = keys.dtype.type(self.target.cells)
            return (keys - keys // size * size).astype(self.target.dtype, copy=False)  # NumPy's % is slow
        coords = self._source.decode(keys, by_axis=True)
        return self._joined.encode(*(coords[group] for group in self._order))

    def __call__(self, block: Block) -> Block:
        return Block(self.keys(block.keys), *block.columns)

    @property
    def transform(self) -> Transform:
        return Blockwise(self, self.entry_bytes)


class Grouped(Wrapper):
    """One entry for each `group` consecutive keys of a scan. `transform` gives each entry the key of its group."""

    def __init__(self, inner: Scan, group: int, transform: Transform, combine: Combine, schema: Schema) -> None:
        self._inner, self._group, self._transform, self._combine = inner, group, transform, combine
        self.schema, self.first = schema, inner.first // group

    def read(self, task: Task) -> Iterator[Block]:
        return combine_neighbours(self._transform(task, self._inner.read(task)), self._combine)

    def narrow(self, low: int, high: int | None) -> Scan:
        inner = self._inner.narrow(low * self._group, None if high is None else high * self._group)
        return Grouped(inner, self._group, self._transform, self._combine, self.schema)

    def fences(self, grain: int) -> Iterator[tuple[int, int]]:
        return ((key // self._group, count) for key, count in self._inner.fences(grain))
