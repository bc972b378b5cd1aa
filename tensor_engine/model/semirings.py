"""Semirings, which replace the multiplication and the addition of a matrix product with other operations."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.model.aggregator import Aggregator, UfuncAggregator
from tensor_engine.model.aggregators import RowSum, Sum, widest
from tensor_engine.model.block import Block, Field

_UFUNCS: dict[str, np.ufunc] = {"plus": np.add, "times": np.multiply, "min": np.minimum, "max": np.maximum}
#: The operations that kernels know. "first" and "second" give one of their arguments, and "pair" gives 1.
OPERATIONS = (*_UFUNCS, "first", "second", "pair")


@dataclass(frozen=True)
class Semiring:
    """Two of the `OPERATIONS`: `times` makes one value of each pair of entries, and `plus` combines those."""

    name: str
    plus: str
    times: str

    @property
    def ufunc(self) -> np.ufunc:
        """The ufunc of `plus`."""
        return _UFUNCS[self.plus]

    @property
    def swapped(self) -> "Semiring":
        """The semiring that gives the same results when the operands change places."""
        return replace(self, times={"first": "second", "second": "first"}.get(self.times, self.times))

    @property
    def code(self) -> tuple[tuple[int, ...], ...]:
        """The semiring encoded for compiled kernels: two tuples, whose lengths say which `plus` and `times` it has.

        The lengths of tuples are part of their type, so each semiring is compiled apart.
        """
        return tuple((0,) * (1 + OPERATIONS.index(each)) for each in (self.plus, self.times))

    @property
    def remark(self) -> str:
        """The text that `explain` adds to a product's label, such as " in min_plus". It is empty for an ordinary
        product.
        """
        return "" if self == PLUS_TIMES else f" in {self.name}"

    def reads(self, side: int) -> bool:
        """Return whether the result depends on the values of the left operand (0) or of the right one (1)."""
        return self.times not in ("pair", ("second", "first")[side])

    def result_type(self, *dtypes: np.dtype[Any]) -> np.dtype[Any]:
        """Return the type of a product of operands that have these types."""
        if self.name in ("or_and", "plus_pair"):
            return np.dtype(bool if self.name == "or_and" else np.int64)
        dtype = np.result_type(*(each for side, each in enumerate(dtypes) if self.reads(side > 0)))
        if dtype.kind == "c" and self.plus != "plus":
            raise TypeError(f"Complex numbers have no order, which {self.name} needs. Use abs(t), t.real or t.imag.")
        if self.times == "plus" and dtype.kind in "biu" and dtype.itemsize < 8:
            return np.dtype(np.int64)
        # A product that wrapped around would lose to smaller ones, so narrow integers are widened here too.
        return np.dtype(f"{dtype.kind}8") if self.name == "max_times" and dtype.kind in "iu" else dtype

    def working_type(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the type in which a product whose result has the type `dtype` is computed.

        Sums are taken in int64, float64 or complex128. Minima and maxima keep `dtype`, except that float16 becomes
        float32.
        """
        return widest(dtype) if self.plus == "plus" else np.dtype(np.float32) if dtype == np.float16 else dtype

    def identity_of(self, dtype: np.dtype[Any]) -> np.generic:
        """Return the identity of `plus`, which is the value of a result cell that no pair of entries adds to."""
        if self.plus == "plus" or dtype.kind == "b":
            return dtype.type(self.plus == "min")
        least, greatest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return dtype.type(greatest if self.plus == "min" else least)

    def aggregator(self, dtype: np.dtype[Any], width: int | None = None) -> Aggregator:
        """Return an aggregator that combines values of `dtype`, or rows of `width` of them, with `plus`."""
        if self == PLUS_TIMES:
            return Sum(dtype) if width is None else RowSum(dtype, width)
        return SemiringSum(self, Field(dtype, () if width is None else (width,)))


class SemiringSum(UfuncAggregator):
    """Combines values, or rows of them, with a semiring's `plus`."""

    def __init__(self, semiring: Semiring, field: Field) -> None:
        super().__init__(field.dtype, [(semiring.ufunc, field)])
        self.semiring = semiring

    def lift(self, block: Block) -> Block:
        return block

    def finish(self, block: Block) -> Block:
        return block


def multiply_values(semiring: Semiring, dtype: np.dtype[Any], left: Array, right: Array) -> Array:
    """Apply the semiring's `times` to each pair of values. This must agree with `times` in kernels/semirings.py."""
    read = [each.astype(dtype, copy=False) for side, each in enumerate((left, right)) if semiring.reads(side)]
    if len(read) < 2:
        return read[0] if read else np.ones(left.shape, dtype)
    products = _UFUNCS[semiring.times](*read)
    if semiring.times == "plus" and dtype.kind in "iu":
        (first, second), top, bottom = read, dtype.type(np.iinfo(dtype).max), dtype.type(np.iinfo(dtype).min)
        marked = np.where(((second > 0) & (products < first)) | (products == top), top - dtype.type(1), products)
        marked = np.where((second < 0) & (products > first), bottom, marked)
        return np.where((first == top) | (second == top), top, marked)
    return products


def checked_lengths(values: Array) -> Array:
    """Return the integer results of a min_plus product unchanged, or raise OverflowError if one of them overflowed.

    The greatest integer of the type stands for infinity. The product writes the integer below that for a sum that is
    too large, and the least signed integer for one that is too small, so those two values are what this looks for.
    """
    limits = np.iinfo(values.dtype)
    if (values == limits.max - 1).any() or (limits.min and (values == limits.min).any()):
        raise OverflowError(f"A sum in min_plus does not fit {values.dtype}. Convert the operands with astype(float).")
    return values


def means_no_value(fill: Any) -> bool:
    """Return whether a fill value is NaN, an infinity, or an integer that stands for an infinity.

    Such an integer is the greatest of its type, or the least of a signed type.
    """
    if fill.dtype.kind not in "iu":
        return not np.isfinite(fill)
    return bool(fill) and fill in (np.iinfo(fill.dtype).min, np.iinfo(fill.dtype).max)


PLUS_TIMES = Semiring("plus_times", "plus", "times")
_SEMIRINGS = {
    each.name: each
    for each in (
        PLUS_TIMES,
        Semiring("min_plus", "min", "plus"),
        Semiring("max_times", "max", "times"),
        Semiring("max_min", "max", "min"),
        Semiring("min_second", "min", "second"),
        Semiring("or_and", "max", "min"),  # Its values are booleans.
        Semiring("plus_pair", "plus", "pair"),
    )
}


def semiring_named(name: Any) -> Semiring:
    if not isinstance(name, str) or name not in _SEMIRINGS:
        raise ValueError(f"semiring must be one of {', '.join(map(repr, _SEMIRINGS))}; got {name!r}.")
    return _SEMIRINGS[name]
