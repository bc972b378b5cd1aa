"""Converts a tensor to a dask array of pydata/sparse or scipy chunks."""

import itertools
import math
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.model import Block, KeySpace, concatenate
from tensor_engine.runtime import Engine, Job, Task, TaskShare
from tensor_engine.store import Materialized, Scan, TensorData, key_ranges
from tensor_engine.tensor.scipy_output import compressed_rows
from tensor_engine.tensor.stream_arrays import reading_scratch

_CHUNK_ENTRIES = 2**22


def _coo_chunk(space: KeySpace, axis: int, fill: Any, span: range, blocks: Iterable[Block], expected: int) -> Any:
    block = concatenate([Block(space.array([]), np.empty(0, fill.dtype)), *blocks])
    coords = space.decode(block.keys, by_axis=True)
    coords[axis] -= span.start
    shape = (*space.shape[:axis], len(span), *space.shape[axis + 1 :])
    return import_extra("sparse", "sparse").COO(
        coords, block.values, shape, has_duplicates=False, sorted=True, fill_value=fill
    )


def _csr_chunk(space: KeySpace, dtype: np.dtype[Any], span: range, blocks: Iterable[Block], expected: int) -> Any:
    return import_extra("scipy.sparse", "scipy").csr_matrix(compressed_rows(space, dtype, span, blocks, expected))


def _read_chunk(
    make: Callable[..., Any], scan: Scan, span: range, count: int, memory: int, owner: Materialized | None
) -> Any:
    """Read the entries of one chunk of a dask array, and return them as ``make(span, blocks, count)`` builds it.

    `scan` reads the entries, of which there are about `count`. `span` is the range of positions that the chunk covers
    on the axis that is cut. `owner` keeps their scratch space alive.
    """
    with reading_scratch(owner._entries.parts if owner else ()):
        return make(span, scan.read(Task(memory, None)), count)  # type: ignore[arg-type]


def to_dask(data: TensorData, engine: Engine) -> Any:
    """Return a computed tensor as a dask array of pydata/sparse chunks, cut along its first axis longer than 1."""
    sparse, ndim = import_extra("sparse", "sparse"), data.space.ndim
    axis = next((axis for axis, size in enumerate(data.space.shape) if size > 1), 0)
    meta = sparse.COO(np.empty((ndim, 0), np.int64), np.empty(0, data.dtype), (0,) * ndim, fill_value=data.fill)
    return _chunked(data, engine, axis, partial(_coo_chunk, data.space, axis, data.fill), meta)


def to_dask_rows(data: TensorData, engine: Engine) -> Any:
    """Return a computed matrix as a dask array whose chunks are scipy ``csr_matrix`` objects of whole rows."""
    meta = import_extra("scipy.sparse", "scipy").csr_matrix((0, 0), dtype=data.dtype)
    return _chunked(data, engine, 0, partial(_csr_chunk, data.space, data.dtype), meta)


def _chunked(data: TensorData, engine: Engine, axis: int, make: Callable[..., Any], meta: Any) -> Any:
    """Return a computed tensor as a dask array that is cut along `axis` into chunks with about equally many entries.

    ``make(span, blocks, count)`` builds a chunk from its range of positions, its blocks of entries and about how many
    those are. `meta` is an empty chunk. All axes before `axis` must have length 1.
    """
    import dask.array

    shape, ndim = data.space.shape, data.space.ndim
    row = max(1, math.prod(shape[axis + 1 :]))
    with Job(engine, data.need) as job:
        scan, size = (
            data.scan(job),
            min(_CHUNK_ENTRIES, TaskShare.COLLECTED.of(job.memory) // (8 * ndim + 2 * data.schema.entry_bytes)),
        )
        ranges = list(key_ranges(scan, size, lambda key: key - key % row)) or [(0, None, 0)]
    spans = list(itertools.starmap(range, itertools.pairwise([*(low // row for low, _, _ in ranges), shape[axis]])))
    name, owner = f"sparse-tensor-{uuid.uuid4().hex}", data if isinstance(data, Materialized) else None
    graph = {}
    for number, (span, (_, _, count)) in enumerate(zip(spans, ranges, strict=True)):
        narrowed = scan.narrow(span.start * row, span.stop * row)
        index = [number * (other == axis) for other in range(ndim)]
        graph[name, *index] = (partial(_read_chunk, make, narrowed, span, count, job.memory, owner),)
    chunks = [tuple(map(len, spans)) if other == axis else (size,) for other, size in enumerate(shape)]
    return dask.array.Array(graph, name, tuple(chunks), meta=meta)
