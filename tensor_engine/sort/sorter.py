"""The phases of the sort: making runs, and merging them until one pass can finish the job."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from tensor_engine.blocks import (
    BlockList,
    MemoryPart,
    Part,
    Piece,
    Scan,
    Schema,
    Target,
    cut,
    key_ranges,
    write_list,
)
from tensor_engine.errors import BudgetError
from tensor_engine.runtime import Job, Stay, Task, format_size
from tensor_engine.sort.combine import Combine, run_bytes
from tensor_engine.sort.merge import Merged
from tensor_engine.sort.runs import RunMaker, RunStep
from tensor_engine.sort.survey import surveyed

_RUN_SHARE = 0.5  # of a task's memory; the rest is for whatever feeds the run, and for writing it
_BATCHES_BYTES = 2**25  # or a quarter of a task's memory, if that is more, is enough to read input and write a run
_CURSOR_SHARE = 0.25  # of a task's memory, for the loaded blocks of the runs that it merges
# A run of the first length sorts fastest, and is used while that makes few runs. A sort longer than the second
# could not be interrupted promptly.
_RUN_LENGTH = 2**21, 2**24
_FEW_RUNS = 8
_SAMPLED_PIECES = 8
_LEAST_PIECE = 2**16  # entries that are worth a task
_SHORT_PIECE = 2**23
_BLOCK_BYTES = 2**12, 2**19  # the least and the most in a run's block
_FAN_IN = 256, 512  # what block sizes allow for when the input's size is unknown, and the most in any case
_FIRST_RUNS = 16  # of an input of unknown size, which may be all there are, have longer blocks
_REQUEST_BYTES = 2**16  # a smaller block is not worth a request to shared storage
_DELETIONS = 64  # parts that are worth a task
_RUN_RECORD = 2**10  # the driver's bytes for a run, and for what it is merged into
_DRIVER_BYTES = 2**26  # that the driver may use for those under any budget


def piece_size(job: Job, count: int, most: int) -> int:
    """The entries per task that keep all threads busy to the end, given the `most` that a task can take."""
    most = max(1, most)
    rounds = max(1, -(-count // (most * job.parallel)))
    return min(most, max(_LEAST_PIECE, -(-count // (rounds * job.parallel))))


def result_pieces(job: Job, scan: Scan, schema: Schema) -> Iterator[Piece]:
    """Cut a scan so that the results, of `schema`, can pass to the driver in memory."""
    most = job.result_bytes() // schema.entry_bytes * 7 // 8
    # Short pieces reach the caller sooner, but each reads a block of every run in vain.
    enough = max(_SHORT_PIECE, 2 * scan.memory // scan.schema.entry_bytes)
    return cut(scan, piece_size(job, scan.count, min(most, enough)))


def _depth(runs: Sequence[BlockList]) -> int:
    """The most runs that cover any one key."""
    ends: list[int] = []
    depth = 0
    for run in sorted(runs, key=attrgetter("first")):
        while ends and ends[0] < run.first:
            heapq.heappop(ends)
        heapq.heappush(ends, run.last)
        depth = max(depth, len(ends))
    return depth


def _ranges(size: int, task: Task, scan: Scan) -> list[tuple[int, int | None, int]]:
    return list(key_ranges(scan, size))


def _delete(task: Task | None, parts: Sequence[Part]) -> None:
    for part in parts:
        part.delete()


def _merge(schema: Schema, target: Target, task: Task, step: tuple[Piece, list[Part]]) -> BlockList:
    """Removes some spent runs first, so that a pass takes little more scratch space than its input."""
    _delete(task, step[1])
    return write_list(task, step[0].read(task), schema, target)


def _check_driver(job: Job, count: int, runs: int) -> None:
    if runs * _RUN_RECORD > (allowed := max(_DRIVER_BYTES, job.budget // 4)):
        # A larger budget makes fewer runs, until they are of the greatest length, and leaves more room for them.
        enough = 1.1 * max(math.sqrt(4 * job.budget * runs * _RUN_RECORD), 4 * count / _RUN_LENGTH[1] * _RUN_RECORD)
        raise BudgetError(
            f"Sorting {count:,} entries under a budget of {format_size(job.budget)} makes {runs:,} runs, and keeping "
            f"track of them takes more than {format_size(allowed)}. Give a memory= of {format_size(enough)} or more."
        )


class Sorter:
    """One sort of a job. `count` is about how many entries will come, if that is known.

    Pieces of `plain` input neither wait in memory nor read another sort's runs, which leaves room for longer runs.
    """

    def __init__(
        self, job: Job, schema: Schema, combine: Combine | None, count: int | None, *, plain: bool = False
    ) -> None:
        self._job, self._schema, self._combine, self._count = job, schema, combine, count
        longest = min(max(_RUN_LENGTH[0], (count or 2**62) // _FEW_RUNS), _RUN_LENGTH[1])
        room = max(int(job.memory * _RUN_SHARE), plain * (job.memory - max(_BATCHES_BYTES, job.memory // 4)))
        self._capacity = max(1, min(longest, room // run_bytes(schema)))
        #: How many entries a piece should have to make one run.
        self.run_length = self._capacity if count is None else piece_size(job, count, self._capacity)
        if count is not None:
            _check_driver(job, count, count // self.run_length + 1)
        self._plan_blocks(self.run_length)

    def _plan_blocks(self, length: int) -> None:
        """Make blocks as long as lets one pass merge all runs, if they have about `length` entries."""
        job, count, entry_bytes = self._job, self._count, self._schema.entry_bytes
        runs = _FAN_IN[0]
        if count is not None:
            made = count // length + 1
            runs = min(_FAN_IN[1], made + made // 8 + 1)
        cursors = int(job.memory * _CURSOR_SHARE)
        # Very short blocks cost more than another pass does, as long as the fan-in stays at 12 or more.
        # On a cluster each is also a request.
        least = max(_BLOCK_BYTES[0], job.memory // 2**10 * (not job.is_local), min(2048 * entry_bytes, cursors // 24))
        block_bytes = min(max(cursors // (2 * runs), least), _BLOCK_BYTES[1])
        widest = _FAN_IN[1]
        if count is not None and not job.is_local:
            # Many threads make many runs and short key ranges, and each range reads a block of each run in
            # vain. Smaller blocks, and then a narrower merge, keep that below half of what it needs.
            waste = min(count // job.parallel, _RUN_LENGTH[1]) * entry_bytes // 2
            depth = runs if made <= widest // 2 else math.isqrt(2 * made) + 1
            block_bytes = min(block_bytes, max(_REQUEST_BYTES, waste // depth))
            widest = min(widest, max(depth, waste // block_bytes))
        self.block_length = max(1, block_bytes // entry_bytes)
        self._fan_in = max(2, min(widest, cursors // (2 * self.block_length * entry_bytes)))
        fits = count is None or count * entry_bytes <= job.room(Stay.JOB)
        self._target = Target(Stay.JOB if fits else None, block_length=self.block_length)

    def sort(self, pieces: Iterable[Piece], phase: str = "sort") -> Scan:
        """Read the pieces and return their entries, which stay readable until the job ends."""
        runs = self._make_runs(pieces, phase)
        while (depth := _depth(runs)) + sum(self._cursors(runs)) - len(runs) > self._fan_in:
            runs = self._merge_pass(runs)
        self._job.counts["merge_passes"] += depth > 1
        return surveyed(self._job, runs[0] if len(runs) == 1 else Merged(self._schema, runs, self._combine, depth))

    def _make_runs(self, pieces: Iterable[Piece], phase: str) -> list[BlockList]:
        # Pieces end where the input's chunks do, so they may be shorter or longer than was asked.
        pieces = iter(pieces)
        if ahead := list(itertools.islice(pieces, 0 if self._count is None else _SAMPLED_PIECES)):
            made = sum(max(1, -(-piece.count // self._capacity)) for piece in ahead)
            self._plan_blocks(max(sum(piece.count for piece in ahead) // made, self.run_length // 8, 1))
        pieces = itertools.chain(iter(ahead), pieces)
        del ahead
        # Room for a little more than a piece is expected to hold saves a tiny second run.
        capacity = min(self._capacity, self.run_length * 3 // 2)
        longest = _BLOCK_BYTES[1] // (self.block_length * self._schema.entry_bytes)
        times = max(1, min(longest, self._fan_in // (2 * _FIRST_RUNS))) if self._count is None else 1
        first_target = replace(self._target, block_length=times * self.block_length)
        maker = RunMaker(self._schema, self._combine, self._target, capacity)
        targets = itertools.chain([first_target] * _FIRST_RUNS, itertools.repeat(self._target))
        steps = map(RunStep, pieces, targets)  # `zip` would keep a piece's memory until the next has been made
        chains: list[list[Part]] = []
        for runs in self._job.map(phase, maker, steps, total=self._count, weigh=attrgetter("piece.count")):
            for run in runs:
                if chains and chains[-1][-1].last < run.first:  # sorted input makes one long run
                    chains[-1] += run.parts
                else:
                    chains.append(list(run.parts))
        return [BlockList(self._schema, parts) for parts in chains]

    def _cursors(self, runs: Sequence[BlockList]) -> list[int]:
        """How much of the fan-in each run takes: longer blocks take the room of several."""
        return [max(1, -(-run.free_grain // self.block_length)) for run in runs]

    def merge_groups(self, cursors: Sequence[int]) -> list[int]:
        """How many of the first runs each merge of a pass takes: no more than are needed to finish in one more."""
        groups: list[int] = []
        excess, taken = sum(cursors) - self._fan_in, self._fan_in
        for each in cursors:
            if excess <= 0:
                break
            if taken + each > self._fan_in:
                groups.append(0)
                excess, taken = excess + 1, 0
            groups[-1] += 1
            excess, taken = excess - each, taken + each
        return groups[:-1] if taken == 1 else groups  # a last run by itself can stay as it is

    def merge_length(self, total: int) -> int:
        """The entries for one task of a pass that merges `total`."""
        return piece_size(self._job, total, max(8 * self._fan_in * self.block_length, 4 * self._capacity))

    def _merge_pass(self, runs: list[BlockList]) -> list[BlockList]:
        """Merge neighbouring runs, which keeps the sort stable. It takes `runs` apart, to free them early."""
        job = self._job
        job.counts["merge_passes"] += 1
        groups = []
        for length in self.merge_groups(self._cursors(runs)):
            groups.append(runs[:length])
            del runs[:length]
        total = sum(run.count for group in groups for run in group)
        size = self.merge_length(total)
        scans = (Merged(self._schema, group, self._combine) for group in groups)
        if job.is_local:
            ranges = [list(key_ranges(scan, size)) for scan in scans]
        else:
            ranges = list(job.map("plan", partial(_ranges, size), scans, weigh=attrgetter("count")))
        spent: list[Part] = []  # of groups whose results are all in, so that no task can need them again

        def steps() -> Iterator[tuple[Piece, list[Part]]]:
            for group, spans in zip(groups, ranges, strict=True):
                for low, high, count in spans:
                    some = [spent.pop() for _ in range(min(len(spent), self._fan_in))]
                    yield Piece(Merged(self._schema, group, self._combine).narrow(low, high).read, count), some

        merge = partial(_merge, self._schema, self._target)
        written, merged = job.map("merge", merge, steps(), total=total, weigh=lambda step: step[0].count), []
        for group, spans in zip(groups, ranges, strict=True):
            results = itertools.islice(written, len(spans))
            merged.append(BlockList(self._schema, (part for result in results for part in result.parts)))
            spent += (part for run in group for part in run.parts if not isinstance(part, MemoryPart))
            group.clear()
        next(written, None)  # ends the phase
        if job.is_local:
            _delete(None, spent)
        else:
            list(job.map("clean", _delete, (spent[i : i + _DELETIONS] for i in range(0, len(spent), _DELETIONS))))
        return merged + runs
