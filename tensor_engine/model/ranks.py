"""The kernels that rank the cells of each fibre. Equal values share the mean of their ranks, which count from 1."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block
from tensor_engine.model.fibre_kernel import Fibres, Room
from tensor_engine.model.sorting import stable_order
from tensor_engine.model.value_order import Census, ValueKernel, Values

_kernels = LazyModule("tensor_engine.kernels.order_statistics")


def _by_value(fibres: Fibres, codes: Array) -> tuple[Array, Array]:
    """Sort `codes`, which has an integer for each entry, within each fibre. Return them, and their old positions."""
    if len(fibres.keys) == 1:
        return stable_order(codes)
    numbers = fibres.for_entries(np.arange(len(fibres.keys), dtype=np.uint64))
    if codes.itemsize == 8:
        keys, order = stable_order(np.column_stack([numbers, codes]))
        return keys[:, 1].copy(), order
    numbers <<= np.uint64(32)
    numbers |= codes
    keys, order = stable_order(numbers)
    return keys.astype(np.uint32), order


def _ranked(
    kernel: ValueKernel, batches: Iterator[Fibres]
) -> Iterator[tuple[Fibres, Census, Values, Array | None, Array]]:
    """Rank the values within each fibre, and yield a tuple for each batch.

    It has the batch, its fibres' counts of cells, its sorted values, the position that each came from, and their ranks.
    The positions are None if the batch holds distinct values with their counts, as those are already sorted.
    """
    done = None
    for fibres in batches:
        values, order = kernel.values(fibres), None
        census = kernel.census(fibres, values)
        if not kernel.tallied:
            codes, order = _by_value(fibres, values.codes)
            values = values._replace(codes=codes)
        done, ranks = np.zeros(len(fibres.keys)) if done is None else done, np.empty(len(values.codes))
        _kernels.rank_sorted(fibres.edges, values.codes, values.counts, census.fills, census.unstored, done, ranks)
        yield fibres, census, values, order, ranks


@dataclass(frozen=True, eq=False)
class Ranks(ValueKernel):
    """Computes the rank of each entry's value within its fibre, from 1 on. Ties get their average rank.

    A NaN makes its whole fibre NaN, unless `skips_nan` is set.
    """

    skips_nan: bool

    label = "rank the cells of each fibre"
    growth = 1
    fibre_bytes = 96

    def of_unstored(self, fills: Array) -> Array:
        return np.where(fills == fills, (math.prod(self.tallied or self.shape) + 1) / 2, np.nan)

    def shifts(self, values: Array, fills: Array) -> Array:
        """Return how much each stored value moves the rank that its fibre's unstored cells share, from the middle rank.

        That is +0.5 for a value below its fill value in `fills`, -0.5 for one above it, and 0 for an equal one. A NaN
        value gives NaN, unless `skips_nan` is set.
        """
        shifts = (values < fills) - (values != fills) / 2
        return shifts if self.skips_nan else np.where(values == values, shifts, np.nan)

    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        for fibres, census, values, order, ranks in _ranked(self, batches):
            if census.has_nan.any():
                is_nan = values.codes == ~values.codes.dtype.type(0)
                ranks[is_nan if self.skips_nan else fibres.for_entries(census.has_nan)] = np.nan
            if order is not None:
                in_order, ranks = ranks, np.empty_like(ranks)
                ranks[order] = in_order
            yield Block(fibres.block.keys, ranks)


@dataclass(frozen=True, eq=False)
class RankSums(ValueKernel):
    """Computes the sums that a rank test needs, for each fibre whose positions are divided into `groups`.

    For each group, the result has the sum of its cells' ranks, less the sum that they would have at the mean rank. One
    more cell has the sum of the squared distances of all ranks from that mean. A NaN makes all of a fibre's results
    NaN.
    """

    #: The group of each position, and the number of positions in each group.
    groups: Array
    sizes: Array

    label = "add up the ranks of each group in each fibre"

    @property
    def group_count(self) -> int:
        return len(self.sizes)

    def groups_at(self, positions: Array) -> Array:
        return self.groups.take(positions)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (len(self.sizes) + 1,)

    def of_unstored(self, fills: Array) -> Array:
        return np.where(fills == fills, 0.0, np.nan)

    @property
    def fibre_bytes(self) -> int:
        # The census takes 96 bytes, and each group takes a sum with its coordinates and key.
        return 96 + 64 * len(self.sizes)

    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        middle, sums = (len(self.groups) + 1) / 2, None
        for fibres, census, values, order, ranks in _ranked(self, batches):
            of_fill = census.below + (census.equal + census.unstored + 1) / 2
            if sums is None:  # The sums start as if all cells had the fill value's rank, and each entry corrects that.
                sums = np.outer(of_fill - middle, np.append(self.sizes, 0))
                sums[:, -1] = census.unstored * (of_fill - middle) ** 2
                sums[census.has_nan] = np.nan
            groups = values.groups if order is None else self.groups_at(fibres.positions().take(order))
            _kernels.add_ranks(fibres.edges, ranks, values.counts, groups, middle, of_fill, sums)
        assert sums is not None
        yield fibres.rows(sums)
