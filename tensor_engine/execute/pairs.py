"""Pairing the entries of two tensors that agree on some axes: the join under contractions and index arrays."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from tensor_engine.execute.flow import Flow
from tensor_engine.execute.lookup import groups_of
from tensor_engine.model import Array, Block, Projection, batches, is_sorted, locate, stable_order, stretches
from tensor_engine.plan import MatchPairs
from tensor_engine.runtime import Job, Partition, Task
from tensor_engine.store import Blocks, Scan, key_ranges

_MIN_PAIRS = 2**16  # This many pairs are worth a task.


def _matches(wanted: Array, edges: Array, keys: Array, batch: int) -> Iterator[tuple[Array, Array]]:
    """Join two blocks on equal keys, and yield the matches as two arrays of row numbers, `batch` pairs at a time.

    The first (outer) block has the key ``wanted[i]`` in its rows from ``edges[i]`` to ``edges[i + 1]``. The second
    (inner) block has the sorted `keys`.
    """
    positions, found = locate(wanted, keys)
    rows = np.flatnonzero(found)
    firsts = edges[positions[rows]]
    lengths = edges[positions[rows] + 1] - firsts
    ends = lengths.cumsum()
    for start in range(0, int(ends[-1]) if len(rows) else 0, batch):
        stop = min(start + batch, int(ends[-1]))
        some = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
        begins = ends[some] - lengths[some]
        counts = np.minimum(ends[some], stop) - np.maximum(begins, start)
        yield np.arange(start, stop) + (firsts[some] - begins).repeat(counts), rows[some].repeat(counts)


def _pair(action: MatchPairs, inner: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Join `blocks` with the scan `inner` on their leading axes, and yield an entry for each pair that matches.

    Its value is ``action.function`` of the pair's values. `inner` is read anew for each batch of `blocks`, so the
    entries that share their leading indices are never all held at once.
    """
    spaces, target = action.spaces, action.target
    shared = [Projection(space, range(action.width)) for space in spaces]
    batch = task.batch(8 * (spaces[0].ndim + spaces[1].ndim + target.ndim) + 128)
    for outer in batches(blocks, batch):
        keys = shared[0].keys(outer.keys)
        if not is_sorted(keys):
            keys, order = stable_order(keys.copy())
            outer = outer.take(order)
        wanted, edges = stretches(keys)
        outer_coords = spaces[0].decode(outer.keys, by_axis=True)
        for block in batches(groups_of(task, inner, shared[1].group, wanted), batch):
            coords = outer_coords, spaces[1].decode(block.keys, by_axis=True)
            for rows in _matches(wanted, edges, shared[1].keys(block.keys), batch):
                task.checkpoint()
                axes = [coords[side][axis].take(rows[side]) for side, axis in action.axes]
                values = outer.values.take(rows[0]), block.values.take(rows[1])
                with np.errstate(all="ignore"):
                    result = action.function(*(values[::-1] if action.is_swapped else values))
                yield Block(target.encode(*axes) if axes else np.zeros(len(result), np.uint32), result)


def match_pairs(job: Job, action: MatchPairs, outer: Scan | Flow, inner: Scan) -> Flow:
    """Return a flow with an entry for each pair of an `outer` and an `inner` entry that agree on their leading axes.

    If `outer` is sorted too, a task gets only the key range of `inner` that it can match.
    """
    if isinstance(outer, Flow):
        return Flow(outer.then(partial(_pair, action, inner)).partitions, None)
    outer_group, inner_group = (math.prod(space.shape[action.width :]) for space in action.spaces)

    def partitions(length: int) -> Iterator[Blocks]:
        size = min(length * outer.count // (outer.count + inner.count + 1), -(-outer.count // job.parallel))
        for low, high, count in key_ranges(outer, max(1, size, min(outer.count, _MIN_PAIRS // (inner.count + 1)))):
            stop = None if high is None else (high // outer_group + 1) * inner_group
            narrowed = inner.narrow(low // outer_group * inner_group, stop)
            yield Partition(outer.narrow(low, high).read, count).then(partial(_pair, action, narrowed))

    return Flow(partitions, None)
