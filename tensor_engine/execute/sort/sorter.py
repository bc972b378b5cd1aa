"""The phases of the sort: making runs, and merging them until one pass can finish the job."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from tensor_engine.errors import BudgetError
from tensor_engine.execute.sort.combine import run_bytes
from tensor_engine.execute.sort.frame_merge import MergedByGroups, MergedByKeys, has_long_stretches, suits_key_merge
from tensor_engine.execute.sort.merge import Merged
from tensor_engine.execute.sort.runs import RunMaker, RunStep
from tensor_engine.model import BucketLayout, Combine, Schema
from tensor_engine.runtime import (
    DriverShare,
    Job,
    Lifetime,
    Partition,
    ScratchDir,
    Task,
    TaskShare,
    format_size,
    partition_size,
)
from tensor_engine.store import (
    BlockList,
    Blocks,
    MemoryPart,
    Part,
    Scan,
    Target,
    key_ranges,
    surveyed,
    write_partitions,
)

_BATCHES_BYTES = 2**25  # At least this much is left for reading input and writing a run, if the run takes all the rest.
# A run of the first length sorts fastest, and is used while that makes few runs. A sort longer than the second
# could not be interrupted promptly.
_RUN_LENGTH = 2**21, 2**24
_BUCKETED_RUN = 2**26  # This is the longest run of a transpose, which is sorted a batch at a time.
_FEW_RUNS = 8
_SAMPLED_PARTITIONS = 8
_BLOCK_BYTES = 2**12, 2**19  # These are the least and the greatest size of a run's block.
_REQUEST_BYTES = 2**22
_DECODING_BYTES = 2**22  # With this much memory, a list decodes as many blocks at once as it ever does.
# Block sizes allow for the first fan-in if the input's size is unknown. The second is the most in any case.
_FAN_IN = 256, 512
# If the input's size is unknown, this many first runs have longer blocks, as they may be all there are.
_FIRST_RUNS = 16
_MIN_FAN_IN = 12  # Very short blocks cost more than another pass does, as long as a merge takes this many runs.
_GOOD_BLOCK = 2048  # A block with fewer entries than this counts as very short.
_RUN_RECORD = 2**10  # The driver needs this many bytes for a run, and for what it is merged into.
_DRIVER_BYTES = 2**26  # The driver may use this much for such records under any budget.


def _depth(runs: Sequence[BlockList]) -> int:
    """Return the greatest number of the sorted lists `runs` whose key ranges include any one key."""
    ends: list[int] = []
    depth = 0
    for run in sorted(runs, key=attrgetter("first")):
        while ends and ends[0] < run.first:
            heapq.heappop(ends)
        heapq.heappush(ends, run.last)
        depth = max(depth, len(ends))
    return depth


def _last_fan_in(runs: int) -> int:
    """Return how many runs the second of two merge passes should merge at once, given `runs` sorted runs in all.

    The number is chosen so that the passes together make the fewest requests to storage. The requests of each pass are
    in proportion to the runs that it merges at once, divided by its memory.
    """
    return math.ceil(math.sqrt(runs * TaskShare.CURSORS / TaskShare.MERGE_CURSORS))


def _ranges(size: int, task: Task, scan: Scan) -> list[tuple[int, int | None, int]]:
    return list(key_ranges(scan, size, None, scan.free_grain * (scan.free_grain <= size // 2)))


def _check_driver(job: Job, count: int, runs: int) -> None:
    if runs * _RUN_RECORD > (allowed := max(_DRIVER_BYTES, DriverShare.BOOKKEEPING.of(job.budget))):
        # A larger budget makes fewer runs, until they are of the greatest length, and leaves more room for them.
        per_run = float(_RUN_RECORD / DriverShare.BOOKKEEPING)  # This much budget covers the record of one run.
        enough = 1.1 * max(math.sqrt(job.budget * runs * per_run), count / _RUN_LENGTH[1] * per_run)
        raise BudgetError(
            f"Sorting {count:,} entries under a budget of {format_size(job.budget)} makes {runs:,} runs, and keeping "
            f"track of them takes more than {format_size(allowed)}. Give a memory= of {format_size(enough)} or more."
        )


class Sorter:
    """An external merge sort. Tasks write sorted lists of entries (*runs*), which are merged into one scan.

    `combine` merges entries with equal keys. `count` is about how many entries will come, if that is known. The runs go
    to `scratch`. `readers` is the number of inputs, including this sort's result, that share a reading task's memory.

    `capacity` is the most entries in a run. By default a run fits in half of a task's memory. `plain` allows longer
    runs, by promising that the input neither waits in memory nor comes from another sort.

    `groups` and `ordered_within` speed up a transpose. They promise that the keys fall into `groups` ranges of
    `ordered_within` keys each, and that the entries of each range already arrive in order.
    """

    def __init__(
        self,
        job: Job,
        schema: Schema,
        combine: Combine | None,
        count: int | None,
        *,
        scratch: ScratchDir | None = None,
        readers: int = 1,
        capacity: int | None = None,
        plain: bool = False,
        ordered_within: int = 1,
        groups: int = 0,
    ) -> None:
        self._group = ordered_within
        self._job, self._schema, self._combine, self._count = job, schema, combine, count
        self._scratch, self._cursor_bytes = scratch, TaskShare.CURSORS.of(job.memory) // readers
        longest = min(max(_RUN_LENGTH[0], (count or 2**62) // _FEW_RUNS), _RUN_LENGTH[1])
        in_flight = max(_BATCHES_BYTES, TaskShare.LARGE_BATCH.of(job.memory))
        room = max(TaskShare.COLLECTED.of(job.memory), plain * (job.memory - in_flight))
        self._capacity = max(1, min(longest, room // run_bytes(schema)) if capacity is None else capacity)
        room = room if capacity is None else capacity * run_bytes(schema)
        longest = min(max(longest, (count or 0) // _FEW_RUNS), count or longest, _BUCKETED_RUN)
        self._buckets = BucketLayout.within(room, schema, ordered_within, groups, longest)
        if self._buckets:
            assert combine is None, "The entries of a transposed tensor have distinct keys."
            self._capacity = self._buckets.capacity
        #: The number of entries that a partition should have to make one run.
        self.run_length = self._capacity if count is None else partition_size(job, count, self._capacity)
        if count is not None:
            _check_driver(job, count, count // self.run_length + 1)
        self._plan_blocks(self.run_length)

    def _plan_blocks(self, length: int) -> None:
        """Choose the longest blocks with which one pass can merge all sorted runs of about `length` entries each.

        A merge holds two blocks of each run: the one that it is in, and the next. So ``2 * fan-in * block bytes <=
        merge memory``, and the fan-in should be the number of runs.
        """
        job, count, entry_bytes, cursors = self._job, self._count, self._schema.entry_bytes, self._cursor_bytes
        runs, widest, request = _FAN_IN[0], _FAN_IN[1], job.scheduler.min_read
        if count is not None:
            made = count // length + 1
            runs = min(widest, made + made // 8 + 1)  # Some partitions turn out longer, and make a second run.
        minimum = max(_BLOCK_BYTES[0], min(_GOOD_BLOCK * entry_bytes, cursors // (2 * _MIN_FAN_IN)))
        if request:  # Each block is a request, so rather merge half as many runs as when their number is unknown.
            minimum = max(minimum, cursors // _FAN_IN[0])
            if count is not None and made > 2 * widest:  # Then blocks get a quarter of the room, and requests the rest.
                runs, minimum = 4 * _last_fan_in(made), request
        block_bytes = min(max(cursors // (2 * runs), minimum), _BLOCK_BYTES[1])
        if count is not None and request:
            # Many threads make many runs and short key ranges, and each range reads one extra block from every run.
            # Smaller blocks, and then a narrower merge, keep that below half of what it needs.
            waste = min(count // job.parallel, _RUN_LENGTH[1]) * entry_bytes // 2
            depth = runs if made <= widest // 2 else math.isqrt(2 * made) + 1  # That is one pass, or two with room.
            block_bytes = min(block_bytes, max(request, waste // depth))
            widest = min(widest, max(depth, waste // block_bytes))
        self.block_length = max(1, block_bytes // entry_bytes)
        self._fan_in = max(2, min(widest, cursors // (2 * self.block_length * entry_bytes)))
        fits = count is None or count * entry_bytes <= job.room(Lifetime.JOB)
        #: Where runs go.
        self.target = Target(Lifetime.JOB if fits else None, self._scratch, block_length=self.block_length)

    def run_maker(self) -> RunMaker:
        # Room for a little more than a partition is expected to hold saves a tiny second run.
        capacity = min(self._capacity, self.run_length * 3 // 2)
        buckets = self._buckets and replace(self._buckets, capacity=capacity)
        return RunMaker(self._schema, self._combine, self.target, capacity, ordered_within=self._group, buckets=buckets)

    def sort(self, partitions: Iterable[Blocks], phase: str = "sort") -> Scan:
        """Sort the entries of all partitions by key, and return them as one scan.

        The scan can be read while the sorter's scratch space exists. Progress is reported under the name `phase`.
        """
        return self.finish(self._make_runs(partitions, phase))

    def finish(self, runs: Iterable[BlockList]) -> Scan:
        """Merge the sorted runs of entries that tasks wrote, given in input order, and return the result as a scan."""
        scan, depth = self.merge(runs)
        self._job.counts["sorts"] += 1
        self._job.counts["merge_passes"] += depth > 1
        return scan

    def merge(self, sorted_lists: Iterable[BlockList]) -> tuple[Scan, int]:
        """Merge sorted block lists into one scan. Return it, and the number of lists that it reads side by side.

        If there are too many to read at once, some are first merged into longer lists.
        """
        chains: list[list[Part]] = []
        for run in filter(attrgetter("count"), sorted_lists):
            if chains and chains[-1][-1].last < run.first:  # Sorted input makes one long run.
                chains[-1] += run.parts
            else:
                chains.append(list(run.parts))
        runs = [BlockList(self._schema, parts) for parts in chains]
        del chains
        while (depth := _depth(runs)) + sum(self._cursors(runs)) - len(runs) > self._fan_in:
            runs = self._merge_pass(runs)
        return surveyed(self._job, runs[0] if len(runs) == 1 else self._merged(runs, depth, is_last=True)), depth

    def request_bytes(self, depth: int, is_last: bool) -> int:
        """Return how many bytes to read ahead in each of `depth` sorted lists that are being merged.

        This is what memory is left after two blocks for each list, up to a limit. It is 0 if scratch space answers
        small reads quickly. `is_last` says that this is the sort's final merge.
        """
        room = self._cursor_bytes if is_last else TaskShare.MERGE_CURSORS.of(self._job.memory)
        left = room // max(1, depth) - 2 * self.block_length * self._schema.entry_bytes
        return max(1, min(left, _REQUEST_BYTES)) if self._job.scheduler.min_read else 0

    def _merged(self, runs: Sequence[BlockList], depth: int, is_last: bool = False) -> Scan:
        cursors = depth + sum(self._cursors(runs)) - len(runs)
        ahead = self.request_bytes(cursors, is_last)
        # A merge of few runs has room to read and decode several blocks of each at once, which saves steps in Python.
        room = 0 if ahead else min(_DECODING_BYTES, self._cursor_bytes // max(1, cursors))
        lists = [BlockList(self._schema, run.parts, ahead=ahead, room=room) for run in runs]
        if has_long_stretches(self._schema, runs, self._group):
            return MergedByGroups(self._schema, lists, depth, self._group)
        if suits_key_merge(self._schema, runs):
            return MergedByKeys(self._schema, lists, depth, self._combine)
        return Merged(self._schema, lists, self._combine, depth, self._group)

    def _make_runs(self, partitions: Iterable[Blocks], phase: str) -> Iterator[BlockList]:
        # Partitions end where the input's chunks do, so they may be shorter or longer than was asked.
        partitions = iter(partitions)
        if ahead := list(itertools.islice(partitions, 0 if self._count is None else _SAMPLED_PARTITIONS)):
            made = sum(max(1, -(-partition.count // self._capacity)) for partition in ahead)
            self._plan_blocks(max(sum(partition.count for partition in ahead) // made, self.run_length // 8, 1))
        partitions = itertools.chain(iter(ahead), partitions)
        del ahead
        # The first runs may take half of the fan-in between them.
        longest = _BLOCK_BYTES[1] // (self.block_length * self._schema.entry_bytes)
        times = max(1, min(longest, self._fan_in // (2 * _FIRST_RUNS))) if self._count is None else 1
        first_target = replace(self.target, block_length=times * self.block_length)
        targets = itertools.chain([first_target] * _FIRST_RUNS, itertools.repeat(self.target))
        steps = map(RunStep, partitions, targets)  # `zip` would keep a partition's memory until the next is made.
        made_runs = self._job.map(
            phase, self.run_maker(), steps, total=self._count, weigh=attrgetter("partition.count")
        )
        return itertools.chain.from_iterable(made_runs)

    def _cursors(self, runs: Sequence[BlockList]) -> list[int]:
        """Return the memory that merging needs for each of the sorted lists `runs`, as a multiple of the usual amount.

        The multiple is 1 unless the list was written in longer blocks than usual.
        """
        return [max(1, -(-run.free_grain // self.block_length)) for run in runs]

    def merge_groups(self, cursors: Sequence[int]) -> list[int]:
        """Plan one pass of an external merge sort, and return how many consecutive sorted lists each merge takes.

        `cursors` has the memory that merging needs for each list, where an ordinary list needs 1. Lists are taken from
        the front, and only until one more pass could merge all that remain.
        """
        groups: list[int] = []
        last = maximum = self._fan_in
        if self._job.scheduler.min_read and sum(cursors) > 4 * maximum:  # Nearly all runs are merged in any case.
            last = min(maximum, max(_last_fan_in(sum(cursors)), -(-sum(cursors) // maximum)))
            maximum = min(maximum, max(2 * max(cursors), -(-sum(cursors) // last)))
        excess, taken = sum(cursors) - last, maximum
        for each in cursors:
            if excess <= 0:
                break
            if taken + each > maximum:
                groups.append(0)
                excess, taken = excess + 1, 0
            groups[-1] += 1
            excess, taken = excess - each, taken + each
        return groups[:-1] if taken == 1 else groups  # A last run that is alone in its group can stay as it is.

    def merge_length(self, total: int) -> int:
        """Return how many entries each task should merge, in a pass that merges `total` entries from sorted lists.

        A task also reads some entries outside its key range from every list. The length aims to keep that waste below
        an eighth of its work, unless that would leave too few tasks.
        """
        in_cursors = TaskShare.MERGE_CURSORS.of(self._job.memory) / self._schema.entry_bytes
        requested = in_cursors if self._job.scheduler.min_read else 0
        loaded = max(self._fan_in * self.block_length, int(requested))
        return partition_size(self._job, total, max(8 * loaded, 4 * self._capacity))

    def _merge_pass(self, runs: list[BlockList]) -> list[BlockList]:
        """Merge groups of neighbouring sorted runs into longer ones, and return the shorter list that results.

        Merging neighbours keeps the sort stable. Merged runs are removed from `runs`, to free them early.
        """
        job = self._job
        job.counts["merge_passes"] += 1
        groups = []
        for length in self.merge_groups(self._cursors(runs)):
            groups.append(runs[:length])
            del runs[:length]
        total = sum(run.count for group in groups for run in group)
        size = self.merge_length(total)
        scans = (Merged(self._schema, group, self._combine) for group in groups)
        ranges = job.near_scratch("plan", partial(_ranges, size), scans)

        def partitions() -> Iterator[Blocks]:
            for group, spans in zip(groups, ranges, strict=True):
                scan = self._merged(group, len(group))
                for low, high, count in spans:
                    yield Partition(scan.narrow(low, high).read, count)

        written = write_partitions(job, "merge", partitions(), self._schema, self.target, total)
        merged = []
        for group, spans in zip(groups, ranges, strict=True):
            results = itertools.islice(written, len(spans))
            merged.append(BlockList(self._schema, (part for result in results for part in result.parts)))
            # The merged runs go now, so that a pass takes little more scratch space than its input.
            job.discard([part for run in group for part in run.parts if not isinstance(part, MemoryPart)])
            group.clear()
        next(written, None)  # Exhausting the iterator ends the phase.
        return merged + runs
