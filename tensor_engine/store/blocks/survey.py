"""Finds a scan's first keys on a cluster's workers, so that neither indexes nor keys pass through the driver.

A survey is a task that calls `first_keys` on one key range of the scan.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tensor_engine.model import Array, Block
from tensor_engine.runtime import Job, Task
from tensor_engine.store.blocks.packed import Packed
from tensor_engine.store.blocks.scan import Scan, Wrapper, key_ranges

_MAX_SURVEYS = 256  # One scan is surveyed by at most about this many tasks.
_FEW_PARTS = 1024  # The driver may read the indexes of this many parts itself.
# This grain is so coarse that `first_keys` reads no index, however often it is divided among scans.
_WHOLE_PARTS = 2**62
_BINS = 4  # The driver gets about this many first keys for each grain.


def survey_length(count: int, loaded: int, threads: int) -> int:
    """Return how many of a scan's `count` entries each task covers, when `threads` workers look for keys to cut it at.

    That is about an equal share, but at least eight times `loaded`, the number of entries that reading holds at once.
    The start of each task's share can then be found from the indexes alone.
    """
    return max(1, count // min(threads, _MAX_SURVEYS), 8 * loaded)


def _survey(grain: int, task: Task, scan: Scan) -> list[tuple[int, int]]:
    """Split a scan into groups of up to about `grain` entries, and return each group's first key and size.

    Very small neighbouring groups are merged, to keep the list short.
    """
    bins: list[tuple[int, int]] = []
    for key, count in scan.first_keys(grain):
        task.checkpoint()
        if bins and bins[-1][1] + count <= grain // _BINS:
            bins[-1] = bins[-1][0], bins[-1][1] + count
        else:
            bins.append((key, count))
    return bins


def _itself(scan: Scan) -> Scan:
    return scan


class _Surveyed(Wrapper):
    """A scan with the same entries as `inner`, whose `first_keys` runs in tasks on a cluster's workers.

    The coordinating process thus need not read the indexes and keys to find where to divide the work.
    """

    def __init__(self, job: Job, inner: Scan) -> None:
        self._job, self._inner = job, inner
        self.schema, self.first = inner.schema, inner.first

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._inner,)  # A worker reads the indexes itself.

    @property
    def read(self) -> Callable[[Task], Iterator[Block]]:  # type: ignore[override]
        """Return the wrapped scan's bound method `read`, which yields its entries.

        This is a property because the wrapper is pickled as the wrapped scan, so a method of its own would be bound to
        the wrong object on a worker.
        """
        return self._inner.read

    def read_packed(self, task: Task) -> Iterator[Block | Packed]:
        return self._inner.read_packed(task)

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        return self._inner.find(task, keys)

    def narrow(self, low: int, high: int | None) -> Scan:
        return _Surveyed(self._job, self._inner.narrow(low, high))

    def _spans(self) -> Iterator[Scan]:
        scan = self._inner
        length = survey_length(scan.count, scan.memory // scan.schema.entry_bytes, self._job.parallel)
        if next(itertools.islice(scan.first_keys(_WHOLE_PARTS), _FEW_PARTS, None), None) is None:
            yield from (scan.narrow(low, high) for low, high, _ in key_ranges(scan, length))
            return
        low = count = 0
        for key, more in scan.first_keys(_WHOLE_PARTS):
            if count >= length and key > low:
                yield scan.narrow(low, key)
                low, count = key, 0
            count += more
        yield scan.narrow(low, None)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        if grain >= 2**40:
            return self._inner.first_keys(grain)
        surveys = self._job.map("plan", partial(_survey, grain), self._spans(), weigh=lambda span: span.count)
        return itertools.chain.from_iterable(surveys)


def surveyed(job: Job, scan: Scan) -> Scan:
    """Wrap a scan so that a cluster's workers, and not this process, read the keys at which to divide it among tasks.

    The entries stay the same. If `job` does not run on a cluster, or `scan` is wrapped already, `scan` itself is
    returned.
    """
    return scan if not job.scheduler.min_read or isinstance(scan, _Surveyed) else _Surveyed(job, scan)
