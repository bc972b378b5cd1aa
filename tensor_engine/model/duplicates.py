"""What to make of the values of a cell that is given more than once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.errors import DuplicateError
from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.aggregator import (
    Aggregator,
    add_columns,
    extreme_at,
    group_lengths,
    ones,
    reduce_groups,
    sum_columns,
)
from tensor_engine.model.block import Block, Field
from tensor_engine.model.casts import checked_cast
from tensor_engine.model.keys import key_at
from tensor_engine.model.space import KeySpace

_NAMES = ("sum", "min", "max", "mean", "count", "first", "last", "error")
_SMALL_TOTAL = 2**61  # leaves room for a symmetric matrix, which has twice the entries that its file counts

_kernels = LazyModule("tensor_engine.kernels.groups")


class _First(Aggregator):
    """`space` is that of the keys, so that a message can name the cell."""

    def __init__(self, space: KeySpace, dtype: np.dtype[Any]) -> None:
        self.space, self.dtype = space, dtype
        self.fields = self._fields()

    def _fields(self) -> tuple[Field, ...]:
        return (Field(self.dtype),)

    def lift(self, block: Block) -> Block:
        return Block(block.keys, self._cast(block.keys, block.values, self.dtype))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return tuple(column.take(starts, axis=0) for column in block.columns)

    def finish(self, block: Block) -> Block:
        return Block(block.keys, self._cast(block.keys, block.values, self.dtype, "result"))

    def _cell(self, keys: Array, position: int) -> tuple[int, ...]:
        return self.space.point(key_at(keys, position))

    def _cast(self, keys: Array, values: Array, dtype: np.dtype[Any], what: str = "value") -> Array:
        return checked_cast(values, dtype, lambda position: f"The {what} at {self._cell(keys, position)}")


class _Last(_First):
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return (block.values.take(np.append(starts[1:], len(block)) - 1),)


class _Refuse(_First):
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        cell = self._cell(block.keys, starts[(group_lengths(block, starts) > 1).argmax()])
        raise DuplicateError(
            f"The cell {cell} is given more than once. "
            'Remove the repeats, or say how to settle them, such as duplicates="sum" or "last".'
        )


class _Least(_First):
    _ufunc: np.ufunc = np.minimum

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return (reduce_groups(self._ufunc, block, block.values, starts),)

    def scatter(self, totals: Sequence[Array], seen: Array, rows: Array, block: Block) -> None:
        extreme_at(self._ufunc, totals[0], seen, rows, block.values)


class _Greatest(_Least):
    _ufunc = np.maximum


class _FloatSum(_First):
    def _fields(self) -> tuple[Field, ...]:
        return (Field(np.dtype(np.complex128 if self.dtype.kind == "c" else np.float64)),)

    def lift(self, block: Block) -> Block:
        return Block(block.keys, self._cast(block.keys, block.values, self.fields[0].dtype))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return sum_columns(block, starts)

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        add_columns(totals, seen, block)


class _Count(_FloatSum):
    def _fields(self) -> tuple[Field, ...]:
        return (Field(np.dtype(np.int64)),)

    def lift(self, block: Block) -> Block:
        return Block(block.keys, ones(block))


class _Mean(_FloatSum):
    def _fields(self) -> tuple[Field, ...]:
        return (*super()._fields(), Field(np.dtype(np.int64)))

    def lift(self, block: Block) -> Block:
        return Block(*super().lift(block).arrays, ones(block))

    def finish(self, block: Block) -> Block:
        totals, counts = block.columns
        # Complex division would turn one infinite component into two NaNs.
        means = np.ascontiguousarray(totals).view(np.float64).reshape(len(block), -1) / counts[:, None]
        return super().finish(Block(block.keys, means.view(totals.dtype).reshape(-1)))


class _IntegerSum(_First):
    """Sums in 128 bits, held as a signed high word and a low word, so only the total has to fit."""

    def _fields(self) -> tuple[Field, ...]:
        return (Field(np.dtype(np.int64), (2,)),)

    def lift(self, block: Block) -> Block:
        values = block.values
        if values.dtype.kind not in "biu":
            values = self._cast(block.keys, values, np.dtype(np.uint64 if self.dtype == np.uint64 else np.int64))
        wide = np.empty((len(block), 2), np.int64)
        wide[:, 1] = values
        if values.dtype.kind == "i":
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
        return self._narrowed(block, *block.values.T)

    def _narrowed(self, block: Block, high: Array, low: Array) -> Block:
        totals = low.astype(self.dtype)
        wrong = (totals.astype(np.int64) != low) | (high != (low >> 63 if self.dtype.kind == "i" else 0))
        if wrong.any():
            position = int(wrong.argmax())
            total = (int(high[position]) << 64) + int(low[position]) % 2**64
            wider = "int64" if -(2**63) <= total < 2**63 else "float64"
            raise OverflowError(
                f"The sum at {self._cell(block.keys, position)} is {total}, which {self.dtype} cannot hold. "
                f'Use a wider type, such as dtype="{wider}".'
            )
        return Block(block.keys, totals)


class _SmallSum(_IntegerSum):
    """For integers within `max_magnitude` of zero that are too few for any sum of them to leave one word."""

    def __init__(self, space: KeySpace, dtype: np.dtype[Any], max_magnitude: int) -> None:
        super().__init__(space, dtype)
        self._max_magnitude = max_magnitude

    def _fields(self) -> tuple[Field, ...]:
        return (Field(np.dtype(np.int64)),)

    def lift(self, block: Block) -> Block:
        values = self._cast(block.keys, block.values, np.dtype(np.int64))
        if len(values) and max(int(values.max()), -int(values.min())) > self._max_magnitude:
            raise ValueError("The values are larger than their declared type can be. Declare the type that they have.")
        return Block(block.keys, values)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return sum_columns(block, starts)

    def scatter_lifted(self, totals: Sequence[Array], seen: Array, block: Block) -> None:
        add_columns(totals, seen, block)

    def finish(self, block: Block) -> Block:
        return block if self.dtype == np.int64 else self._narrowed(block, block.values >> 63, block.values)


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
    """For values of type `given`. Its result is of type `wanted`, if there is one.

    It may be faster if it knows that about `count` values come, none further from zero than `max_magnitude`.
    """
    check_duplicates(name)
    if wanted is None:
        natural = {"count": np.int64, "mean": given if given.kind in "fc" else np.float64}.get(name, given)
        wanted = np.dtype(natural).newbyteorder("=")
    if name == "sum" and given.kind in "biu" and wanted.kind in "iu" and count is not None:
        max_magnitude = max_magnitude or 256**given.itemsize
        if count * max_magnitude < _SMALL_TOTAL:
            return _SmallSum(space, wanted, max_magnitude)
    sums = {"b": _Greatest, "i": _IntegerSum, "u": _IntegerSum}.get(wanted.kind, _FloatSum)
    kinds = sums, _Least, _Greatest, _Mean, _Count, _First, _Last, _Refuse
    return kinds[_NAMES.index(name)](space, wanted)
