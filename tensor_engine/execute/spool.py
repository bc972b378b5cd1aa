"""The spool, which keeps entries in the order in which they come."""

from collections.abc import Iterable
from functools import partial

from tensor_engine.execute.flow import Flow
from tensor_engine.plan import Operator, Spool
from tensor_engine.runtime import Job, Lifetime, Partition, ScratchDir, TaskShare, grouped, partition_size
from tensor_engine.store import BlockList, Blocks, Scan, Target, cut, part_length, surveyed


def spool_target(job: Job, stage: Operator, readers: int | None, scratch: ScratchDir) -> Target:
    """Return where, and in blocks of what length, a plan's `stage` should store the entries that it keeps for later.

    If `readers` is given, the blocks are short enough for a task to hold one block from each of that many inputs.
    """
    assert isinstance(stage.action, Spool)
    length = readers and max(1, min(TaskShare.BLOCK.of(job.memory) // readers, 2**19) // stage.schema.entry_bytes)
    return Target(Lifetime.TENSOR if stage.action.is_result else Lifetime.JOB, scratch, block_length=length)


def writing_length(job: Job, count: int, loaded: int) -> int:
    """Return how many of a scan's `count` entries to give each task that copies them to storage.

    `loaded` is the number of entries that the scan holds in memory at once. A task gets several times as many if there
    are enough, because about half of those loaded lie outside its key range and are read in vain.
    """
    length, enough = part_length(job, count), loaded * (8 if job.scheduler.min_read else 4)
    return max(length, partition_size(job, count, enough)) if enough > length else length


def spool_partitions(job: Job, entries: Scan | Flow) -> Iterable[Blocks]:
    if isinstance(entries, Flow):  # Its input may be waiting in memory, and its count is a poor guide.
        return entries.cut(job, TaskShare.FLOW_LENGTH.of(job.memory))
    # A single list is cut between its blocks, so no extra block is read.
    loaded = 0 if isinstance(entries, BlockList) else entries.memory // entries.schema.entry_bytes
    return cut(entries, writing_length(job, entries.count, loaded))


def reopened(job: Job, entries: BlockList, is_ordered: bool) -> Scan | Flow:
    """Prepare entries that an earlier stage of a plan stored for being read by the next stage.

    Return a `Scan`, which can be read by key range, if `is_ordered`. Otherwise return a `Flow`, which can only be cut
    into partitions, whose counts are exact.
    """
    if is_ordered:
        return surveyed(job, entries) if entries.memory else entries
    parts = [Partition(BlockList(entries.schema, [part]).read, part.count) for part in entries.parts]
    return Flow(partial(grouped, parts), entries.count)
