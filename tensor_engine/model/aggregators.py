"""The aggregators, which serve both the duplicates of a cell and the cells of a reduction.

They see only stored values. For a reduction they are also given its `ReducedCells`, and take in the unstored ones when
they finish. They convert values as NumPy does, so integers wrap around. `duplicates.py` adds checks against that.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.aggregator import (
    COUNT,
    Aggregator,
    Column,
    ReducedCells,
    UfuncAggregator,
    add_at,
    group_lengths,
    ones,
    reduce_groups,
    sum_groups,
)
from tensor_engine.model.block import Block, Field
from tensor_engine.model.casts import cast_values
from tensor_engine.model.sorting import look_up
from tensor_engine.model.tiles import Tile, filled_by, for_loop, new_column, run_loop

#: A function that makes an aggregator for the given `ReducedCells`.
MakeAggregator: TypeAlias = Callable[[ReducedCells], Aggregator]

_kernels = LazyModule("tensor_engine.kernels.groups")
_totals = LazyModule("tensor_engine.kernels.totals")


def widest(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which values of `dtype` are accumulated.

    Integers wrap around as NumPy's do, so int64 also serves for unsigned ones.
    """
    return np.dtype({"f": np.float64, "c": np.complex128}.get(dtype.kind, np.int64))


def kernel_type(given: np.dtype[Any], dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which to pass values of type `given` to a compiled loop that accumulates them as `dtype`.

    The loops widen float32 to a float, and 32-bit integers to any other type, by themselves, so those keep their type.
    All other values are converted to `dtype` beforehand.
    """
    return given if given.char in ("f" if dtype.kind == "f" else "iI") else dtype


def for_kernel(values: Array, dtype: np.dtype[Any]) -> Array:
    return np.require(values, kernel_type(values.dtype, dtype), ["C", "W", "A"])


class First(Aggregator):
    """Keeps the first value of each key."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.fields = dtype, (Field(dtype),)

    def lift(self, block: Block) -> Block:
        return block

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return (block.values.take(starts),)

    def finish(self, block: Block) -> Block:
        return block


class Last(First):
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return (block.values.take(np.append(starts[1:], len(block)) - 1),)


class Count(UfuncAggregator):
    def __init__(self) -> None:
        super().__init__(np.dtype(np.int64), [COUNT])

    def lift(self, block: Block) -> Block:
        return Block(block.keys, ones(block))

    def finish(self, block: Block) -> Block:
        return block


class Sum(UfuncAggregator):
    def __init__(self, dtype: np.dtype[Any], cells: ReducedCells | None = None) -> None:
        #: This is set only if the unstored cells add something to the sum. Only then are the stored ones counted.
        self._filled = cells if cells and cells.fill != 0 else None
        super().__init__(dtype, self._columns(dtype))

    def _columns(self, dtype: np.dtype[Any]) -> list[Column]:
        return [(np.add, Field(widest(dtype))), *([COUNT] if self._filled else [])]

    def lift(self, block: Block) -> Block:
        counts = [ones(block)] if self._filled else []
        return Block(block.keys, block.values.astype(self.fields[0].dtype, copy=False), *counts)

    def lift_stretches(self, block: Block, keys: Array, edges: Array) -> Block:
        field, *others = self.fields
        if others or field.shape or not isinstance(keys, Tile):
            return super().lift_stretches(block, keys, edges)
        values = block.values.astype(kernel_type(block.values.dtype, field.dtype), copy=False)
        return Block(keys, filled_by(_totals.sum_stretches, keys, field.dtype, edges, values))

    def scatter_values(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        values, (total, *others) = block.values, totals
        if others or total.ndim > 1 or len(seen) == 1:
            super().scatter_values(totals, seen, block)
            return
        # The loop widens the usual types of values by itself, which saves a tenth of the time of a scan.
        keys, values = for_loop(block.keys), for_loop(values.astype(kernel_type(values.dtype, total.dtype), copy=False))
        run_loop(_totals.add_at, keys, keys, values, 1, total, len(total), seen)

    def _totals(self, block: Block) -> Array:
        totals, cells = block.values, self._filled
        if cells is None:
            return totals
        fill, counts = np.array([cells.fill]).astype(totals.dtype), block.columns[1]
        if totals.dtype.kind == "i":
            return totals + (np.array([cells.size % 2**64], np.uint64).view(np.int64) - counts) * fill
        # The real and imaginary parts are multiplied separately, and only if there are unstored cells, so that
        # infinities stay as they are.
        rest, components = cells.unstored(counts)[:, None], fill.view(np.float64)
        return totals + np.where((rest > 0) & (components != 0), rest * components, 0).view(totals.dtype)[:, 0]

    def finish(self, block: Block) -> Block:
        return Block(block.keys, self._totals(block).astype(self.dtype, copy=False))


class RowSum(Sum):
    """Adds up values that are rows of `width` cells. They must already have the type of the sum."""

    def __init__(self, dtype: np.dtype[Any], width: int) -> None:
        super().__init__(dtype)
        self.fields = (Field(dtype, (width,)),)


class WideSum(Aggregator):
    """Adds up integers in 128 bits: a low word, and a signed high word that reveals any overflow."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.fields = dtype, (Field(np.dtype(np.int64), (2,)),)

    def lift(self, block: Block) -> Block:
        wide = np.empty((len(block), 2), np.int64)
        wide[:, 1] = block.values
        if block.values.dtype.kind == "i":
            np.right_shift(wide[:, 1], 63, out=wide[:, 0])
        else:
            wide[:, 0] = 0
        return Block(block.keys, wide)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        totals = np.empty((len(starts), 2), np.int64)
        _kernels.sum_wide_groups(block.values.view(np.uint64), starts, totals.view(np.uint64))
        return (totals,)

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        _kernels.add_wide_at(rows, block.values.view(np.uint64), totals[0].view(np.uint64))

    def finish(self, block: Block) -> Block:
        return Block(block.keys, block.values[:, 1].astype(self.dtype))


class Mean(Sum):
    """Computes the mean of the values of each key, leaving out NaN if `skip_nan` is true.

    If `cells` is given, the unstored cells take part with their fill value. Otherwise only the stored values do. The
    partial result is a sum, with the counts that are needed to find the divisor.
    """

    def __init__(self, skip_nan: bool, dtype: np.dtype[Any], cells: ReducedCells | None = None) -> None:
        given = cells.fill.dtype if cells else dtype
        self._skip_nan = skip_nan
        self._cells = None if cells and skip_nan and cells.fill != cells.fill else cells
        super().__init__(np.result_type(given, np.float64), self._cells)
        self.dtype = dtype

    def _columns(self, dtype: np.dtype[Any]) -> list[Column]:
        return [*super()._columns(dtype), *([COUNT] if self._skip_nan or self._cells is None else [])]

    def lift(self, block: Block) -> Block:
        if not self._skip_nan:
            return super().lift(block) if self._cells else Block(*super().lift(block).arrays, ones(block))
        missing = np.isnan(block.values)
        numbers = super().lift(Block(block.keys, np.where(missing, 0, block.values)))
        return Block(*numbers.arrays, (missing if self._cells else ~missing).astype(np.int64))

    def finish(self, block: Block) -> Block:
        totals, counts = self._totals(block), block.columns[-1]
        if self._cells:
            means = totals / self._cells.unstored(counts if self._skip_nan else np.zeros(1))
        elif self._skip_nan:
            means = totals / counts
        else:  # NumPy's means divide complex numbers, which turns one infinite component into two NaN. This does not.
            components = np.ascontiguousarray(totals).view(np.float64).reshape(len(block), -1)
            means = (components / counts[:, None]).view(totals.dtype).reshape(-1)
        return Block(block.keys, means if means.dtype == self.dtype else cast_values(self.dtype, means))


class Product(UfuncAggregator):
    def __init__(self, dtype: np.dtype[Any], cells: ReducedCells) -> None:
        super().__init__(dtype, [(np.multiply, Field(widest(dtype))), COUNT])
        self._cells = cells

    def lift(self, block: Block) -> Block:
        return Block(block.keys, block.values.astype(self.fields[0].dtype, copy=False), ones(block))

    def finish(self, block: Block) -> Block:
        (products, counts), cells = block.columns, self._cells
        fill, rest = np.array([cells.fill]).astype(products.dtype), cells.unstored_exponents(counts)
        if fill.dtype.kind == "f":
            powers = np.abs(fill) ** cells.unstored(counts) * np.where(np.signbit(fill) & (rest % 2 == 1), -1, 1)
        else:
            powers = fill ** (cells.unstored(counts) if fill.dtype.kind == "c" else rest)
        return Block(block.keys, np.where(rest > 0, products * powers, products).astype(self.dtype))


class Extreme(UfuncAggregator):
    """Keeps the value that a ufunc such as `np.minimum` chooses. The values must have the type of the result."""

    def __init__(self, ufunc: np.ufunc, dtype: np.dtype[Any], cells: ReducedCells | None = None) -> None:
        super().__init__(dtype, [(ufunc, Field(dtype)), *([COUNT] if cells else [])])
        self._ufunc, self._cells = ufunc, cells

    def lift(self, block: Block) -> Block:
        return Block(*block.arrays, ones(block)) if self._cells else block

    def finish(self, block: Block) -> Block:
        if self._cells is None:
            return block
        best, counts = block.columns
        return Block(block.keys, np.where(self._cells.unstored(counts) > 0, self._ufunc(best, self._cells.fill), best))


def square(values: Array) -> Array:
    return values.real**2 + values.imag**2 if values.dtype.kind == "c" else values**2


class Variance(Aggregator):
    """Computes the variance, or with `root` the standard deviation.

    Means and squared deviations are merged pairwise, so a large mean costs no precision.
    """

    def __init__(self, root: bool, ddof: float, skip_nan: bool, dtype: np.dtype[Any], cells: ReducedCells) -> None:
        self._root, self._ddof, self._skip_nan = root, ddof, skip_nan
        self._cells, self.dtype, real = cells, dtype, Field(np.dtype(np.float64))
        # The fields are the mean, the sum of squared deviations from it, and the number of values that count. If NaN is
        # skipped, a fourth has the number of stored cells.
        self.fields = Field(np.result_type(cells.fill.dtype, np.float64)), real, real, *[real] * skip_nan

    def lift(self, block: Block) -> Block:
        means, weights = block.values.astype(self.fields[0].dtype), np.ones(len(block))
        counts = [weights.copy()] if self._skip_nan else []
        if self._skip_nan:
            weights[np.isnan(means)] = 0
            means[weights == 0] = 0
        return Block(block.keys, means, square(means - means), weights, *counts)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        means, squares, weights, *counts = block.columns
        lengths, total = group_lengths(block, starts), sum_groups(weights, starts)
        origin = means[starts]
        with np.errstate(all="ignore"):
            mean = origin + sum_groups(weights * (means - origin.repeat(lengths)), starts) / np.maximum(total, 1)
            squares = squares + weights * square(means - mean.repeat(lengths))
        return mean, sum_groups(squares, starts), total, *(sum_groups(column, starts) for column in counts)

    @property
    def _is_plain(self) -> bool:
        """Whether the values are real and NaN is not skipped, which allows the faster compiled loops."""
        return not self._skip_nan and self.fields[0] == self.fields[1]

    def lift_stretches(self, block: Block, keys: Array, edges: Array) -> Block:
        if not self._is_plain:
            return super().lift_stretches(block, keys, edges)
        values, real = for_loop(block.values.astype(np.float64, copy=False)), np.float64
        weights = filled_by(_totals.count_stretches, keys, real, edges, np.ones(1))
        # The first round finds the mean as a step from the first value, so that equal values have no deviation.
        means, deviations = look_up(values, edges if isinstance(edges, Tile) else edges[:-1]), new_column(values, real)
        sums, squares = new_column(keys, real), new_column(keys, real)
        for is_first in True, False:
            run_loop(_totals.subtract_by_stretch, keys, edges, values, means, deviations)
            run_loop(_totals.sum_deviations, keys, edges, deviations, sums, squares)
            means = means + sums / weights if is_first else means
        return Block(keys, means, squares, weights)

    def totals(self, cells: int) -> list[Array]:
        # The three numbers of a key lie side by side, so that they are fetched from memory together.
        return list(np.zeros((cells, 3)).T) if self._is_plain else super().totals(cells)

    def _scatter_numbers(self, totals: Sequence[Array], block: Block) -> None:
        keys, values = for_loop(block.keys), for_loop(block.values.astype(totals[0].dtype, copy=False))
        run_loop(_totals.add_deviations_at, keys, keys, values, *totals[:3], totals[1].strides[0] // 8)

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        self._scatter_numbers(totals, Block(block.keys, block.values).where(block.columns[2] > 0))
        if self._skip_nan:
            add_at(totals[3], rows, block.columns[3])

    def scatter_values(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        if self._skip_nan or len(seen) == 1:
            super().scatter_values(totals, seen, block)
        else:
            self._scatter_numbers(totals, block)

    def scatter_combined(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        if self._is_plain:
            run_loop(_totals.merge_deviations, block.keys, *block.columns, totals[0])
        else:
            super().scatter_combined(totals, seen, block)

    def finish(self, block: Block) -> Block:
        (means, squares, weights), fill = block.columns[:3], self._cells.fill
        if not (self._skip_nan and fill != fill):
            rest = self._cells.unstored(block.columns[-1])
            gap = square(means - fill) * weights * (rest / (weights + rest))
            gap += square(np.array([fill], means.dtype) - fill)  # That is NaN for an infinity, and else 0.
            squares, weights = np.where(rest > 0, squares + gap, squares), weights + rest
        freedom = weights - self._ddof
        variances = squares / np.maximum(freedom, 0)
        variances = np.where(freedom > 0, variances, np.nan) if self._skip_nan else variances
        return Block(block.keys, (np.sqrt(variances) if self._root else variances).astype(self.dtype))


def _beats(ufunc: np.ufunc, values: Any, others: Any) -> Array:
    """Return a mask of where `values` win or tie against `others` under `ufunc`, a minimum or maximum. NaN wins."""
    return (values != values) | ((others == others) & (ufunc(values, others) == values))


class Position(Aggregator):
    """Computes argmin or argmax. The values come with a column of indices, which must ascend within each result."""

    def __init__(self, ufunc: np.ufunc, dtype: np.dtype[Any], cells: ReducedCells) -> None:
        self._ufunc, self._cells, self.dtype = ufunc, cells, dtype
        # The first two fields are the best value and its index. The others serve to find the first unstored cell: they
        # are the first index, how many indices follow from there without a gap, and how many there are in all.
        self.fields = Field(cells.fill.dtype), *[Field(np.dtype(np.int64))] * 4

    def lift(self, block: Block) -> Block:
        indices = block.columns[1].astype(np.int64)
        return Block(block.keys, block.values, indices, indices, ones(block), ones(block))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        values, indices, firsts, unbroken, counts = block.columns
        best, lengths = reduce_groups(self._ufunc, block, values, starts), group_lengths(block, starts)
        with np.errstate(all="ignore"):
            winners = np.flatnonzero(_beats(self._ufunc, values, best.repeat(lengths)))
        # The first index less the number of entries before it grows with each gap, and with nothing else.
        skipped = firsts - (counts.cumsum() - counts)
        unbroken = sum_groups(unbroken * (skipped == skipped[starts].repeat(lengths)), starts)
        return (
            best,
            indices[winners[winners.searchsorted(starts)]],
            firsts[starts],
            unbroken,
            sum_groups(counts, starts),
        )

    def finish(self, block: Block) -> Block:
        best, indices, firsts, unbroken, _ = block.columns
        fill, first_unstored = self._cells.fill, np.where(firsts == 0, unbroken, 0)
        fill_wins = np.where(
            first_unstored < indices, _beats(self._ufunc, fill, best), ~_beats(self._ufunc, best, fill)
        )
        return Block(block.keys, np.where(fill_wins & (first_unstored < self._cells.size), first_unstored, indices))


def result_of_fill(aggregator: Aggregator, fill: np.generic) -> np.generic:
    """Return the result of a reduction over cells that are all unstored.

    It is the same as if one of the cells stored the fill value.
    """
    first = np.zeros(1, np.uint32)
    indices = [first] if isinstance(aggregator, Position) else []
    with np.errstate(all="ignore"):
        return aggregator.finish(aggregator.lift(Block(first, np.array([fill]), *indices))).values[0]
