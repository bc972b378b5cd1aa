"""Aggregators, which turn all values of one key into one value. They serve both duplicates and reductions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.kernels import FRAME, Array, LazyModule
from tensor_engine.model.block import Block, Field, concatenate
from tensor_engine.model.sorting import group_starts, stable_order
from tensor_engine.model.tiles import Tile, filled_by, fits_a_tile, for_loop, is_constant, run_loop

#: A function that takes a sorted block and the start of each group of equal keys, and returns the columns with one row
#: per group. It must be associative. The rows of a group are in input order.
Combine: TypeAlias = Callable[[Block, Array], tuple[Array, ...]]

_kernels = LazyModule("tensor_engine.kernels.groups")
_totals = LazyModule("tensor_engine.kernels.totals")


@dataclass(frozen=True)
class ReducedCells:
    """Describes the input cells that a reduction turns into one result: their number, and their fill value."""

    fill: np.generic
    size: int

    def unstored(self, stored: Array) -> Array:
        """Return ``size - stored``, the number of unstored cells, as floats, since it may exceed int64."""
        return (float(self.size) if self.size.bit_length() <= 1023 else np.inf) - stored

    def unstored_exponents(self, stored: Array) -> Array:
        """Return ``size - stored`` as int64: the power to which a product raises the fill value of its unstored cells.

        A number that is too large is replaced by a smaller one that gives the same powers in 64-bit integer arithmetic.
        """
        return (self.size if self.size < 2**63 else self.size % 2**62 + 2**62) - stored


class Aggregator(ABC):
    """Reduces all the values that share a key to one value, such as their sum or their mean.

    `lift` turns each value into an accumulator, which is a partial result. `combine` merges accumulators, any number of
    times, and `finish` turns them into results. A subclass needs only those three methods. The others are built on
    them, and may be overridden for speed.

    In place of arrays, `lift`, `lift_stretches`, `scatter_values` and `scatter_lifted` may be given `Tile`
    placeholders, which record NumPy operations so that they can be run as one compiled program. A placeholder raises at
    an operation that it cannot record, and the method is then called again with arrays.
    """

    #: The type of the finished values.
    dtype: np.dtype[Any]
    #: The columns of an accumulator.
    fields: tuple[Field, ...]
    #: Whether accumulators are merged by adding each of their columns, so that zeros stand for no values.
    adds = False

    @abstractmethod
    def lift(self, block: Block) -> Block:
        """Return a new block in which each value has become an accumulator: the partial result of that value alone.

        The given block must not be changed.
        """

    @abstractmethod
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        """Merge the partial results of each group of equal keys into one, and return their columns.

        The groups begin at the rows `starts` of the block.
        """

    @abstractmethod
    def finish(self, block: Block) -> Block:
        """Return a block with the same keys, in which each partial result has been turned into the final value."""

    def lift_stretches(self, block: Block, keys: Array, edges: Array) -> Block:
        """Aggregate each slice ``block[edges[i]:edges[i + 1]]``, and return a block of the partial results.

        The result of slice i gets the key ``keys[i]``.
        """
        is_single = len(edges) > len(block)
        lifted = self.lift(block)
        return Block(keys, *(lifted.columns if is_single else self.combine(lifted, edges[:-1])))

    def totals(self, cells: int) -> list[Array]:
        """Return zeroed arrays in which to collect the partial results of `cells` keys, with a row for each key."""
        return [np.zeros((cells, *field.shape), field.dtype) for field in self.fields]

    def scatter_values(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        """Aggregate a block's raw values into `totals`, which are arrays of partial results with a row for each key.

        `seen` is a mask with an item for each key. It need be set only for the block's keys whose totals are all zero,
        to tell them from keys without values. If `seen` has one item, all values go to that total, whatever their keys.
        """
        if len(seen) == 1:
            self.scatter_combined(totals, seen, self.lift_stretches(block, *_one_stretch(block.keys)))
        else:
            self.scatter_lifted(totals, seen, self.lift(block))

    def scatter_combined(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        """Merge a block of partial results into the rows of `totals` that its keys name, and mark those in `seen`.

        Unlike with `scatter`, each partial result may already stand for several values.
        """
        Aggregator.scatter(self, totals, seen, rows := block.keys.astype(np.intp), block)
        seen[rows] = True

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        self.scatter(totals, seen, rows := block.keys.astype(np.intp), block)
        seen[rows] = True

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        """Merge a block that `lift` returned into `totals`, which are arrays of partial results, one row per key.

        The totals start as zeros, and the block need not be sorted. `rows` are its keys as indices, and `seen` tells
        which keys earlier blocks had.
        """
        known = np.unique(rows[seen[rows]])
        earlier = Block(known.astype(block.keys.dtype), *(column[known] for column in totals))
        both = concatenate([earlier, block])
        keys, order = stable_order(both.keys)
        both = combined(Block(keys, *(column[order] for column in both.columns)), self.combine)
        for total, column in zip(totals, both.columns, strict=True):
            total[both.keys] = column


def _one_stretch(keys: Any) -> tuple[Any, Any]:
    """Return the arrays ``[0]`` and ``[0, len(keys)]``: the key and the bounds of one group that holds all `keys`.

    If `keys` is a `Tile`, a placeholder that records operations on an array, so are the results.
    """
    if not isinstance(keys, Tile):
        return np.zeros(1, np.uint32), np.array([0, len(keys)])
    found = np.zeros(1, np.int64)
    key, edges = keys.program.new_tile(np.uint32, found), keys.program.new_tile(np.int64, found)
    run_loop(_totals.one_stretch, keys, found, key, edges)
    return key, edges


#: A column of an accumulator, with the ufunc that combines it.
Column: TypeAlias = tuple[np.ufunc, Field]
#: The column that counts values. It is lifted with `ones`.
COUNT: Column = np.add, Field(np.dtype(np.int64))

#: The ufuncs that choose one of their values. The flags tell whether it is the greatest, and whether NaN is skipped.
_EXTREMES: dict[np.ufunc, tuple[bool, bool]] = {
    np.minimum: (False, False),
    np.maximum: (True, False),
    np.fmin: (False, True),
    np.fmax: (True, True),
    np.logical_and: (False, False),
    np.logical_or: (True, False),
}


class UfuncAggregator(Aggregator):
    """An aggregator whose partial results are merged column by column, each with a ufunc such as `np.add`.

    A subclass needs only `lift`, which makes a partial result of each value, and `finish`. A column that is added must
    be of int64, float64 or complex128.
    """

    def __init__(self, dtype: np.dtype[Any], columns: Sequence[Column]) -> None:
        self.dtype = dtype
        self._ufuncs, self.fields = tuple(ufunc for ufunc, _ in columns), tuple(field for _, field in columns)
        self.adds = all(ufunc is np.add for ufunc in self._ufuncs)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return tuple(
            sum_groups(column, starts) if ufunc is np.add else reduce_groups(ufunc, block, column, starts)
            for ufunc, column in zip(self._ufuncs, block.columns, strict=True)
        )

    @property
    def _has_loops(self) -> bool:
        """Whether compiled loops can merge the partial results.

        Each of their columns must have one number in a row, and be a sum, or a minimum or maximum of a supported type.
        """
        return all(
            not field.shape and (ufunc is np.add or (ufunc in _EXTREMES and fits_a_tile(field.dtype)))
            for ufunc, field in zip(self._ufuncs, self.fields, strict=True)
        )

    def lift_stretches(self, block: Block, keys: Array, edges: Array) -> Block:
        if not self._has_loops or (not isinstance(keys, Tile) and len(edges) > len(block)):
            return super().lift_stretches(block, keys, edges)
        columns = []
        arguments: tuple[Any, ...]
        for ufunc, field, column in zip(self._ufuncs, self.fields, self.lift(block).columns, strict=True):
            if ufunc is not np.add:
                loop, arguments = _totals.extremes_of_stretches, (_entries(column, field), *_EXTREMES[ufunc])
            elif is_constant(column):
                loop, arguments = _totals.count_stretches, (column[:1].copy(),)
            else:
                loop, arguments = _totals.sum_stretches, (_entries(column, field),)
            columns.append(filled_by(loop, keys, field.dtype, edges, *arguments))
        return Block(keys, *columns)

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        # A loop for a minimum or maximum uses `seen` to recognize an empty total, so it must run before any other loop
        # marks that total.
        if not self._has_loops or any(ufunc is not np.add for ufunc in self._ufuncs[1:]):
            super().scatter_lifted(totals, seen, block)
            return
        keys = for_loop(block.keys)
        for ufunc, field, total, column in zip(self._ufuncs, self.fields, totals, block.columns, strict=True):
            if ufunc is not np.add:
                values = _entries(column, field)
                run_loop(_totals.keep_extreme_at, keys, keys, values, *_EXTREMES[ufunc], total, len(total), seen)
            else:
                values, step = (column[:1].copy(), 0) if is_constant(column) else (_entries(column, field), 1)
                run_loop(_totals.add_at, keys, keys, values, step, total, len(total), seen)

    def scatter_combined(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        self.scatter_lifted(totals, seen, block)

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        if not set(self._ufuncs) <= {np.add, *_EXTREMES}:
            super().scatter(totals, seen, rows, block)
            return
        for ufunc, total, column in zip(self._ufuncs, totals, block.columns, strict=True):
            if ufunc is np.add:
                add_at(total, rows, column)
            else:
                new = np.flatnonzero(~seen[rows])
                total[rows[new]] = column[new]  # Any of its values is a valid start for a key.
                ufunc.at(total, rows, column)


def _entries(column: Any, field: Field) -> Any:
    """Return the array `column` converted to ``field.dtype``, and contiguous and aligned for a compiled loop."""
    return for_loop(column.astype(field.dtype, copy=False))


def no_columns(block: Block, starts: Array) -> tuple[()]:
    """Return no columns. This is the `Combine` function for blocks that have only keys."""
    return ()


def sum_columns(block: Block, starts: Array) -> tuple[Array, ...]:
    return tuple(sum_groups(column, starts) for column in block.columns)


def group_lengths(block: Block, starts: Array) -> Array:
    return np.diff(starts, append=len(block))


def sum_groups(column: Array, starts: Array) -> Array:
    """Return the sum of each group of rows of an int64, float64 or complex128 column. Groups begin at `starts`."""
    totals = np.empty((len(starts), *column.shape[1:]), column.dtype)
    rows, sums = _real_rows(np.ascontiguousarray(column)), _real_rows(totals)
    if rows.shape[1] == 1:
        _kernels.sum_number_groups(rows.reshape(-1), starts, sums.reshape(-1))
    else:
        _kernels.sum_groups(rows, starts, sums)
    return totals


def _real_rows(column: Array) -> Array:
    return column.reshape(len(column), -1).view(np.float64 if column.dtype.kind == "c" else column.dtype)


def add_at(totals: Array, rows: Array, column: Array) -> None:
    """Add each row of `column` to the row of `totals` that `rows` names. The type must be int64, float64 or complex128.

    ``np.add.at`` does the same, but is slow where a row has several cells.
    """
    _kernels.add_at(rows, _real_rows(np.ascontiguousarray(column)), _real_rows(totals))


def ones(block: Block) -> Array:
    """Return a column of ones, for counting a block's entries. It takes no memory."""
    return np.broadcast_to(np.int64(1), FRAME if isinstance(block.keys, Tile) else len(block))


def reduce_groups(ufunc: np.ufunc, block: Block, column: Array, starts: Array) -> Array:
    """Reduce each group of rows of `column` with `ufunc`. The groups begin at `starts`.

    ``ufunc.reduceat`` is slow per group, so groups of one row bypass it if there are many.
    """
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
    """Merge the entries of a sorted block that share a key, and return a block with one entry for each key.

    `combine` computes the merged columns from the block and the start of each group of equal keys. If it is None, the
    keys must already be distinct.
    """
    if combine is None or (starts := group_starts(block.keys)) is None:
        return block
    return Block(block.keys.take(starts, axis=0), *combine(block, starts))


def combine_neighbours(blocks: Iterable[Block], combine: Combine | None) -> Iterator[Block]:
    """Merge the entries that share a key in a sorted stream of non-empty blocks, even across blocks, and yield blocks.

    `combine` computes the merged columns from a block and the start of each group of equal keys. If it is None, the
    keys must already be distinct.
    """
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
