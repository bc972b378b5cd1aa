"""One interface to dask's schedulers. All that differs between threads and a cluster is decided here."""

import logging
import os
import pickle
import sys
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import dask.config
from dask.typing import Key

from tensor_engine import notes
from tensor_engine.errors import BudgetError, StorageError, UsageError
from tensor_engine.runtime import worker_process
from tensor_engine.runtime.budget import Ledger, format_size, threads_with_long_batches
from tensor_engine.runtime.collections import with_futures_fetched
from tensor_engine.runtime.engine import THREAD_PREFIX, Engine, is_client
from tensor_engine.runtime.scratch import ScratchDir
from tensor_engine.runtime.shares import MachineShare
from tensor_engine.storage import PENDING_PREFIX, Storage

Value = TypeVar("Value")

_CENSUS_SECONDS = 1.0  # The workers are counted again after this many seconds.
_INLINE_BYTES = 2**14  # An operand up to this size is sent with each task.


def task_key(name: str) -> str:
    """Return a unique dask key for a task. dask's dashboard groups tasks by the `name` that it starts with."""
    return f"{name}-{uuid.uuid4().hex}"


def _itself(value: Value) -> Value:
    return value


class Scheduler(ABC):
    """The interface through which one job submits its tasks to dask, be it in threads or on a cluster.

    The default methods suit tasks that run in the caller's process.
    """

    #: This is the engine's ledger if tasks run in this process, and otherwise None. Tasks in other processes see none
    #: of the caller's arrays, and all the data that they produce goes through scratch space.
    ledger: Ledger | None
    #: A read from scratch space of fewer bytes than this is not worth its request.
    min_read = 0

    def __init__(self, engine: Engine, threads: int) -> None:
        self.identity = os.urandom(16).hex()
        #: The budget and the threads are those of one process that runs tasks.
        self.budget, self.threads, self.ledger = engine.memory, threads, engine._ledger

    def parallel(self, threads: int) -> int:
        """Return how many tasks run at once in all processes together, if each runs at most `threads`."""
        return threads

    def allow_long_batches(self) -> bool:
        """Give the rest of the job fewer threads, which have more memory each. Return whether any were given up."""
        return False

    def window(self, parallel: int) -> int:
        """Return how many tasks to keep submitted at once, so that none of the `parallel` threads is ever idle."""
        return parallel + 1

    @abstractmethod
    def submit(self, name: str, call: Callable[[], Any]) -> Future[Any]: ...

    @abstractmethod
    def submit_graph(self, graph: dict[Key, Any], keys: Sequence[str]) -> list[Future[Any]]:
        """Submit a graph of tasks that read the caller's dask collections, and return a future for each of `keys`."""

    def check_open(self) -> None:  # noqa: B027
        """Raise UsageError if the scheduler cannot run tasks, as when its dask Client has been closed."""

    def stop(self) -> None:  # noqa: B027
        """Drop the tasks that have not started, and wait for the others."""

    def share(self, value: Value, scratch: ScratchDir) -> Callable[[], Value]:
        """Return a function that gives `value`, and is cheap to send with each of many tasks.

        On a cluster, a large value is written to `scratch` once, and each worker process reads it from there and caches
        it.
        """
        return partial(_itself, value)

    def require_visible(self, storage: Storage, name: str, what: str) -> None:  # noqa: B027
        """Raise unless every task can read the file `name` in `storage`. `what` describes the file in the message."""

    def require_shared(self, place: Callable[[], Storage], what: str) -> None:  # noqa: B027
        """Raise StorageError unless every task can see what is written to the storage that ``place()`` returns.

        On a cluster this is tested with a small temporary file. Otherwise `place` is not even called. `what` describes
        the storage in the message.
        """


class Synchronous(Scheduler):
    """Runs each task in the caller's thread."""

    def window(self, parallel: int) -> int:
        return 1

    def submit(self, name: str, call: Callable[[], Any]) -> Future[Any]:
        key = task_key(name)
        return self.submit_graph({key: (call,)}, [key])[0]

    def submit_graph(self, graph: dict[Key, Any], keys: Sequence[str]) -> list[Future[Any]]:
        from dask.local import get_sync

        futures: list[Future[Any]] = [Future() for _ in keys]
        for future, result in zip(futures, get_sync(with_futures_fetched(graph), keys, callbacks=[]), strict=True):
            future.set_result(result)
        return futures


class Threads(Scheduler):
    """Runs tasks with dask's threaded scheduler, on the pool that all the jobs of an engine share.

    dask's `get` blocks, so each graph in flight has a thread that only waits for it. dask's global callbacks are left
    out, as they assume one graph at a time.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, engine._workers)
        self._pool, self._waiters = engine._pool, engine._waiters
        self._live: set[Future[Any]] = set()
        self._lock = threading.RLock()
        self._stopped = False
        self._fewest = engine._given_workers or threads_with_long_batches(engine.memory)

    def allow_long_batches(self) -> bool:
        before, self.threads = self.threads, min(self.threads, self._fewest)
        return self.threads < before

    def _start(self, pool: Any, *call: Any, **options: Any) -> Future[Any]:
        with self._lock:
            if self._stopped:
                raise CancelledError
            self._live.add(future := pool.submit(*call, **options))
        future.add_done_callback(self._live.discard)
        return future

    def _get(self, graph: dict[Key, Any], keys: Any, threads: int, callbacks: list[Any]) -> Future[Any]:
        from dask.local import get_async

        submit = partial(self._start, self._pool)
        return self._start(self._waiters, get_async, submit, threads, graph, keys, callbacks=callbacks)

    def submit(self, name: str, call: Callable[[], Any]) -> Future[Any]:
        key = task_key(name)
        return self._get({key: (call,)}, key, 1, [])

    def submit_graph(self, graph: dict[Key, Any], keys: Sequence[str]) -> list[Future[Any]]:
        futures: dict[Key, Future[Any]] = {key: Future() for key in keys}

        def finished(key: Key, result: Any, *state: Any) -> None:
            if key in futures:
                futures[key].set_result(result)

        def ended(whole: Future[Any]) -> None:
            for future in futures.values():
                if not future.done():
                    future.set_exception(CancelledError() if whole.cancelled() else whole.exception())

        callbacks = [(None, None, None, finished, None)]
        self._get(with_futures_fetched(graph), list(keys), self.threads, callbacks).add_done_callback(ended)
        return list(futures.values())

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            running = [future for future in list(self._live) if not future.cancel()]
        # The garbage collector can end a job from inside a task, which must not wait for itself.
        if running and not threading.current_thread().name.startswith(THREAD_PREFIX):
            wait(running)


async def _read_failure(storage: Storage, name: str) -> str:
    """Return why this worker cannot read a file, or an empty string if it can.

    The file is read in a thread, so that a slow storage does not block the worker's event loop.
    """
    import asyncio  # It is slow to load, and only clusters need it.

    try:
        await asyncio.to_thread(storage.read, name, 0, 1)
    except OSError as error:
        return error.strerror or str(error)
    return ""


class _Opaque:
    """A wrapper for a callable, which keeps dask from searching it for keys, tasks and collections."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def __call__(self) -> Any:
        return self._call()


class _Shared(Generic[Value]):
    """A callable that returns a value. A copy that is sent to a worker does not hold the value, but calls `fetch`."""

    def __init__(self, value: Value, fetch: Callable[[], Value]) -> None:
        self._value, self._fetch = value, fetch

    def __call__(self) -> Value:
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._fetch,)

    def identity(self) -> Value:
        return self._value


def cluster_window(threads: int) -> int:
    """Return how many tasks to keep in flight on a cluster: one running and one waiting for each thread."""
    return 2 * threads


class Cluster(Scheduler):
    """Runs tasks on the workers of a `distributed.Client`."""

    min_read = 2**16

    def __init__(self, engine: Engine, client: Any) -> None:
        self._client, self._has_shared = client, False
        self.check_open()
        if notes.is_watched():
            client.subscribe_topic(notes.TOPIC, notes.tell_event)
        self._live: set[Any] = set()
        while not (workers := self._workers()):
            logging.getLogger("tensor_engine").warning("The cluster has no worker yet. Waiting for one.")
            client.submit(int, pure=False).result()  # An adaptive cluster grows only when a task is waiting.
        super().__init__(engine, max(worker["nthreads"] for worker in workers))
        self.ledger = None
        self._threads, self._counted = [worker["nthreads"] for worker in workers], time.monotonic()
        limit = min((worker["memory_limit"] for worker in workers if worker["memory_limit"]), default=0)
        room = MachineShare.WORKER_BUDGET.of(limit)
        if limit and engine._memory_is_default:
            self.budget = min(self.budget, MachineShare.DEFAULT_BUDGET.of(limit))
        elif limit and self.budget > room:
            raise BudgetError(
                f"A budget of {format_size(self.budget)} does not fit a worker whose limit is "
                f"{format_size(limit)}. Give a memory= of at most {format_size(room)}, or larger workers."
            )

    def check_open(self) -> None:
        if self._client.asynchronous or self._client.status not in ("running", "connecting"):
            raise UsageError("The dask Client is closed or asynchronous. Give the engine an open, blocking one.")

    def _workers(self) -> list[Any]:
        try:
            return list(self._client.scheduler_info(n_workers=-1)["workers"].values())
        except TypeError:  # Older releases always list every worker.
            return list(self._client.scheduler_info()["workers"].values())

    def parallel(self, threads: int) -> int:
        if time.monotonic() - self._counted > _CENSUS_SECONDS and self._client.status == "running":
            self._threads = list(self._client.nthreads().values()) or self._threads
            self._counted = time.monotonic()
        return max(1, sum(min(threads, own) for own in self._threads))

    def window(self, parallel: int) -> int:
        return cluster_window(parallel)

    def _watched(self, futures: list[Any]) -> Iterator[Future[Any]]:
        """Yield a local future for each of the cluster's `futures`.

        Each result is fetched as soon as it is ready, so that losing a worker cannot lose it.
        """

        def fetch(local: Future[Any], remote: Any) -> None:
            try:
                local.set_result(remote.result())
                self._live.discard(remote)
            except BaseException as error:
                local.set_exception(error)

        self._live.update(futures)
        for remote in futures:
            remote.add_done_callback(partial(fetch, local := Future[Any]()))
            yield local

    def submit(self, name: str, call: Callable[[], Any]) -> Future[Any]:
        return next(self._watched([self._client.submit(_Opaque(call), key=task_key(name), pure=False)]))

    def submit_graph(self, graph: dict[Key, Any], keys: Sequence[str]) -> list[Future[Any]]:
        return list(self._watched(self._client.get(graph, list(keys), sync=False)))

    def stop(self) -> None:
        live, has_shared, self._has_shared = list(self._live), self._has_shared, False
        self._live.clear()
        # The garbage collector can end a job inside the client's event loop, which must not wait for itself.
        if (live or has_shared) and self._client.status == "running" and not self._client.asynchronous:
            with suppress(OSError):  # The scheduler is gone, and the tasks with it.
                self._client.cancel(live)
                self._client.run(worker_process.halt, self.identity, on_error="ignore")

    def share(self, value: Value, scratch: ScratchDir) -> Callable[[], Value]:
        if len(data := pickle.dumps(value, pickle.HIGHEST_PROTOCOL)) <= _INLINE_BYTES:
            return super().share(value, scratch)
        storage, name, self._has_shared = scratch.storage(), uuid.uuid4().hex, True
        storage.put(name, data)
        return _Shared(value, partial(worker_process.shared, self.identity, storage, name, self.budget))

    def require_visible(self, storage: Storage, name: str, what: str) -> None:
        if not storage.shareable:
            raise StorageError(f"Workers cannot reach an in-memory {what}. Use a shared folder or a URL.")
        replies = self._client.run(_read_failure, storage, name, on_error="return")
        for worker, reply in replies.items():
            if isinstance(reply, ImportError):
                raise ImportError(f"The worker {worker} lacks a package: {reply}. Install it on every worker.")
        # Any other exception comes from a worker that is leaving.
        if failures := {worker: reply for worker, reply in replies.items() if reply and isinstance(reply, str)}:
            raise StorageError(
                f"{len(failures)} of the workers, such as {min(failures)}, cannot see the {what} at "
                f"{storage.describe()} ({failures[min(failures)]}). Put the {what} on a file system that the client "
                "and all workers share, or on object storage"
                + (", with scratch= or --scratch." if what.startswith("scratch") else ".")
            )

    def require_shared(self, place: Callable[[], Storage], what: str) -> None:
        if not (storage := place()).shareable:  # This raises before anything is written.
            self.require_visible(storage, "", what)
        probe = PENDING_PREFIX + uuid.uuid4().hex
        storage.put(probe, b"probe")
        try:
            self.require_visible(storage, probe, what)
        finally:
            storage.delete(probe)


def _active() -> Any:
    """Return the scheduler to use according to dask's configuration: a Client, "synchronous" or "threads".

    Any other configured scheduler gives "threads". Inside a task of a cluster, dask's default Client is ignored.
    """
    configured = dask.config.get("scheduler", None)
    if is_client(configured):
        return configured
    if configured in ("sync", "synchronous", "single-threaded"):
        return "synchronous"
    if configured in (None, "dask.distributed", "distributed") and (module := sys.modules.get("distributed")):
        try:
            module.get_worker()  # A task that waited for its own cluster could starve it.
        except ValueError:
            with suppress(ValueError):
                return module.default_client()
    return "threads"


def connect(engine: Engine) -> Scheduler:
    choice = _active() if engine._scheduler is None else engine._scheduler
    if is_client(choice):
        return Cluster(engine, choice)
    return Threads(engine) if choice == "threads" else Synchronous(engine, 1)
