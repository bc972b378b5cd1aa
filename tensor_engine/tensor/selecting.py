"""Selecting cells by their labels, and dropping them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor_engine.labels import Selection, as_array, selections
from tensor_engine.model import Span, outside_box, tidy
from tensor_engine.plan import Filter, Node, Read, relocation
from tensor_engine.runtime import Engine, Job
from tensor_engine.store import drop as dropping

if TYPE_CHECKING:
    from tensor_engine.tensor.tensor import SparseTensor


def _selections(t: SparseTensor, indexers: Any, named: Mapping[str, Any], engine: Engine) -> dict[int, Selection]:
    if not (indexers is None or isinstance(indexers, Mapping)):
        raise TypeError(f"Say which axis the labels are of, as in {t.dims[0]}={indexers!r:.60}, or give a dict.")
    if both := named.keys() & (indexers or {}).keys():
        raise ValueError(f"{min(both)!r} is given both in the dict and by keyword. Give it once.")
    return selections(t._axes, t.shape, {**(indexers or {}), **named}, engine.memory)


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


def sel(t: SparseTensor, indexers: Any, named: Mapping[str, Any]) -> Any:
    for axis, selection in sorted(_selections(t, indexers, named, t._engine).items(), reverse=True):
        t = _along(t, axis, selection)
    return t


def _ascending(selection: Selection) -> Span:
    if isinstance(selection, range):
        return tidy(selection if selection.step > 0 else selection[::-1])
    return np.unique(as_array(selection))


def without(t: SparseTensor, indexers: Any, named: Mapping[str, Any], engine: Engine) -> Node:
    """The entries outside a selection. For a stored tensor they are committed as a new version."""
    if not (box := {axis: _ascending(each) for axis, each in _selections(t, indexers, named, engine).items()}):
        raise TypeError(f"Say what to drop, as in drop({t.dims[0]}=labels).")
    if t._snapshot is None:
        return Filter(t._node, partial(outside_box, box), "drop a selection")
    with Job(engine) as job:
        return Read(dropping.drop(job, t._snapshot, box))
