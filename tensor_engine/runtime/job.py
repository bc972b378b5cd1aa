"""A job: the tasks of one piece of work, with their share of the engine."""

import functools
import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from tensor_engine.errors import UsageError
from tensor_engine.runtime import budget, machine, schedulers
from tensor_engine.runtime.budget import Buffers, Need, Stay
from tensor_engine.runtime.engine import Engine
from tensor_engine.runtime.progress import Progress
from tensor_engine.runtime.scratch import Area
from tensor_engine.runtime.task import Task
from tensor_engine.runtime.workers import Ticket
from tensor_engine.storage import PENDING_PREFIX, Storage

Item = TypeVar("Item")
Result = TypeVar("Result")


def cluster_window(threads: int) -> int:
    """The tasks that a phase has in flight: for each thread, one that runs and one that is ready to."""
    return 2 * threads


class _Call:
    """One task as dask runs it. It returns its counts with its result, so a repeat is counted once."""

    def __init__(self, job: "Job", function: Callable[[Task, Any], Any], item: Any, buffers: Buffers) -> None:
        self._function, self._item, self._buffers = function, item, buffers
        self._start, self._room, self._ticket = job._starter(), job._shares.reserved, job._ticket

    def __call__(self) -> list[Any]:
        task = self._start()
        if task.ledger is None:
            with self._ticket.running(self._room) as task.stopped:
                task.checkpoint()
                return [self._function(task, self._item), task.counts]
        item, self._item = self._item, None  # held input goes as soon as the task is done with it
        task.buffers = self._buffers
        with task.ledger.running(self._room, task.buffers):
            task.checkpoint()
            return [self._function(task, item), task.counts]


class Job:
    """Closing a job stops its tasks and removes its scratch space."""

    def __init__(self, engine: Engine, need: Need | None = None, counts: Counter[str] | None = None) -> None:
        engine._check_open()
        self.engine = engine
        self.counts = Counter[str]() if counts is None else counts
        #: Results that several steps use, by name. They go when the job closes.
        self.made: dict[str, Any] = {}
        self.scratch = Area(engine._scratch)
        self._stopped = threading.Event()
        need = need or Need()
        choice = schedulers.choose(engine._scheduler)
        self.is_local = isinstance(choice, str)
        self._scheduler: schedulers.Scheduler
        identity = uuid.uuid4().hex
        if self.is_local:
            self.budget = engine.memory
            self._shares = budget.divide(self.budget, engine._workers if choice == "threads" else 1, need)
            self.parallel = self._shares.threads
            self._window = self.parallel + 1
            machine.expect_temporaries(self._shares.working // 16)
            if choice == "threads":
                self._scheduler = schedulers.Threads(engine._pool, self._window)
            else:
                self._scheduler, self._window = schedulers.Synchronous(), 1
        else:
            self._scheduler = cluster = schedulers.Cluster(choice, identity)
            self.budget = cluster.budget(engine.memory, is_default=engine._memory_is_default)
            self._shares = budget.divide(self.budget, cluster.threads_per_worker, need)
            self._follow_workers()
        self._ticket = Ticket(engine._id, identity, self.budget)
        #: The working memory of one task, in bytes.
        self.memory = self._shares.working
        self._progress = Progress(engine._progress)
        engine._jobs.add(self)
        try:
            engine._scratch.sweep()
            if not self.is_local:
                self.require_shared(self.scratch.storage(), "scratch space")
        except BaseException:
            self.close()
            raise

    def _follow_workers(self) -> None:
        """Keep all of a cluster's threads busy, also those that join during the job."""
        if isinstance(self._scheduler, schedulers.Cluster):
            self.parallel = self._scheduler.threads(self._shares.threads)
            self._window = cluster_window(self.parallel)

    def room(self, stay: Stay) -> int:
        """The bytes that this job could hold in memory between tasks, as things stand."""
        return self.engine._ledger.room(stay, self._shares.holdable) if self.is_local else 0

    def result_bytes(self) -> int:
        """How large a task's result may be if the results of all tasks in flight are to stay in memory."""
        if not self.is_local:
            return self.memory
        return max(self.room(Stay.TRANSIT) // (self._window + 1), self.memory // 16)

    def require_shared(self, storage: Storage, what: str) -> None:
        """Raise unless all tasks can reach a place that is to be written."""
        if not self.is_local:
            if not storage.shareable:  # refused with nothing written
                self.require_visible(storage, "", what)
            probe = PENDING_PREFIX + uuid.uuid4().hex
            storage.put(probe, b"probe")
            try:
                self.require_visible(storage, probe, what)
            finally:
                storage.delete(probe)

    def require_visible(self, storage: Storage, name: str, what: str) -> None:
        self._scheduler.require_visible(storage, name, what)

    def local_task(self) -> Task:
        """The context for work in the driver itself, which is limited to a block at a time."""
        return self._starter()(counts=self.counts)

    def _starter(self) -> Callable[..., Task]:
        if not self.is_local:
            return functools.partial(Task, self.memory, self.scratch)
        local = self.engine._ledger, self._shares.holdable, self._stopped
        return functools.partial(Task, self.memory, self.scratch, *local)

    def map(
        self,
        phase: str,
        function: Callable[[Task, Item], Result],
        items: Iterable[Item],
        *,
        total: int | None = None,
        weigh: Callable[[Item], int] | None = None,
    ) -> Iterator[Result]:
        """Run ``function(task, item)`` for each item on dask, and give the results in order.

        Items are drawn only as results are taken, so a slow consumer holds the producer back. `weigh`
        says how many of the phase's `total` entries an item stands for.
        """
        flying: deque[tuple[schedulers.Pending, int]] = deque()
        remaining, done, exhausted, buffers = iter(items), 0, False, Buffers()
        self._progress.update(phase, 0, total)
        while True:
            self._follow_workers()
            while not exhausted and len(flying) < self._window:
                self.check_running()
                try:
                    item = next(remaining)
                except StopIteration:
                    exhausted = True
                    break
                call = _Call(self, function, item, buffers)
                flying.append((self._scheduler.submit(phase.split()[0], call), weigh(item) if weigh else 0))
                del item, call
            if not flying:
                break
            done += flying[0][1]
            outcome = self._wait(flying.popleft()[0])
            self.counts.update(outcome.pop())
            self._progress.update(phase, done if total is None else min(done, total), total)
            yield outcome.pop()  # with no reference left here, held memory goes when the caller is done
        self._progress.update(phase, done if total is None else total, done if total is None else total)
        buffers.idle.clear()
        if done > 2**16:
            machine.return_freed_memory()

    def _wait(self, pending: schedulers.Pending) -> list[Any]:
        try:
            return pending.result()
        except Exception:
            self.check_running()
            raise

    def check_running(self) -> None:
        if self._stopped.is_set():
            raise UsageError("The stream or its engine was closed before the work was done.") from None

    def stop(self) -> None:
        """End the tasks. None is running when this returns, unless a worker's is stuck or out of reach."""
        self._stopped.set()
        self._scheduler.stop()

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self.made.clear()
            self.engine._ledger.drop_buffers()  # which a traceback would keep
            self.scratch.close()
            self._progress.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
