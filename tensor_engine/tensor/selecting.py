"""Selects and drops positions by their labels."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from tensor_engine.labels import Selection, as_array, check_room, selection_keys, selections
from tensor_engine.model import Array, Span, complement, normalized
from tensor_engine.plan import relocation, select
from tensor_engine.tensor.shape_methods import ShapeMethods

_T = TypeVar("_T", bound=ShapeMethods)


#: This is the advice for each option of pandas and xarray that selections do not have.
_ABSENT_OPTIONS = {
    "method": "Labels are matched exactly. For the nearest, index with t.labels[dim].get_indexer(labels, method=...).",
    "tolerance": "Labels are matched exactly. Select a range of them with a slice.",
    "drop": "A single label always drops its axis, and a list keeps it.",
    "errors": "Only drop and delete have it. To select the labels that are there, give t.labels[dim].isin(labels).",
    "inplace": "A tensor never changes, so use the one that is returned.",
}


def skips_unknown(errors: str) -> bool:
    if errors not in ("raise", "ignore"):
        raise ValueError(f"errors must be 'raise' or 'ignore'; got {errors!r:.80}.")
    return errors == "ignore"


def _check_named(t: ShapeMethods, indexers: Any, named: Mapping[str, Any]) -> None:
    """Raise if a selection is written in a form that only pandas or xarray accepts."""
    options = {key: named[key] for key in named.keys() - selection_keys(t._axes)}
    if absent := options.keys() & _ABSENT_OPTIONS.keys():
        raise TypeError(f"There is no option {min(absent)}=. {_ABSENT_OPTIONS[min(absent)]}")
    axis = options.get("axis", options.get("dim", "columns" if "columns" in options else 0))
    spelled = [options[key] for key in ("labels", "index", "columns") if key in options]
    if spelled or options.keys() & {"axis", "dim"} or not isinstance(indexers, Mapping | None):
        dim = t.dims[t._axis(axis if axis in t.dims else {"index": 0, "columns": -1}.get(axis, axis))]
        example = (
            f"{(spelled or [indexers])[0]!r:.60}" if spelled or not isinstance(indexers, Mapping | None) else "labels"
        )
        raise TypeError(f"Say which axis the labels are of by its name, as in {{{dim!r}: {example}}}.")


def indexers_of(t: ShapeMethods, indexers: Any, named: Mapping[str, Any]) -> dict[Any, Any]:
    """Merge a selection that was given as the dict `indexers` and as the keywords `named` into one dict by axis.

    Iterators become lists, so that the selection can be read more than once.
    """
    _check_named(t, indexers, named)
    if both := named.keys() & (indexers or {}).keys():
        raise ValueError(f"{min(both)!r} is given both in the dict and by keyword. Give it once.")
    given = {**(indexers or {}), **named}
    return {key: list(wanted) if hasattr(wanted, "__next__") else wanted for key, wanted in given.items()}


def _along(t: ShapeMethods, axis: int, selection: Selection) -> Any:
    before = (slice(None),) * axis
    if isinstance(selection, range):
        stop = None if selection.stop < 0 else selection.stop
        return t[(*before, slice(selection.start, stop, selection.step) if selection else slice(0))]
    if isinstance(selection, int):
        return t[(*before, selection)]
    order = selection.argsort()
    if len(order) >= 2**31 or not np.diff(selection[order]).all():
        return t[(*before, selection)]
    # Without repeats, the entries can be picked in their order and then moved, which needs no join.
    picked = t[(*before, selection[order])]
    axes = [each.taken(selection) if place == axis else each for place, each in enumerate(t._axes)]
    return t._like(relocation(picked._lazy, {axis: order.astype(np.int32)}, picked.shape), axes)


def sel(t: ShapeMethods, indexers: Mapping[Any, Any]) -> Any:
    for axis, selection in sorted(selections(t._axes, t.shape, indexers, t._engine.memory).items(), reverse=True):
        t = _along(t, axis, selection)
    return t


def ascending(selection: Selection) -> range | Array:
    """Return the distinct positions in `selection`, which is one position, a range or an array, in ascending order."""
    if isinstance(selection, range):
        return normalized(selection if selection.step > 0 else selection[::-1])
    return np.unique(as_array(selection))


def remaining(removed: range | Array, size: int, memory: int) -> Span:
    """Return the positions of an axis that remain once the ascending positions `removed` are taken out."""
    if not (isinstance(removed, range) and removed.step == 1):
        check_room(32 * len(removed), memory, f"Removing {len(removed):,} positions of an axis")
    return complement(removed, size)


def drop(t: _T, indexers: Mapping[Any, Any], errors: str) -> _T:
    if not indexers:
        raise TypeError(f"Say what to drop, as in drop({t.dims[0]}=labels).")
    spans, axes = list[Span](map(range, t.shape)), list(t._axes)
    found = selections(t._axes, t.shape, indexers, t._engine.memory, skips_unknown=skips_unknown(errors))
    for place, selection in found.items():
        spans[place] = remaining(ascending(selection), t.shape[place], t._engine.memory)
        axes[place] = axes[place].taken(spans[place])
    return t._like(select(t._lazy, spans), axes)
