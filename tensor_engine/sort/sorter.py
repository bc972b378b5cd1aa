"""The phases of the sort: making runs, and merging them until one pass can finish the job."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from tensor_engine.blocks import (
    Block,
    BlockList,
    Part,
    Piece,
    Scan,
    Schema,
    Target,
    cut,
    write_list,
    write_pieces,
)
from tensor_engine.runtime import Job, Stay, Task
from tensor_engine.sort.combine import Combine, combine_neighbours, sorted_batches
from tensor_engine.sort.merge import Merged, sorting_bytes

_RUN_SHARE = 0.5  # of a task's memory; the rest is for whatever feeds the run, and for writing it
_CURSOR_SHARE = 0.25  # of a task's memory, for the loaded blocks of the runs that it merges
# A run of the first length sorts fastest, and is used while that makes few runs. A sort longer than the second
# could not be interrupted promptly.
_RUN_LENGTH = 2**21, 2**24
_FEW_RUNS = 8
_LEAST_PIECE = 2**16  # entries that are worth a task
_SHORT_PIECE = 2**22
_BLOCK_BYTES = 2**12, 2**19  # the least and the most in a run's block
_FAN_IN = 64, 512  # what block sizes allow for when the input's size is unknown, and the most in any case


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


@dataclass(frozen=True)
class _RunMaker:
    schema: Schema
    combine: Combine | None
    target: Target
    capacity: int

    def __call__(self, task: Task, piece: Piece) -> list[BlockList]:
        # Pages of the buffer that are never filled are never resident.
        buffer = self.schema.empty(self.capacity)
        runs, filled = [], 0
        for block in piece.read(task):
            task.checkpoint()
            while len(block):
                count = min(len(block), self.capacity - filled)
                for destination, array in zip(buffer.arrays, block.arrays, strict=True):
                    destination[filled : filled + count] = array[:count]
                block, filled = block[count:], filled + count
                if filled == self.capacity:
                    runs.append(self._write(task, buffer[:]))
                    filled = 0
        if filled:
            runs.append(self._write(task, buffer[:filled]))
        return runs

    def _write(self, task: Task, entries: Block) -> BlockList:
        task.counts["runs"] += 1
        ordered = sorted_batches(entries, task.batch(sorting_bytes(self.schema)))
        return write_list(task, combine_neighbours(ordered, self.combine), self.schema, self.target)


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


class Sorter:
    """One sort of a job. `count` is about how many entries will come, if that is known."""

    def __init__(self, job: Job, schema: Schema, combine: Combine | None, count: int | None) -> None:
        self._job, self._schema, self._combine, self._count = job, schema, combine, count
        entry_bytes, key_bytes = schema.entry_bytes, schema.fields[0].nbytes
        # Keys alone are sorted with at most one spare word. Otherwise a packed word and a copy of the key are added.
        alone = not schema.columns and schema.words == 1
        run_bytes = entry_bytes + (8 * (key_bytes == 8) if alone else 8 + max(8, key_bytes))
        longest = min(max(_RUN_LENGTH[0], (count or 2**62) // _FEW_RUNS), _RUN_LENGTH[1])
        self._capacity = max(1, min(longest, int(job.memory * _RUN_SHARE) // run_bytes))
        #: How many entries a piece should have to make one run.
        self.run_length = self._capacity if count is None else piece_size(job, count, self._capacity)

        # Pieces end where the input's chunks do, so they may be only half as long as was asked.
        runs = _FAN_IN[0] if count is None else min(_FAN_IN[1], 2 * (count // self.run_length + 1))
        cursors = int(job.memory * _CURSOR_SHARE)
        block_bytes = min(max(cursors // (2 * runs), _BLOCK_BYTES[0], job.memory // 2**10), _BLOCK_BYTES[1])
        self._block_length = max(1, block_bytes // entry_bytes)
        self._fan_in = max(2, min(_FAN_IN[1], cursors // (2 * self._block_length * entry_bytes)))
        fits = count is None or count * entry_bytes <= job.room(Stay.JOB)
        self._target = Target(Stay.JOB if fits else None, block_length=self._block_length)

    def sort(self, pieces: Iterable[Piece], phase: str = "sort") -> Scan:
        """Read the pieces and return their entries, which stay readable until the job ends."""
        runs = self._make_runs(pieces, phase)
        while (depth := _depth(runs)) > self._fan_in:
            runs = self._merge_pass(runs)
        self._job.counts["merge_passes"] += depth > 1
        return runs[0] if len(runs) == 1 else Merged(self._schema, runs, self._combine, depth)

    def _make_runs(self, pieces: Iterable[Piece], phase: str) -> list[BlockList]:
        # Room for a little more than a piece is expected to hold saves a tiny second run.
        capacity = min(self._capacity, self.run_length * 3 // 2)
        maker = _RunMaker(self._schema, self._combine, self._target, capacity)
        chains: list[list[Part]] = []
        for runs in self._job.map(phase, maker, pieces, total=self._count, weigh=attrgetter("count")):
            for run in runs:
                if chains and chains[-1][-1].last < run.first:  # sorted input makes one long run
                    chains[-1] += run.parts
                else:
                    chains.append(list(run.parts))
        return [BlockList(self._schema, parts) for parts in chains]

    def _merge_pass(self, runs: list[BlockList]) -> list[BlockList]:
        """Merge neighbouring runs, which keeps the sort stable, and no more of them than is needed."""
        self._job.counts["merge_passes"] += 1
        groups: list[list[BlockList]] = []
        start = 0
        while (excess := len(groups) + len(runs) - start - self._fan_in) > 0 and len(runs) - start > 1:
            groups.append(runs[start : start + min(self._fan_in, excess + 1)])
            start += len(groups[-1])
        total = sum(run.count for run in runs[:start])
        size = piece_size(self._job, total, max(8 * self._fan_in * self._block_length, 4 * self._capacity))
        owners: list[int] = []

        def pieces() -> Iterator[Piece]:
            for number, group in enumerate(groups):
                for piece in cut(Merged(self._schema, group, self._combine), size):
                    owners.append(number)
                    yield piece

        merged: list[list[Part]] = [[] for _ in groups]
        written = write_pieces(self._job, "merge", pieces(), self._schema, self._target, total)
        for index, result in enumerate(written):
            merged[owners[index]] += result.parts
        for run in itertools.chain(*groups):  # only now, as a task may have had to run again
            run.delete()
        return [BlockList(self._schema, parts) for parts in merged] + runs[start:]
