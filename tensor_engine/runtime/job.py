"""Jobs, each of which runs the tasks of one piece of work within its share of the engine."""

import itertools
import logging
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar

from tensor_engine.errors import UsageError
from tensor_engine.runtime import budget, collections, machine, schedulers
from tensor_engine.runtime.budget import Buffers, Lifetime, MinMemory, Reservation
from tensor_engine.runtime.engine import Engine
from tensor_engine.runtime.fingerprints import NO_ORIGIN, Fingerprints, Origin
from tensor_engine.runtime.journal import Work, is_failure
from tensor_engine.runtime.progress import Progress
from tensor_engine.runtime.records import Recorded, Records, is_intact
from tensor_engine.runtime.scratch import KeptDir, ScratchDir
from tensor_engine.runtime.shares import TaskShare
from tensor_engine.runtime.task import Task
from tensor_engine.runtime.watches import Watch
from tensor_engine.runtime.worker_process import WorkerSlot
from tensor_engine.storage import Storage

Item = TypeVar("Item")
Result = TypeVar("Result")

MIN_PARTITION = 2**16  # Fewer entries than this are not worth a task of their own.
_DELETIONS = 64  # One task deletes up to this many files.


def _delete(task: Task, files: Iterable[Any]) -> None:
    for file in files:
        file.delete()


class _Call:
    """The callable that dask runs for one task. It waits for memory, and then calls ``function(task, item)``.

    It returns that result and the task's statistics in a list, so that a task which dask retries is not counted twice.
    """

    def __init__(self, job: "Job", function: Callable[[Task, Any], Any], item: Any, buffers: Buffers, room: int):
        self._function, self._item, self._room = function, item, room
        self._task, self._slot = job._task(buffers), job._slot
        self.inputs: Sequence[collections.Chunk] = getattr(item, "inputs", ())
        self._discarded = job._discarded.popleft() if job._discarded else ()

    def __call__(self, *chunks: Any) -> list[Any]:
        task, item = replace(self._task, counts=Counter()), self._item
        admitted: AbstractContextManager[Any]
        if task.ledger:
            self._item = None  # Input that waited in memory is freed as soon as the task is done with it.
            admitted = task.ledger.running(self._room, task.buffers)
        else:
            admitted = self._slot.running(self._room)
        values = {chunk.key: value for chunk, value in zip(self.inputs, chunks, strict=True)}
        with admitted as stopped, collections.supplying(values) if values else nullcontext():
            task.stopped = task.stopped or stopped
            task.checkpoint()
            _delete(task, self._discarded)
            return [self._function(task, item), task.counts]


class Job:
    """One piece of work on an engine, with its own tasks, scratch space and progress bars.

    Closing a job stops its tasks and removes its scratch space.
    """

    def __init__(self, engine: Engine, need: MinMemory | None = None, counts: Counter[str] | None = None) -> None:
        engine._check_open()
        self.engine, self.scheduler = engine, schedulers.connect(engine)
        self.counts = Counter[str]() if counts is None else counts
        self.budget = self.scheduler.budget
        self._pinned = 0
        self.require(need or MinMemory())
        self._slot = WorkerSlot(engine._id, self.scheduler.identity, self.budget)
        self._stopped = threading.Event()
        #: The driver has this fraction of its usual memory. It is below 1 if other jobs were already open.
        self._driver_share = engine._ledger.open_driver(self)
        # With many jobs open, their small objects lie between freed blocks, which the allocator would keep.
        if self._driver_share < 1 / 8:
            machine.return_freed_memory()
        self._areas: list[ScratchDir] = []
        self._watches: list[Watch] = []
        self.journal = engine._journal
        self._discarded = deque[Sequence[Any]]()
        self._keeping: tuple[Records, str] | None = None
        self.scratch = self.new_scratch()
        self._progress = Progress(engine._progress)
        engine._jobs.add(self)
        try:
            engine._scratch.sweep()
            self.scheduler.require_shared(self.scratch.storage, "scratch space")
        except BaseException:
            self.close()
            raise

    def require(self, need: MinMemory) -> None:
        """Divide the job's budget again, so that each task gets the fixed memory `need` beside its working memory.

        No task may be running. Raise BudgetError if even one task does not fit.
        """
        self.shares = budget.divide(self.budget, self.scheduler.threads, need)
        #: This is the working memory of one task, in bytes.
        self.memory = self.shares.working
        self._follow_workers()
        machine.expect_temporaries(TaskShare.BLOCK.of(self.memory))

    def _follow_workers(self) -> None:
        """Update how many tasks are sent out at once to suit the scheduler's threads, as a cluster's workers may
        change.

        The number of parallel tasks that work is divided for is updated too, unless it has been fixed for resuming.
        """
        parallel = self.scheduler.parallel(self.shares.threads)
        self.parallel, self._window = self._pinned or parallel, self.scheduler.window(parallel)

    @property
    def shares_memory(self) -> bool:
        """Return whether tasks run in this process, and so can use the caller's arrays without a copy."""
        return self.scheduler.ledger is not None

    def watch(self, watches: Iterable[Watch]) -> None:
        """Raise if the caller has changed a watched input of this job, and remember the watches for `check_watches`."""
        for each in watches:
            each.check()
            self._watches.append(each)

    def check_watches(self) -> None:
        """Raise if the caller has changed a watched input since `watch` was called.

        Call it at the end of a job that gave the caller results while it was still reading its inputs.
        """
        for each in self._watches:
            each.check()

    def new_scratch(self) -> ScratchDir:
        """Return a new area of scratch space, which can be removed by itself before the job ends.

        Within `keeping`, the area is the folder of the kept work, and closing it removes nothing.
        """
        area = KeptDir(self._keeping[0].folder) if self._keeping else ScratchDir(self.engine._scratch)
        self._areas.append(area)
        if self._stopped.is_set():
            area.close()
        return area

    def hand_over(self, area: ScratchDir) -> None:
        """Keep an `area` of scratch space from being removed when the job ends. The caller then owns it."""
        self._areas.remove(area)

    def discard(self, files: Sequence[Any]) -> None:
        """Arrange to delete parts or scratch files that no task can need again. Within `keeping`, they are not deleted.

        Call it while taking the results of `map`. The next tasks delete them before they start on their own work.
        """
        if not self._keeping:
            self._discarded += (files[i : i + _DELETIONS] for i in range(0, len(files), _DELETIONS))

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.journal.files_read if self.journal else None)

    def origin_of(self, *values: Any) -> Origin:
        """Return the Origin by which a resumed program recognises the work whose inputs and settings are `values`.

        It has a fingerprint only if the engine resumes.
        """
        return self.fingerprints.origin(*values) if self.journal else NO_ORIGIN

    @contextmanager
    def keeping(self, origin: Origin, records: Records | None = None) -> Iterator[Work | None]:
        """Record the results of the tasks that run during the block, so that a later run can skip them.

        They are recorded as steps of the work that `origin` identifies, and not at all if that has no fingerprint.
        Without `records`, the work gets a folder of its own, whose `Work` is yielded. In all other cases None is
        yielded.
        """
        before, work = (self._keeping, self._pinned), None
        with ExitStack() as stack:
            try:
                self._keeping = None
                if self.journal and origin.fingerprint:
                    records = records or (work := stack.enter_context(self.journal.work(origin.fingerprint))).records
                    self._keeping = records, origin.fingerprint
                    self._pin_workers(*self._keeping)
                yield work
            finally:
                self._keeping, self._pinned = before

    def _pin_workers(self, records: Records, fingerprint: str) -> None:
        """Plan for as many parallel tasks as when the work began, so that a resumed run cuts the same partitions.

        This matters only on a cluster. If that has since grown more than fourfold, its new size is used.
        """
        if not self.shares_memory:
            name, self._pinned = self.fingerprints(fingerprint, "parallel", self.memory), 0
            self._follow_workers()
            if self.parallel > 4 * (parallel := records.load(name, 0)):
                records.save(name, parallel := self.parallel)
            self._pinned = self.parallel = parallel

    @property
    def is_keeping(self) -> bool:
        """Return whether the results of tasks are being recorded, so that a later run can resume from them.

        Their files must then not be deleted.
        """
        return self._keeping is not None

    def recall(self, name: str, compute: Callable[[], Result]) -> Result:
        """Return the result of `compute`, or the one that an earlier run recorded under `name` if its files are intact.

        A new result is recorded for later runs. Outside a `keeping` block, this only calls `compute`.
        """
        if not self._keeping:
            return compute()
        records = self._keeping[0]
        for value, files in records.read(name):
            if self.are_intact(files):
                return value
        result = compute()
        self.check_running()
        records.save(name, result)
        return result

    def are_intact(self, files: Iterable[Any]) -> bool:
        """Return whether all the given parts or scratch files still match their checksums."""
        checks = self.map("check kept work", is_intact, files, weigh=lambda file: getattr(file, "count", 0), keep=False)
        return all(list(checks))

    def _recording(self, function: Callable[[Task, Item], Result]) -> Callable[[Item], Callable[[Task, Item], Result]]:
        """Return a function that gives, for each item, the callable that its task is to run.

        That is `function` itself, or in a `keeping` block, a wrapper that records the result or reuses an earlier
        run's. A record is named by the fingerprint of the work, the function, the item and the task's memory.
        """
        if not self._keeping or not (phase := self.origin_of(self._keeping[1], function, self.memory).fingerprint):
            return lambda item: function
        records = self._keeping[0]

        def recorded(item: Item) -> Callable[[Task, Item], Result]:
            name = self.origin_of(phase, item).fingerprint
            return Recorded(function, records, name) if name else function

        return recorded

    def identity(self) -> None:
        """Return None as this job's part of a fingerprint, which identifies work for resuming.

        Whatever a job decides is already part of the tasks that it makes.
        """

    def room(self, lifetime: Lifetime) -> int:
        """Return how many more bytes of data with this `lifetime` the job could now keep in memory between tasks.

        On a cluster, this is always 0.
        """
        ledger = self.scheduler.ledger
        return ledger.room(lifetime, self.shares.holdable) if ledger else 0

    def result_bytes(self) -> int:
        """Return how many bytes a task's result may take if the results of all the tasks in flight are to stay in
        memory.

        It is never less than the size of a block. On a cluster, it is a task's working memory.
        """
        if not self.shares_memory:
            return self.memory
        return max(self.room(Lifetime.TRANSIT) // (self._window + 1), TaskShare.BLOCK.of(self.memory))

    def share(self, value: Item, scratch: ScratchDir | None = None) -> Callable[[], Item]:
        """Return a function through which tasks get a value that many of them need.

        On a cluster, a large value is written to `scratch`, and each worker process reads it once.
        """
        return self.scheduler.share(value, scratch or self.scratch)

    def require_visible(self, storage: Storage, name: str, what: str) -> None:
        self.scheduler.require_visible(storage, name, what)

    def _task(self, buffers: Buffers) -> Task:
        if ledger := self.scheduler.ledger:
            return Task(self.memory, self.scratch, ledger, self.shares.holdable, self._stopped, self.counts, buffers)
        return Task(self.memory, self.scratch)

    def local_task(self) -> Task:
        """Return a `Task`, with its memory and scratch space, for work that is done in the caller's own thread.

        That work must handle only a block at a time. It gets less memory if other jobs were open when this one started.
        """
        task, share = self._task(Buffers()), self._driver_share
        task.memory, task.holdable, task.counts = int(task.memory * share), int(task.holdable * share), self.counts
        return task

    def hold(self, nbytes: int, lifetime: Lifetime) -> Reservation | None:
        """Reserve `nbytes` of the budget for data that the caller's thread keeps for `lifetime`, and return the
        reservation.

        Return None if there is no room, which is always so on a cluster.
        """
        return self._task(Buffers()).hold(nbytes, lifetime)

    def near_scratch(self, phase: str, function: Callable[[Task, Item], Result], items: Iterable[Item]) -> list[Result]:
        """Run ``function(task, item)`` for each item, for brief work on scratch files, and return the results.

        The work is done in the calling thread. On a cluster, where each file may cost a request, the workers do it
        instead, under the name `phase`.
        """
        if self.scheduler.min_read:
            return list(self.map(phase, function, items, keep=False))
        return [function(self.local_task(), item) for item in items]

    def map(
        self,
        phase: str,
        function: Callable[[Task, Item], Result],
        items: Iterable[Item],
        *,
        total: int | None = None,
        weigh: Callable[[Item], int] | None = None,
        paced: bool = False,
        room: int = 0,
        keep: bool = True,
    ) -> Iterator[Result]:
        """Run ``function(task, item)`` for each item on dask, and yield the results in the order of the items.

        A task is started whenever another finishes, so a slow task does not hold up the later ones, whose results wait
        until it is done. If results are too large for that, `paced` starts a task only when a result is taken. A
        consumer that is slower than the tasks holds them back in either case.

        `weigh` says how many of the phase's `total` entries an item stands for, for the progress bar. `room` is the
        memory of a task that takes more than its share; fewer such tasks run at once. An item's `inputs`, if it has
        any, are chunks of dask collections. Unless `paced`, all such tasks go to dask in one graph, so that the work
        that they share runs once.

        Within `keeping`, a task is skipped if an earlier run has left its result, so it must do nothing but return that
        result. Such a task writes all its data to files. Pass ``keep=False`` if results should stay in memory.
        """
        buffers, name, done = Buffers(), phase.split()[0], 0
        room = max(room, self.shares.reserved)
        chosen, resumed = self._recording(function) if keep else lambda item: function, self.counts["resumed"]
        steps = map(lambda item: (_Call(self, chosen(item), item, buffers, room), weigh(item) if weigh else 0), items)  # noqa: C417
        flying: deque[tuple[Future[Any], int]] = deque()
        running: set[Future[Any]] = set()
        changed, failed = threading.Event(), threading.Event()

        def finished(future: Future[Any]) -> None:
            if future.cancelled() or future.exception():
                failed.set()
            running.discard(future)
            changed.set()

        def has_room() -> bool:
            is_stalled = flying and not (paced or failed.is_set() or flying[0][0].done())
            return len(running if is_stalled else flying) < self._window

        self._progress.update(phase, 0, total)
        try:
            while True:
                self._follow_workers()
                changed.clear()
                while has_room() and (step := next(steps, None)):
                    self.check_running()
                    some = [step, *steps] if step[0].inputs and not paced else [step]
                    for future, (_, weight) in zip(self._submit(name, [call for call, _ in some]), some, strict=True):
                        flying.append((future, weight))
                        running.add(future)
                        future.add_done_callback(finished)
                    del step, some, future, _
                if not flying:
                    break
                if not flying[0][0].done():
                    changed.wait(1)
                    self.check_running()
                    continue
                done += flying[0][1]
                outcome = flying.popleft()[0].result()
                self.counts.update(outcome.pop())
                self._progress.update(phase, done if total is None else min(done, total), total)
                # No reference is left here, so held memory is freed when the caller is done with the result.
                yield outcome.pop()
        except Exception:
            self.check_running()
            raise
        self._progress.update(phase, done if total is None else total, done if total is None else total)
        if left := self._discarded:
            self._discarded = deque()
            self.near_scratch("clean", _delete, left)
        if keep and (resumed := self.counts["resumed"] - resumed):
            logging.getLogger("tensor_engine").info("%s: %d tasks had been done before.", phase, resumed)
        buffers.idle.clear()
        if done > 2**16:
            machine.return_freed_memory()

    def _submit(self, name: str, calls: Sequence[_Call]) -> list[Future[Any]]:
        if not calls[0].inputs:
            return [self.scheduler.submit(name, calls[0])]
        from dask.task_spec import Task as DaskTask
        from dask.task_spec import TaskRef

        graph = collections.graph_of(itertools.chain.from_iterable(call.inputs for call in calls))
        keys = [schedulers.task_key(name) for _ in calls]
        for key, call in zip(keys, calls, strict=True):
            graph[key] = DaskTask(key, call, *(TaskRef(chunk.key) for chunk in call.inputs))
        return self.scheduler.submit_graph(graph, keys)

    def report(self, phase: str, done: int, total: int | None) -> None:
        """Show that `done` of the `total` items of `phase` are finished, for work that is done in the
        caller's thread.
        """
        self._progress.update(phase, done, total)

    def check_running(self) -> None:
        """Raise if the job was stopped, or its dask client was closed."""
        self.scheduler.check_open()
        if self._stopped.is_set():
            raise UsageError(
                "The stream or its engine was closed before the work was done. Keep both open until you have read "
                "all the results."
            ) from None

    def stop(self) -> None:
        """Stop the job's tasks. None is running when this returns, unless one on a worker is stuck or out of reach."""
        self._stopped.set()
        self.scheduler.stop()

    def close(self) -> None:
        if self.journal:
            error = sys.exception()
            self.journal.was_interrupted = is_failure(error) and not isinstance(error, GeneratorExit)
        try:
            self.stop()
        finally:
            self.engine._ledger.close_driver(self)
            self.engine._ledger.drop_buffers()  # A traceback would otherwise keep the buffers alive.
            for area in self._areas:
                area.close()
            self._progress.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def partition_size(job: Job, count: int, maximum: int) -> int:
    """Return how many of `count` entries to give each task, so that all threads stay busy to the end.

    It is at most `maximum`. Within that limit it is at least `MIN_PARTITION`, as fewer entries are not worth a task.
    """
    maximum = max(1, maximum)
    rounds = max(1, -(-count // (maximum * job.parallel)))
    return min(maximum, max(MIN_PARTITION, -(-count // (rounds * job.parallel))))
