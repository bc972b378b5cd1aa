"""The aggregators of reductions. They see the stored values, and add the unstored cells when they finish."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.aggregator import (
    Aggregator,
    add_at,
    extreme_at,
    group_lengths,
    reduce_groups,
    sum_columns,
    sum_groups,
)
from tensor_engine.model.block import Block, Field
from tensor_engine.model.casts import cast_values

_COUNT = Field(np.dtype(np.int64))

_kernels = LazyModule("tensor_engine.kernels.groups")


def widest(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to accumulate in. Integers wrap around as NumPy's do, so signed ones serve for all."""
    return np.dtype({"f": np.float64, "c": np.complex128}.get(dtype.kind, np.int64))


def kernel_type(given: np.dtype[Any], dtype: np.dtype[Any]) -> np.dtype[Any]:
    """For values that a kernel converts to `dtype`. Kernels are compiled for the usual types only."""
    return given if given.char in ("f" if dtype.kind == "f" else "iI") else dtype


def for_kernel(values: Array, dtype: np.dtype[Any]) -> Array:
    return np.require(values, kernel_type(values.dtype, dtype), ["C", "W", "A"])


def _as_float(count: int) -> float:
    return float(count) if count.bit_length() <= 1023 else np.inf


def _ones(block: Block) -> Array:
    return np.ones(len(block), np.int64)


def _unstored(size: int, counts: Array, kind: str) -> Array:
    """How many of `size` cells are left: as floats, or else as integers that wrap around but keep their powers."""
    if kind in "fc":
        return _as_float(size) - counts
    return (size if size < 2**63 else size % 2**62 + 2**62) - counts


class Sum(Aggregator):
    """As in all of these, each result is of `size` cells, of which the unstored ones are `fill`."""

    def __init__(self, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        self._fill, self._size, self.dtype = fill, size, dtype
        self.fields = (Field(widest(dtype)), *[_COUNT] * bool(fill != 0))

    def lift(self, block: Block) -> Block:
        counts = [_ones(block)] if self._fill != 0 else []
        return Block(block.keys, block.values.astype(self.fields[0].dtype, copy=False), *counts)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return sum_columns(block, starts)

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        for total, column in zip(totals, block.columns, strict=True):
            add_at(total, rows, column)

    def lift_stretches(self, block: Block, edges: Array) -> tuple[Array, ...]:
        if len(self.fields) > 1 or len(edges) > len(block):
            return super().lift_stretches(block, edges)
        totals = self.fields[0].empty(len(edges) - 1)
        _kernels.sum_stretches(for_kernel(block.values, totals.dtype), edges, totals)
        return (totals,)

    def scatter_values(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        if len(self.fields) > 1:
            super().scatter_values(totals, seen, block)
        else:
            _kernels.add_values(block.keys, for_kernel(block.values, totals[0].dtype), totals[0], seen)

    def _totals(self, block: Block) -> Array:
        totals = block.values
        if self._fill == 0:
            return totals
        fill, counts = np.array([self._fill]).astype(totals.dtype), block.columns[1]
        if totals.dtype.kind == "i":
            return totals + (np.array([self._size % 2**64], np.uint64).view(np.int64) - counts) * fill
        # Each component is multiplied by itself, and only if cells are unstored, so that infinities stay as they are.
        rest, parts = _unstored(self._size, counts, "f")[:, None], fill.view(np.float64)
        return totals + np.where((rest > 0) & (parts != 0), rest * parts, 0).view(totals.dtype)[:, 0]

    def finish(self, block: Block) -> Block:
        return Block(block.keys, self._totals(block).astype(self.dtype, copy=False))


class RowSum(Sum):
    """For values that are rows of `width` cells, already of the type to add up in."""

    def __init__(self, dtype: np.dtype[Any], width: int) -> None:
        super().__init__(dtype.type(0), 1, dtype)
        self.fields = (Field(dtype, (width,)),)


class Mean(Sum):
    def __init__(self, skip_nan: bool, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        self._skip_nan, self._skip_fill = skip_nan, skip_nan and bool(fill != fill)
        super().__init__(fill.dtype.type(0) if self._skip_fill else fill, size, np.result_type(fill.dtype, np.float64))
        # The last column counts the stored values that are numbers if the fill value is not, and else the others.
        self.dtype, self.fields = dtype, (*self.fields, *[_COUNT] * skip_nan)

    def lift(self, block: Block) -> Block:
        if not self._skip_nan:
            return super().lift(block)
        missing = np.isnan(block.values)
        numbers = super().lift(Block(block.keys, np.where(missing, 0, block.values)))
        return Block(*numbers.arrays, (missing != self._skip_fill).astype(np.int64))

    def finish(self, block: Block) -> Block:
        counts = block.columns[-1] if self._skip_nan else np.zeros(1)
        cells = counts if self._skip_fill else _unstored(self._size, counts, "f")
        return Block(block.keys, cast_values(self.dtype, self._totals(block) / cells))


class Product(Aggregator):
    def __init__(self, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        self._fill, self._size, self.dtype = fill, size, dtype
        self.fields = Field(widest(dtype)), _COUNT

    def lift(self, block: Block) -> Block:
        return Block(block.keys, block.values.astype(self.fields[0].dtype, copy=False), _ones(block))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return reduce_groups(np.multiply, block, block.values, starts), sum_groups(block.columns[1], starts)

    def finish(self, block: Block) -> Block:
        products, counts = block.columns
        fill, rest = np.array([self._fill]).astype(products.dtype), _unstored(self._size, counts, "i")
        exponents = _unstored(self._size, counts, fill.dtype.kind)
        if fill.dtype.kind == "f":
            powers = np.abs(fill) ** exponents * np.where(np.signbit(fill) & (rest % 2 == 1), -1, 1)
        else:
            powers = fill**exponents
        return Block(block.keys, np.where(rest > 0, products * powers, products).astype(self.dtype))


class Extreme(Aggregator):
    def __init__(self, ufunc: np.ufunc, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        self._ufunc, self._fill, self._size, self.dtype = ufunc, fill, size, dtype
        self.fields = Field(dtype), _COUNT

    def lift(self, block: Block) -> Block:
        return Block(*block.arrays, _ones(block))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return reduce_groups(self._ufunc, block, block.values, starts), sum_groups(block.columns[1], starts)

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        extreme_at(self._ufunc, totals[0], seen, rows, block.values)
        add_at(totals[1], rows, block.columns[1])

    def finish(self, block: Block) -> Block:
        best, counts = block.columns
        return Block(block.keys, np.where(_unstored(self._size, counts, "i") > 0, self._ufunc(best, self._fill), best))


def square(values: Array) -> Array:
    return values.real**2 + values.imag**2 if values.dtype.kind == "c" else values**2


class Variance(Aggregator):
    """Or its `root`. Means and sums of squared deviations are merged pairwise, which loses nothing to a large mean."""

    def __init__(self, root: bool, ddof: float, skip_nan: bool, fill: np.generic, size: int, dtype: np.dtype[Any]):
        self._root, self._ddof, self._skip_nan = root, ddof, skip_nan
        self._fill, self._size, self.dtype, real = fill, size, dtype, Field(np.dtype(np.float64))
        # The mean, the squared deviations from it, the values that count, and the stored cells if those are more.
        self.fields = Field(np.result_type(fill.dtype, np.float64)), real, real, *[real] * skip_nan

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

    def totals(self, cells: int) -> list[Array]:
        if self._skip_nan or self.fields[0] != self.fields[1]:
            return super().totals(cells)
        return list(np.zeros((cells, 3)).T)  # A key's numbers are then fetched together.

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        numbers = Block(block.keys, block.values).where(block.columns[2] > 0)
        _kernels.add_deviations(numbers.keys, numbers.values, *totals[:3])
        if self._skip_nan:
            add_at(totals[3], rows, block.columns[3])

    def scatter_values(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        if self._skip_nan:
            super().scatter_values(totals, seen, block)
        else:
            _kernels.add_deviations(block.keys, for_kernel(block.values, totals[0].dtype), *totals)

    def finish(self, block: Block) -> Block:
        means, squares, weights = block.columns[:3]
        if not (self._skip_nan and self._fill != self._fill):
            rest = _unstored(self._size, block.columns[-1], "f")
            gap = square(means - self._fill) * weights * (rest / (weights + rest))
            gap += square(np.array([self._fill], means.dtype) - self._fill)  # That is NaN for an infinity, and else 0.
            squares, weights = np.where(rest > 0, squares + gap, squares), weights + rest
        freedom = weights - self._ddof
        variances = squares / np.maximum(freedom, 0)
        variances = np.where(freedom > 0, variances, np.nan) if self._skip_nan else variances
        return Block(block.keys, (np.sqrt(variances) if self._root else variances).astype(self.dtype))


def _beats(ufunc: np.ufunc, values: Any, others: Any) -> Array:
    """Whether each value is at least as extreme. NaN is the most extreme of all."""
    return (values != values) | ((others == others) & (ufunc(values, others) == values))


class Position(Aggregator):
    """argmin and argmax. `lift` takes a second column of indices, which must ascend within each result."""

    def __init__(self, ufunc: np.ufunc, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        self._ufunc, self._fill, self._size, self.dtype = ufunc, fill, size, dtype
        # The best value and its index. Then, to find the first unstored cell: the first index, how many indices
        # follow from there without a gap, and how many there are in all.
        self.fields = Field(fill.dtype), _COUNT, _COUNT, _COUNT, _COUNT

    def lift(self, block: Block) -> Block:
        indices, ones = block.columns[1].astype(np.int64), _ones(block)
        return Block(block.keys, block.values, indices, indices, ones, ones)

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
        first_unstored = np.where(firsts == 0, unbroken, 0)
        fill_wins = np.where(
            first_unstored < indices, _beats(self._ufunc, self._fill, best), ~_beats(self._ufunc, best, self._fill)
        )
        return Block(block.keys, np.where(fill_wins & (first_unstored < self._size), first_unstored, indices))
