"""The methods that index a tensor or change its shape."""

import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensor_engine import labels as labelling
from tensor_engine.labels import Axis
from tensor_engine.model import broadcast_shapes, checked_shape
from tensor_engine.plan import (
    broadcast,
    diagonal,
    flip,
    reshape,
    tile,
    transpose,
)
from tensor_engine.sources import resolved_shape
from tensor_engine.tensor import labelled
from tensor_engine.tensor.core import Axes, TensorCore, integers
from tensor_engine.tensor.indexing import index


class ShapeMethods(TensorCore):
    def __getitem__(self, key: Any) -> Any:
        return self._result(*index(self._lazy, self._axes, key, self._engine))

    def transpose(self, *axes: Any) -> Self:
        """With the axes in the given order, or else reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else self._axis_tuple(given, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"Give each of the tensor's {self.ndim} axes once; got {given}.")
        return self._like(transpose(self._lazy, order), [self._axes[axis] for axis in order])

    @property
    def T(self) -> Self:
        """With the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """With the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError("mT needs two or more axes, and the tensor has one.")
        return self.swapaxes(-1, -2)

    def flatten(self, order: str = "C") -> Self:
        """With all cells on one axis."""
        return self.reshape(-1, order=order)

    def take(self, indices: Any, axis: int | str | None = None, *, mode: str = "raise") -> Any:
        """As `te.take`."""
        return np.take(self, indices, axis, mode=mode)  # type: ignore[call-overload]

    def repeat(self, repeats: Any, axis: int | str | None = None) -> Self:
        """As `te.repeat`."""
        return np.repeat(self, repeats, axis)  # type: ignore[arg-type,return-value,call-overload]

    def moveaxis(self, source: Axes, destination: Axes) -> Self:
        """With some axes in new places, and the others in their order."""
        moved, places = self._axis_tuple(source), self._axis_tuple(destination)
        if len(moved) != len(places):
            raise ValueError(f"Give one destination for each source axis; got {source} and {destination}.")
        order = [axis for axis in range(self.ndim) if axis not in moved]
        for place, axis in sorted(zip(places, moved, strict=True)):
            order.insert(place, axis)
        return self.transpose(order)

    def swapaxes(self, axis1: int | str, axis2: int | str) -> Self:
        """With two axes exchanged."""
        first, second = self._axis(axis1), self._axis(axis2)
        return self.transpose([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """The same cells in another shape, of which one size may be -1. In C order no entry is touched."""
        sizes = resolved_shape(self.shape, integers(shape[0] if len(shape) == 1 else shape))
        if order not in ("C", "F"):
            raise ValueError(f'order must be "C" or "F"; got {order!r}.')
        if not sizes:
            return self._scalar()
        sizes = checked_shape(sizes)
        if order == "F":
            return self.T.reshape(sizes[::-1]).T
        return self._like(reshape(self._lazy, sizes), labelling.reshaped(self._axes, self.shape, sizes))

    def _with_axes(self, kept: Sequence[int | None]) -> Any:
        """Without some axes of one cell, and with new ones where `kept` has None."""
        if not kept:
            return self._scalar()
        shape = checked_shape([1 if axis is None else self.shape[axis] for axis in kept])
        return self._like(reshape(self._lazy, shape), [Axis() if axis is None else self._axes[axis] for axis in kept])

    def expand_dims(self, axis: Axes) -> Self:
        """With new axes of one cell. A name makes a new first axis of that name."""
        if isinstance(axis, str):
            return self[None].with_labels(dims=[axis, *self.dims])
        ndim, old = self.ndim + len(integers(axis)), iter(range(self.ndim))
        new = normalize_axis_tuple(integers(axis), ndim)
        return self._with_axes([None if place in new else next(old) for place in range(ndim)])

    def squeeze(self, axis: Axes | None = None) -> Any:
        """Without the given axes of one cell, or else all of those."""
        short = [place for place, size in enumerate(self.shape) if size == 1]
        dropped = short if axis is None else self._axis_tuple(axis)
        if not set(dropped) <= set(short):
            raise ValueError(f"Only axes of one cell can be squeezed out, and the shape is {self.shape}.")
        return self._with_axes([place for place in range(self.ndim) if place not in dropped])

    def flip(self, axis: Axes | None = None) -> Self:
        """With the cells of the given axes, or else of all, in reverse."""
        axes = range(self.ndim) if axis is None else self._axis_tuple(axis)
        spans = (range(size)[:: -1 if place in axes else 1] for place, size in enumerate(self.shape))
        return self._like(flip(self._lazy, axes), list(map(Axis.taken, self._axes, spans)))

    def broadcast_to(self, shape: Axes) -> Self:
        """Repeated along new axes and those of one cell."""
        sizes = checked_shape(shape)
        if broadcast_shapes(self.shape, sizes) != sizes:
            raise ValueError(f"Cannot broadcast a tensor of shape {self.shape} to {sizes}.")
        return self._like(broadcast(self._lazy, sizes), labelled.fitted(self._axes, sizes))

    def tile(self, reps: Axes) -> Self:
        """Repeated whole along each axis."""
        if min(integers(reps), default=0) < 0:
            raise ValueError(f"reps must not be negative; got {reps}.")
        node = tile(self._lazy, integers(reps))
        return self._like(node, labelled.fitted(self._axes, node.shape))

    def diagonal(self, offset: int = 0, axis1: int | str = 0, axis2: int | str = 1) -> Self:
        """The cells whose index on `axis2` is that on `axis1` plus `offset`, as the last axis.

        That has the name and the labels of `axis1`.
        """
        first, second = self._axis_tuple((axis1, axis2))
        labelling.check_diagonal(self._axes[first], self._axes[second], self._engine.memory)
        node = diagonal(self._lazy, operator.index(offset), first, second)
        along = self._axes[first].taken(range(self.shape[first])[max(0, -offset) :][: node.shape[-1]])
        return self._like(node, [*(each for i, each in enumerate(self._axes) if i not in (first, second)), along])
