"""Finding the C loops of NumPy's ufuncs, so that a tile program computes exactly what NumPy computes.

A ufunc lists its loops in `PyUFuncObject`, a structure of NumPy's documented C API.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np


class _Ufunc(ctypes.Structure):
    """The first members of a `PyUFuncObject`, after those that every Python object has."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")],
        *[(name, ctypes.POINTER(ctypes.c_void_p)) for name in ("functions", "data")],
        ("ntypes", ctypes.c_int),
    )


@functools.cache
def _loops(ufunc: np.ufunc) -> dict[str, tuple[int, int]]:
    if getattr(np, ufunc.__name__, None) is not ufunc or ufunc.nout != 1 or ufunc.signature:
        return {}
    found = _Ufunc.from_address(id(ufunc) + object.__basicsize__)
    if (found.nin, found.nout, found.nargs, found.ntypes) != (ufunc.nin, ufunc.nout, ufunc.nargs, ufunc.ntypes):
        return {}
    return {
        types.replace("->", ""): (found.functions[number], (found.data[number] or 0) if found.data else 0)
        for number, types in reversed(list(enumerate(ufunc.types)))
        if found.functions and found.functions[number]
    }


def numpy_loop(ufunc: np.ufunc, dtypes: Sequence[np.dtype[Any]]) -> tuple[int, int] | None:
    """Return the addresses of NumPy's C function for a ufunc on `dtypes`, and of the extra data that it is called with.

    `dtypes` has the types of the inputs and then of the output. Return None if there is no such function, or if it may
    raise a Python exception. The function's arguments point to the addresses of the arrays, to their length, to their
    strides and to that data.
    """
    if ufunc is np.power and dtypes[-1].kind != "f":  # It raises a Python exception for a negative exponent.
        return None
    return _loops(ufunc).get("".join(dtype.char for dtype in dtypes))
