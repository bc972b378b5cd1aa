"""Choosing which columns of a table in a file are coordinates, and which hold the value."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.errors import CoordinateError, FileCoordinateError
from tensor_engine.model import MAX_AXES
from tensor_engine.tables.headers import objection
from tensor_engine.tables.names import as_spelled, choose_columns, folded, listed, match_dims

#: As the value column, this stands for the last column that is not a coordinate.
LAST = ...


def _complex_pair(names: Sequence[Any], stem: Any) -> list[int]:
    """Return the positions of the columns `stem`_real and `stem`_imag, or an empty list unless both are there."""
    known, components = list(map(folded, names)), [f"{folded(stem)}_real", f"{folded(stem)}_imag"]
    return (
        [known.index(component) for component in components]
        if all(component in known for component in components)
        else []
    )


def _check_last(names: Sequence[Any], has_axes: bool, label: str) -> None:
    """Raise if the column `names` of a table suggest that the last column is not the value.

    `has_axes` says that the coordinate columns have been picked, and are not among `names`. `label` names the table in
    the message.
    """
    if found := objection(names, has_axes):
        reason, options = found
        advice = ", ".join(f"{option}={setting!r}" for option, setting in options.items())
        effect = "to count each row as 1" if options["value_column"] is False else "if that column is the value"
        raise FileCoordinateError(
            f"The last column of {label} would be the value, but {reason}. Give {advice} {effect}. "
            "If the last column is the value after all, name it in that option."
        )


def pick_columns(
    names: Sequence[Any],
    columns: Sequence[Any] | None,
    value: Any,
    ndim: int | None,
    label: str,
    ignored: Sequence[int] = (),
    dims: Sequence[str] | None = None,
    leading: Sequence[int] = (),
    trailing: Sequence[int] = (),
) -> tuple[list[int], list[int]]:
    """Choose among a table's column `names`, and return the positions of the coordinates and those of the value.

    The value has no column, one, or two for a real and an imaginary part. `value` is a name or a position, `LAST` for
    the last column that is not a coordinate, or None or False for no value.

    `columns` lists the coordinates. Without it, they are the remaining columns except those at the `ignored` positions,
    with those at `leading` first and those at `trailing` last. `LAST` passes over all three kinds. If there are columns
    with the axis names `dims`, those are taken, in that order.

    Raise FileCoordinateError, naming the table as `label`, if the choice is unclear or does not give `ndim`
    coordinates.
    """

    def positions(wanted: Sequence[Any]) -> list[int]:
        try:
            return choose_columns(names, [as_spelled(names, column) for column in wanted], None, None, label=label)
        except CoordinateError as error:
            raise FileCoordinateError(str(error)) from None

    axes = None if columns is None else positions(columns)
    free = [i for i in range(len(names)) if i not in ignored and i not in (axes or ())]
    rest = [i for i in free if i not in leading and i not in trailing]
    if axes is not None:
        rest = rest or free
    if value is None or value is False or value is np.False_:
        values = []
    elif value is not LAST:
        values = ([] if as_spelled(names, value) in names else _complex_pair(names, value)) or positions([value])
    elif not rest or (len(rest) > 1 and any(axis > rest[-1] for axis in axes or ())):
        raise FileCoordinateError(
            f"It is not clear which column of {label} is the value. Name it with value_column=, or count each row "
            "as 1 with value_column=False."
        )
    else:
        last = folded(str(names[rest[-1]]))
        values = (last.endswith("_imag") and _complex_pair(names, last.removesuffix("_imag"))) or rest[-1:]
        before = [i for i in (*leading, *trailing) if i in free and axes is None]
        _check_last([names[i] for i in (*before, *rest)], axes is not None, label)
    if axes is None:
        try:
            unused = [i for i in (*leading, *rest, *trailing) if i in free and i not in values]
            axes = match_dims(names, unused, dims, label)
        except CoordinateError as error:
            raise FileCoordinateError(str(error)) from None
    if ndim is not None and len(axes) != ndim:
        no_value = value is LAST and columns is None and len(free) == ndim
        raise FileCoordinateError(
            f"{ndim} axes are indexed, but {len(axes)} columns of {label} would be coordinates. "
            + "If no column is a value, give value_column=False. " * no_value
            + f"Pick one column per axis with columns= from {listed(names)}."
        )
    if not 1 <= len(axes) <= MAX_AXES:
        raise FileCoordinateError(
            f"{len(axes)} columns of {label} would be coordinates, but a tensor has 1 to {MAX_AXES} axes. "
            "Give a row per entry, with its coordinates and then its value, or pick them with columns=."
        )
    return axes, values


def column_names(ndim: int, dtype: np.dtype[Any]) -> list[str]:
    """Return the names of the columns that a tensor is written with: one for each axis, and then the value's."""
    return [f"dim_{axis}" for axis in range(ndim)] + (["value_real", "value_imag"] if dtype.kind == "c" else ["value"])
