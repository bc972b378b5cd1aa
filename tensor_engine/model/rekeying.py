"""Functions that give the entries of a block other keys."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block
from tensor_engine.model.sorting import stretches
from tensor_engine.model.space import KeySpace
from tensor_engine.model.tiles import Tile, Untraceable, filled_by, for_loop, run_loop

_FLOAT_CELLS = 2**50  # Double precision divides keys exactly in spaces of up to this many cells.
_LONG_STRETCH = 16  # From this many keys on, finding the end of a stretch is faster than dividing each key.

_tiles = LazyModule("tensor_engine.kernels.tiles")
_totals = LazyModule("tensor_engine.kernels.totals")


class Projection:
    """Maps the keys of a space to keys of some of its axes, in any order. With no axes, all keys map to one cell."""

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
        #: Whether a new key is the remainder of the old one by the number of new ones.
        self.takes_last_axes = self._order == [self._source.ndim - 1]
        self.group = math.prod(size for axis, size in enumerate(space.shape) if axis not in axes)
        self.entry_bytes = 8 * len(sizes) + 2 * self.target.key_bytes
        #: After sorted keys are mapped, the new keys still ascend within each aligned group of this many consecutive
        #: keys.
        self.ordered_within = 1
        for place in reversed(range(len(self._order))):
            if self._order[place:] == sorted(self._order[place:]) and self.group == 1:
                self.ordered_within *= sizes[self._order[place]]

    def keys(self, keys: Array) -> Any:
        """Return the keys that the given ones, an array or a tile, have on the chosen axes alone."""
        if not self._order:
            return filled_by(_tiles.repeat, keys, self.target.dtype, np.zeros(1, self.target.dtype))
        if self.keeps_order and self.group == 1:
            return keys
        if self._source.ndim == 2 and self._source.cells <= _FLOAT_CELLS:
            # With key = front * size + back, the new key is front * a + back * b = key * b + front * (a - size * b).
            fronts, size = self._source.shape
            a, b = {(0,): (1, 0), (1,): (0, 1), (1, 0): (1, fronts)}[tuple(self._order)]
            return filled_by(_tiles.recombine, keys, self.target.dtype, for_loop(keys), size, b, a - size * b)
        if self.keeps_order and keys.ndim == 1:
            return (keys // keys.dtype.type(self.group)).astype(self.target.dtype, copy=False)
        if len(self._order) == 1 and keys.ndim == 1:
            if (below := math.prod(self._source.shape[self._order[0] + 1 :])) > 1:
                keys = keys // keys.dtype.type(below)
            size = keys.dtype.type(self.target.cells)
            return (keys - keys // size * size).astype(self.target.dtype, copy=False)  # NumPy's % operator is slow.
        if isinstance(keys, Tile):
            raise Untraceable
        coords = self._source.decode(keys, by_axis=True)
        return self._joined.encode(*(coords[group] for group in self._order))

    def has_long_stretches(self, keys: Array) -> bool:
        """Return whether projecting the sorted `keys` is known to give long runs of equal keys.

        It is then faster to search for the end of each run than to project every key.
        """
        if not (self.keeps_order and keys.ndim == 1 and len(keys) and self.group < 2**64):
            return False
        return (keys.item(-1) // self.group - keys.item(0) // self.group + 1) * _LONG_STRETCH <= len(keys)

    def stretches(self, keys: Array) -> tuple[Any, Any]:
        """Project the sorted `keys`, and return the distinct results and the bounds of their runs.

        The bounds are where each run starts, followed by the number of keys. The projection must keep the order.
        """
        found = np.zeros(1, np.int64)
        new: Any
        edges: Any
        if isinstance(keys, Tile):
            new, edges = (keys.program.new_tile(dtype, found) for dtype in (self.target.dtype, np.int64))
        elif self.has_long_stretches(keys):
            new, edges = (np.empty(len(keys) // _LONG_STRETCH + 1, dtype) for dtype in (self.target.dtype, np.int64))
        else:
            return stretches(self.keys(keys))
        run_loop(_totals.find_stretches, keys, for_loop(keys), np.array([self.group], np.uint64), found, new, edges)
        return (new, edges) if isinstance(keys, Tile) else (new[: found[0]], edges[: found[0] + 1])

    def __call__(self, block: Block) -> Block:
        return Block(self.keys(block.keys), *block.columns)


def flip_keys(space: KeySpace, axes: Sequence[int], block: Block) -> Block:
    coords = space.decode(block.keys, by_axis=True)
    for axis in axes:
        np.subtract(space.shape[axis] - 1, coords[axis], out=coords[axis])
    return Block(space.encode(*coords), block.values)


def on_diagonal(space: KeySpace, first: int, second: int, target: KeySpace, block: Block) -> Block:
    coords = space.decode(block.keys, by_axis=True)
    rows = np.flatnonzero(coords[first] == coords[second])
    axes = [*(axis for axis in range(space.ndim) if axis not in (first, second)), first]
    return Block(target.encode(*(coords[axis][rows] for axis in axes)), block.values[rows])


def unfold_rows(rows: KeySpace, width: int, block: Block) -> Block:
    """Turn entries whose values are rows of `width` cells into one entry for each cell, on a new last axis."""
    if width == 1:
        return Block(block.keys, block.values.reshape(-1))
    coords = rows.decode(block.keys, by_axis=True).repeat(width, axis=1)
    keys = KeySpace((*rows.shape, width)).encode(*coords, np.tile(np.arange(width), len(block)))
    return Block(keys, block.values.reshape(-1))


def keys_only(block: Block) -> Block:
    return Block(block.keys)
