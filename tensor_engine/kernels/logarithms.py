"""Logarithms and exponentials of float32 and float64 in vector instructions. Their errors are about one last place.

`base` points to five constants of the base b: log_b(2) as a high and a low part, 1 / ln(b) likewise, and ln(b). The
last half of a high part's digits are zero, so that its products with other short numbers are exact.
"""

import math
from typing import Any

import numpy as np

from tensor_engine.kernels.loops import Loop, Pointer, after, element_bytes
from tensor_engine.kernels.vectors import Memory, Vector, vector_code

_BYTES = 64  # of a vector; two registers of AVX2 give the processor work while it waits for a result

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
        """Return 2 to the power of integers for which that is a normal float."""
        return (((exponent + self.rounder).bits() << self.digits) + self.bits(1)).floats()

    def inverse_power_of_two(self, exponent: Vector) -> Vector:
        """Return 2 to the power of minus some integers, or a negligible number where they are huge."""
        return self.power_of_two(0 - exponent.where(exponent > self.bias - 1, self.bias - 1))


@vector_code
def _logarithms(values: Memory, base: Memory, one: Any, out: Memory, count: Any) -> None:
    form, x = _Format(values.size), values.load(8 * _BYTES // values.size, count)
    two_high, two_low, scale_high, scale_low = (x.like(base[i]) for i in range(4))
    u, adds_one = x + one, x.like(one) > 0
    # u is 2**k * (1 + f), with 1 + f between the roots of 1/2 and 2. Then ln(1 + f) has a short series in s.
    is_tiny, root_of_half = u < 2.0 ** (1 - form.bias), form.bits(0.5**0.5)
    shifted = u.where(is_tiny, u * 2.0**form.digits).bits() + (form.bits(1) - root_of_half)
    k = ((shifted >> form.digits) + form.bits(form.rounder)).floats() - (form.rounder + form.bias)
    f = (((shifted & 2**form.digits - 1) + root_of_half).floats() - 1).where(adds_one & k.equals(0), x)
    s = f / (f + 2)
    half_square = 0.5 * f * f
    series = (s * s).polynomial(_LOGARITHM_SERIES[x.size]).times_plus(s * s, half_square)
    # This is what adding one rounded away, divided by u. The inverse of 1 + f is close to 1 - 2s.
    lost = ((x - (u - one)) * form.inverse_power_of_two(k) * s.times_plus(-2, 1)).where(k.equals(0), 0)
    k = k.where(is_tiny, k - form.digits)
    high = ((f - half_square).bits() & -(2 ** (form.digits // 2 + 1))).floats()
    low = (f - high) - half_square + s.times_plus(series, lost)
    whole, fraction = k * two_high, high * scale_high
    leading = whole + fraction
    rest = low.times_plus(scale_high, (low + high).times_plus(scale_low, k * two_low))
    result = leading + (((whole - leading) + fraction) + rest)
    special = u.where(u < 0, np.nan).where(u.equals(0), -np.inf)
    out.store(special.where((u > 0) & (u < np.inf), result).where(adds_one & x.equals(0), x), count)


@vector_code
def _exponentials(values: Memory, base: Memory, one: Any, out: Memory, count: Any) -> None:
    form, given = _Format(values.size), values.load(8 * _BYTES // values.size, count)
    two_high, two_low, natural = (given.like(base[i]) for i in (0, 1, 4))
    subtracts_one, greatest = given.like(one) > 0, two_high * (form.bias + form.digits + 8)
    least = (0 - greatest).where(subtracts_one, two_high * -(form.digits + 4))
    x = given.where(given < least, least).where(given > greatest, greatest)
    # The result is 2**k * exp(r + error), where r is at most half of ln(2) in size.
    k = x.times_plus(x.like(1) / (two_high + two_low), form.rounder) - form.rounder
    high, low = (x - k * two_high) * natural, k * two_low * natural
    r = high - low
    first = 1 - form.inverse_power_of_two(k).where(given.like(one).equals(0), 0)
    leading = first + r
    errors = ((high - r) - low).times_plus(r + 1, (first - leading) + r)
    result = leading + r.polynomial(_EXPONENTIAL_SERIES[x.size]).times_plus(r * r, errors)
    # The power of two is applied in two halves, each of which is a normal number.
    half = k.times_plus(0.5, form.rounder) - form.rounder
    result = result * form.power_of_two(half) * form.power_of_two(k - half)
    out.store(result.where(subtracts_one & given.equals(0), given), count)


@Loop
def logarithm(count: Pointer, values: Pointer, base: Pointer, adds_one: int, out: Pointer) -> None:
    """Write the logarithm of each value, or of one more than it."""
    length = count[0]
    for i in range(0, length, _BYTES // element_bytes(out)):
        _logarithms((after(values, i), base, float(adds_one), after(out, i), length - i))


@Loop
def exponential(count: Pointer, values: Pointer, base: Pointer, subtracts_one: int, out: Pointer) -> None:
    """Write the base to the power of each value, or one less than that."""
    length = count[0]
    for i in range(0, length, _BYTES // element_bytes(out)):
        _exponentials((after(values, i), base, float(subtracts_one), after(out, i), length - i))
