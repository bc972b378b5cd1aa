"""Handing single tasks to one of dask's schedulers."""

import asyncio
import logging
import sys
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

import dask.config

from tensor_engine.errors import BudgetError, StorageError, UsageError
from tensor_engine.runtime.budget import format_size
from tensor_engine.runtime.workers import halt
from tensor_engine.storage import Storage

THREAD_PREFIX = "tensor-engine"
_WORKER_FRACTION = 0.6  # of a worker's memory limit; dask pauses a worker at 0.8
_CENSUS_SECONDS = 1.0  # between two counts of the workers


class Pending(Protocol):
    def result(self) -> Any: ...


def _key(name: str) -> str:
    """dask's dashboard groups tasks by the part before the token."""
    return f"{name}-{uuid.uuid4().hex}"


class Scheduler(ABC):
    """One job's connection to dask."""

    @abstractmethod
    def submit(self, name: str, call: Callable[[], Any]) -> Pending: ...

    def stop(self) -> None:  # noqa: B027
        """Drop the tasks that have not started."""

    def require_visible(self, storage: Storage, name: str, what: str) -> None:  # noqa: B027
        """Raise unless every task can read the file `name`."""


class _Deferred:
    def __init__(self, key: str, call: Callable[[], Any]) -> None:
        self._key, self._call = key, call

    def result(self) -> Any:
        from dask.local import get_sync

        return get_sync({self._key: (self._call,)}, self._key, callbacks=[])


class Synchronous(Scheduler):
    """Runs each task in the caller's thread, when its result is asked for."""

    def submit(self, name: str, call: Callable[[], Any]) -> Pending:
        return _Deferred(_key(name), call)


class Threads(Scheduler):
    """dask's threaded scheduler, on the pool that all the jobs of an engine share.

    dask's `get` blocks, so each task in flight has a thread that only waits for it. dask's global
    callbacks are left out, as they assume one graph at a time.
    """

    def __init__(self, pool: ThreadPoolExecutor, window: int) -> None:
        self._pool = pool
        self._waiters = ThreadPoolExecutor(window, f"{THREAD_PREFIX}-wait")

    def submit(self, name: str, call: Callable[[], Any]) -> Pending:
        from dask.local import get_async

        key = _key(name)
        return self._waiters.submit(get_async, self._pool.submit, 1, {key: (call,)}, key, callbacks=[])

    def stop(self) -> None:
        # The garbage collector can end a job from inside a task, which must not wait for itself.
        inside = threading.current_thread().name.startswith(THREAD_PREFIX)
        self._waiters.shutdown(wait=not inside, cancel_futures=True)


async def _blindness(storage: Storage, name: str) -> str:
    """Why this worker cannot read a file; empty if it can. A slow storage must not block its event loop."""
    try:
        await asyncio.to_thread(storage.read, name, 0, 1)
    except OSError as error:
        return error.strerror or str(error)
    return ""


class _Opaque:
    """Keeps dask from searching a task's arguments for keys, tasks and collections."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def __call__(self) -> Any:
        return self._call()


class _Submitted:
    def __init__(self, future: Any, live: set[Any]) -> None:
        self._future, self._live = future, live
        live.add(future)

    def result(self) -> Any:
        result = self._future.result()
        self._live.discard(self._future)
        return result


class Cluster(Scheduler):
    def __init__(self, client: Any, job: str) -> None:
        if client.asynchronous or client.status not in ("running", "connecting"):
            raise UsageError("The dask Client is closed or asynchronous. Give the engine an open, blocking one.")
        self._client, self._job = client, job
        self._live: set[Any] = set()
        if not client.nthreads():
            logging.getLogger("tensor_engine").warning("The cluster has no worker yet. Waiting for one.")
            client.wait_for_workers(1)
        try:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
        except TypeError:  # older releases always list every worker
            workers = client.scheduler_info()["workers"].values()
        self.threads_per_worker = max((worker["nthreads"] for worker in workers), default=1)
        self._threads, self._counted = [worker["nthreads"] for worker in workers], time.monotonic()
        self._limit = min((worker["memory_limit"] for worker in workers if worker["memory_limit"]), default=0)

    def threads(self, most: int) -> int:
        """Of all the workers as they are now, if each uses at most `most`."""
        if time.monotonic() - self._counted > _CENSUS_SECONDS and self._client.status == "running":
            self._threads = list(self._client.nthreads().values()) or self._threads
            self._counted = time.monotonic()
        return max(1, sum(min(most, threads) for threads in self._threads))

    def budget(self, memory: int, *, is_default: bool) -> int:
        """The budget of one worker."""
        room = int(self._limit * _WORKER_FRACTION)
        if self._limit and is_default:
            return min(memory, room * 2 // 3)
        if self._limit and memory > room:
            raise BudgetError(
                f"A budget of {format_size(memory)} does not fit a worker whose limit is "
                f"{format_size(self._limit)}. Give a memory= of at most {format_size(room)}, or larger workers."
            )
        return memory

    def submit(self, name: str, call: Callable[[], Any]) -> Pending:
        return _Submitted(self._client.submit(_Opaque(call), key=_key(name), pure=False), self._live)

    def stop(self) -> None:
        live = list(self._live)
        self._live.clear()
        # The garbage collector can end a job inside the client's event loop, which must not wait for itself.
        if live and self._client.status == "running" and not self._client.asynchronous:
            with suppress(OSError):  # the scheduler is gone, and the tasks with it
                self._client.cancel(live)
                self._client.run(halt, self._job, on_error="ignore")

    def require_visible(self, storage: Storage, name: str, what: str) -> None:
        if not storage.shareable:
            raise StorageError(f"Workers cannot reach an in-memory {what}. Use a shared folder or a URL.")
        replies = self._client.run(_blindness, storage, name, on_error="return")
        for worker, reply in replies.items():
            if isinstance(reply, ImportError):
                raise ImportError(f"The worker {worker} lacks a package: {reply}. Install it on every worker.")
        # Any other exception comes from a worker that is leaving.
        if blind := {worker: reply for worker, reply in replies.items() if reply and isinstance(reply, str)}:
            raise StorageError(
                f"{len(blind)} of the workers, such as {min(blind)}, cannot see the {what} at {storage.describe()} "
                f"({blind[min(blind)]}). Put the {what} on a file system that the client and all workers share, "
                "or on object storage" + (", with scratch= or --scratch." if what.startswith("scratch") else ".")
            )


def is_client(scheduler: object) -> bool:
    distributed = sys.modules.get("distributed")
    return distributed is not None and isinstance(scheduler, distributed.Client)


def choose(scheduler: Any) -> Any:
    """A Client, "synchronous" or "threads": the caller's choice, or else dask's."""
    if scheduler is not None:
        return scheduler
    configured = dask.config.get("scheduler", None)
    if is_client(configured):
        return configured
    if configured in ("sync", "synchronous", "single-threaded"):
        return "synchronous"
    if configured in (None, "dask.distributed", "distributed") and (module := sys.modules.get("distributed")):
        try:
            module.get_worker()  # a task that waited for its own cluster could starve it
        except ValueError:
            try:
                return module.default_client()
            except ValueError:
                pass
    return "threads"
