"""The aggregator: how the values of one key become one, whether they are duplicates or the cells of a reduction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block, Field, concatenate
from tensor_engine.model.sorting import group_starts, stable_order

#: Given a sorted block and where each group of equal keys starts, the columns with one row per group.
#: It must be associative; each group is in input order.
Combine: TypeAlias = Callable[[Block, Array], tuple[Array, ...]]

_kernels = LazyModule("tensor_engine.kernels.groups")


@dataclass(frozen=True)
class ReducedCells:
    """Each result of a reduction is made of `size` cells, of which the unstored ones hold `fill`."""

    fill: np.generic
    size: int

    def unstored(self, stored: Array) -> Array:
        """Return how many cells are left beside each number of stored ones, as floats, since it may exceed int64."""
        return (float(self.size) if self.size.bit_length() <= 1023 else np.inf) - stored

    def unstored_exponents(self, stored: Array) -> Array:
        """Return those numbers as int64. One that is too large gives way to one with the same powers in 64 bits."""
        return (self.size if self.size < 2**63 else self.size % 2**62 + 2**62) - stored


class Aggregator(ABC):
    """Values are lifted to accumulators, which are combined any number of times and then finished.

    A subclass needs only those three methods. The others do the same in terms of them, and may be replaced for speed.
    """

    #: The type of the finished values.
    dtype: np.dtype[Any]
    #: The columns of an accumulator.
    fields: tuple[Field, ...]

    @abstractmethod
    def lift(self, block: Block) -> Block:
        """Return the same keys with an accumulator for each value. The block must not be changed."""

    @abstractmethod
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        """Return the columns with one accumulator for each group of equal keys. The groups begin at `starts`."""

    @abstractmethod
    def finish(self, block: Block) -> Block:
        """Return the same keys with the result of each accumulator."""

    def lift_stretches(self, block: Block, edges: Array) -> tuple[Array, ...]:
        """Lift values and combine those between each two `edges`."""
        lifted = self.lift(block)
        return lifted.columns if len(edges) > len(block) else self.combine(lifted, edges[:-1])

    def totals(self, cells: int) -> list[Array]:
        """Return the arrays to scatter into, with a row of zeros for each key."""
        return [np.zeros((cells, *field.shape), field.dtype) for field in self.fields]

    def scatter_values(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        """Lift values and scatter them. Their keys are marked as seen, at least those whose totals are all zero.

        Keys of 32 bits stand for their remainders by the number of totals, if there are several of those.
        """
        keys, cells = block.keys, len(seen)
        if cells == 1:  # A subclass's `scatter` need not take accumulators that were combined.
            total = Block(keys[:1], *self.lift_stretches(block, np.array([0, len(block)])))
            Aggregator.scatter(self, totals, seen, np.zeros(1, np.intp), total)
            seen[0] = True
            return
        keys = keys - keys // cells * cells if keys.itemsize == 4 and cells < 2**32 else keys
        self.scatter_lifted(totals, seen, self.lift(Block(keys, block.values)))

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        self.scatter(totals, seen, rows := block.keys.astype(np.intp), block)
        seen[rows] = True

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        """Combine newly lifted values in any order into `totals`, which have a row for every key and start as zeros.

        `rows` are the block's keys as indices, and `seen` tells which keys earlier blocks had.
        """
        known = np.unique(rows[seen[rows]])
        earlier = Block(known.astype(block.keys.dtype), *(column[known] for column in totals))
        both = concatenate([earlier, block])
        keys, order = stable_order(both.keys)
        both = combined(Block(keys, *(column[order] for column in both.columns)), self.combine)
        for total, column in zip(totals, both.columns, strict=True):
            total[both.keys] = column


#: A column of an accumulator, with the ufunc that combines it.
Column: TypeAlias = tuple[np.ufunc, Field]
#: The column that counts values. It is lifted with `ones`.
COUNT: Column = np.add, Field(np.dtype(np.int64))

#: These give the same result if they meet a value twice.
_IDEMPOTENT = np.minimum, np.maximum, np.fmin, np.fmax, np.logical_or, np.logical_and


class UfuncAggregator(Aggregator):
    """An aggregator that combines each column by itself with a ufunc, so a subclass only lifts and finishes.

    A column that is added must be of int64, float64 or complex128.
    """

    def __init__(self, dtype: np.dtype[Any], columns: Sequence[Column]) -> None:
        self.dtype = dtype
        self._ufuncs, self.fields = tuple(ufunc for ufunc, _ in columns), tuple(field for _, field in columns)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return tuple(
            sum_groups(column, starts) if ufunc is np.add else reduce_groups(ufunc, block, column, starts)
            for ufunc, column in zip(self._ufuncs, block.columns, strict=True)
        )

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        if any(ufunc is not np.add or total.ndim > 1 for ufunc, total in zip(self._ufuncs, totals, strict=True)):
            super().scatter_lifted(totals, seen, block)
            return
        for total, column in zip(totals, block.columns, strict=True):
            values = np.require(column, None, ["C", "W", "A"]) if column.strides[0] else column
            _kernels.add_values(block.keys, values, total, seen)

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        if not set(self._ufuncs) <= {np.add, *_IDEMPOTENT}:
            super().scatter(totals, seen, rows, block)
            return
        for ufunc, total, column in zip(self._ufuncs, totals, block.columns, strict=True):
            if ufunc is np.add:
                add_at(total, rows, column)
            else:
                new = np.flatnonzero(~seen[rows])
                total[rows[new]] = column[new]  # Any of its values is a valid start for a key.
                ufunc.at(total, rows, column)


def no_columns(block: Block, starts: Array) -> tuple[()]:
    """The `Combine` of keys alone."""
    return ()


def sum_columns(block: Block, starts: Array) -> tuple[Array, ...]:
    return tuple(sum_groups(column, starts) for column in block.columns)


def group_lengths(block: Block, starts: Array) -> Array:
    return np.diff(starts, append=len(block))


def sum_groups(column: Array, starts: Array) -> Array:
    """The sum of each group of rows of an int64, float64 or complex128 column."""
    totals = np.empty((len(starts), *column.shape[1:]), column.dtype)
    _kernels.sum_groups(_real_rows(np.ascontiguousarray(column)), starts, _real_rows(totals))
    return totals


def _real_rows(column: Array) -> Array:
    return column.reshape(len(column), -1).view(np.float64 if column.dtype.kind == "c" else column.dtype)


def add_at(totals: Array, rows: Array, column: Array) -> None:
    """``np.add.at`` for the same types, which is slow where a row has several cells."""
    _kernels.add_at(rows, _real_rows(np.ascontiguousarray(column)), _real_rows(totals))


def ones(block: Block) -> Array:
    """A column that counts the entries, and takes no memory."""
    return np.broadcast_to(np.int64(1), len(block))


def reduce_groups(ufunc: np.ufunc, block: Block, column: Array, starts: Array) -> Array:
    """``ufunc.reduceat``, which is slow per group, spared the groups of one row if those are many."""
    lengths = group_lengths(block, starts)
    several = np.flatnonzero(lengths > 1)
    with np.errstate(all="ignore"):
        if 4 * len(several) > len(starts):
            return ufunc.reduceat(column, starts, dtype=column.dtype)
        results = column.take(starts, axis=0)
        rows = column[np.repeat(lengths > 1, lengths)]
        results[several] = ufunc.reduceat(rows, lengths[several].cumsum() - lengths[several], dtype=column.dtype)
    return results


def combined(block: Block, combine: Combine | None) -> Block:
    """One entry for each key of a sorted block. Without `combine`, the keys are known to be distinct."""
    if combine is None or (starts := group_starts(block.keys)) is None:
        return block
    return Block(block.keys.take(starts, axis=0), *combine(block, starts))


def combine_neighbours(blocks: Iterable[Block], combine: Combine | None) -> Iterator[Block]:
    """As `combined`, for non-empty sorted blocks in which a key may go on from one to the next."""
    held = None
    for block in blocks:
        if held is not None:
            if held.last == block.first:
                block, held = concatenate([held[-1:], block]), held[:-1]
            if len(held):
                yield held
        held = combined(block, combine)
    if held is not None:
        yield held
