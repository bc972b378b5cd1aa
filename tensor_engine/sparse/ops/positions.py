"""Index arrays and masks of any size, read a part at a time."""

import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from tensor_engine.blocks import Block, Field, Piece, Schema, batches, deliver
from tensor_engine.dense import ArraySource, RawSource, Source, boxes, read_all, recalling, views
from tensor_engine.dense.grid import VIRTUAL_CHUNK_BYTES
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Area, Engine, Job, Need, Task
from tensor_engine.sort import result_pieces
from tensor_engine.sparse.build import Destination
from tensor_engine.sparse.from_arrays import as_node
from tensor_engine.sparse.node import Flow, Node
from tensor_engine.sparse.ops.base import sort
from tensor_engine.sparse.ops.broadcast import padded


def fits(count: int, engine: Engine) -> bool:
    """Whether so many indices may be held."""
    return count * 8 <= engine.memory // 16


def check_bounds(index: int, axis: int, size: int) -> None:
    if not -size <= index < size:
        raise IndexError(f"Index {index} is out of bounds for axis {axis} with size {size}.")


def read_indices(source: Source, axis: int, size: int) -> Array:
    """All of a source that is not empty, checked, as int64 that count from the start of the axis."""
    indices = read_all(source)
    for index in indices.min(), indices.max():
        check_bounds(int(index), axis, size)
    indices = indices.astype(np.int64, copy=False)
    return np.add(indices, size, out=indices, where=indices < 0)


def _true_points(mask: Node, engine: Engine) -> Iterator[Array]:
    """In row-major order, by axis."""
    with Job(engine, mask.need) as job:
        scan = mask.scan(job)
        blocks = deliver(job, "read", result_pieces(job, scan, mask.schema), mask.schema, scan.count)
        for block in batches(blocks, job.local_task().batch(16 * mask.ndim + 32)):
            yield mask.space.decode(block.where(block.values).keys, by_axis=True)


def mask_indices(mask: Source | Node, engine: Engine, area: Area) -> list[Source]:
    """What `np.nonzero` gives: in memory if it fits, and otherwise in `area`."""
    if isinstance(mask, Source):
        if not isinstance(mask, ArraySource) and fits(math.prod(mask.shape) // 8, engine):
            mask = ArraySource(read_all(mask))
        if isinstance(mask, ArraySource) and fits(mask.ndim * int(np.count_nonzero(mask.array)), engine):
            return list(map(ArraySource, mask.array.nonzero()))
        mask = as_node(mask, engine)
    if fits(mask.ndim * mask.most, engine):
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
    nbytes = min(VIRTUAL_CHUNK_BYTES, engine.memory // (64 * mask.ndim))
    return [RawSource(storage, name, 0, (count,), np.dtype(np.int64), chunk_bytes=nbytes) for name in names]


def _held(source: Source, among: int, engine: Engine) -> Source:
    """In memory, if it fits there beside others, `among` in all."""
    is_small = not source.resident and fits(among * math.prod(source.shape), engine)
    return ArraySource(read_all(source)) if is_small else source


def _within(source: Source, box: Sequence[slice]) -> Source:
    """The part of a source that is broadcast over a box."""
    cells = [range(size) if size == 1 else range(size)[span] for size, span in zip(source.shape, box, strict=True)]
    return views.sliced(source, cells)


def _sizes(box: Sequence[slice]) -> list[int]:
    return [span.stop - span.start for span in box]


def _read(space: KeySpace, given: dict[int, Source], shape: Sequence[int], start: int, task: Task) -> Iterator[Block]:
    with ExitStack() as stack:
        sources = {axis: stack.enter_context(recalling(source)) for axis, source in given.items()}
        for box in boxes(shape, task.batch(24 * space.ndim + 16)):
            axes = [
                np.broadcast_to(read_indices(_within(source, box), axis, size), _sizes(box)).reshape(-1)
                for (axis, source), size in zip(sources.items(), space.shape, strict=False)
            ]
            count = len(axes[0])
            yield Block(space.encode(*axes, np.arange(start, start + count)), np.ones(count, bool))
            start += count


def positions(given: dict[int, Source], shape: Sequence[int], picked: Sequence[int], engine: Engine) -> Node:
    """For the indices of some axes of `shape`, broadcast to `picked`: an entry at each point followed by its position.

    It is made now, as the caller's arrays may change.
    """
    given = {axis: _held(source, len(given), engine) for axis, source in given.items()}
    chunk = max(source.chunk_bytes // source.stored_dtype.itemsize * (not source.resident) for source in given.values())
    space = KeySpace((*(shape[axis] for axis in given), math.prod(picked)))
    with Job(engine, sum((source.need for source in given.values()), Need())) as job:

        def pieces(length: int) -> Iterator[Piece]:
            ready, start = [source.for_job(job) for source in given.values()], 0
            ready = [views.reshaped(source, tuple(padded(source.shape, len(picked)))) for source in ready]
            for box in boxes(picked, max(length, chunk)):
                parts = (_within(source, box) for source in ready)
                some = {axis: part.only(part.indices()) for axis, part in zip(given, parts, strict=True)}
                yield Piece(partial(_read, space, some, _sizes(box), start), count := math.prod(_sizes(box)))
                start += count

        scan = sort(job, Flow(pieces, space.shape[-1]), Schema.of(space, Field(np.dtype(bool))))
        return Destination(engine).keep_scan(job, scan, space, np.False_)
