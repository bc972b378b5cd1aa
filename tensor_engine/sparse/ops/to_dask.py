"""A node as a dask array of pydata/sparse chunks."""

import itertools
import math
import uuid
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.blocks import Scan, concatenate, key_ranges
from tensor_engine.errors import import_extra
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Engine, Job, Task
from tensor_engine.sparse.node import Held, Node
from tensor_engine.streams.to_dask import reading_scratch

_CHUNK_ENTRIES = 2**22


def _chunk(scan: Scan, space: KeySpace, axis: int, span: range, fill: Any, memory: int, owner: Held | None) -> Any:
    """`owner` keeps the scan's scratch space alive."""
    with reading_scratch(owner._entries.parts if owner else ()):
        block = concatenate([scan.schema.empty(), *scan.read(Task(memory, None))])  # type: ignore[arg-type]
    coords = space.decode(block.keys, by_axis=True)
    coords[axis] -= span.start
    shape = (*space.shape[:axis], len(span), *space.shape[axis + 1 :])
    return import_extra("sparse", "sparse").COO(
        coords, block.values, shape, has_duplicates=False, sorted=True, fill_value=fill
    )


def to_dask(node: Node, engine: Engine) -> Any:
    """`node` is stored or held. Its first axis of several cells is cut wherever enough entries have passed."""
    import dask.array

    sparse = import_extra("sparse", "sparse")
    axis = next((axis for axis, size in enumerate(node.shape) if size > 1), 0)
    row = max(1, math.prod(node.shape[axis + 1 :]))
    with Job(engine, node.need) as job:
        scan, size = (
            node.scan(job),
            min(_CHUNK_ENTRIES, job.memory // 2 // (8 * node.ndim + 2 * node.schema.entry_bytes)),
        )
        edges = [low // row for low, _, _ in key_ranges(scan, size, lambda key: key - key % row)] or [0]
    spans = list(itertools.starmap(range, itertools.pairwise([*edges, node.shape[axis]])))
    name, owner = f"sparse-tensor-{uuid.uuid4().hex}", node if isinstance(node, Held) else None
    graph = {}
    for number, span in enumerate(spans):
        part = scan.narrow(span.start * row, span.stop * row)
        index = [number * (other == axis) for other in range(node.ndim)]
        graph[name, *index] = (partial(_chunk, part, node.space, axis, span, node.fill, job.memory, owner),)
    chunks = [tuple(map(len, spans)) if other == axis else (size,) for other, size in enumerate(node.shape)]
    meta = sparse.COO(
        np.empty((node.ndim, 0), np.int64), np.empty(0, node.dtype), (0,) * node.ndim, fill_value=node.fill
    )
    return dask.array.Array(graph, name, tuple(chunks), meta=meta)
