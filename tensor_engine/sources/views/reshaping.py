"""The arithmetic of a reshape: which axes go together, and what becomes of their chunks and strides."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensor_engine.sources.chunks import AxisChunks
from tensor_engine.sources.source import Index

#: A group is some old axes, and the new axes that hold the same cells.
Group: TypeAlias = tuple[Index, Index]


def resolved_shape(old: Index, wanted: Sequence[Any]) -> Index:
    """Return the shape `wanted` with a -1 replaced by its size, and raise unless it has as many cells as `old`."""
    shape, cells = tuple(map(operator.index, wanted)), math.prod(old)
    known = math.prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and known > 0:
        shape = tuple(cells // known if size == -1 else size for size in shape)
    if min(shape, default=0) < 0 or math.prod(shape) != cells:
        raise ValueError(
            f"Cannot reshape {old} into {tuple(wanted)}. Give a shape of {cells} cells, with at most one -1."
        )
    if max(shape, default=0) >= 2**63:
        raise ValueError(f"Cannot reshape {old} into {shape}: an axis holds at most 2**63 - 1 cells. Keep more axes.")
    return shape


def axis_groups(old: Index, new: Index) -> list[Group]:
    """Return the smallest groups of old and new axes that hold the same cells under a reshape.

    The shapes must have at least one cell. Axes of size 1 are in no group.
    """
    waiting = [[axis for axis, size in enumerate(shape) if size != 1][::-1] for shape in (old, new)]
    groups = []
    while waiting[0]:
        left, right = [waiting[0].pop()], [waiting[1].pop()]
        while excess := math.prod(old[axis] for axis in left) - math.prod(new[axis] for axis in right):
            (right if excess > 0 else left).append(waiting[excess > 0].pop())
        groups.append((tuple(left), tuple(right)))
    return groups


def c_strides(shape: Index, itemsize: int) -> Index:
    return tuple(itemsize * math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def reshaped_strides(old: Index, strides: Index, new: Index, itemsize: int) -> Index | None:
    """Return the strides of an array after a reshape from `old` to `new`, or None if NumPy would have to copy it."""
    if not math.prod(old):
        return c_strides(new, itemsize)
    found: dict[int, int] = {}
    for left, right in axis_groups(old, new):
        if tuple(strides[axis] for axis in left) != c_strides(tuple(old[axis] for axis in left), strides[left[-1]]):
            return None
        found.update(zip(right, c_strides(tuple(new[axis] for axis in right), strides[left[-1]]), strict=True))
    stride = itemsize
    for axis in reversed(range(len(new))):
        stride = found.setdefault(axis, stride) * new[axis]
    return tuple(found[axis] for axis in range(len(new)))


def refolded_chunkings(chunkings: Sequence[AxisChunks], sizes: Index) -> list[AxisChunks] | None:
    """Return the chunkings that keep every chunk whole when axes with `chunkings` are reshaped to `sizes`.

    Return None if the old chunks do not form a regular grid on the new axes.
    """
    if len(chunkings) == len(sizes) == 1:
        return list(chunkings)
    # On both sides the chunks must be equally long stretches of the group's cells.
    length, whole = 1, True
    for position, chunking in reversed(list(enumerate(chunkings))):
        if not chunking.step or (not whole and chunking.step > 1) or (position and chunking.size % chunking.step):
            return None
        length, whole = length * chunking.step, whole and chunking.count == 1
    refolded: list[AxisChunks] = []
    for position, size in reversed(list(enumerate(sizes))):
        step = min(size, length)
        if length % step or (position and size % step):
            return None
        refolded.insert(0, AxisChunks(size, step))
        length //= step
    return refolded
