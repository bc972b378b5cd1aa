"""SparseTensor's methods that index it and change its shape."""

import operator
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensor_engine.dense import resolved_shape
from tensor_engine.keys import checked_shape
from tensor_engine.sparse.arrays import TensorBase
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.broadcast import broadcast, broadcast_shapes, tile
from tensor_engine.sparse.ops.index import index

Axes: TypeAlias = int | Sequence[int]


def integers(given: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, given if np.iterable(given) else (given,)))


class Shaping(TensorBase):
    """All are lazy, and mean what they do in NumPy."""

    def __getitem__(self, key: Any) -> Any:
        return self._result(index(self._node, key, self._engine))

    def __len__(self) -> int:
        return self.shape[0]

    def transpose(self, *axes: Any) -> Self:
        """With the axes in the given order, or else reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(integers(given), self.ndim, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"Give each of the tensor's {self.ndim} axes once; got {given}.")
        return self._like(shapes.transpose(self._node, order))

    @property
    def T(self) -> Self:
        """With the axes reversed."""
        return self.transpose()

    def moveaxis(self, source: Axes, destination: Axes) -> Self:
        """With some axes in new places, and the others in their order."""
        moved, places = (normalize_axis_tuple(integers(axes), self.ndim) for axes in (source, destination))
        if len(moved) != len(places):
            raise ValueError(f"Give one destination for each source axis; got {source} and {destination}.")
        order = [axis for axis in range(self.ndim) if axis not in moved]
        for place, axis in sorted(zip(places, moved, strict=True)):
            order.insert(place, axis)
        return self.transpose(order)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """With two axes exchanged."""
        first, second = (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        return self.transpose([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """The same cells in another shape, of which one size may be -1. In C order no entry is touched."""
        sizes = resolved_shape(self.shape, integers(shape[0] if len(shape) == 1 else shape))
        if order not in ("C", "F"):
            raise ValueError(f'order must be "C" or "F"; got {order!r}.')
        if not sizes:
            return self._scalar()
        sizes = checked_shape(sizes)
        return self.T.reshape(sizes[::-1]).T if order == "F" else self._like(shapes.reshape(self._node, sizes))

    def expand_dims(self, axis: Axes) -> Self:
        """With new axes of one cell."""
        ndim, sizes = self.ndim + len(integers(axis)), iter(self.shape)
        new = normalize_axis_tuple(integers(axis), ndim)
        return self.reshape([1 if place in new else next(sizes) for place in range(ndim)])

    def squeeze(self, axis: Axes | None = None) -> Any:
        """Without the given axes of one cell, or else all of those."""
        short = [place for place, size in enumerate(self.shape) if size == 1]
        dropped = short if axis is None else normalize_axis_tuple(integers(axis), self.ndim)
        if not set(dropped) <= set(short):
            raise ValueError(f"Only axes of one cell can be squeezed out, and the shape is {self.shape}.")
        return self.reshape([size for place, size in enumerate(self.shape) if place not in dropped])

    def flip(self, axis: Axes | None = None) -> Self:
        """With the cells of the given axes, or else of all, in reverse."""
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(integers(axis), self.ndim)
        return self._like(shapes.flip(self._node, axes))

    def broadcast_to(self, shape: Axes) -> Self:
        """Repeated along new axes and those of one cell."""
        sizes = checked_shape(shape)
        if broadcast_shapes(self.shape, sizes) != sizes:
            raise ValueError(f"Cannot broadcast a tensor of shape {self.shape} to {sizes}.")
        return self._like(broadcast(self._node, sizes))

    def tile(self, reps: Axes) -> Self:
        """Repeated whole along each axis."""
        if min(integers(reps), default=0) < 0:
            raise ValueError(f"reps must not be negative; got {reps}.")
        return self._like(tile(self._node, integers(reps)))

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """The cells whose index on `axis2` is that on `axis1` plus `offset`, as the last axis."""
        first, second = normalize_axis_tuple((axis1, axis2), self.ndim)
        return self._like(shapes.diagonal(self._node, operator.index(offset), first, second))
