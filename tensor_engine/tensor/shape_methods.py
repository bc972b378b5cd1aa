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
from tensor_engine.tensor.other_spellings import explains_xarray_options


@explains_xarray_options
class ShapeMethods(TensorCore):
    def __getitem__(self, key: Any) -> Any:
        return self._result(*index(self._lazy, self._axes, key, self._engine))

    def transpose(self, *axes: Any) -> Self:
        """Return the tensor with its axes in the given order, or reversed if no order is given."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else self._axis_tuple(given, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"Give each of the tensor's {self.ndim} axes once; got {given}.")
        return self._like(transpose(self._lazy, order), [self._axes[axis] for axis in order])

    @property
    def T(self) -> Self:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """The tensor with its last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError("mT needs two or more axes, and the tensor has one.")
        return self.swapaxes(-1, -2)

    def flatten(self, order: str = "C") -> Self:
        """Return the tensor with all its cells on one axis."""
        return self.reshape(-1, order=order)

    def take(self, indices: Any, axis: int | str | None = None, *, mode: str = "raise") -> Any:
        """Return the cells at `indices` along an axis, as `te.take` does."""
        return np.take(self, indices, axis, mode=mode)  # type: ignore[call-overload]

    def repeat(self, repeats: Any, axis: int | str | None = None) -> Self:
        """Repeat each position of an axis, as `te.repeat` does."""
        return np.repeat(self, repeats, axis)  # type: ignore[arg-type,return-value,call-overload]

    def moveaxis(self, source: Axes, destination: Axes) -> Self:
        """Move some axes to new places, and keep the others in their order."""
        moved, places = self._axis_tuple(source), self._axis_tuple(destination)
        if len(moved) != len(places):
            raise ValueError(f"Give one destination for each source axis; got {source} and {destination}.")
        order = [axis for axis in range(self.ndim) if axis not in moved]
        for place, axis in sorted(zip(places, moved, strict=True)):
            order.insert(place, axis)
        return self.transpose(order)

    def swapaxes(self, axis1: int | str, axis2: int | str) -> Self:
        """Return the tensor with two axes exchanged."""
        first, second = self._axis(axis1), self._axis(axis2)
        return self.transpose([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """Return the same cells in another shape, in which one size may be -1. In C order, this costs nothing."""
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
        """Return a tensor with only the `kept` axes, and a new one of length 1 for each None.

        The axes that are left out must have length 1. If `kept` is empty, return a scalar.
        """
        if not kept:
            return self._scalar()
        shape = checked_shape([1 if axis is None else self.shape[axis] for axis in kept])
        return self._like(reshape(self._lazy, shape), [Axis() if axis is None else self._axes[axis] for axis in kept])

    def expand_dims(self, axis: Axes) -> Self:
        """Insert new axes of length 1. If `axis` is a name, the new axis has that name and comes first."""
        if isinstance(axis, str):
            return self[None].with_labels(dims=[axis, *self.dims])
        ndim, old = self.ndim + len(integers(axis)), iter(range(self.ndim))
        new = normalize_axis_tuple(integers(axis), ndim)
        return self._with_axes([None if place in new else next(old) for place in range(ndim)])

    def squeeze(self, axis: Axes | None = None) -> Any:
        """Remove the given axes of length 1, or all such axes if none is given. If no axis is left, return a scalar."""
        short = [place for place, size in enumerate(self.shape) if size == 1]
        dropped = short if axis is None else self._axis_tuple(axis)
        if not set(dropped) <= set(short):
            raise ValueError(f"Only axes of one cell can be squeezed out, and the shape is {self.shape}.")
        return self._with_axes([place for place in range(self.ndim) if place not in dropped])

    def flip(self, axis: Axes | None = None) -> Self:
        """Reverse the order of the cells along the given axes, or along all of them."""
        axes = range(self.ndim) if axis is None else self._axis_tuple(axis)
        spans = (range(size)[:: -1 if place in axes else 1] for place, size in enumerate(self.shape))
        return self._like(flip(self._lazy, axes), list(map(Axis.taken, self._axes, spans)))

    def broadcast_to(self, shape: Axes) -> Self:
        """Broadcast the tensor to a shape, by repeating it along new axes and axes of length 1."""
        sizes = checked_shape(shape)
        if broadcast_shapes(self.shape, sizes) != sizes:
            raise ValueError(f"Cannot broadcast a tensor of shape {self.shape} to {sizes}.")
        return self._like(broadcast(self._lazy, sizes), labelled.fitted(self._axes, sizes))

    def tile(self, reps: Axes) -> Self:
        """Repeat the whole tensor `reps` times along each axis."""
        if min(integers(reps), default=0) < 0:
            raise ValueError(f"reps must not be negative; got {reps}.")
        node = tile(self._lazy, integers(reps))
        return self._like(node, labelled.fitted(self._axes, node.shape))

    def diagonal(self, offset: int = 0, axis1: int | str = 0, axis2: int | str = 1) -> Self:
        """Return the cells whose index on `axis2` equals their index on `axis1` plus `offset`.

        They form the last axis, which has the name and the labels of `axis1`. If both axes have labels, those must be
        equal.
        """
        first, second = self._axis_tuple((axis1, axis2))
        labelling.check_diagonal(self._axes[first], self._axes[second], self._engine.memory)
        node = diagonal(self._lazy, operator.index(offset), first, second)
        along = self._axes[first].taken(range(self.shape[first])[max(0, -offset) :][: node.shape[-1]])
        return self._like(node, [*(each for i, each in enumerate(self._axes) if i not in (first, second)), along])
