"""Lazy views in which the base's chunks are no longer boxes, as after most reshapes.

Their cells are *traced*, which means that each cell's coordinates are converted into those of the base. An axis of such
a view is *plain* if it is an axis of the base, unchanged. The others are *mixed*.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import MinMemory, Task
from tensor_engine.sources.chunks import AxisChunks, virtual_grid
from tensor_engine.sources.points import Picker, Selection
from tensor_engine.sources.source import ChunkReader, Index, Source
from tensor_engine.sources.views.boxed import View
from tensor_engine.sources.views.reshaping import Group

_CELL_BYTES = 64  # Tracing a cell and grouping it by chunk takes this many bytes.
_CHUNK_CELLS = 2**14


class ViewStep(Protocol):
    def __call__(self, coords: Sequence[Array]) -> list[Array]:
        """Convert coordinates after this change of view into those before it. Both have an array for each axis."""


@dataclass(frozen=True)
class SliceStep:
    cells: Sequence[range]

    def __call__(self, coords: Sequence[Array]) -> list[Array]:
        return [
            axis if (cells.start, cells.step) == (0, 1) else axis * cells.step + cells.start
            for axis, cells in zip(coords, self.cells, strict=True)
        ]


@dataclass(frozen=True)
class TransposeStep:
    axes: Index

    def __call__(self, coords: Sequence[Array]) -> list[Array]:
        return [coords[self.axes.index(axis)] for axis in range(len(coords))]


class ReshapeStep:
    def __init__(self, old: Index, new: Index, groups: Sequence[Group]) -> None:
        self._ndim = len(old)
        self._groups = [(a, KeySpace(old[i] for i in a), b, KeySpace(new[i] for i in b)) for a, b in groups]

    def __call__(self, coords: Sequence[Array]) -> list[Array]:
        found: dict[int, Array] = {}
        for old, old_space, new, new_space in self._groups:
            axes: Any = [coords[axis] for axis in new]
            if len(old) > 1 or len(new) > 1:
                axes = old_space.decode(new_space.encode(*axes), by_axis=True)
            found.update(zip(old, axes, strict=True))
        return [found[axis] if axis in found else np.zeros(len(coords[0]), np.int64) for axis in range(self._ndim)]


class Remapped(View):
    """A view that finds each of its cells by converting the cell's coordinates into those of `base`.

    `steps` are the changes of view, such as reshapes, that lead from the base to the view. `plain` maps each axis of
    the view that they leave unchanged to its axis in the base.
    """

    def __init__(self, base: Source, steps: Sequence[ViewStep], plain: Mapping[int, int], shape: Index) -> None:
        self.steps, self.plain = tuple(steps), dict(plain)
        # The view's own chunks serve readers that go through all cells. A join uses the chunks of the base.
        mixed = [1 if axis in plain else size for axis, size in enumerate(shape)]
        tile = math.prod(base.grid[axis].longest for axis in plain.values() if not base.resident)
        grid = virtual_grid(shape if base.resident else mixed, 2**20 * tile // _CHUNK_CELLS)
        if not base.resident:
            grid = tuple(base.grid[plain[axis]] if axis in plain else chunking for axis, chunking in enumerate(grid))
        super().__init__(base, grid)

    @property
    def need(self) -> MinMemory:
        return self.base.need + MinMemory(2 * self.chunk_bytes + _CHUNK_CELLS * _CELL_BYTES, self.base.need.what)

    def trace(self, coords: Sequence[Array]) -> list[Array]:
        """Convert the coordinates of this view's cells into those of the base. Both have an array for each axis."""
        for step in reversed(self.steps):
            coords = step(coords)
        return list(coords)

    def only(self, indices: Iterable[Index]) -> Source:
        if not self.is_in_dask:
            return self
        return self._over(self.base.only({each: None for index in indices for each in self._base_indices(index)}))

    def _base_indices(self, index: Index) -> Iterator[Index]:
        """Return the indices of the base's chunks that hold the cells of this view's chunk at `index`.

        An axis that the view leaves unchanged has the base's own chunks, so only one cell along it is looked up.
        """
        spans = self.spans(index)
        box = [1 if axis in self.plain else span.stop - span.start for axis, span in enumerate(spans)]
        traced = self.trace(list(np.indices(box).reshape(len(box), -1) + [[span.start] for span in spans]))
        chunks = [chunking.chunk_of(axis) for chunking, axis in zip(self.base.grid, traced, strict=True)]
        return map(tuple, np.unique(chunks, axis=1).T.tolist())

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        selection = TracedSelection(self, tuple(axis for axis in range(self.ndim) if axis not in self.plain))
        if self.base.resident:
            selection = TracedSelection(self, tuple(range(self.ndim)))
        with selection.open(None) as picker:
            yield partial(self._read, selection, picker)

    def _read(self, selection: "TracedSelection", picker: Picker, index: Index) -> Array:
        spans = self.spans(index)
        box = [spans[axis].stop - spans[axis].start for axis in selection.axes]
        coords = np.indices(box).reshape(len(box), -1) + [[spans[axis].start] for axis in selection.axes]
        inner = selection.inner
        keys = inner.space.encode(*selection.inner_points(coords, range(1)))
        cells = picker.tiles(keys, inner.tile_space.offset(index[axis] for axis in selection.plain_others))
        cells = cells.reshape(*box, *inner.tile_shape)
        return cells.transpose(np.argsort(selection.axes + selection.plain_others))


class TracedSelection(Selection):
    """An indexing by points, on some axes, of a view whose cells are looked up one by one in a base array.

    Most reshapes give such a view. A point selects all the cells on the view's other axes. Along an axis that is
    unchanged from the base these are read together, and along any other each becomes a point of its own in the base.
    """

    def __init__(self, view: Remapped, axes: Index) -> None:
        super().__init__(view, axes)
        self._view, base = view, view.base
        self.plain_others = tuple(
            sorted((axis for axis in self.others if axis in view.plain), key=view.plain.__getitem__)
        )
        self._mixed_others = tuple(axis for axis in self.others if axis not in view.plain)
        self._mixed_space = KeySpace(view.shape[axis] for axis in self._mixed_others)
        self.spread = self._mixed_space.cells
        along = {view.plain[axis] for axis in self.plain_others}
        self._inner = Selection(base, tuple(axis for axis in range(base.ndim) if axis not in along))
        # Nothing is known of where chunks end on a mixed axis.
        self.chunkings = [
            base.grid[view.plain[axis]] if axis in view.plain else AxisChunks(view.shape[axis]) for axis in axes
        ]

    @property
    def inner(self) -> Selection:
        return self._inner

    def inner_points(self, coords: Any, cells: range) -> list[Array]:
        count = len(coords[0]) * len(cells)
        found = {axis: np.repeat(column, len(cells)) for axis, column in zip(self.axes, coords, strict=True)}
        if self._mixed_others:
            mixed = self._mixed_space.decode(
                np.arange(cells.start, cells.stop, dtype=self._mixed_space.dtype), by_axis=True
            )
            found.update(zip(self._mixed_others, np.tile(mixed, len(coords[0])), strict=True))
        zeros = np.zeros(count, np.int64)
        traced = self._view.trace([found.get(axis, zeros) for axis in range(self._view.ndim)])
        return [traced[axis] for axis in self._inner.axes]

    def arranged(self, rows: Array) -> Array:
        rows = rows.reshape(len(rows) // self.spread, *self._mixed_space.shape, *self._inner.row_shape)
        return np.ascontiguousarray(rows.transpose(0, *(1 + np.argsort(self._mixed_others + self.plain_others))))

    def working_bytes(self, count: int, low: int = 0, high: int | None = None) -> int:
        inner, row = self._inner, math.prod(self.row_shape) * self.source.stored_dtype.itemsize
        return count * (row + self.spread * (inner.space.key_bytes + inner.segment_bytes))

    @contextmanager
    def open(self, task: Task | None, keep_slab: bool = False) -> Iterator[Picker]:
        """Yield a Picker, which reads the view's values at points.

        `keep_slab` is ignored, as the points reach the base's chunks in any order, so a cache would not help.
        """
        with self._inner.source.open() as read:
            yield _TracedPicker(self, read, task)


class _TracedPicker(Picker):
    def cells(self, keys: Array) -> Array:
        selection, space = self._outer, self._selection.space
        traced = np.empty((len(keys), selection.spread, *space.key_shape), space.dtype)
        batch = max(1, self._batch // 2)
        points = max(1, batch // selection.spread)
        for start in range(0, len(keys), points):
            coords = selection.space.decode(keys[start : start + points], by_axis=True)
            for first in range(0, selection.spread, batch):
                cells = range(first, min(first + batch, selection.spread))
                target = traced[start : start + points, cells.start : cells.stop]
                target[...] = space.encode(*selection.inner_points(coords, cells)).reshape(target.shape)
        return selection.arranged(super().cells(traced.reshape(-1, *space.key_shape)))


def select(source: Source, axes: Index) -> Selection:
    return TracedSelection(source, axes) if isinstance(source, Remapped) else Selection(source, axes)
