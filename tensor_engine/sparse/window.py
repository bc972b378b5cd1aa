"""Moving a box of one shape into another shape. That keeps the order of the entries, so it needs no sort."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensor_engine.blocks import Block, Scan, Schema, batches
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Task


class Box:
    """The cells of a space whose index on each axis is in a range with a positive step."""

    def __init__(self, space: KeySpace, ranges: Sequence[range]) -> None:
        self.space, self.ranges = space, tuple(ranges)
        self.inner = KeySpace(map(len, self.ranges))

    def rank(self, key: int | None) -> int:
        """How many of the box's cells lie below a key of the space."""
        if key is None or key >= self.space.cells:
            return self.inner.cells
        rank, inside = 0, True
        for index, span in zip(self.space.point(key), self.ranges, strict=True):
            rank = rank * len(span) + (len(range(span.start, min(index, span.stop), span.step)) if inside else 0)
            inside &= index in span
        return rank

    def key(self, rank: int) -> int:
        """The key in the space of the box's cell of that rank. After the last cell, the next key."""
        if rank >= self.inner.cells:
            return self.key(self.inner.cells - 1) + 1 if self.inner.cells else 0
        return self.space.offset(span[i] for span, i in zip(self.ranges, self.inner.point(rank), strict=True))

    @property
    def is_stretch(self) -> bool:
        """Whether the box's keys are consecutive."""
        return self.key(self.inner.cells) - self.key(0) == self.inner.cells


def move(block: Block, source: Box, target: Box) -> Block:
    """The entries that lie in `source`, keyed by their places in `target`, which has the same size."""
    if source.is_stretch and target.is_stretch and source.space.words == target.space.words == 1:
        offsets = block.keys - np.uint64(source.key(0))
        block = Block(offsets, *block.columns).where(offsets < source.inner.cells)
        return Block((block.keys + np.uint64(target.key(0))).astype(target.space.dtype, copy=False), *block.columns)
    coords = source.space.decode(block.keys, by_axis=True)
    inside: Array | None = None
    for axis, span, size in zip(coords, source.ranges, source.space.shape, strict=True):
        if len(span) < size:
            axis -= span.start
            within = axis.view(np.uint64) < max(0, span.stop - span.start)
            if len(span) != 1 and span.step > 1:
                within &= axis % span.step == 0
                axis //= span.step
            elif span.step > 1:
                within = axis == 0
            inside = within if inside is None else inside & within
    if inside is not None and not inside.all():
        rows = np.flatnonzero(inside)
        coords, block = coords.take(rows, axis=1), block.take(rows)
    for axis, span in zip(coords, target.ranges, strict=True):
        if span.step > 1 and len(span) > 1:
            axis *= span.step
        if span.start:
            axis += span.start
    return Block(target.space.encode(*coords), *block.columns)


class Window(Scan):
    """The entries of a scan that lie in one box, moved to another."""

    def __init__(self, inner: Scan, source: Box, target: Box, low: int = 0, high: int | None = None) -> None:
        """`low` and `high` are keys of the target."""
        self._source, self._target = source, target
        start, stop = target.rank(low), target.rank(high)
        self._inner = inner.narrow(source.key(start), source.key(stop - 1) + 1) if start < stop else inner.narrow(0, 0)
        self.schema = Schema.of(target.space, *inner.schema.columns)
        self.first = self._image(self._inner.first)

    def _image(self, key: int) -> int:
        return self._target.key(self._source.rank(key))

    @property
    def count(self) -> int:
        return self._inner.count

    @property
    def memory(self) -> int:
        return self._inner.memory

    def read(self, task: Task) -> Iterator[Block]:
        most = task.batch(16 * self._source.space.ndim + 2 * self.schema.entry_bytes)
        return filter(len, (move(block, self._source, self._target) for block in batches(self._inner.read(task), most)))

    def narrow(self, low: int, high: int | None) -> Scan:
        return Window(self._inner, self._source, self._target, low, high)

    def fences(self, grain: int) -> Iterator[tuple[int, int]]:
        return ((self._image(key), count) for key, count in self._inner.fences(grain))

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        if len(wanted := move(Block(keys), self._target, self._source)):
            for block in filter(len, self._inner.find(task, wanted.keys)):
                yield move(block, self._source, self._target)


def grown(scan: Scan, old: KeySpace, new: KeySpace) -> Scan:
    """The same points, keyed for a shape that is no smaller on any axis."""
    if old.shape[1:] == new.shape[1:] and old.key_bytes == new.key_bytes:
        return scan
    ranges = [range(size) for size in old.shape]
    return Window(scan, Box(old, ranges), Box(new, ranges))
