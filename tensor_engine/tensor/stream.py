"""The Stream: a job that runs when its results are asked for."""

import inspect
import math
import threading
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from tensor_engine.errors import UsageError
from tensor_engine.execute import Executor, result_partitions
from tensor_engine.model import Block, batches
from tensor_engine.plan import LookUp, Node, Sink, explanation, make_plan
from tensor_engine.runtime import Engine, Job
from tensor_engine.store import deliver
from tensor_engine.tensor.items import ItemForm
from tensor_engine.tensor.stream_arrays import dask_arrays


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

    def __init__(
        self,
        engine: Engine,
        node: Node,
        phase: str,
        names: Sequence[Any] | None = None,
        row_chunks: Sequence[float] | None = None,
    ) -> None:
        engine._check_open()
        # `row_chunks` are those of a gather's coordinates, if these are in dask. NaN stands for an unknown length.
        self._engine, self._node, self._phase, self._row_chunks = engine, node, phase, row_chunks
        is_numbered = isinstance(node, LookUp) and node.is_numbered
        self._form = ItemForm(node.schema, None if is_numbered else node.space, names)
        self._counts = Counter[str]()
        self._unused = threading.Lock()
        self._job: weakref.ref[Job] | None = None
        self._own_iterator: Generator[Any, None, None] | None = None

    @property
    def stats(self) -> Stats:
        """``entries_in``, ``entries_out``, ``runs``, ``merge_passes``, ``bytes_spilled`` and ``chunks_read``."""
        return Stats(*(self._counts[field.name] for field in fields(Stats)))

    def explain(self) -> None:
        """Print the steps that the stream takes, with its passes, sorts and scratch space. This does not use it up."""
        print(explanation(self._node, self._engine))

    def _open(self, engine: Engine | None = None) -> Job:
        """The stream's one job."""
        if not self._unused.acquire(blocking=False):
            raise UsageError("This stream has been used or closed. Make a new one; each can be used once.")
        job = Job(engine or self._engine, counts=self._counts)
        self._job = weakref.ref(job)
        return job

    def _start(self) -> Executor:
        """Open the job and plan it, which raises BudgetError before any work if no plan fits."""
        job = self._open()
        try:
            return Executor(job, make_plan([self._node], Sink.ORDERED, job.scheduler))
        except BaseException:
            job.close()
            raise

    def __iter__(self) -> Generator[Any, None, None]:
        if self._own_iterator is not None:  # a loop goes on where `next` left off
            rest, self._own_iterator = self._own_iterator, None
            if inspect.getgeneratorstate(rest) == inspect.GEN_SUSPENDED:
                return rest
        # The stream holds no reference to the iterator, so leaving a loop ends the job.
        return _items(self._start(), self._form, self._phase)

    def __next__(self) -> Any:
        self._own_iterator = self._own_iterator or self.__iter__()
        return next(self._own_iterator)

    def collect(self) -> Any:
        """All the blocks as one, in memory."""
        form, executor = self._form, self._start()
        with executor.job:
            found = [form.arrays(form.schema.empty())]
            found += map(form.arrays, _blocks(executor, form, self._phase, paced=False))
        return form.item([np.concatenate(arrays) for arrays in zip(*found, strict=True)])

    def to_dask(self) -> Any:
        """Run the job, and give what `collect` would as dask arrays that read from scratch space.

        That space stays until the engine closes.
        """
        executor, chunks = self._start(), self._row_chunks
        with executor.job as job:
            (entries,) = executor.run()
            chunks = executor.input_lengths if chunks and any(map(math.isnan, chunks)) else chunks
            lengths = list(map(int, chunks)) if chunks else None
            return self._form.item(dask_arrays(job, self._phase, entries, self._form, lengths))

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


def _blocks(executor: Executor, form: ItemForm, phase: str, *, paced: bool) -> Iterator[Block]:
    job, (entries,) = executor.job, executor.run()
    blocks = deliver(job, phase, result_partitions(job, entries, form.schema), form.schema, entries.count, paced=paced)
    for block in batches(blocks, job.local_task().batch(form.item_bytes)):
        job.check_running()
        job.counts["entries_out"] += len(block)
        yield block
        del block


def _items(executor: Executor, form: ItemForm, phase: str) -> Generator[Any, None, None]:
    with executor.job as job:
        job.check_running()
        yield from map(form.item, map(form.arrays, _blocks(executor, form, phase, paced=True)))
