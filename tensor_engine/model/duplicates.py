"""Choosing the aggregator for the values of a cell that is given more than once, and checking what goes in and out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.errors import DuplicateError
from tensor_engine.kernels import Array
from tensor_engine.model.aggregator import Aggregator, group_lengths
from tensor_engine.model.aggregators import Count, Extreme, First, Last, Mean, Sum, WideSum
from tensor_engine.model.block import Block
from tensor_engine.model.casts import checked_cast
from tensor_engine.model.keys import key_at
from tensor_engine.model.space import KeySpace

_NAMES = ("sum", "min", "max", "mean", "count", "first", "last", "error")
_SMALL_TOTAL = 2**61  # This limit leaves room for a symmetric matrix, which has twice the entries that its file counts.


class _Checked(Aggregator):
    """Runs another aggregator, and raises if a value or a result would wrap around, or lose a fraction, when converted.

    Values are converted to the type of the inner aggregator, and its results to `dtype`, both by `checked_cast`.
    `space` turns keys into coordinates, so that a message can name the cell.
    """

    def __init__(self, inner: Aggregator, space: KeySpace, dtype: np.dtype[Any]) -> None:
        self._inner, self._space, self.dtype, self.fields = inner, space, dtype, inner.fields

    def lift(self, block: Block) -> Block:
        return self._inner.lift(Block(block.keys, self._checked_values(block)))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return self._inner.combine(block, starts)

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        self._inner.scatter_lifted(totals, seen, block)

    def finish(self, block: Block) -> Block:
        return Block(block.keys, self._cast(self._inner.finish(block), self.dtype, "result"))

    def _checked_values(self, block: Block) -> Array:
        return block.values if isinstance(self._inner, Count) else self._cast(block, self._inner.dtype)

    def _cell(self, block: Block, position: int) -> tuple[int, ...]:
        return self._space.point(key_at(block.keys, position))

    def _cast(self, block: Block, dtype: np.dtype[Any], what: str = "value") -> Array:
        return checked_cast(block.values, dtype, lambda position: f"The {what} at {self._cell(block, position)}")


class _NoDuplicates(_Checked):
    """Raises `DuplicateError` if a cell has more than one value."""

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        cell = self._cell(block, starts[(group_lengths(block, starts) > 1).argmax()])
        raise DuplicateError(
            f"The cell {cell} is given more than once. "
            'Remove the repeats, or say how to settle them, such as duplicates="sum" or "last".'
        )

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        Aggregator.scatter_lifted(self, totals, seen, block)  # That calls this class's `combine`.


class _CheckedIntegerSum(_Checked):
    """Adds up integers, and raises OverflowError if a final total does not fit `dtype`. A partial sum need not fit.

    The sums take 128 bits, unless `max_magnitude` is given. Give it only if the values are too few and too small for
    any sum to overflow 64 bits. A value that exceeds it, or is not a 64-bit integer, is an error too.
    """

    def __init__(self, space: KeySpace, dtype: np.dtype[Any], max_magnitude: int | None = None) -> None:
        super().__init__(WideSum(dtype) if max_magnitude is None else Sum(dtype), space, dtype)
        self._max_magnitude = max_magnitude

    def _checked_values(self, block: Block) -> Array:
        if self._max_magnitude is None:
            word = np.dtype(np.uint64 if self.dtype == np.uint64 else np.int64)
            return block.values if block.values.dtype.kind in "biu" else self._cast(block, word)
        values = self._cast(block, np.dtype(np.int64))
        if len(values) and max(int(values.max()), -int(values.min())) > self._max_magnitude:
            raise ValueError("The values are larger than their declared type can be. Declare the type that they have.")
        return values

    def finish(self, block: Block) -> Block:
        totals = self._inner.finish(block)
        if self._max_magnitude is not None and self.dtype == np.int64:
            return totals
        high, low = block.values.T if self._max_magnitude is None else (block.values >> 63, block.values)
        wrong = (totals.values.astype(np.int64) != low) | (high != (low >> 63 if self.dtype.kind == "i" else 0))
        if wrong.any():
            position = int(wrong.argmax())
            total = (int(high[position]) << 64) + int(low[position]) % 2**64
            wider = "int64" if -(2**63) <= total < 2**63 else "float64"
            raise OverflowError(
                f"The sum at {self._cell(block, position)} is {total}, which {self.dtype} cannot hold. "
                f'Use a wider type, such as dtype="{wider}".'
            )
        return totals


def check_duplicates(name: str) -> None:
    if not isinstance(name, str) or name not in _NAMES:
        raise ValueError(f"duplicates must be one of {', '.join(_NAMES)}; got {name!r}.")


def duplicates_aggregator(
    name: str,
    space: KeySpace,
    given: np.dtype[Any],
    wanted: np.dtype[Any] | None = None,
    count: int | None = None,
    max_magnitude: int | None = None,
) -> Aggregator:
    """Return the aggregator that ``duplicates=name`` asks for, for values of type `given`.

    Its result has the type `wanted`, if that is set. It may be faster if it knows that about `count` values will come,
    none further from zero than `max_magnitude`.
    """
    check_duplicates(name)
    if wanted is None:
        natural = {"count": np.int64, "mean": given if given.kind in "fc" else np.float64}.get(name, given)
        wanted = np.dtype(natural).newbyteorder("=")
    if name == "error":
        return _NoDuplicates(First(wanted), space, wanted)
    if name == "sum" and wanted.kind in "iu":
        max_magnitude = max_magnitude or 256**given.itemsize
        is_small = given.kind in "biu" and count is not None and count * max_magnitude < _SMALL_TOTAL
        return _CheckedIntegerSum(space, wanted, max_magnitude if is_small else None)
    floats = np.dtype(np.complex128 if wanted.kind == "c" else np.float64)
    aggregators = {
        "sum": Extreme(np.maximum, wanted) if wanted.kind == "b" else Sum(floats),
        "min": Extreme(np.minimum, wanted),
        "max": Extreme(np.maximum, wanted),
        "mean": Mean(False, floats),
        "count": Count(),
        "first": First(wanted),
        "last": Last(wanted),
    }
    return _Checked(aggregators[name], space, wanted)
