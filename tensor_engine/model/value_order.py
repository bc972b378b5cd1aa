"""The base of the kernels that depend on the order of a fibre's values, such as quantiles and ranks.

Such a kernel takes whole fibres if they fit in memory. Otherwise it takes *tallies*, which a sort has made. A tally
counts the entries of a fibre that have one value, and its key has that value's *order code* in place of a position.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block, Field
from tensor_engine.model.fibre_kernel import FibreKernel, Fibres
from tensor_engine.model.rekeying import Projection
from tensor_engine.model.space import KeySpace

_kernels = LazyModule("tensor_engine.kernels.order_statistics")

_HALF = 2**32  # An axis cannot have 2**64 cells, so a long code lies on two axes of this size.
_LONGEST = 2**1000  # A fibre with more cells counts as this long, which a float can hold.
_ONE_EACH = np.zeros(0, np.int64)

#: The column in which each tally carries the counts of its whole fibre. See `Census`.
CENSUS = Field(np.dtype(np.int64), (4,))


def _coded_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{'u' if dtype.kind == 'b' else dtype.kind}{max(4, dtype.itemsize)}")


def order_codes(values: Array) -> Array:
    """Return new unsigned integers of 32 or 64 bits that sort as the real `values` do. NaN gets the greatest."""
    dtype = _coded_type(values.dtype)
    bits = np.ascontiguousarray(values, dtype).view(f"u{dtype.itemsize}")
    sign = bits.dtype.type(2 ** (8 * dtype.itemsize - 1) * (dtype.kind != "u"))
    if dtype.kind != "f":
        return bits ^ sign
    bits.flags.writeable, codes = False, np.empty_like(bits)
    _kernels.float_codes(bits, sign, dtype.type(np.inf).view(bits.dtype), codes)
    return codes


def coded_values(codes: Array, dtype: np.dtype[Any]) -> Array:
    """Return the values of type `dtype` that the order-preserving integers `codes` stand for, undoing `order_codes`."""
    coded = _coded_type(dtype)
    sign = codes.dtype.type(2 ** (8 * coded.itemsize - 1) * (coded.kind != "u"))
    bits = np.where(codes < sign, (sign - codes) | sign, codes - sign) if coded.kind == "f" else codes ^ sign
    return bits.view(coded).astype(dtype, copy=False)


class Census(NamedTuple):
    """For each fibre, how many cells are unstored, how many are stored, and how those compare with the fill value.

    The counts are floats, since a fibre may have more cells than int64 can count.
    """

    #: The order code of the unstored cells, and how many of those there are. They do not count if they are NaN.
    fills: Array
    unstored: Array
    #: The number of stored entries that are not NaN, and how many of those are below the fill value and equal to it.
    stored: Array
    below: Array
    equal: Array
    has_nan: Array


class Values(NamedTuple):
    """The values of a batch of fibres, as integer `codes` that sort as the values do.

    `counts` says how many entries each code stands for. It is empty if each stands for one.
    """

    codes: Array
    counts: Array
    #: The group of each tally, if the kernel has groups.
    groups: Array | None = None


@dataclass(frozen=True, eq=False)
class ValueKernel(FibreKernel):
    """An operation, such as a quantile, that depends on the order of a fibre's values and not on their positions."""

    #: If the kernel takes tallies, this is the shape of the fibres that they were made from. `shape` is then that of
    #: their codes.
    tallied: tuple[int, ...] | None = field(default=None, kw_only=True)
    #: Whether the second column has the fill value of each entry's fibre, which then takes the place of `fill`.
    has_fills: bool = field(default=False, kw_only=True)

    @abstractmethod
    def of_unstored(self, fills: Array) -> Array:
        """Return the result for a fibre without entries, for each of the fill values `fills`."""

    @property
    def result_fill(self) -> np.generic:
        return self.of_unstored(np.array([self.fill]))[0]

    @property
    def group_count(self) -> int:
        """The number of groups into which the positions of a fibre are divided, such as the samples of a rank test.

        It is 1 for a kernel that has no groups. Equal values in different groups are counted separately.
        """
        return 1

    def groups_at(self, positions: Array) -> Array:
        """Return the group of each position on the last axis."""
        return np.zeros(len(positions), np.int64)

    def lengths(self, fibres: Fibres) -> Array | float:
        """Return the number of cells in each fibre."""
        return float(min(math.prod(self.tallied or self.shape), _LONGEST))

    @property
    def held(self) -> int:
        return self.group_count if self.tallied else super().held

    def on_tallies(self) -> Self:
        """Return a copy of this kernel whose input is tallies: each fibre's distinct values, with their counts.

        That serves fibres which are too long to hold whole.
        """
        shape = (*[_HALF] * (_coded_type(self.fill.dtype).itemsize // 4), self.group_count)
        return replace(self, shape=shape, tallied=self.shape)

    def tally_coords(self, space: KeySpace, block: Block) -> list[Array]:
        """Return the coordinates by which to sort a block's entries so that each fibre's equal values can be counted.

        The arrays are the indices of the fibre, the value as a sortable code in one or two halves, the position's
        group, and last the position itself.
        """
        assert self.tallied
        coords, codes = space.decode(block.keys, by_axis=True), order_codes(block.values)
        halves = [codes] if codes.itemsize == 4 else [codes >> np.uint64(32), codes & np.uint64(_HALF - 1)]
        outer = coords[: space.ndim - len(self.tallied)]
        return [*outer, *(half.astype(np.int64) for half in halves), self.groups_at(coords[-1]), coords[-1]]

    def values(self, fibres: Fibres) -> Values:
        """Return the values of a batch as integer codes that sort as they do. The caller may rearrange the codes."""
        if not self.tallied:
            return Values(order_codes(fibres.block.values), _ONE_EACH)
        *halves, groups = fibres.space.decode(fibres.block.keys, by_axis=True)[-len(self.shape) :]
        codes = halves[0].astype(np.uint32) if len(halves) == 1 else (halves[0] << 32 | halves[1]).view(np.uint64)
        return Values(codes, np.array(fibres.block.values), groups)

    def _fills(self, fibres: Fibres) -> Array:
        fills = fibres.block.columns[1][fibres.edges[:-1]] if self.has_fills else np.full(len(fibres.keys), self.fill)
        return order_codes(fills)

    def _counted(self, fibres: Fibres, values: Values) -> Array:
        counts, greatest = CENSUS.empty(len(fibres.keys)), ~values.codes.dtype.type(0)
        _kernels.take_census(fibres.edges, values.codes, values.counts, self._fills(fibres), greatest, counts)
        return counts

    def count_tallies(self, space: KeySpace, outer: Projection, block: Block) -> Block:
        """Return a block with four counts for each fibre: its entries, its NaN, and those below and at its fill value.

        The given block has sorted tallies, which are distinct values with their counts. `outer` maps a key to its
        fibre.
        """
        fibres = Fibres(space, block, outer.target, *outer.stretches(block.keys))
        return Block(fibres.keys, self._counted(fibres, self.values(fibres)))

    def census(self, fibres: Fibres, values: Values) -> Census:
        """Return a `Census`, which counts the unstored and stored cells of each fibre in a batch, leaving out NaN.

        It also counts the stored values below the fill value and equal to it, and tells which fibres have a NaN. The
        counts cover whole fibres, even if the batch has only a part of one. `values` are the batch's values as sortable
        codes.
        """
        counts = fibres.block.columns[-1][fibres.edges[:-1]] if self.tallied else self._counted(fibres, values)
        entries, greatest, below, equal = counts.T.astype(np.float64, order="C")
        fills, unstored = self._fills(fibres), self.lengths(fibres) - entries
        if self.fill.dtype.kind != "f":
            return Census(fills, unstored, entries, below, equal, np.zeros(len(fills), bool))
        is_number = fills != ~fills.dtype.type(0)
        has_nan = (greatest > 0) | (~is_number & (unstored > 0))
        return Census(fills, unstored * is_number, entries - greatest, below, equal * is_number, has_nan)
