"""Compiled loops that convert between coordinates and keys.

Every operand is cast to uint64 first, because numba, like NumPy, makes a float of uint64 + int64.
"""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import high_product, inline, kernel

_TILE = 512  # This many rows stay in the first-level cache while each axis is visited.


@kernel
def extend(keys: Array, coords: Array, sizes: Array) -> bool:
    """Add further axes to row-major `keys` in place, as ``key * size + index`` for each column of `coords`.

    `sizes` has the sizes of those axes. Return False if a coordinate is out of range.
    """
    valid = True
    for start in range(0, len(keys), _TILE):
        tile = keys[start : start + _TILE]
        for axis in range(coords.shape[1]):
            size = sizes[axis]
            column = coords[start : start + _TILE, axis]
            for i in range(len(tile)):
                index = uint64(column[i])
                valid &= index < size
                tile[i] = uint64(tile[i]) * size + index
    return valid


@kernel
def extend_by_one(keys: Array, indices: Array, size: uint64) -> bool:
    """Add an axis to row-major `keys` in place, as ``key * size + index``. Return False if an index is out of range.

    `indices` must be contiguous.
    """
    valid = True
    for i in range(len(keys)):
        valid &= uint64(indices[i]) < size  # type: ignore[assignment]
        keys[i] = uint64(keys[i]) * size + uint64(indices[i])
    return valid


@kernel
def encode_flat(keys: Array, width: Any, coords: Array, sizes: tuple[uint64, ...], narrow: int) -> bool:
    """Write the row-major key of each point to `keys`. Return False if a coordinate is out of range.

    `coords` is flattened, with a row for each point, and `sizes` is the shape. A key has ``len(width)`` words, one or
    two, and the first `narrow` axes fit one word. It is compiled for each number of axes, which unrolls the inner loop.
    """
    valid = True
    for i in range(len(keys) // len(width)):
        high = low = uint64(0)
        for axis in range(len(sizes)):
            index, size = uint64(coords[uint64(i * len(sizes) + axis)]), sizes[axis]
            valid &= index < size  # type: ignore[assignment]
            if len(width) > 1 and axis >= narrow:
                high = high * size + high_product(low, size) + uint64(low * size + index < index)
            low = low * size + index
        if len(width) > 1:
            keys[uint64(2 * i)] = high
        keys[uint64((i + 1) * len(width) - 1)] = low
    return valid


@kernel
def extend_wide(keys: Array, width: Any, coords: Array, sizes: Array) -> bool:
    """Add further axes to keys of ``len(width)`` words in place, as ``key * size + index`` for each column of `coords`.

    `keys` is flattened. Return False if a coordinate is out of range.
    """
    valid = True
    for start in range(0, len(coords), _TILE):
        tile = keys[start * len(width) :]
        for axis in range(coords.shape[1]):
            size = sizes[axis]
            column = coords[start : start + _TILE, axis]
            for i in range(len(column)):
                carry = uint64(column[uint64(i)])
                valid &= carry < size
                for word in range(len(width) - 1, -1, -1):
                    old = tile[uint64(i * len(width) + word)]
                    low = old * size + carry
                    carry = high_product(old, size) + uint64(low < carry)
                    tile[uint64(i * len(width) + word)] = low
    return valid


@inline
def _divide(value: uint64, size: uint64, inverse: uint64) -> tuple[uint64, uint64]:
    """Return ``divmod(value, size)``, by multiplying with `inverse`, which must be ``(2**64 - 1) // size``.

    The first estimate of the quotient is at most one too low.
    """
    quotient = high_product(value, inverse)
    rest = value - quotient * size
    short = uint64(rest >= size)
    return quotient + short, rest - short * size


@kernel
def split(keys: Array, sizes: Array, inverses: Array, coords: Array) -> None:
    """Decode row-major `keys` of the shape `sizes` into the rows of `coords`.

    `inverses` must be ``(2**64 - 1) // sizes``.
    """
    buffer = np.empty(_TILE, uint64)
    for start in range(0, len(keys), _TILE):
        tile = keys[start : start + _TILE]
        out = coords[start : start + _TILE]
        for i in range(len(tile)):
            buffer[i] = tile[i]
        for axis in range(len(sizes) - 1, 0, -1):
            size, inverse = sizes[axis], inverses[axis]
            for i in range(len(tile)):
                buffer[i], out[i, axis] = _divide(buffer[i], size, inverse)
        for i in range(len(tile)):
            out[i, 0] = buffer[i]


@inline
def _divide_pair(high: uint64, low: uint64, size: uint64, shift: uint64, inverse: uint64) -> tuple[uint64, uint64]:
    """Return the quotient and remainder of the 128-bit number (`high`, `low`) by `size`, given high < size < 2**63.

    This is Möller and Granlund's division by a reciprocal. `inverse` is that of ``size << shift``, whose top bit is
    set.
    """
    divisor = size << shift
    upper = (high << shift) | (low >> (uint64(64) - shift))
    lower = low << shift
    fraction = inverse * upper + lower
    quotient = high_product(inverse, upper) + upper + uint64(fraction < lower) + uint64(1)
    rest = lower - quotient * divisor
    over = uint64(rest > fraction)
    quotient -= over
    rest += over * divisor
    if rest >= divisor:
        quotient += uint64(1)
        rest -= divisor
    return quotient, rest >> shift


@inline
def _split_half(half: uint64, axes: tuple[uint64, ...], coords: Array, first: int) -> None:
    """Write the coordinates of a key below 2**63, from ``coords[first]`` on.

    `axes` has three numbers for each axis: its size, its inverse, and the shift that goes with that.
    """
    for axis in range(len(axes) // 3 - 1, 0, -1):
        quotient = high_product(half + half, axes[3 * axis + 1]) >> axes[3 * axis + 2]
        coords[uint64(first + axis)], half = half - quotient * axes[3 * axis], quotient
    coords[uint64(first)] = half


@kernel
def split_flat(keys: Array, axes: tuple[uint64, ...], coords: Array) -> None:
    """Decode row-major keys below 2**63 into `coords`, which is flattened and has a row for each key.

    `axes` has three numbers for each axis: its size, and an inverse and a shift that divide by it.
    """
    for i in range(len(keys)):
        _split_half(uint64(keys[i]), axes, coords, i * (len(axes) // 3))


@kernel
def split_pairs(
    keys: Array, halves: tuple[uint64, ...], front: tuple[uint64, ...], back: tuple[uint64, ...], coords: Array
) -> None:
    """Decode row-major keys of two words into `coords`, which is flattened and has a row for each key.

    Each key is first divided into a number for the leading axes and one for the rest, with the constants in `halves`.
    `front` and `back` have the constants that decode those two numbers. `KeySpace._halves` makes all three.
    """
    cells, dropped, inverse, shift = halves
    cut, ndim = len(front) // 3, (len(front) + len(back)) // 3
    for i in range(len(keys) // 2):
        high, low = keys[uint64(2 * i)], keys[uint64(2 * i + 1)]
        quotient = high_product((high << (uint64(64) - dropped)) | (low >> dropped), inverse) >> shift
        rest = low - quotient * cells
        _split_half(quotient + uint64(rest >= cells), front, coords, i * ndim)
        _split_half(min(rest, rest - cells), back, coords, i * ndim + cut)


@kernel
def split_wide(
    keys: Array, sizes: Array, inverses: Array, shifts: Array, reciprocals: Array, used: Array, coords: Array
) -> None:
    """Decode row-major keys of several words, for the shape `sizes`, into the rows of `coords`.

    `inverses`, `shifts` and `reciprocals` turn division by each size into multiplication. ``used[axis]`` is the words
    that the axes up to and including `axis` need.
    """
    words = keys.shape[1]
    buffer = np.empty((words, _TILE), uint64)
    rests = np.empty(_TILE, uint64)
    for start in range(0, len(keys), _TILE):
        tile, out = keys[start : start + _TILE], coords[start : start + _TILE]
        for word in range(words):
            line = buffer[word]
            for i in range(len(tile)):
                line[i] = tile[i, word]
        for axis in range(len(sizes) - 1, 0, -1):
            size, inverse, shift, reciprocal = sizes[axis], inverses[axis], shifts[axis], reciprocals[axis]
            line = buffer[words - used[axis]]
            for i in range(len(tile)):
                line[i], rests[i] = _divide(line[i], size, inverse)
            for word in range(words - used[axis] + 1, words):
                line = buffer[word]
                for i in range(len(tile)):
                    line[i], rests[i] = _divide_pair(rests[i], line[i], size, shift, reciprocal)
            for i in range(len(tile)):
                out[i, axis] = rests[i]
        line = buffer[words - 1]
        for i in range(len(tile)):
            out[i, 0] = line[i]
