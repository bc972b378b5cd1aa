"""Comparing values and changing their type."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensor_engine.kernels import Array


def differs(values: Array, fill: Any) -> Array:
    """Return a mask of the values that differ from `fill`. NaN counts as equal to NaN."""
    return values != fill if fill == fill else values == values


def cast_values(dtype: np.dtype[Any], values: Array) -> Array:
    """Convert values to `dtype` as `astype` does, but drop imaginary parts without a warning."""
    return (values.real if dtype.kind not in "bc" else values).astype(dtype)


def fill_of(value: Any, dtype: np.dtype[Any]) -> np.generic:
    given = np.asarray(value)
    if given.ndim or given.dtype.kind not in "biufc":
        raise TypeError(f"fill_value must be one number; got {value!r}.")
    if dtype.kind == "b" and given not in (0, 1):
        raise ValueError(
            f"fill_value is {value}, which bool cannot hold. Make the values numbers, with dtype= or astype."
        )
    return checked_cast(given.reshape(1), dtype, lambda _: "fill_value")[0]


def checked_cast(values: Array, dtype: np.dtype[Any], subject: Callable[[int], str]) -> Array:
    """Convert `values` to `dtype`, and raise if one would wrap around, or lose a fraction or an imaginary part.

    Conversion to a float type may round or overflow to infinity, and conversion to bool never raises. `subject` takes a
    position, and returns the words that name the value there in the error.
    """
    if values.dtype == dtype:
        return values

    def refuse(wrong: Array, error: type[Exception], wider: str) -> None:
        if wrong.any():
            position = int(wrong.argmax())
            raise error(
                f"{subject(position)} is {values[position]}, which {dtype} cannot hold. "
                f"Build the tensor as {wider}, with dtype=, or convert it with astype."
            )

    if values.dtype.kind == "c" and dtype.kind not in "cb":
        refuse(values.imag != 0, ValueError, "a complex type")
        values = values.real
    if dtype.kind in "iu" and not np.can_cast(values.dtype, dtype):
        limits = np.iinfo(dtype)
        if values.dtype.kind == "f":
            exact = values.astype(np.promote_types(values.dtype, np.float64), copy=False)
            refuse(~np.isfinite(exact) | (exact != np.trunc(exact)), ValueError, "a float type")
            refuse((exact < float(limits.min)) | (exact >= float(limits.max + 1)), OverflowError, "a wider type")
        else:
            refuse((values < limits.min) | (values > limits.max), OverflowError, "a wider type")
    with np.errstate(over="ignore"):
        return values.astype(dtype)
