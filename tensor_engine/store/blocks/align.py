"""Reads several scans in step, one key range at a time."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np

from tensor_engine.model import Array, Block, Joiner, Schema, first_at_least, search, sort_keys
from tensor_engine.runtime import Task
from tensor_engine.store.blocks.scan import Scan


class Interleaved(Scan):
    """A base class for scans (sequences of entries sorted by key) that read several other `scans` side by side.

    `depth` is the most of those whose key ranges overlap at any one key, or 0 if that is not known.
    """

    def __init__(self, schema: Schema, scans: Sequence[Scan], depth: int = 0) -> None:
        self.schema, self._scans = schema, scans
        self._depth = min(depth or len(scans), len(scans))
        self.first = min((scan.first for scan in scans), default=0)

    @property
    def count(self) -> int:
        return sum(scan.count for scan in self._scans)

    @property
    def memory(self) -> int:
        return 2 * sum(heapq.nlargest(self._depth, (scan.memory for scan in self._scans)))

    def _grains(self) -> list[int]:
        """Return, for each input scan, the shortest length of pieces into which it can be cut without being read.

        That is its `free_grain`. A scan that reports zero gets the mean of those that do not.
        """
        grains = [scan.free_grain for scan in self._scans]
        mean = sum(grains) // max(1, len(grains) - grains.count(0))
        return [grain or mean for grain in grains]

    @property
    def free_grain(self) -> int:
        return sum(heapq.nlargest(self._depth, self._grains()))

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        weights = [each or 1 for each in self._grains()]
        total = sum(heapq.nlargest(self._depth, weights))
        shares = zip(self._scans, weights, strict=True)
        return heapq.merge(*(scan.first_keys(max(1, grain * weight // total)) for scan, weight in shares))


def aligned(task: Task, scans: Sequence[Scan], batch: int) -> Iterator[list[tuple[int, Block]]]:
    """Read several sequences of entries sorted by key (`scans`) side by side, and yield them one key range at a time.

    A range has about `batch` entries. It is yielded as a list of pairs of a position in `scans` and a block of that
    scan's entries, ordered by position. Reading holds one batch, and two blocks of each scan whose keys have begun and
    not ended.
    """
    for blocks in rounds(task, scans, batch):
        yield from filter(None, (_slices(blocks, *span) for span in itertools.pairwise(_edges(blocks, batch))))
        del blocks


def concatenated_ranges(blocks: list[tuple[int, Block]], batch: int) -> Iterator[tuple[Block, bool]]:
    """Cut sorted blocks of entries into key ranges of about `batch` entries, and yield each range's blocks in turn.

    `blocks` pairs each block with the number of the input that it came from, and is ordered by that number. If a range
    has entries of several inputs, they are concatenated, not merged, into a new block that is yielded with True.
    Otherwise its slices of the given blocks are yielded, each with False.
    """
    joiners: list[Joiner] = []
    for starts, stops in itertools.pairwise(_edges(blocks, batch)):
        present = np.flatnonzero(starts < stops)
        if len(present) and blocks[present[0]][0] != blocks[present[-1]][0]:
            joiners = joiners or list(map(Joiner, zip(*(block.arrays for _, block in blocks), strict=True)))
            yield Block(*[joiner.join(starts, stops) for joiner in joiners]), True
        else:
            yield from ((block, False) for _, block in _slices(blocks, starts, stops))


def rounds(task: Task, scans: Sequence[Scan], batch: int) -> Iterator[list[tuple[int, Block]]]:
    """Read several sequences of entries sorted by key (`scans`) side by side, and yield them one key range at a time.

    Each range is a list of pairs of a position in `scans` and a block of that scan's entries, ordered by position. At
    least `batch` more entries are read before each range, if that many are left. The range then extends as far as all
    the scans have been read, so its length varies.
    """
    shared = replace(task, readers=task.readers * len(scans))
    readers = [scan.read(shared) for scan in scans]
    # The heap holds the key up to which each scan is loaded. All entries up to the least of these keys are known.
    heap = sorted((scan.first - 1, position) for position, scan in enumerate(scans))
    loaded: list[tuple[int, Block]] = []
    while heap:
        # Each round loads about one block for each open scan, which keeps the cost of visiting them all small.
        wanted, count = 2 * len(loaded), 0
        while heap and (len(loaded) < wanted or count < batch):
            position = heap[0][1]
            if (block := next(readers[position], None)) is None:
                heapq.heappop(heap)
            else:
                heapq.heapreplace(heap, (block.last, position))
                loaded.append((position, block))
                count += len(block)
        ready, loaded = _split(loaded, heap[0][0] + 1) if heap else (loaded, [])
        if ready:
            yield sorted(ready, key=itemgetter(0))
        del ready


def _split(blocks: list[tuple[int, Block]], bound: int) -> tuple[list[tuple[int, Block]], ...]:
    """Split blocks at the key `bound`, and return the entries below it and the remaining entries."""
    below, rest = [], []
    for position, block in blocks:
        count = first_at_least(block.keys, bound)
        if count:
            below.append((position, block[:count]))
        if count < len(block):
            rest.append((position, block[count:]))
    return below, rest


def _edges(blocks: list[tuple[int, Block]], batch: int) -> Array:
    """Return the positions at which to cut the blocks into key ranges of about `batch` entries.

    The result has a column for each block, and a row for each cut, including the start and the end.
    """
    lengths = [len(block) for _, block in blocks]
    ranges = -(-sum(lengths) // batch)
    edges = np.zeros((ranges + 1, len(blocks)), np.int64)
    edges[-1] = lengths
    if ranges > 1:
        # Between two neighbouring samples lie at most `step` entries of each block.
        step = max(1, batch // (4 * len(blocks)))
        samples = sort_keys(np.concatenate([block.keys[::step] for _, block in blocks]))
        splitters = samples[np.arange(1, ranges) * len(samples) // ranges]
        edges[1:-1].T[:] = [search(block.keys, splitters) for _, block in blocks]
    return edges


def _slices(blocks: list[tuple[int, Block]], starts: Array, stops: Array) -> list[tuple[int, Block]]:
    spans = zip(blocks, starts.tolist(), stops.tolist(), strict=True)
    return [(position, block[start:stop]) for (position, block), start, stop in spans if start < stop]
