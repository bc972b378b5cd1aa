"""Tile programs: lists of compiled loops that work through many entries in one call, without the GIL.

A *tile* is a few thousand entries, which stay in the processor's cache from one loop to the next. A program is made by
*tracing*: a function of blocks is called once with `Tile` objects in the place of arrays, and each thing that it does
to them adds a step. Whatever a tile cannot do raises an error, and the function is then run on arrays as
usual.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensor_engine.kernels import FRAME, MAX_LOOP_ARGUMENTS, Array, LazyModule
from tensor_engine.kernels.addresses import address_of, aligned_words
from tensor_engine.model.numpy_loops import numpy_loop

#: The most tiles that a program has in use at once. Each takes eight bytes for an entry.
MAX_TILES = 24
_TYPES = "?bBhHiIlLqQfd"
_PADDING = 72  # A tile has this many elements after its entries, for the last edge and for a frame's last lanes.

_kernels = LazyModule("tensor_engine.kernels.tiles")


class Untraceable(TypeError):
    """Raised when an operation cannot be recorded as a compiled step, so that it must run on NumPy arrays."""


def fits_a_tile(dtype: np.dtype[Any]) -> bool:
    return dtype.char in _TYPES and dtype.isnative


class TileProgram:
    """A recorded list of compiled steps, which a task runs on one tile after another, and the buffers that they use.

    A tile is a batch of up to `length` entries, which stays in the processor's cache.
    """

    def __init__(self, length: int) -> None:
        assert length <= FRAME
        self.length = length
        #: Each step has the address of a loop, and then the loop's arguments.
        self.steps: list[list[int]] = []
        self._free: list[Array] = []
        self._tile_count = 0
        #: The arrays whose addresses the steps hold.
        self._used: list[Array] = []

    def new_tile(self, dtype: Any, count: Array) -> "Tile":
        if not fits_a_tile(dtype := np.dtype(dtype)) or (not self._free and self._tile_count == MAX_TILES):
            raise Untraceable
        if not self._free:
            self._tile_count += 1
            self._free.append(aligned_words(self.length + _PADDING))
        return Tile(self, self._free.pop(), dtype, count)

    def address(self, argument: Any) -> int:
        """Return an integer as it is, or the address of an array or a tile, which the program then keeps alive."""
        argument = argument.memory if isinstance(argument, Tile) else argument
        if not isinstance(argument, np.ndarray):
            return int(argument)
        self._used.append(argument)
        return address_of(argument)

    def step(self, function: int, *arguments: Any) -> list[int]:
        return [function, *map(self.address, arguments), *[0] * (MAX_LOOP_ARGUMENTS - len(arguments))]

    def step_of(self, loop: Any, *arguments: Any) -> list[int]:
        arguments = tuple(each.memory if isinstance(each, Tile) else each for each in arguments)
        return self.step(loop.address(*arguments), *arguments)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Record the steps that the body of a ``with`` statement adds. If it raises, drop them and hide the error."""
        count = len(self.steps)
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception:  # Code for arrays fails on tiles in many ways. A real error comes again when it gets arrays.
            del self.steps[count:]


class Tile(NDArrayOperatorsMixin):
    """A placeholder for a column of a block, which records NumPy operations on it as steps of a `TileProgram`.

    Its buffer is used again once nothing refers to it.
    """

    ndim = 1
    #: The shape of an entry once it is taken out of the program.
    row: tuple[int, ...] = ()

    def __init__(self, program: TileProgram, buffer: Array, dtype: np.dtype[Any], count: Array) -> None:
        self.program, self._buffer, self.dtype, self.itemsize = program, buffer, dtype, dtype.itemsize
        self.memory = buffer.view(dtype)
        #: Holds the number of entries while the program runs. Tiles with the same entries share it.
        self.count = count

    def __del__(self) -> None:
        self.program._free.append(self._buffer)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Untraceable

    __array__ = __bool__ = _refuse

    @property
    def real(self) -> "Tile":
        return self

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """Convert the tile to `dtype`. Floats to integers cannot be traced, as only NumPy defines the overflow."""
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        if dtype.kind == "b":
            return self != 0
        if self.dtype.kind == "f" and dtype.kind != "f":
            raise Untraceable
        return filled_by(_kernels.cast, self, dtype, self)

    def as_rows(self) -> "Tile":
        """Mark this column to be output with the shape ``(n, 1)`` in place of ``(n,)``, and return it."""
        self.row = (1,)
        return self

    def select(self, tiles: Sequence[Any]) -> list[Any]:
        """Return the columns `tiles` with only the entries at which this boolean column is true, as recorded steps."""
        count = np.zeros(1, np.int64)
        kept = [self.program.new_tile(tile.dtype, count) for tile in tiles]
        for tile, out in zip(tiles, kept, strict=True):
            run_loop(_kernels.keep, self, self, as_bits(self._spread(tile, tile.dtype)), count, as_bits(out))
        return kept

    def _operand(self, given: Any, dtype: np.dtype[Any]) -> Any:
        """Convert `given`, an operand of an operation on this tile, to `dtype`. A constant becomes an array of one.

        Raise `Untraceable` unless it is a constant, or a tile with the same entries as this one.
        """
        if isinstance(given, Tile) and given.count is self.count:
            return given.astype(dtype)
        if isinstance(given, int | float | np.generic) or is_constant(given):
            return np.array([given if np.isscalar(given) else given.flat[0]], dtype)
        raise Untraceable

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> "Tile":
        if method != "__call__" or options or ufunc.nout != 1:
            raise Untraceable
        given = (
            type(each) if type(each) in (int, float) else np.result_type(getattr(each, "dtype", each))
            for each in arguments
        )
        dtypes = ufunc.resolve_dtypes((*given, None))
        if not all(map(fits_a_tile, dtypes)) or not (loop := numpy_loop(ufunc, dtypes)):
            raise Untraceable
        arrays = list(map(self._operand, arguments, dtypes))
        arrays.append(result := self.program.new_tile(dtypes[-1], self.count))
        addresses = np.array(list(map(self.program.address, arrays)), np.intp)
        strides = np.array([each.itemsize * isinstance(each, Tile) for each in arrays], np.intp)
        self.program.steps.append(self.program.step(loop[0], addresses, self.count, strides, loop[1]))
        return result

    def __array_function__(self, function: Any, types: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        if function not in (np.where, np.clip) or len(arguments) != 3 or options:
            raise Untraceable
        dtype = function(*(np.ones(1, each.dtype) if isinstance(each, Tile) else each for each in arguments)).dtype
        if function is np.clip:
            values = self._operand(arguments[0], dtype)
            for limit, bound in zip((np.maximum, np.minimum), arguments[1:], strict=True):
                values = values if bound is None else limit(values, self._spread(bound, dtype))
            return values
        mask, *choices = map(self._spread, arguments, (np.dtype(bool), dtype, dtype))
        result = self.program.new_tile(dtype, self.count)
        run_loop(_kernels.choose, self, mask, *map(as_bits, (*choices, result)))
        return result

    def _spread(self, given: Any, dtype: np.dtype[Any]) -> Any:
        operand = self._operand(given, dtype)
        return operand if isinstance(operand, Tile) else filled_by(_kernels.repeat, self, dtype, operand)

    def __pow__(self, exponent: Any) -> Any:
        """Record ``self ** exponent`` as a step, or raise `Untraceable` if NumPy's result might differ.

        For some exponents, NumPy calls ufuncs other than `power`, and its releases differ in which.
        """
        if self.dtype.kind == "b" or operator.pow(np.ones(1, self.dtype), exponent).dtype != self.dtype:
            raise Untraceable
        if exponent == 2:
            return np.square(self)
        if exponent in (-1, 0, 0.5, 1):
            raise Untraceable
        return np.power(self, exponent)


def is_constant(column: Any) -> bool:
    """Return whether a column is a broadcast array, which has one value throughout and takes no memory per entry."""
    return isinstance(column, np.ndarray) and not any(column.strides) and column.size > 0


def as_bits(column: Any) -> Array:
    """View an array, or a `Tile` that stands for one, as unsigned integers, so that one loop serves each item size."""
    array: Array = column.memory if isinstance(column, Tile) else column
    return array.view(f"u{array.itemsize}")


def for_loop(column: Any) -> Any:
    """Return an array contiguous and aligned, as a compiled loop needs it. A placeholder `Tile` is left as it is."""
    if isinstance(column, Tile) or (column.flags.c_contiguous and column.flags.aligned):
        return column
    return column.copy()


def new_column(like: Any, dtype: Any) -> Any:
    """Return an empty vector as long as `like`, or a new `Tile` if `like` is such a placeholder for a column."""
    return like.program.new_tile(dtype, like.count) if isinstance(like, Tile) else np.empty(len(like), dtype)


def run_loop(loop: Any, like: Any, *arguments: Any) -> None:
    """Call a compiled `loop` with the number of entries in `like`, followed by the `arguments`.

    If `like` is a tile and not an array, the call is recorded as a step of its program, and runs later.
    """
    if isinstance(like, Tile):
        like.program.steps.append(like.program.step_of(loop, like.count, *arguments))
    else:
        loop(np.array([len(like)], np.int64), *arguments)


def filled_by(loop: Callable[..., None], like: Any, dtype: Any, *arguments: Any) -> Any:
    """Return a new column as long as `like`, filled by the compiled `loop`, which gets it as its last argument."""
    run_loop(loop, like, *arguments, result := new_column(like, dtype))
    return result
