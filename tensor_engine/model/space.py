"""Key spaces, which convert between the coordinates of a shape and its keys."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.keys import flat_rows, to_keys

MAX_AXES = 32
MAX_AXIS_SIZE = 2**63 - 1
_UNROLLED = 4  # Each number of axes up to this has kernels of its own.

_kernels = LazyModule("tensor_engine.kernels.space")


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Check a caller's shape, and return it as a tuple of Python ints."""
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be integers, one per axis, such as (100, 200); got {shape!r}.") from None
    if not 1 <= len(sizes) <= MAX_AXES:
        raise ValueError(f"shape must have 1 to {MAX_AXES} axes; got {len(sizes)}.")
    for axis, size in enumerate(sizes):
        if not 0 <= size <= MAX_AXIS_SIZE:
            raise ValueError(f"Axis {axis} of the shape is {size}; an axis holds 0 to 2**63 - 1 cells.")
    return sizes


def _words(cells: int) -> int:
    return max(1, -(-(cells - 1).bit_length() // 64))


def _as_matrix(group: Array) -> Array:
    matrix = group[:, None] if group.ndim == 1 else group.view()
    matrix.flags.writeable = False  # With read-only input, one compiled version serves all callers.
    return matrix


class KeySpace:
    """Turns the coordinates of a shape into row-major offsets, in the narrowest type that holds them."""

    def __init__(self, shape: Iterable[int]) -> None:
        self.shape = tuple(shape)
        if max(self.shape, default=0) > MAX_AXIS_SIZE:
            raise ValueError(f"The shape {self.shape} is too large; an axis holds 0 to 2**63 - 1 cells.")
        self.ndim = len(self.shape)
        self.cells = math.prod(self.shape)
        self.words = _words(self.cells)
        self.dtype: np.dtype[Any] = np.dtype(np.uint32 if self.cells <= 2**32 else np.uint64)
        self.key_shape = (self.words,) if self.words > 1 else ()
        self.key_bytes = self.words * self.dtype.itemsize
        self._sizes = np.array(self.shape, np.uint64)
        self._is_unrolled = self.ndim <= _UNROLLED and self.words <= 2

    def __reduce__(self) -> tuple[Any, ...]:
        return KeySpace, (self.shape,)

    def try_encode(self, groups: Sequence[Array]) -> Array | None:
        """Return the keys of int64 or int32 coordinates, or None if one is out of range.

        `groups` hold the axes in order: a 2-D array has several of them and a 1-D array has one.
        """
        shape, matrices = (len(groups[0]), *self.key_shape), list(map(_as_matrix, groups))
        if matrices[0].shape[1] == self.ndim and matrices[0].flags.c_contiguous and self._is_unrolled:
            keys, coords = np.empty(shape, self.dtype), matrices[0].reshape(-1)
            return keys if _kernels.encode_flat(*flat_rows(keys), coords, tuple(self._sizes), self._narrow) else None
        keys, axis = np.zeros(shape, self.dtype), 0
        for columns in matrices:
            sizes = self._sizes[axis : axis + columns.shape[1]]
            if self.key_shape:
                valid = _kernels.extend_wide(*flat_rows(keys), columns, sizes)
            elif columns.flags.c_contiguous and len(sizes) == 1:
                valid = _kernels.extend_by_one(keys, columns.reshape(-1), sizes[0])
            else:
                valid = _kernels.extend(keys, columns, sizes)
            if not valid:
                return None
            axis += columns.shape[1]
        return keys

    def encode(self, *groups: Array) -> Array:
        """Return the keys of coordinates that are known to be in range. `groups` are as for `try_encode`."""
        keys = self.try_encode(groups)
        assert keys is not None
        return keys

    def decode(self, keys: Array, *, by_axis: bool = False) -> Array:
        """Return the coordinates of keys as a new int64 array of shape ``(n, ndim)``, or ``(ndim, n)`` if `by_axis`."""
        coords = np.empty((self.ndim, len(keys)) if by_axis else (len(keys), self.ndim), np.int64)
        if self.ndim == 1:
            coords.reshape(-1)[:] = keys
        elif len(keys) and self._is_unrolled and self.cells <= 2**63 and not by_axis:
            _kernels.split_flat(np.ascontiguousarray(keys), self._inverses, coords.reshape(-1))
        elif len(keys) and self._halves and not by_axis:
            _kernels.split_pairs(np.ascontiguousarray(keys).reshape(-1), *self._halves, coords.reshape(-1))
        elif len(keys):
            split = _kernels.split_wide if self.key_shape else _kernels.split
            split(np.ascontiguousarray(keys), self._sizes, *self._divisors, coords.T if by_axis else coords)
        return coords

    def offset(self, point: Iterable[int]) -> int:
        key = 0
        for index, size in zip(point, self.shape, strict=True):
            key = key * size + index
        return key

    def point(self, key: int) -> tuple[int, ...]:
        point = []
        for size in self.shape[:0:-1]:
            key, index = divmod(key, size)
            point.append(index)
        return (key, *reversed(point))

    def array(self, keys: Sequence[int]) -> Array:
        """Return Python ints as a key array of this space."""
        return to_keys(keys, self.words).astype(self.dtype).reshape(-1, *self.key_shape)

    @cached_property
    def _narrow(self) -> int:
        """The largest number of leading axes whose cells can all be numbered by one 64-bit integer."""
        return sum(cells <= 2**64 for cells in itertools.accumulate(self.shape, operator.mul))

    @cached_property
    def _inverses(self) -> tuple[np.uint64, ...]:
        """Constants that divide a key below 2**63 exactly by each axis's size, with a product and a shift.

        Each axis has three numbers: its size, its rounded-up inverse, and the shift.
        """
        logs = [(size - 1).bit_length() for size in self.shape]
        axes = [(size, -(-(2 ** (63 + n)) // size), n) for size, n in zip(self.shape, logs, strict=True)]
        return tuple(np.array(axes, np.uint64).flat)

    @cached_property
    def _halves(self) -> tuple[Any, ...] | None:
        """Constants for decoding keys of two words quickly, by cutting each into two numbers below 2**63.

        They are those for the cut, and the `_inverses` of the axes before it and after it. If no axis gives such a cut,
        this is None. The leading 63 bits of a key, times a rounded-down inverse, give a front half that is at most one
        too low.
        """
        dropped = (self.cells - 1).bit_length() - 63
        for cut in range(1, self.ndim) if self.words == 2 and self._is_unrolled else ():
            cells = math.prod(self.shape[cut:])
            if cells < 2**63 and (shift := cells.bit_length() - 1 - dropped) > 0:
                halves = cells, dropped, (2 ** (64 + dropped + shift) - 1) // cells, shift
                return tuple(map(np.uint64, halves)), self._inverses[: 3 * cut], self._inverses[3 * cut :]
        return None

    @cached_property
    def _divisors(self) -> tuple[Array, ...]:
        """Constants that turn division by each axis size into multiplication."""
        inverses = np.array([(2**64 - 1) // size for size in self.shape], np.uint64)
        if not self.key_shape:
            return (inverses,)
        shifts = [64 - size.bit_length() for size in self.shape]
        reciprocals = [(2**128 - 1) // (size << n) - 2**64 for size, n in zip(self.shape, shifts, strict=True)]
        used = [_words(cells) for cells in itertools.accumulate(self.shape, operator.mul)]
        return inverses, np.array(shifts, np.uint64), np.array(reciprocals, np.uint64), np.array(used, np.int64)
