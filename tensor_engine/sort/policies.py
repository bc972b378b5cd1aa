"""What to make of the values of a cell that is given more than once."""

from typing import Any

import numpy as np

from tensor_engine.blocks import Block, Field, Schema
from tensor_engine.errors import DuplicateError
from tensor_engine.keys import Array, KeySpace, LazyModule, key_at
from tensor_engine.sort.casts import checked_cast

POLICIES = ("sum", "min", "max", "mean", "count", "first", "last", "error")
_SMALL_TOTAL = 2**61  # leaves room for a symmetric matrix, which has twice the entries that its file counts

_kernels = LazyModule("tensor_engine.sort.policy_kernels")


def sum_columns(block: Block, starts: Array) -> tuple[Array, ...]:
    return tuple(sum_groups(column, starts) for column in block.columns)


def group_lengths(block: Block, starts: Array) -> Array:
    return np.diff(starts, append=len(block))


def sum_groups(column: Array, starts: Array) -> Array:
    """The sum of each group of rows of an int64, float64 or complex128 column."""
    totals = np.empty((len(starts), *column.shape[1:]), column.dtype)
    real = np.float64 if column.dtype.kind == "c" else column.dtype
    rows = np.ascontiguousarray(column).reshape(len(column), -1).view(real)
    _kernels.sum_groups(rows, starts, totals.reshape(len(starts), -1).view(real))
    return totals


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


class Policy:
    """Keeps the first value. Values are lifted to accumulators, combined any number of times, and finished."""

    def __init__(self, space: KeySpace, dtype: np.dtype[Any]) -> None:
        self.space, self.dtype = space, dtype

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(self.dtype),)

    @property
    def schema(self) -> Schema:
        """That of the accumulators."""
        return Schema.of(self.space, *self.fields)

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


class _Last(Policy):
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return (block.values.take(np.append(starts[1:], len(block)) - 1),)


class _Refuse(Policy):
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        cell = self._cell(block.keys, starts[(group_lengths(block, starts) > 1).argmax()])
        raise DuplicateError(
            f"The cell {cell} is given more than once. "
            'Remove the repeats, or say how to settle them, such as duplicates="sum" or "last".'
        )


class _Least(Policy):
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return (reduce_groups(np.minimum, block, block.values, starts),)


class _Greatest(Policy):
    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return (reduce_groups(np.maximum, block, block.values, starts),)


class _FloatSum(Policy):
    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(np.dtype(np.complex128 if self.dtype.kind == "c" else np.float64)),)

    def lift(self, block: Block) -> Block:
        return Block(block.keys, self._cast(block.keys, block.values, self.fields[0].dtype))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return sum_columns(block, starts)


class _Count(_FloatSum):
    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(np.dtype(np.int64)),)

    def lift(self, block: Block) -> Block:
        return Block(block.keys, np.ones(len(block), np.int64))


class _Mean(_FloatSum):
    @property
    def fields(self) -> tuple[Field, ...]:
        return (*super().fields, Field(np.dtype(np.int64)))

    def lift(self, block: Block) -> Block:
        return Block(*super().lift(block).arrays, np.ones(len(block), np.int64))

    def finish(self, block: Block) -> Block:
        totals, counts = block.columns
        # Complex division would turn one infinite component into two NaNs.
        means = np.ascontiguousarray(totals).view(np.float64).reshape(len(block), -1) / counts[:, None]
        return super().finish(Block(block.keys, means.view(totals.dtype).reshape(-1)))


class _IntegerSum(Policy):
    """Sums in 128 bits, held as a signed high word and a low word, so only the total has to fit."""

    @property
    def fields(self) -> tuple[Field, ...]:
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
    """For integers within `reach` of zero that are too few for any sum of them to leave one word."""

    def __init__(self, space: KeySpace, dtype: np.dtype[Any], reach: int) -> None:
        super().__init__(space, dtype)
        self._reach = reach

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(np.dtype(np.int64)),)

    def lift(self, block: Block) -> Block:
        values = self._cast(block.keys, block.values, np.dtype(np.int64))
        if len(values) and max(int(values.max()), -int(values.min())) > self._reach:
            raise ValueError("The values are larger than their declared type can be. Declare the type that they have.")
        return Block(block.keys, values)

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return sum_columns(block, starts)

    def finish(self, block: Block) -> Block:
        return block if self.dtype == np.int64 else self._narrowed(block, block.values >> 63, block.values)


def check_policy(name: str) -> None:
    if not isinstance(name, str) or name not in POLICIES:
        raise ValueError(f"duplicates must be one of {', '.join(POLICIES)}; got {name!r}.")


def make_policy(
    name: str,
    space: KeySpace,
    given: np.dtype[Any],
    wanted: np.dtype[Any] | None = None,
    count: int | None = None,
    reach: int | None = None,
) -> Policy:
    """The policy `name` for values of type `given`. Its result is of type `wanted`, if there is one.

    It may be faster if it knows that about `count` values come, and that none is further from zero than `reach`.
    """
    check_policy(name)
    if wanted is None:
        natural = {"count": np.int64, "mean": given if given.kind in "fc" else np.float64}.get(name, given)
        wanted = np.dtype(natural).newbyteorder("=")
    if name == "sum" and given.kind in "biu" and wanted.kind in "iu" and count is not None:
        reach = reach or 256**given.itemsize
        if count * reach < _SMALL_TOTAL:
            return _SmallSum(space, wanted, reach)
    sums = {"b": _Greatest, "i": _IntegerSum, "u": _IntegerSum}.get(wanted.kind, _FloatSum)
    kinds = sums, _Least, _Greatest, _Mean, _Count, Policy, _Last, _Refuse
    return kinds[POLICIES.index(name)](space, wanted)
