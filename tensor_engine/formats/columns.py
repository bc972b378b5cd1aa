"""Which columns of a table in a file are coordinates, and which hold the value."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.errors import CoordinateError
from tensor_engine.formats.entries import FileCoordinateError
from tensor_engine.keys.space import MAX_AXES
from tensor_engine.streams import choose_columns

#: As the value's column: the last one that is not a coordinate.
LAST = ...
_VALUE_NAMES = ("value", "values", "val", "count")


def folded(name: Any) -> Any:
    return name.strip().casefold() if isinstance(name, str) else name


def _as_spelled(names: Sequence[Any], column: Any) -> Any:
    """The name that differs from `column` only in letter case and padding, if there is no exact one."""
    if column in names or not isinstance(column, str):
        return column
    return next((name for name in names if folded(name) == folded(column)), column)


def _complex_pair(names: Sequence[Any], stem: Any) -> list[int]:
    """The columns `stem`_real and `stem`_imag, if both are there."""
    known, parts = list(map(folded, names)), [f"{folded(stem)}_real", f"{folded(stem)}_imag"]
    return [known.index(part) for part in parts] if all(part in known for part in parts) else []


def pick_columns(
    names: Sequence[Any],
    columns: Sequence[Any] | None,
    value: Any,
    ndim: int | None,
    label: str,
    ignored: Sequence[int] = (),
) -> tuple[list[int], list[int]]:
    """The positions of the coordinates, and of the value: none, one, or a real and an imaginary part.

    The `ignored` positions are used only if they are asked for.
    """

    def positions(wanted: Sequence[Any]) -> list[int]:
        try:
            return choose_columns(names, [_as_spelled(names, column) for column in wanted], None, None, label)
        except CoordinateError as error:
            raise FileCoordinateError(str(error)) from None

    axes = None if columns is None else positions(columns)
    rest = [i for i in range(len(names)) if i not in ignored and i not in (axes or ())]
    if value is None:
        values = []
    elif value is not LAST:
        values = ([] if _as_spelled(names, value) in names else _complex_pair(names, value)) or positions([value])
    elif not rest or (len(rest) > 1 and any(axis > rest[-1] for axis in axes or ())):
        raise FileCoordinateError(f"It is not clear which column of {label} is the value. Name it with value_column=.")
    else:
        last = folded(str(names[rest[-1]]))
        values = (last.endswith("_imag") and _complex_pair(names, last.removesuffix("_imag"))) or rest[-1:]
        others = [names[i] for i in rest[:-1] if folded(names[i]) in _VALUE_NAMES]
        if others and columns is None and last not in _VALUE_NAMES:
            raise FileCoordinateError(
                f"The last column of {label} would be the value, but another is named {others[0]!r}. "
                "Say which it is with value_column=."
            )
    axes = [i for i in rest if i not in values] if axes is None else axes
    if ndim is not None and len(axes) != ndim:
        listing = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
        raise FileCoordinateError(
            f"{ndim} axes are indexed, but {len(axes)} columns of {label} would be coordinates. "
            f"Pick one column per axis with columns= from {listing}."
        )
    if not 1 <= len(axes) <= MAX_AXES:
        raise FileCoordinateError(
            f"{len(axes)} columns of {label} would be coordinates, but a tensor has 1 to {MAX_AXES} axes. "
            "Give a row per entry, with its coordinates and then its value, or pick them with columns=."
        )
    return axes, values


def column_names(ndim: int, dtype: np.dtype[Any]) -> list[str]:
    """Those that a tensor is written with."""
    return [f"dim_{axis}" for axis in range(ndim)] + (["value_real", "value_imag"] if dtype.kind == "c" else ["value"])
