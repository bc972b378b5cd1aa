"""DenseTensor, which is the public class that wraps a source."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensor_engine.model import Array
from tensor_engine.sources import indexing, views
from tensor_engine.sources.memory import FlatSource
from tensor_engine.sources.reading import read_all, read_rows
from tensor_engine.sources.source import Source
from tensor_engine.sources.views.reshaping import axis_groups, c_strides, reshaped_strides, resolved_shape


def _as_sequence(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """Return the integers that a method was given, whether they came one by one or as one sequence."""
    return tuple(arguments[0]) if len(arguments) == 1 and np.iterable(arguments[0]) else arguments


class DenseTensor:
    """A dense array that stays where it is stored. Make one with `open_dense`.

    Slicing, `transpose` and `reshape` give views, and neither read nor copy. An integer for every axis gives
    a NumPy scalar, and a list or mask on one axis gives those rows as a NumPy array. ``np.asarray``
    shares memory with an array or a mapped file if NumPy has such a view and the values need no conversion.
    Otherwise it reads the values, as `materialize` does.

    Examples
    --------
    >>> t = te.open_dense(np.arange(12).reshape(3, 4))
    >>> view = t[1:, ::2].T
    >>> view.shape, view.strides, view.offset, view.is_contiguous
    ((2, 2), (16, 32), 32, False)
    >>> t[[2, 0, 2], :2].tolist()
    [[8, 9], [0, 1], [8, 9]]
    """

    def __init__(self, source: Source, strides: tuple[int, ...] | None = None, offset: int = 0) -> None:
        if strides is None:
            packed = c_strides(source.shape, source.stored_dtype.itemsize)
            strides = source.array.strides if isinstance(source, FlatSource) else packed
        self._source, self._strides, self._offset = source, strides, offset

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def ndim(self) -> int:
        return self._source.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values as they are read, after unpacking and in this machine's byte order."""
        return self._source.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of stored bytes from one cell to the next on each axis, as in NumPy.

        Chunked storage counts as one C-ordered array, and so does the result of a reshape that NumPy would copy.
        """
        return self._strides

    @property
    def offset(self) -> int:
        """The number of stored bytes from the first cell of the opened tensor to the first cell of this view.

        It starts again from 0 after a reshape that NumPy would copy.
        """
        return self._offset

    @property
    def is_contiguous(self) -> bool:
        """True if `strides` are those of a C-ordered array without gaps."""
        expected = c_strides(self.shape, self._source.stored_dtype.itemsize)
        axes = zip(self.shape, self._strides, expected, strict=True)
        return not self.size or all(size == 1 or stride == packed for size, stride, packed in axes)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A tensor without axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        found = indexing.parse(key, self.shape)
        shape = tuple(1 if axis is None else len(found.cells[axis]) for axis in found.axes)
        source = views.sliced(self._source, found.cells)
        if not shape:
            return DenseTensor(source).materialize().reshape(-1)[0]
        source = views.reshaped(source, shape)
        if found.rows is not None:
            rows = read_rows(source, found.rows_axis, found.rows.reshape(-1))
            rows, axes = rows.reshape(*found.rows.shape, *rows.shape[1:]), range(found.rows.ndim)
            return rows if found.rows_first else np.moveaxis(rows, axes, [found.rows_axis + axis for axis in axes])
        strides = tuple(0 if axis is None else self._strides[axis] * found.cells[axis].step for axis in found.axes)
        shift = sum(cells.start * stride for cells, stride in zip(found.cells, self._strides, strict=True) if cells)
        return DenseTensor(self._named(source, found.axes), strides, self._offset + shift)

    def _named(self, view: Source, axes: Iterable[int | None]) -> Source:
        """Return `view` with this tensor's axis names. `axes` has the old axis of each of its axes, or None if new."""
        dims = self._source.dims
        return view.named(None if axis is None else dims[axis] for axis in axes) if dims else view

    def transpose(self, *axes: Any) -> "DenseTensor":
        """Return a view with the axes in the given order, by default reversed.

        Examples
        --------
        >>> te.open_dense(np.ones((2, 3, 4))).transpose(2, 0, 1).shape
        (4, 2, 3)
        """
        given = range(self.ndim)[::-1] if not axes or axes[0] is None else _as_sequence(axes)
        order = tuple(normalize_axis_tuple(given, self.ndim, "axes"))
        if len(order) != self.ndim:
            raise ValueError(f"axes is {order}, but the tensor has {self.ndim} axes. Name each of them once.")
        strides = tuple(self._strides[axis] for axis in order)
        return DenseTensor(self._named(views.transposed(self._source, order), order), strides, self._offset)

    @property
    def T(self) -> "DenseTensor":
        return self.transpose()

    def reshape(self, *shape: Any) -> "DenseTensor":
        """Return a view with a new shape, in row-major order. It copies nothing, even where NumPy would have to.

        Examples
        --------
        >>> te.open_dense(np.ones((2, 3, 4))).reshape(-1, 4).shape
        (6, 4)
        """
        new = resolved_shape(self.shape, _as_sequence(shape))
        strides = reshaped_strides(self.shape, self._strides, new, self._source.stored_dtype.itemsize)
        groups = axis_groups(self.shape, new) if self.size else []
        kept = {after[0]: before[0] for before, after in groups if len(before) == len(after) == 1}
        view = self._source
        if new != self.shape:
            view = self._named(views.reshaped(view, new), map(kept.get, range(len(new))))
        return DenseTensor(view, strides, 0 if strides is None else self._offset)

    def materialize(self) -> Array:
        """Read all the values into a new C-ordered NumPy array.

        Examples
        --------
        >>> te.open_dense(np.arange(4).reshape(2, 2)).T.materialize().tolist()
        [[0, 2], [1, 3]]
        """
        if self._source.verifier:
            self._source.verifier()
        return read_all(self._source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        source = self._source
        if isinstance(source, FlatSource) and source.is_finished and not copy:
            if source.verifier:
                source.verifier()
            return np.array(source.array.view(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"The values of {source.label} have to be read or converted. Leave out copy=False.")
        return np.asarray(self.materialize(), dtype)

    def __repr__(self) -> str:
        return f"<DenseTensor shape={self.shape}, dtype={self.dtype}, from {self._source.label}>"
