"""Selecting positions by their labels, and dropping them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor_engine.labels import Selection, as_array, check_room, selections
from tensor_engine.model import Array, Span, complement, tidy
from tensor_engine.plan import relocation, select

if TYPE_CHECKING:
    from tensor_engine.tensor.tensor import SparseTensor


def indexers_of(t: SparseTensor, indexers: Any, named: Mapping[str, Any]) -> dict[Any, Any]:
    """Return a selection that was given as a dict, by keywords or both. It can be read more than once."""
    if not (indexers is None or isinstance(indexers, Mapping)):
        raise TypeError(f"Say which axis the labels are of, as in {{{t.dims[0]!r}: {indexers!r:.60}}}.")
    if both := named.keys() & (indexers or {}).keys():
        raise ValueError(f"{min(both)!r} is given both in the dict and by keyword. Give it once.")
    given = {**(indexers or {}), **named}
    return {key: list(wanted) if hasattr(wanted, "__next__") else wanted for key, wanted in given.items()}


def _along(t: SparseTensor, axis: int, selection: Selection) -> Any:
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
    return t._like(relocation(picked._node, {axis: order.astype(np.int32)}, picked.shape), axes)


def sel(t: SparseTensor, indexers: Mapping[Any, Any]) -> Any:
    for axis, selection in sorted(selections(t._axes, t.shape, indexers, t._engine.memory).items(), reverse=True):
        t = _along(t, axis, selection)
    return t


def ascending(selection: Selection) -> range | Array:
    """Return the distinct positions of a selection in order."""
    if isinstance(selection, range):
        return tidy(selection if selection.step > 0 else selection[::-1])
    return np.unique(as_array(selection))


def remaining(removed: range | Array, size: int, memory: int) -> Span:
    """Return the positions of an axis that are left without some ascending ones."""
    if not (isinstance(removed, range) and removed.step == 1):
        check_room(32 * len(removed), memory, f"Removing {len(removed):,} positions of an axis")
    return complement(removed, size)


def drop(t: SparseTensor, indexers: Mapping[Any, Any]) -> SparseTensor:
    if not indexers:
        raise TypeError(f"Say what to drop, as in drop({t.dims[0]}=labels).")
    spans, axes = list[Span](map(range, t.shape)), list(t._axes)
    for place, selection in selections(t._axes, t.shape, indexers, t._engine.memory).items():
        spans[place] = remaining(ascending(selection), t.shape[place], t._engine.memory)
        axes[place] = axes[place].taken(spans[place])
    return t._like(select(t._node, spans), axes)
