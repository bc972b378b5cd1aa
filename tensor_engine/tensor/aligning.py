"""Matches the labels of several tensors, so that they can be combined."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.labels import Axis
from tensor_engine.model import Array
from tensor_engine.plan import Empty, Node, relocation
from tensor_engine.tensor.tensor import TensorT


def check_join(join: str | None) -> None:
    if join not in (None, *labels.JOINS):
        raise ValueError(f"join must be one of {', '.join(labels.JOINS)}; got {join!r}.")


def with_axes(t: TensorT, axes: Sequence[Axis]) -> TensorT:
    """Return a tensor with the same cells and the given axes. That is `t` itself if it already has them."""
    return t if all(map(operator.is_, axes, t._axes)) else t._like(t._lazy, axes)


def _to_relocate(t: TensorT, numbering: Mapping[int, Array], shape: Sequence[int]) -> Node:
    """Return the expression of `t` to use as the input when its entries are moved to new positions in `shape`.

    `numbering` maps some axes to the new position of each old one, which is negative if it is dropped. If some new
    positions get no old one, they need a fill value, so the expression is the one with a single fill value. Otherwise
    it is the lazy one, whose unstored cells may differ from each other.
    """
    is_full = all(np.count_nonzero(numbers >= 0) == shape[axis] for axis, numbers in numbering.items())
    return t._lazy if is_full else t._node


def aligned(
    tensors: Sequence[TensorT], shared: Mapping[str, Sequence[tuple[int, int]]], join: str | None
) -> list[TensorT]:
    """Return the tensors with their entries moved so that the axes which they share have the same labels.

    `shared` maps the name of each such axis to pairs of a tensor's number and the number of its axis. `join`, such as
    "inner" or "outer", says which labels are kept where they differ.
    """
    axes, shapes = [list(t._axes) for t in tensors], [list(t.shape) for t in tensors]
    numberings: list[dict[int, Array]] = [{} for _ in tensors]
    for dim, members in shared.items():
        own, sizes = ([each[number][axis] for number, axis in members] for each in (axes, shapes))
        found = labels.aligned(own, sizes, join, dim, tensors[0]._engine.memory)  # type: ignore[arg-type]
        for (number, axis), (new, size, places) in zip(members, found, strict=True):
            axes[number][axis], shapes[number][axis] = new, size
            numberings[number] |= {} if places is None else {axis: places}
    return [
        t._like(relocation(_to_relocate(t, numbering, shape), numbering, shape), own)
        if numbering
        else with_axes(t, own)
        for t, own, shape, numbering in zip(tensors, axes, shapes, numberings, strict=True)
    ]


def in_same_order(tensors: Sequence[TensorT]) -> list[TensorT]:
    """Return the tensors, with each one that has named axes transposed to the axis order of the first such tensor.

    A tensor with another number of axes is left as it is. Raise ValueError if the names of the axes conflict.
    """
    first = next((t for t in tensors if labels.has_names(t._axes)), None)
    result = []
    for t in tensors:
        if first is not None and labels.has_names(t._axes) and t.ndim == first.ndim:
            t = t.transpose(first.dims) if set(t.dims) == set(first.dims) else t
            if any(
                len({ours.name, theirs.name} - {None}) > 1 for ours, theirs in zip(first._axes, t._axes, strict=True)
            ):
                raise ValueError(
                    f"One tensor has the axes {labels.listed(first.dims)}, and another {labels.listed(t.dims)}. "
                    "Give them the same names, with with_labels(dims=...)."
                )
        result.append(t)
    return result


def with_empty_bins(tensors: Sequence[TensorT], axis: int) -> list[TensorT]:
    """Return the tensors to concatenate along `axis`, with empty ones inserted to fill the gaps in time between them.

    This applies if the labels of the axis are time intervals, such as days, and some are missing between two tensors.
    """
    first, result = tensors[0], list(tensors)
    between = labels.bins_between([t._axes[axis] for t in tensors], first.dims[axis], first._engine.memory)
    for number, table in reversed(between.items()):
        t = tensors[number]
        axes, shape = list(t._axes), list(t.shape)
        axes[axis], shape[axis] = replace(axes[axis], labels=table, annotations=None), table.length
        result.insert(number, t._like(Empty(shape, t.fill_value), axes))
    return result


def with_keys_in_labels(keys: Any, separator: str, axes: Sequence[Axis], sizes: Sequence[int], dim: str) -> list[Axis]:
    """Return `axes`, one from each tensor to concatenate, with `separator` and that tensor's key added to every label.

    If `keys` is None, the keys are 0, 1, 2 and so on. `sizes` has the lengths of the axes, and `dim` names them in
    errors.
    """
    if not isinstance(separator, str):
        raise TypeError(f"index_unique must be the text between a label and its key, such as '-'; got {separator!r}.")
    names = range(len(axes)) if keys is None else labels.to_index(keys, "keys").tolist()
    return [
        labels.suffixed(axis, f"{separator}{name}", f"the axis {dim!r} of tensor {name!r}") if size else axis
        for name, axis, size in zip(names, axes, sizes, strict=True)
    ]


def sources(keys: Any, axes: Sequence[Axis], sizes: Sequence[int]) -> list[Axis]:
    """Add an annotation ``source`` to each of `axes`, which holds the matching one of `keys` at every position.

    The axes, of these `sizes`, belong to tensors that are about to be concatenated. Return the new axes.
    """
    index = labels.to_index(keys, "keys")
    if len(index) != len(axes) or not index.is_unique or index.hasnans:
        raise ValueError(f"keys must have a different key for each of the {len(axes)} tensors; got {keys!r:.200}.")
    if any("source" in axis.annotation_names for axis in axes):
        raise ValueError(
            "The tensors have an annotation 'source' already, which a key would replace. Rename it with with_labels."
        )
    table = labels.label_table(labels.pd.CategoricalIndex(index, index, name="source"), "source")
    return [
        replace(axis, annotations=labels.beside([axis.annotations, labels.constant(table, number, size)]))
        for number, (axis, size) in enumerate(zip(axes, sizes, strict=True))
    ]
