"""A scan of all the cells of a tensor with a background, which computes them a tile at a time."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensor_engine.execute.loading import Loaded
from tensor_engine.model import Array, Block, KeySpace, Schema, differs
from tensor_engine.plan import FillTiles
from tensor_engine.runtime import Task
from tensor_engine.store import Scan

#: The most cells of a tile. With its temporaries, it then stays in the processor's cache.
TILE_CELLS = 2**15
#: The memory for one cell of a tile: its key, its value, and the temporaries of a formula.
CELL_BYTES = 96


def tiles(space: KeySpace, keys: range, max_cells: int) -> Iterator[tuple[range, tuple[slice, ...]]]:
    """Cut a range of keys into rectangular pieces of at most `max_cells` consecutive cells.

    Yield each piece's range of keys, and its slice of each axis.
    """
    strides, start = [math.prod(space.shape[axis + 1 :]) for axis in range(space.ndim)], keys.start
    while start < keys.stop:
        room, point = min(max_cells, keys.stop - start), space.point(start)
        axis = next(axis for axis, stride in enumerate(strides) if stride <= room and not start % stride)
        count = min(room // strides[axis], space.shape[axis] - point[axis])
        lengths = [*[1] * axis, count, *space.shape[axis + 1 :]]
        stop = start + count * strides[axis]
        yield range(start, stop), tuple(slice(at, at + length) for at, length in zip(point, lengths, strict=True))
        start = stop


def within(array: Array, box: Sequence[slice]) -> Array:
    """Return ``array[box]`` for the slices `box`, except that axes of size 1 stay whole, so that they broadcast."""
    return array[tuple(slice(None) if size == 1 else span for size, span in zip(array.shape, box, strict=True))]


class TileScan(Scan):
    """Reads all cells of a tensor in order: its stored `entries`, and between them the values of a formula.

    The formula is ``action.evaluate``, and its arguments are the `terms`, which are held in memory and broadcast to the
    tensor's shape. Computed values that equal ``action.dropped`` are left out, unless that is None.
    """

    def __init__(self, action: FillTiles, entries: Scan, terms: Sequence[Callable[[], Loaded]], schema: Schema) -> None:
        self._action, self._entries, self._terms, self.schema = action, entries, terms, schema
        self._keys = range(action.space.cells)

    @property
    def count(self) -> int:
        return len(self._keys)

    @property
    def memory(self) -> int:
        return self._entries.memory

    @property
    def free_grain(self) -> int:
        return 0

    def read(self, task: Task) -> Iterator[Block]:
        action, blocks = self._action, self._entries.read(task)
        terms = [get().values.reshape(shape) for get, shape in zip(self._terms, action.shapes, strict=True)]
        ahead = next(blocks, None)
        for keys, box in tiles(action.space, self._keys, min(TILE_CELLS, task.batch(CELL_BYTES))):
            task.checkpoint()
            tile = np.empty([span.stop - span.start for span in box], self.schema.columns[0].dtype)
            tile[...] = action.evaluate(*(within(term, box) for term in terms))
            values = tile.reshape(-1)
            kept = None if action.dropped is None else differs(values, action.dropped)
            while ahead is not None and ahead.first < keys.stop:
                inside = ahead.between(keys.start, keys.stop)
                places = (inside.keys - inside.keys.dtype.type(keys.start)).astype(np.intp)
                values[places] = inside.values
                if kept is not None:
                    kept[places] = True
                ahead = ahead[len(inside) :] if len(inside) < len(ahead) else next(blocks, None)
            block = Block(np.arange(keys.start, keys.stop, dtype=action.space.dtype), values)
            if len(block := block if kept is None else block.where(kept)):
                yield block

    def narrow(self, low: int, high: int | None) -> Scan:
        scan = copy.copy(self)
        scan.first = max(self._keys.start, low)
        scan._keys = range(scan.first, self._keys.stop if high is None else min(self._keys.stop, high))
        scan._entries = self._entries.narrow(low, high)
        return scan

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        return ((key, min(grain, self._keys.stop - key)) for key in self._keys[::grain])
