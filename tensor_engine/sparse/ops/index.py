"""Indexing, by NumPy's rules."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.blocks import Block, Field, Piece, Schema
from tensor_engine.dense import as_integer, boxes
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Engine, Job, Task
from tensor_engine.sparse.build import Destination
from tensor_engine.sparse.node import Flow, Node
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.base import scalar, sort
from tensor_engine.sparse.ops.broadcast import broadcast_shapes, padded
from tensor_engine.sparse.ops.pairs import Paired
from tensor_engine.sparse.window import Span

_WORTH_SKIPPING = 2**16  # entries between the wanted rows


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if hasattr(item, "_node"):
        raise TypeError("A SparseTensor cannot be an index. Call its todense() first, or use np.where(mask, t, fill).")
    if (position := as_integer(item)) is not None:
        return position
    array = np.asarray(item)
    if array.ndim and (array.dtype.kind in "biu" or (not array.size and not isinstance(item, np.ndarray))):
        return array if array.dtype.kind in "biu" else array.astype(np.int64)
    raise IndexError(
        f"An index must be an integer, a slice, None, ..., or an array of integers or booleans; got {item!r}."
    )


def _width(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _check_bounds(indices: Any, axis: int, size: int) -> None:
    for index in (indices,) if isinstance(indices, int) else (indices.min(), indices.max()) if indices.size else ():
        if not -size <= int(index) < size:
            raise IndexError(f"Index {index} is out of bounds for axis {axis} with size {size}.")


def _wrapped(indices: Array, size: int) -> Array:
    indices = indices.astype(np.int64)
    indices[indices < 0] += size
    return indices


def _read_positions(space: KeySpace, arrays: Sequence[Array], start: int, task: Task) -> Iterator[Block]:
    batch = task.batch(16 * space.ndim + 32)
    for first in range(0, len(arrays[0]), batch):
        axes = [_wrapped(array[first : first + batch], size) for array, size in zip(arrays, space.shape, strict=False)]
        numbers = np.arange(start + first, start + first + len(axes[0]))
        yield Block(space.encode(*axes, numbers), np.ones(len(numbers), bool))


def _read_mask(space: KeySpace, mask: Array, origin: Sequence[int], start: int, task: Task) -> Iterator[Block]:
    for box in boxes(mask.shape, task.batch(32 * space.ndim + 32)):
        found = [
            axis + (span.start + first) for axis, span, first in zip(mask[box].nonzero(), box, origin, strict=True)
        ]
        yield from _read_positions(space, found, start, task)
        start += len(found[0])


def _positions(space: KeySpace, pieces: Callable[[int], Iterator[Piece]], engine: Engine) -> Node:
    """An entry at each indexed point followed by its position. It is made now, as the caller's arrays may change."""
    with Job(engine) as job:
        scan = sort(job, Flow(pieces, space.shape[-1]), Schema.of(space, Field(np.dtype(bool))))
        return Destination(engine).keep_scan(job, scan, space, np.False_)


def _mask_positions(mask: Array, engine: Engine) -> Node:
    space = KeySpace((*mask.shape, int(np.count_nonzero(mask))))

    def pieces(length: int) -> Iterator[Piece]:
        start = 0
        for box in boxes(mask.shape, length):
            if count := int(np.count_nonzero(mask[box])):
                yield Piece(partial(_read_mask, space, mask[box], [span.start for span in box], start), count)
            start += count

    return _positions(space, pieces, engine)


def _array_positions(arrays: Sequence[Array], sizes: Sequence[int], engine: Engine) -> Node:
    arrays = np.broadcast_arrays(*arrays)
    count = arrays[0].size
    space = KeySpace((*sizes, count))

    def pieces(length: int) -> Iterator[Piece]:
        for start in range(0, count, length):
            span = slice(start, start + length)
            some = [array[span] if array.ndim == 1 else array.flat[span] for array in arrays]
            yield Piece(partial(_read_positions, space, some, start), len(some[0]))

    return _positions(space, pieces, engine)


def _first(values: Array, others: Array) -> Array:
    return values


def _pick(node: Node, axes: Sequence[int], positions: Node) -> Node:
    """The points of `axes` that `positions` lists, along one axis in the place of the first of them."""
    result = [(1, len(axes)) if axis == axes[0] else (0, axis) for axis in range(node.ndim) if axis not in axes[1:]]
    return Paired((node, positions), (axes, range(len(axes))), result, _first, node.fill, label="pick by index arrays")


def _fits(count: int, engine: Engine) -> bool:
    """Whether so many indices may be held."""
    return count * 8 <= engine.memory // 16


def _take(node: Node, axis: int, indices: Array, engine: Engine) -> Node:
    few_rows = axis == 0 and indices.size * _WORTH_SKIPPING < node.most
    if not few_rows and indices.size and _fits(indices.size, engine):
        wanted = _wrapped(indices.reshape(-1), node.shape[axis])
        if (wanted[1:] > wanted[:-1]).all():  # the order survives
            spans: list[Span] = [wanted if i == axis else range(size) for i, size in enumerate(node.shape)]
            return shapes.sliced(node, spans)
    return _pick(node, [axis], _array_positions([indices], [node.shape[axis]], engine))


def _is_mesh(arrays: Sequence[Array], ndim: int) -> bool:
    """Whether each array varies along axes of its own, after those of the one before, as from ``np.ix_``."""
    varying = [axis for array in arrays for axis, size in enumerate(padded(array.shape, ndim)) if size != 1]
    return all(first < second for first, second in itertools.pairwise(varying))


def _by_arrays(node: Node, given: dict[int, Array], engine: Engine) -> tuple[Node, list[int], tuple[int, ...]]:
    """Index with arrays, each under its first axis. Also gives the result's axes that they make, and their shape."""
    arrays: dict[int, Array] = {}
    for axis, array in given.items():
        if array.dtype != bool:
            arrays[axis] = array
        elif len(given) > 1 or _fits(array.ndim * int(np.count_nonzero(array)), engine):
            arrays.update(enumerate(array.nonzero(), axis))
        else:
            positions = _mask_positions(array, engine)
            return _pick(node, range(axis, axis + array.ndim), positions), [axis], positions.shape[-1:]
    try:
        picked = broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError as error:
        raise IndexError(f"The index arrays do not go together. {error}") from None
    for axis, array in arrays.items() if math.prod(picked) else ():
        _check_bounds(array, axis, node.shape[axis])
    axes = list(arrays)
    if math.prod(picked) and _is_mesh(list(arrays.values()), len(picked)):
        for axis, array in arrays.items():
            node = _take(node, axis, array, engine)
        return node, axes, picked
    positions = _array_positions(list(arrays.values()), [node.shape[axis] for axis in axes], engine)
    return _pick(node, axes, positions), axes[:1], picked


def index(node: Node, key: Any, engine: Engine) -> Any:
    """A node, or a scalar."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    if (ellipses := sum(item is ... for item in items)) > 1:
        raise IndexError("An index can have only one ellipsis.")
    if (rest := node.ndim - sum(map(_width, items))) < 0:
        raise IndexError(f"Too many indices: the tensor has {node.ndim} axes, and {node.ndim - rest} are indexed.")
    advanced = [i for i, item in enumerate(items) if isinstance(item, int | np.ndarray)]
    together = not advanced or advanced[-1] - advanced[0] < len(advanced)

    ranges: list[range] = []
    arrays: dict[int, Array] = {}
    shape: list[int] = []
    place = 0  # of the arrays' axes in the result
    for number, item in enumerate(items + [...] * (1 - ellipses)):
        axis = len(ranges)
        sizes = node.shape[axis : axis + (rest if item is ... else _width(item))]
        if together and advanced and number == advanced[0]:
            place = len(shape)
        if item is None:
            shape.append(1)
        elif item is ... or isinstance(item, slice):
            ranges += [range(size) if item is ... else range(size)[item] for size in sizes]
            shape += map(len, ranges[axis:])
        elif isinstance(item, int):
            _check_bounds(item, axis, sizes[0])
            ranges.append(range(item % sizes[0], item % sizes[0] + 1))
        else:
            if item.dtype == bool and item.shape != sizes:
                raise IndexError(
                    f"A boolean index of shape {item.shape} does not match the sizes {sizes} at axis {axis}."
                )
            arrays[axis] = item
            ranges += map(range, sizes)

    node = shapes.sliced(node, [shapes.tidy(span if span.step > 0 else span[::-1]) for span in ranges])
    node = shapes.flip(node, [axis for axis, span in enumerate(ranges) if span.step < 0])
    if not arrays:
        return shapes.reshape(node, shape) if shape else scalar(node, engine)
    node, axes, picked = _by_arrays(node, arrays, engine)
    return shapes.reshape(node if together else shapes.leading(node, axes), [*shape[:place], *picked, *shape[place:]])
