"""The Stream: a job that runs when its results are asked for."""

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from tensor_engine.blocks import Block, batches, deliver
from tensor_engine.errors import UsageError
from tensor_engine.runtime import Engine, Job
from tensor_engine.streams.plan import Plan, Work
from tensor_engine.streams.to_dask import dask_arrays


@dataclass(frozen=True)
class Stats:
    """What a stream has done so far."""

    entries_in: int
    entries_out: int
    runs: int
    merge_passes: int
    bytes_spilled: int
    chunks_read: int


class Stream:
    """The blocks of a result, computed as they are taken.

    A stream does nothing until it is used, and can be used once: by iterating over it, or by `collect` or
    `to_dask`. No block is empty, and each is the caller's to keep. Its scratch space goes when it ends, fails
    or is closed, and when a loop over it is left early.

    Examples
    --------
    >>> with te.sorted_coords([[1, 0], [0, 1], [1, 0]], (2, 2)) as stream:
    ...     [block.tolist() for block in stream]
    [[[0, 1], [1, 0]]]
    >>> stream.stats.entries_in, stream.stats.entries_out
    (3, 2)
    """

    def __init__(self, engine: Engine, plan: Plan) -> None:
        engine._check_open()
        self._engine, self._plan = engine, plan
        self._counts = Counter[str]()
        self._unused = threading.Lock()
        self._job: weakref.ref[Job] | None = None
        self._own_iterator: Generator[Any, None, None] | None = None

    @property
    def stats(self) -> Stats:
        """``entries_in``, ``entries_out``, ``runs``, ``merge_passes``, ``bytes_spilled`` and ``chunks_read``."""
        return Stats(*(self._counts[field.name] for field in fields(Stats)))

    def _claim(self) -> None:
        if not self._unused.acquire(blocking=False):
            raise UsageError("This stream has been used or closed. Make a new one; each can be used once.")

    def _open(self) -> Job:
        job = Job(self._engine, self._plan.need, self._counts)
        self._job = weakref.ref(job)
        return job

    def __iter__(self) -> Generator[Any, None, None]:
        if self._own_iterator is not None:  # a loop goes on where `next` left off
            rest, self._own_iterator = self._own_iterator, None
            if inspect.getgeneratorstate(rest) == inspect.GEN_SUSPENDED:
                return rest
        self._claim()
        # The stream holds no reference to the iterator, so leaving a loop ends the job.
        return _items(self._plan, self._open(), self._counts)

    def __next__(self) -> Any:
        self._own_iterator = self._own_iterator or self.__iter__()
        return next(self._own_iterator)

    def collect(self) -> Any:
        """All the blocks as one, in memory."""
        plan = self._plan
        self._claim()
        with self._open() as job:
            work = plan.start(job)
            found = [plan.arrays(plan.schema.empty())]
            found += map(plan.arrays, _blocks(plan, job, work, self._counts))
        return plan.item([np.concatenate(arrays) for arrays in zip(*found, strict=True)])

    def to_dask(self) -> Any:
        """Run the job, and give what `collect` would as dask arrays that read from scratch space.

        That space stays until the engine closes.
        """
        with self._running() as (job, work):
            return self._plan.item(dask_arrays(job, self._plan, work))

    @contextmanager
    def _running(self, check: Callable[[Job], None] = lambda job: None) -> Iterator[tuple[Job, Work]]:
        """For consumers that keep the results on the workers. `check` comes before any work."""
        self._claim()
        with self._open() as job:
            check(job)
            yield job, self._plan.start(job)

    def close(self) -> None:
        """Stop the work and remove its scratch space."""
        self._unused.acquire(blocking=False)
        if self._job and (job := self._job()):
            job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Stream {'used' if self._unused.locked() else 'not started'}>"


def _blocks(plan: Plan, job: Job, work: Work, counts: Counter[str]) -> Iterator[Block]:
    most = job.local_task().batch(plan.item_bytes)
    for block in batches(deliver(job, work.phase, work.pieces, plan.schema, work.total), most):
        job.check_running()
        counts["entries_out"] += len(block)
        yield block
        del block


def _items(plan: Plan, job: Job, counts: Counter[str]) -> Generator[Any, None, None]:
    with job:
        job.check_running()
        for arrays in map(plan.arrays, _blocks(plan, job, plan.start(job), counts)):
            yield plan.item(arrays)
