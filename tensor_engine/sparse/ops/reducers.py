"""Reductions of stored values as accumulators, to which the unstored cells are added at the end."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tensor_engine.blocks import Block, Field
from tensor_engine.keys import Array
from tensor_engine.sort import group_lengths, reduce_groups, sum_columns, sum_groups

_COUNT = Field(np.dtype(np.int64))


def widest(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to accumulate in. Integers wrap around as NumPy's do, so signed ones serve for all."""
    return np.dtype({"f": np.float64, "c": np.complex128}.get(dtype.kind, np.int64))


def as_float(count: int) -> float:
    return float(count) if count.bit_length() <= 1023 else np.inf


class Reducer(ABC):
    """Each result is of `size` cells, of which the unstored ones are `fill`."""

    fields: tuple[Field, ...]

    def __init__(self, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        self.fill, self.size, self.dtype = fill, size, dtype

    @abstractmethod
    def lift(self, values: Array) -> tuple[Array, ...]: ...

    @abstractmethod
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]: ...

    @abstractmethod
    def finish(self, *columns: Array) -> Array: ...

    def unstored(self, counts: Array, kind: str) -> Array:
        """As floats, or else as integers that wrap around but keep their powers."""
        if kind in "fc":
            return as_float(self.size) - counts
        return (self.size if self.size < 2**63 else self.size % 2**62 + 2**62) - counts


class Sum(Reducer):
    def __init__(self, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        super().__init__(fill, size, dtype)
        self._wide = widest(dtype)
        self.fields = (Field(self._wide), *[_COUNT] * bool(fill != 0))

    def lift(self, values: Array) -> tuple[Array, ...]:
        return values.astype(self._wide, copy=False), *(np.ones(len(values), np.int64) for _ in self.fields[1:])

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return sum_columns(block, starts)

    def finish(self, *columns: Array) -> Array:
        totals = columns[0]
        if len(columns) > 1:
            fill = np.array([self.fill]).astype(self._wide)
            if self._wide.kind == "i":
                rest = np.array([self.size % 2**64], np.uint64).view(np.int64) - columns[1]
                totals = totals + rest * fill
            else:  # by component, and not at all where nothing is unstored, so that infinities stay what they are
                rest = self.unstored(columns[1], "f")[:, None]
                parts = fill.view(np.float64)
                totals = totals + np.where((rest > 0) & (parts != 0), rest * parts, 0).view(self._wide)[:, 0]
        return totals.astype(self.dtype, copy=False)


class Product(Reducer):
    def __init__(self, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        super().__init__(fill, size, dtype)
        self.fields = Field(widest(dtype)), _COUNT

    def lift(self, values: Array) -> tuple[Array, ...]:
        return values.astype(self.fields[0].dtype, copy=False), np.ones(len(values), np.int64)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return reduce_groups(np.multiply, block, block.values, starts), sum_groups(block.columns[1], starts)

    def finish(self, *columns: Array) -> Array:
        products, counts = columns
        fill, rest = np.array([self.fill]).astype(products.dtype), self.unstored(counts, "i")
        if fill.dtype.kind == "f":
            powers = np.abs(fill) ** self.unstored(counts, "f") * np.where(np.signbit(fill) & (rest % 2 == 1), -1, 1)
        else:
            powers = fill ** self.unstored(counts, fill.dtype.kind)
        return np.where(rest > 0, products * powers, products).astype(self.dtype)


class Extreme(Reducer):
    def __init__(self, ufunc: np.ufunc, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        super().__init__(fill, size, dtype)
        self._ufunc, self.fields = ufunc, (Field(dtype), _COUNT)

    def lift(self, values: Array) -> tuple[Array, ...]:
        return values, np.ones(len(values), np.int64)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return reduce_groups(self._ufunc, block, block.values, starts), sum_groups(block.columns[1], starts)

    def finish(self, *columns: Array) -> Array:
        return np.where(self.unstored(columns[1], "i") > 0, self._ufunc(columns[0], self.fill), columns[0])


def square(values: Array) -> Array:
    return values.real**2 + values.imag**2 if values.dtype.kind == "c" else values**2


class Variance(Reducer):
    """Means and sums of squared deviations are merged pairwise, which loses nothing to a large mean."""

    def __init__(self, ddof: float, skip_nan: bool, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        super().__init__(fill, size, dtype)
        self._ddof, self._skip_nan, real = ddof, skip_nan, Field(np.dtype(np.float64))
        # The mean, the squared deviations from it, the values that count, and the stored cells.
        self.fields = Field(np.result_type(fill.dtype, np.float64)), real, real, _COUNT

    def lift(self, values: Array) -> tuple[Array, ...]:
        means, weights = values.astype(self.fields[0].dtype), np.ones(len(values))
        if self._skip_nan:
            weights[np.isnan(means)] = 0
            means[weights == 0] = 0
        return means, square(means - means), weights, np.ones(len(values), np.int64)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        means, squares, weights, counts = block.columns
        lengths, total = group_lengths(block, starts), sum_groups(weights, starts)
        origin = means[starts]
        mean = origin + sum_groups(weights * (means - origin.repeat(lengths)), starts) / np.maximum(total, 1)
        squares = squares + weights * square(means - mean.repeat(lengths))
        return mean, sum_groups(squares, starts), total, sum_groups(counts, starts)

    def finish(self, *columns: Array) -> Array:
        means, squares, weights, counts = columns
        if not (self._skip_nan and self.fill != self.fill):
            rest = self.unstored(counts, "f")
            gap = square(means - self.fill) * weights * (rest / (weights + rest))
            gap += 0 if np.isfinite(self.fill) else np.nan  # An infinity deviates from the mean by NaN.
            squares, weights = np.where(rest > 0, squares + gap, squares), weights + rest
        freedom = weights - self._ddof
        variances = squares / np.maximum(freedom, 0)
        return (np.where(freedom > 0, variances, np.nan) if self._skip_nan else variances).astype(self.dtype)


def _beats(ufunc: np.ufunc, values: Any, others: Any) -> Array:
    """Whether each value is at least as extreme. NaN is the most extreme of all."""
    return (values != values) | ((others == others) & (ufunc(values, others) == values))


class Position(Reducer):
    """argmin and argmax. Entries must come in order, with their indices and whether no unstored cell precedes them."""

    def __init__(self, ufunc: np.ufunc, fill: np.generic, size: int, dtype: np.dtype[Any]) -> None:
        super().__init__(fill, size, dtype)
        self._ufunc, self.fields = ufunc, (Field(fill.dtype), _COUNT, _COUNT)

    def lift(self, values: Array) -> tuple[Array, ...]:
        return values, np.zeros(len(values), np.int64), np.ones(len(values), np.int64)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        values, indices, unbroken = block.columns
        best = reduce_groups(self._ufunc, block, values, starts)
        winners = np.flatnonzero(_beats(self._ufunc, values, best.repeat(group_lengths(block, starts))))
        return best, indices[winners[winners.searchsorted(starts)]], sum_groups(unbroken, starts)

    def finish(self, *columns: Array) -> Array:
        best, indices, first_unstored = columns
        fill_wins = np.where(
            first_unstored < indices, _beats(self._ufunc, self.fill, best), ~_beats(self._ufunc, best, self.fill)
        )
        return np.where(fill_wins & (first_unstored < self.size), first_unstored, indices)
