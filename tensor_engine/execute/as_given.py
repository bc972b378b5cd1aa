"""Keeping entries that are already sorted, as those of a CSR matrix usually are, without sorting them again."""

import itertools
from collections.abc import Iterator

import numpy as np

from tensor_engine.ingest import Intake
from tensor_engine.model import Block, Field, Schema, group_starts, is_sorted
from tensor_engine.runtime import Job, Lifetime, Task, partition_size
from tensor_engine.store import BlockList, Materialized, Target, part_length, write_partitions

_WORTH_OPENING = 2**21  # Reading this many entries takes a task much longer than opening their files.


class _UnsortedError(Exception):
    pass


def _ascending(task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    last = -1
    for block in blocks:
        if block.first <= last or not is_sorted(block.keys) or group_starts(block.keys) is not None:
            raise _UnsortedError
        last = block.last
        yield block


def kept_as_given(job: Job, intake: Intake, fill: np.generic) -> Materialized | None:
    """Copy a caller's entries into a tensor without a sort, and return it. Return None unless their keys ascend.

    A repeated key also gives None. Unsorted input is usually noticed at once. It must be possible to read `intake`,
    which gives the entries, again.
    """
    schema = Schema.of(intake.space, Field(fill.dtype))
    length = max(part_length(job, intake.count or 0), partition_size(job, intake.count or 0, _WORTH_OPENING))
    partitions = (each.then(_ascending) for each in intake.partitions(job, schema, length))
    try:
        with job.keeping(origin := job.origin_of(intake, "as given")):
            target = Target(Lifetime.TENSOR, area := job.new_scratch())
            lists = write_partitions(job, "read", partitions, schema, target, intake.count)
            parts = [part for entries in lists for part in entries.parts]
    except _UnsortedError:
        return None
    if any(before.last >= after.first for before, after in itertools.pairwise(parts)):
        return None
    job.hand_over(area)
    kept = Materialized(intake.space, fill, BlockList(schema, parts), area, job.engine)
    kept.origin = origin
    return kept
