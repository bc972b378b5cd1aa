"""A stream's result as dask arrays over scratch space."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensor_engine.blocks import Block, BlockList, Part, StoredPart, Target, concatenate, write_pieces
from tensor_engine.errors import CorruptionError, UsageError
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Area, Job
from tensor_engine.streams.plan import Plan, Work

_CHUNK_BYTES = 2**28


@contextmanager
def reading_scratch(parts: Iterable[Part]) -> Iterator[None]:
    """Tells removed scratch space from damage. A worker cannot ask the engine whether it has closed."""
    try:
        yield
    except CorruptionError:
        if any(isinstance(part, StoredPart) and not any(part.storage.walk("")) for part in parts):
            raise UsageError(
                "This dask array reads from scratch space that is gone, as it is once its engine is closed. "
                "Compute or save the array before the engine closes."
            ) from None
        raise


def _load(entries: BlockList, space: KeySpace | None, position: int) -> Array:
    """One array of some entries: their coordinates, or a column."""
    blocks = (Block(block.arrays[position]) for block in entries.blocks())
    with reading_scratch(entries.parts):
        array = concatenate([Block(entries.schema.fields[position].empty(0)), *blocks]).keys
    return space.decode(array) if space and not position else array


def dask_arrays(job: Job, plan: Plan, work: Work) -> list[Any]:
    """Run the last phase. The arrays are those of `Plan.arrays`."""
    import dask.array

    area = Area(job.engine._scratch)
    # Each part becomes a chunk, which a dask task loads whole.
    target = Target(None, area, part_length=min(job.budget // 2, _CHUNK_BYTES) // plan.item_bytes)
    try:
        written = list(write_pieces(job, work.phase, work.pieces, plan.schema, target, work.total))
    except BaseException:
        job.stop()
        area.close()
        raise
    job.engine._kept.append(area)
    whole = BlockList(plan.schema, (part for entries in written for part in entries.parts))
    job.counts["entries_out"] += whole.count
    if work.chunks is None:
        chunks = [BlockList(plan.schema, [part]) for part in whole.parts] or [whole]
        lengths = [chunk.count for chunk in chunks]
    else:
        lengths = list(work.chunks)
        chunks = [whole.narrow(*span) for span in itertools.pairwise([0, *itertools.accumulate(lengths)])]

    arrays = []
    for position, field in enumerate(plan.schema.fields):
        if position or plan.space:
            meta = field.empty(0) if position or not plan.space else plan.space.decode(field.empty(0))
            name = f"{'values' if position else 'coords'}-{uuid.uuid4().hex}"
            graph = {
                (name, number, *[0] * (meta.ndim - 1)): (partial(_load, chunk, plan.space, position),)
                for number, chunk in enumerate(chunks)
            }
            arrays.append(dask.array.Array(graph, name, (tuple(lengths), *((n,) for n in meta.shape[1:])), meta=meta))
    return arrays
