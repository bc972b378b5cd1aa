"""Slicing, transposing and reshaping a source without reading it.

Each function returns the simplest view that will do.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np

from tensor_engine.sources.chunks import AxisChunks
from tensor_engine.sources.memory import ArraySource, FlatSource
from tensor_engine.sources.source import Index, Source
from tensor_engine.sources.views.boxed import Refolded, Sliced, Transposed, as_slice, sliced_chunking
from tensor_engine.sources.views.remapped import Remapped, ReshapeStep, SliceStep, TransposeStep
from tensor_engine.sources.views.reshaping import axis_groups, refolded_chunkings, reshaped_strides


def _view_of(source: Source, view: Source) -> Source:
    """Return a copy of `view`, a slice or rearrangement of `source`, that decodes its cells as `source` does.

    It also takes over the source's check for damaged bytes if it keeps all the cells. It has no axis names, as
    `DenseTensor` sets those.
    """
    view = copy.copy(view)
    view.attributes, view.unpacker = source.attributes, source.unpacker
    view.dims = ()
    view.verifier = source.verifier if math.prod(view.shape) == math.prod(source.shape) else None
    return view


def _empty(source: Source, shape: Index) -> Source:
    return ArraySource(np.empty(shape, source.dtype))


def _remapped(source: Source) -> Remapped:
    if isinstance(source, Remapped):
        return source
    return Remapped(source, (), {axis: axis for axis in range(source.ndim)}, source.shape)


def sliced(source: Source, cells: Sequence[range]) -> Source:
    """Return a view of a source that keeps the range ``cells[i]`` of each axis i."""
    cells = [some if len(some) > 1 else range(some.start, some.start + len(some)) for some in cells]
    shape = tuple(map(len, cells))
    if all(some == range(size) for some, size in zip(cells, source.shape, strict=True)):
        return source
    if isinstance(source, FlatSource):
        return _view_of(source, source.over(source.array[tuple(map(as_slice, cells))]))
    if not math.prod(shape):
        return _empty(source, shape)
    if isinstance(source, Sliced):
        composed = [outer[as_slice(some)] for outer, some in zip(source.cells, cells, strict=True)]
        return _view_of(source, sliced(source.base, composed))
    if not isinstance(source, Remapped):
        grid = [chunking for chunking in map(sliced_chunking, source.grid, cells) if chunking]
        if len(grid) == source.ndim:
            return _view_of(source, Sliced(source, cells, grid))
    view = _remapped(source)
    base = view.base
    plain = {axis: inner for axis, inner in view.plain.items() if sliced_chunking(base.grid[inner], cells[axis])}
    of_base = {inner: cells[axis] for axis, inner in plain.items()}
    base = sliced(base, [of_base.get(axis, range(size)) for axis, size in enumerate(base.shape)])
    step = SliceStep([range(len(some)) if axis in plain else some for axis, some in enumerate(cells)])
    return _view_of(source, Remapped(base, [*view.steps, step], plain, shape))


def transposed(source: Source, axes: Index) -> Source:
    if axes == tuple(range(source.ndim)):
        return source
    if isinstance(source, FlatSource):
        return _view_of(source, source.over(source.array.transpose(axes)))
    if isinstance(source, Transposed):
        return _view_of(source, transposed(source.base, tuple(source.axes[axis] for axis in axes)))
    if not isinstance(source, Remapped):
        return _view_of(source, Transposed(source, axes))
    plain = {axes.index(axis): inner for axis, inner in source.plain.items()}
    shape = tuple(source.shape[axis] for axis in axes)
    return _view_of(source, Remapped(source.base, [*source.steps, TransposeStep(axes)], plain, shape))


def reshaped(source: Source, shape: Index) -> Source:
    """Return a view of a source with a new `shape`, which must have the same number of cells."""
    if shape == source.shape:
        return source
    if isinstance(source, FlatSource) and reshaped_strides(source.shape, source.array.strides, shape, 1) is not None:
        return _view_of(source, source.over(source.array.reshape(shape)))
    if not math.prod(shape):
        return _empty(source, shape)
    groups = axis_groups(source.shape, shape)
    if not isinstance(source, Remapped) and not source.resident:
        chunkings: dict[int, AxisChunks] = {}
        for old, new in groups:
            refolded = refolded_chunkings([source.grid[axis] for axis in old], tuple(shape[axis] for axis in new))
            if refolded is None:
                break
            chunkings.update(zip(new, refolded, strict=True))
        else:
            grid = [chunkings.get(axis, AxisChunks(1)) for axis in range(len(shape))]
            return _view_of(source, Refolded(source, groups, grid))
    view = _remapped(source)
    if not shape:  # A traced view needs at least one axis.
        return _view_of(source, Refolded(view, (), ()))
    plain = {new[0]: view.plain[old[0]] for old, new in groups if len(old) == len(new) == 1 and old[0] in view.plain}
    return _view_of(source, Remapped(view.base, [*view.steps, ReshapeStep(source.shape, shape, groups)], plain, shape))
