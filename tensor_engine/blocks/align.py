"""Reading several scans in step."""

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from tensor_engine.blocks.block import Block, Schema
from tensor_engine.blocks.scan import Scan
from tensor_engine.keys import first_at_least, search, sort_keys
from tensor_engine.runtime import Task


class Interleaved(Scan):
    """A scan that reads several others in step. At most `depth` of them overlap at any key, if that is known."""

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
        """The free grain of each scan. One that is free at any grain gets the mean of the others'."""
        grains = [scan.free_grain for scan in self._scans]
        mean = sum(grains) // max(1, len(grains) - grains.count(0))
        return [grain or mean for grain in grains]

    @property
    def free_grain(self) -> int:
        return sum(heapq.nlargest(self._depth, self._grains()))

    def fences(self, grain: int) -> Iterator[tuple[int, int]]:
        weights = [each or 1 for each in self._grains()]
        total = sum(heapq.nlargest(self._depth, weights))
        shares = zip(self._scans, weights, strict=True)
        return heapq.merge(*(scan.fences(max(1, grain * weight // total)) for scan, weight in shares))


def aligned(task: Task, scans: Sequence[Scan], batch: int) -> Iterator[list[tuple[int, Block]]]:
    """For one key range after another, of about `batch` entries, the blocks of the scans within it.

    Each block comes with the position of its scan, and they are ordered by that position. Reading holds
    two blocks of each scan whose keys have begun and not ended, and one batch.
    """
    readers = [scan.read(task) for scan in scans]
    # Each scan with the key up to which it is loaded. The least of them is where complete ranges end.
    heap = sorted((scan.first - 1, position) for position, scan in enumerate(scans))
    loaded: list[tuple[int, Block]] = []
    while heap:
        # Loading a block per open scan at a time keeps the cost of visiting them all small.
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
        yield from _in_batches(sorted(ready, key=itemgetter(0)), batch)
        del ready


def _split(blocks: list[tuple[int, Block]], bound: int) -> tuple[list[tuple[int, Block]], ...]:
    below, rest = [], []
    for position, block in blocks:
        count = first_at_least(block.keys, bound)
        if count:
            below.append((position, block[:count]))
        if count < len(block):
            rest.append((position, block[count:]))
    return below, rest


def _in_batches(blocks: list[tuple[int, Block]], batch: int) -> Iterator[list[tuple[int, Block]]]:
    total = sum(len(block) for _, block in blocks)
    if total <= batch:
        yield from [blocks] * bool(blocks)
        return
    # Between two neighbouring samples lie at most `step` entries of each block.
    step = max(1, batch // (4 * len(blocks)))
    samples = sort_keys(np.concatenate([block.keys[::step] for _, block in blocks]))
    ranges = -(-total // batch)
    splitters = samples[np.arange(1, ranges) * len(samples) // ranges]
    edges = [[0, *search(block.keys, splitters).tolist(), len(block)] for _, block in blocks]
    for i in range(ranges):
        within = [
            (position, block[edge[i] : edge[i + 1]])
            for (position, block), edge in zip(blocks, edges, strict=True)
            if edge[i] < edge[i + 1]
        ]
        if within:
            yield within
