"""Handing single tasks to one of dask's schedulers."""

import sys
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import dask.config

from tensor_engine.errors import BudgetError, StorageError
from tensor_engine.runtime.budget import format_size
from tensor_engine.storage import Storage

THREAD_PREFIX = "tensor-engine"
_WORKER_FRACTION = 0.6  # of a worker's memory limit; dask pauses a worker at 0.8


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


def _sees(storage: Storage, name: str) -> bool:
    try:
        storage.read(name)
    except OSError:
        return False
    return True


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
    def __init__(self, client: Any) -> None:
        self._client = client
        self._live: set[Any] = set()
        if not client.nthreads():
            client.wait_for_workers(1)
        try:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
        except TypeError:  # older releases always list every worker
            workers = client.scheduler_info()["workers"].values()
        self.threads_per_worker = max((worker["nthreads"] for worker in workers), default=1)
        self.threads = max(1, sum(worker["nthreads"] for worker in workers))
        self._limit = min((worker["memory_limit"] for worker in workers if worker["memory_limit"]), default=0)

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
        if self._live and self._client.status == "running":
            self._client.cancel(list(self._live))
        self._live.clear()

    def require_visible(self, storage: Storage, name: str, what: str) -> None:
        if not storage.shareable:
            raise StorageError(f"Workers cannot reach an in-memory {what}. Use a shared folder or a URL.")
        blind = sorted(worker for worker, sees in self._client.run(_sees, storage, name).items() if not sees)
        if blind:
            raise StorageError(
                f"{len(blind)} of the workers, such as {blind[0]}, cannot see the {what} at "
                f"{storage.describe()}. Put the {what} on a file system that the client and all workers share."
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
