"""A tensor as a dask array of pydata/sparse chunks."""

import itertools
import math
import uuid
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.model import KeySpace, concatenate
from tensor_engine.runtime import Engine, Job, Task, TaskShare
from tensor_engine.store import Materialized, Scan, TensorData, key_ranges
from tensor_engine.tensor.stream_arrays import reading_scratch

_CHUNK_ENTRIES = 2**22


def _chunk(
    scan: Scan, space: KeySpace, axis: int, span: range, fill: Any, memory: int, owner: Materialized | None
) -> Any:
    """`owner` keeps the scan's scratch space alive."""
    with reading_scratch(owner._entries.parts if owner else ()):
        block = concatenate([scan.schema.empty(), *scan.read(Task(memory, None))])  # type: ignore[arg-type]
    coords = space.decode(block.keys, by_axis=True)
    coords[axis] -= span.start
    shape = (*space.shape[:axis], len(span), *space.shape[axis + 1 :])
    return import_extra("sparse", "sparse").COO(
        coords, block.values, shape, has_duplicates=False, sorted=True, fill_value=fill
    )


def to_dask(data: TensorData, engine: Engine) -> Any:
    """The first axis of several cells is cut wherever enough entries have passed."""
    import dask.array

    sparse = import_extra("sparse", "sparse")
    shape, ndim = data.space.shape, data.space.ndim
    axis = next((axis for axis, size in enumerate(shape) if size > 1), 0)
    row = max(1, math.prod(shape[axis + 1 :]))
    with Job(engine, data.need) as job:
        scan, size = (
            data.scan(job),
            min(_CHUNK_ENTRIES, TaskShare.COLLECTED.of(job.memory) // (8 * ndim + 2 * data.schema.entry_bytes)),
        )
        edges = [low // row for low, _, _ in key_ranges(scan, size, lambda key: key - key % row)] or [0]
    spans = list(itertools.starmap(range, itertools.pairwise([*edges, shape[axis]])))
    name, owner = f"sparse-tensor-{uuid.uuid4().hex}", data if isinstance(data, Materialized) else None
    graph = {}
    for number, span in enumerate(spans):
        narrowed = scan.narrow(span.start * row, span.stop * row)
        index = [number * (other == axis) for other in range(ndim)]
        graph[name, *index] = (partial(_chunk, narrowed, data.space, axis, span, data.fill, job.memory, owner),)
    chunks = [tuple(map(len, spans)) if other == axis else (size,) for other, size in enumerate(shape)]
    meta = sparse.COO(np.empty((ndim, 0), np.int64), np.empty(0, data.dtype), (0,) * ndim, fill_value=data.fill)
    return dask.array.Array(graph, name, tuple(chunks), meta=meta)
