"""Boxes of cells, and moving the entries of one box into another, which keeps their order."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.model.block import Block
from tensor_engine.model.position_runs import Runs
from tensor_engine.model.regrouping import renumbered
from tensor_engine.model.rekeying import Projection
from tensor_engine.model.sorting import look_up
from tensor_engine.model.space import KeySpace
from tensor_engine.model.tiles import Tile, Untraceable

#: Ascending indices on one axis.
Span: TypeAlias = range | Array | Runs

# A look-up array of places may be this long, or four times as long as the span's own array if that is more.
_LOOKUP_LENGTH = 2**16
_MAX_SEPARATE = 2**16  # `key_ranges` looks for gaps among at most this many positions.


def normalized(span: range) -> range:
    """Return an ascending range in its canonical form, with no negative bound and the smallest possible step."""
    return range(span[0], span[-1] + 1, span.step if len(span) > 1 else 1) if span else range(0)


def below(span: Span, index: int) -> int:
    """Return how many of the ascending indices in `span` are smaller than `index`."""
    if isinstance(span, range):
        return len(range(span.start, min(index, span.stop), span.step))
    return int(span.searchsorted(index))


class Box:
    """A selection of a tensor's cells: the Cartesian product of `spans`, which are ascending indices for each axis."""

    def __init__(self, space: KeySpace, spans: Sequence[Span]) -> None:
        self.space, self.spans = space, tuple(spans)
        self.inner = KeySpace(map(len, self.spans))
        # A box is a stretch if its keys are consecutive. `rank` and `key` then need only an addition.
        self.is_stretch = False
        self.first = self.key(0)
        self.is_stretch = self.key(self.inner.cells) - self.first == self.inner.cells

    @functools.cached_property
    def cuts(self) -> dict[int, "_Cut"]:
        """A filter for each axis on which only some indices are selected, by the number of the axis.

        The filter finds the entries whose index on that axis is selected, and the position of that index in the
        selection.
        """
        return {
            axis: _Cut(self.space, axis, span)
            for axis, span in enumerate(self.spans)
            if len(span) < self.space.shape[axis]
        }

    @classmethod
    def whole(cls, space: KeySpace) -> "Box":
        return cls(space, [range(size) for size in space.shape])

    def rank(self, key: int | None) -> int:
        """Return how many of the selected cells come before `key`, a key of the whole tensor. None means the end."""
        if key is None or key >= self.space.cells:
            return self.inner.cells
        if self.is_stretch:
            return min(max(0, key - self.first), self.inner.cells)
        rank, inside = 0, True
        for index, span in zip(self.space.point(key), self.spans, strict=True):
            place = below(span, index) if inside else 0
            rank = rank * len(span) + place
            inside = inside and place < len(span) and span[place] == index
        return rank

    def key(self, rank: int) -> int:
        """Return the row-major offset in the whole tensor of the selected cell that is number `rank` in row-major
        order.

        If `rank` is past the last selected cell, return that cell's offset plus 1, or 0 if nothing is selected.
        """
        if self.is_stretch:
            return self.first + min(rank, self.inner.cells)
        if rank >= self.inner.cells:
            return self.key(self.inner.cells - 1) + 1 if self.inner.cells else 0
        return self.space.offset(int(span[i]) for span, i in zip(self.spans, self.inner.point(rank), strict=True))

    def key_ranges(self, gap: int, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """Return half-open ranges of row-major offsets in the tensor that cover the selected cells `start` to `stop`.

        The ranges may include cells that are not selected. They are split only on the first axis that has several
        selected indices, where the indices that are skipped there hold at least `gap` cells. There is just one range if
        `gap` is 0, or if the cells span more than `_MAX_SEPARATE` of those indices.
        """
        stop = self.inner.cells if stop is None else stop
        if start >= stop:
            return []
        axis = next((axis for axis, span in enumerate(self.spans) if len(span) > 1), 0)
        span, (cells, keys) = self.spans[axis], (math.prod(each.shape[axis + 1 :]) for each in (self.inner, self.space))
        first, last, edges = start // cells, (stop - 1) // cells, [start, stop]
        if last - first < _MAX_SEPARATE and (int(span[last]) - int(span[first]) - (last - first)) * keys >= gap > 0:
            places = np.arange(first, last + 1)
            steps = np.diff(places * span.step if isinstance(span, range) else span[places])
            edges[1:1] = (place * cells for place in places[1:][steps > -(-gap // keys)].tolist())
        return [(self.key(low), self.key(high - 1) + 1) for low, high in itertools.pairwise(edges)]


def within(indices: Array, span: Span) -> Array:
    """Return a mask of the unsigned `indices` that are in `span`, which must not be empty."""
    if not isinstance(span, range):
        indices = indices.astype(np.int64)
        return span[span.searchsorted(indices).clip(max=len(span) - 1)] == indices
    if len(span) == 1:
        return indices == span.start
    offsets = indices - span.start  # Indices below the start wrap around to large offsets.
    inside = offsets <= span[-1] - span.start
    return inside & (offsets // span.step * span.step == offsets) if span.step > 1 else inside


class _Cut:
    """Finds the entries whose index on one axis is among `span`, and the positions of those indices in `span`.

    The indices in `span` ascend, and there is at least one.
    """

    def __init__(self, space: KeySpace, axis: int, span: Span) -> None:
        self._indices, self._span, self.lookup = Projection(space, [axis]), span, None
        held = len(span.starts if isinstance(span, Runs) else span)
        if not isinstance(span, range) and space.shape[axis] <= min(max(_LOOKUP_LENGTH, 4 * held), 2**31):
            self.lookup, places = np.full(space.shape[axis], -1, np.int32), np.arange(len(span))
            self.lookup[span[places] if isinstance(span, Runs) else span] = places

    def has(self, keys: Array) -> Array:
        indices = self._indices.keys(keys)
        return within(indices, self._span) if self.lookup is None else look_up(self.lookup, indices) >= 0

    def places(self, indices: Array) -> Array:
        """Return the position of each int64 index among the selected indices, `span`, which must hold them all."""
        if self.lookup is not None:
            return look_up(self.lookup, indices)
        if not isinstance(self._span, range):
            return self._span.searchsorted(indices)
        return (indices - self._span.start) // (self._span.step if len(self._span) > 1 else 1)


def _numbering(source: Box, target: Box) -> dict[int, Array]:
    """Return ``{axis: table}`` if the selection `source` picks indices of only one axis, and `target` is a whole
    tensor.

    The table is an array with the new index of each old one, or -1. Return an empty dict in any other case, and also if
    the indices are a range or the axis is too long for such an array.
    """
    if source.inner.cells and len(source.cuts) == 1 and source.inner.shape == target.space.shape:
        return {axis: cut.lookup for axis, cut in source.cuts.items() if cut.lookup is not None}
    return {}


def move(block: Block, source: Box, target: Box) -> Block:
    """Return the block's entries that lie in the selection `source`, with the keys of the matching cells of `target`.

    The two selections must have the same shape.
    """
    if numbering := _numbering(source, target):
        return renumbered(source.space, target.space, numbering, block)
    if isinstance(block.keys, Tile):
        raise Untraceable
    if not source.inner.cells:
        return Block(target.space.array([]), *block[:0].columns)
    if source.is_stretch and target.is_stretch and source.space.words == target.space.words == 1:
        if source.inner.cells == source.space.cells and target.space.dtype == block.keys.dtype:
            return Block(block.keys + block.keys.dtype.type(target.first), *block.columns)
        offsets = block.keys - np.uint64(source.first)
        block = Block(offsets, *block.columns).where(offsets <= source.inner.cells - 1)
        return Block((block.keys + np.uint64(target.first)).astype(target.space.dtype, copy=False), *block.columns)
    for cut in source.cuts.values():
        block = block.where(cut.has(block.keys))
    coords = source.space.decode(block.keys, by_axis=True)
    for number, cut in source.cuts.items():
        coords[number] = cut.places(coords[number])
    for axis, span in zip(coords, target.spans, strict=True):
        if not isinstance(span, range):
            axis[:] = span[axis]
        elif span != range(len(span)):
            axis *= span.step if len(span) > 1 else 1
            axis += span.start
    return Block(target.space.encode(*coords), *block.columns)


def moving_bytes(source: Box) -> int:
    """Return the bytes of working memory that `move` needs for each entry when it copies the selection `source`."""
    return 16 * source.space.ndim + 48
