"""Turns a stream's result into dask arrays that read from scratch space."""

import itertools
import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensor_engine.errors import CorruptionError, UsageError
from tensor_engine.execute import Executor, Flow, result_partitions
from tensor_engine.model import Array, Block, KeySpace, concatenate
from tensor_engine.runtime import DriverShare, Job
from tensor_engine.store import BlockList, Part, Scan, StoredPart, Target, write_partitions
from tensor_engine.tensor.items import ItemForm

_CHUNK_BYTES = 2**28


@contextmanager
def reading_scratch(parts: Iterable[Part]) -> Iterator[None]:
    """Turn a CorruptionError into a UsageError about a closed engine if the scratch space of `parts` is gone.

    This is a context manager for dask workers, which cannot ask the engine itself.
    """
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
    """Load either the coordinates of `entries`, if `position` is 0, or else their column of values at that position.

    The coordinates are decoded from flat indices into `space`. Without `space`, the flat indices are returned.
    """
    blocks = (Block(block.arrays[position]) for block in entries.blocks())
    with reading_scratch(entries.parts):
        array = concatenate([Block(entries.schema.fields[position].empty(0)), *blocks]).keys
    return space.decode(array) if space and not position else array


def input_lengths(executor: Executor, row_chunks: Sequence[float] | None) -> list[int] | None:
    """Return the number of rows in each chunk of the dask array of coordinates at which a stream looks up values.

    `row_chunks` has the numbers that dask knows. If any is NaN, the counts come from `executor`, which must have run.
    Without `row_chunks`, the coordinates are not in dask, and the result is None.
    """
    if not row_chunks:
        return None
    return executor.input_lengths if any(map(math.isnan, row_chunks)) else list(map(int, row_chunks))


def dask_arrays(job: Job, phase: str, given: Scan | Flow, form: ItemForm, lengths: Sequence[int] | None) -> list[Any]:
    """Write a stream's entries, `given`, to scratch space, and return dask arrays of their coordinates and columns.

    `phase` names this step of the job. If the keys are row numbers, `lengths` may give the lengths of the chunks.
    """
    import dask.array

    area = job.new_scratch()
    # Each part becomes a chunk, which a dask task loads whole.
    target = Target(None, area, part_length=min(DriverShare.DASK_CHUNK.of(job.budget), _CHUNK_BYTES) // form.item_bytes)
    partitions = result_partitions(job, given, form.schema)
    written = list(write_partitions(job, phase, partitions, form.schema, target, given.count))
    job.hand_over(area)
    job.engine._kept.append(area)
    whole = BlockList(form.schema, (part for entries in written for part in entries.parts))
    job.counts["entries_out"] += whole.count
    if lengths is None:
        chunks = [BlockList(form.schema, [part]) for part in whole.parts] or [whole]
        lengths = [chunk.count for chunk in chunks]
    else:
        chunks = [whole.narrow(*span) for span in itertools.pairwise([0, *itertools.accumulate(lengths)])]

    arrays = []
    for position, field in enumerate(form.schema.fields):
        if position or form.space:
            meta = field.empty(0) if position or not form.space else form.space.decode(field.empty(0))
            name = f"{'values' if position else 'coords'}-{uuid.uuid4().hex}"
            graph = {
                (name, number, *[0] * (meta.ndim - 1)): (partial(_load, chunk, form.space, position),)
                for number, chunk in enumerate(chunks)
            }
            arrays.append(dask.array.Array(graph, name, (tuple(lengths), *((n,) for n in meta.shape[1:])), meta=meta))
    return arrays
