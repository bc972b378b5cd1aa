"""From the arguments of `SparseTensor.append` to a batch of entries, with the shape and the axes after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from tensor_engine import labels
from tensor_engine.execute import open_entries_of
from tensor_engine.labels import Axis
from tensor_engine.model import Array, KeySpace, checked_shape, differs
from tensor_engine.plan import Convert, Empty, Node, Sink, concatenation, relocation
from tensor_engine.runtime import Engine, Job
from tensor_engine.store import Scan, Snapshot
from tensor_engine.store.append import Batch
from tensor_engine.tensor.build import BuildOptions

if TYPE_CHECKING:
    from tensor_engine.tensor.tensor import SparseTensor


def grown_space(old: Sequence[int], axes: Sequence[Axis], shape: Sequence[int] | None) -> KeySpace:
    new = tuple(old) if shape is None else checked_shape(shape)
    if len(new) != len(old) or any(size < least for size, least in zip(new, old, strict=True)):
        raise ValueError(f"The shape can only grow, and {new} does not contain {tuple(old)}.")
    for axis, size, least in zip(axes, new, old, strict=True):
        if size > least and axis.has_tables:
            raise ValueError(
                f"The axis {axis.name!r} has labels or annotations, which shape= cannot give to new positions. Append "
                "a labelled tensor, such as one from te.from_table."
            )
    return KeySpace(new)


@contextmanager
def batch_of(base: Snapshot, node: Node, axes: Sequence[Axis], engine: Engine) -> Iterator[Batch]:
    with Job(engine) as job:
        base.check_readable(job)
        entries = open_entries_of(job, node, Sink.ORDERED, base.need)
        assert isinstance(entries, Scan)
        yield Batch(job, entries, node.space, axes)


def _in_order_of(t: SparseTensor, other: SparseTensor) -> SparseTensor:
    if other.ndim != t.ndim:
        raise ValueError(
            f"The stored tensor has the axes {labels.listed(t.dims)}, and the new one {labels.listed(other.dims)}. "
            "Give it as many, as with expand_dims."
        )
    if differs(np.asarray(other.fill_value), t.fill_value):
        raise ValueError(
            f"The stored tensor's fill value is {t.fill_value}, and the new one's {other.fill_value}. "
            "Give it the same one, as with with_fill_value."
        )
    return in_same_order([t, other])[1]


def in_same_order(tensors: Sequence[SparseTensor]) -> list[SparseTensor]:
    """Those with names are given the order of the axes of the first that has names."""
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


def placed(
    t: SparseTensor, other: SparseTensor, along: int | str | None, shape: Sequence[int] | None, engine: Engine
) -> tuple[Node, list[Axis]]:
    """The entries of `other` at their places in the stored tensor `t`, and the axes that this then has."""
    other = _in_order_of(t, other)
    number = None if along is None else (t if labels.has_names(t._axes) else other)._axis(along)
    dims = (t if labels.has_names(t._axes) else other).dims
    axes, sizes, numbering = [], [], dict[int, Array]()
    for place, (old, new) in enumerate(zip(t._axes, other._axes, strict=True)):
        both = t.shape[place], other.shape[place]
        if place == number:
            axis, size, places = labels.continued(old, new, both, dims[place]), both[1], None
        else:
            axis, size, places = labels.extended(old, new, both, dims[place], engine.memory)
        axes.append(axis)
        sizes.append(size)
        numbering |= {} if places is None else {place: places.astype(np.int32 if size < 2**31 else np.int64)}
    node = relocation(other._node, numbering, sizes)
    if number is not None:
        before = Empty([t.shape[place] if place == number else size for place, size in enumerate(sizes)], node.fill)
        node = concatenation([before, node], number)
    space = grown_space(node.shape, axes, shape)
    node = relocation(node, {}, space.shape)
    if node.dtype != t.dtype:  # Values that the stored type cannot hold are an error.
        node = Convert(node, space, BuildOptions("first", t.dtype).aggregator(space, node.dtype), t.fill_value)
    return node, axes
