"""Checking a caller's coordinates and values, and encoding the coordinates as keys. Errors name the wrong number."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensor_engine.errors import CoordinateError, FormatError
from tensor_engine.model import Array, KeySpace

WIDTH_ADVICE = (
    "Give one row per point, or a tuple with an array per axis; columns= picks a table's columns and axes= a "
    "source's axes."
)


def as_numbers(values: Any) -> Array:
    """Convert a Python sequence to an array, which holds objects if floats might round its large integers.

    Raise CoordinateError if nested sequences differ in length.
    """
    try:
        array = np.asarray(values)
    except ValueError:
        raise CoordinateError("The points differ in length. Give each point one coordinate per axis.") from None
    if array.dtype.kind == "f" and isinstance(values, list | tuple) and (np.abs(array) >= 2**53).any():
        return np.array(values, object)
    return array


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool | complex | np.timedelta64)


def _is_whole(value: Any) -> bool:
    return _is_real(value) and value == value and abs(value) != math.inf and int(value) == value


def _whole(value: Any) -> int:
    """Return a value as an int if it is a whole number from 0 up to the limit of int64, and otherwise -1."""
    return int(value) if _is_whole(value) and 0 <= value < 2**63 else -1


def _as_int64(group: Array) -> Array:
    """Convert coordinates to int64. A value that is missing, or that int64 cannot hold exactly, becomes negative."""
    data = np.asarray(group)
    if data.dtype.kind in "iu":
        whole = data.astype(np.int64, copy=False)
    elif data.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = data.astype(np.int64)
            whole[(whole != data) | (data >= np.float64(2**63))] = -1
    elif data.dtype.kind == "O":
        whole = np.vectorize(_whole, [np.int64])(data)
    else:
        whole = np.full(data.shape, -1)
    if isinstance(group, np.ma.MaskedArray):
        whole = np.where(np.ma.getmaskarray(group), -1, whole)
    return whole


def complaint(value: Any, size: int) -> str:
    """Return the end of a message that says why `value` is not a coordinate on an axis of `size`, and what to do."""
    if value is np.ma.masked or value is None:
        return "is missing. Drop such rows, or fill them in"
    if isinstance(value, bool | np.bool_):
        return f"is {value}, not an integer. To use the points of a mask, pass np.nonzero(mask)"
    if not _is_real(value):
        return f"is {value!r}, not an integer. Convert labels to 0-based positions first"
    if not _is_whole(value):
        return f"is {value}, not a whole number. Round or drop such rows first"
    advice = " and never negative" if value < 0 else "; check them against the shape"
    return f"is {value}, outside an axis of size {size}. Coordinates are 0-based{advice}"


def _check_width(ndim: int, groups: Sequence[Array], where: Callable[[int], str]) -> None:
    width = sum(1 if group.ndim == 1 else group.shape[1] for group in groups)
    if width != ndim:
        raise CoordinateError(f"{where(0)} has {width} coordinates, but {ndim} axes are indexed. {WIDTH_ADVICE}")


def _columns(groups: Sequence[Array]) -> list[Array]:
    return [column for group in groups for column in ([group] if group.ndim == 1 else group.T)]


def signed_columns(
    ndim: int, groups: Sequence[Array], where: Callable[[int], str]
) -> Iterator[tuple[Array, Array, Array]]:
    """Convert points to a column of int64 for each axis, without checking that they lie inside the axes.

    Each array in `groups` holds the coordinates on one or several axes. For each axis, yield the column as it was
    given, the column clipped to int64, and a mask of its missing values. Raise CoordinateError if there are not `ndim`
    columns, or for a value that is neither missing nor whole. `where` describes a row by its number, for the message.
    """
    _check_width(ndim, groups, where)
    for axis, column in enumerate(_columns(groups)):
        data, is_missing, is_wrong = np.asarray(column), np.ma.getmaskarray(column), np.zeros(len(column), bool)
        if data.dtype.kind in "iu":
            cells = (np.minimum(data, 2**63 - 1) if data.dtype == np.uint64 else data).astype(np.int64, copy=False)
        elif data.dtype.kind == "f":
            is_missing, is_wrong = is_missing | np.isnan(data), data != np.trunc(data)
            cells = np.where(is_missing, 0, data.astype(np.float64)).clip(-(2.0**63), 2.0**63 - 1024).astype(np.int64)
        else:
            is_missing = is_missing | [value is None or value != value for value in data]
            is_wrong = ~np.array(list(map(_is_whole, data)))
            cells = np.array([min(max(int(value), -(2**63)), 2**63 - 1) if _is_whole(value) else 0 for value in data])
        if (is_wrong := is_wrong & ~is_missing).any():
            row = int(is_wrong.argmax())
            raise CoordinateError(f"{where(row)}: the coordinate on axis {axis} {complaint(column[row], 0)}.")
        yield column, cells, is_missing


def _is_int32_matrix(group: Array) -> bool:
    is_plain = not isinstance(group, np.ma.MaskedArray) and group.flags.c_contiguous and group.flags.aligned
    return is_plain and group.dtype == np.int32 and group.ndim == 2


def encode(space: KeySpace, groups: Sequence[Array], where: Callable[[int], str]) -> Array:
    """Return the keys of some points, or raise CoordinateError for the first coordinate that is not on its axis.

    Each array in `groups` holds one or several axes. `where` describes a row by its number, for the message.
    """
    _check_width(space.ndim, groups, where)
    # A matrix of int32 is common, and is encoded as it is. Any other type becomes int64, to limit compiled versions.
    whole = [np.asarray(group) if _is_int32_matrix(group) else _as_int64(group) for group in groups]
    if (keys := space.try_encode(whole)) is not None:
        return keys
    coords = np.column_stack(whole)
    row, axis = divmod(int(((coords < 0) | (coords >= space.shape)).argmax()), space.ndim)
    columns = _columns(groups)
    raise CoordinateError(
        f"{where(row)}: the coordinate on axis {axis} {complaint(columns[axis][row], space.shape[axis])}."
    )


def checked_values(values: Array, where: Callable[[int], str]) -> Array:
    if np.ma.is_masked(values):
        row = int(np.ma.getmaskarray(values).argmax())
        raise ValueError(f"{where(row)}: the value is missing. Drop such rows, or fill them in.")
    check_value_type(values.dtype)
    return np.asarray(values)


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def check_value_type(dtype: np.dtype[Any]) -> None:
    if not _is_numeric(dtype):
        raise TypeError(
            f"Values must be booleans, or integers, floats or complex numbers of up to 64 bits; got {dtype}. "
            "Convert them first."
        )


def check_numeric(dtype: np.dtype[Any], what: object) -> None:
    """Raise FormatError unless a tensor's values can have `dtype`. `what` names the array in the message."""
    if not _is_numeric(dtype):
        raise FormatError(f"{what} holds {dtype}, not numbers of up to 64 bits. Convert it first.")
