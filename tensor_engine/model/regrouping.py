"""Renumbering the positions of some axes, for grouping. Several positions may get the same number."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.aggregator import ReducedCells
from tensor_engine.model.aggregators import MakeAggregator
from tensor_engine.model.block import Block
from tensor_engine.model.sorting import stable_order, take
from tensor_engine.model.space import KeySpace
from tensor_engine.model.tiles import Tile, Untraceable, for_loop, new_column, run_loop

#: Maps an axis to the new number of each position, or -1 if the position is dropped. An integer in place of the array
#: stands for windows of that many positions.
Numbering: TypeAlias = Mapping[int, Array | int]

_SPARSEST = 512  # With more cells than this for each entry, going through a bitmap takes longer than sorting.
_kernels = LazyModule("tensor_engine.kernels.regroup")


def renumbered(source: KeySpace, target: KeySpace, numbering: Numbering, block: Block) -> Block:
    """Return a block's entries with their indices on some axes replaced, as keys of `target` in place of `source`.

    `numbering` maps an axis to each position's new index, where -1 drops the entry, or to an integer by which to
    divide. The block may hold arrays or tiles.
    """
    if len(numbering) == 1 and max(source.cells, target.cells) < 2**63:
        ((axis, numbers),) = numbering.items()
        # The kernel takes the rest of each key over as it is, so only the first axis may change its size as well.
        others_stay = all(source.shape[at] == target.shape[at] for at in range(1, source.ndim) if at != axis)
        if isinstance(numbers, np.ndarray) and others_stay:
            keys, kept = new_column(block.keys, target.dtype), new_column(block.keys, bool)
            sizes = len(numbers), target.shape[axis], math.prod(source.shape[axis + 1 :])
            run_loop(_kernels.renumber, keys, for_loop(block.keys), for_loop(numbers), *sizes, keys, kept)
            if not isinstance(kept, Tile):
                return Block(keys, *block.columns).where(kept)
            arrays = [keys, *block.columns]
            return Block(*(kept.select(arrays) if numbers.min(initial=0) < 0 else arrays))
    if isinstance(block.keys, Tile):
        raise Untraceable
    coords = source.decode(block.keys, by_axis=True)
    for axis, numbers in numbering.items():
        coords[axis] = numbers[coords[axis]] if isinstance(numbers, np.ndarray) else coords[axis] // numbers
    if len(block) and coords.min() < 0:
        rows = np.flatnonzero((coords >= 0).all(axis=0))
        coords, block = coords.take(rows, axis=1), block.take(rows)
    return Block(target.encode(*coords) if len(block) else target.array([]), *block.columns)


def _sorted_by_bitmap(keys: Array, values: Array, width: int) -> Block:
    keys, values, bits = np.ascontiguousarray(keys), np.ascontiguousarray(values), f"u{values.itemsize}"
    ordered, moved = np.empty_like(keys), np.empty_like(values)
    _kernels.sort_rows(keys, values.view(bits), width, ordered, moved.view(bits))
    return Block(ordered, moved)


def sorted_within(block: Block, width: int) -> Block:
    """Return a block sorted, given that its distinct, one-word keys are already in the order of ``key // width``."""
    if (block.last // width - block.first // width + 1) * width > _SPARSEST * len(block):
        keys, order = stable_order(block.keys.copy())
    elif len(block.columns) == 1 and block.values.ndim == 1 and block.values.itemsize <= 8:
        return _sorted_by_bitmap(block.keys, block.values, width)
    else:
        keys, order = _sorted_by_bitmap(block.keys, np.arange(len(block)), width).arrays
    return Block(keys, *(take(column, order) for column in block.columns))


def group_sizes(numbers: Array | int, size: int, count: int) -> Callable[[Array], Array]:
    """Return a function that maps group numbers to how many of an axis's `size` positions are in those groups.

    `numbers` has each position's group, of which there are `count`, or is the length of consecutive windows.
    """
    if isinstance(numbers, np.ndarray):
        sizes = np.zeros(count + 1, np.int64)
        np.add.at(sizes, numbers, 1)
        return sizes.take
    return _Windows(numbers, size)


class _Windows:
    def __init__(self, length: int, size: int) -> None:
        self._length, self._size = length, size

    def __call__(self, numbers: Array) -> Array:
        return np.minimum(self._length, self._size - numbers * self._length)


def group_cells(sizes: Sequence[Array]) -> Array:
    """Return each group's number of cells, which is the product of its `sizes` on the axes.

    The products are Python integers if int64 may be too short.
    """
    fits = math.prod(int(each.max(initial=1)) for each in sizes) < 2**63
    return np.asarray(math.prod(each if fits else each.astype(object) for each in sizes))


def finish_groups(
    make: MakeAggregator,
    fill: np.generic,
    space: KeySpace,
    sizes: Sequence[tuple[int, Callable[[Array], Array]]],
    block: Block,
) -> Block:
    """Return the final values of a grouped reduction, from a block with a partial result for each group.

    A result depends on its group's number of cells, so `make` builds an aggregator for each such number. `sizes` pairs
    each reduced axis with a function that gives the groups' lengths along it.
    """
    coords = space.decode(block.keys, by_axis=True)
    cells = group_cells([size_of(coords[axis]) for axis, size_of in sizes])
    order = np.argsort(cells, kind="stable")
    values = np.empty(len(block), make(ReducedCells(fill, 1)).dtype)
    for rows in np.split(order, np.flatnonzero(np.diff(np.take(cells, order))) + 1):
        values[rows] = make(ReducedCells(fill, int(np.take(cells, rows[0])))).finish(block.take(rows)).values
    return Block(block.keys, values)
