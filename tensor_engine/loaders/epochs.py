"""Draws the batches of an epoch in this process's memory."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensor_engine.loaders.csr import Csr
from tensor_engine.loaders.modalities import Modality, Resident, RowRead, Rows, Stored, WindowBuffer, take
from tensor_engine.loaders.plan import Planner, Sampling, ShuffleWindow, rows_in
from tensor_engine.model import Array
from tensor_engine.runtime import Chunk, Engine, Job, Lifetime, Task

#: A draw holds row numbers, and those rows of each modality.
Drawn: TypeAlias = tuple[Array, list[Rows]]


class _WindowLoad(NamedTuple):
    """One task's work in loading rows that are shuffled together: a read of the same rows from each array on disk."""

    readings: Sequence[RowRead]

    @property
    def inputs(self) -> list[Chunk]:
        return [chunk for each in self.readings for chunk in each.inputs]


def _read_load(task: Task, load: _WindowLoad) -> list[Any]:
    return [each.read(task) for each in load.readings]


class _WindowFiller:
    """Copies the rows that tasks have read into the buffers of one shuffle window, which is a set of rows to mix.

    The buffers are not touched until the first result is taken.
    """

    def __init__(
        self, window: ShuffleWindow, loads: int, results: Iterator[list[Any]], buffers: Sequence[WindowBuffer]
    ) -> None:
        self.window, self._loads, self._results, self._buffers = window, loads, results, buffers
        self._done = 0

    def advance(self, fraction: float) -> None:
        """Copy the rows that tasks have read into the shuffling buffers, waiting for the tasks if need be.

        Stop once the rows of at least this `fraction` of all the tasks have been copied.
        """
        while self._done < fraction * self._loads:
            for buffer, load in zip(self._buffers, next(self._results), strict=True):
                if not self._done:
                    buffer.start(self.window.starts, self.window.stops)
                buffer.add(load)
            self._done += 1

    def finish(self) -> list[Rows]:
        self.advance(1)
        return [buffer.finish() for buffer in self._buffers]


def _joined(draws: Sequence[Drawn]) -> Drawn:
    if len(draws) == 1:
        return draws[0]
    columns: Iterator[Any] = zip(*(matrices for _, matrices in draws), strict=True)
    matrices = [Csr.joined(each) if isinstance(each[0], Csr) else np.concatenate(each) for each in columns]
    return np.concatenate([rows for rows, _ in draws]), matrices


class Epochs:
    """Produces the minibatches of any epoch from some arrays with the same rows, in the order that `sampling` sets."""

    def __init__(self, modalities: Sequence[Modality], sampling: Sampling, engine: Engine) -> None:
        self.modalities, self.sampling, self.engine = modalities, sampling, engine
        self._stored = [each for each in modalities if isinstance(each, Stored)]
        self._planner = None
        if self._stored:
            # The modalities are read in turn, so the largest need counts.
            need = max((each.need for each in self._stored), key=lambda need: need.nbytes)
            self._planner = Planner(sampling, [each.row_layout for each in self._stored], engine.memory, need)

    def rows(self, epoch: int) -> Array:
        """Return the row numbers that `batches` draws in an epoch, in order, without reading any data."""
        if self._planner is None:
            return self.sampling.resident_rows(epoch)
        return np.concatenate([rows_in(w.starts, w.stops)[w.positions()] for w in self._planner.windows(epoch)])

    def batches(self, epoch: int) -> Iterator[Drawn]:
        if not self.sampling.draws:
            return
        size = self.sampling.batch_size
        if self._planner is None:
            order = self.rows(epoch)
            for start in range(0, len(order), size):
                yield self._add_resident_rows(order[start : start + size].copy(), [])
            return
        draws: list[Drawn] = []
        for draw in self._draws(self._planner, epoch):
            draws.append(draw)
            del draw
            if sum(len(rows) for rows, _ in draws) == size:
                draws = [_joined(draws)]
                yield self._add_resident_rows(*draws.pop())
        if draws:
            yield self._add_resident_rows(*_joined(draws))

    def _add_resident_rows(self, rows: Array, stored: list[Rows]) -> Drawn:
        """Complete a batch, and return its row numbers `rows` and those rows of every array.

        `stored` has the rows that were read from the arrays on disk. Those of the arrays in memory are taken here.
        """
        rest = iter(stored)
        return rows, [each.take(rows) if isinstance(each, Resident) else next(rest) for each in self.modalities]

    def _draws(self, planner: Planner, epoch: int) -> Iterator[Drawn]:
        """Yield an epoch's row numbers with those rows of each array on disk, in pieces of at most one batch.

        A piece also ends where a window, the set of rows that is in memory, ends. The next window fills at the pace at
        which the current one is drawn, so tasks read while the caller trains.
        """
        size = self.sampling.batch_size
        with Job(self.engine, planner.need) as job:
            ahead, behind = itertools.tee((each, each.loads(planner.load_bytes)) for each in planner.windows(epoch))
            readers = [each.reader(job) for each in self._stored]
            work = (_WindowLoad([reader(*load) for reader in readers]) for _, loads in ahead for load in loads)
            results = job.map("load", _read_load, work, paced=True)
            # One window is needed in any case. The second is given up when other jobs hold the room.
            reservations = [job.hold(planner.window_bytes, Lifetime.TRANSIT) for _ in range(2)]
            prefetches = all(reservations) or not job.shares_memory
            buffers = itertools.cycle([[each.buffer() for each in self._stored] for _ in range(1 + prefetches)])
            fillers = (_WindowFiller(window, len(loads), results, next(buffers)) for window, loads in behind)
            drawn, current = 0, next(fillers, None)
            while current:
                matrices, window, following = current.finish(), current.window, next(fillers, None)
                rows, positions = rows_in(window.starts, window.stops), window.positions()
                ends = range(size - drawn % size, window.draws, size)
                for start, stop in itertools.pairwise(itertools.chain([0], ends, [window.draws])):
                    job.check_running()
                    some = positions[start:stop]
                    yield rows[some], [take(matrix, some) for matrix in matrices]
                    if following and prefetches:
                        following.advance(stop / window.draws)
                drawn, current = drawn + window.draws, following
                del matrices, rows, positions, some
