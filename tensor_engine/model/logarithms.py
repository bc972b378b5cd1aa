"""The engine's own logarithms and exponentials. Without AVX-512, most of NumPy's take one value at a time."""

import decimal
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.tiles import Tile, filled_by, for_loop

_kernels = LazyModule("tensor_engine.kernels.logarithms")

#: Each row tells whether the ufunc is a logarithm, its base if that is not e, whether one is added or subtracted, and
#: the types for which the engine's loop is faster.
_LOOPS: dict[np.ufunc, tuple[bool, int | None, bool, str]] = {
    np.log: (True, None, False, "d"),
    np.log1p: (True, None, True, "fd"),
    np.log2: (True, 2, False, "fd"),
    np.log10: (True, 10, False, "fd"),
    np.exp: (False, None, False, "d"),
    np.exp2: (False, 2, False, "fd"),
    np.expm1: (False, None, True, "fd"),
}


@functools.cache
def _constants(base: int | None, dtype: np.dtype[Any]) -> Array:
    """Return the five constants for logarithms and powers to the `base` b, which is e if it is None.

    They are log_b(2) as a high and a low part, 1 / ln(b) likewise, and ln(b).
    """
    constants: list[float] = []
    mask = -(2 ** (np.finfo(dtype).nmant // 2 + 1))
    with decimal.localcontext(decimal.Context(prec=40)):
        natural = decimal.Decimal(base).ln() if base else decimal.Decimal(1)
        for exact in decimal.Decimal(2).ln() / natural, 1 / natural:
            high = (np.array([float(exact)], dtype).view(f"i{dtype.itemsize}") & mask).view(dtype).item()
            constants += high, float(exact - decimal.Decimal(high))
    return np.array([*constants, float(natural)], dtype)


def _computed(ufunc: np.ufunc, values: Any) -> Any:
    is_logarithm, base, is_shifted, types = _LOOPS[ufunc]
    if (
        not isinstance(values, np.ndarray | Tile)
        or (dtype := ufunc.resolve_dtypes((values.dtype, None))[1]).char not in types
    ):
        return ufunc(values)
    flat = for_loop((values if isinstance(values, Tile) else values.reshape(-1)).astype(dtype, copy=False))
    result = filled_by(
        _kernels.loop_of(is_logarithm, base is None, is_shifted), flat, dtype, flat, _constants(base, dtype)
    )
    return result if isinstance(values, Tile) else result.reshape(values.shape)


def vectorized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the engine's faster SIMD version of a logarithm or exponential ufunc, and any other function as it is.

    Fill values and entries must both go through this, so that equal cells have equal results to the last bit.
    """
    return functools.partial(_computed, function) if isinstance(function, np.ufunc) and function in _LOOPS else function
