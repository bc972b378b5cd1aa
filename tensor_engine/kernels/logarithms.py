"""Logarithms and exponentials of float32 and float64 in vector instructions. Their errors are about one last place.

`base` points to five constants of the base b: log_b(2) as a high and a low part, 1 / ln(b) likewise, and ln(b). The
last half of a high part's digits are zero, so that its products with other short numbers are exact.
"""

import functools
import math
from typing import Any

import numpy as np

from tensor_engine.kernels.loops import Loop, Pointer, after, element_bytes
from tensor_engine.kernels.vectors import Memory, Vector, fixed, vector_code

_BYTES = 64  # A vector has this many bytes. Two registers of AVX2 give the processor work while it waits for a result.

#: ln((1 + s) / (1 - s)) is 2s plus s times the sum of these with the powers of s squared, from the first on.
_LOGARITHM_SERIES = {size: [2 / (2 * n + 1) for n in range(1, stop)] for size, stop in ((32, 5), (64, 11))}
#: exp(r) is 1 + r plus the sum of these with the powers of r, from the second on.
_EXPONENTIAL_SERIES = {size: [1 / math.factorial(n) for n in range(2, stop)] for size, stop in ((32, 9), (64, 14))}


class _Format:
    """The layout of a float of 32 or 64 bits."""

    def __init__(self, size: int) -> None:
        self._dtype = np.dtype(f"f{size // 8}")
        self.digits, self.bias = int(np.finfo(self._dtype).nmant), int(np.finfo(self._dtype).maxexp) - 1
        #: Adding this rounds a number to an integer, which then lies in the lowest bits.
        self.rounder = 1.5 * 2.0**self.digits

    def bits(self, number: float) -> int:
        return int(np.array(number, self._dtype).view(f"i{self._dtype.itemsize}"))

    def power_of_two(self, exponent: Vector) -> Vector:
        """Return ``2 ** exponent`` for a vector of whole numbers. The results must be normal floats."""
        return (((exponent + self.rounder).bits() << self.digits) + self.bits(1)).floats()

    def inverse_power_of_two(self, exponent: Vector) -> Vector:
        """Return ``2 ** -exponent`` for a vector of whole numbers, but at least the smallest normal float."""
        return self.power_of_two(0 - exponent.where(exponent > self.bias - 1, self.bias - 1))


def _logarithms(x: Vector, base: Memory, is_natural: bool, adds_one: bool) -> Vector:
    form, u = _Format(x.size), x + 1 if adds_one else x
    two_high, two_low, scale_high, scale_low = (x.like(base[i]) for i in range(4))
    # u is 2**k * (1 + f), with 1 + f between the roots of 1/2 and 2. Then ln(1 + f) has a short series in s.
    is_tiny, root_of_half = u < 2.0 ** (1 - form.bias), form.bits(0.5**0.5)
    shifted = (u if adds_one else u.where(is_tiny, u * 2.0**form.digits)).bits() + (form.bits(1) - root_of_half)
    k = ((shifted >> form.digits) + form.bits(form.rounder)).floats() - (form.rounder + form.bias)
    f = ((shifted & 2**form.digits - 1) + root_of_half).floats() - 1
    if adds_one:
        f = f.where(k.equals(0), x)
    else:
        k = k.where(is_tiny, k - form.digits)
    s, half_square = f / (f + 2), 0.5 * f * f
    rest = s * (s * s).polynomial(_LOGARITHM_SERIES[x.size]).times_plus(s * s, half_square)
    if adds_one:  # This is what adding one rounded away, divided by u. The inverse of 1 + f is close to 1 - 2s.
        lost = ((x - (u - 1)) * form.inverse_power_of_two(k)).where(k.equals(0), 0)
        rest = s.times_plus(-2, 1).times_plus(lost, rest)
    if is_natural:
        result = k.times_plus(two_high, f - (half_square - k.times_plus(two_low, rest)))
    else:
        high = ((f - half_square).bits() & -(2 ** (form.digits // 2 + 1))).floats()
        low = (f - high) - half_square + rest
        whole, fraction = k * two_high, high * scale_high
        leading = whole + fraction
        errors = low.times_plus(scale_high, (low + high).times_plus(scale_low, k * two_low))
        result = leading + (((whole - leading) + fraction) + errors)
    special = u.where(u < 0, np.nan).where(u.equals(0), -np.inf)
    return special.where((u > 0) & (u < np.inf), result)


def _exponentials(given: Vector, base: Memory, is_natural: bool, subtracts_one: bool) -> Vector:
    form = _Format(given.size)
    two_high, two_low, natural = given.like(base[0]), given.like(base[1]), 1 if is_natural else base[4]
    greatest = two_high * (form.bias + form.digits + 8)
    least = two_high * -(form.digits + 4) if subtracts_one else 0 - greatest
    x = given.where(given < least, least).where(given > greatest, greatest)
    # The result is 2**k * exp(r + error), where r is at most half of ln(2) in size.
    k = x.times_plus(x.like(1) / (two_high + two_low), form.rounder) - form.rounder
    high, low = (x - k * two_high) * natural, k * two_low * natural
    r = high - low
    first = 1 - form.inverse_power_of_two(k) if subtracts_one else x.like(1)
    leading = first + r
    errors = ((high - r) - low).times_plus(r + 1, (first - leading) + r)
    result = leading + r.polynomial(_EXPONENTIAL_SERIES[x.size]).times_plus(r * r, errors)
    # The power of two is applied in two halves, each of which is a normal number.
    half = k.times_plus(0.5, form.rounder) - form.rounder
    return result * form.power_of_two(half) * form.power_of_two(k - half)


@vector_code
def _compute(
    is_logarithm: bool, is_natural: bool, is_shifted: bool, values: Memory, base: Memory, out: Memory, count: Any
) -> None:
    x = values.load(8 * _BYTES // values.size, count)
    result = (_logarithms if is_logarithm else _exponentials)(x, base, is_natural, is_shifted)
    out.store(result.where(x.equals(0), x) if is_shifted else result, count)  # A zero keeps its sign.


@functools.cache
def loop_of(is_logarithm: bool, is_natural: bool, is_shifted: bool) -> Loop:
    """Return a compiled loop that computes the logarithm of each value, or else the exponential.

    `is_natural` says that the base is e. With `is_shifted`, the loop computes ``log(1 + x)`` or ``exp(x) - 1``.
    """
    kind = fixed(is_logarithm), fixed(is_natural), fixed(is_shifted)

    def loop(count: Pointer, values: Pointer, base: Pointer, out: Pointer) -> None:
        length = count[0]
        for i in range(0, length, _BYTES // element_bytes(out)):
            _compute((kind[0], kind[1], kind[2], after(values, i), base, after(out, i), length - i))

    return Loop(loop, name=f"{'logarithm' if is_logarithm else 'exponential'}_{is_natural:d}{is_shifted:d}")
