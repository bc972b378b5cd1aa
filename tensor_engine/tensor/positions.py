"""Reads index arrays and masks of any size, a part at a time."""

import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from tensor_engine.execute import node_blocks, scalar
from tensor_engine.ingest import ColumnReader, Columns, ReaderIntake
from tensor_engine.model import Array, Extreme, KeySpace, Sum, batches, padded
from tensor_engine.plan import Node, SinkKind, broadcast, reduction
from tensor_engine.runtime import DriverShare, Engine, Job, MinMemory, Partition, ScratchDir
from tensor_engine.sources import ArraySource, RawSource, Source, boxes, read_all, recalling, views
from tensor_engine.sources.chunks import VIRTUAL_CHUNK_BYTES
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.build import BuildOptions, Destination, as_node, from_intake

_MAX_TRUE_CELLS = 2**36


def fits(count: int, engine: Engine) -> bool:
    """Return whether `count` int64 indices fit in the share of the engine's memory budget that one block may take."""
    return count * 8 <= DriverShare.BLOCK.of(engine.memory)


def check_bounds(index: int, axis: int, size: int) -> None:
    if not -size <= index < size:
        raise IndexError(f"Index {index} is out of bounds for axis {axis} with size {size}.")


def read_indices(source: Source, axis: int, size: int) -> Array:
    """Read a non-empty array of indices into memory as int64, with negative ones counted from the end of the axis.

    Raises IndexError if one is out of bounds for the axis, which has the number `axis` and the length `size`.
    """
    indices = read_all(source)
    for index in indices.min(), indices.max():
        check_bounds(int(index), axis, size)
    indices = indices.astype(np.int64, copy=False)
    return np.add(indices, size, out=indices, where=indices < 0)


def _true_points(mask: Node, engine: Engine) -> Iterator[Array]:
    """Yield the coordinates of a mask's true entries in row-major order, as arrays with a row for each axis."""
    with Job(engine) as job:
        blocks = node_blocks(job, mask, SinkKind.ORDERED, paced=True)
        for block in batches(blocks, job.local_task().batch(16 * mask.ndim + 32)):
            yield mask.space.decode(block.where(block.values).keys, by_axis=True)


def with_false_fill(mask: Node, engine: Engine) -> Node:
    """Convert a boolean node whose fill value is True to an equal one whose fill value is False, by storing every cell.

    Raises ValueError if it has more than 2**36 cells.
    """
    if mask.space.cells > _MAX_TRUE_CELLS:
        raise ValueError(
            f"The mask's fill value is True, so it would pick nearly all of its {mask.space.cells:,} cells one by one; "
            f"the limit is {_MAX_TRUE_CELLS:,}. To keep the shape, use np.where(mask, t, fill)."
        )
    everywhere = broadcast(as_node(np.ones([1] * mask.ndim, bool), engine), mask.shape)
    return elementwise.map_stored(everywhere, np.logical_and, [mask])


def mask_indices(mask: Source | Node, engine: Engine, area: ScratchDir) -> list[Source]:
    """Return the indices of a mask's true cells, as `np.nonzero` does.

    If they do not fit in memory, they are written to the scratch space `area`.
    """
    if isinstance(mask, Source):
        if not isinstance(mask, ArraySource) and fits(math.prod(mask.shape) // 8, engine):
            mask = ArraySource(read_all(mask))
        if isinstance(mask, ArraySource) and fits(mask.ndim * int(np.count_nonzero(mask.array)), engine):
            return list(map(ArraySource, mask.array.nonzero()))
        mask = as_node(mask, engine)
    elif mask.fill:
        mask = with_false_fill(mask, engine)
    if fits(mask.ndim * mask.max_entries, engine):
        return list(map(ArraySource, np.hstack([np.empty((mask.ndim, 0), np.int64), *_true_points(mask, engine)])))
    storage, names, count = area.storage(), [uuid.uuid4().hex for _ in mask.shape], 0
    with ExitStack() as stack:
        uploads = []
        for name in names:
            uploads.append(storage.upload(name))
            stack.callback(uploads[-1].abandon)
        for axes in _true_points(mask, engine):
            count += axes.shape[1]
            for upload, indices in zip(uploads, axes, strict=True):
                upload.write(indices.tobytes())
        for upload in uploads:
            upload.finish()
    nbytes = min(VIRTUAL_CHUNK_BYTES, DriverShare.CHUNK.of(engine.memory) // mask.ndim)
    return [RawSource(storage, name, 0, (count,), np.dtype(np.int64), chunk_bytes=nbytes) for name in names]


def _held(source: Source, among: int, engine: Engine) -> Source:
    """Read a source into memory if `among` sources of its size would fit there, and otherwise return it unchanged."""
    is_small = not source.resident and fits(among * math.prod(source.shape), engine)
    return ArraySource(read_all(source)) if is_small else source


def _within(source: Source, box: Sequence[slice]) -> Source:
    """Return the view of a dense array that is needed for the slices `box` of the shape that it is broadcast to."""
    cells = [range(size) if size == 1 else range(size)[span] for size, span in zip(source.shape, box, strict=True)]
    return views.sliced(source, cells)


def _sizes(box: Sequence[slice]) -> list[int]:
    return [span.stop - span.start for span in box]


def _read(
    given: dict[int, Source], sizes: Sequence[int], shape: Sequence[int], start: int, batch: int
) -> Iterator[list[Array]]:
    with ExitStack() as stack:
        sources = {axis: stack.enter_context(recalling(source)) for axis, source in given.items()}
        for box in boxes(shape, batch):
            axes = [
                np.broadcast_to(read_indices(_within(source, box), axis, sizes[axis]), _sizes(box)).reshape(-1)
                for axis, source in sources.items()
            ]
            count = len(axes[0])
            yield [*axes, np.arange(start, start + count), np.ones(count, bool)]
            start += count


class _IndexReader(ColumnReader):
    """Reads index arrays as a table, with a row for each cell of their broadcast shape, `picked`.

    A row holds the index on each `given` axis of a tensor of `shape`, the row's own number, and True.
    """

    def __init__(self, given: dict[int, Source], shape: Sequence[int], picked: Sequence[int]) -> None:
        self._given, self._shape, self._picked = given, shape, picked
        self.count, self.dtype = math.prod(picked), np.dtype(bool)
        self.need = sum((source.need for source in given.values()), MinMemory())
        self.is_in_dask = any(source.is_in_dask for source in given.values())

    def for_workers(self, job: Job) -> ColumnReader:
        return _IndexReader(
            {axis: each.for_workers(job) for axis, each in self._given.items()}, self._shape, self._picked
        )

    def partitions(self, length: int) -> Iterator[Columns]:
        sources = [views.reshaped(source, padded(source.shape, len(self._picked))) for source in self._given.values()]
        chunk = max(source.chunk_bytes // source.stored_dtype.itemsize * (not source.resident) for source in sources)
        start = 0
        for box in boxes(self._picked, max(length, chunk)):
            subsets = [subset.only(subset.indices()) for subset in (_within(source, box) for source in sources)]
            read = partial(_read, dict(zip(self._given, subsets, strict=True)), self._shape, _sizes(box), start)
            yield Partition(
                read, count := math.prod(_sizes(box)), inputs=[each for subset in subsets for each in subset.inputs]
            )
            start += count


def positions(given: dict[int, Source], shape: Sequence[int], picked: Sequence[int], engine: Engine) -> Node:
    """Return a node with an entry for each point that index arrays pick from a tensor of `shape`.

    The arrays are broadcast to `picked`. An entry's coordinates are the point, followed by its position in the result.
    The node is computed at once, because the caller's arrays may change.
    """
    reader = _IndexReader({axis: _held(source, len(given), engine) for axis, source in given.items()}, shape, picked)
    space = KeySpace((*(shape[axis] for axis in given), math.prod(picked)))
    return from_intake(ReaderIntake(reader, space), BuildOptions("first"), Destination(engine))


def max_repeats(points: Node, engine: Engine) -> int:
    """Return the greatest number of times that index arrays pick the same point.

    `points` has an entry for each pick, whose coordinates are the point followed by its position in the result.
    """
    if points.max_entries < 2:
        return points.max_entries
    dtype = np.dtype(np.int64)
    counts = reduction(points, range(points.ndim - 1), partial(Sum, dtype), "count")
    return int(scalar(reduction(counts, [], partial(Extreme, np.maximum, dtype), "maximum"), engine))
