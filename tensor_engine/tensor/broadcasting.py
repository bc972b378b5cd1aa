"""Checks that broadcasting lays each operand along its own axes, and says how to move one that lies elsewhere."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tensor_engine.labels import AxisList
from tensor_engine.model import broadcast_shapes
from tensor_engine.tensor import labelled


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    names: tuple[str | None, ...]


def _described(operand: Any, shape: tuple[int, ...]) -> _Operand:
    axes = getattr(operand, "_axes", None)
    return _Operand(shape, tuple(axis.name for axis in axes) if isinstance(axes, tuple) else (None,) * len(shape))


def _is_given(name: str | None) -> bool:
    return name is not None and not re.fullmatch(r"dim_\d+", name)


def _index(places: Collection[int], ndim: int) -> str:
    """Return the text of the index that puts an operand's axes at `places` among `ndim` axes."""
    return f"x[{', '.join(':' if place in places else 'None' for place in range(ndim))}]"


def _cure(places: Sequence[int] | None, ndim: int) -> str:
    how = _index(places, ndim) if places else "None for each axis that it lacks, after a transpose to the same order"
    return f"If the operand with fewer axes, x, comes from a reduction, give that keepdims=True. Or index x with {how}."


def _check_names(short: _Operand, long: _Operand, can_go_by_position: bool) -> None:
    """Raise ValueError if broadcasting would line up a named axis of `short` with the wrong axis of `long`.

    `short` is the operand with fewer axes. An axis is wrong if `long` has that name on another one. Axes of length 1
    are not checked. `can_go_by_position` says that the operation would otherwise succeed, and then only pairs of axes
    that both have a name other than a default such as ``dim_0`` are checked.
    """
    ndim, start = len(long.shape), len(long.shape) - len(short.shape)
    for name, size, other in zip(short.names, short.shape, long.names[start:], strict=True):
        counts = name is not None and (not can_go_by_position or (_is_given(name) and _is_given(other)))
        if counts and size != 1 and name != other and name in long.names:
            places = [long.names.index(each) for each in short.names if each is not None and each in long.names]
            is_in_order = len(places) == len(short.names) and places == sorted(places)
            by_position = f" If you do mean the last axes, write {_index(range(start, ndim), ndim)}."
            raise ValueError(
                f"The axis {name!r} of one operand would be laid along {repr(other) if other else 'another axis'} of "
                "the other, because operands are matched from their last axes, as in NumPy, and not by name. "
                f"{_cure(places if is_in_order else None, ndim)}{by_position * can_go_by_position}"
            ) from None


def _check_sizes(short: _Operand, long: _Operand) -> None:
    """Raise with advice if the operand `short` does not fit the last axes of `long`, but would fit others."""
    if all(1 in sizes or sizes[0] == sizes[1] for sizes in zip(short.shape[::-1], long.shape[::-1], strict=False)):
        return
    rest = enumerate(long.shape)
    places = [next((place for place, other in rest if other == size), -1) for size in short.shape]
    if -1 not in places:
        raise ValueError(
            f"The shapes {long.shape} and {short.shape} cannot be broadcast together, because they are matched from "
            f"their last axes. {_cure(places, len(long.shape))}"
        ) from None


def broadcast_axes(operands: Sequence[Any], converted: Sequence[Any], memory: int) -> AxisList:
    """Check that elementwise operands broadcast as their names suggest, and return the result's names and labels.

    The returned axes are the last ones of the result, as many as the labelled operands have. `converted` has each
    operand as a node, a source or a constant.
    """
    shapes = [tuple(getattr(each, "shape", ())) for each in converted]
    pairs = [
        (short, long)
        for short, long in itertools.permutations(map(_described, operands, shapes), 2)
        if 0 < len(short.shape) < len(long.shape)
    ]
    try:
        axes = labelled.elementwise_axes(operands, memory)
        broadcast_shapes(*shapes)
    except ValueError:
        for short, long in pairs:
            _check_names(short, long, can_go_by_position=False)
            _check_sizes(short, long)
        raise
    for short, long in pairs:
        _check_names(short, long, can_go_by_position=True)
    return axes
